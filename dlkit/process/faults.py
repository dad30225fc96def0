"""From an exception or an exit code to a status, a cause and a remedy."""

import linecache
import re
import signal
import sys
import sysconfig
import textwrap
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import torch

from dlkit.common.words import shareable, size
from dlkit.process.machine import free_shared_memory

MESSAGE_CHARS = 300

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PLUMBING = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))

_MORE_MEMORY = "Lower batch_size, num_workers or prefetch_factor."
_MORE_SHARED = "Lower num_workers, prefetch_factor or batch_size, or enlarge it (docker run --shm-size)."
_NATIVE = "Look for a library that is unsafe after a fork, or a corrupt file that its decoder trips on."
_SIGNALS = {
    "SIGKILL": ("which usually means that the system ran out of memory", _MORE_MEMORY),
    "SIGBUS": ("which usually means that shared memory is full", _MORE_SHARED),
    "SIGSEGV": ("a segmentation fault in native code", _NATIVE),
    "SIGABRT": ("an abort in native code", _NATIVE),
}


@dataclass(frozen=True)
class Failure:
    """Why a job gave no result."""

    status: str
    cause: str
    remedy: str
    place: tuple[str, int, str] | None = None  # the file, line and function in the user's code

    def note(self) -> str:
        """Write the note. Call it in the kernel, which alone knows the source of a cell."""
        where = ""
        if self.place:
            file, line, function = self.place
            source = textwrap.shorten(linecache.getline(file, line), 100)
            where = f" in {function}, {source_name(file)} line {line}" + (f": `{source}`" if source else "")
            where = f" (raised{where})"
        return f"{shareable(self.cause + where)}. {self.remedy}".strip()


class JobError(Exception):
    """Ends a job with a failure that is already explained."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.cause)
        self.failure = failure


def source_name(file: str) -> str:
    """Name a source file without its folder."""
    return "a notebook cell" if re.search(r"ipykernel_\d+|<ipython-input", file) else Path(file).name


def is_library(file: str) -> bool:
    """Say whether a source file is installed code rather than the user's own."""
    installed = file.startswith((*_LIBRARIES, *_PLUMBING, "<frozen"))
    return installed or "site-packages" in file or "dist-packages" in file


def explain(error: BaseException) -> Failure:
    """Explain an exception from its live traceback."""
    if isinstance(error, JobError):
        return error.failure
    text = textwrap.shorten(f"{type(error).__name__}: {error}", MESSAGE_CHARS).rstrip(".: ")
    if known := exhaustion(str(error)):
        return known
    if "DataLoader worker (pid" in text:
        named = (number for number in signal.Signals if f"signal: {signal.strsignal(number)}" in text)
        return death("A worker", next((-number for number in named), None))
    if "DataLoader timed out" in text:
        return Failure("timeout", text, "Raise the timeout, or try multiprocessing_context='spawn'.")
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)):
        return Failure("error", f"Ran out of memory ({text})", _MORE_MEMORY)

    frames = list(traceback.walk_tb(error.__traceback__))
    functions = [frame.f_code.co_name for frame, _ in frames]
    if "default_collate" in functions and "__getitem__" not in functions:
        if isinstance(error, TypeError):
            remedy = "Return tensors, arrays, numbers or strings, or pass a collate_fn."
            return Failure("error", f"The default collation cannot batch these samples ({text})", remedy)
        remedy = "Pass a collate_fn that pads them, or give every sample the same shape and keys."
        return Failure("error", f"Samples cannot be stacked into a batch ({text})", remedy)

    outside = [each for each in frames if not each[0].f_code.co_filename.startswith(_PLUMBING)]
    own = [each for each in outside if not is_library(each[0].f_code.co_filename)] or outside
    place = (own[-1][0].f_code.co_filename, own[-1][1], own[-1][0].f_code.co_name) if own else None
    if index := next(filter(None, (_index(frame) for frame, _ in frames)), None):
        return Failure("error", f"{text}, at {index}", "Mend or leave out that sample.", place)
    return Failure("error", text, "Mend that and run again.", place)


def undeliverable(error: BaseException) -> Failure:
    """Explain why a worker could not hand its batch over."""
    text = textwrap.shorten(f"{type(error).__name__}: {error}", MESSAGE_CHARS)
    remedy = "Return only picklable values from the dataset and collate_fn, or use num_workers=0."
    return exhaustion(str(error)) or Failure("error", f"A worker could not send its batch ({text})", remedy)


def death(who: str, code: int | None) -> Failure:
    """Explain an exit code, which is minus the signal's number if a signal ended the process."""
    name = next((each.name for each in signal.Signals if -each == code), None)
    if name:
        meaning, remedy = _SIGNALS.get(name, ("sent by the dataset or another program", "Find the sender."))
        return Failure("crashed", f"{who} was killed by {name}, {meaning}", remedy)
    if code == 0xC0000005:
        return Failure("crashed", f"{who} died of an access violation in native code", _NATIVE)
    how = "unexpectedly" if code is None else f"with code {code}"
    return Failure(
        "crashed", f"{who} exited {how}", "Look for a call to exit in the dataset or its libraries."
    )


def exhaustion(text: str) -> Failure | None:
    """Recognise a system limit by the messages that it causes."""
    if "Too many open files" in text or "items of ancdata" in text:
        limit = ""
        if sys.platform != "win32":
            import resource

            limit = f" of {resource.getrlimit(resource.RLIMIT_NOFILE)[0]}"
        remedy = "Join small tensors into one, raise `ulimit -n`, or use the 'file_system' sharing strategy."
        cause = f"The open-file limit{limit} was reached; each tensor from a worker holds one open file"
        return Failure("error", cause, remedy)
    if re.search(
        r"unable to (allocate shared|write to file </torch|resize file </torch)|shared file mapping", text
    ):
        return out_of_shared_memory()
    return None


def out_of_shared_memory() -> Failure:
    """Explain that batches in transit filled the shared memory."""
    free = free_shared_memory()
    left = "" if free is None else f" ({size(free)} left)"
    return Failure("crashed", f"Shared memory ran out{left}", _MORE_SHARED)


def out_of_memory(taken: float, left: float) -> Failure:
    """Explain that a trial was ended before it could exhaust the RAM."""
    cause = f"Memory ran away: free RAM fell by {size(taken)} to {size(left)}, so the trial was ended"
    return Failure("crashed", cause, "Look for a leak or a growing cache in the dataset. " + _MORE_MEMORY)


def _index(frame: FrameType) -> str | None:
    """Name the index that a frame was fetching, if it was."""
    code = frame.f_code
    if code.co_name not in ("__getitem__", "__getitems__") or code.co_argcount < 2:
        return None
    key = frame.f_locals.get(code.co_varnames[1])
    if code.co_name == "__getitem__":
        return f"index {textwrap.shorten(str(key), 80)}"
    subset = code.co_filename.startswith(_PLUMBING[0])  # torch's Subset only passes the indices on
    return None if subset else f"one of the indices {textwrap.shorten(str(key), 80)}"
