import os
import sys

import pytest
from IPython.core.interactiveshell import InteractiveShell
from real_lab import QUIET_BROWSER, find_browser, running_lab


@pytest.fixture
def front_end(monkeypatch, tmp_path, tmp_path_factory):
    """A new working folder and shell, with no earlier explorer and no browser. Noise adds no trials."""
    monkeypatch.setattr("dlkit.ui.screen.Screen.let_draw", lambda screen, stop: None)
    monkeypatch.setattr("dlkit.study.sweep.ENOUGH_REPEATS", 1)
    monkeypatch.setattr("dlkit.ui.explorer._trials", {})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path_factory.getbasetemp() / "ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # a shell replaces it
    yield
    InteractiveShell.clear_instance()


@pytest.fixture(scope="module")
def chromium():
    executable = find_browser()
    if executable is None:
        reason = "No Chromium on PATH. Install it, or set CHROMIUM to the browser's executable."
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    return executable


@pytest.fixture(scope="module")
def browser(chromium):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET_BROWSER)


@pytest.fixture
def page(browser):
    """A page that can reach files and loopback only. What else it asked for is in `page.refused`."""
    context = browser.new_context(viewport={"width": 1100, "height": 1400})
    page = context.new_page()
    page.set_default_timeout(60_000)
    page.refused = []

    def refuse(route):
        page.refused.append(route.request.url)
        route.abort()

    context.route(lambda url: not url.startswith(("file:", "blob:", "http://127.0.0.1:")), refuse)
    yield page
    context.close()


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    with running_lab(tmp_path_factory.mktemp("jupyter"), tmp_path_factory.mktemp("notebooks")) as running:
        yield running
