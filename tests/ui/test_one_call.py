import pytest
from PIL import Image

from dlkit import check_dataloader_speed
from dlkit.process.machine import hardware

DATA = list(range(500))


def test_one_call_sweeps_prints_the_table_and_saves_the_report(tmp_path, capsys):
    results = check_dataloader_speed(DATA, (2, 4), [0], 10, save_to=tmp_path / "speed.html")
    assert len(results) == (2 if hardware().pin_problem else 4)
    assert results["batches"].between(1, 10).all()
    assert "samples_per_s" in capsys.readouterr().out
    assert "Best setting" in (tmp_path / "speed.html").read_text("utf-8")


def test_in_a_notebook_it_shows_the_table_and_the_overview(monkeypatch):
    shown = []
    monkeypatch.setattr("plotly.io.renderers.default", "plotly_mimetype")
    monkeypatch.setattr("dlkit.ui.one_call.in_notebook", lambda: True)
    monkeypatch.setattr("dlkit.ui.one_call.show", shown.append)
    check_dataloader_speed(DATA, [2], [0], 10)
    table, chart = shown
    assert "<table>" in table["text/html"]
    assert "Throughput" in chart["application/vnd.plotly.v1+json"]["layout"]["title"]["text"]


@pytest.mark.browser
@pytest.mark.usefixtures("chromium")
def test_the_chart_is_saved_as_a_picture_on_white(tmp_path):
    check_dataloader_speed(DATA, [2], [0], 10, save_to=tmp_path / "speed.jpg")
    with Image.open(tmp_path / "speed.jpg") as picture:
        assert (picture.format, picture.getpixel((0, 0))) == ("JPEG", (255, 255, 255))


def test_a_bad_file_name_is_refused_before_anything_is_measured(tmp_path):
    with pytest.raises(ValueError, match=r"speed\.pdf.*\.html or \.png"):
        check_dataloader_speed(None, save_to=tmp_path / "speed.pdf")


def test_a_picture_without_kaleido_is_refused_before_anything_is_measured(tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with pytest.raises(ImportError, match="needs kaleido"):
        check_dataloader_speed(None, save_to=tmp_path / "speed.png")


def test_a_save_that_fails_still_returns_the_results(tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("dlkit.ui.one_call.report", full)
    with pytest.warns(UserWarning, match="not saved.*No space"):
        results = check_dataloader_speed(DATA, [2], [0], 10, save_to=tmp_path / "speed.html")
    assert set(results["status"]) == {"ok"}


def test_the_table_shows_the_caveats_of_rows_that_worked(capsys):
    results = check_dataloader_speed(DATA, [2], [0], 1)
    assert "Had not settled" in results["note"][0]
    assert "Had not settled" in capsys.readouterr().out
