"""What a study's jobs run in: the workload, and loaders that leave the user's own untouched."""

import copy
import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from dlkit.checks.readings import seed_globals
from dlkit.common.setting import Setting
from dlkit.process.job import JobContext
from dlkit.process.workers import start_together
from dlkit.study.workload import Workload


class TrialContext(JobContext):
    """A job's context, with the workload."""

    def __init__(self, workload: Workload, **options: Any) -> None:
        super().__init__(**options)
        self.workload = workload
        self._running: list[Any] = []

    def loader(self, setting: Setting, *, then: Callable[[int], None] | None = None) -> DataLoader[Any]:
        """Build the loader with a seed of its own. Its workers run `then` once they have all started."""
        torch.set_num_threads(setting.torch_threads)
        options = self.workload.options
        seed = secrets.randbits(31)
        seed_globals(seed)
        own = {name: _reseeded(options.get(name), seed) for name in ("generator", "sampler", "batch_sampler")}
        if setting.num_workers and setting.multiprocessing_context:
            init = partial(start_together, options.get("worker_init_fn"))
            own.update(
                multiprocessing_context=self.worker_context(
                    setting.multiprocessing_context, setting.num_workers
                ),
                worker_init_fn=partial(_call_both, init, then) if then else init,
                timeout=options.get("timeout") or self.timeout,
            )
        return self.workload.loader(setting, **own)

    def iterate(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """Start an epoch, and keep its workers alive until the next one or `close`."""
        self._running[:] = [loader]
        self._running.append(iterator := iter(loader))
        return iterator

    def close(self) -> None:
        with suppress(RuntimeError):  # torch reports a dead worker again
            self._running.clear()
        super().close()


def _call_both(first: Callable[[int], None], second: Callable[[int], None], worker: int) -> None:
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
