"""`nnx-fp8 plot-confusion`: draws a ViT's confusion matrix.

`models/io/evaluation.py` classifies the images, and `plots.confusion` draws the result.
"""

import math
from pathlib import Path

from nnx_fp8.errors import UserError, require, show
from nnx_fp8.models.config import ViTConfig
from nnx_fp8.scripts.common import arguments
from nnx_fp8.scripts.common.help_pages import Help


def plot_confusion(
    model: arguments.ModelName,
    data: str | None = None,
    recipe: str | None = None,
    classes: int = 20,
    batch_size: int = 32,
    label_field: str | None = None,
    out: Path = Path("confusion.png"),
) -> None:
    """Draws a ViT's confusion matrix, which shows the classes that it mistakes for each other.

    Needs the `plot` extra.

    Args:
        model: A run's folder (RUN, RUN@best or RUN@STEP), or a Hugging Face name or folder.
        data: The images to score: all of them, or only their held-out split if they come with one.
            By default, the run's own held-out images.
        recipe: The FP8 recipe to compute in, such as delayed or rowwise, or none for no FP8. By
            default a run's own, and no FP8 for a Hugging Face model.
        classes: The most classes to draw. If the model has more, those that are most often confused
            are drawn.
        batch_size: Images in a batch.
        label_field: The Parquet column or JSON field that holds the label. By default the run's.
        out: The image file to write.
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


HELP = Help(
    examples="""
    # Draw the matrix of a run's own held-out images
    nnx-fp8 plot-confusion runs/vit --out confusion.png
    """,
)
main = arguments.command(plot_confusion, HELP)

if __name__ == "__main__":
    main()
