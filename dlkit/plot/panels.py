"""One group of settings as one panel of a chart."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

from dlkit.common.words import number, short
from dlkit.plot import theme
from dlkit.plot.metrics import METRICS, Metric
from dlkit.plot.traces import (
    MARKS,
    PINNING,
    RANKED,
    Trace,
    hover,
    is_sound,
    line,
    mark_of,
    markers,
    marks,
    value_of,
)
from dlkit.results.columns import SETTING
from dlkit.results.groups import Group, describe
from dlkit.results.records import ResultRecord

_TITLES = {"batch_size": "Batch size", "num_workers": "Workers"}
_all_but_pinning = itemgetter(*(name for name in SETTING if name != "pin_memory"))
# Counts beyond this are a search's doublings, and would crowd the low end of a linear axis.
_MOST_ON_LINEAR_AXIS = 16
_MOST_TICKS = 8
_CELL_ROOM = 84  # a label size that would fill the width of a phone with one label
_MOST_COLUMNS = 9  # that leave their labels legible
_NO_BATCH_SIZE = "Batch size was not varied: this loader makes its own batches, or none."


@dataclass
class Subplot:
    traces: list[Trace] = field(default_factory=list)
    xaxis: dict[str, Any] = field(default_factory=dict)
    # Left out where the vertical axis is the metric.
    yaxis: dict[str, Any] | None = None
    # The highest value drawn against the metric.
    top: float = 0
    # The title and the values of the ordered colours.
    key: tuple[str, Sequence[str]] | None = None
    heading: str = ""  # chart markup
    caption: str = ""
    footnotes: list[str] = field(default_factory=list)
    # Why there is nothing to draw, if so.
    absent: str = ""


def by_batch_size(group: Group, metric: Metric) -> Subplot:
    records = [record for record in group.records if record["batch_size"] is not None]
    if not records:
        return Subplot(absent=_NO_BATCH_SIZE)
    panel = _lines(group, records, metric, "batch_size", "num_workers")
    if len(records) < len(group.records):
        panel.footnotes.append("Settings with no batch size appear only against workers.")
    return panel


def by_workers(group: Group, metric: Metric) -> Subplot:
    return _lines(group, group.records, metric, "num_workers", "batch_size")


def overlaid(groups: Sequence[Group], metric: Metric, x: str) -> Subplot:
    """A line for each group, through its fastest setting at each `x`."""
    placed = [[record for record in group.records if record[x] is not None] for group in groups]
    if not (everything := [record for records in placed for record in records]):
        return Subplot(absent=_NO_BATCH_SIZE)
    panel = Subplot(xaxis=_axis(everything, x), top=_top(everything, metric))
    for group, records, color in zip(groups, placed, theme.DISTINCT, strict=False):
        fastest = _fastest(records, metric, x)
        if points := [fastest[place] for place in _values(records, x)]:
            panel.traces.append(line(points, metric, x, theme.text(group.name, None), color))
        panel.traces += marks(group, [r for r in records if r["recommended"] or not r["tied"]], metric, x)
    panel.footnotes.append("Each line joins its fastest setting at each point.")
    return panel


def by_pinning(group: Group, metric: Metric) -> Subplot:
    """A line for each pair of settings that differ in pinning alone."""
    twins: dict[tuple[Any, ...], dict[bool, ResultRecord]] = {}
    for record in group.records:
        twins.setdefault(_all_but_pinning(record), {})[record["pin_memory"]] = record
    tried = [(twin[False], twin[True]) for twin in twins.values() if len(twin) == 2]
    pairs = [pair for pair in tried if all(is_sound(record, metric) for record in pair)]
    if not pairs:
        return Subplot(absent=f"Pin memory is not compared: {_why_no_pairs(group)}.")

    counts = _values(group.records, "num_workers")
    panel = Subplot(xaxis={"title": {"text": "Pin memory"}, **_categories(list(PINNING.values()))})
    for count, color in zip(counts, theme.ordered_colors(len(counts)), strict=True):
        if points := [p for pair in pairs if pair[0]["num_workers"] == count for p in (*pair, None)]:
            panel.traces.append(line(points, metric, "pin_memory", f"num_workers={count}", color))
    drawn = [record for pair in tried for record in pair]
    panel.traces += marks(group, drawn, metric, "pin_memory")
    panel.top = _top(drawn, metric)
    panel.key = (_title(drawn, "num_workers"), [str(count) for count in counts])
    changes = [on[metric.column] / off[metric.column] - 1 for off, on in pairs if off[metric.column]]
    if changes:
        panel.caption = f"Pinning: {statistics.median(changes):+.0%}"
        panel.footnotes.append(
            "Pinning: the median change between settings that differ in nothing else, coloured by workers."
        )
    return panel


def as_heatmap(group: Group, metric: Metric) -> Subplot:
    """Rows are cheaper than columns, so many batch sizes run down the side."""
    sizes, counts = (len(_values(group.records, name)) for name in _TITLES)
    across, down = reversed(_TITLES) if sizes > max(counts, _MOST_TICKS - 1) else _TITLES
    columns, lines = _values(group.records, across), _values(group.records, down)
    cells = _fastest([*group.recommended, *group.records], metric, across, down)
    rows = [[cells.get((column, line)) for column in columns] for line in lines]
    values = [[value_of(record, metric) for record in row] for row in rows]
    trace: Trace = {
        "type": "heatmap",
        "x": list(map(_label, columns)),
        "y": list(map(_label, lines)),
        "z": values,
        "text": [[_cell(record, metric, len(columns)) for record in row] for row in rows],
        "texttemplate": "%{text}",
        "textfont": {"color": "#1c2128", "size": min(12, _CELL_ROOM // min(len(columns), _MOST_COLUMNS))},
        "hovertext": [[hover(record, metric) if record else "" for record in row] for row in rows],
        "hoverinfo": "text",
        "hoverongaps": False,
        "xgap": 2,
        "ygap": 2,
        "colorscale": list(theme.PALE_SCALE),
        "colorbar": {"title": {"text": metric.axis_title}},
    }
    xaxis, yaxis = (
        {"title": {"text": _title(group.records, name)}, "showgrid": False, **_categories(labels)}
        for name, labels in ((across, trace["x"]), (down, trace["y"]))
    )
    panel = Subplot([trace] if any(each is not None for row in values for each in row) else [], xaxis, yaxis)
    for name, (marker, _) in MARKS.items():
        if name not in RANKED and (marked := [r for r in cells.values() if mark_of(r) == name]):
            x, y = ([_label(record[axis]) for record in marked] for axis in (across, down))
            panel.traces.append(markers(name, marker, x, y, [hover(record, metric) for record in marked]))
    if any(record["tied"] for record in cells.values()):
        panel.footnotes.append("★ recommended, ≈ tied with the fastest")
    if others := _others(group):
        panel.footnotes.append(f"Each cell is the recommended setting, or the fastest over {others}.")
    return panel


def _lines(group: Group, records: list[ResultRecord], metric: Metric, x: str, hue: str) -> Subplot:
    """A line for each value of `hue`, through the fastest setting at each `x`."""
    fastest = _fastest(records, metric, x, hue)
    places, hues = _values(records, x), _values(records, hue)
    colors = dict(zip(hues, theme.ordered_colors(len(hues)), strict=True))
    key = _title(records, hue), [_label(value) for value in hues]
    panel = Subplot(xaxis=_axis(records, x), top=_top(records, metric), key=key)
    if slower := [r for r in records if is_sound(r, metric) and fastest[r[x], r[hue]] is not r]:
        hovers = [hover(record, metric) for record in slower]
        y = [value_of(record, metric) for record in slower]
        marker = {"size": 4, "opacity": 0.4, "color": theme.MUTED}
        panel.traces.append(markers("other settings", marker, [r[x] for r in slower], y, hovers))
        panel.footnotes.append(f"Lines join the fastest over {_others(group)}; grey dots are the rest.")
    for value, color in colors.items():
        points = [fastest[place, value] for place in places if (place, value) in fastest]
        if any(is_sound(point, metric) for point in points):
            panel.traces.append(line(points, metric, x, f"{hue}={value}", color))
    panel.traces += marks(group, records, metric, x)
    return panel


def _fastest(records: list[ResultRecord], metric: Metric, *names: str) -> dict[Any, ResultRecord]:
    """The setting that stands for each point: the fastest sound one, or else any."""
    chosen: dict[Any, ResultRecord] = {}
    point_of = itemgetter(*names)
    for record in sorted(records, key=lambda record: not is_sound(record, metric)):
        chosen.setdefault(point_of(record), record)
    return chosen


def _cell(record: ResultRecord | None, metric: Metric, columns: int) -> str:
    value = value_of(record, metric)
    if record is None or value is None:
        return ""
    figure = number(value) if columns <= 4 and value < 100_000 else short(value, digits=2)
    figure = figure if columns <= _MOST_COLUMNS else ""
    if record["recommended"]:
        return f"<b>★{figure}</b>"
    return f"≈{figure}" if record["tied"] else figure


def _why_no_pairs(group: Group) -> str:
    first = group.records[0]
    if "pin_memory" in group.varied:
        return "no setting was measured both with and without it"
    if str(first["device"]).startswith("mps") or str(first["machine"]).endswith("MPS"):
        return "Apple's MPS does not use it"
    if first["device"] == "cpu" and not first["pin_memory"]:
        return "it only speeds up copies to a GPU, and these trials used none"
    return f"only pin_memory={first['pin_memory']} was measured; sweep pin_memory=[False, True]"


def _top(records: list[ResultRecord], metric: Metric) -> float:
    return float(max(record[f"{metric.column}_high"] or 0 for record in records) * metric.factor)


def _values(records: Iterable[ResultRecord], name: str) -> list[Any]:
    return sorted({record[name] for record in records}, key=lambda value: -1 if value is None else value)


def _others(group: Group) -> str:
    return ", ".join(name for name in group.varied if name not in _TITLES)


def _label(value: int | None) -> str:
    return "none" if value is None else str(value)


def _title(records: Sequence[ResultRecord], name: str) -> str:
    return f"{_TITLES[name]} per rank" if any(record["ranks"] > 1 for record in records) else _TITLES[name]


def _axis(records: Sequence[ResultRecord], name: str) -> dict[str, Any]:
    title, values = {"title": {"text": _title(records, name)}}, _values(records, name)
    if name == "batch_size":
        return {**title, "type": "log", **_ticks(values[:: -(-len(values) // _MOST_TICKS)])}
    return title | (_categories(values) if values[-1] > _MOST_ON_LINEAR_AXIS else _ticks(values))


def _ticks(values: list[int]) -> dict[str, Any]:
    return {"tickvals": values, "ticktext": [str(value) for value in values], "zeroline": False}


def _categories(values: Any) -> dict[str, Any]:
    return {"type": "category", "categoryarray": values, "range": [-0.5, len(values) - 0.5]}


def headline(group: Group) -> str:
    """A group's recommended setting in a few words."""
    if not group.recommended:
        return "No setting can be recommended"
    chosen = group.recommended[0]
    speed = METRICS["samples_per_s"].format(chosen["samples_per_s"])
    return f"★ {speed} with {describe(chosen, group.naming_columns)}"
