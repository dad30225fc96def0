"""Trying what the planner asks for, then confirming the finalists in rounds. It knows no process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean

from dlkit.common.setting import Setting
from dlkit.timing.metrics import UNKNOWN_ERROR
from dlkit.timing.race import Lap, race
from dlkit.tuning import decision
from dlkit.tuning.decision import Decision
from dlkit.tuning.model import Model
from dlkit.tuning.planner import Planner, Tried

MOST_TRIED = 8  # settings that work
OWN_SHARE = 0.2  # of the time left; if the user's own setting takes more, challengers go first
FIRST_SHARE, LATER_SHARE = 0.7, 0.3  # the same for the first challenger, and for later ones
LEAST_FINAL_ROUNDS, MOST_FINAL_ROUNDS = 3, 12  # the first trials are one of them
STEADY_ERROR = 0.04  # trials with less noise than this need one round fewer
TRYING_SHARE = 0.6  # of the time; the rest is for confirming

# Takes a setting and the most batches to fetch, and returns None if the time ran out.
Measure = Callable[[Setting, int | None], Tried | None]


@dataclass
class Contest:
    """The trials of one run. It can give a decision at any moment."""

    model: Model
    own: Setting
    candidates: Sequence[Setting]
    measure: Measure
    left_s: Callable[[], float]
    least_rounds: int = 1
    admits: Callable[[Setting], bool] = lambda _setting: True  # says whether a setting gives the same data
    may_keep: bool = True
    tried: list[Tried] = field(default_factory=list)
    confirming: list[Tried] = field(default_factory=list)
    finalists: list[Setting] | None = None

    @property
    def planner(self) -> Planner:
        failures = [each for each in self.confirming if each.metrics is None]
        return Planner(self.model, self.own, self.candidates, [*self.tried, *failures])

    def run(self) -> None:
        reserve_s = (1 - TRYING_SHARE) * self.left_s()
        planner = self.planner
        if not self.tried and planner.first_trial_s(self.own) <= OWN_SHARE * self.left_s():
            self._add(self.tried, self.own, planner)
        while len((planner := self.planner).measured) < MOST_TRIED:
            first = not planner.measured.keys() - {self.own}
            setting = planner.ask(self.left_s() * (FIRST_SHARE if first else LATER_SHARE))
            if not setting or (not first and self.left_s() < reserve_s):
                break
            if self.admit(setting) and not self._add(self.tried, setting, planner):
                break
        planner = self.planner
        if all(each.setting != self.own for each in self.tried) and planner.trial_s(self.own) < self.left_s():
            self._add(self.tried, self.own, planner)
        self._confirm(self.planner)

    def admit(self, setting: Setting) -> bool:
        """Say whether a setting may be advised. If not, drop it with the candidates that must fail alike."""
        if setting == self.own or self.admits(setting):
            return True

        def fails_alike(other: Setting) -> bool:
            more = other.num_workers > setting.num_workers > 1 and other.num_workers != self.own.num_workers
            same_workers = other.num_workers == setting.num_workers or more
            return (
                same_workers and other.persistent_workers == setting.persistent_workers and other != self.own
            )

        self.candidates = [each for each in self.candidates if not fails_alike(each)]
        return False

    def laps(self, planner: Planner) -> dict[Setting, list[Lap]]:
        """Return the times of the user's setting and of each finalist, round by round."""
        finalists = planner.finalists() if self.finalists is None else self.finalists
        laps: dict[Setting, list[Lap]] = {s: [] for s in (self.own, *finalists) if s in planner.measured}
        for each in (*self.tried, *self.confirming):
            if each.metrics and each.setting in laps:
                laps[each.setting].append(Lap(planner.model.measured(each.setting, each.metrics), each.error))
        if laps and all(each.setting != self.own for each in self.tried):  # it was too slow to try
            seconds = {setting: geometric_mean(lap.seconds for lap in own) for setting, own in laps.items()}
            seconds[self.own] = planner.belief(self.own)
            return {setting: [Lap(each, UNKNOWN_ERROR)] for setting, each in seconds.items()}
        return laps

    def decision(self, planner: Planner) -> Decision | None:
        """Decide from the trials so far."""
        if not (laps := self.laps(planner)):
            return None
        return decision.decide(laps, self.own, planner.expense, may_keep=self.may_keep)

    def _confirm(self, planner: Planner) -> None:
        self.finalists = planner.finalists()
        running = [setting for setting in (self.own, *self.finalists) if setting in planner.measured]
        if sum(map(planner.trial_s, running)) > self.left_s():
            return

        def run_lap(setting: Setting) -> bool:
            return self._add(self.confirming, setting, planner) and bool(self.confirming[-1].metrics)

        def undecided() -> set[Setting]:
            latest = self.planner
            choice = self.decision(latest)
            return decision.undecided(self.laps(latest), choice.setting, self.own) if choice else set()

        steady = all(each.error < STEADY_ERROR for each in self.tried if each.setting in running)
        least = max(LEAST_FINAL_ROUNDS - 1 if steady else LEAST_FINAL_ROUNDS, self.least_rounds)
        race(
            running,
            run_lap,
            undecided,
            least=least - 1,
            most=max(least, MOST_FINAL_ROUNDS) - 1,
            left_s=self.left_s,
        )

    def _add(self, results: list[Tried], setting: Setting, planner: Planner) -> bool:
        result = self.measure(setting, planner.most_batches(setting))
        if result:
            results.append(result)
        return result is not None
