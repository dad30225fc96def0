"""The settings that `tune` may advise, the order of their expense, and the machine's room for them."""

import math
import sys
from dataclasses import fields
from typing import Any

from dlkit.common.setting import AXES, OPTIONS, Setting, worker_ladder
from dlkit.process import machine
from dlkit.study.plan import Plan
from dlkit.study.probes import Survey
from dlkit.tuning.probe import Probe

MOST_WORKERS = 64  # or twice the cores
DEEP_PREFETCH = (4, 8, 16, 32, 64, 128)  # for data that stalls
MEMORY_SHARE = 0.5  # of what is free, for workers and their batches; training needs the rest
FORK_BYTES = 16 * 2**20  # a forked worker's own memory


def choices_for(plan: Plan, base: Setting) -> dict[str, list[Any]]:
    pinning = plan.workload.device != "cpu" and not machine.hardware().pin_problem
    cores, stepping = math.ceil(plan.workload.cores), not plan.workload.stand_in
    choices = default_choices(base, cores, pinning=pinning, stepping=stepping)
    return choices | {"persistent_workers": [False]} if plan.remade else choices


def default_choices(base: Setting, cores: int, *, pinning: bool, stepping: bool) -> dict[str, list[Any]]:
    """Return the values that each axis takes unless the user gives it. Those that change training stay."""
    threads = {1, cores, *(2**power for power in range(cores.bit_length()))} if stepping else set()
    workers = worker_ladder(max(MOST_WORKERS, 2 * cores), rungs=2)
    return {name: [getattr(base, name)] for name in AXES} | {
        "num_workers": sorted({*workers, cores, base.num_workers}),
        "persistent_workers": [False, True],
        "pin_memory": sorted({base.pin_memory, pinning or base.pin_memory}),
        "prefetch_factor": [base.prefetch_factor or OPTIONS["prefetch_factor"].usual],
        "torch_threads": sorted(threads | {base.torch_threads}),
    }


def expense(own: Setting, setting: Setting) -> tuple[int, ...]:
    """Order settings by workers, then by the samples in flight, then by how much they change."""
    changes = sum(getattr(setting, each.name) != getattr(own, each.name) for each in fields(Setting))
    return setting.num_workers, setting.backlog * (setting.batch_size or 1), changes, setting.torch_threads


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
        copies = 2 if setting.pin_memory else 1
        return (
            setting.backlog * total * copies + setting.num_workers * each <= MEMORY_SHARE * self._memory
            and (self._shared is None or setting.backlog * shared <= MEMORY_SHARE * self._shared)
            and files <= 0.9 * self._files
        )
