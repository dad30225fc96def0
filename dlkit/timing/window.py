"""From timestamps to figures: when a window opens, when it has settled, and what it says.

Everything here is a pure function of its arguments.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from dlkit.common.setting import Setting
from dlkit.common.words import plural

WARM_S = 0.08  # page faults and cold caches slow a new process for about this long
STARVED_S = 0.25  # a loop that has only waited for this long has no backlog to skip
STARVED_SHARE = 0.9
SETTLED = 0.015  # a relative standard error at which a trial may stop
UNSETTLED = 0.05  # one above which the note says so
PARTS = 8  # the error comes from this many equal parts of the window


@dataclass(frozen=True)
class WindowLimits:
    """How long a trial measures."""

    min_s: float = 0.3
    max_s: float = 1.0
    max_batches: int | None = None


@dataclass
class Epoch:
    """The timestamps of one pass over a loader, whole or in part. Lists have one entry a batch."""

    start: float
    ready: float  # when the last worker had started
    held_s: float = 0.0  # how long the first worker was kept waiting for the others
    done: list[float] = field(default_factory=list)
    waits: list[float] = field(default_factory=list)
    samples: list[int] = field(default_factory=list)  # a running total
    opened: int = 0  # the batches before the window, or 0 if it never opened
    closed: int = 0  # the batches up to the window's end
    whole: bool = False


@dataclass(frozen=True)
class Metrics:
    """What one trial found."""

    samples_per_s: float
    batch_s: float
    first_batch_s: float
    epoch_s: float | None
    samples: int
    batches: int
    total_s: float
    wait_p95_s: float
    wait_fraction: float
    epoch_samples: float | None
    start_s: float  # starting the workers
    error: float  # the relative standard error of samples_per_s
    note: str


@dataclass(frozen=True)
class _Span:
    seconds: float
    samples: int


def may_open(epoch: Epoch, setting: Setting) -> bool:
    """Say whether the latest batch ends the warm-up. It must end a whole round of workers."""
    elapsed = epoch.done[-1] - epoch.ready
    if len(epoch.done) >= setting.backlog:
        return epoch.done[-1] - epoch.done[0] >= WARM_S or elapsed >= STARVED_S
    starting = epoch.ready - epoch.start  # part of the first wait
    return elapsed >= STARVED_S and sum(epoch.waits) - starting >= STARVED_SHARE * elapsed


def may_close(epoch: Epoch, setting: Setting, limits: WindowLimits) -> bool:
    """Say whether the window up to the latest batch, which ends a round, is enough."""
    parts = _parts(epoch, len(epoch.done), setting.round_size)
    seconds = sum(part.seconds for part in parts)
    settled = seconds >= limits.min_s and _error(parts) <= SETTLED
    return len(parts) >= 2 and (settled or seconds >= limits.max_s)


def last_steady(batches: int, setting: Setting) -> int:
    """Return the end of the last whole round before the drain, in an epoch of so many batches."""
    return max(0, batches - max(1, setting.backlog)) // setting.round_size * setting.round_size


def has_window(epoch: Epoch, setting: Setting, limits: WindowLimits) -> bool:
    """Say whether an epoch that ran out held a window worth keeping."""
    if not epoch.opened or epoch.closed - epoch.opened < 2 * setting.round_size:
        return False
    return epoch.done[epoch.closed - 1] - epoch.done[epoch.opened - 1] >= limits.min_s / 2


def enough_epochs(epochs: Sequence[Epoch], limits: WindowLimits) -> bool:
    """Say whether these whole epochs are enough, or another would pass a cap."""
    first, last = epochs[0], epochs[-1]
    if limits.max_batches and (len(epochs) + 1) * len(last.done) > limits.max_batches:
        return True
    elapsed = last.done[-1] - first.done[0]
    if elapsed >= limits.max_s:
        return True
    if elapsed < limits.min_s or len(epochs) < 3:
        return False
    return _error(_pooled([_whole(epoch) for epoch in epochs[1:]])) <= SETTLED


def metrics(
    epochs: Sequence[Epoch], setting: Setting, epoch_samples: float | None, *, stream: bool
) -> Metrics:
    """Work out a trial's figures. `epoch_samples` is the length of an epoch, where that is known."""
    first = epochs[0]
    restart_s = 0.0 if setting.persistent_workers else first.ready - first.start
    epoch_s = None
    if first.closed:
        parts = _parts(first, first.closed, setting.round_size)
        waits = first.waits[first.opened : first.closed]
        note = ""
    elif first.whole:
        timed = epochs[1:] or epochs
        parts = _pooled([_whole(epoch) for epoch in timed])
        waits = [wait for epoch in timed for wait in _waits_once_ready(epoch)]
        later = [epoch.done[-1] - epoch.start for epoch in epochs[1:]]
        epoch_s = statistics.median(later) if later else restart_s + parts[0].seconds
        note = (
            f"Too small for a steady state, so timed over {plural(len(timed), 'whole epoch')} of "
            f"{plural(first.samples[-1], 'sample')}."
        )
    else:
        rounds = len(first.done) // setting.round_size * setting.round_size or len(first.done)
        parts = [_Span(first.done[rounds - 1] - first.ready, first.samples[rounds - 1])]
        waits = _waits_once_ready(first)[:rounds]
        note = "Had not settled: max_batches ended the trial in its warm-up; raise it."

    seconds = max(sum(part.seconds for part in parts), 1e-9)
    rate, batch_s = sum(part.samples for part in parts) / seconds, seconds / len(waits)
    wait_fraction = min(1.0, sum(waits) / seconds)
    if epoch_s is None and epoch_samples and rate:
        # Each epoch waits for its first batch, but part of that wait is a round's usual share.
        lead_s = _waits_once_ready(first)[0]
        if not stream and (setting.persistent_workers or not setting.num_workers):
            lead_s = min(lead_s, setting.round_size * batch_s)  # the rest was set-up that is not repeated
        epoch_s = (
            restart_s + epoch_samples / rate + max(0.0, lead_s - setting.round_size * batch_s * wait_fraction)
        )

    error = _error(parts)
    if first.closed and error > UNSETTLED:
        doubt = f"uncertain by {error:.0%}" if len(parts) > 1 else "from one round of batches"
        note = f"Had not settled ({doubt}); use repeats to firm it up."
    return Metrics(
        samples_per_s=rate,
        batch_s=batch_s,
        first_batch_s=max(first.waits[0] - first.held_s, 0.0),
        epoch_s=epoch_s,
        samples=sum(epoch.samples[-1] for epoch in epochs),
        batches=sum(len(epoch.done) for epoch in epochs),
        total_s=sum(epoch.done[-1] - epoch.start for epoch in epochs),
        wait_p95_s=sorted(waits)[math.ceil(0.95 * len(waits)) - 1],
        wait_fraction=wait_fraction,
        epoch_samples=epoch_samples,
        start_s=first.ready - first.start,
        error=error,
        note=note,
    )


def _parts(epoch: Epoch, closed: int, round_size: int) -> list[_Span]:
    """Cut the window into near-equal runs of whole rounds."""
    edges = [epoch.opened - 1 + round_size * cut for cut in _cuts((closed - epoch.opened) // round_size)]
    return [
        _Span(epoch.done[end] - epoch.done[begin], epoch.samples[end] - epoch.samples[begin])
        for begin, end in pairwise(edges)
    ]


def _pooled(spans: Sequence[_Span]) -> list[_Span]:
    groups = [spans[begin:end] for begin, end in pairwise(_cuts(len(spans)))]
    return [_Span(sum(s.seconds for s in group), sum(s.samples for s in group)) for group in groups]


def _cuts(count: int) -> list[int]:
    parts = min(PARTS, count)
    return [count * part // parts for part in range(parts + 1)] if parts else []


def _whole(epoch: Epoch) -> _Span:
    return _Span(epoch.done[-1] - epoch.ready, epoch.samples[-1])


def _waits_once_ready(epoch: Epoch) -> list[float]:
    return [max(0.0, epoch.waits[0] - (epoch.ready - epoch.start)), *epoch.waits[1:]]


def _error(parts: Sequence[_Span]) -> float:
    costs = [part.seconds / part.samples for part in parts if part.samples]
    if len(costs) < 2 or not any(costs):
        return math.inf
    mean = sum(costs) / len(costs)
    return math.sqrt(sum((cost - mean) ** 2 for cost in costs) / (len(costs) - 1) / len(costs)) / mean
