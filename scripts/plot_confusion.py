"""Draws which classes a ViT takes for which."""

import math
from pathlib import Path

from nnx_fp8.errors import UserError, require, show
from nnx_fp8.models.config import ViTConfig
from nnx_fp8.scripts.common import arguments


def plot_confusion(
    model: arguments.ModelName,
    data: str | None = None,
    recipe: str | None = None,
    classes: int = 20,
    batch_size: int = 32,
    label_field: str | None = None,
    out: Path = Path("confusion.png"),
) -> None:
    """Draws a ViT's confusion matrix.

    Args:
        model: A run (FOLDER, FOLDER@best or FOLDER@1200), or a Hugging Face name or folder.
        data: Images to score: all of them, or their test split if they come with one. By default,
            the run's own held-out split.
        recipe: An FP8 recipe, or none. By default the run's own, and none for Hugging Face models.
        classes: Of more classes than this, draw those that are most often confused.
        batch_size: Images in a batch.
        label_field: The Parquet column or JSON field that holds the label. By default the run's.
        out: The picture to write.
    """
    from nnx_fp8.diagnostics import plots
    from nnx_fp8.models import open_source
    from nnx_fp8.models.io import evaluation

    require("matplotlib", "plot")
    if not 2 <= classes <= plots.MOST_CLASSES:
        raise UserError(f"--classes must be from 2 to {plots.MOST_CLASSES}, not {classes}.")
    source = open_source(model)
    if not isinstance(source.config, ViTConfig):
        raise UserError(f"{model} is a language model, which has no classes. Use eval-model.")
    batches = evaluation.held_out_batches(
        source, data, batch_size=batch_size, label_field=label_field
    )
    found = evaluation.classify(source.load(recipe or "saved"), batches)
    if not math.isfinite(found.scores["loss"]):
        raise UserError(f"The loss is not finite, so {model} has diverged. Draw an earlier step.")
    assert source.images is not None
    names = source.images.class_names
    plots.save(plots.confusion(found.labels, found.predicted, names, most=classes), out)
    show(f"Wrote {out}: {found.scores['accuracy']:.2%} of {len(found.labels):,} images are right.")


main = arguments.command(plot_confusion)

if __name__ == "__main__":
    main()
