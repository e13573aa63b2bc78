"""Scoring a model, and calibrating its delayed scales for serving."""

from collections.abc import Callable, Iterable
from typing import Any

from flax import nnx

import nnx_fp8 as fp8
from nnx_fp8 import data
from nnx_fp8.errors import UserError
from nnx_fp8.models.config import GPTConfig
from nnx_fp8.models.loading import Source
from nnx_fp8.models.losses import Batch
from nnx_fp8.models.weights import Model
from nnx_fp8.training.batches import summed

# Attention over the whole context of a Llama would not fit in memory.
_DEFAULT_CONTEXT = 1024


def held_out_batches(
    source: Source,
    path: str | None,
    *,
    batch_size: int,
    max_batches: int | None = None,
    context: int | None = None,
    **text_options: Any,
) -> Any:
    """A Grain dataset that fits the model: all of `path`, or else its run's held-out split.

    Without either, it is the held-out part of the default text or images.
    """
    if max_batches is not None and max_batches < 1:
        raise UserError(f"Evaluation needs at least one batch, not {max_batches}.")
    config = source.config
    if isinstance(config, GPTConfig):
        context = min(config.context, _DEFAULT_CONTEXT) if context is None else context
        if context > config.context:
            raise UserError(f"--context {context} exceeds the model's own, {config.context}.")
        given = {name: value for name, value in text_options.items() if value is not None}
        tokens = _held_out(data.load_text, source, path, tokenizer=source.tokenizer, **given)
        return data.text_eval_batches(tokens, context=context, batch_size=batch_size)[:max_batches]
    if source.images is None:
        raise UserError(f"{source.name} does not say what its classes are, so it cannot be scored.")
    names, mean, std = source.images
    shape = {"image_size": config.image_size, "channels": config.channels}
    images = _held_out(data.load_images, source, path, class_names=names, **shape)
    return data.image_eval_batches(images, batch_size=batch_size, mean=mean, std=std)[:max_batches]


def _held_out(load: Callable, source: Source, path: str | None, **options: Any) -> Any:
    if path is not None:
        return load(path, val_fraction=1, **options).val
    try:
        return load(**{**(source.data or {}), **options}).val
    except UserError as error:
        raise UserError(f"Give --data, since {source.data_name} cannot be used: {error}") from error


def evaluate(model: Model, batches: Iterable[Batch]) -> dict[str, float]:
    """The mean `"loss"`, for a ViT the `"accuracy"`, and the `"count"` that they are means of."""
    sums = summed(lambda model, batch: model.score(batch), batches)(model)
    means = {"loss": sums["loss"] / sums["count"], "count": sums["count"]}
    if "correct" in sums:
        means["accuracy"] = sums["correct"] / sums["count"]
    return means


def calibrate(model: Model, batches: Iterable[Batch]) -> None:
    """Records the amaxes of the batches, and freezes the scales. No weight changes.

    The model must be in `train()` mode, with a history at least as long as the batches are many.
    """
    fp8.reset(model)
    for batch in batches:
        _observe(model, batch)
    fp8.freeze(model)


@nnx.jit
def _observe(model: Model, batch: Batch) -> None:
    fp8.grad(lambda model: model.loss(batch))(model)
