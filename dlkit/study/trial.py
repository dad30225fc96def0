"""One trial: the job that records its trace, and the result."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

from dlkit.common.notes import WATCH_LOOP, Failure, JobError, Note
from dlkit.common.setting import Setting
from dlkit.process import machine
from dlkit.process.supervision import Cost
from dlkit.study.context import TrialContext
from dlkit.study.ranks import Lead, Meeting, follow
from dlkit.study.workload import Workload, own_copy
from dlkit.timing.costs import SampleCosts
from dlkit.timing.counting import counted, draw_s, last_share, length_of
from dlkit.timing.device import TIMED_DEVICES, DeviceQueue
from dlkit.timing.metrics import UNKNOWN_ERROR, Metrics, metrics
from dlkit.timing.projection import project
from dlkit.timing.trace import LoaderShape, Trace
from dlkit.timing.window import Loop, WindowLimits, record_window

# How far the rate moves from one process to the next, for work that waits and for work that computes.
WAITING_SPREAD, COMPUTING_SPREAD = 0.01, 0.05


@dataclass(frozen=True)
class Trial:
    """One measurement of a setting. Only a trial that delivered wrong data has both a trace and a failure."""

    setting: Setting
    repeat: int = 0
    trace: Trace | None = None
    failure: Failure | None = None
    caveats: tuple[Note, ...] = ()
    cost: Cost = field(default_factory=Cost)
    sample_costs: SampleCosts | None = None  # across the epoch, where they were probed

    @cached_property
    def metrics(self) -> Metrics | None:
        if not self.trace:
            return None
        found, costs = metrics(self.trace), self.sample_costs
        return (
            project(found, self.trace, self.setting, costs, machine.usable_cores(self.trace.shape.ranks))
            if costs
            else found
        )

    @property
    def error(self) -> float | None:
        """The relative standard error of the rate: that within the trial, and that between processes."""
        if not self.metrics or math.isinf(self.metrics.error):
            return None
        return math.hypot(self.metrics.error, self.spread)

    @property
    def is_projected(self) -> bool:
        return self.has("rare_stalls") or self.has("cost_varies")

    @property
    def noise(self) -> float:
        """How far another trial's figure would be from this. A projection leaves a window's stalls out."""
        if self.is_projected or self.error is None:
            return max(self.spread, UNKNOWN_ERROR)
        return self.error

    @property
    def bias(self) -> float:
        """The probe's error in a projected figure, which another trial would repeat."""
        if self.is_projected and self.metrics and self.sample_costs:
            return self.sample_costs.error * self.metrics.wait_fraction
        return 0.0

    @property
    def spread(self) -> float:
        """How far the rate would move in another process, judging by how busy this one kept its cores."""
        ranks = self.trace.shape.ranks if self.trace else 1
        processes = self.setting.round_size * ranks
        busy = min(1.0, (self.cost.cpu_cores or 0) / min(processes, machine.usable_cores(ranks)))
        return math.hypot(WAITING_SPREAD, COMPUTING_SPREAD * busy)

    @property
    def status(self) -> str:
        return self.failure.status if self.failure else "ok"

    @property
    def all_caveats(self) -> tuple[Note, ...]:
        return (self.metrics.caveat, *self.caveats) if self.metrics and self.metrics.caveat else self.caveats

    @cached_property
    def note(self) -> str:
        return " ".join(map(str, filter(None, (self.failure, *self.all_caveats))))

    def has(self, code: str) -> bool:
        return any(note.code == code for note in self.all_caveats)

    def with_caveats(self, *caveats: Note) -> "Trial":
        return replace(self, caveats=(*self.caveats, *caveats))

    def row(self) -> dict[str, Any]:
        """Return the results columns that belong to this trial."""
        measured = vars(self.metrics) | vars(self.cost) if self.metrics else {"samples": 0, "batches": 0}
        outcome = {"repeat": self.repeat, "status": self.status, "note": self.note}
        return measured | vars(self.setting) | outcome | {"samples_per_s_error": self.error}


def worth_saying(notes: Iterable[Note], rounds: int) -> list[Note]:
    """Keep one note of each code. Several rounds say more than one trial's doubt about itself."""
    left_out = ("whole_epochs", "unsettled") if rounds > 1 else ("whole_epochs",)
    return list({note.code: note for note in notes if note.code not in left_out}.values())


def run_trial(
    setting: Setting, limits: WindowLimits, context: TrialContext, meeting: Meeting | None = None
) -> Trace:
    """Time the workload at one setting. With a `meeting`, as rank 0 of several."""
    if meeting:
        meeting.take_place(0, context)
    loop, kind = _loop_at(setting, context)
    lead = meeting and Lead(meeting)
    trace = record_window(lead.joined(loop) if lead else loop, limits)
    if lead:
        lead.close()
    if not trace and setting.drop_last:
        text = f"drop_last leaves no batch, as there are fewer than {setting.batch_size} samples to fill one."
        raise JobError(
            Failure("no_batches", text, "Use a smaller batch_size or drop_last=False.", status="skipped")
        )
    if not trace:
        raise JobError(
            Failure(
                "no_batches", "The loader gave no batches.", "Check that the data is not empty or used up."
            )
        )
    if context.workers and not context.workers.processes:
        text = f"{kind} started no workers, so it ignores the settings that it is given."
        raise JobError(
            Failure("no_workers", text, f"Pass the DataLoader inside it, or its dataset. Or {WATCH_LOOP}")
        )
    if not trace.samples_in(trace.window or range(len(trace))):
        raise JobError(Failure("no_samples", "Every batch held 0 samples.", "Check `count` and the sampler."))
    return trace


def run_other_rank(setting: Setting, meeting: Meeting, rank: int, context: TrialContext) -> None:
    meeting.take_place(rank, context)
    follow(meeting, _loop_at(setting, context)[0])


def _loop_at(setting: Setting, context: TrialContext) -> tuple[Loop, str]:
    """Return one rank's loop, and the name of its loader's class."""
    workload = context.workload
    plain = context.loader(setting)
    loader, count = counted(plain)
    if workload.count is not None:
        count = _as_function(workload.count)
    length = workload.epoch_length(setting, length_of(plain))
    shape = LoaderShape(
        round_size=workload.round_size(setting),
        backlog=setting.backlog,
        restarts=bool(setting.num_workers) and not setting.persistent_workers,
        stream=workload.is_stream,
        length=length,
        ranks=workload.ranks,
        last_share=last_share(plain, length),
        fixed_step_s=workload.stand_in.seconds if workload.stand_in else 0.0,
    )
    most, views = workload.epoch_length(setting, None), workload.may_get_views(setting)
    workload.open_device()

    def start() -> Iterable[Any]:
        return islice(context.iterate(loader), most) if most else context.iterate(loader)

    def step(batch: Any) -> None:
        context.stepping = True
        workload.train(workload.transfer(own_copy(batch) if views else batch, pinned=setting.pin_memory))
        context.stepping = False

    def ready_times() -> list[int]:
        return list(context.workers.status.ready) if context.workers else []

    def on_batch() -> None:
        context.advance()
        context.checkpoint()

    works = workload.step is not None or workload.device != "cpu"
    loop = Loop(
        start,
        count,
        shape,
        step if works else None,
        ready_times=ready_times,
        on_batch=on_batch,
        draw_s=partial(draw_s, loader),
    )
    return _with_device_clock(loop, workload), type(loader).__name__


def _with_device_clock(loop: Loop, workload: Workload) -> Loop:
    """Have work that a step leaves queued count in its time."""
    if workload.replay and workload.replay.host_share < 1:
        return replace(loop, queue=workload.replay)
    if {workload.device.partition(":")[0], workload.step_device.partition(":")[0]} <= {"cpu", *TIMED_DEVICES}:
        return replace(loop, queue=DeviceQueue())
    return replace(loop, synchronize=workload.synchronize)


def _as_function(count: int | Callable[[Any], int]) -> Callable[[Any], int]:
    return (lambda batch: int(count(batch))) if callable(count) else lambda _batch: count
