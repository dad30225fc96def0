"""A frame's rows as plain dicts. Results are small, so pandas would spend its time on the calls alone."""

import statistics
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import pandas as pd

# One row of the results or of their summary, with None for whatever is missing.
ResultRecord = Mapping[str, Any]

R = TypeVar("R", bound=ResultRecord)


def records_of(frame: pd.DataFrame) -> list[dict[str, Any]]:
    rows = frame.to_numpy(dtype=object)
    rows[pd.isna(rows)] = None
    names = list(frame.columns)
    return [dict(zip(names, row, strict=True)) for row in rows.tolist()]


def grouped(records: Iterable[R], *names: str) -> dict[tuple[Any, ...], list[R]]:
    """Gather the records that are alike in these columns, in the order that they come."""
    groups: dict[tuple[Any, ...], list[R]] = {}
    for record in records:
        groups.setdefault(tuple(record[name] for name in names), []).append(record)
    return groups


def known(records: Iterable[ResultRecord], name: str) -> list[Any]:
    """Return a column's values, without those that are missing."""
    return [record[name] for record in records if record[name] is not None]


def median(values: list[float]) -> float | None:
    return statistics.median(values) if values else None


def any_noted(records: Iterable[ResultRecord], mark: str) -> bool:
    return any(mark in note for note in known(records, "note"))
