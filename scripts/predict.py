"""Classifies image files with a trained or pretrained ViT."""

from pathlib import Path
from typing import Annotated

import tyro

from nnx_fp8.errors import UserError, show
from nnx_fp8.models.config import ViTConfig
from nnx_fp8.scripts.common import arguments


def predict(
    model: arguments.ModelName,
    images: Annotated[tyro.conf.Positional[tuple[Path, ...]], tyro.conf.arg(metavar="IMAGE")],
    top: int = 3,
    recipe: str | None = None,
) -> None:
    """Prints the likeliest classes of each image.

    Args:
        model: A run (FOLDER, FOLDER@best or FOLDER@1200), or a Hugging Face name or folder.
        images: Image files, or folders of them.
        top: How many classes to print for each.
        recipe: An FP8 recipe, or none. By default the run's own, and none for Hugging Face models.
    """
    import jax
    import numpy as np

    from nnx_fp8.data import files
    from nnx_fp8.data.images import pixels
    from nnx_fp8.models import open_source

    source = open_source(model)
    if not isinstance(source.config, ViTConfig):
        raise UserError(f"{model} is a language model. Use sample for it.")
    if top < 1:
        raise UserError(f"--top must be at least 1, not {top}.")
    paths = [
        path
        for given in (files.existing(image, "IMAGE") for image in images)
        for path in (pixels.pictures_among(files.walk(given)) if given.is_dir() else [given])
    ]
    if not paths:
        raise UserError("There is no image to classify. Name files, or a folder that holds some.")
    vit = source.load("saved" if recipe is None else recipe)
    vit.eval()
    classify = jax.jit(lambda vit, image: jax.nn.softmax(vit(image[None])[0]))
    for path in paths:  # One at a time, so that no image shares a scale with another.
        chances = np.asarray(classify(vit, source.prepare_image(path)))
        if not np.isfinite(chances).all():
            raise UserError("The model's logits are not finite, so its weights have diverged.")
        assert source.images is not None
        best = (
            f"{source.images.class_names[i]} {chances[i]:.1%}" for i in np.argsort(-chances)[:top]
        )
        show(f"{path}: {'; '.join(best)}")


main = arguments.command(predict)

if __name__ == "__main__":
    main()
