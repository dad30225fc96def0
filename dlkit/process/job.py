"""What a job runs in: its workload, its loaders, and the progress that the supervisor watches."""

import copy
import random
import secrets
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader

from dlkit.common.setting import Setting
from dlkit.process import faults
from dlkit.process.faults import Failure
from dlkit.process.workers import WorkerContext, short_timeouts, start_together
from dlkit.study.workload import Workload

T = TypeVar("T")


class Heartbeat(NamedTuple):
    """A job's progress."""

    batches: int
    stepping: bool
    booting: bool


class TrialContext:
    """One job's resources. They outlive the job until `close`, so that their cost can be measured."""

    def __init__(self, workload: Workload, *, main_is_importable: bool, timeout: float = 0) -> None:
        self.workload = workload
        self.workers: WorkerContext | None = None
        self.batches = 0
        self.stepping = False
        self.checkpoint: Callable[[], None] = lambda: None  # may raise to end a job that has no supervisor
        self._main_is_importable, self._timeout = main_is_importable, timeout
        self._exits = ExitStack()
        self._held: list[Any] = []

    def heartbeat(self) -> Heartbeat:
        return Heartbeat(self.batches, self.stepping, self.workers is not None and self.workers.booting)

    def loader(self, setting: Setting, *, then: Callable[[int], None] | None = None) -> DataLoader[Any]:
        """Build the loader with a seed of its own. Its workers run `then` once they have all started."""
        torch.set_num_threads(setting.torch_threads)
        options = self.workload.options
        seed = secrets.randbits(31)
        seed_globals(seed)
        own = {name: _reseeded(options.get(name), seed) for name in ("generator", "sampler", "batch_sampler")}
        if setting.num_workers and setting.multiprocessing_context:
            self.workers = WorkerContext(
                setting.multiprocessing_context,
                setting.num_workers,
                main_is_importable=self._main_is_importable,
            )
            self._exits.callback(self.workers.kill_all)
            init = partial(start_together, options.get("worker_init_fn"))
            own.update(
                multiprocessing_context=self.workers,
                worker_init_fn=partial(_in_turn, init, then) if then else init,
                timeout=options.get("timeout") or self._timeout,
            )
        return self.workload.loader(setting, **own)

    def iterate(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """Start an epoch, and keep its workers alive until the next one or `close`."""
        self._held[:] = [loader]
        self._held.append(iterator := iter(loader))
        return iterator

    def attempt(self, job: "Callable[[TrialContext], T]") -> T | Failure:
        """Run a job, and explain whatever it raises."""
        self._exits.enter_context(warnings.catch_warnings(action="ignore"))  # they would repeat every trial
        self._exits.enter_context(short_timeouts())
        try:
            try:
                return job(self)
            finally:
                self._ignore_deaths()
        except (Exception, SystemExit) as error:  # noqa: BLE001
            if self.workers and isinstance(error, (OSError, EOFError)):
                self.workers.await_death()  # a worker's broken pipe shows just before its exit does
            return (self.workers and self.workers.failure()) or faults.explain(error)

    def close(self) -> None:
        with suppress(RuntimeError):  # torch reports a dead worker again
            self._held.clear()
        self._exits.close()

    def _ignore_deaths(self) -> None:
        """Until `close`, keep torch's SIGCHLD handler from raising in whatever code happens to run.

        It raises once for a loader at most, so if it does so in here it is spent.
        """
        if sys.platform != "win32" and threading.current_thread() is threading.main_thread():
            self._exits.callback(signal.signal, signal.SIGCHLD, signal.signal(signal.SIGCHLD, signal.SIG_DFL))


def seed_globals(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch's CPU."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def _in_turn(first: Callable[[int], None], second: Callable[[int], None], worker: int) -> None:
    first(worker)
    second(worker)


def _reseeded(source: Any, seed: int) -> Any:
    """Copy a generator or a sampler so that it shuffles anew, and the user's own is not advanced."""
    if isinstance(source, torch.Generator):
        return torch.Generator(source.device).manual_seed(seed)
    fields = getattr(source, "__dict__", {})
    if not fields:
        return source
    source = copy.copy(source)
    vars(source).update(
        {name: _reseeded(fields[name], seed) for name in ("generator", "sampler") if name in fields}
    )
    if isinstance(source, torch.utils.data.DistributedSampler):
        source.set_epoch(seed)
    return source
