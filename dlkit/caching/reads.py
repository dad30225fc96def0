"""The values that some code reads from outside its arguments, by the names that it has for them."""

import dis
import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from enum import EnumType
from types import CodeType, FunctionType, ModuleType
from typing import Any

from dlkit.common.objects import READERS, fields_of, is_installed, is_library, names_in


def value_named(name: str, function: Any, instance: Any) -> Any:
    """Return `self.a`, or a variable `b` or `b.c` that the function can see, without calling any code."""
    first, *attributes = name.split(".")
    value = instance if first == "self" and attributes else _variable(first, function)
    for each in attributes:
        fields = {} if isinstance(value, type) else fields_of(value)
        value = fields[each] if each in fields else inspect.getattr_static(value, each, None)
    return value


def _variable(name: str, function: Any) -> Any:
    if name in (names := function.__code__.co_freevars) and function.__closure__:
        with suppress(ValueError):  # not assigned yet
            return function.__closure__[names.index(name)].cell_contents
    return function.__globals__.get(name)


def steps_of(compose: Any) -> Sequence[Any]:
    steps = getattr(compose, "__dict__", {}).get("transforms")
    return steps if isinstance(steps, (list, tuple)) else ()


def values_read(reads: Iterable[str], function: Any, instance: Any) -> list[Any]:
    """A name that ends in `[:2]` stands for the first two steps of a Compose."""
    values = []
    for name, _, count in (each.removesuffix("]").partition("[:") for each in reads):
        value = value_named(name, function, instance)
        values.append(steps_of(value)[: int(count)] or value if count else value)
    return values


def is_users_namespace(value: Any) -> bool:
    """Say whether something is a class or a module of the user's, where settings may be kept."""
    if isinstance(value, ModuleType):
        return not is_library(vars(value).get("__file__") or "<frozen>")
    return isinstance(value, type) and not is_installed(value)


def attributes_of(value: Any) -> dict[str, Any]:
    """Return the data that `value.name` can give: an object's own, and that of the user's class or module."""
    is_home = isinstance(value, (type, ModuleType))
    home = value if is_home else type(value)
    homes = [] if isinstance(home, EnumType) else getattr(home, "__mro__", [home])
    shared = {
        name: member
        for each in filter(is_users_namespace, reversed(homes))
        for name, member in vars(each).items()
        if not (name.startswith("__") or hasattr(type(member), "__get__"))
    }
    return shared if is_home else {**shared, **fields_of(value)}


def shared_reads(owner: Any) -> list[tuple[str, FunctionType]]:
    """Name the variables and class attributes that a function reads, or a class does for a sample.

    Each comes with the function that has that name for it. The user's functions that they call count too.
    """
    kind, members = None, [owner]
    if isinstance(owner, type):
        kind, members = owner, [inspect.getattr_static(owner, name, None) for name in (*READERS, "forward")]
    found, seen = list[tuple[str, FunctionType]](), set[FunctionType]()
    for member in members:
        function = users_function_in(member)
        if function is None or function in seen:
            continue
        seen.add(function)
        for name, value in _named_by(function, kind):
            if inspect.isroutine(value) or isinstance(value, property):
                members.append(value)
            elif not isinstance(value, (type, ModuleType)):
                found.append((name, function))
    return found


def _named_by(function: FunctionType, kind: type | None) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    names = sorted({*code.co_freevars, *(_globals_in(code) & function.__globals__.keys())})
    variables = {name: _variable(name, function) for name in names}
    yield from variables.items()
    for holder_name, holder in {**variables, "self": kind}.items():
        homes = holder.__mro__ if isinstance(holder, type) else [holder]
        for home in filter(is_users_namespace, homes):
            for name in sorted(names_in(code) & vars(home).keys()):
                yield f"{holder_name}.{name}", vars(home)[name]


def _globals_in(code: CodeType) -> set[str]:
    inner = (_globals_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}.union(*inner)


def users_function_in(member: Any) -> FunctionType | None:
    """Return the user's function that a member is, or that is behind a method, a property or a decorator."""
    function = member.fget if isinstance(member, property) else member
    if inspect.isroutine(function):
        function = inspect.unwrap(getattr(function, "__func__", function))
    if isinstance(function, FunctionType) and not is_library(function.__code__.co_filename):
        return function
    return None
