"""The samples in a batch whose indices are not known."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import default_collate


def leading_size(batch: Any) -> int | None:
    """Return the length of a batch's first array or list of plain values, if it has one."""
    while type(batch) not in (int, float, str, bytes):
        if shape := getattr(batch, "shape", None):
            return int(shape[0]) if isinstance(shape, tuple) else None
        if isinstance(batch, Mapping) and batch:
            batch = next(iter(batch.values()))
        elif isinstance(batch, (list, tuple)) and batch:
            if not isinstance(batch[0], (Mapping, list, tuple)) and not getattr(batch[0], "shape", None):
                return len(batch)
            batch = batch[0]
        else:
            break
    return None


class Sizes:
    """Counts by the leading size, unless the first batch shows that to be something else, such as time."""

    def __init__(self, batch_size: int | None, collate: Any) -> None:
        self._full = batch_size
        self._by_shape = True if batch_size is None or collate is default_collate else None

    def __call__(self, batch: Any) -> int:
        if self._by_shape is False:
            return self._full or 1
        try:
            size = leading_size(batch)
        except Exception:  # noqa: BLE001  such as a nested tensor's shape; the user's loop must not see it
            size = None
        if self._by_shape is None:
            self._by_shape = size == self._full
        if self._full is None:
            return 1 if size is None else size
        return min(size or self._full, self._full) if self._by_shape else self._full
