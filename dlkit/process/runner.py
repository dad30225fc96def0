"""Running jobs away from the kernel, and watching them from it."""

import math
import os
import random
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Generic, Self, TypeVar

import numpy as np
import torch

from dlkit.common import internals
from dlkit.common.caveats import Caveat
from dlkit.common.failures import Failed, Failure, JobError
from dlkit.common.setting import default_start_method
from dlkit.common.words import size
from dlkit.process import faults, launch, machine, transport
from dlkit.process.channel import CLOSED
from dlkit.process.child import CONTEXT_FILE, ProcessDefaults
from dlkit.process.job import Heartbeat, JobContext
from dlkit.process.locks import SharedLocks
from dlkit.process.meter import Cost, Meter
from dlkit.process.tree import ProcessTree

T = TypeVar("T")
C = TypeVar("C", bound=JobContext)

ISOLATIONS = ("auto", "fork", "spawn", "none")
TICK_S = 0.05
SCAN_S = 0.25  # between looks for new workers
BOOT_S = 90  # allowed on top of stall_s for starting Python and unpickling
TEARDOWN_S = 0.7
LOG_BYTES = 20_000
COPY_SHARE = 0.8  # of the free RAM that the spawned child's copy of the data may take


@dataclass(frozen=True)
class Outcome(Generic[T]):
    """A job's result or failure, and its cost."""

    result: T | Failure
    cost: Cost = field(default_factory=Cost)
    caveats: tuple[Caveat, ...] = ()


class Runner(Generic[C]):
    """Runs one job at a time on a route. Leaving the `with` block leaves no process or file behind.

    Args:
        make_context: Builds each job's context, in the job's process.
        parts: The user's objects inside `make_context` by name, for saying which one cannot be pickled.
        accelerated: The jobs use an accelerator, which a fork cannot.
        workers_exit_early: Workers may run out of data and exit before a job ends, as a stream's do.
    """

    def __init__(
        self,
        make_context: Callable[..., C],
        parts: Mapping[str, Any],
        isolation: str,
        *,
        accelerated: bool,
        workers_exit_early: bool,
        stop: threading.Event,
    ) -> None:
        internals.require()
        self._make_context, self._parts, self._stop = make_context, parts, stop
        self._workers_exit_early = workers_exit_early
        self._defaults, self._locks = ProcessDefaults(), SharedLocks(parts)
        self._child: launch.Child | None = None
        self._may_fork = isolation == "auto" and not accelerated and sys.platform == "linux"
        if isolation == "auto":
            isolation = "fork" if not accelerated and default_start_method() == "fork" else "spawn"
        self.isolation = isolation

    def __enter__(self) -> Self:
        self._scratch = Path(tempfile.mkdtemp(prefix="dlkit-"))
        try:
            if self.isolation == "spawn":
                self._child = launch.spawn(self._scratch)  # it imports torch while the data is written
                self._write_context()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.end_child()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def run(
        self, job: Callable[[C], T], *, stall_s: float, deadline: float = math.inf, metered: bool = True
    ) -> Outcome[T]:
        """Run a job until it ends, stalls, is stopped or passes `deadline` on the monotonic clock."""
        if reason := self.cut_short(deadline):
            return Outcome(reason)
        if self.isolation == "none":
            return self._run_here(job, stall_s, deadline)
        try:
            if self.isolation == "fork":
                self._child = launch.fork(self._scratch, self._make_context)
            child = self._child = self._child or launch.spawn(self._scratch)
        except OSError as error:
            return Outcome(Failed.NOT_STARTED(error=str(error)))
        child.channel.send((self._defaults, job))
        outcome: Outcome[T] = self._watch(child, stall_s, deadline, metered)
        failed = isinstance(outcome.result, Failure)
        if failed or not self._release(child) or self.isolation == "fork":
            self.end_child()
        return outcome

    def _write_context(self) -> None:
        try:
            with (self._scratch / CONTEXT_FILE).open("wb") as file:
                transport.dump({**self._parts, "context": self._make_context}, _LimitedFile(file, self._stop))
        except InterruptedError:
            return
        except (TypeError, MemoryError, OSError) as error:
            if not self._may_fork:
                raise type(error)(
                    f"The data cannot be sent to a trial's process: {error}. Open or load that on first use, "
                    "or pass isolation='none' to measure inside this process."
                ) from error
            self.end_child()
            self.isolation = "fork"

    def _watch(self, child: launch.Child, stall_s: float, deadline: float, metered: bool) -> Outcome[Any]:
        meter, heartbeat = Meter(child.tree), Heartbeat()
        moved_at = scan_at = time.monotonic()
        moved_cpu_s, steady = 0.0, False
        while True:
            message = child.channel.receive(TICK_S)
            now = time.monotonic()
            if message not in (None, CLOSED):
                kind, content = message
                if kind == "result":
                    return Outcome(content[0], meter.cost() if metered else Cost(), content[1])
                if heartbeat.booting and not content.booting and not content.batches:
                    meter.restart()
                heartbeat, moved_at = content, now
                if heartbeat.batches and not steady:
                    meter.mark_steady(read_memory=self._workers_exit_early)
                    steady = True
            elif (code := child.poll()) is not None:
                death = faults.exhaustion(self._log()) or faults.death("The trial's process", code)
                return Outcome(death)
            if now >= scan_at:
                scan_at, cpu_s = now + SCAN_S, child.tree.cpu_s()
                moved_cpu_s = cpu_s if now - moved_at <= SCAN_S else moved_cpu_s
            if reason := self.cut_short(deadline) or meter.exhaustion():
                return Outcome(reason)
            if now - moved_at > stall_s + BOOT_S * heartbeat.booting:
                busy = child.tree.cpu_s() - moved_cpu_s > 0.3 * (now - moved_at)
                stall = (Failed.STALLED_BUSY if busy else Failed.STALLED_IDLE)(
                    stepping=heartbeat.stepping,
                    batches=heartbeat.batches,
                    seconds=stall_s,
                    forked=self.isolation == "fork",
                )
                return Outcome(faults.exhaustion(self._log()) or stall)

    def _release(self, child: launch.Child) -> bool:
        """Let the child stop its workers, and say whether it did in time."""
        child.channel.send("release")
        deadline = time.monotonic() + TEARDOWN_S
        while time.monotonic() < deadline and not self._stop.is_set():
            if (message := child.channel.receive(TICK_S)) in (("idle", None), CLOSED):
                return message is not CLOSED
        return False

    def _run_here(self, job: Callable[[C], T], stall_s: float, deadline: float) -> Outcome[T]:
        meter = Meter(ProcessTree(os.getpid()))
        timeout = stall_s if math.isfinite(stall_s) else 0
        context = self._make_context(main_is_importable=self._defaults.main_is_importable, timeout=timeout)

        def checkpoint() -> None:
            if reason := self.cut_short(deadline):
                raise JobError(reason)

        context.checkpoint = checkpoint
        with _kernel_state_kept():
            try:
                return Outcome(context.attempt(job), meter.cost(), context.caveats)
            finally:
                context.close()
                self._locks.restore()

    def cut_short(self, deadline: float) -> Failure | None:
        """Say why no more work may be done, if that is so."""
        if self._stop.is_set():
            return Failed.STOPPED()
        return Failed.OUT_OF_TIME() if time.monotonic() >= deadline else None

    def end_child(self) -> None:
        """End the child, if there is one. The next job starts another."""
        child, self._child = self._child, None
        if child:
            child.end()
            self._locks.restore()

    def _log(self) -> str:
        path = self._scratch / launch.LOG_FILE
        if not path.exists():
            return ""
        with path.open("rb") as log:
            log.seek(max(0, path.stat().st_size - LOG_BYTES))
            return log.read(LOG_BYTES).decode(errors="replace")


class _LimitedFile:
    """A file that refuses more than would fit in memory, and can be stopped between pieces."""

    PIECE = 64 * 2**20

    def __init__(self, file: BinaryIO, stop: threading.Event) -> None:
        self._file, self._stop = file, stop
        self._free = machine.free_memory()

    def write(self, data: Any) -> None:
        view = data.raw() if hasattr(data, "raw") else memoryview(data)
        if (total := self._file.tell() + len(view)) > COPY_SHARE * self._free:
            raise MemoryError(f"a copy needs at least {size(total)}, and {size(self._free)} of RAM is free")
        for start in range(0, len(view), self.PIECE):
            if self._stop.is_set():
                raise InterruptedError
            self._file.write(view[start : start + self.PIECE])


@contextmanager
def _kernel_state_kept() -> Iterator[None]:
    threads = torch.get_num_threads()
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
