"""A made-up machine on which `tune`'s contest runs in no time."""

import math
import random
from dataclasses import dataclass, field, replace
from functools import cache

from dlkit.common.setting import Setting
from dlkit.timing.costs import SampleCosts
from dlkit.timing.metrics import Metrics
from dlkit.timing.pace import Work
from dlkit.tuning.choices import default_choices
from dlkit.tuning.contest import Contest
from dlkit.tuning.model import Model
from dlkit.tuning.planner import Tried

SIZE, BATCHES = 32, 1000
ALONE = Setting(SIZE, multiprocessing_context="fork", torch_threads=2)


@cache
def candidates(base, cores, stepping, given):
    choices = default_choices(base, cores, pinning=False, stepping=stepping)
    return base.grid(choices | {name: list(values) for name, values in given})


@dataclass
class Machine:
    """The truth. The model is told only `load_s`, `step_s`, `on_cpu` and `start_s`."""

    load_s: float
    step_s: dict  # by torch threads
    cores: int = 2
    on_cpu: bool = False
    start_s: float = 0.01
    most_readers: float = math.inf
    handover_s: float = 0.0
    slower_in_workers: float = 1.0
    works: object = lambda setting: True
    admits: object = lambda setting: True
    noise: float = 0.0
    bad_luck: dict = field(default_factory=dict)  # times as long, for the first trial of so many workers
    chance: random.Random = field(default_factory=lambda: random.Random(0))

    def batch_s(self, setting):
        workers, step_s = setting.num_workers, self.step_s[setting.torch_threads]
        if not workers:
            return step_s + self.load_s
        load_s = self.load_s * self.slower_in_workers
        cpu_s = (load_s + step_s * setting.torch_threads) / self.cores * self.on_cpu
        return max(step_s + self.handover_s, load_s / min(workers, self.most_readers), cpu_s)

    def epoch_s(self, setting):
        restarts = setting.num_workers and not setting.persistent_workers
        return BATCHES * self.batch_s(setting) + self.start_s * restarts

    def tune(self, workers=0, budget_s=25, **given):
        """Return the decision and the contest."""
        base, left = replace(ALONE, num_workers=workers), [budget_s]

        def measure(setting, most_batches):
            luck, batch_s = self.chance.lognormvariate(0, self.noise), self.batch_s(setting)
            luck *= self.bad_luck.pop(setting.num_workers, 1)
            total_s = max(0.5, 2 * setting.round_size * batch_s)
            left[0] -= total_s + 0.1
            if left[0] < 0:
                return None
            found = Metrics(
                samples_per_s=SIZE / batch_s / luck,
                batch_s=batch_s * luck,
                first_batch_s=0,
                epoch_s=self.epoch_s(setting) * luck,
                samples=SIZE,
                batches=1,
                total_s=total_s,
                wait_p95_s=0,
                wait_fraction=1 - self.step_s[setting.torch_threads] / batch_s,
                epoch_samples=SIZE * BATCHES,
                start_s=self.start_s * bool(setting.num_workers),
                lead_s=0,
                error=0,
                caveat=None,
            )
            busy = min(self.cores, setting.round_size) * self.on_cpu
            return Tried(setting, found if self.works(setting) else None, busy, self.noise)

        steps = {threads: Work(s, s * threads * self.on_cpu) for threads, s in self.step_s.items()}
        costs = SampleCosts((self.load_s / SIZE,), cpu_share=float(self.on_cpu))
        model = Model(costs, steps, self.cores, SIZE, items=SIZE * BATCHES, starts={2: self.start_s})
        settings = candidates(base, self.cores, len(steps) > 1, tuple(given.items()))
        contest = Contest(model, base.replace(), settings, measure, lambda: left[0], admits=self.admits)
        contest.run()
        return contest.decision(contest.planner), contest
