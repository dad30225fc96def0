"""A trial's figures for the whole epoch, where a probe of single samples found it unlike the window."""

import math
from dataclasses import replace
from statistics import fmean

from dlkit.common.notes import Note
from dlkit.common.setting import Setting
from dlkit.common.words import duration, number
from dlkit.timing.costs import STALL_S, SampleCosts
from dlkit.timing.metrics import Metrics, lead_s
from dlkit.timing.pace import Pipeline, Work
from dlkit.timing.trace import SECOND, Trace

MOST_RECEIVED = 2.5  # a mean wait longer than receiving this many batches is a wait for the workers
SELDOM = 0.2  # stalls in a round of the workers


def project(found: Metrics, trace: Trace, setting: Setting, costs: SampleCosts, cores: int) -> Metrics:
    """Carry a window's figures over to the whole epoch, where the probe found that to be different."""
    if not trace.window or not (costs.uneven or costs.buffered):
        return found
    if costs.uneven:
        found = _at_the_epochs_pace(found, trace, setting, costs, cores)
    if not (found.epoch_s and found.epoch_samples):
        return found
    steady_s, lead = trace.shape.steady_s(found.epoch_samples, found.samples_per_s), found.lead_s
    if costs.buffered:
        lead = lead_s(lead, min(lead, steady_s), found.wait_fraction)
    return replace(found, epoch_s=(found.start_s if trace.shape.restarts else 0.0) + lead + steady_s)


def _at_the_epochs_pace(
    found: Metrics, trace: Trace, setting: Setting, costs: SampleCosts, cores: int
) -> Metrics:
    """Take the window's calm pace, and add what the rest of the epoch costs more by the model."""
    shape, step_s = trace.shape, fmean(trace.steps(trace.window))
    receive_s = _receive_s(trace, setting, costs)
    pipeline = Pipeline(setting, costs, Work(step_s + receive_s), cores / shape.ranks, ranks=shape.ranks)
    here_s = costs.usual_at(fmean(trace.window) / (shape.length or math.inf))
    longest_calm_s = _longest_calm_wait_s(trace, costs, pipeline.size, here_s)
    wait_s = _calm_wait_s(trace, longest_calm_s)
    seen_s = step_s + (wait_s if wait_s > MOST_RECEIVED * receive_s else receive_s)
    calm_s, level_s = pipeline.calm_s(here_s), fmean(map(pipeline.calm_s, costs.usual_s))
    # The probe may have met a busier machine. A window that is a small part of the cost says little of that.
    overstated = max(0.0, calm_s - seen_s) / max(calm_s, level_s)
    trend_s = (level_s - calm_s) * (1 - overstated)
    batch_s = max(step_s, seen_s + trend_s + pipeline.batch_s(shape.length) - level_s, 1e-9)
    draw_s = trace.epochs[0].draw_s
    # A stall in the first batch is one of those that the pace counts.
    first_stalled = not costs.stream and found.lead_s > longest_calm_s + draw_s
    return replace(
        found,
        samples_per_s=found.samples_per_s * found.batch_s / batch_s,
        batch_s=batch_s,
        wait_fraction=max(0.0, 1 - step_s / batch_s),
        lead_s=draw_s if first_stalled else found.lead_s,
        caveat=_projected(costs),
    )


def _projected(costs: SampleCosts) -> Note:
    if costs.stall_length_s:
        return Note(
            "rare_stalls",
            f"Loading stalls for {duration(costs.stall_length_s)} once in {number(costs.stall_every)} "
            "samples, too seldom for a trial to average, so figures are projected from a probe of single "
            "samples.",
        )
    return Note(
        "cost_varies",
        f"Samples cost up to {number(max(costs.usual_s) / max(min(costs.usual_s), 1e-09))} times as much in "
        "one part of the epoch as in another, so figures are projected from a probe across it.",
    )


def _receive_s(trace: Trace, setting: Setting, costs: SampleCosts) -> float:
    """Return the probe's time for taking a batch from a worker, where the window's would mislead.

    While a deep queue fills, the loop unpickles later batches as it waits for the next. While it drains,
    they are unpickled already. With pinning, another thread does that work.
    """
    if not (costs.stall_length_s and costs.receive_s and setting.num_workers) or setting.pin_memory:
        return 0.0
    least_s = min(trace.waits(trace.window))  # that of a batch unpickled earlier, if any was
    return costs.receive_s + least_s if least_s < costs.receive_s / 2 else costs.receive_s


def _longest_calm_wait_s(trace: Trace, costs: SampleCosts, batch_size: int, sample_s: float) -> float:
    if not costs.stall_length_s:
        return math.inf
    longest_s, size = max(STALL_S / 2, 3 * batch_size * sample_s), trace.shape.round_size
    if size * batch_size >= SELDOM * costs.stall_every:
        return longest_s
    # Stalls are so seldom that a wait in every round is none.
    rounds = (trace.window[at : at + size] for at in range(0, len(trace.window), size))
    return max(longest_s, 2 * min(max(trace.waits(rows)) for rows in rounds))


def _calm_wait_s(trace: Trace, longest_s: float) -> float:
    """Return the mean wait in the window, without its stalls and the batches that piled up behind them."""
    waits, calm_from, every = [], 0, trace.waits(range(trace.window.stop))
    every[0] = 0.0 if trace.shape.stream else (trace.arrived[0] - trace.epochs[0].ready) / SECOND
    for row, wait in enumerate(every):
        if wait > longest_s:
            calm_from = row + 1 + trace.shape.backlog
        elif row >= max(calm_from, trace.window.start):
            waits.append(wait)
    return fmean(waits or [min(trace.waits(trace.window))])
