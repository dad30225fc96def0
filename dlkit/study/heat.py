"""Loaders that take turns in a race, with a trial for each lap."""

from collections.abc import Mapping
from typing import NamedTuple

from dlkit.common.setting import Setting
from dlkit.study.study import Study
from dlkit.study.trial import Trial
from dlkit.timing.race import Lap
from dlkit.timing.window import WindowLimits

LEAST_ROUNDS = 2  # before a race may end


class Entrant(NamedTuple):
    """Entrants with the same data share a study, and so its probes."""

    study: Study
    setting: Setting


class Heat:
    """The trials of some entrants so far."""

    def __init__(self, entrants: Mapping[str, Entrant], limits: WindowLimits) -> None:
        self.entrants, self._limits = entrants, limits
        self._trials: dict[str, list[Trial]] = {name: [] for name in entrants}

    def add_trial(self, name: str) -> Trial:
        study, setting = self.entrants[name]
        trial = study.measure(setting, len(self._trials[name]), self._limits)
        self._trials[name].append(trial)
        # Where one loader has met stalls, the others may just have been lucky.
        if any(each.study.probed_thoroughly for each in self.entrants.values()):
            for other, trials in self._trials.items():
                if trials:
                    self.entrants[other].study.probe_if_needed(trials[-1], suspects_stalls=True)
        return trial

    def trials(self, name: str) -> list[Trial]:
        return [self.entrants[name].study.updated(trial) for trial in self._trials[name]]

    @property
    def per_epoch(self) -> bool:
        """Whether a lap is an epoch. If any epoch's length is unknown, it is one sample."""
        return all(t.metrics.epoch_s for trials in self._trials.values() for t in trials if t.metrics)

    def laps(self, name: str) -> list[Lap]:
        per_epoch, laps = self.per_epoch, []
        for trial in self.trials(name):
            if found := trial.metrics:
                seconds = found.epoch_s if per_epoch and found.epoch_s else 1 / found.samples_per_s
                laps.append(Lap(seconds, trial.noise))
        return laps

    def bias(self, name: str) -> float:
        """Return the relative standard error of an entrant's projection, which no lap narrows."""
        return max((trial.bias for trial in self.trials(name)), default=0.0)
