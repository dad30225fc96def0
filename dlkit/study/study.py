"""The bench that every experiment shares: a setting goes in, and a guarded, checked row comes out."""

import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

import pandas as pd
import torch

from dlkit.checks.verdicts import Verdict
from dlkit.common.setting import Setting
from dlkit.common.words import plural
from dlkit.process import machine
from dlkit.process.faults import Failure
from dlkit.process.job import TrialContext
from dlkit.process.meter import Cost, crowded
from dlkit.process.runner import STOPPED, Runner
from dlkit.results.columns import to_frame
from dlkit.study.guards import Guards
from dlkit.study.plan import Plan
from dlkit.study.probes import Survey
from dlkit.study.trial import run_trial
from dlkit.timing.window import Metrics, WindowLimits

T = TypeVar("T")

OnProgress = Callable[[pd.DataFrame, int, int], None]


class StoppedError(Exception):
    """Stop was pressed, or the user interrupted."""


@dataclass
class Trial:
    """A results row in the making."""

    setting: Setting
    repeat: int
    status: str
    notes: list[str]
    metrics: Metrics | None = None
    cost: Cost = field(default_factory=Cost)


class Study:
    """Measures settings of one workload. Get one from `open_lab`."""

    def __init__(self, plan: Plan, runner: Runner, deadline: float) -> None:
        self.plan, self.deadline = plan, deadline
        self.checks = Guards(plan, runner, deadline)
        self._runner = runner
        self._hung: list[Setting] = []
        self._run = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

    def measure(self, setting: Setting, repeat: int = 0, limits: WindowLimits | None = None) -> Trial:
        """Run one trial, unless it cannot fit or must hang."""
        if isinstance(self.checks.survey, Survey) and self.checks.survey.length == 0:
            raise ValueError(f"The dataset {self.plan.label!r} is empty; check its path and filters.")
        if refusal := self._must_hang(setting) or self.checks.memory_shortfall(setting):
            return Trial(setting, repeat, refusal.status, [refusal.note()])
        job = partial(run_trial, setting, limits or WindowLimits(max_batches=self.plan.max_batches))
        outcome = self._runner.run(job, stall_s=self.plan.stall_s, deadline=self.deadline)
        found, verdict = outcome.result, Verdict()
        # Workers that race on a file may raise on what they read, and then the race is the real cause.
        if not isinstance(found, Failure) or (found.place and setting.num_workers > 1):
            verdict = self.checks.verdict(setting)
        if verdict.note and not verdict.wrong:  # a trial is not finished until its data is checked
            found = self._runner.cut_short(self.deadline) or found
        if isinstance(found, Failure):
            if found is STOPPED:
                raise StoppedError
            if found.status == "timeout":
                self._hung.append(setting)
            if verdict.wrong:
                return Trial(
                    setting, repeat, "wrong_data", [verdict.note, "The trial failed on such a sample."]
                )
            return Trial(setting, repeat, found.status, [found.note()])

        notes = [verdict.note, found.note] if verdict.wrong else [found.note, verdict.note]
        if crowded(outcome.cost):
            notes.append(
                f"Busy machine: other programs used {outcome.cost.foreign_cores:.1f} cores meanwhile."
            )
        return Trial(setting, repeat, "wrong_data" if verdict.wrong else "ok", notes, found, outcome.cost)

    def run(self, job: Callable[[TrialContext], T]) -> T | Failure:
        """Run another job on the trials' route."""
        result = self._runner.run(job, stall_s=self.plan.stall_s, deadline=self.deadline).result
        if result is STOPPED:
            raise StoppedError
        return result

    def frame(self, trials: Iterable[Trial]) -> pd.DataFrame:
        """Return trials as results rows."""
        shared = self.plan.context | {
            "run": self._run,
            "isolation": self._runner.isolation,
            "torch_version": str(torch.__version__),
        }
        return to_frame(shared | _row(trial) for trial in trials)

    def _must_hang(self, setting: Setting) -> Failure | None:
        """Refuse a setting that starts its workers as one that hung did, and asks no less of them."""
        for hung in self._hung:
            alike = hung.multiprocessing_context == setting.multiprocessing_context
            no_less = setting.num_workers >= hung.num_workers and (setting.batch_size or 0) >= (
                hung.batch_size or 0
            )
            if alike and no_less and setting.pin_memory >= hung.pin_memory:
                size = f"batch size {hung.batch_size} with " if hung.batch_size else ""
                cause = f"Not run, as {size}{plural(hung.num_workers, 'worker')} hung"
                return Failure("skipped", cause, "This must hang the same way; see the timeout row.")
        return None


@contextmanager
def open_study(plan: Plan, stop: threading.Event | None = None) -> Iterator[Study]:
    """Open a lab for the plan's budget. A stop or an interrupt ends the `with` block quietly."""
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
    with (
        _interrupt_sets(stop if plan.isolation != "none" else None),
        Runner(workload, plan.isolation, accelerated=accelerated, stop=stop) as runner,
        suppress(StoppedError, KeyboardInterrupt),
    ):
        yield Study(plan, runner, deadline)


@contextmanager
def _interrupt_sets(stop: threading.Event | None) -> Iterator[None]:
    """Turn an interrupt into a stop, so that it cannot strike between starting a process and noting it."""
    previous = signal.getsignal(signal.SIGINT)
    if stop is None or not callable(previous) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: stop.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _row(trial: Trial) -> dict[str, Any]:
    measured = vars(trial.metrics) | vars(trial.cost) if trial.metrics else {"samples": 0, "batches": 0}
    note = " ".join(filter(None, trial.notes))
    return measured | vars(trial.setting) | {"repeat": trial.repeat, "status": trial.status, "note": note}
