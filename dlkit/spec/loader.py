"""`LoaderSpec`: the one way to take a loader apart, change it, share it among ranks, and build it."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from multiprocessing.context import BaseContext
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
    default_convert,
)

from dlkit.common import internals
from dlkit.common.setting import AXES, OPTIONS, Setting
from dlkit.loading.light import LightDataLoader
from dlkit.loading.tensors import TensorDataLoader
from dlkit.spec import samplers
from dlkit.spec.frameworks import INNER, Origin, package_of, unwrapped
from dlkit.spec.shell import Shell

FAST_LOADERS = (TensorDataLoader, LightDataLoader)


class AsStream(IterableDataset[Any]):
    """One of dlkit's own loaders, in the place of a DataLoader's dataset. A trial reads it directly."""

    def __init__(self, loader: TensorDataLoader[Any] | LightDataLoader[Any]) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)

    def __len__(self) -> int:
        return len(self.loader)

    @property
    def samples(self) -> int:
        """The number in its data, with any that `drop_last` leaves out."""
        if isinstance(self.loader, TensorDataLoader):
            return self.loader.data_length()
        return len(self.loader.data)

    @property
    def copies(self) -> bool:
        """Whether its batches are sure to share no memory with its data."""
        if isinstance(self.loader, TensorDataLoader):
            return self.loader.copy
        return self.loader.collate_fn is None


def as_data_loader(loader: Any) -> Any:
    """Wrap one of dlkit's own loaders, and return anything else as it is."""
    return DataLoader(AsStream(loader), batch_size=None) if isinstance(loader, FAST_LOADERS) else loader


@dataclass(frozen=True)
class LoaderSpec:
    """A DataLoader as a value. It shares the user's objects, and never changes or calls them."""

    dataset: Any
    setting: Setting = field(default_factory=Setting)
    # DataLoader's other keywords, such as `collate_fn`. None is there if DataLoader would make the same.
    options: Mapping[str, Any] = field(default_factory=dict)
    shell: Shell | None = None  # the user's class and its own attributes; None for a bare dataset
    origin: Origin = field(default_factory=Origin)

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> "LoaderSpec":
        loader, origin = unwrapped(loader)
        values = {name: getattr(loader, name) for name in AXES if OPTIONS[name].keyword}
        options = {name: getattr(loader, name) for name in ("worker_init_fn", "generator")}
        if isinstance(context := values["multiprocessing_context"], BaseContext):
            values["multiprocessing_context"] = context.get_start_method()
            if package_of(context) != "multiprocessing":
                options["multiprocessing_context"] = context
        options["timeout"] = loader.timeout or None
        if loader.collate_fn is not (default_convert if loader.batch_sampler is None else default_collate):
            options["collate_fn"] = loader.collate_fn

        sampler: Any = loader.sampler
        batches: Any = loader.batch_sampler
        # A framework passes on the batch sampler that torch made, and a subclass may replace it.
        made_by_torch = loader.batch_size is not None or origin != Origin()
        plain = type(batches) is BatchSampler or (
            isinstance(batches, BatchSampler) and package_of(batches) == "torchdata"
        )
        if batches is not None and made_by_torch and plain:
            sampler = batches.sampler
            values |= {"batch_size": batches.batch_size, "drop_last": bool(batches.drop_last)}
        elif batches is not None:
            sampler, options["batch_sampler"], values["batch_size"] = None, batches, None
        values["shuffle"] = samplers.shuffles(batches if sampler is None else sampler)
        if not isinstance(loader.dataset, IterableDataset) and not samplers.is_default(sampler, loader):
            options["sampler"] = sampler

        shell = Shell.of(loader)
        if origin.stateful is None:
            shell = dataclasses.replace(shell, fields=internals.own_fields(shell.fields))
        else:
            shell = Shell(DataLoader, {})
        kept = {name: value for name, value in options.items() if value is not None}
        return cls(loader.dataset, Setting(**values), kept, shell, origin)

    def replace(self, setting: Setting | None = None, **options: Any) -> "LoaderSpec":
        """Change the setting, or some keywords. None removes one, and a batch sampler displaces a sampler."""
        changed = {name: value for name, value in {**self.options, **options}.items() if value is not None}
        if "batch_sampler" in changed:
            changed.pop("sampler", None)
        return dataclasses.replace(self, setting=setting or self.setting, options=changed)

    def plain(self) -> "LoaderSpec":
        """Leave out the user's class."""
        return dataclasses.replace(self, shell=None)

    def reseeded(self, seed: int) -> "LoaderSpec":
        """Shuffle anew, with copies of the generator and the samplers, so that the user's do not advance."""
        names = self.options.keys() & {"generator", "sampler", "batch_sampler"}
        return self.replace(**{name: samplers.reseeded(self.options[name], seed) for name in names})

    def share(self, rank: int, ranks: int, *, is_share: bool) -> "LoaderSpec":
        """Narrow a `reseeded` spec to one rank's part. `is_share` says that it is one rank's part already."""
        name = "batch_sampler" if "batch_sampler" in self.options else "sampler"
        sampler = self.options.get(name)
        if self.is_stream or samplers.give_rank(sampler, rank, ranks) or is_share:
            return self
        if sampler is None:
            sampler = (RandomSampler if self.setting.shuffle else SequentialSampler)(self.dataset)
        return self.replace(None, **{name: samplers.Share(sampler, rank, ranks)})

    def keywords(self) -> dict[str, Any]:
        """Return DataLoader's keywords, without those that others rule out."""
        keywords = {**self.setting.keywords(), **self.options}
        ruled_out = [] if self.setting.num_workers else ["timeout", "multiprocessing_context"]
        if "batch_sampler" in keywords:
            ruled_out += ["batch_size", "drop_last", "shuffle"]
        elif "sampler" in keywords:
            ruled_out += ["shuffle"]
        return {name: value for name, value in keywords.items() if name not in ruled_out}

    def build(self) -> DataLoader[Any]:
        """Build the loader that a trial runs: of the user's class, but without a framework's."""
        return self._of_own_class(DataLoader(self.dataset, **self.keywords()))

    def construct(self, dataset: Any, **keywords: Any) -> DataLoader[Any]:
        """Serve as the constructor of a loader that can take the place of the user's, in any framework."""
        loader: DataLoader[Any]
        if self.origin.stateful is None:
            loader = self._of_own_class(DataLoader(dataset, **keywords))
        else:
            stateful = sys.modules["torchdata.stateful_dataloader"].StatefulDataLoader
            loader = stateful(dataset, **self.origin.stateful | keywords)
        return self.origin.wrapper.make(**{INNER: loader}) if self.origin.wrapper else loader

    def _of_own_class(self, loader: DataLoader[Any]) -> DataLoader[Any]:
        return self.shell.make(**vars(loader)) if self.shell else loader

    @property
    def is_bare(self) -> bool:
        """Whether the user gave a dataset, and no loader."""
        return self.shell is None

    @property
    def kind(self) -> type:
        return self.shell.kind if self.shell else DataLoader

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def is_batched(self) -> bool:
        """Whether the loader gathers samples into batches, or passes items on as they are."""
        return self.setting.batch_size is not None or "batch_sampler" in self.options

    @property
    def collate_fn(self) -> Any:
        return self.options.get("collate_fn", default_collate if self.is_batched else default_convert)

    @property
    def parts(self) -> dict[str, Any]:
        """The user's objects, by the names that the user knows them by."""
        own = {f"loader.{name}": value for name, value in self.shell.fields.items()} if self.shell else {}
        return {"dataset": self.dataset, **self.options, **own}

    @property
    def sample_makers(self) -> dict[str, Any]:
        """The user's objects that each worker gets a copy of."""
        return {
            "dataset": self.dataset,
            **{name: self.options.get(name) for name in ("collate_fn", "worker_init_fn")},
        }
