"""`cached`: doing work once that gives the same result each time."""

import inspect
import math
import re
from collections.abc import Callable, Hashable, Sequence
from numbers import Real
from pathlib import Path
from types import EllipsisType, FrameType
from typing import Any, TypeVar, overload

from torch.utils.data import DataLoader, Dataset, IterableDataset

from dlkit.caching.datasets import CachedDataset
from dlkit.caching.functions import CachedFunction

T = TypeVar("T")

_READ = re.compile(r"\w+(\.\w+)*(\[:\d+\])?")


@overload
def cached(
    target: EllipsisType = ..., *, max_mb: float | None = None, reads: Sequence[str] = ()
) -> Callable[[T], T]: ...
@overload
def cached(target: T, *, max_mb: float | None = None, reads: Sequence[str] = ()) -> T: ...
def cached(target: Any = ..., *, max_mb: float | None = None, reads: Sequence[str] = ()) -> Any:
    """Keep the results of a function, a method or a map-style dataset, for all workers and epochs.

    A result is found again by its arguments, and each call gets a copy that it may change. One whose making
    drew a random number is not kept. The cache ends with this process.

    Args:
        target: What to cache. Left out, a decorator is returned.
        max_mb: The most MiB to keep. By default, all caches together take up to half of the free memory.
        reads: What else a function's result depends on, such as `["self.size", "SCALE"]`. If one of those
            changes, results are made anew.
    """
    if isinstance(reads, str) or not all(isinstance(each, str) and _READ.fullmatch(each) for each in reads):
        raise TypeError(f"reads={reads!r} is not a list of names; write it as ['self.size', 'SCALE'].")
    if max_mb is not None:
        if isinstance(max_mb, bool) or not isinstance(max_mb, Real):
            raise TypeError(f"max_mb={max_mb!r} is not a number; pass MiB, such as 4096.")
        if not 0 < max_mb < math.inf:
            raise ValueError(f"max_mb={max_mb} is not a size; pass MiB above 0, or leave it out.")
    limit = None if max_mb is None else int(max_mb * 2**20)
    if target is ...:
        return lambda later: _cached(later, limit, reads, inspect.currentframe())
    return _cached(target, limit, reads, inspect.currentframe())


def _cached(target: Any, limit: int | None, reads: Sequence[str], called: FrameType | None) -> Any:
    if reason := _refusal(target):
        raise TypeError(f"cached cannot take {reason}.")
    if isinstance(target, (CachedDataset, CachedFunction)):
        if limit is None and not reads:
            return target
        target = target.wrapped if isinstance(target, CachedDataset) else target.__wrapped__
    if reads and not hasattr(target, "__code__"):
        raise TypeError(f"reads={reads!r} needs a function or a method, and not a {type(target).__name__}.")
    if callable(target) and not isinstance(target, Dataset):
        return CachedFunction(target, limit, reads, _place(called and called.f_back))
    return CachedDataset(target, limit)


def _refusal(target: Any) -> str:
    name = type(target).__name__
    if isinstance(target, DataLoader):
        return "a DataLoader; pass its dataset, and build the loader on the result"
    if isinstance(target, IterableDataset) or inspect.isgenerator(target):
        return f"a stream ({name}), whose samples have no index; cache the function that loads each one"
    if isinstance(target, type):
        return f"the class {target.__name__}; pass an instance, or put @dlkit.cached on a method"
    if isinstance(target, (staticmethod, classmethod, property)):
        return f"a {name}; put @dlkit.cached below @{name}"
    if inspect.isgeneratorfunction(target) or inspect.iscoroutinefunction(target):
        return f"{target.__name__}, whose result can be used only once; cache a function that returns data"
    if isinstance(target, (str, bytes)) or not (callable(target) or hasattr(type(target), "__getitem__")):
        return f"{target!r:.40}; pass a function, a method or a map-style dataset, and any size as max_mb="
    return ""


def _place(frame: FrameType | None) -> Hashable | None:
    """Tell the statement that is running, if it is outside any function in a file. An edit makes another."""
    if frame is None or frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return None
    file = Path(frame.f_code.co_filename)
    if not file.is_file():
        return None
    return str(file.resolve()), file.stat().st_mtime_ns, frame.f_lineno, frame.f_lasti
