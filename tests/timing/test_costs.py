"""Figures for an epoch that is unlike its first second, from made-up reads and a simulated loader."""

import itertools
import random

import pytest

from dlkit.common.setting import Setting
from dlkit.timing.costs import Reads, SampleCosts, confirmed, summarize_reads
from dlkit.timing.metrics import metrics
from dlkit.timing.pace import Pipeline, Work
from dlkit.timing.projection import project
from tests.timing.simulation import SIZE, Simulation


def setting_of(workers, prefetch=2):
    return Setting(SIZE).replace(num_workers=workers, prefetch_factor=prefetch)


def projected(run, costs, workers, prefetch=2):
    trace = run.trace()
    return project(metrics(trace), trace, setting_of(workers, prefetch), costs, 64)


@pytest.mark.parametrize(
    "shape", [lambda x: 1 + 9 * x, lambda x: 10 - 9 * x, lambda x: 1 + 9 * x * x, lambda x: 1 + 5 * (x > 0.5)]
)
@pytest.mark.parametrize(("workers", "step_s"), [(0, 0), (0, 0.05), (2, 0), (4, 0.02)])
def test_a_cost_that_changes_with_the_index_is_in_the_epoch(shape, workers, step_s):
    places = [number * 0.618 % 1 for number in range(32)]
    costs = summarize_reads([Reads([shape(x) / 2000 for x in places], places)])

    def run():
        batches = itertools.count()
        return Simulation(
            workers, lambda: SIZE * shape(next(batches) / 900) / 2000, step=lambda _: step_s, batches=900
        )

    found = projected(run(), costs, workers)
    assert found.epoch_s == pytest.approx(run().real_epoch_s(), rel=0.1)
    assert found.caveat.code == "cost_varies"


@pytest.mark.parametrize(("probed", "start_s", "mean_s"), [((2, 100), 1, 50.5), ((20, 4), 10, 6)])
def test_a_probe_that_overstates_the_start_still_gives_the_epochs_mean(probed, start_s, mean_s):
    costs = SampleCosts(tuple(each / 1000 / SIZE for each in probed))
    run = Simulation(0, lambda: start_s / 1000, batches=10**6)
    assert projected(run, costs, 0).batch_s == pytest.approx(mean_s / 1000, rel=0.05)


def test_a_steady_rise_is_not_taken_for_noise_where_few_samples_could_be_read():
    noise = random.Random(0)
    for _ in range(100):
        places = [(number + noise.uniform(0, 0.6)) / 9 for number in range(9)]
        assert summarize_reads([Reads([0.02 + 0.03 * x for x in places], places)]).uneven
    places = [0, 0.14, 0.23, 0.38, 0.47, 0.62, 0.76, 0.85, 1]
    assert summarize_reads([Reads([0.03 * x for x in places], places)]).mean_s == pytest.approx(0.015)


def test_noise_is_seldom_taken_for_a_trend():
    noise = random.Random(0)
    places = [number * 0.618 % 1 for number in range(24)]
    reads = (Reads([noise.lognormvariate(-6, 0.4) for _ in places], places) for _ in range(300))
    assert sum(summarize_reads([each]).uneven for each in reads) <= 6


def test_a_trend_counts_only_if_a_second_reading_shows_it_too():
    rising, falling, level = (SampleCosts(each) for each in [(1, 2, 3), (3, 2, 1), (2,)])
    assert [confirmed(rising, again) for again in (rising, falling, level, None)] == [
        rising,
        level,
        level,
        level,
    ]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("workers", "prefetch"), [(0, 2), (2, 2), (16, 2), (12, 16)])
def test_rare_slow_samples_count_whether_or_not_the_trial_met_one(workers, prefetch, seed):
    noise = random.Random(seed)
    costs = summarize_reads([Reads([0.001 + 0.6 * (index % 800 == 0) for index in range(16_000)])])

    def load():
        return SIZE * 0.001 + 0.6 * sum(noise.random() < 1 / 800 for _ in range(SIZE))

    run = Simulation(workers, load, step=lambda _: 0.01, prefetch=prefetch, batches=8000)
    assert projected(run, costs, workers, prefetch).epoch_s == pytest.approx(run.real_epoch_s(), rel=0.15)


@pytest.mark.parametrize(("workers", "prefetch"), [(8, 8), (12, 8), (16, 4), (24, 16)])
def test_stalls_are_predicted_closely_enough_to_rank_settings_that_are_near(workers, prefetch):
    noise, epochs = random.Random(0), []
    for _ in range(100):
        slow = noise.choices(range(500), k=20)
        loads = (0.016 + 0.6 * slow.count(batch) for batch in itertools.count())
        run = Simulation(
            workers, loads.__next__, step=lambda _: 0.01, start_s=0, prefetch=prefetch, batches=500
        )
        epochs.append(run.real_epoch_s())
    costs = SampleCosts((0.016 / SIZE,), stall_length_s=0.6, stall_every=25 * SIZE)
    batch_s = Pipeline(setting_of(workers, prefetch), costs, Work(0.01), 64).batch_s(500)
    assert 500 * batch_s == pytest.approx(sum(epochs) / 100, rel=0.025)


@pytest.mark.parametrize(("load_s", "batch_s"), [(0.01, 0.012), (0.2, 0.05)])
def test_receiving_counts_in_a_window_that_a_full_queue_fed_but_hides_no_slow_workers(load_s, batch_s):
    costs = SampleCosts((0.01 / SIZE,), stall_length_s=0.2, stall_every=1e7, receive_s=0.002)
    run = Simulation(4, lambda: load_s, step=lambda _: 0.01, batches=8000)
    assert projected(run, costs, 4).batch_s == pytest.approx(batch_s, rel=0.03)


def test_deep_prefetch_hides_a_streams_pauses():
    reads = Reads([0.001 + 1.5 * (index == 1499) for index in range(1500)], opening_s=1.5)
    costs = summarize_reads([reads])
    assert (costs.stall_every, costs.buffered) == (1500, False)
    alone, shallow, deep = (
        Pipeline(setting_of(*each), costs, Work(0.02), 2).batch_s(None) for each in [(0,), (4,), (4, 32)]
    )
    assert alone == pytest.approx(0.02 + SIZE * 0.002, rel=0.03)
    assert deep == pytest.approx(0.02, rel=0.02)
    assert shallow > 1.25 * deep


@pytest.mark.parametrize(("tail_s", "buffered"), [(1e-6, True), (0.001, False)])
def test_a_slow_opening_is_a_buffers_fill_only_if_the_end_comes_free(tail_s, buffered):
    reads = Reads([0.001] * 2500 + [tail_s] * 1499, opening_s=1.5, ended=True)
    assert summarize_reads([reads]).buffered == buffered


def test_even_data_is_left_as_it_was_measured():
    trace = Simulation(2, lambda: 0.02, batches=999).trace()
    assert project(metrics(trace), trace, setting_of(2), SampleCosts((1.0,)), 2) == metrics(trace)
