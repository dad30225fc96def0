"""The columns of the results frame, and the one way to build it."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from dlkit.common.notes import BAD_DATA_MARK
from dlkit.common.scrubbing import scrubbed
from dlkit.common.setting import OPTIONS

# Rows that differ in one of these were measured under other conditions, and are never pooled.
CONTEXT = ("dataset", "machine", "device", "step", "ranks")

SETTING = {name: option.dtype for name, option in OPTIONS.items()}

DTYPES = {
    "dataset": "string",
    "machine": "string",
    "run": "string",  # ISO 8601 in UTC, such as 2026-01-31T09:30:00Z
    "repeat": "int64",
    **SETTING,
    "status": "string",
    "note": "string",  # empty where there is nothing to say
    "samples_per_s": "float64",
    "batch_s": "float64",
    "first_batch_s": "float64",
    "epoch_s": "float64",
    "samples": "int64",
    "batches": "int64",
    "total_s": "float64",
    "wait_p95_s": "float64",
    "wait_fraction": "float64",
    "cpu_cores": "float64",
    "memory_mb": "float64",
    "device": "string",
    "step": "string",  # "none", a function's name, or a stand-in such as "0.01 s"
    "isolation": "string",
    "torch_version": "string",
    "samples_per_s_error": "float64",
    "ranks": "int64",
}

# The columns that format 2 added, with their values in older results.
FORMAT_1_DEFAULTS = {"samples_per_s_error": math.nan, "ranks": 1}

STATUSES = ("ok", "skipped", "error", "crashed", "timeout", "wrong_data")

# The figures that describe a setting, not the trial that measured it.
MEASURES = (
    "samples_per_s",
    "batch_s",
    "first_batch_s",
    "epoch_s",
    "wait_p95_s",
    "wait_fraction",
    "cpu_cores",
    "memory_mb",
)


def to_frame(rows: Iterable[Mapping[str, Any]] = ()) -> pd.DataFrame:
    """Build a results frame, with the same columns and dtypes whatever the rows hold."""
    return pd.DataFrame([FORMAT_1_DEFAULTS | dict(row) for row in rows], columns=list(DTYPES)).astype(DTYPES)


def blames_data(results: pd.DataFrame) -> "pd.Series[bool]":
    """Mark the trials that failed on data which every setting would reach."""
    return results["note"].fillna("").str.contains(BAD_DATA_MARK, regex=False).astype(bool)


def checked(results: object) -> pd.DataFrame:
    """Return a results frame with today's columns and dtypes, and any of its own. Refuse anything else."""
    if not isinstance(results, pd.DataFrame):
        raise TypeError(
            f"Expected the frame that sweep() or load_results() returns, not a {type(results).__name__}."
        )
    if missing := [name for name in DTYPES if name not in results.columns and name not in FORMAT_1_DEFAULTS]:
        raise ValueError(
            f"This frame lacks the results columns {', '.join(missing)}. Pass the frame that sweep() or "
            "load_results() returns, not a summary, a comparison or a selection of columns."
        )
    if unknown := [status for status in results["status"].unique() if str(status) not in STATUSES]:
        raise ValueError(f"{unknown[0]!r} is not a status; the statuses are {', '.join(STATUSES)}.")
    added = {
        name: results[name].fillna(old) if name in results else old for name, old in FORMAT_1_DEFAULTS.items()
    }
    rows = results.assign(**added).astype(DTYPES)
    # An older version's file or the user's own edit may hold what a new note never does.
    private = {note: clean for note in rows["note"].dropna().unique() if (clean := scrubbed(note)) != note}
    return rows.assign(note=rows["note"].replace(private)) if private else rows
