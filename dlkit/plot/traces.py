"""Settings as lines, marks and hover text. Traces are plain dicts until `grid` places them."""

from collections.abc import Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any

from dlkit.common.words import number
from dlkit.plot import theme
from dlkit.plot.metrics import Metric
from dlkit.results.columns import SETTING
from dlkit.results.groups import Group, describe
from dlkit.results.records import ResultRecord

Trace = dict[str, Any]

PINNING = {False: "off", True: "on"}
_MOST_IN_HOVER = 4
_setting_of = itemgetter(*SETTING)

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
    "failed": ({"symbol": "x", "size": 10, "color": theme.FAILED}, "✖ failed"),
    "skipped": ({"symbol": "circle-open", "size": 13, "color": theme.MUTED}, "○ skipped"),
}
RANKED = ("best", "tied")  # the marks of settings that worked


def line(points: Sequence[ResultRecord | None], metric: Metric, x: str, name: str, color: str) -> Trace:
    """A line with gaps at None and at settings that did not work."""
    trace: Trace = {
        "type": "scatter",
        "name": name,
        "mode": "lines+markers",
        "x": [_x(point, x) if point else None for point in points],
        "y": [value_of(point, metric) for point in points],
        "hovertext": [hover(point, metric) if point else "" for point in points],
        "hoverinfo": "text",
        "line": {"color": color},
    }
    sound = [point if point and is_sound(point, metric) else None for point in points]
    if any(point and point["repeats"] > 1 for point in sound):
        above, below = (
            [abs(p[f"{metric.column}_{end}"] - p[metric.column]) * metric.factor if p else 0 for p in sound]
            for end in ("high", "low")
        )
        trace["error_y"] = {"array": above, "arrayminus": below, "thickness": 1, "width": 2, "color": color}
    return trace


def marks(group: Group, records: list[ResultRecord], metric: Metric, x: str) -> list[Trace]:
    """The star, and the settings that did not work: at their figure if they have one, or on the axis."""
    spots: dict[str, dict[tuple[Any, float], list[ResultRecord]]] = {}
    for record in records:
        if (name := mark_of(record)) and (name not in RANKED or is_sound(record, metric)):
            value = record[metric.column] if name in (*RANKED, "wrong data") else None
            spot = (_x(record, x), (value or 0) * metric.factor)
            spots.setdefault(name, {}).setdefault(spot, []).append(record)
    return [
        markers(
            name,
            MARKS[name][0],
            [spot[0] for spot in marked],
            [spot[1] for spot in marked],
            [_hover_many(group, here, metric) for here in marked.values()],
        )
        for name, marked in sorted(spots.items(), key=lambda item: item[0] == "best")
    ]


def markers(name: str, marker: dict[str, Any], x: list[Any], y: list[Any], hovers: list[str]) -> Trace:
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


def mark_of(record: ResultRecord) -> str | None:
    if record["tied"]:
        return "best" if record["recommended"] else "tied"
    return {"ok": None, "wrong_data": "wrong data", "skipped": "skipped"}.get(record["status"], "failed")


def hover(record: ResultRecord, metric: Metric) -> str:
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
    lines = [theme.text(describe(dict(zip(SETTING, setting, strict=True)), SETTING))]
    return "<br>".join([*lines, f"<i>{theme.text(note, lines=8)}</i>"] if note else lines)


def _hover_many(group: Group, records: list[ResultRecord], metric: Metric) -> str:
    if len(records) == 1:
        return hover(records[0], metric)
    lines = [
        f"<b>{record['status']}</b> {theme.text(describe(record, group.naming_columns))}<br>"
        f"<i>{theme.text(record['note'], lines=2)}</i>"
        for record in records[:_MOST_IN_HOVER]
    ]
    if len(records) > _MOST_IN_HOVER:
        lines.append(f"and {len(records) - _MOST_IN_HOVER} more")
    return "<br>".join(lines)


def is_sound(record: ResultRecord, metric: Metric) -> bool:
    return bool(record["status"] == "ok" and record[metric.column] is not None)


def _x(record: ResultRecord, name: str) -> Any:
    return PINNING[record[name]] if name == "pin_memory" else record[name]


def value_of(record: ResultRecord | None, metric: Metric) -> float | None:
    return record[metric.column] * metric.factor if record and is_sound(record, metric) else None
