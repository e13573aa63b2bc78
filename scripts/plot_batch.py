"""Draws training images as the model gets them."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nnx_fp8.data.options import Augment, ImageOptions
from nnx_fp8.errors import UserError, show
from nnx_fp8.scripts.common import arguments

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

    Args:
        data: The images, as for train-vit.
        augment: As for train-vit.
        mixup: As for train-vit.
        cutmix: As for train-vit.
        image_size: Height and width. By default the images' own, up to 224.
        rows: How many batches to draw.
        columns: How many images each has.
        seed: Decides the images and their changes.
        val_data: As for train-vit. These are not drawn.
        label_field: As for train-vit.
        out: The picture to write.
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
    if shares is None:
        return [names[label]]
    return [f"{shares[i]:.0%} {names[i]}" for i in (-shares).argsort()[:2] if shares[i] >= 0.005]


main = arguments.command(plot_batch)

if __name__ == "__main__":
    main()
