"""One group of settings as one panel of a chart. Traces are plain dicts until `grid` places them."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from operator import itemgetter
from typing import Any

from dlkit.common.words import number
from dlkit.plot import theme
from dlkit.plot.metrics import METRICS, Metric
from dlkit.results.columns import SETTING
from dlkit.results.groups import Group, Record, describe

Trace = dict[str, Any]

_TITLES = {"batch_size": "Batch size", "num_workers": "Workers"}
_PINNING = {False: "off", True: "on"}
_MOST_IN_HOVER = 4
_setting_of = itemgetter(*SETTING)
_all_but_pinning = itemgetter(*(name for name in SETTING if name != "pin_memory"))
# Counts beyond this are a search's doublings, and would crowd the low end of a linear axis.
_MOST_ON_LINEAR_AXIS = 16

# Each mark's trace name, its look, and what the footnote says of it.
MARKS: dict[str, tuple[dict[str, Any], str]] = {
    "best": ({"symbol": "star", "size": 17, "color": theme.BEST}, "★ recommended"),
    "tied": (
        {"symbol": "circle-open", "size": 12, "color": theme.BEST, "line": {"width": 1.5}},
        "○ tied with the fastest",
    ),
    "wrong data": (
        {"symbol": "diamond-open", "size": 9, "color": theme.FAILED, "line": {"width": 1.5}},
        "◇ delivered wrong data",
    ),
    "failed": ({"symbol": "x", "size": 10, "color": theme.FAILED}, "✖ failed (hover for why)"),
    "skipped": ({"symbol": "circle-open", "size": 13, "color": theme.MUTED}, "○ skipped"),
}
_RANKED = ("best", "tied")  # the marks of settings that worked


@dataclass
class Panel:
    traces: list[Trace] = field(default_factory=list)
    xaxis: dict[str, Any] = field(default_factory=dict)
    # Left out where the vertical axis is the metric.
    yaxis: dict[str, Any] | None = None
    # The highest value drawn against the metric.
    top: float = 0
    # The title and the values of the ordered colours.
    key: tuple[str, Sequence[str]] | None = None
    caption: str = ""
    footnotes: list[str] = field(default_factory=list)
    # Why there is nothing to draw, if so.
    absent: str = ""


def by_batch_size(group: Group, metric: Metric) -> Panel:
    records = [record for record in group.records if record["batch_size"] is not None]
    if not records:
        return Panel(absent="Batch size was not varied: this loader makes its own batches, or none.")
    panel = _lines(group, records, metric, "batch_size", "num_workers")
    sizes = _values(records, "batch_size")
    ticks = sizes[:: -(-len(sizes) // 9)]
    panel.xaxis = {"title": {"text": "Batch size"}, "type": "log", **_ticks(ticks)}
    if len(records) < len(group.records):
        panel.footnotes.append("Settings with no batch size appear only against workers.")
    return panel


def by_workers(group: Group, metric: Metric) -> Panel:
    panel = _lines(group, group.records, metric, "num_workers", "batch_size")
    counts = _values(group.records, "num_workers")
    panel.xaxis = {"title": {"text": "Workers"}, **_ticks(counts)}
    if counts[-1] > _MOST_ON_LINEAR_AXIS:
        panel.xaxis = {"title": {"text": "Workers"}, **_categories(counts)}
    return panel


def by_pinning(group: Group, metric: Metric) -> Panel:
    """A line for each pair of settings that differ in pinning alone."""
    twins: dict[tuple[Any, ...], dict[bool, Record]] = {}
    for record in group.records:
        twins.setdefault(_all_but_pinning(record), {})[record["pin_memory"]] = record
    tried = [(twin[False], twin[True]) for twin in twins.values() if len(twin) == 2]
    pairs = [pair for pair in tried if all(_sound(record, metric) for record in pair)]
    if not pairs:
        return Panel(absent=f"Pin memory is not compared: {_why_no_pairs(group)}.")

    counts = _values(group.records, "num_workers")
    panel = Panel(xaxis={"title": {"text": "Pin memory"}, **_categories(list(_PINNING.values()))})
    for count, color in zip(counts, theme.ordered_colors(len(counts)), strict=True):
        if points := [p for pair in pairs if pair[0]["num_workers"] == count for p in (*pair, None)]:
            panel.traces.append(_line(points, metric, "pin_memory", f"num_workers={count}", color))
    drawn = [record for pair in tried for record in pair]
    panel.traces += _marks(group, drawn, metric, "pin_memory")
    panel.top = _top(drawn, metric)
    panel.key = ("Workers", [str(count) for count in counts])
    changes = [on[metric.column] / off[metric.column] - 1 for off, on in pairs if off[metric.column]]
    if changes:
        panel.caption = f"Pinning: {statistics.median(changes):+.0%}"
        panel.footnotes.append(
            "Pinning: the median change between settings that differ in nothing else, coloured by workers."
        )
    return panel


def as_heatmap(group: Group, metric: Metric) -> Panel:
    sizes, counts = _values(group.records, "batch_size"), _values(group.records, "num_workers")
    cells = _fastest([*group.recommended, *group.records], metric, "batch_size", "num_workers")
    rows = [[cells.get((size, count)) for size in sizes] for count in counts]
    values = [[_y(record, metric) for record in row] for row in rows]
    crowded = len(sizes) > (5 if group.name else 11)
    trace: Trace = {
        "type": "heatmap",
        "x": [_label(size) for size in sizes],
        "y": [_label(count) for count in counts],
        "z": values,
        "text": [[_cell(record, metric, crowded) for record in row] for row in rows],
        "texttemplate": "%{text}",
        "textfont": {"color": "#1c2128", "size": 9 if crowded else 12},
        "hovertext": [[_hover(record, metric) if record else "" for record in row] for row in rows],
        "hoverinfo": "text",
        "hoverongaps": False,
        "xgap": 2,
        "ygap": 2,
        "colorscale": list(theme.PALE_SCALE),
        "colorbar": {"title": {"text": metric.axis_title}, "nticks": 4},
    }
    panel = Panel(
        [trace] if any(value is not None for row in values for value in row) else [],
        xaxis={"title": {"text": "Batch size"}, "showgrid": False, **_categories(trace["x"])},
        yaxis={"title": {"text": "Workers"}, "showgrid": False, **_categories(trace["y"])},
    )
    for name, (marker, _) in MARKS.items():
        if name not in _RANKED and (marked := [r for r in cells.values() if _mark(r) == name]):
            x, y = ([_label(record[axis]) for record in marked] for axis in _TITLES)
            panel.traces.append(_markers(name, marker, x, y, [_hover(record, metric) for record in marked]))
    if any(record["tied"] for record in cells.values()):
        panel.footnotes.append(
            "★ is the recommended setting, and ≈ marks those that are tied with the fastest."
        )
    if others := _others(group):
        panel.footnotes.append(f"Each cell is the recommended setting, or the fastest over {others}.")
    return panel


def _lines(group: Group, records: list[Record], metric: Metric, x: str, hue: str) -> Panel:
    """A line for each value of `hue`, through the fastest setting at each `x`."""
    fastest = _fastest(records, metric, x, hue)
    places, hues = _values(records, x), _values(records, hue)
    colors = dict(zip(hues, theme.ordered_colors(len(hues)), strict=True))
    panel = Panel(top=_top(records, metric), key=(_TITLES[hue], [_label(value) for value in hues]))
    if slower := [r for r in records if _sound(r, metric) and fastest[r[x], r[hue]] is not r]:
        hovers = [_hover(record, metric) for record in slower]
        y = [_y(record, metric) for record in slower]
        marker = {"size": 4, "opacity": 0.4, "color": theme.MUTED}
        panel.traces.append(_markers("other settings", marker, [r[x] for r in slower], y, hovers))
        panel.footnotes.append(f"Lines join the fastest over {_others(group)}; grey dots are the rest.")
    for value, color in colors.items():
        points = [fastest[place, value] for place in places if (place, value) in fastest]
        if any(_sound(point, metric) for point in points):
            panel.traces.append(_line(points, metric, x, f"{hue}={value}", color))
    panel.traces += _marks(group, records, metric, x)
    return panel


def _fastest(records: list[Record], metric: Metric, *names: str) -> dict[tuple[Any, ...], Record]:
    """The setting that stands for each point: the fastest sound one, or else any."""
    chosen: dict[tuple[Any, ...], Record] = {}
    point_of = itemgetter(*names)
    for record in sorted(records, key=lambda record: not _sound(record, metric)):
        chosen.setdefault(point_of(record), record)
    return chosen


def _line(points: Sequence[Record | None], metric: Metric, x: str, name: str, color: str) -> Trace:
    """A line with gaps at None and at settings that did not work."""
    trace: Trace = {
        "type": "scatter",
        "name": name,
        "mode": "lines+markers",
        "x": [_x(point, x) if point else None for point in points],
        "y": [_y(point, metric) for point in points],
        "hovertext": [_hover(point, metric) if point else "" for point in points],
        "hoverinfo": "text",
        "line": {"color": color},
    }
    sound = [point if point and _sound(point, metric) else None for point in points]
    if any(point and point["repeats"] > 1 for point in sound):
        above, below = (
            [abs(p[f"{metric.column}_{end}"] - p[metric.column]) * metric.factor if p else 0 for p in sound]
            for end in ("high", "low")
        )
        trace["error_y"] = {"array": above, "arrayminus": below, "thickness": 1, "width": 2, "color": color}
    return trace


def _marks(group: Group, records: list[Record], metric: Metric, x: str) -> list[Trace]:
    """The star, and the settings that did not work: at their figure if they have one, or on the axis."""
    spots: dict[str, dict[tuple[Any, float], list[Record]]] = {}
    for record in records:
        if (name := _mark(record)) and (name not in _RANKED or _sound(record, metric)):
            value = record[metric.column] if name in (*_RANKED, "wrong data") else None
            spot = (_x(record, x), (value or 0) * metric.factor)
            spots.setdefault(name, {}).setdefault(spot, []).append(record)
    return [
        _markers(
            name,
            MARKS[name][0],
            [spot[0] for spot in marked],
            [spot[1] for spot in marked],
            [_hover_many(group, here, metric) for here in marked.values()],
        )
        for name, marked in sorted(spots.items(), key=lambda item: item[0] == "best")
    ]


def _markers(name: str, marker: dict[str, Any], x: list[Any], y: list[Any], hovers: list[str]) -> Trace:
    return {
        "type": "scatter",
        "name": name,
        "mode": "markers",
        "marker": marker,
        "x": x,
        "y": y,
        "hovertext": hovers,
        "hoverinfo": "text",
        "cliponaxis": False,
    }


def _mark(record: Record) -> str | None:
    if record["tied"]:
        return "best" if record["recommended"] else "tied"
    return {"ok": None, "wrong_data": "wrong data", "skipped": "skipped"}.get(record["status"], "failed")


def _hover(record: Record, metric: Metric) -> str:
    lines = []
    if record["status"] != "ok":
        lines.append(f"<b>{record['status']}</b>")
    if (value := record[metric.column]) is not None:
        lines.append(f"<b>{metric.format(value)}</b>")
        if record["repeats"] > 1:
            low, high = (record[f"{metric.column}_{end}"] * metric.factor for end in ("low", "high"))
            lines[-1] += f" ({number(low)} to {number(high)} over {record['repeats']} repeats)"
    return "<br>".join([*lines, _details(_setting_of(record), record["note"])])


@lru_cache(maxsize=2**14)  # each setting is drawn in up to three panels
def _details(setting: tuple[Any, ...], note: str | None) -> str:
    record, names = dict(zip(SETTING, setting, strict=True)), list(SETTING)
    lines = [theme.text(describe(record, part)) for part in (names[:3], names[3:6], names[6:])]
    return "<br>".join([*lines, f"<i>{theme.text(note, 64, lines=6)}</i>"] if note else lines)


def _hover_many(group: Group, records: list[Record], metric: Metric) -> str:
    if len(records) == 1:
        return _hover(records[0], metric)
    lines = [
        f"<b>{record['status']}</b> {theme.text(describe(record, group.naming_columns))}<br>"
        f"<i>{theme.text(record['note'], 64, lines=2)}</i>"
        for record in records[:_MOST_IN_HOVER]
    ]
    if len(records) > _MOST_IN_HOVER:
        lines.append(f"and {len(records) - _MOST_IN_HOVER} more")
    return "<br>".join(lines)


def _cell(record: Record | None, metric: Metric, crowded: bool) -> str:
    value = _y(record, metric)
    if record is None or value is None:
        return ""
    figure = number(value)
    if value >= (1000 if crowded else 100_000):
        size, suffix = (1e6, "M") if value >= 1e6 else (1e3, "k")
        figure = number(float(f"{value / size:.{2 if crowded else 3}g}")) + suffix
    return f"<b>★{figure}</b>" if record["recommended"] else "≈" * record["tied"] + figure


def _why_no_pairs(group: Group) -> str:
    first = group.records[0]
    if "pin_memory" in group.varied:
        return "no setting was measured both with and without it"
    if str(first["device"]).startswith("mps") or str(first["machine"]).endswith("MPS"):
        return "Apple's MPS does not use it"
    if first["device"] == "cpu" and not first["pin_memory"]:
        return "it only speeds up copies to a GPU, and these trials used none"
    return f"only pin_memory={first['pin_memory']} was measured; sweep pin_memory=[False, True]"


def _sound(record: Record, metric: Metric) -> bool:
    return bool(record["status"] == "ok" and record[metric.column] is not None)


def _x(record: Record, name: str) -> Any:
    return _PINNING[record[name]] if name == "pin_memory" else record[name]


def _y(record: Record | None, metric: Metric) -> float | None:
    return record[metric.column] * metric.factor if record and _sound(record, metric) else None


def _top(records: list[Record], metric: Metric) -> float:
    return float(max(record[f"{metric.column}_high"] or 0 for record in records) * metric.factor)


def _values(records: Iterable[Record], name: str) -> list[Any]:
    return sorted({record[name] for record in records}, key=lambda value: -1 if value is None else value)


def _others(group: Group) -> str:
    return ", ".join(name for name in group.varied if name not in _TITLES)


def _label(value: int | None) -> str:
    return "none" if value is None else str(value)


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
    return f"Recommended: {speed} with {describe(chosen, group.naming_columns)}"
