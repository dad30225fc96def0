"""From the finalists' interleaved times to a verdict. These are pure functions."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dlkit.common.setting import Setting
from dlkit.timing.race import Lap, Ratio, is_clear, is_faster, ratio

EQUAL_RATIO = 1.02  # settings this close count as tied, however steady their times
ADVISED_GAIN = 1.04  # a smaller one is not advised, nor worth a trial
MOST_LOSS = 1.05  # a cheaper setting must be shown to be no slower than this
WORTH_A_ROUND = 1.1  # a gain that is looked into until it is shown or ruled out

Laps = Mapping[Setting, Sequence[Lap]]


@dataclass(frozen=True)
class Decision:
    """The advised setting, and why.

    The verdict is `faster`, `cheaper`, `keep`, `noisy`, `asked` for a setting that the arguments fixed, or
    `rescue` from one that fails.
    """

    setting: Setting
    verdict: str
    speedup: Ratio
    rival: Ratio | None = None  # of the best challenger, where the user's setting is kept


def decide(laps: Laps, own: Setting, expense: Callable[[Setting], Any], *, may_keep: bool = True) -> Decision:
    """Choose the cheapest of the fastest settings that are shown to be no worse than the user's own."""
    others = {setting: each for setting, each in laps.items() if setting != own}
    if own not in laps:
        return Decision(_cheapest_tied(others, expense), "rescue", Ratio(math.nan))
    gains = {setting: ratio(laps[own], each) for setting, each in others.items()}
    if proven := {
        s: each for s, each in others.items() if gains[s].value > ADVISED_GAIN and is_faster(laps[own], each)
    }:
        chosen = _cheapest_tied(proven, expense)
        return Decision(chosen, "faster", gains[chosen])
    if others and not may_keep:
        chosen = _cheapest_tied(others, expense)
        return Decision(chosen, "asked", gains[chosen])
    cheaper = [s for s in others if expense(s)[:2] < expense(own)[:2] and gains[s].value * EQUAL_RATIO >= 1]
    if safe := [setting for setting in cheaper if gains[setting].low * MOST_LOSS > 1]:
        chosen = min(safe, key=expense)
        return Decision(chosen, "cheaper", gains[chosen])
    rival = max(gains.values(), key=lambda gain: gain.value, default=None)
    noisy = any(gain.high > WORTH_A_ROUND for gain in gains.values())
    return Decision(own, "noisy" if noisy else "keep", Ratio(1.0), rival)


def undecided(laps: Laps, chosen: Setting, own: Setting) -> set[Setting]:
    """Return the settings whose further trials may change the answer, or its gain by much."""
    rivals = {s for s in laps if s != chosen and not is_clear(laps[chosen], laps[s], WORTH_A_ROUND)}
    gain_is_known = chosen == own or own not in laps or is_clear(laps[own], laps[chosen], WORTH_A_ROUND)
    if gain_is_known and not rivals:
        return set()
    return {own, chosen, *rivals}


def _cheapest_tied(laps: Laps, expense: Callable[[Setting], Any]) -> Setting:
    def lag(setting: Setting) -> Ratio:
        return max((ratio(laps[setting], other) for other in laps.values()), key=lambda gap: gap.value)

    lags = {setting: lag(setting) for setting in laps}
    least = min(gap.value for gap in lags.values())
    tied = [
        s for s, gap in lags.items() if gap.value <= max(least, EQUAL_RATIO if gap.low > 1 else ADVISED_GAIN)
    ]
    return min(tied, key=expense)
