"""From a run, whole or interrupted, to the figures and caveats that the advice rests on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import geometric_mean, median

from dlkit.common.notes import NON_BLOCKING, PARTIAL, Failure, Note, per_rank
from dlkit.common.progress import in_notebook
from dlkit.common.setting import AXES, Setting
from dlkit.common.words import number, plural
from dlkit.process import machine
from dlkit.rehearsal.judging import Harm
from dlkit.rehearsal.rehearsal import Offer
from dlkit.study.trial import worth_saying
from dlkit.timing.pace import Work
from dlkit.timing.race import Ratio, trimmed
from dlkit.tuning.decision import Decision
from dlkit.tuning.planner import Planner
from dlkit.tuning.run import TuningRun

STILL_IMPROVING = 1.1


@dataclass(frozen=True)
class Side:
    """A setting with its seconds an epoch (or a sample) and its memory."""

    setting: Setting
    seconds: float = math.nan
    memory_mb: float = math.nan


@dataclass(frozen=True)
class Conclusion:
    """All that the advice rests on."""

    decision: Decision
    before: Side
    after: Side
    caveats: tuple[Note, ...]
    partial: bool
    per_epoch: bool = False
    offer: Offer | None = None  # the loader that passed, unless it is the user's own as it stands
    wait_fraction: float = 0.0  # at the advised setting, if no other setting promises more


def conclude(run: TuningRun) -> Conclusion:
    """Sum a run up. It raises only if the run was not stopped and every trial in it failed."""
    contest, plan = run.contest, run.study.plan
    planner = contest.planner if contest else None
    choice = contest.decision(planner) if contest and planner else None
    laps = contest.laps(planner) if contest and planner else {}
    times = {setting: [lap.seconds for lap in own] for setting, own in laps.items()}
    if planner and run.unconfirmed:
        times = {setting: [planner.belief(setting)] for setting in (run.own, run.unconfirmed)}
        gain = Ratio(planner.belief(run.own) / planner.belief(run.unconfirmed))
        choice = Decision(run.unconfirmed, "faster" if gain.value > 1 else "asked", gain)
    if planner is None or choice is None:
        return _unmeasured(run)
    if bad := next((trial for trial in run.trials if trial.has("bad_data")), None):
        return _keeping(run, Note("fix_first", str(bad.failure)))

    choice = _with_full_caches(run, planner, choice, times)
    trials = [trial for trial in run.trials if trial.setting in (run.own, choice.setting)]
    notes = {caveat.code: caveat for trial in trials if trial.status == "ok" for caveat in trial.all_caveats}
    if any(trial.is_projected for trial in trials) or all(trial.setting != run.own for trial in trials):
        # Rounds do not show the error of the probe or of the model.
        rival = choice.rival and Ratio(choice.rival.value)
        choice = replace(choice, speedup=Ratio(choice.speedup.value), rival=rival)
    rounds = len(times[choice.setting])
    said = worth_saying(notes.values(), rounds)
    if run.unconfirmed and isinstance(verdict := run.study.guards.verdict(run.unconfirmed), Note):
        said.append(verdict)

    own, advised = run.as_advised(run.own), run.as_advised(choice.setting)
    offer = run.offers.get(choice.setting)
    if offer and choice.setting == run.own and offer.change.reseeds is None:
        offer = None
    left = {Harm.FROZEN} if advised.persistent_workers else set()
    if advised.num_workers > 1 and not (offer and offer.change.reseeds is not None):
        left.add(Harm.SAME_DRAWS)
    if offer and offer.change.by_value:  # its mend says so
        said = [each for each in said if each.code != "not_sent"]
    already = "That is so in your loader already; `dlkit.diagnose` has the remedy."
    faults = [Note("own_fault", str(each), already) for each in run.own_faults if each.code in left]
    changes = _what_changes(own, advised, cache=run.has_cache, stream=plan.workload.is_stream)
    after_s = _seconds(run, planner, choice.setting, times[choice.setting])
    doubts = tuple(_doubts(run, planner, choice.setting))
    waits = [t.metrics.wait_fraction for t in trials if t.metrics and t.setting == choice.setting]
    partial = not run.finished or (run.is_starved and choice.setting == run.own)
    exhausted = not partial and not any(
        each.code in ("still_improving", "rival_cut_short") for each in doubts
    )
    return Conclusion(
        replace(choice, setting=advised),
        before=Side(own, after_s * choice.speedup.value, _memory_mb(run, run.own)),
        after=Side(advised, after_s, _memory_mb(run, choice.setting)),
        caveats=(*faults, *(offer.notes if offer else ()), *doubts, *changes, *said),
        partial=partial,
        per_epoch=planner.model.items is not None,
        offer=offer,
        wait_fraction=median(waits) if waits and exhausted else 0.0,
    )


def _unmeasured(run: TuningRun) -> Conclusion:
    if not run.finished:
        return _keeping(run, PARTIAL, partial=True)
    if not run.trials:
        text = "No trial finished within budget_s, so this is a partial answer."
        return _keeping(run, Note("no_time", text, "Raise it."), partial=True)
    if not run.withheld:
        raise RuntimeError(f"No setting could be measured. {run.trials[0].note}")
    setting, why = next(iter(run.withheld.items()))
    return _keeping(run, _own_failed(run.trials[0].failure), _withheld(setting.workers_in_words, why))


def _keeping(run: TuningRun, *why: Note, partial: bool = False) -> Conclusion:
    side = Side(run.study.plan.own.replace())
    return Conclusion(Decision(side.setting, "keep", Ratio(1.0)), side, side, why, partial)


def _own_failed(failure: Failure | None) -> Note:
    return Note("own_failed", f"Your own setting failed. {failure}")


def _withheld(what: str, why: Note) -> Note:
    return Note("withheld", f"Withheld: {what}. {why}")


def _with_full_caches(
    run: TuningRun, planner: Planner, choice: Decision, times: dict[Setting, list[float]]
) -> Decision:
    """Decide again on the epochs after the first, if the user's setting keeps a cache that was cold."""
    if not run.has_cache or choice.setting == run.own or run.own not in times:
        return choice
    own_s, new_s = (_seconds(run, planner, each, times[each]) for each in (run.own, choice.setting))
    if own_s >= min(times[run.own]):
        return choice
    if own_s <= new_s and run.contest and run.contest.may_keep:
        return Decision(run.own, "keep", Ratio(1.0))
    return Decision(choice.setting, "faster" if own_s > new_s else "asked", Ratio(own_s / new_s))


def _seconds(run: TuningRun, planner: Planner, setting: Setting, times: list[float]) -> float:
    """Return the seconds for an epoch after the first, or for a sample."""
    own = [trial for trial in run.trials if trial.setting == setting and trial.metrics]
    if planner.model.items is None and own:
        return 1 / geometric_mean(trial.metrics.samples_per_s for trial in own if trial.metrics)
    kept = not setting.num_workers or setting.persistent_workers
    if run.probe and run.probe.cached and kept and own and (trace := own[0].trace) and trace.window:
        step = Work(median(trace.steps(trace.window)))  # the trials ended before the cache was full
        return replace(planner.model, costs=run.probe.cached, steps={1: step}, floor_s=0).predict(setting)
    return geometric_mean(trimmed(times))


def _memory_mb(run: TuningRun, setting: Setting) -> float:
    return median(
        [t.cost.memory_mb for t in run.trials if t.setting == setting and t.cost.memory_mb] or [math.nan]
    )


def _doubts(run: TuningRun, planner: Planner, chosen: Setting) -> Iterator[Note]:
    """Say what was assumed, and what cut the search short."""
    plan = run.study.plan
    if not run.finished:
        yield PARTIAL
    elif run.is_starved and chosen == run.own:
        yield Note("no_time", "No other setting got a trial within budget_s.", "Raise it.")
    if plan.workload.spec.is_bare and "batch_size" not in plan.axes and chosen.batch_size:
        yield Note(
            "assumed_batch",
            f"No batch size was given, so batch_size={chosen.batch_size} was assumed.",
            "Pass yours, or your DataLoader.",
        )
    if plan.remade and chosen.num_workers:
        yield Note(
            "remade",
            "Your loop makes a new loader for each epoch, so workers cannot persist.",
            "To try that, make it once.",
        )
    if plan.workload.ranks > 1:
        yield per_rank(plan.workload.ranks)
    if plan.pin_warning:
        yield Note("pinning", plan.pin_warning, "It is kept as you have it." if plan.own.pin_memory else "")
    if own_failure := next((t.failure for t in run.trials if t.setting == run.own and t.failure), None):
        yield _own_failed(own_failure)
    if run.unconfirmed:
        yield Note(
            "unconfirmed",
            "These figures are predicted from single samples, as no trial of this setting fitted within "
            "budget_s.",
            "Raise it to confirm them.",
        )
    elif run.finished and all(trial.setting != run.own for trial in run.trials):
        yield Note(
            "own_predicted",
            "Your own setting was too slow for a trial within budget_s, so its time is predicted.",
        )
    if plan.max_batches and any(t.has("no_window") for t in run.trials if t.setting != chosen):
        yield Note(
            "rival_cut_short",
            "max_batches ended some trials in their warm-up, so a gain may be missed.",
            "Raise it.",
        )
    failed = [trial for trial in run.trials if trial.failure and trial.setting != run.own]
    if failed and (first := min(failed, key=lambda trial: trial.setting.num_workers)).failure:
        differing = (n for n in ("num_workers", *AXES) if getattr(first.setting, n) != getattr(chosen, n))
        name = next(differing, "num_workers")
        yield Note("left_out", f"Left out {name}={getattr(first.setting, name)!r}. {first.failure}")

    first_of_each_kind = {why.code: (setting, why) for setting, why in reversed(run.withheld.items())}
    for setting, why in first_of_each_kind.values():
        gain = planner.belief(chosen) / planner.belief(setting)
        faster = f", which may be {number(gain)} times as fast again" if gain > STILL_IMPROVING else ""
        yield _withheld(setting.workers_in_words + faster, why)

    if larger := planner.cheapest_fast({setting: planner.belief(setting) for setting in run.too_large}):
        gain = planner.belief(chosen) / planner.belief(larger)
        if gain > STILL_IMPROVING and not (failed or run.withheld):
            yield Note(
                "no_room",
                f"num_workers={larger.num_workers} may be {number(gain)} times as fast again, but would "
                "take too much memory, shared memory (docker run --shm-size) or open files (ulimit -n).",
            )

    # An untried candidate may be faster, or one beyond the most workers that may be advised.
    untried = [seconds for setting, seconds in planner.beliefs.items() if setting not in planner.measured]
    most = max((setting.num_workers for setting in planner.beliefs), default=0)
    if (
        chosen.num_workers == most > 0
        and "num_workers" in run.free
        and not (failed or run.too_large or run.has_cache or run.withheld)
    ):
        untried.append(planner.belief(chosen.replace(num_workers=2 * most)))
    lowest = min([planner.belief(chosen), *planner.measured.values()])
    if run.finished and (gain := lowest / min(untried, default=math.inf)) > STILL_IMPROVING:
        yield Note(
            "still_improving",
            f"Still improving: a setting that was not tried may be {number(gain)} times as fast again.",
            "Raise budget_s, or pass a list of higher num_workers.",
        )


def now_persistent() -> Note:
    kept = "Persistent workers keep the dataset as it was when they started"
    changed = "change the dataset or a global that it reads"
    if in_notebook():
        return Note(
            "persistent",
            f"{kept}, and an interrupt ends them.",
            f"Build the loader again after you interrupt, or {changed}.",
        )
    return Note("persistent", f"{kept}.", f"Build the loader again after you {changed}.")


def _what_changes(own: Setting, advised: Setting, *, cache: bool, stream: bool) -> Iterator[Note]:
    """Say what pasting a setting would change besides its speed."""
    workers = advised.num_workers
    if advised.persistent_workers and not own.persistent_workers:
        yield now_persistent()
    if cache and workers:
        yield Note(
            "cache_copied",
            "The dataset keeps a cache, and each worker fills a copy of its own that is lost after every "
            "epoch.",
        )
    elif cache:
        yield Note(
            "cache_kept",
            "The dataset keeps a cache, so epochs after the first are faster. Each worker would have to "
            "fill a copy of its own, and lose it on restarting, so none is advised.",
        )
    if stream and advised.round_size != own.round_size:
        yield Note("stream_reordered", "A stream's order and batches depend on the number of workers.")
    changed = [name for name in ("batch_size", "in_order") if getattr(advised, name) != getattr(own, name)]
    if changed and (changed != ["in_order"] or not advised.in_order):
        yield Note(
            "changes_training", f"Changing {' and '.join(changed)} changes training, and not only its speed."
        )
    if advised.pin_memory:
        yield NON_BLOCKING
    if workers > (cores := machine.usable_cores()) and workers != own.num_workers:
        yield Note(
            "many_workers",
            f"torch will warn that {workers} workers are more than the {plural(cores, 'core')} here. "
            "That is fine: they take turns while others wait, and the figures allow for it.",
        )
