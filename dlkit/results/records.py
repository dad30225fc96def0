"""A frame's rows as plain dicts. Results are small, so pandas would spend its time on the calls alone."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np
import pandas as pd

# One row of the results or of their summary, with None for whatever is missing.
ResultRecord = Mapping[str, Any]

R = TypeVar("R", bound=ResultRecord)


def records_of(frame: pd.DataFrame) -> list[dict[str, Any]]:
    names = list(frame.columns)
    rows = np.where(frame.isna(), np.array(None), frame.to_numpy(dtype=object))
    return [dict(zip(names, row, strict=True)) for row in rows.tolist()]


def grouped(records: Iterable[R], *names: str) -> dict[Any, list[R]]:
    """Gather records by their value in one column, or their values in several. They keep their order."""
    groups: dict[Any, list[R]] = {}
    key = itemgetter(*names)
    for record in records:
        groups.setdefault(key(record), []).append(record)
    return groups


def known(records: Iterable[ResultRecord], name: str) -> list[Any]:
    """Return a column's values, without those that are missing."""
    return [record[name] for record in records if record[name] is not None]


def medians(records: Sequence[ResultRecord], *names: str) -> dict[str, Any]:
    """Return the median of each of these columns, or None where it has no value."""
    if len(records) == 1:  # most settings have one trial, and there may be thousands of them
        return {name: records[0][name] for name in names}
    return {name: statistics.median(values) if (values := known(records, name)) else None for name in names}


def any_noted(records: Iterable[ResultRecord], mark: str) -> bool:
    return any(mark in (record["note"] or "") for record in records)
