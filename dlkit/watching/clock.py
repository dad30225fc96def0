"""Timing one thread's calls into loaders, by its own clock or by the accelerator's."""

import threading
import time
from collections import deque
from typing import Any

import torch

from dlkit.watching.lane import BEGAN, LEFT, STOPPED, Lane, Pass

MOST_PENDING = 1024  # calls whose events the device has not reached; older ones get the host's times
# Reading CPU time is slow. So after the first calls, a loop over one loader has it read once in 37.
FULL_CALLS, QUICK_CALLS = 64, 36
LOOK_EVERY = 16  # calls that are accounted in full, between looks for the device in use
EARLY_LOOKS = 4
MS = 10**6


def busy_stream() -> Any:
    """Return the current stream of the GPU on which this process holds most memory, without starting one."""
    for kind in (torch.cuda, torch.xpu):
        if kind.is_initialized():
            held = {index: kind.memory_reserved(index) for index in range(kind.device_count())}
            if any(held.values()):
                return kind.current_stream(max(held, key=held.__getitem__))
    return None


def timing_event(stream: Any) -> Any:
    """Queue an event that notes when the device reaches it."""
    event = torch.get_device_module(stream.device).Event(enable_timing=True)
    event.record(stream)
    return event


class Clock:
    """Call `enter` before each call into a loader, and `leave` after it.

    On a GPU the host runs ahead, so its wait may cost nothing. Events before and after the call give the
    device's idle time. They are read once the device has passed them, and never waited for.
    """

    def __init__(self, began: int) -> None:
        self.inside = False  # a loader that another one iterates is part of that one's wait
        self.latest: Pass | None = None
        self._lane, self._began = Lane(), began
        self._asked = self._left = time.perf_counter_ns()
        self._cpu, self._cpu_left = 0, time.process_time_ns()
        self._calls = self._quick = 0
        self._stream: Any = None
        self._before = self._previous = None
        self._pending: deque[tuple[Any, ...]] = deque()
        self._lock = threading.RLock()

    def enter(self) -> None:
        if not self._quick:
            self._cpu = time.process_time_ns() - self._cpu_left
            if self._stream is not None:
                self._before = timing_event(self._stream)
        self.inside = True
        self._asked = time.perf_counter_ns()

    def leave(self, own: Pass, samples: int, keys: Any = None) -> None:
        now = time.perf_counter_ns()
        self.inside = False
        wait, gap, self._left = now - self._asked, self._asked - self._left, now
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
            self._defer(own, samples, keys, now - self._began, wait, gap)
        self._calls += 1
        look = self._calls < EARLY_LOOKS or not self._calls % LOOK_EVERY or samples == BEGAN
        if look and (stream := busy_stream()) != self._stream:
            self._stream, self._previous = stream, None
        steady = samples >= 0 and own.alone and self._calls > FULL_CALLS
        self._quick = QUICK_CALLS if steady and self._stream is None and not self._pending else 0
        self._cpu_left = time.process_time_ns()

    def end_step(self, own: Pass | None) -> None:
        """Note that the loop has left an epoch, unless it has since gone on to another."""
        if own is not None and own is self.latest and not self.inside:
            self.enter()
            self.leave(own, LEFT)

    def catch_up(self) -> None:
        """Account for the calls that the device has passed."""
        with self._lock:
            while self._pending:
                (previous, before, after), own, samples, keys, at, wait, host, cpu = self._pending[0]
                gap = host
                if after is not None and after.query() and (previous is None or previous.query()):
                    wait = int(before.elapsed_time(after) * MS)
                    gap = host if previous is None else max(0, int(previous.elapsed_time(before) * MS))
                elif after is not None and len(self._pending) <= MOST_PENDING:
                    return
                self._lane.account(own, samples, keys, at, wait, gap, host, cpu)
                self._pending.popleft()

    def _defer(self, own: Pass, samples: int, keys: Any, at: int, wait: int, gap: int) -> None:
        after = None
        if self._stream is not None:
            after, own.record.device = timing_event(self._stream), str(self._stream.device)
        events, self._previous = (self._previous, self._before, after), after
        self._pending.append((events, own, samples, keys, at, wait, gap, self._cpu))
        self.catch_up()
