"""The few seconds of measuring that the model is built from."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, cycle, islice
from multiprocessing.reduction import ForkingPickler
from typing import Any

import psutil
import torch

from dlkit.checks.reader import Order, Read
from dlkit.common.objects import map_tensors
from dlkit.common.setting import Setting
from dlkit.study import sampling
from dlkit.study.caches import REREADS, Cache, find_cache
from dlkit.study.context import TrialContext
from dlkit.study.study import Study
from dlkit.study.workload import own_copy
from dlkit.timing.costs import Reads, SampleCosts, summarize_reads
from dlkit.timing.counting import length_of
from dlkit.timing.pace import Work
from dlkit.tuning.model import Model

READING_ALONE = sampling.ReadLimits(0.2, 0.6, reads=2000, least_runs=3)
STREAM_SHARE = 0.2  # of the budget, at most, for reading a stream until it pauses
LEAST_BUDGET_S = 6  # a smaller budget is better spent on trials than on reading in workers
STEP_S, THREADS_S = 0.1, 1.0  # for the step at one thread count, and at all the others together
SAME_STEP = 1.05
PARALLEL = 0.15  # a step uses several threads if the others work for this share of its time


@dataclass
class Alone:
    """What one process found without workers."""

    reads: Reads
    items: int | None
    resident: int = 0  # bytes
    cache: Cache | None = None
    collate: Work = field(default_factory=Work)
    send: Work = field(default_factory=Work)
    receive: Work = field(default_factory=Work)
    tensors: int = 0  # in a batch


@dataclass(frozen=True)
class Probe:
    """The model, and what else the probe found."""

    model: Model
    alone: Alone
    readers: int  # the most workers that were seen reading at once
    cached: SampleCosts | None  # once a cache inside the dataset is full, if it has one


def run_probe(study: Study, setting: Setting, threads: Sequence[int], most_workers: int) -> Probe | None:
    """Time samples alone and in several workers, the parts of a handover, and the step."""
    workload = study.plan.workload
    stream = workload.is_stream
    limits = (
        replace(sampling.STREAM, longest_s=STREAM_SHARE * study.plan.budget_s) if stream else READING_ALONE
    )
    limits = replace(limits, seconds=min(limits.seconds, limits.longest_s))
    found = study.probe(partial(_look_alone, setting, limits, threads), min(study.plan.stall_s, 15))
    if found is None or (costs := summarize_reads([found[0].reads])) is None:
        return None
    alone, steps = found
    cached = None
    if alone.cache and alone.cache.dies_with_process(study, setting):
        cached = SampleCosts((alone.cache.again_s,), cpu_share=1.0, batch=costs.batch)

    worthwhile = not stream and study.plan.budget_s > LEAST_BUDGET_S and (setting.num_workers or not cached)
    readers = min(most_workers, sampling.reader_count(setting, costs)) if worthwhile else 0
    costs = replace(costs, receive_s=alone.receive.seconds)
    sampled = study.learn_costs(setting, alone.reads, costs, readers, thorough=True)
    model = Model(
        sampled.costs,
        steps,
        workload.cores,
        ranks=workload.ranks,
        size=setting.batch_size or costs.batch,
        step_grows=not workload.stand_in,
        fetched=workload.replay.fetched if workload.replay else 1,
        collate_s=alone.collate.seconds,
        send_s=alone.send.seconds,
        floor_s=sampled.floor_s * workload.ranks,
        items=alone.items,
        starts=sampled.starts,
    )
    return Probe(model, alone, readers, cached)


def _look_alone(
    setting: Setting, limits: sampling.ReadLimits, threads: Sequence[int], context: TrialContext
) -> tuple[Alone, dict[int, Work]]:
    loader, reader = context.loader_alone(setting.replace(torch_threads=1)), context.reader(setting)
    fetched: list[Any] = []  # what each of the first reads would give the collate function
    if context.workload.is_stream:

        def keep_item(item: Any) -> None:
            if len(fetched) < REREADS:
                fetched.append([item] if reader.batched else item)

        reads = sampling.time_stream(reader.dataset, limits, keep_item)
        alone = Alone(reads, len(reads.seconds) + 1 if reads.ended else length_of(reader.dataset))
    else:
        order, first = Order.of(loader), list[Read]()

        def keep(samples: Any, read: Read) -> None:
            if len(fetched) < REREADS:
                fetched.append(samples)
                first.append(read)

        reads = sampling.time_keys(reader, order, sampling.keys_in_a_read(reader, order), limits, keep=keep)
        batches = length_of(loader)
        alone = Alone(reads, batches and batches * order.batch_size)
        alone.cache = find_cache(reader, first, len(reads.seconds))
    size = setting.batch_size or reads.batch
    if batches := context.workload.epoch_length(setting, None):
        alone.items = min(batches * size, alone.items or batches * size)
    alone.resident = psutil.Process().memory_info().rss
    steps = {setting.torch_threads: Work()}
    with suppress(Exception):  # a trial will report the error, or show that only this made-up batch had it

        def collate() -> Any:
            if not reader.batched or type(fetched[0]) is not list:  # `__getitems__` may give its own kind
                return loader.collate_fn(fetched[0])
            return loader.collate_fn(list(islice(cycle(chain(*fetched)), size)))

        batch, alone.collate = collate(), _timed(collate, 0.02)
        with suppress(Exception):  # a batch that cannot be sent may still suit zero workers
            alone.send, alone.receive, alone.tensors = _time_handover(collate)
        steps = _time_steps(batch, setting, threads, context)
    return alone, steps


def _time_handover(collate: Callable[[], Any]) -> tuple[Work, Work, int]:
    """Send batches to this same process, as a worker sends them to the loop."""
    tensors: list[Any] = []

    def fresh(item: Any) -> Any:
        tensors.append(None)
        return item.clone() if isinstance(item, torch.Tensor) else item

    sends, receives = [], []
    for _ in range(3):
        tensors.clear()
        batch, started = map_tensors(collate(), fresh), time.perf_counter()
        message = ForkingPickler.dumps(batch)
        del batch
        sent = time.perf_counter()
        ForkingPickler.loads(message)
        sends.append(sent - started)
        receives.append(time.perf_counter() - sent)
    return Work(min(sends)), Work(min(receives)), len(tensors)


def _time_steps(
    batch: Any, setting: Setting, threads: Sequence[int], context: TrialContext
) -> dict[int, Work]:
    """Time the step with the user's thread count and, if it uses several threads, with the others."""
    workload = context.workload
    if workload.stand_in and (workload.device == "cpu" or workload.replay):
        return {setting.torch_threads: workload.stand_in}
    workload.open_device()

    def step() -> None:
        context.advance()
        workload.train(workload.transfer(own_copy(batch), pinned=False))
        workload.synchronize()

    torch.set_num_threads(setting.torch_threads)
    step()
    started, others_s = time.perf_counter(), time.process_time() - time.thread_time()
    steps = {setting.torch_threads: (own := _timed(step, STEP_S))}
    # Total CPU time would not show it while a new process's threads still share one core.
    others_s = time.process_time() - time.thread_time() - others_s
    parallel = others_s > PARALLEL * (time.perf_counter() - started)
    deadline = time.perf_counter() + THREADS_S
    for count in sorted(set(threads) - set(steps), key=lambda count: (count > 1, -count)):
        if time.perf_counter() > deadline or (setting.torch_threads > 1 and not parallel):
            break
        torch.set_num_threads(count)
        work = _timed(step, STEP_S)
        if count > setting.torch_threads and SAME_STEP * work.seconds > own.seconds:
            continue  # more threads are worth a trial only if they speed the step up
        same = 1 / SAME_STEP < work.seconds / own.seconds < SAME_STEP
        steps[count] = Work(own.seconds if same else work.seconds, min(work.cpu_s, count * work.seconds))
    return steps


def _timed(function: Callable[[], Any], seconds: float) -> Work:
    """Call a function three times or more, and take the lower median, which leaves out slow early calls."""
    walls: list[float] = []
    cpu_s = time.process_time()
    while len(walls) < 3 or sum(walls) < seconds:
        started = time.perf_counter()
        function()
        walls.append(time.perf_counter() - started)
    usual_s = statistics.median_low(walls) if len(walls) > 4 else min(walls)
    return Work(usual_s, usual_s * (time.process_time() - cpu_s) / sum(walls))
