"""Timing loaders as they stand, by interleaved trials with the step in the loop."""

import math
import threading
import time
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from dlkit.checks.fingerprints import tensors_in
from dlkit.checks.reader import within
from dlkit.common.arguments import seconds
from dlkit.common.progress import progress_callback
from dlkit.common.setting import OPTIONS, Setting
from dlkit.common.words import number
from dlkit.comparison.sameness import same_output
from dlkit.comparison.verdicts import Timed
from dlkit.rehearsal.names import Names
from dlkit.rehearsal.rehearsal import Rehearsal
from dlkit.spec.loader import FAST_LOADERS, AsStream, as_data_loader
from dlkit.study.context import TrialContext
from dlkit.study.heat import LEAST_ROUNDS, Entrant, Heat
from dlkit.study.plan import Plan
from dlkit.study.study import open_study
from dlkit.study.sweep import plan_for
from dlkit.study.trial import worth_saying
from dlkit.timing.race import is_clear, race
from dlkit.timing.window import WindowLimits
from dlkit.watching.watch import Watch

BUDGET_S = 30
SAME_WITHIN = 1.05  # speeds, epochs and batches within this factor are not told apart
# Longer than a sweep's least, as new workers are slow at first.
LAP_WINDOW = WindowLimits(min_s=0.45, max_s=0.9)
SIZED_BATCHES, SIZING_S = 200, 2.0
_ARGUMENTS = ("step", "device", "count", "budget_s", "stall_s", "isolation", "ranks")


def is_loader(candidate: object) -> bool:
    return isinstance(candidate, (DataLoader, *FAST_LOADERS, Watch))


def time_loaders(
    loaders: Mapping[str, Any], most_rounds: int, arguments: Mapping[str, Any]
) -> tuple[list[Timed], dict[str, Any]]:
    """Project each loader's epoch from a trial a round. The first round is run whatever the budget.

    Also return what was compared, in words.
    """
    if strays := [name for name in arguments if name not in _ARGUMENTS]:
        raise TypeError(
            f"{strays[0]} does not apply to loaders, which are timed as they stand. compare takes "
            f"{', '.join(_ARGUMENTS)} for them; to vary settings, use sweep."
        )
    started, arguments = time.monotonic(), dict(arguments)
    budget_s = seconds("budget_s", arguments.pop("budget_s", BUDGET_S))
    plans = {name: plan_for(as_data_loader(loader), **arguments) for name, loader in loaders.items()}
    contest, stop, finished = None, threading.Event(), False
    pins = {"pin_memory": [plan.base.pin_memory for plan in plans.values()]}
    with (
        progress_callback(True, desc="compare", total=most_rounds, leave=False) as move,
        ExitStack() as stack,
    ):
        entrants: dict[str, Entrant] = {}
        for name, plan in plans.items():
            study = next(
                (each.study for each in entrants.values() if _same_data(each.study.plan, plan)), None
            )
            if study is None:
                study = stack.enter_context(open_study(replace(plan, axes=pins), stop))
            entrants[name] = Entrant(study, plan.base.replace())
        contest = _Contest(plans, heat := Heat(entrants, LAP_WINDOW))
        contest.count_elements()

        def run_lap(name: str) -> bool:
            move(len(heat.trials(name)), most_rounds)
            return heat.add_trial(name).status == "ok"

        race(
            plans,
            run_lap,
            contest.undecided,
            least=LEAST_ROUNDS,
            most=most_rounds,
            left_s=lambda: started + budget_s - time.monotonic(),
        )
        finished = True
        contest.rehearse(loaders)
    if not finished:
        warnings.warn("The comparison was interrupted. These are the rows measured so far.", stacklevel=3)
    context = next(iter(plans.values())).context
    words = {str(name): _in_words(loaders[name], plan) for name, plan in plans.items()}
    return contest.timed() if contest else [], {
        "loaders": words,
        **{name: context[name] for name in ("step", "device", "ranks")},
    }


def _in_words(loader: Any, plan: Plan) -> str:
    if isinstance(plan.workload.dataset, AsStream):
        return f"{type(loader).__name__}, batch_size={loader.batch_size}"
    options = [
        f"{name}={value}"
        for name, value in vars(plan.base.replace()).items()
        if name == "num_workers" or (OPTIONS[name].keyword and value not in (None, OPTIONS[name].usual))
    ]
    return ", ".join([plan.label, *options])


def _same_data(one: Plan, two: Plan) -> bool:
    """Say whether two loaders differ only as the settings of one sweep do, so that one study serves both."""
    spec, other = one.workload.spec, two.workload.spec
    return (
        (spec.kind, spec.parts.keys(), one.base.shuffle) == (other.kind, other.parts.keys(), two.base.shuffle)
        and all(part is other.parts[name] for name, part in spec.parts.items())
        and replace(one.workload, spec=other) == two.workload
    )


class _Contest:
    """What is known of each loader so far. The first is the baseline."""

    def __init__(self, plans: Mapping[str, Plan], heat: Heat) -> None:
        self._plans, self._heat, self._baseline = plans, heat, next(iter(plans))
        self._elements: dict[str, list[int]] = {}  # in each batch, where the step is a replay
        self._same: dict[str, bool | None] = {}

    def count_elements(self) -> None:
        for name, (study, setting) in self._heat.entrants.items():
            if study.plan.workload.replay:
                self._elements[name] = study.probe(partial(_count_elements, setting), SIZING_S) or []

    def rehearse(self, loaders: Mapping[str, Any]) -> None:
        """Say of each of torch's loaders that worked whether it gives the baseline's data."""
        rehearsals: dict[str, Rehearsal] = {}
        for name, (study, setting) in self._heat.entrants.items():
            workload = self._plans[name].workload
            if isinstance(workload.dataset, AsStream) or any(
                each.failure for each in self._heat.trials(name)
            ):
                continue
            if alike := next((each for each in rehearsals.values() if each.study is study), None):
                rehearsals[name] = alike.against(setting)
            else:
                rehearsals[name] = Rehearsal(study, Names(loaders[name], workload), setting)
        if baseline := rehearsals.pop(self._baseline, None):
            self._same[self._baseline] = True
            for name, other in rehearsals.items():
                self._same[name] = same_output(baseline, other)

    def undecided(self) -> list[str]:
        """Name the loaders that may yet turn out faster or slower, and with them the baseline."""
        baseline, *others = self.timed()
        unclear = [
            each.name
            for each in others
            if each.comparable
            and not (each.failure or baseline.failure)
            and not (
                is_clear(baseline.laps, each.laps, SAME_WITHIN)
                and is_clear(each.laps, baseline.laps, SAME_WITHIN)
            )
        ]
        return [baseline.name, *unclear] if unclear else []

    def timed(self) -> list[Timed]:
        return list(map(self._timed, self._plans))

    def _timed(self, name: str) -> Timed:
        trials = self._heat.trials(name)
        caveats = worth_saying((each for trial in trials for each in trial.all_caveats), len(trials))
        notes = [*map(str, caveats), self._plans[name].pin_warning]
        length, usual = self._length(name), self._length(self._baseline)
        if not self._heat.per_epoch:
            notes.append("An epoch's length is unknown, so times are for one sample.")
        elif _differ(length, usual):
            notes.append(f"Its epoch has about {number(length)} samples, the baseline's {number(usual)}.")
        sizes = list(zip(*(self._elements.get(each, ()) for each in (name, self._baseline)), strict=False))
        elements, watched = sum(own for own, _ in sizes), sum(usual for _, usual in sizes)
        if reshaped := _differ(elements, watched):
            notes.append(
                f"Its batches hold {number(elements / watched)} times as many values as the baseline's, and "
                "a replayed step takes the same time on any batch. Pass your step as a function."
            )
        if self._same.get(name) is False:
            notes.append("It does not give the baseline's data.")
        failure = next((trial.note for trial in trials if trial.failure), "")
        return Timed(
            name,
            self._heat.laps(name),
            failure=failure,
            note=" ".join(filter(None, notes)),
            bias=self._heat.bias(name),
            comparable=not reshaped,
            same_output=self._same.get(name),
        )

    def _length(self, name: str) -> float:
        return next((t.metrics.epoch_samples for t in self._heat.trials(name) if t.metrics), None) or math.nan


def _differ(one: float, two: float) -> bool:
    """Say whether two amounts are known and are not the same."""
    return one > SAME_WITHIN * two or two > SAME_WITHIN * one


def _count_elements(setting: Setting, context: TrialContext) -> list[int]:
    """Return how many values the tensors of each batch hold, at the start of an epoch."""
    context.seed = 0  # so that equal loaders give the same batches
    batches = islice(context.iterate(context.loader(setting)), SIZED_BATCHES)
    return [sum(each.numel() for each in tensors_in(batch)) or 1 for batch in within(SIZING_S, batches)]
