"""Finding things inside a user's objects, with the path to each."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

MOST_OBJECTS = 50_000
MOST_ITEMS = 100  # of one list or dict


def walk(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the objects that the roots hold or use, nearest first, each once with its path."""
    queue = deque(roots.items())
    seen: dict[int, Any] = {}
    while queue and len(seen) < MOST_OBJECTS:
        path, obj = queue.popleft()
        if id(obj) not in seen:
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
    elif isinstance(obj, FunctionType):
        yield from _used_by(obj).items()
    elif not isinstance(obj, (ModuleType, type)):
        yield from ((f"{path}.{name}", value) for name, value in getattr(obj, "__dict__", {}).items())
        for name in ("__getitem__", "__iter__", "__call__"):
            if isinstance(method := vars(type(obj)).get(name), FunctionType):
                yield f"{path}.{name}", method


def _used_by(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the globals and closed-over variables that a function names."""
    code, known = function.__code__, function.__globals__
    used = {name: known[name] for name in code.co_names if name in known}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            used[name] = cell.cell_contents
    return used
