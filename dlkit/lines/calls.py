"""One record of where the time goes: every call, and every line of the code that is listed.

It uses `sys.setprofile` and `sys.settrace`, which follow one thread. From Python 3.12, cProfile follows all.
"""

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset

from dlkit.caching.reads import steps_of
from dlkit.common.notes import source_name
from dlkit.common.objects import is_library

MOST_EVENT_S = 7e-7  # the most that following one event is taken to add to the code's own time
PYTHON_S = 2e-5  # a line that takes longer between two events waits for a library's operator
_PLUMBING = (
    "dlkit.caching.",
    "dlkit.checks.",
    "dlkit.diagnosis.",
    "dlkit.study.",
    "contextlib",
)


class Step(NamedTuple):
    """One transform of a Compose or a Sequential."""

    where: str
    place: int  # among the steps
    transform: Any

    @property
    def name(self) -> str:
        inner = getattr(self.transform, "func", self.transform)
        return str(getattr(inner, "__name__", type(inner).__name__))


@dataclass(eq=False)
class CallPath:
    """One path through the calls, with the time spent at its end. A listed function's children are lines."""

    name: str = ""
    module: str = ""
    code: CodeType | None = None  # None for native code
    line: int = 0  # set for a line of that code
    step: Step | None = None
    is_listed: bool = False
    children: dict[Any, "CallPath"] = field(default_factory=dict)
    parent: "CallPath | None" = None  # of a line
    seconds: float = 0.0
    events: int = 0
    is_quick: bool = False  # between any two events
    calls: int = 0

    def all(self) -> Iterator["CallPath"]:
        yield self
        for child in self.children.values():
            yield from child.all()

    @property
    def is_users(self) -> bool:
        generated = self.code and self.code.co_filename == "<string>" and self.name.endswith("__new__")
        return self.code is not None and not generated and not is_library(self.code.co_filename)

    @property
    def is_plumbing(self) -> bool:
        passes_on = self.module.startswith("torch.") and self.name.startswith(
            ("Subset.", "ConcatDataset.", "ChainDataset.")
        )
        return passes_on or self.module.startswith(_PLUMBING)

    @property
    def is_part_of_a_line(self) -> bool:
        return self.name.endswith(("comp>", "<genexpr>"))


class Follower:
    """The user's code is listed, and so is that by which any dataset among the `objects` gives samples."""

    def __init__(self, objects: Sequence[tuple[str, Any]]) -> None:
        self._steps = dict(_steps(objects))
        datasets = {type(each) for path, each in objects if path == "dataset" or isinstance(each, Dataset)}
        self._readers = {
            id(vars(base)[name].__code__)
            for kind in datasets
            for base in kind.__mro__
            for name in ("__getitem__", "__getitems__", "__iter__")
            if hasattr(vars(base).get(name), "__code__")
        }

    def follow(self, function: Callable[[], Any], root: CallPath) -> Any:
        stack, clock, last = [root], time.perf_counter, 0.0
        steps, listed = self._steps, dict[int, bool]()

        def at_line(function: CallPath, line: int) -> CallPath:
            if line not in function.children:
                function.children[line] = CallPath(code=function.code, line=line, parent=function)
            return function.children[line]

        def on_call(frame: FrameType, event: str, native: Any) -> None:
            nonlocal last
            caller = stack[-1]
            caller.seconds += clock() - last
            caller.events += 1
            if event == "call":
                code = frame.f_code
                step = steps.get(id(code))
                if steps and code.co_name in ("__call__", "forward"):
                    step = steps.get(id(frame.f_locals.get("self")))
                if (key := (id(code), id(step))) not in caller.children:
                    caller.children[key] = self._call(frame, step)
                called = caller.children[key]
                called.calls += 1
                stack.append(at_line(called, frame.f_lineno) if called.is_listed else called)
            elif event == "c_call":
                if (name := native.__qualname__) not in caller.children:
                    caller.children[name] = CallPath(
                        name, native.__module__ or type(native.__self__).__module__
                    )
                stack.append(caller.children[name])
                stack[-1].calls += 1
            elif caller is not root:
                stack.pop()
            last = clock()

        def on_line(frame: FrameType, event: str, _: Any) -> Any:
            nonlocal last
            if event == "line" and (line := stack[-1]).parent and line.code is frame.f_code:
                line.seconds += clock() - last
                line.events += 1
                stack[-1] = at_line(line.parent, frame.f_lineno)
                stack[-1].calls += 1
                last = clock()
            return on_line

        def on_frame(frame: FrameType, *_: Any) -> Any:
            if (key := id(frame.f_code)) not in listed:
                listed[key] = self._call(frame, None).is_listed
            return on_line if listed[key] else None

        last, tracer = clock(), sys.gettrace()
        sys.settrace(on_frame)
        sys.setprofile(on_call)
        try:
            return function()
        finally:
            sys.setprofile(None)
            sys.settrace(tracer)
            root.children.pop("setprofile", None)

    def _call(self, frame: FrameType, step: Step | None) -> CallPath:
        code = frame.f_code
        call = CallPath(
            code.co_qualname.rpartition("<locals>.")[2], str(frame.f_globals.get("__name__")), code, step=step
        )
        call.is_listed = (call.is_users or id(code) in self._readers) and not (
            call.is_part_of_a_line or call.is_plumbing
        )
        return call


def _steps(objects: Sequence[tuple[str, Any]]) -> Iterator[tuple[int, Step]]:
    """Yield each step under the id of the object, or of its code if it is a function."""
    for path, owner in objects:
        steps = list(owner) if isinstance(owner, torch.nn.Sequential) else steps_of(owner)
        for index, step in enumerate(steps):
            inner = getattr(step, "func", step)
            where = path.replace(".wrapped", "").removeprefix("dataset.").replace(".transforms[", "[")
            yield id(getattr(inner, "__code__", inner)), Step(f"{where}[{index}]", index, step)


def rescale(root: CallPath, batches: int, true_s: float) -> None:
    """Take out the cost of following, which falls on each event alike, and scale to one true batch."""
    calls = list(root.all())
    excess = sum(call.seconds for call in calls) - batches * true_s
    event_s = min(MOST_EVENT_S, max(0.0, excess / max(1, sum(call.events for call in calls))))
    for call in calls:
        call.is_quick = call.seconds < PYTHON_S * call.events
        call.seconds = max(call.seconds / 10, call.seconds - call.events * event_s)
    scale = true_s / (sum(call.seconds for call in calls) or 1)
    for call in calls:
        call.seconds *= scale


@dataclass
class Hotspot:
    """A function's seconds for one batch. No moment is in the `own_s` of two functions."""

    stage: str
    function: str
    where: str
    own_s: float = 0.0
    total_s: float = 0.0
    calls: float = 0.0


def hotspots(trees: Mapping[str, CallPath], batches: float) -> list[Hotspot]:
    """Charge each moment to the nearest transform or function of the user's, or else to its own."""
    rows: dict[tuple[str, str, str], Hotspot] = {}

    def visit(
        stage: str,
        call: CallPath,
        owner: Hotspot | None,
        above: tuple[Any, ...],
        *,
        keeps: bool,
        direct: bool,
    ) -> float:
        """`keeps` says that the owner is charged with the libraries below it, and `direct` that it called."""
        row = None
        if call.code and not (call.line or call.is_plumbing or call.name.endswith("comp>")):
            owns = call.is_users or bool(call.step)
            if owns or direct or not keeps:
                name, where = call.name, f"{source_name(call.code.co_filename)}:{call.code.co_firstlineno}"
                if call.step:
                    name, where = f"{call.step.where} {call.step.name}", "transform"
                row = rows.setdefault((stage, name, where), Hotspot(stage, name, where))
            if owns or not keeps:
                owner, keeps = row, owns
            direct = call.is_users
        if owner:
            owner.own_s += call.seconds
        below = (
            visit(stage, each, owner, (*above, row), keeps=keeps, direct=direct)
            for each in call.children.values()
        )
        total = call.seconds + sum(below)
        if row and not any(each is row for each in above):
            row.total_s, row.calls = row.total_s + total, row.calls + call.calls / batches
        return total

    for stage, root in trees.items():
        visit(stage, root, None, (), keeps=False, direct=False)
    return list(rows.values())
