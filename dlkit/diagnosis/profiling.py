"""Jobs that look for what is slow inside fetch and collate. They run apart from all timing."""

import cProfile
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from types import CodeType, FunctionType
from typing import Any

import torch

from dlkit.checks.readings import fetch
from dlkit.common.failures import source_name
from dlkit.common.setting import Setting
from dlkit.diagnosis.stages import loader_without_workers, staged_batches, time_limited
from dlkit.process.faults import is_library
from dlkit.process.objects import walk
from dlkit.study.context import TrialContext

PROFILE_S = 0.8
SCAN_S = 2.0
SCANNED = 20_000
RETIME_S = 1.0
OUTLIER = 10  # times the median sample
OUTLIER_S = 0.004  # and at least this much longer, which the scheduler alone does not repeat

_TRANSFORM = "<transform>"


@dataclass(frozen=True)
class Hotspot:
    """A function's seconds for one batch. Its own time includes the native code that it calls."""

    stage: str
    function: str
    where: str
    own_s: float
    total_s: float
    calls: float


@dataclass(frozen=True)
class SlowSamples:
    """The samples that are far slower than the rest every time, slowest first."""

    seconds: dict[str, float]  # by index
    median_s: float
    scanned: int
    total_s: float


def profile(setting: Setting, context: TrialContext) -> list[Hotspot]:
    """Profile a few batches with cProfile."""
    loader = loader_without_workers(setting, context)
    profilers: dict[str, cProfile.Profile] = {}

    def run(stage: str, function: Callable[[], Any]) -> Any:
        return profilers[stage].runcall(function) if stage in profilers else function()

    with _transforms_named({"dataset": loader.dataset, "collate_fn": loader.collate_fn}):
        batches = staged_batches(loader, run)
        next(batches)
        profilers.update({stage: cProfile.Profile(builtins=False) for stage in ("fetch", "collate")})
        count = sum(1 for _ in time_limited(batches, PROFILE_S, context))
    found = []
    for stage, profiler in profilers.items():
        for entry in profiler.getstats():
            code = entry.code
            if (
                isinstance(code, str)
                or code.co_filename == fetch.__code__.co_filename
                or "<listcomp>" in code.co_name
            ):
                continue
            named = code.co_filename == _TRANSFORM
            where = "transform" if named else f"{source_name(code.co_filename)}:{code.co_firstlineno}"
            own_s = entry.totaltime if named else entry.inlinetime + _in_libraries(entry)
            found.append(
                Hotspot(
                    stage,
                    code.co_qualname,
                    where,
                    own_s / count,
                    entry.totaltime / count,
                    entry.callcount / count,
                )
            )
    return found


def scan_samples(setting: Setting, context: TrialContext) -> SlowSamples:
    """Time samples one by one, in the sampler's order, and time the slow ones again to be sure."""
    loader = loader_without_workers(setting, context)
    dataset, batches = loader.dataset, loader.batch_sampler

    def timed(key: Any) -> float:
        context.batches += 1
        started = time.perf_counter()
        _ = dataset[key] if batches is None else fetch(dataset, [key])
        return time.perf_counter() - started

    times, deadline = [], time.perf_counter() + SCAN_S
    for key in islice(loader.sampler if batches is None else chain.from_iterable(batches), SCANNED):
        times.append((timed(key), key))
        if time.perf_counter() > deadline:
            break
    typical = statistics.median(seconds for seconds, _ in times)
    limit = max(OUTLIER * typical, typical + OUTLIER_S)
    slow, deadline = {}, time.perf_counter() + RETIME_S
    for seconds, key in sorted(times, key=lambda pair: -pair[0]):
        if seconds < limit or time.perf_counter() > deadline:
            break
        if (again := timed(key)) >= limit:
            slow[str(key)] = min(seconds, again)
    return SlowSamples(slow, typical, len(times), sum(seconds for seconds, _ in times))


def _in_libraries(entry: Any) -> float:
    """Return the time that the user's function spends in libraries, which is theirs to save too."""
    if is_library(entry.code.co_filename):
        return 0.0
    calls = [call for call in entry.calls or () if isinstance(call.code, CodeType)]
    return float(
        sum(c.totaltime for c in calls if is_library(c.code.co_filename) and c.code.co_name != "__call__")
    )


@contextmanager
def _transforms_named(roots: dict[str, Any]) -> Iterator[None]:
    """Give each step of a Compose or Sequential its own code, as a profiler merges those of one class."""
    with ExitStack() as undo:
        for path, owner in list(walk(roots)):
            steps = getattr(owner, "__dict__", {}).get("transforms") if not isinstance(owner, type) else None
            if isinstance(steps, (list, tuple)) and all(map(callable, steps)):
                undo.callback(vars(owner).__setitem__, "transforms", steps)
                vars(owner)["transforms"] = [
                    _named(path, index, step, step) for index, step in enumerate(steps)
                ]
            elif isinstance(owner, torch.nn.Sequential):
                for index, step in enumerate(owner):
                    undo.callback(vars(step).pop, "forward", None)
                    vars(step)["forward"] = _named(path, index, step, step.forward)
        yield


def _named(path: str, index: int, step: Any, call: Callable[..., Any]) -> Any:
    def forward(_self: Any, *args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    name = f"{path.removeprefix('dataset.')}[{index}] {getattr(step, '__name__', type(step).__name__)}"
    code = forward.__code__.replace(co_qualname=name, co_filename=_TRANSFORM)
    own = FunctionType(code, globals(), closure=forward.__closure__)
    return type("Named", (), {"__call__": own, "__getattr__": lambda _self, field: getattr(step, field)})()
