"""The stages of a batch: the jobs that time them one by one, and how they overlap."""

import copy
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count, cycle, islice
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset

from dlkit.checks.fingerprints import is_only_tensors, tensors_in
from dlkit.checks.reader import Reader, within
from dlkit.common import internals
from dlkit.common.objects import map_tensors
from dlkit.common.setting import Setting
from dlkit.spec.loader import LoaderSpec
from dlkit.study.context import TrialContext
from dlkit.study.trial import run_trial
from dlkit.study.workload import Workload, own_copy
from dlkit.timing.counting import length_of
from dlkit.timing.metrics import metrics
from dlkit.timing.pace import Work, pace_s
from dlkit.timing.window import WindowLimits

T = TypeVar("T")

LOAD_S = 1.0
REPLAY_S = 0.6
CACHED = 4
MOST_BATCHES = 1000

STAGES = {
    "sampler": "choosing indices",
    "fetch": "reading samples",
    "collate": "collating samples",
    "handover": "passing batches on from the workers",
    "transfer": "moving batches to the device",
    "step": "the step",
}

Runs = Callable[[str, Callable[[], Any]], Any]


class StageTime(NamedTuple):
    stage: str
    lane: str  # stages in one lane take turns, and lanes run side by side
    seconds: float  # of work for one batch
    effective_s: float  # what that adds to the time between batches


def stage_times(work: Mapping[str, Work], workers: int, cores: int) -> list[StageTime]:
    """Workers share out fetch and collate, as far as the cores allow."""
    rows = []
    for stage in STAGES:
        own = work.get(stage, Work())
        shared = workers > 0 and stage in ("fetch", "collate")
        lane = "workers" if shared else "queue" if workers and stage == "handover" else "loop"
        effective = pace_s(own, Work(), workers, cores) if shared else own.seconds
        rows.append(StageTime(stage, lane, own.seconds, effective))
    return rows


def batch_s(work: Mapping[str, Work], workers: int, cores: int) -> float:
    """Return the time between batches. The handover runs beside both the workers and the loop."""
    loading = sum((work[stage] for stage in work.keys() & {"fetch", "collate"}), Work())
    loop = sum((work[stage] for stage in work.keys() & {"sampler", "transfer", "step"}), Work())
    return max(pace_s(loading, loop, workers, cores), work.get("handover", Work()).seconds)


def slowest_lane(stages: Sequence[StageTime]) -> tuple[str, float]:
    lanes = Counter[str]()
    for each in stages:
        lanes.update({each.lane: each.effective_s})
    return lanes.most_common(1)[0]


def staged_batches(loader: DataLoader[Any], run: Runs) -> Iterator[Any]:
    """Load batches as a DataLoader would, for ever, passing each stage through `run(stage, function)`."""
    dataset, batched = loader.dataset, loader.batch_sampler is not None
    reader = Reader(dataset, batched)
    while True:
        stream = isinstance(dataset, IterableDataset)
        indices = loader.batch_sampler if batched else loader.sampler
        source = run("fetch" if stream else "sampler", partial(iter, dataset if stream else indices))
        for delivered in count():
            try:
                if not stream:
                    keys = run("sampler", partial(next, source))
                    samples = run("fetch", partial(reader.fetch, keys if batched else [keys]))
                elif batched:
                    samples = run("fetch", partial(list, islice(source, loader.batch_size))) or next(source)
                else:
                    samples = run("fetch", partial(next, source))
            except StopIteration:
                if not delivered:
                    return
                break
            yield run("collate", partial(loader.collate_fn, samples))


def as_a_worker(job: Callable[[TrialContext], T], context: TrialContext) -> T:
    """Run a job as if in a loader's only worker, for a dataset that works nowhere else."""
    with internals.as_only_worker(context.workload.dataset):
        if init := context.workload.spec.options.get("worker_init_fn"):
            init(0)
        return job(context)


def time_limited(batches: Iterator[Any], seconds: float, context: TrialContext) -> Iterator[Any]:
    """Yield at least two batches if there are two, and then more until the time is up."""
    for batch in within(seconds, islice(batches, MOST_BATCHES), least=2):
        context.advance()
        yield batch


def time_loading(setting: Setting, context: TrialContext) -> dict[str, Work]:
    """Time the sampler, the fetch and the collation, leaving out the first batch's set-up."""
    totals = {stage: Work() for stage in ("sampler", "fetch", "collate")}

    def run(stage: str, function: Callable[[], Any]) -> Any:
        cpu_s, started = time.process_time(), time.perf_counter()
        try:
            return function()
        finally:
            totals[stage].seconds += time.perf_counter() - started
            totals[stage].cpu_s += time.process_time() - cpu_s

    loader = context.loader_alone(setting)
    batches = staged_batches(loader, run)
    next(batches)
    first, shuffling = copy.deepcopy(totals), totals["sampler"]
    totals.update({stage: Work() for stage in totals})
    if not (timed := sum(1 for _ in time_limited(batches, LOAD_S, context))):
        return first
    found = {stage: work * (1 / timed) for stage, work in totals.items()}
    if (length := length_of(loader)) and timed < length:  # what a sampler does at an epoch's start
        found["sampler"].seconds += shuffling.seconds / length
    return found


def time_replay(setting: Setting, context: TrialContext) -> dict[str, Work]:
    """Time the transfer and the step on a few cached batches, as if loading were free."""
    workload = context.workload
    if workload.replay and workload.device == "cpu":
        return {"transfer": Work(), "step": workload.replay.work}
    # The loader itself is read, as a subclass may hand the step more than what was collated.
    cached = _first_few(iter(context.loader_alone(setting)), context)
    torch.set_num_threads(setting.torch_threads)

    def fresh(batch: Any) -> Any:
        return map_tensors(own_copy(batch), _pinned) if setting.pin_memory else own_copy(batch)

    totals = {"transfer": Work(), "step": Work()}
    context.stepping = True
    for batch in cached[:2]:
        workload.train(workload.transfer(fresh(batch), pinned=setting.pin_memory))
    replayed = 0
    for batch in time_limited(map(fresh, cycle(cached)), REPLAY_S, context):
        workload.synchronize()
        started = time.perf_counter()
        moved = workload.transfer(batch, pinned=setting.pin_memory)
        workload.synchronize()
        arrived = time.perf_counter()
        workload.train(moved)
        workload.synchronize()
        if workload.step is not None:
            totals["step"].seconds += time.perf_counter() - arrived
        if workload.device != "cpu":
            totals["transfer"].seconds += arrived - started
        replayed += 1
    return {stage: Work(work.seconds / replayed) for stage, work in totals.items()}


def time_handover(setting: Setting, context: TrialContext) -> dict[str, Work]:
    """Time a loader whose workers have nothing to do but send a ready batch."""
    ready = _Ready(cached_batches(setting, context))
    context.workload = Workload(LoaderSpec(ready, options={"collate_fn": _unchanged}))
    trace = run_trial(
        setting.replace(batch_size=None, shuffle=False, drop_last=False),
        WindowLimits(max_s=REPLAY_S),
        context,
    )
    return {"handover": Work(metrics(trace).batch_s)}


def cached_batches(setting: Setting, context: TrialContext, run: Runs | None = None) -> list[Any]:
    """Load a few batches as a worker would send them."""
    loader = context.loader_alone(setting)
    return _first_few(staged_batches(loader, run or (lambda _stage, function: function())), context)


def _first_few(batches: Iterator[Any], context: TrialContext) -> list[Any]:
    return list(islice(time_limited(batches, REPLAY_S / 2, context), CACHED))


def storages_in(batch: Any) -> dict[int, torch.UntypedStorage]:
    """Return the memory behind a batch's tensors, by its address. A worker sends each piece whole."""
    storages = (tensor.untyped_storage() for tensor in tensors_in(batch))
    return {storage.data_ptr(): storage for storage in storages}


class _Ready(IterableDataset[Any]):
    """Yields one batch for ever, as if it were new. Memory that real batches share stays shared."""

    def __init__(self, batches: list[Any]) -> None:
        self._batches = batches[:2]

    def __iter__(self) -> Iterator[Any]:
        batch, *others = self._batches
        lasting = {place: each for other in others for place, each in storages_in(other).items()}
        while True:
            yield map_tensors(batch, partial(_alias, dict(lasting)))


def _alias(storages: dict[int, torch.UntypedStorage], item: Any) -> Any:
    """Give a tensor's memory a new storage, so that it must be copied to shared memory like a new batch."""
    if not (isinstance(item, torch.Tensor) and is_only_tensors(item) and item.numel()):
        return copy.deepcopy(item)
    own = item.untyped_storage()
    if any(each is own for each in storages.values()):
        return item
    if own.data_ptr() not in storages:  # through NumPy, as DLPack asks the GPU, which a fork cannot
        memory = torch.empty(0, dtype=torch.uint8).set_(own).numpy()
        storages[own.data_ptr()] = torch.from_numpy(memory).untyped_storage()
    return item.new_empty(0).set_(storages[own.data_ptr()], item.storage_offset(), item.shape, item.stride())


def _unchanged(batch: Any) -> Any:
    return batch


def _pinned(item: Any) -> Any:
    return item.pin_memory() if hasattr(item, "pin_memory") else item
