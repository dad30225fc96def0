"""A folder of image files as a dataset."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch.utils.data import Dataset

SIDE = 224
SUFFIXES = tuple(".jpg .jpeg .jfif .png .webp .avif .bmp .gif .tif .tiff .ppm .pgm .jp2".split())  # noqa: SIM905


class ImageFolder(Dataset[tuple[torch.Tensor, int]]):
    """Samples are `(image, label)`: a 3 x 224 x 224 uint8 centre crop, and an index into `classes`.

    An image's class is the top-level subfolder that holds it, or "" when it lies in the folder itself.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.name = root.name
        files = sorted(_image_files(root, "", frozenset()))
        if not files:
            raise ValueError(
                f"No images in the folder {str(root)!r} or below it. Choose a folder of "
                f"{', '.join(SUFFIXES)} files, or name one file of samples."
            )
        self.classes = sorted({_class_of(file) for file in files})
        self._labels = {name: label for label, name in enumerate(self.classes)}
        # One buffer, not a list: reading a string writes its reference count, so every forked worker
        # would end up with its own copy of a list.
        self._names = os.fsencode("\0" + "\0".join(files) + "\0")
        self._edges = np.flatnonzero(np.frombuffer(self._names, np.uint8) == 0)

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        if not -len(self) <= index < len(self):
            raise IndexError(f"Index {index} is outside the {len(self):,} images of {self.name!r}.")
        index %= len(self)
        file = os.fsdecode(self._names[self._edges[index] + 1 : self._edges[index + 1]])
        try:
            pixels = _decode(self.root / file)
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            unknown = isinstance(error, UnidentifiedImageError)
            cause = "it is not an image" if unknown else getattr(error, "strerror", None) or error
            raise OSError(
                f"Cannot read the image {file!r} in {self.name!r}: {cause}. Replace or remove that file."
            ) from None
        return pixels, self._labels[_class_of(file)]

    def __repr__(self) -> str:
        return f"ImageFolder({self.name!r}, images={len(self)}, classes={len(self.classes)})"


def _image_files(folder: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[str]:
    """Relative paths of the visible images below `folder`, following links except those that loop."""
    target = folder.resolve()
    if target in ancestors:
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if entry.is_dir():
                yield from _image_files(folder / entry.name, f"{prefix}{entry.name}/", ancestors | {target})
            elif entry.name.lower().endswith(SUFFIXES):
                yield prefix + entry.name


def _class_of(file: str) -> str:
    folder, slash, _ = file.partition("/")
    return folder if slash else ""


def _decode(path: Path) -> torch.Tensor:
    with Image.open(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        square = ImageOps.fit(_to_rgb(image), (SIDE, SIDE), Image.Resampling.BILINEAR)
    # NumPy transposes on the calling thread, where torch would wake its thread pool for every image.
    return torch.from_numpy(np.asarray(square).transpose(2, 0, 1).copy())


def _to_bytes(values: np.ndarray) -> np.ndarray:
    """Scale from the range that the values fit: 0 to 1, to 255 or to 65,535, or else from their own."""
    low, high = float(values.min()), float(values.max())
    # The highest value that a range is told by, and its white. Resampling overshoots a little.
    ranges = (
        [(-1, 1.1, 1), (16, 280, 255)] if values.dtype.kind == "f" else [(-1, 255, 255), (255, 65535, 65535)]
    )
    white = next((top for least, most, top in ranges if least < high <= most and low >= -0.1 * top), None)
    low, span = (0, white) if white else (low, (high - low) or 1)
    return np.asarray(((values.astype(np.float64) - low) * (255 / span)).round().clip(0, 255), np.uint8)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # grey of 16 or 32 bits, which convert() would clip to white or black
        image = Image.fromarray(_to_bytes(np.nan_to_num(np.asarray(image), posinf=0, neginf=0)))
    elif image.mode == "P":  # a palette with transparency warns unless it goes through RGBA
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")
