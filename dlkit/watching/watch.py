"""Recording the user's own loop. pandas is imported only on use, to spare training scripts."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from dlkit.common import internals
from dlkit.common.cards import Card, ShownAsCard
from dlkit.spec.shell import Shell
from dlkit.timing.counting import Sizes
from dlkit.timing.trace import SECOND
from dlkit.watching import card, hook
from dlkit.watching.clock import is_asked_by_a_loop
from dlkit.watching.lane import BEGAN, CALL_FAILED, ENDED, Pass
from dlkit.watching.record import ROW, Record
from dlkit.watching.session import Session

if TYPE_CHECKING:
    import pandas as pd


_SUMMARY = {
    "loader": "string",
    **dict.fromkeys(("rank", "batches", "samples"), "int64"),
    **dict.fromkeys(("samples_per_s", "wait_fraction", "step_s", "headroom"), "float64"),
}
_STALLS = {
    "loader": "string",
    "epoch": "int64",
    "batch": "int64",
    "seconds": "float64",
    "cause": "string",
    "indices": "object",
}


def watch(data: Iterable[Any] | None = None, *, label: str | None = None) -> "Watch":
    """Record how long your own loop waits for data, and where it stalls.

    In `with watch() as run:`, every torch DataLoader that is iterated is recorded. For any other loader,
    loop over `run = watch(loader)` in its place.

    Args:
        data: An iterable of batches.
        label: A name for the run, and for `data`.
    """
    if isinstance(data, (str, bytes)) or not (
        data is None or isinstance(data, Iterable) or hasattr(type(data), "__getitem__")
    ):
        raise TypeError(
            f"data={data!r:.60} is not an iterable of batches. Pass your loader, or pass nothing "
            "and train inside `with dlkit.watch() as run:`. To name the run, pass label=."
        )
    parts = data.values() if isinstance(data, dict) else data if isinstance(data, (list, tuple)) else ()
    if isinstance(next(iter(parts), None), DataLoader):
        raise TypeError(
            f"data is a {type(data).__name__} of loaders. To watch them all, pass nothing and train inside "
            "`with dlkit.watch() as run:`."
        )
    if label is not None and not isinstance(label, str):
        raise TypeError(f"label={label!r} is not text; pass a name for the run.")
    return Watch(Session(internals.calling_frame().f_globals), data, label)


class Watch(ShownAsCard):
    """The record of a run, which may be read while it goes on."""

    def __init__(self, session: Session, data: Any, label: str | None, only: str | None = None) -> None:
        self.session, self.label, self._data, self._only = session, label, data, only

    def __reduce__(self) -> tuple[Any, ...]:
        data = Shell.of(self._data).make() if isinstance(self._data, DataLoader) else self._data
        return Watch, (self.session, data, self.label, self._only)

    def only(self, name: str) -> "Watch":
        """Return the run of one loader, by its name in `summary`. It goes wherever a run does."""
        names = [record.name for record in self.session.ranked()]
        if not isinstance(name, str) or name not in names:
            known = f"pass one of {names}" if names else "it has seen no batch yet"
            raise ValueError(f"This run has no loader named {name!r:.60}; {known}.")
        return Watch(self.session, None, self.label, name)

    def records(self) -> list[Record]:
        """Return its loaders, the one that took longest first."""
        return [record for record in self.session.ranked() if self._only in (None, record.name)]

    @property
    def summary(self) -> "pd.DataFrame":
        """A row a loader, the one that took longest first."""
        return _summary(self.records())

    @property
    def batches(self) -> "pd.DataFrame":
        """A row a batch, in the order of arrival. A very long run keeps only its latest."""
        return _batches(self.records())

    @property
    def stalls(self) -> "pd.DataFrame":
        """A row a stall, in the order that they happened."""
        return _stalls(self.records())

    def __enter__(self) -> Self:
        if not self.session.blocks:
            hook.add(self.session)
        self.session.enter()
        return self

    def __exit__(self, error: object = None, *_: object) -> None:
        if self.session.blocks == 1:
            hook.remove(self.session)
        self.session.leave(raised=error is not None)

    def __iter__(self) -> Iterator[Any]:
        data, clock = self._iterable(), self.session.clock()
        dataset, workers, sizes = data, None, Sizes(None, None)
        if isinstance(data, DataLoader):
            dataset, sizes = data.dataset, Sizes(data.batch_size, data.collate_fn)
            workers = data.num_workers or (None if isinstance(dataset, IterableDataset) else 0)
        own = self.session.begin(data, dataset, workers, self.label)
        clock.enter(own)
        outcome = CALL_FAILED
        try:
            batches, outcome = iter(data), BEGAN
        finally:
            clock.leave(own, outcome)
        return _Batches(batches, self.session, own, sizes)

    def __len__(self) -> int:
        return len(self._iterable())

    def __bool__(self) -> bool:
        return True

    def _repr_card_(self) -> Card:
        return card.watch_card(self.session, self.records(), self.label, alone=self._only is not None)

    def _iterable(self) -> Any:
        if self._data is None:
            raise TypeError("This watch has no loader of its own. Loop over dlkit.watch(loader) instead.")
        return self._data


class _Batches:
    """One epoch of a watched iterable. Unlike a generator, it goes on after the iterable has raised."""

    def __init__(self, batches: Iterator[Any], session: Session, own: Pass, sizes: Sizes) -> None:
        self._batches, self._session, self._own, self._sizes = batches, session, own, sizes
        self._stepping = False
        self._in_a_loop: bool | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        clock, samples = self._session.clock(), CALL_FAILED
        if self._in_a_loop is None:
            self._in_a_loop = is_asked_by_a_loop()
        clock.enter(self._own)
        try:
            batch = next(self._batches)
            samples = self._sizes(batch)
            return batch
        except StopIteration:
            samples = ENDED
            raise
        finally:
            self._stepping = samples >= 0
            clock.leave(self._own, samples)

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """End the last step of a loop that left early. At exit, this module's names may be gone."""
        if self._stepping and not exiting():
            self._session.clock().dropped(self._own, by_a_loop=bool(self._in_a_loop))


def _summary(records: Sequence[Record]) -> "pd.DataFrame":
    import pandas as pd

    rows = []
    for record in records:
        own = record.read().totals
        figures = own.samples_per_s, own.wait_fraction, own.mean_step_s, own.headroom
        rows.append((record.name, record.rank, own.batches, own.samples, *figures))
    return pd.DataFrame(rows, columns=list(_SUMMARY)).astype(_SUMMARY)


def _batches(records: Sequence[Record]) -> "pd.DataFrame":
    import pandas as pd

    each = [record.read().rows for record in records]
    rows = np.concatenate([np.empty(0, ROW), *each])
    names = np.repeat(np.array([record.name for record in records], object), [len(own) for own in each])
    columns = {
        "loader": pd.array(names, "string"),
        "epoch": rows["epoch"],
        "batch": rows["batch"],
        "time_s": rows["time"] / SECOND,
        "samples": rows["samples"],
        "wait_s": rows["wait"] / SECOND,
        "step_s": rows["step"] / SECOND,
    }
    return pd.DataFrame(columns).sort_values("time_s", kind="stable", ignore_index=True)


def _stalls(records: Sequence[Record]) -> "pd.DataFrame":
    import pandas as pd

    found = sorted(
        ((record.name, stall) for record in records for stall in record.read().stalls),
        key=lambda pair: pair[1].time_s,
    )
    rows = [(name, each.epoch, each.batch, each.seconds, each.cause, each.indices) for name, each in found]
    return pd.DataFrame(rows, columns=list(_STALLS)).astype(_STALLS)
