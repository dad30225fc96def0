"""Batches of a map-style dataset, with none of a DataLoader's machinery."""

from collections.abc import Callable, Iterator
from itertools import chain
from numbers import Integral
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import torch

from dlkit.common.arguments import whole
from dlkit.loading.batching import Seed, Shuffler, batch_count
from dlkit.loading.collate import collate

# Indices become Python ints this many at a time, so a long epoch does not hold them all.
INDEX_CHUNK = 256

Sample_co = TypeVar("Sample_co", covariant=True)


class MapStyle(Protocol[Sample_co]):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Sample_co: ...


class LightDataLoader(Generic[Sample_co]):
    """Yield the batches of a `DataLoader` without workers, at less cost per batch.

    Args:
        data: Anything with a length and `__getitem__` or `__getitems__`, which is preferred.
        batch_size: Samples in a batch.
        shuffle: Draw a new order for every epoch.
        seed: An int or a Generator. Without one, `torch.manual_seed` governs the order.
        drop_last: Leave out a last batch that is short.
        collate_fn: Turns a list of samples into a batch, in place of torch's default collation.
    """

    def __init__(
        self,
        data: MapStyle[Sample_co],
        batch_size: int = 1,
        shuffle: bool = False,
        seed: Seed = None,
        *,
        drop_last: bool = False,
        collate_fn: Callable[[Any], Any] | None = None,
    ) -> None:
        indexable = hasattr(data, "__getitem__") or hasattr(data, "__getitems__")
        if (
            not indexable
            or not hasattr(data, "__len__")
            or isinstance(data, torch.utils.data.IterableDataset)
        ):
            raise TypeError(
                f"LightDataLoader needs data with a length and an index, which {type(data).__name__} lacks. "
                "Batch a stream with torch's DataLoader."
            )
        self.data = data
        self.batch_size = whole("batch_size", batch_size)
        self.shuffle = shuffle
        self.drop_last = drop_last
        self.collate_fn = collate_fn
        if isinstance(seed, Integral):  # light-dataloader draws from NumPy here, so a seed keeps its order
            seed = np.random.default_rng(whole("seed", seed, least=0))
        self._shuffler = Shuffler(seed, torch.device("cpu"))

    def reset_rng(self) -> None:
        """Start the seeded run of epochs again. Without a seed this does nothing."""
        self._shuffler.reset()

    def __len__(self) -> int:
        return batch_count(len(self.data), self.batch_size, self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        length = len(self.data)
        order = self._shuffler.permutation(length) if self.shuffle else torch.arange(length, device="cpu")
        return self._batches(chain.from_iterable(self._index_lists(order)))

    def _index_lists(self, order: torch.Tensor) -> Iterator[list[list[int]]]:
        size = self.batch_size
        full = len(order) // size * size
        if full:
            chunks = torch.split(order[:full].view(-1, size), INDEX_CHUNK // size + 1)
            yield from map(torch.Tensor.tolist, chunks)
        if full < len(order) and not self.drop_last:
            yield [order[full:].tolist()]

    def _batches(self, index_lists: Iterator[list[int]]) -> Iterator[Any]:
        data, join = self.data, self.collate_fn or collate
        if fetch := getattr(data, "__getitems__", None):
            for indices in index_lists:
                yield join(fetch(indices))
        else:
            for indices in index_lists:
                samples = []
                # A loop, as before Python 3.12 a comprehension costs a call, which slows small batches.
                for index in indices:
                    samples.append(data[index])  # noqa: PERF401
                yield join(samples)
