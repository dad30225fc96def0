"""The job that lists the user's code with its times, and finds the work that repeats."""

import ast
import copy
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, Subset, default_collate

from dlkit.caching.datasets import Wrapper
from dlkit.caching.reads import steps_of
from dlkit.caching.rewritten import Rewrite, identity_of, users_of
from dlkit.checks.fingerprints import is_only_tensors, measure_bytes, tensors_in
from dlkit.checks.reader import Order, Reader, within
from dlkit.common.generators import DrawWatch, pinned
from dlkit.common.notes import Note, Place
from dlkit.common.objects import walk
from dlkit.common.setting import Setting
from dlkit.diagnosis.stages import staged_batches, time_limited
from dlkit.lines import calls, patching
from dlkit.lines.calls import CallPath, Follower, Hotspot
from dlkit.lines.cuts import Observed, chosen, is_shared
from dlkit.lines.doubts import Inspector
from dlkit.lines.listing import Line, Row, rows_of
from dlkit.lines.probing import CodeProbe, Making, Run, described, is_key, total_s
from dlkit.lines.sources import Sources, statements_in
from dlkit.lines.varying import mark_variation
from dlkit.process import faults
from dlkit.study.context import TrialContext
from dlkit.study.warming import Later

FOLLOW_S, VARYING_S, SKIM_S = 0.6, 0.6, 0.15
LEAST_PROBED, MOST_PROBED, MOST_SKIMMED = 3, 24, 500  # samples
NEARLY_WHOLE = 0.75  # of a sample's time, much of the rest being the probe's own
SLOW_STATEMENT = 0.1  # of a sample's time; skimming stops there


@dataclass(frozen=True)
class Request:
    setting: Setting
    batch_size: int
    stage_s: Mapping[str, float]  # what a batch takes in each stage that is to be listed
    cells: Mapping[str, Any]
    files: Sequence[str]  # where the user's loop may be
    room: int  # bytes, for a cache
    enough_s: float  # for a batch, as the step hides that much
    probes: bool = True  # to see what each line varies with


@dataclass(frozen=True)
class Repeats:
    """Work that need not be done again, and the ways to keep it."""

    samples: int  # that epochs draw from
    opened: set[str]  # attributes that the dataset fills on first use
    whole_repeats: bool = False
    stacked_bytes: float = 0  # if all samples can be rows of a few tensors
    rewrites: Sequence[Rewrite] = ()
    shared_rewrites: Sequence[Rewrite] = ()  # those that serve many samples each
    keeps_whole: bool = False
    patch: str = ""
    bytes: float = 0
    share: float = 1.0  # of those bytes, that fits

    @property
    def has_cuts(self) -> bool:
        return bool(self.rewrites or self.keeps_whole)


@dataclass
class Examined:
    lines: list[Line] = field(default_factory=list)
    hotspots: list[Hotspot] = field(default_factory=list)
    repeats: Repeats | None = None
    follows_the_loop: bool = False  # samples depend on something that a loop assigns
    notes: list[Note] = field(default_factory=list)

    def place(self, stage: str, function: str | None = None) -> Place | None:
        """Return the line that takes most of a stage, or else the one that calls the named function."""
        own = [each for each in self.lines if each.stage == stage and each.place]
        if function:
            own = [each for each in own if any(callee.name == function for callee in each.calls)]
        return max(own, key=lambda each: each.seconds).place if own else None


def examine(request: Request, context: TrialContext) -> Examined:
    setting, size = request.setting, request.batch_size
    if setting.batch_size and (fetch_s := request.stage_s["fetch"]) > FOLLOW_S / 3:
        setting = setting.replace(batch_size=max(2, round(size * FOLLOW_S / 3 / fetch_s)))
        size = setting.batch_size or size
    loader, sources = context.loader_alone(setting), Sources(request.cells)
    trees, batches = _follow(loader, request.stage_s, context)
    rows = [row for stage, tree in trees.items() for row in rows_of(stage, tree, sources, batches * size)]
    loading = {stage: tree for stage, tree in trees.items() if stage != "sampler"}
    found = Examined([row.line for row in rows], calls.hotspots(loading, batches * size / request.batch_size))
    if request.probes and context.is_apart:  # or else the user's own functions would be changed meanwhile
        try:
            _Examination(request, loader, rows, sources, context).add_to(found)
        except Exception as error:  # noqa: BLE001  the times are worth having without it
            found.notes.append(
                Note("left_out", f"Left out what the lines vary with. {faults.explain(error).text}")
            )
    return found


def _follow(
    loader: DataLoader[Any], stage_s: Mapping[str, float], context: TrialContext
) -> tuple[dict[str, CallPath], int]:
    trees: dict[str, CallPath] = {}

    def run(stage: str, function: Callable[[], Any]) -> Any:
        return follower.follow(function, trees[stage]) if stage in trees else function()

    batches = staged_batches(loader, run)
    next(batches)
    follower = Follower(list(walk({"dataset": loader.dataset, "collate_fn": loader.collate_fn})))
    trees.update({stage: CallPath() for stage in stage_s})
    count = max(1, sum(1 for _ in time_limited(batches, FOLLOW_S, context)))
    for stage, tree in trees.items():
        calls.rescale(tree, count, stage_s[stage])
    return trees, count


class _Examination:
    """Makes a few samples under two seeds each, with the probe in place."""

    def __init__(
        self,
        request: Request,
        loader: DataLoader[Any],
        rows: list[Row],
        sources: Sources,
        context: TrialContext,
    ) -> None:
        self._request, self._loader, self._rows, self._context = request, loader, rows, context
        self._cache = loader.dataset if isinstance(loader.dataset, Later) else None
        dataset = loader.dataset if self._cache is None else self._cache.wrapped
        self._reader = Reader(dataset, loader.batch_sampler is not None, context.advance)
        roots = {"dataset": dataset, "collate_fn": loader.collate_fn}
        self._objects = [each for _, each in walk(roots, into_classes=True)]
        self._sources = list(
            dict.fromkeys(row.source for row in rows if row.source and row.line.stage != "sampler")
        )
        files = {*request.files, *request.cells}
        self._inspector = Inspector(sources, files, dataset)
        self._watch = DrawWatch(roots)
        self._probe = CodeProbe(self._watch, self._inspector.whole.opened)
        self._wholes: list[Run] = []
        self._samples: list[Any] = []  # one of each key

    def add_to(self, found: Examined) -> None:
        functions = {
            function: source
            for source in self._sources
            if isinstance(source.node, ast.FunctionDef)
            for function in users_of(identity_of(source.code), self._objects)[0]
        }
        composes = [each for each in self._objects if steps_of(each)]
        order = None if self._context.workload.is_stream else Order.of(self._loader)
        with self._probe.installed(functions, composes):
            keys = self._read_keys(order) if order else self._read_stream()
        mark_variation(self._rows, self._probe, self._inspector)
        found.follows_the_loop = self._inspector.whole.follows_the_loop
        if order and len(keys) > 1 and all(map(is_key, keys)) and self._could_keep_more():
            found.repeats = self._repeats(keys, order.samples)

    def _could_keep_more(self) -> bool:
        if isinstance(self._reader.dataset, Wrapper):  # it is one of dlkit's own caches
            return False
        return self._cache is None or self._cache.held_share == 1

    def _read_keys(self, order: Order) -> list[Any]:
        pool = order.keys if self._cache is None else self._cache.held_keys
        keys = [pool[place] for place in random.sample(range(len(pool)), min(len(pool), MOST_SKIMMED))]
        for number, key in enumerate(within(VARYING_S, keys[:MOST_PROBED], LEAST_PROBED)):
            for seed in range(2):
                with pinned(self._watch.found, 2 * number + seed), self._watch:
                    self._make(Making(number, seed), partial(self._reader.fetch, [key]))
        slow_s = SLOW_STATEMENT * total_s(self._wholes)
        inner = {
            row.statement
            for row in self._rows
            if row.statement and not row.groups and len(list(statements_in([row.statement]))) == 1
        }
        slow = {each for each in inner if total_s(self._probe.runs[each]) > slow_s}
        for key in within(SKIM_S, keys):
            self._probe.skim(partial(self._reader.fetch, [key]), slow)
        return keys[: len(self._samples)]

    def _read_stream(self) -> list[Any]:
        for seed in range(2):
            with pinned(self._watch.found, seed), self._watch, suppress(StopIteration):
                items = ([each] if self._reader.batched else each for each in self._reader.dataset)
                for number in range(LEAST_PROBED + 1):
                    self._context.advance()
                    self._make(Making(number, seed), items.__next__)
        return []

    def _make(self, reading: Making, fetch: Callable[[], Any]) -> None:
        fetched, run = self._probe.read(reading, fetch, self._reader.dataset)
        self._wholes.append(run)
        if not reading.seed:
            self._samples.append(fetched)
        if any(row.source for row in self._rows if row.line.stage == "collate"):
            with suppress(Exception):  # some collate functions need a whole batch
                pair = (
                    [*fetched, *map(copy.copy, fetched)]
                    if type(fetched) is list and self._reader.batched
                    else fetched
                )
                self._probe.read(reading, partial(self._loader.collate_fn, pair), None)

    def _repeats(self, keys: Sequence[Any], samples: int) -> Repeats:
        request = self._request
        observed = Observed(self._probe, self._inspector, self._wholes, self._objects, samples)
        whole = observed.whole()
        whole = whole if whole and self._is_the_same_in_bulk(keys) else None
        fetching = [
            each
            for each in self._sources
            if any(row.source is each and row.line.stage == "fetch" for row in self._rows)
        ]
        cuts = list(observed.cuts(fetching))
        if whole and not any(
            each.span and each.span.returns and each.saved_s > NEARLY_WHOLE * whole.saved_s for each in cuts
        ):
            cuts.append(whole)
        scale = observed.sample_s / request.stage_s["fetch"]
        loading_s = (request.stage_s["fetch"] + request.stage_s["collate"]) * scale
        taken = chosen(cuts, loading_s, request.enough_s * scale, request.room, samples)
        for row in self._rows:
            piece = row.statement or (row.step and id(row.step.transform))
            is_whole = whole in taken and row.line.stage == "fetch"
            row.line.is_cached = is_whole or any(
                each.covers(self._probe.runs.get(piece, [])) for each in taken
            )
        size, opened = sum(each.bytes for each in taken), self._inspector.whole.opened
        stacked = self._stacked_bytes(keys) if whole else 0
        return Repeats(
            samples,
            opened,
            whole_repeats=bool(whole),
            stacked_bytes=stacked if stacked <= request.room else 0,
            rewrites=patching.rewrites(taken, opened),
            shared_rewrites=patching.rewrites([each for each in taken if is_shared(each, samples)], opened),
            keeps_whole=whole in taken,
            patch=patching.patch(taken),
            bytes=size,
            share=min(1.0, request.room / size) if size else 1.0,
        )

    def _is_the_same_in_bulk(self, keys: Sequence[Any]) -> bool:
        """A batched fetch may pad its samples to the longest."""
        if not self._reader.batched or not any(
            hasattr(type(each), "__getitems__") and type(each) is not Subset for each in self._objects
        ):
            return True
        together = self._reader.fetch(keys)
        singly = [run.result and run.result.digest for run in self._wholes if not run.reading.seed]
        return type(together) is list and [described([each]).digest for each in together] == singly

    def _stacked_bytes(self, keys: Sequence[Any]) -> float:
        if self._loader.collate_fn is not default_collate or not all(type(key) is int for key in keys):
            return 0
        batches = [default_collate(each) for each in self._samples]
        layouts = {str([(each.dtype, each.shape) for each in tensors_in(batch)]) for batch in batches}
        alike = len(layouts) == 1 and all(map(is_only_tensors, batches))
        return measure_bytes(batches[0])[0] * len(self._reader.dataset) if alike else 0
