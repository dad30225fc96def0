"""What some code could do, by its text and the objects that it names. A few reads may not show it."""

import ast
import builtins
import inspect
import logging
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from dlkit.caching.functions import CachedFunction
from dlkit.caching.reads import is_users_namespace, shared_reads, users_function_in, value_named
from dlkit.common.objects import (
    EPOCH,
    GENERATOR_TYPES,
    MOST_ITEMS,
    READERS,
    fields_of,
    is_installed,
    is_library,
    is_users,
)
from dlkit.lines.effects import (
    MAKERS,
    UNKNOWN,
    Reach,
    Scope,
    attribute_of,
    is_first_use,
    judge,
    opens,
    set_after_init,
    set_in_loops,
)
from dlkit.lines.sources import Sources, nodes_in

LIBRARY_DEPTH = 5  # of libraries' objects, inside which the user's code is looked for
STATE_ELEMENTS = 64  # a shared tensor this small holds state that the loop sets, and not data

_RANDOM_MODULES = {"random", "numpy.random", "secrets", "uuid"}
_OF_THE_PROCESS = {"get_worker_info", "getpid", "get_rank", "current_process", "environ", "getenv"}


class Inspector:
    """`files` hold the user's training loop, if it has been written."""

    def __init__(self, sources: Sources, files: Iterable[str], dataset: Any) -> None:
        self._sources, self._opened = sources, set[str]()
        self._set_in_loops = {name for file in files for name in set_in_loops(sources.parsed(file)[1])}
        self._set_later: dict[type, set[str]] = {}
        self._opened = self.of_values([dataset]).opened
        self.whole = self.of_values([dataset])

    def of_values(self, values: Iterable[Any], reach: Reach | None = None) -> Reach:
        found = reach or Reach()
        for value in values:
            self._value(value, None, None, found, LIBRARY_DEPTH, opening=False)
        return found

    def of_nodes(self, nodes: Iterable[ast.AST], scope: Scope, reach: Reach | None = None) -> Reach:
        found = reach or Reach()
        for node in nodes:
            self._node(node, scope, scope, found, opening=False)
        return found

    def check_state(self, name: str, scope: Scope, reach: Reach) -> None:
        """Note an attribute or a variable as read, and doubt one that changes."""
        reach.reads.add(name)
        self._check_state(name, scope.owner if name.startswith("self.") else None, reach)

    def leaves_unopened(self, reach: Reach) -> bool:
        """Say whether other code relies on something that this opens."""
        return any(each.attr in reach.opened for each in self.whole.attributes - reach.attributes)

    def _node(self, node: ast.AST, scope: Scope, top: Scope | None, reach: Reach, *, opening: bool) -> None:
        if isinstance(node, ast.If) and is_first_use(node.test, scope):
            reach.attributes.update(each for each in nodes_in([node.test]) if isinstance(each, ast.Attribute))
            for each in node.body:
                self._node(each, scope, top, reach, opening=True)
            children: Iterable[ast.AST] = node.orelse
            if not opens(node):
                children = [node.test, *children]
        elif isinstance(node, (ast.Name, ast.Attribute)) and isinstance(node.ctx, ast.Load):
            children = self._named(node, scope, top, reach, opening=opening)
        else:
            judge(node, scope, reach, opening=opening)
            children = ast.iter_child_nodes(node)
        for child in children:
            self._node(child, scope, top, reach, opening=opening)

    def _named(
        self, node: ast.expr, scope: Scope, top: Scope | None, reach: Reach, *, opening: bool
    ) -> list[ast.AST]:
        """Follow `a.b.c` as far as it is known, and return the part of it that is no name."""
        names: list[str] = []
        while isinstance(node, ast.Attribute):
            reach.attributes.add(node)
            names.insert(0, node.attr)
            node = node.value
        value, holder = self._first(node, scope, top, reach), scope.owner
        if top and isinstance(node, ast.Name) and scope.function.__globals__ is top.function.__globals__:
            reach.reads.update(_kept_elsewhere(node.id, value, names, scope))
        if _OF_THE_PROCESS & {*names, getattr(node, "id", "")} and not opening:
            reach.add_doubt("it depends on the process that runs it")
        for name in names:
            if EPOCH.fullmatch(name):
                self._check_state(f"self.{name}", None, reach)
            if value is UNKNOWN:
                continue
            if top and value is top.owner:
                if name in fields_of(value) or _is_data(attribute_of(value, name)):
                    reach.reads.add(f"self.{name}")
                for kind in _overriding(top, name):
                    self._other_class(kind, name, reach)
            reach.draws |= _is_random(value)
            if value is logging:
                reach.add_doubt("it writes to a log")
            found = attribute_of(value, name)
            if name in getattr(value, "__dict__", ()) and not isinstance(value, (ModuleType, super)):
                self._check_state(f"self.{name}", value, reach)
            elif (
                not isinstance(value, (ModuleType, super))
                and value is not scope.owner
                and not users_function_in(found)
            ):
                self._value(value, None, top, reach, LIBRARY_DEPTH, opening=opening)
            holder, value = holder if isinstance(value, super) else value, found
        if value is scope.owner and not names:
            self._read_all(value, top, reach)
        elif value is not UNKNOWN:
            self._value(value, holder if names else None, top, reach, LIBRARY_DEPTH, opening=opening)
        return [] if isinstance(node, ast.Name) else [node]

    def _other_class(self, kind: type, name: str, reach: Reach) -> None:
        """There is no object to look at, so the method passes only if it uses fixed attributes alone."""
        other = self.of_values([attribute_of(kind, name)])
        used = {each.attr for each in other.attributes if getattr(each.value, "id", "") == "self"}
        reach.reads.update(f"self.{each}" for each in used)
        if (
            not other.repeats
            or used & self._set_after_init(kind)
            or any(hasattr(kind, each) for each in used)
        ):
            reach.add_doubt(f"`{kind.__name__}` has a `{name}` of its own")

    def _first(self, node: ast.expr, scope: Scope, top: Scope | None, reach: Reach) -> Any:
        source, function = scope.source, scope.function
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "super" and scope.owner is not None:
            kinds = type(scope.owner).__mro__
            own = next((each for each in kinds if function in vars(each).values()), None)
            return super(own, scope.owner) if own else UNKNOWN
        if not isinstance(node, ast.Name):
            return UNKNOWN
        if node.id in source.variables:
            return scope.owner if node.id == source.self_name and scope.owner is not None else UNKNOWN
        if node.id not in function.__globals__ and node.id not in function.__code__.co_freevars:
            return vars(builtins).get(node.id, UNKNOWN)
        if _is_data(value := value_named(node.id, function, None)):
            if top and function.__globals__ is top.function.__globals__:
                reach.reads.add(node.id)
            self._check_state(node.id, None, reach)
        return value

    def _value(
        self, value: Any, holder: Any, top: Scope | None, reach: Reach, depth: int, *, opening: bool
    ) -> None:
        if type(value) in (int, float, str, bytes, bool, type(None)) or not depth:
            return
        if (key := (id(value), id(holder), opening)) in reach.seen:
            return
        reach.seen.add(key)
        reach.draws |= depth == LIBRARY_DEPTH and _is_random(value)
        if _is_shared_state(value):
            reach.add_doubt("it reads memory that other processes can change")
        if depth == LIBRARY_DEPTH and isinstance(value, logging.Logger):
            reach.add_doubt("it writes to a log")
        parts: Iterable[tuple[Any, Any]] = ()
        if isinstance(value, FunctionType):
            self._function(value, holder, top, reach, opening=opening)
            parts = [(vars(value).get("__wrapped__"), holder)]
        elif isinstance(value, MethodType):
            parts = [(value.__func__, value.__self__)]
        elif isinstance(value, (staticmethod, classmethod, property)):
            parts = [(value.fget, holder) if isinstance(value, property) else (value.__func__, None)]
        elif isinstance(value, partial):
            parts = [(each, None) for each in (value.func, *value.args, *value.keywords.values())]
        elif isinstance(value, (list, tuple, dict)):
            items = dict.values(value) if isinstance(value, dict) else value
            most = None if issubclass(type(next(iter(items), None)), Dataset) else MOST_ITEMS
            parts, depth = [(each, None) for each in islice(items, most)], depth - 1
        elif isinstance(value, type):
            parts = (
                []
                if is_installed(value)
                else [(attribute_of(value, name), None) for name in (*MAKERS, *READERS, "forward")]
            )
        elif not isinstance(value, (ModuleType, np.ndarray, torch.Tensor)):
            methods = [attribute_of(type(value), name) for name in (*READERS, "forward", "apply")]
            parts = [(each, value) for each in methods if each is not UNKNOWN]
            if not is_users(value):  # a dataset in a library's wrapper is as near as the wrapper
                parts = [(each, None) for each in fields_of(value).values()]
                depth = LIBRARY_DEPTH - 1 if isinstance(value, Dataset) else depth - 1
        for part, owner in parts:
            self._value(part, owner, top, reach, depth, opening=opening)

    def _function(
        self, function: FunctionType, owner: Any, top: Scope | None, reach: Reach, *, opening: bool
    ) -> None:
        if is_library(function.__code__.co_filename):
            if owner is not None and not isinstance(owner, (ModuleType, type)):  # it may use any attribute
                self._read_all(owner, top, reach)
                for each in fields_of(owner).values():
                    self._value(each, None, top, reach, LIBRARY_DEPTH - 1, opening=opening)
        elif source := self._sources.of(function.__code__):
            scope = Scope(source, function, owner if source.self_name else None)
            for statement in source.body:
                self._node(statement, scope, top, reach, opening=opening)
        elif function.__code__.co_filename != "<string>" or not function.__name__.startswith("__"):
            reach.add_doubt(f"the source of `{function.__name__}` was not found, or has been edited")

    def _read_all(self, owner: Any, top: Scope | None, reach: Reach) -> None:
        if top and owner is top.owner:
            reach.reads.update(f"self.{name}" for name in fields_of(owner))

    def _check_state(self, name: str, holder: Any, reach: Reach) -> None:
        bare = name.removeprefix("self.")
        if EPOCH.fullmatch(bare) or name in self._set_in_loops:
            reach.follows_the_loop |= not EPOCH.fullmatch(bare)
            reach.add_doubt(f"it reads `{bare}`, which your loop may change")
        elif holder is not None and bare in self._set_after_init(type(holder)) - self._opened:
            reach.follows_the_loop = True
            reach.add_doubt(f"it reads `{bare}`, which a method changes")

    def _set_after_init(self, kind: type) -> set[str]:
        if kind not in self._set_later:
            members = (
                each for base in kind.__mro__ if not is_installed(base) for each in vars(base).values()
            )
            functions = (getattr(each, "fset", each) for each in members)
            found = (self._sources.of(each.__code__) for each in functions if type(each) is FunctionType)
            self._set_later[kind] = set_after_init(list(filter(None, found)))
        return self._set_later[kind]


def _kept_elsewhere(path: str, value: Any, names: Iterable[str], scope: Scope) -> Iterator[str]:
    """Name a setting in a class or a module of the user's, or another module's function that reads one."""
    for name in names:
        if not is_users_namespace(value):
            break
        path, value = f"{path}.{name}", attribute_of(value, name)
        if value is not UNKNOWN and _is_data(value):
            yield path
    is_foreign = isinstance(value, FunctionType) and value.__globals__ is not scope.function.__globals__
    if is_foreign and shared_reads(value):
        yield path


def _is_random(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__ in _RANDOM_MODULES
    owner = value.__self__ if inspect.isbuiltin(value) or inspect.ismethod(value) else value
    return isinstance(owner, GENERATOR_TYPES) or (
        isinstance(value, type) and issubclass(value, GENERATOR_TYPES)
    )


def _is_shared_state(value: Any) -> bool:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return value.is_cpu and value.numel() <= STATE_ELEMENTS and value.untyped_storage().is_shared()
    return type(value).__module__.startswith(("multiprocessing", "ctypes"))


def _is_data(value: Any) -> bool:
    """Say whether a name's value is something that the user may change, and not code."""
    return not (inspect.isroutine(value) or isinstance(value, (ModuleType, type, property, CachedFunction)))


def _overriding(scope: Scope, name: str) -> Iterator[type]:
    """Yield the other classes that would get a patch of this method, and have other code under a name."""
    kinds = [
        each
        for each in type(scope.owner).__mro__
        if scope.function in vars(each).values() and not is_installed(each)
    ]
    own = attribute_of(type(scope.owner), name)
    for kind in kinds:
        kinds += type.__subclasses__(kind)
        member = attribute_of(kind, name)
        if member is not own and users_function_in(member) and kind not in type(scope.owner).__mro__:
            yield kind
