"""Mixup, CutMix and label smoothing, as timm does them for a whole batch.

Each image is blended with its opposite in the batch: the first with the last, and so on. For each
step, `ImageTask` calls `draw` on the host to choose how, and `on_device` in the step to apply it.
"""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from nnx_fp8.data import order
from nnx_fp8.data.options import ImageOptions


def draw(options: ImageOptions, size: int, seed: int, position: int, rows: int) -> order.Batch:
    """Draws the mixup share or the CutMix box for the batch at this position in a run's order.

    "blend", `(rows,)`, is the other image's share of every pixel. "box", `(rows, 4)`, is the top,
    left, bottom and right of what is pasted from it. All rows have the same values, so that every
    microbatch gets them. Without mixup or CutMix the result is empty.
    """
    if not (options.mixup or options.cutmix):
        return {}
    bits = int(order.random_bits(seed, "blend", np.array([position]))[0])
    random = np.random.RandomState(np.random.PCG64(bits))
    blend, box = 0.0, np.zeros(4)
    if options.cutmix and (not options.mixup or random.rand() < 0.5):
        side = int(size * math.sqrt(random.beta(options.cutmix, options.cutmix)))
        corner = random.randint(size, size=2) - side // 2
        box = np.concatenate([corner, corner + side]).clip(0, size)
    else:
        blend = random.beta(options.mixup, options.mixup)
    return {
        "blend": np.full(rows, blend, np.float32),
        "box": np.tile(box.astype(np.int32), (rows, 1)),
    }


def on_device(
    batch: Mapping[str, jax.Array], classes: int, smoothing: float
) -> Mapping[str, jax.Array]:
    """Blends a batch's normalized "images", and adds soft "targets" of `(images, classes)`.

    The targets are the labels, smoothed and then blended as the images are. A batch that is neither
    blended nor smoothed stays as it is.
    """
    if "blend" not in batch and not smoothing:
        return batch
    images, labels = batch["images"], batch["labels"]
    targets = (1 - smoothing) * jax.nn.one_hot(labels, classes) + smoothing / classes
    if "blend" in batch:
        places, box = jnp.arange(images.shape[1])[None, None], batch["box"][..., None]
        inside = (box[:, :2] <= places) & (places < box[:, 2:])
        pasted = inside[:, 0, :, None] & inside[:, 1, None, :]
        share = jnp.where(pasted, 1, batch["blend"][:, None, None])[..., None]
        images = (1 - share) * images + share * images[::-1]
        # Each label counts as much as its image shows, also where the edge has cut a box.
        area = inside.mean(axis=2, dtype=jnp.float32).prod(axis=1)
        shown = (batch["blend"] + area)[:, None]
        targets = (1 - shown) * targets + shown * targets[::-1]
    return {"images": images, "labels": labels, "targets": targets}
