"""A table of samples as a dataset."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import Dataset


class Table(Dataset[Any]):
    """Sample `i` is `(features, label)` of row `i`, or the features alone.

    Attributes:
        features: A float32 tensor with a row for each sample.
        labels: int64 for whole numbers and for text, float32 for other numbers, or None.
        columns: The names of the features.
        classes: For text labels, the text of each label. Otherwise it is empty.
    """

    def __init__(
        self,
        name: str,
        features: torch.Tensor,
        labels: torch.Tensor | None,
        columns: list[Any],
        classes: list[str],
    ) -> None:
        self.name, self.features, self.labels = name, features, labels
        self.columns, self.classes = columns, classes

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, index: int) -> Any:
        features = self.features[operator.index(index)].clone()  # a change to a sample must not last
        return features if self.labels is None else (features, self.labels[index].clone())

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        rows = torch.as_tensor(indices, dtype=torch.int64)
        features = self.features[rows].unbind()
        return list(
            features if self.labels is None else zip(features, self.labels[rows].unbind(), strict=True)
        )

    def __repr__(self) -> str:
        return f"Table({self.name!r}, rows={len(self)}, features={len(self.columns)})"
