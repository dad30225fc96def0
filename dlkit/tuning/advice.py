"""What `tune` returns, and how it reads in a cell and in a terminal."""

import math
from dataclasses import astuple
from functools import cached_property
from typing import Any

import pandas as pd
from torch.utils.data import DataLoader

from dlkit.common.cards import Card, ShownAsCard
from dlkit.common.setting import AXES, OPTIONS, Setting
from dlkit.common.words import durations, in_series, lower_first, number, plural, size
from dlkit.rehearsal.code import BLANK
from dlkit.rehearsal.names import Change, Names, is_tensors_in_memory
from dlkit.study.workload import Workload
from dlkit.timing.race import LIKELY, Ratio
from dlkit.tuning.conclusion import Conclusion
from dlkit.watching.whole import whole_gain

STILL_WAITS = 0.2  # of the time


class Advice(ShownAsCard):
    """The setting to use.

    Attributes:
        torch_threads: The value for `torch.set_num_threads`.
        speedup: Over your own setting: 1 if that is kept, and NaN if it could not be measured.
        speedup_low, speedup_high: Its 90% interval, or NaN where none was measured.
        epoch_s: The projected epoch at the advised setting, or NaN for an unknown length.
        caveats: What pasting changes, what was assumed, and what cut the search short.
        training_arguments: The settings as keywords of `transformers.TrainingArguments`.
        results: Every trial, as `sweep` returns them.
    """

    def __init__(
        self,
        conclusion: Conclusion,
        workload: Workload,
        names: Names,
        results: pd.DataFrame,
        loop_share: float | None,
    ) -> None:
        self._loop_share = loop_share
        self._conclusion, self._workload, self._names = conclusion, workload, names
        self.setting = setting = conclusion.after.setting
        self._code = (
            conclusion.offer.code if conclusion.offer else names.write(Change(setting), pastes=names.is_plain)
        )
        self.torch_threads = setting.torch_threads
        self.speedup, self.speedup_low, self.speedup_high = astuple(conclusion.decision.speedup)
        self.epoch_s = conclusion.after.seconds if conclusion.per_epoch else math.nan
        self.caveats = [str(caveat) for caveat in conclusion.caveats]
        self.training_arguments = names.training_arguments(setting)
        self.results = results
        self.is_conclusive = not conclusion.partial and conclusion.decision.verdict != "noisy"

    @cached_property
    def settings(self) -> dict[str, Any]:
        """DataLoader keywords, with any function that mends the data at this setting."""
        settings = {
            name: value
            for name, value in self._workload.spec.replace(self.setting).keywords().items()
            if name == "batch_size"
            or (name in AXES and (OPTIONS[name].tuned or value not in (None, OPTIONS[name].usual)))
        }
        if offer := self._conclusion.offer:
            settings |= {name: getattr(self.loader(), name) for name in offer.change.keywords}
        return settings

    def loader(self) -> DataLoader[Any]:
        """Return your loader at the advised setting, with its class, sampler and collate function."""
        loader: DataLoader[Any] = self._code.make(self._workload.spec)
        return loader

    @property
    def code(self) -> str:
        """The setting as code to paste. It has a blank where an object has no name."""
        if self._names.spec.origin.trainer is not None:
            return self._names.trainer_text(self.setting)
        return self._code.text if self._code.pastes else f"{self._code.target} = {BLANK}ADVICE.loader()"

    def _repr_card_(self) -> Card:
        conclusion, sentence, code, remarks = self._conclusion, self._sentence(), "", self.caveats
        if conclusion.offer:
            code = self.code if self._names.spec.origin.trainer is not None else self._code.shown
        if conclusion.offer and not code:
            if sentence.startswith("Your arguments"):
                sentence += " Call .loader() for that loader."
            else:
                sentence = f"Call .loader() to {lower_first(sentence)}"
            if self._code.torch_threads:
                remarks = [f"Also call `torch.set_num_threads({self.torch_threads})`.", *remarks]
        mark = "Partial answer. " if conclusion.partial else ""
        after = [Card(sentences=[next_step])] if (next_step := self._next_step()) else []
        return Card(headline=mark + sentence, facts=self._facts(), notes=remarks, code=code, parts=after)

    def _next_step(self) -> str:
        """Point to `diagnose` if the loop waits even at the best setting. Without a step it always does."""
        conclusion, stepping = self._conclusion, bool(self._workload.step)
        if (
            is_tensors_in_memory(self._workload.spec.replace(self.setting))
            and conclusion.wait_fraction >= STILL_WAITS
        ):
            return "Your data is tensors in memory. Run dlkit.diagnose to try a loader made for those."
        if conclusion.wait_fraction < STILL_WAITS or not (stepping or conclusion.decision.verdict == "keep"):
            return ""
        during = "the time" if self._loop_share is None else "this loader's epochs"
        waits = (
            f"The loop still waits for data {conclusion.wait_fraction:.0%} of {during}. " if stepping else ""
        )
        limit = "No setting that was tried does better, so run"
        if any(each.code in ("withheld", "left_out") for each in conclusion.caveats):
            limit = "Mend what was withheld and tune again, or run"
        return f"{waits}{limit} dlkit.diagnose to look for the cause."

    def _sentence(self) -> str:
        conclusion = self._conclusion
        verdict = conclusion.decision.verdict
        change = change_in_words(conclusion.before.setting, conclusion.after.setting, self._workload.ranks)
        what = "an epoch" if conclusion.per_epoch else "the loop"
        times = f"{number(self.speedup)} times as fast"
        if verdict == "faster":
            tried = (self.results["num_workers"] == self.settings["num_workers"]).any()
            sure = tried and not self.speedup_low <= 1
            return f"Use {change}: {what} {'runs' if sure else 'should run'} {times}."
        if verdict == "asked":
            return f"Your arguments lead to {change}: {what} runs {times} as what you have."
        if verdict == "cheaper":
            return f"Use {change}: it is no slower than what you have, and takes less of the machine."
        if verdict == "rescue":
            return f"Use {change}, as your own setting does not work."
        if conclusion.offer:
            return "Keep your settings, but give each worker its own random numbers."
        if conclusion.partial:
            return "Keep what you have for now: nothing was yet shown to be faster."
        if verdict == "noisy":
            return "Too noisy to be sure of a gain, so keep what you have, or raise repeats and budget_s."
        codes = {caveat.code for caveat in conclusion.caveats}
        if "fix_first" in codes:
            return "Fix the data first: every setting would fail on it in a whole epoch."
        if "own_fault" in codes:
            return "No other setting is measurably faster, but your loader has a fault."
        if codes & {"left_out", "withheld", "cache_kept"}:
            return "Keep what you have: no setting that is safe for this data is measurably faster."
        return "Keep what you have: no other setting is measurably faster."

    def _facts(self) -> list[tuple[str, str]]:
        conclusion = self._conclusion
        decision, sides = conclusion.decision, [conclusion.before, conclusion.after]
        sides = sides[1:] if sides[0].setting == sides[1].setting or math.isnan(self.speedup) else sides
        facts = []
        if len(sides) == 2:
            facts.append(("Speedup", gain_text(decision.speedup)))
            if self._loop_share is not None:
                facts.append(("Whole loop", f"{whole_gain(self.speedup, self._loop_share):.2f}x"))
        elif decision.rival:
            facts.append(("Best other", gain_text(decision.rival)))
        if not math.isnan(conclusion.after.seconds):
            facts.append(self._pace([side.seconds for side in sides]))
        if not any(math.isnan(side.memory_mb) for side in sides):
            facts.append(("Memory", " to ".join(size(side.memory_mb * 2**20) for side in sides)))
        return facts

    def _pace(self, seconds: list[float]) -> tuple[str, str]:
        known = [each for each in seconds if not math.isnan(each)]
        if self._conclusion.per_epoch:
            return "Epoch", " to ".join(durations(known))
        return "Samples/s", " to ".join(number(1 / each) for each in known)


def gain_text(gain: Ratio) -> str:
    if math.isnan(gain.low):
        return f"{gain.value:.2f}x"
    return f"{gain.value:.2f}x ({LIKELY:.0%} interval {gain.low:.2f} to {gain.high:.2f})"


def change_in_words(before: Setting, after: Setting, ranks: int) -> str:
    """Say what differs, such as "4 persistent workers and 1 torch thread"."""
    parts = [after.workers_in_words + (" per rank" if ranks > 1 and after.num_workers else "")]
    if before.persistent_workers and after.num_workers and not after.persistent_workers:
        parts[0] += " that restart each epoch"
    if after.torch_threads != before.torch_threads:
        parts.append(plural(after.torch_threads, "torch thread"))
    usual = before.replace(num_workers=after.num_workers)
    others = [name for name in OPTIONS if name not in ("num_workers", "persistent_workers", "torch_threads")]
    parts += [
        f"{name}={getattr(after, name)!r}" for name in others if getattr(after, name) != getattr(usual, name)
    ]
    return in_series(parts)
