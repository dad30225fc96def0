import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
QUIET_BROWSER = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
LAB_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}


@pytest.fixture(scope="module")
def chromium():
    executable = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, BROWSERS)), None)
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


class Lab:
    """A running JupyterLab, and the folder it serves."""

    def __init__(self, folder, address, token):
        self.folder, self.address, self.token = folder, address, token

    def open(self, page, name):
        page.goto(f"{self.address}lab/tree/{name}?reset&token={self.token}")
        page.locator(".jp-Notebook .jp-Cell").first.wait_for()

    def reopen_without_kernel(self, page, name):
        page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")
        page.goto(f"{self.address}lab?reset")
        page.locator(".jp-Launcher").wait_for()
        options = {"path": name, "kernelPreference": {"shouldStart": False, "canStart": False}}
        self.command(page, "docmanager:open", options)

    def run_all(self, page):
        page.wait_for_function(
            "jupyterapp.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )
        page.evaluate("jupyterapp.shell.collapseLeft()")
        self.command(page, "notebook:run-all-cells")

    def command(self, page, name, options=None):
        page.evaluate(
            "given => jupyterapp.commands.execute(...given).then(() => null)", [name, options or {}]
        )


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    home, folder = tmp_path_factory.mktemp("jupyter"), tmp_path_factory.mktemp("notebooks")
    for plugin, settings in LAB_SETTINGS.items():
        file = home / "settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(settings))
    places = {
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "IPYTHONDIR": "ipython",
    }
    token = secrets.token_hex(16)
    environment = {**os.environ, "JUPYTER_TOKEN": token} | {k: str(home / v) for k, v in places.items()}
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
    with (home / "log").open("w") as log:
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options, "--LabApp.extension_manager=readonly"],
            cwd=folder,
            env=environment,
            stdout=log,
            stderr=log,
        )
    try:
        yield Lab(folder, _address(server, home), token)
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in psutil.Process(server.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        server.kill()
        server.wait(60)


def _address(server, home):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        for file in (home / "runtime").glob("jpserver-*.json"):
            with suppress(json.JSONDecodeError):  # still being written
                return json.loads(file.read_text())["url"]
        time.sleep(0.1)
    pytest.fail(f"JupyterLab did not start:\n{(home / 'log').read_text()}")
