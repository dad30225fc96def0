"""One run of `tune` on real processes: the probe, the rehearsal and the contest."""

import math
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from dlkit.common.notes import Failure
from dlkit.common.progress import OnProgress
from dlkit.common.setting import Setting
from dlkit.rehearsal.judging import Harm, Objection
from dlkit.rehearsal.names import Change
from dlkit.rehearsal.rehearsal import Offer, Rehearsal
from dlkit.study.probes import Survey
from dlkit.study.study import Study
from dlkit.study.trial import Trial
from dlkit.timing.costs import SampleCosts
from dlkit.timing.pace import Work
from dlkit.tuning import probe
from dlkit.tuning.choices import DEEP_PREFETCH, Room
from dlkit.tuning.contest import Contest
from dlkit.tuning.model import Model
from dlkit.tuning.planner import WINDOW, Tried

UNSEEN_FACTOR = 3  # without a trial, at most this many times the workers that the probe ran are advised
PREDICTED_GAIN = 1.2  # without a trial, a smaller one is not advised
UNKNOWN_SAMPLE_S = 0.001  # ranks the settings to fall back on, where nothing has worked yet


def _weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """The run holds its contest, so a plain callback would make a cycle that keeps the dataset alive."""
    reference: Callable[[], Any] = weakref.WeakMethod(method)
    return lambda *arguments: reference()(*arguments)


class TuningRun:
    """All that a run has found so far, so that an interrupt loses none of it.

    Args:
        choices: The values of each axis.
        free: The axes that the user did not give.
    """

    def __init__(
        self,
        study: Study,
        rehearsal: Rehearsal,
        choices: dict[str, list[Any]],
        free: Sequence[str],
        on_progress: OnProgress | None,
        budget_s: float,
    ) -> None:
        plan = study.plan
        self.study, self.choices, self.free = study, choices, free
        self.own = rehearsal.own
        self.trials: list[Trial] = []
        self.offers: dict[Setting, Offer] = {}
        self.withheld: dict[Setting, Objection] = {}
        self.own_faults: list[Objection] = []
        self._rehearsal = rehearsal
        self.probe: probe.Probe | None = None
        self.contest: Contest | None = None
        self.unconfirmed: Setting | None = None  # the model's choice, where no trial of it fits the budget
        self.too_large: list[Setting] = []
        self.finished = False
        self._rival_timed_out = False
        self._on_progress, self._budget_s = on_progress, budget_s
        self._started = study.deadline - plan.budget_s

    def run(self) -> None:
        study, base = self.study, self.study.plan.base
        threads, most_workers = self.choices["torch_threads"], max(self.choices["num_workers"])
        self.probe = probe.run_probe(study, base, threads, most_workers)
        self.report_progress()
        first = []
        if not self.probe and (tried := self._measure(self.own, None)):
            first.append(tried)
        self.contest = Contest(
            self.probe.model if self.probe else self._model_from(first),
            self.own,
            self._candidates(),
            _weakly(self._measure),
            _weakly(self._left_s),
            least_rounds=study.plan.repeats,
            admits=_weakly(self._admits),
            may_keep=base.replace() == self.own,
            tried=first,
        )
        likely = self.contest.planner.cheapest_fast(self.contest.planner.beliefs)
        study.guards.likely_workers = likely.num_workers + 2 if likely else 0
        self._rehearse_own()  # only now, so that one data check serves the user's workers and the likely ones
        self.contest.run()
        self._choose_without_trials(self.contest)
        study.raise_if_stopped()
        self.finished = True

    def report_progress(self) -> None:
        """Report the seconds used. Only a finished run fills the bar."""
        done, total = math.ceil(time.monotonic() - self._started), max(2, math.ceil(self._budget_s))
        done, total = (done, done) if self.finished else (min(done, total - 1), total)
        if self._on_progress:
            self._on_progress(done, total)

    @property
    def has_cache(self) -> bool:
        return bool(self.probe and self.probe.cached)

    @property
    def is_starved(self) -> bool:
        """Whether the budget ended before any setting but the user's own had a trial."""
        return self._rival_timed_out and all(trial.setting == self.own for trial in self.trials)

    def _rehearse_own(self) -> None:
        """Look for faults in the user's setting. If it gives wrong data, zero workers are the standard."""
        if not self.own.num_workers:
            return
        if isinstance(self.study.guards.verdict(self.own), Failure):
            self._rehearsal.distrust_own()
            return
        self.own_faults = self._rehearsal.faults(self.own, thorough=False)
        if any(each.code == Harm.SAME_DRAWS for each in self.own_faults):
            self._admits(self.own)
            self.withheld.pop(self.own, None)

    def _admits(self, setting: Setting) -> bool:
        given = [
            name
            for name, values in self.choices.items()
            if name not in self.free and getattr(self.own, name) not in values
        ]
        found = self._rehearsal.offer(Change(self.as_advised(setting)), given)
        self.report_progress()
        if isinstance(found, Offer):
            self.offers[setting] = found
        elif self._left_s() > 0:
            self.withheld[setting] = found
        else:
            self._rival_timed_out = True
        return isinstance(found, Offer)

    def as_advised(self, setting: Setting) -> Setting:
        """Pinning that this machine cannot measure stays as the user has it."""
        plan = self.study.plan
        return replace(setting, pin_memory=True) if plan.pin_warning and plan.own.pin_memory else setting

    def _left_s(self) -> float:
        return self.study.deadline - time.monotonic()

    def _candidates(self) -> list[Setting]:
        free = {name: self.choices[name] for name in self.free}
        choices = dict(self.choices)
        if self.has_cache and (not self.own.num_workers or self.own.persistent_workers):
            choices |= {
                name: [getattr(self.own, name)]
                for name in free.keys() & {"num_workers", "persistent_workers"}
            }
        batches = self.probe and self.probe.model.batches(self.own)
        if batches and "num_workers" in free and "batch_size" not in self.study.plan.axes:
            enough = min((count for count in choices["num_workers"] if count >= batches), default=math.inf)
            choices["num_workers"] = [count for count in choices["num_workers"] if count <= enough]
        bursts = self.probe and (self.probe.model.costs.stall_length_s or self.probe.model.fetched > 1)
        if bursts and "prefetch_factor" in free:
            choices["prefetch_factor"] = sorted({*free["prefetch_factor"], *DEEP_PREFETCH})
        if self.probe and len(self.probe.model.steps) == 1 and "torch_threads" in free:
            choices["torch_threads"] = list(self.probe.model.steps)  # the step does not use several threads
        survey, base = self.study.guards.survey, self.study.plan.base
        room = Room(
            survey if isinstance(survey, Survey) else None, self.probe, self.study.plan.workload.ranks
        )
        fitting: list[Setting] = []
        for setting in base.grid(choices):
            (fitting if room.fits(setting) else self.too_large).append(setting)
        given = [base.replace()] if base.replace() == self.own or not fitting else []
        return list(dict.fromkeys([*given, *fitting]))

    def _model_from(self, first: list[Tried]) -> Model:
        cores = self.study.plan.workload.cores
        if first and first[0].metrics:
            return Model.from_trial(self.own, first[0].metrics, first[0].cpu_cores, cores)
        return Model(SampleCosts((UNKNOWN_SAMPLE_S,), cpu_share=1.0), {self.own.torch_threads: Work()}, cores)

    def _measure(self, setting: Setting, most_batches: int | None) -> Tried | None:
        if most_batches and (size := self.study.plan.workload.round_size(setting)) > setting.round_size:
            most_batches = size * (1 + math.ceil((most_batches - setting.round_size) / size))
        most_batches = min(filter(None, (most_batches, self.study.plan.max_batches)), default=None)
        repeat = sum(each.setting == setting for each in self.trials)
        # Data that stalls gets a deep queue, and the projection allows for what is in it.
        stalls = self.probe and self.probe.model.costs.stall_length_s
        limits = replace(WINDOW, max_batches=most_batches, most_warm_rounds=2 if stalls else math.inf)
        offer = self.offers.get(setting) if setting != self.own else None
        prepare = offer.code.adopt if offer and self.study.plan.isolation != "none" else None
        trial = self.study.measure(setting, repeat, limits, prepare)
        if trial.failure and trial.failure.code == "out_of_time":
            self._rival_timed_out |= setting != self.own
            return None
        self.trials.append(trial)
        self.report_progress()
        found = trial.metrics if trial.status == "ok" and self._is_checked(setting) else None
        return Tried(
            setting,
            found,
            (trial.cost.cpu_cores or 0) / self.study.plan.workload.ranks,
            trial.noise,
        )

    def _is_checked(self, setting: Setting) -> bool:
        """Refuse a stream's new worker count if the data check at that count did not finish."""
        plan = self.study.plan
        chosen = setting.num_workers == self.own.num_workers or "num_workers" not in self.free
        if chosen or not plan.workload.is_stream or plan.isolation == "none":
            return True
        verdict = self.study.guards.verdict(setting)
        if verdict and verdict.code == "unfinished_check":
            self.withheld[setting] = Objection(Harm.UNSURE_OF_WORKERS, str(verdict))
            return False
        return True

    def _choose_without_trials(self, contest: Contest) -> None:
        """Where batches are too slow to try any challenger, take the model's choice and check its data."""
        if not self.probe or any(each.setting != self.own or not each.metrics for each in contest.tried):
            return
        most = UNSEEN_FACTOR * max(2, self.probe.readers)
        while True:
            planner = contest.planner
            seen = {s: seconds for s, seconds in planner.beliefs.items() if s.num_workers <= most}
            choice = planner.cheapest_fast(seen)
            if choice is None or choice == self.own or self._left_s() <= 0:
                return
            if contest.may_keep and planner.belief(self.own) < PREDICTED_GAIN * seen[choice]:
                return
            if contest.admit(choice):
                break
        if not isinstance(self.study.guards.verdict(choice), Failure) and self._is_checked(choice):
            self.unconfirmed = choice
