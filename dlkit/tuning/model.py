"""Predicting any setting's epoch from the probe, and refitting that to trials."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from dlkit.common.setting import Setting
from dlkit.timing.costs import SampleCosts
from dlkit.timing.metrics import Metrics, lead_s
from dlkit.timing.pace import Pipeline, Work

FORK_S, SPAWN_S = 0.008, 2.0  # to start one worker, before any start has been timed


@dataclass(frozen=True)
class Model:
    """A loader's costs. Those of a batch were measured at `size` items."""

    costs: SampleCosts
    steps: Mapping[int, Work]  # by torch threads
    cores: float  # for each rank
    size: int = 1
    step_grows: bool = False  # with the batch size
    fetched: int = 1  # the batches that the loop fetches for each step
    collate_s: float = 0.0
    send_s: float = 0.0
    floor_s: float = 0.0  # the least time between samples that storage or a lock allows
    items: float | None = None  # in an epoch
    starts: Mapping[int, float] = field(default_factory=dict)  # the seconds to start so many workers
    ranks: int = 1

    @classmethod
    def from_trial(cls, setting: Setting, found: Metrics, cpu_cores: float, cores: float) -> "Model":
        """Make do with one trial, for data that could not be probed."""
        size, step_s = setting.batch_size or 1, found.batch_s * (1 - found.wait_fraction)
        load_s = found.batch_s - step_s
        if setting.num_workers:
            load_s = min(
                found.batch_s * setting.num_workers, max(found.first_batch_s - found.start_s, load_s)
            )
        cpu_share = min(1.0, cpu_cores * found.batch_s / max(load_s, 1e-9))
        return cls(
            SampleCosts((load_s / size,), cpu_share), {setting.torch_threads: Work(step_s)}, cores, size
        )

    def refit(self, trials: Iterable[tuple[Setting, Metrics]]) -> "Model":
        """Take from trials what they measure directly: the workers' start, and a stream's length."""
        starts, items = dict(self.starts), self.items
        for setting, found in trials:
            if setting.num_workers:
                starts[setting.num_workers] = found.start_s
            if items is None and found.epoch_s and found.epoch_samples:
                items = found.epoch_samples * found.batches / found.samples * self.size_at(setting)
        return replace(self, starts=starts, items=items)

    def size_at(self, setting: Setting) -> int:
        return setting.batch_size or self.costs.batch

    def batches(self, setting: Setting) -> int | None:
        return None if self.items is None else max(1, math.ceil(self.items / self.size_at(setting)))

    def pipeline(self, setting: Setting) -> Pipeline:
        scale = self.size_at(setting) / self.size
        threads, workers = setting.torch_threads, setting.num_workers
        step = self.steps[min(self.steps, key=lambda count: abs(math.log(count / threads)))]
        step_scale = scale if self.step_grows else 1
        step_s, cpu_s = step.seconds * step_scale, step.cpu_s * step_scale
        if not workers:
            return Pipeline(
                setting, self.costs, Work(step_s, cpu_s), self.cores, self.collate_s * scale, ranks=self.ranks
            )
        packing_s = self.collate_s * scale + self.send_s
        loop = Work(step_s + self.costs.receive_s, cpu_s + self.costs.receive_s)
        return Pipeline(setting, self.costs, loop, self.cores, packing_s, self.fetched, self.ranks)

    def batch_s(self, setting: Setting) -> float:
        return max(
            self.pipeline(setting).batch_s(self.batches(setting)), self.floor_s * self.size_at(setting), 1e-9
        )

    def load_s(self, setting: Setting) -> float:
        """Return the time that one worker needs for a usual batch."""
        return self.size_at(setting) * max(self.costs.usual_s[0], self.floor_s * setting.round_size)

    def start_s(self, setting: Setting) -> float:
        workers, forked = setting.num_workers, setting.multiprocessing_context == "fork"
        if not workers:
            return 0.0
        if not self.starts:
            return FORK_S * workers if forked else SPAWN_S * max(1, workers / self.cores)
        seen = min(self.starts, key=lambda count: abs(math.log(count / workers)))
        if forked:
            return max(
                self.starts[seen] + FORK_S * (workers - seen), self.starts[seen] * min(1, workers / seen)
            )
        return self.starts[seen] * max(1, workers / self.cores) / max(1, seen / self.cores)

    def restart_s(self, setting: Setting) -> float:
        """Return the part of `predict` that goes on starting workers."""
        return 0.0 if setting.persistent_workers or self.items is None else self.start_s(setting)

    def predict(self, setting: Setting) -> float:
        """Return the seconds for an epoch, or for one item where the length is unknown."""
        batch_s, batches = self.batch_s(setting), self.batches(setting)
        if batches is None:
            return batch_s / self.size_at(setting)
        steady_s, first_wait_s = batches * batch_s, self.costs.opening_s
        loaded_s = first_wait_s  # a buffer's fill
        if not self.costs.buffered:
            first_wait_s, loaded_s = first_wait_s + self.load_s(setting), setting.round_size * batch_s
        wait_fraction = 1 - self.pipeline(setting).loop.seconds / batch_s
        lead = lead_s(first_wait_s, min(loaded_s, steady_s), wait_fraction)
        return self.restart_s(setting) + lead + steady_s

    def measured(self, setting: Setting, found: Metrics) -> float:
        """Return a trial's figure in the unit of `predict`."""
        if (batches := self.batches(setting)) is None:
            return found.batch_s / self.size_at(setting)
        restart_s = 0.0 if setting.persistent_workers else found.start_s
        return found.epoch_s or restart_s + found.lead_s + batches * found.batch_s
