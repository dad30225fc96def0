"""The jobs that look at what a batch is made of: its tensors, the memory behind them, and its padding."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch

from dlkit.checks.fingerprints import measure_bytes, tensors_in
from dlkit.common.objects import walk
from dlkit.common.setting import Setting
from dlkit.diagnosis.stages import Runs, cached_batches, staged_batches, storages_in
from dlkit.study.context import TrialContext
from dlkit.timing.counting import length_of

UNPADDED_S, PADDED_S = 0.15, 0.5
MOST_SAMPLES = 4000
SUSPECT = 0.15  # a smaller share of padding in the first batches ends the job
SOLID = 0.9  # of a sample's content differs from the fill. Sparse features only look padded.


@dataclass(frozen=True)
class Contents:
    """One batch."""

    tensors: int
    bytes: int  # of everything in it
    tensor_bytes: int
    storage_bytes: int  # of the memory that its tensors are views of, unless that is shared already
    viewed_in: str  # the stage that made the views
    lasting: bool  # that memory is the same from batch to batch


def look_at_batches(setting: Setting, context: TrialContext) -> Contents:
    fetched: list[Any] = []
    batches = cached_batches(setting, context, keeping(fetched))
    batch = batches[-1]
    count, storages = len(tensors_in(batch)), storages_in(batch)
    private = {place: each.nbytes() for place, each in storages.items() if not each.is_shared()}
    largest = max(private, key=private.__getitem__, default=None)
    shared, total = measure_bytes(batch)
    lasting = len(batches) > 1 and largest in storages_in(batches[0])
    viewed_in = "fetch" if largest in storages_in(fetched[-1]) else "collate"
    return Contents(count, total, shared, sum(private.values()), viewed_in, lasting)


def keeping(fetched: list[Any]) -> Runs:
    """Run each stage, and keep what each fetch gave."""

    def run(stage: str, function: Any) -> Any:
        result = function()
        if stage == "fetch":
            fetched.append(result)
        return result

    return run


@dataclass(frozen=True)
class Padding:
    share: float = 0.0  # of the batches' bytes
    fixed: bool = False  # every batch is padded to one length, whatever its samples
    path: str = ""  # to the padded tensor inside a batch
    shape: tuple[int, ...] = ()  # of that tensor in one batch
    sample_s: float = 0.0  # to read and collate one


def measure_padding(setting: Setting, context: TrialContext) -> Padding:
    """Compare each batch's size with those of its samples, each collated alone."""
    loader = context.loader_alone(setting)
    latest: dict[str, Any] = {}
    sizes: list[int] = []

    def run(stage: str, function: Callable[[], Any]) -> Any:
        if stage == "collate" and loader.batch_sampler is not None:
            with suppress(Exception):  # some collate functions need several samples
                alone = (loader.collate_fn([copy.copy(sample)]) for sample in latest["fetch"])
                sizes.extend([measure_bytes(each)[0] for each in alone])
        latest[stage] = function()
        return latest[stage]

    padded, started, shapes = 0, time.perf_counter(), set()
    for number, batch in enumerate(staged_batches(loader, run), 1):
        context.advance()
        padded += measure_bytes(batch)[0]
        shapes.add(str([each.shape[1:] for each in tensors_in(batch)]))
        share = 1 - sum(sizes) / padded if len(set(sizes)) > 1 else 0.0
        least, enough_s = (3, PADDED_S) if share > SUSPECT else (2, UNPADDED_S)
        late = number >= least and time.perf_counter() - started > enough_s
        if late or len(sizes) > MOST_SAMPLES or number == length_of(loader):
            break
    tensors = [(path, each) for path, each in walk({"": batch}) if any(each is t for t in tensors_in(batch))]
    if not tensors:
        return Padding()
    path, largest = max(tensors, key=lambda pair: pair[1].nbytes)
    if share <= SUSPECT:
        filled = max(_filled_shares(largest.cpu()), default=0.0)
        return Padding(filled, len(shapes) == 1, path, tuple(largest.shape), math.inf)
    return Padding(share, False, path, tuple(largest.shape), (time.perf_counter() - started) / len(sizes))


def _filled_shares(batch: torch.Tensor) -> Iterator[float]:
    """Yield the share of fill along each axis where samples of varied length begin or end in one value."""
    if batch.ndim < 2 or len(batch) < 2 or not batch.numel():
        return
    for axis in range(1, batch.ndim):
        rows = batch.movedim(axis, 1).reshape(len(batch), batch.shape[axis], -1)
        for each in (rows, rows.flip(1)):
            content = (each != each[:, -1, 0].double().mode().values).any(2)
            lengths = (content * torch.arange(1, content.shape[1] + 1)).amax(1)
            begins = content[:, 0].double().mean() >= SOLID
            if begins and content.sum() >= SOLID * lengths.sum() and len(set(lengths.tolist())) > 2:
                yield 1 - fmean(lengths.tolist()) / content.shape[1]
