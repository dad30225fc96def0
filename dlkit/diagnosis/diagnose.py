"""Finding where a batch's time goes, and why."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from dlkit.common.notes import PARTIAL, Note
from dlkit.common.progress import progress_bar
from dlkit.diagnosis import causes, costliest, faults, planning, waste
from dlkit.diagnosis.card import Found
from dlkit.diagnosis.evidence import Evidence
from dlkit.diagnosis.finding import LISTED_BOUND, LISTED_GAIN, UNTRIED, Finding
from dlkit.diagnosis.result import Diagnosis
from dlkit.diagnosis.stages import stage_times
from dlkit.process.machine import usable_cores
from dlkit.rehearsal.judging import Objection
from dlkit.rehearsal.names import Names
from dlkit.study.study import open_study
from dlkit.study.sweep import plan_for

Check = Callable[[Evidence], Iterator[Finding]]

# Each check, and whether it matters only to a loop that waits for data. The plan takes up the remedies that
# come before it, and comes early so that a short budget reaches it.
CHECKS: dict[Check, bool] = {
    faults.wrong_data: False,
    faults.edits_its_data: False,
    causes.in_memory: True,
    causes.hidden_batched_fetch: True,
    waste.oversized_storage: True,
    faults.lost_cache: True,
    planning.plan: True,
    faults.lost_in_workers: False,
    faults.memory_growth: False,
    faults.idle_workers: True,
    faults.oversubscribed_threads: False,
    waste.padding: False,
    waste.small_tensors: True,
    causes.oversized_images: True,
    causes.random_access: True,
    causes.slow_samples: False,
}
OUT_OF_TIME = Note("partial", "budget_s ran out, so this is a partial answer.", "Raise it.")


def diagnose(
    data: Any, *, step: Callable[[Any], object] | float | None = None, **sweep_arguments: Any
) -> Diagnosis:
    """List your loading code with its times, and make one plan with a measured gain.

    Arguments are `sweep`'s, each with a single value. A setting that fails raises a RuntimeError saying why.
    An interrupt, or the end of `budget_s`, returns what is known so far, marked as partial.
    """
    progress = sweep_arguments.pop("progress", True)
    if (ranks := sweep_arguments.pop("ranks", None)) not in (None, 1):
        raise ValueError(f"ranks={ranks} does not apply to diagnose, which looks at one rank; leave it out.")
    plan = plan_for(data, step=step, ranks=1, **sweep_arguments)
    for name, values in plan.axes.items():
        if len(values) > 1:
            raise ValueError(
                f"{name}={values} is an axis, but diagnose looks at one setting; pass one value."
            )
    setting, names = plan.base.replace(), Names(data, plan.workload)
    bar = progress_bar(
        total=2 + len(CHECKS), desc="diagnose", bar_format="{l_bar}{bar}|", disable=not progress
    )
    seen: Evidence | None = None
    active, unfinished = setting.num_workers, [PARTIAL]
    with bar, open_study(plan) as study:
        seen = Evidence(study, setting, names)
        bar.update()
        seen.time_stages()
        seen.examine()
        bar.update()
        for check, only_if_waiting in CHECKS.items():
            if seen.waits or not only_if_waiting:
                for finding in check(seen):
                    seen.findings += _weighed(finding, seen)
            seen.stop_if_late()
            bar.update()
        active = min(active, sum(report.delivered for report in seen.reports) or active)
        study.raise_if_stopped()
        unfinished.clear()
    if unfinished and time.monotonic() >= study.deadline:
        unfinished = [OUT_OF_TIME]
    stages = stage_times(seen.work if seen else {}, active, usable_cores())
    if seen is None:
        return Diagnosis(Found(stages, setting, caveats=unfinished), names)
    planning.take_best_remedy(seen)
    found = Found(
        stages,
        setting,
        seen.metrics,
        seen.headroom if seen.seconds("step") else math.inf,
        seen.examined,
        [*seen.findings, *costliest.costly_lines(seen, stages)],
        seen.proposal,
        unfinished + seen.caveats,
        plan.loop_share,
    )
    return Diagnosis(found, names)


def _weighed(finding: Finding, seen: Evidence) -> Iterator[Finding]:
    """Rehearse a cause's remedy, and give it its measured gain or else its bound. A small one is dropped."""
    if finding.in_plan or not (finding.change or finding.trial or finding.saves):
        yield finding
        return
    advice, speedup = finding.advice, UNTRIED
    offer = seen.offer(finding.change) if finding.change else None
    if isinstance(offer, Objection):
        advice, offer = f'The usual remedy is withheld: "{advice}" {offer}', None
    elif offer:
        speedup = seen.gain_of(offer, later=finding.later)
    elif finding.trial:
        speedup = seen.gain(finding.trial)
    gain, bound = speedup.value, seen.bound(finding.saves) if finding.saves else math.nan
    if gain >= LISTED_GAIN or finding.is_fault or (math.isnan(gain) and bound >= LISTED_BOUND):
        yield replace(
            finding,
            advice=advice,
            offer=offer if gain > 1 else None,
            trial=None,
            speedup=speedup,
            bound=bound,
            loop_share=None if finding.later else seen.study.plan.loop_share,
        )
