"""Samples that repeat and have one shape, kept as rows of a few tensors, so that a batch is one gather."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from dlkit.caching.datasets import Wrapper
from dlkit.caching.entries import DrawGuard
from dlkit.caching.versions import Versions
from dlkit.checks.fingerprints import form, is_only_tensors, tensors_in
from dlkit.checks.reader import Reader
from dlkit.common.objects import map_tensors
from dlkit.loading.gather import BlockPool

UNREAD, COMING, DRAWN, KEPT = range(4)  # a row is DRAWN until it is used, if reading it drew a random number
WORTH_WORKERS = 0.05  # the least share of an epoch that workers are started for
WORTH_A_THREAD = 2**20  # the least bytes of a batch that is gathered during the step before it


class Stacked(Wrapper):
    """For a loader without workers that has `gathered` as its collate function.

    With an `Announced` sampler, the rows that are missing are read ahead by a loader with these `options`.
    """

    _rows: "Rows"

    def __init__(self, dataset: Any, opened: Collection[str], options: Mapping[str, Any]) -> None:
        super().__init__(dataset, _rows=Rows(dataset, opened, options))

    def __getitems__(self, indices: Sequence[int]) -> "Picked":
        return Picked(self.wrapped, indices, self._rows.batch(indices))


def rows_behind(stacked: Stacked) -> "Rows":
    """A public attribute would hide the user's own of that name."""
    rows: Rows = vars(stacked)["_rows"]
    return rows


class Picked(Sequence[Any]):
    """A batch that is ready. To another collate function than `gathered`, it is the samples."""

    __slots__ = ("_dataset", "_indices", "batch")

    def __init__(self, dataset: Any, indices: Sequence[int], batch: Any) -> None:
        self._dataset, self._indices, self.batch = dataset, indices, batch

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, place: Any) -> Any:
        return self._dataset[self._indices[place]]


def gathered(samples: Any) -> Any:
    return samples.batch if isinstance(samples, Picked) else default_collate(samples)


class Announced:
    """Gives a sampler's indices, and tells the rows which are coming."""

    def __init__(self, sampler: Any, stacked: Stacked) -> None:
        self.sampler, self._rows = sampler, rows_behind(stacked)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("sampler"), name)

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        return self._rows.expecting(list(self.sampler))


@dataclass
class _WorkAhead:
    """The work that one process does ahead of its loop."""

    read: Iterator[Any] = field(default_factory=lambda: iter(()))  # what workers deliver
    helper: ThreadPoolExecutor | None = None
    following: Sequence[int] = ()  # the indices of the batch after the one that is being asked for
    gathered: tuple[Sequence[int], Future[Any]] | None = None
    served: int = 0


class Rows:
    def __init__(self, dataset: Any, opened: Collection[str], options: Mapping[str, Any]) -> None:
        self._reading, self._options = _Reading(dataset), options
        self._versions, self._version = Versions(opened), b""
        self._columns: Any = None  # a batch with a row for every sample
        self._pools = defaultdict[int, BlockPool](BlockPool)
        self._states = np.zeros(0, np.uint8)
        self._epochs = self._row_bytes = 0
        self._running = defaultdict[int, _WorkAhead](_WorkAhead)  # by process, so that a fork ends none of it
        self.stand_ins: Any = None  # in a trial, the indices that are read in place of all others

    def __getstate__(self) -> dict[str, Any]:
        kept = np.where(self._states == KEPT, KEPT, UNREAD).astype(np.uint8)
        return vars(self) | {"_running": defaultdict(_WorkAhead), "_states": kept}

    def expecting(self, indices: Sequence[int]) -> Iterator[int]:
        """Yield an epoch's indices, and work ahead for as long as their batches are being asked for."""
        self._versions.forget()
        self._forget_if_changed()
        self._states[self._states != KEPT] = UNREAD
        size, epoch = self._options["batch_size"], _WorkAhead(helper=ThreadPoolExecutor(1))
        dropped = len(indices) % size if self._options["drop_last"] else 0
        wanted = self._places(indices[: len(indices) - dropped])
        missing = wanted[self._states[wanted] == UNREAD]
        if self._options["num_workers"] and len(missing) > WORTH_WORKERS * len(wanted):
            self._states[missing] = COMING
            epoch.read = self._read_ahead(missing)
        self._running[os.getpid()] = epoch
        try:
            for start in range(0, len(indices), size):
                if epoch.served < start - size:
                    epoch.read = iter(())
                epoch.following = indices[start + size : start + 2 * size]
                yield from indices[start : start + size]
        except GeneratorExit:  # the loop has left the epoch
            epoch.read, epoch.gathered = iter(()), None
            raise
        finally:
            epoch.helper = None  # which ends its thread

    def batch(self, indices: Sequence[int]) -> Any:
        self._forget_if_changed()
        epoch, at = self._running[os.getpid()], self._places(indices)
        epoch.served += len(indices)
        ready, epoch.gathered = epoch.gathered, None
        if ready and ready[0] == list(indices):
            batch = ready[1].result()
        elif self._are_kept(at) or (batch := self._fill(at, epoch)) is None:
            batch = self._gather(self._columns, at)
        if epoch.helper and len(epoch.following) * self._row_bytes >= WORTH_A_THREAD:
            at = self._places(epoch.following)
            if self._are_kept(at):
                epoch.gathered = epoch.following, epoch.helper.submit(self._gather, self._columns, at)
        return batch

    def _places(self, indices: Sequence[int]) -> Any:
        at = np.asarray(indices, np.int64)
        return at if self.stand_ins is None else self.stand_ins[at % len(self.stand_ins)]

    def _are_kept(self, at: Any) -> bool:
        return bool(self._states[at].min() == KEPT)

    def _gather(self, columns: Any, at: Any) -> Any:
        """NumPy copies on one thread, where torch's would compete with the step's."""

        def rows(column: torch.Tensor) -> torch.Tensor:
            batch = self._pools[id(column)].empty((len(at), *column.shape[1:]), column.dtype)
            if batch.numel():
                np.take(_as_bytes(column), at, axis=0, out=_as_bytes(batch), mode="wrap")
            return batch

        return map_tensors(columns, rows)

    def _forget_if_changed(self) -> None:
        if (version := self._versions.of(self._reading.wrapped)) != self._version:
            self._version, self._columns, epoch = version, None, self._running[os.getpid()]
            epoch.read, epoch.gathered = iter(()), None
            self._states = np.full(len(self._reading.wrapped), UNREAD, np.uint8)

    def _fill(self, at: Any, epoch: _WorkAhead) -> Any:
        """Read the rows that are missing. Return the batch itself if that was read, or if they do not fit."""
        states, read = self._states, None
        while (states[at] == COMING).any() and (read := next(epoch.read, None)):
            self._keep(*read)
            if not (states == COMING).any():
                epoch.read = iter(())  # which ends its workers
        if len(missing := at[states[at] < DRAWN]):
            self._keep(*(read := self._reading[missing.tolist()]))
        fits = states[at].min() >= DRAWN
        states[at[states[at] == DRAWN]] = UNREAD
        if read and read[0] == at.tolist():
            return read[1]
        return None if fits else self._reading[at.tolist()][1]

    @torch.inference_mode(False)  # or the rows could not be added to outside it
    def _keep(self, indices: list[int], batch: Any, drew: bool) -> None:
        self._states[indices] = UNREAD
        if not is_only_tensors(batch):
            return
        if self._columns is None:
            self._columns = map_tensors(
                batch, lambda part: BlockPool().empty((len(self._states), *part.shape[1:]), part.dtype)
            )
            self._row_bytes = sum(part[0].nbytes for part in tensors_in(batch))
        if _layout(batch) == _layout(self._columns):
            places = torch.tensor(indices) % len(self._states)
            for column, part in zip(tensors_in(self._columns), tensors_in(batch), strict=True):
                column.index_copy_(0, places, part)
            self._states[indices] = DRAWN if drew else KEPT

    def _read_ahead(self, missing: Any) -> Iterator[Any]:
        """Its workers' seeds come from a generator of its own, so that training draws what it did."""
        indices, options = list(dict.fromkeys(missing.tolist())), dict(self._options)
        size, self._epochs = options.pop("batch_size"), self._epochs + 1
        del options["drop_last"]
        yield from DataLoader(
            self._reading,
            batch_size=None,
            sampler=[indices[start : start + size] for start in range(0, len(indices), size)],
            collate_fn=tuple,
            generator=torch.Generator().manual_seed((torch.initial_seed() + self._epochs) % 2**63),
            **options,
        )


def _as_bytes(rows: torch.Tensor) -> Any:
    return rows.view(len(rows), -1).view(torch.uint8).numpy()


def _layout(batch: Any) -> tuple[Any, ...]:
    keys = list(batch) if isinstance(batch, Mapping) else None
    return keys, form(batch), [(each.dtype, each.shape[1:]) for each in tensors_in(batch)]


class _Reading(Wrapper):
    """Gives a list of indices, their batch, and whether reading it drew."""

    _guard: DrawGuard

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset, _guard=DrawGuard())

    def __getitem__(self, indices: Any) -> Any:
        fetch = partial(Reader(self.wrapped).fetch, indices)
        samples, drew = self._guard.call(fetch, {"dataset": self.wrapped})
        return indices, default_collate(samples), drew
