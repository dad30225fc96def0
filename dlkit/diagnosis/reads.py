"""The jobs that time reads in other ways than the loader's: one by one, in the order of storage, in bulk."""

import inspect
import statistics
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from itertools import cycle, islice
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import psutil
from torch.utils.data import Subset

from dlkit.checks.reader import MOST_KEYS, READ_S, Read, Reader, spread
from dlkit.common.objects import walk
from dlkit.common.scrubbing import scrubbed
from dlkit.common.setting import Setting
from dlkit.study.caches import Cache, find_cache
from dlkit.study.context import TrialContext
from dlkit.timing.counting import length_of

SCAN_S = 2.0
OUTLIER = 10  # times a usual sample
OUTLIER_S = 0.004  # and at least this much longer, which the scheduler alone does not repeat


@dataclass(frozen=True)
class Scan:
    """Samples that were timed one by one, in the sampler's order."""

    log: list[Read]
    again: list[Read]  # the outliers, timed a second time
    cache: Cache | None = None
    dearest_s: float = 0.0  # the usual cost in the epoch's slowest part, whose samples are no outliers

    @property
    def median_s(self) -> float:
        return statistics.median(read.seconds for read in self.log)

    @property
    def outliers(self) -> list[Read]:
        """The reads that took far longer than the rest, slowest first."""
        limit = self._limit_s
        return sorted((read for read in self.log if read.seconds >= limit), key=lambda read: -read.seconds)

    @property
    def slow(self) -> dict[str, float]:
        """The seconds of the samples that were outliers both times, by index."""
        limit = self._limit_s
        return {
            scrubbed(str(once.keys[0])): min(once.seconds, again.seconds)
            for once, again in zip(self.outliers, self.again, strict=False)
            if again.seconds >= limit
        }

    @property
    def _limit_s(self) -> float:
        usual_s = max(self.median_s, self.dearest_s)
        return max(OUTLIER * usual_s, usual_s + OUTLIER_S)


def scan_samples(setting: Setting, dearest_s: float, context: TrialContext) -> Scan:
    reader = context.reader(setting)
    log = reader.log(([key] for key in context.order(setting).keys[:MOST_KEYS]), SCAN_S)
    once = Scan(log, [], find_cache(reader, log, len(log)), dearest_s)
    return replace(once, again=reader.log((read.keys for read in once.outliers), SCAN_S / 2))


@dataclass(frozen=True)
class Ordered:
    """Seconds for one sample."""

    seconds: float  # when read in order
    read_bytes: float  # from files, for a sample in the loader's own order; 0 where the system does not say
    length: int
    subsets: list[str]  # the paths of those that stand between an index and its place, outermost first


def time_in_order(setting: Setting, context: TrialContext) -> Ordered | None:
    """None means that the keys are not positions."""
    reader, own = context.reader(setting), next(context.order(setting).spread_batches(), [])
    dataset, length = reader.dataset, length_of(reader.dataset)
    if not (length and own and reader.batched and all(isinstance(key, (int, np.integer)) for key in own)):
        return None
    reader.fetch(own[:1])
    before = _bytes_read()
    reader.fetch(sampled := own[1:9])
    read_bytes = (_bytes_read() - before) / max(1, len(sampled))
    subsets = _subsets(dataset, length)
    stored: Any = range(length)
    if subsets:
        places = reduce(
            lambda outer, each: np.asarray(each.indices)[outer], subsets.values(), np.arange(length)
        )
        stored = np.argsort(places)
    keys = list(map(int, stored[length // 4 :][:MOST_KEYS]))
    return Ordered(_seconds_in_order(reader, keys, len(own)), read_bytes, length, list(subsets))


def _subsets(dataset: Any, length: int) -> dict[str, Any]:
    """Find the splits that scatter the samples over their storage, even inside other wrappers."""
    found = {}
    for path, each in walk({"dataset": dataset}):
        if isinstance(each, Subset) and path.partition(".")[0] == "dataset" and len(each) == length:
            found[path.removeprefix("dataset")], length = each, length_of(each.dataset) or 0
    return found


def _seconds_in_order(reader: Reader, keys: Sequence[int], batch_size: int) -> float:
    """Read on from the first key, which does not count as it has to seek."""
    reader.fetch(keys[:1])
    each = batch_size if hasattr(reader.dataset, "__getitems__") else min(batch_size, 4)
    log = reader.log((keys[at : at + each] for at in range(1, len(keys), each)), READ_S)
    return sum(read.seconds for read in log) / max(1, sum(len(read.keys) for read in log))


def _bytes_read() -> int:
    if sys.platform == "linux":
        with suppress(AttributeError, OSError, ValueError, psutil.Error):  # some sandboxes hide the counters
            return psutil.Process().io_counters().read_chars
    elif sys.platform == "win32":
        return psutil.Process().io_counters().read_bytes
    return 0


class Hiding(NamedTuple):
    path: str  # from the dataset
    wrapper: Any
    hidden: Any  # a dataset somewhere inside, whose batched fetch is never called


def hiding_wrapper(dataset: Any) -> Hiding | None:
    """Find a batched fetch, and the nearest wrapper round it that has none. No user's code is called."""
    datasets = {
        path: each
        for path, each in walk({"": dataset})
        if hasattr(type(each), "__getitem__") and hasattr(type(each), "__len__")
    }
    for path, each in datasets.items():
        if not _fetches_in_bulk(each):
            continue
        around = [path[:end] for end, mark in enumerate(path) if mark == "." and path[:end] in datasets]
        hiding = [outer for outer in around if not isinstance(datasets[outer], Subset)]
        if hiding and not any(_fetches_in_bulk(datasets[outer]) for outer in hiding):
            return Hiding(hiding[-1], datasets[hiding[-1]], each)
    return None


def _fetches_in_bulk(dataset: Any) -> bool:
    """A Subset only passes a batch's indices on."""
    has_method = inspect.getattr_static(dataset, "__getitems__", None) is not None
    return has_method and not isinstance(dataset, Subset)


def time_hidden_fetch(size: int, context: TrialContext) -> tuple[float, float] | None:
    """Return the seconds for so many samples of the hidden dataset: one by one, and in one call."""
    if not (hiding := hiding_wrapper(context.workload.dataset)):
        return None
    part = hiding.hidden
    keys = list(islice(cycle(spread(len(part))), 2 * size + 1))
    singly = Reader(part, batched=False)
    singly.fetch([keys.pop()])
    _, together = Reader(part).timed(keys[:size])
    log = singly.log(([key] for key in keys[size:]), READ_S)
    return size * fmean(read.seconds for read in log), together.seconds
