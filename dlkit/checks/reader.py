"""Picking a map-style dataset's keys, reading its samples by them as a DataLoader would, and timing that."""

import math
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from torch.utils.data import BatchSampler, DataLoader

from dlkit.spec.samplers import key_pool, shuffles
from dlkit.timing.counting import length_of

T = TypeVar("T")

MOST_KEYS, DRAW_S = 20_000, 0.5  # that are drawn from a sampler, and for how long
READ_S = 0.3  # for a short look at some samples


@dataclass(frozen=True)
class Order:
    """The keys of an epoch, or of its start. Every probe takes its keys from one."""

    keys: Sequence[Any]
    starts: Sequence[int]  # the place in `keys` of each batch's first
    batch_size: int  # the usual one
    shuffled: bool
    samples: int  # that all epochs together draw from, or else that were seen

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> "Order":
        batches: Any = loader.batch_sampler
        if batches is not None and type(batches) is not BatchSampler:
            return cls._of_batch_sampler(batches, length_of(loader.dataset))
        sampler, size = (loader.sampler, 1) if batches is None else (batches.sampler, batches.batch_size)
        keys = key_pool(sampler)
        samples = length_of(loader.dataset if keys is None else keys)
        if keys is None:
            keys = list(_drawn(sampler))
        elif shuffles(sampler):
            keys = [keys[at] for at in random.sample(range(len(keys)), min(len(keys), MOST_KEYS))]
        if batches is not None and batches.drop_last and len(keys) > size:
            keys = keys[: len(keys) // size * size]
        return cls(keys, range(0, len(keys), size), size, shuffles(sampler), samples or len(keys))

    @classmethod
    def _of_batch_sampler(cls, batches: Iterable[Any], samples: int | None) -> "Order":
        keys, starts = list[Any](), list[int]()
        for batch in _drawn(batches):
            starts.append(len(keys))
            keys.extend(batch)
            if len(keys) >= MOST_KEYS:
                break
        size = max(1, round(len(keys) / max(1, len(starts))))
        return cls(keys, starts, size, shuffles(batches), samples or len(keys))

    def spread_keys(self) -> Iterator[Any]:
        """Yield each key, so that any first few are from all over the epoch."""
        return (self.keys[place] for place in spread(len(self.keys)))

    def spread_batches(self) -> Iterator[list[Any]]:
        """Yield each batch's keys, in the same way."""
        for number in spread(len(self.starts)):
            end = self.starts[number + 1] if number + 1 < len(self.starts) else len(self.keys)
            yield list(self.keys[self.starts[number] : end])


def spread(count: int, first: int = 0) -> Iterator[int]:
    """Yield each number below `count` once. A stride of the golden ratio keeps any first few far apart."""
    stride = max(1, round(count * (math.sqrt(5) - 1) / 2))
    while math.gcd(stride, count) > 1:
        stride += 1
    return ((first + number * stride) % count for number in range(count))


def _drawn(sampler: Iterable[Any]) -> Iterator[Any]:
    """Yield the start of an epoch. The time counts from the first key, for which many samplers draw all."""
    keys = islice(sampler, MOST_KEYS)
    yield from islice(keys, 1)
    yield from within(DRAW_S, keys)


class Read(NamedTuple):
    """One call of the dataset."""

    keys: Sequence[Any]
    seconds: float
    cpu_s: float


@dataclass(frozen=True)
class Reader:
    """A dataset, with the route by which its loader reads it. Without batching, a read has one key."""

    dataset: Any
    batched: bool = True
    on_read: Callable[[], None] = lambda: None

    def fetch(self, keys: Sequence[Any]) -> Any:
        """Return what the collate function would get for these keys."""
        self.on_read()
        if not self.batched:
            return self.dataset[keys[0]]
        many = getattr(self.dataset, "__getitems__", None)
        return many(list(keys)) if many else [self.dataset[key] for key in keys]

    def timed(self, keys: Sequence[Any]) -> tuple[Any, Read]:
        """Return `fetch(keys)`, and its times."""
        cpu_s, before = time.process_time(), time.perf_counter()
        samples = self.fetch(keys)
        return samples, Read(keys, time.perf_counter() - before, time.process_time() - cpu_s)

    def log(self, reads: Iterable[Sequence[Any]], seconds: float = math.inf) -> list[Read]:
        """Time one read for each list of keys, until the time is up."""
        return [self.timed(keys)[1] for keys in within(seconds, reads)]


def within(seconds: float, items: Iterable[T], least: int = 1) -> Iterator[T]:
    """Yield `least` items, and then more until the time is up."""
    deadline = time.perf_counter() + seconds
    for count, item in enumerate(items, 1):
        yield item
        if count >= least and time.perf_counter() > deadline:
            return
