"""From an exception or an exit code to a failure with its cause and its remedy."""

import re
import signal
import sys
import traceback
from dataclasses import replace
from types import FrameType

import numpy as np
import torch

from dlkit.common.notes import UNSTACKABLE_MARK, WATCH_LOOP, Failure, JobError, Place, is_device_in_fork
from dlkit.common.objects import TORCH_AND_DLKIT, is_library
from dlkit.common.scrubbing import excerpt
from dlkit.common.words import size
from dlkit.process.machine import free_shared_memory

LESS_MEMORY = "Lower batch_size, num_workers or prefetch_factor."
LESS_SHARED_MEMORY = (
    "Lower num_workers, prefetch_factor or batch_size, or enlarge it (docker run --shm-size)."
)
_NATIVE = "Look for a library that is unsafe after a fork, or a corrupt file that its decoder trips on."
_SIGNALS = {
    "SIGKILL": ("which usually means that the system ran out of memory", LESS_MEMORY),
    "SIGBUS": ("which usually means that shared memory is full", LESS_SHARED_MEMORY),
    "SIGSEGV": ("a segmentation fault in native code", _NATIVE),
    "SIGABRT": ("an abort in native code", _NATIVE),
}
_ACCESS_VIOLATION = 0xC0000005  # an exit code on Windows
_NO_MEMORY = re.compile(r"DefaultCPUAllocator|can('t|not) allocate memory|std::bad_alloc", re.IGNORECASE)


def explain(error: BaseException) -> Failure:
    """Explain an exception from its live traceback."""
    if isinstance(error, JobError):
        return error.failure
    said = _summary(error)
    if known := exhaustion(str(error)):
        return known
    if "DataLoader worker (pid" in said:
        named = (each for each in signal.Signals if each > 1 and f"signal: {signal.strsignal(each)}" in said)
        return death("A worker", next((-number for number in named), None))
    if is_device_in_fork(error):
        remedy = "Pass num_workers=0 or multiprocessing_context='spawn', and leave isolation out."
        return Failure("device_in_fork", "The data uses an accelerator, which a fork cannot.", remedy)
    if re.search(r"cannot pin 'torch\.(cuda|xpu)", str(error)):
        text = "The batches are on the accelerator already, so they cannot be pinned."
        return Failure("on_device", text, "Leave pin_memory off.")
    if "DataLoader timed out" in said:
        remedy = "Raise the timeout, or try multiprocessing_context='spawn'."
        return Failure("loader_timeout", f"{said}.", remedy, status="timeout")
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)) or _NO_MEMORY.search(str(error)):
        return Failure("allocation", f"Ran out of memory ({said}).", LESS_MEMORY)

    frames = list(traceback.walk_tb(error.__traceback__))
    functions = [frame.f_code.co_name for frame, _ in frames]
    if "default_collate" in functions and "__getitem__" not in functions:
        if isinstance(error, TypeError):
            remedy = "Return tensors, arrays, numbers or strings, or pass a collate_fn."
            return Failure("collation", f"The default collation cannot batch these samples ({said}).", remedy)
        remedy = "Pass a collate_fn that pads them, or give every sample the same shape and keys."
        return Failure("collation", f"Samples {UNSTACKABLE_MARK} into a batch ({said}).", remedy)

    outside = [each for each in frames if not each[0].f_code.co_filename.startswith(TORCH_AND_DLKIT)]
    own = [each for each in outside if not is_library(each[0].f_code.co_filename)] or outside
    place = Place(own[-1][0].f_code.co_filename, own[-1][1], own[-1][0].f_code.co_name) if own else None
    raised = Failure("raised", f"{said}.", "Fix this error, then run again.", place=place)
    return replace(
        next(filter(None, (_in_a_sample(said, frame) for frame, _ in frames)), raised), place=place
    )


def explain_copy(error: BaseException) -> Failure:
    """Explain why the workload could not be unpickled."""
    return second_model(error) or Failure(
        "not_rebuilt",
        f"The data could not be rebuilt in a new process ({_summary(error)}).",
        f"Fix its pickling, or pass isolation='none'. If the step is the cause, {WATCH_LOOP}",
    )


def second_model(error: BaseException) -> Failure | None:
    """Explain an accelerator that ran out of memory. Not all such errors are an OutOfMemoryError."""
    if not (
        isinstance(error, torch.OutOfMemoryError)
        or re.search(r"(CUDA|MPS|HIP)\b.* out of memory", str(error))
    ):
        return None
    text = f"The device has no room for two copies of the model, yours and the trial's ({_summary(error)})."
    return Failure("not_rebuilt", text, f"Instead, {WATCH_LOOP}")


def undeliverable(error: BaseException) -> Failure:
    """Explain why a worker could not hand its batch over."""
    return exhaustion(str(error)) or Failure(
        "unsendable",
        f"A worker could not send its batch ({_summary(error)}).",
        "Return only picklable values from the dataset and collate_fn, or use num_workers=0.",
    )


def death(who: str, code: int | None) -> Failure:
    """Explain an exit code, which is minus the signal's number if a signal ended the process."""
    if name := next((each.name for each in signal.Signals if code and -each == code), None):
        meaning, remedy = _SIGNALS.get(name, ("sent by the dataset or another program", "Find the sender."))
        return Failure(name, f"{who} was killed by {name}, {meaning}.", remedy, status="crashed")
    if code == _ACCESS_VIOLATION:
        return Failure(
            "exited", f"{who} died of an access violation in native code.", _NATIVE, status="crashed"
        )
    how = "unexpectedly" if code is None else f"with code {code}"
    remedy = "Look for a call to exit in the dataset or its libraries."
    return Failure("exited", f"{who} exited {how}.", remedy, status="crashed")


def exhaustion(text: str) -> Failure | None:
    """Recognise a system limit by the messages that torch and the system give for it."""
    if re.search(r"WinError 1455|error code: <1455>|paging file is too small", text):
        return Failure(
            "paging_file",
            "Windows ran out of virtual memory (error 1455), as every worker loads its own copy of torch.",
            "Use fewer workers, or enlarge the paging file.",
            status="crashed",
        )
    if "Too many open files" in text or "items of ancdata" in text:
        limit = ""
        if sys.platform != "win32":
            import resource

            limit = f" of {resource.getrlimit(resource.RLIMIT_NOFILE)[0]}"
        return Failure(
            "open_files",
            f"The open-file limit{limit} was reached; each tensor from a worker holds one open file.",
            "Join small tensors into one, raise `ulimit -n`, or use the 'file_system' sharing strategy.",
        )
    full = r"unable to (allocate shared|write to file </torch|resize file </torch)|shared file mapping"
    return shared_memory_full() if re.search(full, text) else None


def shared_memory_full() -> Failure:
    left = f" ({size(free)} left)" if (free := free_shared_memory()) else ""
    return Failure("shared_memory", f"Shared memory ran out{left}.", LESS_SHARED_MEMORY, status="crashed")


def _summary(error: BaseException) -> str:
    return excerpt(f"{type(error).__name__}: {error}", 300).rstrip(".: ")


def _in_a_sample(said: str, frame: FrameType) -> Failure | None:
    """Name the index that a frame was fetching, if it was. One that is a number can be read again."""
    code = frame.f_code
    if code.co_name not in ("__getitem__", "__getitems__") or code.co_argcount < 2:
        return None
    owner, key = (frame.f_locals.get(name) for name in code.co_varnames[:2])
    one = code.co_name == "__getitem__"
    if not one and code.co_filename.startswith(TORCH_AND_DLKIT[0]):  # torch's Subset only passes them on
        return None
    where = f"{'index' if one else 'one of the indices'} {excerpt(str(key), 80)}"
    failure = Failure("sample", f"{said}, at {where}.", "Fix or leave out that sample.")
    if one and isinstance(key, (int, np.integer)):
        return replace(failure, keys=[[key]], owner=type(owner).__name__)
    return failure
