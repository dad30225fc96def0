"""Starting the trial's process, as a fork or as a clean interpreter."""

import ctypes
import gc
import os
import re
import signal
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from dlkit.common import internals
from dlkit.process import child, machine
from dlkit.process.channel import Channel
from dlkit.process.scratch import LOG_FILE
from dlkit.process.sharing import SharedState
from dlkit.process.tree import ProcessTree

# Garbage collection is off while torch is imported, and later skips torch's objects.
_BOOT = """
import gc, sys
sys.path[:] = sys.argv[2:]
gc.disable()
from dlkit.process.child import main
gc.freeze()
gc.enable()
main(sys.argv[1])
"""


@dataclass
class Child:
    """The kernel's handle on the trial's process."""

    tree: ProcessTree
    channel: Channel
    poll: Callable[[], int | None]  # the exit code, once it has one

    def end(self) -> None:
        self.tree.end()
        deadline = time.monotonic() + 1  # it may be stuck in a read that ignores kills
        while self.poll() is None and time.monotonic() < deadline:
            time.sleep(0.002)
        self.channel.close()


def spawn(scratch: Path, rank: int) -> Child:
    """Start a new interpreter. Doing so through multiprocessing would fix both processes' start method."""
    (down_read, down_write), (up_read, up_write) = os.pipe(), os.pipe()
    paths = [*map(str, sys.path), str(Path(__file__).parents[2])]
    flags = 0
    if sys.platform == "win32":
        flags = subprocess.CREATE_NEW_PROCESS_GROUP
    try:
        with (scratch / LOG_FILE).open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(scratch), *paths],
                stdin=down_read,
                stdout=up_write,
                stderr=log,
                env=os.environ | machine.own_device(rank),
                start_new_session=True,
                creationflags=flags,
            )
    finally:
        os.close(down_read)
        os.close(up_write)
    return Child(ProcessTree(process.pid), Channel(up_read, down_write), process.poll)


def fork(scratch: Path, make_context: child.MakeContext, shared: SharedState) -> Child:
    """Fork the kernel, which costs no copy of the data."""
    if sys.platform == "win32":
        raise ValueError("Windows cannot fork; pass isolation='spawn'.")
    (down_read, down_write), (up_read, up_write) = os.pipe(), os.pipe()
    _pause_openmp()
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about threads
            pid = os.fork()
    except OSError:
        for descriptor in (down_read, down_write, up_read, up_write):
            os.close(descriptor)
        raise
    if pid == 0:
        try:
            os.close(down_write)
            os.close(up_read)
            _detach_from_kernel(scratch)
            shared.detach()
            child.serve(Channel(down_read, up_write), scratch, lambda _: nullcontext(make_context))
        except BaseException:  # noqa: BLE001
            traceback.print_exc()
        finally:
            os._exit(1)
    os.close(down_read)
    os.close(up_write)

    def poll() -> int | None:
        # psutil's wait leaves a cycle through the caller's frames, which keeps the user's loader alive.
        try:
            ended, status = os.waitpid(pid, os.WNOHANG)
        except ChildProcessError:  # its exit code was taken already
            return 0
        return os.waitstatus_to_exitcode(status) if ended else None

    return Child(ProcessTree(pid), Channel(up_read, down_write), poll)


def shared_offsets() -> dict[int, tuple[str, int]]:
    """Return the path and position of each file that is open for reading, by descriptor."""
    if sys.platform == "win32":
        return {}
    import fcntl

    found = {}
    for file in psutil.Process().open_files():
        with suppress(OSError):
            if fcntl.fcntl(file.fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                found[file.fd] = (file.path, os.lseek(file.fd, 0, os.SEEK_CUR))
    return found


def _pause_openmp() -> None:
    """Stop GNU OpenMP's idle threads, which a fork would wait for at its first parallel operation."""
    if sys.platform == "linux":
        for path in set(
            re.findall(rb"/.*libgomp[^/\n]*\.so[.\d]*$", Path("/proc/self/maps").read_bytes(), re.M)
        ):
            with suppress(AttributeError):  # before GCC 9
                ctypes.CDLL(os.fsdecode(path)).omp_pause_resource_all(1)


def _detach_from_kernel(scratch: Path) -> None:
    """Give a fork its own signal handlers, output, helper processes and file positions."""
    if sys.platform == "win32":
        return
    gc.freeze()  # or a collection would run the kernel's finalisers, and copy the pages that it scans
    os.setsid()
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    log = os.open(scratch / LOG_FILE, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.stdout = sys.stderr = os.fdopen(log, "w", buffering=1, errors="replace")

    internals.reset_after_fork()
    for descriptor, (path, position) in shared_offsets().items():
        with suppress(OSError):
            own = os.open(path, os.O_RDONLY)
            os.lseek(own, position, os.SEEK_SET)
            os.dup2(own, descriptor, inheritable=False)
            os.close(own)
