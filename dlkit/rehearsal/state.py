"""State in the user's objects that each worker gets a copy of, such as the epoch."""

import dis
import inspect
from collections.abc import Mapping
from itertools import pairwise
from multiprocessing.managers import BaseProxy
from types import CodeType, FunctionType
from typing import Any

from dlkit.common.objects import (
    CHANGE_THEIR_ARGUMENT,
    EPOCH,
    IN_PLACE,
    READERS,
    is_installed,
    is_library,
    is_users,
    names_in,
    walk,
)

_STORES_AN_ITEM = {"STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"}


def epochs(roots: Mapping[str, Any]) -> dict[str, tuple[Any, str]]:
    """Find each `set_epoch` and each number called `epoch`: its holder and its name, by its path."""
    found, objects = {}, dict(walk(roots))
    for path, obj in objects.items():
        if not isinstance(obj, type) and inspect.getattr_static(obj, "set_epoch", None) is not None:
            found[f"{path}.set_epoch"] = obj, "set_epoch"
        elif isinstance(obj, dict):
            found |= {f"{path}[{key!r}]": (obj, key) for key in ("epoch", "current_epoch") if key in obj}
        elif type(obj) is FunctionType:
            found |= {name: (obj.__globals__, name) for name in _global_epochs(obj)}
        home, _, name = path.rpartition(".")
        told = f"{home}.set_epoch" in found  # its method knows best how to change it
        if home in objects and EPOCH.fullmatch(name) and type(obj) in (int, float, type(None)) and not told:
            found[path] = objects[home], name
    return found


def _global_epochs(function: FunctionType) -> list[str]:
    names = filter(EPOCH.fullmatch, names_in(function.__code__))
    return [name for name in names if type(function.__globals__.get(name)) is int]


def counts(roots: Mapping[str, Any]) -> dict[str, tuple[Any, str]]:
    """Find each whole number that is an attribute of one of the user's objects, as `epochs` does."""
    return {
        f"{path}.{name}": (obj, name)
        for path, obj in walk(roots)
        if is_users(obj)
        for name, value in getattr(obj, "__dict__", {}).items()
        if type(value) is int and not EPOCH.fullmatch(name)
    }


def value_in(holder: Any, name: str) -> Any:
    return holder[name] if isinstance(holder, dict) else getattr(holder, name)


def set_epoch(holder: Any, name: str, epoch: int) -> None:
    if isinstance(holder, dict):
        holder[name] = epoch
    elif name == "set_epoch":
        holder.set_epoch(epoch)
    else:
        setattr(holder, name, epoch)


def epoch_read(roots: Mapping[str, Any]) -> str | None:
    """Name an epoch that the user's code reads, wherever it is kept, as in `self.trainer.current_epoch`."""
    codes = [obj.__code__ for _, obj in walk(roots) if type(obj) is FunctionType]
    names = sorted(name for code in codes if not is_library(code.co_filename) for name in names_in(code))
    return next(filter(EPOCH.fullmatch, names), None)


def uses_a_manager(roots: Mapping[str, Any]) -> bool:
    """Say whether some state lives in another process, where no copy protects it."""
    return any(issubclass(type(obj), BaseProxy) for _, obj in walk(roots))


def setter(roots: Mapping[str, Any]) -> str | None:
    """Name a method of the user's that changes its object, and that only their loop can be meant to call."""
    objects = list(walk(roots))
    kinds = {
        kind: path for path, obj in reversed(objects) for kind in type(obj).__mro__ if not is_installed(kind)
    }
    methods = [
        (path, name, member.__code__)
        for kind, path in kinds.items()
        for name, member in vars(kind).items()
        if type(member) is FunctionType
    ]
    codes = [code for _, _, code in methods] + [
        obj.__code__ for _, obj in objects if type(obj) is FunctionType
    ]
    called = {"set_epoch", "forward", *READERS}.union(*map(names_in, codes))
    for path, name, code in methods:
        if name not in called and not name.startswith("_") and _changes_its_object(code):
            return f"{path}.{name}"
    return None


def _changes_its_object(method: CodeType) -> bool:
    """Say whether a method assigns an attribute, or changes something in place and returns nothing."""
    steps = list(dis.get_instructions(method))
    kinds = {each.opname for each in steps}
    results = [each for each in steps if each.opname == "RETURN_CONST"]
    results += [earlier for earlier, each in pairwise(steps) if each.opname == "RETURN_VALUE"]
    returns_nothing = all(each.opname.endswith("_CONST") and each.argval is None for each in results)
    in_place = kinds & _STORES_AN_ITEM or any(
        name in CHANGE_THEIR_ARGUMENT or IN_PLACE.fullmatch(name) for name in method.co_names
    )
    return "STORE_ATTR" in kinds or bool(in_place and returns_nothing)
