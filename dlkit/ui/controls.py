"""The explorer's inputs, read as a sweep's arguments and as a filter on results."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import ipywidgets as widgets
import pandas as pd

from dlkit.plot.charts import CHARTS
from dlkit.plot.metrics import METRICS

_BOTH = (False, True)
_SWITCH = {"Off": (False,), "On": (True,), "Both": _BOTH}
# The folded options: a sweep's argument, its label, and its choices besides leaving it alone.
_RARER: dict[str, tuple[str, dict[str, Any]]] = {
    "repeats": ("Repeats", {str(count): count for count in (1, 2, 3, 5, 10)}),
    "step": ("Training step", {f"{ms} ms a batch": ms / 1000 for ms in (5, 20, 50, 100, 250)}),
    "prefetch_factor": ("Prefetch factor", {"1": 1, "2": 2, "4": 4, "8": 8, "1, 2, 4 and 8": (1, 2, 4, 8)}),
    "persistent_workers": ("Persistent workers", _SWITCH),
    "torch_threads": ("Torch threads", {"1": 1, "2": 2, "4": 4, "1, 2 and 4": (1, 2, 4)}),
    "in_order": ("In order", _SWITCH),
    "shuffle": ("Shuffle", {"Off": False, "On": True}),
    "budget_s": ("Time limit", {"10 s": 10, "30 s": 30, "2 min": 120, "10 min": 600}),
}
_DEFAULT = "Default"  # a menu whose value is None shows nothing
_LABEL = {"description_width": "82px"}


class Range:
    """A two-handled slider over some values of a setting. With no values it is disabled."""

    def __init__(self, description: str, values: Iterable[int], ends: Sequence[int] = ()) -> None:
        self._values = sorted({*values, *ends})
        ends = ends or self._values
        self.widget = widgets.SelectionRangeSlider(
            description=description,
            options=self._values if ends else ["none"],
            value=(min(ends), max(ends)) if ends else ("none", "none"),
            continuous_update=False,
            style=_LABEL if len(description) < 12 else {"description_width": "initial"},
            layout={"flex": "1 1 380px", "width": "auto", "min_width": "0"},
        )
        self._placed = self.widget.value

    @property
    def was_moved(self) -> bool:
        """By the user."""
        return bool(self.widget.value != self._placed)

    @property
    def chosen(self) -> list[int]:
        low, high = self.widget.index
        return self._values[low : high + 1]

    def cover(self, column: "pd.Series[int]") -> None:
        """Widen the range to take in these values."""
        if self._values:
            ends, was_moved = [*self.chosen, *column.dropna().tolist()], self.was_moved
            self._values = sorted({*self._values, *ends})
            self.widget.options = self._values
            self.widget.value = (min(ends), max(ends))
            self._placed = None if was_moved else self.widget.value

    def admits(self, column: "pd.Series[int]") -> "pd.Series[bool]":
        if not self._values:
            return pd.Series(True, index=column.index)
        return column.between(*self.widget.value).fillna(True).astype(bool)


class Controls:
    """The widgets that say what to measure and what to show."""

    def __init__(
        self,
        batch_size: Range,
        num_workers: Range,
        pinning: Sequence[bool],
        pin_problem: str | None,
        datasets: Sequence[str],
        machines: Sequence[str] = (),
    ) -> None:
        self.batch_size, self.num_workers = batch_size, num_workers
        self.pin_memory = _dropdown("Pin memory", _SWITCH, value=tuple(sorted(pinning)))
        if pin_problem:
            self.pin_memory = _dropdown("Pin memory", {pin_problem: tuple(pinning)})
        self.dataset = _dropdown("Dataset", dict(_picks(datasets)))
        self.machine = _dropdown("Machine", dict(_picks(machines)))
        for picker in (self.dataset, self.machine):
            picker.layout.display = None if len(picker.options) > 1 else "none"
        self.view = _dropdown("View", {view: view for view in (*CHARTS, "Table")}, flex="1 1 190px")
        self.metric = _dropdown(
            "Metric", {metric.axis_title: name for name, metric in METRICS.items()}, flex="1 1 250px"
        )
        self.rarer = {
            name: _dropdown(label, {_DEFAULT: _DEFAULT, **choices}, style={"description_width": "125px"})
            for name, (label, choices) in _RARER.items()
        }

    def observe(self, choice_changed: Callable[[], None], view_changed: Callable[[], None]) -> None:
        for widget in self._choosing_settings():
            widget.observe(lambda _: choice_changed(), "value")
        for widget in (self.dataset, self.machine, self.view, self.metric):
            widget.observe(lambda _: view_changed(), "value")

    def lock(self, *, settings: bool, view: bool) -> None:
        """Disable the controls that choose settings, those that choose the view, and any with no choice."""
        for widget in self._choosing_settings():
            widget.disabled = settings or len(widget.options) < 2
        for widget in (self.dataset, self.machine, self.view):
            widget.disabled = view
        self.metric.disabled = view or self.view.value not in CHARTS

    def cover(self, rows: pd.DataFrame) -> None:
        """Widen the sliders and the picker to take in these trials."""
        self.batch_size.cover(rows["batch_size"])
        self.num_workers.cover(rows["num_workers"])
        known = self.dataset.options[0][1]
        if new := [label for label in rows["dataset"].unique() if label not in known]:
            self.dataset.options, self.dataset.index = _picks([*known, *new]), 0
            self.dataset.layout.display = None

    def axes(self) -> dict[str, Any]:
        """What the sliders and the pin-memory menu ask for."""
        axes = {"num_workers": self.num_workers.chosen, "pin_memory": self.pin_memory.value}
        return {**axes, "batch_size": self.batch_size.chosen} if self.batch_size.chosen else axes

    def options(self) -> dict[str, Any]:
        """The folded options that were changed."""
        return {name: widget.value for name, widget in self.rarer.items() if widget.value != _DEFAULT}

    def picks(self, results: pd.DataFrame) -> "pd.Series[bool]":
        """Mark the rows of the chosen datasets and machines."""
        picked = pd.Series(True, index=results.index)
        for column, picker in (("dataset", self.dataset), ("machine", self.machine)):
            picked &= results[column].isin(picker.value) | (not picker.index)
        return picked

    def admits(self, results: pd.DataFrame) -> "pd.Series[bool]":
        """Mark the rows that the sliders and the pin-memory menu allow."""
        return (
            self.batch_size.admits(results["batch_size"])
            & self.num_workers.admits(results["num_workers"])
            & results["pin_memory"].isin(self.pin_memory.value)
        )

    def choosing(self) -> list[Any]:
        """The rows of widgets that choose settings."""
        return [
            row(self.batch_size.widget, self.num_workers.widget),
            row(self.pin_memory, self.dataset, self.machine),
        ]

    def folded(self) -> Any:
        fold = widgets.Accordion([row(*self.rarer.values())])
        fold.set_title(0, "More options")
        fold.selected_index = None
        return fold

    def _choosing_settings(self) -> list[Any]:
        return [self.batch_size.widget, self.num_workers.widget, self.pin_memory, *self.rarer.values()]


def row(*children: Any) -> Any:
    return widgets.HBox(children, layout={"flex_flow": "row wrap", "align_items": "center"})


def _dropdown(description: str, options: Mapping[str, Any], flex: str = "1 1 300px", **traits: Any) -> Any:
    layout = {"flex": flex, "width": "auto", "max_width": "456px", "min_width": "0"}
    traits = {"style": _LABEL, "layout": layout, **traits}
    return widgets.Dropdown(description=description, options=list(options.items()), **traits)


def _picks(names: Sequence[str]) -> list[tuple[str, tuple[str, ...]]]:
    each = [(name, (name,)) for name in names] if len(names) > 1 else []
    return [(f"All {len(names)}, on one scale", tuple(names)), *each]
