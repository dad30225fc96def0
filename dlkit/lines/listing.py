"""The record of calls as rows: one for each statement or transform, or for a call that has no source."""

import ast
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dlkit.common.notes import Place, source_name
from dlkit.common.scrubbing import excerpt
from dlkit.lines.calls import CallPath, Step
from dlkit.lines.sources import Source, Sources

SOURCE_WIDTH, STEP_WIDTH = 200, 50  # characters
_CALLS_FORWARD = "torch.nn.modules.module"  # its frames say nothing of which module is called
LINE_COLUMNS = ["stage", "where", "source", "seconds", "share", "bytes", "varies"]


class Callee(NamedTuple):
    package: str
    name: str


CACHE = Callee("dlkit", "cached")


@dataclass
class Line:
    """No moment is in the `seconds` of two lines. They are for one batch, and `bytes` for one sample."""

    stage: str
    where: str
    source: str
    seconds: float = 0.0
    share: float = 0.0
    bytes: float = float("nan")
    varies: str = "unknown"
    depth: int = 0  # in calls
    indent: int = 0  # in its function's blocks
    function: str = ""  # with its file
    place: Place | None = None
    calls: Counter[Callee] = field(default_factory=Counter)
    runs: float = 0.0  # for one sample
    python_s: float = 0.0  # in the user's own Python
    doubt: str = ""  # why it is not cached, though it draws nothing
    is_cached: bool = False
    is_bare_call: bool = False

    @property
    def could_be_done_once(self) -> bool:
        return self.varies == "never" and not self.is_bare_call

    @property
    def callee(self) -> Callee | None:
        """The call that takes most of its time."""
        return next((each for each, seconds in self.calls.most_common(1) if seconds > self.seconds / 3), None)


@dataclass(eq=False)
class Row:
    """A line, with what it stands for in the job's process."""

    line: Line
    source: Source | None = None
    statement: ast.stmt | None = None
    step: Step | None = None
    is_opaque: bool = False  # it is a function of the user's that has no source, so its calls get rows
    groups: list[dict[Hashable, "Row"]] = field(default_factory=list)  # the functions and steps that it runs


def rows_of(stage: str, root: CallPath, sources: Sources, samples: int) -> list[Row]:
    """A function's rows stand once, below the first that calls it. Each transform has rows of its own."""
    top = Row(Line(stage, "", ""), is_opaque=True)
    groups: dict[Hashable, dict[Hashable, Row]] = {}
    total_s = sum(each.seconds for each in root.all())

    def row_in(group: Hashable, key: Hashable, parent: Row, new: Row) -> Row:
        if group not in groups:
            parent.groups.append(groups.setdefault(group, {}))
        return groups[group].setdefault(key, new)

    def visit(call: CallPath, row: Row, callee: Callee | None, step: Step | None) -> None:
        if row is top and _is_only_the_cache(call):
            line = row_in((id(top), "calls"), CACHE, top, Row(Line(stage, "dlkit", "cached(...)"))).line
            line.seconds += sum(each.seconds for each in call.all())
            line.calls[CACHE] = line.seconds  # type: ignore[assignment]
            return
        if call.step:
            step, callee = call.step, None
            row = row_in((id(row), "steps"), id(step), row, Row(_of_step(stage, step), step=step))
        source = sources.of(call.code) if call.code and call.is_listed else None
        if source:
            for each in call.children.values():
                statement = source.statement_at(each.line)
                new = Row(_of_statement(stage, source, statement), source, statement)
                own = row_in((source, id(step)), statement, row, new)
                own.line.runs = max(own.line.runs, each.calls / samples)
                visit(each, own, None, step)
            return
        is_library = not (
            call.line or call.is_part_of_a_line or call.is_plumbing or call.step or call is root
        )
        if (call.is_listed and call.is_users) or (row.is_opaque and is_library and not callee):
            row = row_in(
                (id(row), "calls"), call.name, row, Row(_of_call(stage, call), is_opaque=call.is_users)
            )
            callee = None
        if is_library and not (call.is_users or callee or call.module == _CALLS_FORWARD):
            if sum(each.seconds for each in call.all()) > total_s / 3:
                row.line.runs = max(row.line.runs, call.calls / samples)
            callee = Callee(call.module.partition(".")[0].strip("_"), _plain_name(call.name))
        row.line.seconds += call.seconds
        if callee and callee.package != "builtins":
            row.line.calls[callee] += call.seconds  # type: ignore[assignment]
        elif callee or not call.line or call.is_quick:
            row.line.python_s += call.seconds if row.step is None else 0
        for each in call.children.values():
            if not (call.is_plumbing and each.code is None):
                visit(each, row, callee, step)

    visit(root, top, None, None)
    rows = list(_in_order(top, 0))
    total = sum(each.line.seconds for each in rows) or 1
    for each in rows:
        each.line.share = each.line.seconds / total
    return rows


def _is_only_the_cache(call: CallPath) -> bool:
    return call.module.startswith("dlkit.caching.") and not any(each.is_listed for each in call.all())


def _in_order(parent: Row, depth: int) -> Iterator[Row]:
    for group in parent.groups:
        for row in sorted(group.values(), key=_place):
            row.line.depth = depth
            yield row
            yield from _in_order(row, depth + 1)


def _place(row: Row) -> int:
    if row.statement:
        return row.statement.lineno
    return row.step.place if row.step else 0


def _of_statement(stage: str, source: Source, statement: ast.stmt) -> Line:
    name, file = source.code.co_qualname.rpartition("<locals>.")[2], source.code.co_filename
    step = max(1, source.body[0].col_offset - source.node.col_offset)
    return Line(
        stage,
        f"{name}, {source_name(file)}:{statement.lineno}",
        excerpt(source.heading_of(statement), SOURCE_WIDTH),
        indent=(statement.col_offset - source.body[0].col_offset) // step,
        function=f"{name}, {source_name(file)}",
        is_bare_call=isinstance(statement, ast.Expr),
        place=Place(file, statement.lineno, name),
    )


def _of_step(stage: str, step: Step) -> Line:
    return Line(stage, excerpt(step.where, SOURCE_WIDTH), step.name + _arguments(step.transform))


def _arguments(transform: Any) -> str:
    """Return the brackets of a transform's own `repr`, if they are short."""
    text = " ".join(repr(transform).split())
    short = text.startswith(f"{type(transform).__name__}(") and len(text) < STEP_WIDTH and "0x" not in text
    return excerpt(text.removeprefix(type(transform).__name__), SOURCE_WIDTH) if short else ""


def _of_call(stage: str, call: CallPath) -> Line:
    where = f"{source_name(call.code.co_filename)}:{call.code.co_firstlineno}" if call.code else call.module
    return Line(stage, where, f"{_plain_name(call.name)}(...)")


def _plain_name(name: str) -> str:
    """Leave out a class that is private, as that of torch's functions is."""
    return name.rpartition(".")[2] if name.startswith("_") and not name.endswith("__") else name
