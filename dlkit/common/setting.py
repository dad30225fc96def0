"""One point of the grid."""

import multiprocessing
from dataclasses import asdict, dataclass, replace
from typing import Any

DEFAULT_PREFETCH = 2


def default_start_method() -> str:
    """Return how this process would start workers, without fixing that for the user."""
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


@dataclass(frozen=True)
class Setting:
    """The setting columns of a results row."""

    batch_size: int | None = 1
    num_workers: int = 0
    pin_memory: bool = False
    prefetch_factor: int | None = None
    persistent_workers: bool = False
    in_order: bool = True
    multiprocessing_context: str | None = None
    torch_threads: int = 1
    shuffle: bool = False
    drop_last: bool = False

    def replace(self, **changes: Any) -> "Setting":
        """Return this setting with `changes`, as it would really run.

        Options that need workers are dropped without them, and get their defaults with them.
        """
        new = replace(self, **changes)
        if new.num_workers == 0:
            return replace(
                new,
                prefetch_factor=None,
                persistent_workers=False,
                in_order=True,
                multiprocessing_context=None,
            )
        return replace(
            new,
            prefetch_factor=new.prefetch_factor or DEFAULT_PREFETCH,
            multiprocessing_context=new.multiprocessing_context or default_start_method(),
        )

    @property
    def backlog(self) -> int:
        """The most batches that can be loaded ahead of the loop."""
        return self.num_workers * (self.prefetch_factor or 0)

    @property
    def round_size(self) -> int:
        """The batches in one round of the workers."""
        return max(1, self.num_workers)

    def keywords(self) -> dict[str, Any]:
        """Return the DataLoader keywords, less those that the sampler and batching decide."""
        left_out = ("torch_threads", "shuffle", "drop_last", "batch_size")
        return {name: value for name, value in asdict(self).items() if name not in left_out}
