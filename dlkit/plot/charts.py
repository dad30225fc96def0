"""The charts of a results frame."""

import textwrap
from collections.abc import Callable, Sequence

import pandas as pd
import plotly.graph_objects as go

from dlkit.plot import panels, theme
from dlkit.plot.grid import Cell, draw
from dlkit.plot.metrics import Metric, metric_named
from dlkit.plot.panels import Panel
from dlkit.results.groups import Group, split

View = Callable[[Group, Metric], Panel]

# The left and right edges of panels that share one axis, by how many there are.
_SHARING = {1: [(0.0, 1.0)], 2: [(0.0, 0.48), (0.52, 1.0)], 3: [(0.0, 0.39), (0.42, 0.81), (0.84, 1.0)]}
_SIDE_BY_SIDE = [(0.0, 0.44), (0.56, 1.0)]
_HEADING_LENGTH = 46
_MOST_IN_OVERVIEW = 8


def overview(results: pd.DataFrame, *, metric: str = "samples_per_s") -> go.Figure:
    """Throughput, or another `metric` column, against batch size, against workers, and by pin memory."""
    views = [panels.by_batch_size, panels.by_workers, panels.by_pinning]
    return _chart(results, metric, "by loader setting", views)


def batch_size(results: pd.DataFrame, *, metric: str = "samples_per_s") -> go.Figure:
    """Throughput, or another `metric` column, against batch size, with a line for each worker count."""
    return _chart(results, metric, "by batch size", [panels.by_batch_size])


def workers(results: pd.DataFrame, *, metric: str = "samples_per_s") -> go.Figure:
    """Throughput, or another `metric` column, against workers, with a line for each batch size."""
    return _chart(results, metric, "by workers", [panels.by_workers])


def pin_memory(results: pd.DataFrame, *, metric: str = "samples_per_s") -> go.Figure:
    """Throughput, or another `metric` column, for settings measured both with and without pinning."""
    return _chart(results, metric, "with and without pin memory", [panels.by_pinning])


def heatmap(results: pd.DataFrame, *, metric: str = "samples_per_s") -> go.Figure:
    """Throughput, or another `metric` column, for each batch size and worker count."""
    return _chart(results, metric, "by batch size and workers", [panels.as_heatmap])


def _chart(results: pd.DataFrame, metric_name: str, against: str, views: Sequence[View]) -> go.Figure:
    metric = metric_named(metric_name)
    title = f"{metric.name} {against}"
    groups = split(results, metric_name)
    if not groups:
        return theme.message(title, "There are no results to show.")
    if all(r["status"] == "ok" and r[metric_name] is None for group in groups for r in group.records):
        return theme.message(title, f"These results have no figure for {metric_name}.")

    if len(views) > 1 and len(groups) > _MOST_IN_OVERVIEW:
        return _recommended_of_each(groups, metric)

    columns = [[view(group, metric) for view in views] for group in groups]
    if all(panel.absent for column in columns for panel in column):
        return theme.message(title, " ".join(_attributed(groups, [column[0].absent for column in columns])))
    subtitle = theme.text(groups[0].shared, theme.LINE_LENGTH, lines=2)
    if len(groups) == 1:
        subtitle += "<br>" + theme.text(panels.headline(groups[0]), theme.LINE_LENGTH)

    rows: list[list[Cell]] = []
    footnotes: list[str] = []
    for start in range(0, len(groups), len(_SIDE_BY_SIDE)):
        neighbours = slice(start, start + len(_SIDE_BY_SIDE))
        shown = []
        for row in zip(*columns[neighbours], strict=True):
            if len(views) > 1 and all(panel.absent for panel in row):
                footnotes += _attributed(groups[neighbours], [panel.absent for panel in row])
            else:
                shown.append(row)
        rows += _side_by_side(groups[neighbours], shown) if len(groups) > 1 else [_one_row(groups[0], shown)]
    footnotes += filter(None, map(_remark, groups))
    return draw(rows, metric, title, subtitle, footnotes)


def _recommended_of_each(groups: Sequence[Group], metric: Metric) -> go.Figure:
    """A bar for each group, where their panels would fill many screens."""
    values = [group.recommended[0][metric.column] if group.recommended else None for group in groups]
    places = list(range(len(groups)))
    bars = go.Bar(
        x=[(value or 0) * metric.factor for value in values],
        y=places,
        orientation="h",
        text=["no figure" if value is None else metric.format(value) for value in values],
        hovertext=[_heading(group) for group in groups],
        hoverinfo="text",
    )
    subtitle = f"There are {len(groups)} to compare. Select up to {_MOST_IN_OVERVIEW} to see every setting."
    layout = theme.layout(
        f"{metric.name} of each recommended setting", subtitle, height=130 + 32 * len(groups)
    )
    names = [theme.text(group.name, _HEADING_LENGTH, lines=2) for group in groups]
    layout["xaxis"] = {"title": {"text": metric.axis_title}}
    layout["yaxis"] = {"tickvals": places, "ticktext": names, "autorange": "reversed", "showgrid": False}
    return go.Figure(bars, layout)


def _side_by_side(groups: Sequence[Group], rows: Sequence[Sequence[Panel]]) -> list[list[Cell]]:
    return [
        [
            Cell(panel, group.records[0]["dataset"], *edges, heading="" if depth else _heading(group))
            for panel, group, edges in zip(row, groups, _SIDE_BY_SIDE, strict=False)
        ]
        for depth, row in enumerate(rows)
    ]


def _one_row(group: Group, views: Sequence[Sequence[Panel]]) -> list[Cell]:
    dataset = group.records[0]["dataset"]
    # The third panel shows pinning. It needs no legend, as it uses the colours of the first.
    return [
        Cell(panel, dataset, *edges, labelled=place == 0, keyed=place < 2)
        for place, ((panel,), edges) in enumerate(zip(views, _SHARING[len(views)], strict=True))
    ]


def _heading(group: Group) -> str:
    name = theme.text(group.name, _HEADING_LENGTH, lines=3)
    return f"<b>{name}</b><br>{theme.text(panels.headline(group), _HEADING_LENGTH)}"


def _remark(group: Group) -> str:
    """The star's caveat, or why there is no star, for readers of a picture, who cannot hover."""
    first = [*group.recommended, *group.records][0]
    if not first["note"]:
        return ""
    said = f"{'★' if first['recommended'] else first['status'] + ':'} {first['note']}"
    return textwrap.shorten(
        " · ".join(filter(None, [group.name, said])), 3 * theme.LINE_LENGTH, placeholder=" …"
    )


def _attributed(groups: Sequence[Group], sentences: Sequence[str]) -> list[str]:
    """A sentence for each group, said once if it is the same for all."""
    if len(set(sentences)) == 1:
        return [sentences[0]]
    return [f"{group.name}. {sentence}" for group, sentence in zip(groups, sentences, strict=True)]
