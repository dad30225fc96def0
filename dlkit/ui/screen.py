"""The two ways that the explorer's view reaches a notebook.

The live view is a widget, whose messages still arrive after the page is reloaded. The saved view is two plain
outputs, its words and a picture of its chart, which need no kernel and no script. The live one hides them.
"""

import base64
import importlib.util
import threading
import time
import uuid
from functools import cache
from typing import Any

import ipywidgets as widgets
from IPython.display import DisplayHandle
from traitlets import List, Unicode

from dlkit.common import cards
from dlkit.common.progress import show
from dlkit.plot.figure import Output, as_interactive, as_picture
from dlkit.ui.embed import CHART_TEXT_STYLE
from dlkit.ui.kernel import in_colab, is_unattended
from dlkit.ui.view import View

_WIDGET = "application/vnd.jupyter.widget-view+json"
_NO_PICTURE: Output = {"text/plain": ""}, {}
SAVED = "This is a saved explorer. To get its controls back, run the cell again."
_MEASURING = (
    "It is measuring: {}. If you have reloaded the page, the controls come back when that ends. If the "
    "kernel has stopped, run the cell again."
)

# What a browser needs to load the chart library, and then to redraw.
_FIRST_DRAW_S = 2.0
_REDRAW_S = 0.3

# The picture stands in for the chart where plotly's extension is missing. A chart's text needs 360 pixels.
_LIVE_STYLE = """<style>
body:has(.live-NAME:not(.jupyter-widgets-disconnected))
  :is(OUTPUT:has(.saved-NAME), OUTPUT:has(.saved-NAME) + OUTPUT),
.live-NAME.jupyter-widgets-disconnected,
.dlkit-chart:has(.jp-RenderedPlotly) .widget-image,
.dlkit-chart .widget-output:not(:has(.jp-RenderedPlotly)) { display: none !important; }
.dlkit-chart { container-type: inline-size; }
@container (width < 360px) { .dlkit-chart .widget-output { zoom: 0.72; } }
@container (width < 260px) { .dlkit-chart .widget-output { zoom: 0.6; } }
.dlkit-explorer .widget-html-content { min-width: 0; }
</style>""".replace("OUTPUT", ":is(.jp-OutputArea-child, .output_container)").replace(
    "</", CHART_TEXT_STYLE + "</"
)

# It hides the error that JupyterLab shows for a widget with no kernel. And if the cell is the active one, it
# brings the first chart into view.
_SCRIPT = """document.head.insertAdjacentHTML("beforeend", `<style>.jp-OutputArea-child:has(
  + .jp-OutputArea-child .saved-NAME):not(:has(.live-NAME)) { display: none; }</style>`);
const waiting = setInterval(() => {
  const live = document.querySelector(".live-NAME"), chart = live?.querySelector(".dlkit-chart");
  if (!chart) return;
  clearInterval(waiting);
  const isBelow = chart.getBoundingClientRect().top > innerHeight - 300;
  if (isBelow && live.closest(".jp-mod-active.jp-Cell")) live.scrollIntoView();
}, 300);
setTimeout(() => clearInterval(waiting), 120000);"""

# A reloaded JupyterLab drops updates to a plain output, so this writes them into its notebook.
_KEEP_SAVED = """export default {
  initialize({ model }) {
    const keep = () => {
      for (const { outputs } of model.widget_manager?.context?.model.cells ?? []) {
        for (let at = 0; at < (outputs?.length ?? 0) - 1; at++) {
          if (!String(outputs.get(at).data["text/html"]).includes(model.get("mark"))) continue;
          model.get("saved").forEach(([data, metadata], more) => {
            const old = outputs.get(at + more).toJSON();
            const differs = Object.keys({ ...data, ...old.data }).some(kind => old.data[kind] !== data[kind]);
            if (differs) outputs.set(at + more, { ...old, data, metadata });
          });
        }
      }
    };
    model.on("change:saved", keep);
    keep();
  },
};"""


class Screen:
    """Shows some controls above a view. In Colab there is only the saved view."""

    def __init__(self, controls: Any) -> None:
        self._name = uuid.uuid4().hex
        self._live = None if in_colab() else _Live(_LIVE_STYLE.replace("NAME", self._name))
        self._root = widgets.VBox(
            [controls, *(self._live.rows if self._live else ())], layout={"max_width": "980px"}
        )
        self._root.add_class("dlkit-explorer").add_class(f"live-{self._name}")
        self._handles: Any = [DisplayHandle(), DisplayHandle()]  # type: ignore[no-untyped-call]
        self._interacts = self._live is not None and not is_unattended()
        self._keeper = _keeper()(mark=f"saved-{self._name}") if self._interacts and _keeper() else None
        self._view, self._shown, self._drawn_by = View(), False, 0.0
        self._drawn: tuple[str, Output] = "", _NO_PICTURE  # a figure as JSON, and its picture

    def show(self) -> None:
        if self._live:
            show({"application/javascript": _SCRIPT.replace("NAME", self._name), "text/plain": ""})
        show(
            {
                _WIDGET: {"model_id": self._root.model_id, "version_major": 2, "version_minor": 0},
                "text/plain": "",
            }
        )
        for handle, (data, metadata) in zip(self._handles, self._draw(), strict=True):
            handle.display(data, metadata=metadata, raw=True)
        self._shown, self._drawn_by = True, time.monotonic() + _FIRST_DRAW_S

    def fill(self, view: View) -> None:
        """Replace the view. An explorer that is not shown draws nothing."""
        self._view = view
        if self._shown:
            for handle, (data, metadata) in zip(self._handles, self._draw(), strict=True):
                handle.update(data, metadata=metadata, raw=True)
            self._drawn_by = max(self._drawn_by, time.monotonic() + _REDRAW_S)

    def let_draw(self, stop: threading.Event) -> None:
        """Give the browser time to draw, since it often shares its cores with the next trial."""
        if self._interacts:  # or there is no browser, or it is on another machine
            stop.wait(max(0, self._drawn_by - time.monotonic()))

    def _draw(self) -> list[Output]:
        """Bring the live view up to date, and return the saved one."""
        view, spec = self._view, self._view.figure.to_json() if self._view.figure else ""
        if self._live:
            self._live.set_words(view)
        if spec != self._drawn[0]:
            if self._live and self._interacts:
                self._live.set_figure(view.figure)
            self._drawn = spec, as_picture(view.figure) if view.figure else _NO_PICTURE
        picture, line = self._drawn[1], _MEASURING.format(view.progress) if view.progress else SAVED
        above = (
            (cards.paragraph(line, "quiet") if self._live else "") + cards.label(view.subject) + view.above
        )
        html = cards.tag("div", f"saved-{self._name}", cards.block(above, view.beside, view.below))
        saved = [({"text/html": html, "text/plain": view.text}, {}), picture]
        if self._live:
            self._live.picture.value = base64.b64decode(picture[0].get("image/png", ""))
        if self._keeper:
            self._keeper.saved = saved
        return saved


class _Live:
    def __init__(self, style: str) -> None:
        self._above, self._below = widgets.HTML(), widgets.HTML()
        self._beside = widgets.HTML(layout={"flex": "1 1 290px", "min_width": "0"})
        self._figure = widgets.Output()
        self.picture = widgets.Image(layout={"width": "560px", "max_width": "100%", "height": "auto"})
        self._chart = widgets.VBox(
            [self._figure, self.picture], layout={"flex": "2 1 400px", "min_width": "0"}
        )
        self._chart.add_class("dlkit-chart")
        self._both = widgets.HBox(layout={"align_items": "flex-start", "grid_gap": "0 12px"})
        self.rows = [self._above, self._both, self._below, widgets.HTML(style, layout={"display": "none"})]

    def set_words(self, view: View) -> None:
        for widget, html in (
            (self._above, view.above),
            (self._beside, view.beside),
            (self._below, view.below),
        ):
            widget.value, widget.layout.display = cards.block(html), None if html else "none"
        parts = [self._chart, self._beside] if view.figure else []
        self._both.children = parts[::-1] if view.answer_first else parts
        self._both.layout.flex_flow = "row-reverse wrap" if view.answer_first else "row wrap"

    def set_figure(self, figure: Any) -> None:
        output = {"output_type": "display_data", "metadata": {}}
        self._figure.outputs = (output | {"data": as_interactive(figure)},) if figure else ()
        # The page then does not jump while the chart is replaced.
        self._figure.layout.min_height = f"{figure.layout.height}px" if figure else None


@cache
def _keeper() -> Any:
    """Return the class of an unseen widget that runs `_KEEP_SAVED`, if anywidget is installed."""
    if importlib.util.find_spec("anywidget") is None:
        return None
    traits = {"mark": Unicode().tag(sync=True), "saved": List().tag(sync=True)}
    return type("Keeper", (importlib.import_module("anywidget").AnyWidget,), {"_esm": _KEEP_SAVED, **traits})
