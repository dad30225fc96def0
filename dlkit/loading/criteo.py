"""Datasets over a Criteo binary: by batch, and by sample."""

import operator
import os
import warnings
from collections.abc import Iterator, Sequence
from numbers import Real
from pathlib import Path

from torch.utils.data import Dataset

from dlkit.common.arguments import whole
from dlkit.loading.batching import BLOCK_BATCHES, batch_count, cut
from dlkit.loading.criteo_file import (
    CATEGORICAL_FEATURES,
    NUMERICAL_FEATURES,
    PIECE_ROWS,
    Access,
    Batch,
    CriteoFile,
)

# Batches of more rows span enough pages to gain from read-ahead even when they are read at random.
READ_AHEAD_ROWS = 100


class CriteoBinDataset(Dataset[Batch]):
    """Item `i` is batch `i` of a mapped Criteo binary, as `(numerical, categorical, labels)`.

    Numericals are float32 and the rest int32. Items are batches already, so give a `DataLoader`
    `batch_size=None`.

    Args:
        data_file: The binary, as `write_criteo_bin` makes it.
        batch_size: Rows in a batch. The last one may be short.
        subset: The leading share of the batches to keep, above 0 and at most 1.
        numerical_features: Numerical values in a row.
        categorical_features: Categorical values in a row.
        data_type: The type of the labels and categoricals, which is always `"int32"`.
        online_shuffle: Tells the system to expect reads at random rather than in order. It reorders nothing.
        dense: How numericals are stored: `"float32"` in NVIDIA's layout, `"int32"` in Facebook's.
    """

    def __init__(
        self,
        data_file: str | os.PathLike[str],
        batch_size: int = 1,
        subset: float | None = None,
        numerical_features: int = NUMERICAL_FEATURES,
        categorical_features: int = CATEGORICAL_FEATURES,
        data_type: str = "int32",
        online_shuffle: bool = True,
        *,
        dense: str = "float32",
    ) -> None:
        self.batch_size = whole("batch_size", batch_size)
        if subset is not None and not (isinstance(subset, Real) and 0 < subset <= 1):
            raise ValueError(
                f"subset is the share of batches to keep, above 0 and at most 1, not {subset!r}."
            )
        if data_type != "int32":
            raise ValueError(
                f"data_type must be 'int32', not {data_type!r}. To say how numericals are stored, use dense."
            )
        if dense not in ("float32", "int32"):
            raise ValueError(f"dense must be 'float32' (NVIDIA) or 'int32' (Facebook), not {dense!r}.")
        access: Access = "sequential"
        if online_shuffle:
            access = "random" if self.batch_size < READ_AHEAD_ROWS else "unknown"
        path = Path(data_file).expanduser().absolute()
        self.name = path.name
        self.dense = dense
        self._file = CriteoFile(
            path,
            whole("numerical_features", numerical_features, least=0),
            whole("categorical_features", categorical_features, least=0),
            access,
        )
        batches = batch_count(len(self._file.words), self.batch_size, drop_last=False)
        # Rounding first keeps 0.29 of 100 batches from being 28.
        self._length = batches if subset is None else max(1, int(round(batches * subset, 6)))
        self._warn_of_wrong_layout()

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Batch:
        index = operator.index(index)
        if not -self._length <= index < self._length:
            raise IndexError(f"Batch {index} is outside the {self._length:,} batches of {self.name!r}.")
        start = index % self._length * self.batch_size
        return self._file.read(slice(start, start + self.batch_size), self.dense)

    def __iter__(self) -> Iterator[Batch]:
        """Yield the batches that indexing gives. Small ones are copied many at a time, which is faster."""
        size = self.batch_size
        rows, step = self._length * size, size * max(1, min(BLOCK_BATCHES, PIECE_ROWS // size))
        for start in range(0, rows, step):
            block = self._file.read(slice(start, min(start + step, rows)), self.dense)
            yield from zip(*(cut(part, size) for part in block), strict=True) if step > size else (block,)

    def _warn_of_wrong_layout(self) -> None:
        if not self._file.has_click_labels():
            warnings.warn(
                f"The labels in {self.name!r} are not all 0 or 1. Check numerical_features and "
                "categorical_features, and convert a text log with write_criteo_bin first.",
                stacklevel=3,
            )
        elif (likely := self._file.likely_dense()) not in (None, self.dense):
            warnings.warn(
                f"The numericals in {self.name!r} look like {likely}, but are being read as {self.dense}. "
                f"Pass dense={likely!r}.",
                stacklevel=3,
            )


class CriteoSamples(Dataset[Batch]):
    """Item `i` is row `i` of a Criteo binary, in whichever layout its values show."""

    def __init__(self, path: Path) -> None:
        self.name = path.name
        self._file = CriteoFile(path)
        if not self._file.has_click_labels():
            raise ValueError(
                f"{self.name!r} is not a Criteo binary: its rows do not start with a label of 0 or 1. "
                "Save other arrays as .npy, .npz or .pt."
            )
        self.dense = self._file.likely_dense() or "float32"

    def __len__(self) -> int:
        return len(self._file.words)

    def __getitem__(self, index: int) -> Batch:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Batch]:
        numerical, categorical, labels = self._file.read(list(map(operator.index, indices)), self.dense)
        return list(zip(numerical.unbind(), categorical.unbind(), labels.unbind(), strict=True))
