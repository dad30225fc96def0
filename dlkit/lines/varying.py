"""What each row's result varies with, and how large it is."""

import ast
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from statistics import fmean
from typing import Any

from dlkit.lines.doubts import Inspector
from dlkit.lines.effects import Reach
from dlkit.lines.listing import Row
from dlkit.lines.probing import OPAQUE, CodeProbe, Making, Run, Value
from dlkit.lines.sources import (
    Source,
    blocks_of,
    heading_nodes,
    names_bound,
    names_changed,
    names_read,
    nodes_in,
    statements_in,
)

COLLATED = 2  # samples in each batch that the probe makes


def mark_variation(rows: Sequence[Row], probe: CodeProbe, inspector: Inspector) -> None:
    """Fill in each row's `varies`, `doubt` and `bytes`."""
    random = {
        each: _random_statements(each, probe, inspector) for each in {row.source for row in rows} if each
    }
    after_a_draw: set[str] = set()  # the Composes in which an earlier step drew
    for row in rows:
        line, outcomes, is_random = row.line, defaultdict[Making, list[list[Value]]](list), False
        if row.source and row.statement:
            is_random, runs = row.statement in random[row.source], probe.runs[row.statement]
            reach = _reach(row.statement, runs, inspector)
            for run, values in _results(row.statement, probe):
                outcomes[run.reading].append(values)
        elif row.step:
            runs, compose = probe.runs[id(row.step.transform)], row.step.where.rpartition("[")[0]
            reach = inspector.of_values([row.step.transform])
            is_random = reach.draws or any(run.drew for run in runs) or compose in after_a_draw
            if is_random:
                after_a_draw.add(compose)
            for run in runs:
                outcomes[run.reading].append([run.result or Value(None)])
        else:
            continue
        changes = any(run.changed for run in runs) and not (row.statement and blocks_of(row.statement))
        line.doubt = reach.doubt or ("it changes its object" if changes else "")
        line.varies = "randomly" if is_random else "unknown" if line.doubt else _varies(outcomes)
        if line.varies == "never" and row.statement in probe.too_frequent:  # only its first runs were seen
            line.varies = "unknown"
        sizes = [max(sum(each.bytes for each in values) for values in own) for own in outcomes.values()]
        if any(sizes) and not (row.statement and blocks_of(row.statement)):
            line.bytes = fmean(sizes) / (COLLATED if line.stage == "collate" else 1)


def _reach(statement: ast.stmt, runs: Sequence[Run], inspector: Inspector) -> Reach:
    """A heading that only asks whether there is a transform does not run it."""
    nodes = heading_nodes(statement)
    asks = isinstance(statement, ast.If) and not any(isinstance(each, ast.Call) for each in nodes_in(nodes))
    reach = inspector.of_nodes(nodes, runs[0].scope) if runs and runs[0].scope else Reach()
    reach.draws &= not asks
    return reach


def _random_statements(source: Source, probe: CodeProbe, inspector: Inspector) -> set[ast.stmt]:
    """Return those that draw or could, and those that use what a draw may have changed."""
    found: set[ast.stmt] = set()
    tainted: set[str] = set()
    for statement in source.statements:
        heading = heading_nodes(statement)
        parts = [
            each for each in nodes_in(heading) if not isinstance(each, ast.stmt) or _is_self_contained(each)
        ]
        drew = any(run.drew for each in parts for run in probe.runs.get(each, ()))
        if (
            drew
            or statement in found
            or names_read(heading) & tainted
            or _reach(statement, probe.runs[statement], inspector).draws
        ):
            found.update(statements_in([statement]))
            tainted.update(names_bound(heading) if blocks_of(statement) else names_changed(statement))
            tainted &= source.variables - {source.self_name}
        elif statement in source.body and not blocks_of(statement):
            tainted -= set(names_bound([statement]))
    return found


def _is_self_contained(statement: ast.AST) -> bool:
    """Other code runs during a `yield`."""
    return not any(isinstance(each, (ast.Yield, ast.YieldFrom)) for each in nodes_in([statement]))


def _results(statement: ast.stmt, probe: CodeProbe) -> list[tuple[Run, list[Value]]]:
    given: Any = getattr(statement, "value", None)
    if isinstance(given, ast.Yield) or isinstance(statement, ast.Return):
        runs = probe.runs[given.value if isinstance(given, ast.Yield) else given]
        return [(run, [run.result or Value(None)]) for run in runs]
    names = [] if blocks_of(statement) else names_changed(statement)
    found = []
    for run in probe.runs[statement]:
        values = [run.variables[name] for name in names if name in run.variables]
        read = (name for name in sorted(names_read(heading_nodes(statement))) if name in run.variables)
        used = [
            Value(hash(run.keys[name]) if name in run.keys else run.variables[name].digest) for name in read
        ]
        found.append((run, values or used))
    return found


def _varies(outcomes: dict[Making, list[list[Value]]]) -> str:
    digests = {
        reading: str([[each.digest for each in one] for one in own]) for reading, own in outcomes.items()
    }
    samples = {reading.sample for reading in digests}
    if len(samples) < 2 or any(
        each.digest in (None, OPAQUE) for own in outcomes.values() for each in chain(*own)
    ):
        return "unknown"
    if len({(reading.sample, each) for reading, each in digests.items()}) > len(samples):
        return "randomly"
    return "never" if len(set(digests.values())) == 1 else "by index"
