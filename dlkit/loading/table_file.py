"""Reading a CSV or Parquet file of samples. pandas reads it; this finds the separator and the header."""

import csv
import gzip
import re
import warnings
import zlib
from collections import Counter
from importlib.util import find_spec
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pandas as pd

from dlkit.loading.frames import find_target

PREVIEW_BYTES, PREVIEW_LINES = 2**18, 20  # the layout is told from at least this much
TABLE_SEPARATORS = "\t;|, "  # a comma comes late, since rows of decimal commas also split evenly at it
_NUMBER = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+")
_POINT_THOUSANDS = r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?"
_DECIMAL_COMMA = r"[+-]?\d+(,\d+)?([eE][+-]?\d+)?"
_MISSING = ["", "NA", "N/A", "#N/A", "n/a", "<NA>", "NaN", "nan", "NULL", "null", "None"]
_BY_HAND = "Or read it with pandas.read_csv, and pass the frame."


class _Layout(NamedTuple):
    separator: str
    decimal: str
    names: list[Any]
    skipped: int  # the lines above the first sample


def read_parquet(path: Path) -> pd.DataFrame:
    try:
        return pd.read_parquet(path)
    except ImportError as error:
        newer = " --upgrade" if find_spec("pyarrow") else ""
        raise ImportError(f"Reading {path.name!r} needs pyarrow: pip install{newer} pyarrow.") from error
    except (OSError, ValueError) as error:
        raise ValueError(
            f"Cannot read {path.name!r} as Parquet: {error} Save or download it again."
        ) from error


def read_csv(path: Path, target: object) -> pd.DataFrame:
    """Return the samples, indexed by their line numbers."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            return _read(file, path.name, target)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path.name!r} is not UTF-8 text. In a spreadsheet, save it as 'CSV UTF-8'."
        ) from error
    except (pd.errors.ParserError, pd.errors.ParserWarning, csv.Error) as error:
        cause = str(error).strip().rpartition("error: ")[2].rstrip(".")
        raise ValueError(
            f"The rows of {path.name!r} do not line up with its header ({cause}). Look for a separator or "
            f"a quote inside a value. {_BY_HAND}"
        ) from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path.name!r} is damaged: {error}. Download it again.") from error


def _read(file: TextIO, name: str, target: object) -> pd.DataFrame:
    layout = _layout([*file.readlines(PREVIEW_BYTES), *islice(file, PREVIEW_LINES)], name, target)
    place = find_target(layout.names, name, target)
    file.seek(0)
    missing: dict[Any, Any] = {at: [""] if at == place else _MISSING for at in range(len(layout.names))}
    with warnings.catch_warnings():
        warnings.simplefilter("error", pd.errors.ParserWarning)  # it would cut long rows short
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # the stray value is named later
        frame = pd.read_csv(
            file,
            sep=layout.separator,
            decimal=layout.decimal,
            names=range(len(layout.names)),
            index_col=False,
            skiprows=layout.skipped,
            skip_blank_lines=False,
            skipinitialspace=True,
            dtype={} if place is None else {place: str},
            keep_default_na=False,  # "NA" and "None" may be classes
            na_values=missing,
        )
    frame.index = pd.RangeIndex(layout.skipped + 1, layout.skipped + 1 + len(frame), name="line")
    frame = frame.dropna(how="all")
    if layout.decimal == ",":
        _refuse_points(frame, layout.names, name)
    if place is not None:
        labels = frame[place].astype("string").str.strip().replace("", None)
        commas = layout.decimal == "," and labels.dropna().str.fullmatch(_DECIMAL_COMMA).all()
        frame[place] = labels.str.replace(",", ".") if commas else labels
    if len(frame) and any(str(cell).strip().lower() in ("total", "sum") for cell in frame.iloc[-1]):
        raise ValueError(
            f"Line {frame.index[-1]} of {name!r} is a total, not a sample. Delete it. {_BY_HAND}"
        )
    # A first column with no name is the index that pandas and R write.
    names = enumerate(layout.names)
    kept = [at for at, each in names if each not in ("", "Unnamed: 0") or (at and frame[at].notna().any())]
    return frame[kept].set_axis([layout.names[at] for at in kept], axis="columns")


def _refuse_points(frame: pd.DataFrame, names: list[Any], name: str) -> None:
    """Beside decimal commas, `1.200` may mean 1,200, and would later be converted to 1.2."""
    text = {at: cells.astype("string").str.strip() for at, cells in frame.items() if cells.dtype.kind == "O"}
    has_commas = (frame.select_dtypes("float") % 1 > 0).any(axis=None) or any(
        cells.str.fullmatch(r"[+-]?\d+,\d+").any() for cells in text.values()
    )
    if not has_commas:
        return
    for at, cells in text.items():
        if len(points := cells[cells.str.fullmatch(_POINT_THOUSANDS).fillna(False)]):
            raise ValueError(
                f"The column {names[int(str(at))]!r} of {name!r} holds {points.iloc[0]!r} in line "
                f"{points.index[0]}, but the file has decimal commas. Take out any thousands separator, and "
                f"write decimals with a comma. {_BY_HAND}"
            )


def _layout(lines: list[str], name: str, target: object) -> _Layout:
    lines = _without_comments(lines)
    separator = max(TABLE_SEPARATORS, key=lambda each: _splits_evenly(lines, each))
    if not (rows := _rows(lines, separator)):
        raise ValueError(f"{name!r} is empty. It needs a row of column names, and a row for each sample.")
    width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    filled = max(sum(map(bool, cells)) for _, cells in rows if len(cells) == width)
    top = next(
        at for at, (_, cells) in enumerate(rows) if len(cells) == width and 2 * sum(map(bool, cells)) > filled
    )
    while top + 2 < len(rows) and _shape(rows[top + 1][1]) == [False] * width != _shape(rows[top + 2][1]):
        top += 1  # that was a title, as the next row has no number either
    (line, names), below = rows[top], [cells for _, cells in rows[top + 1 :]]
    numbers = [cell for cells in below for cell in cells if _NUMBER.fullmatch(cell)]
    commas = [cell for cell in numbers if "," in cell]
    plain = separator == ";" or not all(map(_THOUSANDS.fullmatch, commas))
    decimal = "," if plain and len(commas) >= sum("." in cell for cell in numbers) else "."

    numbered = [cell for cell in names if _NUMBER.fullmatch(cell)]
    counting = len(numbered) > 1 and numbered == list(map(str, range(len(numbered))))
    named = isinstance(target, str) and target in names and not target.isdigit()
    if not numbered or counting or named or (below and _are_unlike(names, below[0])):
        return _Layout(separator, decimal, names, line)
    if top and len(above := rows[top - 1][1]) == width - 1:
        if not any(cells[-1] for _, cells in rows[top:]):  # every sample ends in a separator
            return _Layout(separator, decimal, [*above, ""], rows[top - 1][0])
        raise ValueError(
            f"The rows of {name!r} do not line up with its header: line {line} has one value too many. "
            f"Look for row names or decimal commas. {_BY_HAND}"
        )
    if top or not names[0] or (all(map(str.isdigit, numbered)) and len(set(names)) == width):
        raise ValueError(
            f"Line {line} of {name!r} starts {separator.join(names[:3])!r}, so it may be a header or a "
            f"sample. Put a row with a name for each of the {width} columns directly above the samples. "
            f"{_BY_HAND}"
        )
    return _Layout(separator, decimal, list(range(width)), line - 1)


def _without_comments(lines: list[str]) -> list[str]:
    """Blank the comments at the top, but for one that names the columns below it, as NumPy's does."""
    count = len(list(takewhile(lambda line: line.startswith("#"), lines)))
    blanked = ["\n"] * count + lines[count:]
    if 0 < count < len(lines) and _NUMBER.match(lines[count].lstrip()):
        pair = [lines[count - 1].lstrip("# "), lines[count]]
        if len({len(re.findall(r"[^\s;|,]+", each)) for each in pair}) == 1:
            blanked[count - 1] = pair[0]
    return blanked


def _are_unlike(one: list[str], two: list[str]) -> bool:
    """Say whether one row has a word where the other has a number. A mark for a missing value is neither."""

    def is_word(cell: str) -> bool:
        return cell not in _MISSING and any(map(str.isalpha, cell)) and not _NUMBER.fullmatch(cell)

    return any(
        is_word(word) and _NUMBER.fullmatch(other)
        for pair in zip(one, two, strict=False)
        for word, other in (pair, pair[::-1])
    )


def _rows(lines: list[str], separator: str) -> list[tuple[int, list[str]]]:
    """Return the rows that are not blank, each with its line number."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [(line, cells) for line, cells in rows if any(cells)]


def _splits_evenly(lines: list[str], separator: str) -> bool:
    """Say whether most rows have one number of cells, and that is above one."""
    try:
        rows = _rows(lines, separator)
    except csv.Error:  # a wide row that it does not split is too long for a cell
        return False
    widths = Counter(len(cells) for _, cells in rows).most_common(1)
    return bool(widths) and widths[0][0] > 1 and 2 * widths[0][1] >= len(rows)


def _shape(cells: list[str]) -> list[bool]:
    return [bool(_NUMBER.fullmatch(cell)) for cell in cells]
