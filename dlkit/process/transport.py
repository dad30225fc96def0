"""Pickling a workload for a process that is not a fork, without needless copies."""

import io
import mmap
import os
import pickle
import sys
from collections import ChainMap
from collections.abc import Mapping
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from dlkit.process.objects import walk

ALIGNED_BYTES = 64 * 2**20  # smaller storages are copied once more, to be aligned and resizable

_WORKER_REDUCERS = ChainMap(vars(ForkingPickler)["_extra_reducers"], cloudpickle.Pickler.dispatch_table)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends code from cells by value, and reopens files and memory maps by path."""

    latest: Any = None

    def reducer_override(self, obj: Any) -> Any:
        self.latest = obj
        if isinstance(obj, _BaseDataLoaderIter):  # the live workers of a persistent loader
            return type(None), ()
        return self.special(obj) or super().reducer_override(obj)

    def special(self, obj: Any) -> tuple[Any, ...] | None:
        if type(obj) in (np.ndarray, np.memmap) and _is_mapped(root := _root(obj)):
            if root is not obj:
                return _view_of(root, obj)
            mode = "r+" if root.mode == "w+" else root.mode
            order = "C" if root.flags.c_contiguous else "F"
            return np.memmap, (root.filename, root.dtype, mode, root.offset, root.shape, order)
        return _reopened(obj)


class _TrialPickler(_Pickler):
    """Writes each storage once, straight from where it lies."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, protocol=5)
        self._storages: dict[int, Any] = {}

    def special(self, obj: Any) -> tuple[Any, ...] | None:
        if type(obj) is torch.TypedStorage:
            storage = obj._untyped_storage
            return _typed, (self._storages.setdefault(storage._cdata, storage), obj.dtype)
        if type(obj) is torch.UntypedStorage and obj.device.type != "meta":
            raw = torch.empty(0, dtype=torch.uint8, device=obj.device).set_(obj).cpu().numpy()
            return _storage, (pickle.PickleBuffer(raw.data), str(obj.device))
        if type(obj) is np.ndarray and (root := _root(obj)) is not obj:
            return _view_of(root, obj)
        return super().special(obj)


class _WorkerPickler(_Pickler):
    """Shares tensors as multiprocessing does, and notes what a plain loader could not have sent."""

    dispatch_table = _WORKER_REDUCERS

    def __init__(self, file: Any, main_is_importable: bool) -> None:
        super().__init__(file, protocol=5)
        self._main_is_importable = main_is_importable
        self.caveat = ""

    def special(self, obj: Any) -> tuple[Any, ...] | None:
        reduced = super().special(obj)
        if not self.caveat:
            self.caveat = self._plain_loader_caveat(obj, by_path=reduced is not None)
        return reduced

    def _plain_loader_caveat(self, obj: Any, *, by_path: bool) -> str:
        if by_path and isinstance(obj, np.ndarray):
            return "would copy the whole memory map into each worker; open it on first use instead."
        if by_path:
            return "will fail, as it cannot send an open file to its workers; open it on first use instead."
        if isinstance(obj, (type, FunctionType)) and (
            "<" in obj.__qualname__ or (obj.__module__ == "__main__" and not self._main_is_importable)
        ):
            return (
                f"will fail, as its workers cannot import `{obj.__name__}`; "
                "define that at the top level of a .py file and import it."
            )
        return ""


def dump(parts: Mapping[str, Any], file: Any) -> None:
    """Pickle named objects to a file. A TypeError names the object that cannot be pickled."""
    pickler = _TrialPickler(file)
    try:
        pickler.dump(dict(parts))
    except (MemoryError, OSError):
        raise
    except Exception as error:
        raise TypeError(_blame(parts, pickler.latest, error)) from error


def dumps_for_worker(parts: Mapping[str, Any], *, main_is_importable: bool) -> tuple[bytes, str]:
    """Pickle named objects while a worker is being spawned. Also return what a plain loader would do."""
    file = io.BytesIO()
    pickler = _WorkerPickler(file, main_is_importable)
    try:
        pickler.dump(dict(parts))
    except Exception as error:
        raise pickle.PicklingError(_blame(parts, pickler.latest, error)) from error
    return file.getvalue(), pickler.caveat


def _root(array: Any) -> Any:
    """Return the array that owns a view's memory, where a view of it can be rebuilt."""
    root, base = array, array.base
    while base is not None:
        root = base if isinstance(base, np.ndarray) else root
        base = getattr(base, "base", None)
    usable = root.flags.forc and root.dtype.kind not in "OMmT" and array.size
    return root if usable else array


def _is_mapped(array: Any) -> bool:
    mapped = isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap)
    return mapped and array.filename is not None and Path(array.filename).is_file()


def _view_of(root: Any, view: Any) -> tuple[Any, ...]:
    offset = view.ctypes.data - root.ctypes.data
    return _view, (type(view), view.shape, view.dtype, root, offset, view.strides)


def _view(kind: type, *layout: Any) -> Any:
    return np.ndarray(*layout).view(kind)


def _typed(storage: Any, dtype: torch.dtype) -> Any:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)  # type: ignore[no-untyped-call]


def _storage(raw: bytearray, device: str) -> Any:
    if not raw:
        return torch.empty(0, device=device).untyped_storage()
    tensor = torch.frombuffer(raw, dtype=torch.uint8)
    if device != "cpu" or len(raw) <= ALIGNED_BYTES:
        tensor = tensor.to(device, copy=True)
        raw.clear()  # the unpickler keeps it to the end
    return tensor.untyped_storage()


def _reopened(obj: Any) -> tuple[Any, ...] | None:
    """Reduce a file that is open for reading to its path."""
    if type(obj) in (io.FileIO, io.BufferedReader, io.TextIOWrapper):
        name = getattr(obj, "name", None)
        plain = not obj.closed and getattr(obj, "mode", "") in ("r", "rb", "rt")
        if plain and isinstance(name, (str, os.PathLike)) and Path(name).is_file():
            options = {"encoding": obj.encoding, "errors": obj.errors} if hasattr(obj, "encoding") else {}
            buffering = 0 if type(obj) is io.FileIO else -1
            return _open_at, (Path(name).resolve(), obj.mode, buffering, options, obj.tell())
    h5py = sys.modules.get("h5py")
    if h5py and isinstance(obj, h5py.HLObject) and obj and obj.file.mode == "r":
        if isinstance(obj, h5py.File):
            return h5py.File, (Path(obj.filename).resolve(), "r")
        return h5py.Group.__getitem__, (obj.file, obj.name)
    return None


def _open_at(path: Path, mode: str, buffering: int, options: dict[str, Any], position: int) -> Any:
    file = path.open(mode, buffering, **options)
    file.seek(position)
    return file


def _blame(parts: Mapping[str, Any], culprit: Any, error: Exception) -> str:
    """Say where in the user's objects the culprit is."""
    where = next((path for path, obj in walk(parts) if obj is culprit), "an object in the data or step")
    return f"{where} (a {type(culprit).__name__}) cannot be pickled: {error}"
