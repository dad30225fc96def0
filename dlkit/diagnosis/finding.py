"""What a check finds."""

import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field
from typing import NamedTuple

from dlkit.common.setting import Setting
from dlkit.common.words import number
from dlkit.rehearsal.names import Change
from dlkit.rehearsal.rehearsal import Offer
from dlkit.study.context import Prepare
from dlkit.timing.race import Ratio
from dlkit.watching.card import NO_HEADROOM
from dlkit.watching.whole import whole_gain

LISTED_GAIN, LISTED_BOUND = 1.15, 1.3
HIGHEST_BOUND = 100  # above this, what is left of a batch is too little to have been timed well

UNTRIED = Ratio(math.nan)
FINDING_COLUMNS = ["check", "evidence", "advice", "gain", "gain_low", "gain_high"]


class Remedy(NamedTuple):
    """What a trial runs in place of the user's loader."""

    setting: Setting
    prepare: Prepare | None = None


@dataclass(frozen=True)
class Finding:
    """A fault, or a cause of slowness. A cause counts only if it gains enough."""

    check: str
    evidence: str
    advice: str  # in words
    saves: Mapping[str, float] = field(default_factory=dict)  # the share of each stage that it may remove
    change: Change | None = None  # the remedy, where that is a changed loader
    later: bool = False  # it gains only once the dataset's own cache is full
    trial: Remedy | None = None  # stands in for a change that the user must make in their own code
    offer: Offer | None = None  # the changed loader, once it has passed and won
    is_fault: bool = False  # so it is listed whatever its remedy gains
    speedup: Ratio = UNTRIED
    alters: bool = False  # the remedy changes what training gets
    in_plan: bool = False
    title: str = ""
    own_code: str = ""  # shown in place of the offer's
    bound: float = math.nan
    loop_share: float | None = None  # of a watched loop's time, that the gain applies to

    @property
    def heading(self) -> str:
        return self.title or self.check.replace("_", " ").capitalize()

    @property
    def gain(self) -> float:
        return self.speedup.value

    @property
    def promise(self) -> float:
        """The gain if it was measured, or else the bound, or else 0."""
        return next((each for each in (self.gain, self.bound) if not math.isnan(each)), 0.0)

    @property
    def worth(self) -> str:
        """Say what the remedy would gain, if that is known."""
        if not math.isnan(self.gain):
            sentence = f"Tried on a copy, the remedy ran {number(self.gain)} times as fast"
            if whole := smaller_whole_gain(self.gain, self.loop_share):
                sentence += f", or {number(whole)} for the whole loop"
            return f"{sentence}."
        if self.bound > HIGHEST_BOUND:
            return (
                f"Not tried. It is nearly all of the time, so the bound on the gain is above {HIGHEST_BOUND}."
            )
        if self.bound >= LISTED_GAIN:
            return (
                f"Not tried. Its share of the time sets a bound: at most {number(self.bound)} times as fast."
            )
        return ""

    @property
    def code(self) -> str:
        return self.own_code or (self.offer.code.shown if self.offer else "")

    def row(self) -> dict[str, object]:
        advice = "\n\n".join(filter(None, [f"{self.advice} {self.worth}".strip(), self.code]))
        values = (self.check, self.evidence, advice, *astuple(self.speedup))
        return dict(zip(FINDING_COLUMNS, values, strict=True))


def smaller_whole_gain(gain: float, loop_share: float | None) -> float | None:
    """Return what a watched loop as a whole would gain, if that is enough less to be worth saying."""
    if loop_share is None:
        return None
    whole = whole_gain(gain, loop_share)
    return whole if whole < gain / NO_HEADROOM else None
