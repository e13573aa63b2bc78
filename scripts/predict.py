"""`nnx-fp8 predict`: classifies image files with a ViT, or writes their embeddings.

The model is opened by `models.open_source`, which also prepares each image as the model expects.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import tyro

from nnx_fp8.errors import UserError, show
from nnx_fp8.models.config import ViTConfig
from nnx_fp8.scripts.common import arguments
from nnx_fp8.scripts.common.help_pages import Help


def predict(
    model: arguments.ModelName,
    images: Annotated[tyro.conf.Positional[tuple[Path, ...]], tyro.conf.arg(metavar="IMAGE")],
    top: int = 3,
    recipe: str | None = None,
    features: Path | None = None,
    image_size: int | None = None,
) -> None:
    """Prints the likeliest classes of each image, or writes its embedding.

    Args:
        model: A run's folder (RUN, RUN@best or RUN@STEP), or a Hugging Face name or folder.
        images: Image files, or folders of them.
        top: How many classes to print for each image.
        recipe: The FP8 recipe to compute in, such as delayed or rowwise, or none for no FP8. By
            default a run's own, and no FP8 for a Hugging Face model.
        features: Write the images' embeddings to this new file, in place of classifying them. An
            .npz file gets the arrays 'features', with a row for each image, and 'paths'. An .npy
            file gets the rows alone, and the paths are printed.
        image_size: The height and width at which the model sees the images, in pixels. By default
            its own.
    """
    import jax
    import numpy as np

    from nnx_fp8.data import files
    from nnx_fp8.data.images import pixels
    from nnx_fp8.models import open_source

    if features:
        features = _new_file(features.expanduser())
    source = open_source(model)
    if not isinstance(source.config, ViTConfig):
        raise UserError(f"{model} is a language model. Use sample for it.")
    if not (source.config.classes or features):
        raise UserError(
            f"{model} is a backbone without a head, so it knows no classes. Write its embeddings "
            "with --features FILE.npz, or train a head with train-vit --init-from."
        )
    if top < 1:
        raise UserError(f"--top must be at least 1, not {top}.")
    paths = [
        path
        for given in (files.existing(image, "IMAGE") for image in images)
        for path in (pixels.pictures_among(files.walk(given)) if given.is_dir() else [given])
    ]
    if not paths:
        raise UserError("There is no image to classify. Name files, or a folder that holds some.")
    vit = source.load("saved" if recipe is None else recipe, image_size=image_size)
    vit.eval()
    run = jax.jit(lambda vit, x: vit.features(x) if features else jax.nn.softmax(vit(x)))

    def output_for(path: Path) -> np.ndarray:
        """Returns one image's class probabilities, or with --features its embedding.

        Images run one at a time, so that none shares an FP8 scale with another.
        """
        output = np.asarray(run(vit, source.prepare_image(path, image_size)[None]))[0]
        if not np.isfinite(output).all():
            what = "features" if features else "logits"
            raise UserError(f"The model's {what} are not finite, so its weights have diverged.")
        return output

    if features:
        _write_features(features, paths, np.stack([output_for(path) for path in paths]))
        return
    for path in paths:
        chances = output_for(path)
        assert source.images is not None
        best = (
            f"{source.images.class_names[i]} {chances[i]:.1%}" for i in np.argsort(-chances)[:top]
        )
        show(f"{path}: {'; '.join(best)}")


def _new_file(file: Path) -> Path:
    """Returns the path of --features, or refuses it if no new .npz or .npy file can go there."""
    if file.suffix not in (".npz", ".npy"):
        raise UserError(f"--features names the file to write, such as features.npz, not {file}.")
    if file.exists():
        raise UserError(f"{file} exists already. Remove it, or give --features another name.")
    if not file.parent.is_dir():
        raise UserError(f"There is no folder {file.parent} for --features. Make it first.")
    return file


def _write_features(file: Path, paths: Sequence[Path], rows: Any) -> None:
    """Writes `rows`, the `(images, features)` embeddings of `paths`, to an .npz or .npy file."""
    import numpy as np

    names = [str(path) for path in paths]
    try:
        if file.suffix == ".npz":
            np.savez(file, features=rows, paths=names)
        else:
            np.save(file, rows)
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error}") from error
    if file.suffix == ".npy":
        show("\n".join(names))
    show(f"Wrote {file}: {len(rows):,} x {rows.shape[1]} features.")


HELP = Help(
    examples="""
    # Print the two likeliest classes of an image of yours
    nnx-fp8 predict runs/vit digit.png --top 2
    """,
)
main = arguments.command(predict, HELP)

if __name__ == "__main__":
    main()
