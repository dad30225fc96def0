"""Watching running jobs from the kernel: their progress and their cost, until one has a result or fails."""

import os
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import psutil

from dlkit.common.notes import Failure, Note
from dlkit.common.words import duration, plural, size
from dlkit.process import faults, machine
from dlkit.process.channel import CLOSED, TICK_S
from dlkit.process.job import Heartbeat
from dlkit.process.launch import Child
from dlkit.process.scratch import Scratch
from dlkit.process.tree import ProcessTree

RESERVE_BYTES = 2**30  # of RAM kept free for the kernel, at most
RESERVE_SHARE = 0.15
SHARED_RESERVE_SHARE = 0.02
SHORTEST_SPAN_S = 0.25  # CPU time is counted in ticks too coarse for a shorter span

T = TypeVar("T")

BETWEEN_SCANS_S = 0.25  # between looks for new workers
BOOT_S = 90  # allowed on top of stall_s for starting Python and unpickling, while they use the CPU
ACTIVE_S = 0.02  # of CPU time in a scan
SILENCE_S = 5

# Is told the whole seconds for which a job has shown no progress, from SILENCE_S on, and 0 when that ends.
on_silence: ContextVar[Callable[[int], None]] = ContextVar("on_silence", default=lambda _: None)


@dataclass(frozen=True)
class Cost:
    """A job's use of the machine."""

    cpu_cores: float | None = None
    memory_mb: float | None = None
    foreign_cores: float = 0.0  # kept busy by other programs


class Reserve:
    """The memory that a job must leave free."""

    def __init__(self) -> None:
        self._ram, self._shared = machine.free_memory(), machine.free_shared_memory()

    def exhaustion(self) -> Failure | None:
        """Say why the job must end now, if it must."""
        ram, shared = machine.free_memory(), machine.free_shared_memory()
        if ram < min(RESERVE_BYTES, RESERVE_SHARE * self._ram):
            return Failure(
                "memory_ran_away",
                f"Memory ran away: free RAM fell by {size(self._ram - ram)} to {size(ram)}, "
                "so the trial was ended.",
                f"Look for a leak or a growing cache in the dataset. {faults.LESS_MEMORY}",
                status="crashed",
            )
        if self._shared and shared is not None and shared < SHARED_RESERVE_SHARE * self._shared:
            return faults.shared_memory_full()
        return None


class Meter:
    """Samples process trees from outside the timed thread. Each reading lists all the machine's processes."""

    def __init__(self, trees: Sequence[ProcessTree]) -> None:
        self._trees = trees
        self._memory = 0
        self.restart()

    def restart(self) -> None:
        """Leave the CPU time so far out of the figure."""
        self._start = self._steady = self._reading()

    def mark_steady(self, *, read_memory: bool) -> None:
        """Leave start-up out of the CPU figure. `read_memory` is for workers that may exit early."""
        self._memory = self._memory_now() if read_memory else 0  # reading it pauses the workers briefly
        self._steady = self._reading()

    def cost(self) -> Cost:
        end = self._reading()
        begin = self._steady if end[0] - self._steady[0] >= SHORTEST_SPAN_S else self._start
        wall, own, everyone, kernel = (after - before for after, before in zip(end, begin, strict=True))
        foreign = max(0.0, everyone - own - kernel) / wall if wall >= SHORTEST_SPAN_S else 0.0
        memory = max(self._memory, self._memory_now())
        return Cost(max(0.0, own) / wall, memory / 2**20, foreign)

    def _memory_now(self) -> int:
        return sum(tree.memory() for tree in self._trees)

    def _reading(self) -> tuple[float, float, float, float]:
        own, times = _cpu_s(self._trees), psutil.cpu_times()
        everyone = times.user + times.system + getattr(times, "nice", 0.0) + getattr(times, "steal", 0.0)
        return time.perf_counter(), own, everyone, time.process_time()


def _cpu_s(trees: Sequence[ProcessTree]) -> float:
    return sum(tree.cpu_s() for tree in trees)


def machine_was_busy(cost: Cost) -> bool:
    """Say whether other programs left the job less than three quarters of its cores."""
    return (os.cpu_count() or 1) - cost.foreign_cores < 0.75 * machine.usable_cores()


@dataclass(frozen=True)
class Outcome(Generic[T]):
    """A job's result or failure, and its cost."""

    result: T | Failure
    cost: Cost = field(default_factory=Cost)
    caveats: tuple[Note, ...] = ()
    rank: int | None = None  # whose process gave the result


@dataclass(frozen=True)
class Rules:
    stall_s: float  # for a batch
    idle_start_s: float  # for a process that is starting and uses no CPU
    cut_short: Callable[[], Failure | None]
    metered: bool
    workers_exit_early: bool
    forked: bool


def supervise(children: Sequence[Child], scratch: Scratch, rules: Rules) -> Outcome[Any]:
    tell = on_silence.get()
    tell(0)
    trees, beats = [child.tree for child in children], [Heartbeat()] * len(children)
    reserve, meter = Reserve(), Meter(trees) if rules.metered else None
    moved_at = active_at = time.monotonic()
    scan_at = moved_at + BETWEEN_SCANS_S
    moved_cpu_s = cpu_s = 0.0
    steady = False
    while True:
        booted = not any(beat.booting for beat in beats)
        for rank, child in enumerate(children):
            message = child.channel.receive(0 if rank else TICK_S)
            if message in (None, CLOSED):
                if (code := child.poll()) is not None:
                    death = faults.death("The trial's process", code)
                    return Outcome(replace(death, stepping=beats[rank].stepping), rank=rank)
            elif message[0] == "heartbeat":
                beats[rank], moved_at = message[1], time.monotonic()
            elif not rank or isinstance(message[1][0], Failure):
                return Outcome(message[1][0], meter.cost() if meter else Cost(), message[1][1], rank)
        now, booting = time.monotonic(), any(beat.booting for beat in beats)
        if meter and not booted and not booting and not beats[0].batches:
            meter.restart()
        if meter and beats[0].batches and not steady:
            meter.mark_steady(read_memory=rules.workers_exit_early)
            steady = True
        scratch.trim_log()
        tell(int(now - moved_at) if now - moved_at >= SILENCE_S else 0)
        if now >= scan_at:
            before, cpu_s = cpu_s, _cpu_s(trees)
            active_at = now if cpu_s - before >= ACTIVE_S else active_at
            moved_cpu_s = cpu_s if moved_at >= scan_at - BETWEEN_SCANS_S else moved_cpu_s
            scan_at = now + BETWEEN_SCANS_S
        if reason := rules.cut_short() or reserve.exhaustion():
            return Outcome(reason)
        if booting and (
            now - max(moved_at, active_at) > rules.idle_start_s or now - moved_at > rules.stall_s + BOOT_S
        ):
            return Outcome(_stalled_at_the_start(beats, now - moved_at))
        if not booting and now - moved_at > rules.stall_s:
            busy = _cpu_s(trees) - moved_cpu_s > 0.3 * (now - moved_at)
            return Outcome(_stalled(beats, rules, busy=busy))


def _stalled_at_the_start(beats: Sequence[Heartbeat], seconds: float) -> Failure:
    code, who = "stalled", "A new worker"
    if any(beat.loading for beat in beats):
        code, who = "not_rebuilt", "The new process"
    return Failure(
        code,
        f"{who} had not unpickled the data after {duration(round(seconds))}.",
        "Look for a __setstate__ or an import that blocks. If it is only slow, raise stall_s.",
        status="timeout",
    )


def _stalled(beats: Sequence[Heartbeat], rules: Rules, *, busy: bool) -> Failure:
    what = "The step did not return" if any(beat.stepping for beat in beats) else "No batch came"
    text = f"{what} in {duration(rules.stall_s)}, after {plural(beats[0].batches, 'batch')}"
    if busy:
        remedy = "If it is only slow, raise stall_s."
        return Failure("stalled", f"{text}, though the CPU was busy.", remedy, status="timeout")
    spawn = "multiprocessing_context='spawn'" + (" and isolation='spawn'" if rules.forked else "")
    remedy = f"A lock or connection that a fork inherits can do this: try {spawn}, or raise stall_s."
    return Failure("stalled", f"{text}, with the CPU idle.", remedy, status="timeout")
