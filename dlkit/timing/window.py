"""When a trial's warm-up ends, and when it has measured enough."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from dlkit.timing.device import DeviceTimes, Queue
from dlkit.timing.metrics import UNSETTLED, Span, epoch_parts, relative_error, warm_epochs, window_parts
from dlkit.timing.trace import SECOND, LoaderShape, Recorder, Trace

WARM_S = 0.08  # page faults and cold caches slow a new process for about this long
STARVED_S = 0.25  # a loop that has only waited for this long has no backlog to skip
STARVED_WAIT_SHARE = 0.9
SETTLED = 0.015  # a relative standard error at which a trial may stop
LEAST_NARROWING = 0.1  # a trial goes on only if that would take this share off its whole error
BETWEEN_LOOKS_S = 0.02  # between two evaluations of the rule
EARLY_STEPS = 3  # these may compile, choose kernels or capture graphs
SLOW_STEP_FACTOR, SLOW_STEP_S = 1.25, 0.02  # an early step is slow if it exceeds the fastest by both of these
LATE_STEPS, LATE_FACTOR = 20, 10  # one more of this many is warm-up if it takes this many median steps


@dataclass(frozen=True)
class WindowLimits:
    """How long a trial measures."""

    min_s: float = 0.3
    max_s: float = 1.0
    max_batches: int | None = None
    most_warm_rounds: float = math.inf  # of the backlog that is let pass before the window
    spread: float = 0.0  # how far the rate moves from one process to the next, if that is known


@dataclass(frozen=True)
class Loop:
    """A training loop to time."""

    start: Callable[[], Iterable[Any]]  # begins an epoch
    count: Callable[[Any], int]  # the samples in a batch
    shape: LoaderShape
    step: Callable[[Any], object] | None = None
    synchronize: Callable[[], None] = lambda: None  # waits for a device that has no `queue` to read
    ready_times: Callable[[], Sequence[int]] = tuple  # when each worker had started
    on_batch: Callable[[], None] = lambda: None
    draw_s: Callable[[], float] = lambda: 0.0  # how long the sampler took to begin the epoch
    queue: Queue | None = None  # where the step may leave work, whose times then count


def record_window(loop: Loop, limits: WindowLimits) -> Trace:
    """Run a loop until its first epoch has held a steady window or, if it is too short, for whole epochs."""
    trace = Trace(loop.shape)
    recorder, rule = Recorder(trace, loop.count), _StopRule(trace, limits, loop.synchronize)
    device = DeviceTimes(loop.queue) if loop.queue else None
    while not rule.over:
        for number, batch in enumerate(recorder.record(loop.start, rule.after_batch)):
            epoch = trace.epochs[-1]
            if not number:
                epoch.draw_s = loop.draw_s()
                if (ready := loop.ready_times()) and min(ready) > epoch.start:
                    epoch.ready, epoch.held = max(ready), max(ready) - ready[0]
            if loop.step and not rule.skipping:
                if device:
                    device.step(len(trace), loop.step, batch)
                else:
                    loop.step(batch)
            loop.on_batch()
        rule.after_epoch()
    if device:
        device.apply(trace)
    return trace


class _StopRule:
    """Marks the warm-up and the window in a trace as it grows, and says when the trial is over."""

    def __init__(self, trace: Trace, limits: WindowLimits, synchronize: Callable[[], None]) -> None:
        self._trace, self._limits, self._synchronize = trace, limits, synchronize
        self._round, self._backlog = trace.shape.round_size, trace.shape.backlog
        self._length = None if trace.shape.stream else trace.shape.length
        # The end of the last whole round before the workers run out of batches to load.
        self._last_steady = math.inf
        if self._length is not None:
            self._last_steady = max(0, self._length - max(1, self._backlog)) // self._round * self._round
        self._edges = {self._length, limits.max_batches, self._last_steady}
        self._opened = self._look_at = self._skip_until = 0
        self._skip_to = 0  # the batch at which the pile behind a slow step is used up
        self._late_step_seen = False
        self._ended = False  # the current epoch
        self.skipping = False  # batches are being taken without a step
        self.over = False

    def after_batch(self, now: int) -> bool:
        batches = len(self._trace) - self._trace.epochs[-1].row
        if len(self._trace) == EARLY_STEPS + 1:
            steps = self._trace.steps(range(EARLY_STEPS + 1))
            slow = [
                row for row in range(EARLY_STEPS) if steps[row] > SLOW_STEP_FACTOR * min(steps) + SLOW_STEP_S
            ]
            self._leave_out(slow, min(steps))
        elif self.skipping and (batches >= self._skip_to or now >= self._skip_until):
            self.skipping, self._trace.warm_from = False, batches + self._round
        if batches in self._edges or (now >= self._look_at and batches % self._round == 0):
            self._look_at = now + int(BETWEEN_LOOKS_S * SECOND)
            if batches == self._length:
                self._end_epoch()
            elif len(self._trace.epochs) == 1:
                self._look(batches)
        return self.over

    def after_epoch(self) -> None:
        trace = self._trace
        if trace.epochs[-1].row == len(trace):
            trace.epochs.pop()
            trace.repeatable, self.over = False, True
        elif not self.over and not self._ended:
            self._end_epoch()
        self._ended = self.skipping = False

    def _leave_out(self, slow: list[int], usual_s: float) -> None:
        """Keep slow early steps out of the figures, along with the batches that piled up during them.

        A loop that steps through that pile looks well fed for long after, as workers keep adding to it. So
        it is taken without stepping, for no longer than it took to build up.
        """
        trace = self._trace
        if not slow:
            return
        trace.warm_from, self._opened = slow[-1] + 1, 0
        if self._backlog and len(trace.epochs) == 1:
            trace.warm_from = len(trace) + self._backlog + self._round
            most = self._limits.max_batches or math.inf
            self.skipping = trace.warm_from + 2 * self._round <= min(self._last_steady, most)
            excess = sum(trace.done[row] - trace.arrived[row] - int(usual_s * SECOND) for row in slow)
            self._skip_to, self._skip_until = len(trace) + self._backlog, trace.done[-1] + excess
            if not self.skipping:  # no window fits after the pile, so nothing in this epoch is warm
                trace.warm_from = int(min(self._length or math.inf, most))

    def _look(self, batches: int) -> None:
        """Open or close the window if it is time."""
        if batches == self._limits.max_batches:
            closed = int(min(self._last_steady, batches // self._round * self._round))
            warm_from = self._trace.warm_from
            wanted = (self._opened, warm_from, max(self._backlog, EARLY_STEPS if warm_from else 1))
            starts = (math.ceil(row / self._round) * self._round for row in wanted if row)
            self._close(next((range(row, closed) for row in starts if row < closed), range(0)))
        elif batches > self._last_steady or batches % self._round:
            return
        elif not self._opened:
            if self._is_warm():
                self._include_device()
                self._opened = batches
        elif self._is_enough(rows := range(self._opened, batches)) and not self._reopen(rows):
            self._close(rows)

    def _reopen(self, rows: range) -> bool:
        """Begin the window later if one early step took much of it, as when a new shape is compiled."""
        trace, most = self._trace, min(self._last_steady, self._limits.max_batches or math.inf)
        if self._late_step_seen or rows.stop + len(rows) + self._backlog > most:
            return False
        steps = trace.steps(range(trace.warm_from, rows.stop))
        usual_s, slowest = statistics.median(steps), trace.warm_from + steps.index(max(steps))
        lone = max(steps) > max(LATE_FACTOR * usual_s, trace.seconds_in(rows) / 3, self._limits.min_s / 2)
        if lone and rows.start <= slowest < LATE_STEPS:
            self._late_step_seen = True
            self._leave_out([slowest], usual_s)
        return self._late_step_seen

    def _is_warm(self) -> bool:
        trace, ready = self._trace, self._trace.epochs[0].ready
        if len(trace) < trace.warm_from:
            return False
        elapsed = (trace.done[-1] - ready) / SECOND
        if len(trace) >= min(self._backlog, self._limits.most_warm_rounds * self._round):
            return (trace.done[-1] - trace.done[0]) / SECOND >= WARM_S or elapsed >= STARVED_S
        busy_s = sum(trace.steps(range(len(trace))))
        return elapsed >= STARVED_S and busy_s <= (1 - STARVED_WAIT_SHARE) * elapsed

    def _is_enough(self, rows: range) -> bool:
        parts, seconds = window_parts(self._trace, rows), self._trace.seconds_in(rows)
        if len(parts) < 2 or self._steps_unjudged():
            return False
        if rows.stop == self._last_steady:
            return seconds >= self._limits.min_s / 2
        return seconds >= self._limits.max_s or self._is_settled(parts, seconds)

    def _is_settled(self, parts: Sequence[Span], seconds: float) -> bool:
        """Say whether the error is small, or so much of it lies between processes that time cannot help."""
        limits, error = self._limits, relative_error(parts)
        if seconds < limits.min_s or error > UNSETTLED:
            return False
        whole = math.hypot(error, limits.spread)
        whole_at_limit = math.hypot(error * math.sqrt(seconds / limits.max_s), limits.spread)
        return error <= SETTLED or (limits.spread > 0 and whole_at_limit >= (1 - LEAST_NARROWING) * whole)

    def _steps_unjudged(self) -> bool:
        """Say whether some steps may yet turn out to be slow early ones."""
        trace = self._trace
        return len(trace) <= EARLY_STEPS and max(trace.steps(range(len(trace)))) > SLOW_STEP_S

    def _close(self, rows: range) -> None:
        self._include_device()
        self._trace.window, self.over = rows, True

    def _end_epoch(self) -> None:
        self._include_device()
        self._trace.epochs[-1].whole = self._ended = True
        self.over = self._enough_epochs()

    def _enough_epochs(self) -> bool:
        trace, limits = self._trace, self._limits
        if limits.max_batches and len(trace) + len(trace.rows(len(trace.epochs) - 1)) > limits.max_batches:
            return True
        if trace.epochs[-1].row < trace.warm_from or self._steps_unjudged():
            return False
        elapsed = (trace.done[-1] - trace.done[0]) / SECOND
        if elapsed < limits.min_s:  # spares a tiny dataset the work below after every epoch
            return False
        return elapsed >= limits.max_s or self._is_settled(epoch_parts(trace, warm_epochs(trace)), elapsed)

    def _include_device(self) -> None:
        """Extend the latest batch's time by the work that is still queued on the device."""
        before = time.perf_counter_ns()
        self._synchronize()
        self._trace.done[-1] += time.perf_counter_ns() - before
