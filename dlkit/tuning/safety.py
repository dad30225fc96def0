"""What pasting a setting would change besides its speed, and the settings that are withheld for that."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from dlkit.common.caveats import Caution, Caveat
from dlkit.common.setting import Setting
from dlkit.process import machine
from dlkit.study.probes import Survey
from dlkit.tuning.probe import Probe

MEMORY_SHARE = 0.5  # of what is free, for workers and their batches; training needs the rest
DROPPED_SHARE = 0.02
FORK_BYTES = 16 * 2**20  # a forked worker's own memory


@dataclass
class Hazards:
    """The state that a dataset keeps, which workers would get their own copies of."""

    epoch: str | None = None  # what a loop sets in each epoch
    cache: bool = False
    generators: list[str] | None = None  # those that repeat in every worker; None if not checked
    stream: bool = False
    stream_seen_whole: bool = False
    withheld: Caveat | None = None  # why a stream was not given more workers

    def drops_too_much(self, own: Setting, setting: Setting, items: float | None) -> bool:
        """Say whether a stream's added workers could lose many samples to drop_last."""
        lost = (setting.round_size - own.round_size) * ((setting.batch_size or 1) - 1)
        return self.stream and setting.drop_last and items is not None and lost > DROPPED_SHARE * items

    def narrowed(self, own: Setting, choices: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
        """Return the axes that must not vary, with their safe values."""
        safe: dict[str, list[Any]] = {}
        if self.cache and (not own.num_workers or own.persistent_workers):
            safe = {"num_workers": [own.num_workers], "persistent_workers": [own.persistent_workers]}
        if self.epoch:
            safe["persistent_workers"] = [False]
        return {name: values for name, values in safe.items() if name in choices}

    def caveats(self, own: Setting, advised: Setting) -> Iterator[Caveat]:
        workers = advised.num_workers
        if self.epoch and workers:
            code = Caution.FROZEN_EPOCH if advised.persistent_workers else Caution.NOT_PERSISTENT
            yield code(name=self.epoch)
        elif advised.persistent_workers and not own.persistent_workers:
            yield Caution.NOW_PERSISTENT()
        if self.cache:
            yield Caution.CACHE_COPIED(kept=advised.persistent_workers) if workers else Caution.CACHE_KEPT()
        if workers and self.generators:
            yield Caution.SAME_DRAWS(names=" and ".join(self.generators))
        elif workers and self.generators is None:
            yield Caution.DRAWS_UNCHECKED()
        if self.withheld:
            yield Caution.WITHHELD(why=self.withheld)
        if self.stream and advised.round_size != own.round_size:
            yield Caution.STREAM_REORDERED(whole=self.stream_seen_whole)
        changed = [
            name for name in ("batch_size", "in_order") if getattr(advised, name) != getattr(own, name)
        ]
        if changed and (changed != ["in_order"] or not advised.in_order):
            yield Caution.CHANGES_TRAINING(names=" and ".join(changed))
        if advised.pin_memory:
            yield Caution.NON_BLOCKING()
        if workers > (cores := machine.usable_cores()) and workers != own.num_workers:
            yield Caution.MANY_WORKERS(workers=workers, cores=cores)


class Room:
    """Says whether a setting, in every rank, leaves training enough memory and open files."""

    def __init__(self, survey: Survey | None, probe: Probe | None, ranks: int) -> None:
        self._survey, self._alone = survey, probe.alone if probe else None
        shared = machine.free_shared_memory()
        self._memory, self._shared = machine.free_memory() / ranks, shared and shared / ranks
        self._files = sys.maxsize
        if sys.platform == "linux":  # elsewhere, shared tensors hold no open file
            import resource

            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            self._files = sys.maxsize if limit == resource.RLIM_INFINITY else limit

    def fits(self, setting: Setting) -> bool:
        shared, total = self._survey.batch_bytes(setting.batch_size) if self._survey else (0, 0)
        each = (
            self._alone.resident if self._alone and setting.multiprocessing_context != "fork" else FORK_BYTES
        )
        # A batch that waits holds an open file for each tensor, and each worker has a few of its own.
        files = setting.backlog * (self._alone.tensors if self._alone else 1) + 4 * setting.num_workers
        return (
            setting.backlog * total * (1 + setting.pin_memory) + setting.num_workers * each
            <= MEMORY_SHARE * self._memory
            and (self._shared is None or setting.backlog * shared <= MEMORY_SHARE * self._shared)
            and files <= 0.9 * self._files
        )
