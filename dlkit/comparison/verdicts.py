"""From candidates' times to the rows of a comparison."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from dlkit.results.comparison import MEASURED
from dlkit.timing.race import SURE, Lap, Ratio, ratio


@dataclass
class Timed:
    """What is known of one candidate at one point."""

    name: str
    laps: list[Lap] = field(default_factory=list)
    items: int | None = None
    failure: str = ""
    note: str = ""
    bias: float = 0.0  # the relative standard error that all its laps share
    comparable: bool = True  # with the baseline; if not, the note says why
    same_output: bool | None = None


def to_comparison(points: Sequence[tuple[Mapping[str, Any], Sequence[Timed]]]) -> pd.DataFrame:
    """Judge the candidates at each point against the first of them."""
    rows = [
        {"candidate": candidate.name, **point, **_judge(candidate, group[0])}
        for point, group in points
        for candidate in group
        if candidate.laps or candidate.failure
    ]
    return pd.DataFrame(rows, columns=["candidate", *points[0][0], *MEASURED]).astype(MEASURED)


def _judge(candidate: Timed, baseline: Timed) -> dict[str, Any]:
    times = tuple(lap.seconds for lap in candidate.laps)
    row: dict[str, Any] = {"note": candidate.failure or candidate.note, "times": times}
    if candidate.failure:
        return row
    row["seconds"] = statistics.median(times)
    if baseline.failure or not baseline.laps:
        return row | {"note": "The baseline has no time to compare with."}
    if not candidate.comparable:
        return row
    if candidate is baseline:
        gain, verdict = Ratio(1.0, 1.0, 1.0), "baseline"
    else:
        gain = ratio(baseline.laps, candidate.laps, SURE, math.hypot(baseline.bias, candidate.bias))
        verdict = "faster" if gain.low > 1 else "slower" if gain.high < 1 else "no difference"
    if candidate.items != baseline.items:
        row["note"] = f"It yields {candidate.items:,} items where the baseline yields {baseline.items:,}."
    figures = {"speedup": gain.value, "speedup_low": gain.low, "speedup_high": gain.high}
    return row | figures | {"time_saved_pct": 100 * (1 - 1 / gain.value), "verdict": verdict}
