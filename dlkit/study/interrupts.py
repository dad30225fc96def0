"""Turning interrupts into a stop, so that none comes between starting a process and recording it."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

SETTLE_S = 0.3  # a second press this soon belongs to the first


class _Handler:
    def __init__(self) -> None:
        self.stops: list[tuple[threading.Event, bool]] = []
        self.latest = -math.inf

    def __call__(self, *_: object) -> None:
        before, self.latest = self.latest, time.monotonic()
        if self.latest - before > SETTLE_S:
            for stop, _raises in self.stops:
                stop.set()
            if any(raises for _stop, raises in self.stops):
                raise KeyboardInterrupt


@contextmanager
def stop_on_interrupt(
    stop: threading.Event | None = None, *, raises: bool = False
) -> Iterator[threading.Event]:
    """Set `stop` at an interrupt. `raises` also raises it, to end the user's code in this process."""
    stop, previous = stop or threading.Event(), signal.getsignal(signal.SIGINT)
    if not callable(previous) or threading.current_thread() is not threading.main_thread():
        yield stop
        return
    handler = previous if isinstance(previous, _Handler) else _Handler()
    handler.stops.append((stop, raises))
    signal.signal(signal.SIGINT, handler)
    try:
        yield stop
    finally:
        handler.stops.pop()
        while handler is not previous and (left := handler.latest + SETTLE_S - time.monotonic()) > 0:
            time.sleep(left)
        signal.signal(signal.SIGINT, previous)
