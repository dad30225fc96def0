"""Finding where a batch's time goes, and what else is wrong."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from dlkit.common.caveats import Caution, Caveat
from dlkit.common.failures import Failure
from dlkit.common.progress import progress_bar
from dlkit.common.setting import Setting
from dlkit.diagnosis import findings, profiling, stages
from dlkit.diagnosis.findings import Finding
from dlkit.diagnosis.result import Diagnosis, stage_table
from dlkit.diagnosis.worker_report import WorkerReport, report_on_worker
from dlkit.process.machine import usable_cores
from dlkit.study import probes
from dlkit.study.context import TrialContext
from dlkit.study.study import Study, open_study
from dlkit.study.sweep import plan_for
from dlkit.timing.metrics import Metrics, metrics
from dlkit.timing.pace import Work
from dlkit.timing.window import WindowLimits
from dlkit.tuning import in_memory
from dlkit.tuning.advice import tensor_loader_code
from dlkit.tuning.snippet import Names

T = TypeVar("T")

QUICK = WindowLimits(min_s=0.3, max_s=0.5)


def diagnose(
    data: Any, *, step: Callable[[Any], object] | float | None = None, **sweep_arguments: Any
) -> Diagnosis:
    """Say where a batch's time goes at one setting, which functions cost most, and what else is wrong.

    Arguments are `sweep`'s, each with a single value. A setting that fails raises a RuntimeError saying why.
    An interrupt returns what is known so far, marked as partial.
    """
    progress = sweep_arguments.pop("progress", True)
    checked = plan_for(data, step=step, **sweep_arguments)
    for name, values in checked.axes.items():
        if len(values) > 1:
            raise ValueError(
                f"{name}={values} is an axis, but diagnose looks at one setting; pass one value."
            )
    setting = checked.base.replace()
    # A bare dataset will be given workers sooner or later, so its faults with workers count too.
    bare = checked.workload.template is None and "num_workers" not in checked.axes
    bar = progress_bar(total=3, desc="diagnose", bar_format="{l_bar}{bar}| {n}/{total}", disable=not progress)
    measurements: _Measurements | None = None
    work: dict[str, Work] = {}
    hotspots: list[profiling.Hotspot] = []
    reports: list[WorkerReport] = []
    found: list[Finding] = []
    unfinished = [Caution.PARTIAL()]
    with bar, open_study(checked) as study:
        measurements = _Measurements(study, setting, setting.replace(num_workers=2) if bare else setting)
        work = measurements.time_stages()
        bar.update()
        hotspots = measurements.optional("the profile", partial(profiling.profile, setting)) or []
        bar.update()
        reports = measurements.watch_workers()
        found.extend(measurements.findings(reports, Names(data, checked.workload).dataset))
        study.raise_if_stopped()
        unfinished.clear()
        bar.update()
    active = min(setting.num_workers, sum(report.delivered for report in reports) or setting.num_workers)
    table = stage_table(work, active, usable_cores())
    if measurements is None:
        return Diagnosis(table, [], [], setting, None, unfinished)
    return Diagnosis(table, hotspots, found, setting, measurements.metrics, unfinished + measurements.caveats)


class _Measurements:
    """The jobs of one diagnosis."""

    def __init__(self, study: Study, setting: Setting, with_workers: Setting) -> None:
        self._study, self._setting, self._with_workers = study, setting, with_workers
        self._workload = study.plan.workload
        self.caveats: list[Caveat] = []
        trial = study.measure(setting)
        if trial.metrics is None:
            raise RuntimeError(f"This setting cannot be diagnosed ({trial.status}). {trial.note}")
        self.metrics: Metrics = trial.metrics
        self.caveats += trial.all_caveats if trial.status == "ok" else ()

    def time_stages(self) -> dict[str, Work]:
        jobs = [stages.time_loading]
        jobs += [stages.time_handover] if self._setting.num_workers else []
        jobs += (
            [stages.time_replay] if self._workload.step is not None or self._workload.device != "cpu" else []
        )
        work: dict[str, Work] = {}
        for job in jobs:
            if isinstance(result := self._run(partial(job, self._setting)), Failure):
                raise RuntimeError(f"The stages could not be timed apart, without workers. {result}")
            work |= result
        if "step" in work and self._workload.device == "cpu":  # alone, it cannot be slower than in the loop
            in_loop = self.metrics.batch_s * (1 - self.metrics.wait_fraction)
            work["step"].seconds = min(work["step"].seconds, in_loop)
        return work

    def optional(self, what: str, job: Callable[[TrialContext], T]) -> T | None:
        """Run a job that the diagnosis can do without, and say so if it fails."""
        if isinstance(result := self._run(job), Failure):
            self.caveats.append(Caution.LEFT_OUT(what=what, why=result))
            return None
        return result

    def watch_workers(self) -> list[WorkerReport]:
        setting, survey = self._with_workers, self._study.guards.survey
        if not setting.num_workers:
            return []
        read = partial(
            report_on_worker,
            [] if isinstance(survey, Failure) else survey.keys,
            self._workload.is_batched(setting),
        )
        found = self.optional("the checks on workers", partial(probes.in_workers, setting, read))
        return found[0] if found else []

    def findings(self, reports: list[WorkerReport], dataset: str) -> Iterator[Finding]:
        setting, stream = self._setting, self._workload.is_stream
        yield from findings.wrong_data(self._study.guards.verdict(self._with_workers), stream=stream)
        if reports:
            yield from findings.same_augmentations(reports)
            yield from findings.memory_growth(reports)
        if reports and setting.num_workers:
            samples = None if stream else self.metrics.epoch_samples
            batches = samples and round(samples * self.metrics.batches / self.metrics.samples)
            yield from findings.idle_workers(reports, int(batches) if batches else None)
        own_reports = reports if setting.num_workers else []
        yield from findings.oversubscribed(
            setting, own_reports, usable_cores(), self._gain_from_fewer_threads()
        )
        if not stream and (scan := self.optional("slow samples", partial(profiling.scan_samples, setting))):
            yield from findings.slow_samples(scan)
        source = self._study.guards.probe(partial(in_memory.find_source, setting))
        if source is not None and not isinstance(source, Failure):
            job = partial(in_memory.time_tensor_loader, source, setting, QUICK)
            if fast := self.optional("TensorDataLoader", job):
                call = ", ".join(tensor_loader_code(source, setting, dataset))
                yield from findings.in_memory(metrics(fast).samples_per_s / self.metrics.samples_per_s, call)

    def _run(self, job: Callable[[TrialContext], T]) -> T | Failure:
        result = self._study.run(job)
        if isinstance(result, Failure) and result.status == "error" and self._setting.num_workers:
            return self._study.run(partial(stages.as_a_worker, job))
        return result

    def _gain_from_fewer_threads(self) -> float:
        """Return the least speedup over two pairs of trials, so that noise alone does not make a finding."""
        fewer = replace(self._setting, torch_threads=findings.spare_cores(self._setting, usable_cores()))
        if not callable(self._workload.step) or fewer.torch_threads >= self._setting.torch_threads:
            return 1.0
        gains: list[float] = []
        before: Metrics | None = self.metrics
        while len(gains) < 2 and min(gains, default=findings.THREAD_GAIN) >= findings.THREAD_GAIN:
            before = self._study.measure(self._setting, limits=QUICK).metrics if gains else before
            after = self._study.measure(fewer, limits=QUICK).metrics
            gains.append(after.samples_per_s / before.samples_per_s if before and after else 1.0)
        return min(gains)
