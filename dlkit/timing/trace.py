"""The raw timestamps of a loop, and the recorder that takes them."""

import time
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

SECOND = 10**9  # a trace's times are `time.perf_counter_ns` readings


@dataclass(frozen=True)
class LoaderShape:
    """What the figures depend on besides the timestamps."""

    round_size: int = 1  # the batches in one round of the workers
    backlog: int = 0  # the most batches that are loaded ahead of the loop
    restarts: bool = False  # workers are started anew in each epoch
    stream: bool = False
    length: int | None = None  # in batches; for a stream it is only what its `__len__` claims
    ranks: int = 1  # loaders that meet at every batch; a row counts the samples of them all
    last_share: float = 1.0  # how full an epoch's last batch is
    fixed_step_s: float = 0.0  # the length of a step that is the same for any batch

    def steady_s(self, samples: float, samples_per_s: float) -> float:
        """Return the time for an epoch's samples at a steady pace."""
        return samples / samples_per_s + (1 - self.last_share) * self.fixed_step_s


@dataclass
class Epoch:
    """One pass over the iterable, whole or in part."""

    row: int  # of its first batch
    start: int
    ready: int  # when the last worker had started
    held: int = 0  # how long the first worker was made to wait for the others
    draw_s: float = 0.0  # how long the sampler took to give its first indices
    whole: bool = False


@dataclass
class Trace:
    """A row for each batch that was kept, in five arrays. `batches` and `samples` are running totals."""

    shape: LoaderShape = field(default_factory=LoaderShape)
    batches: "array[int]" = field(default_factory=partial(array, "q"))
    samples: "array[int]" = field(default_factory=partial(array, "q"))
    asked: "array[int]" = field(default_factory=partial(array, "q"))
    arrived: "array[int]" = field(default_factory=partial(array, "q"))
    done: "array[int]" = field(default_factory=partial(array, "q"))
    epochs: list[Epoch] = field(default_factory=list)
    warm_from: int = 0  # the first row that a slow early step did not disturb
    window: range = range(0)  # the rows of the steady state, if one was found
    repeatable: bool = True  # false for data that could be read only once

    def __len__(self) -> int:
        return len(self.done)

    @property
    def columns(self) -> tuple["array[int]", ...]:
        return self.batches, self.samples, self.asked, self.arrived, self.done

    def rows(self, epoch: int) -> range:
        """Return the rows of an epoch."""
        later = self.epochs[epoch + 1 : epoch + 2]
        return range(self.epochs[epoch].row, later[0].row if later else len(self))

    def samples_in(self, rows: range) -> int:
        return self.samples[rows[-1]] - (self.samples[rows[0] - 1] if rows[0] else 0)

    def seconds_in(self, rows: range) -> float:
        """Return the time from asking for the first of these batches to being done with the last."""
        return (self.done[rows[-1]] - self.asked[rows[0]]) / SECOND

    def waits(self, rows: range) -> list[float]:
        return [(self.arrived[row] - self.asked[row]) / SECOND for row in rows]

    def steps(self, rows: range) -> list[float]:
        return [(self.done[row] - self.arrived[row]) / SECOND for row in rows]


class Recorder:
    """Fills a trace from the iterables that it is given, each as one epoch.

    Args:
        count: Gives the samples in a batch. Without it no samples are counted.
        most_rows: Above this many, every other row is dropped, so that memory stays flat. The first and the
            last batch always have a row.
    """

    def __init__(
        self, trace: Trace, count: Callable[[Any], int] | None, most_rows: int | None = None
    ) -> None:
        self.trace = trace
        self._count, self._most_rows = count, most_rows
        self._stride = 1

    def record(
        self,
        start: Callable[[], Iterable[Any]],
        stop: Callable[[int], bool] | None = None,
        *,
        drain: bool = False,
    ) -> Iterator[Any]:
        """Yield the batches of `start()` until they run out or `stop(time)` is true.

        `stop` may move the latest `done` time forward. With `drain`, batches are dropped and none is yielded.
        """
        trace, count, clock = self.trace, self._count, time.perf_counter_ns
        batches, samples = (trace.batches[-1], trace.samples[-1]) if trace else (0, 0)
        keep_at = batches + 1
        asked = arrived = done = clock()
        trace.epochs.append(Epoch(len(trace), start=done, ready=done))
        try:
            for batch in start():
                asked = done
                done = arrived = clock()
                if count is not None:
                    samples += count(batch)
                batches += 1
                if not drain:
                    yield batch
                    done = clock()
                if batches == keep_at:
                    keep_at += self._keep(batches, samples, asked, arrived, done)
                if stop is not None:
                    if stop(done):
                        return
                    if not drain:
                        done = max(done, trace.done[-1])
            trace.epochs[-1].whole = True
        finally:
            complete = min(map(len, trace.columns))  # an interrupt may have left half a row
            for column in trace.columns:
                del column[complete:]
            if batches > (trace.batches[-1] if trace else 0):
                self._keep(batches, samples, asked, arrived, done)

    def _keep(self, batches: int, samples: int, asked: int, arrived: int, done: int) -> int:
        """Add a row, and return the number of batches until the next one."""
        trace = self.trace
        trace.batches.append(batches)
        trace.samples.append(int(samples))
        trace.asked.append(asked)
        trace.arrived.append(arrived)
        trace.done.append(done)
        if self._most_rows and len(trace) > self._most_rows:
            for column in trace.columns:
                del column[1::2]
            self._stride *= 2
        return self._stride
