"""`nnx-fp8 plot-batch`: draws augmented training images as the model gets them.

The batches come from the same `ImageTask` as in `train_vit.py`, and `plots.images` draws them.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nnx_fp8.data.options import Augment, ImageOptions
from nnx_fp8.errors import UserError, show
from nnx_fp8.scripts.common import arguments
from nnx_fp8.scripts.common.help_pages import Help

_MOST = 16


def plot_batch(
    data: str | None = None,
    augment: Augment = "imagenet",
    mixup: float = 0.0,
    cutmix: float = 0.0,
    image_size: int | None = None,
    rows: int = 4,
    columns: int = 6,
    seed: int = 0,
    val_data: str | None = None,
    label_field: str | None = None,
    out: Path = Path("batch.png"),
) -> None:
    """Draws a grid of augmented images with their labels. Each row is a batch.

    Look at it before a long run: a crop can miss what the label names. Needs the `plot` extra.

    Args:
        data: The images, in any form that train-vit takes. By default, scikit-learn's handwritten
            digits.
        augment: The random changes to each image, as for train-vit. imagenet is a resized crop, a
            flip, RandAugment and erasing.
        mixup: Blend pairs of images by a share drawn from Beta(mixup, mixup). 0: no blending.
        cutmix: Paste in a box from another image, with a share of the area drawn from Beta(cutmix,
            cutmix). 0: no pasting.
        image_size: The height and width of each image, in pixels. By default the images' own, up to
            224.
        rows: How many batches to draw, from 1 to 16.
        columns: How many images each batch has, from 1 to 16.
        seed: The random seed that chooses the images and their changes.
        val_data: Held-out images, as for train-vit. They are not drawn.
        label_field: The Parquet column or JSON field that holds the label. By default it is found
            as train-vit finds it.
        out: The image file to write.
    """
    import numpy as np

    from nnx_fp8.data.images.task import ImageTask
    from nnx_fp8.diagnostics import plots

    if not (1 <= rows <= _MOST and 1 <= columns <= _MOST):
        raise UserError(f"--rows and --columns must be from 1 to {_MOST}.")
    recipe: dict[str, Any] = {"augment": augment, "mixup": mixup, "cutmix": cutmix}
    options = ImageOptions(data, val_data, label_field=label_field, **recipe)
    task = ImageTask(options, image_size=image_size)
    mean, std = (np.array(task.metadata["images"][name]) for name in ("mean", "std"))
    images, captions = [], []
    with contextlib.closing(iter(task.batches(columns, seed=seed))) as batches:
        for _ in range(rows):
            batch = task.on_device(next(batches))
            images.append(np.asarray(batch["images"]) * std + mean)
            for i, label in enumerate(batch["labels"]):
                shares = np.asarray(batch["targets"][i]) if "targets" in batch else None
                captions.append(_caption(task.class_names, label, shares))
    plots.save(plots.images(np.concatenate(images), captions, columns), out)
    show(f"Wrote {out}.")


def _caption(names: Sequence[str], label: int, shares: Any) -> list[str]:
    """Returns the lines under an image: its class, or the two largest of its blended `shares`."""
    if shares is None:
        return [names[label]]
    return [f"{shares[i]:.0%} {names[i]}" for i in (-shares).argsort()[:2] if shares[i] >= 0.005]


HELP = Help(
    examples="""
    # Draw the built-in digits, shifted and blended
    nnx-fp8 plot-batch --augment shift --mixup 0.8
    """,
)
main = arguments.command(plot_batch, HELP)

if __name__ == "__main__":
    main()
