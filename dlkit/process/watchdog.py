"""A script that clears up if the kernel is killed. A trial cannot, while native code holds its GIL.

Each line of its input lists the trials' processes, and the input ends when the kernel does.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress


def main(folder: str) -> None:
    pids = ["", *sys.stdin][-1].split()
    for forced in (False, True):  # the helpers that remove shared files outlast the first round
        for pid in pids:
            with suppress(OSError):
                if sys.platform == "win32":
                    subprocess.run(["taskkill", "/F", "/T", "/PID", pid], check=False)
                else:
                    os.killpg(int(pid), signal.SIGKILL if forced else signal.SIGTERM)
        time.sleep(0.5)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
