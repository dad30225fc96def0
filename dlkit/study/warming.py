"""Timing cached data as the epochs after the first find it.

A trial sees a second, and a cache fills in an epoch. So a job first reads a few samples, and then reads those
in place of all that a full cache would hold.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from dlkit.caching import store
from dlkit.caching.datasets import Wrapper
from dlkit.caching.entries import Entries
from dlkit.caching.stacked import Stacked, rows_behind
from dlkit.checks.reader import Order, Reader, within
from dlkit.common.notes import Note
from dlkit.common.objects import is_users, walk
from dlkit.loading.gather import MAX_BUFFERS
from dlkit.study.context import Prepare, TrialContext

T = TypeVar("T")

FILL_S, LEAST_FILLED, MOST_FILLED = 0.2, 3, 4096
GOLDEN = 0.6180339887  # its multiples spread evenly, whatever the batch size


def prepared(changes: Sequence[Prepare], job: Callable[[TrialContext], T], context: TrialContext) -> T:
    """Run a job on the workload with some changes, and with any cache in it full."""
    for change in changes:
        change(context)
    spec = context.workload.spec
    if context.is_apart and not spec.is_stream and _has_cache(spec.dataset):
        fill_cache(context)
    return job(context)


def _has_cache(dataset: Any) -> bool:
    if isinstance(dataset, Stacked):
        return True
    return bool(store.budgets()) and any(type(each) is Entries for _, each in walk({"dataset": dataset}))


def fill_cache(context: TrialContext, *, is_users_own: bool = False) -> None:
    """`is_users_own` says that the dataset keeps samples by itself, which no budget shows."""
    spec = context.workload.spec
    order = Order.of(
        spec.replace(spec.setting.replace(num_workers=0)).plain().reseeded(context.seed or 0).build()
    )
    reader, keys = Reader(spec.dataset, spec.is_batched, context.advance), list[Any]()
    with nullcontext() if is_users_own else _left_unopened(spec.dataset):
        for key in within(FILL_S, islice(order.spread_keys(), MOST_FILLED), LEAST_FILLED):
            reader.fetch([key])
            keys.append(key)
            if any(each.used > each.limit / 2 for each in store.budgets()):
                break
        share = _share_that_fits(reader, keys, order.samples)
    if not keys or not (share or is_users_own or isinstance(spec.dataset, Stacked)):
        return
    for each in store.budgets():
        each.used = each.limit
    share = share or 1.0
    held = "full" if share == 1 else f"holding the {share:.0%} of the samples that fit"
    context.notes.append(Note("cache_full", f"Timed as an epoch after the first, with the cache {held}."))
    if isinstance(spec.dataset, Stacked):  # it gathers ahead, so it has to know
        rows_behind(spec.dataset).stand_ins = np.array(keys)
        # Later epochs recycle their batches' memory, which is slow to write for the first time.
        _held = [reader.fetch(range(order.batch_size)) for _ in range(MAX_BUFFERS)]
    else:
        later = Later(spec.dataset, keys, share)
        context.workload = replace(context.workload, spec=replace(spec, dataset=later))


def _share_that_fits(reader: Reader, keys: Sequence[Any], samples: int) -> float:
    """0 means that nothing is kept. A sample whose neighbour has been read may need no room of its own."""
    used = {each: each.used for each in store.budgets() if each.used}
    share = min((each.limit * len(keys) / (samples * size) for each, size in used.items()), default=0.0)
    if 0 < share < 1 and all(type(key) is int for key in keys):
        with suppress(LookupError):
            for key in keys[:LEAST_FILLED]:
                reader.fetch([key ^ 1])
            if all(each.used == size < each.limit / 2 for each, size in used.items()):
                return 1.0
    return min(1.0, share)


@contextmanager
def _left_unopened(dataset: Any) -> Iterator[None]:
    """Forget the files that the user's objects open on first use, as each worker has to open its own."""
    objects = (each for _, each in walk({"dataset": dataset}) if is_users(each) and not callable(each))
    fields = [own for each in objects if type(own := getattr(each, "__dict__", None)) is dict]
    fields += [each for own in fields for each in own.values() if type(each) is dict and not each]
    before = [(each, dict(each)) for each in fields]
    yield
    for own, content in before:
        own.clear()
        own.update(content)


class Later(Wrapper):
    """Reads one of the keys that the cache holds in place of a share of those that it is asked for."""

    held_keys: Sequence[Any]
    held_share: float
    _turn: int

    def __init__(self, dataset: Any, keys: Sequence[Any], share: float) -> None:
        super().__init__(dataset, held_keys=keys, held_share=share, _turn=0)

    def __getitem__(self, index: Any) -> Any:
        return self.wrapped[self._replaced([index])[0]]

    def __getitems__(self, indices: Sequence[Any]) -> Any:
        return Reader(self.wrapped).fetch(self._replaced(indices))

    def _replaced(self, indices: Sequence[Any]) -> list[Any]:
        keys, share, first = self.held_keys, self.held_share, self._turn
        vars(self)["_turn"] += len(indices)
        return [
            keys[turn % len(keys)] if turn * GOLDEN % 1 < share else index
            for turn, index in enumerate(indices, first)
        ]
