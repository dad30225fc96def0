"""Freeing the user's multiprocessing locks, which stay taken if a worker is ended while it holds one."""

from collections.abc import Mapping
from multiprocessing.synchronize import Lock, Semaphore
from typing import Any

from dlkit.process.objects import walk

MOST_PERMITS = 1024
HELD_S = 0.05  # a permit that does not come free in this time has lost its holder


class SharedLocks:
    """The locks and semaphores in the user's objects, each with the permits that it had to begin with."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        locks = [obj for _, obj in walk(parts) if issubclass(type(obj), (Lock, Semaphore))]
        self._permits = [(lock, _free_permits(lock, MOST_PERMITS, 0)) for lock in locks]

    def restore(self) -> None:
        """Give back the permits that ended processes took with them."""
        for lock, permits in self._permits:
            for _ in range(permits - _free_permits(lock, permits, HELD_S)):
                lock.release()


def _free_permits(lock: Lock | Semaphore, most: int, wait_s: float) -> int:
    taken = 0
    while taken < most and lock.acquire(timeout=wait_s):
        taken += 1
    for _ in range(taken):
        lock.release()
    return taken
