"""Which work repeats, and which of it is worth its memory."""

import ast
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from dlkit.caching.reads import steps_of, value_named
from dlkit.caching.rewritten import identity_of, users_of
from dlkit.caching.store import HEAD_BYTES, MAPPED_BYTES
from dlkit.lines.doubts import Inspector
from dlkit.lines.effects import Reach, Scope
from dlkit.lines.probing import CodeProbe, Run, Value, total_s
from dlkit.lines.sources import Source, nodes_in
from dlkit.lines.spans import CodeSpan, Tail, blocks_in, can_be_split, tails_of, with_variables

HIT_S, COPIED_BYTES_PER_S, MAPPED_BYTES_PER_S = 2e-5, 3e9, 1e10  # what reading from the cache costs
LEAST_SAVED = 0.15  # of the loading, by all cuts together. One more has to save a third of that.
AS_FAST = 1.12  # a cut that takes less memory may leave this much more time
NEGLIGIBLE = 0.01  # of the room; a simpler patch may take that much more
SHARED_BY = 3  # samples, at least, for work to pay in the first epoch


@dataclass(frozen=True)
class Chain:
    """A Compose whose first steps are cached."""

    kind: str
    steps: int


@dataclass(frozen=True, eq=False)
class Cut:
    """Work whose result could be kept. Without a span, it is the whole sample."""

    span: CodeSpan | None
    runs: Sequence[Run]
    reach: Reach
    saved_s: float  # for one sample, once it is kept
    entry_bytes: float
    entries: float  # over the whole dataset
    chains: Mapping[str, Chain]

    @property
    def bytes(self) -> float:
        return self.entries * self.entry_bytes

    @property
    def reads(self) -> list[str]:
        """As `cached` takes them."""
        names = (each for each in self.reach.reads if each.removeprefix("self.") not in self.reach.opened)
        return sorted(
            f"{name}[:{self.chains[name].steps}]" if name in self.chains else name for name in names
        )

    def share_in(self, room: float) -> float:
        return min(1.0, max(0.0, room) / self.bytes)

    def covers(self, runs: Sequence[Run]) -> bool:
        """Say whether a statement or a step, which had these runs, is in this work or begins with it."""
        tail = self.span and self.span.tail
        return any(
            (tail and not tail.steps and tail.statement is run.piece)
            or any(own.start <= run.start and run.end <= own.end for own in self.runs)
            for run in runs[:1]
        )

    def overlaps(self, other: "Cut") -> bool:
        return any(one.start < two.end and two.start < one.end for one in self.runs for two in other.runs)


@dataclass(frozen=True)
class Observed:
    """Some samples, each made under two seeds."""

    probe: CodeProbe
    inspector: Inspector
    wholes: Sequence[Run]
    objects: Sequence[Any]  # all that the dataset holds
    length: int  # of the dataset

    @property
    def sample_s(self) -> float:
        return total_s(self.wholes) / len(self.wholes)

    def whole(self) -> Cut | None:
        outcomes = [(run.reading.sample, [run.result or Value(None)]) for run in self.wholes]
        reach = self._with_what_ran(replace(self.inspector.whole, seen=set()), self.wholes)
        return self._cut(None, self.wholes, reach, outcomes, self.length, {})

    def cuts(self, sources: Sequence[Source]) -> Iterator[Cut]:
        for source in filter(can_be_split, sources):
            for block in blocks_in(source):
                for span in self._spans(source, block):
                    if (flowing := with_variables(span)) and (cut := self._of_span(flowing)):
                        yield cut

    def _spans(self, source: Source, block: Sequence[ast.stmt]) -> Iterator[CodeSpan]:
        """Yield each stretch of statements that drew nothing, alone and with each tail of the next."""
        runs, least_s = self.probe.runs, LEAST_SAVED / 3 * self.sample_s * len(self.wholes)
        for start in range(len(block)):
            seconds = 0.0
            for stop, statement in enumerate(block[start:], start):
                if len(runs[statement]) != len(runs[block[start]]) or statement in self.probe.too_frequent:
                    break
                for tail in self._tails(statement):
                    if seconds + total_s(self._runs_of(tail)) >= least_s:
                        yield CodeSpan(source, block, start, stop, tail)
                if not _is_quiet(runs[statement]):
                    break
                if (seconds := seconds + total_s(runs[statement])) >= least_s:
                    yield CodeSpan(source, block, start, stop + 1)

    def _tails(self, statement: ast.stmt) -> Iterator[Tail]:
        for tail in tails_of(statement):
            is_all = tail.guard or tail.expression is getattr(statement, "value", None)
            lengths = [len(steps) for steps in self._chains(tail)]
            found = [replace(tail, steps=count) for count in range(1, min(lengths, default=0))]
            for each in found if is_all else [tail, *found]:
                if len(self.probe.runs[each.expression]) == len(self.probe.runs[statement]) and _is_quiet(
                    self._runs_of(each)
                ):
                    yield each

    def _chains(self, tail: Tail) -> list[list[Run]]:
        """Return the runs of a Compose's steps at each call, if it only hands each result to the next."""
        call, found = tail.expression, []
        if not isinstance(call, ast.Call) or len(call.args) != 1 or call.keywords:
            return []
        for run in self.probe.runs[call]:
            assert run.scope
            name = _name_of(call.func, run.scope.source)
            steps = steps_of(value_named(name, run.scope.function, run.scope.owner)) if name else ()
            ran = [
                each
                for step in steps
                for each in self.probe.runs[id(step)]
                if run.start <= each.start <= run.end
            ]
            in_turn = len(ran) == len(steps) and ran == sorted(ran, key=lambda each: each.start)
            if not (ran and in_turn and all(each.handed_on for each in (run, *ran))):
                return []
            found.append(ran)
        return found

    def _runs_of(self, tail: Tail) -> list[Run]:
        if not tail.steps or not isinstance(tail.expression, ast.Call):
            return self.probe.runs[tail.expression]
        steps = (run for each in self._chains(tail) for run in each[: tail.steps])
        return [*self.probe.runs[tail.expression.args[0]], *steps]

    def _of_span(self, span: CodeSpan) -> Cut | None:
        runs, tail = self.probe.runs, span.tail
        firsts = runs[span.block[span.start]]
        if not firsts or any(name not in run.keys for run in firsts for name in span.inputs):
            return None
        results: list[list[Value | None]] = [[] for _ in firsts]
        if span.outputs and span.statements:
            results = [
                [run.variables.get(name) for name in span.outputs] for run in runs[span.statements[-1]]
            ]
        if tail or span.returns:
            lasts = runs[tail.expression if tail else getattr(span.statements[-1], "value", None)]
            if tail and tail.steps:
                lasts = [each[tail.steps - 1] for each in self._chains(tail)]
            if len(lasts) != len(firsts):
                return None
            results = [[*others, run.result] for others, run in zip(results, lasts, strict=True)]

        keys = [
            (id(run.scope and run.scope.owner), *(run.keys[name] for name in span.inputs)) for run in firsts
        ]
        by_reading = defaultdict(list)
        for run, key in zip(firsts, keys, strict=True):
            by_reading[run.reading].append(key)
        if any(own != by_reading.get(one._replace(seed=1 - one.seed)) for one, own in by_reading.items()):
            return None
        outcomes = [
            (key, [each or Value(None) for each in own]) for key, own in zip(keys, results, strict=True)
        ]
        ran = [*chain(*(runs[each] for each in span.statements)), *(self._runs_of(tail) if tail else ())]
        reach, chains = self._inspect(span, firsts[0])
        once = [key[1:] for run, key in zip(firsts, keys, strict=True) if not run.reading.seed]
        skimmed = [tuple(map(each.get, span.inputs)) for each in self.probe.skimmed[span.block[span.start]]]
        calls = self.length * len(firsts) / len(self.wholes)
        entries = _distinct(max(once, skimmed, key=len), calls)
        return self._cut(span, ran, self._with_what_ran(reach, ran), outcomes, entries, chains)

    def _inspect(self, span: CodeSpan, run: Run) -> tuple[Reach, dict[str, Chain]]:
        """Read the code for every object that would run it, whether or not a sample came from that one."""
        assert run.scope
        source, tail, reach, chains = span.source, span.tail, Reach(), {}
        functions, instances = users_of(identity_of(source.code), self.objects)
        if not functions or (source.self_name and not instances):
            reach.add_doubt("its object was not found")
        for scope in (
            Scope(source, one, each)
            for one in functions
            for each in (instances if source.self_name else [None])
        ):
            self.inspector.of_nodes(span.statements, scope, reach)
            if tail and tail.steps and isinstance(tail.expression, ast.Call):
                name = _name_of(tail.expression.func, source)
                kind = type(value_named(name, run.scope.function, run.scope.owner)).__name__
                chains[name] = Chain(kind, tail.steps)
                self.inspector.check_state(name, scope, reach)
                self.inspector.of_nodes(tail.expression.args, scope, reach)
                self.inspector.of_values(
                    steps_of(value_named(name, scope.function, scope.owner))[: tail.steps], reach
                )
            elif tail:
                self.inspector.of_nodes([tail.expression], scope, reach)
        return reach, chains

    def _with_what_ran(self, reach: Reach, runs: Sequence[Run]) -> Reach:
        """Add the functions that the text does not lead to, such as a method of an object in a list."""
        if not reach.repeats:
            return reach
        firsts = (
            own
            for piece, own in self.probe.runs.items()
            if own and own[0].scope and piece is own[0].scope.source.body[0]
        )
        for own in firsts:
            inner = next((each for each in own for run in runs if run.start < each.start < run.end), None)
            if inner and inner.scope and not any(id(inner.scope.function) == key[0] for key in reach.seen):
                other = self.inspector.of_nodes(inner.scope.source.body, inner.scope)
                reach.draws, reach.doubt = reach.draws or other.draws, reach.doubt or other.doubt
        return reach

    def _cut(
        self,
        span: CodeSpan | None,
        runs: Sequence[Run],
        reach: Reach,
        outcomes: Sequence[tuple[Any, Sequence[Value]]],
        entries: float,
        chains: Mapping[str, Chain],
    ) -> Cut | None:
        """`outcomes` are the key and the results of each time that the work was done."""
        values = [value for _, own in outcomes for value in own]
        distinct = {(key, *(each.digest for each in own)) for key, own in outcomes}
        one_for_each_key = len(distinct) == len({key for key, _ in outcomes})
        if not (
            _is_quiet(runs)
            and reach.repeats
            and one_for_each_key
            and all(each.can_be_kept for each in values)
        ):
            return None
        if self.inspector.leaves_unopened(reach):
            return None
        entry_bytes = HEAD_BYTES + sum(each.bytes for each in values) / len(outcomes)
        speed = MAPPED_BYTES_PER_S if entry_bytes >= MAPPED_BYTES else COPIED_BYTES_PER_S
        hits_s = len(outcomes) * (HIT_S + entry_bytes / speed) + total_s(values)
        saved_s = (total_s(runs) - hits_s) / len(self.wholes)
        return Cut(span, runs, reach, saved_s, entry_bytes, entries, chains)


def _is_quiet(runs: Sequence[Run]) -> bool:
    return bool(runs) and not any(run.drew or run.changed for run in runs)


def _name_of(node: ast.expr, source: Source) -> str:
    """Write `self.a` or an outer variable as `value_named` takes it. Anything else has no name."""
    if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == source.self_name:
        return f"self.{node.attr}"
    return node.id if isinstance(node, ast.Name) and node.id not in source.variables else ""


def _distinct(keys: Sequence[Any], calls: float) -> float:
    """Estimate how many different keys so many calls have, by how many pairs in a random few are equal."""
    pairs, equal = math.comb(len(keys), 2), sum(math.comb(count, 2) for count in Counter(keys).values())
    return max(1.0, calls / (1 + (calls - 1) * equal / pairs)) if pairs else calls


def chosen(cuts: Sequence[Cut], loading_s: float, enough_s: float, room: float, length: int) -> list[Cut]:
    """Choose the cuts that leave least time, with the least memory. Faster than `enough_s` is no better."""
    taken: list[Cut] = []
    left_s = loading_s
    while fitting := [
        each
        for each in cuts
        if each.saved_s * each.share_in(room) >= LEAST_SAVED / 3 * loading_s
        and not any(each.overlaps(other) or _share_text(each, other) for other in taken)
    ]:
        after = {each: max(enough_s, left_s - each.saved_s * each.share_in(room)) for each in fitting}
        near = [each for each in fitting if after[each] <= AS_FAST * min(after.values())]
        small = [
            each
            for each in near
            if each.bytes <= AS_FAST * min(one.bytes for one in near) + NEGLIGIBLE * room
        ]
        best = [each for each in small if after[each] <= 1.03 * min(map(after.__getitem__, small))]
        taken.append(cut := min(best, key=lambda each: (_size(each), len(each.reads), each.saved_s)))
        left_s, room = left_s - cut.saved_s * cut.share_in(room), room - cut.bytes
        if left_s <= enough_s:
            break
    if left_s > (1 - LEAST_SAVED) * loading_s:
        return []
    inner = [
        each
        for each in cuts
        if is_shared(each, length)
        and each.bytes <= room
        and each.saved_s >= LEAST_SAVED * loading_s
        and any(_is_inside(each, outer) and not is_shared(outer, length) for outer in taken)
    ]
    return [*taken, *sorted(inner, key=lambda each: -each.saved_s)[:1]]


def is_shared(cut: Cut, length: int) -> bool:
    return cut.entries * SHARED_BY <= length


def _size(cut: Cut) -> float:
    """Order cuts by how much of the source they change. One that is no patch comes last."""
    if cut.span is None:
        return math.inf
    if cut.span.is_whole_function:
        return 0
    return len(cut.span.statements) + (1.5 if cut.span.tail else 0)


def _nodes(span: CodeSpan) -> set[ast.AST]:
    tail = [] if span.tail is None else [span.tail.statement if span.tail.steps else span.tail.expression]
    return {each for each in nodes_in([*span.statements, *tail]) if isinstance(each, (ast.stmt, ast.expr))}


def _share_text(one: Cut, two: Cut) -> bool:
    return bool(one.span and two.span and _nodes(one.span) & _nodes(two.span))


def _is_inside(inner: Cut, outer: Cut) -> bool:
    if inner.span and outer.span and inner.span.source is outer.span.source:
        own = {*_nodes(inner.span), *([inner.span.tail.statement] if inner.span.tail else [])}
        return own < _nodes(replace(outer.span, tail=None))
    return all(any(two.start <= one.start and one.end <= two.end for two in outer.runs) for one in inner.runs)
