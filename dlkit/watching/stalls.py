"""Telling a stall from the rhythm of a loop: bursts from workers, and steps that follow several batches."""

from typing import Any, NamedTuple

import numpy as np

from dlkit.timing.costs import STALL_S
from dlkit.timing.trace import SECOND

LEAST_NS = STALL_S * SECOND
FACTOR = 3  # times the longest wait or step of a usual round
REGULAR = 0.6  # of the long steps must be the same number of batches apart, to make a cycle
EMPTY = 0.2  # of the mean step; shorter ones only fetch the next batch of an accumulation

Times = np.ndarray[Any, Any]


class Stall(NamedTuple):
    epoch: int
    batch: int
    seconds: float
    cause: str
    indices: list[Any] | None
    time_s: float
    ended: bool = True  # the wait gave its batch, or the loop asked for the next


def cycle_of(steps: Times) -> int:
    """Return the number of batches after which a long step recurs, or 1 if none does."""
    if len(steps) < 4:
        return 1
    third_longest = np.sort(steps)[-3]  # one or two longer ones are warm-up or pauses
    apart = np.diff(np.flatnonzero(steps > max(third_longest / 4, FACTOR * np.quantile(steps, 0.25))))
    if len(apart) < 2:
        return 1
    cycle = int(np.bincount(apart).argmax())
    slack = 1 if cycle > 2 else 0  # a loop that fetches ahead is one batch out at each end of an epoch
    return cycle if np.sum(abs(apart - cycle) <= slack) >= max(2, REGULAR * len(apart)) else 1


def accumulation(steps: Times) -> int:
    """Return how many batches the loop fetches for each step."""
    cycle = cycle_of(steps)
    usual = np.sort(steps)[:-2]
    return cycle if cycle > 1 and np.quantile(steps, 0.25) < EMPTY * usual.mean() else 1


def stall_limit(times: Times, round_size: int) -> float:
    """Return the nanoseconds above which one of these times is a stall."""
    rounds = times[: len(times) // round_size * round_size].reshape(-1, round_size)
    longest = np.sort(rounds.max(axis=1) if len(rounds) else [times.max()])
    return float(max(LEAST_NS, FACTOR * longest[(len(longest) - 1) // 2]))


def limits(recent: Times, workers: int | None) -> tuple[float, float]:
    """Return the nanoseconds above which a wait is a stall, and the same for a step."""
    if not len(recent):
        return LEAST_NS, LEAST_NS
    fetched = accumulation(recent["step"])
    batch_ns = float(np.median(recent["wait"] + recent["step"]))
    # An accumulation drains the queue, so it waits once in a round of the workers or once in a step.
    later = recent["wait"][recent["batch"] > 0]
    wait_ns = stall_limit(later if len(later) else recent["wait"], max(workers or 1, fetched))
    return max(wait_ns, batch_ns), max(stall_limit(recent["step"], fetched), batch_ns)


def find_stalls(rows: Times, recent: Times, indices: dict[int, Any], workers: int | None) -> list[Stall]:
    """Find the stalls in `rows`, judged by what is usual in `recent`."""
    if max(rows["wait"].max(), rows["step"].max()) <= LEAST_NS:
        return []
    wait_ns, step_ns = limits(recent, workers)

    def stall(place: int, column: str, cause: str) -> Stall:
        row = rows[place]
        keys = indices.get(place) if column == "wait" else None
        seconds, time_s = int(row[column]) / SECOND, int(row["time"]) / SECOND
        return Stall(int(row["epoch"]), int(row["batch"]), seconds, cause, keys, time_s)

    waited = np.flatnonzero(rows["wait"] > wait_ns).tolist()
    paused = np.flatnonzero(rows["step"] > step_ns).tolist()
    return [
        *(stall(at, "wait", "data" if rows["batch"][at] or workers == 0 else "restart") for at in waited),
        *(stall(at, "step", "loop") for at in paused),
    ]
