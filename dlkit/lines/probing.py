"""Running the user's code with a probe round each statement, call and transform, to see what each makes."""

import ast
import copy
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePath
from types import FrameType, FunctionType
from typing import Any, NamedTuple
from unittest.mock import patch
from zlib import crc32

import numpy as np
from PIL import ImageFile

from dlkit.caching.compiling import member, recompiled
from dlkit.caching.freezing import Freezer, TooLargeError
from dlkit.caching.reads import steps_of
from dlkit.caching.versions import Versions
from dlkit.common import internals
from dlkit.common.generators import DrawWatch
from dlkit.common.objects import GENERATOR_TYPES
from dlkit.lines.effects import Scope
from dlkit.lines.sources import COMPREHENSIONS, SCOPES, Source, names_read, nodes_in

MOST_RUNS = 40  # of one piece in one read
MOST_PICKLED_BYTES = 2**30  # of a value
DIGESTED = 8192  # bytes of each array
MOST_PICKLING_S, MOST_PAUSED_S = 0.3, 4.0  # for one value, and for all that the probe does
OPAQUE = -1  # the digest of what cannot be pickled
KEY_LENGTH = 1024

Piece = Hashable  # a statement, an expression, or the id of a Compose's step


class Value(NamedTuple):
    digest: int | None
    bytes: int = 0
    seconds: float = 0.0  # to pickle it, which is about what unpickling takes
    can_be_kept: bool = False


class Making(NamedTuple):
    """Which sample is being made, and under which seed."""

    sample: int
    seed: int


@dataclass(eq=False)
class Run:
    """One time that a piece ran. Its clock leaves out the probe's own time."""

    piece: Piece
    reading: Making
    scope: Scope | None
    keys: dict[str, str]  # the variables that could be part of a cache's key, as it began
    start: float = 0.0
    end: float = 0.0
    drew: bool = False
    changed: bool = False  # its object
    handed_on: bool = False  # a step was given, or a call gave, the latest result with no draw in between
    result: Value | None = None  # of an expression or a step
    variables: dict[str, Value] = field(default_factory=dict)  # as a statement ended

    @property
    def seconds(self) -> float:
        return self.end - self.start


def total_s(timed: Iterable[Run | Value]) -> float:
    """Add up times. Each sample is made twice, so what the longest has over the next was a stall."""
    seconds = sorted(each.seconds for each in timed)
    return sum(seconds[:-1]) + max(seconds[:-1] or seconds, default=0.0)


class _Begun(NamedTuple):
    run: Run
    owner: Any
    state: list[Any]
    version: bytes


class _SeenEnough(BaseException):
    pass


class CodeProbe:
    def __init__(self, watch: DrawWatch, opened: Collection[str]) -> None:
        self.runs: defaultdict[Piece, list[Run]] = defaultdict(list)
        self.skimmed: defaultdict[Piece, list[dict[str, str]]] = defaultdict(list)
        self.too_frequent: set[Piece] = set()
        self._watch, self._versions = watch, Versions(opened)
        self._pieces: list[tuple[ast.AST, Source, FunctionType]] = []
        self._reading, self._counts, self._paused = Making(0, 0), Counter[Piece](), 0.0
        self._latest: tuple[Any, list[Any]] = None, []  # result, with the generators' state
        self._described: dict[tuple[int, str], tuple[Any, Value]] = {}  # by frame and variable
        self._stop_at: Collection[Piece] | None = None

    @contextmanager
    def installed(self, functions: Mapping[FunctionType, Source], composes: Sequence[Any]) -> Iterator[None]:
        with ExitStack() as undo:
            for function, source in functions.items():
                with suppress(SyntaxError):  # too many blocks inside one another
                    undo.callback(setattr, function, "__code__", function.__code__)
                    function.__code__ = self._instrumented(function, source)
            self._observe_steps(composes, undo)
            yield

    def read(self, reading: Making, function: Callable[[], Any], owner: Any) -> tuple[Any, Run]:
        """Make one sample, and return it with the run of the whole."""
        self._reading = reading
        self._counts.clear()
        begun = self._begin(Run(function, reading, None, {}), owner, time.perf_counter())
        try:
            return self.end(begun, function()), begun.run
        finally:
            self._described.clear()

    def skim(self, function: Callable[[], Any], stop_at: Collection[Piece]) -> None:
        """Note only the keys at each statement, and give up at the first of those that take long."""
        self._stop_at = stop_at
        self._counts.clear()
        try:
            with suppress(_SeenEnough):
                function()
        finally:
            self._stop_at = None

    # The instrumented code calls these three.

    def statement(self, number: int) -> AbstractContextManager[None]:
        frame = internals.calling_frame()
        begun = self._begin_piece(number, frame)
        return self._until_its_end(begun, frame) if begun else nullcontext()

    def begin(self, number: int) -> _Begun | None:
        return self._begin_piece(number, internals.calling_frame())

    def end(self, begun: _Begun | None, value: Any) -> Any:
        if begun:
            stopped = time.perf_counter()
            state = self._end(begun, stopped)
            if not isinstance(begun.run.piece, int):
                begun.run.handed_on = self._latest[0] is value and self._latest[1] == state
            begun.run.result, self._latest = self._value(value, begun.owner), (value, state)
            self._paused += time.perf_counter() - stopped
        return value

    def _begin_piece(self, number: int, frame: FrameType) -> _Begun | None:
        node, source, function = self._pieces[number]
        if not self._counts_in(node):
            return None
        stopped, variables = time.perf_counter(), frame.f_locals
        keys = {name: repr(each) for name, each in variables.items() if is_key(each)}
        if self._stop_at is not None:
            self.skimmed[node].append(keys)
            if node in self._stop_at:
                self._stop_at = ()  # once, in case the user's code catches everything and tries again
                raise _SeenEnough
            return None
        owner = variables.get(source.self_name or "")
        return self._begin(Run(node, self._reading, Scope(source, function, owner), keys), owner, stopped)

    def _value(self, value: Any, owner: Any) -> Value:
        return described(value, owner) if self._paused < MOST_PAUSED_S else Value(None)

    def _counts_in(self, piece: Piece) -> bool:
        self._counts[piece] += 1
        if self._counts[piece] > MOST_RUNS:
            self.too_frequent.add(piece)
        return self._counts[piece] <= MOST_RUNS

    def _begin(self, run: Run, owner: Any, stopped: float) -> _Begun:
        begun = _Begun(run, owner, self._watch.state(), self._versions.of(owner))
        run.start = run.end = stopped - self._paused
        self._paused += time.perf_counter() - stopped
        return begun

    def _end(self, begun: _Begun, stopped: float) -> list[Any]:
        run, state = begun.run, self._watch.state()
        run.end, run.drew = stopped - self._paused, state != begun.state
        run.changed = self._versions.of(begun.owner) != begun.version
        self.runs[run.piece].append(run)
        return state

    @contextmanager
    def _until_its_end(self, begun: _Begun, frame: FrameType) -> Iterator[None]:
        yield
        stopped, run, statement = time.perf_counter(), begun.run, begun.run.piece
        self._end(begun, stopped)
        assert isinstance(statement, ast.stmt)
        named = {each.id for each in nodes_in([statement]) if isinstance(each, ast.Name)}
        earlier = {name: value for (place, name), (_, value) in self._described.items() if place == id(frame)}
        for name, value in dict(frame.f_locals).items():
            known = self._described.get((id(frame), name))
            if known is None or known[0] is not value or name in named:
                found = self._value(value, begun.owner)
                if found.digest == OPAQUE:  # an open file is as fixed as all that was done with it
                    used = [
                        (each, run.keys.get(each) or earlier.get(each, found).digest)
                        for each in sorted(names_read([statement]))
                    ]
                    found = found._replace(digest=crc32(repr(used).encode()))
                known = self._described[id(frame), name] = value, found
            run.variables[name] = known[1]
        self._paused += time.perf_counter() - stopped

    def _instrumented(self, function: FunctionType, source: Source) -> Any:
        assert isinstance(source.node, ast.FunctionDef)
        node, numbers = copy.deepcopy(source.node), {}
        for own, twin in zip(ast.walk(source.node), ast.walk(node), strict=True):
            numbers[twin] = len(self._pieces)
            self._pieces.append((own, source, function))
        node.body = [_WithProbes(numbers).visit(each) for each in node.body]
        return recompiled(node, source.code, source.code.co_filename, {"probe": self})

    def _observe_steps(self, composes: Sequence[Any], undo: ExitStack) -> None:
        """A step keeps its identity and its class, since a Compose may look at those."""
        steps = {id(step): step for compose in composes for step in steps_of(compose)}
        running: set[int] = set()

        def observed(call: Callable[..., Any], step: Any, /, *args: Any, **keywords: Any) -> Any:
            if (
                id(step) in running
                or id(step) not in steps
                or self._stop_at is not None
                or not self._counts_in(id(step))
            ):
                return call(step, *args, **keywords)
            begun = self._begin(Run(id(step), self._reading, None, {}), step, time.perf_counter())
            alone = len(args) == 1 and not keywords
            begun.run.handed_on = alone and self._latest[0] is args[0] and self._latest[1] == begun.state
            running.add(id(step))
            try:
                return self.end(begun, call(step, *args, **keywords))
            finally:
                running.remove(id(step))

        def method(call: Callable[..., Any]) -> Callable[..., Any]:
            return lambda step, /, *args, **keywords: observed(call, step, *args, **keywords)

        calls = {type(step): type(step).__call__ for step in steps.values() if callable(step)}
        for kind, call in calls.items():
            if isinstance(call, FunctionType):
                undo.enter_context(patch.object(kind, "__call__", method(call)))
        for listed in (each for each in map(steps_of, composes) if isinstance(each, list)):
            undo.callback(listed.__setitem__, slice(None), list(listed))
            listed[:] = [
                each
                if isinstance(calls.get(type(each)), FunctionType)
                else partial(observed, type(each).__call__, each)
                for each in listed
            ]


class _WithProbes(ast.NodeTransformer):
    def __init__(self, numbers: Mapping[ast.AST, int]) -> None:
        self._numbers, self._wanted = numbers, set[ast.AST]()

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, (ast.Return, ast.Yield)) and node.value:
            self._wanted.add(node.value)
        elif isinstance(node, ast.Call) and len(node.args) == 1 and not isinstance(node.args[0], ast.Starred):
            self._wanted.add(node.args[0])  # it may be what a Compose is given
        if not isinstance(node, (*SCOPES, *COMPREHENSIONS, ast.JoinedStr)):
            self.generic_visit(node)
        number: list[ast.expr] = [ast.Constant(self._numbers.get(node))]
        probed: ast.AST = node
        if isinstance(node, ast.stmt):
            probed = ast.With([ast.withitem(ast.Call(member("probe", "statement"), number, []))], [node])
        elif isinstance(node, ast.expr) and (node in self._wanted or _is_lookup_or_call(node)):
            probed = ast.Call(
                member("probe", "end"), [ast.Call(member("probe", "begin"), number, []), node], []
            )
        return ast.copy_location(probed, node)


def _is_lookup_or_call(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) or (isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load))


def is_key(value: Any) -> bool:
    if type(value) is tuple:
        return len(value) < KEY_LENGTH and all(map(is_key, value))
    if isinstance(value, (str, bytes)):
        return len(value) < KEY_LENGTH
    return value is None or isinstance(value, (int, float, PurePath, np.number, np.bool_))


class _Strict(Freezer):
    def __init__(self) -> None:
        super().__init__(MOST_PICKLED_BYTES)
        self.started = time.perf_counter()

    def reducer_override(self, obj: Any) -> Any:
        if time.perf_counter() - self.started > MOST_PICKLING_S or self.pickled.tell() > MOST_PICKLED_BYTES:
            raise TimeoutError
        if isinstance(obj, (*GENERATOR_TYPES, Iterator)) or (
            isinstance(obj, ImageFile.ImageFile) and obj.tile
        ):
            raise TypeError("A copy of it would not do what it does.")
        return super().reducer_override(obj)


def described(value: Any, owner: Any = None) -> Value:
    """What belongs to the `owner` is not looked into, as it may be all of the data."""
    fields = getattr(owner, "__dict__", {}).values()
    if not is_key(value) and (value is owner or any(value is each for each in fields)):
        return Value(id(value))
    freezer = _Strict()
    freezer.fast = True  # so that equal values have one pickle, whichever of their parts are one object
    try:
        freezer.dump(value)
    except (TimeoutError, TooLargeError):
        return Value(None)
    except Exception:  # noqa: BLE001
        return Value(OPAQUE)
    seconds, pickled = time.perf_counter() - freezer.started, freezer.pickled.getbuffer()
    digest = crc32(pickled)
    for array in freezer.arrays:
        digest = crc32(array[:: len(array) // DIGESTED | 1].tobytes(), digest)
    return Value(digest, freezer.array_bytes + len(pickled), seconds, can_be_kept=True)
