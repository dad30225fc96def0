"""Timing single samples from across an epoch, which shows what a trial's second of it cannot."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain, islice
from statistics import fmean
from typing import Any

from torch.utils.data import get_worker_info

from dlkit.checks.reader import Order, Read, Reader, spread
from dlkit.common.setting import Setting
from dlkit.process import machine
from dlkit.study import probes
from dlkit.study.context import TrialContext
from dlkit.timing.costs import SLOW_OPENING_S, STALL_S, Reads, SampleCosts, longest_usual_s

LEAST_RUNS, RUN_KEYS = 9, 3  # for a trend to show, and the neighbouring keys in each
MOST_READERS = 12
MOST_SLOW_READERS, SLOW_SAMPLE_S = 32, 0.1  # where so few samples are read that trials may not fit at all
MOST_SPAWNED_READERS = 4  # each of these takes seconds to start
CONTENTION = 1.5  # workers that slow one another this much have met a limit that more of them cannot lift
CONTENTION_S = 0.001  # quicker samples are slowed that much by a new process alone
SURE_STALLS = 6  # a reading that should hold this many stalls will hold one


@dataclass(frozen=True)
class ReadLimits:
    """How much one reader reads."""

    seconds: float
    longest_s: float  # where stalls show or are likely, or samples are slow
    reads: int = 20_000
    least_runs: int = LEAST_RUNS
    until_stall: bool = False


GLANCE = ReadLimits(0.3, 2.0, reads=96)
THOROUGH = ReadLimits(0.7, 2.5)
STREAM = ReadLimits(2.0, 6.0, reads=200_000)


@dataclass
class Sampled:
    """What reading single samples showed."""

    costs: SampleCosts
    floor_s: float = 0.0  # the least time between samples, where workers held one another up
    starts: dict[int, float] = field(default_factory=dict)  # the seconds to start so many workers


def read_alone(setting: Setting, limits: ReadLimits, context: TrialContext) -> list[Reads]:
    """Time samples in the job's own process, on one thread."""
    loader = context.loader_alone(setting.replace(torch_threads=1))
    if context.workload.is_stream:
        return [time_stream(loader.dataset, limits)]
    reader, order = context.reader(setting), Order.of(loader)
    return [time_keys(reader, order, keys_in_a_read(reader, order), limits)]


def read_together(setting: Setting, alone: Reads, context: TrialContext) -> tuple[list[Reads], float]:
    """Time a map-style dataset's samples in all of a setting's workers at once, and the workers' start."""
    order, batched = context.order(setting), context.reader(setting).batched
    first, started = random.getrandbits(32), time.perf_counter_ns()

    def read(dataset: Any) -> Reads:
        return time_keys(Reader(dataset, batched), order, alone.each, THOROUGH, first=first)

    reads = probes.in_workers(setting, read, context)[0]
    return reads, (max(context.workers.status.ready if context.workers else [started]) - started) / 1e9


def is_contention(
    alone: Reads, together: SampleCosts, read: Callable[[ReadLimits], list[Reads] | None]
) -> bool:
    """Say whether workers held one another up, as at a lock or on storage that is saturated.

    A worker that waits its turn seems to stall, so `read` is used to look for the stalls without workers.
    """
    usual_s = fmean(together.usual_s)
    if usual_s > max(CONTENTION * fmean(alone.seconds) / alone.each, CONTENTION_S):
        return True
    enough_s = SURE_STALLS * usual_s * together.stall_every
    if not together.stall_length_s or enough_s > THOROUGH.longest_s + 1 or max(alone.seconds) > STALL_S:
        return False
    again = read(ReadLimits(enough_s, enough_s, until_stall=True))
    return again is not None and sum(again[0].seconds) > enough_s / 2 and max(again[0].seconds) < STALL_S


def reader_count(setting: Setting, costs: SampleCosts) -> int:
    """Return how many workers can read at once without waiting for a core."""
    cores = machine.usable_cores()
    forked = setting.replace(num_workers=1).multiprocessing_context == "fork"
    most = (
        (MOST_SLOW_READERS if costs.mean_s > SLOW_SAMPLE_S else MOST_READERS)
        if forked
        else min(MOST_SPAWNED_READERS, max(2, cores))
    )
    return min(most, max(2, cores // 2, int(0.5 * cores / max(costs.cpu_share, 1e-3))))


def time_keys(
    reader: Reader,
    order: Order,
    each: int,
    limits: ReadLimits,
    *,
    first: int | None = None,
    keep: Callable[[Any, Read], None] | None = None,
) -> Reads:
    """Read short runs of keys from all over the epoch, `each` keys at a time.

    Workers that are given the same `first` run share the runs out. `keep` gets each read's samples and times.
    """
    started, info = time.perf_counter(), get_worker_info()
    worker, workers = (info.id, info.num_workers) if info else (0, 1)
    reads, stalled = Reads(each=each, batch=order.batch_size), False
    length = each if order.shuffled else max(each, RUN_KEYS)
    runs = spread(max(1, len(order.keys) // length), random.getrandbits(32) if first is None else first)
    if not order.shuffled:  # a trend is carried on from the start, which is all that a trial sees
        runs = chain([0], filter(None, runs))
    for number, run in enumerate(islice(runs, worker, None, workers) if len(order.keys) else ()):
        begin, end = run * length, min((run + 1) * length, len(order.keys))
        # An epoch in a fixed order would not have to seek, so such a run follows a read that does not count.
        lead = 0 if order.shuffled and number else each
        for start in range(begin - lead, end, each):
            try:
                samples, read = reader.timed(order.keys[max(0, start) : max(0, start) + each])
            except Exception:  # noqa: BLE001  a trial will report the error
                continue
            if start < begin:
                continue
            stalled = stalled or _is_stall(read.seconds, reads)
            reads.cpu_s += read.cpu_s
            reads.seconds.append(read.seconds)
            if not order.shuffled:
                reads.places.append((run + 0.5) * length / len(order.keys))
            if keep:
                keep(samples, read)
        patient = stalled or number + 1 < limits.least_runs / workers
        out_of_time = time.perf_counter() - started > (limits.longest_s if patient else limits.seconds)
        if out_of_time or len(reads.seconds) >= limits.reads or (stalled and limits.until_stall):
            break
    return reads


def time_stream(dataset: Any, limits: ReadLimits, keep: Callable[[Any], None] | None = None) -> Reads:
    """Read a stream from its start. One that is slow to open is read on until it pauses again."""
    reads, pauses, opened = Reads(), 0, 0.0
    cpu_s, before = 0.0, time.perf_counter()
    for item in dataset:
        now = time.perf_counter()
        if reads.opening_s is None:
            reads.opening_s, opened, cpu_s = now - before, now, time.process_time()
            paused = reads.opening_s > SLOW_OPENING_S
        else:
            paused = _is_stall(now - before, reads)
            reads.seconds.append(now - before)
        if paused:
            pauses += 1
        if keep:
            keep(item)
        most_s = limits.longest_s if pauses == 1 else limits.seconds
        if now - opened > most_s or len(reads.seconds) >= limits.reads:
            break
        before = time.perf_counter()
    else:
        reads.ended = True
    reads.cpu_s = time.process_time() - cpu_s
    return reads


def _is_stall(seconds: float, reads: Reads) -> bool:
    return seconds > longest_usual_s(min(reads.seconds[-8:], default=seconds))


def keys_in_a_read(reader: Reader, order: Order) -> int:
    """Return a batch's if `__getitems__` is cheaper than a read for each key, and else 1.

    A wrapper's often is not, and single samples show more.
    """
    keys = order.keys
    if not (reader.batched and getattr(reader.dataset, "__getitems__", None)) or len(keys) < 12:
        return 1
    try:
        *single, eight = reader.log([*([key] for key in keys[:4]), keys[4:12]])
    except Exception:  # noqa: BLE001  a trial will report the error
        return 1
    return order.batch_size if eight.seconds < 3 * min(read.seconds for read in single) else 1
