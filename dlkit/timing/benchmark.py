"""Timing any iterable in this process."""

import math
import operator
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice, repeat
from typing import Any

from torch.utils.data import DataLoader

from dlkit.common import arguments
from dlkit.common.progress import progress_bar
from dlkit.common.words import plural
from dlkit.loading.criteo import CriteoBinDataset
from dlkit.loading.light import LightDataLoader
from dlkit.loading.tensors import TensorDataLoader
from dlkit.timing.counting import counted, length_of, rows_in
from dlkit.timing.result import Timing

CHECKPOINTS = 512
DRAW_S = 0.25

BatchSize = int | Callable[[Any], int] | None
Mark = tuple[int, int, int]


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
    budget_ns = math.inf if budget_s is None else arguments.seconds("budget_s", budget_s) * 1e9
    return _time(ds, num_iter, batch_size, budget_ns, detailed=False)


def raw_benchmark(
    ds: Iterable[Any], *, num_iter: int | None = None, batch_size: BatchSize = 1, detailed_stats: bool = False
) -> Timing:
    """Time `ds` as `benchmark` does. `detailed_stats` keeps every batch's time in `durations_ns`."""
    return _time(
        ds, num_iter, batch_size, math.inf, detailed=arguments.flag("detailed_stats", detailed_stats)
    )


def _time(
    ds: Iterable[Any], num_iter: int | None, batch_size: BatchSize, budget_ns: float, *, detailed: bool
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

    marks: list[Mark] = []
    stamps: list[int] | None = [] if detailed else None
    known = [total for total in (num_iter, length_of(ds)) if total]
    with _bar(marks, min(known, default=None)):
        start = time.perf_counter_ns()
        ran_out = _drain(ds, num_iter, count, start + budget_ns, marks, stamps)
    if not marks:
        raise ValueError(
            f"The {type(ds).__name__} is empty or already used up; pass one with at least one item."
        )

    checkpoints = tuple((n, int(examples) if count else n * each, at) for n, examples, at in marks)
    batches, examples, end = checkpoints[-1]
    if ran_out and num_iter is not None and batches < num_iter:
        message = f"The iterable ended after {plural(batches, 'item')}, short of num_iter={num_iter}."
        warnings.warn(message, stacklevel=3)
    durations = None if stamps is None else list(map(operator.sub, stamps[:batches], [start, *stamps]))
    return Timing(batches, examples, batch_size, start, checkpoints[0][2], end, durations, checkpoints)


def _drain(
    ds: Iterable[Any],
    num_iter: int | None,
    count: Callable[[Any], int] | None,
    deadline: float,
    marks: list[Mark],
    stamps: list[int] | None,
) -> bool:
    """The timed loop. It thins `marks` as it goes, and says whether the items ran out."""
    clock, timed = time.perf_counter_ns, deadline < math.inf
    batches = examples = now = 0
    stride = mark_at = 1
    ran_out = False
    try:
        for batch in islice(_items(ds), num_iter):
            now = clock()
            batches += 1
            if count is not None:
                examples += count(batch)
            if stamps is not None:
                stamps.append(now)
            if batches == mark_at:
                marks.append((batches, examples, now))
                if len(marks) > CHECKPOINTS:
                    del marks[1::2]
                    stride *= 2
                mark_at += stride
            if timed and now >= deadline:
                break
        else:
            ran_out = True
    except KeyboardInterrupt:
        if not marks:
            raise
    if marks and marks[-1][0] != batches:
        marks.append((batches, examples, now))
    return ran_out


def _items(ds: Any) -> Iterable[Any]:
    """Bound a map-style dataset by its length, as it need not raise IndexError at its end."""
    if not isinstance(ds, Iterable) and (length := length_of(ds)) is not None:
        return map(ds.__getitem__, range(length))
    items: Iterator[Any] = iter(ds)
    return items


def _true_counts(ds: Iterable[Any]) -> tuple[Iterable[Any], Callable[[Any], int] | None]:
    if isinstance(ds, DataLoader):
        return counted(ds)
    if isinstance(ds, (TensorDataLoader, LightDataLoader)):
        whole, rest = divmod(
            ds.data_length() if isinstance(ds, TensorDataLoader) else len(ds.data), ds.batch_size
        )
        return ds, partial(next, chain(repeat(ds.batch_size, whole), [rest]))
    if isinstance(ds, CriteoBinDataset):
        return ds, rows_in
    return ds, None


@contextmanager
def _bar(marks: list[Mark], total: int | None) -> Iterator[None]:
    """Draw the progress from another thread, so that the timed one never does."""
    finished = threading.Event()
    with progress_bar(total=total, unit="batch", mininterval=0) as bar:

        def draw() -> None:
            bar.update((marks[-1][0] if marks else 0) - bar.n)

        def keep_drawing() -> None:
            while not finished.wait(DRAW_S):
                draw()

        thread = threading.Thread(target=keep_drawing, daemon=True)
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()
            draw()
