"""Finding promising settings with few trials: a climb in workers, then steps along each axis."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from typing import Any

from dlkit.common.setting import AXES, Setting
from dlkit.study.trial import Trial
from dlkit.timing.metrics import Metrics

GAIN = 1.04  # between two single trials, less than this is not worth following
CLOSE = 1.12  # and a setting this near the best may yet turn out to be the best
FED = 0.02  # a loop that waits for less than this share of its time needs no more workers
SATURATED = 0.85  # nor does a loader that keeps this share of the cores busy
SLOW_ALONE_S = 0.05  # a batch that takes a worker longer than this is not worth trying without workers
RESTART_SHARE = 0.01  # of an epoch, below which persistent workers gain nothing
FIRST_WORKERS = 8
WORKERS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
PREFETCH = (2, 4, 8)
FINALISTS = 3
STEPPED_BY_RULE = ("num_workers", "torch_threads", "prefetch_factor", "persistent_workers")


class Search:
    """Chooses which settings to try. `measure` returns None for one that there is no time for."""

    def __init__(
        self,
        base: Setting,
        choices: dict[str, list[Any]],
        cores: int,
        measure: Callable[[Setting], Trial | None],
    ) -> None:
        self.base, self._given = base.replace(), base  # the second remembers the options that need workers
        self._choices, self._cores, self._measure = choices, cores, measure
        self.tried: dict[Setting, Trial] = {}

    def run(self) -> None:
        """Try settings until no neighbour of the best is left, or time is up."""
        self._look(self.base)
        self._climb()
        while best := self._best():
            untried = (setting for setting in self._neighbours(best) if setting not in self.tried)
            if not any(self._look(setting) and self._best() != best for setting in untried):
                break
        self._drop_needless_persistence()

    def score(self, trial: Trial | None) -> float:
        """Return the seconds that an epoch takes, or one sample where nobody knows an epoch's length."""
        if trial is None or trial.status != "ok" or trial.metrics is None:
            return math.inf
        return self.seconds(trial.metrics, trial.setting)

    def seconds(self, metrics: Metrics, setting: Setting) -> float:
        """Return `score` from a trial's figures. One that saw a stream end gives the length for all."""
        length = self.epoch_samples
        if length is None:
            return 1 / metrics.samples_per_s
        restart_s = 0 if setting.persistent_workers else metrics.start_s
        return metrics.epoch_s or restart_s + length / metrics.samples_per_s

    @property
    def epoch_samples(self) -> float | None:
        sound = (trial.metrics for trial in self.tried.values() if trial.status == "ok" and trial.metrics)
        return next((metrics.epoch_samples for metrics in sound if metrics.epoch_s), None)

    def finalists(self) -> list[Setting]:
        """Return the fastest settings other than the base, and the cheapest of those that are close."""
        ranked = sorted(self.tried, key=self._score)
        best = self._score(ranked[0]) if ranked else math.inf
        close = [s for s in ranked if s != self.base and self._score(s) <= CLOSE * best < math.inf]
        tied = [s for s in close if self._score(s) <= GAIN * best]
        return list(dict.fromkeys([*close[:1], *sorted(tied, key=self.expense)[:1], *close]))[:FINALISTS]

    def expense(self, setting: Setting) -> tuple[int, ...]:
        """Order settings by workers, then by memory, then by how much they change."""
        changes = sum(
            getattr(setting, each.name) != getattr(self.base, each.name) for each in fields(Setting)
        )
        return setting.num_workers, setting.backlog * (setting.batch_size or 1), changes

    def _look(self, setting: Setting) -> Trial | None:
        if setting not in self.tried and (trial := self._measure(setting)):
            self.tried[setting] = trial
        return self.tried.get(setting)

    def _score(self, setting: Setting) -> float:
        return self.score(self.tried.get(setting))

    def _best(self) -> Setting | None:
        """Return the cheapest setting that is nearly the fastest."""
        lowest = min(map(self._score, self.tried), default=math.inf)
        near = [setting for setting in self.tried if self._score(setting) <= GAIN * lowest < math.inf]
        return min(near, key=self.expense, default=None)

    def _with_workers(self, setting: Setting, workers: int) -> Setting:
        """Change the workers. New ones are persistent where they may be, which is never slower."""
        if setting.num_workers:
            return setting.replace(num_workers=workers)
        kept = {name: getattr(setting, name) for name in ("batch_size", "pin_memory", "torch_threads")}
        return self._given.replace(
            num_workers=workers, persistent_workers=self._choices["persistent_workers"][-1], **kept
        )

    def _climb(self) -> None:
        """Double the workers for as long as that pays, which is far past the cores for data that waits."""
        counts = self._choices["num_workers"]
        start = self.base.replace(num_workers=0)
        workers = _nearest(counts, max(self.base.num_workers, min(self._cores, FIRST_WORKERS)))
        previous = math.inf
        while trial := self._look(self._with_workers(start, workers)):
            if trial.status != "ok" or trial.metrics is None:
                break
            saturated = (trial.cost.cpu_cores or 0) >= SATURATED * self._cores
            more = _nearest(counts, 2 * workers)
            if (
                self.score(trial) * GAIN > previous
                or trial.metrics.wait_fraction < FED
                or saturated
                or more <= workers
            ):
                break
            previous, workers = self.score(trial), more
        if self._best() is None:  # nothing works yet, so fall back on less and less
            for fewer in sorted({*counts[:2]}, reverse=True):
                self._look(self._with_workers(start, fewer))
            for name in ("batch_size", "multiprocessing_context"):
                self._look(self._with_workers(start, counts[0]).replace(**{name: self._choices[name][0]}))

    def _neighbours(self, best: Setting) -> Iterator[Setting]:
        """Yield the settings a step away, the likeliest gains first."""
        metrics = self.tried[best].metrics
        if metrics is None:
            return
        choices, counts, workers = self._choices, self._choices["num_workers"], best.num_workers
        if workers > 1 and len(choices["torch_threads"]) > 1:
            yield best.replace(torch_threads=_nearest(choices["torch_threads"], self._cores - workers))
        for name in (name for name in AXES if name not in STEPPED_BY_RULE):
            yield from (
                best.replace(**{name: value}) for value in _beside(choices[name], getattr(best, name))
            )
        for count in _beside(counts, workers):
            hopeless = not count and metrics.batch_s * metrics.wait_fraction >= SLOW_ALONE_S
            if not hopeless and (count < workers or metrics.wait_fraction >= FED):
                yield self._with_workers(best, count)
        if workers > 1 and 0 in counts and workers * metrics.batch_s < SLOW_ALONE_S:
            yield best.replace(num_workers=0)
        yield from (
            best.replace(torch_threads=n) for n in _beside(choices["torch_threads"], best.torch_threads)
        )
        if workers and metrics.wait_fraction >= FED:
            yield from (
                best.replace(prefetch_factor=n)
                for n in _beside(choices["prefetch_factor"], best.prefetch_factor)
            )
        if workers and metrics.start_s > RESTART_SHARE * (metrics.epoch_s or math.inf):
            yield best.replace(persistent_workers=choices["persistent_workers"][-1])

    def _drop_needless_persistence(self) -> None:
        """Offer the user's own persistence back where restarting costs next to nothing."""
        best = self._best()
        if not best or self.base.persistent_workers or not (metrics := self.tried[best].metrics):
            return
        if metrics.start_s <= RESTART_SHARE * (metrics.epoch_s or math.inf):
            self._look(best.replace(persistent_workers=self._choices["persistent_workers"][0]))


def default_choices(base: Setting, cores: int, *, pinning: bool, stepping: bool) -> dict[str, list[Any]]:
    """Return the values that each axis takes unless the user gives it. Those that change training stay."""
    threads = {1, cores, *(2**power for power in range(cores.bit_length()))} if stepping else set()
    return {name: [getattr(base, name)] for name in AXES} | {
        "num_workers": sorted({n for n in WORKERS if n <= max(64, 2 * cores)} | {cores, base.num_workers}),
        "persistent_workers": [False, True],
        "pin_memory": [False, True] if pinning else [base.pin_memory],
        "prefetch_factor": sorted({*PREFETCH, base.prefetch_factor or PREFETCH[0]}),
        "torch_threads": sorted(threads | {base.torch_threads}),
    }


def _nearest(values: Sequence[int], wanted: int) -> int:
    return min(values, key=lambda value: (abs(value - wanted), -value))


def _beside(values: Sequence[Any], value: Any) -> list[Any]:
    """Return the values either side of one in an ordered list, or all the others in an unordered one."""
    if not all(type(each) is int for each in (*values, value)):
        return [each for each in values if each != value]
    return [each for each in values if each > value][:1] + [each for each in values if each < value][-1:]
