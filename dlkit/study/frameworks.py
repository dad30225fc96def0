"""The plain DataLoader inside the loaders that frameworks make."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, SequentialSampler

from dlkit.common.setting import AXES, OPTIONS
from dlkit.watching.session import FRAMEWORKS

_KEPT = (
    *(name for name in AXES if OPTIONS[name].keyword),
    "collate_fn",
    "worker_init_fn",
    "generator",
    "timeout",
)


@dataclass(frozen=True)
class Origin:
    """What made the user's loader, which decides the form of the advice."""

    trainer: bool = False  # the Hugging Face Trainer
    prepared: bool = False  # accelerate
    stateful: dict[str, Any] | None = None  # torchdata, with its own keywords

    @property
    def loader_class(self) -> Callable[..., DataLoader[Any]]:
        if self.stateful is None:
            return DataLoader
        return partial(sys.modules["torchdata.stateful_dataloader"].StatefulDataLoader, **self.stateful)


def framework_of(function: Any) -> str | None:
    """Name the training framework that a function belongs to. It adds such functions to loaders itself."""
    package = str(getattr(getattr(function, "func", function), "__module__", "")).partition(".")[0]
    return package if package in FRAMEWORKS else None


def unwrapped(loader: DataLoader[Any], *, watched: bool) -> tuple[DataLoader[Any], Origin]:
    """Return a loader without a framework's wrapper or subclass. A watch sees only the inside of those."""
    prepared = _package(loader) == "accelerate"
    loader = vars(loader).get("base_dataloader", loader) if prepared else loader
    stateful = None
    if _package(loader) == "torchdata":
        every = getattr(loader, "snapshot_every_n_steps", 1)
        stateful = {} if every == 1 else {"snapshot_every_n_steps": every}
    origin = Origin(framework_of(loader.worker_init_fn) == "transformers", prepared, stateful)
    plain = prepared or stateful is not None or (watched and type(loader) is DataLoader)
    return _plain(loader) if plain else loader, origin


def _plain(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Rebuild a loader as a DataLoader, with a batch size in place of a batch sampler that only has one."""
    keywords = {name: getattr(loader, name) for name in _KEPT}
    batches: Any = loader.batch_sampler
    sampler = loader.sampler
    if type(batches) is BatchSampler or (
        isinstance(batches, BatchSampler) and _package(batches) == "torchdata"
    ):
        sampler = batches.sampler
        keywords.update(batch_size=batches.batch_size, drop_last=batches.drop_last)
    elif batches is not None:
        keywords.update(batch_size=1, batch_sampler=batches)
        return DataLoader(loader.dataset, **keywords)
    if _package(sampler) == "torchdata" and type(sampler).__name__ == "RandomSampler":
        sampler = RandomSampler(cast(Any, loader.dataset), generator=loader.generator)
    in_turn = type(sampler) is SequentialSampler or isinstance(loader.dataset, IterableDataset)
    return DataLoader(loader.dataset, sampler=None if in_turn else sampler, **keywords)


def _package(obj: Any) -> str:
    return type(obj).__module__.partition(".")[0]
