"""What a study's jobs run in: the workload, and loaders that leave the user's own untouched."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch.utils.data import DataLoader

from dlkit.caching import store
from dlkit.checks.reader import Order, Reader
from dlkit.common.generators import seed_globals
from dlkit.common.notes import WATCH_LOOP, Failure, Note
from dlkit.common.setting import Setting
from dlkit.process import faults
from dlkit.process.job import JobContext
from dlkit.process.workers import start_together
from dlkit.spec.loader import AsStream
from dlkit.study.workload import Workload
from dlkit.timing.counting import keys_in_flight

T = TypeVar("T")


class TrialContext(JobContext):
    """A job's context, with the workload."""

    def __init__(
        self, workload: Workload, *, is_apart: bool, step: Any = None, copied: bool = False, **options: Any
    ) -> None:
        """The step comes on its own, and `copied` says that it was pickled. `is_apart` from the kernel."""
        super().__init__(**options)
        if is_apart:
            store.start_afresh(is_fork=not copied)
        self.is_apart, self.notes = is_apart, list[Note]()
        self.workload, self._copied = replace(workload, step=step), copied
        self._running: list[Any] = []
        self.rank = 0
        self.seed: int | None = None  # set where ranks must shuffle alike

    @property
    def caveats(self) -> tuple[Note, ...]:
        return (*super().caveats, *self.notes)

    def loader(self, setting: Setting, *, then: Callable[[int], None] | None = None) -> DataLoader[Any]:
        """Build the loader with a seed of its own. Its workers run `then` once they have all started."""
        torch.set_num_threads(setting.torch_threads)
        workload, seed = self.workload, secrets.randbits(31) if self.seed is None else self.seed
        seed_globals(seed)
        spec = workload.spec.replace(setting).reseeded(seed)
        if workload.ranks > 1:
            spec = spec.share(self.rank, workload.ranks, is_share=workload.is_share)
        if setting.num_workers and setting.multiprocessing_context:
            init = partial(start_together, spec.options.get("worker_init_fn"))
            spec = spec.replace(
                multiprocessing_context=self.worker_context(
                    setting.multiprocessing_context, setting.num_workers
                ),
                worker_init_fn=partial(call_both, init, then) if then else init,
                timeout=spec.options.get("timeout") or self.timeout,
            )
        if workload.replay and workload.replay.subclass == spec.kind.__name__:
            spec = spec.plain()  # the subclass's work is in the step already
        return spec.build()

    def loader_alone(self, setting: Setting) -> DataLoader[Any]:
        """Build the loader without workers. If it has some, this process gets a worker's one thread."""
        threads = 1 if setting.num_workers else setting.torch_threads
        return self.loader(setting.replace(num_workers=0, pin_memory=False, torch_threads=threads))

    def order(self, setting: Setting) -> Order:
        return Order.of(self.loader_alone(setting))

    def reader(self, setting: Setting) -> Reader:
        """Return a reader of the dataset, whose reads count as the job's progress."""
        return Reader(self.workload.dataset, self.workload.spec.replace(setting).is_batched, self.advance)

    def change(self, **options: Any) -> None:
        """Change some of the loader's keywords for the rest of this job."""
        self.workload = replace(self.workload, spec=self.workload.spec.replace(**options))

    def iterate(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """Start an epoch, and keep its workers alive until the next one or `close`."""
        self._running[:] = [loader]
        # A DataLoader's own work for each batch would hide much of a fast loader's gain.
        iterator = iter(loader.dataset if isinstance(loader.dataset, AsStream) else loader)
        self._running.append(iterator)
        return iterator

    def attempt(self, job: Callable[[Self], T]) -> T | Failure:
        result = super().attempt(job)
        if not isinstance(result, Failure):
            return result
        if self._running and not result.keys:
            result = replace(
                result, keys=keys_in_flight(self._running[0]), owner=type(self.workload.dataset).__name__
            )
        return replace(result, batches=self.batches)

    def explain(self, error: BaseException) -> Failure:
        failure, device = super().explain(error), self.workload.device
        if not self.stepping or self.workload.stand_in:
            return failure
        if self._copied and not self.batches and (full := faults.second_model(error)):
            return full
        if failure.code != "raised":
            return failure
        remedies = [failure.remedy]
        if device != "cpu":
            remedies.append(
                f"The step got its whole batch on {device}; pass device='cpu' to move it yourself."
            )
        if self._copied:
            remedies.append(
                f"If the step works in your own loop, it does not survive being copied, so {WATCH_LOOP}"
            )
        return replace(failure, code="step", remedy=" ".join(remedies))

    def close(self) -> None:
        with suppress(RuntimeError):  # torch reports a dead worker again
            self._running.clear()
        super().close()


Prepare = Callable[[TrialContext], object]


def call_both(first: Callable[[int], None], second: Callable[[int], None], worker: int) -> None:
    first(worker)
    second(worker)
