"""Shifts, mirrors and normalizes a batch of uint8 images, into a model's input.

`draw` chooses the moves on the host. `on_host` and `on_device` then apply them, and give the same
images to float32's rounding. `image_batches` uses the first. The training scripts use the second,
since for large images the first takes a CPU several times as long as a GPU's whole step.
"""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from nnx_fp8.data import order
from nnx_fp8.data.options import Augment


def draw(augment: Augment, size: int, seed: int, positions: np.ndarray) -> order.Batch:
    """Draws the random shift and flip of the images at these positions in a run's order.

    "offsets" is `(images, 2)`: how many pixels down and across the visible square moves. "flipped"
    is a boolean `(images,)`. Each is present only if `augment` asks for it.
    """
    moves = {}
    if "shift" in augment:
        places = np.stack([order.uniform(seed, axis, positions) for axis in "yx"], axis=1)
        moves["offsets"] = (places * (2 * _reach(size) + 1)).astype(np.int32) - _reach(size)
    if "flip" in augment or augment == "imagenet":
        moves["flipped"] = order.uniform(seed, "flip", positions) < 0.5
    return moves


def on_host(batch: order.Batch, mean: Sequence[float], std: Sequence[float]) -> order.Batch:
    """Applies a batch's "offsets" and "flipped" to its uint8 "images", and normalizes them.

    The images are `(rows, size, size, channels)`, and come back as float32, beside the batch's
    other keys. The given images may be overwritten.
    """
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
    # The statistics are tiled to `(size, channels)`, since NumPy broadcasts slowly over an axis as
    # short as the channels.
    shift, scale = (np.full(images.shape[2:], values, np.float32) * 255 for values in (mean, std))
    result = images.astype(np.float32)
    result -= shift
    result /= scale
    return {"images": result, **rest}


def on_device(
    batch: Mapping[str, jax.Array], mean: Sequence[float], std: Sequence[float]
) -> dict[str, jax.Array]:
    """Shifts, flips and normalizes a batch's uint8 "images" in JAX, as `on_host` does in NumPy."""
    rest = dict(batch)
    images = rest.pop("images")
    if "offsets" in rest:
        images = jax.vmap(_shift)(images, rest.pop("offsets"))
    if "flipped" in rest:
        images = jnp.where(rest.pop("flipped")[:, None, None, None], images[:, :, ::-1], images)
    shift, scale = (np.array(values, np.float32, ndmin=4) * 255 for values in (mean, std))
    return {"images": (images.astype(jnp.float32) - shift) / scale, **rest}


def _shift(image: jax.Array, offsets: jax.Array) -> jax.Array:
    """Shifts one image by `offsets`, down and across. Clipping the indices repeats its edge."""
    for axis in (0, 1):
        image = jnp.take(image, jnp.arange(image.shape[axis]) + offsets[axis], axis, mode="clip")
    return image


def _reach(size: int) -> int:
    """Returns the furthest that an image of this size is shifted, in pixels."""
    return max(size // 8, 1)
