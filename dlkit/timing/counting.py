"""Counting a batch's samples: by its indices or stream items where those are known, and else by shape."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sized
from functools import partial
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate

from dlkit.common import internals
from dlkit.spec.frameworks import INNER
from dlkit.spec.loader import AsStream
from dlkit.spec.shell import Shell

MOST_IN_FLIGHT = 128  # batches whose indices are kept


def counted(loader: DataLoader[Any]) -> tuple[DataLoader[Any], Callable[[Any], int]]:
    """Return a copy of `loader`, and a function to call once on each batch for its number of samples.

    The dataset is not wrapped, so `__getitems__`, pinning and `get_worker_info()` work as before.
    """
    if isinstance(loader.dataset, AsStream):
        return loader, count_of(loader.dataset)
    sizes: deque[int] = deque()
    twin = Shell.of(loader).make()
    if (inner := vars(loader).get(INNER)) is not None:
        vars(twin)[INNER], count = counted(inner)
        return twin, count
    fields = vars(twin)  # DataLoader refuses these assignments
    if not isinstance(loader.dataset, IterableDataset):
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        fields[name] = _CountingSampler(
            getattr(loader, name), sizes, length_of(loader.dataset), batched=name == "batch_sampler"
        )
    elif loader.batch_sampler is not None:
        fields["collate_fn"] = _SendCount(loader.collate_fn)
        internals.wrap_iterators(twin, Shell.of(twin).make(), lambda batches: _ReceiveCount(batches, sizes))
    return twin, lambda _batch: sizes.popleft() if sizes else 1


def count_of(stream: AsStream) -> Callable[[Any], int]:
    """Return such a function for one of dlkit's own loaders, whose batches are full but for the last."""
    size = stream.loader.batch_size
    whole, rest = divmod(stream.samples, size)
    last = [rest] if len(stream) > whole else []
    epochs = (chain(repeat(size, whole), last) for _ in repeat(None))
    return partial(next, chain.from_iterable(epochs))


def last_share(loader: DataLoader[Any], batches: int | None) -> float:
    """Return how full the last of an epoch's `batches` is. Where that cannot be told, it counts as full."""
    samples: int | None
    if isinstance(loader.dataset, AsStream):
        samples, size = loader.dataset.samples, loader.dataset.loader.batch_size
    elif type(loader.batch_sampler) is BatchSampler:
        is_stream = isinstance(loader.dataset, IterableDataset)
        samples = length_of(loader.dataset if is_stream else loader.batch_sampler.sampler)
        size = loader.batch_sampler.batch_size
    else:
        return 1.0
    if samples and batches and (batches - 1) * size < samples < batches * size:
        return samples % size / size
    return 1.0


def draw_s(loader: DataLoader[Any]) -> float:
    """Return how long a `counted` loader's sampler took to give the first indices of its latest epoch."""
    samplers = (loader.sampler, loader.batch_sampler)
    return next((each.draw_s for each in samplers if isinstance(each, _CountingSampler)), 0.0)


def keys_in_flight(loader: DataLoader[Any]) -> list[Any]:
    """Return the indices of each batch that a `counted` loader has asked for, and not yet delivered."""
    sampler = loader.batch_sampler
    return sampler.in_flight() if isinstance(sampler, _CountingSampler) else []


def rows_in(batch: Any) -> int:
    """Return the rows in a batch of tensors."""
    first = (
        batch
        if isinstance(batch, torch.Tensor)
        else next(iter(batch.values() if isinstance(batch, dict) else batch))
    )
    return int(first.shape[0])


def length_of(source: Any) -> int | None:
    """Return the length of something that may have none."""
    try:
        return len(source)
    except (TypeError, NotImplementedError):
        return None


class _CountingSampler:
    """Notes the size of each batch of indices that the loader asks for."""

    def __init__(self, sampler: Any, sizes: deque[int], rows: int | None, *, batched: bool) -> None:
        self._sampler, self._sizes, self._rows, self._batched = sampler, sizes, rows, batched
        self._latest: deque[Any] = deque(maxlen=MOST_IN_FLIGHT)
        self.draw_s = 0.0

    def in_flight(self) -> list[Any]:
        return list(self._latest)[-len(self._sizes) :] if self._sizes else []

    def __iter__(self) -> Iterator[Any]:
        self._sizes.clear()
        started, self.draw_s = time.perf_counter(), 0.0
        for key in self._sampler:
            self.draw_s = self.draw_s or time.perf_counter() - started
            if self._batched and not isinstance(key, Sized):
                key = list(key)
            many = isinstance(key, (list, range)) or (
                isinstance(key, (np.ndarray, torch.Tensor)) and key.ndim > 0
            )
            if isinstance(key, slice) and key.stop is not None:
                self._sizes.append(len(range(*key.indices(min(key.stop, self._rows or key.stop)))))
            else:
                self._sizes.append(len(key) if self._batched or many else 1)
            self._latest.append(key)
            yield key

    def __len__(self) -> int:
        return len(self._sampler)

    def __getattr__(self, name: str) -> Any:  # a DataLoader subclass may use its sampler's methods
        return getattr(self._sampler, name)


class _SendCount:
    """Collates a stream's batch, and sends its number of items along with it."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, items: list[Any]) -> list[Any]:
        return [len(items), self._collate(items)]


class _ReceiveCount:
    """Removes what `_SendCount` added, before a DataLoader subclass can see it."""

    def __init__(self, batches: Iterator[list[Any]], sizes: deque[int]) -> None:
        self._batches, self._sizes = batches, sizes

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        count, batch = next(self._batches)
        self._sizes.append(count)
        return batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)


def leading_size(batch: Any) -> int | None:
    """Return the length of a batch's first array or list of plain values, if it has one."""
    while type(batch) not in (int, float, str, bytes):
        if shape := getattr(batch, "shape", None):
            return int(shape[0]) if isinstance(shape, tuple) else None
        if isinstance(batch, Mapping) and batch:
            batch = next(iter(batch.values()))
        elif isinstance(batch, (list, tuple)) and batch:
            if not isinstance(batch[0], (Mapping, list, tuple)) and not getattr(batch[0], "shape", None):
                return len(batch)
            batch = batch[0]
        else:
            break
    return None


class Sizes:
    """Counts by the leading size, unless the first batch shows that to be something else, such as time."""

    def __init__(self, batch_size: int | None, collate: Any) -> None:
        self._full = batch_size
        self._by_shape = True if batch_size is None or collate is default_collate else None

    def __call__(self, batch: Any) -> int:
        if self._by_shape is False:
            return self._full or 1
        try:
            size = leading_size(batch)
        except Exception:  # noqa: BLE001  such as a nested tensor's shape; the user's loop must not see it
            size = None
        if self._by_shape is None:
            self._by_shape = size == self._full
        if self._full is None:
            return 1 if size is None else size
        return min(size or self._full, self._full) if self._by_shape else self._full
