"""The explorer's controls, buttons and status line."""

from collections.abc import Callable, Mapping
from html import escape
from typing import Any

import ipywidgets as widgets

from dlkit.common import cards
from dlkit.common.words import plural
from dlkit.ui.controls import row
from dlkit.ui.kernel import in_colab
from dlkit.ui.state import State

# Each button's icon and tooltip.
_BUTTONS = {
    "Run": ("play", "Measure the chosen settings that have no result yet"),
    "Stop": ("stop", "End the measuring, and keep what is finished"),
    "Find best": ("magic", "Search workers, prefetch, persistence, pinning and threads"),
    "Run afresh": ("refresh", "Set the trials so far aside, and measure the chosen settings again"),
    "Restore": ("undo", "Bring the earlier trials back"),
    "Save CSV": ("table", "Save every trial in a new file"),
    "Save report": ("file", "Save every trial, and the answer of Find best, as a page to send"),
}


class Panel:
    """Widgets that `draw` sets from a state. `actions` says what each button does."""

    def __init__(self, state: State, actions: Mapping[str, Callable[[], object]]) -> None:
        self._buttons = buttons = {name: _button(name, actions[name]) for name in _BUTTONS}
        buttons["Run"].button_style = "primary"
        self._bar = widgets.FloatProgress(max=1, layout={"width": "auto", "height": "8px"})
        beside_a_button = {"flex": "1 1 180px", "margin": "2px 8px"}
        self._status, self._offer = widgets.HTML(layout=beside_a_button), widgets.HTML(layout=beside_a_button)
        self._message = widgets.HTML()
        self._restoring = row(buttons["Restore"], self._offer)
        controls, rows = state.controls, state.controls.choosing()
        if state.datasets:
            names = [
                name
                for name in ("Run", "Stop", "Find best", "Run afresh")
                if name != "Stop" or not in_colab()
            ]
            rows += [
                controls.folded(),
                row(*map(buttons.get, names), self._status),
                self._bar,
                self._restoring,
            ]
        rows += [
            row(controls.view, controls.metric, buttons["Save CSV"], buttons["Save report"]),
            self._message,
        ]
        self.widget = widgets.VBox(rows)

    def draw(self, state: State) -> None:
        job, runnable = state.job, not state.job and not state.problem
        pending = state.pending(state.results) if runnable else 0
        unchecked = runnable and not pending and any(map(state.unrehearsed, state.plans))
        is_deaf = job is not None and job.blocking
        enabled = {
            "Run": pending > 0 or unchecked,
            "Stop": job is not None,
            "Find best": runnable,
            "Run afresh": runnable and len(state.results) > 0,
            "Restore": not job,
            "Save CSV": len(state.results) > 0,
            "Save report": len(state.results) > 0 or bool(state.adviser.answers),
        }
        for name, button in self._buttons.items():
            button.disabled = is_deaf or not enabled[name]
        self._buttons["Stop"].layout.display = "none" if is_deaf else None
        state.controls.lock(settings=is_deaf or (job is not None and job.kind == "search"), view=is_deaf)
        self._bar.value, self._bar.layout.visibility = (job.share, "visible") if job else (0, "hidden")
        to_do = "Press Run to check the best settings." if unchecked else _to_do(state, pending)
        self._status.value = _text(str(job) if job else "" if state.problem else to_do)
        self._restoring.layout.display = None if len(state.earlier) else "none"
        self._offer.value = _text(_offer(state))
        said = state.problem or (_how_to_stop() if is_deaf else state.message)
        bad = isinstance(said, Exception)
        text = f"{type(said).__name__}: {said}" if bad else str(said)
        self._message.value = text and cards.block(cards.paragraph(text, "bad" if bad else ""))


def _to_do(state: State, pending: int) -> str:
    if not pending:
        return "All measured. Widen a slider."
    untried = state.pending(
        state.results.assign(status=state.results["status"].where(lambda s: s == "skipped", "ok"))
    )
    failed = f", of which {pending - untried:,} failed before" if untried < pending else ""
    return f"{plural(pending, 'trial')} to run{failed}"


def _offer(state: State) -> str:
    if state.earlier.empty:
        return ""
    labels = ", ".join(state.earlier["dataset"].unique())
    trials = plural(len(state.earlier), "earlier trial")
    return f"Not shown: {trials} of {labels}. Press Restore to get them back."


def _how_to_stop() -> str:
    where = "Runtime > Interrupt execution" if in_colab() else "the square button in the notebook's toolbar"
    return f"The controls are off meanwhile. To stop, interrupt the kernel: {where}. The trials are kept."


def _text(text: str) -> str:
    return text and f'<div class="tex2jax_ignore mathjax_ignore" style="line-height:1.4">{escape(text)}</div>'


def _button(name: str, action: Callable[[], object]) -> Any:
    icon, tooltip = _BUTTONS[name]
    button = widgets.Button(description=name, icon=icon, tooltip=tooltip, layout={"width": "118px"})
    button.on_click(lambda _: action())
    return button
