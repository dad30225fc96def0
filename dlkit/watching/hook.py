"""The hook on torch's loaders. It is in place only while some `with watch()` block is open."""

import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sized
from contextlib import ExitStack
from functools import wraps
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from dlkit.common import internals
from dlkit.timing.counting import Sizes, leading_size
from dlkit.watching.clock import Clock, is_asked_by_a_loop
from dlkit.watching.lane import BEGAN, CALL_FAILED, ENDED, STOPPED, Pass
from dlkit.watching.session import Session

_sessions: tuple[Session, ...] = ()
_undo, _lock = ExitStack(), threading.RLock()


class _Epoch:
    """What the hook keeps for an iterator."""

    def __init__(self, iterator: Any) -> None:
        key = id(iterator)
        self._forget = weakref.ref(iterator, lambda _: _end(_epochs.pop(key, None)))
        self.drawn: deque[Any] = deque()  # the indices of each batch that is on its way
        self.passes: dict[Session, Pass] = {}
        self.facts = internals.iterator_facts(iterator)
        self.workers = self.facts.workers or (None if self.facts.stream else 0)
        self.sizes = Sizes(self.facts.batch_size, self.facts.collate_fn)
        # Whom each batch is reported to, and the sessions and the thread for which that was worked out.
        self.timers: list[tuple[Clock, Pass]] = []
        self.sessions: tuple[Session, ...] | None = None
        self.thread = 0
        self.in_a_loop = False

    def bind(self, iterator: Any) -> None:
        """Find the timers. Drop indices from an abandoned epoch, and leave gaps for those never seen."""
        ahead = internals.batches_ahead(iterator)
        self.drawn = deque(([None] * ahead + list(self.drawn))[len(self.drawn) :])
        self.sessions, self.thread, self.timers = _sessions, threading.get_ident(), []
        for session, clock in _outermost():
            if session not in self.passes:
                self.passes[session] = session.begin(None, self.facts.dataset, self.workers)
            self.passes[session].drawn = self.drawn if self.facts.in_order else ()
            self.timers.append((clock, self.passes[session]))

    def count(self, batch: Any, keys: Any) -> int:
        """Return the samples in a batch whose indices are neither a list nor one int."""
        if self.facts.batched:
            return len(keys) if isinstance(keys, Sized) else self.sizes(batch)
        if type(keys) is slice:
            return leading_size(batch) or 1
        return len(keys) if type(keys) is range or getattr(keys, "ndim", 0) > 0 else 1


_epochs: dict[int, _Epoch] = {}  # by the id of each live iterator


def _end(epoch: _Epoch | None, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
    """An iterator is dropped as its loop breaks off, which ends that loop's last step."""
    if epoch and not exiting() and epoch.thread == threading.get_ident():
        for clock, own in epoch.timers:
            if not own.ended:
                clock.dropped(own, by_a_loop=epoch.in_a_loop)


def add(session: Session) -> None:
    """Report every loader to a session."""
    global _sessions
    with _lock:
        if not _sessions:
            iterator = internals.iterator_type()
            _replace(iterator, internals.next_index_name(), _drawing)
            _replace(iterator, "__next__", _fetching)
            _replace(*internals.worker_shutdown(), _stopping)
            _replace(DataLoader, "__iter__", _starting)
            if stateful := sys.modules.get("torchdata.stateful_dataloader"):
                _replace(stateful.StatefulDataLoader, "__iter__", _starting)
        _sessions = (*_sessions, session)


def remove(session: Session) -> None:
    global _sessions
    with _lock:
        _sessions = tuple(each for each in _sessions if each is not session)
        if not _sessions:
            _undo.close()
            _epochs.clear()


def _replace(owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    original = vars(owner)[name]
    setattr(owner, name, ours := wraps(original)(wrap(original)))

    def restore() -> None:
        if vars(owner)[name] is ours:  # if another tool has wrapped it since, ours stays and does nothing
            setattr(owner, name, original)

    _undo.callback(restore)


def _epoch_of(iterator: Any) -> _Epoch:
    return _epochs.get(id(iterator)) or _epochs.setdefault(id(iterator), _Epoch(iterator))


def _drawing(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def draw(iterator: Any) -> Any:
        keys = original(iterator)
        if _sessions and not (epoch := _epochs.get(id(iterator)) or _epoch_of(iterator)).facts.stream:
            epoch.drawn.append(keys)
        return keys

    return draw


def _starting(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def start(loader: Any) -> Any:
        workers = loader.num_workers or (None if isinstance(loader.dataset, IterableDataset) else 0)
        begun = {session: session.begin(loader, loader.dataset, workers) for session, _ in _outermost()}
        for session, own in begun.items():
            session.clock().enter(own)
            if getattr(type(loader).__iter__, "__wrapped__", None) is not original:
                own.record.subclass = type(loader).__name__
        outcome = CALL_FAILED
        try:
            iterator = original(loader)
            # A subclass may wrap torch's iterator in one of its own.
            for each in (iterator, *getattr(iterator, "__dict__", {}).values()) if begun else ():
                if isinstance(each, internals.iterator_type()):
                    epoch = _epoch_of(each)
                    epoch.sessions, epoch.passes = None, epoch.passes | begun
                    break
            outcome = BEGAN
            return iterator
        finally:
            for session, own in begun.items():
                session.clock().leave(own, outcome)

    return start


def _fetching(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def fetch(iterator: Any) -> Any:
        epoch = _epochs.get(id(iterator))
        if epoch is None or epoch.sessions is not _sessions or epoch.thread != threading.get_ident():
            if not _sessions:
                return original(iterator)
            epoch = _epoch_of(iterator)
            epoch.bind(iterator)
            epoch.in_a_loop = is_asked_by_a_loop()
        samples, keys = ENDED, None
        for clock, own in epoch.timers:
            clock.enter(own)
        try:
            batch = original(iterator)
            keys = epoch.drawn.popleft() if epoch.drawn else None
            samples = (
                len(keys) if type(keys) is list else 1 if type(keys) is int else epoch.count(batch, keys)
            )
            return batch
        except BaseException as error:
            if not isinstance(error, StopIteration):
                samples, keys = CALL_FAILED, epoch.drawn[0] if epoch.drawn else None
            epoch.sessions = None
            raise
        finally:
            for clock, own in epoch.timers:
                clock.leave(own, samples, keys if epoch.facts.in_order else None)

    return fetch


def _stopping(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def stop(iterator: Any) -> Any:  # torch calls it when an unfinished iterator is dropped
        passes = epoch.passes if (epoch := _epochs.get(id(iterator))) else {}
        timers = [(clock, passes[session]) for session, clock in _outermost() if session in passes]
        for clock, own in timers:
            clock.enter(own)
        try:
            return original(iterator)
        finally:
            for clock, own in timers:
                clock.leave(own, STOPPED, own.keys)

    return stop


def _outermost() -> list[tuple[Session, Clock]]:
    """Return the sessions in which this thread is not already inside a loader, with their clocks."""
    return [(session, clock) for session in _sessions if not (clock := session.clock()).inside]


def _forget_in_child() -> None:
    global _sessions, _lock
    _sessions, _lock = (), threading.RLock()
    _undo.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_in_child)
