"""What a worker does as it reads: its memory and its threads."""

import gc
import re
import sys
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from torch.utils.data import IterableDataset

from dlkit.checks.reader import Reader, spread, within
from dlkit.common.objects import walk
from dlkit.process import workers

GROW_S = 0.25  # for each of two periods of reading
SETTLING_S, SETTLING_READS = 0.15, 500  # a fast reader would otherwise copy every page while it warms up
LONG = 100_000  # items
BUSY_SHARE = 0.15  # of the busiest thread's CPU time


@dataclass(frozen=True)
class WorkerReport:
    """What one worker observed while it read samples."""

    delivered: bool
    growth: tuple[int, int]  # bytes of private memory gained in each of two periods
    reads: int  # in those periods
    length: int | None
    copied: int  # bytes of pickled dataset that the worker was sent; 0 for a fork
    busy_threads: int
    holders: tuple[str, ...] = ()  # the names of the containers that grew, and then of those that are long


def report_on_worker(keys: list[Any], batched: bool, dataset: Any) -> WorkerReport:
    """Read samples in a worker and watch it. `keys` are indices that are known to work."""
    threads = _thread_times()
    samples = _samples(keys, batched, dataset)
    delivered = bool(list(islice(samples, 1)))
    containers = _containers(dataset)
    gc.freeze()  # one full collection copies pages too, but only once
    _private_bytes()
    _read_for(islice(samples, SETTLING_READS), SETTLING_S)
    sizes, reads = [_private_bytes()], 0
    for _ in range(2):
        reads += _read_for(samples, GROW_S)
        sizes.append(_private_bytes())
    spent = [seconds - threads.get(thread, 0.0) for thread, seconds in _thread_times().items()]
    busy = sum(seconds > max(0.05, BUSY_SHARE * max(spent)) for seconds in spent)
    length = None if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized) else len(dataset)
    growth = (sizes[1] - sizes[0], sizes[2] - sizes[1])
    grown = [name for name, each, before in containers if len(each) > before + reads / 4]
    long = [name for name, _, before in containers if before >= LONG]
    return WorkerReport(delivered, growth, reads, length, workers.received_bytes, busy, (*grown, *long))


def _containers(dataset: Any) -> list[tuple[str, Any, int]]:
    """Find what holds Python objects, each of which a worker copies as it reads it, with its length."""
    found = []
    for path, each in walk({"dataset": dataset}):
        of_objects = isinstance(each, np.ndarray) and each.dtype.hasobject and each.ndim
        if isinstance(each, (list, dict, set)) or of_objects:
            found.append((re.findall(r"\w+", path.partition("[")[0])[-1], each, len(each)))
    return found


def _samples(keys: list[Any], batched: bool, dataset: Any) -> Iterator[Any]:
    if isinstance(dataset, IterableDataset):
        yield from dataset
        return
    anywhere = isinstance(dataset, Sized) and all(type(key) is int for key in keys)
    # An `Order` is no use here: a fork's memory grows as it reads a long list of keys.
    pool, reader = range(len(dataset)) if anywhere else keys, Reader(dataset, batched)
    while pool:
        yield from (reader.fetch([pool[place]]) for place in spread(len(pool)))


def _read_for(samples: Iterator[Any], seconds: float) -> int:
    return sum(1 for _ in within(seconds, samples))


def _private_bytes() -> int:
    """Return the memory that is this process's alone, less mapped files. macOS does not tell them apart."""
    if sys.platform == "linux":
        total = dirty = 0
        with Path("/proc/self/smaps").open("rb") as lines:  # psutil's parsing would itself grow the heap
            for line in lines:
                if line.startswith(b"Private_Dirty:"):
                    dirty = int(line.split()[1])
                elif line.startswith(b"Anonymous:"):
                    total += min(dirty, int(line.split()[1]))
        return total * 1024
    if sys.platform == "win32":
        return psutil.Process().memory_info().private
    return 0


def _thread_times() -> dict[int, float]:
    return {thread.id: thread.user_time + thread.system_time for thread in psutil.Process().threads()}
