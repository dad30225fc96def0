"""Short jobs that read samples, with and without workers, for the guards and the data checks."""

import math
import multiprocessing
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from torch.utils.data import DataLoader, Subset, get_worker_info

from dlkit.checks.fingerprints import measure_bytes, tensors_in
from dlkit.checks.reader import READ_S, Order, Reader
from dlkit.checks.readings import RAISED, Reading, read_keys, read_pass, read_stream
from dlkit.common.notes import JobError
from dlkit.common.setting import Setting
from dlkit.process.launch import shared_offsets
from dlkit.study.context import TrialContext

T = TypeVar("T")
# The bytes in shared memory and in all, of a batch of one sample and of two.
Sizes = tuple[tuple[int, int], tuple[int, int]]

KEYS = 24  # indices of a map-style dataset that are read


@dataclass(frozen=True)
class Survey:
    """The data as zero workers see it."""

    reading: Reading
    keys: list[Any] = field(default_factory=list)
    length: int | None = None  # in samples
    own_batch: int = 1  # the samples in a batch where no batch_size says
    sizes: Sizes = ((0, 0), (0, 0))
    sample_s: float = math.inf  # to read and fingerprint one of a map-style dataset
    collate_s: float = 0.0  # to collate two of them
    tensors: int = 0  # in that batch

    def batch_bytes(self, batch_size: int | None) -> tuple[int, int]:
        """Estimate a batch's bytes in shared memory, and in all."""
        more = min(batch_size or self.own_batch, self.length or sys.maxsize) - 1
        shared, total = (one + more * max(0, two - one) for one, two in zip(*self.sizes, strict=True))
        return shared, total


def survey(setting: Setting, context: TrialContext) -> Survey:
    """Read a few samples without workers, as a worker would: on one thread."""
    dataset = context.workload.dataset
    if not context.workload.is_stream and hasattr(dataset, "__len__") and len(dataset) == 0:
        return Survey(Reading([]), length=0)
    loader = context.loader_alone(setting.replace(torch_threads=1))
    batched = loader.batch_sampler is not None
    if context.workload.is_stream:
        first: list[Any] = []
        reading = read_stream(dataset, first.append)
        length = len(reading.passes[0]) if reading.ended else None
        sizes, *_ = _collate_small(loader, lambda n: first * n if batched else first[0])
        return Survey(reading, length=length, sizes=sizes)

    order = Order.of(loader)
    keys = list(islice(order.spread_keys(), KEYS))
    reader, started = Reader(dataset, batched), time.perf_counter()
    once = read_pass(reader, keys, READ_S / 3)
    sample_s = (time.perf_counter() - started) / max(1, len(once))
    keys = [key for key, print_ in zip(keys, once, strict=False) if print_ is not RAISED]
    passes = [[print_ for print_ in once if print_ is not RAISED], *read_keys(keys, batched, dataset).passes]
    sizes, collate_s, tensors = _collate_small(loader, lambda n: reader.fetch(keys[:1] * n))
    length = len(dataset) if setting.batch_size and "sampler" not in context.workload.spec.options else None
    return Survey(Reading(passes), keys, length, order.batch_size, sizes, sample_s, collate_s, tensors)


def fetch_alone(owner: str, batches: Sequence[Any], context: TrialContext) -> bool:
    """Fetch samples from the dataset of the class `owner`, without workers. Say whether there is one."""
    dataset = context.workload.dataset
    while type(dataset).__name__ != owner and isinstance(dataset, Subset):
        dataset = dataset.dataset
    if type(dataset).__name__ != owner:
        return False
    Reader(dataset, on_read=context.advance).log(batches)
    return True


def in_workers(setting: Setting, read: Callable[[Any], T], context: TrialContext) -> tuple[list[T], bool]:
    """Call `read(dataset)` in all of a loader's workers at once, after their `worker_init_fn`.

    Also say whether they moved a file position that they share.
    """
    context.workload = replace(context.workload, spec=context.workload.spec.plain(), ranks=1)
    if not context.workload.is_stream:  # drawing an epoch may take seconds, and no batch is wanted
        context.change(sampler=(), batch_sampler=None)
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
    moved = any(after.get(descriptor, at) != at for descriptor, at in before.items())
    return [found[worker] for worker in sorted(found)], moved


def _collate_small(loader: DataLoader[Any], samples: Callable[[int], Any]) -> tuple[Sizes, float, int]:
    """Return the sizes of a batch of one sample and of two, and the latter's seconds and tensors."""
    with suppress(Exception):  # a trial will report the error
        one = measure_bytes(loader.collate_fn(samples(1)))
        pair, started = samples(2), time.perf_counter()
        batch = loader.collate_fn(pair)
        seconds = time.perf_counter() - started
        return (one, measure_bytes(batch)), seconds, len(tensors_in(batch))
    return ((0, 0), (0, 0)), 0.0, 0


def _report(read: Callable[[Any], object], results: Any, worker: int) -> None:
    info: Any = get_worker_info()
    results.put((worker, read(info.dataset)))
    time.sleep(60)  # keeps the worker from loading batches until the job ends it
