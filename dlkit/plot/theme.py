"""The look that every chart shares.

Backgrounds are transparent and every colour is of middling lightness, so that one figure, and its stored
picture, reads on light and dark pages alike.
"""

import html
import textwrap
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import plotly.graph_objects as go
from plotly.colors import sample_colorscale

from dlkit.common import cards

INK = "#78808c"
GRID, ACCENT, BEST, FAILED = cards.GRID, cards.ACCENT, cards.BEST, cards.FAILED
GOOD = "#1fa971"
MUTED = "#98a0ab"
SCALE = ("#7451d1", ACCENT, "#14a3ad", "#4cb861", "#bdbb24")
# The same hues for areas that carry dark text.
PALE_SCALE = ("#b9a8f2", "#8dbcf7", "#6fd5da", "#9cdfa2", "#f0ec72")

# Pixels above the plot, for a title and one line of subtitle, and the height of a further line.
TOP = 70
LINE = 16
# Characters of small text that fit a chart 700 pixels wide.
LINE_LENGTH = 105

_FONT = "system-ui, -apple-system, 'Segoe UI', Roboto, Helvetica, Arial, sans-serif"
_AXIS = {
    "gridcolor": GRID,
    "linecolor": GRID,
    "zerolinecolor": GRID,
    "automargin": True,
    "title": {"standoff": 8, "font": {"size": 12}},
    "tickfont": {"size": 11},
    # Transparent ticks keep the labels clear of marks that sit on the axis.
    "ticks": "outside",
    "tickcolor": "rgba(0, 0, 0, 0)",
}
_TEMPLATE = {
    "layout": {
        "font": {"family": _FONT, "size": 12, "color": INK},
        "paper_bgcolor": "rgba(0, 0, 0, 0)",
        "plot_bgcolor": "rgba(0, 0, 0, 0)",
        "colorway": [ACCENT, GOOD, BEST, SCALE[0], SCALE[2], FAILED],
        "xaxis": _AXIS,
        "yaxis": _AXIS,
        "hovermode": "closest",
        "hoverlabel": {
            "align": "left",
            "bgcolor": "#22272e",
            "bordercolor": INK,
            "font": {"family": _FONT, "size": 12, "color": "#f0f3f6"},
        },
        "modebar": {"bgcolor": "rgba(0, 0, 0, 0)", "color": MUTED, "activecolor": ACCENT},
    }
}


def layout(title: str, subtitle: str = "", *, height: int = 420) -> dict[str, Any]:
    """The layout of a chart, as `go.Figure(layout=...)` or `update_layout` takes it.

    `title` and `subtitle` are chart markup: pass anything a user wrote through `text` first.
    """
    heading = f"<b>{title}</b>"
    if subtitle:
        heading += f'<br><span style="font-size:12px">{subtitle}</span>'
    return {
        "template": _TEMPLATE,
        "height": height,
        "margin": {"l": 64, "r": 20, "t": TOP + LINE * subtitle.count("<br>"), "b": 52},
        "title": {
            "text": heading,
            "font": {"size": 15},
            "x": 0,
            "y": 1,
            "xanchor": "left",
            "yanchor": "top",
            "pad": {"l": 10, "t": 26 if subtitle else 14},
        },
        "uirevision": title,
    }


def message(title: str, reason: str) -> go.Figure:
    """A short figure that says why there is nothing to draw."""
    # JupyterLab draws nothing for a figure with no trace.
    figure = go.Figure(go.Scatter(x=[], y=[]), layout(title, height=170))
    figure.update_layout(xaxis_visible=False, yaxis_visible=False, margin={"l": 20, "t": 44, "b": 20})
    figure.add_annotation(text=text(reason, 90), x=0.5, y=0.5, xref="paper", yref="paper", showarrow=False)
    return figure


@lru_cache(maxsize=4096, typed=True)  # notes recur over thousands of points, and wrapping is slow
def text(value: object, width: int | None = None, *, lines: int | None = None) -> str:
    """A user's words as chart markup that shows them literally, wrapped at `width` and cut after `lines`."""
    words = str(value)
    parts = textwrap.wrap(words, width, max_lines=lines, placeholder=" …") if width else [words]
    # Plotly typesets whatever stands between two dollar signs.
    return "<br>".join(html.escape(part, quote=False).replace("$", "&#36;") for part in parts)


def ordered_colors(count: int) -> Sequence[str]:
    """Colours for `count` ordered values, from the lowest to the highest."""
    if count < 2:
        return [ACCENT] * count
    return list(sample_colorscale(list(SCALE), count))
