import gc
import signal
import tempfile
from functools import partial
from pathlib import Path

import psutil
import pytest

from dlkit.process import machine
from tests.device import device, simulated  # noqa: F401
from tests.routes import until


def pytest_collection_modifyitems(items):
    """Tests of other libraries come last, as every later fork would have to copy what they import."""
    items.sort(key=lambda item: item.get_closest_marker("ecosystem") is not None)


def pytest_collection_finish():
    """Each full garbage collection would otherwise scan all that has been imported."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and machine.hardware().pin_problem:
        pytest.skip(machine.hardware().pin_problem)


@pytest.fixture(autouse=True, scope="session")
def interruptible():
    """A shell starts a background job with interrupts ignored, and some tests send one."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _only_the_marked_checks(request, monkeypatch):
    """Each check has probes of its own, which a test of another need not wait for."""
    if marker := request.node.get_closest_marker("checks"):
        from dlkit.diagnosis.diagnose import CHECKS
        from dlkit.diagnosis.examining import Request

        by_name = {check.__name__: check for check in CHECKS}
        wanted = {by_name[name]: CHECKS[by_name[name]] for name in marker.args}
        monkeypatch.setattr("dlkit.diagnosis.diagnose.CHECKS", wanted)
        if marker.args and "plan" not in marker.args:  # no other check asks what the lines vary with
            monkeypatch.setattr("dlkit.diagnosis.evidence.Request", partial(Request, probes=False))


@pytest.fixture
def remedies_win(monkeypatch):
    """For a test of what diagnose finds and hands out: it times stages briefly, and no remedy or setting."""
    from dlkit.timing.race import Ratio

    monkeypatch.setattr("dlkit.diagnosis.evidence.Evidence.gain", lambda seen, remedy: Ratio(3.0, 2.5, 3.5))
    monkeypatch.setattr("dlkit.diagnosis.stages.LOAD_S", 0.3)
    monkeypatch.setattr("dlkit.diagnosis.stages.REPLAY_S", 0.3)
    monkeypatch.setattr("dlkit.diagnosis.planning._tuned", lambda seen, offer: None)


@pytest.fixture
def machine_with(monkeypatch):
    """Pretend that this machine has the named accelerator, or none."""
    return lambda accelerator: monkeypatch.setattr(
        machine, "hardware", lambda: machine.Hardware("a machine", accelerator)
    )


@pytest.fixture
def leaves_nothing(monkeypatch):
    """Fail a test that leaves a process or a temporary file behind."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        monkeypatch.setenv("DLKIT_TEST_MARK", folder)  # finds orphans, which are nobody's children
        before = set(psutil.Process().children(recursive=True))
        yield

        def strays():
            marked = psutil.process_iter(["environ", "status"])
            found = {p for p in marked if (p.info["environ"] or {}).get("DLKIT_TEST_MARK") == folder}
            return (found | set(psutil.Process().children(recursive=True))) - before

        until(lambda: not strays(), 20)
        assert not list(Path(folder).glob("dlkit-*"))
