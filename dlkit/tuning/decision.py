"""From the finalists' interleaved times to a verdict. These are pure functions."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dlkit.common.setting import Setting
from dlkit.comparison.intervals import ratio_interval

CONFIDENCE = 0.9
LOOKS = (3, 6, 9, 12)  # the rounds after which a run may stop, fixed so that stopping cannot buy a verdict
FALSE_GAIN = 0.05  # the accepted chance of calling an equal setting faster, over all looks and challengers
SAME = 1.02  # settings this close count as tied, however steady their times
TIED = 1.04  # and so do those this close that cannot be told apart
MARGIN = 1.05  # a cheaper setting must be shown to be no slower than this
NOISY = 1.15  # a gain this large that cannot be ruled out is worth another look
# A gain this large in one round, or its square root over several, needs only the model's agreement.
PLAIN_GAIN, PREDICTED_GAIN = 1.5, 1.2
ROUGH = 0.15  # an epoch or a gain whose standard error is above this is worth a second look
PROVABLE = 2.5  # standard errors that a gain must be on course for at the last look, to be worth more rounds

Times = Mapping[Setting, Sequence[float]]


@dataclass(frozen=True)
class Speedup:
    """How many times as fast one setting is as another. The interval is NaN unless it was measured."""

    ratio: float
    low: float = math.nan
    high: float = math.nan


@dataclass(frozen=True)
class Decision:
    """The advised setting, and why.

    The verdict is `faster`, `cheaper`, `keep`, `noisy`, `asked` for a setting that the arguments fixed, or
    `rescue` from one that fails.
    """

    setting: Setting
    verdict: str
    speedup: Speedup
    rival: Speedup | None = None  # of the best challenger, where the user's setting is kept


def speedup(baseline: Sequence[float], candidate: Sequence[float], confidence: float = CONFIDENCE) -> Speedup:
    """Compare times round by round."""
    pairs = min(len(baseline), len(candidate))
    if pairs == 1:
        return Speedup(baseline[0] / candidate[0])
    return Speedup(*ratio_interval(baseline[:pairs], candidate[:pairs], confidence))


def beaten(times: Times) -> set[Setting]:
    """Return the settings that are clearly slower than some other."""
    return {s for s, own in times.items() if any(speedup(own, other).low > SAME for other in times.values())}


def decide(
    times: Times,
    own: Setting,
    expense: Callable[[Setting], Any],
    predict: Callable[[Setting], float],
    *,
    may_keep: bool = True,
) -> Decision:
    """Choose the cheapest of the fastest settings that are shown to be no worse than the user's own."""
    others = {setting: each for setting, each in times.items() if setting != own}
    if own not in times:
        return Decision(_cheapest_tied(others, expense), "rescue", Speedup(math.nan))
    gains = {setting: speedup(times[own], each) for setting, each in others.items()}
    looks = len(LOOKS) if len(times[own]) >= LOOKS[0] else 1
    strict = 1 - 2 * FALSE_GAIN / (max(1, len(others)) * looks)

    def is_faster(setting: Setting) -> bool:
        least = min(old / new for old, new in zip(times[own], times[setting], strict=False))
        rounds, gain = min(len(times[own]), len(times[setting])), gains[setting]
        plain = least ** min(2, rounds) > PLAIN_GAIN or (gain.low > 1 and gain.ratio**2 > PLAIN_GAIN)
        if plain and predict(own) > PREDICTED_GAIN * predict(setting):
            return True
        return gain.ratio > TIED and speedup(times[own], times[setting], strict).low > 1

    if proven := {setting: each for setting, each in others.items() if is_faster(setting)}:
        chosen = _cheapest_tied(proven, expense)
        return Decision(chosen, "faster", gains[chosen])
    if others and not may_keep:
        chosen = _cheapest_tied(others, expense)
        return Decision(chosen, "asked", gains[chosen])
    cheaper = [s for s in others if expense(s)[:2] < expense(own)[:2] and gains[s].ratio * SAME >= 1]
    if safe := [setting for setting in cheaper if gains[setting].low * MARGIN > 1]:
        chosen = min(safe, key=expense)
        return Decision(chosen, "cheaper", gains[chosen])
    rival = max(gains.values(), key=lambda gain: gain.ratio, default=None)
    noisy = any(gain.ratio > TIED or gain.high > NOISY for gain in gains.values())
    return Decision(own, "noisy" if noisy else "keep", Speedup(1.0), rival)


def is_clear(times: Times, decision: Decision, own: Setting, predict: Callable[[Setting], float]) -> bool:
    """Say whether more rounds are unlikely to change the answer or its gain by much."""
    chosen = times[decision.setting]
    for setting, other in times.items():
        gain, spread = speedup(chosen, other), _spread(chosen, other)
        if gain.ratio > TIED and math.log(gain.ratio) > PROVABLE * spread / math.sqrt(LOOKS[-1]):
            return False
        if gain.high > NOISY and predict(decision.setting) > PREDICTED_GAIN * predict(setting):
            return False
    spread = max(_spread(chosen, each) for each in (times.get(own, chosen), [1.0] * len(chosen)))
    return len(chosen) >= LOOKS[1] or spread <= ROUGH * math.sqrt(len(chosen))


def _spread(one: Sequence[float], two: Sequence[float]) -> float:
    """Return the standard deviation of the logarithm of the ratio, from round to round."""
    logs = [math.log(a / b) for a, b in zip(one, two, strict=False)]
    return statistics.stdev(logs) if len(logs) > 1 else 0.0


def _cheapest_tied(times: Times, expense: Callable[[Setting], Any]) -> Setting:
    def lag(setting: Setting) -> Speedup:
        return max((speedup(times[setting], other) for other in times.values()), key=lambda gap: gap.ratio)

    lags = {setting: lag(setting) for setting in times}
    least = min(gap.ratio for gap in lags.values())
    tied = [s for s, gap in lags.items() if gap.ratio <= max(least, SAME if gap.low > 1 else TIED)]
    return min(tied, key=expense)
