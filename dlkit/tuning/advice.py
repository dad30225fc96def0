"""What `tune` returns, and how it reads in a cell and in a terminal."""

import math
import textwrap
from dataclasses import dataclass
from typing import Any

import pandas as pd
from torch.utils.data import DataLoader

from dlkit.common import cards
from dlkit.common.cards import TEXT_WIDTH
from dlkit.common.setting import AXES, OPTIONS, Setting
from dlkit.common.words import duration, number, plural, size
from dlkit.study.workload import Workload
from dlkit.tuning.decision import CONFIDENCE, Decision, Speedup
from dlkit.tuning.in_memory import Source, source_code
from dlkit.tuning.snippet import Names, call_code


@dataclass(frozen=True)
class Side:
    """A setting with its seconds an epoch (or a sample) and its memory."""

    setting: Setting
    seconds: float
    memory_mb: float


@dataclass(frozen=True)
class Evidence:
    """All that the advice rests on."""

    decision: Decision
    before: Side
    after: Side
    per_epoch: bool
    problem: str  # why the user's own setting failed
    tensor: tuple[Source, Speedup] | None  # TensorDataLoader's gain on top, where it has one


class Advice:
    """The setting to use.

    Attributes:
        settings: DataLoader keywords.
        torch_threads: The value for `torch.set_num_threads`.
        speedup: Over your own setting: 1 if that is kept, and NaN if it could not be measured.
        results: Every trial, as `sweep` returns them.
    """

    def __init__(self, evidence: Evidence, workload: Workload, names: Names, results: pd.DataFrame) -> None:
        self._evidence, self._workload, self._names = evidence, workload, names
        setting = evidence.after.setting
        self.settings: dict[str, Any] = {
            name: value
            for name, value in setting.keywords().items()
            if name == "batch_size"
            or OPTIONS[name].tuned
            or (name in AXES and value not in (None, OPTIONS[name].usual))
        }
        if "batch_sampler" in workload.options:
            del self.settings["batch_size"]
        self.torch_threads = setting.torch_threads
        self.speedup = evidence.decision.speedup.ratio
        self.results = results

    def loader(self) -> DataLoader[Any]:
        """Return your loader at the advised setting, with its class, sampler and collate function."""
        context = self.settings.get("multiprocessing_context")
        return self._workload.loader(self._evidence.after.setting, multiprocessing_context=context)

    @property
    def code(self) -> str:
        """The setting as code to paste."""
        after = self._evidence.after.setting
        threads = after.torch_threads if after.torch_threads != self._names.torch_threads else None
        return self._names.loader_code(self.settings, after, threads)

    def __repr__(self) -> str:
        facts = "\n".join(f"  {name:<12}{value}" for name, value in self._facts())
        blocks = [textwrap.fill(self._sentence(), TEXT_WIDTH), facts, self.code]
        if offer := self._offer():
            blocks += [textwrap.fill(offer[0], TEXT_WIDTH), offer[1]]
        return "\n\n".join(blocks)

    def _repr_html_(self) -> str:
        html = cards.headline(self._sentence()) + cards.facts(self._facts()) + cards.code_block(self.code)
        if offer := self._offer():
            html += cards.paragraph(offer[0]) + cards.code_block(offer[1])
        return cards.block(cards.cards(html))

    def _sentence(self) -> str:
        evidence = self._evidence
        verdict, change = evidence.decision.verdict, _change(evidence.before.setting, evidence.after.setting)
        if verdict == "faster":
            what = "an epoch runs" if evidence.per_epoch else "the loop runs"
            return f"Use {change}: {what} {number(self.speedup)} times as fast."
        if verdict == "cheaper":
            return f"Use {change}: it is as fast as what you have, and takes less of the machine."
        if verdict == "rescue":
            why = f"does not work. {evidence.problem}" if evidence.problem else "was not measured in time."
            return f"Use {change}, as your own setting {why}"
        if verdict == "noisy":
            return "Too noisy to say, so keep what you have; try a larger budget_s or a quieter machine."
        if self.results[list(OPTIONS)].drop_duplicates().shape[0] == 1:
            return "Keep what you have: no other setting was tried; raise budget_s or widen the axes."
        return "Keep what you have: nothing that was tried is measurably faster."

    def _facts(self) -> list[tuple[str, str]]:
        evidence = self._evidence
        decision, sides = evidence.decision, [evidence.before, evidence.after]
        sides = sides[1:] if sides[0] == sides[1] or math.isnan(sides[0].seconds) else sides
        facts = []
        if len(sides) == 2:
            facts.append(("Speedup", gain_text(decision.speedup)))
        elif decision.rival:
            facts.append(("Best other", gain_text(decision.rival)))
        if evidence.per_epoch:
            facts.append(("Epoch", " to ".join(duration(side.seconds) for side in sides)))
        else:
            facts.append(("Samples/s", " to ".join(number(1 / side.seconds) for side in sides)))
        return [*facts, ("Memory", " to ".join(size(side.memory_mb * 2**20) for side in sides))]

    def _offer(self) -> tuple[str, str] | None:
        if self._evidence.tensor is None:
            return None
        source, gain = self._evidence.tensor
        call = tensor_loader_code(source, self._evidence.after.setting, self._names.dataset)
        return (
            f"Your data is tensors in memory, and TensorDataLoader is faster still: {gain_text(gain)}.",
            f"import dlkit\n\n{call_code(f'{self._names.target} = dlkit.TensorDataLoader', call)}",
        )


def tensor_loader_code(source: Source, setting: Setting, dataset: str) -> list[str]:
    """Write the arguments of the TensorDataLoader that gives this setting's batches."""
    flags = [f"{name}=True" for name in ("shuffle", "drop_last") if getattr(setting, name)]
    return [source_code(source, dataset), f"batch_size={setting.batch_size}", *flags]


def gain_text(gain: Speedup) -> str:
    return f"{gain.ratio:.2f}x ({CONFIDENCE:.0%} interval {gain.low:.2f} to {gain.high:.2f})"


def _change(before: Setting, after: Setting) -> str:
    """Say what differs, such as "4 persistent workers and 1 torch thread"."""
    kind = "persistent worker" if after.persistent_workers else "worker"
    parts = [plural(after.num_workers, kind) if after.num_workers else "no workers"]
    if after.torch_threads != before.torch_threads:
        parts.append(plural(after.torch_threads, "torch thread"))
    usual = before.replace(num_workers=after.num_workers)
    others = [name for name in OPTIONS if name not in ("num_workers", "persistent_workers", "torch_threads")]
    parts += [
        f"{name}={getattr(after, name)!r}" for name in others if getattr(after, name) != getattr(usual, name)
    ]
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
