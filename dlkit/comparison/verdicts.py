"""From candidates' times to the rows of a comparison."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from dlkit.comparison.intervals import ratio_interval
from dlkit.results.comparison import CONFIDENCE, MEASURED

FEW_PAIRS = 4  # fewer say little about their own spread


@dataclass
class Timed:
    """What is known of one candidate at one point."""

    name: str
    times: list[float] = field(default_factory=list)
    items: int | None = None
    failure: str = ""
    note: str = ""
    error: float | None = None  # the relative standard error of one time, where that is known apart


def to_comparison(points: Sequence[tuple[Mapping[str, Any], Sequence[Timed]]]) -> pd.DataFrame:
    """Judge the candidates at each point against the first of them."""
    rows = [
        {"candidate": candidate.name, **point, **_judge(candidate, group[0])}
        for point, group in points
        for candidate in group
        if candidate.times or candidate.failure
    ]
    return pd.DataFrame(rows, columns=["candidate", *points[0][0], *MEASURED]).astype(MEASURED)


def _judge(candidate: Timed, baseline: Timed) -> dict[str, Any]:
    row: dict[str, Any] = {"note": candidate.failure or candidate.note, "times": tuple(candidate.times)}
    if candidate.failure:
        return row
    row["seconds"] = statistics.median(candidate.times)
    if baseline.failure or not baseline.times:
        return row | {"note": "The baseline has no time to compare with."}
    if candidate is baseline:
        speedup, low, high, verdict = 1.0, 1.0, 1.0, "baseline"
    else:
        speedup, low, high = _speedup(candidate, baseline)
        verdict = "faster" if low > 1 else "slower" if high < 1 else "no difference"
    if candidate.items != baseline.items:
        row["note"] = f"It yields {candidate.items:,} items where the baseline yields {baseline.items:,}."
    figures = {"speedup": speedup, "speedup_low": low, "speedup_high": high}
    return row | figures | {"time_saved_pct": 100 * (1 - 1 / speedup), "verdict": verdict}


def _speedup(candidate: Timed, baseline: Timed) -> tuple[float, float, float]:
    ratios = [old / new for old, new in zip(baseline.times, candidate.times, strict=False)]
    pairs = len(ratios)  # an interrupt may have split a round
    speedup, low, high = ratio_interval(baseline.times[:pairs], candidate.times[:pairs], CONFIDENCE)
    if not (candidate.error and baseline.error):
        return speedup, low, high
    error = math.hypot(candidate.error, baseline.error) / math.sqrt(pairs)
    reach = math.exp(statistics.NormalDist().inv_cdf((1 + CONFIDENCE) / 2) * error)
    if pairs < FEW_PAIRS:
        return speedup, min(ratios) / reach, max(ratios) * reach
    return speedup, min(low, speedup / reach), max(high, speedup * reach)
