"""Scores one model under several FP8 recipes, side by side."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import tyro

from nnx_fp8.errors import UserError, show
from nnx_fp8.recipes import RECIPES, resolve
from nnx_fp8.scripts.common import arguments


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
) -> None:
    """Prints a GPT's perplexity, or a ViT's accuracy, under each recipe.

    Args:
        model: A run (FOLDER, FOLDER@best or FOLDER@1200), or a Hugging Face name or folder.
        data: Text or images to score: all of them, or their test split if they come with one.
            By default, the run's own held-out split.
        recipes: The recipes to compare. Changes are relative to the first. A run that mixes
            recipes gets a further row, as trained.
        calibrate: Other data, to record delayed scales on. Adds a row with those scales frozen.
        calibration_batches: How many batches of it to record.
        context: Tokens in each window. By default the model's context, up to 1024.
        batch_size: Windows or images in a batch.
        batches: Score only the first so many batches.
        dtype: The dtype of activations. By default the run's own, or else float32.
        encoding: The encoding of text files that have no byte order mark. By default, UTF-8.
        text_field: The JSON Lines field or CSV column that holds the text. By default, "text".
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
        )

    scored = read(data, batches)
    calibration = read(calibrate, calibration_batches) if calibrate else None
    # Scanned layers compile sooner, and they compute the same.
    changes: dict[str, Any] = {"dtype": dtype, "dropout": 0.0, "attention_dropout": 0.0}
    changes["scan_layers"] = source.can_scan or None
    rows = {}
    for name, recipe in chosen.items():
        print(f"Scoring {name}...", file=sys.stderr)
        rows[name] = evaluation.evaluate(source.load(recipe, **changes), scored)
    if source.other_recipes:
        unscanned: dict[str, Any] = changes | {"scan_layers": None}
        as_trained = source.load("saved", **unscanned)
        rows["as trained"] = evaluation.evaluate(as_trained, scored)
    if calibration is not None:
        print("Calibrating...", file=sys.stderr)
        frozen = source.load("delayed", **changes)
        fp8.calibrate(frozen, lambda model: evaluation.evaluate(model, calibration))
        fp8.freeze(frozen)
        rows["delayed, frozen"] = evaluation.evaluate(frozen, scored)
    _print_table(f"{model} on {data or source.data_name}", rows)
    if not any(math.isfinite(row["loss"]) for row in rows.values()):
        raise UserError(f"No loss is finite, so {model} has diverged. Score an earlier step.")


def _print_table(title: str, rows: Mapping[str, Mapping[str, float]]) -> None:
    from nnx_fp8.diagnostics.tables import as_text

    first = next(iter(rows.values()))
    images = "accuracy" in first
    table = [["Recipe", "Loss", "Accuracy" if images else "Perplexity", "Change"]]
    for name, row in rows.items():
        if images:
            change = 100 * (row["accuracy"] - first["accuracy"])
            cells = f"{row['accuracy']:.2%}", f"{change:+.2f} points"
        else:
            perplexity = _perplexity(row["loss"])
            cells = f"{perplexity:.2f}", f"{perplexity / _perplexity(first['loss']) - 1:+.2%}"
        table.append([name, f"{row['loss']:.4f}", cells[0], "" if row is first else cells[1]])
    show(f"{title}: {first['count']:,.0f} {'images' if images else 'tokens'}")
    show(as_text(table))


def _perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


main = arguments.command(eval_model)

if __name__ == "__main__":
    main()
