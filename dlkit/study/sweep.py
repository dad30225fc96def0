"""Measuring a grid of settings, and again where its answer is in doubt."""

import inspect
import os
import threading
import warnings
from collections.abc import Callable
from typing import Any

import pandas as pd
import torch

from dlkit.common.notes import Note
from dlkit.common.progress import progress_callback
from dlkit.common.setting import Setting
from dlkit.common.words import number
from dlkit.results.columns import SETTING
from dlkit.results.groups import setting_of, split
from dlkit.results.storage import Journal
from dlkit.results.ties import ENOUGH_REPEATS, NEAR
from dlkit.study.interrupts import stop_on_interrupt
from dlkit.study.plan import Plan, make_plan
from dlkit.study.study import Study, open_study
from dlkit.study.trial import Trial
from dlkit.timing.window import WindowLimits

DRIFT = 1.5  # in the first setting's speed over a sweep; a shared machine alone moves it by 1.3
MOST_SETTLING_ROUNDS = 3 * (ENOUGH_REPEATS - 1)  # as the two may change


def sweep(
    data: Any,
    *,
    step: Callable[[Any], object] | float | None = None,
    device: str | torch.device = "auto",
    count: int | Callable[[Any], int] | None = None,
    repeats: int = 1,
    label: str | None = None,
    max_batches: int | None = None,
    budget_s: float | None = None,
    stall_s: float = 60,
    isolation: str = "auto",
    progress: bool = True,
    ranks: int | None = None,
    save_to: str | os.PathLike[str] | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Measure DataLoader settings, each in a child process, and return one row a trial.

    A trial that fails is a row that says why. An interrupt returns the finished rows.

    Args:
        data: A Dataset, a stream, a sequence, a table, or a DataLoader whose own options are the base.
            Or a run from `watch`, for its first loader and its step.
        step: Your training step, given each batch on `device`, the seconds that one takes, or a run.
        device: "auto" is where the step's model is, or else the accelerator, but the CPU on MPS.
        count: The samples in each item, or a function of the item, where items are batches already.
        repeats: Interleaved trials of each setting.
        label: The `dataset` column.
        max_batches: The most batches in one trial, warm-up included.
        budget_s: The most seconds for the whole call. Settings not reached are `skipped`.
        stall_s: The longest wait for one batch.
        isolation: "auto", "fork", "spawn", or "none" to measure inside this process.
        progress: Whether to show a progress bar.
        ranks: Copies of the loader that run at once, as in distributed training. Left out, a run's or 1.
        save_to: A CSV file that is whole after every trial. If the name is taken, a number is added.
        **options: DataLoader's keywords, and `torch_threads`. A list of `batch_size`, `num_workers`,
            `pin_memory`, `prefetch_factor`, `persistent_workers`, `in_order`, `multiprocessing_context`
            or `torch_threads` is an axis. With none of the first three, a small grid is used.
    """
    grid = Sweep(make_plan(dict(locals())))
    if grid.plan.pin_warning:
        warnings.warn(grid.plan.pin_warning, stacklevel=2)
    journal, done, total = None if save_to is None else Journal(save_to), 0, len(grid.pending)

    def keep(rows: pd.DataFrame) -> None:
        nonlocal done
        if journal:
            journal.add(rows)
        move(done := done + len(rows), total)

    with (
        stop_on_interrupt() as stop,
        progress_callback(progress, total=total, desc=grid.plan.label, unit="trial") as move,
    ):
        results = grid.run(stop, keep)
        move(len(results), total)
        if journal:
            journal.finish(results)
        return results


def plan_for(data: Any, **sweep_arguments: Any) -> Plan:
    """Check some of `sweep`'s arguments, with its defaults for the rest."""
    if sweep_arguments.get("save_to") is not None:
        raise TypeError("save_to applies to sweep alone. Here, pass the results to save_results afterwards.")
    call = inspect.signature(sweep).bind(data, **sweep_arguments)
    call.apply_defaults()
    return make_plan(call.arguments)


class Sweep:
    """A checked sweep that has not started. Trials that worked in `known` are left out."""

    def __init__(self, plan: Plan, known: pd.DataFrame | None = None) -> None:
        self.plan = plan
        settings, measured = self.plan.settings(), self._measured(known)
        # Every other pass runs backwards, so that no setting is always the one with the warmest cache.
        self.pending: list[tuple[Setting, int]] = [
            (setting, repeat)
            for repeat in range(self.plan.repeats)
            for setting in (settings[::-1] if repeat % 2 else settings)
            if (*vars(setting).values(), repeat) not in measured
        ]

    def run(self, stop: threading.Event, on_rows: Callable[[pd.DataFrame], None]) -> pd.DataFrame:
        """Run the pending trials and return their final rows, or those finished before a stop.

        `on_rows` is given the new rows after each trial that ran.
        """
        trials: list[Trial] = []
        with stop_on_interrupt(stop):
            with open_study(self.plan, stop) as study:
                given = 0
                for setting, repeat in self.pending:
                    trials.append(study.measure(setting, repeat))
                    if trials[-1].status != "skipped":
                        on_rows(study.frame(trials[given:]))
                        given = len(trials)
                _check_drift(study, trials)
            return study.frame(map(study.updated, trials))

    def _measured(self, known: pd.DataFrame | None) -> set[tuple[Any, ...]]:
        if known is None or known.empty:
            return set()
        context = self.plan.context
        alike = (known[list(context)] == pd.Series(context)).all(axis=1) & (known["status"] == "ok")
        keys = known.loc[alike, [*SETTING, "repeat"]].itertuples(index=False)
        return {tuple(None if pd.isna(value) else value for value in key) for key in keys}


def _check_drift(study: Study, trials: list[Trial]) -> None:
    """Measure the first setting again. If it has sped up, replace the trials that ran on cold data."""
    measured = [place for place, trial in enumerate(trials) if trial.metrics]
    if len({trials[place].setting for place in measured}) < 2:
        return
    drift = None
    for place in measured:
        first = study.updated(trials[place])
        again = study.measure(first.setting, first.repeat)
        if not (first.metrics and again.metrics):
            return
        if max(first.metrics.total_s, again.metrics.total_s) < WindowLimits.min_s:  # max_batches ended both
            return
        change = again.metrics.samples_per_s / first.metrics.samples_per_s
        if 1 / DRIFT < change < DRIFT:
            return
        if not drift:
            why = "a cache warmed or the machine sped up" if change > 1 else "the machine slowed"
            text = f"Drift: the first setting ran {number(change)} times as fast at the end, as {why}."
            drift = Note("drift", text, "Sweep again to confirm.")
            for each in measured:
                trials[each] = trials[each].with_caveats(drift)
        if change < 1:
            return
        trials[place] = again.with_caveats(
            drift, Note("measured_again", "This row was measured again at the end.")
        )


def settle(
    plan: Plan,
    stop: threading.Event,
    known: Callable[[], pd.DataFrame],
    on_rows: Callable[[pd.DataFrame], None],
) -> None:
    """Measure the recommended setting and the fastest in turns, if the first looks much slower.

    `known` gives the plan's trials, with those that `on_rows` was given.
    """
    if not _in_doubt(known()):
        return
    with open_study(plan, stop) as study:
        for turn in range(MOST_SETTLING_ROUNDS):
            for setting in _in_doubt(known())[:: -1 if turn % 2 else 1]:
                if (trial := study.measure(setting)).failure and trial.failure.code == "out_of_time":
                    return
                on_rows(study.frame([trial]))


def _in_doubt(results: pd.DataFrame) -> list[Setting]:
    for group in split(results)[-1:]:  # any others are earlier runs
        for star in group.recommended:
            fastest = next(each for each in group.measured if each["shuffle"] == star["shuffle"])
            is_far = star["samples_per_s"] < NEAR * fastest["samples_per_s"]
            if is_far and min(star["repeats"], fastest["repeats"]) < ENOUGH_REPEATS:
                return [setting_of(star), setting_of(fastest)]
    return []
