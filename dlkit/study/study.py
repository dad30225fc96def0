"""Running the trials of one workload within a budget, with the guards and the data checks."""

import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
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
from dlkit.study.context import TrialContext
from dlkit.study.guards import Guards
from dlkit.study.plan import Plan
from dlkit.study.probes import Survey
from dlkit.study.trial import Trial, run_trial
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
        if machine_was_busy(outcome.cost):
            caveats += (Caution.BUSY_MACHINE(cores=outcome.cost.foreign_cores),)
        return Trial(setting, repeat, found, wrong, caveats, outcome.cost)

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


def _raise_if_stopped(result: object) -> None:
    if isinstance(result, Failure) and result.code is Failed.STOPPED:
        raise StoppedError
