"""The chart of a comparison."""

import math
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from dlkit.common.words import duration, number
from dlkit.plot import theme
from dlkit.plot.figure import Figure
from dlkit.results.comparison import COMPARISON_COLUMNS, completed, conclusion, is_comparison
from dlkit.timing.race import SURE

TITLE = "Speedup"
SYMBOLS = ("circle", "square", "diamond", "triangle-up", "triangle-down", "star", "hexagon")
LONGEST_LABEL = 22
STRIPE = "rgba(128, 136, 148, 0.08)"


def speedup(comparison: pd.DataFrame) -> go.Figure:
    """Draw each candidate's speedup over the baseline with its confidence interval, one line per point.

    A hollow mark is `no difference`. A red cross is a candidate that failed or gave other batches.
    """
    if not is_comparison(comparison):
        raise ValueError("speedup draws a frame from compare, which has the columns candidate and speedup.")
    rows = _shape(comparison := completed(comparison))
    baselines = rows.loc[rows["verdict"] == "baseline", "candidate"].unique()
    rivals = rows[
        ~rows["candidate"].isin(baselines) | rows["verdict"].isin(["faster", "slower", "no difference"])
    ]
    if rivals["speedup"].isna().all():
        return theme.message(TITLE, conclusion(comparison))

    points, names = list(rivals["point"].unique()), list(rivals["candidate"].unique())
    low, high = _span(rivals)
    against = ", ".join(map(str, baselines)) or "the baseline"
    key = theme.text(f"Bars are {SURE:.0%} confidence intervals. A hollow mark is no clear difference.")
    answer = f"<b>{theme.text(conclusion(comparison), theme.LINE_LENGTH - 4)}</b>"
    height = 190 + len(points) * (22 + 9 * len(names)) + 20 * (len(names) // 2)
    figure = Figure(layout=theme.layout(f"{TITLE} over {against}", answer, key, height=height))
    slot = rivals["candidate"].map({name: place for place, name in enumerate(names)}) - (len(names) - 1) / 2
    rivals = rivals.assign(y=rivals["point"].map(points.index) + slot * 0.7 / len(names))
    for place, name in enumerate(names):
        figure.add_trace(_marks(rivals[rivals["candidate"] == name], place, low, high))
    if rivals["faulty"].any():
        figure.add_trace(_crosses(rivals[rivals["faulty"]]))
    figure.add_vline(x=1, line={"color": theme.INK, "width": 1})
    for place in range(1, len(points), 2):
        figure.add_hrect(place - 0.5, place + 0.5, fillcolor=STRIPE, line_width=0, layer="below")
    ticks = _ticks(low, high)
    figure.update_xaxes(
        type="log",
        range=[math.log10(low), math.log10(high)],
        tickvals=ticks,
        ticktext=[f"{number(tick)}&#215;" for tick in ticks],
        title="Times as fast (log scale)",
    )
    figure.update_yaxes(
        range=[len(points) - 0.5, -0.5],
        tickvals=list(range(len(points))),
        ticktext=[theme.text(point, LONGEST_LABEL, lines=2) for point in points],
        showgrid=False,
        zeroline=False,
    )
    legend = {
        "orientation": "h",
        "x": 0,
        "xref": "container",
        "y": 0,
        "yref": "container",
        "yanchor": "bottom",
    }
    return figure.update_layout(showlegend=True, legend=legend)


def _shape(comparison: pd.DataFrame) -> pd.DataFrame:
    """The measured columns, with each row's point in words and whether the row is at fault."""
    axes = [name for name in comparison.columns if name not in COMPARISON_COLUMNS]
    rows = comparison[list(COMPARISON_COLUMNS)].copy()
    rows["point"] = [
        ", ".join(f"{axis}={comparison[axis].iloc[place]}" for axis in axes) for place in range(len(rows))
    ]
    rows["faulty"] = rows["speedup"].isna() | ~rows["same_output"].astype("boolean").fillna(True)
    return rows


def _span(rows: pd.DataFrame) -> tuple[float, float]:
    """The axis's ends: 1, every mark, and as much of the bars as leaves the marks legible."""
    least, most = min(rows["speedup"].min(), 1.0), max(rows["speedup"].max(), 1.0)
    low = max(min(rows["speedup_low"].min(), least), least / 2)
    high = min(max(rows["speedup_high"].max(), most), most * 2)
    margin = max(high / low, 1.5) ** 0.06
    return low / margin, high * margin


def _ticks(low: float, high: float) -> list[float]:
    """The finest round values that give at most six ticks."""
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    ladders = [[round(step * count, 2) for count in range(1, 100)] for step in (0.02, 0.05, 0.1, 0.25)]
    ladders = [ladder for ladder in ladders if ladder[0] * 2 <= low and high <= ladder[-1]]
    for leads in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
        ladders.append([lead * 10.0**power for power in decades for lead in leads])
    choices = [[tick for tick in ladder if low <= tick <= high] for ladder in ladders]
    return next((ticks for ticks in choices if len(ticks) <= 6), choices[-1])


def _marks(rows: pd.DataFrame, place: int, low: float, high: float) -> go.Scatter:
    name = rows["candidate"].iloc[0]
    color, symbol = theme.DISTINCT[place % len(theme.DISTINCT)], SYMBOLS[place % len(SYMBOLS)]
    # Solid marks go first, because the legend shows the first mark's symbol.
    rows = rows.dropna(subset="speedup").sort_values(
        "verdict", key=lambda verdicts: verdicts == "no difference"
    )
    return go.Scatter(
        name=theme.text(name, theme.TITLE_LENGTH, lines=1),
        x=rows["speedup"].tolist(),
        y=rows["y"].tolist(),
        mode="markers",
        marker={
            "color": color,
            "size": 8,
            "symbol": [
                f"{symbol}-open" if verdict == "no difference" else symbol for verdict in rows["verdict"]
            ],
            "line": {"color": color, "width": 1.5},
        },
        error_x={
            "array": (rows["speedup_high"].clip(upper=high) - rows["speedup"]).tolist(),
            "arrayminus": (rows["speedup"] - rows["speedup_low"].clip(lower=low)).tolist(),
            "color": color,
            "thickness": 1.2,
            "width": 0,
        },
        hovertext=[_hover(row) for row in rows.to_dict("records")],
        hoverinfo="text",
    )


def _crosses(rows: pd.DataFrame) -> go.Scatter:
    return go.Scatter(
        name="no verdict, or wrong output",
        x=rows["speedup"].fillna(1).tolist(),
        y=rows["y"].tolist(),
        mode="markers",
        marker={"symbol": "x-thin", "size": 11, "line": {"color": theme.FAILED, "width": 2}},
        hovertext=[_hover(row) for row in rows.to_dict("records")],
        hoverinfo="text",
    )


def _hover(row: dict[Any, Any]) -> str:
    lines = [f"<b>{theme.text(row['candidate'])}</b>", theme.text(row["point"])]
    if not pd.isna(row["speedup"]):
        ratio, low, high = (number(row[name]) for name in ("speedup", "speedup_low", "speedup_high"))
        lines.append(f"{ratio}&#215; ({low} to {high}): {theme.text(row['verdict'])}")
    if not pd.isna(row["seconds"]):
        lines.append(f"{duration(row['seconds'])} a pass")
    return "<br>".join(filter(None, [*lines, theme.text(row["note"], lines=5)]))
