"""Rounds in which candidates take turns, the rule that ends them, and a speedup with its interval."""

import math
import random
import statistics
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

SURE = 0.99  # the confidence of every verdict of "faster"
LIKELY = 0.9
TRIM = 0.2  # the share of pairs set aside at each end. One hiccup of the machine then moves nothing.
PRIOR_PAIRS = 3  # what the laps say of their own noise weighs as much as this many more pairs

K = TypeVar("K")

# Stricter than a verdict, since looking after every round gives luck many chances.
BEYOND_LUCK = 0.998
WIDEST = 1.3  # a gain is known well enough once its likely interval ends within this factor of it


@dataclass(frozen=True)
class Lap:
    """One timing."""

    seconds: float
    noise: float = 0.0  # its relative standard error, if that is known apart from other laps


@dataclass(frozen=True)
class Ratio:
    """A speedup. Its interval is NaN unless it was measured."""

    value: float
    low: float = math.nan
    high: float = math.nan


def is_faster(baseline: Sequence[Lap], candidate: Sequence[Lap], bias: float = 0.0) -> bool:
    return ratio(baseline, candidate, SURE, bias).low > 1


def ratio(
    baseline: Sequence[Lap], candidate: Sequence[Lap], confidence: float = LIKELY, bias: float = 0.0
) -> Ratio:
    """Return how many times as fast `candidate` is, over the rounds that both ran.

    Laps of one round were taken back to back, so their ratio cancels the machine's drift. The interval is
    Tukey and McLaughlin's for the trimmed mean of the log ratios, which is Student's below five pairs. A few
    pairs say little about their spread, so it is pooled with the laps' own noise, as in a moderated t test.
    `bias` is the standard error of what every pair gets wrong alike, such as a projection.
    """
    pairs = list(zip(baseline, candidate, strict=False))
    logs = [math.log(old.seconds / new.seconds) for old, new in pairs]
    kept = trimmed(logs)
    winsorized = [min(max(each, kept[0]), kept[-1]) for each in logs]
    centre, freedom = statistics.fmean(kept), len(kept) - 1
    squares = statistics.pvariance(winsorized) * len(logs) / len(kept)
    if noise := statistics.median(math.hypot(old.noise, new.noise) for old, new in pairs):
        squares += PRIOR_PAIRS * noise**2 / len(logs)
        freedom += PRIOR_PAIRS
    if not freedom:
        return Ratio(_exp(centre), 0.0, math.inf)
    reach = math.hypot(
        _t_quantile(confidence, freedom) * math.sqrt(squares / freedom),
        statistics.NormalDist().inv_cdf((1 + confidence) / 2) * bias,
    )
    return Ratio(_exp(centre), _exp(centre - reach), _exp(centre + reach))


def trimmed(values: Sequence[float]) -> list[float]:
    """Sort some values, and leave out those at each end."""
    count = int(TRIM * len(values))
    return sorted(values)[count : len(values) - count]


def _exp(power: float) -> float:
    try:
        return math.exp(power)
    except OverflowError:
        return math.inf


@cache
def _t_quantile(confidence: float, freedom: int) -> float:
    """The t for which Student's distribution holds `confidence` between -t and t."""
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if _t_mass(middle, freedom) < confidence else (low, middle)
    return math.sqrt(freedom) * math.tan(low)


def _t_mass(angle: float, freedom: int) -> float:
    """The mass within t = sqrt(freedom) * tan(angle) of zero: a finite series in the angle's cosine."""
    odd, cosine = freedom % 2, math.cos(angle)
    term, series = cosine if odd else 1.0, 0.0
    for power in range(odd, freedom - 1, 2):
        series += term
        term *= cosine**2 * (power + 1) / (power + 2)
    mass = math.sin(angle) * series
    return (angle + mass) * 2 / math.pi if odd else mass


def race(
    names: Iterable[K],
    run_lap: Callable[[K], bool],
    undecided: Callable[[], Collection[K]] = tuple,
    *,
    least: int,
    most: int,
    left_s: Callable[[], float] = lambda: math.inf,
) -> None:
    """Give each candidate a lap in every round, until none is left or another round would not fit.

    Args:
        run_lap: Times a candidate and keeps the result. False takes it out of the race.
        undecided: Names those that need more laps. It is asked after `least` rounds, and after each further.
    """
    order, chance = deque(names), random.Random(0)
    running = set(order)
    for number in range(most):
        if number >= least:
            running.intersection_update(undecided())
        if not running:
            return
        # Rotation gives each candidate each place equally often; shuffling changes who follows whom.
        if number % len(order) == 0:
            chance.shuffle(order)
        order.rotate()
        before_s = left_s()
        for name in order:
            if name in running and not run_lap(name):
                running.remove(name)
        if left_s() < max(0, before_s / 2):
            return


def is_clear(baseline: Sequence[Lap], candidate: Sequence[Lap], least_gain: float) -> bool:
    """Say whether the candidate is shown to be faster, and by how much, or not to reach `least_gain`."""
    likely = ratio(baseline, candidate, LIKELY)
    if likely.high < least_gain:
        return True
    return ratio(baseline, candidate, BEYOND_LUCK).low > 1 and likely.high < WIDEST * likely.value
