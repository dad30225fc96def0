"""One accelerator for the tests: a real one under `-m gpu`, and a simulated CUDA device everywhere.

The simulation keeps only the time at which each stream's queue will be empty. Each behaviour is torch's:

- A kernel's launch returns at once, until the launch queue is full.
- An event takes its time when the stream reaches it. `elapsed_time` raises before then, or without
  `enable_timing` (c10/cuda/CUDAEvent.h).
- A blocking copy, and so `.item()`, is an asynchronous one followed by a wait for the stream. A
  non-blocking one is only queued (ATen/native/cuda/Copy.cu, c10/cuda/CUDAFunctions.h).
- A stream is neither equal nor unequal to None (torch/csrc/Stream.cpp), so it is a real `torch.Stream`.
- A call raises the runtime's last error (c10/cuda/CUDAException.cpp), and that of a failed kernel stays.
- A fork of a process that has used the device cannot use it (torch/cuda/__init__.py), nor ask whether
  memory is pinned (ATen/cuda/detail/CUDAHooks.cpp).
- Random numbers come from a generator of the device's own (torch/cuda/random.py).
"""

import os
import time
from collections import deque
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch

from dlkit.process import machine

LAUNCH_QUEUE = 1024
STICKY = "CUDA error: device-side assert triggered"
_CUDA = 1  # c10::DeviceType


def _now():
    return time.perf_counter_ns()


class Stream(torch.Stream):
    made = 0

    def __new__(cls, device=None):
        Stream.made += 1
        return super().__new__(cls, stream_id=Stream.made, device_index=0, device_type=_CUDA)

    def __init__(self, device=None):
        self.free_at = 0

    def query(self):
        Simulated.current.check()
        return self.free_at <= _now()

    def synchronize(self):
        Simulated.current.wait_until(self.free_at)


class Event(torch.Event):
    def __new__(cls, enable_timing=False):
        return super().__new__(cls, "cpu", enable_timing=enable_timing)

    def __init__(self, enable_timing=False):
        self.timed, self.at = enable_timing, 0

    def record(self, stream=None):
        Simulated.current.check()
        self.at = max((Simulated.current.stream if stream is None else stream).free_at, _now())

    def query(self):
        Simulated.current.check()
        return self.at <= _now()

    def synchronize(self):
        Simulated.current.wait_until(self.at)

    def elapsed_time(self, later):
        if not (self.timed and later.timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if not (self.query() and later.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return (later.at - self.at) / 1e6


class OnDevice(torch.Tensor):
    device = torch.device("cuda:0")

    def item(self):
        Simulated.current.stream.synchronize()
        return self.as_subclass(torch.Tensor).item()


class Simulated:
    """Unpickling one installs it, so that it reaches a spawned trial with the step that uses it."""

    name, current = "cuda", None

    def __init__(self):
        self.stream, self.launches = Stream(), deque()
        self.owner = self.fails_at = None
        self.sleep, self.generator = time.sleep, torch.Generator()
        self._undo = ExitStack()

    def __reduce__(self):
        return _installed, ()

    def install(self):
        plain_to, plain_empty = torch.Tensor.to, torch.empty

        def to(tensor, *arguments, non_blocking=False, **options):
            if not (arguments and str(arguments[0]).startswith("cuda")):
                return plain_to(tensor, *arguments, non_blocking=non_blocking, **options)
            self.launch(0)
            if not non_blocking and type(tensor) is not OnDevice:
                self.stream.synchronize()
            return tensor.as_subclass(OnDevice)

        def empty(*shape, device=None, **options):
            if str(device).startswith("cuda"):
                return to(plain_empty(*shape, **options), "cuda")
            return plain_empty(*shape, device=device, **options)

        def is_pinned(tensor):
            if self.owner:
                self.check()
            return False

        stand_ins = {
            torch.cuda: {
                "Event": Event,
                "Stream": Stream,
                "is_initialized": lambda: self.owner == os.getpid(),
                "init": self.check,
                "default_generators": (self.generator,),
                "device_count": lambda: 1,
                "current_device": lambda: 0,
                "memory_reserved": lambda index: 2**21,
                "current_stream": lambda index=None: self.stream,
                "synchronize": lambda device=None: self.stream.synchronize(),
            },
            torch.accelerator: {"synchronize": lambda device=None: self.stream.synchronize()},
            torch.Tensor: {"to": to, "is_pinned": is_pinned},
            torch: {"empty": empty},
            machine: {"hardware": lambda: machine.Hardware("a simulated GPU", "cuda")},
            Simulated: {"current": self},
        }
        for owner, members in stand_ins.items():
            self._undo.enter_context(patch.multiple(owner, **members))
        return self

    def remove(self):
        self._undo.close()

    def check(self):
        self.owner = self.owner or os.getpid()
        if self.owner != os.getpid():
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
        if self.fails_at is not None and self.fails_at <= _now():
            raise RuntimeError(STICKY)

    def wait_until(self, moment):
        self.check()
        if (left := moment - _now()) > 0:
            self.sleep(left / 1e9)
        self.check()

    def launch(self, seconds):
        self.check()
        self.stream.free_at = max(self.stream.free_at, _now()) + round(seconds * 1e9)
        self.launches.append(self.stream.free_at)
        if len(self.launches) > LAUNCH_QUEUE:
            self.wait_until(self.launches.popleft())

    def work(self, seconds):
        """Queue kernels that take so long, and return their result."""
        self.launch(seconds)
        return torch.zeros(()).as_subclass(OnDevice)

    def random(self):
        self.launch(0)
        return torch.rand((), generator=self.generator).item()

    def fail(self):
        """Queue a kernel that fails."""
        self.launch(0)
        self.fails_at = self.stream.free_at


def _installed():
    return Simulated.current or Simulated().install()


class Real:
    """Its work is a number of matrix products, timed once."""

    def __init__(self):
        self.name = machine.hardware().accelerator
        self.matrix = torch.rand(2048, 2048, device=self.name)
        for _ in range(3):  # the last time is on a warm device
            torch.accelerator.synchronize()
            started = time.perf_counter()
            self._products(200).item()
        self.each_s = (time.perf_counter() - started) / 200

    def _products(self, count):
        for _ in range(count):
            product = self.matrix @ self.matrix
        return product[0, 0]

    def work(self, seconds):
        return self._products(max(1, round(seconds / self.each_s)))

    def random(self):
        return torch.rand((), device=self.name).item()


@pytest.fixture
def simulated():
    yield (device := Simulated().install())
    device.remove()


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue("simulated") if request.param == "simulated" else Real()
