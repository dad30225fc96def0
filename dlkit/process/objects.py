"""Finding things inside a user's objects, with the path to each."""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from dlkit.process.faults import is_library

MOST_OBJECTS = 100_000
MOST_ITEMS = 100  # of one list or dict

_READERS = ("__getitem__", "__getitems__", "__iter__", "__call__")


def walk(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the objects that the roots hold or use, nearest first, each once with its path."""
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


def _children(path: str, obj: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(obj, dict):
        yield from ((f"{path}[{key!r}]", value) for key, value in islice(obj.items(), MOST_ITEMS))
    elif isinstance(obj, (list, tuple)):
        yield from ((f"{path}[{index}]", value) for index, value in enumerate(islice(obj, MOST_ITEMS)))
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
    elif not isinstance(obj, (ModuleType, type)):
        with suppress(AttributeError):  # this way calls none of the user's code
            fields = object.__getattribute__(obj, "__dict__")
            yield from ((f"{path}.{name}", value) for name, value in islice(fields.items(), MOST_OBJECTS))
        for kind in type(obj).__mro__:
            yield from _class_members(path, obj, kind)


def _class_members(path: str, obj: Any, kind: type) -> Iterator[tuple[str, Any]]:
    """Yield the methods that give samples, and all the attributes and slots of a class of the user's."""
    members = vars(kind)
    yield from ((f"{path}.{name}", members[name]) for name in _READERS if name in members)
    for name, value in () if _is_installed(kind) else members.items():
        if isinstance(value, MemberDescriptorType):
            with suppress(AttributeError):  # an empty slot
                yield f"{path}.{name}", value.__get__(obj)
        elif not name.startswith("__"):
            yield f"{path}.{name}", value


@lru_cache(maxsize=1024)
def _is_installed(kind: type) -> bool:
    """Say whether a class is Python's own or a library's, whose code leads far from the user's objects."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__.partition(".")[0] in sys.stdlib_module_names - {"__main__"} or bool(
        file and is_library(file)
    )


def _is_plain_global(function: Callable[..., Any], name: str, value: Any) -> bool:
    return name in function.__globals__ and isinstance(value, (FunctionType, int, float, type(None)))


def _used_by(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the globals and closed-over variables that a function names."""
    code, known = function.__code__, function.__globals__
    used = {name: known[name] for name in code.co_names if name in known}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            used[name] = cell.cell_contents
    return used
