"""Timing any iterable in this process."""

import operator
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from dlkit.common import arguments
from dlkit.common.progress import progress_bar
from dlkit.common.words import plural
from dlkit.loading.criteo import CriteoBinDataset
from dlkit.spec.loader import FAST_LOADERS, AsStream
from dlkit.timing.counting import count_of, counted, length_of, rows_in
from dlkit.timing.result import Timing
from dlkit.timing.trace import SECOND, Recorder, Trace

CHECKPOINTS = 512
REDRAW_S = 0.25

BatchSize = int | Callable[[Any], int] | None


def benchmark(
    ds: Iterable[Any],
    *,
    num_iter: int | None = None,
    batch_size: BatchSize = None,
    budget_s: float | None = None,
) -> Timing:
    """Time one pass over `ds`, with the first batch apart from the rest.

    Args:
        ds: Any iterable, sized or not.
        num_iter: The most batches to fetch.
        batch_size: The examples in each item, or a function of the item that says. Left out, a loader's
            samples are counted truly and other items count as one.
        budget_s: Stop at the first batch after this many seconds.

    An interrupt ends the pass and returns what was timed.
    """
    budget_s = None if budget_s is None else arguments.seconds("budget_s", budget_s)
    return _time(ds, num_iter, batch_size, budget_s, detailed=False)


def raw_benchmark(
    ds: Iterable[Any], *, num_iter: int | None = None, batch_size: BatchSize = 1, detailed_stats: bool = False
) -> Timing:
    """Time `ds` as `benchmark` does. `detailed_stats` keeps every batch's time in `durations_ns`."""
    return _time(ds, num_iter, batch_size, None, detailed=arguments.flag("detailed_stats", detailed_stats))


def _time(
    ds: Iterable[Any], num_iter: int | None, batch_size: BatchSize, budget_s: float | None, *, detailed: bool
) -> Timing:
    if not (isinstance(ds, Iterable) or hasattr(ds, "__getitem__")):
        raise TypeError(f"ds is a {type(ds).__name__}, which cannot be iterated; pass a loader or a dataset.")
    if num_iter is not None:
        num_iter = arguments.whole("num_iter", num_iter)
    count: Callable[[Any], int] | None = None
    each = 1
    if callable(batch_size):
        count = batch_size
    elif batch_size is not None:
        each = arguments.whole("batch_size", batch_size)
    else:
        ds, count = _true_counts(ds)

    trace = Trace()
    recorder = Recorder(trace, count, None if detailed else CHECKPOINTS)
    known = [total for total in (num_iter, length_of(ds)) if total]
    with _bar(trace, min(known, default=None)):
        stop = None if budget_s is None else partial(operator.le, time.perf_counter_ns() + budget_s * SECOND)
        try:
            deque(recorder.record(lambda: islice(_items(ds), num_iter), stop, drain=True))
        except KeyboardInterrupt:
            if not trace:
                raise
    if not trace:
        raise ValueError(
            f"The {type(ds).__name__} is empty or already used up; pass one with at least one item."
        )

    stride = 1 << (max(0, len(trace) - 2) // CHECKPOINTS).bit_length()
    checkpoints = tuple(
        (trace.batches[row], trace.samples[row] if count else trace.batches[row] * each, trace.arrived[row])
        for row in (*range(0, len(trace) - 1, stride), -1)
    )
    (epoch,), (batches, examples, end) = trace.epochs, checkpoints[-1]
    if epoch.whole and num_iter is not None and batches < num_iter:
        message = f"The iterable ended after {plural(batches, 'item')}, short of num_iter={num_iter}."
        warnings.warn(message, stacklevel=3)
    durations = list(map(operator.sub, trace.arrived, trace.asked)) if detailed else None
    return Timing(batches, examples, batch_size, epoch.start, trace.arrived[0], end, durations, checkpoints)


def _items(ds: Any) -> Iterable[Any]:
    """Bound a map-style dataset by its length, as it need not raise IndexError at its end."""
    if not isinstance(ds, Iterable) and (length := length_of(ds)) is not None:
        return map(ds.__getitem__, range(length))
    items: Iterator[Any] = iter(ds)
    return items


def _true_counts(ds: Iterable[Any]) -> tuple[Iterable[Any], Callable[[Any], int] | None]:
    if isinstance(ds, DataLoader):
        return counted(ds)
    if isinstance(ds, FAST_LOADERS):
        return ds, count_of(AsStream(ds))
    if isinstance(ds, CriteoBinDataset):
        return ds, rows_in
    return ds, None


@contextmanager
def _bar(trace: Trace, total: int | None) -> Iterator[None]:
    """Draw the progress from another thread, so that the timed one never does."""
    finished = threading.Event()
    with progress_bar(total=total, unit="batch", mininterval=0, leave=False) as bar:

        def draw() -> None:
            bar.update((trace.batches[-1] if trace else 0) - bar.n)

        def keep_drawing() -> None:
            while not finished.wait(REDRAW_S):
                draw()

        thread = threading.Thread(target=keep_drawing, daemon=True)
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()
            draw()
