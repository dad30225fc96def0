"""Reading a few samples in one process, as fingerprints, with the list that a stream works through."""

import gc
import math
import random
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from os import PathLike
from types import FrameType, GeneratorType
from typing import Any

from torch.utils.data import get_worker_info

from dlkit.checks.fingerprints import Fingerprint, fingerprint
from dlkit.checks.reader import READ_S, Reader, within
from dlkit.common.generators import seed_globals
from dlkit.common.notes import is_device_in_fork

PASSES = 5  # over the same indices
STREAM_ITEMS = 4096  # read from a stream
WATCHED_ITEMS = 32
RAISED: Fingerprint = {}  # stands for a read that raised

MOST_ENTRIES = 100_000
_OVER_A_LIST: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))
_PASSING_ON = (GeneratorType, enumerate, map, chain, islice)


@dataclass(frozen=True)
class Reading:
    """What one process read: each pass over the keys, or a stream's one pass."""

    passes: list[list[Fingerprint]]
    ended: bool = False  # the stream ran out
    asked_worker_info: bool = False  # the stream called get_worker_info()
    work: list[str] | None = None  # the stream's `work_list`


def read_keys(keys: Sequence[Any], batched: bool, dataset: Any) -> Reading:
    """Read the keys over and over. Global randomness is fixed for each, so augmentation repeats."""
    deadline = time.perf_counter() + READ_S
    passes: list[list[Fingerprint]] = []
    with _watched():
        while len(passes) < PASSES and (len(passes) < 2 or time.perf_counter() < deadline):
            passes.append(read_pass(Reader(dataset, batched), keys, deadline + READ_S - time.perf_counter()))
    return Reading(passes)


def read_stream(dataset: Any, keep: Callable[[Any], None] | None = None) -> Reading:
    """Read the start of a stream. `keep` is given its first item."""
    prints: list[Fingerprint] = []
    deadline = math.inf
    work: list[str] | None = []

    def read_all(items: Iterator[Any]) -> bool:
        nonlocal deadline, work
        for item in items:
            if not prints:
                deadline = time.perf_counter() + READ_S  # opening and filling a buffer come on top
                work = work_list(stream)
                if keep:
                    keep(item)
            prints.append(fingerprint(item))
            if len(prints) >= STREAM_ITEMS or time.perf_counter() > deadline:
                return False
        return True

    with _watched() as called:
        stream = iter(dataset)
        in_time = read_all(islice(stream, WATCHED_ITEMS))
    ended = in_time and read_all(stream)
    return Reading([prints], ended, "get_worker_info" in called, work)


def read_pass(reader: Reader, keys: Sequence[Any], seconds: float) -> list[Fingerprint]:
    """Read each key once, or as many as there is time for."""
    prints = []
    for position, key in enumerate(within(seconds, keys)):
        seed_globals(position)
        try:
            sample = reader.fetch([key])
            prints.append(fingerprint(sample[0] if reader.batched and type(sample) is list else sample))
        except Exception as error:
            if is_device_in_fork(error):  # another route can read it
                raise
            prints.append(RAISED)  # a trial will report the error
    return prints


@contextmanager
def _watched() -> Iterator[set[str]]:
    """In a worker, note the functions called, and pause after each seek so that a race is sure to show."""
    called: set[str] = set()

    def watch(frame: FrameType, event: str, function: Any) -> None:
        if event == "call":
            called.add(frame.f_code.co_name)
        elif event == "c_return" and function.__name__ in ("seek", "lseek"):
            time.sleep(random.SystemRandom().uniform(0, 0.001))

    sys.setprofile(watch if get_worker_info() else None)
    try:
        yield called
    finally:
        sys.setprofile(None)


def work_list(stream: Iterator[Any]) -> list[str] | None:
    """Return the names or numbers that the outermost loop of a started stream goes over, if it has such."""
    queue = deque([stream])
    while queue:
        iterator = queue.popleft()
        if isinstance(iterator, _PASSING_ON):
            queue.extend(gc.get_referents(iterator))
        elif type(iterator) in _OVER_A_LIST:
            entries = iterator.__reduce__()[1][0]
            if len(entries) <= MOST_ENTRIES and all(
                isinstance(each, str | int | PathLike) for each in entries
            ):
                return list(map(str, entries))
            return None
    return None


def unread(whole: Sequence[str], parts: Sequence[Sequence[str]]) -> int:
    """Count the entries that no worker has, if the workers' lists are parts of the whole."""
    every, taken = set(whole), set(chain(*parts))
    # A loop such as `for _ in range(steps // workers)` counts, and does not say what to read.
    only_counts = all(part == whole[: len(part)] for part in parts)
    if only_counts or len(every) < len(whole) or not taken <= every:
        return 0
    return len(every - taken)
