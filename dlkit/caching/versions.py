"""A digest of what some objects hold and read, so that a cache notices when the user changes them."""

import marshal
import re
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import date, timedelta
from functools import partial
from hashlib import blake2b
from itertools import islice
from numbers import Number
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import torch

from dlkit.caching.reads import attributes_of, shared_reads, value_named

OUTLINE_DEPTH = 6
# So many stand for a container or an array that is too large to read whole.
SAMPLED_ITEMS, SAMPLED_ELEMENTS = 32, 1024
MOST_DIGESTED_BYTES = 2**24
QUICK_S = 3e-4
_PLAIN = {int, float, str, bytes, bool, type(None)}
_TOLD_BY_REPR = (
    Number,
    str,
    range,
    slice,
    PurePath,
    date,
    timedelta,
    re.Pattern,
    np.generic,
    np.dtype,
    torch.dtype,
    torch.device,
)
_NAMED = (type, ModuleType, BuiltinFunctionType, np.ufunc)


class _Digested(NamedTuple):
    value: Any  # so that no other object gets its id
    digest: Any
    until: float


class Versions:
    """Equal objects get one digest in every process. Attributes with the `ignored` names do not count.

    What is not quick to read is read again only after `patience` times as long as it took.
    """

    def __init__(self, ignored: Collection[str] = (), patience: float = 200) -> None:
        self._ignored, self._patience = ignored, patience
        self._large: dict[int, _Digested] = {}
        self._reads: dict[Any, list[tuple[str, FunctionType]]] = {}

    def of(self, value: Any) -> bytes:
        return blake2b(marshal.dumps(self._outline(value, OUTLINE_DEPTH), 2), digest_size=8).digest()

    def forget(self) -> None:
        """Read even large objects again, as an epoch begins."""
        self._large.clear()
        self._reads.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return Versions, (self._ignored, self._patience)

    def _outline(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if isinstance(value, _TOLD_BY_REPR):
            return repr(value)
        if isinstance(value, (set, frozenset)):
            return len(value), self._now_and_then(_of_set, value)
        if isinstance(value, (np.ndarray, torch.Tensor)):
            return str(value.shape), self._now_and_then(_of_array, value)
        if hasattr(kind, "iloc"):
            return value.shape, self._now_and_then(_of_table, value)
        if isinstance(value, FunctionType):
            code = value.__code__
            return value.__qualname__, code.co_code, code.co_firstlineno, self._shared(value, None, depth)
        is_long = kind in (list, tuple, dict) and len(value) > SAMPLED_ITEMS
        if is_long and (digest := self._now_and_then(_of_plain_items, value)) is not None:
            return len(value), digest
        parts = self._parts(value) if depth else ()
        held = [self._outline(part, depth - 1) for part in parts]
        name = value.__name__ if isinstance(value, _NAMED) else kind.__name__
        return name, held, self._shared(kind, value, depth)

    def _now_and_then(self, digest: Callable[[Any], Any], value: Any) -> Any:
        started, known = time.perf_counter(), self._large.get(id(value))
        if known and started < known.until:
            return known.digest
        found = digest(value)
        if (seconds := time.perf_counter() - started) > QUICK_S:
            self._large[id(value)] = _Digested(value, found, started + self._patience * seconds)
        return found

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, dict):
            return [len(value), *islice(dict.values(value), 4 * SAMPLED_ITEMS)]
        if isinstance(value, (list, tuple)):
            return [len(value), *value[:: max(1, len(value) // SAMPLED_ITEMS)]]
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, MethodType):
            return [value.__func__]
        fields = attributes_of(value)
        if type(value).__module__.startswith("dlkit.caching"):
            return [fields.get("wrapped")]
        return [part for name, part in fields.items() if name not in self._ignored and not _is_empty(part)]

    def _shared(self, owner: Any, instance: Any, depth: int) -> list[Any]:
        """Outline the variables and class attributes that a function or a class reads."""
        if owner not in self._reads:
            reads = shared_reads(owner)
            self._reads[owner] = [each for each in reads if each[0].split(".")[-1] not in self._ignored]
        reads = self._reads[owner] if depth else []
        return [self._outline(value_named(*each, instance), depth - 1) for each in reads]


def _is_empty(part: Any) -> bool:
    return isinstance(part, (dict, set)) and not part  # as a torch module's many tables of hooks are


def _of_array(array: Any) -> int | None:
    with suppress(TypeError, RuntimeError):  # a tensor that NumPy cannot view
        if not isinstance(array, np.memmap) and not (plain := np.asarray(array)).dtype.hasobject:
            if plain.nbytes > MOST_DIGESTED_BYTES:
                plain = plain.flat[:: plain.size // SAMPLED_ELEMENTS | 1]
            return crc32(plain.tobytes())
    return None


def _of_set(items: Collection[Any]) -> int:
    """Their order differs between processes, so it does not count."""
    return sum(crc32(repr(each).encode()) for each in items if isinstance(each, (*_TOLD_BY_REPR, tuple)))


def _of_table(table: Any) -> Any:
    rows = table.iloc[:: max(1, len(table) // SAMPLED_ITEMS)].to_numpy().tolist()
    columns = [each for _, each in islice(table.items(), 4 * SAMPLED_ITEMS)] if table.ndim > 1 else [table]
    numbers = [each.to_numpy() for each in columns if each.dtype.kind in "biuf"]
    return repr(rows), list(map(_of_array, numbers)) if table.size * 8 <= MOST_DIGESTED_BYTES else []


def _of_plain_items(container: Any) -> int | None:
    """None means that it is too long, or holds objects."""
    first = next(iter(container.values() if isinstance(container, dict) else container))
    parts = first if type(first) in (tuple, list) else [first]
    with suppress(ValueError):
        if (
            _PLAIN.issuperset(map(type, parts))
            and len(container) * len(marshal.dumps(first)) <= MOST_DIGESTED_BYTES
        ):
            return crc32(marshal.dumps(container, 2))
    return None
