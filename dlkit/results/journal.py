"""A results file that grows by a row as each trial ends."""

import os
import warnings
from contextlib import suppress
from itertools import count
from pathlib import Path

import pandas as pd

from dlkit.results.columns import to_frame
from dlkit.results.storage import as_csv, writable, write_whole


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
