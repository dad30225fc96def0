"""Checks for what makes batches slow to read."""

import math
from collections.abc import Iterator
from functools import partial

from dlkit.common.notes import located
from dlkit.common.words import NAMED_INDICES, duration, number, plural, size
from dlkit.diagnosis import images, reads, remedies
from dlkit.diagnosis.evidence import Evidence
from dlkit.diagnosis.finding import Finding, Remedy
from dlkit.rehearsal.names import Change, is_tensors_in_memory

DECODED_OVERSIZED, STORED_OVERSIZED = 2, 3  # times the side that is needed
IN_ORDER_GAIN, SLOW_READ_S = 3, 1e-4
AMPLIFIED, AMPLIFIED_BYTES = 16, 2**18
BATCHED_GAIN = 1.5
SLOW_SHARE, SLOW_COST = 0.1, 0.05  # of the fetch, and of the time between batches


def oversized_images(seen: Evidence) -> Iterator[Finding]:
    if not (found := seen.decoding) or min(found.size) < found.needed * (
        DECODED_OVERSIZED if found.drafts else STORED_OVERSIZED
    ):
        return
    side, pixels = found.needed, (min(found.size) / found.needed) ** 2
    stage = max(("fetch", "collate"), key=seen.seconds)
    opened = seen.examined.place(stage, "open")
    evidence = (
        f"Images are decoded at {found.size[0]} x {found.size[1]} and shrunk to about {side} pixels on the "
        f"shorter side, so {number(pixels)} pixels are decoded for each one used"
        f"{located(opened or seen.examined.place(stage))}."
    )
    advice, trial = f"Shrink the files once, to about {side} pixels, and read the small copies.", None
    if found.drafts:
        advice = (
            f"Have Pillow decode at a reduced size: call `image.draft(None, ({side}, {side}))` after "
            "`Image.open`."
        )
        trial = Remedy(seen.setting, partial(images.decode_reduced, side))
    advice += " This changes pixel values a little. Scale any boxes to match, and masks by nearest neighbour."
    yield Finding("oversized_images", evidence, advice, {stage: 1 - 1 / pixels}, trial=trial, alters=True)


def random_access(seen: Evidence) -> Iterator[Finding]:
    own_s, setting = seen.seconds("fetch") / seen.batch_size, seen.setting
    if seen.workload.is_stream or own_s < SLOW_READ_S:
        return
    if not (found := seen.optional("reads in order", partial(reads.time_in_order, setting))):
        return
    where, sample_bytes = located(seen.examined.place("fetch")), seen.sample_bytes
    if own_s >= IN_ORDER_GAIN * found.seconds:
        # Long enough for the jump to a block to be a small part of reading it.
        block = 2 ** math.ceil(math.log2(3 * own_s / found.seconds))
        block = max(1, min(block, found.length // 8) // seen.batch_size) * seen.batch_size
        places = ""
        for path in found.subsets:
            places = f"np.asarray($dataset{path}.indices)" + (f"[{places}]" if places else "")
        key, batches = f"{places}.__getitem__" if places else "", block // seen.batch_size
        yield Finding(
            "random_access",
            f"A sample takes {duration(own_s)} to read in the loader's order, and {duration(found.seconds)} "
            f"in the order of storage{where}.",
            "This changes training: a batch will hold neighbours, so it suits data that was stored in random "
            f"order. Shuffle blocks of {block:,} neighbouring samples, and read each in order.",
            {"fetch": 1 - found.seconds / own_s},
            remedies.regrouping(seen.workload.spec, setting, found.length, batches, key),
            alters=True,
        )
    elif found.read_bytes > max(AMPLIFIED * sample_bytes, AMPLIFIED_BYTES) and not seen.decoding:
        yield Finding(
            "random_access",
            f"To give a sample of {size(sample_bytes)}, the dataset reads {size(found.read_bytes)} from "
            f"files, in {duration(own_s)}{where}.",
            "Open files once, and store the data in small pieces or memory-mapped. Or keep the last block "
            "that was read (for HDF5, raise `rdcc_nbytes` to hold a chunk), and diagnose again for a shuffle "
            "that suits it.",
            {"fetch": 1 - sample_bytes / found.read_bytes},
        )


def hidden_batched_fetch(seen: Evidence) -> Iterator[Finding]:
    if seen.workload.is_stream or seen.batch_size < 2:
        return
    if not (hiding := reads.hiding_wrapper(seen.workload.dataset)):
        return
    times = seen.optional("the batched fetch", partial(reads.time_hidden_fetch, seen.batch_size))
    if not times or times[0] < BATCHED_GAIN * times[1]:
        return
    single_s, batched_s = times
    yield Finding(
        "hidden_batched_fetch",
        f"{type(hiding.hidden).__name__} fetches {plural(seen.batch_size, 'sample')} in "
        f"{duration(batched_s)} with `__getitems__`, and in {duration(single_s)} one by one. "
        f"{type(hiding.wrapper).__name__}, at `dataset{hiding.path}`, has none, so it asks one by one.",
        "Give the wrapper one, which asks the dataset inside for the whole batch.",
        {"fetch": (single_s - batched_s) / max(single_s, seen.seconds("fetch"))},
        Change(seen.setting, {"dataset": "InBulk($dataset)"}),
    )


def slow_samples(seen: Evidence) -> Iterator[Finding]:
    if not (scan := seen.scan) or not (slow := scan.slow):
        return
    share = sum(slow.values()) / sum(read.seconds for read in scan.log)
    slowest, batch_s = max(slow.values()), seen.metrics.batch_s
    cost_s = sum(slow.values()) / len(scan.log) * seen.batch_size
    queue_hides_them = not seen.waits and slowest < seen.setting.backlog * batch_s
    if share < SLOW_SHARE or cost_s < SLOW_COST * batch_s or queue_hides_them:
        return
    named = ", ".join(list(slow)[:NAMED_INDICES])
    if len(slow) > NAMED_INDICES:
        named += " and more"
    advice = "Shrink the samples at those indices"
    if seen.setting.num_workers > 1 and seen.setting.in_order:
        advice += ", or pass in_order=False so that they hold up no others"
    yield Finding(
        "slow_samples",
        f"{len(slow)} of {plural(len(scan.log), 'sample')} took {share:.0%} of the time, up to "
        f"{duration(slowest)} against a median of {duration(scan.median_s)}: {named}.",
        f"{advice}.",
    )


def in_memory(seen: Evidence) -> Iterator[Finding]:
    if is_tensors_in_memory(seen.workload.spec.replace(seen.setting)):
        yield Finding(
            "in_memory",
            "The data is tensors in memory, and a DataLoader spends "
            f"{duration(seen.seconds('fetch', 'collate'))} a batch on picking rows and stacking them.",
            "Use TensorDataLoader, which gives the same batches.",
            change=Change(seen.setting, as_tensors=True),
        )
