"""`nnx-fp8 eval-model`: scores one model under several FP8 recipes, side by side.

The model is loaded once for each recipe. `models/io/evaluation.py` reads and scores the batches.
"""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import tyro

from nnx_fp8.errors import UserError, show
from nnx_fp8.recipes import RECIPES, resolve
from nnx_fp8.scripts.common import arguments
from nnx_fp8.scripts.common.help_pages import Help


def eval_model(
    model: arguments.ModelName,
    data: str | None = None,
    recipes: Annotated[tuple[str, ...], tyro.conf.arg(aliases=["--recipe"])] = ("none", *RECIPES),
    calibrate: str | None = None,
    calibration_batches: int = 4,
    context: int | None = None,
    batch_size: int = 8,
    batches: int | None = None,
    dtype: Literal["float32", "bfloat16"] | None = None,
    encoding: str | None = None,
    text_field: str | None = None,
    label_field: str | None = None,
    classes: int = 40,
) -> None:
    """Prints a GPT's perplexity, or a ViT's accuracies, under each of several FP8 recipes.

    Args:
        model: A run's folder (RUN, RUN@best or RUN@STEP), or a Hugging Face name or folder.
        data: The text or images to score, in place of the run's own held-out data. All of it is
            scored, or only its held-out split if it comes with one.
        recipes: The recipes to compare, where none is no FP8. Changes are relative to the first. A
            run that mixes recipes gets a further row, as trained.
        calibrate: Other data, on which to record the amaxes of delayed scaling. It adds a row with
            the scales fixed by those records, as for serving.
        calibration_batches: How many batches of --calibrate to record amaxes on.
        context: The tokens in each sequence that the text is cut into. By default the model's
            context, up to 1,024.
        batch_size: Sequences or images in a batch.
        batches: Score only the first so many batches, and not all.
        dtype: The dtype of activations. By default a run's own, or else float32.
        encoding: The encoding of text files that have no byte order mark. By default, UTF-8.
        text_field: The JSON Lines field or CSV column that holds the text. By default, "text".
        label_field: The Parquet column or JSON field that holds the label. By default the run's.
        classes: For a ViT, print the accuracy of so many classes, the worst first. 0: of none.
    """
    import nnx_fp8 as fp8
    from nnx_fp8.models import open_source
    from nnx_fp8.models.io import evaluation

    chosen = {name: resolve(name) for name in recipes}
    if not chosen:
        raise UserError("--recipes needs at least one recipe.")
    source = open_source(model)
    if source.recipe is not None and source.recipe.name in chosen:
        chosen[source.recipe.name] = source.recipe  # With the run's own formats and margin.

    def read(path: str | None, count: int | None) -> Sequence[Any]:
        return evaluation.held_out_batches(
            source,
            path,
            batch_size=batch_size,
            max_batches=count,
            context=context,
            encoding=encoding,
            text_field=text_field,
            label_field=label_field,
        )

    scored = read(data, batches)
    calibration = read(calibrate, calibration_batches) if calibrate else None
    # Scanned layers compile sooner, and they compute the same.
    changes: dict[str, Any] = {"dtype": dtype, "dropout": 0.0, "attention_dropout": 0.0}
    changes["scan_layers"] = source.can_scan or None
    rows, by_class = {}, {}

    def score(name: str, loaded: Any) -> None:
        if source.images is None:
            rows[name] = evaluation.evaluate(loaded, scored)
        else:
            found = evaluation.classify(loaded, scored)
            rows[name], by_class[name] = found.scores, found.by_class()

    for name, recipe in chosen.items():
        print(f"Scoring {name}...", file=sys.stderr)
        score(name, source.load(recipe, **changes))
    if source.other_recipes:
        unscanned: dict[str, Any] = changes | {"scan_layers": None}
        score("as trained", source.load("saved", **unscanned))
    if calibration is not None:
        print("Calibrating...", file=sys.stderr)
        fixed = source.load("delayed", **changes)
        fp8.calibrate(fixed, lambda model: evaluation.evaluate(model, calibration))
        fp8.freeze(fixed)
        score("delayed, fixed", fixed)
    _print_table(f"{model} on {data or source.data_name}", rows)
    if not any(math.isfinite(row["loss"]) for row in rows.values()):
        raise UserError(f"No loss is finite, so {model} has diverged. Score an earlier step.")
    if source.images and classes:
        _print_classes(source.images.class_names, by_class, classes)


def _print_table(title: str, rows: Mapping[str, Mapping[str, float]]) -> None:
    """Prints each recipe's loss and its perplexity or accuracy, with the change from the first."""
    from nnx_fp8.diagnostics.tables import as_text

    first = next(iter(rows.values()))
    images = "accuracy" in first
    table = [["Recipe", "Loss", "Accuracy" if images else "Perplexity", "Change"]]
    table[0] += ["Top-5"] * ("top5_accuracy" in first)
    for name, row in rows.items():
        if images:
            change = 100 * (row["accuracy"] - first["accuracy"])
            cells = f"{row['accuracy']:.2%}", f"{change:+.2f} points"
        else:
            perplexity = _perplexity(row["loss"])
            cells = f"{perplexity:.2f}", f"{perplexity / _perplexity(first['loss']) - 1:+.2%}"
        table.append([name, f"{row['loss']:.4f}", cells[0], "" if row is first else cells[1]])
        table[-1] += [f"{row['top5_accuracy']:.2%}"] if "top5_accuracy" in row else []
    show(f"{title}: {first['count']:,.0f} {'images' if images else 'tokens'}")
    show(as_text(table))


def _print_classes(
    names: Sequence[str], by_recipe: Mapping[str, Mapping[int, tuple[int, float]]], most: int
) -> None:
    """Prints each recipe's accuracy on the `most` classes that the first recipe does worst on.

    `by_recipe` has, for each recipe and label, the number of images and their accuracy.
    """
    from nnx_fp8.diagnostics.tables import as_text

    first = next(iter(by_recipe.values()))
    table = [["Class", "Images", *by_recipe]]
    for label in sorted(first, key=lambda label: first[label][1])[:most]:
        accuracies = (f"{own[label][1]:.2%}" for own in by_recipe.values())
        table.append([names[label], f"{first[label][0]:,}", *accuracies])
    show(f"\n{as_text(table)}")
    if len(first) > most:
        show(f"These are the worst of {len(first):,} classes. --classes {len(first)} gives all.")


def _perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


HELP = Help(
    examples="""
    # Score a run on its own held-out data, without FP8 and under two recipes
    nnx-fp8 eval-model runs/gpt --recipes none delayed rowwise --batches 4
    """,
    common=("model", "data", "recipes", "context", "batch_size", "batches"),
)
main = arguments.command(eval_model, HELP)

if __name__ == "__main__":
    main()
