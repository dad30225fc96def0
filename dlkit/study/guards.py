"""Checks on a setting besides its timing: whether its batches fit in memory, and its data is right."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

from dlkit.checks import readings
from dlkit.checks.verdicts import Verdict, judge_samples, judge_stream, unchecked
from dlkit.common.notes import Failure, Note
from dlkit.common.setting import Setting
from dlkit.common.words import lower_first, plural, size
from dlkit.process import faults, machine
from dlkit.process.runner import Runner
from dlkit.study import probes
from dlkit.study.context import TrialContext
from dlkit.study.plan import Plan
from dlkit.study.probes import Survey

T = TypeVar("T")

PROBE_S = 3.0
IN_USE = 2  # batches besides the queue: one in the step, and one being built
MOST_CHECKED = 16  # workers, for a map-style dataset


class Guards:
    """Runs each probe at most once, when a setting first needs it."""

    def __init__(self, plan: Plan, runner: Runner[TrialContext]) -> None:
        self._plan, self._runner = plan, runner
        self._verdicts: dict[tuple[str | None, int], Verdict] = {}
        self.slack_s = 0.0  # allowed to a probe on top of PROBE_S, for data that is slow to start
        # If set, a map-style dataset is checked with a setting's forked workers, and at least this many.
        self.likely_workers: int | None = None

    @cached_property
    def survey(self) -> Survey | Failure:
        """The data as zero workers see it."""
        if self._runner.isolation == "none":  # a probe would open the kernel's handles and use up its streams
            return Failure("no_isolation", "isolation='none' has no process to spare.", status="skipped")
        return self._survey()

    def memory_shortfall(self, setting: Setting) -> Failure | None:
        """Say why all ranks' batches in flight at this setting cannot fit in memory, if they cannot."""
        if isinstance(survey := self.survey, Failure):
            return None
        shared, total = survey.batch_bytes(setting.batch_size)
        epoch = math.ceil(survey.length / (setting.batch_size or 1)) if survey.length else math.inf
        queued = int(min(setting.backlog, epoch))
        for kind, count, each, free, remedy in (
            ("shared memory", queued, shared, machine.free_shared_memory(), faults.LESS_SHARED_MEMORY),
            ("RAM", int(min(queued + IN_USE, epoch)), total, machine.free_memory(), faults.LESS_MEMORY),
        ):
            if free is not None and (batches := count * self._plan.workload.ranks) * each > free:
                text = (
                    f"Needs {size(batches * each)} of {kind} for {plural(batches, 'batch')} of {size(each)} "
                    f"in flight, and {size(free)} is free."
                )
                return Failure("no_memory", text, remedy, status="skipped")
        return None

    def verdict(self, setting: Setting) -> Verdict:
        """Say whether this setting's workers deliver what zero workers do."""
        workers, stream = setting.num_workers, self._plan.workload.is_stream
        if not workers or (stream and workers == 1):
            return None
        count = workers if stream else 2
        if not stream and self.likely_workers is not None and setting.multiprocessing_context == "fork":
            count = max(2, min(workers, MOST_CHECKED))
            # These workers are among any greater number, so a pass with more holds for them.
            more = max([min(self.likely_workers, MOST_CHECKED), *(n for _, n in self._verdicts)])
            if more > count and not isinstance(passed := self._at(setting, more), Failure):
                return passed
        verdict = self._at(setting, count)
        return verdict if workers > 1 or (verdict and verdict.code == "in_any_worker") else None

    def is_bad_data(self, setting: Setting, failure: Failure) -> bool:
        """Say whether a trial failed on one part of the data while others load, which no setting avoids."""
        if not _may_be_the_data(failure):
            return False
        readable = isinstance(self.survey, Survey) and any(self.survey.reading.passes)
        if _is_crash(failure) and not setting.num_workers:
            return readable and not failure.stepping
        if readable and failure.keys and (failure.code == "sample" or _is_crash(failure)):
            again = self.probe(partial(probes.fetch_alone, failure.owner, failure.keys))
            if again is True or (isinstance(again, Failure) and again.status != "timeout"):
                return isinstance(again, Failure) and _may_be_the_data(again)
        return bool(failure.batches)

    def probe(self, job: Callable[[TrialContext], T], seconds: float = 0) -> T | Failure:
        """Run a job that must end soon after `seconds`."""
        stall_s = max(1.5, min(self._plan.stall_s, PROBE_S)) + self.slack_s + seconds
        return self._runner.run(job, stall_s=stall_s, metered=False).result

    def allow_for(self, start_up_s: float) -> None:
        """Give probes the time that a trial needed to start, and repeat a survey that lacked it."""
        if 2 * start_up_s > max(self.slack_s, PROBE_S / 2):
            self.slack_s = 2 * start_up_s
            if isinstance(self.survey, Failure) and self.survey.status == "timeout":
                del self.survey
                vars(self).pop("_second_survey", None)
                self._verdicts.clear()

    def _survey(self) -> Survey | Failure:
        batch_size = self._plan.axes.get("batch_size", [self._plan.base.batch_size])[0]
        return self.probe(partial(probes.survey, self._plan.base.replace(batch_size=batch_size)))

    @cached_property
    def _second_survey(self) -> Survey | Failure:
        return self._survey()

    def _at(self, setting: Setting, workers: int) -> Verdict:
        key = setting.multiprocessing_context, workers
        if key not in self._verdicts:
            self._verdicts[key] = self._judge(setting.replace(num_workers=workers))
        return self._verdicts[key]

    def _judge(self, setting: Setting) -> Verdict:
        stream = self._plan.workload.is_stream
        if isinstance(one := self.survey, Failure):
            return _not_read(one, workers=False)
        if isinstance(two := self._second_survey if stream else one, Failure):
            return _not_read(two, workers=False)
        batched = self._plan.workload.spec.replace(setting).is_batched
        read: Any = readings.read_stream if stream else partial(readings.read_keys, one.keys, batched)
        if isinstance(found := self.probe(partial(probes.in_workers, setting, read)), Failure):
            return _not_read(found, workers=True)
        in_workers, shared_file = found
        if stream:
            return judge_stream(one.reading, two.reading, in_workers, shared_file=shared_file)
        if not one.keys:
            return unchecked("no sample could be read without workers")
        return judge_samples(one.reading, in_workers, shared_file=shared_file)


def _is_crash(failure: Failure) -> bool:
    """SIGKILL and SIGBUS do not count, as they mean that a setting took too much memory."""
    return failure.code.startswith(("exited", "SIG")) and failure.code not in ("SIGKILL", "SIGBUS")


def _may_be_the_data(failure: Failure) -> bool:
    in_own_code = failure.code == "raised" and failure.place is not None
    return in_own_code or failure.code in ("sample", "collation") or _is_crash(failure)


def _not_read(failure: Failure, *, workers: bool) -> Note:
    why = lower_first(failure.text.removesuffix("."))
    if failure.status != "skipped":
        how = "took too long" if failure.status == "timeout" else "failed"
        why = f"reading a few samples {'in' if workers else 'without'} workers {how}"
    return replace(unchecked(why), code="unfinished_check")
