"""A/B comparison of anything iterable."""

import itertools
import statistics
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from torch.utils.data import BatchSampler, SequentialSampler

from dlkit.common.arguments import flag, whole
from dlkit.common.progress import progress_bar
from dlkit.comparison.intervals import ratio_interval
from dlkit.comparison.rounds import Candidate, time_in_rounds
from dlkit.results.comparison import COLUMNS, CONFIDENCE, MEASURED

Builder = Callable[..., Iterable[Any]]


def compare(candidates: Mapping[str, Builder], *, repeats: int = 10, **axes: Any) -> pd.DataFrame:
    """Time building and draining each candidate's iterable, in this process, against the first one's.

    After a warm-up the candidates take turns in changing order. An interrupt returns what has been measured.

    Args:
        candidates: Maps a name to a function that takes the axes as keywords and returns an iterable.
        repeats: Timings of each candidate at each point.
        **axes: A sequence is an axis, and any other value is fixed. Every combination is a point.

    Returns:
        One row per candidate and point. `seconds` is the median of `times`. `speedup` is above 1 for a
        candidate faster than the baseline, and `speedup_low` to `speedup_high` is its 99% confidence
        interval; while that includes 1, `verdict` is `no difference`. Where a candidate raised, its figures
        and verdict are missing and `note` says why.
    """
    if not isinstance(candidates, Mapping) or not candidates:
        raise TypeError("candidates must be a dict of names and functions, with the baseline first.")
    for name, candidate in candidates.items():
        if not callable(candidate):
            raise TypeError(
                f"Candidate {name!r} is of type {type(candidate).__name__}. Pass a function that returns the "
                "iterable, such as `lambda: loader`."
            )
    frame = _measure(candidates, _points(axes), whole("repeats", repeats))
    _warn(frame)
    return frame


def compare_samplers(
    candidate: Builder | Sequence[Builder],
    baseline: Builder = BatchSampler,
    *,
    data_size: int = 99_999,
    batch_sizes: Sequence[int] = (4, 8, 64, 640, 6400, 64000),
    drop_last: Sequence[bool] = (True, False),
    repeats: int = 10,
) -> pd.DataFrame:
    """`compare` for batch samplers, which are called as `BatchSampler(sampler, batch_size, drop_last)` is.

    `candidate` is one class or a list of them. Each batches the indices below `data_size` in order, and
    the added column `same_output` says whether it gave the baseline's batches.
    """
    indices = SequentialSampler(range(whole("data_size", data_size)))
    points = _points(
        {
            "batch_size": [whole("batch_sizes", size) for size in _values("batch_sizes", batch_sizes)],
            "drop_last": [flag("drop_last", drop) for drop in _values("drop_last", drop_last)],
        }
    )
    samplers: dict[str, Builder] = {}
    for sampler in (baseline, *(candidate if isinstance(candidate, Sequence) else [candidate])):
        if not callable(sampler):
            raise TypeError(f"Pass a batch sampler's class, not an object of type {type(sampler).__name__}.")
        name = getattr(sampler, "__name__", "sampler")
        name = f"{name} ({len(samplers) + 1})" if name in samplers else name
        samplers[name] = partial(_build_sampler, sampler, indices)
    frame = _measure(samplers, points, whole("repeats", repeats))
    same = pd.Series(pd.NA, index=frame.index, dtype="boolean")
    with suppress(KeyboardInterrupt):
        for _, rows in frame.dropna(subset="speedup").groupby(["batch_size", "drop_last"]):
            point = {
                "batch_size": int(rows["batch_size"].iloc[0]),
                "drop_last": bool(rows["drop_last"].iloc[0]),
            }
            outputs = [_batches(samplers[name](**point)) for name in rows["candidate"]]
            same[rows.index] = [output == outputs[0] for output in outputs]
    frame.insert(list(frame.columns).index("note"), "same_output", same)
    frame.loc[~same.fillna(True), "note"] = "Its batches differ from the baseline's."
    _warn(frame)
    return frame


def _build_sampler(
    sampler: Builder, indices: Iterable[int], batch_size: int, drop_last: bool
) -> Iterable[Any]:
    return sampler(indices, batch_size, drop_last)


def _batches(sampler: Iterable[Any]) -> list[Any]:
    # Collected before they are read, as a loader with workers does, so refilling one list shows as wrong.
    collected = list(sampler)
    plain = [batch.tolist() if hasattr(batch, "tolist") else batch for batch in collected]
    return [list(batch) if isinstance(batch, Iterable) else batch for batch in plain]


def _values(name: str, axis: Any) -> list[Any]:
    if isinstance(axis, np.ndarray | pd.Series | pd.Index) and axis.ndim == 1:
        axis = axis.tolist()
    values = list(axis) if isinstance(axis, Sequence | set) and not isinstance(axis, str | bytes) else [axis]
    if not values:
        raise ValueError(f"{name} is empty; give it at least one value.")
    return values


def _points(axes: Mapping[str, Any]) -> list[dict[str, Any]]:
    if taken := [name for name in axes if name in COLUMNS]:
        raise ValueError(f"{taken[0]!r} is a column of the comparison; give that axis another name.")
    combinations = itertools.product(*(_values(name, axis) for name, axis in axes.items()))
    return [dict(zip(axes, values, strict=True)) for values in combinations]


def _measure(candidates: Mapping[str, Builder], points: list[dict[str, Any]], repeats: int) -> pd.DataFrame:
    groups = [
        [Candidate(name, partial(build, **point)) for name, build in candidates.items()] for point in points
    ]
    rounds = itertools.chain.from_iterable(time_in_rounds(group, repeats) for group in groups)
    try:
        with progress_bar(total=len(points) * (repeats + 1), unit="round", leave=False, delay=1) as bar:
            for _ in rounds:
                bar.update()
    except KeyboardInterrupt:
        warnings.warn("The comparison was interrupted. These are the rows measured so far.", stacklevel=3)
    rows = [
        {"candidate": candidate.name, **point, **_judge(candidate, group[0])}
        for point, group in zip(points, groups, strict=True)
        for candidate in group
        if candidate.times or candidate.failure
    ]
    return pd.DataFrame(rows, columns=["candidate", *points[0], *MEASURED]).astype(MEASURED)


def _judge(candidate: Candidate, baseline: Candidate) -> dict[str, Any]:
    row: dict[str, Any] = {"note": candidate.failure, "times": tuple(candidate.times)}
    if candidate.failure:
        return row
    row["seconds"] = statistics.median(candidate.times)
    if baseline.failure or not baseline.times:
        return row | {"note": "The baseline has no time to compare with."}
    if candidate is baseline:
        speedup, low, high, verdict = 1.0, 1.0, 1.0, "baseline"
    else:
        pairs = min(len(baseline.times), len(candidate.times))  # an interrupt may have split a round
        speedup, low, high = ratio_interval(baseline.times[:pairs], candidate.times[:pairs], CONFIDENCE)
        verdict = "faster" if low > 1 else "slower" if high < 1 else "no difference"
    if candidate.items != baseline.items:
        row["note"] = f"It yields {candidate.items:,} items where the baseline yields {baseline.items:,}."
    figures = {"speedup": speedup, "speedup_low": low, "speedup_high": high}
    return row | figures | {"time_saved_pct": 100 * (1 - 1 / speedup), "verdict": verdict}


def _warn(frame: pd.DataFrame) -> None:
    """One warning for each candidate that failed or gave wrong batches, however many points it did so at."""
    faulty = frame["seconds"].isna()
    if "same_output" in frame:
        faulty |= ~frame["same_output"].fillna(True)
    for name, notes in frame[faulty].groupby("candidate", sort=False)["note"]:
        points = (frame["candidate"] == name).sum()
        warnings.warn(f"{name!r} failed at {len(notes)} of {points} points: {notes.iloc[0]}", stacklevel=3)
