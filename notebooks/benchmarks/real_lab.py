"""A real JupyterLab on loopback, driven through a playwright page. The browser tests use it too."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
QUIET_BROWSER = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
LAB_SETTINGS = {"apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False}}
PLACES = {
    "JUPYTER_CONFIG_DIR": "config",
    "JUPYTER_DATA_DIR": "data",
    "JUPYTER_RUNTIME_DIR": "runtime",
    "JUPYTERLAB_SETTINGS_DIR": "settings",
    "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
    "IPYTHONDIR": "ipython",
}
# The explorer's chart that can be seen.
PLOT = "[...document.querySelectorAll('.js-plotly-plot')].find(plot => plot.offsetWidth)"


def find_browser():
    return os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, BROWSERS)), None)


class Lab:
    """A running JupyterLab, and the folder it serves."""

    def __init__(self, folder, address, token):
        self.folder, self.address, self.token = folder, address, token

    def open(self, page, name):
        page.goto(f"{self.address}lab/tree/{name}?reset&token={self.token}")
        page.locator(".jp-MainAreaWidget .jp-Cell, .jp-HTMLViewer").first.wait_for()

    def start(self, page, name, *sources):
        """Make a notebook of these cells, and run them all."""
        empty = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
        cells = [{**empty, "source": source, "id": f"cell-{at}"} for at, source in enumerate(sources)]
        metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        notebook = {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}
        (self.folder / name).write_text(json.dumps(notebook))
        self.open(page, name)
        self.run_all(page)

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
        page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")

    def save(self, page):
        page.evaluate("jupyterapp.shell.currentWidget.context.save()")

    def command(self, page, name, options=None):
        page.evaluate(
            "given => jupyterapp.commands.execute(...given).then(() => null)", [name, options or {}]
        )


@contextmanager
def running_lab(home, folder):
    """Serve `folder`, with JupyterLab's own files under `home`."""
    for plugin, settings in LAB_SETTINGS.items():
        file = home / "settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(settings))
    token = secrets.token_hex(16)
    environment = {**os.environ, "JUPYTER_TOKEN": token} | {k: str(home / v) for k, v in PLACES.items()}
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
    raise RuntimeError(f"JupyterLab did not start:\n{(home / 'log').read_text()}")
