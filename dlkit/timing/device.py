"""Telling the time by a GPU's clock.

The host runs ahead of the device, so its wait for a batch may cost nothing. An event in the device's queue
notes when the device got there, and the time between two of them shows whether it had work.
"""

import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from dlkit.common.internals import started_devices
from dlkit.timing.trace import Trace

MS = 10**6
TIMED_DEVICES = ("cuda", "xpu")  # MPS waits for the device when an event is read
# Windows' display driver holds commands back in batches. A query sends them on without waiting.
BATCHES_COMMANDS = sys.platform == "win32"
QUEUED_STEPS = 2  # by a trial; one more would only make its end wait longer


def busy_stream() -> Any:
    """Return the current stream of the GPU on which this process holds most memory, without starting one."""
    for kind in started_devices():
        held = {index: kind.memory_reserved(index) for index in range(kind.device_count())}
        if any(held.values()):
            return kind.current_stream(max(held, key=held.__getitem__))
    return None


def same_stream(one: Any, two: Any) -> bool:
    """A torch stream is neither equal nor unequal to None."""
    return one is two if one is None or two is None else bool(one == two)


def timing_event(stream: Any) -> Any:
    """Queue an event that notes when the device reaches it."""
    event = torch.get_device_module(stream.device).Event(enable_timing=True)
    event.record(stream)
    if BATCHES_COMMANDS:
        stream.query()
    return event


def between(earlier: Any, later: Any) -> int:
    """Return the nanoseconds between two events that the device has passed."""
    return int(earlier.elapsed_time(later) * MS)


class Queue(Protocol):
    """Where a step leaves work to be done after it has returned."""

    def mark(self) -> Any:
        """Note the end of the work so far. None means that there is no such queue yet."""

    def wait_for(self, mark: Any) -> None: ...

    def times(self, marks: Sequence[Any]) -> list[int]:
        """Return when each mark was reached, by `time.perf_counter_ns`."""


class DeviceQueue:
    """The queue of whichever GPU the loop turns out to use."""

    def __init__(self) -> None:
        self._stream: Any = None
        self._looks = 2 * QUEUED_STEPS

    def mark(self) -> Any:
        if self._stream is None and self._looks:
            self._stream, self._looks = busy_stream(), self._looks - 1
        return None if self._stream is None else timing_event(self._stream)

    def wait_for(self, mark: Any) -> None:
        mark.synchronize()

    def times(self, marks: Sequence[Any]) -> list[int]:
        (last := self.mark()).synchronize()
        now = time.perf_counter_ns()
        return [now - between(mark, last) for mark in marks]


class DeviceTimes:
    """Marks each step of a trial in a queue, and in the end moves the trace to the queue's times."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._marks: list[tuple[int, Any, Any]] = []  # a row, and the start and the end of its step

    def step(self, row: int, step: Callable[[Any], object], batch: Any) -> None:
        began = self._queue.mark()
        step(batch)
        if began is not None:
            self._marks.append((row, began, self._queue.mark()))
            if len(self._marks) > QUEUED_STEPS:
                self._queue.wait_for(self._marks[-QUEUED_STEPS - 1][2])

    def apply(self, trace: Trace) -> None:
        if not self._marks:
            return
        times = iter(self._queue.times([mark for _, *both in self._marks for mark in both]))
        for row, _, _ in self._marks:
            trace.arrived[row], trace.done[row] = next(times), next(times)
        for row in range(1, len(trace)):
            trace.asked[row] = trace.done[row - 1]
            trace.arrived[row] = max(trace.arrived[row], trace.asked[row])
            trace.done[row] = max(trace.done[row], trace.arrived[row])
        for epoch in trace.epochs[1:]:
            epoch.start = trace.asked[epoch.row]
            epoch.ready = max(epoch.ready, epoch.start)
