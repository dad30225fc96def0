"""From the finalists' interleaved times to a verdict. These are pure functions."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

from dlkit.common.setting import Setting
from dlkit.comparison.intervals import ratio_interval

CONFIDENCE = 0.9
SAME = 1.02  # settings this close count as tied, however steady their times
TIED = 1.04  # and so do those this close that cannot be told apart
NO_SLOWER = 0.99
NOISY = 1.15  # a gain this large that cannot be ruled out is worth another look
LONE_DOUBT = 1.25  # the spread that is assumed where only one pair of trials fitted the budget

Times = Mapping[Setting, Sequence[float]]


@dataclass(frozen=True)
class Speedup:
    """How many times as fast one setting is as another, with its interval."""

    ratio: float
    low: float
    high: float


@dataclass(frozen=True)
class Decision:
    """The advised setting and why: `faster`, `cheaper`, `keep`, `noisy`, or `rescue` from a failing one."""

    setting: Setting
    verdict: str
    speedup: Speedup
    rival: Speedup | None = None  # of the best challenger, where the base is kept


def speedup(baseline: Sequence[float], candidate: Sequence[float]) -> Speedup:
    """Compare times round by round."""
    pairs = min(len(baseline), len(candidate))
    if pairs == 1:
        ratio = baseline[0] / candidate[0]
        return Speedup(ratio, ratio / LONE_DOUBT, ratio * LONE_DOUBT)
    return Speedup(*ratio_interval(baseline[:pairs], candidate[:pairs], CONFIDENCE))


def beaten(times: Times) -> set[Setting]:
    """Return the settings that are clearly slower than the fastest."""
    fastest = times[min(times, key=lambda setting: geometric_mean(times[setting]))]
    return {setting for setting, own in times.items() if speedup(own, fastest).low > SAME}


def decide(times: Times, base: Setting, expense: Callable[[Setting], Any]) -> Decision:
    """Choose the cheapest of the settings that tie for fastest, if it is no worse than the base."""
    fastest = min(times, key=lambda setting: geometric_mean(times[setting]))
    behind = {setting: speedup(own, times[fastest]) for setting, own in times.items()}
    tied = sorted(
        (s for s, gap in behind.items() if gap.ratio <= (TIED if gap.low <= 1 else SAME)), key=expense
    )
    if base not in times:
        return Decision(tied[0], "rescue", Speedup(math.nan, math.nan, math.nan))
    gains = {setting: speedup(times[base], own) for setting, own in times.items() if setting != base}
    for setting in tied:
        if setting == base:
            break
        gain = gains[setting]
        if gain.low > 1 and gain.ratio > SAME:
            return Decision(setting, "faster", gain)
        if expense(setting)[:2] < expense(base)[:2] and gain.ratio >= NO_SLOWER and gain.high >= 1:
            return Decision(setting, "cheaper", gain)
    rival = max(gains.values(), key=lambda gain: gain.ratio, default=None)
    noisy = rival is not None and (base not in tied or rival.high > NOISY)
    return Decision(base, "noisy" if noisy else "keep", Speedup(1.0, 1.0, 1.0), rival)


def is_settled(times: Times, decision: Decision) -> bool:
    """Say whether more rounds are unlikely to change the decision by more than a tie."""
    others = (own for setting, own in times.items() if setting != decision.setting)
    chosen = times[decision.setting]
    return decision.verdict != "noisy" and all(speedup(chosen, own).high < TIED for own in others)
