"""Running jobs away from the kernel."""

import errno
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Generic, Self, TypeVar

import torch

from dlkit.common import internals
from dlkit.common.generators import GLOBAL_GENERATORS, states_kept
from dlkit.common.notes import WATCH_LOOP, Failure, JobError
from dlkit.common.setting import default_start_method
from dlkit.process import faults, launch, transport
from dlkit.process.channel import CLOSED, TICK_S
from dlkit.process.child import CONTEXT_FILE
from dlkit.process.defaults import ProcessDefaults
from dlkit.process.job import JobContext
from dlkit.process.scratch import Scratch, no_room_in
from dlkit.process.sharing import SharedState
from dlkit.process.supervision import Meter, Outcome, Rules, supervise
from dlkit.process.transport import write_copy
from dlkit.process.tree import ProcessTree

T = TypeVar("T")
C = TypeVar("C", bound=JobContext)

ISOLATIONS = ("auto", "fork", "spawn", "none")
TEARDOWN_S = 0.7
PATIENT_JOIN_S = 5  # torch's own wait for a worker to stop
LEAST_PATIENCE_S = 3  # for pickling and unpickling, however short stall_s is
_FORK_INSTEAD = f" Or, as a fork copies nothing, {WATCH_LOOP}"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

# Made once, since scrubbing it for each row of a large grid would take seconds.
_OUT_OF_TIME = Failure(
    "out_of_time", "Not reached within budget_s.", "Raise budget_s or narrow the grid.", status="skipped"
)


class Runner(Generic[C]):
    """Runs one job at a time on a route. Leaving the `with` block leaves no process or file behind.

    Args:
        make_context: Builds each job's context, in the job's process.
        parts: The user's objects inside `make_context` by name, for saying which one cannot be pickled.
        step: Given to `make_context` as a keyword, along with whether it was `copied`.
        keep_step: A spawned child unpickles the step once, and not for each job, as it is slow to compile.
        accelerated: The jobs use an accelerator, which a fork cannot.
        workers_exit_early: Workers may run out of data and exit before a job ends, as a stream's do.
        ranks: The most processes that one job has.
        patience_s: How long pickling or unpickling may make no progress.
        deadline: No job runs past this, on the monotonic clock.
    """

    def __init__(
        self,
        make_context: Callable[..., C],
        parts: Mapping[str, Any],
        isolation: str,
        *,
        step: Any,
        keep_step: bool,
        accelerated: bool,
        workers_exit_early: bool,
        ranks: int,
        patience_s: float,
        deadline: float,
        stop: threading.Event,
    ) -> None:
        internals.require()
        self._make_context, self._parts, self._stop = make_context, parts, stop
        self._workers_exit_early = workers_exit_early
        self._step, self._keep_step = step, keep_step
        self._shared = SharedState({**parts, "step": step})
        self._unloadable: Failure | None = None
        self._children: list[launch.Child] = []
        self._ranks, self._patience_s, self._deadline = ranks, max(patience_s, LEAST_PATIENCE_S), deadline
        self._may_fork = isolation == "auto" and not accelerated and sys.platform == "linux"
        self._may_spawn = isolation == "auto"
        if isolation == "auto":
            isolation = "fork" if not accelerated and default_start_method() == "fork" else "spawn"
        self.isolation = isolation
        self._defaults = ProcessDefaults.for_spawning() if isolation == "spawn" else ProcessDefaults()

    def __enter__(self) -> Self:
        self.scratch = Scratch()
        try:
            if self.isolation == "spawn" and not self.cut_short():
                self._start(self._ranks)  # they import torch while the data is written
                self._write_context()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.end_children()
        self.scratch.remove()

    def run(
        self, job: Callable[[C], T], *others: Callable[[C], object], stall_s: float, metered: bool = True
    ) -> Outcome[T]:
        """Run a job until it ends, stalls or is cut short. `others` run beside it, each in a process."""
        if reason := self.cut_short() or self._unloadable:
            return Outcome(reason)
        if self.isolation == "none":
            return self._run_here(job, stall_s)
        try:
            children = self._start(1 + len(others))
        except OSError as error:
            self.end_children()
            text = f"The trial's process could not start ({error})."
            remedy = "Free some memory or processes, and run again."
            return Outcome(self.scratch.shortage() or Failure("not_started", text, remedy, status="crashed"))
        for child, own in zip(children, (job, *others), strict=True):
            child.channel.send((self._defaults, own))
        forked = self.isolation == "fork"
        rules = Rules(stall_s, self._patience_s, self.cut_short, metered, self._workers_exit_early, forked)
        outcome: Outcome[T] = supervise(children, self.scratch, rules)
        if isinstance(failed := outcome.result, Failure):
            outcome = replace(outcome, result=self._root_cause(failed))
        if isinstance(failed, Failure) or not self._release(children) or forked:
            self.end_children()
        if forked and isinstance(failed, Failure) and self._found_another_way(failed):
            return self.run(job, *others, stall_s=stall_s, metered=metered)
        return outcome

    def _found_another_way(self, failure: Failure) -> bool:
        """Change how jobs run if being in a fork made one fail, and say whether it is worth trying again."""
        if failure.code == "device_in_fork" and self._may_spawn:
            self.isolation, self._defaults, self._may_fork = "spawn", ProcessDefaults.for_spawning(), False
            self._write_context()
            return True
        return failure.code == "SIGSEGV" and self._shared.copy_more()

    def _start(self, count: int) -> list[launch.Child]:
        while (rank := len(self._children)) < count:
            if self.isolation == "fork":
                make_context = partial(self._make_context, step=self._step)
                self._children.append(launch.fork(self.scratch.path, make_context, self._shared))
            else:
                self._children.append(launch.spawn(self.scratch.path, rank))
            self.scratch.guard(child.tree.pid for child in self._children)
        return self._children[:count]

    def _root_cause(self, failure: Failure) -> Failure:
        """Look for an exhausted resource behind a failure, and remember one that every job would meet."""
        if failure.code == "not_rebuilt":
            self._unloadable = failure
        elif failure.status in ("crashed", "timeout"):  # a worker that could not import torch only logs why
            return faults.exhaustion(self.scratch.log()) or self.scratch.shortage() or failure
        elif failure.status == "error" and "No space left" in failure.text:
            return self.scratch.shortage() or failure
        return failure

    def _write_context(self) -> None:
        data = {**self._parts, "context": self._make_context, "keep": self._keep_step}
        groups: list[Mapping[str, Any]] = [data, {"step": self._step, "copied": True}]
        try:
            path = self.scratch.path / CONTEXT_FILE
            self._unloadable = write_copy(path, groups, self._ranks, self._patience_s, self.cut_short)
        except (TypeError, MemoryError, OSError) as error:
            if self._may_fork:
                self.end_children()
                path.unlink(missing_ok=True)
                self.isolation, self._may_spawn = "fork", False
            elif isinstance(error, transport.UnpicklableError) and error.group:
                raise TypeError(f"The step cannot be copied, as {error}. Instead, {WATCH_LOOP}") from error
            elif getattr(error, "errno", None) in _NO_ROOM:
                raise OSError(no_room_in(self.scratch.path.parent)) from error
            else:
                raise (TypeError if isinstance(error, TypeError) else type(error))(
                    f"The data cannot be sent to a trial's process: {error}. Open or load that on first use, "
                    "or pass isolation='none' to measure inside this process."
                    + (_FORK_INSTEAD if sys.platform == "linux" else "")
                ) from error

    def _release(self, children: Sequence[launch.Child]) -> bool:
        """Let the children stop their workers, and say whether they did in time."""
        for child in children:
            child.channel.send("release")
        deadline = time.monotonic() + TEARDOWN_S
        for child in children:
            while (message := child.channel.receive(TICK_S)) != ("idle", None):
                if message is CLOSED or time.monotonic() > deadline or self._stop.is_set():
                    return False
        return True

    def _run_here(self, job: Callable[[C], T], stall_s: float) -> Outcome[T]:
        meter = Meter([ProcessTree(os.getpid())])
        timeout = stall_s if math.isfinite(stall_s) else 0
        context = self._make_context(
            step=self._step, main_is_importable=self._defaults.main_is_importable, timeout=timeout
        )

        def checkpoint() -> None:
            if reason := self.cut_short():
                raise JobError(reason)

        context.checkpoint = checkpoint
        if self._shared.locks:  # these are the user's own, and a worker that is killed would keep them
            context.join_s = PATIENT_JOIN_S
        with _kernel_state_kept():
            try:
                return Outcome(context.attempt(job), meter.cost(), context.caveats)
            finally:
                context.close()

    def cut_short(self) -> Failure | None:
        """Say why no more work may be done, if that is so."""
        if self._stop.is_set():
            return Failure("stopped", "Stopped.", status="skipped")
        if time.monotonic() >= self._deadline:
            return _OUT_OF_TIME
        return None

    def end_children(self) -> None:
        """End the children, if there are any. The next job starts others."""
        children, self._children = self._children, []
        for child in reversed(children):
            child.end()
        if children:
            self.scratch.clear()


@contextmanager
def _kernel_state_kept() -> Iterator[None]:
    threads = torch.get_num_threads()
    try:
        with states_kept(GLOBAL_GENERATORS.values()):
            yield
    finally:
        torch.set_num_threads(threads)
