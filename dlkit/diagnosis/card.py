"""How a diagnosis reads: what to do and what it gains, then the code with its times, then the rest."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from dlkit.common.cards import Bar, Card, Chart, ListedLine, Listing
from dlkit.common.notes import Note
from dlkit.common.scrubbing import scrubbed
from dlkit.common.setting import Setting
from dlkit.common.words import duration, in_series, number, plural
from dlkit.diagnosis.evidence import Proposal
from dlkit.diagnosis.examining import Examined
from dlkit.diagnosis.finding import HIGHEST_BOUND, LISTED_GAIN, Finding, smaller_whole_gain
from dlkit.diagnosis.stages import STAGES, StageTime, slowest_lane
from dlkit.lines.listing import Line
from dlkit.timing.metrics import Metrics
from dlkit.watching.card import NO_HEADROOM

SHOWN_LINES = 24  # besides those that lead to them
SHOWN_SHARE = 0.02  # of the loading; a function that takes less is left out
FAULTS = ("repeated_samples", "corrupt_samples", "edits_its_data", "same_augmentations", "frozen_epoch")
_VARIES_IN_A_WORD = {"never": "fixed", "by index": "repeats", "randomly": "random", "unknown": ""}


@dataclass(frozen=True)
class Found:
    """All that a diagnosis holds."""

    stages: Sequence[StageTime]
    setting: Setting
    metrics: Metrics | None = None
    headroom: float = math.inf
    examined: Examined = field(default_factory=Examined)
    findings: Sequence[Finding] = ()
    proposal: Proposal = field(default_factory=Proposal)
    caveats: Sequence[Note] = ()
    loop_share: float | None = None

    @property
    def bottleneck(self) -> str:
        lane, lane_s = slowest_lane(self.stages)
        slowest = max((each for each in self.stages if each.lane == lane), key=lambda each: each.effective_s)
        return slowest.stage if lane_s else "unknown"

    @property
    def in_order(self) -> list[Finding]:
        """The plan's steps, and then the most promising first."""
        others = sorted((each for each in self.findings if not each.in_plan), key=lambda each: -each.promise)
        return [*(each for each in self.findings if each.in_plan), *others]

    def has(self, code: str) -> bool:
        return any(each.code == code for each in self.caveats)


def diagnosis_card(found: Found) -> Card:
    findings = found.in_order
    faults = [each for each in findings if each.check in FAULTS]
    steps = [each for each in findings if each.in_plan]
    choices = [each for each in findings if each.alters]
    others = [each for each in findings if not (each.in_plan or each.alters or each.check in FAULTS)]
    parts = [
        *map(_finding_card, faults),
        _listing_card(found),
        *(_step_card(each, place, found) for place, each in enumerate(steps, 1)),
        *map(_finding_card, others),
        *(_finding_card(each, "A choice that changes training. ") for each in choices),
        Card(notes=list(dict.fromkeys(map(str, found.caveats)))),
    ]
    return Card(
        headline=("Partial answer. " if found.has("partial") else "")
        + _headline(found, faults, [*others, *choices]),
        sentences=list(
            filter(None, [_how_to_apply(found), " ".join(_summary(found)), _nothing_found(found)])
        ),
        figure=diagnosis_chart(found),
        parts=parts,
    )


def _headline(found: Found, faults: Sequence[Finding], others: Sequence[Finding]) -> str:
    proposal = found.proposal
    if proposal.offer:
        steps = in_series(proposal.steps)
        return (
            f"{steps[0].upper()}{steps[1:]}: {number(proposal.speedup.value)} times as fast{proposal.terms}."
        )
    if faults:
        return f"Mend the data first: {faults[0].check.replace('_', ' ')}."
    if titled := next((each for each in others if each.title and each.bound >= LISTED_GAIN), None):
        return f"{titled.title}: at most {number(min(titled.bound, HIGHEST_BOUND))} times as fast."
    return _bottleneck(found)


def _how_to_apply(found: Found) -> str:
    if not found.proposal.offer:
        return ""
    sentence = "Call `.loader()` for a loader that does so, and gives the same samples."
    if whole := smaller_whole_gain(found.proposal.speedup.value, found.loop_share):
        sentence += f" Your whole loop then runs {number(whole)} times as fast."
    return sentence


def _bottleneck(found: Found) -> str:
    if found.bottleneck not in STAGES:
        return "The bottleneck is not known yet."
    stage = "" if found.bottleneck == "step" else f" ({found.bottleneck})"
    return f"The bottleneck is {STAGES[found.bottleneck]}{stage}."


def _summary(found: Found) -> Iterator[str]:
    if found.metrics is None:
        return
    workers, rate = plural(found.setting.num_workers, "worker"), number(found.metrics.samples_per_s)
    yield f"With {workers}, a batch takes {duration(found.metrics.batch_s)} ({rate} samples/s)."
    if found.bottleneck not in STAGES:
        return
    if math.isinf(found.headroom):
        yield "Pass step= to learn how much loading holds training back."
    elif found.headroom < NO_HEADROOM:
        yield "Training would be no faster if loading were free."
    elif whole := smaller_whole_gain(found.headroom, found.loop_share):
        yield (
            f"If loading were free, its batches could be {number(found.headroom)} times as fast, and the "
            f"whole loop {number(whole)} times."
        )
    else:
        yield f"Training could be {number(found.headroom)} times as fast if loading were free."


def _nothing_found(found: Found) -> str:
    if found.findings:
        return ""
    if found.has("partial"):
        return "No findings so far."
    if found.has("busy_machine"):
        return "No findings. But a busy machine can hide a remedy's gain."
    return "No findings."


def _finding_card(finding: Finding, lead: str = "") -> Card:
    title = finding.heading
    if finding.gain > NO_HEADROOM:
        title += f": {number(finding.gain)} times to gain"
    advice = f"{finding.advice} {finding.worth}".strip()
    return Card(headline=lead + title, sentences=[finding.evidence, advice], code=finding.code)


def _step_card(finding: Finding, place: int, found: Found) -> Card:
    """The plan has one gain, so its steps give none. A patch with anything private in it is not shown."""
    title = finding.heading
    number_of = f"{place}. " if sum(each.in_plan for each in found.findings) > 1 else ""
    code = finding.code
    if finding.check == "repeated_work" and scrubbed(found.proposal.patch) == found.proposal.patch:
        code = found.proposal.patch.replace("\r", "").rstrip("\n")
    return Card(headline=number_of + title, sentences=[f"{finding.evidence} {finding.advice}"], code=code)


def _listing_card(found: Found) -> Card:
    lines = found.examined.lines
    if found.headroom < LISTED_GAIN or not (total := sum(each.seconds for each in lines)):
        return Card()
    is_cached = any(each.check == "repeated_work" for each in found.findings)
    listed, titles = list[ListedLine](), dict[int, str]()
    for line in (shown := _worth_showing(lines, total)):
        title = line.function or ("" if line.depth else line.stage)
        titles = {depth: each for depth, each in titles.items() if depth <= line.depth}
        if title and titles.get(line.depth) != title:
            listed.append(ListedLine(title, line.depth))
        titles[line.depth] = title
        share = line.seconds / total
        mark = _VARIES_IN_A_WORD[line.varies] if share >= 0.005 or line.varies == "randomly" else ""
        listed.append(
            ListedLine(line.source, line.depth + line.indent, share, mark, is_cached and line.is_cached)
        )
    key = []
    if any(each.is_kept for each in listed):
        key.append("The plan caches the marked lines.")
    if any(each.depth for each in shown):
        key.append("What a line calls stands below it, with shares of its own.")
    return Card(headline="Where loading takes its time", aside=" ".join(key), listing=Listing(listed))


def _worth_showing(lines: Sequence[Line], total: float) -> list[Line]:
    """Keep the costliest lines of the functions that matter, and the lines that call them."""
    groups = [(line.function or line.where.rpartition("[")[0] or line.where, line.depth) for line in lines]
    seconds = defaultdict[tuple[str, int], float](float)
    for group, line in zip(groups, lines, strict=True):
        seconds[group] += line.seconds
    costly = [place for place, group in enumerate(groups) if seconds[group] >= SHOWN_SHARE * total]
    kept = set(sorted(costly, key=lambda place: -lines[place].seconds)[:SHOWN_LINES])
    for place in list(kept):
        depth = lines[place].depth
        for above in reversed(range(place)):
            if lines[above].depth < depth:
                depth = lines[above].depth
                kept.add(above)
    return [lines[place] for place in sorted(kept)]


def diagnosis_chart(found: Found) -> Chart | None:
    if found.metrics is None or found.bottleneck not in STAGES:
        return None
    shown, batch_s = [each for each in found.stages if each.seconds > 0], found.metrics.batch_s

    def draw() -> Any:
        from dlkit.plot.stages import stage_chart  # a script need not import plotly

        return stage_chart(pd.DataFrame(shown), found.bottleneck, batch_s)

    bars = [Bar(each.stage, each.effective_s, f"{duration(each.effective_s)} a batch") for each in shown]
    return Chart(draw, bars)
