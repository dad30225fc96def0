"""torch's default collation, with short cuts for the commonest samples."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, stack
from torch.utils.data import default_collate


def collate(samples: Sequence[Any]) -> Any:
    """Return what `default_collate` does, faster for common types. Other samples are passed on to it."""
    first = samples[0]
    kind = type(first)
    try:
        if kind is Tensor:
            return stack(samples)  # type: ignore[arg-type]
        if kind is tuple or kind is list:
            fields = []
            for field in zip(*samples, strict=True):
                fields.append(stack(field) if type(field[0]) is Tensor else collate(field))  # noqa: PERF401
            return fields
        if kind is int:
            return torch.frombuffer(array("q", samples), dtype=torch.int64)
        if kind is float:
            return torch.frombuffer(array("d", samples), dtype=torch.float64)
        if kind is dict:
            return {key: collate([sample[key] for sample in samples]) for key in first}
        if kind is str:
            return samples
        if (kind is np.ndarray or isinstance(first, np.number)) and _one_dtype(samples):
            return torch.from_numpy(np.array(samples))
    except (AttributeError, OverflowError, TypeError, ValueError):
        pass
    return default_collate(samples)  # type: ignore[arg-type]


def _one_dtype(arrays: Sequence[Any]) -> bool:
    """Say whether all have one dtype. NumPy and torch promote a mix of dtypes differently."""
    return len({item.dtype for item in arrays}) == 1
