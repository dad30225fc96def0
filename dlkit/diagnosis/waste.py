"""Checks for batches that carry more than the step needs, or carry it in a costly form."""

import inspect
import math
import sys
from collections.abc import Iterator
from functools import partial

from dlkit.common.notes import located
from dlkit.common.words import duration, number, plural, size
from dlkit.diagnosis import remedies
from dlkit.diagnosis.batches import measure_padding
from dlkit.diagnosis.evidence import Evidence
from dlkit.diagnosis.finding import Finding
from dlkit.rehearsal.names import Change
from dlkit.rehearsal.rehearsal import CLONING

PADDED, UNTRIED_PADDED = 0.25, 0.4  # shares of a batch
MANY_TENSORS, SMALL_BYTES = 24, 2**16
OVERSIZED, OVERSIZED_BYTES, LASTING_BYTES = 2, 2**20, 2**25
COSTLY_HANDOVER = 0.25  # of a batch's time
MOST_MEASURING_S = 2  # for the code that finds every sample's length, which each trial runs


def padding(seen: Evidence) -> Iterator[Finding]:
    if not (found := seen.optional("the check on padding", partial(measure_padding, seen.setting))):
        return
    spec, samples = seen.workload.spec, seen.metrics.epoch_samples or math.inf
    real_step = not seen.workload.stand_in  # no other step's time depends on the batch
    change = None
    if real_step and spec.origin.trainer is None and samples * found.sample_s < MOST_MEASURING_S:
        length = f"$collate_fn([$dataset[index]]){found.path}.numel()"
        key = f"[{length} for index in range(len($dataset))].__getitem__"
        change = remedies.regrouping(spec, seen.setting, samples, 1, key)
    if found.share < (PADDED if change else UNTRIED_PADDED):
        return
    evidence = (
        f"{found.share:.0%} of a batch is padding, as in `batch{found.path}` of shape {found.shape}"
        f"{located(seen.examined.place('collate') or seen.examined.place('fetch'))}."
    )
    advice = ["This changes training: batches will be less random, and hold different amounts of data."]
    is_trainer = spec.origin.trainer is not None
    if found.fixed:
        how = "in the collate function"
        if is_trainer:
            how = (
                "by taking `padding=` out of the tokenizer's call and passing "
                "`data_collator=DataCollatorWithPadding(tokenizer)`"
            )
        advice.append(
            f"Every sample is padded to one length. First pad each batch to its longest sample, {how}."
        )
    advice.append(f"{'Then batch' if found.fixed else 'Batch'} samples of similar length")
    advice[-1] += f", with `{_grouping_argument()}` in the TrainingArguments." if is_trainer else "."
    if not real_step:
        advice.append("The gain is in the step, so pass yours as a function to have it measured.")
    saves = dict.fromkeys(("collate", "handover", "transfer", "step"), found.share)
    saves |= {"sampler": found.share, "fetch": found.share} if seen.workload.step is None else {}
    yield Finding("padding", evidence, " ".join(advice), saves, change, alters=True, title="Pad less")


def _grouping_argument() -> str:
    arguments = sys.modules["transformers"].TrainingArguments
    newer = "train_sampling_strategy" in inspect.signature(arguments).parameters
    return 'train_sampling_strategy="group_by_length"' if newer else "group_by_length=True"


def small_tensors(seen: Evidence) -> Iterator[Finding]:
    found = seen.contents
    if not found or found.tensors < MANY_TENSORS or found.tensor_bytes > SMALL_BYTES * found.tensors:
        return
    stages = ("collate", "handover", "transfer")
    yield Finding(
        "small_tensors",
        f"A batch is {plural(found.tensors, 'tensor')} of about {size(found.tensor_bytes / found.tensors)}. "
        f"Each has a fixed cost, so they take {duration(seen.seconds(*stages))} to make and pass on"
        f"{located(seen.examined.place('collate') or seen.examined.place('fetch'))}.",
        "Give one tensor in place of many: turn a list of numbers into a tensor in the dataset, or join "
        "fields with torch.stack or torch.cat. The step must then expect that one.",
        dict.fromkeys(stages, 1 - 2 / found.tensors),
    )


def oversized_storage(seen: Evidence) -> Iterator[Finding]:
    found = seen.contents if seen.setting.num_workers else None
    if not found or found.storage_bytes < max(OVERSIZED * found.tensor_bytes, OVERSIZED_BYTES):
        return
    sent = "Each worker copies all of it into shared memory" if found.lasting else "Workers send all of it"
    needless = 1 - found.tensor_bytes / found.storage_bytes
    # Memory that lasts is copied once a worker, so it wastes RAM even where it costs little time.
    wastes_memory = found.lasting and found.storage_bytes >= LASTING_BYTES
    # Cloning may gain nothing where making the large tensor grows the worker's heap, but the cause stands.
    wastes_time = needless * seen.seconds("handover") >= COSTLY_HANDOVER * seen.metrics.batch_s
    advice = "Clone each view before it leaves the worker."
    if not found.lasting:
        advice += " Better still, cut out the part before the large tensor is made."
    yield Finding(
        "oversized_storage",
        f"A batch of {size(found.tensor_bytes)} holds views of {size(found.storage_bytes)}, "
        f"{number(found.storage_bytes / max(1, found.tensor_bytes))} times as much"
        f"{located(seen.examined.place(found.viewed_in))}. {sent}.",
        advice,
        {"handover": needless},
        Change(seen.setting, {"collate_fn": CLONING}),
        is_fault=wastes_memory or wastes_time,
    )
