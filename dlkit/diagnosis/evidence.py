"""What the checks share. Each measurement is made once, when a check first asks for it."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

from dlkit.caching.store import default_room
from dlkit.common.notes import Failure, Note
from dlkit.common.objects import caller_files
from dlkit.common.setting import Setting
from dlkit.diagnosis import batches, images, reads, remedies, stages
from dlkit.diagnosis.examining import Examined, Request, examine
from dlkit.diagnosis.finding import LISTED_GAIN, UNTRIED, Finding, Remedy
from dlkit.diagnosis.worker_report import WorkerReport, report_on_worker
from dlkit.lines.sources import notebook_cells
from dlkit.process.machine import usable_cores
from dlkit.rehearsal.judging import Harm, Objection, restarts
from dlkit.rehearsal.names import Change, Names
from dlkit.rehearsal.rehearsal import Offer, Rehearsal
from dlkit.study import probes
from dlkit.study.context import TrialContext
from dlkit.study.heat import LEAST_ROUNDS, Entrant, Heat
from dlkit.study.study import StoppedError, Study
from dlkit.study.trial import worth_saying
from dlkit.timing.metrics import Metrics
from dlkit.timing.pace import Work
from dlkit.timing.race import Ratio, is_clear, is_faster, race, ratio
from dlkit.timing.window import WindowLimits

T = TypeVar("T")

MOST_REMEDY_ROUNDS = 8
REMEDY_WINDOW_S, LONGEST_WINDOW_S, WINDOW_BATCHES = 0.6, 3.0, 6
LONGEST_EPOCH = 100_000
LISTED_SAMPLER = 0.1  # of the loading
FED = 0.3  # a loop that waits for less of its time than this shows the step's own


@dataclass(frozen=True)
class Proposal:
    """All the changes that keep the data and gain, as one loader."""

    offer: Offer | None = None
    speedup: Ratio = Ratio(1.0, 1.0, 1.0)  # noqa: RUF009
    steps: Sequence[str] = ()  # in a few words each
    terms: str = ""  # the epoch from which it pays, and its memory
    patch: str = ""


class Evidence:
    """The measurements of one diagnosis."""

    def __init__(self, study: Study, setting: Setting, names: Names) -> None:
        plan = study.plan
        self.study, self.setting, self.workload = study, setting, plan.workload
        self.names, self.rehearsal = names, Rehearsal(study, names, setting)
        # A bare dataset will be given workers sooner or later, so its faults with workers count too.
        bare = plan.workload.spec.is_bare and "num_workers" not in plan.axes
        self.with_workers = setting.replace(num_workers=2) if bare else setting
        trials = [study.measure(setting, repeat) for repeat in range(plan.repeats)]
        measured = sorted(
            (trial for trial in trials if trial.metrics), key=lambda t: t.row()["samples_per_s"]
        )
        usual = measured[len(measured) // 2] if measured else trials[0]
        if usual.metrics is None:
            self.stop_if_late()
            raise RuntimeError(f"This setting cannot be diagnosed ({usual.status}). {usual.note}")
        self.metrics: Metrics = usual.metrics
        self.caveats = worth_saying(usual.all_caveats, len(measured)) if usual.status == "ok" else []
        self.batch_size = setting.batch_size or max(1, round(self.metrics.samples / self.metrics.batches))
        batches = (self.metrics.epoch_samples or math.inf) / self.batch_size
        self.epoch_batches = math.ceil(min(batches, LONGEST_EPOCH))
        self.projected_costs = usual.sample_costs if usual.is_projected else None
        self.work: dict[str, Work] = {}
        self.findings: list[Finding] = []
        self.examined = Examined()
        self.proposal = Proposal()

    def time_stages(self) -> None:
        jobs, workload = [stages.time_loading], self.workload
        if self.setting.num_workers:
            jobs.append(stages.time_handover)
        if workload.step is not None or workload.device != "cpu":
            jobs.append(stages.time_replay)
        work: dict[str, Work] = {}
        for job in jobs:
            if isinstance(result := self._run(partial(job, self.setting)), Failure):
                raise RuntimeError(f"The stages could not be timed apart, without workers. {result}")
            work |= result
        if costs := self.projected_costs:  # the epoch is unlike the batches that were just timed
            work["fetch"] = Work(costs.mean_s, costs.mean_s * costs.cpu_share) * self.batch_size
        if workload.step is not None:
            # The few batches that were replayed may be unlike the rest. But a loop that waits for most of its
            # time slows its step, which free loading would not.
            step, waiting = work["step"], self.metrics.wait_fraction
            in_loop = max(0.0, self.metrics.batch_s * (1 - waiting) - work["transfer"].seconds)
            others_s = sum(each.seconds for each in work.values()) - step.seconds
            least = self.metrics.batch_s - others_s if waiting < FED else 0.0
            work["step"] = replace(step, seconds=min(max(step.seconds, least), in_loop))
        self.work = work

    def examine(self) -> None:
        """List the code of each stage that is the user's."""
        stage_s = {stage: self.seconds(stage) for stage in ("sampler", "fetch", "collate")}
        has_own_sampler = self.workload.spec.options.keys() & {"sampler", "batch_sampler"}
        if not has_own_sampler or stage_s["sampler"] < LISTED_SAMPLER * sum(stage_s.values()):
            del stage_s["sampler"]
        hidden_s = self.seconds("step") / 2
        request = Request(
            self.setting,
            self.batch_size,
            stage_s,
            notebook_cells(),
            caller_files(),
            default_room(),
            hidden_s,
        )
        self.examined = (
            self.optional("what the lines vary with", partial(examine, request))
            or self.optional("the lines", partial(examine, replace(request, probes=False)))
            or Examined()
        )
        self.caveats += self.examined.notes

    def stop_if_late(self) -> None:
        if time.monotonic() >= self.study.deadline:
            raise StoppedError

    def seconds(self, *names: str) -> float:
        """Return the work of some stages for one batch."""
        return sum(self.work[name].seconds for name in names if name in self.work)

    @property
    def headroom(self) -> float:
        """The speedup of an epoch if loading were free, and with it the start of any workers."""
        rest_s, batch_s = self.seconds("step", "transfer"), self.metrics.batch_s
        if self.metrics.epoch_s and self.epoch_batches < LONGEST_EPOCH:
            batch_s = max(batch_s, self.metrics.epoch_s / self.epoch_batches)
        return max(1.0, batch_s / rest_s) if rest_s else math.inf

    @property
    def waits(self) -> bool:
        """Whether faster loading could be worth a finding, beyond the plan so far."""
        return self.headroom >= LISTED_GAIN * self.proposal.speedup.value

    @property
    def sample_bytes(self) -> float:
        return self.contents.bytes / self.batch_size if self.contents else math.inf

    def optional(self, what: str, job: Callable[[TrialContext], T]) -> T | None:
        """Run a job that the diagnosis can do without, and say so if it fails."""
        if isinstance(result := self._run(job), Failure):
            self.caveats.append(Note("left_out", f"Left out {what}. {result}"))
            return None
        return result

    @cached_property
    def contents(self) -> batches.Contents | None:
        return self.optional("the look at a batch", partial(batches.look_at_batches, self.setting))

    @cached_property
    def decoding(self) -> images.Decoding | None:
        return self.optional("the check on images", partial(images.measure_decoding, self.setting))

    @cached_property
    def scan(self) -> reads.Scan | None:
        dearest_s = max(self.projected_costs.usual_s) if self.projected_costs else 0.0
        job = partial(reads.scan_samples, self.setting, dearest_s)
        return None if self.workload.is_stream else self.optional("slow samples", job)

    @cached_property
    def reports(self) -> list[WorkerReport]:
        """What each worker saw, at `with_workers`."""
        setting, survey = self.with_workers, self.study.guards.survey
        if not setting.num_workers:
            return []
        keys = [] if isinstance(survey, Failure) else survey.keys
        read = partial(report_on_worker, keys, self.workload.spec.replace(setting).is_batched)
        found = self.optional("the checks on workers", partial(probes.in_workers, setting, read))
        return found[0] if found else []

    def offer(self, change: Change) -> Offer | Objection:
        """Rehearse a remedy. An edit that was found may be too rare for the rehearsal to meet."""
        edits = any(each.check == "edits_its_data" for each in self.findings)
        if edits and restarts(self.setting) != restarts(change.setting):
            return Objection(
                Harm.CHANGES_AS_READ, "With it, the dataset's edits would add up. Mend those first."
            )
        found = self.rehearsal.offer(change)
        self.stop_if_late()
        return found

    def bound(self, saved: Mapping[str, float]) -> float:
        """Return the speedup if each of these stages lost this share of its work."""
        less = {name: work * (1 - min(1.0, saved.get(name, 0.0))) for name, work in self.work.items()}
        before, after = (
            stages.batch_s(work, self.setting.num_workers, usable_cores()) for work in (self.work, less)
        )
        bound = before / max(after, 1e-9)
        return bound if "step" in saved else min(bound, self.headroom)

    def gain_of(self, offer: Offer, *, later: bool = False) -> Ratio:
        adopt = partial(remedies.adopt_with_own_cache_full, offer) if later else offer.code.adopt
        setting = offer.change.setting
        if offer.change.as_tensors:  # that loader makes its own batches
            setting = Setting(batch_size=None, torch_threads=setting.torch_threads)
        return self.gain(Remedy(setting, adopt))

    def gain(self, remedy: Remedy) -> Ratio:
        """Measure a remedy in turns with the loader as it is. NaN means that it could not be tried."""
        study = self.study.changed(remedy.prepare) if remedy.prepare else self.study
        window_s = min(LONGEST_WINDOW_S, max(REMEDY_WINDOW_S, WINDOW_BATCHES * self.seconds("step")))
        heat = Heat(
            {"before": Entrant(self.study, self.setting), "after": Entrant(study, remedy.setting)},
            WindowLimits(min_s=window_s / 2, max_s=window_s, max_batches=study.plan.max_batches),
        )

        def undecided() -> list[str]:
            failed = any(not trial.metrics for name in heat.entrants for trial in heat.trials(name))
            if failed or is_clear(heat.laps("before"), heat.laps("after"), LISTED_GAIN):
                return []
            return list(heat.entrants)

        least = max(LEAST_ROUNDS, study.plan.repeats)
        race(
            heat.entrants,
            lambda name: heat.add_trial(name).metrics is not None,
            undecided,
            least=least,
            most=max(least, MOST_REMEDY_ROUNDS),
        )
        before, after = heat.laps("before"), heat.laps("after")
        if not (before and after):
            self.stop_if_late()
            return UNTRIED
        bias = math.hypot(heat.bias("before"), heat.bias("after"))
        gain = ratio(before, after, bias=bias)
        if is_faster(before, after, bias):
            return gain
        return Ratio(min(gain.value, 1.0), min(gain.low, 1.0), gain.high)

    def _run(self, job: Callable[[TrialContext], T]) -> T | Failure:
        result = self.study.run(job)
        if isinstance(result, Failure) and result.status == "error" and self.setting.num_workers:
            result = self.study.run(partial(stages.as_a_worker, job))
        if isinstance(result, Failure):
            self.stop_if_late()
        return result
