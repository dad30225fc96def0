"""A value as one block of bytes: its arrays, its pickle, and where that begins. Thawing copies nothing."""

import io
import pickle
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch

from dlkit.caching.store import ENTRY_ALIGNMENT, NUMBER_BYTES, Block, aligned


class TooLargeError(pickle.PicklingError):
    pass


class Freezer(pickle.Pickler):
    """Takes one value apart, without copying the arrays that lie in one piece."""

    def __init__(self, most_bytes: float) -> None:
        self.pickled, self.arrays = io.BytesIO(), list[Block]()
        self.array_bytes, self._most_bytes = 0, most_bytes
        super().__init__(self.pickled, 5, buffer_callback=_is_in_band)

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind in (np.ndarray, np.memmap) and obj.size and not obj.dtype.hasobject:
            return self._reduced(obj)
        if kind is torch.Tensor and not vars(obj):
            try:
                return _tensor, (obj.numpy(),)
            except (TypeError, RuntimeError):  # NumPy lacks its type, or it has a device or a gradient
                return NotImplemented
        if kind.__module__ == "PIL.Image" and kind.__name__ == "Image":
            *facts, pixels = obj.__getstate__()  # a pickle would copy the pixels twice more
            return kind, (), [*facts, np.frombuffer(pixels, np.uint8)]
        return NotImplemented

    def _reduced(self, array: Any) -> tuple[Any, ...]:
        """The order of the axes in memory stays, as the last bits of a sum depend on it."""
        offset, self.array_bytes = self.array_bytes, self.array_bytes + aligned(array.nbytes)
        if self.array_bytes > self._most_bytes:
            raise TooLargeError
        dense = np.asarray(array if array.flags.forc else array.copy("K"))
        self.arrays.append(dense.ravel("K").view(np.uint8))
        dtype = dense.dtype if dense.dtype.names or dense.dtype.kind == "V" else dense.dtype.str
        return np.ndarray, (dense.shape, dtype, _THE_BLOCK, offset, dense.strides)


_THE_BLOCK = pickle.PickleBuffer(bytearray())  # stands for it in a pickle


def _is_in_band(buffer: pickle.PickleBuffer) -> bool:
    return buffer is not _THE_BLOCK


def _tensor(array: Any) -> torch.Tensor:
    return torch.from_numpy(array)


def pieces_of(value: Any, most_bytes: float) -> list[Any]:
    """Return the buffers that make up a value's block, one after another."""
    freezer = Freezer(most_bytes)
    freezer.dump(value)
    padded = ((array.data, bytes(-len(array) % ENTRY_ALIGNMENT)) for array in freezer.arrays)
    return [
        *filter(None, chain(*padded)),
        freezer.pickled.getbuffer(),
        freezer.array_bytes.to_bytes(NUMBER_BYTES),
    ]


def frozen(value: Any, most_bytes: float) -> Block:
    return np.frombuffer(bytearray().join(pieces_of(value, most_bytes)), np.uint8)


def thawed(block: Block) -> Any:
    view = block.data
    return pickle.loads(view[int.from_bytes(view[-NUMBER_BYTES:]) :], buffers=repeat(block))
