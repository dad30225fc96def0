"""The user's loader, step and device."""

import copy
import math
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from dlkit.caching.stacked import gathered
from dlkit.common import distributed, internals
from dlkit.common.notes import WATCH_LOOP
from dlkit.common.objects import map_tensors, walk
from dlkit.common.setting import Setting
from dlkit.process import machine
from dlkit.spec.loader import AsStream, LoaderSpec
from dlkit.timing.device import busy_stream
from dlkit.timing.pace import Work
from dlkit.watching.replay import Replay


@dataclass(frozen=True)
class Workload:
    """Everything that stays the same from one trial to the next."""

    spec: LoaderSpec
    step: Callable[[Any], object] | float | None = None
    device: str = "cpu"
    count: int | Callable[[Any], int] | None = None
    step_device: str = "cpu"  # where the step's model is, if batches are not moved there
    ranks: int = 1
    is_share: bool = False  # the data is that of one rank already
    epoch_samples: int | None = None  # after which a watched loop began its loader again

    @property
    def replay(self) -> Replay | None:
        return self.step if isinstance(self.step, Replay) else None

    @property
    def stand_in(self) -> Work | None:
        """The cost of a step that is only a length of time. None for a step that is the user's code."""
        if self.replay:
            return self.replay.work
        return None if callable(self.step) else Work(float(self.step or 0))

    @property
    def usual_threads(self) -> int:
        """The torch threads of a loop that sets none. torchrun gives each of several ranks one."""
        return 1 if self.ranks > 1 and not distributed.is_launched() else torch.get_num_threads()

    @property
    def cores(self) -> float:
        """Each rank's share of the machine."""
        return machine.usable_cores(self.ranks) / self.ranks

    @property
    def dataset(self) -> Any:
        return self.spec.dataset

    @property
    def is_stream(self) -> bool:
        return self.spec.is_stream

    def epoch_length(self, setting: Setting, batches: int | None) -> int | None:
        """Return the batches in an epoch of a loader that has so many, as the user's loop cuts it."""
        if self.epoch_samples is None:
            return batches
        size = setting.batch_size or (self.replay.batch_size if self.replay else 1)
        return min(math.ceil(self.epoch_samples / size), batches or sys.maxsize)

    def round_size(self, setting: Setting) -> int:
        """Return the batches after which both the workers and the step are where they began."""
        return math.lcm(setting.round_size, self.replay.cycle if self.replay else 1)

    def train(self, batch: Any) -> None:
        """Run the step, or wait as long as its stand-in says."""
        if callable(self.step):
            self.step(batch)
        elif self.step:
            time.sleep(self.step)

    def may_get_views(self, setting: Setting) -> bool:
        """Say whether the user's step could be given the dataset's own memory, and so change it in place."""
        copies = self.spec.replace(setting).collate_fn in (default_collate, gathered)
        if isinstance(self.dataset, AsStream):
            copies = self.dataset.copies
        return (
            not (self.stand_in or copies or setting.num_workers or setting.pin_memory)
            and self.device == "cpu"
        )

    def open_device(self) -> None:
        """Start the device, so that its start-up is in no figure."""
        if self.device != "cpu":
            if (index := torch.device(self.device).index) is not None:
                torch.accelerator.set_device_index(index)  # for the pinning thread, and a step's `.cuda()`
            torch.empty(1, device=self.device)

    def transfer(self, batch: Any, *, pinned: bool) -> Any:
        """Return the batch on the device."""
        return batch if self.device == "cpu" else map_tensors(batch, partial(_moved, self.device, pinned))

    def synchronize(self) -> None:
        """Wait for the work queued on the device."""
        for device in {self.device, self.step_device} - {"cpu"}:
            torch.accelerator.synchronize(device)
        if (stream := busy_stream()) is not None:  # a step may use one by itself
            stream.synchronize()


def own_copy(batch: Any) -> Any:
    """Copy a batch, so that a step may change it in place or take it apart."""
    return map_tensors(batch, _cloned)


def _cloned(item: Any) -> Any:
    return item.clone() if hasattr(item, "clone") else copy.deepcopy(item)


def _moved(device: str, pinned: bool, item: Any) -> Any:
    if isinstance(item, np.ndarray):
        return item
    if device.startswith("mps") and getattr(item, "dtype", None) is torch.float64:
        return item  # MPS has no such type, so the step must convert it first
    try:
        moved = item.to(device, non_blocking=pinned)
    except TypeError:
        if isinstance(item, torch.Tensor):
            raise
        moved = item.to(device)  # a batch class whose `to` takes only a device
    return item if moved is None else moved


@dataclass(frozen=True)
class StepFacts:
    device: str | None = None  # of its parameters, if it has any
    compiled: bool = False  # it uses what `torch.compile` returned
    compiled_in_place: bool = False  # it uses a module on which `compile()` was called


def inspect_step(step: Any, isolation: str) -> StepFacts:
    """Look through the objects that a step uses. One that would wait for other ranks is refused."""
    found = list(walk({"step": step})) if callable(step) else []
    modules = {path: obj for path, obj in found if issubclass(type(obj), torch.nn.Module)}
    for path, module in modules.items():
        kind = type(module).__name__
        if isolation != "none" and kind.endswith(("DistributedDataParallel", "ShardedDataParallel")):
            raise TypeError(
                f"{path} is a {kind}, whose copy would wait for the other ranks. Instead, {WATCH_LOOP}"
            )
    sizes: Counter[str] = Counter()
    for _, obj in found:
        if issubclass(type(obj), torch.nn.Parameter) and not torch.nn.parameter.is_lazy(obj):
            sizes[str(obj.device).removesuffix(":0")] += obj.numel()
    usable = [
        name for name, _ in sizes.most_common() if name.partition(":")[0] == machine.hardware().accelerator
    ]
    return StepFacts(
        next(iter(usable), "cpu" if sizes["cpu"] else None),
        any(internals.is_compiled(obj) for _, obj in found),
        any(map(internals.compiled_in_place, modules.values())),
    )


def batch_device(device: object, step_device: str | None) -> str:
    """Check the `device` argument. "auto" follows the step, or else is the accelerator."""
    found = machine.hardware().accelerator
    if isinstance(device, str) and device == "auto":
        if step_device:
            return step_device
        if found == "cuda" and torch.cuda.is_initialized() and (index := torch.cuda.current_device()):  # type: ignore[no-untyped-call]
            return f"cuda:{index}"
        return "cpu" if found in (None, "mps") else str(found)
    choices = ", ".join(repr(name) for name in ("auto", "cpu", found) if name)
    if not isinstance(device, (str, torch.device)) or str(device).split(":")[0] not in ("cpu", found):
        raise ValueError(f"device={device!r} is not on this machine; use one of {choices}.")
    return "cpu" if str(device).startswith("cpu") else str(torch.device(device))
