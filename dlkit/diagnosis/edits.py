"""The job that finds the line at which a dataset changes its own data."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import FrameType
from typing import Any

import numpy as np
import torch

from dlkit.caching.versions import MOST_DIGESTED_BYTES
from dlkit.checks.fingerprints import fingerprint, measure_bytes
from dlkit.checks.reader import READ_S, Order, Reader
from dlkit.common.generators import all_generators, pinned
from dlkit.common.notes import Place
from dlkit.common.objects import is_library
from dlkit.common.setting import Setting
from dlkit.diagnosis.stages import time_limited
from dlkit.study.context import TrialContext

MOST_FOLLOWED_ITEMS = 1000  # of a list or a dict that is fingerprinted after every line
_CONTAINERS = (torch.Tensor, np.ndarray, list, dict)


def find_edit(setting: Setting, context: TrialContext) -> Place | None:
    """Look for a sample that differs when it is read again under the same seeds, and for the reason."""
    loader = context.loader_alone(setting)
    dataset, batched = context.workload.dataset, loader.batch_sampler is not None

    def read(key: Any) -> Any:
        with pinned(generators, 0):
            if context.workload.is_stream:
                samples = list(islice(dataset, 2))
                return loader.collate_fn(samples if batched else samples[0])
            return loader.collate_fn(Reader(dataset, batched).fetch([key]))

    generators: list[Any] = list(all_generators(context.workload.spec.sample_makers).values())
    keys = iter([None]) if context.workload.is_stream else Order.of(loader).spread_keys()
    for key in time_limited(keys, READ_S, context):
        with suppress(Exception):  # some collate functions need a whole batch
            once = partial(read, key)
            if fingerprint(once()) != fingerprint(once()):
                return _editing_line(once)
    return None


def _editing_line(read: Callable[[], Any]) -> Place | None:
    """Keep the values that one read works on, and see which line of the next read changes any of them."""
    getters: dict[object, Callable[[], Any]] = {}
    _after_each_line(read, lambda frame, _: getters.update(_values_in(frame)))

    def prints() -> list[Any]:
        return [fingerprint(get()) for get in getters.values()]

    before, found = prints(), list[Place]()

    def check(_frame: FrameType, place: Place) -> None:
        if not found and prints() != before:
            found.append(place)

    _after_each_line(read, check)
    return found[0] if found and prints() != before else None


def _values_in(frame: FrameType) -> Iterator[tuple[object, Callable[[], Any]]]:
    """Yield a way to get each of a frame's arrays and containers, and what its object holds at its index."""
    variables = dict(frame.f_locals)
    for value in variables.values():
        small = isinstance(value, _CONTAINERS) and (
            not isinstance(value, (list, dict)) or len(value) <= MOST_FOLLOWED_ITEMS
        )
        if small and measure_bytes(value)[1] <= MOST_DIGESTED_BYTES:
            yield id(value), partial(lambda kept: kept, value)
    if frame.f_code.co_name == "__getitem__" and frame.f_code.co_argcount == 2:
        owner, key = (variables.get(name) for name in frame.f_code.co_varnames[:2])
        for name, held in getattr(owner, "__dict__", {}).items():
            with suppress(LookupError, TypeError):
                if isinstance(held, _CONTAINERS) and held[key] is not None:  # type: ignore[index]
                    yield (id(owner), name), partial(held.__getitem__, key)


def _after_each_line(function: Callable[[], Any], visit: Callable[[FrameType, Place], object]) -> None:
    """Call a function, and `visit` with each line of the user's code that has just run."""
    latest: dict[FrameType, int] = {}

    def trace(frame: FrameType, event: str, _: Any) -> Any:
        if event == "call" and is_library(frame.f_code.co_filename):
            return None
        if frame in latest:
            visit(frame, Place(frame.f_code.co_filename, latest[frame], frame.f_code.co_name))
        if event == "line":
            latest[frame] = frame.f_lineno
        return trace

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(None)
