"""Checks for what goes wrong with workers: wrong data, repeated randomness, lost state, wasted resources."""

import math
import re
from collections.abc import Iterator
from functools import partial

from dlkit.common.notes import Failure, located
from dlkit.common.words import duration, plural, size
from dlkit.diagnosis import edits
from dlkit.diagnosis.evidence import Evidence
from dlkit.diagnosis.finding import Finding, Remedy
from dlkit.process.machine import usable_cores
from dlkit.rehearsal.judging import Harm, restarts
from dlkit.rehearsal.names import Change
from dlkit.rehearsal.rehearsal import Offer

GROWTH_BYTES = 32 * 2**20  # in each worker over an epoch
PERIOD_BYTES = 64 * 2**10  # in each period of reading, so that one allocation is not taken for growth


def wrong_data(seen: Evidence) -> Iterator[Finding]:
    if isinstance(verdict := seen.study.guards.verdict(seen.with_workers), Failure):
        check = "repeated_samples" if seen.workload.is_stream else "corrupt_samples"
        yield Finding(check, verdict.text, verdict.remedy)


def edits_its_data(seen: Evidence) -> Iterator[Finding]:
    if seen.study.plan.isolation == "none":  # each read would edit the user's own data
        return
    if place := seen.optional("the check on edits", partial(edits.find_edit, seen.setting)):
        hidden = "Workers that restart hide this, but the data" if restarts(seen.setting) else "So the data"
        yield Finding(
            "edits_its_data",
            f"Reading a sample changes the dataset{located(place)}. {hidden} drifts further in every epoch "
            "that a process lives through.",
            "Work on a copy there: use `.copy()` or `.clone()` first, or write `a = a - b` for `a -= b`.",
        )


def lost_in_workers(seen: Evidence) -> Iterator[Finding]:
    """Find what differs from epoch to epoch without workers, and no longer does with them."""
    setting = seen.with_workers
    found = (
        {each.code: each for each in seen.rehearsal.faults(setting, thorough=True)}
        if setting.num_workers
        else {}
    )
    if any(each.check == "edits_its_data" for each in seen.findings):
        found.pop(Harm.FROZEN, None)  # restarts only undo the edits
    if not found:
        return
    mended = (
        setting.replace(persistent_workers=not setting.persistent_workers)
        if Harm.FROZEN in found
        else setting
    )
    offer = seen.rehearsal.against(setting.replace(num_workers=0)).offer(Change(mended))
    passed = offer if isinstance(offer, Offer) else None
    if fault := found.get(Harm.SAME_DRAWS):
        advice = (
            "Seed it in a worker_init_fn from get_worker_info().seed, which is new for each worker and "
            "epoch, and remove any fixed seed."
        )
        if seen.workload.is_stream and not passed:
            advice += " Keep equal seeds for any shuffle that comes before the workers split the stream."
        yield Finding("same_augmentations", str(fault), advice, offer=passed)
    if fault := found.get(Harm.FROZEN):
        advice = "Use persistent workers, which keep count from epoch to epoch."
        if setting.persistent_workers:
            advice = "Let the workers restart in each epoch, or keep the epoch in a tensor in shared memory."
        yield Finding("frozen_epoch", str(fault), advice, offer=passed)


def lost_cache(seen: Evidence) -> Iterator[Finding]:
    setting = seen.setting
    if not setting.num_workers or setting.persistent_workers or not (scan := seen.scan):
        return
    if (cache := scan.cache) and cache.dies_with_process(seen.study, setting):
        yield Finding(
            "lost_cache",
            f"A sample takes {duration(cache.first_s)} at first and {duration(cache.again_s)} after that, "
            "but each worker fills its own copy of that cache and loses it at the end of every epoch.",
            "Use no workers, so that one cache lasts; the gain starts with the second epoch. With "
            "persistent_workers=True the caches last too, but each worker has to fill its own.",
            saves={"fetch": 1 - cache.again_s / cache.first_s},
            change=Change(setting.replace(num_workers=0)),
            later=True,
        )


def idle_workers(seen: Evidence) -> Iterator[Finding]:
    """Find workers that get no shard of a stream, or no batch of an epoch."""
    workers = seen.setting.num_workers
    batches = math.inf if seen.workload.is_stream else seen.epoch_batches
    active = int(min(sum(report.delivered for report in seen.reports), batches)) if workers else 0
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


def memory_growth(seen: Evidence) -> Iterator[Finding]:
    if not (reports := seen.reports):
        return
    advice = "Keep long lists in a NumPy array or an Arrow table, not as Python objects, and bound any cache."
    report = max(reports, key=lambda each: sum(each.growth))
    grown = sum(report.growth)
    epoch_share = (report.length or 0) / len(reports) / max(1, report.reads)
    steadily = min(report.growth) >= max(PERIOD_BYTES, grown / 4)
    much = grown >= GROWTH_BYTES / 2
    # A worker's heap grows a little by itself. And a fast reader soon has no page of a list left to copy.
    if (steadily and much) or (
        report.holders and (much or (steadily and grown * epoch_share >= GROWTH_BYTES))
    ):
        lines = (
            each
            for name in report.holders
            for each in seen.examined.lines
            if re.search(rf"\b{name}\b", each.source)
        )
        where = located(next((each.place for each in lines), None))
        evidence = (
            f"A worker's own memory grew by {size(grown)} over {plural(report.reads, 'sample')}{where}."
        )
        yield Finding("memory_growth", evidence, advice)
    elif report.copied >= GROWTH_BYTES:
        yield Finding(
            "memory_growth", f"Each worker gets its own {size(report.copied)} copy of the dataset.", advice
        )


def oversubscribed_threads(seen: Evidence) -> Iterator[Finding]:
    setting, cores = seen.setting, usable_cores()
    workers, threads, room = setting.num_workers, setting.torch_threads, plural(cores, "core")
    busy = min((report.busy_threads for report in seen.reports), default=0) if workers else 0
    spare = max(1, cores - workers)
    if busy > 1 and busy * workers > cores:
        yield Finding(
            "oversubscribed_threads",
            f"Each of {plural(workers, 'worker')} keeps {busy} threads busy, on {room}.",
            "Limit the dataset's libraries to one thread in worker_init_fn, as with cv2.setNumThreads(0).",
        )
    elif threads > cores or (spare < threads and not seen.workload.stand_in):
        fewer = Remedy(setting.replace(torch_threads=spare))
        yield Finding(
            "oversubscribed_threads",
            f"{plural(threads, 'torch thread')} and {plural(workers, 'worker')} share {room}.",
            f"Give torch only the cores that the workers leave: `torch.set_num_threads({spare})`.",
            trial=None if seen.workload.stand_in else fewer,
            is_fault=threads > cores,
        )
