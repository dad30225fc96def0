"""A/B comparison of anything iterable."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from torch.utils.data import BatchSampler, SequentialSampler

from dlkit.common.arguments import flag, whole
from dlkit.common.progress import progress_bar, say
from dlkit.comparison.loaders import is_loader, time_loaders
from dlkit.comparison.rounds import Candidate, time_in_rounds
from dlkit.comparison.verdicts import to_comparison
from dlkit.process import machine
from dlkit.results.comparison import COMPARISON_COLUMNS, conclusion
from dlkit.study import background

Builder = Callable[..., Iterable[Any]]


def compare(candidates: Mapping[str, Any], *, repeats: int = 10, **axes: Any) -> pd.DataFrame:
    """Time each candidate against the first. They take turns, and an interrupt returns what is measured.

    Loaders are timed as they stand, by short trials with `step` in the loop, until the answer is clear.
    Functions are timed in this process, building and draining their iterable.

    Args:
        candidates: Maps names to loaders, or to functions that take the axes and return an iterable.
        repeats: Timings of each function at each point. For loaders, the most trials of each.
        **axes: For functions, a sequence is an axis, any other value is fixed, and every combination is a
            point. For loaders: `sweep`'s `step`, `device`, `count`, `budget_s`, `stall_s` and `isolation`.

    Returns:
        One row per candidate and point. `seconds` is the median of `times`, each an epoch. `speedup` is above
        1 for a candidate faster than the baseline, and `speedup_low` to `speedup_high` is its 99% confidence
        interval; while that includes 1, `verdict` is `no difference`. Where a candidate raised, its figures
        and verdict are missing and `note` says why. For loaders, `same_output` says whether a rehearsal
        found the baseline's data. `attrs` has the machine, and any loaders and their step in words.
    """
    if not isinstance(candidates, Mapping) or not candidates:
        raise TypeError(
            "candidates must be a dict of names and loaders or functions, with the baseline first."
        )
    repeats = whole("repeats", repeats)
    if all(map(is_loader, candidates.values())):
        timed, conditions = time_loaders(candidates, repeats, axes)
        frame, same = to_comparison([({}, timed)]), {each.name: each.same_output for each in timed}
        frame.insert(
            list(frame.columns).index("note"), "same_output", frame["candidate"].map(same).astype("boolean")
        )
    elif strays := [name for name, candidate in candidates.items() if not callable(candidate)]:
        raise TypeError(
            f"Candidate {strays[0]!r} is of type {type(candidates[strays[0]]).__name__}. Pass "
            "DataLoaders only, or only functions that return an iterable, such as `lambda: loader`."
        )
    else:
        frame, conditions = _measure(candidates, _points(axes), repeats), {}
    _warn(frame)
    return _concluded(frame, conditions)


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
    _warn(frame, by_output=True)
    return _concluded(frame, {})


def _concluded(frame: pd.DataFrame, conditions: Mapping[str, Any]) -> pd.DataFrame:
    frame.attrs.update(conditions.items(), machine=machine.hardware().description)
    say(conclusion(frame))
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
    if taken := [name for name in axes if name in COMPARISON_COLUMNS]:
        raise ValueError(f"{taken[0]!r} is a column of the comparison; give that axis another name.")
    combinations = itertools.product(*(_values(name, axis) for name, axis in axes.items()))
    return [dict(zip(axes, values, strict=True)) for values in combinations]


def _measure(candidates: Mapping[str, Builder], points: list[dict[str, Any]], repeats: int) -> pd.DataFrame:
    background.end()
    groups = [
        [Candidate(name, build=partial(build, **point)) for name, build in candidates.items()]
        for point in points
    ]
    timings = len(points) * len(candidates) * (repeats + 1)
    try:
        with progress_bar(total=timings, unit="timing", leave=False, delay=1) as bar:
            for group in groups:
                time_in_rounds(group, repeats, bar.update)
    except KeyboardInterrupt:
        warnings.warn("The comparison was interrupted. These are the rows measured so far.", stacklevel=3)
    return to_comparison(list(zip(points, groups, strict=True)))


def _warn(frame: pd.DataFrame, *, by_output: bool = False) -> None:
    """One warning for each candidate that failed or gave wrong batches, however many points it did so at."""
    faulty = frame["seconds"].isna()
    if by_output:
        faulty |= ~frame["same_output"].fillna(True)
    for name, notes in frame[faulty].groupby("candidate", sort=False)["note"]:
        points = (frame["candidate"] == name).sum()
        warnings.warn(f"{name!r} failed at {len(notes)} of {points} points: {notes.iloc[0]}", stacklevel=3)
