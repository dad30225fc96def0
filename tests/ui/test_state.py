"""The explorer's screen follows its controls and its trials, and nothing measured is lost."""

import base64
import io
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dlkit
from tests import zoo
from tests.results.frames import failed, frame, grid, row
from tests.routes import until
from tests.ui.panels import Panel, words

pytestmark = pytest.mark.usefixtures("front_end")

QUICK = {"batch_size": [4, 8], "num_workers": 0, "max_batches": 10, "device": "cpu"}


class Files:
    """It fails for as long as a file is missing."""

    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return len(self.path.read_bytes())


SLOW = zoo.Made(int, length=10_000, wait=0.002)


@pytest.mark.slow
def test_failed_settings_are_tried_again_once_the_data_is_fixed(tmp_path):
    panel = Panel(Files(tmp_path / "a.bin"), **QUICK)
    panel.do("Run")
    assert "2 trials to run, of which 2 failed before" in panel.text
    (tmp_path / "a.bin").touch()
    panel.do("Run")
    assert panel.explorer.results["status"].tolist() == ["ok", "ok"]
    assert "FileNotFoundError" not in panel.answer


def test_a_note_loses_its_folders_on_screen_and_in_all_that_is_saved(tmp_path):
    panel = Panel(Files(tmp_path / "private" / "a.bin"), **QUICK)
    panel.do("Run")
    panel.press("Save CSV")
    panel.press("Save report")
    report = Path("dlkit-results.html").read_text("utf-8").split("<h1>")[-1]
    for saved in (panel.answer, panel.saved, Path("dlkit-results.csv").read_text("utf-8"), report):
        assert "a.bin" in saved
        assert "private" not in saved


@pytest.mark.slow
def test_run_afresh_measures_again_and_restore_brings_the_old_trials_back():
    panel = Panel(range(500), **QUICK)
    first = panel.explorer.run()
    assert "Restore" not in panel
    panel.do("Run afresh")
    assert len(panel.explorer.results) == 2
    assert not set(first["samples_per_s"]) & set(panel.explorer.results["samples_per_s"])
    panel.press("Restore")
    assert panel.explorer.results.head(2).equals(first)
    assert len(panel.explorer.results) == 4


@pytest.mark.slow
def test_a_new_explorer_offers_the_trials_of_the_last_and_widens_its_sliders_for_them():
    first = Panel(range(500), **{**QUICK, "batch_size": [3, 4]}).explorer.run()
    assert "Restore" not in Panel(range(500), label="other", **QUICK)
    panel = Panel(range(500), **{**QUICK, "batch_size": 8})
    assert "2 earlier trials of range. Press Restore" in panel.text
    panel.press("Restore")
    assert panel.explorer.results.equals(first)
    assert panel.marks("num_workers=0") == [[3, 4]]
    assert "1 trial to run" in panel.text
    assert "Restore" not in panel


@pytest.mark.parametrize("other", [dlkit.explore, lambda data: dlkit.sweep(data, progress=False, **QUICK)])
@pytest.mark.slow
def test_another_measurement_ends_the_one_in_the_background(other):
    panel = Panel(SLOW, **{**QUICK, "batch_size": [1, 1024]})
    panel.press("Run")
    until(lambda: len(panel.explorer.results))
    other(range(100))
    assert "Stopped" in panel.text
    assert len(panel.explorer.results) < 11


@pytest.mark.slow
def test_in_a_blocking_run_every_control_is_off_and_the_saved_view_says_that_it_measures():
    def look(_):
        working = [each for each in panel.widgets() if getattr(each, "disabled", True) is False]
        seen.append((working, panel.text, words(panel.saved)))

    seen, panel = [], Panel({"a": range(500), "b": range(500)}, **QUICK)
    next(each for each in panel.widgets() if type(each).__name__ == "FloatProgress").observe(look, "value")
    panel.explorer.run()
    working, text, saved = seen[0]
    assert not working
    assert "interrupt the kernel" in text
    assert "It is measuring" in saved
    assert not panel["View"].disabled
    assert "measuring" not in panel.saved


@pytest.mark.slow
def test_a_hang_says_for_how_long_and_its_row_outlasts_a_time_limit(monkeypatch):
    monkeypatch.setattr("dlkit.process.supervision.SILENCE_S", 1)
    panel = Panel(zoo.Made(int, 100, wait=600), **{**QUICK, "batch_size": 4, "stall_s": 3})
    panel.press("Run")
    until(lambda: re.search(r"No batch for \d s", panel.text))
    panel.wait()
    panel["Time limit"].options, panel["Time limit"].index = [("1 s", 1)], 0
    panel.do("Run")
    assert panel.explorer.results["status"].tolist() == ["timeout"]


@pytest.mark.slow
def test_only_what_the_folded_options_allow_is_recommended(monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    panel = Panel(range(500), **{**QUICK, "batch_size": 4, "num_workers": 1})
    panel.explorer.run()
    for control, choice, code in [
        ("Shuffle", "On", "shuffle=True"),
        ("Prefetch factor", "4", "prefetch_factor=4"),
        ("Training step", "5 ms a batch", ""),
        ("Torch threads", "4", "torch.set_num_threads(4)"),
    ]:
        panel[control].label = choice
        assert "Nothing measured here yet" in panel.answer, control
        panel.explorer.run()
        assert panel.answer.count("DataLoader(") == 1
        assert code in panel.answer
        assert "The only setting measured" in panel.answer


def test_no_menu_is_blank():
    panel = Panel(range(9), **QUICK)
    menus = [each for each in panel.widgets() if type(each).__name__ == "Dropdown"]
    assert len(menus) > 8
    assert None not in [menu.index for menu in menus]


def test_a_note_names_the_time_limit_as_the_control_does():
    panel = Panel(range(9), budget_s=1e-9, **QUICK)
    panel.explorer.run()
    assert "Not reached within the Time limit" in panel.answer
    assert "budget_s" not in panel.view


def test_failed_and_skipped_settings_are_not_counted_as_measured():
    rows = [row(8, 0, 100), row(8, 1, 900), failed(8, 2, "crashed"), failed(8, 3, "skipped")]
    assert "fastest of 2 settings measured" in Panel(frame(*rows)).answer
    assert "The only setting measured" in Panel(frame(*rows[1:])).answer


def test_saving_never_replaces_a_file():
    panel = Panel(frame(*grid()))
    panel.press("Save CSV")
    Path("dlkit-results.csv").write_text("edited")
    panel.press("Save CSV")
    assert Path("dlkit-results.csv").read_text() == "edited"
    assert str(Path("dlkit-results-2.csv").resolve()) in panel.text


def test_a_saved_explorer_of_100_trials_is_small_and_a_sanitized_export_keeps_it():
    panel = Panel(frame(*grid([2**n for n in range(10)], range(10)), failed(3, 0)))
    assert len(panel.saved) + len(panel.picture) < 100_000
    assert Image.open(io.BytesIO(base64.b64decode(panel.picture))).getextrema()[1] > 0
    panel["View"].label = "Table"
    assert panel.picture is None
    assert "&lt;" not in pytest.importorskip("nbconvert.filters").clean_html(panel.saved)


@pytest.mark.slow
def test_run_afresh_opens_the_path_again():
    Path("rows.csv").write_text("a,b\n" + "1,2\n" * 8)
    panel = Panel("rows.csv", batch_size=4, num_workers=0, device="cpu")
    before = panel.explorer.run()
    Path("rows.csv").write_text("a,b\n" + "1,2\n" * 8000)
    panel.do("Run afresh")
    after = panel.explorer.results
    assert [round(each.epoch_s[0] * each.samples_per_s[0]) > 1000 for each in (before, after)] == [
        False,
        True,
    ]
    Path("rows.csv").unlink()
    panel.do("Run afresh")
    assert "no file or folder 'rows.csv'" in panel.text
    assert panel.explorer.results.equals(after)


@pytest.mark.slow
def test_a_star_far_below_the_fastest_is_measured_again_with_it(monkeypatch):
    panel = Panel(SLOW, batch_size=8, num_workers=[0, 2], device="cpu")
    rows = panel.explorer.run()
    rates = rows.samples_per_s.iloc[-1] * np.array([0.82, 0.1, 1])
    panel.explorer.results = rows.assign(
        samples_per_s=rates, samples_per_s_error=0.1, epoch_s=len(SLOW) / rates
    )
    assert panel.marks("best") == [[0]]
    monkeypatch.setattr("dlkit.study.sweep.ENOUGH_REPEATS", 4)
    more = panel.explorer.run()[3:]
    assert set(more.num_workers) == {0, 2}
    assert panel.marks("best") == [[2]]
