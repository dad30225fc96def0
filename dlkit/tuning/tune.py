"""Deciding what to set, within a budget."""

import math
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dlkit.common import arguments
from dlkit.common.progress import OnProgress, progress_callback
from dlkit.rehearsal.names import Names
from dlkit.rehearsal.rehearsal import Rehearsal
from dlkit.study.interrupts import stop_on_interrupt
from dlkit.study.study import open_study
from dlkit.study.sweep import plan_for
from dlkit.tuning.advice import Advice
from dlkit.tuning.choices import choices_for
from dlkit.tuning.conclusion import conclude
from dlkit.tuning.run import TuningRun

USED_SHARE = 0.97  # of the budget; the rest is for ending processes


def tune(
    data: Any,
    *,
    step: Callable[[Any], object] | float | None = None,
    budget_s: float = 30,
    **sweep_arguments: Any,
) -> Advice:
    """Find the DataLoader setting with the shortest epoch, and check it against the one you have.

    Workers, prefetch, persistence, pinning and torch threads are chosen. Other arguments are `sweep`'s:
    a list narrows an axis, a single value fixes it, and `batch_size` and `in_order` vary only as lists.
    An interrupt gives the advice that the finished trials support, marked as partial.
    """
    progress = sweep_arguments.pop("progress", True)
    tuning = Tuning(data, None, step=step, budget_s=budget_s, **sweep_arguments)
    with progress_callback(
        progress, total=math.ceil(budget_s), desc="tune", bar_format="{l_bar}{bar}| {n}/{total} s"
    ) as move:
        return tuning.run(on_progress=move)


class Tuning:
    """A checked call of `tune` that has not started. Without `names`, the caller's variables are used."""

    def __init__(
        self, data: Any, names: Names | None, /, *, budget_s: float = 30, **sweep_arguments: Any
    ) -> None:
        if not math.isfinite(arguments.seconds("budget_s", budget_s)):
            raise ValueError(f"budget_s={budget_s} is endless; pass seconds, such as 30.")
        plan = plan_for(data, budget_s=budget_s * USED_SHARE, **sweep_arguments)
        base, given = plan.base, {name: values for name, values in plan.axes.items() if values != [None]}
        if plan.workload.spec.is_bare:  # a dataset has no setting of its own but the arguments
            base = replace(
                base, **{n: values[0] for n, values in given.items() if getattr(base, n) not in values}
            )
            plan = replace(plan, own=replace(base, pin_memory=base.pin_memory or bool(plan.pin_warning)))
        choices = choices_for(plan, base)
        self._choices = choices | given
        self._free = [name for name in choices if name not in given]
        pins = [*self._choices["pin_memory"], plan.own.pin_memory and not plan.pin_warning]
        self._plan = replace(plan, base=base, axes=plan.axes | {"pin_memory": pins})
        self._names = names or Names(data, plan.workload)
        self._budget_s = budget_s

    def run(self, stop: threading.Event | None = None, on_progress: OnProgress | None = None) -> Advice:
        """Probe, predict, confirm, and advise."""
        with stop_on_interrupt(stop) as stop:
            with open_study(self._plan, stop) as study:
                own = self._plan.own.replace(
                    pin_memory=self._plan.own.pin_memory and not self._plan.pin_warning
                )
                rehearsal = Rehearsal(study, self._names, own)
                run = TuningRun(study, rehearsal, self._choices, self._free, on_progress, self._budget_s)
                run.run()
            run.report_progress()
            conclusion, results = conclude(run), study.frame(run.trials)
            return Advice(conclusion, self._plan.workload, self._names, results, self._plan.loop_share)
