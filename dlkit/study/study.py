"""Running the trials of one workload within a budget, with the guards and the data checks."""

import signal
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

from dlkit.common.caveats import Caution, Caveat
from dlkit.common.failures import Failed, Failure
from dlkit.common.setting import Setting
from dlkit.process import machine
from dlkit.process.meter import machine_was_busy
from dlkit.process.runner import Runner
from dlkit.results.columns import to_frame
from dlkit.study import sampling
from dlkit.study.context import TrialContext
from dlkit.study.guards import Guards
from dlkit.study.plan import Plan
from dlkit.study.probes import Survey
from dlkit.study.trial import Trial, run_trial
from dlkit.timing.costs import SLOW_OPENING_S, Reads, SampleCosts, confirmed, summarize_reads
from dlkit.timing.trace import SECOND, Trace
from dlkit.timing.window import WindowLimits

T = TypeVar("T")

OnProgress = Callable[[pd.DataFrame, int, int], None]


class StoppedError(Exception):
    """Stop was pressed, or the user interrupted."""


class Study:
    """Measures settings of one workload. Get one from `open_study`."""

    def __init__(self, plan: Plan, runner: Runner[TrialContext], deadline: float) -> None:
        self.plan, self.deadline = plan, deadline
        self.guards = Guards(plan, runner, deadline)
        self._runner = runner
        self.sample_costs: SampleCosts | None = None
        self.probed_thoroughly = self._glanced = False
        self._hung: list[Setting] = []
        self._run = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

    def measure(self, setting: Setting, repeat: int = 0, limits: WindowLimits | None = None) -> Trial:
        """Run one trial, unless it cannot fit in memory or is sure to hang."""
        if isinstance(self.guards.survey, Survey) and self.guards.survey.length == 0:
            raise ValueError(f"The dataset {self.plan.label!r} is empty; check its path and filters.")
        if refusal := self._would_hang(setting) or self.guards.memory_shortfall(setting):
            return Trial(setting, repeat, failure=refusal)
        job = partial(run_trial, setting, limits or WindowLimits(max_batches=self.plan.max_batches))
        outcome = self._runner.run(job, stall_s=self.plan.stall_s, deadline=self.deadline)
        found, verdict = outcome.result, None
        if isinstance(found, Trace):
            self.guards.allow_for(found.waits(range(1))[0])
        # Workers that race on a file may raise on what they read, and then the race is the real cause.
        if not isinstance(found, Failure) or (found.place and setting.num_workers > 1):
            verdict = self.guards.verdict(setting)
        wrong = verdict if isinstance(verdict, Failure) else None
        caveats = outcome.caveats
        if isinstance(verdict, Caveat):
            caveats += (verdict,)
            found = self._runner.cut_short(self.deadline) or found  # the data check itself was cut short
        if isinstance(found, Failure):
            _raise_if_stopped(found)
            if found.status == "timeout":
                self._hung.append(setting)
            caveats = (Caution.FAILED_ON_WRONG_DATA(),) if wrong else ()
            return Trial(setting, repeat, failure=wrong or found, caveats=caveats)
        if (
            found.shape.stream
            and setting.drop_last
            and setting.num_workers > 1
            and (setting.batch_size or 1) > 1
        ):
            caveats += (
                Caution.DROPS_IN_EACH_WORKER(most=setting.num_workers * ((setting.batch_size or 1) - 1)),
            )
        if machine_was_busy(outcome.cost):
            caveats += (Caution.BUSY_MACHINE(cores=outcome.cost.foreign_cores),)
        with suppress(StoppedError):  # this trial is finished, and the next job will raise again
            self._probe_if_needed(setting, found)
        return Trial(setting, repeat, found, wrong, caveats, outcome.cost, self.sample_costs)

    def updated(self, trial: Trial) -> Trial:
        """Return a trial with what has since been learnt about the samples."""
        return (
            trial
            if trial.sample_costs is self.sample_costs
            else replace(trial, sample_costs=self.sample_costs)
        )

    def probe(self, job: Callable[[TrialContext], T], seconds: float = 0) -> T | None:
        """Run a job of about `seconds` that the study can do without. None means that it failed."""
        if self._runner.isolation == "none":  # it would open the kernel's handles and use up its streams
            return None
        result = self.guards.probe(job, seconds)
        _raise_if_stopped(result)
        return None if isinstance(result, Failure) else result

    def read_alone(self, setting: Setting, limits: sampling.ReadLimits) -> list[Reads] | None:
        """Time single samples without workers."""
        return self.probe(partial(sampling.read_alone, setting, limits), 2 * limits.longest_s)

    def raise_if_stopped(self) -> None:
        _raise_if_stopped(self._runner.cut_short(self.deadline))

    def forget_process(self) -> None:
        """Have the next job run in a process that has read nothing."""
        self._runner.end_child()

    def run(self, job: Callable[[TrialContext], T]) -> T | Failure:
        """Run another job on the trials' route."""
        result = self._runner.run(job, stall_s=self.plan.stall_s, deadline=self.deadline).result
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

    def _probe_if_needed(self, setting: Setting, trace: Trace) -> None:
        """Look at the rest of the epoch, once, if a trial's window may be unlike it."""
        if self.probed_thoroughly or not trace.window or self._runner.isolation == "none":
            return
        stalls, stream = _shows_stalls(trace), trace.shape.stream
        if not stalls and (self._glanced or stream or setting.shuffle):
            return
        self._glanced, self.probed_thoroughly = True, stalls
        alone = self.read_alone(setting, sampling.STREAM if stream else sampling.GLANCE)
        if not alone or not (costs := summarize_reads(alone)):
            return
        if len(costs.usual_s) > 1:  # a busy machine can fake a trend, but seldom twice
            again = self.read_alone(setting, sampling.GLANCE) or []
            costs = confirmed(costs, summarize_reads(again))
        if stalls and not stream:
            readers = setting.replace(num_workers=sampling.reader_count(setting, costs))
            job = partial(sampling.read_together, readers, alone[0])
            shared = summarize_reads(self.probe(job, 2 * sampling.THOROUGH.longest_s) or [])
            if shared and not sampling.is_contention(alone[0], shared, partial(self.read_alone, setting)):
                costs = shared
        self.sample_costs = costs

    def _would_hang(self, setting: Setting) -> Failure | None:
        """Skip settings with the start method, and at least the workers and batch size, of a timeout."""
        for hung in self._hung:
            if (
                setting.multiprocessing_context == hung.multiprocessing_context
                and setting.num_workers >= hung.num_workers
                and (setting.batch_size or 0) >= (hung.batch_size or 0)
                and setting.pin_memory >= hung.pin_memory
            ):
                return Failed.WOULD_HANG(batch_size=hung.batch_size, workers=hung.num_workers)
        return None


@contextmanager
def open_study(plan: Plan, stop: threading.Event | None = None) -> Iterator[Study]:
    """Open a study for the plan's budget. A stop or an interrupt ends the `with` block quietly."""
    stop = stop or threading.Event()
    deadline = time.monotonic() + plan.budget_s
    workload = plan.workload
    pinned = any(plan.axes.get("pin_memory", [plan.base.pin_memory]))
    # A step may use the accelerator by itself, and its backward pass is not safe in a fork.
    accelerated = (
        workload.device != "cpu"
        or pinned
        or (callable(workload.step) and bool(machine.hardware().accelerator))
    )
    runner = Runner(
        partial(TrialContext, workload),
        workload.parts,
        plan.isolation,
        accelerated=accelerated,
        workers_exit_early=workload.is_stream,
        stop=stop,
    )
    with (
        _interrupt_sets(stop if plan.isolation != "none" else None),
        runner,
        suppress(StoppedError, KeyboardInterrupt),
    ):
        yield Study(plan, runner, deadline)


@contextmanager
def _interrupt_sets(stop: threading.Event | None) -> Iterator[None]:
    """Turn an interrupt into a stop, so that it cannot come between starting a process and recording it."""
    previous = signal.getsignal(signal.SIGINT)
    if stop is None or not callable(previous) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: stop.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _shows_stalls(trace: Trace) -> bool:
    """Say whether some wait, or a stream's opening, was far longer than a round of batches usually is."""
    rows, size = range(len(trace)), trace.shape.round_size
    waits = trace.waits(rows)
    waits[0] = (trace.arrived[0] - trace.epochs[0].ready) / SECOND * trace.shape.stream
    usual_s = statistics.median(max(waits[row : row + size]) for row in rows[::size])
    return max(waits) > SLOW_OPENING_S + 2 * usual_s


def _raise_if_stopped(result: object) -> None:
    if isinstance(result, Failure) and result.code is Failed.STOPPED:
        raise StoppedError
