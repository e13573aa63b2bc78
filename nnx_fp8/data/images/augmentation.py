"""From stored pixels to a model's input: shifted, mirrored and normalized.

`on_host` and `on_device` give the same images, to float32's rounding. Training uses the second,
since for large images the first takes a CPU several times as long as a GPU's whole step.
"""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from nnx_fp8.data import order
from nnx_fp8.data.options import Augment


def draw(augment: Augment, size: int, seed: int, positions: np.ndarray) -> order.Batch:
    """How the images at these positions of a run are moved.

    "offsets" is `[images, 2]`: how far down and across the visible square lies. "flipped" is
    `[images]`. Each is present only if `augment` asks for it.
    """
    moves = {}
    if "shift" in augment:
        places = np.stack([order.uniform(seed, axis, positions) for axis in "yx"], axis=1)
        moves["offsets"] = (places * (2 * _reach(size) + 1)).astype(np.int32) - _reach(size)
    if "flip" in augment or augment == "imagenet":
        moves["flipped"] = order.uniform(seed, "flip", positions) < 0.5
    return moves


def on_host(batch: order.Batch, mean: Sequence[float], std: Sequence[float]) -> order.Batch:
    """Moves and normalizes the uint8 "images" of a batch. It may overwrite the given ones."""
    rest = dict(batch)
    images = rest.pop("images")
    if "offsets" in rest:
        reach = _reach(images.shape[1])
        padded = np.pad(images, ((0, 0), (reach, reach), (reach, reach), (0, 0)), mode="edge")
        crops = np.lib.stride_tricks.sliding_window_view(padded, (1, *images.shape[1:]))
        top, left = rest.pop("offsets").T + reach
        images = crops[np.arange(len(images)), top, left, 0, 0]
    if "flipped" in rest:
        flipped = rest.pop("flipped")
        images[flipped] = images[flipped, :, ::-1]
    # Spelled out along a row, since NumPy broadcasts slowly over an axis as short as the channels.
    shift, scale = (np.full(images.shape[2:], values, np.float32) * 255 for values in (mean, std))
    result = images.astype(np.float32)
    result -= shift
    result /= scale
    return {"images": result, **rest}


def on_device(
    batch: Mapping[str, jax.Array], mean: Sequence[float], std: Sequence[float]
) -> dict[str, jax.Array]:
    """The same as `on_host`, for use inside a compiled step."""
    rest = dict(batch)
    images = rest.pop("images")
    if "offsets" in rest:
        images = jax.vmap(_shift)(images, rest.pop("offsets"))
    if "flipped" in rest:
        images = jnp.where(rest.pop("flipped")[:, None, None, None], images[:, :, ::-1], images)
    shift, scale = (np.array(values, np.float32, ndmin=4) * 255 for values in (mean, std))
    return {"images": (images.astype(jnp.float32) - shift) / scale, **rest}


def _shift(image: jax.Array, offsets: jax.Array) -> jax.Array:
    """Moves one image. Clipping the indices repeats its edge."""
    for axis in (0, 1):
        image = jnp.take(image, jnp.arange(image.shape[axis]) + offsets[axis], axis, mode="clip")
    return image


def _reach(size: int) -> int:
    """The furthest that an image is moved, in pixels."""
    return max(size // 8, 1)
