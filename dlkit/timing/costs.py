"""What single samples cost across an epoch, summarized from a probe's raw times."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

STALL_S, STALL_FACTOR = 0.1, 10  # a read is a stall if it exceeds this time, and this many usual reads
STALL_SHARE = 0.05  # of the reading time, below which stalls are not told apart from usual reads
RARE_S = 0.3  # a trial averages well over stalls that come more often than this
SLOW_OPENING_S = 0.25
KNOTS = 17
AGREEMENT = 0.7  # the least correlation between two readings of one trend
TREND_FACTOR, TREND_S, TREND_ERRORS = 1.25, 5e-5, 6  # the slowest stretch must exceed the fastest by all


@dataclass
class Reads:
    """One reader's raw times."""

    seconds: list[float] = field(default_factory=list)
    places: list[float] = field(default_factory=list)  # from 0 to 1 in the epoch, if its order is fixed
    cpu_s: float = 0.0
    each: int = 1  # the samples in one read
    batch: int = 1  # the samples in a batch where no batch_size says
    opening_s: float | None = None  # the wait for a stream's first item
    ended: bool = False  # the stream ran out


@dataclass(frozen=True)
class SampleCosts:
    """The time to read a sample."""

    usual_s: tuple[float, ...]  # at equal steps from the epoch's start to its end; one value if it is level
    cpu_share: float = 0.0
    stall_length_s: float = 0.0  # on top, once in `stall_every` samples
    stall_every: float = math.inf
    batch: int = 1
    stream: bool = False  # each worker stalls after the same number of samples, and not at random
    opening_s: float = 0.0
    buffered: bool = False  # the opening fills a buffer, whose samples are free at the end
    receive_s: float = 0.0  # for the loop to take a batch from a worker, if that was timed
    error: float = 0.0  # the relative standard error of the mean, where stalls come at random

    @property
    def uneven(self) -> bool:
        """Whether a second of the epoch is unlike the whole of it."""
        return bool(self.stall_length_s) or len(self.usual_s) > 1

    def usual_at(self, place: float) -> float:
        """Return the usual cost at a place from 0 to 1 in the epoch."""
        return float(np.interp(place, np.linspace(0, 1, len(self.usual_s)), self.usual_s))

    @property
    def mean_s(self) -> float:
        return sum(self.usual_s) / len(self.usual_s) + self.stall_length_s / self.stall_every


def longest_usual_s(usual_s: float) -> float:
    """Return the time above which a read is a stall."""
    return max(STALL_S, STALL_FACTOR * usual_s)


def summarize_reads(readers: Sequence[Reads]) -> SampleCosts | None:
    """Split the readers' times into a usual cost, its trend over the epoch, and rare stalls."""
    seconds = np.array([each for reader in readers for each in reader.seconds])
    if not len(seconds):
        return None
    first, total = readers[0], max(float(seconds.sum()), 1e-9)
    stream = first.opening_s is not None
    stalled = seconds > longest_usual_s(float(np.median(seconds)))
    count = int(stalled.sum())
    least = 1 if stream else 2
    if count < least or seconds[stalled].sum() < STALL_SHARE * total or total / count < RARE_S:
        stalled[:], count = False, 0
    usual = seconds[~stalled] / first.each
    places = np.array([place for reader in readers for place in reader.places])
    every = (np.flatnonzero(stalled)[-1] + 1 if stream else len(seconds)) / count if count else math.inf
    opening_s = first.opening_s or 0.0
    drained = np.median(usual[-max(1, len(usual) // 50) :]) < 0.2 * usual.mean()
    buffered = opening_s > SLOW_OPENING_S and not count and bool(drained or not first.ended)
    if buffered and first.ended:
        usual = usual + opening_s / len(usual)
    return SampleCosts(
        usual_s=_trend(places[~stalled], usual) if len(places) else (float(usual.mean()),),
        cpu_share=min(1.0, sum(reader.cpu_s for reader in readers) / total),
        stall_length_s=float(seconds[stalled].mean()) if count else 0.0,
        stall_every=float(every * first.each),
        batch=first.batch,
        stream=stream,
        opening_s=opening_s,
        buffered=buffered,
        error=0.0 if stream else float(seconds.std() * math.sqrt(len(seconds)) / total),
    )


def confirmed(one: SampleCosts, two: SampleCosts | None) -> SampleCosts:
    """Return `one` with the mean of two readings' trends if they agree, and with none otherwise."""
    if (
        two
        and len(two.usual_s) == len(one.usual_s) > 1
        and np.corrcoef(one.usual_s, two.usual_s)[0, 1] > AGREEMENT
    ):
        return replace(one, usual_s=tuple(np.mean([one.usual_s, two.usual_s], axis=0).tolist()))
    return replace(one, usual_s=(float(np.mean(one.usual_s)),))


def _trend(
    places: "np.typing.NDArray[np.float64]", seconds: "np.typing.NDArray[np.float64]"
) -> tuple[float, ...]:
    """Return the cost at each knot, or its mean if the stretches of the epoch differ only by chance."""
    level = (float(seconds.mean()),)
    spots, run = np.unique(places, return_inverse=True)
    costs = np.bincount(run, seconds) / np.bincount(run)
    if len(spots) < 9:
        return level
    stretches = np.array_split(np.arange(len(spots)), min(8, len(spots) // 3))
    x, y = (np.array([np.median(values[own]) for own in stretches]) for values in (spots, costs))
    # Neighbours differ by noise and, where the cost rises steadily, by its slope.
    noise = min(np.median(np.abs(np.diff(costs - slope * spots))) for slope in (0, np.polyfit(x, y, 1)[0]))
    error = noise * math.sqrt(2 / len(stretches[-1]))
    if y.max() < TREND_FACTOR * y.min() or np.ptp(y) < max(TREND_S, TREND_ERRORS * error):
        return level
    start = y[0] - x[0] * (y[1] - y[0]) / (x[1] - x[0])
    end = y[-1] + (1 - x[-1]) * (y[-1] - y[-2]) / (x[-1] - x[-2])
    knots = np.interp(np.linspace(0, 1, KNOTS), [0, *x, 1], [start, *y, end])
    return tuple(knots.clip(costs.min(), costs.max()).tolist())
