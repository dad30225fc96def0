"""The explorer: controls in one output, and a chart and the best setting in plain outputs below."""

import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from html import escape
from itertools import count
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import pandas as pd

from dlkit import plot
from dlkit.common import cards
from dlkit.common.setting import OPTIONS
from dlkit.common.words import duration, plural
from dlkit.plot import theme
from dlkit.results.columns import to_frame
from dlkit.results.groups import split
from dlkit.results.storage import save_results
from dlkit.study.sweep import Sweep, plan_for
from dlkit.tuning.advice import Advice
from dlkit.tuning.snippet import Names
from dlkit.tuning.tune import Tuning
from dlkit.ui import fragments, sources
from dlkit.ui.controls import Controls, row
from dlkit.ui.report import report
from dlkit.ui.screen import Bundle, Slot, chart_bundle, html_bundle, in_colab, show

_BETWEEN_DRAWS_S = 1.0
_CHARTS = {
    "Overview": plot.overview,
    "Batch size": plot.batch_size,
    "Workers": plot.workers,
    "Pin memory": plot.pin_memory,
    "Heatmap": plot.heatmap,
}
# What Find best decides for itself.
_SEARCHED = ("repeats", *(name for name, option in OPTIONS.items() if option.tuned))


def explore(data_or_results: Any, **sweep_arguments: Any) -> "Explorer":
    """Give sliders, a Run button and a live chart. End a cell with it to see it.

    Args:
        data_or_results: A Dataset, a DataLoader, a path for `open_dataset`, or a dict of those by name.
            Or results to look through without measuring: a frame, or one or more `.csv` paths.
        **sweep_arguments: As for `sweep`, such as `step` or `collate_fn`. The least and greatest of
            `batch_size` and `num_workers` are where the sliders start.
    """
    results = sources.as_results(data_or_results)
    if results is None:
        datasets = sources.as_datasets(data_or_results, sweep_arguments)
        controls = sources.controls_for_datasets(datasets, sweep_arguments)
        names = sources.names_for(data_or_results, datasets, sweep_arguments)
        return Explorer(controls, to_frame(), datasets, sweep_arguments, names)
    if sweep_arguments:
        raise TypeError(f"{next(iter(sweep_arguments))} applies to data, not to results; leave it out.")
    return Explorer(sources.controls_for_results(results), results, {}, {}, {})


class Explorer:
    """What `explore` returns.

    Attributes:
        results: Every trial so far, whatever the sliders show.
        advice: The latest answer of Find best, by dataset.
    """

    def __init__(
        self,
        controls: Controls,
        results: pd.DataFrame,
        datasets: dict[str, Any],
        arguments: dict[str, Any],
        names: dict[str, Names],
    ) -> None:
        self.results = results
        self.advice: dict[str, Advice] = {}
        self._controls, self._datasets, self._arguments = controls, datasets, arguments
        self._names = names
        self._chart, self._answer = Slot(), Slot()
        self._busy, self._drawing, self._stop = threading.Lock(), threading.Lock(), threading.Event()
        self._drawn_at = 0.0
        self._saved: set[Path] = set()

        self._run = _button("Run", "play", partial(self._start, self._measure), button_style="primary")
        self._halt = _button("Stop", "stop", self._stop.set, disabled=True)
        self._find = _button("Find best", "magic", partial(self._start, self._tune))
        self._find.tooltip = "Search workers, prefetch, persistence, pinning and threads"
        self._savers = [
            _button("Save CSV", "table", partial(self._save, save_results, ".csv")),
            _button("Save report", "file", partial(self._save, report, ".html")),
        ]
        self._bar = widgets.FloatProgress(
            max=1, layout={"width": "auto", "height": "8px", "visibility": "hidden"}
        )
        self._status = widgets.HTML(layout={"flex": "1 1 200px", "margin": "2px 10px"})
        self._message = widgets.HTML()
        rows = controls.choosing()
        if datasets:
            buttons = [self._run, self._find] if in_colab() else [self._run, self._halt, self._find]
            rows += [controls.folded(), row(*buttons, self._status), self._bar]
        for menu in (controls.view, controls.metric):
            menu.layout = {"flex": "1 1 180px", "width": "auto"}
            menu.style.description_width = "56px" if menu is controls.metric else "82px"
        rows += [row(controls.view, controls.metric, *self._savers), self._message]
        self._panel = widgets.VBox(rows, layout={"max_width": "920px"})
        controls.observe(self._changed)
        self._refresh()

    def run(self) -> pd.DataFrame:
        """Measure what the controls ask for and has not been measured, and return `results`.

        It blocks until it is done or the kernel is interrupted.
        """
        if not self._busy.acquire(blocking=False):
            raise RuntimeError("The explorer is measuring already. Wait for it, or press Stop.")
        if error := self._work(self._measure):
            raise error
        return self.results

    def _ipython_display_(self) -> None:
        with self._drawing:
            show(self._panel)
            self._chart.show()
            self._answer.show()

    def __repr__(self) -> str:
        return f"<dlkit explorer with {plural(len(self.results), 'trial')}>"

    def _start(self, job: Callable[[], None]) -> None:
        if not self._busy.acquire(blocking=False):
            return
        if in_colab():
            self._work(job)
        else:
            threading.Thread(target=self._work, args=[job], name="dlkit explorer", daemon=True).start()

    def _work(self, job: Callable[[], None]) -> Exception | None:
        """Do a job for whoever took `_busy`, and return the error that the panel now shows, if any."""
        try:
            self._stop.clear()
            self._run.disabled, self._find.disabled, self._halt.disabled = True, True, False
            self._say("Interrupt the kernel to stop: Runtime > Interrupt execution." if in_colab() else "")
            self._bar.layout.visibility = "visible"
            self._report_progress("Starting", 0)
            self._chart.let_draw(self._stop)
            job()
            self._say("Stopped. What was measured is kept." if self._stop.is_set() else "")
        except KeyboardInterrupt:
            self._say("Stopped. What was measured is kept.")
        except Exception as error:  # noqa: BLE001  a widget's callback has nowhere else to report it
            self._complain(error)
            return error
        finally:
            self._halt.disabled, self._bar.layout.visibility = True, "hidden"
            self._busy.release()
            self._refresh()
        return None

    def _requests(self) -> list[tuple[Any, dict[str, Any]]]:
        """Each chosen dataset, with the arguments of its sweep."""
        requests = []
        for label in self._controls.dataset.value if self._datasets else ():
            data = self._datasets[label]
            arguments = {
                **self._arguments,
                **self._controls.axes(),
                **self._controls.options(),
                "label": label,
            }
            if sources.makes_own_batches(data, self._arguments):
                arguments["batch_size"] = None
            requests.append((data, arguments))
        return requests

    def _sweeps(self) -> list[Sweep]:
        return [Sweep(plan_for(data, **arguments), self.results) for data, arguments in self._requests()]

    def _measure(self) -> None:
        sweeps = [sweep for sweep in self._sweeps() if sweep.pending]
        total, earlier, began = (
            sum(len(sweep.pending) for sweep in sweeps),
            len(self.results),
            time.monotonic(),
        )

        def keep(known: pd.DataFrame, rows: pd.DataFrame, *_: int) -> None:
            self.results = pd.concat([known, rows], ignore_index=True) if len(known) else rows
            done = len(self.results) - earlier
            text = f"Measured {done} of {plural(total, 'trial')}"
            if 0 < done < total:
                text += (
                    f", about {duration(round((time.monotonic() - began) / done * (total - done)) or 1)} left"
                )
            self._report_progress(text, done / total)
            if time.monotonic() - self._drawn_at >= _BETWEEN_DRAWS_S:
                self._draw()
                self._chart.let_draw(self._stop)

        for sweep in sweeps:
            self.advice = {}
            progress = partial(keep, self.results)
            progress(rows := sweep.run(self._stop, progress))
            if len(rows) < len(sweep.pending):
                self._stop.set()
            if self._stop.is_set():
                return

    def _tune(self) -> None:
        def progress(label: str, _rows: pd.DataFrame, done: float, total: float) -> None:
            self._report_progress(f"Searching {label}: {done:.0f} s of at most {total:.0f} s", done / total)

        for data, arguments in self._requests():
            label = arguments["label"]
            fixed = {name: value for name, value in arguments.items() if name not in _SEARCHED}
            if arguments["batch_size"]:
                fixed["batch_size"] = self._batch_size_to_tune(label)
            advice = Tuning(data, self._names[label], **fixed).run(self._stop, partial(progress, label))
            if len(advice.results) or not self._stop.is_set():
                self.advice = {**self.advice, label: advice}
            if self._stop.is_set():
                return

    def _batch_size_to_tune(self, label: str) -> int:
        """The starred batch size, or before any is measured the slider's upper end."""
        shown = self._controls.filter(self.results)
        groups = split(shown[shown["dataset"] == label])
        starred = [record["batch_size"] for group in groups for record in group.recommended[:1]]
        return int([*self._controls.batch_size.chosen, *starred][-1])

    def _save(self, write: Callable[[pd.DataFrame, Path], None], suffix: str) -> None:
        """Save in the working folder, over no file but this explorer's own."""
        names = (Path(f"dlkit-results{f'-{number}' if number > 1 else ''}{suffix}") for number in count(1))
        path = next(name for name in names if name.resolve() in self._saved or not name.exists())
        try:
            write(self.results, path)
        except OSError as error:
            self._complain(error)
            return
        self._saved.add(path.resolve())
        self._say(f"Saved {plural(len(self.results), 'trial')} as {path} in the working folder.")

    def _changed(self) -> None:
        if not self._busy.locked():
            self._say("")
        self._refresh()

    def _refresh(self) -> None:
        self._draw()
        if not self._datasets or self._busy.locked():
            return
        try:
            pending = sum(len(sweep.pending) for sweep in self._sweeps())
        except (TypeError, ValueError) as error:
            self._complain(error)
            self._run.disabled, self._find.disabled, self._status.value = True, True, ""
            return
        self._status.value = (
            f"{plural(pending, 'trial')} to run" if pending else "All measured. Widen a slider."
        )
        self._run.disabled, self._find.disabled = not pending, False

    def _draw(self) -> None:
        with self._drawing:
            shown = self._controls.filter(self.results)
            self._chart.fill(self._view(shown))
            self._answer.fill(html_bundle(self._best(shown)))
            for saver in self._savers:
                saver.disabled = self.results.empty
            self._controls.metric.disabled = self._controls.view.value not in _CHARTS
            self._drawn_at = time.monotonic()

    def _view(self, shown: pd.DataFrame) -> Bundle:
        view = self._controls.view.value
        if shown.empty:
            hint = "Press Run to measure these settings." if self._datasets else "No results match."
            return chart_bundle(theme.message("Nothing measured here yet", hint))
        if view in _CHARTS:
            return chart_bundle(_CHARTS[view](shown, metric=self._controls.metric.value))
        groups = split(shown)
        return html_bundle(
            cards.block(fragments.settings_table(groups), fragments.notes_table(groups, failures=False))
        )

    def _best(self, shown: pd.DataFrame) -> str:
        groups = split(shown)
        advised: Mapping[str, Advice] = {
            label: advice for label, advice in self.advice.items() if label in self._controls.dataset.value
        }
        best = fragments.best_settings(
            [g for g in groups if g.records[0]["dataset"] not in advised], self._names
        )
        answers = [
            cards.block(f"<p><b>Find best, for {escape(label)}</b></p>") + advice._repr_html_()
            for label, advice in advised.items()
        ]
        return "".join(answers) + cards.block(best, fragments.notes_table(groups, failures=True))

    def _report_progress(self, text: str, share: float) -> None:
        self._status.value, self._bar.value = escape(text), share

    def _say(self, text: str) -> None:
        self._message.value = text and cards.block(cards.paragraph(text))

    def _complain(self, error: Exception) -> None:
        self._message.value = cards.block(cards.paragraph(f"{type(error).__name__}: {error}", "bad"))


def _button(description: str, icon: str, action: Callable[[], object], **traits: Any) -> Any:
    button = widgets.Button(description=description, icon=icon, layout={"width": "118px"}, **traits)
    button.on_click(lambda _: action())
    return button
