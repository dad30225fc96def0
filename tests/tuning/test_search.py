"""How `tune` searches and decides, on made-up machines and times."""

import math
import random
from types import SimpleNamespace

import pytest

from dlkit.common.setting import Setting
from dlkit.process.meter import Cost
from dlkit.timing.metrics import Metrics
from dlkit.tuning import decision
from dlkit.tuning.search import Search, default_choices

BASE = Setting(32, torch_threads=2).replace()
BATCHES = 1000


def search(*, load_s, step_s, cores=2, on_cpu=False, start_s=0.01, works=lambda setting: True, **given):
    def measure(setting):
        workers = setting.num_workers
        parallel = min(workers, cores) if on_cpu else workers
        batch_s = max(step_s, load_s / parallel) if workers else step_s + load_s
        own_start_s = start_s * bool(workers)
        epoch_s = BATCHES * batch_s + own_start_s * (not setting.persistent_workers)
        waits = 1 - step_s / batch_s
        metrics = Metrics(
            32 / batch_s, batch_s, 0, epoch_s, 0, 0, 0, 0, waits, 32 * BATCHES, own_start_s, 0, None
        )
        status = "ok" if works(setting) else "wrong_data"
        return SimpleNamespace(setting=setting, status=status, metrics=metrics, cost=Cost(parallel * on_cpu))

    found = Search(BASE, default_choices(BASE, cores, pinning=False, stepping=False) | given, cores, measure)
    found.run()
    return found


def winner(found):
    times = {setting: [found.score(found.tried[setting])] * 3 for setting in [BASE, *found.finalists()]}
    return decision.decide(times, BASE, found.expense).setting


def test_waiting_data_gets_many_more_workers_than_cores_in_a_few_trials():
    found = search(load_s=0.23, step_s=0.01)
    assert winner(found).num_workers == 24
    assert len(found.tried) <= 11


def test_work_on_the_cpu_gets_no_more_workers_than_cores():
    assert winner(search(load_s=0.2, step_s=0.001, cores=6, on_cpu=True)).num_workers == 6


def test_a_loop_that_is_fed_gets_the_fewest_workers_that_feed_it():
    assert winner(search(load_s=0.015, step_s=0.01, cores=64)).num_workers == 2


def test_persistent_workers_are_advised_only_where_restarts_cost_something():
    assert winner(search(load_s=0.004, step_s=0.001, start_s=0.5)).persistent_workers
    assert not winner(search(load_s=0.4, step_s=0.1, start_s=0.01)).persistent_workers


def test_wrong_data_never_wins():
    assert winner(search(load_s=0.1, step_s=0.01, works=lambda s: s.num_workers < 2)).num_workers == 1


def test_batch_size_and_order_stay_unless_they_are_axes():
    assert {(s.batch_size, s.in_order) for s in search(load_s=0.1, step_s=0.01).tried} == {(32, True)}
    tried = search(load_s=0.1, step_s=0.01, batch_size=[32, 64], num_workers=[3]).tried
    assert {(s.batch_size, s.num_workers) for s in tried} == {(32, 0), (32, 3), (64, 3)}


FOUR, TWO, EIGHT = (BASE.replace(num_workers=count) for count in (4, 2, 8))


def decide(times):
    return decision.decide(times, FOUR, Search(FOUR, {}, 2, None).expense)


@pytest.mark.parametrize(
    ("times", "setting", "verdict"),
    [
        ({FOUR: [10, 10.1, 9.9], EIGHT: [5, 5.1, 5]}, EIGHT, "faster"),
        ({FOUR: [10, 10.1, 9.9], EIGHT: [9.9, 10, 9.9]}, FOUR, "keep"),
        ({FOUR: [10, 10.1, 9.9], TWO: [10.05, 10, 9.95]}, TWO, "cheaper"),
        ({FOUR: [10, 10.1, 9.9], TWO: [10.5, 10, 10.4]}, FOUR, "keep"),
        ({FOUR: [10, 15, 8], EIGHT: [12, 8, 9]}, FOUR, "noisy"),
        ({FOUR: [10, 10, 10], EIGHT: [5, 5, 5], TWO: [5.05, 5.04, 5.06]}, TWO, "faster"),
        ({FOUR: [10], EIGHT: [9]}, FOUR, "noisy"),
    ],
)
def test_the_verdict(times, setting, verdict):
    found = decide(times)
    assert (found.setting, found.verdict) == (setting, verdict)


def test_a_failing_base_is_replaced_without_a_made_up_speedup():
    found = decide({TWO: [3, 3]})
    assert (found.setting, found.verdict) == (TWO, "rescue")
    assert math.isnan(found.speedup.ratio)


def test_noise_alone_seldom_buys_more_workers():
    noise = random.Random(0)
    draws = ({s: [noise.lognormvariate(0, 0.1) for _ in range(5)] for s in (FOUR, EIGHT)} for _ in range(200))
    assert sum(decide(times).setting == EIGHT for times in draws) <= 16
