"""`--augment imagenet`: a random resized crop, RandAugment and random erasing, as DeiT has them.

In timm's terms it is `rand-m9-mstd0.5-inc1` with bicubic filters, and `--reprob 0.25` by pixel.
`loading.pixel_rows` calls `distort` on the host, with one random number for each picture from which
every choice is drawn. The flip comes later, in `augmentation.py`.
"""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nnx_fp8.data.images.pixels import BICUBIC
from nnx_fp8.errors import require

if TYPE_CHECKING:
    from PIL.Image import Image

Random = np.random.RandomState  # Unlike a Generator's, its draws are the same in every NumPy.

DETAIL = 4
"""Pictures are decoded at this many times the final size: a crop may span a quarter of a side."""
_TRIES = 10
_CROP_AREA, _CROP_ASPECT = (0.08, 1.0), 4 / 3
_ERASE_CHANCE, _ERASE_AREA, _ERASE_ASPECT = 0.25, (0.02, 1 / 3), 1 / 0.3
_OPERATIONS_DRAWN, _OPERATION_CHANCE, _STRENGTH, _STRENGTH_STD = 2, 0.5, 0.9, 0.05


def distort(
    picture: "Image", size: int, bits: int, mean: Sequence[float], std: Sequence[float]
) -> np.ndarray:
    """Randomly crops, distorts and erases a grey or RGB picture: uint8 `(size, size, channels)`.

    `bits` seeds every choice. `mean` is the colour of what a move uncovers, and an erased box is
    filled with noise of that `mean` and `std`.
    """
    random = Random(np.random.PCG64(bits))
    view = picture.resize((size, size), BICUBIC, crop_box(*picture.size, random))
    channels = len(view.getbands())
    grey, spread = (255 * np.resize(values, channels) for values in (mean, std))
    fill = tuple(int(level) for level in grey.round().clip(0, 255))
    for index in random.randint(len(OPERATIONS), size=_OPERATIONS_DRAWN):
        if random.rand() < _OPERATION_CHANCE:
            strength = min(random.normal(_STRENGTH, _STRENGTH_STD), 1)
            sign = 1 if random.rand() < 0.5 else -1
            view = [*OPERATIONS.values()][index](view, sign * strength, fill)
    array = np.array(view).reshape(size, size, channels)
    if random.rand() < _ERASE_CHANCE:
        box = _random_box(size - 1, size - 1, size * size, _ERASE_AREA, _ERASE_ASPECT, random)
        if box:
            left, top = (random.randint(size - side + 1) for side in box)
            erased = array[top : top + box[1], left : left + box[0]]
            erased[...] = random.normal(grey, spread, erased.shape).round().clip(0, 255)
    return array


def crop_box(width: int, height: int, random: Random) -> tuple[int, int, int, int]:
    """Draws a random crop of a picture, as its left, top, right and bottom.

    If ten draws do not fit, it is the largest central crop with an allowed aspect ratio.
    """
    if box := _random_box(width, height, width * height, _CROP_AREA, _CROP_ASPECT, random):
        left, top = random.randint(width - box[0] + 1), random.randint(height - box[1] + 1)
    else:
        box = min(width, round(height * _CROP_ASPECT)), min(height, round(width * _CROP_ASPECT))
        left, top = (width - box[0]) // 2, (height - box[1]) // 2
    return left, top, left + box[0], top + box[1]


def _random_box(
    widest: int, tallest: int, area: int, shares: tuple[float, float], aspect: float, random: Random
) -> tuple[int, int] | None:
    """Draws a width and a height of at most `widest` and `tallest`, or None if ten tries fail.

    The box covers a share of `area` in the range `shares`. Its sides differ up to `aspect` times.
    """
    for _ in range(_TRIES):
        side = math.sqrt(area * random.uniform(*shares))
        stretch = aspect ** random.uniform(-0.5, 0.5)
        width, height = round(side * stretch), round(side / stretch)
        if 0 < width <= widest and 0 < height <= tallest:
            return width, height
    return None


def _pillow(module: str) -> Any:
    return require(f"PIL.{module}", "vision")


def _moved(view: "Image", fill: tuple[int, ...], *matrix: float) -> "Image":
    """Applies an affine transform, and paints what it uncovers with `fill`."""
    affine = _pillow("Image").Transform.AFFINE
    return view.transform(view.size, affine, matrix, BICUBIC, fillcolor=fill)


def _turned(view: "Image", fill: tuple[int, ...], degrees: float) -> "Image":
    return view.rotate(degrees, _pillow("Image").Resampling.BICUBIC, fillcolor=fill)


def _mapped(view: "Image", table: np.ndarray) -> "Image":
    """Maps each channel's levels through a lookup table of 256 entries."""
    return view.point(table.tolist() * len(view.getbands()))


def _enhancer(name: str) -> "Operation":
    """Returns the operation that applies Pillow's `ImageEnhance` class of this name."""
    return lambda view, x, _: getattr(_pillow("ImageEnhance"), name)(view).enhance(1 + 0.9 * x)


Operation = Callable[["Image", float, tuple[int, ...]], "Image"]
"""Takes a picture, a strength from -1 to 1, and the colour of what a move uncovers."""

_LEVELS = np.arange(256)
# RandAugment's operations. They are drawn by index, so reordering them changes a run's batches.
OPERATIONS: dict[str, Operation] = {
    "autocontrast": lambda view, *_: _pillow("ImageOps").autocontrast(view),
    "equalize": lambda view, *_: _pillow("ImageOps").equalize(view),
    "invert": lambda view, *_: _pillow("ImageOps").invert(view),
    "rotate": lambda view, x, fill: _turned(view, fill, 30 * x),
    "posterize": lambda view, x, _: _mapped(view, _LEVELS & -(16 << int(4 * abs(x)))),
    "solarize": lambda view, x, _: _pillow("ImageOps").solarize(view, 256 - int(256 * abs(x))),
    "solarize_add": lambda view, x, _: _mapped(view, _LEVELS + (_LEVELS < 128) * int(110 * abs(x))),
    "color": _enhancer("Color"),
    "contrast": _enhancer("Contrast"),
    "brightness": _enhancer("Brightness"),
    "sharpness": _enhancer("Sharpness"),
    "shear_x": lambda view, x, fill: _moved(view, fill, 1, 0.3 * x, 0, 0, 1, 0),
    "shear_y": lambda view, x, fill: _moved(view, fill, 1, 0, 0, 0.3 * x, 1, 0),
    "translate_x": lambda view, x, fill: _moved(view, fill, 1, 0, 0.45 * x * view.width, 0, 1, 0),
    "translate_y": lambda view, x, fill: _moved(view, fill, 1, 0, 0, 0, 1, 0.45 * x * view.height),
}
