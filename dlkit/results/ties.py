"""Which settings cannot be told from the fastest, and which of those is the cheapest."""

import math
from collections.abc import Callable, Sequence
from statistics import NormalDist, fmean

from dlkit.results.records import R, ResultRecord, known
from dlkit.timing.metrics import UNKNOWN_ERROR

MOST_ERROR = 0.1  # so that a slow setting cannot tie by being erratic
FALSE_GAP = 0.05  # the accepted chance that noise alone puts a setting behind some other one
MOST_RIVALS = 20  # in a larger grid, few more settings than this are near the fastest
NEAR, ENOUGH_REPEATS = 0.9, 4  # with so many repeats of both, a setting must have this share of the fastest
SAME_MEMORY = 1.05  # measured memory moves this much from run to run


def setting_error(timed: Sequence[ResultRecord]) -> float | None:
    """Return a setting's relative standard error. Its trials' own errors count as one more repeat."""
    if not timed:
        return None
    errors = [trial["samples_per_s_error"] for trial in timed]
    own = fmean([(UNKNOWN_ERROR if error is None else error) ** 2 for error in errors])
    logs = [math.log(trial["samples_per_s"]) for trial in timed if trial["samples_per_s"] > 0] or [0.0]
    mean = fmean(logs)
    return math.sqrt(own + sum((each - mean) ** 2 for each in logs)) / len(logs)


def tied_for_fastest(rivals: Sequence[R]) -> list[R]:
    """Return those of some summarized settings that cannot be told from the fastest."""
    reach = NormalDist().inv_cdf(1 - FALSE_GAP / min(max(len(rivals) - 1, 1), MOST_RIVALS))
    # Workers that are slow to start can have the highest rate and yet the longest epoch.
    with_epochs = [each for each in rivals if _epochs_per_s(each)]
    least = _least_tied(with_epochs, _epochs_per_s, reach) if with_epochs else 0.0
    short = [each for each in rivals if not 0 < _epochs_per_s(each) < least]

    least, fastest = _least_tied(short, _samples_per_s, reach), max(short, key=_samples_per_s)
    settled = max(least, NEAR * fastest["samples_per_s"]) if fastest["repeats"] >= ENOUGH_REPEATS else least
    return [
        each
        for each in short
        if each["samples_per_s"] >= (settled if each["repeats"] >= ENOUGH_REPEATS else least)
    ]


def _samples_per_s(record: ResultRecord) -> float:
    return float(record["samples_per_s"])


def _epochs_per_s(record: ResultRecord) -> float:
    """It is 0 where the epoch is not known."""
    return 1 / float(record["epoch_s"]) if (record["epoch_s"] or 0) > 0 else 0.0


def _least_tied(
    rivals: Sequence[ResultRecord], speed: Callable[[ResultRecord], float], reach: float
) -> float:
    """Return the lowest speed that is within `reach` standard errors of the highest."""
    fastest = max(rivals, key=speed)

    def is_near(record: ResultRecord) -> bool:
        error = math.hypot(min(record["error"], MOST_ERROR), min(fastest["error"], MOST_ERROR))
        return speed(record) * math.exp(reach * error) >= speed(fastest)

    return min(map(speed, filter(is_near, rivals)), default=speed(fastest))


def cheapest(tied: Sequence[R]) -> R:
    """Return the setting with the fewest workers, then the least memory, then the plainest options."""
    workers = min(each["num_workers"] for each in tied)
    fewest = [each for each in tied if each["num_workers"] == workers]
    least_mb = min(known(fewest, "memory_mb"), default=math.inf)

    def expense(record: ResultRecord) -> tuple[float, ...]:
        takes_more_memory = (record["memory_mb"] or 0) > SAME_MEMORY * least_mb
        in_flight = (1 + workers * (record["prefetch_factor"] or 0)) * (record["batch_size"] or 1)
        options = (record[name] for name in ("persistent_workers", "pin_memory", "torch_threads"))
        return takes_more_memory, in_flight, not record["in_order"], *options

    return min(fewest, key=expense)
