"""The user's dataset as it would be with a patch, though neither its source nor its objects are changed.

While it reads, each patched function runs the patched code. That gives the same results, so it does no harm
to another thread that uses the function meanwhile.
"""

import ast
import linecache
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any
from zlib import crc32

from dlkit.caching.compiling import member, recompiled
from dlkit.caching.datasets import CachedDataset, Wrapper
from dlkit.caching.entries import MISSING, DrawGuard, Entries
from dlkit.caching.reads import values_read
from dlkit.caching.versions import Versions
from dlkit.checks.reader import Reader
from dlkit.common.objects import walk

PATCHED = "<patched "  # begins the name of a file that only this process has
APPLY = "_apply_steps"  # what a patch calls the function that runs some steps of a Compose


@dataclass(frozen=True)
class Rewrite:
    """One function's patch."""

    identity: tuple[Any, ...]  # of the code that it replaces
    text: str  # of the patched file
    line: int  # of the function in that text
    is_method: bool
    helpers: Mapping[str, Sequence[str]]  # what each new function reads, as `cached` takes it
    opened: Collection[str] = ()  # attributes that are filled on first use


def identity_of(code: CodeType) -> tuple[Any, ...]:
    return Path(code.co_filename).name, code.co_qualname, code.co_firstlineno, code.co_code, code.co_names


def users_of(identity: tuple[Any, ...], objects: Sequence[Any]) -> tuple[list[FunctionType], list[Any]]:
    """Find the functions that have some code, and the objects that have one of those as a method."""
    functions = [
        each
        for each in objects
        if type(each) is FunctionType
        and each.__code__.co_qualname == identity[1]
        and identity_of(each.__code__) == identity
    ]
    kinds = {
        kind
        for kind in set(map(type, objects))
        if any(vars(base).get(each.__name__) is each for base in kind.__mro__ for each in functions)
    }
    return functions, [each for each in objects if type(each) in kinds]


class Rewritten(Wrapper):
    _patched: list["_Patched"]

    def __init__(self, dataset: Any, rewrites: Sequence[Rewrite]) -> None:
        objects, patched = [each for _, each in walk({"dataset": dataset}, into_classes=True)], []
        for rewrite in rewrites:
            functions, instances = users_of(rewrite.identity, objects)
            patched += [_Patched(rewrite, each, instances, Entries.within(None)) for each in functions]
        super().__init__(dataset, _patched=patched)

    def __len__(self) -> int:
        """A sampler asks as each epoch begins."""
        for each in self._patched:
            each.versions.forget()
        return len(self.wrapped)

    def __getitem__(self, index: Any) -> Any:
        with self._with_patches():
            return self.wrapped[index]

    def __getitems__(self, indices: Sequence[Any]) -> Any:
        with self._with_patches():
            return Reader(self.wrapped).fetch(indices)

    @contextmanager
    def _with_patches(self) -> Iterator[None]:
        active = [each for each in self._patched if each.begin()]
        try:
            yield
        finally:
            for each in active:
                each.end()


class Watchful(CachedDataset):
    """Keeps whole samples, for as long as the dataset stays as it is."""

    _versions: Versions

    def __init__(self, dataset: Any, opened: Collection[str]) -> None:
        super().__init__(dataset, None, _versions=Versions(opened))

    def __len__(self) -> int:
        self._versions.forget()
        return len(self.wrapped)

    def _version(self) -> bytes:
        return self._versions.of(self.wrapped)


class _Patched:
    def __init__(
        self, rewrite: Rewrite, function: FunctionType, instances: list[Any], entries: Entries
    ) -> None:
        self._rewrite, self._function, self._entries = rewrite, function, entries
        self._instances = instances if rewrite.is_method else [None]
        self.versions = Versions(rewrite.opened)
        self._of_this_batch: dict[tuple[str, int], bytes] = {}
        self._guards = defaultdict[tuple[str, int], DrawGuard](DrawGuard)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Patched, (self._rewrite, self._function, self._instances, self._entries)

    def begin(self) -> bool:
        """Put the patch in place, unless the function has been replaced."""
        if not self._codes or self._function.__code__ is not self._codes[0]:
            return False
        self._of_this_batch.clear()
        self._function.__code__ = self._codes[1]
        return True

    def end(self) -> None:
        if self._codes:
            self._function.__code__ = self._codes[0]

    @cached_property
    def _numbers(self) -> dict[int, int]:
        return {id(each): number for number, each in enumerate(self._instances)}

    @cached_property
    def _codes(self) -> tuple[CodeType, CodeType] | None:
        """The user's code, and the patched one."""
        rewrite, function, own = self._rewrite, self._function, self._function.__code__
        if identity_of(own) != rewrite.identity:
            return None
        # Each patch of one file has another text, and so needs another name.
        file = f"{PATCHED}{rewrite.identity[0]} {crc32(rewrite.text.encode()):x}>"
        linecache.cache[file] = len(rewrite.text), None, rewrite.text.splitlines(keepends=True), file
        nodes = [each for each in ast.walk(ast.parse(rewrite.text)) if isinstance(each, ast.FunctionDef)]
        helpers = {name: _Helper() for name in (*rewrite.helpers, APPLY)}

        # Python's collector does not look inside code, so a strong reference would keep the cache for good.
        recall = partial(_Patched.recall, weakref.proxy(self))

        def code_of(node: ast.FunctionDef) -> CodeType:
            return recompiled(_Calls(helpers).visit(node), own, file, helpers)

        for node in (each for each in nodes if each.name in helpers):
            made = FunctionType(code_of(node), function.__globals__, closure=function.__closure__)
            made.__defaults__ = tuple(map(ast.literal_eval, node.args.defaults))
            helpers[node.name].call = made if node.name == APPLY else partial(recall, made)
        return own, code_of(next(each for each in nodes if each.lineno == rewrite.line))

    def recall(self, helper: Callable[..., Any], *args: Any) -> Any:
        instance, keys = (args[0], args[1:]) if self._rewrite.is_method else (None, args)
        if (number := self._numbers.get(id(instance))) is None:
            return helper(*args)
        owner = helper.__name__, number
        if not (version := self._of_this_batch.get(owner)):
            version = self._of_this_batch[owner] = self.versions.of(
                values_read(self._rewrite.helpers[helper.__name__], self._function, instance)
            )
        key = self._entries.key((*owner, version, *keys))
        if (value := self._entries.get(key)) is not MISSING:
            return value
        guard = self._guards[owner]
        value, drew = guard.call(partial(helper, *args), {"self": instance, "function": helper})
        if not drew:
            self._entries.keep(key, value)
        return value


class _Helper:
    call: Callable[..., Any]


class _Calls(ast.NodeTransformer):
    """Has the new functions called where they are, as neither the user's class nor their module has them."""

    def __init__(self, helpers: Collection[str]) -> None:
        self._helpers = helpers

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and node.func.attr in self._helpers:
            node.args, node.func = [node.func.value, *node.args], member(node.func.attr, "call")
        elif isinstance(node.func, ast.Name) and node.func.id in self._helpers:
            node.func = member(node.func.id, "call")
        return node
