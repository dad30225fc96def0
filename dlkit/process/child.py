"""The child process: it runs the jobs that the kernel sends, and exits when the kernel does."""

import faulthandler
import gc
import multiprocessing
import os
import pickle
import queue
import shutil
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import torch

from dlkit.common import internals
from dlkit.common.failures import Failed
from dlkit.common.setting import default_start_method
from dlkit.process import faults
from dlkit.process.channel import CLOSED, Channel
from dlkit.process.job import Heartbeat, JobContext
from dlkit.process.tree import ProcessTree

HEARTBEAT_S = 0.05
CONTEXT_FILE = "context"

MakeContext = Callable[..., JobContext]  # takes JobContext's keywords


def _main_is_importable() -> bool:
    return Path(getattr(sys.modules["__main__"], "__file__", None) or "").is_file()


def _matmul_precision() -> str | None:
    with suppress(RuntimeError):  # torch will not say once its newer, per-backend switches were used
        return torch.get_float32_matmul_precision()
    return None


@dataclass(frozen=True)
class ProcessDefaults:
    """The kernel's global choices that change how data loads or a step runs. A fork inherits them."""

    start_method: str = field(default_factory=default_start_method)
    main_is_importable: bool = field(default_factory=_main_is_importable)
    authkey: bytes = field(default_factory=lambda: bytes(multiprocessing.current_process().authkey))
    sharing: str = field(default_factory=torch.multiprocessing.get_sharing_strategy)
    dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    cudnn_benchmark: bool = field(default_factory=lambda: torch.backends.cudnn.benchmark)
    matmul: str | None = field(default_factory=_matmul_precision)

    def apply(self) -> None:
        multiprocessing.set_start_method(self.start_method, force=True)
        multiprocessing.current_process().authkey = self.authkey  # for a Manager that the dataset uses
        torch.multiprocessing.set_sharing_strategy(self.sharing)  # type: ignore[no-untyped-call]
        torch.set_default_dtype(self.dtype)
        torch.backends.cudnn.benchmark = self.cudnn_benchmark
        if self.matmul:
            torch.set_float32_matmul_precision(self.matmul)


def main(scratch: str) -> NoReturn:
    """Serve as a spawned child, whose pipes to the kernel arrive as standard input and output."""
    channel = Channel(os.dup(0), os.dup(1))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def load(defaults: ProcessDefaults) -> MakeContext:
        defaults.apply()
        with (Path(scratch) / CONTEXT_FILE).open("rb") as file:
            make_context: MakeContext = pickle.load(file)["context"]
        return make_context

    serve(channel, Path(scratch), load)


def serve(channel: Channel, scratch: Path, load: Callable[[ProcessDefaults], MakeContext]) -> NoReturn:
    """Run jobs until the kernel exits. Each is answered with its result, and then with "idle"."""
    faulthandler.enable(2, all_threads=False)
    internals.set_socket_folder(
        str(scratch)
    )  # killed workers leave theirs behind, and the kernel removes this
    multiprocessing.current_process().daemon = False  # a daemon may not start workers
    if sys.platform == "linux":
        with suppress(OSError):  # if memory runs out, let the system take this process and not the kernel
            Path("/proc/self/oom_score_adj").write_text("1000")
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    running: list[JobContext] = []
    threading.Thread(
        target=_listen_and_report, args=(channel, requests, running, scratch), daemon=True
    ).start()
    while True:
        defaults, job = requests.get()
        try:
            running.append(load(defaults)(main_is_importable=defaults.main_is_importable))
        except Exception as error:  # noqa: BLE001
            channel.send(("result", (Failed.NOT_REBUILT(why=faults.explain(error)), ())))
            continue
        channel.send(("result", (running[0].attempt(job), running[0].caveats)))
        requests.get()  # wait until the kernel has measured the workers
        running.pop().close()
        channel.send(("idle", None))
        del job
        gc.collect()


def _listen_and_report(
    channel: Channel, requests: "queue.SimpleQueue[Any]", running: list[JobContext], scratch: Path
) -> None:
    sent = None
    while (message := channel.receive(HEARTBEAT_S)) is not CLOSED:
        if message is not None:
            requests.put(message)
            sent = None
        heartbeat = next((context.heartbeat() for context in running[:]), Heartbeat())
        if heartbeat != sent:
            channel.send(("heartbeat", sent := heartbeat))
    try:
        ProcessTree(os.getpid()).end()
        shutil.rmtree(scratch, ignore_errors=True)
    finally:
        os._exit(1)
