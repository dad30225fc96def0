"""Draws, effects and changing state, as they show in the text of some code."""

import ast
import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

import torch

from dlkit.caching.reads import users_function_in, value_named
from dlkit.common.objects import CHANGE_THEIR_ARGUMENT, IN_PLACE, fields_of
from dlkit.lines.sources import SCOPES, Source, names_bound, nodes_in, root_of

_RANDOM_NAMES = re.compile(
    r"u?rand(n|int|perm|om|range)?(_like|_)?|(uniform|normal|bernoulli|multinomial|poisson)_?|dropout.*"
    r"|choices?|shuffle|permutation|sample|default_rng|Generator|(manual_|initial_)?seed"
    r"|time(_ns)?|perf_counter(_ns)?|monotonic|now|today"
)
_EFFECTS = re.compile(r"print|warn|write\w*|imwrite|save\w*|dump|to_(csv|parquet)|mkdir|makedirs|unlink|put")
MAKERS = ("__init__", "__post_init__")
UNKNOWN: Any = object()


@dataclass
class Reach:
    """All that some code may run."""

    draws: bool = False
    doubt: str = ""  # why its result may not be kept, though it draws nothing
    follows_the_loop: bool = False  # it reads something other than an epoch that a loop may change
    reads: set[str] = field(default_factory=set)  # as `value_named` takes them
    opened: set[str] = field(default_factory=set)  # attributes that it fills on first use
    attributes: set[ast.Attribute] = field(default_factory=set)
    seen: set[tuple[int, ...]] = field(default_factory=set)

    @property
    def repeats(self) -> bool:
        return not (self.draws or self.doubt)

    def add_doubt(self, why: str) -> None:
        self.doubt = self.doubt or why


@dataclass(frozen=True)
class Scope:
    """A function, and the object that it is running for."""

    source: Source
    function: FunctionType
    owner: Any = None


def judge(node: ast.AST, scope: Scope, reach: Reach, *, opening: bool) -> None:
    """Look for a draw or an effect in one node."""

    def is_outer(part: ast.AST) -> bool:
        root = root_of(part)
        if root is None or root in scope.source.variables:
            is_new = scope.source.code.co_name in MAKERS
            return root is not None and root == scope.source.self_name and not is_new
        return not isinstance(value_named(root, scope.function, None), ModuleType)

    if isinstance(node, ast.Call):
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        changes = (
            isinstance(node.func, ast.Attribute) and IN_PLACE.fullmatch(name) and is_outer(node.func.value)
        )
        moves_on = name == "next" and node.args and is_outer(node.args[0])
        own_method = isinstance(node.func, ast.Attribute) and users_function_in(
            attribute_of(scope.owner, name)
        )
        reach.draws |= bool(_RANDOM_NAMES.fullmatch(name)) and not own_method
        if (_EFFECTS.fullmatch(name) or changes or moves_on) and not (opening or own_method):
            reach.add_doubt(f"`{name}` has an effect")
    elif isinstance(node, ast.Try) and not all(
        isinstance(each.body[-1], ast.Raise) for each in node.handlers
    ):
        reach.add_doubt("it goes on after an error, which may not come again")
    elif isinstance(node, ast.AugAssign) and not isinstance(node.target, ast.Name) and is_outer(node.target):
        reach.add_doubt(f"it changes `{ast.unparse(node.target)}`")
    elif isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del)):
        outer = node.id not in _own_names(scope.source) if isinstance(node, ast.Name) else is_outer(node)
        if outer and opening:
            reach.opened.add(_attribute_name(node) or str(root_of(node)))
        elif outer:
            reach.add_doubt(f"it changes `{ast.unparse(node)}`")


def _own_names(source: Source) -> set[str]:
    """Return the names that a function or a scope inside it may bind without changing an outer variable."""
    nodes = list(nodes_in(source.body))
    outer = {name for each in nodes if isinstance(each, (ast.Global, ast.Nonlocal)) for name in each.names}
    return {each.id for each in nodes if isinstance(each, ast.Name)} - outer


def is_first_use(test: ast.expr, scope: Scope) -> bool:
    """Know `self.a is None`, `not hasattr(self, "a")` and `key not in self.a`."""
    own = re.escape(scope.source.self_name or "self")
    forms = (
        rf"{own}\.\w+ is None|not hasattr\({own}, '\w+'\)|getattr\({own}, '\w+', None\) is None|.+ not in "
        rf"{own}\.\w+"
    )
    return bool(re.fullmatch(forms, ast.unparse(test)))


def opens(node: ast.If) -> bool:
    return any(
        isinstance(each, ast.Expr) or _attribute_name(each)
        for one in node.body
        for each in (one, *getattr(one, "targets", ()))
    )


def _attribute_name(node: ast.AST) -> str | None:
    """Return `b` for `a.b` and for `a.b[c]`."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return node.attr if isinstance(node, ast.Attribute) else None


def _stores(nodes: Iterable[ast.AST]) -> Iterator[tuple[ast.AST, str]]:
    """Yield each assignment to an attribute or into one, and each call that changes one, with its name."""
    for node in nodes_in(nodes):
        target = node if isinstance(getattr(node, "ctx", None), ast.Store) else None
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            if node.func.attr in CHANGE_THEIR_ARGUMENT and node.args:
                target = node.args[0]
            elif IN_PLACE.fullmatch(node.func.attr):
                target = node.func.value
        if target and (name := _attribute_name(target)):
            yield target, name


def set_after_init(methods: Sequence[Source]) -> set[str]:
    """Name the attributes that a class sets, except while it is made or when it closes what it opened."""
    early = {*MAKERS, "__setstate__", "__getstate__", "__del__", "close"}
    for _ in methods:
        bodies = [each for one in methods if one.code.co_name in early for each in one.body]
        called = {each.attr for each in nodes_in(bodies) if isinstance(each, ast.Attribute)}
        early |= {name for name in called if not name.startswith("set")}
    later = [each for one in methods if one.code.co_name not in early for each in one.body]
    return {name for _, name in _stores(later)}


def set_in_loops(module: ast.Module) -> Iterator[str]:
    """Name the attributes and globals that a loop or a callback sets."""
    loops = (ast.For, ast.While)
    for node in ast.walk(module):
        if isinstance(node, ast.Global):
            yield from node.names
        elif isinstance(node, loops) or (
            isinstance(node, ast.FunctionDef) and re.match("on_|.*epoch", node.name)
        ):
            own = re.compile(r"self\.\w+(\[.*\])?")  # the method's class is judged by itself
            yield from (
                f"self.{name}" for each, name in _stores(node.body) if not own.fullmatch(ast.unparse(each))
            )
    yield from names_bound(each for each in nodes_in(module.body, but=SCOPES) if isinstance(each, loops))


def attribute_of(holder: Any, name: str) -> Any:
    if isinstance(holder, super):
        kinds = holder.__self_class__.__mro__  # type: ignore[attr-defined]
        later = kinds[kinds.index(holder.__thisclass__) + 1 :]  # type: ignore[attr-defined]
        return next((vars(each)[name] for each in later if name in vars(each)), UNKNOWN)
    modules = fields_of(holder).get("_modules") if isinstance(holder, torch.nn.Module) else None
    return modules[name] if modules and name in modules else inspect.getattr_static(holder, name, UNKNOWN)
