"""The loaders that one watch has seen, and the clock of each thread that used them."""

import os
import re
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from dlkit.common import distributed
from dlkit.common.objects import is_library
from dlkit.common.setting import AXES
from dlkit.spec.frameworks import INNER
from dlkit.spec.loader import LoaderSpec
from dlkit.timing.costs import STALL_S
from dlkit.timing.trace import SECOND
from dlkit.watching.clock import Clock
from dlkit.watching.lane import Pass
from dlkit.watching.record import Record
from dlkit.watching.whole import Span, Whole

MOST_LOADERS = 32  # any further ones share a record
KEPT_SOURCES = 3
FRAMEWORKS = ("lightning", "lightning_fabric", "pytorch_lightning", "transformers")
# By the nearest of these functions of Lightning or the Trainer among a loader's callers.
_ROLES = {
    **dict.fromkeys(("fit", "train"), "training"),
    **dict.fromkeys(("validate", "evaluate", "_run_sanity_check", "on_advance_end"), "validation"),
    "test": "test",
    "predict": "prediction",
}
OTHERS = "other loaders"


class Session:
    """Gives each loader a record.

    Args:
        variables: The user's global variables, which name the loaders.
    """

    def __init__(
        self, variables: Mapping[str, Any], records: list[Record] | None = None, spans: Sequence[Span] = ()
    ) -> None:
        self.records = records or []
        self.blocks = 0  # that are open
        self.had_children = False  # other processes did work in a block
        self._spans = list(spans)  # that have ended
        self._opened: float | None = None  # when the present one began
        self._cell: object = None  # the notebook cell that it began in
        self._children_s = 0.0
        self._variables, self._thread = variables, threading.current_thread()
        self._began = time.perf_counter_ns()
        self._clocks: dict[int, Clock] = {}
        self._latest: dict[Record, tuple[Callable[[], Any], Any]] = {}  # each one's loader, and its likeness
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, ({}, self.ranked(), self.whole().spans)

    def __del__(self) -> None:
        self.records.clear()  # each holds this list, and that cycle would keep the user's datasets alive

    def clock(self) -> Clock:
        thread = threading.get_ident()
        return self._clocks.get(thread) or self._clocks.setdefault(thread, Clock(self._began))

    def begin(self, loader: Any, dataset: Any, workers: int | None, label: str | None = None) -> Pass:
        """Begin an epoch. `loader` is None for an iterator that was made before the watch."""
        with self._lock:
            known = (
                each for each, (ref, _) in self._latest.items() if loader is not None and ref() is loader
            )
            if not self.blocks and (self._opened is None or self._cell != _cell()):
                self._open_span()
            record = next(known, None) or self._record_for(loader, dataset, workers, label)
            record.rank, record.ranks = distributed.rank(), distributed.local_ranks()
            if record.source is None and isinstance(loader, DataLoader) and record.name != OTHERS:
                record.source = LoaderSpec.of(loader)
            return Pass(record)

    def enter(self) -> None:
        if not self.blocks:
            self._open_span()
            self._thread = threading.current_thread()
            self._children_s = os.times().children_user
        self.blocks += 1

    def leave(self, *, raised: bool) -> None:
        """End a block, and with the last one the steps that are in progress."""
        if self.blocks == 1:
            for clock in list(self._clocks.values()):
                clock.end_step(clock.latest, in_step=raised)
            self._spans, self._opened = self._covered(), None
            self.had_children = os.times().children_user - self._children_s > STALL_S
        self.blocks -= 1

    def ranked(self, *, patient: bool = True) -> list[Record]:
        """Return the loaders that gave a batch or stalled, as of now, the one that took longest first."""
        for record in self.records[:]:
            record.waiting = record.stepping = None
        for thread, clock in list(self._clocks.items()):
            clock.catch_up(patient=patient)
            # In the loop's own thread, a reader is itself the step.
            if (
                self._opened is not None
                and thread != threading.get_ident()
                and thread in map(_ident, threading.enumerate())
            ):
                clock.note_unfinished()
        totals = {record: record.read().totals for record in self.records[:]}
        seen = (record for record, own in totals.items() if own.batches or own.stalls)
        return sorted(seen, key=lambda record: -totals[record].seconds)

    def whole(self) -> Whole:
        return Whole.of(self._covered(), [record.read() for record in self.ranked()])

    def _now_s(self) -> float:
        return (time.perf_counter_ns() - self._began) / SECOND

    def _open_span(self) -> None:
        self._spans, self._opened, self._cell = self._covered(), self._now_s(), _cell()

    def _covered(self) -> list[Span]:
        """A loop outside any block counts from its first epoch to its latest, within one notebook cell."""
        if self._opened is None:
            return self._spans
        active = [clock.last_active / SECOND for clock in list(self._clocks.values())]
        return [*self._spans, (self._opened, self._now_s() if self.blocks else max([self._opened, *active]))]

    def loader_of(self, record: Record) -> Any:
        """Return the user's own loader, if it still exists."""
        return self._latest[record][0]() if record in self._latest else None

    def _record_for(self, loader: Any, dataset: Any, workers: int | None, label: str | None) -> Record:
        """Continue the record of a loader that this one replaces, or else start one."""
        framework = _framework_in_use()  # it makes loaders anew while it still has the old ones
        likeness = _likeness(loader, dataset, framework == "transformers")
        alike = (
            r for r, (ref, own) in self._latest.items() if own == likeness and (framework or ref() is None)
        )
        if (record := next(alike, None)) is None:
            if len(self.records) > MOST_LOADERS:
                return self.records[-1]
            self._release_sources()
            name = OTHERS if len(self.records) == MOST_LOADERS else label or self._name(loader, dataset)
            record = Record(name, workers, self.records, threading.current_thread() is not self._thread)
            self.records.append(record)
        record.loaders += 1
        try:
            self._latest[record] = weakref.ref(loader), likeness
        except TypeError:
            self._latest[record] = (lambda: loader), likeness
        return record

    def _release_sources(self) -> None:
        """Let go of the data of loaders that are gone, unless they may yet be the one that takes longest."""
        if sum(record.source is not None for record in self.records) > KEPT_SOURCES:
            for record in self.ranked(patient=False)[KEPT_SOURCES:]:
                record.source = record.source if self.loader_of(record) is not None else None

    def _name(self, loader: Any, dataset: Any) -> str:
        taken, name = {record.name for record in self.records}, self._variable_of(loader)
        if name is None:
            name = f"{role} ({type(dataset).__name__})" if (role := _role()) else type(dataset).__name__
        if name in taken and isinstance(loader, DataLoader):
            shuffled = LoaderSpec.of(loader).setting.shuffle
            if all(each.source and each.source.setting.shuffle != shuffled for each in self.records):
                name += " (shuffled)" if shuffled else " (in order)"
        names = (name, *(f"{name} {number}" for number in range(2, len(taken) + 2)))
        return next(each for each in names if each not in taken)

    def _variable_of(self, loader: Any) -> str | None:
        """An entry of a dict, as in `loaders["val"]`, says more than the loop's variable that holds it."""
        if loader is None:
            return None
        variables = {name: value for name, value in list(self._variables.items()) if not name.startswith("_")}
        entries = {
            f"{name}[{key}]": each
            for name, value in variables.items()
            if type(value) is dict and len(value) <= MOST_LOADERS
            for key, each in list(value.items())
        }
        for name, value in (entries | variables).items():
            if value is loader or (issubclass(type(value), DataLoader) and vars(value).get(INNER) is loader):
                return name
        return None


def _likeness(loader: Any, dataset: Any, remade: bool) -> tuple[Any, ...]:
    """Return what two loaders share if one replaces the other. A `remade` dataset is known by its length."""
    if not isinstance(loader, DataLoader):
        return (id(dataset),)
    sampler: Any = getattr(loader.batch_sampler, "sampler", loader.sampler)
    whole = isinstance(sampler, (RandomSampler, SequentialSampler, DistributedSampler))
    data = len(sampler) if remade and whole else id(dataset)
    order = type(sampler) if whole or remade else id(sampler)
    options = [getattr(loader, name, None) for name in AXES]
    return type(dataset), data, order, getattr(loader.batch_sampler, "batch_size", None), *options


def _framework_in_use() -> str | None:
    names = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    return next((package for name in names if (package := name.partition(".")[0]) in FRAMEWORKS), None)


def _role() -> str:
    """Say what a loader is for, if the functions that begin its epoch tell."""
    for frame, _ in traceback.walk_stack(None):
        package, function = str(frame.f_globals.get("__name__")).partition(".")[0], frame.f_code.co_name
        if package in FRAMEWORKS and function in _ROLES:
            return _ROLES[function]
        if not is_library(frame.f_code.co_filename) and re.match(r"_?(val|eval)(id|u|_|$)", function):
            return "validation"
    return "" if torch.is_grad_enabled() else "validation"


def _cell() -> object:
    ipython = sys.modules.get("IPython")
    return getattr(ipython and ipython.get_ipython(), "execution_count", None)


def _ident(thread: threading.Thread) -> int | None:
    return thread.ident
