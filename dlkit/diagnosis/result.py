"""What `diagnose` returns."""

from dataclasses import astuple, fields
from typing import Any

import pandas as pd

from dlkit.common.cards import Card, ShownAsCard
from dlkit.common.progress import in_notebook, show
from dlkit.diagnosis import finding
from dlkit.diagnosis.card import Found, diagnosis_card, diagnosis_chart
from dlkit.lines import listing
from dlkit.lines.calls import Hotspot
from dlkit.rehearsal.names import Change, Names

KEPT_HOTSPOTS = 20


class Diagnosis(ShownAsCard):
    """Where a batch's time goes, and what to do.

    Attributes:
        lines: Each statement and transform, with its time and what its result varies with.
        speedup: Of `loader()` over your own, for an epoch after the first. 1 if nothing is changed.
        speedup_low, speedup_high: Its 90% interval.
        patch: The change to the data as a unified diff of your source, or nothing.
        findings: Each one's `check`, `evidence`, `advice` and measured `gain`. Empty for a healthy pipeline.
        bottleneck: `sampler`, `fetch`, `collate`, `handover`, `transfer` or `step`. It is `unknown` if
            an interrupt came before the stages were timed.
        stages: Each stage's time for one batch.
        hotspots: The costliest functions inside fetch and collate.
    """

    def __init__(self, found: Found, names: Names) -> None:
        self._found, self._spec, offer = found, names.spec, found.proposal.offer
        self._code = offer.code if offer else names.write(Change(found.setting), pastes=False)
        self.speedup, self.speedup_low, self.speedup_high = astuple(found.proposal.speedup)
        self.patch, self.bottleneck = found.proposal.patch, found.bottleneck
        table = pd.DataFrame(found.stages)
        self.stages = table.assign(share=table["effective_s"] / (table["effective_s"].sum() or 1))
        self.stages.attrs["batch_s"] = found.metrics and found.metrics.batch_s
        lines = pd.DataFrame(map(vars, found.examined.lines), columns=listing.LINE_COLUMNS)
        self.lines = lines.astype(dict.fromkeys(("seconds", "share", "bytes"), float))
        hotspots = sorted(found.examined.hotspots, key=lambda each: (-each.own_s, -each.total_s))
        self.hotspots = pd.DataFrame(
            hotspots[:KEPT_HOTSPOTS], columns=[each.name for each in fields(Hotspot)]
        )
        findings = pd.DataFrame([each.row() for each in found.in_order], columns=finding.FINDING_COLUMNS)
        self.findings = findings.astype(dict.fromkeys(("gain", "gain_low", "gain_high"), float))

    def loader(self) -> Any:
        """Return your loader with every change that keeps the data and gains. Or an equal loader."""
        return self._code.make(self._spec)

    def _repr_card_(self) -> Card:
        return diagnosis_card(self._found)

    def _ipython_display_(self) -> None:
        show({"text/plain": repr(self), "text/html": self._repr_html_()})
        if in_notebook() and (chart := diagnosis_chart(self._found)):
            chart.draw().show_in_notebook()
