"""Random generators: finding them in the user's objects, seeding them, and seeing whether they are used."""

import pickle
import random
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from hashlib import blake2b
from types import FunctionType
from typing import Any, ClassVar, Self

import numpy as np
import torch

from dlkit.common import internals
from dlkit.common.objects import GENERATOR_TYPES, is_library, names_in, walk


class _DeviceGenerators:
    """The accelerators' global generators, as one. They come into being when a process starts its device."""

    def getstate(self) -> list[bytes]:
        return [each.get_state().numpy().tobytes() for each in internals.device_generators()]

    def setstate(self, states: list[bytes]) -> None:
        for generator, state in zip(internals.device_generators(), states, strict=False):
            generator.set_state(torch.tensor(list(state), dtype=torch.uint8, device="cpu"))

    def seed(self, seed: int) -> None:
        for generator in internals.device_generators():
            generator.manual_seed(seed)


GLOBAL_GENERATORS: dict[str, Any] = {
    "NumPy's global generator": np.random,
    "Python's global generator": random,
    "torch's global generator": torch.default_generator,
    "the accelerator's generator": _DeviceGenerators(),
}


def own_generators(roots: Mapping[str, Any], *, into_classes: bool = False) -> dict[str, Any]:
    """Find the generators that these objects may draw from, other than the global ones."""
    return {
        path: obj
        for path, obj in walk(roots, into_classes=into_classes)
        if issubclass(type(obj), GENERATOR_TYPES)
        and not isinstance(obj, random.SystemRandom)
        and not any(obj is each for each in internals.global_generators())
    }


def all_generators(roots: Mapping[str, Any]) -> dict[str, Any]:
    return GLOBAL_GENERATORS | own_generators(roots)


def digest(generator: Any) -> bytes:
    """Return what tells one state of a generator from another."""
    found = _get_state(generator)
    content = found.numpy().tobytes() if isinstance(found, torch.Tensor) else pickle.dumps(found)
    return blake2b(content, digest_size=8).digest()


@contextmanager
def states_kept(found: Iterable[Any]) -> Iterator[None]:
    before = [(generator, _get_state(generator)) for generator in found]
    try:
        yield
    finally:
        for generator, own in before:
            _set_state(generator, own)


@contextmanager
def pinned(found: Collection[Any], seed: int) -> Iterator[None]:
    """Seed these generators, and any that NumPy makes meanwhile. Then put their states back."""
    with states_kept(found), internals.entropy_from(random.Random(seed).randbytes):
        seed_all(found, seed)
        yield


def seed_globals(seed: int) -> None:
    seed_all(GLOBAL_GENERATORS.values(), seed)


def seed_all(found: Iterable[Any], seed: int) -> None:
    for generator in found:
        if isinstance(generator, np.random.Generator):
            _set_state(generator, type(generator.bit_generator)(seed).state)
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        else:
            generator.seed(seed)


def _get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


class DrawWatch:
    """Inside its `with` block, `state` changes whenever a generator is drawn from, or a new one is seeded."""

    _seeded: ClassVar[Counter[int]] = Counter()  # generators, from the system's randomness, by thread
    _open: ClassVar[list["DrawWatch"]] = []  # of all threads, which share the hooks
    _hooks: ClassVar[ExitStack] = ExitStack()
    _lock: ClassVar[threading.Lock] = threading.Lock()

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.found = [*GLOBAL_GENERATORS.values(), *own_generators(roots, into_classes=True).values()]

    def __enter__(self) -> Self:
        with self._lock:
            if not self._open:
                self._hooks.enter_context(internals.on_new_seeds(self._count))
            self._open.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._open.remove(self)
            if not self._open:
                self._hooks.close()

    def state(self) -> list[Any]:
        return [self._seeded[threading.get_ident()], *map(_comparable_state, self.found)]

    @classmethod
    def _count(cls) -> None:
        cls._seeded[threading.get_ident()] += 1


def hides_draws(roots: Mapping[str, Any]) -> bool:
    """Say whether the user's code seeds a torch generator anew for a moment, which leaves no trace."""
    codes = (each.__code__ for _, each in walk(roots, into_classes=True) if type(each) is FunctionType)
    named = (names_in(code) for code in codes if not is_library(code.co_filename))
    return any({"torch", "seed"} <= names and bool(names & {"Generator", "fork_rng"}) for names in named)


def _comparable_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, _DeviceGenerators):
        return generator.getstate()
    return internals.raw_state(generator)
