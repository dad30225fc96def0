"""A process and its descendants: what they cost, and how to end them all."""

import os
import signal
import sys
import time
from contextlib import suppress

import psutil

from dlkit.process.machine import SHARED_MEMORY

END_S = 0.5
# These remove the semaphores and shared files of the others, and then exit by themselves.
_CLEANERS = ("multiprocessing.resource_tracker", "torch_shm_manager")


class ProcessTree:
    """Remembers every descendant seen, since one whose parent dies can no longer be found."""

    def __init__(self, pid: int) -> None:
        self.pid, self._root = pid, psutil.Process(pid)
        self._cpu_s = {self._root: 0.0}

    def members(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            for process in self._root.children(recursive=True):
                self._cpu_s.setdefault(process, 0.0)
        return [process for process in self._cpu_s if _alive(process)]

    def cpu_s(self) -> float:
        """Return the CPU time so far, that of workers which have come and gone included."""
        with_reaped = 0.0
        for process in self.members():
            with suppress(psutil.Error):
                times = process.cpu_times()
                self._cpu_s[process] = times.user + times.system
                with_reaped += times.user + times.system + times.children_user + times.children_system
        return max(with_reaped, sum(self._cpu_s.values()))  # macOS and Windows report no children's time

    def memory(self) -> int:
        """Return the bytes in use, sharing pages out among their users where the OS can."""
        total = 0
        for process in self.members():
            with suppress(psutil.Error):
                if sys.platform == "linux":
                    total += process.memory_full_info().pss
                else:
                    total += process.memory_info().rss
        return total

    def end(self) -> None:
        """Kill them all but the caller. The root must lead its own process group, where there are any."""
        others = [process for process in self.members() if process.pid != os.getpid()]
        outside = self._root.pid != os.getpid()
        for process in reversed(others):
            with suppress(psutil.Error):
                if not any(cleaner in " ".join(process.cmdline()) for cleaner in _CLEANERS):
                    process.kill()
        if outside:
            self._signal_group(signal.SIGTERM)  # for workers that were never seen; the cleaners ignore it
            deadline = time.monotonic() + END_S
            while (others := list(filter(_alive, others))) and time.monotonic() < deadline:
                time.sleep(0.002)
            if sys.platform != "win32":
                self._signal_group(signal.SIGKILL)
        if sys.platform == "linux":  # torch unlinks these at once, unless it is killed first
            pids = {str(process.pid) for process in self._cpu_s}
            for file in SHARED_MEMORY.glob("torch_*"):
                if file.name.split("_")[1] in pids:
                    file.unlink(missing_ok=True)

    def _signal_group(self, number: int) -> None:
        if sys.platform != "win32":
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._root.pid, number)


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
