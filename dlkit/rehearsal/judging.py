"""Whether a changed loader gives the data that the user's does. These are pure functions of two logs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import StrEnum, auto
from itertools import combinations

from dlkit.checks.fingerprints import Fingerprint
from dlkit.common.generators import GLOBAL_GENERATORS
from dlkit.common.notes import Note
from dlkit.common.setting import Setting
from dlkit.rehearsal.observing import Draws, Observation
from dlkit.rehearsal.recording import Log

DROPPED_SHARE = 0.02  # of a long stream, that added workers may lose to drop_last


class Harm(StrEnum):
    FAILS = auto()
    OTHER_DATA = auto()
    CHANGES_AS_READ = auto()  # what stayed equal from epoch to epoch does not
    FROZEN = auto()  # what differed from epoch to epoch does not
    SAME_DRAWS = auto()
    VIEWS = auto()
    NOT_SENT = auto()  # a plain loader could not send the dataset to its workers
    # These two could not be ruled out, so a user who knows better may overrule them.
    UNSURE_OF_WORKERS = auto()
    UNSURE_OF_PERSISTENCE = auto()


@dataclass(frozen=True)
class Objection(Note):
    """Why a loader may not be offered. Its code is a `Harm`."""

    _: KW_ONLY
    generators: tuple[str, ...] = ()  # those that repeat
    tolerable: bool = False  # it is mended if it can be, but the user's loader is no better or no harm showed


_CHANGES_AS_READ = Objection(
    Harm.CHANGES_AS_READ,
    "The dataset or its collate_fn changes as it is read, which only workers that restart hide. "
    "`dlkit.diagnose` looks for the line.",
)
_COUNTS_EPOCHS = Objection(
    Harm.FROZEN,
    "The dataset or its collate_fn moves on by itself from one epoch to the next, so workers that restart "
    "replay the first.",
)
_UNCOMPARED = Objection(
    Harm.UNSURE_OF_PERSISTENCE,
    "Samples differ even under the same seeds, so it cannot be seen whether they depend on how long a "
    "worker lives.",
)

# Returns second logs of both loaders, which show what differs by chance.
Again = Callable[[], tuple[Log, Log] | None]


def objections(
    own: Log, new: Log, setting: Setting, again: Again, *, may_unfreeze: bool
) -> Iterator[Objection]:
    """Judge `new`, which was logged for `setting` with at most as many workers.

    `may_unfreeze` allows it new random numbers in each epoch where the user's loader has the same.
    """
    if own.form != new.form:
        yield Objection(Harm.OTHER_DATA, "Its batches are of other types than yours.")
    elif own.script.keys is None and own.setting.num_workers != new.setting.num_workers:
        yield from _compare_streams(own, new, setting)
    else:
        yield from _compare_epochs(own, new, again)
    if (
        len(own.epochs) < 3
        and own.epoch_name
        and new.setting.persistent_workers != own.setting.persistent_workers
    ):
        yield unseen_epoch(own.epoch_name)
    yield from _compare_counts(own, new, setting)
    yield from _compare_draws(own, new, may_unfreeze=may_unfreeze)
    if new.views and not own.views:
        yield Objection(
            Harm.VIEWS, "Its batches are views of the dataset, which a step that works in place would change."
        )


def _compare_counts(own: Log, new: Log, setting: Setting) -> Iterator[Objection]:
    """Object where something is counted that the new loader would count at another pace."""
    counter = next(filter(None, (reading.read_counter for reading in own.epochs[0].readings)), None)
    if counter and (
        own.setting.round_size != setting.round_size or restarts(own.setting) != restarts(setting)
    ):
        why = f"Samples depend on `{counter}`, which counts reads, and each worker would count only its own."
        yield Objection(Harm.OTHER_DATA, why)
    if own.sampler_counts_calls and bool(own.setting.num_workers) != bool(setting.num_workers):
        why = (
            "The sampler's epochs change with each call of its `__iter__`, which torch calls twice as often "
            "with workers. Make it a generator."
        )
        yield Objection(Harm.OTHER_DATA, why)


def unseen_epoch(name: str) -> Objection:
    return Objection(Harm.UNSURE_OF_PERSISTENCE, f"Persistent workers may not see what `{name}` changes.")


def restarts(setting: Setting) -> bool:
    return setting.num_workers > 0 and not setting.persistent_workers


def _differing(one: Iterable[Fingerprint], two: Iterable[Fingerprint]) -> set[str]:
    """Return the fields that differ at some place which both have."""
    pairs = zip(one, two, strict=False)
    return {name for a, b in pairs for name in a.keys() | b.keys() if a.get(name) != b.get(name)}


def _epochs_differ(one: Log, first: int, two: Log, second: int) -> set[str]:
    """Return the fields in which an epoch of one log differs from one of another, under the same seeds."""
    a, b = one.epochs[first], two.epochs[second]
    fields = _differing(a.batches, b.batches)
    if len(a.batches) != len(b.batches):
        fields.add("length")
    for x, y in zip(a.readings, b.readings, strict=False):
        fields |= {f"item{name}" for name in _differing(x.seeded, y.seeded)}
    return fields


def _compare_epochs(own: Log, new: Log, again: Again) -> Iterator[Objection]:
    """Compare two loaders that were asked for the same batches."""

    def by_epoch(one: Log, two: Log) -> list[set[str]]:
        return [_epochs_differ(one, each, two, each) for each in range(min(len(one.epochs), len(two.epochs)))]

    if not any(differences := by_epoch(own, new)):
        return
    if (second := again()) is None:
        yield Objection(Harm.FAILS, "Its batches differ from yours, and a second rehearsal did not finish.")
        return
    by_chance, new_by_chance = (
        set[str]().union(*by_epoch(*pair)) for pair in zip((own, new), second, strict=True)
    )
    if own.setting.num_workers != new.setting.num_workers:  # samples may be seeded by their worker
        by_chance |= new_by_chance
    epoch = next((number for number, fields in enumerate(differences) if fields - by_chance), None)
    if epoch == 0:
        why = "Its batches differ from yours under the same seeds"
        if own.setting.num_workers != new.setting.num_workers:
            why += ", as when a sample depends on its worker or on earlier reads"
        yield Objection(Harm.OTHER_DATA, f"{why}.")
    elif epoch == 1:
        yield _COUNTS_EPOCHS if restarts(new.setting) else _CHANGES_AS_READ
    elif epoch == 2:
        yield _epoch_is_set(own, new)
    elif _lives_differently(own, new):
        yield _UNCOMPARED


def _epoch_is_set(own: Log, new: Log) -> Objection:
    if new.setting.persistent_workers:
        why = (
            f"Batches depend on `{own.epoch_name}`, which persistent workers do not see, so every epoch "
            "replays the first."
        )
        return Objection(Harm.FROZEN, why)
    return Objection(Harm.OTHER_DATA, f"Its batches follow `{own.epoch_name}` in another way than yours.")


def _lives_differently(own: Log, new: Log) -> bool:
    if restarts(own.setting) != restarts(new.setting):
        return True
    return bool(own.epoch_name) and own.setting.persistent_workers != new.setting.persistent_workers


def _compare_streams(own: Log, new: Log, setting: Setting) -> Iterator[Objection]:
    """Other workers cut a stream into other batches, so compare how each loader's own epochs relate."""
    own_moves, new_moves = (bool(_epochs_differ(log, 0, log, 1)) for log in (own, new))
    if own_moves and not new_moves:
        yield _COUNTS_EPOCHS
    elif new_moves and not own_moves:
        yield _CHANGES_AS_READ
    elif own_moves:
        if _lives_differently(own, new):
            yield _UNCOMPARED
    elif len(own.epochs) == len(new.epochs) == 3:
        own_follows, new_follows = (bool(_epochs_differ(log, 1, log, 2)) for log in (own, new))
        if own_follows != new_follows:
            yield _epoch_is_set(own, new)
    if is_whole(own):
        yield from _compare_whole_streams(own, new, setting)


def is_whole(log: Log) -> bool:
    return all(reading.ended for reading in log.epochs[0].readings)


def _compare_whole_streams(own: Log, new: Log, setting: Setting) -> Iterator[Objection]:
    def items(log: Log, epoch: int = 0) -> list[Fingerprint]:
        return [item for reading in log.epochs[epoch].readings for item in reading.samples]

    def delivered(log: Log) -> int:
        size = (setting.drop_last and setting.batch_size) or 1
        return sum(len(reading.samples) // size * size for reading in log.epochs[0].readings)

    if not is_whole(new) and len(items(new)) <= len(items(own)):
        return
    if delivered(new) != delivered(own):
        why = (
            f"An epoch would have {delivered(new):,}{'' if is_whole(new) else ' or more'} samples, where "
            f"yours has {delivered(own):,}"
        )
        if len(items(new)) == len(items(own)):
            why += ", as each of a stream's workers drops its own short batch"
        yield Objection(Harm.OTHER_DATA, f"{why}.")
        return
    for name in next(iter(items(own)), {}):
        first, second = ([item.get(name) for item in items(own, epoch)] for epoch in (0, 1))
        fixed = not any(
            name in _differing(a.samples, b.samples)
            for a, b in zip(own.epochs[0].readings, own.epochs[1].readings, strict=True)
        )
        shuffled = len(set(first)) == len(first) and set(second) <= set(first)
        identifies = len(set(first)) > len(own.epochs[0].readings)  # and is not just the worker's number
        if (
            (fixed or shuffled)
            and identifies
            and Counter(first) != Counter(item.get(name) for item in items(new))
        ):
            yield Objection(Harm.OTHER_DATA, "An epoch would hold other samples than yours does.")
            return


def stream_length(
    own: Log, new: Log, own_setting: Setting, setting: Setting, counter: str | None
) -> Iterator[Objection]:
    """Judge another number of workers for a stream that was too long to count.

    `counter` names a step of the stream that counts samples in each worker.
    """
    if setting.round_size == own_setting.round_size or (is_whole(own) and is_whole(new)):
        return
    readings = [
        reading for log in (own, new) if log.setting.num_workers for reading in log.epochs[0].readings
    ]
    lost = (setting.round_size - own_setting.round_size) * ((setting.batch_size or 1) - 1)
    if counter:
        why = f"`{counter}` counts samples in each worker, so an epoch would change with their number."
        yield Objection(Harm.OTHER_DATA, why)
    elif not all(reading.endless or reading.asked_worker_count for reading in readings):
        yield Objection(
            Harm.UNSURE_OF_WORKERS,
            "The stream never reads `get_worker_info().num_workers`, so each worker may deliver a whole "
            "epoch. Give each its own part.",
        )
    elif setting.drop_last and own.length and lost > DROPPED_SHARE * own.length:
        yield Objection(
            Harm.UNSURE_OF_WORKERS,
            f"With drop_last, each of a stream's workers drops its own short batch: up to {lost:,} more "
            "samples an epoch.",
        )


def _compare_draws(own: Log, new: Log, *, may_unfreeze: bool) -> Iterator[Objection]:
    in_workers, in_epochs = repeated_in_workers(new), repeated_in_epochs(new)
    had_in_workers, had_in_epochs = repeated_in_workers(own), repeated_in_epochs(own)
    if in_workers or len(in_epochs) > len(had_in_epochs):
        tolerable = len(in_workers) <= len(had_in_workers) and len(in_epochs) <= len(had_in_epochs)
        yield same_draws(in_workers, sorted(set(in_epochs) - set(had_in_epochs)), tolerable=tolerable)
    elif len(in_epochs) < len(had_in_epochs) and not may_unfreeze and not had_in_workers:
        why = (
            f"Your loader draws the same numbers from {_listing(had_in_epochs)} in every epoch, and this "
            "one would not."
        )
        yield Objection(Harm.UNSURE_OF_PERSISTENCE, why)
    # A stream's workers may need equal copies of a generator to split it.
    copied = sorted(_copied(new) - {*in_workers, *in_epochs})
    if new.script.keys is not None and copied:
        yield Objection(
            Harm.SAME_DRAWS,
            f"Every worker has a copy of {_listing(copied)}.",
            generators=tuple(copied),
            tolerable=True,
        )


def same_draws(in_workers: Sequence[str], in_epochs: Sequence[str], *, tolerable: bool = False) -> Objection:
    who = "All workers draw" if in_workers else "In every epoch, each worker draws"
    why = f"{who} the same random numbers from {_listing(in_workers or in_epochs)}."
    return Objection(Harm.SAME_DRAWS, why, generators=(*in_workers, *in_epochs), tolerable=tolerable)


def repeated_in_workers(log: Log) -> list[str]:
    """Name the generators that moved through the same states in two workers, which read different keys."""

    def shared(one: Draws, two: Draws | None) -> bool:
        passed = [each for place, each in enumerate(one.states) if not place or each != one.states[place - 1]]
        goes_on = len(set(passed)) == len(passed)  # one that is seeded for each sample comes back to a state
        start = {one.before} if one.before == one.states[0] else set()
        return two is not None and goes_on and len(({*one.states} | start) & {two.before, *two.states}) > 1

    pairs = combinations(log.epochs[0].readings, 2)
    return sorted(
        {name for a, b in pairs for name, each in a.draws.items() if shared(each, b.draws.get(name))}
    )


def repeated_in_epochs(log: Log) -> list[str]:
    """Name the generators that moved through the same states in every epoch."""

    def replays(name: str, *readings: Observation) -> bool:
        runs = [reading.draws.get(name) for reading in readings]
        if not (runs[0] and runs[0].moved and all(runs)):
            return False
        shortest = min(len(each.states) for each in runs if each)
        return len({tuple(each.states[:shortest]) for each in runs if each}) == 1

    by_worker = zip(*(epoch.readings for epoch in log.epochs), strict=True)
    return sorted({name for readings in by_worker for name in readings[0].draws if replays(name, *readings)})


def _copied(log: Log) -> set[str]:
    """Name the generators that two workers began in one state.

    Their numbers repeat even where the reads did not show it, as when draws are rare or vary in number.
    """
    epochs = log.epochs[:2] if restarts(log.setting) else log.epochs[:1]
    readings = [reading for epoch in epochs for reading in epoch.readings]
    starts = Counter(
        (name, each.before) for reading in readings for name, each in reading.draws.items() if each.before
    )
    return {name for (name, _), count in starts.items() if count > 1} - GLOBAL_GENERATORS.keys()


def order_needs_no_seed(log: Log) -> bool:
    """Say whether a stream gives the same samples under other seeds. Or its split may need equal ones."""

    def holds(reading: Observation) -> bool:
        differing = _differing(reading.samples, reading.seeded)
        names = reading.seeded[0].keys() - differing if reading.seeded else set()
        return not reading.samples or any(
            len({item.get(name) for item in reading.seeded}) > 1 for name in names
        )

    return all(map(holds, log.epochs[0].readings))


def _listing(names: Iterable[str]) -> str:
    written = [name if name in GLOBAL_GENERATORS else f"`{name}`" for name in names]
    return " and ".join(written if len(written) <= 3 else [written[0], f"{len(written) - 1} more generators"])
