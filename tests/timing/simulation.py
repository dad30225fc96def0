"""A simulated DataLoader and training step on a fake clock."""

from collections import deque
from unittest import mock

from dlkit.timing.metrics import metrics
from dlkit.timing.trace import LoaderShape
from dlkit.timing.window import Loop, WindowLimits, record_window

SIZE = 32


class Simulation:
    """Workers that take `load()` seconds a batch, and are given indices in turn as torch gives them."""

    def __init__(
        self,
        workers,
        load,
        *,
        step=lambda number: 0.0,
        start_s=0.3,
        batches=None,
        prefetch=2,
        persistent=False,
    ):
        self.workers, self.load, self.step, self.start_s = workers, load, step, start_s
        self.shape = LoaderShape(
            max(1, workers), workers * prefetch, workers and not persistent, False, batches
        )
        self.now, self.steps, self.ready = 100.0, 0, []

    def train(self, batch):
        self.now += self.step(self.steps)
        self.steps += 1

    def synchronize(self):
        pass

    def epoch(self):
        if self.workers and (self.shape.restarts or not self.ready):
            self.now += self.start_s
            self.ready = [self.clock()] * self.workers
        free, queue = [self.now] * self.shape.round_size, deque()

        def order(number):
            worker = number % len(free)
            free[worker] = max(free[worker], self.now) + self.load()
            queue.append(free[worker])

        for number in range(self.shape.backlog):
            order(number)
        for number in range(self.shape.length or 10**7):
            if not self.workers:
                order(number)
            self.now = max(self.now, queue.popleft()) + 1e-6
            if self.workers:  # the next index goes out before the step
                order(number + self.shape.backlog)
            yield SIZE

    def clock(self):
        return round(self.now * 1e9)

    def trace(self, **limits):
        loop = Loop(self.epoch, int, self.shape, self.train, self.synchronize, lambda: self.ready)
        with mock.patch("time.perf_counter_ns", self.clock):
            return record_window(loop, WindowLimits(**limits))

    def metrics(self, **limits):
        return metrics(self.trace(**limits))

    def real_epoch_s(self):
        start = self.now
        for batch in self.epoch():
            self.train(batch)
        return self.now - start
