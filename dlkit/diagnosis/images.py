"""The job that compares the size at which images are decoded with the size that is used."""

import math
import re
import statistics
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from types import FrameType
from typing import Any
from unittest.mock import patch

from PIL import Image, ImageFile

from dlkit.checks.fingerprints import tensors_in
from dlkit.checks.reader import READ_S
from dlkit.common.setting import Setting
from dlkit.diagnosis.stages import staged_batches, time_limited
from dlkit.study.context import TrialContext, call_both

MOST_LOOKS = 24
_DECODES = re.compile("read|decode|load")
_SHRINKS = re.compile("resiz|rescale|interpolate|warp|zoom", re.IGNORECASE)


@dataclass(frozen=True)
class Decoding:
    """The usual image."""

    size: tuple[int, int]  # as decoded
    needed: int  # pixels on its shorter side, for the finest detail that any sample kept
    drafts: bool  # Pillow decodes it from a JPEG, so it can do so at a reduced size


@dataclass
class _Seen:
    """What happened while one sample was made."""

    decoded: list[tuple[tuple[int, int], str | None]] = field(default_factory=list)  # with Pillow's format
    scales: list[float] = field(default_factory=list)  # of Pillow's resizes
    shrunk: bool = False  # by any library; a crop needs every pixel that it keeps
    drafted: bool = False

    def note(self, frame: FrameType, event: str, value: Any) -> None:
        name = value.__name__ if event == "c_call" else frame.f_code.co_name
        self.shrunk = self.shrunk or (event.endswith("call") and bool(_SHRINKS.search(name)))
        own = frame.f_locals.get("self") if name in ("load", "resize", "reduce", "draft") else None
        if event == "call" and isinstance(own, Image.Image):
            self.shrunk = self.shrunk or name == "reduce"
            self.drafted = self.drafted or name == "draft"
            if name == "load" and isinstance(own, ImageFile.ImageFile):
                self.decoded.append((own.size, own.format))
            elif name == "resize" and own.mode not in ("La", "RGBa"):  # Pillow's own second call has these
                left, top, right, bottom = frame.f_locals.get("box") or (0, 0, *own.size)
                width, height = frame.f_locals["size"]
                self.scales.append(min((right - left) / width, (bottom - top) / height))
        elif event == "return" and _DECODES.search(name) and (size := _picture_size(value, (3,))):
            self.decoded.append((size, None))


def measure_decoding(setting: Setting, context: TrialContext) -> Decoding | None:
    """Follow single samples. None means that most of them decode and shrink no image."""
    loader = context.loader_alone(setting.replace(batch_size=setting.batch_size and 1))
    seen = [_Seen()]

    def run(_stage: str, function: Callable[[], Any]) -> Any:
        sys.setprofile(seen[-1].note)
        try:
            return function()
        finally:
            sys.setprofile(None)

    found: list[Decoding] = []
    with ExitStack() as undo:
        if cv2 := sys.modules.get("cv2"):
            for name in ("imread", "imdecode"):
                undo.enter_context(patch.object(cv2, name, _in_python(getattr(cv2, name))))
        for batch in islice(time_limited(staged_batches(loader, run), READ_S, context), MOST_LOOKS):
            found += filter(None, [_judge(seen[-1], batch)])
            seen.append(_Seen())
    if 2 * len(found) < len(seen) - 1 or not found:
        return None
    size = statistics.median_low((min(each.size), each.size) for each in found)[1]
    return Decoding(size, max(each.needed for each in found), statistics.mode(each.drafts for each in found))


def decode_reduced(side: int, context: TrialContext) -> None:
    """Have Pillow draft every image in this job. This stands in for an edit of the user's code."""
    own, start = context.workload.spec.options.get("worker_init_fn"), partial(_start_drafting, side)
    context.change(worker_init_fn=partial(call_both, own, start) if own else start)
    context.exits.enter_context(_drafting(side))


def _drafting(side: int) -> Any:
    open_image = Image.open

    def open_reduced(*args: Any, **kwargs: Any) -> Any:
        image = open_image(*args, **kwargs)
        image.draft(None, (side, side))
        return image

    return patch.object(Image, "open", open_reduced)


def _start_drafting(side: int, _worker: int) -> None:
    _drafting(side).start()


def _judge(seen: _Seen, batch: Any) -> Decoding | None:
    if not seen.decoded or not seen.shrunk or seen.drafted:
        return None
    size, kind = max(seen.decoded, key=lambda each: (math.prod(each[0]), bool(each[1])))
    used = [min(each) for tensor in tensors_in(batch) if (each := _picture_size(tensor, (3, 4, 5)))]
    # Several resizes may be of several images, so only the strongest is sure.
    needed = round(min(size) / max(seen.scales)) if seen.scales else max(used, default=0)
    return Decoding(size, max([needed, *used]), kind in ("JPEG", "MPO")) if needed else None


def _picture_size(value: Any, dimensions: tuple[int, ...]) -> tuple[int, int] | None:
    """Return the width and height of an array of pixels, with its channels first or last."""
    shape: Any = getattr(value, "shape", ()) if hasattr(type(value), "__array__") else ()
    if len(shape) not in dimensions or min(shape[-3], shape[-1]) > 4:
        return None
    height, width = shape[-3:-1] if shape[-1] <= 4 else shape[-2:]
    return int(width), int(height)


def _in_python(native: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a native decoder, since a profiler sees only what Python functions return."""

    def decode(*args: Any, **kwargs: Any) -> Any:
        return native(*args, **kwargs)

    return decode
