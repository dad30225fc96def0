"""Pickling a workload for a process that is not a fork, within the memory and the time that there is."""

import io
import mmap
import os
import pickle
import sys
import threading
import time
from collections import ChainMap
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import lru_cache
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from pkgutil import resolve_name
from types import FunctionType, ModuleType
from typing import Any, BinaryIO

import cloudpickle
import numpy as np
import torch

from dlkit.common import internals
from dlkit.common.notes import Failure, Note
from dlkit.common.objects import LRU_CACHE, walk
from dlkit.common.words import duration, size
from dlkit.process import machine
from dlkit.process.channel import TICK_S

ALIGNED_BYTES = 64 * 2**20  # smaller storages are copied once more, to be aligned and resizable
_BACKEND_PARTS = ("matmul", "conv", "rnn")  # of a backend

COPY_SHARE = 0.8  # of the free RAM that the children's copies may take
PIECE = 64 * 2**20


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends code from cells by value, and reopens files and memory maps by path."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, protocol=5)
        self.latest: Any = None
        self._iterator_type = internals.iterator_type()

    def reducer_override(self, obj: Any) -> Any:
        self.latest = obj
        if isinstance(obj, self._iterator_type):  # the live workers of a persistent loader
            return type(None), ()
        return self.special(obj) or _by_name(obj) or _cached_anew(obj) or super().reducer_override(obj)

    def special(self, obj: Any) -> tuple[Any, ...] | None:
        if type(obj) in (np.ndarray, np.memmap) and _is_mapped(root := _root(obj)):
            if root is not obj:
                return _view_of(root, obj)
            order = "C" if root.flags.c_contiguous else "F"
            return _map, (root.filename, root.dtype, root.mode != "r", root.offset, root.shape, order)
        return _reopened(obj)


class _TrialPickler(_Pickler):
    """Writes each storage once, without copying it first."""

    def special(self, obj: Any) -> tuple[Any, ...] | None:
        if type(obj) is torch.TypedStorage:
            return internals.typed, (internals.untyped(obj), obj.dtype)
        if type(obj) is torch.UntypedStorage and obj.device.type != "meta":
            raw = torch.empty(0, dtype=torch.uint8, device=obj.device).set_(obj).cpu().numpy()
            return _storage, (pickle.PickleBuffer(raw.data), str(obj.device), obj.is_shared())
        if type(obj) is np.ndarray and (root := _root(obj)) is not obj:
            return _view_of(root, obj)
        return super().special(obj)


class _WorkerPickler(_Pickler):
    """Shares tensors as multiprocessing does, and notes what a plain loader could not have sent."""

    def __init__(self, file: Any, method: str, main_is_importable: bool) -> None:
        shared: Any = ForkingPickler(io.BytesIO()).dispatch_table
        self.dispatch_table = ChainMap(shared, cloudpickle.Pickler.dispatch_table)
        super().__init__(file)
        self._method, self._main_is_importable = method, main_is_importable
        self.caveat: Note | None = None

    def special(self, obj: Any) -> tuple[Any, ...] | None:
        reduced = super().special(obj)
        self.caveat = self.caveat or self._plain_loader_caveat(obj, by_path=reduced is not None)
        return reduced

    def _plain_loader_caveat(self, obj: Any, *, by_path: bool) -> Note | None:
        yours, later = f"With {self._method} workers your own DataLoader", "open it on first use instead"
        if by_path and isinstance(obj, np.ndarray):
            return Note("copied", f"{yours} would copy the whole memory map into each worker; {later}.")
        if by_path:
            return Note(
                "not_sent", f"{yours} will fail, as it cannot send an open file to its workers; {later}."
            )
        if _cached_anew(obj) and not (obj.__module__ == "__main__" and type(obj.__wrapped__) is FunctionType):
            return Note(
                "not_sent",
                f"{yours} will fail, as it cannot send an lru_cache that was made while running; "
                "make that on first use instead.",
            )
        if isinstance(obj, (type, FunctionType)) and (
            "<" in obj.__qualname__ or (obj.__module__ == "__main__" and not self._main_is_importable)
        ):
            return Note(
                "not_sent",
                f"{yours} will fail, as its workers cannot import `{obj.__name__}`; "
                "define that at the top level of a .py file and import it.",
            )
        return None


class UnpicklableError(TypeError):
    """Names the object that cannot be pickled. `group` is the place of the mapping that led to it."""

    def __init__(self, message: str, group: int) -> None:
        super().__init__(message)
        self.group = group


def dump(file: Any, *groups: Mapping[str, Any]) -> None:
    """Pickle mappings of named objects one after another, with what they share written once."""
    pickler = _TrialPickler(file)
    for number, parts in enumerate(groups):
        try:
            pickler.dump(dict(parts))
        except (MemoryError, OSError):
            raise
        except Exception as error:
            raise UnpicklableError(_describe_unpicklable(parts, pickler.latest, error), number) from error


def dumps_for_worker(
    parts: Mapping[str, Any], method: str, *, main_is_importable: bool
) -> tuple[bytes, Note | None]:
    """Pickle named objects while a worker is being spawned. The caveat is about a plain loader."""
    file = io.BytesIO()
    pickler = _WorkerPickler(file, method, main_is_importable)
    try:
        pickler.dump(dict(parts))
    except Exception as error:
        raise pickle.PicklingError(_describe_unpicklable(parts, pickler.latest, error)) from error
    return file.getvalue(), pickler.caveat


def _by_name(obj: Any) -> tuple[Any, ...] | None:
    """Reduce the parts of `torch.backends` and `torch.ops`, which exist once in a process, to their names."""
    kind = type(obj)
    if not kind.__module__.startswith(("torch.backends", "torch._ops")):
        return None
    if issubclass(kind, ModuleType):
        return resolve_name, (obj.__name__.replace(".", ":", 1),)
    if kind.__name__ in ("OpOverload", "OpOverloadPacket"):
        return resolve_name, (f"torch:ops.{obj}",)
    holders = [(name, vars(torch.backends)[name]) for name in ("cuda", "cudnn", "mkldnn")]
    paths = (
        f"torch:backends.{name}.{key}"
        for name, held in holders
        for key in _BACKEND_PARTS
        if getattr(held, key, None) is obj
    )
    return (resolve_name, (path,)) if (path := next(paths, None)) else None


def _cached_anew(obj: Any) -> tuple[Any, ...] | None:
    """Reduce a function with an `lru_cache` to one with an empty cache, unless an import gives it."""
    if type(obj) is not LRU_CACHE or _is_importable(obj):
        return None
    return _with_lru_cache, (obj.__wrapped__, obj.cache_parameters())


def _is_importable(function: Any) -> bool:
    with suppress(AttributeError, ImportError, ValueError):
        found = resolve_name(f"{function.__module__}:{function.__qualname__}")
        return found is function and function.__module__ != "__main__"
    return False


def _with_lru_cache(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return lru_cache(**options)(function)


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


def _map(path: str, dtype: Any, writable: bool, *layout: Any) -> Any:
    """Map a file so that no write reaches it."""
    with suppress(OSError):  # the system may refuse a private mapping that is larger than its memory
        if writable:
            return np.memmap(path, dtype, "c", *layout)
    return np.memmap(path, dtype, "r", *layout)


def _view_of(root: Any, view: Any) -> tuple[Any, ...]:
    offset = view.ctypes.data - root.ctypes.data
    return _view, (type(view), view.shape, view.dtype, root, offset, view.strides)


def _view(kind: type, *layout: Any) -> Any:
    return np.ndarray(*layout).view(kind)


def _storage(raw: bytearray, device: str, shared: bool) -> Any:
    if not raw:
        return torch.empty(0, device=device).untyped_storage()
    tensor = torch.frombuffer(raw, dtype=torch.uint8)
    if device != "cpu" or len(raw) <= ALIGNED_BYTES:
        tensor = tensor.to(device, copy=True)
        raw.clear()  # the unpickler keeps it to the end
        if shared:  # so that workers see what the loop writes there, such as an epoch
            tensor.share_memory_()  # type: ignore[no-untyped-call]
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


def _describe_unpicklable(parts: Mapping[str, Any], culprit: Any, error: Exception) -> str:
    """Name the path to the object that could not be pickled."""
    where = next((path for path, obj in walk(parts) if obj is culprit), "an object in the data or step")
    return f"{where} (a {type(culprit).__name__}) cannot be pickled: {error}"


def write_copy(
    path: Path,
    groups: list[Mapping[str, Any]],
    copies: int,
    stall_s: float,
    cut_short: Callable[[], Failure | None],
) -> Failure | None:
    """Pickle in a thread, which is left behind if the user's code blocks it. Return any reason to give up."""
    written: Future[None] = Future()
    limited = _LimitedFile(path.open("wb"), copies)

    def write() -> None:
        try:
            with limited.file:
                dump(limited, *groups)
            written.set_result(None)
        except BaseException as error:  # noqa: BLE001  it is raised again in the caller's thread
            written.set_exception(error)

    threading.Thread(target=write, name="dlkit pickling", daemon=True).start()
    while not wait([written], TICK_S).done:
        if reason := cut_short() or _stall(limited, stall_s):
            limited.given_up = True
            wait([written], 4 * TICK_S)
            return reason
    return written.result()


def _stall(file: "_LimitedFile", stall_s: float) -> Failure | None:
    if time.monotonic() - file.moved_at <= stall_s:
        return None
    return Failure(
        "stalled",
        f"Pickling the data or the step made no progress in {duration(stall_s)}.",
        "Look for a __getstate__ or __reduce__ that blocks. If it is only slow, raise stall_s.",
        status="timeout",
    )


class _LimitedFile:
    """A file that refuses more than would fit in memory, and can be given up between pieces."""

    def __init__(self, file: BinaryIO, copies: int) -> None:
        self.file, self.moved_at, self.given_up = file, time.monotonic(), False
        self._copies, self._free = copies, machine.free_memory()

    def write(self, data: Any) -> None:
        view = data.raw() if hasattr(data, "raw") else memoryview(data)
        if (total := self._copies * (self.file.tell() + len(view))) > COPY_SHARE * self._free:
            what = "a copy" if self._copies == 1 else "a copy for each rank"
            raise MemoryError(f"{what} needs at least {size(total)}, and {size(self._free)} of RAM is free")
        for start in range(0, len(view), PIECE):
            if self.given_up:
                raise InterruptedError
            self.file.write(view[start : start + PIECE])
            self.moved_at = time.monotonic()
