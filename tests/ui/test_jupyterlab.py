"""The explorer in real JupyterLab."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from real_lab import PLOT

import dlkit
from tests.results.frames import failed, frame, grid
from tests.ui.looks import faults
from tests.ui.photographs import copy_photographs

pytestmark = pytest.mark.browser

MARKUP = '<img src="x" onerror="window.ran = true"><u>$a$</u>'
STARRED = f"{PLOT}?.data?.some(trace => trace.name === 'best')"
PICTURES = "[...document.querySelectorAll('.jp-OutputArea img')].filter(each => each.offsetHeight > 200)"
BATCH_SIZES = f"{PLOT}?.layout.xaxis.tickvals?.join()"


def seen(page, text):
    return page.get_by_text(text).locator("visible=true")


def press(page, name):
    page.get_by_role("button", name=re.compile(rf"{name}$")).and_(page.locator(".jupyter-button")).click()


def drag_upper_handle(page, description, share):
    slider = page.locator(".widget-slider", has_text=description)
    slider.locator(".noUi-handle-upper").hover()
    track = slider.locator(".noUi-base").bounding_box()
    page.mouse.down()
    page.mouse.move(track["x"] + track["width"] * share, track["y"], steps=4)
    page.mouse.up()


def export(lab, page, name, *options):
    convert = [sys.executable, "-m", "nbconvert", "--to", "html", *options, name]
    subprocess.run(convert, cwd=lab.folder, check=True, capture_output=True, timeout=300)
    page.goto((lab.folder / name).with_suffix(".html").as_uri())


def export_from_the_menu(page, folder, *, sanitized):
    page.get_by_role("menuitem", name="File").click()
    for item in ("^Save and Export Notebook", "^HTML$"):
        page.locator(".lm-Menu-itemLabel", has_text=re.compile(item)).click()
    page.get_by_label("Sanitize HTML output").set_checked(sanitized)
    with page.expect_download() as download:
        page.locator(".jp-Dialog .jp-mod-accept").click()
    download.value.save_as(folder / "exported.html")
    (exported := page.context.new_page()).goto((folder / "exported.html").as_uri())
    return exported


def shows_one_chart_and_its_code(page, batch_sizes):
    page.wait_for_function(f"{STARRED} && {BATCH_SIZES} === '{batch_sizes}'")
    seen(page, "dlkit.open_dataset('photos')").wait_for()
    assert page.locator(".js-plotly-plot:visible, .jp-OutputArea img:visible").count() == 1


def shows_pictures_and_words(page, pictures, words):
    seen(page, words).wait_for()
    page.wait_for_function(f"{PICTURES}.length === {pictures}")
    shown = " ".join(page.locator(".jp-OutputArea-child:visible").all_inner_texts())
    assert not re.search(r"model not found|VBox|function|</|style=", shown)
    assert len(shown) < 5000
    return page.evaluate(f"{PICTURES}.map(each => each.src)")


@pytest.mark.slow
def test_what_is_saved_is_what_was_seen_through_a_reload_a_reopening_and_an_export(lab, page):
    copy_photographs(lab.folder / "photos")
    code = (
        'import dlkit\ndlkit.explore("photos", batch_size=[1, 2], num_workers=0, max_batches=8, device="cpu")'
    )
    lab.start(page, "sweep.ipynb", code)
    seen(page, "2 trials to run").wait_for()
    seen(page, "Press Run to measure").wait_for()
    press(page, "Run")
    seen(page, "All measured").wait_for()
    shows_one_chart_and_its_code(page, "1,2")
    assert seen(page, "get its controls back").count() == 0

    lab.save(page)
    page.reload()
    seen(page, "All measured").wait_for()
    drag_upper_handle(page, "Batch size", 2 / 12)
    seen(page, "1 trial to run").wait_for()
    press(page, "Run")
    seen(page, "All measured").wait_for()
    shows_one_chart_and_its_code(page, "1,2,4")

    drag_upper_handle(page, "Workers", 1)
    seen(page, re.compile(r"\d\d trials to run")).wait_for()
    press(page, "Run")
    page.wait_for_function(f"{PLOT}?.layout.xaxis2?.tickvals.length > 1")
    press(page, "Stop")
    seen(page, "Stopped").wait_for()
    star = seen(page, re.compile("★ .* samples/s$")).inner_text()

    lab.save(page)
    assert (lab.folder / "sweep.ipynb").stat().st_size < 300_000
    lab.reopen_without_kernel(page, "sweep.ipynb")
    seen(page, "get its controls back").wait_for()
    picture = shows_pictures_and_words(page, 1, star)
    export(lab, page, "sweep.ipynb")
    assert shows_pictures_and_words(page, 1, star) == picture


@pytest.mark.slow
def test_charts_survive_the_menus_export_and_a_notebook_that_is_not_trusted(lab, page):
    dlkit.save_results(frame(*grid(), failed(128)), lab.folder / "saved.csv")
    cells = [
        "import dlkit\ndlkit.explore('saved.csv')",
        "results = dlkit.check_dataloader_speed(range(99), [4], [0])",
        "dlkit.plot.workers(results)",
        "print('the', 'end')",
    ]
    page.set_viewport_size({"width": 1100, "height": 4000})
    lab.start(page, "shared.ipynb", *cells)
    seen(page, "the end").wait_for()
    page.wait_for_function("document.querySelectorAll('.js-plotly-plot').length === 3")
    lab.save(page)
    for sanitized in (True, False):
        shows_pictures_and_words(export_from_the_menu(page, lab.folder, sanitized=sanitized), 3, "KeyError")

    text = (lab.folder / "shared.ipynb").read_text("utf-8")
    (lab.folder / "received.ipynb").write_text(text.replace("the end", "no signature"), "utf-8")
    lab.reopen_without_kernel(page, "received.ipynb")
    seen(page, "KeyError").wait_for()
    page.wait_for_function(
        f"{PICTURES}.some(each => each.closest('.jp-Cell').innerText.includes('KeyError'))"
    )


@pytest.mark.slow
def test_after_run_all_the_tutorials_chart_is_in_view_and_an_executed_copy_exports(lab, page):
    tutorial = Path(__file__).parents[2] / "notebooks" / "01_explore.ipynb"
    quick = tutorial.read_text("utf-8").replace("WORKERS = [0, 4]", "WORKERS = [0, 0]")
    quick = quick.replace("BATCH_SIZES = [8, 64]", "BATCH_SIZES = [8, 16]")
    (lab.folder / "tutorial.ipynb").write_text(quick, "utf-8")
    shutil.copy(lab.folder / "tutorial.ipynb", lab.folder / "executed.ipynb")
    page.set_viewport_size({"width": 1280, "height": 800})
    lab.open(page, "tutorial.ipynb")
    lab.run_all(page)
    seen(page, "To stop, interrupt the kernel").wait_for()
    assert page.locator(".dlkit-explorer :is(button, select):enabled").count() == 0
    seen(page, "All measured").wait_for()
    page.wait_for_function(f"{STARRED} && {PLOT}.getBoundingClientRect().top < innerHeight - 300")
    assert page.evaluate(f"{PLOT}.getBoundingClientRect().top") > 0

    export(lab, page, "executed.ipynb", "--execute")
    shows_pictures_and_words(page, 1, "from torch.utils.data import DataLoader")


@pytest.mark.slow
def test_a_reload_during_a_blocking_run_says_that_it_goes_on(lab, page):
    options = "batch_size=8, num_workers=0, step=0.05, repeats=999, device='cpu'"
    code = f"import dlkit\ndisplay(own := dlkit.explore(range(9999), {options}))\n_ = own.run()"
    lab.start(page, "blocking.ipynb", code)
    seen(page, re.compile("Measured [1-9]")).wait_for()
    lab.save(page)
    page.reload()
    seen(page, "It is measuring").wait_for()
    page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")


@pytest.mark.slow
def test_every_view_fits_a_narrow_window_and_markup_stays_text(lab, page):
    wide = grid([2**n for n in range(11)], range(9), dataset=MARKUP, note=MARKUP)
    dlkit.save_results(
        frame(*wide, failed(128, 12, dataset=MARKUP, note=MARKUP), *grid()), lab.folder / "markup.csv"
    )
    lab.start(page, "markup.ipynb", 'import dlkit\ndlkit.explore("markup.csv")')
    page.wait_for_function(STARRED)
    assert '<img src="x"' in page.locator(".js-plotly-plot:visible").text_content()
    for view, title in [("Batch size", "by batch size"), ("Heatmap", "and workers"), ("Overview", "setting")]:
        page.get_by_label("View", exact=True).select_option(label=view)
        for width in (960, 800, 360):
            page.set_viewport_size({"width": width, "height": 900})
            page.wait_for_function(f"{PLOT}?.layout.title.text.includes('{title}')")
            page.wait_for_timeout(300)
            assert faults(page) == []
    page.get_by_label("Dataset").select_option(label=MARKUP)
    page.get_by_label("View", exact=True).select_option(label="Table")
    seen(page, "Start-up (s)").wait_for()
    assert seen(page, MARKUP).count() >= 2
    assert page.locator(".jp-OutputArea").locator("img[src=x], u, mjx-container").count() == 0
    assert page.evaluate("window.ran") is None


@pytest.mark.slow
def test_the_report_shows_pictures_in_jupyterlabs_viewer(lab, page):
    dlkit.report(frame(*grid()), lab.folder / "report.html")
    lab.open(page, "report.html")
    viewer = page.frame_locator(".jp-HTMLViewer iframe")
    viewer.get_by_text("batch_size=64, num_workers=4").first.wait_for()
    assert [each.bounding_box()["height"] > 200 for each in viewer.get_by_alt_text("Chart").all()] == [
        True,
        True,
    ]
