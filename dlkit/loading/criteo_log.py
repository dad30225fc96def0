"""Converting Criteo's click log to the binary."""

import csv
import gzip
import io
import os
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np
import numpy.typing as npt

from dlkit.common.progress import progress_bar
from dlkit.common.words import SEPARATORS, separator_in
from dlkit.common.writing import replacing
from dlkit.loading.criteo_file import CATEGORICAL_FEATURES, NUMERICAL_FEATURES

FIRST_CATEGORY = 1 + NUMERICAL_FEATURES
LOG_FIELDS = FIRST_CATEGORY + CATEGORICAL_FEATURES
CHUNK_ROWS = 4096
# The lowest count whose ln(x + 3) is finite.
LOWEST_COUNT = -2
# A file without line breaks is not read whole.
LONGEST_LINE = 4096
GZIP_MAGIC = b"\x1f\x8b"
LABELS, ROW_NAMES = {"label", "click", "clicked", "target", "y"}, {"id", "", "index", "unnamed: 0"}
ROW_IN_WORDS = "A row is a label, 13 whole counts and 26 hexadecimal categories, separated by tabs or commas"

Row = tuple[int, list[float], bytes]


def write_criteo_bin(source: str | os.PathLike[str], path: str | os.PathLike[str]) -> Path:
    """Convert a click log, plain or gzip, to the binary that `CriteoBinDataset` reads, and return its path.

    A line is a label, 13 counts and 26 hexadecimal categories, separated by tabs or commas; a blank
    field is 0. There may be a header, and with it a column of ids.
    Counts are stored as float32 ln(x + 3), and categories keep their 32 bits as int32. `path` is replaced
    only once the whole log has been converted.
    """
    log, binary = Path(source).expanduser(), Path(path).expanduser()
    if not log.is_file():
        raise FileNotFoundError(f"There is no file {os.fspath(source)!r}. Name a Criteo log, plain or gzip.")
    if binary.is_dir() or (binary.exists() and binary.samefile(log)):
        raise ValueError(
            f"{os.fspath(path)!r} is a folder or the log itself. Name a new file, such as train.bin."
        )
    binary.parent.mkdir(parents=True, exist_ok=True)
    with replacing(binary) as output:
        clipped = _convert(log, output)
    if clipped:
        warnings.warn(
            f"{log.name!r} has counts below {LOWEST_COUNT} ({clipped:,} in all), for which ln(x + 3) is not "
            f"finite. They were stored as if they were {LOWEST_COUNT}.",
            stacklevel=2,
        )
    return binary


def _convert(log: Path, output: BinaryIO) -> int:
    """Write every row, and return how many counts were too low."""
    clipped = 0
    bar = progress_bar(
        total=log.stat().st_size, desc="Converting", unit="B", unit_scale=True, leave=False, delay=0.5
    )
    with log.open("rb") as raw, bar:
        stream = gzip.GzipFile(fileobj=raw) if raw.peek().startswith(GZIP_MAGIC) else raw
        with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace") as text:
            rows = _rows(text, log.name)
            while chunk := list(islice(rows, CHUNK_ROWS)):
                labels, counts, categories = zip(*chunk, strict=True)
                values = np.array(counts)
                clipped += int((values < LOWEST_COUNT).sum())
                output.write(_pack(labels, values, b"".join(categories)))
                bar.update(raw.tell() - bar.n)
    if output.tell() == 0:
        raise ValueError(f"{log.name!r} has no rows. Check that it downloaded in full.")
    return clipped


def _pack(labels: tuple[int, ...], counts: npt.NDArray[np.float64], categories: bytes) -> bytes:
    words = np.empty((len(labels), LOG_FIELDS), np.int32)
    words[:, 0] = labels
    words[:, 1:FIRST_CATEGORY].view(np.float32)[:] = np.log(np.maximum(counts, LOWEST_COUNT) + 3)
    words[:, FIRST_CATEGORY:] = np.frombuffer(categories, ">i4").reshape(len(labels), -1)
    return words.tobytes()


def _rows(text: io.TextIOBase, name: str) -> Iterator[Row]:
    number, separator, started = 0, "", False
    header: list[str] = []
    order: list[int] = []
    closed = False  # every row ends in a separator
    try:
        while line := text.readline(LONGEST_LINE):
            number += 1
            if not line.strip(SEPARATORS + ' "\n'):
                continue
            if not separator:
                _refuse_other_files(line, name)
            try:
                if not separator:
                    separator = separator_in(line)
                    header, order = _header(first := _split(line, separator))
                    closed = not header and len(first) == LOG_FIELDS + 1 and not first[-1]
                    order = list(range(LOG_FIELDS)) if closed else order
                if (fields := _split(line, separator)) != header:
                    width = LOG_FIELDS + 1 if closed and not fields[-1] else LOG_FIELDS
                    _require(len(header) or width, fields)
                    yield _parse([fields[place] for place in order] if order else fields)
                    started = True
            except (ValueError, csv.Error) as error:
                remedy = (
                    "Correct or remove the line" if started else "Check that this is a Criteo log with labels"
                )
                raise ValueError(f"Line {number:,} of {name!r}: {error}. {remedy}. {ROW_IN_WORDS}.") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{name!r} is damaged after line {number:,}: {error}. Download it again.") from None


def _refuse_other_files(start: str, name: str) -> None:
    if "ustar" in start or start.startswith("PK\x03\x04"):
        raise ValueError(
            f"{name!r} is a tar or zip archive. Unpack it, and name a log inside, such as train.txt."
        )
    if "\0" in start or start.startswith(("PAR1", "BZh", "\ufffd")):
        raise ValueError(
            f"{name!r} is not UTF-8 text, plain or gzip. Unpack it, or save its rows as such text."
        )


def _split(line: str, separator: str) -> list[str]:
    return (
        next(csv.reader([line], delimiter=separator)) if '"' in line else line.rstrip("\n").split(separator)
    )


def _header(fields: list[str]) -> tuple[list[str], list[int]]:
    """Return the fields if they are names, with the position of each stored value in a row."""
    names = [field.strip().lower() for field in fields]
    if len(names) < LOG_FIELDS - 1 or not all(
        re.fullmatch(r"[a-z_].*|", each) for each in names[:FIRST_CATEGORY]
    ):
        return [], []
    label = next((place for place, each in enumerate(names) if each in LABELS), None)
    if label is None:
        raise ValueError("the header has no column named label")
    order = [label, *(place for place, each in enumerate(names) if place != label and each not in ROW_NAMES)]
    _require(LOG_FIELDS, [fields[place] for place in order])
    usual = [*(f"i{count}" for count in range(1, 14)), *(f"c{category}" for category in range(1, 27))]
    return fields, [label, *map(names.index, usual)] if set(usual) <= set(names) else order


def _require(count: int, fields: list[str]) -> None:
    if len(fields) != count:
        raise ValueError(f"expected {count} fields but found {len(fields)}, starting {fields[0][:30]!r}")


def _parse(fields: list[str]) -> Row:
    label = _label(fields[0])
    try:  # a whole row at once, as Criteo writes it
        counts = [float(field) if field else 0.0 for field in fields[1:FIRST_CATEGORY]]
        digits = "".join([field.zfill(8) for field in fields[FIRST_CATEGORY:]])
        categories = bytes.fromhex(digits)
        complete = len(digits) == 2 * len(categories) == 8 * CATEGORICAL_FEATURES
        if complete and all(map(float.is_integer, counts)):
            return label, counts, categories
    except ValueError:
        pass
    numbered = list(enumerate(fields, start=1))
    counts = [_count(*item) for item in numbered[1:FIRST_CATEGORY]]
    return label, counts, b"".join(_category(*item) for item in numbered[FIRST_CATEGORY:])


def _label(field: str) -> int:
    with suppress(ValueError):
        if (value := float(field)) in (0, 1):
            return int(value)
    raise ValueError(f"the label is {field!r}, not 0 or 1")


def _count(position: int, field: str) -> float:
    with suppress(ValueError):
        if (value := float(field.strip() or 0)).is_integer():
            return value
    raise ValueError(f"field {position} is {field!r}, not blank or a whole number without separators")


def _category(position: int, field: str) -> bytes:
    try:
        return int(field.strip() or "0", 16).to_bytes(4)
    except (OverflowError, ValueError):
        raise ValueError(f"field {position} is {field!r}, not up to 8 hexadecimal digits or blank") from None
