"""The results file: a CSV that survives a trip through a spreadsheet."""

import csv
import io
import os
import re
import warnings
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dlkit.common.arguments import existing
from dlkit.common.words import separator_in
from dlkit.common.writing import replacing
from dlkit.results.columns import DTYPES, FORMAT_1_DEFAULTS, STATUSES, checked, to_frame

FORMAT = 2
_HEAD_BYTES = 2**16
# The last column, so that a row that was cut short lacks it.
_FORMAT_COLUMN = "dlkit_format"
_COLUMNS = {**DTYPES, _FORMAT_COLUMN: "int64"}

# Text that a spreadsheet would run as a formula, or turn into a number, a date or a truth value.
_NEEDS_QUOTE = re.compile(r"['=+\-@\s]|(\d[\d.,/:%e -]*|true|false)\Z", re.IGNORECASE)
_ENDS_IN_SPACE = re.compile(r"\s'*\Z")
_TRUTH = {"true": True, "false": False, "1": True, "0": False}


def save_results(results: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write results to a CSV file, which is replaced whole or not at all."""
    content = as_csv(results)
    write_whole(writable(path, ".csv"), content)


def as_csv(results: pd.DataFrame, *, heading: bool = True) -> bytes:
    table = checked(results).drop(columns=_FORMAT_COLUMN, errors="ignore")
    for name in table.select_dtypes(exclude=["number", "bool"]):
        table[name] = table[name].astype(object).map(_quote)
    table[_FORMAT_COLUMN] = FORMAT
    # Excel needs the byte-order mark to read accents.
    return table.to_csv(index=False, header=heading, lineterminator="\r\n").encode(
        "utf-8-sig" if heading else "utf-8"
    )


def load_results(*paths: str | os.PathLike[str]) -> pd.DataFrame:
    """Read one or more files from `save_results` into one frame, leaving out any added columns."""
    if not paths:
        raise TypeError("load_results() needs the path of at least one results file.")
    if strays := [path for path in paths if not isinstance(path, str | os.PathLike)]:
        raise TypeError(
            f"load_results() takes paths, not a {type(strays[0]).__name__}. For a list, write "
            "load_results(*paths)."
        )
    frames = [_load(existing(path)) for path in paths]
    return pd.concat([frame for frame in frames if len(frame)] or [to_frame()], ignore_index=True)


def holds_results(path: str | os.PathLike[str]) -> bool:
    """Tell a results file, even a damaged one, from a table of samples."""
    with Path(path).expanduser().open(encoding="utf-8", errors="replace") as file:
        return any(
            _is_heading(line) or "samples_per_s" in line for line in file.read(_HEAD_BYTES).split("\n")
        )


def writable(path: str | os.PathLike[str], *suffixes: str) -> Path:
    """Check that `path` can name a file of one of these kinds, and make its folder."""
    target = Path(path).expanduser()
    if target.is_dir():
        raise IsADirectoryError(
            f"{os.fspath(path)!r} is a folder. Name a file, such as {target / 'results'}{suffixes[0]}."
        )
    if target.suffix.lower() not in suffixes:
        raise ValueError(f"Cannot save to {os.fspath(path)!r}: end the name in {' or '.join(suffixes)}.")
    if file := next((each for each in target.parents if each.is_file()), None):
        raise NotADirectoryError(f"Cannot save to {os.fspath(path)!r}, as {file} is a file. Choose a folder.")
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


def write_whole(path: Path, content: bytes) -> None:
    try:
        with replacing(path) as file:
            file.write(content)
    except PermissionError as error:
        raise PermissionError(
            f"Cannot write {path}. Close it if a spreadsheet has it open, or choose another folder."
        ) from error


def _quote(value: object) -> object:
    if not isinstance(value, str):
        return value
    # Cells are stripped on reading, so a closing quote shields white space at the end.
    text = f"{value}'" if _ENDS_IN_SPACE.search(value) else value
    return f"'{text}" if _NEEDS_QUOTE.match(text) else text


def _unquote(cell: str) -> str:
    text = cell[1:] if cell.startswith("'") and _NEEDS_QUOTE.match(cell[1:]) else cell
    return text.removesuffix("'") if _ENDS_IN_SPACE.search(text) else text


def _load(path: Path) -> pd.DataFrame:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name the .csv files in it.")
    cells = _cells(path)
    if _FORMAT_COLUMN in cells:
        versions = pd.to_numeric(cells[_FORMAT_COLUMN], errors="coerce")
        if versions.min() > FORMAT:
            raise ValueError(
                f"{path} is in results format {versions.min():g}, and this dlkit reads up to {FORMAT}. "
                "Update dlkit from where you installed it."
            )
        if not (cells[_FORMAT_COLUMN].str.strip().str[:1] == str(FORMAT)).any():  # format 1
            older = {name: "" if pd.isna(value) else str(value) for name, value in FORMAT_1_DEFAULTS.items()}
            cells = cells.assign(**{name: cells.get(name, text) for name, text in older.items()})
    if missing := [name for name in _COLUMNS if name not in cells]:
        raise ValueError(
            f"{path} lacks the columns {', '.join(missing)}. Load a file written by save_results(), "
            "with none of its columns deleted or renamed."
        )
    figures = "\n".join(cells[[name for name in DTYPES if DTYPES[name] == "float64"]].to_numpy().ravel())
    decimal = "," if figures.count(",") > figures.count(".") else "."
    columns = {name: _column(cells[name], decimal, path) for name in _COLUMNS}
    return pd.DataFrame(columns)[list(DTYPES)].astype(DTYPES).reset_index(drop=True)


def _cells(path: Path) -> pd.DataFrame:
    """The text under each known heading, indexed by line number."""
    try:
        lines = io.StringIO(path.read_bytes().decode("utf-8-sig"), newline="").readlines()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. In a spreadsheet, save it as 'CSV UTF-8'.") from error
    above = next((i for i, line in enumerate(lines) if _is_heading(line)), None)
    if above is None:
        raise ValueError(
            f"{path} is not a dlkit results file: it has no heading row with the columns samples_per_s "
            f"and {_FORMAT_COLUMN}. Load a file written by save_results()."
        )
    reader = csv.reader(lines[above:], delimiter=separator_in(lines[above]))
    try:
        header = [cell.strip().lower() for cell in next(reader)]
        rows = [(above + reader.line_num, row) for row in reader]
    except csv.Error as error:
        raise ValueError(f"{path}, line {above + reader.line_num}: {error}. Is a quote left open?") from error
    known = [name for name in header if name in _COLUMNS]
    if twice := [name for name in known if known.count(name) > 1]:
        raise ValueError(f"{path} has two columns named {twice[0]}. Rename or delete one.")
    places = [header.index(name) for name in known]
    padded = ((line, row + [""] * (len(header) - len(row))) for line, row in rows)
    picked = ((line, [row[place] for place in places]) for line, row in padded)
    filled = {line: row for line, row in picked if "".join(row).strip() and row != known}
    return pd.DataFrame(list(filled.values()), index=list(filled), columns=known, dtype=object)


def _is_heading(line: str) -> bool:
    words = set(re.findall(r"\w+", line.lower()))
    return _FORMAT_COLUMN in words or len(words & set(DTYPES)) > len(DTYPES) // 2


def _column(cells: "pd.Series[str]", decimal: str, path: Path) -> list[Any]:
    name = str(cells.name)
    values = {}
    for cell in cells.unique():
        try:
            values[cell] = _value(cell.strip(), name, decimal)
        except ValueError as error:
            line = cells.index[cells == cell][0]
            found = f"is {cell!r}" if cell.strip() else "is empty"
            raise ValueError(f"{path}, line {line}: {name} {found}, but should be {error}.") from None
    return [values[cell] for cell in cells.tolist()]


def _value(cell: str, name: str, decimal: str) -> object:
    """Read one cell, or raise a ValueError that says what belongs there."""
    dtype = _COLUMNS[name]
    if name == "status":
        if cell.lower() not in STATUSES:
            raise ValueError(f"one of {', '.join(STATUSES)}")
        return cell.lower()
    if name == _FORMAT_COLUMN and not re.fullmatch(rf"[1-{FORMAT}]([.,]0*)?", cell):
        raise ValueError(f"1 or {FORMAT}, as in the other rows. Complete the row or delete it")
    if dtype == "string":
        return _unquote(cell) if cell or name == "note" else None
    if dtype == "bool":
        if cell.lower() not in _TRUTH:
            raise ValueError("TRUE or FALSE, in English")
        return _TRUTH[cell.lower()]
    if not cell:
        if dtype == "int64":
            raise ValueError("a whole number. Complete the row or delete it")
        return None
    if not re.fullmatch(rf"\d+([{decimal}]\d*)?([eE][+-]?\d+)?", cell):
        raise ValueError(f"a plain number such as 1234{decimal}5, with no unit or thousands separator")
    number = float(cell.replace(",", "."))
    if dtype == "float64":
        return number
    if not number.is_integer() or number > np.iinfo(np.int64).max:
        raise ValueError("a whole number")
    return int(number)


def new_file(path: Path) -> Path:
    """Create an empty file with this name, or with a number added to it if that is taken."""
    for number in count(1):
        with suppress(FileExistsError):
            (free := path.with_stem(f"{path.stem}-{number}") if number > 1 else path).touch(exist_ok=False)
            break
    return free


class Journal:
    """Writes rows to a new file, which is whole after each `add`. Once it is made, no method raises."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"save_to={path!r} is not a path; pass one such as 'results.csv'.")
        wanted = writable(path, ".csv").absolute()
        self.path = new_file(wanted)
        self._size, self._unwritten = 0, as_csv(to_frame())
        try:
            self._flush()
        except OSError:
            self.path.unlink()
            raise
        if self.path != wanted:
            warnings.warn(
                f"{path} exists and is kept, so this run is saved as {self.path.name}.", stacklevel=3
            )

    def add(self, rows: pd.DataFrame) -> None:
        self._unwritten += as_csv(rows, heading=False)
        with suppress(OSError):  # the next call tries again
            self._flush()

    def finish(self, rows: pd.DataFrame) -> None:
        """Write the final rows, of which some have changed since they were added."""
        try:
            write_whole(self.path, as_csv(rows))
        except OSError as error:
            warnings.warn(
                f"{self.path} may lack some rows ({error}). All are returned: keep them with save_results.",
                stacklevel=3,
            )

    def _flush(self) -> None:
        with self.path.open("r+b", buffering=0) as file:
            try:
                file.seek(self._size)
                left = memoryview(self._unwritten)
                while left:
                    left = left[file.write(left) :]
                os.fsync(file.fileno())
                self._size, self._unwritten = self._size + len(self._unwritten), b""
            finally:
                file.truncate(self._size)  # a full disk may have taken half a row
