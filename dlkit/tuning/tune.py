"""Deciding what to set, within a budget."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import geometric_mean, median
from typing import Any

from dlkit.common import arguments
from dlkit.common.failures import Failed, Failure
from dlkit.common.setting import Setting
from dlkit.process import machine
from dlkit.study.study import OnProgress, Study, open_study
from dlkit.study.sweep import plan_for, progress_callback
from dlkit.study.trial import Trial
from dlkit.timing.metrics import metrics
from dlkit.timing.window import WindowLimits
from dlkit.tuning import decision, in_memory
from dlkit.tuning.advice import Advice, Evidence, Side
from dlkit.tuning.search import Search, default_choices
from dlkit.tuning.snippet import Names

USED_SHARE = 0.97  # of the budget; the rest is for ending processes
SEARCH_SHARE = 0.5
SEARCH_LIMITS = WindowLimits(min_s=0.3, max_s=0.6)
ROUNDS = 5  # that the finalists' trials are sized for
LEAST_ROUNDS = 3
TRIAL_OVERHEAD_S = 0.3


def tune(
    data: Any,
    *,
    step: Callable[[Any], object] | float | None = None,
    budget_s: float = 30,
    **sweep_arguments: Any,
) -> Advice:
    """Find the DataLoader setting with the shortest epoch, and check it against the one you have.

    Workers, prefetch, persistence, pinning and torch threads are searched. Other arguments are `sweep`'s:
    a list narrows an axis, a single value fixes it, and `batch_size` and `in_order` vary only as lists.
    An interrupt gives the advice that the finished trials support.
    """
    progress = sweep_arguments.pop("progress", True)
    tuning = Tuning(data, step=step, budget_s=budget_s, **sweep_arguments)
    with progress_callback(
        progress, total=math.ceil(budget_s), desc="tune", bar_format="{l_bar}{bar}| {n}/{total} s"
    ) as move:
        return tuning.run(on_progress=move)


class Tuning:
    """A checked call of `tune` that has not started."""

    def __init__(self, data: Any, *, budget_s: float = 30, **sweep_arguments: Any) -> None:
        if not math.isfinite(arguments.seconds("budget_s", budget_s)):
            raise ValueError(f"budget_s={budget_s} is endless; pass seconds, such as 30.")
        checked = plan_for(data, budget_s=budget_s * USED_SHARE, **sweep_arguments)
        base, given = (
            checked.base,
            {name: values for name, values in checked.axes.items() if values != [None]},
        )
        if (
            checked.workload.template is None
        ):  # a dataset has no setting of its own for the axes to start from
            base = replace(
                base, **{n: values[0] for n, values in given.items() if getattr(base, n) not in values}
            )
        pinning = checked.workload.device != "cpu" and not machine.hardware().pin_problem
        choices = default_choices(
            base, machine.usable_cores(), pinning=pinning, stepping=callable(checked.workload.step)
        )
        self._choices = choices | {
            n: sorted(v, key=lambda value: (value is not None, value)) for n, v in given.items()
        }
        self._plan = replace(
            checked, base=base, axes=checked.axes | {"pin_memory": self._choices["pin_memory"]}
        )
        self._names = Names(data, checked.workload)

    def run(self, stop: threading.Event | None = None, on_progress: OnProgress | None = None) -> Advice:
        """Search, confirm, and advise."""
        with open_study(self._plan, stop) as study:
            contest = _Contest(study, self._choices, on_progress)
            contest.search.run()
            contest.confirm()
        contest.report(finished=True)
        return Advice(contest.evidence(), self._plan.workload, self._names, study.frame(contest.trials))


class _Contest:
    """The trials of one tuning run."""

    def __init__(self, study: Study, choices: dict[str, list[Any]], on_progress: OnProgress | None) -> None:
        self._study, self._on_progress = study, on_progress
        self._start = study.deadline - study.plan.budget_s
        self.search = Search(study.plan.base, choices, machine.usable_cores(), self._try)
        self.trials: list[Trial] = []
        self._took: dict[Setting, float] = {}
        self._fresh: dict[Setting, list[Trial]] = {}
        self._source: in_memory.Source | None = None
        self._tensor_s: list[float] = []
        self._reserve_s = 0.0  # for confirming

    def confirm(self) -> None:
        """Measure the finalists and the base afresh, in changing order, until the choice is clear."""
        search, base = self.search, self.search.base
        running = [s for s in (base, *search.finalists()) if search.score(search.tried.get(s)) < math.inf]
        running = list(dict.fromkeys(running))
        found = self._study.guards.probe(partial(in_memory.find_source, base))
        self._source = None if isinstance(found, Failure) else found
        each_s = self._left() / ROUNDS / (len(running) + 1) - TRIAL_OVERHEAD_S
        window_s = min(1.0, max(SEARCH_LIMITS.min_s, each_s))
        limits = WindowLimits(window_s, max(window_s, SEARCH_LIMITS.max_s), self._study.plan.max_batches)
        rounds = 0
        while running and sum(self._took[setting] for setting in running) < self._left():
            for setting in running[::-1] if rounds % 2 else running:
                if trial := self._measure(setting, limits):
                    self._fresh.setdefault(setting, []).append(trial)
            rounds += 1
            if not (times := self._times()):
                return
            choice = decision.decide(times, base, search.expense)
            if rounds <= LEAST_ROUNDS:
                self._time_tensor_loader(choice.setting, limits)
            if rounds >= max(LEAST_ROUNDS, self._study.plan.repeats) and decision.is_settled(times, choice):
                return
            # The base stays in until its gap is known, as the speedup is measured against it.
            out = (
                decision.beaten(times) - ({base} if rounds < LEAST_ROUNDS else set()) if rounds > 1 else set()
            )
            running = [setting for setting in running if setting in times and setting not in out]

    def evidence(self) -> Evidence:
        base = self.search.base
        if not (times := self._times()):
            why = next((t.note for t in self.trials), "The budget ran out, or the run was stopped.")
            raise RuntimeError(f"No setting could be measured. {why}")
        choice = decision.decide(times, base, self.search.expense)
        failed = next((t for t in self.trials if t.setting == base and t.status != "ok"), None)
        tensor = decision.speedup(times[choice.setting], self._tensor_s) if self._tensor_s else None
        rounds = min(len(times[setting]) for setting in (base, choice.setting) if setting in times)
        return Evidence(
            choice,
            before=self._side(base, times, rounds),
            after=self._side(choice.setting, times, rounds),
            per_epoch=self.search.epoch_samples is not None,
            problem=failed.note if failed else "",
            tensor=(self._source, tensor) if tensor and tensor.low > 1 and self._source is not None else None,
        )

    def report(self, *, finished: bool = False) -> None:
        if self._on_progress:
            done = math.ceil(time.monotonic() - self._start)
            total = done if finished else max(done, round(self._study.plan.budget_s / USED_SHARE))
            self._on_progress(self._study.frame(self.trials), done, total)

    def _left(self) -> float:
        return self._study.deadline - time.monotonic()

    def _try(self, setting: Setting) -> Trial | None:
        """Measure a setting for the search, which may run late only to get a first challenger."""
        if len(self.trials) == 1:  # the first trial has paid for starting up and for the data check
            self._reserve_s = (1 - SEARCH_SHARE) * self._left()
        if self._left() < self._reserve_s and sum(trial.status == "ok" for trial in self.trials) >= 2:
            return None
        return self._measure(setting, replace(SEARCH_LIMITS, max_batches=self._study.plan.max_batches))

    def _measure(self, setting: Setting, limits: WindowLimits) -> Trial | None:
        started = time.monotonic()
        trial = self._study.measure(setting, sum(each.setting == setting for each in self.trials), limits)
        if trial.failure and trial.failure.code is Failed.OUT_OF_TIME:
            return None
        self._took[setting] = time.monotonic() - started
        self.trials.append(trial)
        self.report()
        return trial

    def _time_tensor_loader(self, setting: Setting, limits: WindowLimits) -> None:
        if self._source is not None:
            job = partial(
                in_memory.time_tensor_loader,
                self._source,
                setting,
                replace(limits, min_s=SEARCH_LIMITS.min_s),
            )
            if not isinstance(trace := self._study.run(job), Failure):
                self._tensor_s.append(self.search.seconds(metrics(trace), setting.replace(num_workers=0)))

    def _contenders(self) -> dict[Setting, list[Trial]]:
        """Return the fresh trials, or the search's own where there was no time for two fresh rounds."""
        search = self.search
        settings = [s for s in dict.fromkeys([search.base, *search.finalists()]) if s in search.tried]
        sound = [s for s in settings if all(t.status == "ok" for t in self.trials if t.setting == s)]
        if all(len(self._fresh.get(setting, ())) >= 2 for setting in sound):
            return {setting: self._fresh[setting] for setting in sound}
        return {setting: [search.tried[setting], *self._fresh.get(setting, ())] for setting in sound}

    def _times(self) -> dict[Setting, list[float]]:
        return {setting: list(map(self.search.score, own)) for setting, own in self._contenders().items()}

    def _side(self, setting: Setting, times: decision.Times, rounds: int) -> Side:
        if setting not in times:
            return Side(setting, math.nan, math.nan)
        memory = median(trial.cost.memory_mb or 0 for trial in self._contenders()[setting])
        return Side(setting, geometric_mean(times[setting][:rounds]), memory)
