"""The jobs that run a loader for a few short epochs and log what it does. `judging` compares two logs."""

import copy
import math
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, cycle, islice
from operator import length_hint
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from dlkit.checks.fingerprints import Fingerprint, fingerprint, form, shares_memory
from dlkit.checks.reader import Order, Reader
from dlkit.common import internals
from dlkit.common.generators import GLOBAL_GENERATORS, all_generators, pinned
from dlkit.common.notes import Failure, JobError, Note
from dlkit.common.objects import is_users
from dlkit.common.setting import Setting
from dlkit.rehearsal import state
from dlkit.rehearsal.code import Code
from dlkit.rehearsal.names import Change
from dlkit.rehearsal.observing import GLANCE_S, Observation, Observer
from dlkit.spec.loader import LoaderSpec
from dlkit.spec.samplers import sampler_chain
from dlkit.study.context import TrialContext
from dlkit.timing.counting import length_of

SMALL_BATCH = 2
CHANCE_IN_LENGTH = 0.05  # batches of a set number of tokens come out a few more or fewer in each epoch
LATE_EPOCH = 101  # past any warm-up, and a multiple of no schedule's period


@dataclass(frozen=True)
class Script:
    """What every loader in one rehearsal is asked to read."""

    batches: int  # in a short epoch
    whole_stream_s: float  # a stream that ends within this time is counted
    cautious: bool = False  # with whole batches and an early epoch, for code that fails on others
    # For a map-style dataset: the keys of each batch, and others to read singly. The first job draws them.
    keys: list[Any] | None = None
    single_keys: list[Any] | None = None


@dataclass(frozen=True)
class EpochLog:
    readings: list[Observation]  # by worker
    batches: list[Fingerprint]


@dataclass(frozen=True)
class Log:
    """Two epochs in which the loop changes nothing, and a third if there is an epoch for it to set."""

    setting: Setting
    script: Script
    epochs: list[EpochLog]
    form: str  # the types in a batch
    views: bool  # batches are views of memory that lasts
    epoch_name: str | None  # what a loop would set
    length: int | None  # that a stream claims
    sampler_counts_calls: bool  # its epochs get another length each time that it is iterated
    caveats: tuple[Note, ...]


def record_code(code: Code, change: Change, setting: Setting, script: Script, context: TrialContext) -> Log:
    """Run the code as a user might, twice, and log its loader at `setting`."""
    own = context.workload.spec
    new = LoaderSpec.of(code.run(own, times=2))
    _check_order(
        own.replace(change.setting),
        new,
        resamples=bool(change.arguments.keys() & {"sampler", "batch_sampler"}),
    )
    if _own_attributes(new) != _own_attributes(own) and own.kind is not DataLoader:
        raise _differs("attributes")
    context.workload = replace(context.workload, spec=new)
    return record(setting, script, context, own.sample_makers)


def record(
    setting: Setting, script: Script, context: TrialContext, roots: Mapping[str, Any] | None = None
) -> Log:
    """Log the context's loader. `roots` are the objects that the user's loop holds, if those are others."""
    spec = context.workload.spec
    roots = roots or spec.sample_makers
    context.workload = replace(context.workload, ranks=1)
    counts_calls = _counts_calls(spec.options.get("batch_sampler", spec.options.get("sampler")))
    if script.keys is None and not spec.is_stream:
        script = _with_keys(script, context.loader_alone(setting))
    if spec.is_stream and setting.batch_size and not script.cautious:
        setting = setting.replace(batch_size=min(setting.batch_size, SMALL_BATCH))
    firsts: list[Any] = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, ExitStack() as undo:
        observer = Observer(
            Path(folder),
            script.single_keys or [],
            setting.round_size,
            setting.batch_size or 1,
            script.whole_stream_s,
        )
        loader = _scripted_loader(setting, script, observer, context)
        if not setting.num_workers:
            undo.enter_context(internals.wrapped_fetchers(loader.dataset, observer.begin_epoch))

        def run_epoch() -> EpochLog:
            prints: list[Fingerprint] = []
            observer.count_epoch()
            for batch in context.iterate(loader):
                context.advance()
                if not prints:
                    firsts.append(batch)
                prints.append(fingerprint(batch))
            return EpochLog(observer.collect(), prints)

        epochs = [run_epoch(), run_epoch()]
        counted = {path for reading in epochs[0].readings for path in reading.counted_epochs}
        settable = {path: each for path, each in state.epochs(roots).items() if path not in counted}
        if settable and not state.uses_a_manager(roots):
            with suppress(Exception) if script.cautious else nullcontext():  # then it counts as not seen
                for holder, name in settable.values():
                    state.set_epoch(holder, name, 1 if script.cautious else LATE_EPOCH)
                epochs.append(run_epoch())
    views = len(firsts) > 1 and shares_memory(firsts[0], firsts[1])
    length = length_of(spec.dataset) if spec.is_stream else None
    epoch_name = next(iter(settable), None if counted else state.epoch_read(roots))
    if not all(reading.ended for reading in epochs[0].readings):  # so other logs need not wait for the end
        script = replace(script, whole_stream_s=GLANCE_S)
    types = form(firsts[:1])
    return Log(setting, script, epochs, types, views, epoch_name, length, counts_calls, context.caveats)


def _counts_calls(sampler: Any) -> bool:
    def length() -> int:
        with pinned(all_generators({"sampler": sampler}).values(), 0):
            return length_hint(iter(sampler))

    return is_users(sampler) and not math.isclose(length(), length(), rel_tol=CHANCE_IN_LENGTH)


def check_tensor_loader(code: Code, setting: Setting, batches: int, context: TrialContext) -> None:
    """Compare a TensorDataLoader's batches with what the user's loader makes of the same indices."""
    own = context.workload.spec.replace(setting.replace(num_workers=0))
    fast = code.run(own, times=2)
    numbers = copy.copy(fast)
    numbers.data = torch.arange(fast.data_length())
    generators = [*GLOBAL_GENERATORS.values(), *filter(None, [fast.generator])]
    with pinned(generators, 0):
        indices = [each.tolist() for each in numbers]
    with pinned(generators, 0):
        found = list(islice(fast, batches))
    if [len(each) for each in indices] != [len(each) for each in own.build().batch_sampler or ()]:
        raise _differs("indices")
    for keys, batch in zip(indices, found, strict=False):
        context.advance()
        expected = own.collate_fn(Reader(own.dataset).fetch(keys))
        if (fingerprint(batch), form(batch)) != (fingerprint(expected), form(expected)) or shares_memory(
            batch, fast.data
        ):
            raise _differs("batches")


def _differs(what: str) -> JobError:
    return JobError(Failure("differs", f"It does not have the {what} of your loader."))


def _own_attributes(spec: LoaderSpec) -> Fingerprint:
    fields = spec.shell.fields if spec.shell else {}
    return {name: b"".join(fingerprint(value).values()) for name, value in fields.items()}


def _check_order(own: LoaderSpec, new: LoaderSpec, *, resamples: bool) -> None:
    """Raise unless each epoch of the new loader holds the indices that the user's does."""
    if not resamples:  # then it must be so by construction
        usual = new.setting.replace(torch_threads=own.setting.torch_threads)
        if usual != own.setting or any(
            own.options.get(name) is not new.options.get(name)
            for name in ("sampler", "batch_sampler", "generator")
        ):
            raise _differs("settings")
        return
    loaders = [each.replace(each.setting.replace(num_workers=0)).build() for each in (own, new)]
    generators = all_generators(own.options).values()
    for epoch in range(2):
        drawn = []
        for loader in loaders:
            for sampler in sampler_chain(loader.batch_sampler):
                getattr(sampler, "set_epoch", int)(epoch)
            with pinned(generators, epoch):
                batches = [list(map(int, batch)) for batch in loader.batch_sampler or ()]
            drawn.append(
                (Counter(chain(*batches)), Counter(map(len, batches)), hasattr(loader.sampler, "set_epoch"))
            )
        if drawn[0] != drawn[1]:
            raise _differs("indices")


def _with_keys(script: Script, loader: DataLoader[Any]) -> Script:
    """Draw keys from all over an epoch."""
    order, count = Order.of(loader), 2 * script.batches
    batches = list(islice(order.spread_batches(), count))
    if not script.cautious:  # the first few keys of each batch, and then the next few
        starts = range(0, max(map(len, batches), default=0), SMALL_BATCH)
        pieces = (batch[start : start + SMALL_BATCH] for start in starts for batch in batches)
        batches = list(islice(filter(None, pieces), count))
    half = max(2, len(batches) // 2)  # so that each of two workers gets one
    seeded, others = list(islice(cycle(batches), half)), batches[half:] or batches
    singles = list(islice(chain(*others), max(4, 2 * script.batches)))
    batched = loader.batch_sampler is not None
    return replace(script, keys=seeded if batched else [key for (key,) in seeded], single_keys=singles)


def _scripted_loader(
    setting: Setting, script: Script, observer: Observer, context: TrialContext
) -> DataLoader[Any]:
    init = partial(observer.enter_worker, context.workload.spec.options.get("worker_init_fn"))
    # With a generator of its own, the workers' seeds are new in every epoch and in every job.
    context.change(generator=torch.Generator(), worker_init_fn=init)
    loader = context.loader(setting.replace(pin_memory=False, in_order=True, torch_threads=1))
    if script.keys is not None:
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        vars(loader)[name] = _Scripted(getattr(loader, name), script.keys)
    return loader


class _Scripted:
    """Gives these keys in place of a sampler's."""

    def __init__(self, sampler: Any, keys: list[Any]) -> None:
        self._sampler, self._keys = sampler, keys

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __getattr__(self, name: str) -> Any:  # a DataLoader subclass may use its sampler's methods
        return getattr(self._sampler, name)
