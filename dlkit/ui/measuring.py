"""What Run and Find best measure, and how their trials enter the explorer's state."""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

import pandas as pd

from dlkit.common.words import duration, plural
from dlkit.results.columns import to_frame
from dlkit.results.runs import joined, with_repeats
from dlkit.study.plan import Plan
from dlkit.study.sweep import Sweep, settle
from dlkit.ui.state import State


@dataclass(frozen=True)
class Measuring:
    state: State
    stop: threading.Event
    changing: Callable[[], AbstractContextManager[State]]  # the screen follows when it ends
    report: Callable[[str, float], None]  # takes the progress in words, and as a share

    def sweep(self) -> None:
        """Measure what the controls ask for and has not worked yet."""
        state = self.state
        state.read_controls()
        if state.problem:
            raise state.problem
        sweeps = [Sweep(plan, state.results) for plan in state.plans]
        total, began = sum(len(each.pending) for each in sweeps), time.monotonic()
        known, tried = state.results, to_frame()

        def keep(rows: pd.DataFrame) -> None:
            nonlocal tried
            tried = joined(tried, state.as_own(rows))
            state.results, state.adviser.answers = joined(known, tried), {}
            self.report(_progress(tried, total, time.monotonic() - began), len(tried) / total)

        for sweep in sweeps:
            before, deadline = tried, time.monotonic() + sweep.plan.budget_s
            if sweep.pending:
                keep(to_frame())
                rows = sweep.run(self.stop, keep)
                tried = before  # the final rows replace those given on the way
                keep(rows)
                if len(rows) < len(sweep.pending):
                    self.stop.set()
            self._settle(replace(sweep.plan, budget_s=deadline - time.monotonic()))
            known = state.results
            if self.stop.is_set():
                return
        for plan in state.plans:
            self._rehearse(plan)

    def search(self) -> None:
        def progress(label: str, done: float, total: float) -> None:
            self.report(f"Searching {label}: {done:.0f} s of at most {total:.0f} s", done / total)

        for label, arguments in self.state.searches().items():
            data = self.state.datasets[label]
            advice = self.state.adviser.find_best(data, arguments, self.stop, partial(progress, label))
            if len(advice.results) or not self.stop.is_set():
                with self.changing() as state:
                    answers = {**state.adviser.answers, label: advice}  # a slider that moves clears them
                    state.results = with_repeats(state.results, state.as_own(advice.results))
                    state.controls.cover(advice.results)
                    state.adviser.answers = answers
            if self.stop.is_set():
                return

    def _settle(self, plan: Plan) -> None:
        state = self.state

        def keep(rows: pd.DataFrame) -> None:
            state.results = with_repeats(state.results, state.as_own(rows))
            self.report("Measuring the star and the fastest again", 1)

        if plan.budget_s > 0 and not self.stop.is_set() and plan.label not in state.adviser.answers:
            settle(plan, self.stop, partial(state.shown_of, plan.label), keep)

    def _rehearse(self, plan: Plan) -> None:
        """Check each setting that a slider can make the best, so that its card has code."""
        if settings := self.state.unrehearsed(plan):
            self.report("Checking that the data stays the same", 1)
            self.state.adviser.rehearse(plan, settings, self.stop)


def _progress(tried: pd.DataFrame, total: int, seconds: float) -> str:
    measured, skipped = (int((tried["status"] == status).sum()) for status in ("ok", "skipped"))
    said = f"Measured {measured:,} of {plural(total, 'trial')}"
    others = {"failed": len(tried) - measured - skipped, "skipped": skipped}
    said += "".join(f", {number:,} {what}" for what, number in others.items() if number)
    if 0 < len(tried) < total:
        said += f", about {duration(round(seconds / len(tried) * (total - len(tried))) or 1)} left"
    return said
