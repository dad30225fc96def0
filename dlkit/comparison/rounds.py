"""Timing several iterables in interleaved rounds, at one point of the axes."""

import math
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from time import perf_counter

import torch

from dlkit.common.internals import started_devices
from dlkit.common.scrubbing import scrubbed
from dlkit.comparison.verdicts import Timed
from dlkit.timing.race import Lap, race

# A quicker pass is repeated within one timing, which would otherwise be mostly the clock and cold caches.
SHORTEST_TIMING_S = 0.01
MOST_PASSES = 1000


@dataclass(kw_only=True)
class Candidate(Timed):
    """A function at one point of the axes."""

    build: Callable[[], Iterable[object]]
    passes: int = 1


def time_in_rounds(candidates: Sequence[Candidate], repeats: int, on_timing: Callable[[], object]) -> None:
    """Warm every candidate up, then time each once a round."""
    for candidate in candidates:
        seconds = _time(candidate)
        if not candidate.failure:
            candidate.passes = math.ceil(SHORTEST_TIMING_S / max(seconds, SHORTEST_TIMING_S / MOST_PASSES))
        on_timing()
    working = {candidate.name: candidate for candidate in candidates if not candidate.failure}

    def run_lap(name: str) -> bool:
        candidate = working[name]
        seconds = _time(candidate)
        if not candidate.failure:
            candidate.laps.append(Lap(seconds))
        on_timing()
        return not candidate.failure

    race(working, run_lap, least=repeats, most=repeats)


def _time(candidate: Candidate) -> float:
    """Seconds to build and drain the iterable once. A failure is recorded on the candidate."""
    try:
        _wait_for_accelerator()
        start = perf_counter()
        for _ in range(candidate.passes):
            items = _drain(candidate.build())
        _wait_for_accelerator()
        seconds = (perf_counter() - start) / candidate.passes
    except Exception as error:  # noqa: BLE001  (whatever a candidate raises becomes its note)
        candidate.failure = scrubbed(traceback.format_exception_only(error)[-1].strip())
        return math.nan
    if candidate.items and not items:
        candidate.failure = "It was empty the second time. Make a new iterator on every call."
    candidate.items = items
    return seconds


def _drain(iterable: Iterable[object]) -> int:
    """Count the items, holding each until the next arrives, as a loop does."""
    last = deque(enumerate(iterable, start=1), maxlen=1)
    return last[0][0] if last else 0


def _wait_for_accelerator() -> None:
    """Queued work belongs to the candidate that queued it. Starting CUDA here would spoil later forks."""
    for kind in started_devices():
        kind.synchronize()
    if torch.backends.mps.is_available():
        torch.mps.synchronize()
