"""Any picture, as a square of 8-bit grey or RGB pixels."""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnx_fp8.data import files
from nnx_fp8.errors import UserError, require

MAX_PIXELS = 80_000_000
SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
}
# Pillow goes by content, not by suffix, and would hand a PostScript file to Ghostscript to run.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "PPM", "WEBP", "AVIF")


class Facts(NamedTuple):
    short_side: int
    grey: bool
    digest: bytes


def inspect(path: Path) -> Facts:
    """Checks an image file as far as can be done without decoding it."""
    with _opened(path) as image, path.open("rb") as file:
        grey = image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I")
        facts = Facts(min(image.size), grey, hashlib.file_digest(file, "sha256").digest())
        file.seek(-2, 2)
        if image.format == "JPEG" and file.read() != b"\xff\xd9":
            image.load()  # It is cut short or merely has a trailer, and only decoding tells which.
        else:
            image.verify()
    return facts


def decode(path: Path, size: int, channels: int) -> np.ndarray:
    with _opened(path) as image:
        image.draft(None, (2 * size, 2 * size))  # A JPEG decodes much faster at a reduced scale.
        return _fit(require("PIL.ImageOps", "vision").exif_transpose(image), size, channels)


def resize(array: np.ndarray, size: int, channels: int) -> np.ndarray:
    """As `decode`, for uint8 `[height, width, channels]`."""
    plain = array[..., 0] if array.shape[-1] == 1 else array
    return _fit(require("PIL.Image", "vision").fromarray(plain), size, channels)


def to_uint8(array: np.ndarray, name: object) -> np.ndarray:
    """Reads uint16 as 0 to 65535, floats up to 1 as 0 to 1, and anything else as 0 to 255."""
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind not in "biuf":
        raise UserError(f"{name}: pixels must be numbers, not {array.dtype}.")
    low, high = array.min(), array.max()
    if array.dtype.kind == "u" and array.dtype.itemsize == 2:
        white = 65535
    else:
        white = 1 if array.dtype.kind in "bf" and high <= 1 else 255
    if not 0 <= low <= high <= white:
        raise UserError(
            f"{name}: pixels run from {low} to {high}. Save them without normalizing: "
            "as uint8, as uint16, or as floats from 0 to 1."
        )
    return np.rint(array * np.float32(255 / white)).astype(np.uint8)


def _fit(image: Any, size: int, channels: int) -> np.ndarray:
    """Scales the shorter side to `size` and keeps the middle. Transparency shows white."""
    pillow, operations = require("PIL.Image", "vision"), require("PIL.ImageOps", "vision")
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow's own conversion clips these.
        values = np.asarray(image)
        if image.mode == "I" and 0 <= values.min() <= values.max() <= 65535:
            values = values.astype(np.uint16)  # Pillow widens some 16-bit formats.
        image = pillow.fromarray(to_uint8(values, f"mode {image.mode}"))
    if image.has_transparency_data:
        white = pillow.new("RGBA", image.size, "white")
        image = pillow.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    image = operations.fit(image, (size, size), pillow.Resampling.BILINEAR)
    return np.asarray(image).reshape(size, size, channels)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    pillow = require("PIL.Image", "vision")
    pillow.init()
    formats = [name for name in _FORMATS if name in pillow.OPEN]
    with files.reading(path), path.open("rb") as file:
        try:
            with pillow.open(file, formats=formats) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise pillow.DecompressionBombError
                yield image
        except (pillow.DecompressionBombError, pillow.DecompressionBombWarning):
            message = f"{path} is over the limit of {MAX_PIXELS:,} pixels. Scale it down."
            raise UserError(message) from None
        except Exception as error:  # Pillow's decoders raise errors of many types.
            cause = "unknown format" if isinstance(error, pillow.UnidentifiedImageError) else error
            raise UserError(f"{path} is a broken image ({cause}). Replace or remove it.") from error
