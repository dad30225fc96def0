"""The chart of one timed pass."""

from typing import TYPE_CHECKING

import numpy as np
import plotly.graph_objects as go

from dlkit.common.words import number
from dlkit.plot import theme
from dlkit.plot.figure import Figure
from dlkit.timing.result import Timing

if TYPE_CHECKING:
    from dlkit.watching.watch import Watch

_MOST_POINTS = 2000


def timeline(timing: "Timing | Watch") -> go.Figure:
    """For a watch, wait and step against time. For a `Timing`, samples delivered and each batch's wait."""
    if not isinstance(timing, Timing):
        from dlkit.plot.watch import watch_chart  # these need torch, which the other charts do not
        from dlkit.watching.watch import Watch

        if isinstance(timing, Watch):
            return watch_chart(timing)
        raise TypeError(
            f"timeline() takes what benchmark() or watch() returns, not a {type(timing).__name__}."
        )
    points = np.array([(0, 0, 0), *((b, s, clock - timing.start_time) for b, s, clock in timing.checkpoints)])
    batches, samples, seconds = points[:, 0], points[:, 1], points[:, 2] / 1e9
    start_up = (timing.first_batch_time - timing.start_time) / 1e9

    if timing.durations_ns is None:
        when, waits = seconds[1:], np.diff(seconds) / np.diff(batches)
        kind = "Wait" if len(waits) == timing.num_iter else "Mean wait"
    else:
        waits = np.asarray(timing.durations_ns) / 1e9
        when = np.cumsum(waits)
        kind = "Wait" if len(waits) <= _MOST_POINTS else "Longest wait"
        # Thinning keeps the longest wait of each stretch, since stalls are what this panel is for.
        stretches = np.array_split(np.arange(len(waits)), min(len(waits), _MOST_POINTS))
        kept = [stretch[waits[stretch].argmax()] for stretch in stretches]
        when, waits = when[kept], waits[kept]

    subtitle = (
        f"{timing.num_examples:,} samples in {timing.num_iter:,} batches and {number(seconds[-1])} s; "
        f"start-up, shaded, took {number(start_up)} s"
    )
    figure = Figure(layout=theme.layout("Samples delivered over time", theme.text(subtitle), height=460))
    figure.add_scatter(
        x=seconds.tolist(),
        y=samples.tolist(),
        name="samples",
        mode="lines",
        line={"color": theme.ACCENT, "shape": "hv"},
        hovertemplate="%{y:,} samples after %{x:.3g} s<extra></extra>",
    )
    figure.add_scatter(
        x=when.tolist(),
        y=(waits * 1000).tolist(),
        yaxis="y2",
        name="waits",
        mode="markers",
        marker={"color": theme.SCALE[2], "size": 5},
        cliponaxis=False,
        hovertemplate="%{y:.3g} ms at %{x:.3g} s<extra></extra>",
    )
    figure.add_shape(
        type="rect", x0=0, x1=start_up, y0=0, y1=1, yref="paper", fillcolor=theme.GRID, line_width=0
    )
    return figure.update_layout(
        showlegend=False,
        xaxis={"title": "Time (s)", "anchor": "y2", "range": [0, seconds[-1] * 1.02]},
        yaxis={"title": "Samples", "domain": [0.48, 1], "rangemode": "tozero"},
        yaxis2={"title": f"{kind} (ms)", "domain": [0, 0.4], "rangemode": "tozero"},
    )
