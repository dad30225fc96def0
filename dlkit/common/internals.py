"""Every private name of torch and of Python that dlkit uses. None of them has a public equivalent.

They are looked up on use, so that a missing one gives `find`'s message and never breaks `import dlkit`.
"""

import ctypes
import multiprocessing
import os
import platform
import random
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

TESTED = "torch 2.7 to 2.13, with Python 3.11 to 3.13"
TEMPORARY_FOLDER = "DLKIT_TEMPORARY_FOLDER"  # a variable, so that spawned workers get it too

_LOADER = "torch.utils.data.dataloader"
_UTILS = "torch.utils.data._utils"
_NAMES = (
    f"{_LOADER}:DataLoader._get_iterator",
    f"{_LOADER}:_BaseDataLoaderIter",
    f"{_LOADER}:_DatasetKind.create_fetcher",
    f"{_LOADER}:_MultiProcessingDataLoaderIter._try_get_data",
    f"{_UTILS}:MP_STATUS_CHECK_INTERVAL",
    f"{_UTILS}.signal_handling:_SIGCHLD_handler_set",
    f"{_UTILS}.worker:ExceptionWrapper",
    f"{_UTILS}.worker:WorkerInfo",
    f"{_UTILS}.worker:_worker_info",
    "multiprocessing.process:_children",
    "multiprocessing.process:_current_process._config",
    "multiprocessing.queues:Queue._on_queue_feeder_error",
    "random:_urandom",
    "tempfile:_sanitize_params",
)
_POSIX_NAMES = (
    "multiprocessing.forkserver:_forkserver._preload_modules",
    "multiprocessing.process:BaseProcess._after_fork",
    "multiprocessing.resource_tracker:_resource_tracker",
)


def find(name: str) -> Any:
    """Return the object named `module:attribute`, or say that this version lacks it."""
    try:
        return resolve_name(name)
    except (AttributeError, ImportError) as error:
        raise RuntimeError(
            f"dlkit needs {name.replace(':', '.')}, which is missing in torch {torch.__version__} with "
            f"Python {platform.python_version()}. It is tested on {TESTED}. "
            "Use one of those, or update dlkit."
        ) from error


def require() -> None:
    """Check in the kernel for every name that a trial's process or a worker will use."""
    for name in _NAMES if sys.platform == "win32" else (*_NAMES, *_POSIX_NAMES):
        find(name)


def iterator_type() -> Any:
    """Return the base class of what `iter(loader)` gives."""
    return find(f"{_LOADER}:_BaseDataLoaderIter")


def next_index_name() -> str:
    """Name the method through which an iterator draws each batch's indices."""
    return str(find(f"{_LOADER}:_BaseDataLoaderIter._next_index").__name__)


def worker_shutdown() -> tuple[Any, str]:
    """Return the class and the name of the method that stops a loader's workers."""
    name = f"{_LOADER}:_MultiProcessingDataLoaderIter"
    return find(name), find(f"{name}._shutdown_workers").__name__


class IteratorFacts(NamedTuple):
    dataset: Any
    collate_fn: Any
    stream: bool
    batched: bool
    batch_size: int | None
    workers: int
    in_order: bool


def iterator_facts(iterator: Any) -> IteratorFacts:
    """Return what an iterator took from its loader."""
    return IteratorFacts(
        iterator._dataset,
        iterator._collate_fn,
        isinstance(iterator._dataset, IterableDataset),
        iterator._auto_collation,
        getattr(iterator._index_sampler, "batch_size", None),
        iterator._num_workers,
        getattr(iterator, "_in_order", True),
    )


def batches_ahead(iterator: Any) -> int:
    """Return how many batches an iterator has asked its workers for, and not yet delivered."""
    return len(getattr(iterator, "_task_info", ()))


def compiled_in_place(module: Any) -> bool:
    """Say whether `module.compile()` was called, which pickling forgets."""
    return vars(module).get("_compiled_call_impl") is not None


def is_compiled(obj: Any) -> bool:
    """Say whether this is a module or a function that `torch.compile` returned."""
    function = type(obj) is FunctionType and "_torchdynamo_orig_callable" in vars(obj)
    return (function and "_torchdynamo_disable" not in vars(obj)) or type(obj).__name__ == "OptimizedModule"


def without_workers(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a loader's attributes without the persistent workers that it may have."""
    return {**fields, "_iterator": None} if "_iterator" in fields else dict(fields)


def own_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a loader's attributes that DataLoader's constructor does not set."""
    usual = vars(DataLoader(TensorDataset(torch.empty(0, device="cpu"))))
    return {name: value for name, value in fields.items() if name not in usual}


def wrap_iterators(loader: DataLoader[Any], twin: DataLoader[Any], wrap: Callable[[Any], Any]) -> None:
    """Have a loader take each iterator from its twin and through `wrap`, before a subclass can see it."""
    find(f"{_LOADER}:DataLoader._get_iterator")
    start = twin._get_iterator
    vars(loader)["_get_iterator"] = lambda: wrap(start())


@contextmanager
def worker_timeouts(join_s: float, poll_s: float) -> Iterator[None]:
    """Set how long torch waits for a worker to stop, and how often it looks for a dead one."""
    utils, poll = find(_UTILS), find(f"{_LOADER}:_MultiProcessingDataLoaderIter._try_get_data")
    before = utils.MP_STATUS_CHECK_INTERVAL, poll.__defaults__
    utils.MP_STATUS_CHECK_INTERVAL, poll.__defaults__ = join_s, (poll_s,)
    try:
        yield
    finally:
        utils.MP_STATUS_CHECK_INTERVAL, poll.__defaults__ = before


def on_worker_errors(raised: Callable[..., object], unsent: Callable[..., object]) -> None:
    """In a worker, call `raised` when loading raises, and `unsent(error, batch)` when sending does."""
    find(f"{_UTILS}.worker").ExceptionWrapper = raised
    find("multiprocessing.queues:Queue")._on_queue_feeder_error = staticmethod(unsent)


@contextmanager
def as_only_worker(dataset: Any) -> Iterator[None]:
    """Make `get_worker_info()` describe this process as a loader's only worker."""
    worker = find(f"{_UTILS}.worker")
    before = worker._worker_info
    worker._worker_info = worker.WorkerInfo(id=0, num_workers=1, seed=0, dataset=dataset)
    try:
        yield
    finally:
        worker._worker_info = before


def spy_on_worker_info(note: Callable[[str], object]) -> None:
    """In a worker, call `note` with the name of each attribute of `get_worker_info()` that is read."""
    worker = find(f"{_UTILS}.worker")
    info = worker._worker_info

    class Spy(worker.WorkerInfo):  # type: ignore[name-defined,misc]
        def __getattribute__(self, name: str) -> Any:
            note(name)
            return getattr(info, name)

    worker._worker_info = object.__new__(Spy)


@contextmanager
def wrapped_fetchers(own: Any, wrap: Callable[..., Any]) -> Iterator[None]:
    """Have `wrap(make, dataset, batched, collate)` give what fetches each epoch of one dataset here.

    `make(dataset)` gives torch's own fetcher, which has a method `fetch(keys)`.
    """
    kinds = find(f"{_LOADER}:_DatasetKind")
    plain = kinds.create_fetcher

    def create(kind: int, dataset: Any, batched: bool, collate: Any, drop_last: bool) -> Any:
        if dataset is not own:  # that of a loader inside it
            return plain(kind, dataset, batched, collate, drop_last)
        return wrap(lambda source: plain(kind, source, batched, collate, False), dataset, batched, collate)

    kinds.create_fetcher = staticmethod(create)
    try:
        yield
    finally:
        kinds.create_fetcher = staticmethod(plain)


def global_generators() -> tuple[Any, ...]:
    """Return the objects behind the random functions of Python, NumPy and torch."""
    on_the_host = find("random:_inst"), find("numpy.random.mtrand:_rand"), torch.default_generator
    return *on_the_host, *device_generators()


def started_devices() -> list[Any]:
    """Return torch's module for each kind of GPU that this process has started, which a fork cannot use."""
    return [kind for kind in (torch.cuda, torch.xpu) if kind.is_initialized()]


def device_generators() -> list[torch.Generator]:
    """Return the accelerators' global generators, without starting a device."""
    if torch.backends.mps.is_built():
        return [find("torch.mps:_get_default_mps_generator")()]
    return [generator for kind in started_devices() for generator in kind.default_generators]


def raw_state(generator: Any) -> tuple[Any, ...]:
    """Return the memory of a generator of Python's or NumPy's, or of the one behind a module's functions.

    Asking NumPy for the state takes 40 microseconds, which a cache would pay twice for each sample.
    """
    if generator is random:
        generator = vars(random)["_inst"]
    elif generator is np.random:
        generator = vars(np.random.mtrand)["_rand"]
    parts = [generator] if isinstance(generator, random.Random) else [generator, generator._bit_generator]
    head = object.__basicsize__  # it holds a count of references
    memory = (ctypes.string_at(id(each) + head, type(each).__basicsize__ - head) for each in parts)
    return *memory, getattr(generator, "gauss_next", None)


@contextmanager
def entropy_from(source: Callable[[int], bytes]) -> Iterator[None]:
    """Replace the system's random bytes where NumPy takes them to seed a new generator."""
    before = vars(random)["_urandom"]
    vars(random)["_urandom"] = source
    try:
        yield
    finally:
        vars(random)["_urandom"] = before


@contextmanager
def on_new_seeds(note: Callable[[], None]) -> Iterator[None]:
    """Call `note` whenever Python or NumPy seeds a generator from the system's random bytes."""
    source, seed = vars(random)["_urandom"], random.Random.seed

    def noted_bytes(count: int) -> bytes:
        note()
        return bytes(source(count))

    def noted_seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
        if a is None:
            note()
        seed(generator, a, version)

    vars(random)["_urandom"], random.Random.seed = noted_bytes, noted_seed  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        vars(random)["_urandom"], random.Random.seed = source, seed  # type: ignore[method-assign]


def calling_frame() -> FrameType:
    """Return the frame that called this function's caller."""
    return sys._getframe(2)


def process_config() -> dict[str, Any]:
    """Return what multiprocessing passes on to every process that this one starts."""
    config: dict[str, Any] = vars(multiprocessing.current_process())["_config"]
    return config


def set_socket_folder(folder: str) -> None:
    """Choose where multiprocessing puts the sockets of this process and its workers."""
    process_config()["tempdir"] = folder


def redirect_temporary_files() -> None:
    """Make new temporary files in the `TEMPORARY_FOLDER`. `gettempdir()` stays, as data may be kept there."""
    plain, folder = find("tempfile:_sanitize_params"), os.environ.get(TEMPORARY_FOLDER)

    def sanitize(prefix: Any, suffix: Any, parent: Any) -> Any:
        if folder and parent is None and not isinstance(prefix or suffix, bytes):
            Path(parent := folder).mkdir(exist_ok=True)
        return plain(prefix, suffix, parent)

    vars(tempfile)["_sanitize_params"] = sanitize


def fork_server_preload() -> list[str]:
    return (
        []
        if sys.platform == "win32"
        else list(find("multiprocessing.forkserver:_forkserver._preload_modules"))
    )


def reset_after_fork() -> None:
    """After `os.fork`, drop the parent's children, helper processes and SIGCHLD handler."""
    find(f"{_UTILS}.signal_handling")._SIGCHLD_handler_set = False  # so that torch sets it again
    process, server = find("multiprocessing.process"), find("multiprocessing.forkserver:_forkserver")
    process._children = set()
    process.BaseProcess._after_fork()  # so that a Manager's proxies reconnect
    for helper in (find("multiprocessing.resource_tracker:_resource_tracker"), server):
        type(helper).__init__(helper)


def renew_lock(lock: Any) -> None:
    """Give a multiprocessing lock or semaphore a new, free one of the system's, in this process alone."""
    old, base = lock._semlock, find("multiprocessing.synchronize:SemLock")
    permits = old.maxvalue
    if permits == find("multiprocessing.synchronize:SEM_VALUE_MAX"):  # it does not keep its first value
        permits = 1 if sys.platform == "darwin" else max(1, old._get_value())
    context = multiprocessing.get_context("spawn" if old.name else "fork")
    base.__init__(lock, old.kind, permits, old.maxvalue, ctx=context)


def untyped(storage: Any) -> Any:
    """Return a TypedStorage's bytes, without the deprecation warning of its public methods."""
    return storage._untyped_storage


def typed(storage: Any, dtype: torch.dtype) -> Any:
    """Reverse `untyped`."""
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)  # type: ignore[no-untyped-call]
