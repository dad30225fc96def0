"""The chart of a watched run."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go

from dlkit.common.words import plural
from dlkit.plot import theme
from dlkit.plot.figure import Figure
from dlkit.timing.costs import STALL_S
from dlkit.timing.trace import SECOND
from dlkit.watching.card import describe_stall
from dlkit.watching.record import Record, Rows, as_spans, merged
from dlkit.watching.stalls import Stall, accumulation
from dlkit.watching.watch import Watch
from dlkit.watching.whole import Span, epochs_of

_TITLE = "Wait and step over time"
_MOST_SPANS = 1000
_MOST_EPOCHS = 60
_HEADROOM = 1.3  # the axis reaches this far above the batches that did not stall
_STALL_MARKS = {
    "data": ("Data stall", theme.FAILED, "circle"),
    "restart": ("Slow start", theme.BEST, "diamond"),
    "loop": ("Loop stall", theme.SCALE[0], "square"),
}


def watch_chart(run: Watch) -> go.Figure:
    """Draw the loader that took longest, under the stalls of all the loaders."""
    if not (records := [each for each in run.records() if each.read().totals.batches]):
        return theme.message(_TITLE, "No batch has been seen.")
    whole = run.session.whole()
    history = records[0].read()
    spans, totals = _spans(records[0]), history.totals
    size = round(totals.batches / len(spans))
    name = ", ".join(filter(None, [run.label, records[0].name]))
    subtitle = f"{name}: {plural(totals.batches, 'batch')}, {totals.wait_fraction:.0%} waiting"
    stalls = [
        (stall, each.name if len(records) > 1 else "")
        for each in run.records()
        for stall in each.read().stalls
    ]
    figure = Figure(layout=theme.layout(_TITLE, theme.text(subtitle, lines=3), height=480 if stalls else 400))

    seconds = spans["time"] / SECOND
    step, wait = (1000 * spans[column] / spans["batches"] / SECOND for column in ("step", "wait"))
    stalled = np.searchsorted(
        seconds, [stall.time_s for stall in history.stalls if stall.ended or stall.cause == "loop"]
    )
    others = [
        span
        for each in run.session.ranked()
        if each is not records[0]
        for span in epochs_of(each.read())
        if span[1] - span[0] > STALL_S
    ]
    breaks = np.unique(np.searchsorted(seconds, [end for _, end in whole.pauses]))  # no line crosses a pause
    calm = np.delete(highest := np.maximum(step, wait), stalled)
    top = _HEADROOM * float((calm if len(calm) else highest).max())
    for label, values, color in (("Step", step, theme.ACCENT), ("Wait", wait, theme.BEST)):
        without_stalls = [each if each <= top else None for each in values.tolist()]
        figure.add_scatter(
            x=_broken(seconds.tolist(), breaks),
            y=_broken(without_stalls, breaks),
            customdata=_broken(spans["epoch"].tolist(), breaks),
            name=label,
            mode="lines" if len(spans) > 40 else "lines+markers",
            line={"color": color, "width": 1.5},
            hovertemplate=label + " %{y:.3g} ms at %{x:,.2f} s, in epoch %{customdata}<extra></extra>",
        )
    _mark_epochs(figure, spans)
    _shade(figure, "Pause", whole.pauses, "rgba(128, 136, 148, 0.18)")
    if records[0].interleaved <= totals.batches / 2:  # or else the loop draws on all at once
        _shade(figure, "Other loaders", others, "rgba(53, 128, 221, 0.1)")
    _mark_stalls(figure, stalls)
    return figure.update_layout(
        xaxis={"title": "Time (s)", "range": [0, 1.01 * whole.spans[-1][1]]},
        yaxis={
            "title": f"ms a batch, mean of {size:,}" if size > 1 else "ms a batch",
            "domain": [0, 0.68 if stalls else 1],
            "range": [0, top],
        },
        yaxis2={"title": "Stall (s)", "domain": [0.76, 1], "rangemode": "tozero", "visible": bool(stalls)},
        legend={"orientation": "h", "y": -0.18, "yanchor": "top", "x": 0},
    )


def _broken(values: list[Any], places: Rows) -> list[Any]:
    """Put a gap before each of these places."""
    for place in reversed(places[(places > 0) & (places < len(values))].tolist()):
        values.insert(place, None)
    return values


def _shade(figure: go.Figure, name: str, spans: Sequence[Span], color: str) -> None:
    longest = sorted(spans, key=lambda span: span[0] - span[1])[:_MOST_EPOCHS]
    look = {
        "type": "rect",
        "y0": 0,
        "y1": 1,
        "yref": "paper",
        "fillcolor": color,
        "line": {"width": 0},
        "layer": "below",
        "name": name,
    }
    figure.layout.shapes += tuple(
        look | {"x0": start, "x1": end, "showlegend": not number}
        for number, (start, end) in enumerate(longest)
    )


def _spans(record: Record) -> Rows:
    """Return runs of whole rounds and whole accumulations, whose mean shows the pace and not the bursts."""
    history = record.read()
    if history.kept < history.totals.batches:
        return history.spans
    rows = history.rows
    size = math.lcm(record.workers or 1, accumulation(history.recent["step"]))
    size = size if len(rows) >= 8 * size else 1
    return merged(as_spans(rows), size * math.ceil(len(rows) / size / _MOST_SPANS))


def _mark_epochs(figure: go.Figure, spans: Rows) -> None:
    ends = np.flatnonzero(np.diff(spans["epoch"]))
    times = spans["time"][ends[:: max(1, math.ceil(len(ends) / _MOST_EPOCHS))]] / SECOND
    line = {"color": theme.MUTED, "width": 1, "dash": "dot"}
    look = {"type": "line", "y0": 0, "y1": 1, "yref": "paper", "line": line, "name": "End of an epoch"}
    figure.layout.shapes = [
        look | {"x0": at, "x1": at, "showlegend": not n} for n, at in enumerate(times.tolist())
    ]


def _mark_stalls(figure: go.Figure, stalls: Sequence[tuple[Stall, str]]) -> None:
    for cause, (label, color, symbol) in _STALL_MARKS.items():
        if own := [(stall, loader) for stall, loader in stalls if stall.cause == cause]:
            figure.add_scatter(
                x=[stall.time_s for stall, _ in own],
                y=[stall.seconds for stall, _ in own],
                text=[theme.text(describe_stall(*each)) for each in own],
                yaxis="y2",
                name=label,
                mode="markers",
                marker={"color": color, "symbol": symbol, "size": 8},
                cliponaxis=False,
                hovertemplate="%{text}<extra></extra>",
            )
