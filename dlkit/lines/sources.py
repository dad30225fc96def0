"""The source of a function that is running, and the names that its statements read and bind."""

import ast
import linecache
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import CodeType
from typing import Any

from dlkit.caching.compiling import codes_in, compiled
from dlkit.caching.rewritten import PATCHED
from dlkit.common.objects import is_library

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(frozen=True, eq=False)
class Source:
    code: CodeType
    text: str  # of the whole file or cell
    module: ast.Module
    node: ast.FunctionDef | ast.Lambda
    in_class: bool

    @cached_property
    def body(self) -> list[ast.stmt]:
        if isinstance(self.node, ast.Lambda):
            return [ast.copy_location(ast.Return(self.node.body), self.node.body)]
        return self.node.body[1:] or self.node.body if ast.get_docstring(self.node) else self.node.body

    @cached_property
    def statements(self) -> list[ast.stmt]:
        """At every depth, in the order of the text."""
        return list(statements_in(self.body))

    @cached_property
    def parameters(self) -> list[str]:
        return [each.arg for each in ast.iter_child_nodes(self.node.args) if isinstance(each, ast.arg)]

    @cached_property
    def self_name(self) -> str | None:
        decorators = {ast.unparse(each) for each in getattr(self.node, "decorator_list", ())}
        is_method = self.in_class and self.parameters and not decorators & {"staticmethod", "classmethod"}
        return self.parameters[0] if is_method else None

    @cached_property
    def variables(self) -> set[str]:
        return {*self.code.co_varnames, *self.code.co_cellvars}

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    def statement_at(self, line: int) -> ast.stmt:
        """Return the innermost statement that covers a line. Of several on one line, the first."""
        covering = [each for each in self.statements if each.lineno <= line <= (each.end_lineno or 0)]
        return max(covering, key=lambda each: each.lineno, default=self.statements[0])

    def heading_of(self, statement: ast.stmt) -> str:
        """Return a statement's text on one line, without the block below it."""
        inner = next((block[0].lineno for block in blocks_of(statement)), None)
        last = statement.end_lineno if inner is None else max(statement.lineno, inner - 1)
        lines = [each.strip() for each in self.lines[statement.lineno - 1 : last]]
        joined = " ".join(each for each in lines if not each.startswith("#"))
        return joined if len(lines) == 1 else joined.replace("( ", "(").replace(", )", ")").replace(" )", ")")


class Sources:
    """Finds each function's source once. `cells` are those of the kernel, which no file holds."""

    def __init__(self, cells: Mapping[str, Any]) -> None:
        linecache.cache.update(cells)
        self._files: dict[str, tuple[str, ast.Module]] = {}
        self._found: dict[tuple[str, CodeType], Source | None] = {}

    def of(self, code: CodeType) -> Source | None:
        """None means that there is no source, or that it was edited after this code was loaded."""
        if (key := (code.co_filename, code)) not in self._found:
            self._found[key] = self._find(code)
        return self._found[key]

    def parsed(self, file: str) -> tuple[str, ast.Module]:
        if file not in self._files:
            linecache.checkcache(file)
            text = "".join(linecache.getlines(file))
            try:
                self._files[file] = text, ast.parse(text)
            except (SyntaxError, ValueError):
                self._files[file] = "", ast.parse("")
        return self._files[file]

    def _find(self, code: CodeType) -> Source | None:
        text, module = self.parsed(code.co_filename)
        top = next((each for each in module.body if code.co_firstlineno <= (each.end_lineno or 0)), None)
        may_be_edited = not (is_library(code.co_filename) or code.co_filename.startswith(PATCHED))
        if top is None or (may_be_edited and not _compiles_to(code, module, top)):
            return None
        for parent in ast.walk(ast.Module([top], [])):
            for node in ast.iter_child_nodes(parent):
                if isinstance(node, (ast.FunctionDef, ast.Lambda)) and _defines(node, code):
                    return Source(code, text, module, node, isinstance(parent, ast.ClassDef))
        return None


def notebook_cells() -> dict[str, Any]:
    return {
        file: entry for file, entry in dict(linecache.cache).items() if len(entry) > 1 and entry[1] is None
    }


def _compiles_to(code: CodeType, module: ast.Module, top: ast.stmt) -> bool:
    """A file is compiled whole, and a cell one statement at a time, which gives other instructions."""
    try:
        return any(code in codes_in(compiled(body, code, code.co_filename)) for body in ([top], module.body))
    except SyntaxError:
        return False


def _defines(node: ast.FunctionDef | ast.Lambda, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        return node.name == code.co_name and first_line(node) == code.co_firstlineno
    starts = {(line, column) for line, _, column, _ in code.co_positions()}
    inside = {(each.lineno, each.col_offset) for each in ast.walk(node.body) if isinstance(each, ast.expr)}
    return code.co_name == "<lambda>" and node.lineno == code.co_firstlineno and bool(starts & inside)


def first_line(statement: ast.stmt) -> int:
    return min(each.lineno for each in (statement, *getattr(statement, "decorator_list", ())))


def blocks_of(statement: ast.stmt) -> list[list[ast.stmt]]:
    """Return the lists of statements that belong to one, in the same function."""
    if isinstance(statement, SCOPES):
        return []
    parts = [*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    own = [getattr(statement, name, []) for name in ("body", "orelse", "finalbody")]
    return [block for block in (own[0], *(each.body for each in parts), *own[1:]) if block]


def statements_in(block: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in block:
        yield statement
        for inner in blocks_of(statement):
            yield from statements_in(inner)


def heading_nodes(statement: ast.stmt) -> list[ast.AST]:
    """Return a simple statement, or the parts of another that come before its block."""
    if not blocks_of(statement):
        return [statement]
    return [each for each in ast.iter_child_nodes(statement) if isinstance(each, (ast.expr, ast.withitem))]


def nodes_in(nodes: Iterable[ast.AST], but: tuple[type, ...] = ()) -> Iterator[ast.AST]:
    """Yield some nodes and all below them, but none below those of some kinds."""
    for node in nodes:
        yield node
        if not isinstance(node, but):
            yield from nodes_in(ast.iter_child_nodes(node), but)


def names_read(nodes: Iterable[ast.AST]) -> set[str]:
    found = set()
    for node in nodes_in(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            found.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            found.add(node.target.id)
    return found


def names_bound(nodes: Iterable[ast.AST]) -> list[str]:
    """In the order of the text."""
    found = []
    for node in nodes_in(nodes, but=(*SCOPES, ast.comprehension)):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            found.append(node.id)
        elif isinstance(node, ast.alias):
            found.append(node.asname or node.name.partition(".")[0])
        elif isinstance(name := getattr(node, "name", None), str):  # a definition, a handler or a pattern
            found.append(name)
    return list(dict.fromkeys(found))


def root_of(node: ast.AST) -> str | None:
    """Return `a` for `a.b[c].d`."""
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def names_changed(statement: ast.stmt) -> list[str]:
    """Return the variables that a simple statement binds, or may change in place."""
    stores = [each for each in nodes_in([statement]) if isinstance(getattr(each, "ctx", None), ast.Store)]
    roots = [root_of(each) for each in stores if not isinstance(each, ast.Name)]
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        roots += map(root_of, [statement.value.func, *statement.value.args[:1]])
    return list(dict.fromkeys([*names_bound([statement]), *filter(None, roots)]))
