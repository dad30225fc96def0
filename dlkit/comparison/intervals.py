"""A confidence interval for a speedup, from times taken in pairs."""

import math
import statistics
from collections.abc import Sequence
from functools import cache

# The share of pairs set aside at each end. One hiccup of the machine then moves nothing.
TRIM = 0.2


def ratio_interval(
    baseline: Sequence[float], candidate: Sequence[float], confidence: float
) -> tuple[float, float, float]:
    """Return how many times as fast `candidate` is, and the low and high ends of the interval.

    Times at the same position were taken back to back, so their ratio cancels the machine's drift. The
    interval is Tukey and McLaughlin's for the trimmed mean of the log ratios, which is Student's below five
    pairs. One pair gives 0 to infinity.
    """
    if len(baseline) != len(candidate) or len(baseline) == 0:
        raise ValueError(f"Times must come in pairs, but there are {len(baseline)} and {len(candidate)}.")
    if not 0 < confidence < 1:
        raise ValueError(f"confidence={confidence!r} is not between 0 and 1; pass a share such as 0.95.")
    if unusable := [time for time in (*baseline, *candidate) if not 0 < time < math.inf]:
        raise ValueError(f"Times must be positive and finite, but one is {unusable[0]}.")
    logs = sorted(math.log(old / new) for old, new in zip(baseline, candidate, strict=True))
    if len(logs) == 1:
        return baseline[0] / candidate[0], 0.0, math.inf
    trimmed = int(TRIM * len(logs))
    kept = logs[trimmed : len(logs) - trimmed]
    winsorized = [kept[0]] * trimmed + kept + [kept[-1]] * trimmed
    error = math.sqrt(statistics.variance(winsorized) * (len(logs) - 1) / (len(kept) * (len(kept) - 1)))
    centre, reach = statistics.fmean(kept), _t_quantile(confidence, len(kept) - 1) * error
    return _exp(centre), _exp(centre - reach), _exp(centre + reach)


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
