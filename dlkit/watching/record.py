"""One loader's batches in a bounded space, with totals that stay exact."""

import heapq
import math
import struct
import threading
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dlkit.spec.loader import LoaderSpec
from dlkit.timing.trace import SECOND
from dlkit.watching.stalls import LEAST_NS, Stall, find_stalls, limits

# Times are nanoseconds. `time` is the batch's arrival, from the start of the watch.
ROW = np.dtype([(name, "i8") for name in ("epoch", "batch", "time", "samples", "wait", "step")])
ROW_FIELDS = ROW.itemsize // 8
pack_row = struct.Struct(f"{ROW_FIELDS}q").pack
# A run of batches: its last epoch and time, and its sums.
SPAN = np.dtype([(name, "i8") for name in ("epoch", "time", "batches", "wait", "step")])
CHUNK = 4096  # rows that are searched for stalls together
MOST_ROWS = 2**18  # the latest ones are kept, over all of a watch's loaders
MOST_SPANS = 1000
MOST_STALLS = 200  # the longest ones are kept, for each loader
ORDERS = 4
MOST_INDICES = 1024  # of one stalled batch

Rows = np.ndarray[Any, Any]


@dataclass(frozen=True)
class Totals:
    """Sums over every batch, whether its row was kept or not."""

    batches: int = 0
    samples: int = 0
    wait_s: float = 0.0
    step_s: float = 0.0
    stalls: int = 0

    @property
    def seconds(self) -> float:
        return self.wait_s + self.step_s

    @property
    def samples_per_s(self) -> float:
        return self.samples / self.seconds if self.seconds else math.nan

    @property
    def mean_step_s(self) -> float:
        return self.step_s / self.batches if self.batches else math.nan

    @property
    def wait_fraction(self) -> float:
        return self.wait_s / self.seconds if self.seconds else math.nan

    @property
    def headroom(self) -> float:
        return self.seconds / self.step_s if self.step_s else math.nan


@dataclass(frozen=True)
class History:
    """The finished rows of a loader."""

    totals: Totals = field(default_factory=Totals)
    stalls: tuple[Stall, ...] = ()
    chunks: tuple[Rows, ...] = ()  # the rows that are still kept
    recent: Rows = field(default_factory=lambda: np.empty(0, ROW))
    spans: Rows = field(default_factory=lambda: np.empty(0, SPAN))  # the whole run, coarsely

    @property
    def rows(self) -> Rows:
        return np.concatenate([np.empty(0, ROW), *self.chunks])

    @property
    def kept(self) -> int:
        return sum(map(len, self.chunks))

    def extended(self, rows: Rows, indices: dict[int, Any], workers: int | None) -> "History":
        """Add rows. `indices` are those of the slowest batches, by their place among the rows."""
        if not len(rows):
            return self
        recent, before = np.concatenate([self.recent, rows])[-CHUNK:], self.totals
        stalls = find_stalls(rows, recent, indices, workers)
        totals = Totals(
            before.batches + len(rows),
            before.samples + int(rows["samples"].sum()),
            before.wait_s + int(rows["wait"].sum()) / SECOND,
            before.step_s + int(rows["step"].sum()) / SECOND,
            before.stalls + len(stalls),
        )
        longest = heapq.nlargest(MOST_STALLS, [*self.stalls, *stalls], key=lambda stall: stall.seconds)
        spans = merged(np.concatenate([self.spans, as_spans(rows)]), math.ceil(totals.batches / MOST_SPANS))
        return History(totals, tuple(longest), (*self.chunks, rows), recent, spans)

    def with_unfinished(self, waits: Sequence[Stall], wait_s: float, workers: int | None) -> "History":
        """Add waits that gave no batch: the longest of them, and the time of all."""
        least_s = limits(self.recent, workers)[0] / SECOND
        stalls = [each for each in waits if each.seconds > least_s]
        totals = replace(
            self.totals, wait_s=self.totals.wait_s + wait_s, stalls=self.totals.stalls + len(stalls)
        )
        return replace(self, totals=totals, stalls=(*stalls, *self.stalls))

    def with_last_step(self, keys: Any) -> "History":
        """Mark the latest step as one that has not ended. It is a stall unless earlier ones were as long."""
        row = self.recent[-1]
        place, seconds = (int(row["epoch"]), int(row["batch"])), int(row["step"]) / SECOND
        others = [each for each in self.stalls if (each.epoch, each.batch, each.cause) != (*place, "loop")]
        if row["step"] <= limits(self.recent[:-1], None)[1]:
            return self
        stall = Stall(*place, seconds, "loop", as_list(keys), int(row["time"]) / SECOND, ended=False)
        totals = replace(self.totals, stalls=self.totals.stalls + 1 + len(others) - len(self.stalls))
        return replace(self, totals=totals, stalls=(stall, *others))


@dataclass(eq=False)
class Record:
    """All that is known of one loader. Any thread may add to it or read it."""

    name: str
    workers: int | None  # None where an epoch may be slow to start without them, as a stream's may
    peers: list["Record"]  # all of the watch's records, which share MOST_ROWS
    in_background: bool
    rank: int = 0
    ranks: int = 1  # on its machine
    source: LoaderSpec | None = None  # while it may be the one that takes longest
    device: str = "cpu"  # whose clock gave the times
    epochs: int = 0
    loaders: int = 0  # that have taken one another's place
    thread: int = field(default_factory=threading.get_ident)
    shared: bool = False  # other threads add to it too, so rows need the lock
    subclass: str = ""  # a DataLoader subclass whose own work on each batch was counted in the steps
    interleaved: int = 0  # batches that came straight after another loader's
    peek: tuple["array[int]", int] | None = None  # where the step of a first epoch of one batch is kept
    usual_ns: float = 0.0  # the longest of the recent steps
    # Over ordinary steps: their time, the time that the loop's thread spent in them, and the CPU time.
    step_ns: int = 0
    host_ns: int = 0
    cpu_ns: int = 0
    orders: list[Any] = field(default_factory=list)  # the first batch's keys in each of the first epochs
    failed: list[Stall] = field(default_factory=list)  # the longest waits that ended in an exception
    failed_s: float = 0.0  # all of those
    broke_off: bool = False  # in the latest batch's step
    last_keys: Any = None  # of that batch
    # What is going on now, as of the latest reading: a wait, or a step's nanoseconds and keys.
    waiting: Stall | None = None
    stepping: tuple[int, Any] | None = None
    history: History = field(default_factory=History)
    live: "array[int]" = field(default_factory=lambda: array("q"))  # the rows after `history`, flat
    slowest: list[tuple[int, int, Any]] = field(default_factory=list)  # a heap of wait, row and indices
    lock: Any = field(default_factory=threading.RLock)

    def add(self, row: tuple[int, ...], keys: Any) -> tuple["array[int]", int]:
        """Add a row, and return where its step is kept."""
        if len(self.live) >= CHUNK * ROW_FIELDS:
            self._file_away()
        with self.lock:
            live = self.live
            if row[4] > LEAST_NS and keys is not None:
                push = heapq.heappushpop if len(self.slowest) == MOST_STALLS else heapq.heappush
                push(self.slowest, (row[4], len(live) // ROW_FIELDS, as_list(keys)))
            live.frombytes(pack_row(*row))
            return live, len(live) - 1

    def add_failed(self, wait: Stall) -> None:
        self.failed_s += wait.seconds
        self.failed = heapq.nlargest(MOST_STALLS, [*self.failed, wait], key=lambda each: each.seconds)

    def note_order(self, keys: Any) -> None:
        if len(self.orders) < ORDERS:
            self.orders.append(keys)

    def read(self) -> History:
        """Return the history up to now."""
        waiting, (step_ns, keys) = self.waiting, self.stepping or (0, self.last_keys)
        history = self._finished(step_ns)
        if (step_ns or self.broke_off) and len(history.recent):
            history = history.with_last_step(keys)
        if waiting:
            return history.with_unfinished(
                [*self.failed, waiting], self.failed_s + waiting.seconds, self.workers
            )
        return history.with_unfinished(self.failed, self.failed_s, self.workers) if self.failed else history

    def _finished(self, last_step_ns: int = 0) -> History:
        with self.lock:
            rows = np.frombuffer(bytearray(self.live.tobytes()), ROW)
            rows["step"][-1:] += last_step_ns
            return self.history.extended(rows, {row: keys for _, row, keys in self.slowest}, self.workers)

    def _file_away(self) -> None:
        with self.lock:
            self.history, self.live, self.slowest = self._finished(), array("q"), []
        if sum(each.history.kept for each in self.peers) > MOST_ROWS:
            largest = max(self.peers, key=lambda each: each.history.kept)
            with largest.lock:
                largest.history = replace(largest.history, chunks=largest.history.chunks[1:])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.RLock())


def as_spans(rows: Rows) -> Rows:
    spans = np.ones(len(rows), SPAN)
    for name in ("epoch", "time", "wait", "step"):
        spans[name] = rows[name]
    return spans


def merged(spans: Rows, size: int) -> Rows:
    """Join neighbouring spans into ones of about `size` batches."""
    groups = (np.cumsum(spans["batches"]) - 1) // size
    starts = np.flatnonzero(np.diff(groups, prepend=-1))
    joined = spans[[*(starts[1:] - 1), len(spans) - 1]]
    for name in ("batches", "wait", "step"):
        joined[name] = np.add.reduceat(spans[name], starts)
    return joined


def as_list(keys: Any) -> list[Any] | None:
    if keys is None:
        return None
    plain = keys.tolist() if hasattr(keys, "tolist") else keys
    many = isinstance(plain, (list, tuple, range))
    return list(plain[:MOST_INDICES]) if many else [plain]
