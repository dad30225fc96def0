"""Looking inside a sample or a batch of any structure: its size, and a fingerprint of each field."""

import dataclasses
from collections.abc import Iterator, Mapping
from hashlib import blake2b
from itertools import islice
from numbers import Number
from typing import Any

import numpy as np
import torch

Fingerprint = dict[str, bytes]  # a digest for each field of a sample

BATCH_DEPTH = 8
MOST_FIELDS = 16  # a longer list is one field, such as token ids


def fingerprint(sample: Any) -> Fingerprint:
    """Digest each field apart, so that a random field does not hide the fixed ones."""
    prints = {}
    for name, value in _fields(sample, "", 2):
        digest = blake2b(digest_size=8)
        for leaf in _leaves(value, BATCH_DEPTH):
            digest.update(_content(leaf))
        prints[name] = digest.digest()
    return prints


def measure_bytes(batch: Any) -> tuple[int, int]:
    """Return a batch's bytes in tensors, which cross in shared memory, and its bytes in all."""
    shared = other = 0
    for leaf in _leaves(batch, BATCH_DEPTH):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            shared += leaf.nbytes
        elif isinstance(leaf, np.ndarray):
            other += leaf.nbytes
        elif isinstance(leaf, (bytes, str)):
            other += len(leaf)
    return shared, shared + other


def tensors_in(batch: Any) -> list[torch.Tensor]:
    leaves = _leaves(batch, BATCH_DEPTH)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided]


def is_only_tensors(batch: Any) -> bool:
    """Say whether a batch holds nothing but plain tensors in memory."""
    return all(
        type(leaf) is torch.Tensor and leaf.layout == torch.strided and leaf.is_cpu and not leaf.requires_grad
        for leaf in _leaves(batch, BATCH_DEPTH)
    )


def form(value: Any, depth: int = BATCH_DEPTH) -> str:
    """Write the types that a batch is made of."""
    parts = _parts(value) if depth else None
    inside = dict.fromkeys(form(part, depth - 1) for part in islice((parts or {}).values(), MOST_FIELDS))
    return f"{type(value).__name__}[{getattr(value, 'dtype', '') if parts is None else ', '.join(inside)}]"


def shares_memory(one: Any, two: Any) -> bool:
    """Say whether an array in one batch is a view of the same memory as an array in another."""

    def places(batch: Any) -> set[int]:
        arrays = [leaf for leaf in _leaves(batch, BATCH_DEPTH) if isinstance(leaf, np.ndarray) and leaf.size]
        tensors = [each for each in tensors_in(batch) if each.numel()]
        return {each.ctypes.data for each in arrays} | {each.untyped_storage().data_ptr() for each in tensors}

    return bool(places(one) & places(two))


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if isinstance(value, (torch.Tensor, np.generic, Number, str, bytes, type)) or hasattr(
        value, "__array_interface__"
    ):
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None if callable(value) and not hasattr(value, "keys") else getattr(value, "__dict__", None)


def _fields(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    parts = _parts(value) if depth else None
    if not parts or (isinstance(value, (list, tuple)) and len(parts) > MOST_FIELDS):
        yield name, value
        return
    for key, part in parts.items():
        yield from _fields(part, f"{name}[{key!r}]", depth - 1)


def _leaves(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, (list, tuple)) and all(type(part) in (int, float) for part in value):
        yield repr(value)
    elif (parts := _parts(value)) is None:
        yield value
    elif depth:
        for part in parts.values():
            yield from _leaves(part, depth - 1)


def _content(leaf: Any) -> bytes:
    if isinstance(leaf, torch.Tensor):
        dense = leaf.detach().cpu().to_dense().contiguous().reshape(-1)
        return repr(leaf.shape).encode() + (
            dense.view(torch.uint8).numpy().tobytes() if dense.numel() else b""
        )
    if hasattr(leaf, "__array_interface__"):  # NumPy, and Pillow's images
        array = np.asarray(leaf)
        return repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    if isinstance(leaf, (bytes, bytearray)):
        return bytes(leaf)
    if leaf is None or isinstance(leaf, (Number, str)):
        return repr(leaf).encode()
    return type(leaf).__name__.encode()
