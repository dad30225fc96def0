"""A setting as code to paste."""

import copy
import inspect
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import RandomSampler, default_collate, default_convert

from dlkit.common.setting import OPTIONS, Setting
from dlkit.study.workload import Workload

WIDTH = 72


class _Code(str):
    """A value that is written as it stands, such as `loader.sampler`."""

    def __repr__(self) -> str:
        return str(self)


def blank(name: str) -> str:
    """Stand in for an object that the user has no variable for, in a way that cannot run by mistake."""
    return f"YOUR_{name.upper()}"


NO_DATASET = blank("dataset")


def loader_code(
    settings: Mapping[str, object],
    torch_threads: int | None = None,
    dataset: str = NO_DATASET,
    target: str = "loader",
) -> str:
    """Write a DataLoader call on the expression `dataset`, leaving out the keywords at their defaults."""
    shown = ("batch_size", "num_workers")
    usual = {name: option.usual for name, option in OPTIONS.items() if name not in shown}
    parts = [
        f"{name}={value!r}"
        for name, value in settings.items()
        if name not in usual or value not in (None, usual[name])
    ]
    lines = ["from torch.utils.data import DataLoader", ""]
    if torch_threads is not None:
        lines = ["import torch", *lines, f"torch.set_num_threads({torch_threads})"]
    if dataset.startswith("dlkit."):
        lines.insert(0, "import dlkit")
    return "\n".join([*lines, call_code(f"{target} = DataLoader", [dataset, *parts])])


def call_code(head: str, parts: list[str]) -> str:
    """Write a call on one line, or with an argument a line if that is too long."""
    line = f"{head}({', '.join(parts)})"
    return line if len(line) <= WIDTH else "\n".join([f"{head}(", *(f"    {part}," for part in parts), ")"])


class Names:
    """How the caller's code refers to its loader and that loader's parts, so that a snippet runs there."""

    def __init__(self, data: Any, workload: Workload, path: str | os.PathLike[str] | None = None) -> None:
        """`path` is what the data was opened from, if the caller gave that and not the data."""
        own = _variable(data) if workload.template is not None else None
        self.target = own or "loader"
        self.torch_threads = torch.get_num_threads()
        self._subclass = type(workload.template).__name__ if workload.overrides_iteration else ""

        def refer(name: str, value: Any) -> _Code:
            if own and getattr(data, name, None) is value:
                return _Code(f"{own}.{name}")
            return _Code(_variable(value) or blank(name))

        self.dataset = refer("dataset", workload.dataset)
        if path is not None:
            self.dataset = _Code(f"dlkit.open_dataset({_variable(path) or repr(os.fspath(path))})")
        self._options = {
            name: value if isinstance(value, (int, float, str)) else refer(name, value)
            for name, value in workload.options.items()
            if not _is_default(value, workload.dataset)
        }

    def loader_code(self, settings: Mapping[str, object], setting: Setting, torch_threads: int | None) -> str:
        """Write the call that rebuilds the caller's loader with `settings`."""
        options = {n: value for n, value in self._options.items() if n != "timeout" or setting.num_workers}
        if "batch_sampler" not in options:
            options |= {
                "shuffle": setting.shuffle and "sampler" not in options,
                "drop_last": setting.drop_last,
            }
        else:
            settings = {name: value for name, value in settings.items() if name != "batch_size"}
        code = loader_code({**settings, **options}, torch_threads, self.dataset, self.target)
        return code + (
            f"\n# {self._subclass} changes its batches, so give it these keywords instead."
            * bool(self._subclass)
        )


def _is_default(option: Any, dataset: Any) -> bool:
    """Say whether an option is what DataLoader makes by default, or from shuffle=True."""
    if type(option) is RandomSampler:
        emptied = copy.copy(option)
        emptied.data_source = ()  # its num_samples is now 0, unless the user gave one
        plain = not option.replacement and not emptied.num_samples and option.generator is None
        return plain and option.data_source is dataset
    return option is default_collate or option is default_convert or (type(option) is int and not option)


def _variable(value: object) -> str | None:
    """Return the name that the nearest caller outside dlkit has for an object."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("dlkit."):
        frame = frame.f_back
    visible = [*frame.f_locals.items(), *frame.f_globals.items()] if frame else []
    return next(
        (name for name, each in visible if each is value and name.isidentifier() and name[0] != "_"), None
    )
