"""Checks for what makes batches slow to read."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import partial

from dlkit.common.failures import Failure, located
from dlkit.common.words import duration, number, plural, size
from dlkit.diagnosis import changes, ordering, wrappers
from dlkit.diagnosis.evidence import Evidence
from dlkit.diagnosis.finding import Finding
from dlkit.diagnosis.pasting import pasteable
from dlkit.tuning import in_memory as tensors
from dlkit.tuning.advice import tensor_loader_code

OVERSIZED, STORED_OVERSIZED = 2, 3  # times the side that is needed
IN_ORDER_GAIN, SLOW_READ_S = 3, 1e-4
AMPLIFIED, AMPLIFIED_BYTES = 16, 2**18
BATCHED_GAIN = 1.5
LIBRARY_SHARE, LIBRARY_S = 0.5, 1e-5
SLOW_SHARE, SLOW_COST = 0.1, 0.05  # of the fetch, and of the time between batches
NAMED_INDICES = 8
LOADER_GAIN = 1.2

# These take time for any data that is read or decoded at all. They count only if they are slow for the size
# of what they give: so many seconds a sample, and so many for each of its bytes.
READING_S, READING_BYTE_S = 5e-4, 2e-7
READERS = frozenset(
    """PIL av cv2 datasets decord dlkit gzip h5py imageio io lmdb mmap nt numpy os pathlib pickle posix
    pyarrow safetensors soundfile sqlite3 tarfile torch torchaudio torchvision wave webdataset zarr
    zipfile zlib""".split()  # noqa: SIM905
)


def oversized_images(seen: Evidence) -> Iterator[Finding]:
    if not (found := seen.decoding) or min(found.size) < found.needed * (
        OVERSIZED if found.drafts else STORED_OVERSIZED
    ):
        return
    side, pixels = found.needed, (min(found.size) / found.needed) ** 2
    stage = max(("fetch", "collate"), key=seen.seconds)
    opened = seen.profile.place(stage, "open")
    evidence = (
        f"Images are decoded at {found.size[0]} x {found.size[1]} and shrunk to about {side} pixels on the "
        f"shorter side, so {number(pixels)} pixels are decoded for each one used"
        f"{located(opened or seen.profile.place(stage))}."
    )
    if found.drafts:
        advice = (
            "Have Pillow decode at a reduced size, with draft. Pixel values change a little, and boxes or "
            "masks given in the original's pixels must be scaled."
        )
        call = f"partial(open_reduced, side={side})"
        code = (
            f"open_image = {call}  # call this where you call Image.open"
            if opened
            else f"Image.open = {call}"
        )
        trial = partial(
            changes.try_changes,
            seen.setting,
            [partial(changes.patched, partial(changes.reduced_decoding, side))],
        )
    else:
        advice = "Shrink the files once, and read the small copies. Boxes or masks must be scaled to match."
        code, trial = _SHRINK_FILES.format(side=side), None
    yield Finding("oversized_images", evidence, advice, pasteable(code), {stage: 1 - 1 / pixels}, trial)


_SHRINK_FILES = """\
for file in YOUR_IMAGE_FILES:
    image = Image.open(file)
    scale = min(1, {side} / min(image.size))
    small = image.resize((round(scale * image.width), round(scale * image.height)))
    small.save(Path(file).with_stem(Path(file).stem + "_small"))"""


def random_access(seen: Evidence) -> Iterator[Finding]:
    own_s, setting = seen.seconds("fetch") / seen.batch_size, seen.setting
    if seen.workload.is_stream or own_s < SLOW_READ_S:
        return
    if not (found := seen.optional("reads in order", partial(ordering.time_in_order, setting))):
        return
    where, sample_bytes = located(seen.profile.place("fetch")), seen.sample_bytes
    if own_s >= IN_ORDER_GAIN * found.seconds:
        # Long enough for the jump to a block to be a small part of reading it.
        block = 2 ** math.ceil(math.log2(3 * own_s / found.seconds))
        block = max(1, min(block, found.length // 8) // seen.batch_size) * seen.batch_size
        edits = [partial(changes.patched, changes.reading_by_chunk)] * found.by_chunk
        trial = partial(changes.try_changes, setting, [*edits, partial(ordering.shuffled_by_block, block)])
        yield Finding(
            "random_access",
            f"A sample takes {duration(own_s)} to read in the loader's order, and {duration(found.seconds)} "
            f"in the order of storage{', a chunk at a time' * found.by_chunk}{where}.",
            f"Shuffle blocks of {block:,} neighbouring samples, and read each in order. This changes "
            "training: a batch holds neighbours, so the data must have been shuffled when it was stored.",
            _block_code(seen, found, block),
            {"fetch": 1 - found.seconds / own_s},
            trial if setting.batch_size else None,
        )
    elif found.read_bytes > max(AMPLIFIED * sample_bytes, AMPLIFIED_BYTES) and not seen.decoding:
        yield Finding(
            "random_access",
            f"To give a sample of {size(sample_bytes)}, the dataset reads {size(found.read_bytes)} from "
            f"files, in {duration(own_s)}{where}.",
            "Open files once, and store the data in small pieces or memory-mapped. Or keep the last block "
            "that was read, as below, and diagnose again for a shuffle that suits it.",
            pasteable(
                "@lru_cache(maxsize=2)\ndef read_block(number):\n    return YOUR_READ_OF_ONE_BLOCK(number)"
            ),
            {"fetch": 1 - sample_bytes / found.read_bytes},
        )


def _block_code(seen: Evidence, found: ordering.Ordered, block: int) -> str:
    names, places = seen.names, ""
    for path in found.subsets:
        places = f"np.asarray({names.dataset}{path}.indices){places and f'[{places}]'}"
    sampler = f"Grouped({names.sampler(seen.setting)}, {block}{', places.__getitem__' * bool(places)})"
    return pasteable(
        "read = read_row  # write read(array, index) where you have array[index]" * found.by_chunk,
        places and f"places = {places}",
        names.changed_loader(seen.setting.replace(batch_size=seen.batch_size), sampler=sampler),
    )


def hidden_batched_fetch(seen: Evidence) -> Iterator[Finding]:
    hiding = (
        []
        if seen.workload.is_stream or seen.batch_size < 2
        else wrappers.hiding_wrappers(seen.workload.dataset)
    )
    job = partial(wrappers.time_hidden_fetch, seen.batch_size)
    times = seen.optional("the batched fetch", job) if hiding else None
    if not times or times[0] < BATCHED_GAIN * times[1]:
        return
    (single_s, batched_s), dataset = times, seen.names.dataset
    lines = []
    for path, _, name, _ in hiding:
        recipe = f"fetch_through, {dataset}{path}, {name!r}" if name else f"fetch_parts, {dataset}{path}"
        lines.append(f"{dataset}{path}.__getitems__ = partial({recipe})")
    yield Finding(
        "hidden_batched_fetch",
        f"{type(hiding[0].hidden).__name__} fetches {plural(seen.batch_size, 'sample')} in "
        f"{duration(batched_s)} with `__getitems__`, and in {duration(single_s)} one by one. "
        f"{type(hiding[0].wrapper).__name__}, at `dataset{hiding[0].path}`, has none, so it asks one by one.",
        "Give the wrapper one. The batches stay the same."
        + " This code suits a wrapper that passes each index on unchanged."
        * any(each.name for each in hiding),
        pasteable(*lines),
        {"fetch": (single_s - batched_s) / max(single_s, seen.seconds("fetch"))},
        partial(changes.try_changes, seen.setting, [wrappers.fetching_in_batches]),
    )


def slow_library(seen: Evidence) -> Iterator[Finding]:
    """Find one library that takes most of the loading, unless another finding has said why."""
    explained = any(each.saves.keys() & {"fetch", "collate"} for each in seen.findings)
    calls, packages = seen.profile.library_calls, Counter[str]()
    for call, seconds in calls.items():
        packages.update({call.package: seconds * (call.package not in ("builtins", "time"))})
    for package, seconds in [] if explained else packages.most_common(1):
        share, each_s = seconds / seen.seconds("fetch", "collate"), seconds / seen.batch_size
        least_s = max(READING_S, READING_BYTE_S * seen.sample_bytes) if package in READERS else LIBRARY_S
        if share < LIBRARY_SHARE or each_s < least_s:
            return
        own = [call for call, _ in calls.most_common() if call.package == package]
        saves = {
            stage: sum(calls[call] for call in own if call.stage == stage) / (seen.seconds(stage) or 1)
            for stage in ("fetch", "collate")
        }
        advice, code = (
            _ONCE,
            [f"samples = [{seen.names.dataset}[index] for index in range(len({seen.names.dataset}))]"],
        )
        code.append(seen.names.changed_loader(seen.setting, dataset="samples"))
        if package == "pandas":
            advice, code = _ARRAYS, [_ARRAYS_CODE]
        elif own[0].stage == "collate" or seen.workload.is_stream:
            advice, code = "Do that work once, ahead of training, or for many samples in one call.", []
        yield Finding(
            "slow_library",
            f"{package} takes {share:.0%} of the loading, {duration(each_s)} a sample, most of it in "
            f"`{own[0].function}`{located(own[0].place)}.",
            advice,
            pasteable(*code),
            saves,
        )


_ONCE = (
    "Do that work once, or for a whole batch in `__getitems__`. If the samples fit in memory, keep them as "
    "below. Leave random augmentation out of what is kept, or it is frozen."
)
_ARRAYS = "Take the columns out of pandas once, in `__init__`, and index plain arrays in `__getitem__`."
_ARRAYS_CODE = """\
values = YOUR_FRAME[YOUR_COLUMNS].to_numpy("float32")  # in __init__
row = torch.from_numpy(values[index])  # in __getitem__"""


def slow_samples(seen: Evidence) -> Iterator[Finding]:
    if not (scan := seen.scan) or (share := sum(scan.slow.values()) / scan.total_s) < SLOW_SHARE:
        return
    slowest, batch_s = max(scan.slow.values()), seen.metrics.batch_s
    cost_s = sum(scan.slow.values()) / scan.scanned * seen.batch_size
    if cost_s < SLOW_COST * batch_s or (not seen.waits and slowest < seen.setting.backlog * batch_s):
        return  # the step or the queue hides them
    named = ", ".join(list(scan.slow)[:NAMED_INDICES]) + " and more" * (len(scan.slow) > NAMED_INDICES)
    yield Finding(
        "slow_samples",
        f"{len(scan.slow)} of {plural(scan.scanned, 'sample')} took {share:.0%} of the time, up to "
        f"{duration(slowest)} against a median of {duration(scan.median_s)}: {named}.",
        "Shrink the samples at those indices, or pass in_order=False so that they hold up no others.",
    )


def in_memory(seen: Evidence) -> Iterator[Finding]:
    source = seen.study.guards.probe(partial(tensors.find_source, seen.setting))
    if source is not None and not isinstance(source, Failure):
        arguments = ", ".join(tensor_loader_code(source, seen.setting, seen.names.dataset))
        yield Finding(
            "in_memory",
            "The data is tensors in memory, and a DataLoader spends "
            f"{duration(seen.seconds('fetch', 'collate'))} a batch on picking rows and stacking them.",
            "Use TensorDataLoader, which gives the same batches.",
            pasteable(f"{seen.names.target} = dlkit.TensorDataLoader({arguments})"),
            trial=partial(tensors.time_tensor_loader, source, seen.setting),
            least=LOADER_GAIN,
        )
