"""What to try next, as a pure function of the trials so far."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from dlkit.common.setting import Setting
from dlkit.timing.metrics import Metrics
from dlkit.timing.window import WindowLimits
from dlkit.tuning.choices import expense
from dlkit.tuning.decision import ADVISED_GAIN, EQUAL_RATIO
from dlkit.tuning.model import Model

CONTENDING_RATIO = 1.15  # a noisy trial this near the best may yet be the best
MODEL_ERROR_RATIO = 1.5  # the model may be this wrong about a kind of setting that has had no trial
WAITING_SHARE = 0.05  # a loop that waits for more than this share of its time may want more workers
RECEIVING_RATIO = 1.5  # times the probe's figure is spent on receiving a batch, which no worker can save
BUSY_CORES_SHARE = 0.85  # above this, more workers would only wait for a core
FINALISTS = 3
SLOW_ROUND_S = 0.3  # one round of batches makes a window, where it takes this long
STARVED_BUSY_SHARE = 0.07  # a loop that is busy for less of its time has no backlog to let pass
WINDOW = WindowLimits(min_s=0.3, max_s=0.45)
OVERHEAD_S, CHECK_S = 0.1, 0.5  # what a trial takes besides its batches, and a data check
UNMODELLED = ("pin_memory", "batch_size", "in_order", "multiprocessing_context")


@dataclass(frozen=True)
class Tried:
    """What the planner knows of a trial. One that failed has no metrics."""

    setting: Setting
    metrics: Metrics | None
    cpu_cores: float = 0.0
    error: float = 0.0  # the relative standard error of its rate


class Planner:
    """Ranks candidates by the model, each corrected by the trial that is most like it."""

    def __init__(
        self, model: Model, own: Setting, candidates: Sequence[Setting], results: Sequence[Tried]
    ) -> None:
        self._failed = {each.setting for each in results if each.metrics is None}
        self._tried = {each.setting: each for each in reversed(results) if each.setting not in self._failed}
        found = {setting: each.metrics for setting, each in self._tried.items() if each.metrics}
        self.model, self.own = model.refit(found.items()), own
        self.expense = partial(expense, own)
        self.measured = {setting: self.model.measured(setting, each) for setting, each in found.items()}
        self._predicted = {s: self.model.predict(s) for s in (*candidates, *found)}
        self._candidates = list(filter(self._may_work, candidates))

    @cached_property
    def beliefs(self) -> dict[Setting, float]:
        """The seconds that each candidate is now expected to take."""
        return {setting: self.belief(setting) for setting in self._candidates}

    def belief(self, setting: Setting) -> float:
        if setting in self.measured:
            return self.measured[setting]
        predicted = self._predicted.get(setting) or self.model.predict(setting)
        if not (alike := [each for each in self.measured if _kind(each) == _kind(setting)]):
            return predicted
        nearest = min(alike, key=lambda each: _distance(each, setting))
        start_s, own_start_s = (self.model.restart_s(each) for each in (nearest, setting))
        surprise = max(self.measured[nearest] - start_s, 1e-12) / (self._predicted[nearest] - start_s)
        return own_start_s + (predicted - own_start_s) * surprise

    def cheapest_fast(self, seconds: dict[Setting, float]) -> Setting | None:
        lowest = min(seconds.values(), default=math.inf)
        return min((s for s in seconds if seconds[s] <= EQUAL_RATIO * lowest), key=self.expense, default=None)

    def ask(self, most_s: float) -> Setting | None:
        """Return an untried setting that may be faster than the best so far, or as fast and cheaper."""
        open_ = [s for s in self._candidates if s not in self.measured and self.first_trial_s(s) <= most_s]
        return next((setting for setting in self._ideas(open_) if setting in open_), None)

    def finalists(self) -> list[Setting]:
        """Return the tried candidates that may be the answer, other than the user's own setting."""
        tried = {s: self.measured[s] for s in self._candidates if s in self.measured}
        ranked = sorted(tried, key=tried.__getitem__)
        if not ranked:
            return []
        lowest, error = tried[ranked[0]], self._tried[ranked[0]].error
        close = [
            s
            for s in ranked
            if tried[s]
            <= lowest * min(CONTENDING_RATIO, EQUAL_RATIO + math.hypot(error, self._tried[s].error))
        ]
        others = [setting for setting in close if setting != self.own]
        others = others or [s for s in ranked if s != self.own and tried[s] <= CONTENDING_RATIO * lowest][:1]

        def is_needless(setting: Setting) -> bool:
            return any(
                self.expense(s) < self.expense(setting) and tried[s] <= EQUAL_RATIO * tried[setting]
                for s in others
            )

        kept = [setting for setting in others if not is_needless(setting)][:FINALISTS]
        # One trial may be unlucky, so a near miss is raced too if the model puts it far ahead of the rest.
        favourite = min(ranked, key=self._predicted.__getitem__)
        rest_s = min((self._predicted[s] for s in kept), default=0.0)
        is_near = tried[favourite] <= CONTENDING_RATIO * lowest
        if favourite != self.own and is_near and CONTENDING_RATIO * self._predicted[favourite] < rest_s:
            return [*kept[: FINALISTS - 1], favourite]
        return kept

    def trial_s(self, setting: Setting) -> float:
        """Return about how long a trial takes."""
        if (tried := self._tried.get(setting)) and tried.metrics:
            return tried.metrics.total_s + OVERHEAD_S
        model, batch_s = self.model, self.model.batch_s(setting)
        warm_up = (
            min(setting.backlog, 2 * setting.round_size) if model.costs.stall_length_s else setting.backlog
        )
        batches = min(
            self.most_batches(setting) or warm_up + 2 * setting.round_size, model.batches(setting) or math.inf
        )
        running_s = max(batches * batch_s, model.load_s(setting)) + WINDOW.max_s
        return model.start_s(setting) + model.costs.opening_s + running_s + OVERHEAD_S

    def most_batches(self, setting: Setting) -> int | None:
        """Return the batches that make a trial where they are slow: the warm-up, and one round."""
        model, size = self.model, setting.round_size
        starved = model.pipeline(setting).loop.seconds < STARVED_BUSY_SHARE * model.batch_s(setting)
        batches = (size if starved else max(size, setting.backlog)) + size
        fits = batches + setting.backlog <= (model.batches(setting) or math.inf)
        return batches if fits and model.load_s(setting) > SLOW_ROUND_S else None

    def first_trial_s(self, setting: Setting) -> float:
        """Return `trial_s` with the data check that comes with a new worker count."""
        checked = (
            setting if self.model.costs.stream else setting.replace(num_workers=min(2, setting.num_workers))
        )
        check_s = self.model.start_s(checked) + self.model.costs.opening_s + CHECK_S
        return self.trial_s(setting) + (check_s if setting.num_workers else 0.0)

    def _ideas(self, open_: list[Setting]) -> Iterator[Setting | None]:
        tried = {s: self.measured[s] for s in self._candidates if s in self.measured}
        best, lowest = self.cheapest_fast(tried), min(tried.values(), default=math.inf)
        faster = {s: self.beliefs[s] for s in open_ if ADVISED_GAIN * self.beliefs[s] < lowest}
        yield self.cheapest_fast(faster)
        if best is None:
            return
        yield self._with_more_workers(best)
        # Where a trial fell far short of the model, a limit may be the cause, which fewer workers also reach.
        predicted = self._predicted[best]
        least = min(self._predicted[s] for s in self._candidates if _kind(s) == _kind(best))
        reach = EQUAL_RATIO * (lowest if lowest > CONTENDING_RATIO * predicted else least)
        cheaper = [
            s for s in open_ if self.expense(s)[:2] < self.expense(best)[:2] and self._predicted[s] <= reach
        ]
        yield min(
            (s for s in cheaper if self._may_tie(s, EQUAL_RATIO * lowest)), key=self.expense, default=None
        )
        kinds = {_kind(setting) for setting in self.measured}
        alone = {s: self._predicted[s] for s in open_ if not s.num_workers and _kind(s) not in kinds}
        if (
            all(s.num_workers for s in self.measured)
            and min(alone.values(), default=math.inf) < MODEL_ERROR_RATIO * lowest
        ):
            yield self.cheapest_fast(alone)
        for name in UNMODELLED:
            for value in dict.fromkeys(getattr(setting, name) for setting in open_):
                if _kind(flipped := best.replace(**{name: value})) not in kinds:
                    yield flipped

    def _with_more_workers(self, best: Setting) -> Setting | None:
        """If the loop still waits, cores are free and no more were tried, return enough workers for it."""
        result = self._tried[best]
        if not result.metrics or result.cpu_cores > BUSY_CORES_SHARE * self.model.cores:
            return None
        if self.model.floor_s and self.measured[best] < CONTENDING_RATIO * self._predicted[best]:
            return None  # it has reached the limit that the probe met
        waiting = (
            result.metrics.wait_fraction
            - RECEIVING_RATIO * self.model.costs.receive_s / result.metrics.batch_s
        )
        more = [
            s
            for s in self._candidates
            if s.num_workers > best.num_workers > 0 and s == best.replace(num_workers=s.num_workers)
        ]
        if waiting < WAITING_SHARE or any(
            s.num_workers > best.num_workers and _kind(s) == _kind(best) for s in self.measured
        ):
            return None
        enough = best.num_workers / max(0.25, 1 - waiting)
        return min(more, key=lambda s: (s.num_workers < enough, abs(s.num_workers - enough)), default=None)

    def _may_tie(self, setting: Setting, reach: float) -> bool:
        """Rule out a setting if one of its kind with at least its workers and prefetch was too slow."""
        return not any(
            _kind(each) == _kind(setting)
            and each.num_workers >= setting.num_workers
            and each.backlog >= setting.backlog
            and min(seconds, seconds * self._predicted[setting] / self._predicted[each]) > reach
            for each, seconds in self.measured.items()
        )

    def _may_work(self, setting: Setting) -> bool:
        """After a failure, go at most halfway from the most workers that worked to the number that failed."""
        worked = max((each.num_workers for each in self.measured), default=0)
        for failed in self._failed:
            backlog = min(failed.backlog, failed.backlog * setting.num_workers / failed.round_size)
            alike = setting.loads_at_least_as(failed) and setting.backlog >= backlog
            below = worked if worked < failed.num_workers else 0
            halfway = (failed.num_workers + below) / 2
            if alike and (setting.num_workers > halfway or not failed.num_workers):
                return False
        return True


def _kind(setting: Setting) -> tuple[object, ...]:
    """Return what must be the same for one setting's trial to correct another's prediction."""
    return bool(setting.num_workers), setting.torch_threads, *(getattr(setting, name) for name in UNMODELLED)


def _distance(one: Setting, two: Setting) -> tuple[float, ...]:
    workers = abs(math.log(one.round_size / two.round_size))
    return workers, one.persistent_workers != two.persistent_workers, abs(one.backlog - two.backlog)
