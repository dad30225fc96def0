"""One trial: the job that records its trace, and the result."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from dlkit.common.caveats import Caveat
from dlkit.common.failures import Failed, Failure, JobError
from dlkit.common.setting import Setting
from dlkit.process.meter import Cost
from dlkit.study.context import TrialContext
from dlkit.timing.counting import counted, length_of
from dlkit.timing.metrics import Metrics, metrics
from dlkit.timing.trace import LoaderShape, Trace
from dlkit.timing.window import Loop, WindowLimits, record_window


@dataclass(frozen=True)
class Trial:
    """One measurement of a setting. Only a trial that delivered wrong data has both a trace and a failure."""

    setting: Setting
    repeat: int = 0
    trace: Trace | None = None
    failure: Failure | None = None
    caveats: tuple[Caveat, ...] = ()
    cost: Cost = field(default_factory=Cost)

    @cached_property
    def metrics(self) -> Metrics | None:
        return metrics(self.trace) if self.trace else None

    @property
    def status(self) -> str:
        return self.failure.status if self.failure else "ok"

    @property
    def all_caveats(self) -> tuple[Caveat, ...]:
        return (self.metrics.caveat, *self.caveats) if self.metrics and self.metrics.caveat else self.caveats

    @cached_property
    def note(self) -> str:
        return " ".join(map(str, filter(None, (self.failure, *self.all_caveats))))

    def with_caveats(self, *caveats: Caveat) -> "Trial":
        return replace(self, caveats=(*self.caveats, *caveats))

    def row(self) -> dict[str, Any]:
        """Return the results columns that belong to this trial."""
        measured = vars(self.metrics) | vars(self.cost) if self.metrics else {"samples": 0, "batches": 0}
        return (
            measured | vars(self.setting) | {"repeat": self.repeat, "status": self.status, "note": self.note}
        )


def run_trial(setting: Setting, limits: WindowLimits, context: TrialContext) -> Trace:
    """Time the workload at one setting."""
    workload = context.workload
    plain = context.loader(setting)
    loader, count = counted(plain)
    if workload.count is not None:
        count = _as_function(workload.count)
    restarts = bool(setting.num_workers) and not setting.persistent_workers
    shape = LoaderShape(setting.round_size, setting.backlog, restarts, workload.is_stream, length_of(plain))
    trace = time_loop(
        lambda: context.iterate(loader), count, shape, limits, context, pinned=setting.pin_memory
    )
    if not trace:
        raise JobError(
            Failed.NO_FULL_BATCH(batch_size=setting.batch_size) if setting.drop_last else Failed.NO_BATCHES()
        )
    if context.workers and not context.workers.processes:
        raise JobError(Failed.NO_WORKERS(loader=type(loader).__name__))
    if not trace.samples_in(trace.window or range(len(trace))):
        raise JobError(Failed.NO_SAMPLES())
    return trace


def time_loop(
    start: Callable[[], Iterable[Any]],
    count: Callable[[Any], int],
    shape: LoaderShape,
    limits: WindowLimits,
    context: TrialContext,
    *,
    pinned: bool = False,
) -> Trace:
    """Feed the batches of `start()` to the workload's device and step, and report the progress."""
    workload = context.workload
    if workload.device != "cpu":
        if (index := torch.device(workload.device).index) is not None:
            torch.accelerator.set_device_index(index)  # for the pinning thread, and a step's own `.cuda()`
        torch.empty(1, device=workload.device)  # keeps the device's start-up out of the figures

    def step(batch: Any) -> None:
        context.stepping = True
        workload.train(workload.transfer(batch, pinned=pinned))
        context.stepping = False

    def ready_times() -> list[int]:
        return list(context.workers.status.ready) if context.workers else []

    def on_batch() -> None:
        context.batches += 1
        context.checkpoint()

    works = workload.step is not None or workload.device != "cpu"
    loop = Loop(start, count, shape, step if works else None, workload.synchronize, ready_times, on_batch)
    return record_window(loop, limits)


def _as_function(count: int | Callable[[Any], int]) -> Callable[[Any], int]:
    return (lambda batch: int(count(batch))) if callable(count) else lambda _batch: count
