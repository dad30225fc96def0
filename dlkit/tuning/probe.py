"""The few seconds of measuring that the model is built from."""

import copy
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle, islice
from multiprocessing.reduction import ForkingPickler
from typing import Any

import psutil
import torch

from dlkit.checks import state
from dlkit.checks.readings import fetch
from dlkit.common.setting import Setting
from dlkit.process import machine
from dlkit.study import probes, sampling
from dlkit.study.context import TrialContext
from dlkit.study.study import Study
from dlkit.study.workload import map_tensors
from dlkit.timing.costs import Reads, SampleCosts, confirmed, summarize_reads
from dlkit.timing.counting import length_of
from dlkit.timing.pace import Work
from dlkit.tuning.model import Model

ALONE = sampling.ReadLimits(0.2, 0.6, reads=2000, least_runs=3)
STREAM_SHARE = 0.2  # of the budget, at most, for reading a stream until it pauses
LEAST_BUDGET_S = 6  # a smaller budget is better spent on trials than on reading in workers
KEPT_READS = 16
STEP_S, THREADS_S = 0.1, 1.0  # for the step at one thread count, and at all the others together
SAME_STEP = 1.05
PARALLEL = 1.25  # a step whose CPU time is this many times its wall time uses several threads
CACHE_FACTOR, CACHE_S = 2, 2e-4  # a second read that is quicker by both of these came from a cache


@dataclass
class Alone:
    """What one process found without workers."""

    reads: Reads
    items: int | None
    resident: int = 0  # bytes
    repeated: list[Any] = field(default_factory=list)  # keys that were far quicker the second time
    cached_s: float = 0.0  # for a sample, that second time
    own_generators: bool = False
    draws_globally: bool = True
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
    stream = study.plan.workload.is_stream
    limits = replace(sampling.STREAM, longest_s=STREAM_SHARE * study.plan.budget_s) if stream else ALONE
    limits = replace(limits, seconds=min(limits.seconds, limits.longest_s))
    found = study.probe(partial(_look_alone, setting, limits, threads), min(study.plan.stall_s, 15))
    if found is None or (costs := summarize_reads([found[0].reads])) is None:
        return None
    alone, steps = found
    cached = None
    if alone.repeated:  # the system's cache outlives a process, and the dataset's own does not
        study.forget_process()
        again_s = study.probe(partial(_read_again, setting, alone.repeated), ALONE.longest_s)
        if again_s and _is_cached(again_s / alone.reads.each, alone.cached_s):
            cached = SampleCosts((alone.cached_s,), cpu_share=1.0, batch=costs.batch)

    readers, floor_s, starts = 1, 0.0, {}
    if (
        not stream
        and most_workers
        and study.plan.budget_s > LEAST_BUDGET_S
        and not (cached and not setting.num_workers)
    ):
        readers = min(most_workers, sampling.reader_count(setting, costs))
        job = partial(_look_together, setting.replace(num_workers=readers), alone.reads)
        if together := study.probe(job, 2 * sampling.THOROUGH.longest_s):
            reads, starts[readers] = together
            shared = summarize_reads(reads) or costs
            if sampling.is_contention(alone.reads, shared, partial(study.read_alone, setting)):
                floor_s = shared.mean_s / readers
            else:
                costs = shared
    if len(costs.usual_s) > 1:
        costs = confirmed(costs, summarize_reads(study.read_alone(setting, sampling.GLANCE) or []))
    study.sample_costs, study.probed_thoroughly = costs, True
    study.guards.allow_for(costs.opening_s + max(starts.values(), default=0))
    model = Model(
        costs,
        steps,
        machine.usable_cores(),
        size=setting.batch_size or costs.batch,
        step_grows=callable(study.plan.workload.step),
        collate_s=alone.collate.seconds,
        send_s=alone.send.seconds,
        receive_s=alone.receive.seconds,
        floor_s=floor_s,
        items=alone.items,
        starts=starts,
    )
    return Probe(model, alone, readers, cached)


def repeated_generators(study: Study, setting: Setting) -> list[str] | None:
    """Name the generators that give two workers the same numbers. None means that it could not be seen."""
    found = study.probe(partial(_watch_workers, setting.replace(num_workers=2)), 2 * state.WATCH_S)
    return None if found is None else state.repeated_generators(found)


def _look_alone(
    setting: Setting, limits: sampling.ReadLimits, threads: Sequence[int], context: TrialContext
) -> tuple[Alone, dict[int, Work]]:
    loader = context.loader(setting.replace(num_workers=0, pin_memory=False, torch_threads=1))
    dataset, batched = loader.dataset, loader.batch_sampler is not None
    samples: list[Any] = []
    states = {name: each() for name, each in state.generators({}).items()}
    if context.workload.is_stream:
        reads = sampling.time_stream(
            dataset, limits, lambda item: samples.extend([item][: KEPT_READS - len(samples)])
        )
        alone = Alone(reads, len(reads.seconds) + 1 if reads.ended else length_of(dataset))
    else:
        kept: list[tuple[Any, Any, float]] = []
        order = sampling.order_of(loader, setting)
        reads = sampling.time_keys(
            order, limits, dataset, lambda *read: kept.extend([read][: KEPT_READS - len(kept)])
        )
        batches = length_of(loader)
        alone = Alone(reads, batches and batches * order.batch)
        samples = [sample for _, own, _ in kept if type(own) is list for sample in own]
        if kept and not state.has_small_cache(dataset, len(reads.seconds), length_of(dataset) or 0):
            keys = [own for own, _, _ in kept]
            alone.cached_s = _read_again(setting, keys, context) / reads.each
            first_s = statistics.median(seconds for _, _, seconds in kept) / reads.each
            alone.repeated = keys if _is_cached(first_s, alone.cached_s) else []
    alone.own_generators = len(state.generators(context.workload.sample_makers)) > len(
        state.GLOBAL_GENERATORS
    )
    alone.resident = psutil.Process().memory_info().rss
    steps = {setting.torch_threads: Work()}
    with suppress(Exception):  # a trial will report the error, or show that only this made-up batch had it

        def collate() -> Any:
            if not batched:
                return loader.collate_fn(samples[0])
            if not samples:  # `__getitems__` gave a batch of its own kind
                return loader.collate_fn(kept[0][1])
            return loader.collate_fn(list(islice(cycle(samples), setting.batch_size or reads.batch)))

        batch, alone.collate = collate(), _timed(collate, 0.02)
        alone.draws_globally = any(each() != states[name] for name, each in state.generators({}).items())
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
    if workload.device == "cpu" and not callable(workload.step):
        return {setting.torch_threads: Work(float(workload.step or 0))}
    workload.open_device()

    def step() -> None:
        context.batches += 1
        workload.train(workload.transfer(copy.copy(batch), pinned=False))  # a step may change its batch
        workload.synchronize()

    torch.set_num_threads(setting.torch_threads)
    step()
    steps = {setting.torch_threads: (own := _timed(step, STEP_S))}
    deadline = time.perf_counter() + THREADS_S
    for count in sorted(set(threads) - set(steps), key=lambda count: (count > 1, -count)):
        if time.perf_counter() > deadline or (
            setting.torch_threads > 1 and own.cpu_s < PARALLEL * own.seconds
        ):
            break
        torch.set_num_threads(count)
        work = _timed(step, STEP_S)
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


def _read_again(setting: Setting, keys: list[Any], context: TrialContext) -> float:
    """Return the median seconds for one of these reads."""
    dataset, seconds = context.workload.dataset, []
    for own in keys:
        started = time.perf_counter()
        _ = fetch(dataset, own) if context.workload.is_batched(setting) else dataset[own[0]]
        seconds.append(time.perf_counter() - started)
        if len(seconds) > 1 and sum(seconds[1:]) > STEP_S:
            break
    return statistics.median_low(seconds)


def _is_cached(first_s: float, again_s: float) -> bool:
    return first_s > max(CACHE_FACTOR * again_s, again_s + CACHE_S)


def _look_together(setting: Setting, alone: Reads, context: TrialContext) -> tuple[list[Reads], float]:
    started = time.perf_counter_ns()
    reads = sampling.read_together(setting, alone, context)
    return reads, (max(context.workers.status.ready if context.workers else [started]) - started) / 1e9


def _watch_workers(setting: Setting, context: TrialContext) -> list[state.Draws]:
    workload = context.workload
    collate, batched = workload.options.get("collate_fn"), workload.is_batched(setting)
    keys = [] if workload.is_stream else probes.pick_keys(context.loader(setting.replace(num_workers=0)))[0]
    return probes.in_workers(setting, partial(_watch, keys, batched, collate), context)[0]


def _watch(keys: list[Any], batched: bool, collate: Any, dataset: Any) -> state.Draws:
    def reads() -> Iterator[None]:
        # Each worker has keys of its own, so that seeding from the index is not taken for repetition.
        info: Any = torch.utils.data.get_worker_info()
        own = cycle(keys[info.id :: 2] or keys)
        samples = ((fetch(dataset, [key]) if batched else dataset[key]) for key in own)
        with suppress(Exception):  # a trial will report the error
            for sample in samples if keys else ([item] if batched else item for item in dataset):
                if collate:
                    collate(sample)
                yield

    return state.watch_draws({"dataset": dataset, "collate_fn": collate}, reads())
