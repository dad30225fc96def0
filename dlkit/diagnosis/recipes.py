"""The code that findings offer for pasting. Trials run these very objects, and cards show their source."""

import copy
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image


class Grouped:
    """Sorts a sampler's indices by key, cuts them into groups, and shuffles the groups."""

    def __init__(self, sampler: Any, size: int, key: Any = None) -> None:
        self.sampler, self.size, self.key = sampler, size, key

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        indices = sorted(self.sampler, key=self.key)
        whole = len(indices) // self.size
        for group in [*torch.randperm(whole).tolist(), whole]:
            yield from indices[group * self.size : (group + 1) * self.size]


def in_buckets(samples: Iterable[Any], batch_size: int, length: Callable[[Any], int]) -> Iterator[Any]:
    """Reorder a stream so that each batch has samples of similar length."""
    stream = iter(samples)
    while pool := list(islice(stream, 50 * batch_size)):
        order = Grouped(range(len(pool)), batch_size, lambda index: length(pool[index]))
        yield from (pool[index] for index in order)


LAST_CHUNKS: dict[str, Any] = {}


def read_row(array: Any, index: int) -> Any:
    """Return array[index] of an HDF5 array, and keep its chunk for the rows that follow."""
    rows = array.chunks[0]
    place = array.file.filename, index // rows
    if LAST_CHUNKS.get(array.name, [None])[0] != place:
        LAST_CHUNKS[array.name] = place, array[place[1] * rows : (place[1] + 1) * rows]
    return copy.copy(LAST_CHUNKS[array.name][1][index % rows])


def open_reduced(*args: Any, side: int, open_image: Any = Image.open, **kwargs: Any) -> Any:
    """Open an image. A JPEG is decoded at 1/2, 1/4 or 1/8 of its size, keeping `side` pixels or more."""
    image = open_image(*args, **kwargs)
    image.draft(None, (side, side))
    return image


def joined(value: Any) -> Any:
    """Make one tensor of each long list of numbers, or of tensors of one shape."""
    if not isinstance(value, (list, tuple)):
        return joined_fields(value) if isinstance(value, dict) else value
    if len(value) > 8 and set(map(type, value)) <= {int, float, bool}:
        return torch.from_numpy(np.array(value))
    parts = [joined(part) for part in value]
    if len(parts) > 8 and all(getattr(part, "shape", 0) == getattr(parts[0], "shape", 1) for part in parts):
        return torch.stack([torch.as_tensor(part) for part in parts])
    return parts


def joined_fields(fields: dict[Any, Any]) -> Any:
    """Join the fields of each shape and type, under the first one's name. The others stay as they are."""
    kinds: dict[Any, dict[Any, Any]] = {}
    for name, field in fields.items():
        part = joined(field)
        kind = float if isinstance(part, (int, float)) else getattr(part, "dtype", type(part))
        kinds.setdefault((kind, getattr(part, "shape", None)), {})[name] = part
    result: dict[Any, Any] = {}
    for alike in kinds.values():
        whole = joined(list(alike.values()))
        result.update({next(iter(alike)): whole} if torch.is_tensor(whole) else alike)
    return whole if len(kinds) == 1 and torch.is_tensor(whole) else result


def join_then_collate(samples: Any, collate: Callable[[Any], Any]) -> Any:
    return collate([joined(sample) for sample in samples])


def collate_then_join(samples: Any, collate: Callable[[Any], Any]) -> Any:
    return joined(collate(samples))


def cloned(value: Any) -> Any:
    """Copy each tensor out of the larger one that it is a view of."""
    if isinstance(value, dict):
        return {key: cloned(part) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        return getattr(value, "_make", type(value))(map(cloned, value))
    return value.clone() if isinstance(value, torch.Tensor) else value


def collate_then_clone(samples: Any, collate: Callable[[Any], Any]) -> Any:
    return cloned(collate(samples))


def fetch_parts(concat: Any, indices: list[int]) -> list[Any]:
    """Fetch a ConcatDataset's samples with one call to each of its parts."""
    found, starts = {}, [0, *concat.cumulative_sizes]
    homes = [bisect_right(concat.cumulative_sizes, index) for index in indices]
    for home in set(homes):
        places = [place for place, each in enumerate(homes) if each == home]
        part, own = concat.datasets[home], [indices[place] - starts[home] for place in places]
        samples = part.__getitems__(own) if hasattr(part, "__getitems__") else [part[index] for index in own]
        found.update(dict(zip(places, samples, strict=True)))
    return [found[place] for place in range(len(indices))]


def fetch_through(wrapper: Any, name: str, indices: list[int]) -> list[Any]:
    """Run a wrapper on samples that the dataset inside it fetched in one call."""
    twin, samples = copy.copy(wrapper), []
    for index, sample in zip(indices, getattr(wrapper, name).__getitems__(indices), strict=True):
        setattr(twin, name, {index: sample})
        samples.append(twin[index])
    return samples
