"""Short jobs that read samples, with and without workers, for the guards and the data checks."""

import multiprocessing
import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from types import FrameType
from typing import Any, TypeVar

from torch.utils.data import DataLoader, SequentialSampler, get_worker_info

from dlkit.checks.fingerprints import Fingerprint, fingerprint, weigh
from dlkit.common.setting import Setting
from dlkit.process.faults import JobError
from dlkit.process.job import TrialContext, seed_globals
from dlkit.process.launch import shared_offsets

T = TypeVar("T")

KEYS = 24  # indices of a map-style dataset that are read
PASSES = 5  # over those indices
ITEMS = 4096  # read from a stream
WATCHED_ITEMS = 32
READ_S = 0.3
RAISED: Fingerprint = {}  # stands for a read that raised


@dataclass(frozen=True)
class Reading:
    """What one process read: each pass over the keys, or a stream's one pass."""

    passes: list[list[Fingerprint]]
    ended: bool = False  # the stream ran out
    asked_who: bool = False  # the stream called get_worker_info()


@dataclass(frozen=True)
class Survey:
    """The data as zero workers see it."""

    reading: Reading
    keys: list[Any] = field(default_factory=list)
    length: int | None = None  # in samples
    own_batch: int = 1  # the samples in a batch where no batch_size says
    # The bytes in shared memory and in all, of a batch of one sample and of two.
    weights: tuple[tuple[int, int], tuple[int, int]] = ((0, 0), (0, 0))

    def batch_bytes(self, batch_size: int | None) -> tuple[int, int]:
        """Estimate a batch's bytes in shared memory, and in all."""
        more = min(batch_size or self.own_batch, self.length or sys.maxsize) - 1
        shared, total = (one + more * max(0, two - one) for one, two in zip(*self.weights, strict=True))
        return shared, total


def survey(setting: Setting, context: TrialContext) -> Survey:
    """Read a few samples without workers, as a worker would: on one thread."""
    dataset = context.workload.dataset
    if not context.workload.is_stream and hasattr(dataset, "__len__") and len(dataset) == 0:
        return Survey(Reading([]), length=0)
    loader = context.loader(setting.replace(num_workers=0, pin_memory=False, torch_threads=1))
    batched = loader.batch_sampler is not None
    if context.workload.is_stream:
        first: list[Any] = []
        reading = read_stream(dataset, first)
        length = len(reading.passes[0]) if reading.ended else None
        return Survey(
            reading, length=length, weights=_weights(loader, lambda n: first * n if batched else first[0])
        )

    keys, own_batch = pick_keys(loader)
    once = _read_pass(dataset, keys, batched, time.perf_counter() + READ_S / 3)
    keys = [key for key, print_ in zip(keys, once, strict=False) if print_ is not RAISED]
    passes = [[print_ for print_ in once if print_ is not RAISED], *read_keys(keys, batched, dataset).passes]
    weights = _weights(loader, lambda n: fetch(dataset, keys[:1] * n) if batched else dataset[keys[0]])
    length = len(dataset) if setting.batch_size and "sampler" not in context.workload.options else None
    return Survey(Reading(passes), keys, length, own_batch, weights)


def in_workers(setting: Setting, read: Callable[[Any], T], context: TrialContext) -> tuple[list[T], bool]:
    """Call `read(dataset)` in all of a loader's workers at once, after their `worker_init_fn`.

    Also say whether they moved a file position that they share.
    """
    context.workload = replace(context.workload, template=None)
    results = multiprocessing.get_context(setting.multiprocessing_context).SimpleQueue()
    before = shared_offsets()
    context.iterate(context.loader(setting.replace(pin_memory=False), then=partial(_report, read, results)))
    found: dict[int, T] = {}
    while len(found) < setting.num_workers:
        if not results.empty():
            found.update([results.get()])
        elif context.workers and (failure := context.workers.failure()):
            raise JobError(failure)
        else:
            time.sleep(0.005)
    after = shared_offsets()
    return [found[worker] for worker in sorted(found)], any(
        after.get(fd, at) != at for fd, at in before.items()
    )


def pick_keys(loader: DataLoader[Any]) -> tuple[list[Any], int]:
    """Return indices from all over the data where that is possible, and the size of the first batch."""
    if loader.batch_size is None and loader.batch_sampler is not None:
        batches = [list(batch) for batch in islice(loader.batch_sampler, KEYS)]
        return list(islice(chain(*batches), KEYS)), len(batches[0]) if batches else 1
    if type(loader.sampler) is SequentialSampler:
        count = len(loader.sampler)
        return random.Random(0).sample(range(count), min(KEYS, count)), 1
    return list(islice(loader.sampler, KEYS)), 1


def fetch(dataset: Any, keys: Sequence[Any]) -> Any:
    """Fetch a batch's samples by the path that a DataLoader takes."""
    many = getattr(dataset, "__getitems__", None)
    return many(list(keys)) if many else [dataset[key] for key in keys]


def read_keys(keys: Sequence[Any], batched: bool, dataset: Any) -> Reading:
    """Read the keys over and over. Global randomness is fixed for each, so augmentation repeats."""
    deadline = time.perf_counter() + READ_S
    passes: list[list[Fingerprint]] = []
    with _watched():
        while len(passes) < PASSES and (len(passes) < 2 or time.perf_counter() < deadline):
            passes.append(_read_pass(dataset, keys, batched, deadline + READ_S))
    return Reading(passes)


def read_stream(dataset: Any, first: list[Any] | None = None) -> Reading:
    """Read the start of a stream, and keep its first item in `first`."""
    prints: list[Fingerprint] = []

    def read(items: Iterator[Any]) -> bool:
        for item in items:
            if not prints:
                deadline.append(time.perf_counter() + READ_S)  # opening and filling a buffer come on top
                (first if first is not None else []).append(item)
            prints.append(fingerprint(item))
            if len(prints) >= ITEMS or time.perf_counter() > deadline[0]:
                return False
        return True

    deadline: list[float] = []
    with _watched() as called:
        stream = iter(dataset)
        ended = read(islice(stream, WATCHED_ITEMS))
    return Reading([prints], ended and read(stream), "get_worker_info" in called)


def _read_pass(dataset: Any, keys: Sequence[Any], batched: bool, deadline: float) -> list[Fingerprint]:
    prints = []
    for position, key in enumerate(keys):
        seed_globals(position)
        try:
            sample = fetch(dataset, [key]) if batched else dataset[key]
            prints.append(fingerprint(sample[0] if batched and type(sample) is list else sample))
        except Exception:  # noqa: BLE001
            prints.append(RAISED)  # the trials say why
        if time.perf_counter() > deadline:
            break
    return prints


@contextmanager
def _watched() -> Iterator[set[str]]:
    """In a worker, note the functions called, and pause after each seek so that a race is sure to show."""
    called: set[str] = set()

    def watch(frame: FrameType, event: str, function: Any) -> None:
        if event == "call":
            called.add(frame.f_code.co_name)
        elif event == "c_return" and function.__name__ in ("seek", "lseek"):
            time.sleep(random.SystemRandom().uniform(0, 0.001))

    sys.setprofile(watch if get_worker_info() else None)
    try:
        yield called
    finally:
        sys.setprofile(None)


def _weights(
    loader: DataLoader[Any], samples: Callable[[int], Any]
) -> tuple[tuple[int, int], tuple[int, int]]:
    with suppress(Exception):  # the trials say why
        return weigh(loader.collate_fn(samples(1))), weigh(loader.collate_fn(samples(2)))
    return (0, 0), (0, 0)


def _report(read: Callable[[Any], object], results: Any, worker: int) -> None:
    info: Any = get_worker_info()
    results.put((worker, read(info.dataset)))
    time.sleep(60)  # it is ended before then, and must not go on to load batches
