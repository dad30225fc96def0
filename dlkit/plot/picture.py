"""A picture of one of our figures, made without a browser. It knows the parts of plotly that they use."""

import io
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import plotly.graph_objects as go
from PIL import Image

from dlkit.common.writing import replacing
from dlkit.plot import theme
from dlkit.plot.axes import Axis
from dlkit.plot.canvas import Canvas, rgba

Spec = Mapping[str, Any]

WIDTH = 560
TICK_SIZE, TITLE_SIZE = 11, 12
LEGEND_ROW = 20
KEY_STRIPES = 48


def picture(figure: go.Figure, kind: str = "png") -> bytes:
    """Draw a figure as a "png" that is clear behind, or as a "jpeg" on white."""
    image, file = _Drawing(figure).image(), io.BytesIO()
    if kind == "png":
        image.quantize(method=Image.Quantize.FASTOCTREE).save(file, kind)
    else:
        _on_white(image).save(file, kind, quality=70, optimize=True)
    return file.getvalue()


def save(figure: go.Figure, path: Path) -> None:
    """Write a picture on white, of the kind that the file's name says."""
    with replacing(path) as file:
        _on_white(_Drawing(figure).image()).save(file, "png" if path.suffix.lower() == ".png" else "jpeg")


def _on_white(image: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


class _Drawing:
    def __init__(self, figure: go.Figure) -> None:
        self._layout = layout = figure.layout.to_plotly_json()
        self._traces = [trace.to_plotly_json() for trace in figure.data]
        for trace, color in zip(self._traces, cycle(theme.DISTINCT)):
            marker, line = trace.setdefault("marker", {}), trace.setdefault("line", {})
            line.setdefault("color", marker.get("color") or marker.get("line", {}).get("color") or color)
            marker.setdefault("color", line["color"])
        values = defaultdict[str, list[Any]](list)
        for trace in self._traces:
            for name in "xy":
                values[trace.get(f"{name}axis", name)] += trace[name]
            if trace["type"] == "bar":
                values["x"].append(0)
        self._axes = {
            name: Axis(layout.get(f"{name[0]}axis{name[1:]}", {}), own) for name, own in values.items()
        }
        self._canvas, margin = Canvas(WIDTH, layout["height"]), layout["margin"]
        self._legend = list(self._legend_places())
        below = margin["b"] + LEGEND_ROW * len({row for _, _, row in self._legend})
        self._top, self._bottom = margin["t"], layout["height"] - below
        upright = [axis for name, axis in self._axes.items() if name[0] == "y"]
        for axis in upright:
            axis.span(self._bottom, self._top)
        self._left, self._right = max(margin["l"], *map(self._room_for, upright)), WIDTH - margin["r"]
        self._outdent = self._left - margin["l"]
        for axis in (axis for axis in self._axes.values() if axis not in upright):
            axis.span(self._left, self._right)

    def image(self) -> Image.Image:
        title = self._layout["title"]
        self._canvas.text(title["text"], 4, 12, title["font"]["size"], "left top")
        for shape in self._layout.get("shapes", ()):
            self._shape(shape)
        for name, axis in self._axes.items():
            if axis.spec.get("visible", True):
                (self._axis_across if name[0] == "x" else self._axis_up)(axis)
        draw = {"scatter": self._scatter, "bar": self._bars, "heatmap": self._heatmap}
        for trace in self._traces:
            draw[trace["type"]](trace, *(self._axes[trace.get(f"{name}axis", name)] for name in "xy"))
        for note in self._layout.get("annotations", ()):
            self._annotation(note)
        for entry, left, row in self._legend:
            self._legend_entry(
                entry, left, self._bottom + self._layout["margin"]["b"] + LEGEND_ROW * (row + 0.3)
            )
        return self._canvas.image()

    def _room_for(self, axis: Axis) -> float:
        ticks = axis.ticks() if axis.spec.get("visible", True) else []
        widest = max((self._canvas.width_of(text, TICK_SIZE) for _, text in ticks), default=0)
        return widest + (30 if axis.title else 12)

    def _axis_up(self, axis: Axis) -> None:
        for value, text in axis.ticks():
            y = axis.at(value)
            if axis.spec.get("showgrid", True):
                self._canvas.line([self._left, self._right], [y, y], theme.GRID)
            self._canvas.text(text, self._left - 7, y, TICK_SIZE, "right middle")
        self._canvas.upright_text(axis.title, 10, (axis.start + axis.end) / 2, TITLE_SIZE)

    def _axis_across(self, axis: Axis) -> None:
        up, free_from = self._axes[axis.spec.get("anchor", "y")], 0.0
        for value, text in axis.ticks():
            x, half = axis.at(value), self._canvas.width_of(text, TICK_SIZE) / 2
            if axis.spec.get("showgrid", True):
                self._canvas.line([x, x], [up.start, up.end], theme.GRID)
            if x - half >= free_from:
                self._canvas.text(text, min(x, WIDTH - half), up.start + 6, TICK_SIZE, "center top")
                free_from = x + half + 4
        self._canvas.text(axis.title, (axis.start + axis.end) / 2, up.start + 26, TITLE_SIZE, "center top")

    def _scatter(self, trace: Spec, across: Axis, up: Axis) -> None:
        marker, line, mode = trace["marker"], trace["line"], trace.get("mode", "lines+markers")
        if "colorbar" in marker:
            self._key(marker, marker["cmin"], marker["cmax"])
            return
        x, y = list(map(across.at, trace["x"])), list(map(up.at, trace["y"]))
        for place, ends in _errors(trace, "x"):
            self._canvas.line(list(map(across.at, ends)), [y[place]] * 2, line["color"])
        for place, ends in _errors(trace, "y"):
            self._canvas.line([x[place]] * 2, list(map(up.at, ends)), line["color"])
        if "lines" in mode:
            stepped = np.repeat(x, 2)[1:].tolist(), np.repeat(y, 2)[:-1].tolist()
            path_x, path_y = stepped if line.get("shape") == "hv" else (x, y)
            self._canvas.line(path_x, path_y, line["color"], line.get("width", 2))
        symbols = _for_each(marker.get("symbol", "circle"), len(x))
        if "markers" in mode:
            for symbol in set(symbols):
                own = [[each[at] for at in range(len(x)) if symbols[at] == symbol] for each in (x, y)]
                self._canvas.marks(own[0], own[1], marker["color"], marker.get("size", 6), symbol)

    def _bars(self, trace: Spec, across: Axis, up: Axis) -> None:
        colors = _for_each(trace["marker"]["color"], len(trace["x"]))
        for value, place, text, color in zip(trace["x"], trace["y"], trace["text"], colors, strict=True):
            x, y, half = across.at(value), up.at(place), 0.4 * up.step
            self._canvas.box(across.at(0), y - half, x, y + half, color)
            self._canvas.text(text, x + 4, y, TITLE_SIZE, "left middle")

    def _heatmap(self, trace: Spec, across: Axis, up: Axis) -> None:
        low, high, font = trace["zmin"], trace["zmax"], trace["textfont"]
        wide, tall = across.step / 2 - 1, up.step / 2 - 1
        for y, values, texts in zip(map(up.at, trace["y"]), trace["z"], trace["text"], strict=True):
            for x, value, text in zip(map(across.at, trace["x"]), values, texts, strict=True):
                if value is not None:
                    color = _color_at(
                        trace["colorscale"], (value - low) / (high - low) if high > low else 0.5
                    )
                    self._canvas.box(x - wide, y - tall, x + wide, y + tall, color)
                    self._canvas.text(text, x, y, font["size"], color=font["color"])
        self._key(trace, low, high)

    def _key(self, colored: Spec, low: float, high: float) -> None:
        bar = colored["colorbar"]
        length, top = bar["len"] * (self._right - self._left), self._paper_y(bar["y"]) - 24
        stripes = KEY_STRIPES if "z" in colored else round(high)
        for stripe in range(stripes):
            left, right = (round(self._left + length * each / stripes) for each in (stripe, stripe + 1))
            color = _color_at(colored["colorscale"], (stripe + 0.5) / stripes)
            self._canvas.box(left, top, right, top + bar["thickness"], color)
        self._canvas.text(bar["title"]["text"], self._left, top - 2, TICK_SIZE, "left bottom")
        for value, text in zip(bar["tickvals"], bar["ticktext"], strict=True):
            share = (value - low) / (high - low) if high > low else 0.5
            self._canvas.text(text, self._left + length * share, top + bar["thickness"] + 2, 10, "center top")

    def _shape(self, shape: Spec) -> None:
        x = [self._x(shape[name], shape.get("xref", "x")) for name in ("x0", "x1")]
        y = [self._y(shape[name], shape.get("yref", "y")) for name in ("y0", "y1")]
        if shape["type"] == "rect":
            self._canvas.box(x[0], y[0], x[1], y[1], shape["fillcolor"])
        else:
            line = shape["line"]
            self._canvas.line(x, y, line["color"], line.get("width", 1), dotted="dash" in line)

    def _annotation(self, note: Spec) -> None:
        x = self._x(note["x"], note.get("xref", "x")) + note.get("xshift", 0)
        y = self._y(note["y"], note.get("yref", "y")) - note.get("yshift", 0)
        anchor = f"{note.get('xanchor', 'center')} {note.get('yanchor', 'middle')}"
        size = note.get("font", {}).get("size", TITLE_SIZE)
        self._canvas.text(note["text"], x - self._outdent if "xshift" in note else x, y, size, anchor)

    def _legend_places(self) -> Iterator[tuple[Spec, float, int]]:
        """Yield each entry with its left end and its row."""
        if "legend" not in self._layout:
            return
        shapes = [each for each in self._layout.get("shapes", ()) if each.get("showlegend")]
        left, row = 8.0, 0
        for entry in [*self._traces, *shapes]:
            width = 42 + self._canvas.width_of(entry["name"], TITLE_SIZE)
            if left + width > WIDTH:
                left, row = 8, row + 1
            yield entry, left, row
            left += width

    def _legend_entry(self, entry: Spec, left: float, y: float) -> None:
        if "fillcolor" in entry:
            self._canvas.box(left, y - 6, left + 20, y + 6, entry["fillcolor"])
        elif entry.get("mode") == "markers":
            marker = entry["marker"]
            symbol = [*_for_each(marker.get("symbol", "circle"), 1), "circle"][0]
            self._canvas.marks([left + 10], [y], marker["color"], marker.get("size", 6), symbol)
        else:
            line = entry["line"]
            self._canvas.line([left, left + 20], [y, y], line["color"], 1.5, dotted="dash" in line)
        self._canvas.text(entry["name"], left + 26, y, TITLE_SIZE, "left middle")

    def _x(self, value: float, reference: str) -> float:
        if reference in self._axes:
            return self._axes[reference].at(value)
        return float(self._left + value * (self._right - self._left))

    def _y(self, value: float, reference: str) -> float:
        return self._axes[reference].at(value) if reference in self._axes else self._paper_y(value)

    def _paper_y(self, share: float) -> float:
        return float(self._bottom + share * (self._top - self._bottom))


def _for_each(given: str | Sequence[str], count: int) -> Sequence[str]:
    return [given] * count if isinstance(given, str) else given


def _errors(trace: Spec, name: str) -> Iterator[tuple[int, list[float]]]:
    """Yield each point that has an error bar along this axis, with the bar's ends."""
    if bars := trace.get(f"error_{name}"):
        for place, (value, more, less) in enumerate(
            zip(trace[name], bars["array"], bars["arrayminus"], strict=True)
        ):
            if value is not None and math.isfinite(more + less):
                yield place, [value - less, value + more]


def _color_at(scale: Sequence[Any], share: float) -> str:
    places, colors = zip(*scale, strict=True)
    channels = list(zip(*map(rgba, colors), strict=True))[:3]
    return "rgb({:.0f}, {:.0f}, {:.0f})".format(*(255 * np.interp(share, places, each) for each in channels))
