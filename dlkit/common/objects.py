"""Finding things inside a user's objects, with the path to each."""

import copy
import dataclasses
import inspect
import random
import re
import sys
import sysconfig
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

MOST_OBJECTS = 100_000
MOST_ITEMS = 100  # of one list or dict, unless they are datasets or generators

GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, torch.Generator, random.Random)
LRU_CACHE = type(lru_cache(print))
READERS = ("__getitem__", "__getitems__", "__iter__", "__call__")

# The name of an attribute that holds the current epoch. `num_epochs` and `epoch_length` do not.
EPOCH = re.compile(r"_*((cur|curr|current|this)_)?epoch(_(idx|index|id|num|number|no))?", re.IGNORECASE)

# The name of a method that changes its container or array in place. Those of a tensor end in an underscore.
IN_PLACE = re.compile(
    r"append\w*|extend\w*|insert|pop\w*|remove|discard|clear|add|(\w+_)?update|setdefault|sort|reverse|fill"
    r"|__((set|del)item|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor))__|[a-z]\w*[a-z]_"
)
CHANGE_THEIR_ARGUMENT = ("shuffle", "put", "copyto", "putmask")

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
TORCH_AND_DLKIT = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))


def is_library(file: str) -> bool:
    """Say whether a source file is installed code rather than the user's own."""
    installed = file.startswith((*_LIBRARIES, *TORCH_AND_DLKIT, "<frozen"))
    return installed or "site-packages" in file or "dist-packages" in file


def caller_variables() -> dict[str, Any]:
    """Return the variables that the nearest caller outside dlkit can see, its local ones first."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("dlkit."):
        frame = frame.f_back
    own = dict(frame.f_locals) if frame else {}
    visible = (
        own | {name: value for name, value in list(frame.f_globals.items()) if name not in own}
        if frame
        else {}
    )
    return {
        name: value for name, value in visible.items() if name.isidentifier() and not name.startswith("_")
    }


def caller_files() -> list[str]:
    """Name the user's files that are running."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return [file for file in dict.fromkeys(files) if not is_library(file)]


def walk(roots: Mapping[str, Any], *, into_classes: bool = False) -> Iterator[tuple[str, Any]]:
    """Yield the objects that the roots hold or use, nearest first, each once with its path.

    `into_classes` adds the code of the user's classes that are only named, as one made for each sample is.
    """
    queue = deque(roots.items())
    seen: dict[int, Any] = {}
    for _ in range(MOST_OBJECTS):
        if not queue:
            return
        path, obj = queue.popleft()
        if type(obj) in (int, float, type(None)):  # equal ones are often one object under several names
            yield path, obj
        elif id(obj) not in seen:
            seen[id(obj)] = obj
            yield path, obj
            queue.extend(_children(path, obj))
            if into_classes and issubclass(type(obj), type) and not is_installed(obj):
                bases = (base for base in obj.__mro__ if not is_installed(base))
                queue.extend((f"{path}.{name}", each) for base in bases for name, each in vars(base).items())


def _children(path: str, obj: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(obj, dict):
        yield from ((f"{path}[{key!r}]", value) for key, value in islice(obj.items(), MOST_ITEMS))
    elif isinstance(obj, (list, tuple)):
        most = None if obj and issubclass(type(obj[0]), (Dataset, *GENERATOR_TYPES)) else MOST_ITEMS
        yield from ((f"{path}[{index}]", value) for index, value in enumerate(islice(obj, most)))
    elif isinstance(obj, (staticmethod, classmethod)):
        yield path, obj.__func__
    elif isinstance(obj, property):
        yield path, obj.fget
    elif isinstance(obj, MethodType):
        yield f"{path}.__self__", obj.__self__
        yield path, obj.__func__
    elif isinstance(obj, BuiltinMethodType):
        yield f"{path}.__self__", obj.__self__
    elif isinstance(obj, partial):
        yield from ((f"{path}.{name}", getattr(obj, name)) for name in ("func", "args", "keywords"))
    elif isinstance(obj, FunctionType):
        library = is_library(obj.__code__.co_filename)  # its constants and helpers lead far from the data
        yield from ((n, v) for n, v in _used_by(obj).items() if not (library and _is_plain_global(obj, n, v)))
        if not library:
            yield f"{path}.__defaults__", obj.__defaults__
    elif not isinstance(obj, (ModuleType, type)):
        yield from ((f"{path}.{name}", each) for name, each in islice(fields_of(obj).items(), MOST_OBJECTS))
        for kind in type(obj).__mro__:
            yield from _class_members(path, obj, kind)


def fields_of(obj: Any) -> Mapping[str, Any]:
    """Return an object's own attributes, and the slots of the user's classes, without calling their code."""
    fields: Mapping[str, Any] = {}
    with suppress(AttributeError):
        fields = object.__getattribute__(obj, "__dict__")
    kind: type = type(obj)
    for slot in _slots(kind):
        with suppress(AttributeError):  # it is empty
            fields = {**fields, slot.__name__: slot.__get__(obj)}
    return fields


@lru_cache(maxsize=1024)
def _slots(kind: type) -> list[MemberDescriptorType]:
    members = (each for base in kind.__mro__ if not is_installed(base) for each in vars(base).values())
    return [each for each in members if isinstance(each, MemberDescriptorType)]


def _class_members(path: str, obj: Any, kind: type) -> Iterator[tuple[str, Any]]:
    """Yield the methods that give samples, and all the attributes of a class of the user's."""
    members = vars(kind)
    yield from ((f"{path}.{name}", members[name]) for name in READERS if name in members)
    if is_installed(kind):
        return
    for name, value in members.items():
        is_special = name.startswith("__") and name not in ("__len__", "__next__")
        if not (is_special or isinstance(value, MemberDescriptorType)):
            yield f"{path}.{name}", value


def is_users(obj: object) -> bool:
    kind: type = type(obj)
    return not is_installed(kind)


@lru_cache(maxsize=1024)
def is_installed(kind: type) -> bool:
    """Say whether a class is Python's own or a library's, whose code leads far from the user's objects."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__.partition(".")[0] in sys.stdlib_module_names - {"__main__"} or bool(
        file and is_library(file)
    )


def _is_plain_global(function: Callable[..., Any], name: str, value: Any) -> bool:
    return name in function.__globals__ and isinstance(value, (FunctionType, int, float, type(None)))


def names_in(code: CodeType) -> set[str]:
    """Return the globals and attributes that some code names, in its comprehensions and lambdas too."""
    inner = (names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _used_by(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the globals and closed-over variables that a function names, and those of the user's modules."""
    code, known = function.__code__, function.__globals__
    used = {name: known[name] for name in sorted(names_in(code)) if name in known}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            used[name] = cell.cell_contents
    for name, module in list(used.items()):
        if type(module) is ModuleType and not is_library(vars(module).get("__file__") or "<frozen>"):
            members = sorted(names_in(code) & vars(module).keys())
            used |= {f"{name}.{member}": vars(module)[member] for member in members}
    return used


def map_tensors(item: Any, change: Callable[[Any], Any]) -> Any:
    """Rebuild a batch with `change` applied to each array, and to each object that has a tensor's `to`."""
    # Graphs, tokenizer output and packed sequences have one.
    if isinstance(item, np.ndarray) or callable(getattr(item, "to", None)):
        return change(item)
    if isinstance(item, Mapping):
        values = {key: map_tensors(value, change) for key, value in item.items()}
        if not isinstance(item, MutableMapping):
            return values
        mapping = copy.copy(item)
        mapping.update(values)
        return mapping
    if isinstance(item, (list, tuple)):
        parts = [map_tensors(part, change) for part in item]
        return item._make(parts) if hasattr(item, "_make") else type(item)(parts)
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        item = copy.copy(item)
        for name in (each.name for each in dataclasses.fields(item)):
            object.__setattr__(item, name, map_tensors(getattr(item, name), change))
    return item
