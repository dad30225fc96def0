"""Find best obeys the controls, and its trials are rows like any other."""

from pathlib import Path

import pytest
from torch.utils.data import DataLoader

import dlkit
from tests import zoo
from tests.routes import until
from tests.ui.panels import Panel, figures, words

pytestmark = [pytest.mark.usefixtures("front_end"), pytest.mark.slow]

SLOW = zoo.Made(int, length=10_000, wait=0.002)


def test_the_screen_the_csv_and_the_report_have_one_run_and_one_answer_until_the_controls_change():
    data = zoo.Made(int, length=10_000, wait=0.006)
    panel = Panel(
        data, batch_size=8, num_workers=[0, 1], step=0.015, max_batches=6, budget_s=60, device="cpu"
    )
    swept = panel.explorer.run()
    panel.do("Find best")
    advice, rows = panel.explorer.advice["Made"], panel.explorer.results
    workers = advice.settings["num_workers"]
    assert 1 < workers <= panel["Workers"].value[1]
    assert rows[:2].equals(swept)
    assert (len(rows), rows.run.nunique()) == (2 + len(advice.results), 1)
    assert panel.marks("best") == [[workers]]
    assert panel.answer.count("DataLoader(") == 1

    panel.press("Save CSV")
    assert dlkit.load_results("dlkit-results.csv").num_workers.equals(rows.num_workers)
    panel.press("Save report")
    report = Path("dlkit-results.html").read_text("utf-8").split("<h1>")[-1]
    assert words(report).count("DataLoader(") == 1
    assert f"Trials{len(rows)}" in words(report)
    assert [t["x"] for t in figures(report)[0]["data"] if t.get("name") == "best"] == [[workers]]

    panel["View"].label = "Workers"
    assert "Find best" in panel.answer
    panel["Workers"].value = (0, 1)
    assert "Find best" not in panel.answer
    assert panel.marks("best") in ([[0]], [[1]])
    assert not panel.explorer.advice


def test_it_keeps_a_loaders_batch_size_and_obeys_repeats_and_a_slider_that_was_moved():
    panel = Panel(DataLoader(SLOW, 32), batch_size=[8, 16], device="cpu")
    panel["Workers"].value, panel["Repeats"].label = (0, 1), "5"
    panel.do("Find best")
    rows = panel.explorer.results
    assert (set(rows.batch_size), set(rows.num_workers) - {0, 1}) == ({32}, set())
    assert (rows.num_workers == panel.explorer.advice["Made"].settings["num_workers"]).sum() >= 5
    assert "with batch_size=32" in panel.chart["layout"]["title"]["text"].replace("<br>", " ")


def test_a_stopped_search_leaves_the_star_where_it_was():
    panel = Panel(SLOW, batch_size=8, num_workers=4, device="cpu")
    panel.explorer.run()
    panel.press("Find best")
    until(lambda: "Searching" in panel.text)
    panel.do("Stop")
    assert panel.marks("best")[-1][0] >= 4
    assert panel.answer.count("★") == 1
    assert "Keep what you have" not in panel.answer
