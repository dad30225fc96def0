"""Making a spawned child like a fork: it gets the kernel's global choices, and keeps nothing from a job."""

import copy
import multiprocessing
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path, PurePath
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from dlkit.common import internals
from dlkit.common.objects import LRU_CACHE, is_library
from dlkit.common.setting import default_start_method

LONGEST_TEXT = 4096
_CONSTANT = re.compile(r"[A-Z][A-Z0-9_]*")  # other variables may be state that goes with an open file

# The module, and its functions that get and set a choice.
_SWITCHES = (
    ("torch", "get_default_dtype", "set_default_dtype"),
    ("torch", "get_float32_matmul_precision", "set_float32_matmul_precision"),
    ("torch", "get_deterministic_debug_mode", "set_deterministic_debug_mode"),
    ("torch.multiprocessing", "get_sharing_strategy", "set_sharing_strategy"),
    *(
        ("torch.backends.cuda", f"{kind}_sdp_enabled", f"enable_{kind}_sdp")
        for kind in ("flash", "mem_efficient", "math", "cudnn")
    ),
    ("cv2", "getNumThreads", "setNumThreads"),
    ("cv2", "useOptimized", "setUseOptimized"),
    ("torchvision", "get_image_backend", "set_image_backend"),
)
# Each object, and the attributes of it that are choices.
_FLAGS = {
    "torch.backends:cudnn": "enabled benchmark deterministic allow_tf32",
    "torch.backends:mkldnn": "enabled deterministic",
    "torch.backends.cuda:matmul": "allow_fp16_reduced_precision_reduction fp32_precision",
    "torch.backends.cudnn:conv": "fp32_precision",
    "torch.backends.cudnn:rnn": "fp32_precision",
    "torch:backends": "fp32_precision",
    "PIL.Image:": "MAX_IMAGE_PIXELS",
    "PIL.ImageFile:": "LOAD_TRUNCATED_IMAGES MAXBLOCK",
    "PIL.PngImagePlugin:": "MAX_TEXT_CHUNK MAX_TEXT_MEMORY",
}
_UNREADABLE = (AttributeError, RuntimeError)  # in this version, or once torch's newer switches were used


def _main_is_importable() -> bool:
    return Path(getattr(sys.modules["__main__"], "__file__", None) or "").is_file()


def _preloaded() -> list[str]:
    """Name what the fork server imports for the user's own workers, with a script's libraries for it."""
    names = internals.fork_server_preload()
    if "__main__" in names and _main_is_importable() and sys.version_info >= (3, 14):
        libraries = [
            each.__name__ for each in vars(sys.modules["__main__"]).values() if type(each) is ModuleType
        ]
        names = [*names, "torch", *libraries]
    names = [name for name in names if name != "__main__"]
    return (
        [*names, "dlkit.process.workers"]
        if any(name.partition(".")[0] == "torch" for name in names)
        else names
    )


def _choices() -> dict[tuple[str, ...], Any]:
    found: dict[tuple[str, ...], Any] = {}
    for module, get, set_ in _SWITCHES:
        with suppress(KeyError, *_UNREADABLE):
            found[module, get, set_] = getattr(sys.modules[module], get)()
    for owner, names in _FLAGS.items():
        if owner.partition(":")[0] in sys.modules:
            for name in names.split():
                with suppress(*_UNREADABLE):
                    found[owner, name] = getattr(resolve_name(owner), name)
    return found


def _constants() -> dict[str, dict[str, Any]]:
    def is_plain(value: Any) -> bool:
        short = type(value) is str and len(value) < LONGEST_TEXT
        return short or type(value) in (bool, int, float, type(None)) or issubclass(type(value), PurePath)

    return {
        name: {
            key: value for key, value in vars(module).items() if _CONSTANT.fullmatch(key) and is_plain(value)
        }
        for name, module in own_modules().items()
    }


@dataclass(frozen=True)
class ProcessDefaults:
    """The kernel's global choices that change how data loads or a step runs."""

    start_method: str = field(default_factory=default_start_method)
    main_is_importable: bool = field(default_factory=_main_is_importable)
    authkey: bytes = field(default_factory=lambda: bytes(multiprocessing.current_process().authkey))
    preloaded: list[str] = field(default_factory=_preloaded)
    choices: dict[tuple[str, ...], Any] = field(default_factory=dict)
    constants: dict[str, dict[str, Any]] = field(default_factory=dict)  # in the user's modules
    devices: list[str] = field(default_factory=list)  # the modules of those that the kernel has started

    @classmethod
    def for_spawning(cls) -> "ProcessDefaults":
        devices = [kind.__name__ for kind in internals.started_devices()]
        return cls(choices=_choices(), constants=_constants(), devices=devices)

    def apply(self) -> None:
        """Make the same choices here. Only those that differ are set, as some are slow to set."""
        multiprocessing.set_start_method(self.start_method, force=True)
        multiprocessing.current_process().authkey = self.authkey  # for a Manager that the dataset uses
        for (owner, name, *setter), value in self.choices.items():
            with suppress(*_UNREADABLE):
                if setter and getattr(import_module(owner), name)() != value:
                    getattr(import_module(owner), setter[0])(value)
                elif not setter and getattr(resolve_name(owner), name) != value:
                    setattr(resolve_name(owner), name, value)

    def apply_constants(self) -> None:
        """Give the user's modules that are imported by now the plain values that they have in the kernel."""
        for name in self.constants.keys() & sys.modules.keys():
            vars(sys.modules[name]).update(self.constants[name])

    def start_devices(self) -> None:
        """Forked workers then fail to use a device here, as they would in the kernel."""
        for kind in map(import_module, self.devices):
            if kind.device_count():
                kind.init()


def own_modules() -> dict[str, ModuleType]:
    """Return the user's imported files."""
    modules = [(name, each) for name, each in list(sys.modules.items()) if type(each) is ModuleType]
    files = ((name, each, vars(each).get("__file__")) for name, each in modules if name != "__main__")
    return {name: each for name, each, file in files if isinstance(file, str) and not is_library(file)}


@contextmanager
def state_restored() -> Iterator[None]:
    """Undo what a job does to the working folder, the environment, and the user's modules and classes."""
    folder, environment, modules = Path.cwd(), dict(os.environ), own_modules()
    values = [value for module in modules.values() for key, value in vars(module).items() if key[:2] != "__"]
    classes = [value for value in values if issubclass(type(value), type) and value.__module__ in modules]
    values += [value for kind in classes for key, value in vars(kind).items() if key[:2] != "__"]
    owners = [(owner, dict(vars(owner))) for owner in (*modules.values(), *classes)]
    filled = [(each, copy.copy(each)) for each in values if type(each) in (dict, list, set)]
    caches: list[Callable[[], None]] = [each.cache_clear for each in values if type(each) is LRU_CACHE]
    try:
        yield
    finally:
        os.chdir(folder)
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(
            {name: value for name, value in environment.items() if os.environ.get(name) != value}
        )
        for name, module in own_modules().items():  # so that the next job runs their set-up again
            if name not in modules and str(module.__file__).endswith(".py"):
                del sys.modules[name]
        for owner, before in owners:
            _restore(owner, before)
        for container, content in filled:
            container.clear()
            (container.extend if type(container) is list else container.update)(content)
        for clear in caches:
            clear()


def _restore(owner: Any, before: dict[str, Any]) -> None:
    for name, value in list(vars(owner).items()):
        if name[:2] == "__" or (type(value) is ModuleType and value.__name__ in sys.modules):
            continue
        if name not in before:
            delattr(owner, name)
        elif value is not before[name]:
            setattr(owner, name, before[name])
