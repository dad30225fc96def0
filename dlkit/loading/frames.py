"""From a DataFrame to a `Table`. Only code that opens a table imports this, as it needs pandas."""

import difflib
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from pandas.api import types

from dlkit.loading.table import Table

NAMED = 6  # columns in one message
_TRUTH_AS_NUMBER = {"true": 1, "false": 0}  # as a partitioned Parquet folder writes them


def as_table(frame: pd.DataFrame, name: str, target: object) -> Table:
    if frame.empty:
        raise ValueError(f"{name!r} has no samples. It needs a row for each, below a row of column names.")
    place = find_target(frame.columns.tolist(), name, target)
    places = [each for each in range(frame.shape[1]) if each != place]
    if not places:
        raise ValueError(
            f"{name!r} has no column besides {target!r}. Leave target out to use it as a feature."
        )
    features, holed, names = np.empty((len(frame), len(places)), np.float32), [], frame.columns.tolist()
    for column, each in enumerate(places):
        values, stray = _numbers(frame.iloc[:, each])
        if stray:
            remedy = _remedy(values, stray, None if target is not None else names[each])
            raise ValueError(f"The column {names[each]!r} of {name!r} is not numeric: {stray}. {remedy}")
        features[:, column] = _float32(values, f"The column {names[each]!r} of {name!r}")
        if values.hasnans:
            holed.append(names[each])
    labels, classes = (
        (None, [])
        if place is None
        else _labels(frame.iloc[:, place], f"The target {names[place]!r} of {name!r}")
    )
    if holed:
        warnings.warn(
            f"{name!r} has blank cells in {_listing(holed)}, which are NaN in the features. Before you "
            "train, fill them in pandas and pass the frame.",
            stacklevel=4,
        )
    return Table(name, torch.from_numpy(features), labels, [names[each] for each in places], classes)


def _remedy(numbers: "pd.Series[Any]", stray: str, may_be_target: object) -> str:
    """Tell a number in another form from a mark among numbers, and both from a column of words."""
    if re.search(r"holds '\W{0,2}\d[^']*'$", stray):
        return "A number may have no thousands separator or unit. Correct that value."
    if numbers.notna().any():
        return (
            "If that marks a missing value, leave such cells empty, or read the file with "
            f"pandas.read_csv(..., na_values={stray.partition(' holds ')[2]}), fill the gaps and pass the "
            "frame. Otherwise correct that value."
        )
    as_label = f"If it is the label, pass target={may_be_target!r} to dlkit.open_dataset. Or drop"
    return (
        f"{'Drop' if may_be_target is None else as_label} or encode the column in pandas (pd.get_dummies), "
        "and pass the frame."
    )


def find_target(columns: Sequence[Any], name: str, target: object) -> int | None:
    """Return the label's position. Letter case and outer spaces count only where they tell columns apart."""
    if target is None:
        return None
    if not isinstance(target, (str, int, np.integer)):
        raise TypeError(
            f"target={target!r} is not a column's name. Name the one column that holds the label."
        )
    names = [str(column).strip().casefold() for column in columns]
    exact = [place for place, column in enumerate(columns) if column == target]
    found = exact or [place for place, each in enumerate(names) if each == str(target).strip().casefold()]
    if len(found) > 1:
        raise ValueError(f"{name!r} has {len(found)} columns named {target!r}. Rename all but one.")
    if not found:
        close = difflib.get_close_matches(str(target), [each for each in columns if isinstance(each, str)], 1)
        hint = (
            f"Did you mean {close[0]!r}?"
            if close
            else f"Pass one of its columns as target: {_listing(columns)}."
        )
        raise ValueError(f"{name!r} has no column {target!r}. {hint}")
    return found[0]


def _numbers(column: "pd.Series[Any]") -> tuple["pd.Series[Any]", str]:
    """Convert what can be. Also describe the first value that is neither a number nor missing."""
    if column.dtype.kind == "b":
        return column.astype("Int8"), ""
    if types.is_numeric_dtype(column) and not types.is_complex_dtype(column):
        return column, ""
    values = pd.Series(np.nan, column.index)
    if column.dtype.kind in "OSU":
        cells = column.astype(object).map(
            lambda cell: _TRUTH_AS_NUMBER.get(cell, cell) if types.is_scalar(cell) else "", na_action="ignore"
        )
        values = pd.to_numeric(cells, errors="coerce")
    strays = np.flatnonzero(values.isna().to_numpy() & column.notna().to_numpy())
    if not len(strays):
        return values, ""
    return values, f"{_row(column, strays[0])} holds {str(column.iloc[strays[0]])[:40]!r}"


def _float32(values: "pd.Series[Any]", what: str) -> np.ndarray[Any, Any]:
    with np.errstate(over="ignore"):
        narrow: np.ndarray[Any, Any] = values.to_numpy(np.float32, na_value=np.nan)
    if not len(places := np.flatnonzero(np.isinf(narrow))):
        return narrow
    infinite = values.iloc[places]
    if len(lost := infinite[infinite.abs() != np.inf]):
        raise ValueError(
            f"{what} holds {lost.iloc[0]:g} in {_row(lost, 0)}, which is too large for float32. Correct "
            "that value, or scale or drop the column in pandas, and pass the frame."
        )
    return narrow


def _labels(column: "pd.Series[Any]", what: str) -> tuple[torch.Tensor, list[str]]:
    if len(blanks := np.flatnonzero(column.isna())):
        raise ValueError(f"{what} is blank in {_row(column, blanks[0])}. Fill it in, or delete that row.")
    values, stray = _numbers(column)
    if not stray:
        whole = values.dtype.kind in "biu" or bool(((values % 1 == 0) & (values.abs() < 2**53)).all())
        return torch.tensor(values.to_numpy(np.int64) if whole else _float32(values, what)), []
    text = column.astype(str).str.strip()
    mixed = values.notna().mean() > 0.5 or text.str.fullmatch(r"\W{0,2}\d[\d.,' ]*\W{0,2}").all()
    if column.dtype.kind not in "OSU" or (mixed and not isinstance(column.dtype, pd.CategoricalDtype)):
        raise ValueError(
            f"{what} is neither plain numbers nor text: {stray}. Correct that value. If these are classes, "
            'convert the column with astype(str).astype("category") in pandas, and pass the frame.'
        )
    codes, classes = pd.factorize(text.str.normalize("NFC"), sort=True)
    plain = pd.Series(classes).str.normalize("NFKC").str.casefold().str.rstrip(".")
    if alike := list(classes[(plain.duplicated(keep=False) & (plain.str.len() > 1)).to_numpy()]):
        warnings.warn(
            f"{what} has the separate classes {_listing(alike)}. If any are the same, spell them alike.",
            stacklevel=5,
        )
    return torch.tensor(codes, dtype=torch.int64), list(classes)


def _row(column: "pd.Series[Any]", place: int) -> str:
    return f"{column.index.name or 'row'} {column.index[place]}"


def _listing(columns: Sequence[Any]) -> str:
    shown = list(map(repr, columns))
    return ", ".join(shown if len(shown) <= NAMED else [*shown[: NAMED - 1], "...", shown[-1]])
