"""Every changed loader passes through here before it is offered: it is mended if need be, or refused."""

import copy
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dlkit.common.notes import Failure, Note
from dlkit.common.objects import walk
from dlkit.common.setting import Setting
from dlkit.rehearsal import judging, recording, state
from dlkit.rehearsal.code import Code
from dlkit.rehearsal.judging import Harm, Objection
from dlkit.rehearsal.names import Change, Names
from dlkit.rehearsal.observing import GLANCE_S
from dlkit.rehearsal.recording import Log, Script
from dlkit.study.context import TrialContext
from dlkit.study.probes import Survey
from dlkit.study.study import Study

EPOCH_S = 0.08  # for the batches of a short epoch
HANDOVER_S, FEW_TENSORS = 5e-4, 4  # what a small batch costs besides its samples, for each few tensors in it
WHOLE_STREAM_S, WHOLE_STREAM_SHARE = 3.0, 0.1  # at most, and of the budget, to count a stream
WORKERS = 2  # show all that more would, unless a whole stream can be counted
CLONING = "partial(collate_then_clone, collate=$collate_fn)"

_OVERRULED_BY: dict[str, str] = {
    Harm.UNSURE_OF_WORKERS: "num_workers",
    Harm.UNSURE_OF_PERSISTENCE: "persistent_workers",
}
_MENDS = {
    Harm.VIEWS: "copies them in its collate_fn",
    Harm.SAME_DRAWS: "reseeds in its worker_init_fn",
    Harm.NOT_SENT: "sends it to them by value meanwhile",
}
_HUGGING_FACE_COUNTERS = {"SkipExamplesIterable": "skip", "TakeExamplesIterable": "take"}


@dataclass(frozen=True)
class Offer:
    """A loader that passed."""

    change: Change
    code: Code
    notes: tuple[Note, ...] = ()  # what was mended, and what was overruled


class Rehearsal:
    """Compares changes with the user's loader at `own`. Each loader is logged once."""

    def __init__(self, study: Study, names: Names, own: Setting) -> None:
        self.study, self._names, self._spec, self.own = study, names, study.plan.workload.spec, own
        self.given_script: Script | None = None
        self._logs: dict[tuple[Any, ...], Log | Failure] = {}

    @property
    def script(self) -> Script | None:
        """The first log that works fixes it."""
        scripts = (each.script for each in self._logs.values() if isinstance(each, Log))
        return self.given_script or next(scripts, None)

    def offer(self, change: Change, given: Collection[str] = ()) -> Offer | Objection:
        """Rehearse a change. A doubt is only noted if the user has `given` that axis other values."""
        code, found = self._rehearse(change)
        notes: list[Note] = []
        for harm in _MENDS:
            mended = self._mended(change, harm, [each for each in found if each.code == harm])
            if mended is None:
                continue
            mended_code, left = self._rehearse(mended)
            if not any(each.code in (Harm.FAILS, harm) for each in left):
                why = next(each for each in found if each.code == harm)
                notes.append(Note("mended", f"{why} So the new loader {_MENDS[harm]}."))
                change, code, found = mended, mended_code, left
        for each in (each for each in found if not each.tolerable):
            if each.code == Harm.SAME_DRAWS:
                return replace(each, remedy="Seed it from `get_worker_info().seed` in each worker.")
            if (axis := _OVERRULED_BY.get(each.code)) is None:
                return each
            if axis not in given:
                asking = f"{axis}={getattr(change.setting, axis)}"
                return replace(each, remedy=f"If you know that it is safe, pass {asking}.")
            notes.append(Note("overruled", f"As you asked for this setting, it stands. {each}"))
        if self.study.plan.isolation == "none":
            notes.append(
                Note(
                    "not_rehearsed",
                    "Not rehearsed, as isolation='none' has no copy of the data. So no code is shown.",
                )
            )
        return Offer(change, code, tuple(notes))

    def against(self, own: Setting) -> "Rehearsal":
        """Return a rehearsal that compares with the user's loader at another setting, and shares the logs."""
        other = copy.copy(self)
        other.own = own
        return other

    def distrust_own(self) -> None:
        """Compare with zero workers from now on, as the user's own setting fails or gives wrong data."""
        if self._counter_in_each_worker() != "with_epoch":  # which is meant to give more with more workers
            self.own = self.own.replace(num_workers=0)

    def faults(self, setting: Setting, *, thorough: bool) -> list[Objection]:
        """Say what the user's loader gets wrong at a setting with workers.

        Some show only against the loader without workers. Unless `thorough`, that runs only on suspicion.
        """
        if self.study.plan.isolation == "none" or isinstance(log := self.log(setting), Failure):
            return []
        alone, suspect = setting.replace(num_workers=0), setting.persistent_workers and log.epoch_name
        if not (thorough or suspect) or isinstance(truth := self.log(alone), Failure):
            repeats = judging.repeated_in_workers(log)
            return [judging.same_draws(repeats, [])] if repeats else []
        found = judging.objections(
            truth, log, setting, lambda: self._again(alone, setting), may_unfreeze=True
        )
        return [each for each in found if each.code in (Harm.FROZEN, Harm.SAME_DRAWS) and not each.tolerable]

    def _rehearse(self, change: Change) -> tuple[Code, list[Objection]]:
        """Try the code as it would be pasted. If that cannot work, try it as `.loader()` would run it."""
        if self.study.plan.isolation == "none":  # there is no copy to run it on
            return self._names.write(change, pastes=False), list(self._unseen_hazards(change.setting, None))
        may_paste = self._names.can_paste and not (change.by_value or change.values)
        for pastes in (True, False) if may_paste else (False,):
            code = self._names.write(change, pastes=pastes)
            found = list(self._objections(change, code))
            if not any(each.code in (Harm.FAILS, Harm.NOT_SENT) for each in found):
                break
        return code, found

    def _objections(self, change: Change, code: Code) -> Iterator[Objection]:
        setting = change.setting
        if change.as_tensors:
            if failed := self._run(partial(recording.check_tensor_loader, code, setting, self._batches())):
                yield Objection(Harm.FAILS, str(failed))
            return
        if isinstance(self.log(self.own), Failure):
            self.distrust_own()
        if isinstance(own := self.log(self.own), Failure):
            yield Objection(Harm.FAILS, f"Your loader could not be rehearsed. {own.text}")
            return
        if isinstance(new := self.log(setting, change, code), Failure):
            yield Objection(Harm.FAILS, new.text)
            return
        if not change.by_value and "multiprocessing_context" not in self._spec.options:
            yield from (
                Objection(Harm.NOT_SENT, str(each)) for each in new.caveats if each.code == "not_sent"
            )
        again = partial(self._again, self.own, setting, change, code)
        on_purpose = "worker_init_fn" in self._spec.options and change.reseeds is None
        yield from judging.objections(own, new, setting, again, may_unfreeze=not on_purpose)
        if self._spec.is_stream:
            yield from judging.stream_length(own, new, self.own, setting, self._counter_in_each_worker())
        yield from self._unseen_hazards(setting, own)

    def _unseen_hazards(self, setting: Setting, own: Log | None) -> Iterator[Objection]:
        """Apply the rules for what no short reading shows."""
        roots = self._spec.sample_makers
        if setting.persistent_workers and not self.own.persistent_workers:
            epoch = None if own else next(iter(state.epochs(roots)), None)
            if name := epoch or state.setter(roots):
                yield judging.unseen_epoch(name)
        counted = own is not None and judging.is_whole(own)
        loses_init = self.own.num_workers and not setting.num_workers and roots["worker_init_fn"]
        if self._spec.is_stream and loses_init and not counted:
            why = "Without workers, the stream would go without its worker_init_fn."
            yield Objection(Harm.UNSURE_OF_WORKERS, why)

    def _counter_in_each_worker(self) -> str | None:
        """Name such a step of a WebDataset or a Hugging Face stream. No short reading gets to its end."""
        for _, obj in walk(self._spec.sample_makers):
            if hasattr(type(obj), "with_epoch") and vars(obj).get("nsamples", 0) > 0:
                return "with_epoch"
            if step := _HUGGING_FACE_COUNTERS.get(type(obj).__name__):
                return step
        return None

    def _mended(self, change: Change, harm: Harm, found: list[Objection]) -> Change | None:
        """Return a change that may answer these objections of one kind."""
        if change.arguments:  # a remedy leaves the user's own randomness as it is
            found = [each for each in found if not each.tolerable]
        if not found or self._spec.origin.trainer is not None:  # the Trainer's arguments take no function
            return None
        if harm is Harm.NOT_SENT:
            return replace(change, by_value=True)
        if harm is Harm.VIEWS:
            return replace(change, arguments={"collate_fn": CLONING, **change.arguments})
        if not self._can_reseed(change.setting):
            return None
        return replace(
            change, reseeds=list(dict.fromkeys(name for each in found for name in each.generators))
        )

    def _can_reseed(self, setting: Setting) -> bool:
        log = self.log(setting) if self._spec.is_stream else None
        return log is None or (isinstance(log, Log) and judging.order_needs_no_seed(log))

    def _again(
        self, own: Setting, setting: Setting, change: Change | None = None, code: Code | None = None
    ) -> tuple[Log, Log] | None:
        one, two = self.log(own, turn=1), self.log(setting, change, code, turn=1)
        return (one, two) if isinstance(one, Log) and isinstance(two, Log) else None

    def log(
        self, setting: Setting, change: Change | None = None, code: Code | None = None, turn: int = 0
    ) -> Log | Failure:
        """Log the user's loader, or the one that some code makes. Settings that are alike share a log."""
        workers = (
            setting.num_workers if self._counts_every_worker(setting) else min(setting.num_workers, WORKERS)
        )
        small = self.own.replace(
            num_workers=workers,
            persistent_workers=setting.persistent_workers,
            multiprocessing_context=setting.multiprocessing_context,
        )
        made_by = change and code and (str(change.arguments), str(change.reseeds), code.pastes)
        if (key := (small, made_by, turn)) not in self._logs:
            job = partial(recording.record_code, code, change) if change and code else recording.record
            self._logs[key] = self._record(partial(job, small))
        return self._logs[key]

    def _counts_every_worker(self, setting: Setting) -> bool:
        if not self._spec.is_stream:
            return False
        return self.script is None or self.script.whole_stream_s > GLANCE_S

    def _record(self, job: Callable[[Script, TrialContext], Log]) -> Log | Failure:
        seconds = min(WHOLE_STREAM_S, WHOLE_STREAM_SHARE * self.study.plan.budget_s)
        drafts = [Script(self._batches(), seconds), Script(2, seconds, cautious=True)]
        scripts = [self.script] if self.script else drafts
        for script in scripts:
            log: Log | Failure = self._run(partial(job, script))
            if isinstance(log, Log) or log.status != "error":
                break
        return log

    def _batches(self) -> int:
        survey = self.study.guards.survey
        if not isinstance(survey, Survey):
            return 2
        handover_s = HANDOVER_S * max(1, survey.tensors / FEW_TENSORS)
        batch_s = recording.SMALL_BATCH * survey.sample_s + survey.collate_s + handover_s
        return max(2, math.floor(EPOCH_S / batch_s))

    def _run(self, job: Callable[[TrialContext], Any]) -> Any:
        result = self.study.guards.probe(job, self.study.plan.stall_s)
        self.study.raise_if_stopped()
        return result
