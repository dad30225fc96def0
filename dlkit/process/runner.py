"""Running jobs away from the kernel, and watching them from it."""

import math
import os
import random
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Generic, TypeVar

import numpy as np
import torch

from dlkit.common.setting import default_start_method
from dlkit.common.words import duration, plural, size
from dlkit.process import faults, launch, machine, transport
from dlkit.process.channel import CLOSED
from dlkit.process.child import WORKLOAD_FILE, ProcessDefaults
from dlkit.process.faults import Failure, JobError
from dlkit.process.job import Heartbeat, TrialContext
from dlkit.process.meter import Cost, Meter
from dlkit.process.tree import ProcessTree
from dlkit.study.workload import Workload

T = TypeVar("T")

ISOLATIONS = ("auto", "fork", "spawn", "none")
TICK_S = 0.05
CENSUS_S = 0.25  # between looks for new workers
BOOT_S = 90  # allowed on top of stall_s for starting Python and unpickling
TEARDOWN_S = 0.7
LOG_BYTES = 20_000
COPY_SHARE = 0.8  # of the free RAM that the spawned child's copy of the data may take

STOPPED = Failure("skipped", "Stopped", "")
OUT_OF_TIME = Failure("skipped", "Not reached within budget_s", "Raise budget_s or narrow the grid.")


@dataclass(frozen=True)
class Outcome(Generic[T]):
    """A job's result or failure, and its cost."""

    result: T | Failure
    cost: Cost = field(default_factory=Cost)
    heartbeat: Heartbeat = Heartbeat(0, stepping=False, booting=True)  # noqa: RUF009


class Runner:
    """Runs one job at a time on a route. Leaving the `with` block leaves no process or file behind."""

    def __init__(
        self, workload: Workload, isolation: str, *, accelerated: bool, stop: threading.Event
    ) -> None:
        self._workload, self._stop = workload, stop
        self._defaults = ProcessDefaults()
        self._child: launch.Child | None = None
        self._may_fork = isolation == "auto" and not accelerated and sys.platform == "linux"
        if isolation == "auto":
            isolation = "fork" if not accelerated and default_start_method() == "fork" else "spawn"
        self.isolation = isolation

    def __enter__(self) -> "Runner":
        self._scratch = Path(tempfile.mkdtemp(prefix="dlkit-"))
        try:
            if self.isolation == "spawn":
                self._child = launch.spawn(self._scratch)  # it imports torch while the data is written
                self._send_workload()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._end_child()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def run(
        self, job: Callable[[TrialContext], T], *, stall_s: float, deadline: float = math.inf
    ) -> Outcome[T]:
        """Run a job until it ends, stalls, is stopped or passes `deadline` on the monotonic clock."""
        if reason := self.cut_short(deadline):
            return Outcome(reason)
        if self.isolation == "none":
            return self._run_here(job, stall_s, deadline)
        try:
            if self.isolation == "fork":
                self._child = launch.fork(self._scratch, self._workload)
            child = self._child = self._child or launch.spawn(self._scratch)
        except OSError as error:
            cause = f"The trial's process could not start ({error})"
            return Outcome(Failure("crashed", cause, "Free some memory or processes, and run again."))
        child.channel.send((self._defaults, job))
        outcome: Outcome[T] = self._watch(child, stall_s, deadline)
        failed = isinstance(outcome.result, Failure)
        if failed or not self._release(child) or self.isolation == "fork":
            self._end_child()
        return outcome

    def _send_workload(self) -> None:
        workload = self._workload
        parts = {
            "dataset": workload.dataset,
            **workload.options,
            "step": workload.step,
            "count": workload.count,
        }
        try:
            with (self._scratch / WORKLOAD_FILE).open("wb") as file:
                transport.dump(
                    parts | {"loader": workload.template, "workload": workload}, _Capped(file, self._stop)
                )
        except InterruptedError:
            return
        except (TypeError, MemoryError, OSError) as error:
            if not self._may_fork:
                raise type(error)(
                    f"The data cannot be sent to a trial's process: {error}. Open or load that on first use, "
                    "or pass isolation='none' to measure inside this process."
                ) from error
            self._end_child()
            self.isolation = "fork"

    def _watch(self, child: launch.Child, stall_s: float, deadline: float) -> Outcome[Any]:
        meter, heartbeat = Meter(child.tree), Outcome.heartbeat
        moved_at = census_at = time.monotonic()
        moved_cpu_s, steady = 0.0, False
        while True:
            message = child.channel.receive(TICK_S)
            now = time.monotonic()
            if message not in (None, CLOSED):
                kind, content = message
                if kind == "result":
                    return Outcome(content, meter.cost(), heartbeat)
                if heartbeat.booting and not content.booting and not content.batches:
                    meter.restart()
                heartbeat, moved_at = content, now
                if heartbeat.batches and not steady:
                    meter.mark_steady(weigh=self._workload.is_stream)
                    steady = True
            elif (code := child.poll()) is not None:
                death = faults.exhaustion(self._log()) or faults.death("The trial's process", code)
                return Outcome(death, heartbeat=heartbeat)
            if now >= census_at:
                census_at, cpu_s = now + CENSUS_S, child.tree.cpu_s()
                moved_cpu_s = cpu_s if now - moved_at <= CENSUS_S else moved_cpu_s
            if reason := self.cut_short(deadline) or meter.danger():
                return Outcome(reason, heartbeat=heartbeat)
            if now - moved_at > stall_s + BOOT_S * heartbeat.booting:
                busy = child.tree.cpu_s() - moved_cpu_s > 0.3 * (now - moved_at)
                return Outcome(
                    faults.exhaustion(self._log()) or self._stall(heartbeat, stall_s, busy),
                    heartbeat=heartbeat,
                )

    def _stall(self, heartbeat: Heartbeat, stall_s: float, busy: bool) -> Failure:
        what = "The step did not return" if heartbeat.stepping else "No batch came"
        cause = f"{what} in {duration(stall_s)}, after {plural(heartbeat.batches, 'batch')}"
        if busy:
            return Failure(
                "timeout", f"{cause}, though the CPU was busy", "If it is only slow, raise stall_s."
            )
        spawn = "multiprocessing_context='spawn'" + (
            " and isolation='spawn'" if self.isolation == "fork" else ""
        )
        remedy = f"A lock or connection that a fork inherits can do this: try {spawn}, or raise stall_s."
        return Failure("timeout", f"{cause}, with the CPU idle", remedy)

    def _release(self, child: launch.Child) -> bool:
        """Let the child stop its workers, and say whether it did in time."""
        child.channel.send("release")
        deadline = time.monotonic() + TEARDOWN_S
        while time.monotonic() < deadline and not self._stop.is_set():
            if (message := child.channel.receive(TICK_S)) in (("idle", None), CLOSED):
                return message is not CLOSED
        return False

    def _run_here(self, job: Callable[[TrialContext], T], stall_s: float, deadline: float) -> Outcome[T]:
        meter = Meter(ProcessTree(os.getpid()))
        timeout = stall_s if math.isfinite(stall_s) else 0
        context = TrialContext(
            self._workload, main_is_importable=self._defaults.main_is_importable, timeout=timeout
        )

        def checkpoint() -> None:
            if reason := self.cut_short(deadline):
                raise JobError(reason)

        context.checkpoint = checkpoint
        with _kernel_state_kept():
            try:
                return Outcome(context.attempt(job), meter.cost(), context.heartbeat())
            finally:
                context.close()

    def cut_short(self, deadline: float) -> Failure | None:
        """Say why no more work may be done, if that is so."""
        if self._stop.is_set():
            return STOPPED
        return OUT_OF_TIME if time.monotonic() >= deadline else None

    def _end_child(self) -> None:
        child, self._child = self._child, None
        if child:
            child.end()

    def _log(self) -> str:
        path = self._scratch / launch.LOG_FILE
        if not path.exists():
            return ""
        with path.open("rb") as log:
            log.seek(max(0, path.stat().st_size - LOG_BYTES))
            return log.read(LOG_BYTES).decode(errors="replace")


class _Capped:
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
