"""One HTML file to send, which needs no network."""

import os
from collections.abc import Sequence
from functools import reduce
from html import escape
from typing import Any, NamedTuple

import pandas as pd

from dlkit import plot
from dlkit.common import cards
from dlkit.common.cards import Card, CardTable, Cell
from dlkit.common.words import duration, number
from dlkit.diagnosis.result import Diagnosis
from dlkit.plot.charts import chart
from dlkit.results.columns import CONTEXT, to_frame
from dlkit.results.comparison import COMPARISON_COLUMNS, completed, conclusion, is_comparison
from dlkit.results.runs import with_repeats
from dlkit.results.storage import writable, write_whole
from dlkit.timing.race import SURE
from dlkit.tuning.advice import Advice
from dlkit.ui import embed, fragments, sources
from dlkit.ui.advising import Advised, advised
from dlkit.watching.watch import Watch

_TRIALS = (
    "A trial is one DataLoader setting, run in a process of its own unless its isolation is "
    "<code>none</code>.",
    "Throughput is samples divided by elapsed time in the steady state. Start-up, the batches queued during "
    "it and the end of an epoch are left out.",
    "Start-up is the wait for the first batch. Epoch time is projected for an epoch after the first, restart "
    "included. CPU and memory cover the loop and its workers.",
    "Figures are medians over repeats. Spread is the range of the repeats as a share of their median.",
    "A setting that failed, or delivered other samples than zero workers do, is shown but never recommended. "
    "Datasets, machines, devices and steps are never pooled.",
    "With no step, figures say how fast data can arrive, not how fast training would run.",
)
_TIES = (
    "Settings whose distance from the fastest is within their errors are tied. The recommended one is the "
    "cheapest of those: the fewest workers, then the least memory."
)
_ADVICE = "Advice is the setting with the shortest epoch in interleaved trials. The star follows it."
_DIAGNOSIS = (
    "A finding's gain was measured with its remedy applied. A bound comes from its share of the time."
)
_WATCH = "A watched run is the real loop. A wait is time spent inside the loader, and a step is all the rest."
_COMPARISON = (
    f"Candidates took turns. A speedup comes from their paired times, with its {SURE:.0%} confidence "
    "interval. A loader's time is an epoch, projected from a short trial with any step in the loop. A "
    "function's is one whole pass."
)

_HEAD = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root {{ color-scheme: light dark; }}
body {{ max-width: 920px; margin: 0 auto; padding: 24px 14px 48px; font: 15px/1.5 system-ui, sans-serif;
  background: Canvas; }}
h1 {{ margin: 0; font-size: 26px; }}
h2 {{ margin: 32px 0 12px; padding-bottom: 4px; font-size: 18px; border-bottom: 1px solid {cards.GRID}; }}
ul {{ padding-left: 20px; }}
.scroll {{ max-height: none !important; }}
.beside {{ display: flex; flex-wrap: wrap; gap: 0 16px; align-items: flex-start; }}
.beside > * {{ flex: 1 1 340px; min-width: 0; }}
{embed.CHART_TEXT_STYLE}
</style>"""


class Chapter(NamedTuple):
    subjects: list[str]
    sections: dict[str, str]  # HTML by heading
    method: Sequence[str]  # HTML


def _of_results(results: pd.DataFrame, seen: Advised) -> Chapter:
    groups = seen.groups
    views = ["Overview", "Heatmap"] if any(len(group.records) > 1 for group in groups) else ["Overview"]
    charts = [embed.embedded(chart(groups, view, "samples_per_s")) for view in views]
    sections = {
        "Compared": fragments.ratios(groups),
        "Best setting": fragments.best_settings(seen.others) if groups else "<p>Nothing was measured.</p>",
        "Charts": '<div class="beside">{}</div>'.format("".join(charts)),
        "Failures": fragments.notes(groups, failures=True) or "<p>No setting failed.</p>",
        "Caveats": fragments.notes(groups, failures=False),
        "Every setting": fragments.settings_table(groups),
        "Machine": _conditions(results) if groups else "",
    }
    method = [*_TRIALS, _TIES] if seen.others else _TRIALS
    return Chapter(list(map(str, results["dataset"].unique())), sections, method)


def _of_advice(advice: Advice, card: Card) -> Chapter:
    labels = list(map(str, advice.results["dataset"].unique()))
    return Chapter(labels, {" for ".join(["Advice", *labels]): cards.framed(card)}, [_ADVICE])


def _of_diagnosis(diagnosis: Diagnosis) -> Chapter:
    return Chapter([], {"Diagnosis": embed.card(diagnosis._repr_card_())}, [_DIAGNOSIS])


def _of_watch(run: Watch) -> Chapter:
    html = cards.framed(run._repr_card_()) + embed.embedded(plot.timeline(run))
    return Chapter([run.label] if run.label else [], {"Watched run": html}, [_WATCH])


def _of_comparison(comparison: pd.DataFrame) -> Chapter:
    axes, known = [name for name in comparison.columns if name not in COMPARISON_COLUMNS], comparison.attrs
    rows: list[dict[Any, Any]] = completed(comparison).to_dict("records")
    names = list(dict.fromkeys(str(row["candidate"]) for row in rows))
    loaders = [f"{name}: {words}" for name, words in known.get("loaders", {}).items() if name in names]
    facts = [(name.capitalize(), str(known[name])) for name in CONTEXT if name in known]
    table = CardTable(
        ["Candidate", "Verdict"],
        ["Time", "Speedup", f"{SURE:.0%} interval"],
        [_comparison_row(row, axes) for row in rows],
    )
    notes = dict.fromkeys(f"{row['candidate']}: {row['note']}" for row in rows if row["note"])
    html = cards.framed(Card(headline=conclusion(comparison), sentences=loaders, facts=facts))
    if any(row["verdict"] != "baseline" and pd.notna(row["speedup"]) for row in rows):
        html += embed.embedded(plot.speedup(comparison))
    return Chapter(names, {"Comparison": html + table.html() + Card(notes=list(notes)).html()}, [_COMPARISON])


def _comparison_row(row: dict[Any, Any], axes: Sequence[str]) -> list[object]:
    name = ", ".join([str(row["candidate"]), *(f"{axis}={row[axis]}" for axis in axes)])
    verdict = "no verdict" if pd.isna(row["verdict"]) else row["verdict"]
    low, high = row["speedup_low"], row["speedup_high"]
    return [
        name,
        Cell(verdict, "bad" if verdict == "failed" else ""),
        Cell(duration(row["seconds"]), "unbroken") if pd.notna(row["seconds"]) else None,
        number(row["speedup"]) if pd.notna(row["speedup"]) else None,
        f"{number(low)} to {number(high)}" if low < high else None,
    ]


def _conditions(results: pd.DataFrame) -> str:
    names = [*CONTEXT, "isolation", "torch_version"]
    headings = ["Dataset", "Machine", "Device", "Step", "Ranks", "Isolation", "torch", "Date", "Trials"]
    each = []
    for values, trials in results.groupby(names, dropna=False, sort=False):
        day = trials["run"].astype("string").str[: len("YYYY-MM-DD")].min()
        label, *facts = zip(headings, map(str, [*values, day, len(trials)]), strict=True)
        each.append(cards.framed(Card(label=label[1], facts=facts)))
    return "".join(each)


def report(results: Any, path: str | os.PathLike[str]) -> None:
    """Write one offline HTML file.

    Args:
        results: Results as `explore` takes them, an `Advice`, a `Diagnosis`, a comparison, a watched run,
            or a list of those.
        path: The file, which ends in `.html`.
    """
    items = list(results) if isinstance(results, list | tuple) else [results]
    if not items:
        raise ValueError("The list is empty, so there is nothing to report. Pass at least one result.")
    advice = [item for item in items if isinstance(item, Advice)]
    frames = [
        each for each in items if not (isinstance(each, Advice | Diagnosis | Watch) or is_comparison(each))
    ]
    rows = _as_results(frames) if frames else to_frame()
    seen = advised(rows := reduce(with_repeats, (each.results for each in advice), rows), advice)
    parts = [chapter for item in items if (chapter := _chapter(item, seen))]
    if frames or len(rows):
        parts.append(_of_results(rows, seen))
    target = writable(path, ".html", ".htm")

    subjects = escape(", ".join(dict.fromkeys(name for part in parts for name in part.subjects)))
    method = "".join(f"<li>{line}</li>" for line in dict.fromkeys(n for part in parts for n in part.method))
    sections = [*(each for part in parts for each in part.sections.items()), ("Method", f"<ul>{method}</ul>")]
    body = cards.block(
        "<h1>Data loading report</h1>" + cards.tag("div", "quiet", subjects),
        *(f"<h2>{escape(heading)}</h2>{content}" for heading, content in sections if content),
    )
    title = f"<title>Data loading: {subjects}</title>"
    write_whole(target, f"{_HEAD}{title}{embed.library()}{body}{embed.DRAW}</html>".encode())


def _chapter(item: Any, seen: Advised) -> Chapter | None:
    if isinstance(item, Advice):
        return _of_advice(item, seen.cards[item])
    if isinstance(item, Diagnosis):
        return _of_diagnosis(item)
    if isinstance(item, Watch):
        return _of_watch(item)
    return _of_comparison(item) if is_comparison(item) else None


def _as_results(items: list[Any]) -> pd.DataFrame:
    sources.refuse_missing_paths(items)
    if (results := sources.as_results(items)) is None:
        stray = next(each for each in items if sources.as_results(each) is None)
        what = repr(os.fspath(stray)) if isinstance(stray, str | os.PathLike) else f"a {type(stray).__name__}"
        raise TypeError(
            f"Cannot report on {what} that is not results. Pass what sweep, load_results, tune, diagnose, "
            "compare or watch returns, or a list of those. A dict can name results only."
        )
    return results
