"""Timing one thread's calls into loaders, by its own clock or by the accelerator's."""

import dis
import inspect
import sys
import threading
import time
import traceback
from collections import deque
from itertools import islice
from typing import Any, NamedTuple

import torch

from dlkit.timing.device import between, busy_stream, same_stream, timing_event
from dlkit.watching.lane import BEGAN, BROKE_OFF, LOOP_LEFT, STOPPED, Lane, Pass

MOST_PENDING = 1024  # calls whose events the device has not reached; older ones get the host's times
# Reading CPU time is slow. So after the first calls, a loop over one loader has it read once in 37.
FULL_CALLS, QUICK_CALLS = 64, 36
LOOK_EVERY = 16  # calls that are accounted in full, between looks for a device and at its queue
EARLY_LOOKS = 4
DRAIN_S = 2  # a device that passes no event for this long is not waited for


class Call(NamedTuple):
    """A call into a loader, by the host's clock. Times are nanoseconds."""

    own: Pass
    samples: int
    keys: Any
    at: int
    wait: int
    gap: int  # since the call before it
    cpu: int


class Events(NamedTuple):
    previous: Any  # after the call before it
    before: Any
    after: Any
    idle: Any  # at the same moment as `before`, but in a stream with no work


def is_asked_by_a_loop() -> bool:
    """From an iterator's `__next__`, say whether a `for` statement or a generator is driving it."""
    frames = islice(traceback.walk_stack(inspect.currentframe()), 2, None)
    frame = next((frame for frame, _ in frames if frame.f_code.co_name != "__next__"), None)
    if frame is None:
        return False
    code = frame.f_code
    return code.co_code[frame.f_lasti] == dis.opmap["FOR_ITER"] or bool(code.co_flags & inspect.CO_GENERATOR)


class Clock:
    """Call `enter` before each call into a loader, and `leave` after it.

    On a GPU, events before and after the call give the device's idle time. They are read once the device has
    passed them. If the device fails, the host's times are used, so that the error is met in the user's code.
    """

    def __init__(self, began: int) -> None:
        self.inside: Pass | None = None  # a loader that another one iterates is part of that one's wait
        self.latest: Pass | None = None
        self._lane, self._began = Lane(), began
        self._asked = self._left = time.perf_counter_ns()
        self._cpu, self._cpu_left = 0, time.process_time_ns()
        self._calls = self._quick = 0
        self._stream: Any = None
        self._idle_stream: Any = None
        self._before = self._previous = self._idle = None
        self._device_at = self._queued = 0  # its latest event's time, and how much work a step leaves it
        self._device_failed = False
        self._pending: deque[tuple[Call, Events | None]] = deque()
        self._lock = threading.RLock()

    @property
    def last_active(self) -> int:
        """When the latest call ended, from the start of the watch."""
        return self._left - self._began

    def enter(self, own: Pass) -> None:
        if not self._quick:
            self._cpu = time.process_time_ns() - self._cpu_left
            if self._stream is not None:
                self._before = self._event(self._stream)
                sampled = self._calls < FULL_CALLS or not self._calls % LOOK_EVERY
                self._idle = self._event(self._idle_stream) if sampled else None
        self._asked = time.perf_counter_ns()
        self.inside = own

    def leave(self, own: Pass, samples: int, keys: Any = None) -> None:
        now = time.perf_counter_ns()
        wait, gap, self._left = now - self._asked, self._asked - self._left, now
        self.inside, own.keys = None, keys
        if self._quick and own is self.latest and own.follow(samples, now - self._began, wait, gap):
            self._quick -= 1
            if not self._quick:
                self._cpu_left = time.process_time_ns()
            return
        cpu = None if self._quick else self._cpu
        self.latest = self.latest if samples == STOPPED else own
        if self._stream is None and not self._pending:
            self._lane.account(own, samples, keys, now - self._began, wait, gap, gap, cpu)
        else:
            self._defer(Call(own, samples, keys, now - self._began, wait, gap, self._cpu))
        self._calls += 1
        searching = self._calls < EARLY_LOOKS or (self._stream is None and not self._calls % LOOK_EVERY)
        if (searching or samples == BEGAN) and not self._device_failed:
            self._look_for_device()
        steady = samples >= 0 and own.alone and self._calls > FULL_CALLS
        self._quick = QUICK_CALLS if steady and self._stream is None and not self._pending else 0
        self._cpu_left = time.process_time_ns()

    def end_step(self, own: Pass | None, *, in_step: bool = False) -> None:
        """Note that the loop has left an epoch, unless it has since gone on to another.

        `in_step` says that it has left only now, so that all the time since the last batch was its step.
        """
        if own is not None and own is self.latest and not self.inside:
            keys = own.keys
            self.enter(own)
            self.leave(own, BROKE_OFF if in_step else LOOP_LEFT, keys)

    def dropped(self, own: Pass, *, by_a_loop: bool) -> None:
        """Note that an unfinished epoch's iterator is gone.

        A `for` loop lets go of it at the end of a step. One in a variable may have been idle for long, and
        `next(iter(loader))` drops it before the step.
        """
        if by_a_loop or sys.exception():
            self.end_step(own, in_step=True)
        elif own.batches > 1:
            self.end_step(own)

    def note_unfinished(self) -> None:
        """From another thread, put the wait or the step that is going on into its loader's record."""
        inside, latest, now = self.inside, self.latest, time.perf_counter_ns()
        if inside:
            inside.record.waiting = inside.unfinished_wait(now - self._began, now - self._asked, None)
        elif latest and latest.batches and not latest.ended and not latest.left:
            latest.record.stepping = now - self._left, latest.keys

    def catch_up(self, *, patient: bool = False) -> None:
        """Account for the calls that the device has passed. If `patient`, wait for an epoch that is over."""
        moved_at = time.monotonic()
        with self._lock:
            while self._pending:
                call, events = self._pending[0]
                times = self._device_times(call, events)
                if times is None and len(self._pending) <= MOST_PENDING:
                    over = self._pending[-1][0].samples < BEGAN
                    if not (patient and over and time.monotonic() - moved_at < DRAIN_S):
                        return
                    time.sleep(0.001)
                    continue
                wait, gap = times or (call.wait, call.gap)
                host = min(call.gap, max(0, gap - self._queued))
                self._device_at = max(call.at, self._device_at + gap + wait)
                self._lane.account(
                    call.own, call.samples, call.keys, self._device_at, wait, gap, host, call.cpu
                )
                self._pending.popleft()
                moved_at = time.monotonic()

    def _look_for_device(self) -> None:
        try:
            if same_stream(stream := busy_stream(), self._stream):
                return
            self._idle_stream = stream and torch.get_device_module(stream.device).Stream(stream.device)
            self._stream, self._previous = stream, None
            self._device_at = max(self._device_at, self.last_active)
        except RuntimeError:
            self._give_up_device()

    def _give_up_device(self) -> None:
        self._stream, self._device_failed = None, True

    def _event(self, stream: Any) -> Any:
        try:
            return None if self._device_failed else timing_event(stream)
        except RuntimeError:
            return self._give_up_device()

    def _defer(self, call: Call) -> None:
        events = None
        if (stream := self._stream) is not None and (after := self._event(stream)) is not None:
            call.own.record.device = str(stream.device)
            events, self._previous = Events(self._previous, self._before, after, self._idle), after
        self._pending.append((call, events))
        self.catch_up()

    def _device_times(self, call: Call, events: Events | None) -> tuple[int, int] | None:
        """Return a call's wait and the gap before it. None means that the device has not got there yet."""
        if events is None or self._device_failed:
            return call.wait, call.gap
        try:
            if not events.after.query():
                return None
            if events.idle is not None and events.idle.query():
                self._queued = max(0, between(events.idle, events.before))
            gap = call.gap if events.previous is None else max(0, between(events.previous, events.before))
            return between(events.before, events.after), gap
        except RuntimeError:
            self._give_up_device()
            return call.wait, call.gap
