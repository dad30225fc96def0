"""The child process: it runs the jobs that the kernel sends, and exits when the kernel does."""

import faulthandler
import gc
import multiprocessing
import os
import pickle
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from dlkit.common import internals
from dlkit.process import faults
from dlkit.process.channel import CLOSED, TICK_S, Channel
from dlkit.process.defaults import ProcessDefaults, state_restored
from dlkit.process.job import Heartbeat, JobContext
from dlkit.process.scratch import TEMPORARY
from dlkit.process.tree import ProcessTree

CONTEXT_FILE = "context"

MakeContext = Callable[..., JobContext]  # takes JobContext's keywords
Load = Callable[[ProcessDefaults], AbstractContextManager[MakeContext]]


def main(scratch: str) -> NoReturn:
    """Serve as a spawned child, whose pipes to the kernel arrive as standard input and output."""
    channel = Channel(os.dup(0), os.dup(1))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    kept: dict[str, Any] = {}

    @contextmanager
    def load(defaults: ProcessDefaults) -> Iterator[MakeContext]:
        defaults.apply()
        with (Path(scratch) / CONTEXT_FILE).open("rb") as file:
            unpickler = pickle.Unpickler(file)
            first = unpickler.load()
            keywords = kept or unpickler.load()
        del unpickler
        kept.update(keywords if first["keep"] else {})
        defaults.apply_constants()
        defaults.start_devices()
        with state_restored():
            yield partial(first["context"], **keywords)

    serve(channel, Path(scratch), load)


def serve(channel: Channel, scratch: Path, load: Load) -> NoReturn:
    """Run jobs until the kernel exits. Each is answered with its result, and then with "idle"."""
    faulthandler.enable(2, all_threads=False)
    internals.set_socket_folder(str(scratch))  # the kernel removes what killed workers leave there
    os.environ[internals.TEMPORARY_FOLDER] = str(scratch / TEMPORARY)
    internals.redirect_temporary_files()
    multiprocessing.current_process().daemon = False  # a daemon may not start workers
    if sys.platform == "linux":
        with suppress(OSError):  # if memory runs out, let the system take this process and not the kernel
            Path("/proc/self/oom_score_adj").write_text("1000")
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    running: list[JobContext] = []
    threading.Thread(target=_listen_and_report, args=(channel, requests, running), daemon=True).start()
    while True:
        defaults, job = requests.get()
        if sys.platform != "win32":
            multiprocessing.set_forkserver_preload(defaults.preloaded)
        with ExitStack() as loaded:
            try:
                running.append(
                    loaded.enter_context(load(defaults))(main_is_importable=defaults.main_is_importable)
                )
            except Exception as error:  # noqa: BLE001
                channel.send(("result", (faults.explain_copy(error), ())))
                continue
            channel.send(("result", (running[0].attempt(job), running[0].caveats)))
            requests.get()  # wait until the kernel has measured the workers
            running.pop().close()
        channel.send(("idle", None))
        del job
        gc.collect()


def _listen_and_report(
    channel: Channel, requests: "queue.SimpleQueue[Any]", running: list[JobContext]
) -> None:
    sent = None
    while (message := channel.receive(TICK_S)) is not CLOSED:
        if message is not None:
            requests.put(message)
            sent = None
        heartbeat = next((context.heartbeat() for context in running[:]), Heartbeat())
        if heartbeat != sent:
            channel.send(("heartbeat", sent := heartbeat))
    try:
        ProcessTree(os.getpid()).end()
    finally:
        os._exit(1)
