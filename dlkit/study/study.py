"""Running the trials of one workload within a budget, with the guards and the data checks."""

import math
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import TypeVar

import pandas as pd
import torch

from dlkit.common.notes import BAD_DATA_MARK, Failure, Note
from dlkit.common.setting import Setting
from dlkit.common.words import plural
from dlkit.process import machine
from dlkit.process.runner import Runner
from dlkit.process.supervision import Outcome, machine_was_busy
from dlkit.results.columns import to_frame
from dlkit.spec.frameworks import Origin
from dlkit.study import background, sampling
from dlkit.study.context import Prepare, TrialContext
from dlkit.study.guards import Guards
from dlkit.study.interrupts import stop_on_interrupt
from dlkit.study.plan import Plan
from dlkit.study.probes import Survey
from dlkit.study.ranks import Meeting, warn_if_other_ranks_measure
from dlkit.study.trial import Trial, run_other_rank, run_trial
from dlkit.study.warming import prepared
from dlkit.timing.costs import SLOW_OPENING_S, Reads, SampleCosts, confirmed, summarize_reads
from dlkit.timing.trace import SECOND, Trace
from dlkit.timing.window import WindowLimits

T = TypeVar("T")


class StoppedError(Exception):
    """Stop was pressed, or the user interrupted."""


class Study:
    """Measures settings of one workload. Get one from `open_study`."""

    def __init__(
        self, plan: Plan, runner: Runner[TrialContext], deadline: float, change: Prepare | None = None
    ) -> None:
        self.plan, self.deadline = plan, deadline
        self.guards = Guards(plan, runner)
        self._runner = runner
        self._change = change
        self._sample_costs: SampleCosts | None = None
        self.probed_thoroughly = self._glanced = False
        self._warned = False
        self._spread = 0.0  # of the latest trial, which stands in for the next one's
        self._hung: list[Setting] = []
        self._run = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

    def changed(self, change: Prepare | None, seconds: float = math.inf) -> "Study":
        """Return a study of the workload with a change, which plans for so many seconds at most."""
        seconds = min(seconds, self.deadline - time.monotonic())
        other = Study(replace(self.plan, budget_s=seconds), self._runner, time.monotonic() + seconds, change)
        other.guards = self.guards
        return other

    def measure(
        self,
        setting: Setting,
        repeat: int = 0,
        limits: WindowLimits | None = None,
        prepare: Prepare | None = None,
    ) -> Trial:
        """Run one trial, unless it cannot fit in memory or is sure to hang. `prepare` runs before it."""
        if isinstance(self.guards.survey, Survey) and self.guards.survey.length == 0:
            raise ValueError(f"The dataset {self.plan.label!r} is empty; check its path and filters.")
        if (
            refusal := self._runner.cut_short()
            or self._would_hang(setting)
            or self.guards.memory_shortfall(setting)
        ):
            _raise_if_stopped(refusal)
            return Trial(setting, repeat, failure=refusal)
        limits = limits or WindowLimits(max_batches=self.plan.max_batches, spread=self._spread)
        outcome = self._run_trial(setting, limits, prepare)
        self._warned = self._warned or warn_if_other_ranks_measure()
        found, verdict = outcome.result, None
        if isinstance(found, Trace):
            self.guards.allow_for(found.waits(range(1))[0])
        # Workers that race on a file may raise on what they read, and then the race is the real cause.
        if not isinstance(found, Failure) or (found.place and setting.num_workers > 1):
            verdict = self.guards.verdict(setting)
        wrong = verdict if isinstance(verdict, Failure) else None
        caveats = outcome.caveats
        if verdict and not wrong:
            caveats += (verdict,)
            found = self._runner.cut_short() or found  # the data check itself was cut short
        if isinstance(found, Failure):
            _raise_if_stopped(found)
            if found.status == "timeout":
                self._hung.append(setting)
            caveats = (Note("failed_on_wrong_data", "The trial failed on such a sample."),) if wrong else ()
            if not wrong and self.guards.is_bad_data(setting, found):
                caveats = (Note("bad_data", f"{BAD_DATA_MARK}, so none is recommended."),)
            if outcome.rank is not None and self.plan.workload.ranks > 1 and not wrong:
                caveats += (Note("in_rank", f"That was in rank {outcome.rank}."),)
            return Trial(setting, repeat, failure=wrong or found, caveats=caveats)
        if (
            found.shape.stream
            and setting.drop_last
            and setting.num_workers > 1
            and (setting.batch_size or 1) > 1
        ):
            caveats += (
                Note(
                    "drops_in_each_worker",
                    "With drop_last, each of a stream's workers drops its own short batch: up to "
                    f"{plural(setting.num_workers * ((setting.batch_size or 1) - 1), 'sample')} an epoch.",
                ),
            )
        caveats += tuple(self._workload_caveats(setting))
        if machine_was_busy(outcome.cost):
            caveats += (
                Note(
                    "busy_machine",
                    f"Busy machine: other programs used {outcome.cost.foreign_cores:.1f} cores meanwhile.",
                ),
            )
        trial = Trial(setting, repeat, found, wrong, caveats, outcome.cost)
        with suppress(StoppedError):  # this trial is finished, and the next job will raise again
            self.probe_if_needed(trial)
        trial = self.updated(trial)
        self._spread = trial.spread
        return trial

    def updated(self, trial: Trial) -> Trial:
        """Return a trial with what has since been learnt about the samples."""
        if trial.sample_costs is self._sample_costs or _is_cached(trial):
            return trial
        return replace(trial, sample_costs=self._sample_costs)

    def probe(self, job: Callable[[TrialContext], T], seconds: float = 0) -> T | None:
        """Run a job of about `seconds` that the study can do without. None means that it failed."""
        if self._runner.isolation == "none":  # it would open the kernel's handles and use up its streams
            return None
        result = self.guards.probe(self._prepared(job), seconds)
        _raise_if_stopped(result)
        return None if isinstance(result, Failure) else result

    def read_alone(self, setting: Setting, limits: sampling.ReadLimits) -> list[Reads] | None:
        """Time single samples without workers."""
        return self.probe(partial(sampling.read_alone, setting, limits), 2 * limits.longest_s)

    def learn_costs(
        self, setting: Setting, alone: Reads, costs: SampleCosts, readers: int, *, thorough: bool
    ) -> sampling.Sampled:
        """Firm up the `costs` of one reading with so many workers at once, and project trials from them."""
        found = sampling.Sampled(costs)
        job = partial(sampling.read_together, setting.replace(num_workers=readers), alone)
        if readers and (together := self.probe(job, 2 * sampling.THOROUGH.longest_s)):
            reads, found.starts[readers] = together
            shared = replace(summarize_reads(reads) or costs, receive_s=costs.receive_s)
            if sampling.is_contention(alone, shared, partial(self.read_alone, setting)):
                found.floor_s = shared.mean_s / readers
            else:
                found.costs = shared
        if len(found.costs.usual_s) > 1:  # a busy machine can fake a trend, but seldom twice
            found.costs = confirmed(
                found.costs, summarize_reads(self.read_alone(setting, sampling.GLANCE) or [])
            )
        self._sample_costs, self.probed_thoroughly = found.costs, thorough
        self.guards.allow_for(costs.opening_s + max(found.starts.values(), default=0))
        return found

    def probe_if_needed(self, trial: Trial, *, suspects_stalls: bool = False) -> None:
        """Time single samples from all over the epoch, once, if a trial's window may be unlike it."""
        trace, setting = trial.trace, trial.setting
        if self.probed_thoroughly or not (trace and trace.window) or _is_cached(trial):
            return
        thorough, stream = suspects_stalls or _shows_stalls(trace), trace.shape.stream
        if not thorough and (self._glanced or stream or setting.shuffle):
            return
        self._glanced, self.probed_thoroughly = True, thorough
        alone = self.read_alone(setting, sampling.STREAM if stream else sampling.GLANCE)
        if alone and (costs := summarize_reads(alone)):
            readers = sampling.reader_count(setting, costs) if thorough and not stream else 0
            self.learn_costs(setting, alone[0], costs, readers, thorough=thorough)

    def raise_if_stopped(self) -> None:
        _raise_if_stopped(self._runner.cut_short())

    def forget_process(self) -> None:
        """Have the next job run in a process that has read nothing."""
        self._runner.end_children()

    def run(self, job: Callable[[TrialContext], T], prepare: Prepare | None = None) -> T | Failure:
        """Run another job on the trials' route."""
        job = self._prepared(job, prepare)
        result = self._runner.run(job, stall_s=self.plan.stall_s, metered=False).result
        _raise_if_stopped(result)
        return result

    def frame(self, trials: Iterable[Trial]) -> pd.DataFrame:
        """Return trials as results rows."""
        shared = self.plan.context | {
            "run": self._run,
            "isolation": self._runner.isolation,
            "torch_version": str(torch.__version__),
        }
        return to_frame(shared | trial.row() for trial in trials)

    def _prepared(
        self, job: Callable[[TrialContext], T], prepare: Prepare | None = None
    ) -> Callable[[TrialContext], T]:
        return partial(prepared, list(filter(None, [self._change, prepare])), job)

    def _run_trial(self, setting: Setting, limits: WindowLimits, prepare: Prepare | None) -> Outcome[Trace]:
        ranks = self.plan.workload.ranks
        meeting = Meeting(self._runner.scratch.path, ranks, machine.cpus_for(ranks))
        others = (partial(run_other_rank, setting, meeting, rank) for rank in range(1, ranks))
        job = partial(run_trial, setting, limits, meeting=meeting if ranks > 1 else None)
        return self._runner.run(
            self._prepared(job, prepare),
            *(self._prepared(each, prepare) for each in others),
            stall_s=self.plan.stall_s,
        )

    def _workload_caveats(self, setting: Setting) -> Iterator[Note]:
        workload, devices = self.plan.workload, machine.hardware().devices
        if workload.ranks > 1 and workload.is_stream and not workload.is_share:
            yield Note(
                "stream_in_ranks",
                "A stream is shared out only if it reads RANK and WORLD_SIZE from the environment. "
                "Otherwise each rank reads all of it, and the epoch is too long by that factor.",
            )
        if workload.ranks > devices and {workload.device, workload.step_device} != {"cpu"}:
            yield Note(
                "shared_device",
                f"The {workload.ranks} ranks shared {plural(devices, 'device')}, "
                "which slows their steps and transfers.",
            )
        if self.plan.step_facts.compiled_in_place and self._runner.isolation == "spawn":
            yield Note(
                "compile_dropped",
                "The step ran uncompiled, as a copy of a model forgets model.compile(). "
                "Use torch.compile(model), or pass a run from dlkit.watch as the step.",
            )
        if replay := self.plan.workload.replay:
            yield from replay.caveats(setting)

    def _would_hang(self, setting: Setting) -> Failure | None:
        """Skip settings with the start method, and at least the workers and batch size, of a timeout."""
        for hung in self._hung:
            if setting.loads_at_least_as(hung) and setting.num_workers >= hung.num_workers:
                what = f"batch size {hung.batch_size} with " if hung.batch_size else ""
                text = f"Not run, as {what}{plural(hung.num_workers, 'worker')} hung."
                remedy = "This must hang the same way; see the timeout row."
                return Failure("would_hang", text, remedy, status="skipped")
        return None


@contextmanager
def open_study(plan: Plan, stop: threading.Event | None = None) -> Iterator[Study]:
    """Open a study for the plan's budget. A stop or an interrupt ends the `with` block quietly."""
    background.end()
    stop = stop or threading.Event()
    deadline = time.monotonic() + plan.budget_s
    workload = plan.workload
    pinned = any(plan.axes.get("pin_memory", [plan.base.pin_memory]))
    # A step may use the accelerator by itself, and its backward pass is not safe in a fork.
    accelerated = (
        workload.device != "cpu" or pinned or (not workload.stand_in and bool(machine.hardware().accelerator))
    )
    runner = Runner(
        partial(
            TrialContext,
            replace(workload, spec=replace(workload.spec, origin=Origin()), step=None),
            is_apart=plan.isolation != "none",
        ),
        {**workload.spec.parts, "count": workload.count},
        plan.isolation,
        step=workload.step,
        keep_step=plan.step_facts.compiled,
        accelerated=accelerated,
        workers_exit_early=workload.is_stream,
        ranks=workload.ranks,
        patience_s=plan.stall_s,
        deadline=deadline,
        stop=stop,
    )
    with (
        stop_on_interrupt(stop),
        runner,
        suppress(StoppedError, KeyboardInterrupt),
        stop_on_interrupt(stop, raises=plan.isolation == "none"),
    ):
        yield Study(plan, runner, deadline)


def _is_cached(trial: Trial) -> bool:
    """Such a trial has the epoch's mix of hits and misses, which a probe would take for a trend."""
    return any(each.code == "cache_full" for each in trial.caveats)


def _shows_stalls(trace: Trace) -> bool:
    """Say whether some wait, or a stream's opening, was far longer than a round of batches usually is."""
    rows, size = range(len(trace)), trace.shape.round_size
    waits = trace.waits(rows)
    waits[0] = (trace.arrived[0] - trace.epochs[0].ready) / SECOND if trace.shape.stream else 0.0
    usual_s = statistics.median(max(waits[row : row + size]) for row in rows[::size])
    return max(waits) > SLOW_OPENING_S + 2 * usual_s


def _raise_if_stopped(result: object) -> None:
    if isinstance(result, Failure) and result.code == "stopped":
        raise StoppedError
