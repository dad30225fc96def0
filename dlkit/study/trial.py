"""One trial: the timed loop. It is the same on every route."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from dlkit.common.setting import Setting
from dlkit.process.faults import Failure, JobError
from dlkit.process.job import TrialContext
from dlkit.timing import window
from dlkit.timing.counting import counted, length_of
from dlkit.timing.window import Epoch, Metrics, WindowLimits

LOOK_S = 0.02  # between looks at the window


def run_trial(setting: Setting, limits: WindowLimits, context: TrialContext) -> Metrics:
    """Time the workload at one setting."""
    workload = context.workload
    plain = context.loader(setting)
    length = None if workload.is_stream else length_of(plain)
    loader, count = counted(plain)
    if workload.count is not None:
        count = _users_count(workload.count)
    loop = Loop(context, setting, limits, count, length)
    epochs = loop.run(lambda: context.iterate(loader))
    if not epochs:
        raise JobError(_no_batches(setting))
    if context.workers and not context.workers.processes:
        cause = f"{type(loader).__name__} started no workers, so it ignores the settings that it is given"
        raise JobError(Failure("error", cause, "Pass the DataLoader inside it, or its dataset."))

    first = epochs[0]
    batches = len(first.done) if first.whole else length_of(plain)
    samples = None if batches is None else batches * first.samples[-1] / len(first.done)
    found = window.metrics(epochs, setting, samples, stream=workload.is_stream)
    if not found.samples_per_s:
        raise JobError(Failure("error", "Every batch held 0 samples", "Check `count` and the sampler."))
    note = f"{found.note} {context.workers.caveat if context.workers else ''}".strip()
    return replace(found, note=note, epoch_s=None if loop.spent else found.epoch_s)


class Loop:
    """Feeds batches to the step and keeps the timestamps, until they are enough."""

    def __init__(
        self,
        context: TrialContext,
        setting: Setting,
        limits: WindowLimits,
        count: Callable[[Any], int],
        length: int | None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._context, self._setting, self._limits = context, setting, limits
        self._count, self._length, self._clock = count, length, clock
        self._epochs: list[Epoch] = []
        self.spent = False  # the data could be read only once

    def run(self, start: Callable[[], Iterator[Any]]) -> list[Epoch]:
        """Take a steady window from the first epoch or, if that is too short, whole epochs."""
        if (device := self._context.workload.device) != "cpu":
            if (index := torch.device(device).index) is not None:
                torch.accelerator.set_device_index(
                    index
                )  # for the pinning thread, and a step's own `.cuda()`
            torch.empty(1, device=device)  # the device's own start-up is in no figure
        while True:
            now = self._clock()
            epoch = Epoch(start=now, ready=now)
            self._epochs.append(epoch)
            if self._feed(epoch, start()):
                return self._epochs
            if not epoch.done:
                self.spent = True
                return self._epochs[:-1]
            if not epoch.whole and self._ends_trial(epoch):
                return self._epochs

    def _feed(self, epoch: Epoch, batches: Iterator[Any]) -> bool:
        """Run one epoch, and say whether the trial ended before the batches did."""
        context, clock, count = self._context, self._clock, self._count
        workload, pinned = context.workload, self._setting.pin_memory
        works = workload.step is not None or workload.device != "cpu"
        done, waits, totals = epoch.done, epoch.waits, epoch.samples
        asked, samples, look_at = epoch.start, 0, -math.inf
        edges = {self._length, self._limits.max_batches}
        edges.add(window.last_steady(self._length or 0, self._setting))
        for batch in batches:
            waits.append(clock() - asked)
            samples += count(batch)
            if works:
                context.stepping = True
                workload.train(workload.transfer(batch, pinned=pinned))
                context.stepping = False
            done.append(asked := clock())
            totals.append(samples)
            context.batches += 1
            if (
                len(done) == 1
                and context.workers
                and (ready := context.workers.status.ready[:])
                and min(ready) > epoch.start
            ):
                epoch.ready, epoch.held_s = max(ready), max(ready) - ready[0]
            if len(done) in edges or (asked >= look_at and len(done) % self._setting.round_size == 0):
                if self._look(epoch):
                    return True
                asked, look_at = done[-1], done[-1] + LOOK_S
        return False

    def _look(self, epoch: Epoch) -> bool:
        """Open or close the window if it is time, and say whether the trial is over."""
        setting, limits, batches = self._setting, self._limits, len(epoch.done)
        self._context.checkpoint()
        if batches == self._length:
            return self._ends_trial(epoch)
        if epoch is not self._epochs[0]:
            return False
        limit = math.inf if self._length is None else window.last_steady(self._length, setting)
        if batches == limits.max_batches:
            self._edge(epoch)
            closed = int(min(limit, batches // setting.round_size * setting.round_size))
            epoch.opened = epoch.opened if 0 < epoch.opened < closed else setting.backlog or 1
            epoch.closed = closed if closed > epoch.opened else 0
            return True
        if batches > limit or batches % setting.round_size:
            return False
        if not epoch.opened:
            if window.may_open(epoch, setting):
                self._edge(epoch)
                epoch.opened = batches
            return False
        if window.may_close(epoch, setting, limits) or (
            batches == limit and window.has_window(replace(epoch, closed=batches), setting, limits)
        ):
            self._edge(epoch)
            epoch.closed = batches
        return bool(epoch.closed)

    def _ends_trial(self, epoch: Epoch) -> bool:
        """Close an epoch that ran to its end, and say whether the trial is over."""
        self._edge(epoch)
        epoch.whole = True
        return window.enough_epochs(self._epochs, self._limits)

    def _edge(self, epoch: Epoch) -> None:
        """Make the latest timestamp include the work that is still queued on the device."""
        before = self._clock()
        self._context.workload.synchronize()
        epoch.done[-1] += self._clock() - before


def _users_count(count: int | Callable[[Any], int]) -> Callable[[Any], int]:
    return (lambda batch: int(count(batch))) if callable(count) else lambda _batch: count


def _no_batches(setting: Setting) -> Failure:
    if setting.drop_last:
        cause = f"drop_last leaves no batch, as there are fewer than {setting.batch_size} samples to fill one"
        return Failure("skipped", cause, "Use a smaller batch_size or drop_last=False.")
    return Failure("error", "The loader gave no batches", "Check that the data is not empty or used up.")
