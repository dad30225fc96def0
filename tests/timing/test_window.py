"""The statistics, on a simulated DataLoader and a fake clock."""

import heapq
import random
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dlkit.common.setting import Setting
from dlkit.process.job import TrialContext
from dlkit.study.trial import Loop
from dlkit.study.workload import Workload
from dlkit.timing import window
from dlkit.timing.window import WindowLimits

SIZE = 32


class Simulation:
    """Workers that take `load()` seconds a batch, fed indices in turn as torch feeds them."""

    def __init__(
        self, workers, load, *, step=lambda number: 0.0, start_s=0.3, batches=None, prefetch=2, **more
    ):
        self.setting = Setting(SIZE).replace(num_workers=workers, prefetch_factor=prefetch, **more)
        self.load, self.step, self.start_s, self.batches = load, step, start_s, batches
        self.now, self.steps, self.started = 100.0, 0, False
        self.context = TrialContext(Workload(None, step=self.train), main_is_importable=False)

    def train(self, batch):
        self.now += self.step(self.steps)
        self.steps += 1

    def epoch(self):
        workers = self.setting.num_workers
        if workers and not (self.started and self.setting.persistent_workers):
            self.started, self.now = True, self.now + self.start_s
            self.context.workers = SimpleNamespace(status=SimpleNamespace(ready=[self.now] * workers))
        free, ready = [self.now] * self.setting.round_size, []
        for number in range(self.batches or 10**7):
            while len(ready) < max(1, self.setting.backlog):
                order = number + len(ready)
                worker = order % self.setting.round_size
                free[worker] = max(free[worker], self.now) + self.load()
                heapq.heappush(ready, (order, free[worker]))
            self.now = max(self.now, heapq.heappop(ready)[1]) + 1e-6
            if workers:  # the next index goes out before the step
                order = number + len(ready) + 1
                free[order % workers] = max(free[order % workers], self.now) + self.load()
                heapq.heappush(ready, (order, free[order % workers]))
            yield SIZE

    def metrics(self, limits=None):
        loop = Loop(self.context, self.setting, limits or WindowLimits(), int, self.batches, lambda: self.now)
        samples = self.batches and self.batches * SIZE
        return window.metrics(loop.run(self.epoch), self.setting, samples, stream=False)

    def real_epoch_s(self):
        start = self.now
        for batch in self.epoch():
            self.train(batch)
        return self.now - start


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    workers=st.integers(0, 12),
    prefetch=st.integers(1, 6),
    load=st.floats(0.005, 2),
    step=st.sampled_from([0, 0.001, 0.05]),
    start_s=st.floats(0.01, 20),
)
def test_throughput_and_epoch_time_are_true_whatever_the_start_up(workers, prefetch, load, step, start_s):
    options = {"step": lambda _: step, "start_s": start_s, "batches": 2000, "prefetch": prefetch}
    run = Simulation(workers, lambda: load, **options)
    found = run.metrics()
    true_epoch_s = run.real_epoch_s()
    assert found.epoch_s == pytest.approx(true_epoch_s, rel=0.02)
    assert found.batch_s == pytest.approx((true_epoch_s - start_s * bool(workers)) / 2000, rel=0.02)
    assert found.first_batch_s == pytest.approx(start_s * bool(workers) + load, rel=0.01)
    assert found.note == ""


def test_the_backlog_behind_a_slow_first_step_is_not_counted():
    found = Simulation(8, lambda: 0.064, step=lambda number: 3.0 * (number == 0), prefetch=4).metrics()
    assert found.samples_per_s == pytest.approx(8 * SIZE / 0.064, rel=0.01)


def test_slow_rounds_need_only_three():
    assert Simulation(10, lambda: 2.0).metrics().batches == 30


def test_noise_runs_to_the_cap_and_is_admitted():
    noise = random.Random(0)
    found = Simulation(0, lambda: noise.expovariate(50)).metrics()
    assert 1.0 < found.total_s < 1.4
    assert found.note.startswith("Had not settled")


def test_the_rate_counts_rare_long_waits_that_a_median_would_miss():
    loads = iter([0.001] * 9 + [0.021] for _ in range(10**4))
    flat = (load for group in loads for load in group)
    found = Simulation(0, lambda: next(flat)).metrics()
    assert found.batch_s == pytest.approx(0.003, rel=0.05)
    assert found.wait_p95_s == pytest.approx(0.021, rel=0.01)


def test_the_wait_fraction_is_the_share_of_the_loop_without_data():
    found = Simulation(2, lambda: 0.04, step=lambda _: 0.005).metrics()
    assert found.wait_fraction == pytest.approx(0.75, abs=0.01)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_small_dataset_is_timed_over_whole_epochs_without_their_start_up(persistent):
    found = Simulation(4, lambda: 0.05, start_s=0.5, batches=4, persistent_workers=persistent).metrics()
    assert found.samples_per_s == pytest.approx(4 * SIZE / 0.05, rel=0.01)
    assert found.epoch_s == pytest.approx(0.05 + 0.5 * (not persistent), rel=0.01)
    assert found.samples % (4 * SIZE) == 0
    assert "whole epochs of 128 samples" in found.note


@pytest.mark.parametrize("cap", [1, 3, 4, 9, 13, 50])
def test_max_batches_is_never_passed_and_start_up_stays_out(cap):
    found = Simulation(4, lambda: 0.004, start_s=5).metrics(WindowLimits(max_batches=cap))
    assert found.batches == cap
    assert found.samples_per_s == pytest.approx(min(cap, 4) * SIZE / 0.004, rel=0.01)
    assert ("Had not settled" in found.note) == (cap < 16)


def test_the_device_is_synchronised_at_the_windows_edges_only():
    run = Simulation(2, lambda: 0.002)
    queued, waits = [], []

    class Device(Workload):
        def synchronize(self):
            waits.append(len(queued))
            run.now += 0.004 * len(queued)
            queued.clear()

    run.context.workload = Device(None, step=queued.append)
    assert run.metrics().batch_s > 0.004  # the queued work is in the figure
    assert len(waits) == 2
