"""What `diagnose` returns, and how it reads in a cell and in a terminal."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import fields
from html import escape

import pandas as pd

from dlkit.common import cards
from dlkit.common.cards import TEXT_WIDTH
from dlkit.common.caveats import Caution, Caveat
from dlkit.common.setting import Setting
from dlkit.common.words import duration, number, plural
from dlkit.diagnosis.findings import Finding
from dlkit.diagnosis.profiling import Hotspot
from dlkit.timing.metrics import Metrics
from dlkit.timing.pace import Work

STAGES = {
    "sampler": "choosing indices",
    "fetch": "reading samples",
    "collate": "collating samples",
    "handover": "passing batches on from the workers",
    "transfer": "moving batches to the device",
    "step": "the step",
}
KEPT_HOTSPOTS = 20
SHOWN_HOTSPOTS = 5
SHOWN_SHARE = 0.02  # of fetch and collate
NO_HEADROOM = 1.05


def stage_table(work: Mapping[str, Work], workers: int, cores: int) -> pd.DataFrame:
    """Return each stage's seconds of work for a batch, and what that adds to the time between batches.

    Workers share out fetch and collate, as far as the cores allow. Stages in one lane take turns, and
    lanes run side by side.
    """
    rows = []
    for stage in STAGES:
        own = work.get(stage, Work())
        shared = workers > 0 and stage in ("fetch", "collate")
        lane = "workers" if shared else "queue" if workers and stage == "handover" else "loop"
        effective = max(own.seconds / workers, min(own.cpu_s, own.seconds) / cores) if shared else own.seconds
        rows.append({"stage": stage, "lane": lane, "seconds": own.seconds, "effective_s": effective})
    table = pd.DataFrame(rows)
    return table.assign(share=table["effective_s"] / (table["effective_s"].sum() or 1))


class Diagnosis:
    """Where a batch's time goes.

    Attributes:
        bottleneck: `sampler`, `fetch`, `collate`, `handover`, `transfer` or `step`. It is `unknown` if
            an interrupt came before the stages were timed.
        stages: Each stage's time for one batch.
        hotspots: The costliest functions inside fetch and collate.
        findings: Each fault's `check`, `evidence` and `advice`. Empty for a healthy pipeline.
    """

    def __init__(
        self,
        stages: pd.DataFrame,
        hotspots: Sequence[Hotspot],
        findings: Sequence[Finding],
        setting: Setting,
        metrics: Metrics | None,
        caveats: Sequence[Caveat],
    ) -> None:
        self.stages = stages
        slowest = stages[stages["lane"] == stages.groupby("lane")["effective_s"].sum().idxmax()]
        self.bottleneck = str(slowest.set_index("stage")["effective_s"].idxmax())
        if not stages["seconds"].any():
            self.bottleneck = "unknown"
        self._partial = any(caveat.code is Caution.PARTIAL for caveat in caveats)
        ranked = sorted(hotspots, key=lambda hotspot: -hotspot.own_s)[:KEPT_HOTSPOTS]
        self.hotspots = pd.DataFrame(ranked, columns=[each.name for each in fields(Hotspot)])
        self.findings = pd.DataFrame(findings, columns=list(Finding._fields))
        self._setting, self._metrics, self._caveats = setting, metrics, list(map(str, caveats))
        self._hotspots, self._findings = ranked, list(findings)

    def __repr__(self) -> str:
        stages = zip(self.stages["stage"], self.stages["effective_s"], self.stages["share"], strict=True)
        blocks = [
            textwrap.fill(" ".join([self._headline(), *self._summary()]), TEXT_WIDTH),
            "\n".join(
                f"  {name:<9}{duration(s):>9}  {'#' * round(40 * share)}" for name, s, share in stages if s
            ),
            "\n".join(
                ["Costliest functions, for one batch:", *(f"  {s:>9}  {f} ({w})" for s, f, w in self._top())]
            )
            * bool(self._top()),
            *(
                textwrap.fill(f"{check}: {seen} {advice}", TEXT_WIDTH)
                for check, seen, advice in self._findings
            ),
        ]
        return "\n\n".join(filter(None, blocks if self._findings else [*blocks, self._nothing_found()]))

    def _repr_html_(self) -> str:
        hotspots = "".join(
            f'<div>{seconds}</div><div>{escape(function)} <span class="quiet">{escape(where)}</span></div>'
            for seconds, function, where in self._top()
        )
        found = "".join(
            f"<p><b>{check.replace('_', ' ').capitalize()}.</b> {escape(seen)} <i>{escape(advice)}</i></p>"
            for check, seen, advice in self._findings
        )
        parts = [
            cards.headline(self._headline()),
            cards.paragraph(" ".join(self._summary())),
            cards.heading("Costliest functions, for one batch") * bool(hotspots),
            f'<div class="pairs">{hotspots}</div>',
            cards.heading("Findings"),
            found or self._nothing_found(),
        ]
        return cards.block(cards.cards("".join(parts)))

    def _ipython_display_(self) -> None:
        from IPython.core.getipython import get_ipython
        from IPython.display import display

        from dlkit.plot.stages import stage_chart

        display({"text/plain": repr(self), "text/html": self._repr_html_()}, raw=True)  # type: ignore[no-untyped-call]
        if hasattr(get_ipython(), "kernel") and self._metrics and self.bottleneck in STAGES:
            display(stage_chart(self.stages, self.bottleneck, self._metrics.batch_s))  # type: ignore[no-untyped-call]

    def _nothing_found(self) -> str:
        return "No findings so far." if self._partial else "No findings."

    def _headline(self) -> str:
        if self.bottleneck not in STAGES:
            return "Partial answer. The bottleneck is not known yet."
        return (
            "Partial answer. " * self._partial
            + f"The bottleneck is {STAGES[self.bottleneck]}"
            + ("." if self.bottleneck == "step" else f" ({self.bottleneck}).")
        )

    def _summary(self) -> list[str]:
        if self._metrics is None:
            return self._caveats
        batch_s, seconds = self._metrics.batch_s, self.stages.set_index("stage")["seconds"]
        workers, rate = plural(self._setting.num_workers, "worker"), number(self._metrics.samples_per_s)
        said = [f"With {workers}, a batch takes {duration(batch_s)} ({rate} samples/s)."]
        if self.bottleneck not in STAGES:
            return said + self._caveats
        if not seconds["step"]:
            said.append("Pass step= to learn how much loading holds training back.")
        elif (headroom := batch_s / (seconds["step"] + seconds["transfer"])) < NO_HEADROOM:
            said.append("Training would be no faster if loading were free.")
        else:
            said.append(f"Training could be {number(headroom)} times as fast if loading were free.")
        return said + self._caveats

    def _top(self) -> list[tuple[str, str, str]]:
        floor = SHOWN_SHARE * max((hotspot.total_s for hotspot in self._hotspots), default=0)
        shown = [hotspot for hotspot in self._hotspots[:SHOWN_HOTSPOTS] if hotspot.own_s >= floor]
        return [(duration(each.own_s), each.function, f"{each.stage}, {each.where}") for each in shown]
