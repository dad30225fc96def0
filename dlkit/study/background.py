"""The one measurement that may run behind the user's cells. Any other ends it, to keep both true."""

import threading
from collections.abc import Callable

LONGEST_WAIT_S = 30

_running: list[tuple[threading.Thread, threading.Event]] = []


def start(job: Callable[[], object], stop: threading.Event) -> None:
    """Run a job in a thread. It must end soon after `stop` is set."""
    end()
    thread = threading.Thread(target=job, name="dlkit explorer", daemon=True)
    thread.start()
    _running[:] = [(thread, stop)]


def end() -> None:
    """Stop the job and wait for it, unless this is that job."""
    for thread, stop in _running[:]:
        if thread.is_alive() and thread is not threading.current_thread():
            stop.set()
            thread.join(LONGEST_WAIT_S)
