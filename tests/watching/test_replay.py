"""A watched run as the data or the step of a study. A busy machine can only lengthen real times."""

import random
import threading
import time

import pytest
import torch
from torch.utils.data import DataLoader

import dlkit
from dlkit.watching.replay import Replay
from tests import zoo
from tests.routes import both_routes, one_row


def replay_of(clock, steps):
    run = dlkit.watch(steps)
    for seconds in run:
        clock.sleep(seconds)
    return Replay.of(run.session.ranked()[0])


def test_an_accumulation_is_replayed_as_a_sequence(clock):
    replay = replay_of(clock, [0, 0, 0, 5] + [0, 0, 0, 0.4] * 20 + [0])
    assert (replay.steps[:8], replay.cycle, replay.fetched) == ((0, 0, 0, 0.4) * 2, 4, 4)


def test_any_start_of_a_replay_has_the_runs_mean(clock):
    noise = random.Random(0)
    steps = sorted(0.02 * noise.lognormvariate(0, 0.4) for _ in range(400))
    assert sum(replay_of(clock, steps).steps[:12]) / 12 == pytest.approx(sum(steps) / 400, rel=0.05)


def test_a_rare_pause_is_left_out_and_said_and_a_frequent_one_is_kept(clock):
    rare = replay_of(clock, [0.01] * 200 + [2] + [0.01] * 200)
    assert (rare.work.seconds, rare.paused_share) == pytest.approx((0.01, 1 / 3), rel=0.02)
    frequent = replay_of(clock, ([0.01] * 9 + [0.21]) * 30)
    assert (frequent.work.seconds, frequent.cycle) == (pytest.approx(0.03, rel=0.02), 10)


@pytest.fixture(scope="module")
def run():
    lock = threading.Lock()  # as in a step that cannot be copied
    with dlkit.watch(label="mine") as run:
        for number, _ in enumerate(DataLoader(zoo.Made(length=4000, wait=0.008), 4, shuffle=True), 1):
            with lock:
                time.sleep(0.08 * (number % 4 == 0))
            if number == 33:
                break
    return run


@both_routes
def test_a_sweep_measures_the_watched_loader_with_the_watched_step(run, route):
    row = one_row(run, route, num_workers=2)
    assert (row.status, row.dataset, row.batch_size, row.shuffle) == ("ok", "mine", 4, True)
    assert row.step.startswith("watched")
    assert row.batch_s * (1 - row.wait_fraction) > 0.018


def test_other_data_may_take_a_run_as_its_step_and_another_batch_size_is_noted(run):
    row = one_row(range(9999), step=run, batch_size=64, num_workers=0)
    assert row.batch_s > 0.018
    assert "watched at batch size 4" in row.note


def test_a_step_that_computes_is_replayed_on_the_cpu():
    run = dlkit.watch(range(20))
    for _ in run:
        until = time.thread_time() + 0.01
        while time.thread_time() < until:
            pass
    replay, before = Replay.of(run.session.ranked()[0]), time.process_time()
    for _ in replay.steps:
        replay(None)
    assert time.process_time() - before > 0.007 * len(replay.steps)


@pytest.mark.slow
@pytest.mark.checks
def test_tune_diagnose_and_explore_take_a_run(run):
    advice = dlkit.tune(run, num_workers=[0, 2], progress=False, budget_s=60)
    assert (advice.settings["num_workers"], advice.torch_threads) == (2, torch.get_num_threads())
    assert "loader = DataLoader(" in advice.code
    assert "run" not in advice.code
    stages = dlkit.diagnose(run, progress=False).stages.set_index("stage")
    assert stages.seconds["step"] > 0.015
    results = dlkit.explore(run, num_workers=0).run()
    assert results.step.str.startswith("watched").tolist() == [True]


class Scaling(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            self.log.write_text("scaled")
            yield batch / 255


def test_a_subclasses_work_is_not_done_twice_and_advice_keeps_the_subclass(tmp_path):
    loader = Scaling(range(40), 4)
    loader.log = tmp_path / "log"
    with dlkit.watch() as run:
        list(loader)
    loader.log.unlink()
    advice = dlkit.tune(run, num_workers=0, progress=False)
    assert not loader.log.exists()
    assert "What Scaling itself does" in str(run)
    assert advice.code == "loader = YOUR_ADVICE.loader()"  # its constructor would not set `log`
    assert type(advice.loader()) is Scaling
