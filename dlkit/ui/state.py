"""All that an explorer knows. What it shows is a function of this alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import pandas as pd

from dlkit.common.setting import OPTIONS, Setting
from dlkit.results.columns import blames_data, to_frame
from dlkit.results.groups import setting_of, split
from dlkit.study.plan import Plan
from dlkit.study.sweep import Sweep, plan_for
from dlkit.ui import sources
from dlkit.ui.advising import Adviser, Answers
from dlkit.ui.controls import Controls


@dataclass
class Job:
    """A measurement in progress."""

    kind: Literal["sweep", "search"]
    blocking: bool  # the kernel cannot hear a button meanwhile
    progress: str = "Starting"
    share: float = 0
    silent_s: int = 0

    def __str__(self) -> str:
        return f"{self.progress}. No batch for {self.silent_s} s" if self.silent_s else self.progress


@dataclass
class State:
    controls: Controls
    results: pd.DataFrame
    datasets: dict[str, Any] = field(default_factory=dict)  # by label; empty when only looking
    given: Mapping[str, Any] = field(default_factory=dict)  # the same, with paths unopened
    arguments: Mapping[str, Any] = field(default_factory=dict)
    adviser: Adviser = field(default_factory=Adviser)
    earlier: pd.DataFrame = field(default_factory=to_frame)  # trials that Restore brings back
    runs: dict[str, str] = field(default_factory=dict)  # the `run` of each dataset's trials
    plans: list[Plan] = field(default_factory=list)  # what the controls ask for
    problem: Exception | None = None  # why that cannot be measured
    job: Job | None = None
    message: str | Exception = ""

    def requests(self) -> dict[str, dict[str, Any]]:
        """Return the arguments of each chosen dataset's sweep."""
        controls, requests = self.controls, {}
        for label in filter(self.datasets.__contains__, controls.dataset.value):
            requests[label] = {**self.arguments, **controls.axes(), **controls.options(), "label": label}
            if sources.makes_own_batches(self.datasets[label], self.arguments):
                requests[label]["batch_size"] = None
        return requests

    def searches(self) -> dict[str, dict[str, Any]]:
        """Return the arguments of each chosen dataset's Find best. Only a slider that was moved limits it."""
        searches = self.requests()
        for label, arguments in searches.items():
            if not self.controls.num_workers.was_moved:
                del arguments["num_workers"]
            if arguments["batch_size"]:
                arguments["batch_size"] = self._batch_size_to_tune(label)
        return searches

    def _batch_size_to_tune(self, label: str) -> int:
        """A loader's own, or else the starred one, or before any is measured the slider's upper end."""
        spec = sources.plan_of(self.datasets[label], self.arguments).workload.spec
        slider = self.controls.batch_size
        own = None if spec.is_bare else spec.setting.batch_size
        if own and (not slider.was_moved or slider.chosen[0] <= own <= slider.chosen[-1]):
            return own
        for group in reversed(split(self.shown_of(label))):
            if group.recommended:
                return int(group.recommended[0]["batch_size"])
        return slider.chosen[-1]

    def read_controls(self) -> None:
        try:
            requests = self.requests().items()
            self.plans, self.problem = [plan_for(self.datasets[n], **each) for n, each in requests], None
        except (TypeError, ValueError) as error:
            self.plans, self.problem = [], error

    def as_own(self, trials: pd.DataFrame) -> pd.DataFrame:
        """Return new trials as part of the one run that each dataset has until Run afresh."""
        for label, run in zip(trials["dataset"], trials["run"], strict=True):
            self.runs.setdefault(label, run)
        return trials.assign(run=trials["dataset"].map(self.runs).astype("string"))

    def pending(self, known: pd.DataFrame) -> int:
        """Count the trials that the controls ask for, and that have not worked in `known`."""
        return sum(len(Sweep(plan, known).pending) for plan in self.plans)

    def unrehearsed(self, plan: Plan) -> list[Setting]:
        """Return the settings on show that worked but have no code yet, the starred one first."""
        groups = split(self.shown_of(plan.label))
        records = [
            record for group in groups if group.best for record in (*group.recommended, *group.measured)
        ]
        settings = dict.fromkeys(map(setting_of, records))
        return [setting for setting in settings if (plan.label, setting) not in self.adviser.offers]

    def shown(self) -> pd.DataFrame:
        """Return the trials that the controls allow, and any that found data which fails them all."""
        rows = self.results
        allowed = self.controls.admits(rows)
        for plan in self.plans:
            allowed &= (rows["dataset"] != plan.label) | _planned(rows, plan)
        return rows[self.controls.picks(rows) & (allowed | blames_data(rows))]

    def shown_of(self, label: str) -> pd.DataFrame:
        rows = self.shown()
        return rows[rows["dataset"] == label]

    def shown_advice(self) -> Answers:
        """Return the advice for the chosen datasets. A search may have missed bad data that a sweep met."""
        bad = set(self.results.loc[blames_data(self.results), "dataset"])
        return {
            label: each
            for label, each in self.adviser.answers.items()
            if label in self.controls.dataset.value and label not in bad
        }


def _planned(rows: pd.DataFrame, plan: Plan) -> "pd.Series[bool]":
    """Mark the rows whose step and folded options are the plan's. One that Find best varies may be free."""
    planned: pd.Series[bool] = (rows["step"] == plan.context["step"]) & (rows["ranks"] == plan.workload.ranks)
    settings = plan.settings()
    for name in OPTIONS.keys() - {"batch_size", "num_workers", "pin_memory"}:
        if OPTIONS[name].tuned and name not in plan.axes:
            continue
        needs_workers = OPTIONS[name].needs_workers
        values = {getattr(each, name) for each in settings if each.num_workers or not needs_workers}
        planned &= rows[name].isin(values) | (needs_workers & (rows["num_workers"] == 0))
    return planned.fillna(False).astype(bool)
