"""What advice may add to a loader. Code to paste brings the source of those that it uses."""

import copy
import random
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, MutableMapping
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, get_worker_info


def reseed(worker: int, generators: Any = (), first: Any = None) -> None:
    """Give every random generator a seed of its own in each worker."""
    if first:
        first(worker)
    info: Any = get_worker_info()
    seeds = random.Random(info.seed)
    for each in [random, np.random, torch.default_generator, *generators]:
        generator: Any = resolve_name(each) if isinstance(each, str) else each
        seed = seeds.getrandbits(32)
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        else:
            generator.seed(seed)


def cloned(value: Any) -> Any:
    """Copy each array out of the memory that it is a view of."""
    if isinstance(value, MutableMapping):
        mapping = copy.copy(value)
        mapping.update({key: cloned(part) for key, part in value.items()})
        return mapping
    if isinstance(value, (list, tuple)):
        return getattr(value, "_make", type(value))(map(cloned, value))
    if isinstance(value, np.ndarray):
        return value.copy()
    return value.clone() if isinstance(value, torch.Tensor) else value


def collate_then_clone(samples: Any, collate: Callable[[Any], Any]) -> Any:
    return cloned(collate(samples))


class Grouped:
    """Gives each epoch of a sampler in groups whose keys are alike. A short last batch stays as it is."""

    def __init__(self, sampler: Any, batch_size: int, batches: int = 1, key: Any = int) -> None:
        self.sampler, self.batch_size, self.size, self.key = sampler, batch_size, batch_size * batches, key

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("sampler"), name)

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        indices, rows = list(self.sampler), []
        whole = len(indices) - len(indices) % self.batch_size
        drawn: Counter[Any] = Counter()
        for place, index in enumerate(indices[:whole]):
            drawn[int(index)] += 1
            rows.append((drawn[int(index)], self.key(index), place))
        places = [place for _, _, place in sorted(rows)]
        groups = [places[start : start + self.size] for start in range(0, whole, self.size)]
        for group in sorted(groups, key=lambda group: random.Random(sum(group)).random()):
            yield from (indices[place] for place in group)
        yield from indices[whole:]


class InBulk:
    """Stands for a dataset, and fetches its batches in bulk. It gives out each of `samples` once."""

    def __init__(self, dataset: Any, samples: Any = ()) -> None:
        vars(self).update(wrapped=dataset, ahead=dict(samples))

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("wrapped"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.wrapped, name, value)

    def __len__(self) -> int:
        return len(self.wrapped)

    def __getitem__(self, index: Any) -> Any:
        return self.ahead.pop(index) if type(index) is int and index in self.ahead else self.wrapped[index]

    def __getitems__(self, indices: list[int]) -> Any:
        return fetch_many(self.wrapped, indices)


def fetch_many(dataset: Any, indices: list[int]) -> Any:
    """Fetch samples with one call to each dataset inside that has __getitems__."""
    if type(dataset) is Subset:
        return fetch_many(dataset.dataset, [dataset.indices[index] for index in indices])
    if type(dataset) is ConcatDataset:
        homes = [bisect_right(dataset.cumulative_sizes, index) for index in indices]
        starts = [0, *dataset.cumulative_sizes]
        parts = {}
        for home in set(homes):
            own = [index - starts[home] for index, each in zip(indices, homes, strict=True) if each == home]
            parts[home] = iter(fetch_many(dataset.datasets[home], own))
        return [next(parts[home]) for home in homes]
    if hasattr(dataset, "__getitems__"):
        return dataset.__getitems__(indices)
    twin = dataset
    for name, inner in vars(dataset).items():
        wraps = hasattr(inner, "__getitems__") or isinstance(inner, torch.utils.data.Dataset)
        if wraps and hasattr(inner, "__len__") and len(inner) == len(dataset):
            twin = copy.copy(twin)
            setattr(twin, name, InBulk(inner, zip(indices, fetch_many(inner, indices), strict=True)))
    return [twin[index] for index in indices]
