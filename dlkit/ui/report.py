"""One HTML file to send, which needs no network."""

import os
from html import escape

import pandas as pd
from plotly.offline import get_plotlyjs

from dlkit import plot
from dlkit.common import cards
from dlkit.plot import theme
from dlkit.results.columns import CONTEXT
from dlkit.results.groups import split
from dlkit.results.storage import writable, write_whole
from dlkit.ui import fragments
from dlkit.ui.screen import CHART_CONFIG

_HEAD = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root {{ color-scheme: light dark; }}
body {{ max-width: 920px; margin: 0 auto; padding: 24px 16px 48px; font: 15px/1.5 system-ui, sans-serif; }}
h1 {{ margin: 0; font-size: 26px; }}
h2 {{ margin: 32px 0 12px; padding-bottom: 4px; font-size: 18px; border-bottom: 1px solid {theme.GRID}; }}
.chart {{ margin-bottom: 20px; }}
body .dlkit .scroll {{ max-height: none; }}
</style>"""

_METHOD = """<ul>
<li>A trial is one DataLoader setting, run in a process of its own unless its isolation is
<code>none</code>.</li>
<li>Throughput is samples divided by elapsed time in the steady state. Start-up, the batches queued during
it and the end of an epoch are left out.</li>
<li>Start-up is the wait for the first batch. Epoch time is projected for an epoch after the first, restart
included. CPU and memory cover the loop and its workers.</li>
<li>Figures are medians over repeats. Spread is the range of the repeats as a share of their median.</li>
<li>Settings whose distance from the fastest is within their errors are tied. The recommended one is the
cheapest of those: the fewest workers, then the least memory.</li>
<li>A setting that failed, or delivered other samples than zero workers do, is shown but never recommended.
Datasets, machines, devices and steps are never pooled.</li>
<li>With no step, figures say how fast data can arrive, not how fast training would run.</li>
</ul>"""


def report(results: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write the recommended setting, charts, table, failures, machine and method as one offline HTML file."""
    groups = split(results)
    target = writable(path, ".html", ".htm")
    figures = [plot.overview(results)]
    if any(len(group.records) > 1 for group in groups):
        figures.append(plot.heatmap(results))
    charts = [
        figure.to_html(full_html=False, include_plotlyjs=False, config=CHART_CONFIG, div_id=f"chart-{place}")
        for place, figure in enumerate(figures)
    ]
    sections = {
        "Best setting": fragments.best_settings(groups) if groups else "<p>Nothing was measured.</p>",
        "Charts": "".join(f'<div class="chart">{chart}</div>' for chart in charts),
        "Failures": fragments.notes_table(groups, failures=True) or "<p>No setting failed.</p>",
        "Caveats": fragments.notes_table(groups, failures=False),
        "Every setting": fragments.settings_table(groups),
        "Machine": _conditions(results) if groups else "",
        "Method": _METHOD,
    }
    datasets = escape(", ".join(map(str, results["dataset"].unique())))
    body = cards.block(
        f'<h1>Data loading report</h1><p class="quiet">{datasets}</p>',
        *(f"<h2>{heading}</h2>{content}" for heading, content in sections.items() if content),
    )
    page = f"{_HEAD}<title>Data loading: {datasets}</title><script>{get_plotlyjs()}</script>{body}</html>"
    write_whole(target, page.encode())


def _conditions(results: pd.DataFrame) -> str:
    names = [*CONTEXT, "isolation", "torch_version"]
    rows = [
        "".join(cards.cell(value, "words") for value in values)
        + cards.cell(trials["run"].astype("string").str[: len("YYYY-MM-DD")].min(), "words lines")
        + cards.cell(len(trials))
        for values, trials in results.groupby(names, dropna=False, sort=False)
    ]
    headings = ["Dataset", "Machine", "Device", "Step", "Isolation", "torch", "Date"]
    return cards.table(headings, ["Trials"], rows)
