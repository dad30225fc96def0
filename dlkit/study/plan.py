"""From a sweep's arguments to a workload and its settings. Every bad argument is refused here."""

import difflib
import inspect
import math
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import product
from pathlib import PureWindowsPath
from typing import Any

import torch
from torch.utils.data import (
    Subset,
)

from dlkit.common import arguments
from dlkit.common.setting import Setting
from dlkit.process.machine import hardware, usable_cores
from dlkit.process.runner import ISOLATIONS
from dlkit.study.inputs import (
    AXES,
    FLAGS,
    OTHERS,
    axis_values,
    let_torch_check,
    split_data,
    whole_or_none,
)
from dlkit.study.workload import Workload

DEFAULT_BATCH_SIZES = (16, 64, 128)
MOST_DEFAULT_WORKERS = 16


_OWN = (
    "step",
    "device",
    "count",
    "repeats",
    "label",
    "max_batches",
    "budget_s",
    "stall_s",
    "isolation",
    "progress",
)


@dataclass(frozen=True)
class Plan:
    """A sweep's arguments, checked."""

    workload: Workload
    base: Setting  # the user's own setting, with any single values applied
    axes: dict[str, list[Any]]  # as given, single values included
    label: str
    repeats: int
    max_batches: int | None
    budget_s: float
    stall_s: float
    isolation: str
    dropped: str  # why pinning was asked for but cannot be measured

    @property
    def context(self) -> dict[str, str]:
        """The columns that tell this sweep's rows from those of an unlike one."""
        step = self.workload.step
        name = getattr(getattr(step, "func", step), "__name__", type(step).__name__)
        return {
            "dataset": self.label,
            "machine": hardware().description,
            "device": self.workload.device,
            "step": name if callable(step) else f"{step:g} s" if step else "none",
        }

    def settings(self) -> list[Setting]:
        """Return the grid without duplicates, with a small one standing in for the main axes."""
        axes = self.axes
        if not {"batch_size", "num_workers", "pin_memory"} & set(axes):
            axes = self._default_axes() | axes
        ordered = {name: axes[name] for name in AXES if name in axes}
        points = (dict(zip(ordered, values, strict=True)) for values in product(*ordered.values()))
        return list(dict.fromkeys(self.base.replace(**point) for point in points))

    def _default_axes(self) -> dict[str, list[Any]]:
        most = min(usable_cores(), MOST_DEFAULT_WORKERS)
        workers = {0, most, self.base.num_workers, *(2**power for power in range(most.bit_length()))}
        axes: dict[str, list[Any]] = {"num_workers": sorted(workers)}
        if self.workload.template is None and self.base.batch_size is not None:
            axes["batch_size"] = list(DEFAULT_BATCH_SIZES)
        if self.workload.device != "cpu" and not hardware().pin_problem:
            axes["pin_memory"] = [False, True]
        return axes


def plan(
    data: Any,
    *,
    step: Callable[[Any], object] | float | None = None,
    device: str | torch.device = "auto",
    count: int | Callable[[Any], int] | None = None,
    repeats: int = 1,
    label: str | None = None,
    max_batches: int | None = None,
    budget_s: float | None = None,
    stall_s: float = 60,
    isolation: str = "auto",
    **options: Any,
) -> Plan:
    """Check `sweep`'s arguments, without calling the dataset."""
    started = time.monotonic()  # the first look at the hardware takes seconds, which come out of the budget
    for name in options.keys() - {*AXES, *FLAGS, *OTHERS}:
        close = difflib.get_close_matches(name, [*AXES, *FLAGS, *OTHERS, *_OWN], 1, 0.5)
        hint = f"did you mean {close[0]}?" if close else f"the axes are {', '.join(AXES)}."
        raise TypeError(f"{name} is not an option of DataLoader or of a sweep; {hint}")
    routes = [route for route in ISOLATIONS if route != "fork" or hasattr(os, "fork")]
    if isolation not in routes:
        raise ValueError(f"isolation={isolation!r} is not available here; use one of {routes}.")
    if step is not None and not callable(step) and step != 0:
        if isinstance(step, (str, Iterable)):
            raise TypeError(f"step={step!r} is neither a function of the batch nor one number of seconds.")
        step = arguments.seconds("step", step)
    if count is not None and not callable(count):
        count = arguments.whole("count", count)
    budget_s = math.inf if budget_s is None else arguments.seconds("budget_s", budget_s)
    if label is not None and not isinstance(label, str):
        raise TypeError(f"label={label!r} is not text; pass a name for the dataset.")

    axes = {name: axis_values(name, options[name]) for name in AXES if name in options}
    workload, base = split_data(data, options)
    workload = replace(workload, step=step, device=_device(device), count=count)
    dropped = ""
    if (problem := hardware().pin_problem) and any(axes.get("pin_memory", [base.pin_memory])):
        dropped = f"pin_memory=True was not measured, as {problem}."
        base = replace(base, pin_memory=False)
        axes |= {"pin_memory": [False]} if "pin_memory" in axes else {}
    base = replace(base, **{name: values[0] for name, values in axes.items() if len(values) == 1})
    let_torch_check(workload, base, axes)
    return Plan(
        workload,
        base,
        axes,
        label or _label(workload.dataset),
        arguments.whole("repeats", repeats),
        whole_or_none("max_batches", max_batches),
        budget_s - (time.monotonic() - started),
        arguments.seconds("stall_s", stall_s),
        isolation,
        dropped,
    )


def _device(device: object) -> str:
    found = hardware().accelerator
    if isinstance(device, str) and device == "auto":
        if found == "cuda" and torch.cuda.is_initialized() and (index := torch.cuda.current_device()):  # type: ignore[no-untyped-call]
            return f"cuda:{index}"
        return "cpu" if found in (None, "mps") else str(found)
    choices = ", ".join(repr(name) for name in ("auto", "cpu", found) if name)
    if not isinstance(device, (str, torch.device)) or str(device).split(":")[0] not in ("cpu", found):
        raise ValueError(f"device={device!r} is not on this machine; use one of {choices}.")
    return "cpu" if str(device).startswith("cpu") else str(torch.device(device))


def _label(dataset: Any) -> str:
    if type(dataset) is Subset:
        return f"{_label(dataset.dataset)} subset"
    name = inspect.getattr_static(dataset, "name", None)  # a property would be a call into the dataset
    return (isinstance(name, str) and PureWindowsPath(name).name) or type(dataset).__name__
