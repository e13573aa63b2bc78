"""Decodes a picture, from a file or an array, into a square of 8-bit grey or RGB pixels.

Training, evaluation and `prepare_image` all decode here, so a model sees the same pixels in each.
The readers call `inspect` once for each file, to check it and to hash it. It builds on Pillow.
"""

import contextlib
import hashlib
import io
import mimetypes
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nnx_fp8.data import files, messages
from nnx_fp8.data.messages import DataError
from nnx_fp8.errors import require

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 80_000_000
BILINEAR, BICUBIC = 2, 3  # Pillow's numbers for its filters.
SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
}
# The formats that Pillow may open. It goes by content and not by suffix, so without this list it
# would hand a PostScript file to Ghostscript to run.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "PPM", "WEBP", "AVIF", "HEIF")
_HEIF = re.compile(rb"....ftyp(he[iv].|m[is]f1)", re.DOTALL)
# The first bytes that mark a file as a picture, whatever its suffix. TIFF's are left out, since a
# camera's raw file opens as a TIFF that is only its thumbnail.
_SIGNATURES = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|....ftyp(hei|avif)", re.DOTALL
)
# For each EXIF orientation, Pillow's transposition that makes the image upright.
_UPRIGHT = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
_UPRIGHT |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}
_ORIENTATION_TAG = 0x0112
_FAINT = 32  # Images whose brightest pixel is below this grey level have lost most of their detail.


class Framing(NamedTuple):
    """How a picture is resized and cropped into a square, for training, scoring and predicting.

    It holds no size in pixels, so it still applies when a model is given another `image_size`.
    """

    crop: float | None = 1.0
    """The share of the shorter side that the central crop keeps. None squeezes the whole image."""
    resample: int = BILINEAR
    """Pillow's number for the filter that resizes."""
    squeeze: bool = False
    """Whether the image is squeezed into a square before it is cut, as by DeiT's processor."""


MIDDLE = Framing()


class Packed(NamedTuple):
    """The bytes of an image file from a shard. Like a `Path`, it can be opened and printed."""

    place: str
    content: bytes

    def open(self, _: str) -> io.BufferedReader:
        return io.BufferedReader(io.BytesIO(self.content))

    def __str__(self) -> str:
        return self.place


class Facts(NamedTuple):
    """What `inspect` learns about one image file."""

    short_side: int
    grey: bool
    digest: bytes
    """The SHA-256 of the file's bytes."""
    key: int
    """The `key_of` its pixels, which its copies share."""
    faint: bool
    """Whether it is a 16-bit or float image that would be almost black in 8 bits."""


def pictures_among(paths: Sequence[Path]) -> list[Path]:
    """Returns the paths that are pictures, by their suffix or their first bytes.

    It raises `DataError` for a file that may be a picture but is in no format that is read.
    """
    found = {path for path in paths if path.suffix.lower() in SUFFIXES}
    stems, unreadable = {path.with_suffix("") for path in found}, []
    for path in paths:
        if path in found:
            continue
        with files.reading(path), path.open("rb") as file:
            head = file.read(1024)
        kind = mimetypes.guess_type(path.name)[0] or ("image" if b"\0" in head else "text")
        if _SIGNATURES.match(head):
            found.add(path)
        # An unreadable picture, such as a raw file, is passed over if its JPEG lies beside it.
        elif kind.startswith("image") and path.with_suffix("") not in stems:
            unreadable.append(str(path))
    if unreadable:
        raise DataError(
            f"Cannot read {messages.some(unreadable, 3)} as an image. Convert such files to JPEG "
            "or PNG, or move them out of the folder."
        )
    return [path for path in paths if path in found]


def key_of(strips: Iterable[np.ndarray]) -> int:
    """Returns a 64-bit hash of a picture's pixels, which is the same in any file or array.

    Copies are found by this key. The picture comes in horizontal strips of any height, so that a
    large one need not be copied whole.
    """
    digest, width = hashlib.sha256(), 0
    for strip in strips:
        digest.update(np.ascontiguousarray(strip).data)
        width = strip.shape[1]
    return int.from_bytes(digest.digest()[:8]) ^ width


def _strips(image: "Image") -> Iterator[np.ndarray]:
    """Yields an image's pixels in strips of 512 lines, with any palette resolved to colours."""
    for top in range(0, image.height, 512):
        strip = image.crop((0, top, image.width, min(top + 512, image.height)))
        yield np.asarray(strip.convert() if strip.mode == "P" else strip)


def inspect(path: Path | Packed) -> Facts:
    """Decodes an image file and returns its `Facts`. A broken one raises here, before training."""
    with _opened(path) as image, path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
        image.verify()  # It compares a PNG's checksums, and leaves the image unusable.
    with _opened(path) as image:
        short_side, deep = min(image.size), _is_deep(image)
        grey = deep or image.mode in ("1", "L", "LA")
        image.load()
        faint = deep and bool(_deep_to_uint8(image).max() < _FAINT)
        key = key_of(_strips(image))
    return Facts(short_side, grey, digest, key, faint)


def refuse_faint(are_faint: Iterable[bool], name: object) -> None:
    """Raises `DataError` if every image of the set `name` would be almost black in 8 bits."""
    if all(are_faint):
        raise DataError(
            f"The images in {name} are 16-bit or float, and use so little of their range that they "
            "would be almost black. Scale them so that white is 65535, or 1 for floats."
        )


def decode(
    image: Path | Packed | np.ndarray, size: int, channels: int, framing: Framing = MIDDLE
) -> np.ndarray:
    """Decodes and resizes a picture into uint8 `(size, size, channels)`.

    `image` is a file, or a uint8 array of `(height, width, channels)`.
    """
    # Only the default framing decodes a large JPEG at a reduced size. The others have to match
    # transformers' processors, which see every pixel.
    return _fit(picture(image, channels, 2 * size if framing == MIDDLE else None), size, framing)


def picture(image: Path | Packed | np.ndarray, channels: int, detail: int | None) -> "Image":
    """Opens a file or an array as an upright, uncropped Pillow image in grey or RGB.

    A large JPEG is decoded at a reduced size, with at least `detail` pixels a side. None keeps all.
    """
    if isinstance(image, np.ndarray):
        plain = image[..., 0] if image.shape[-1] == 1 else image
        return _opaque(require("PIL.Image", "vision").fromarray(plain), channels)
    with _opened(image) as opened:
        if detail:
            opened.draft(None, (detail, detail))
        return _opaque(_upright(opened), channels)


def prepare_image(
    image: "files.PathLike | np.ndarray | Image",
    *,
    size: int,
    mean: Sequence[float],
    std: Sequence[float],
    channels: int | None = None,
    crop: float | None = 1.0,
    resample: int = BILINEAR,
    squeeze: bool = False,
) -> np.ndarray:
    """Turns one picture into a ViT's input: a resized, cropped and normalized square.

    The picture is turned upright by its EXIF tag, and any transparency is laid over white. The
    defaults then frame it as `load_images` does. For a stored model,
    `open_source(name).prepare_image(image)` fills in the other arguments. It needs the `vision`
    extra.

    Args:
        image: A file, a Pillow image, or an array of `(height, width)` or
            `(height, width, channels)` with 1 to 4 channels. An array holds numbers from 0 to 255,
            floats from 0 to 1, or uint16.
        size: The height and the width of the result, in pixels.
        mean: What to subtract from each channel, where white is 1.
        std: What to divide each channel by after that.
        channels: 1 for grey, or 3 for RGB. None is the length of `mean`.
        crop: The share of the shorter side that the central crop keeps. None crops nothing, and
            squeezes the whole picture into the square.
        resample: Pillow's filter for resizing: 2 is bilinear, and 3 bicubic.
        squeeze: Whether to squeeze the picture into a square before `crop` applies, as DeiT's
            processor does.

    Returns:
        A float32 array of `(size, size, channels)`. Add a batch axis before calling a model.

    Raises:
        UserError: If the file is missing or broken, or the array is normalized already.

    Examples:
        >>> from nnx_fp8 import data
        >>> white = np.full((30, 40, 3), 255, np.uint8)
        >>> image = data.prepare_image(white, size=16, mean=[0.5] * 3, std=[0.5] * 3)
        >>> image.shape, image[0, 0].tolist()
        ((16, 16, 3), [1.0, 1.0, 1.0])
    """
    channels, framing = channels or len(mean), Framing(crop, resample, squeeze)
    if isinstance(image, str | os.PathLike):
        square = decode(files.existing(image, "The image"), size, channels, framing)
    elif hasattr(image, "getexif"):
        square = _fit(_opaque(_upright(image), channels), size, framing)  # type: ignore[arg-type]
    else:
        array = np.atleast_3d(to_uint8(np.asarray(image), "The image"))
        if array.ndim != 3 or array.shape[-1] > 4:
            raise DataError(f"An image must be [height, width, channels], not {list(array.shape)}.")
        square = decode(array, size, channels, framing)
    return ((square / 255 - np.asarray(mean)) / np.asarray(std)).astype(np.float32)


def _upright(image: "Image") -> "Image":
    """Rotates or mirrors an image as its EXIF orientation says.

    Pillow's `exif_transpose` also writes the EXIF back, which fails on many cameras' tags.
    """
    image.load()  # This turns a TIFF upright by itself, and drops its tag.
    try:
        method = _UPRIGHT.get(image.getexif().get(_ORIENTATION_TAG, 1))
    except Exception:  # Broken EXIF raises errors of many types, and says nothing of the pixels.
        return image
    return image.transpose(require("PIL.Image", "vision").Transpose[method]) if method else image


def to_uint8(array: np.ndarray, name: object) -> np.ndarray:
    """Rescales pixels of any numeric type to uint8, with one value of white for the whole array.

    It refuses values outside black to white, and arrays that would keep few grey levels.
    """
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind not in "biuf":
        raise DataError(f"{name}: pixels must be numbers, not {array.dtype}.")
    # A set whose brightest pixel is 255 holds 8-bit values, however wide its integers are.
    white = 255 if array.dtype.kind == "u" and array.max() <= 255 else _white(array)
    return _scaled(array, white, name, may_be_faint=False)


def _white(array: np.ndarray) -> int:
    """Returns the value that means white: 65535 for uint16, 1 for floats up to 1, and else 255."""
    if array.dtype.kind == "u" and array.dtype.itemsize == 2:
        return 65535
    return 1 if array.dtype.kind in "bf" and float(array.max()) * 255 < 255.5 else 255


def _scaled(array: np.ndarray, white: int, name: object, *, may_be_faint: bool) -> np.ndarray:
    """Scales pixels to uint8 so that `white` becomes 255, and refuses any that fall outside.

    Unless `may_be_faint`, it also refuses to round a dark array down to a few grey levels.
    """
    levels = array * np.float32(255 / white)
    rounded = np.rint(levels)
    # Comparing after rounding forgives the small errors of a resize, such as a white of 1.000001.
    in_range = 0 <= rounded.min() <= rounded.max() <= 255
    loses_detail = rounded.max() < _FAINT and not np.allclose(levels, rounded, atol=1e-3)
    if not in_range or (loses_detail and not may_be_faint):
        raise DataError(
            f"{name}: pixels run from {array.min()} to {array.max()}, which is not from black to "
            "white. Save them without normalizing: as uint8, as uint16 up to 65535, or as floats "
            "clipped to between 0 and 1."
        )
    return rounded.astype(np.uint8)


def _is_deep(image: "Image") -> bool:
    """Whether an image has 16-bit, 32-bit or float pixels."""
    return image.mode == "F" or image.mode.startswith("I")


def _deep_to_uint8(image: "Image") -> np.ndarray:
    """Scales a 16-bit, 32-bit or float image to a uint8 array."""
    values = np.asarray(image)
    if image.mode == "I" and 0 <= values.min() <= values.max() <= 65535:
        values = values.astype(np.uint16)  # Pillow widens some 16-bit formats.
    # One image may simply be dark. But floats just over 1 are more likely white than black.
    just_over_one = 1 < values.max() < 2
    return _scaled(values, _white(values), f"mode {image.mode}", may_be_faint=not just_over_one)


def _opaque(image: "Image", channels: int) -> "Image":
    """Converts an image to 8-bit grey or RGB, with any transparency laid over white."""
    pillow = require("PIL.Image", "vision")
    if _is_deep(image):  # Pillow's own conversion clips these.
        image = pillow.fromarray(_deep_to_uint8(image))
    if image.has_transparency_data:
        white = pillow.new("RGBA", image.size, "white")
        image = pillow.alpha_composite(white, image.convert("RGBA"))
    return image.convert("L" if channels == 1 else "RGB")


def _fit(image: "Image", size: int, framing: Framing) -> np.ndarray:
    """Resizes and crops an image as `framing` says, into uint8 `(size, size, channels)`."""
    if framing == MIDDLE:  # This crop may cut between pixels. Stored runs were trained on it.
        image = require("PIL.ImageOps", "vision").fit(image, (size, size), BILINEAR)
    else:
        short = round(size / (framing.crop or 1))
        # transformers scales the whole picture, rounds the longer side down, and then cuts.
        width, height = (short * side // min(image.size) for side in image.size)
        if framing.squeeze or framing.crop is None:
            width = height = short
        left, top = (width - size) // 2, (height - size) // 2
        box = left, top, left + size, top + size
        if width * height <= MAX_PIXELS or width == height:
            image = image.resize((width, height), framing.resample).crop(box)
        else:  # Enlarging a thin strip whole would fill the memory, so its middle is cut first.
            middle = require("PIL.ImageOps", "vision").fit(image, (short, short), framing.resample)
            return _fit(middle, size, framing)
    return np.asarray(image).reshape(size, size, -1)


@contextlib.contextmanager
def _opened(path: Path | Packed) -> Iterator["Image"]:
    """Opens an image file with Pillow, and turns any failure in the block into a `DataError`."""
    pillow = require("PIL.Image", "vision")
    pillow.init()
    with files.reading(path), path.open("rb") as file:  # type: ignore[arg-type]
        if _HEIF.match(file.peek(12)):
            require("pillow_heif", "vision").register_heif_opener()
        formats = [name for name in _FORMATS if name in pillow.OPEN]
        try:
            with pillow.open(file, formats=formats) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise pillow.DecompressionBombError
                yield image
        except (pillow.DecompressionBombError, pillow.DecompressionBombWarning):
            message = f"{path} is over the limit of {MAX_PIXELS:,} pixels. Scale it down."
            raise DataError(message) from None
        except Exception as error:  # Pillow's decoders raise errors of many types.
            cause = "unknown format" if isinstance(error, pillow.UnidentifiedImageError) else error
            raise DataError(f"{path} is a broken image ({cause}). Replace or remove it.") from error
