"""Finding a cache inside a dataset, which each worker would get its own copy of."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from dlkit.checks.reader import Read, Reader, within
from dlkit.common.objects import LRU_CACHE, walk
from dlkit.common.setting import Setting
from dlkit.study.context import TrialContext
from dlkit.study.study import Study
from dlkit.timing.counting import length_of

CACHE_FACTOR, CACHE_S = 2, 2e-4  # a second read that is quicker by both of these came from a cache
REREADS, REREAD_S = 16, 0.1


@dataclass(frozen=True)
class Cache:
    """Reads that were far quicker the second time, with the seconds for one sample."""

    keys: list[Sequence[Any]]  # of each read
    first_s: float
    again_s: float

    @classmethod
    def shown_by(cls, first: Sequence[Read], again: Sequence[Read]) -> "Cache | None":
        first_s, again_s = (statistics.median_low(map(_sample_s, log)) for log in (first, again))
        return cls([read.keys for read in first], first_s, again_s) if _is_cached(first_s, again_s) else None

    def is_lost_in(self, pairs: Sequence[Sequence[Read]]) -> bool:
        """Judge a new process's reads. Each was made twice, as a busy moment slows the second too."""
        lost = [_is_cached(_sample_s(fresh), max(self.again_s, _sample_s(again))) for fresh, again in pairs]
        return sum(lost) > len(lost) / 2

    def dies_with_process(self, study: Study, setting: Setting) -> bool:
        """Say whether the reads are slow again in a new process. The system's own cache lasts."""
        study.forget_process()
        return self.is_lost_in(study.probe(partial(_read_twice, setting, self.keys), 1) or [])


def find_cache(reader: Reader, first: Sequence[Read], reads: int) -> Cache | None:
    """Repeat the `first` of so many reads that this process has made."""
    if not first or _has_small_cache(reader.dataset, reads):
        return None
    first = first[:REREADS]
    return Cache.shown_by(first, [reader.timed(read.keys)[1] for read in within(REREAD_S, first, least=2)])


def _sample_s(read: Read) -> float:
    return read.seconds / len(read.keys)


def _is_cached(first_s: float, again_s: float) -> bool:
    return first_s > max(CACHE_FACTOR * again_s, again_s + CACHE_S)


def _has_small_cache(dataset: Any, reads: int) -> bool:
    """Say whether a `functools.lru_cache` missed at most reads, and cannot hold half of the samples."""
    length = length_of(dataset) or 0
    for _, obj in walk({"dataset": dataset}):
        if type(obj) is LRU_CACHE:
            info = obj.cache_info()
            if info.maxsize is not None and info.misses > reads / 2 and info.maxsize < length / 2:
                return True
    return False


def _read_twice(setting: Setting, keys: list[Sequence[Any]], context: TrialContext) -> list[list[Read]]:
    """Two reads are timed at least, as the first may open files."""
    return [context.reader(setting).log([own, own]) for own in within(REREAD_S, keys, least=2)]
