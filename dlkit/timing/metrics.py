"""A trial's figures, as a pure function of its trace."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from dlkit.common.notes import Note
from dlkit.common.words import plural
from dlkit.timing.trace import SECOND, Trace

UNSETTLED = 0.05  # a relative standard error above this gets a caveat
UNKNOWN_ERROR = 0.03  # for a trial that has no error of its own
PARTS = 8  # the error comes from this many equal parts of the window
CUT_SHORT = Note("no_window", "Had not settled: max_batches ended the trial in its warm-up; raise it.")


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
    lead_s: float  # what the wait for the first batch adds to an epoch
    error: float  # the relative standard error of samples_per_s
    caveat: Note | None


class Span(NamedTuple):
    seconds: float
    samples: int


def metrics(trace: Trace) -> Metrics:
    """Work out the figures from the steady window, or else from whole epochs, or else from what there is."""
    shape, first = trace.shape, trace.epochs[0]
    start_s = (first.ready - first.start) / SECOND
    epoch_s, caveat = None, None
    if trace.window:
        parts, waits = window_parts(trace, trace.window), trace.waits(trace.window)
        if (error := relative_error(parts)) > UNSETTLED:
            why = f"uncertain by {error:.0%}" if len(parts) > 1 else "from one round of batches"
            caveat = Note("unsettled", f"Had not settled ({why}); use repeats to firm it up.")
    elif first.whole:
        later = warm_epochs(trace)
        timed = later or [len(trace.epochs) - 1]
        parts = epoch_parts(trace, timed)
        waits = [wait for epoch in timed for wait in _waits_once_ready(trace, epoch)]
        epoch_s = parts[0].seconds + (start_s if shape.restarts else min(first.draw_s, start_s))
        if later:
            epoch_s = statistics.median(trace.seconds_in(trace.rows(epoch)) for epoch in later)
        caveat = Note(
            "whole_epochs",
            f"Too small for a steady state, so timed over {plural(len(timed), 'whole epoch')} of "
            f"{plural(trace.samples_in(trace.rows(0)), 'sample')}.",
        )
        if trace.epochs[timed[0]].row < trace.warm_from:
            caveat = CUT_SHORT
    else:
        rows = range(len(trace) // shape.round_size * shape.round_size or len(trace))
        parts = [Span(trace.seconds_in(rows) - start_s, trace.samples_in(rows))]
        waits = _waits_once_ready(trace, 0)[: len(rows)]
    if not first.whole and (not trace.window or trace.window.start < trace.warm_from):
        caveat = CUT_SHORT

    seconds = max(sum(part.seconds for part in parts), 1e-9)
    rate, batch_s = sum(part.samples for part in parts) / seconds, seconds / len(waits)
    wait_fraction = min(1.0, sum(waits) / seconds)
    epoch_samples = _epoch_samples(trace)
    round_s = shape.round_size * batch_s
    lead = lead_s(_first_wait_s(trace, round_s), round_s, wait_fraction)
    if epoch_s is None and epoch_samples and rate:
        epoch_s = (start_s if shape.restarts else 0.0) + shape.steady_s(epoch_samples, rate) + lead
    return Metrics(
        samples_per_s=rate,
        batch_s=batch_s,
        first_batch_s=max(trace.waits(range(1))[0] - first.held / SECOND, 0.0),
        epoch_s=epoch_s if trace.repeatable else None,
        samples=trace.samples[-1],
        batches=len(trace),
        total_s=sum(trace.seconds_in(trace.rows(epoch)) for epoch in range(len(trace.epochs))),
        wait_p95_s=sorted(waits)[math.ceil(0.95 * len(waits)) - 1],
        wait_fraction=wait_fraction,
        epoch_samples=epoch_samples,
        start_s=start_s,
        lead_s=lead,
        error=relative_error(parts),
        caveat=caveat,
    )


def _epoch_samples(trace: Trace) -> float | None:
    shape, rows = trace.shape, trace.rows(0)
    if trace.epochs[0].whole:
        return trace.samples_in(rows)
    if shape.length is None:
        return None
    return (shape.length - 1 + shape.last_share) * trace.samples_in(rows) / len(rows)


def warm_epochs(trace: Trace) -> list[int]:
    """Return the epochs after the first that no slow early step disturbed."""
    return [number for number, epoch in enumerate(trace.epochs) if epoch.row >= max(1, trace.warm_from)]


def window_parts(trace: Trace, rows: range) -> list[Span]:
    """Cut rows into near-equal runs of whole rounds."""
    size = trace.shape.round_size
    runs = (rows[size * begin : size * end] for begin, end in _cuts(len(rows) // size))
    return [Span(trace.seconds_in(run), trace.samples_in(run)) for run in runs]


def epoch_parts(trace: Trace, epochs: Sequence[int]) -> list[Span]:
    """Group whole epochs into near-equal runs, each timed from the moment that its workers were ready."""
    rows = [trace.rows(epoch) for epoch in epochs]
    seconds = [
        (trace.done[own[-1]] - trace.epochs[epoch].ready) / SECOND
        for epoch, own in zip(epochs, rows, strict=True)
    ]
    return [
        Span(sum(seconds[begin:end]), sum(map(trace.samples_in, rows[begin:end])))
        for begin, end in _cuts(len(rows))
    ]


def relative_error(parts: Sequence[Span]) -> float:
    """Return the standard error of the time a sample takes, as a share of that time."""
    costs = [part.seconds / part.samples for part in parts if part.samples]
    if len(costs) < 2 or not any(costs):
        return math.inf
    mean = sum(costs) / len(costs)
    return math.sqrt(sum((cost - mean) ** 2 for cost in costs) / (len(costs) - 1) / len(costs)) / mean


def _cuts(count: int) -> list[tuple[int, int]]:
    parts = min(PARTS, count)
    return list(pairwise(count * part // parts for part in range(parts + 1))) if parts else []


def lead_s(first_wait_s: float, loaded_s: float, wait_fraction: float) -> float:
    """Return what the wait for the first batch adds to an epoch at the steady pace.

    Batches that were loaded meanwhile, `loaded_s` worth of them at that pace, need no wait of their own.
    """
    return max(0.0, first_wait_s - loaded_s * max(0.0, wait_fraction))


def _first_wait_s(trace: Trace, round_s: float) -> float:
    """Return how long an epoch after the first waits for its first batch, once its workers are ready."""
    shape, first = trace.shape, trace.epochs[0]
    waited_s = max(0, trace.arrived[0] - first.ready) / SECOND
    if shape.stream or shape.restarts:
        return waited_s
    # Every epoch draws its indices and loads a round. The rest was set-up that later epochs do not repeat.
    return first.draw_s + min(max(0.0, waited_s - first.draw_s), round_s)


def _waits_once_ready(trace: Trace, epoch: int) -> list[float]:
    rows = trace.rows(epoch)
    return [max(0, trace.arrived[rows[0]] - trace.epochs[epoch].ready) / SECOND, *trace.waits(rows[1:])]
