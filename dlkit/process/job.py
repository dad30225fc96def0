"""What any job runs in: its workers, its clean-up, and the progress that the supervisor watches."""

import signal
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple, Self, TypeVar

from dlkit.common.notes import Failure, Note
from dlkit.process import faults
from dlkit.process.workers import JOIN_S, WorkerContext, short_timeouts

T = TypeVar("T")


class Heartbeat(NamedTuple):
    """A job's progress."""

    batches: int = 0
    stepping: bool = False
    booting: bool = True  # Python is still starting, in the job's process or in a worker
    loading: bool = True  # the job's process does not have the workload yet


class JobContext:
    """One job's resources. They outlive the job until `close`, so that their cost can be measured."""

    def __init__(self, *, main_is_importable: bool = False, timeout: float = 0) -> None:
        self.workers: WorkerContext | None = None
        self.batches = 0
        self.stepping = False
        self.checkpoint: Callable[[], None] = lambda: None  # may raise, to end a job that has no supervisor
        self.timeout = timeout  # for a batch from workers, in a job that has no supervisor
        self.join_s = JOIN_S  # for a worker to stop, before it is killed
        self._main_is_importable = main_is_importable
        self.exits = ExitStack()  # what `close` undoes

    @property
    def caveats(self) -> tuple[Note, ...]:
        return (self.workers.caveat,) if self.workers and self.workers.caveat else ()

    def advance(self) -> None:
        """Count a batch or a read, which shows that the job is not stuck."""
        self.batches += 1

    def heartbeat(self) -> Heartbeat:
        booting = self.workers is not None and self.workers.booting
        return Heartbeat(self.batches, self.stepping, booting, loading=False)

    def worker_context(self, method: str, count: int) -> WorkerContext:
        """Return a multiprocessing context for so many workers, which `close` ends."""
        self.workers = WorkerContext(method, count, main_is_importable=self._main_is_importable)
        self.exits.callback(self.workers.kill_all)
        if method == "forkserver":  # a loop pays for the server's own start once, and not in each epoch
            self.workers.start_server()
        return self.workers

    def attempt(self, job: Callable[[Self], T]) -> T | Failure:
        """Run a job, and explain whatever it raises."""
        self.exits.enter_context(warnings.catch_warnings(action="ignore"))  # they would repeat every trial
        self.exits.enter_context(short_timeouts(self.join_s))
        try:
            try:
                return job(self)
            finally:
                self._ignore_worker_deaths()
        except (Exception, SystemExit) as error:  # noqa: BLE001
            if self.workers and isinstance(error, (OSError, EOFError)):
                self.workers.await_death()  # a worker's broken pipe shows just before its exit does
            return (self.workers and self.workers.failure()) or self.explain(error)

    def explain(self, error: BaseException) -> Failure:
        return faults.explain(error)

    def close(self) -> None:
        self.exits.close()

    def _ignore_worker_deaths(self) -> None:
        """Until `close`, keep torch's SIGCHLD handler from raising in whatever code happens to run.

        The handler raises at most once per loader, so if it fires here it cannot fire again during clean-up.
        """
        if sys.platform != "win32" and threading.current_thread() is threading.main_thread():
            self.exits.callback(signal.signal, signal.SIGCHLD, signal.signal(signal.SIGCHLD, signal.SIG_DFL))
