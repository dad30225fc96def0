"""The closed set of things that `diagnose` can find, each with its evidence and its remedy."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dlkit.checks.verdicts import Verdict
from dlkit.common.failures import Failure
from dlkit.common.setting import Setting
from dlkit.common.words import duration, number, plural, size
from dlkit.diagnosis.profiling import SlowSamples
from dlkit.diagnosis.worker_report import WorkerReport

GROWTH_BYTES = 32 * 2**20  # in each worker over an epoch
PERIOD_BYTES = 64 * 2**10  # in each period of reading, so that one allocation is not taken for growth
SLOW_SHARE = 0.1  # of the fetch time
NAMED_INDICES = 8
THREAD_GAIN = 1.1
LOADER_GAIN = 1.2


class Finding(NamedTuple):
    check: str
    evidence: str
    advice: str


def wrong_data(verdict: Verdict, *, stream: bool) -> Iterator[Finding]:
    if isinstance(verdict, Failure):
        yield Finding(
            "repeated_samples" if stream else "corrupt_samples", f"{verdict.cause}.", verdict.remedy
        )


def idle_workers(reports: Sequence[WorkerReport], batches: int | None) -> Iterator[Finding]:
    """Find workers that get no shard of a stream, or no batch of an epoch."""
    workers = len(reports)
    active = min(sum(report.delivered for report in reports), batches or workers)
    if 0 < active < workers:
        why = (
            f"an epoch has {plural(active, 'batch')}"
            if batches == active
            else "the stream gives them no samples"
        )
        idle = f"{workers - active} of {workers} workers {'is' if workers - active == 1 else 'are'} idle"
        yield Finding(
            "idle_workers", f"{idle}: {why}.", f"Use num_workers={active}, or split the data more finely."
        )


def same_augmentations(reports: Sequence[WorkerReport]) -> Iterator[Finding]:
    active = [report for report in reports if report.delivered]
    for name, state in active[0].generators.items() if len(active) > 1 else ():
        if all(report.generators.get(name) == state for report in active):
            yield Finding(
                "same_augmentations",
                f"All {len(active)} workers draw the same random numbers from {name}.",
                "Seed it in each worker from get_worker_info().seed, or draw from torch's global generator.",
            )
            return


def memory_growth(reports: Sequence[WorkerReport]) -> Iterator[Finding]:
    advice = "Keep long lists in a NumPy array or an Arrow table, not as Python objects, and bound any cache."
    report = max(reports, key=lambda each: sum(each.growth))
    grown = sum(report.growth)
    epoch_share = (report.length or 0) / len(reports) / max(1, report.reads)
    steadily = min(report.growth) >= max(PERIOD_BYTES, grown / 4) and grown * epoch_share >= GROWTH_BYTES
    if steadily or grown >= GROWTH_BYTES / 2:  # a fast reader soon has no page left to copy
        evidence = f"A worker's own memory grew by {size(grown)} over {plural(report.reads, 'sample')}."
        yield Finding("memory_growth", evidence, advice)
    elif report.copied >= GROWTH_BYTES:
        yield Finding(
            "memory_growth", f"Each worker gets its own {size(report.copied)} copy of the dataset.", advice
        )


def oversubscribed(
    setting: Setting, reports: Sequence[WorkerReport], cores: int, gain: float
) -> Iterator[Finding]:
    """`gain` is the measured speedup with only as many torch threads as there are spare cores."""
    workers, threads, room = setting.num_workers, setting.torch_threads, plural(cores, "core")
    busy = min((report.busy_threads for report in reports), default=0)
    if busy > 1 and busy * workers > cores:
        yield Finding(
            "oversubscribed_threads",
            f"Each of {plural(workers, 'worker')} keeps {busy} threads busy, on {room}.",
            "Limit the dataset's libraries to one thread in worker_init_fn, as with cv2.setNumThreads(0).",
        )
    elif gain >= THREAD_GAIN or threads > cores:
        measured = (
            f"; with fewer threads the loop ran {number(gain)} times as fast" if gain >= THREAD_GAIN else ""
        )
        yield Finding(
            "oversubscribed_threads",
            f"{plural(threads, 'torch thread')} and {plural(workers, 'worker')} share {room}{measured}.",
            f"Call torch.set_num_threads({spare_cores(setting, cores)}).",
        )


def spare_cores(setting: Setting, cores: int) -> int:
    return max(1, cores - setting.num_workers)


def slow_samples(scan: SlowSamples) -> Iterator[Finding]:
    share = sum(scan.seconds.values()) / scan.total_s
    if share >= SLOW_SHARE:
        named = ", ".join(list(scan.seconds)[:NAMED_INDICES]) + (
            " and more" * (len(scan.seconds) > NAMED_INDICES)
        )
        yield Finding(
            "slow_samples",
            f"{len(scan.seconds)} of {plural(scan.scanned, 'sample')} took {share:.0%} of the time, up to "
            f"{duration(max(scan.seconds.values()))} against a median of {duration(scan.median_s)}: {named}.",
            "Shrink the samples at those indices, or pass in_order=False so that they hold up no others.",
        )


def in_memory(gain: float, call: str) -> Iterator[Finding]:
    if gain >= LOADER_GAIN:
        evidence = f"The data is tensors in memory: TensorDataLoader ran {number(gain)} times as fast."
        yield Finding("in_memory", evidence, f"Use dlkit.TensorDataLoader({call}).")
