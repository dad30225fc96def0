"""The explorer in real JupyterLab."""

import json
import re
import subprocess
import sys

import pytest

from dlkit import save_results
from tests.results.frames import failed, frame, grid
from tests.ui.photographs import copy_photographs

pytestmark = pytest.mark.browser

MARKUP = '<img src="x" onerror="window.ran = true"><u>$a$</u>'
STARRED = "document.querySelector('.js-plotly-plot')?.data?.some(trace => trace.name === 'best')"
OUTPUTS = "jupyterapp.shell.currentWidget.model.toJSON().cells[0].outputs"
BATCH_SIZES = "document.querySelector('.js-plotly-plot')?.layout.xaxis.tickvals?.join()"


def start(lab, page, name, code):
    cell = {"cell_type": "code", "source": code, "metadata": {}, "outputs": [], "execution_count": None}
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = {"cells": [cell], "metadata": metadata, "nbformat": 4, "nbformat_minor": 4}
    (lab.folder / name).write_text(json.dumps(notebook))
    lab.open(page, name)
    lab.run_all(page)


def press(page, name):
    page.locator("button.jupyter-button", has_text=name).click()


def drag_upper_handle(page, description, share):
    slider = page.locator(".widget-slider", has_text=description)
    track = slider.locator(".noUi-base").bounding_box()
    slider.locator(".noUi-handle-upper").hover()
    page.mouse.down()
    page.mouse.move(track["x"] + track["width"] * share, track["y"], steps=4)
    page.mouse.up()


def test_photographs_are_swept_from_the_sliders_and_the_chart_outlives_the_kernel(lab, page):
    copy_photographs(lab.folder / "photos")
    code = (
        'import dlkit\ndlkit.explore("photos", batch_size=[1, 2], num_workers=0, max_batches=8, device="cpu")'
    )
    start(lab, page, "sweep.ipynb", code)
    page.get_by_text("2 trials to run").wait_for()
    page.get_by_text("Press Run to measure").wait_for()

    drag_upper_handle(page, "Batch size", 2 / 12)
    page.get_by_text("3 trials to run").wait_for()
    press(page, "Run")
    page.get_by_text("All measured").wait_for()
    page.wait_for_function(f"{STARRED} && {BATCH_SIZES} === '1,2,4'")
    page.get_by_text("dlkit.open_dataset('photos')").wait_for()

    drag_upper_handle(page, "Workers", 1)
    page.get_by_text(re.compile(r"\d\d trials to run")).wait_for()
    press(page, "Run")
    page.wait_for_function("document.querySelector('.js-plotly-plot').layout.xaxis2.tickvals.length > 1")
    press(page, "Stop")
    page.get_by_text("Stopped").wait_for()
    page.get_by_text(re.compile(r"\d\d trials to run")).wait_for()

    drag_upper_handle(page, "Batch size", 1 / 12)
    page.wait_for_function(f"{BATCH_SIZES} === '1,2'")
    page.wait_for_function(f"{OUTPUTS}.some(output => output.data['image/png'])")
    lab.command(page, "docmanager:save")
    lab.reopen_without_kernel(page, "sweep.ipynb")
    page.locator(".jp-RenderedPlotly img").hover(force=True)  # the stored picture stands in until then
    page.wait_for_function(f"{STARRED} && {BATCH_SIZES} === '1,2'")

    convert = [sys.executable, "-m", "nbconvert", "--to", "html", "sweep.ipynb"]
    subprocess.run(convert, cwd=lab.folder, check=True, capture_output=True, timeout=300)
    page.goto((lab.folder / "sweep.html").as_uri())
    assert page.locator(".jp-RenderedImage img").evaluate("picture => picture.naturalWidth") > 300
    assert page.get_by_text("dlkit.open_dataset('photos')").is_visible()


def test_markup_in_a_label_or_a_note_stays_text(lab, page):
    rows = [*grid(dataset=MARKUP, note=MARKUP), failed(128, dataset=MARKUP, note=MARKUP), *grid()]
    save_results(frame(*rows), lab.folder / "markup.csv")
    start(lab, page, "markup.ipynb", 'import dlkit\ndlkit.explore("markup.csv")')
    page.wait_for_function(STARRED)
    assert '<img src="x"' in page.locator(".js-plotly-plot").text_content()
    page.get_by_label("Dataset").select_option(label=MARKUP)
    page.get_by_label("View", exact=True).select_option(label="Table")
    page.get_by_text("Start-up (s)", exact=True).last.wait_for()
    assert page.get_by_role("cell", name=MARKUP, exact=True).count() == 2
    assert page.locator(".jp-OutputArea").locator("img[src=x], u, mjx-container").count() == 0
    assert page.evaluate("window.ran") is None
