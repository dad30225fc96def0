"""Writing a changed loader in the user's own names."""

import inspect
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from string import Template
from typing import Any

from torch.utils.data import DataLoader

from dlkit.common.generators import own_generators
from dlkit.common.objects import caller_variables
from dlkit.common.scrubbing import scrubbed
from dlkit.common.setting import OPTIONS, Setting
from dlkit.loading.files import is_frame, is_table
from dlkit.loading.tensors import holds_plain_rows
from dlkit.process.defaults import own_modules
from dlkit.rehearsal.code import BLANK, Code
from dlkit.spec.frameworks import Origin
from dlkit.spec.loader import LoaderSpec
from dlkit.study.workload import Workload
from dlkit.watching.watch import Watch

LINE_WIDTH = 72
_TRAINER_OPTIONS = ("num_workers", "pin_memory", "prefetch_factor", "persistent_workers")


@dataclass(frozen=True)
class Change:
    """The user's loader at some setting, with some of its arguments replaced."""

    setting: Setting
    # As code, in which `$dataset`, `$sampler` and so on stand for the user's own.
    arguments: Mapping[str, str] = field(default_factory=dict)
    # Objects that only this code has, by names that begin with an underscore. Then it cannot be pasted.
    values: Mapping[str, Any] = field(default_factory=dict)
    reseeds: Sequence[str] | None = None  # the paths of the generators that each worker seeds anew
    by_value: bool = False  # its workers are sent code that they cannot import
    as_tensors: bool = False  # it is a TensorDataLoader

    @property
    def keywords(self) -> list[str]:
        """The arguments that it replaces."""
        mends = {"worker_init_fn": self.reseeds is not None, "multiprocessing_context": self.by_value}
        return [*self.arguments, *(name for name, mended in mends.items() if mended)]


def is_tensors_in_memory(spec: LoaderSpec) -> bool:
    """Say whether a TensorDataLoader gives this loader's batches by construction."""
    plain = (
        spec.kind is DataLoader
        and spec.origin == Origin()
        and spec.options.keys() <= {"generator", "timeout"}
    )
    return plain and spec.setting.batch_size is not None and holds_plain_rows(spec.dataset)


class Names:
    """How the caller's code refers to its loader and that loader's parts. Make it while that code runs."""

    def __init__(self, data: Any, workload: Workload, path: Any = None) -> None:
        """`path` is what the data was opened from, if the caller gave that and not the data."""
        if isinstance(data, Watch):
            data = data.session.loader_of(data.records()[0])
        self.spec, self._usual_threads = workload.spec, workload.usual_threads
        self._variables: dict[str, str] = {}  # the role of each
        visible = caller_variables()

        def refer(role: str, value: Any, blank: str = "") -> str:
            found = (name for name, each in visible.items() if each is value and value is not None)
            self._variables[name := next(found, BLANK + (blank or role).upper())] = role
            return name

        self._loader = "" if self.spec.is_bare else refer("loader", data)
        named = bool(self._loader) and not self._loader.startswith(BLANK)
        self.target = self._loader if named else "loader"
        self._parts = {}
        for role, value in {"dataset": self.spec.dataset, **self.spec.options}.items():
            if isinstance(value, (int, float, str)):
                self._parts[role] = repr(value)
            elif named and getattr(data, role, None) is value:
                self._parts[role] = f"{self._loader}.{role}"
            else:
                self._parts[role] = refer(role, value)
        if (source := data if is_table(data) else path) is not None:
            written = refer("source", source)
            literal = "" if is_frame(source) else os.fspath(source)
            if written.startswith(BLANK) and literal and scrubbed(literal) == literal:
                written = repr(literal)
            self._parts["dataset"] = f"dlkit.open_dataset({written})"

        self._class = "DataLoader" if self.spec.origin.stateful is None else "StatefulDataLoader"
        if self.spec.kind is not DataLoader:
            self._class = refer("class", self.spec.kind)
        self._generators: dict[str, str] = {}
        self._globals: dict[str, str] = {}
        for path, generator in own_generators(self.spec.sample_makers).items():
            root, dot, rest = path.partition(".")
            inside = root in self._parts and dot and "/" not in rest
            blank = f"generator_{len(self._generators) + 1}"  # a path may hold the user's private text
            self._generators[path] = (
                f"{self._parts[root]}.{rest}" if inside else refer(path, generator, blank)
            )
            self._globals[path] = _global_name(generator)

    @property
    def can_paste(self) -> bool:
        """Whether a constructor call could replace the loader. Its finalizer would close what both share."""
        shell = self.spec.shell
        return not (self.spec.origin.wrapper or (shell and shell.has_finalizer))

    @property
    def is_plain(self) -> bool:
        """Whether a constructor call is sure to give the same loader, without being tried."""
        return self.spec.kind is DataLoader and not self.spec.origin.wrapper

    def write(self, change: Change, *, pastes: bool = True) -> Code:
        setting = change.setting
        arguments = self._arguments(change)
        maker, variables = self._class, dict(self._variables)
        if change.as_tensors:
            maker = "dlkit.TensorDataLoader"
            arguments = {
                "seed" if name == "generator" else name: code
                for name, code in arguments.items()
                if name in _FOR_TENSORS
            }
        elif pastes:
            arguments |= self._own_arguments()
        else:
            variables[maker := "DataLoader"] = "constructor"
        dataset = arguments.pop("dataset")
        call = call_text(
            f"{self.target} = {maker}", [dataset, *(f"{name}={code}" for name, code in arguments.items())]
        )
        used = {
            name: role
            for name, role in variables.items()
            if re.search(rf"(?<![\w.]){name}\b(?!=)", call.partition("=")[2])
        }
        threads = None if setting.torch_threads == self._usual_threads else setting.torch_threads
        return Code(call, self.target, used, threads, pastes, change.values)

    def training_arguments(self, setting: Setting) -> dict[str, Any]:
        """Return a setting as keywords of `transformers.TrainingArguments`."""
        batches, own_size = self.spec.origin.trainer, self.spec.setting.batch_size
        if batches is None:
            batches = {
                "per_device_train_batch_size": setting.batch_size,
                "dataloader_drop_last": setting.drop_last,
            }
        elif own_size and setting.batch_size and (each := batches.get("per_device_train_batch_size")):
            batches = batches | {"per_device_train_batch_size": max(1, each * setting.batch_size // own_size)}
        known = {name: value for name, value in batches.items() if value is not None}
        return known | {f"dataloader_{name}": getattr(setting, name) for name in _TRAINER_OPTIONS}

    def trainer_text(self, setting: Setting) -> str:
        parts = [f"{name}={value!r}" for name, value in self.training_arguments(setting).items()]
        call = call_text("args = TrainingArguments", parts).replace(
            "\n)", "\n    # and your other arguments\n)"
        )
        lines = ["from transformers import TrainingArguments", "", call]
        if setting.torch_threads != self._usual_threads:
            lines = ["import torch", *lines[:2], f"torch.set_num_threads({setting.torch_threads})", call]
        return "\n".join(lines)

    def _arguments(self, change: Change) -> dict[str, str]:
        """Write DataLoader's arguments, leaving out those at their defaults."""
        spec, arguments = self.spec.replace(change.setting), {"dataset": self._parts["dataset"]}
        for name, value in spec.keywords().items():
            if name in self._parts:
                arguments[name] = self._parts[name]
            elif name in ("batch_size", "num_workers") or value not in (None, OPTIONS[name].usual):
                arguments[name] = repr(value)
        order = "RandomSampler" if change.setting.shuffle else "SequentialSampler"
        seeded = (
            f", generator={self._parts['generator']}"
            if change.setting.shuffle and "generator" in self._parts
            else ""
        )
        defaults = {
            "sampler": f"{order}({self._parts['dataset']}{seeded})",
            "collate_fn": spec.collate_fn.__name__ if "collate_fn" not in spec.options else "",
        }
        arguments |= {
            name: Template(code).safe_substitute(defaults | self._parts)
            for name, code in change.arguments.items()
        }
        if "sampler" in arguments:
            arguments.pop("shuffle", None)
        if change.by_value:
            arguments["multiprocessing_context"] = (
                f"ByValueContext({change.setting.multiprocessing_context!r})"
            )
        if change.reseeds is not None:
            arguments["worker_init_fn"] = self._reseeding(change.reseeds, change.setting)
        return arguments

    def _reseeding(self, paths: Sequence[str], setting: Setting) -> str:
        """A worker that is not a fork imports a module's generator anew, so that is given by its name."""
        imports = setting.multiprocessing_context != "fork"
        own = [
            (imports and self._globals[path]) or self._generators[path]
            for path in paths
            if path in self._generators
        ]
        parts = [f"generators=[{', '.join(own)}]"] if own else []
        if first := self._parts.get("worker_init_fn"):
            parts.append(f"first={first}")
        return f"partial(reseed, {', '.join(parts)})" if parts else "reseed"

    def _own_arguments(self) -> dict[str, str]:
        """Write those arguments of the user's class that it keeps as attributes."""
        if self.spec.origin.stateful is not None:
            return {name: repr(value) for name, value in self.spec.origin.stateful.items()}
        fields = self.spec.shell.fields if self.spec.shell else {}
        own = [name for name in inspect.signature(self.spec.kind).parameters if name in fields]
        return {name: f"{self._loader}.{name}" for name in own}


_FOR_TENSORS = ("dataset", "batch_size", "shuffle", "drop_last", "generator")


def call_text(head: str, parts: list[str]) -> str:
    """Write a call on one line, or with an argument a line if that is too long."""
    line = f"{head}({', '.join(parts)})"
    if len(line) <= LINE_WIDTH:
        return line
    return "\n".join([f"{head}(", *(f"    {part}," for part in parts), ")"])


def _global_name(value: Any) -> str:
    """Write the text that `pkgutil.resolve_name` takes for a variable of one of the user's files."""
    for module_name, module in own_modules().items():
        for name, each in vars(module).items():
            if each is value:
                return repr(f"{module_name}:{name}")
    return ""
