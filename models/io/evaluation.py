"""Scores a stored model on held-out data, for commands such as `eval-model` and `export`.

`held_out_batches` opens the data to suit a `Source`, through the tasks of `nnx_fp8.data`.
`evaluate` and `classify` then run a model over it, with the loops of `training.evaluation`.
"""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from nnx_fp8.data import order, versions
from nnx_fp8.data.chat.task import LONGEST_FITTED, ChatTask, open_language_task
from nnx_fp8.data.images.task import ImageTask
from nnx_fp8.data.options import ImageOptions, TextOptions
from nnx_fp8.data.task import Task
from nnx_fp8.errors import UserError
from nnx_fp8.layers.serving import evaluating
from nnx_fp8.models.config import GPTConfig
from nnx_fp8.models.io.sources import Source
from nnx_fp8.models.losses import Batch, class_scores, labels_and_mask
from nnx_fp8.models.weights import Model
from nnx_fp8.training.evaluation import add_up, for_each, means, total_scores

# Caps the default context for scoring. Attention over all of a Llama's would not fit in memory.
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
    """Returns a Grain dataset of evaluation batches, tokenized or resized to suit a stored model.

    It holds all of the data at `path`. Without a path it is the held-out split of the model's own
    run, or for any other model that of the built-in text or images.
    """
    config = source.config
    if isinstance(config, GPTConfig) and context is not None and context > config.longest:
        raise UserError(f"`context` ({context}) exceeds the model's own, {config.longest}.")
    given = {name: value for name, value in text_options.items() if value is not None}
    if path is None:
        task = _own_task(source, context, given)
    else:
        task = _task(source, {"data": path, "val_fraction": 1}, context, given)
    return order.first(task.held_out(batch_size), max_batches)


def _own_task(source: Source, context: int | None, text_options: dict[str, Any]) -> Task:
    """Reopens the data that the source's run was trained on, or else the built-in data.

    Raises if a run's data has changed since, because its held-out split may have been trained on.
    """
    stored = source.data or {"version": versions.CURRENT}
    origin = {name: value for name, value in stored.items() if name != "version"}
    open_task = functools.partial(_task, source, origin, context, text_options, is_own=True)
    try:
        task = versions.reopen(open_task, stored, source.data_fingerprint)
    except UserError as error:
        raise UserError(f"Give `data`, since {source.data_name} cannot be used: {error}") from error
    if source.data_fingerprint not in (None, task.fingerprint):
        raise UserError(
            f"{task.options.data or 'The built-in data'} is not what {source.name} was trained on: "
            f"it was {source.data_fingerprint}, and is now {task.fingerprint}. What it holds out "
            "now may have been trained on. Put the data back, or name held-out data with `data`."
        )
    return task


def _task(
    source: Source,
    origin: dict[str, Any],
    context: int | None,
    text_options: dict[str, Any],
    version: int = versions.CURRENT,
    is_own: bool = False,
) -> Task:
    """Opens text, chats or images with the source's tokenizer or image preparation.

    `origin` has the data's options, such as its path. `is_own` says that it is the source's default
    data, and not a path that the user gave.
    """
    config, ignore = source.config, [source.folder] if source.folder else []
    if isinstance(config, GPTConfig):
        own = {name: value for name, value in text_options.items() if name != "label_field"}
        options = TextOptions(**origin | own)
        opened = functools.partial(
            open_language_task, options, tokenizer=source.tokenizer, ignore=ignore, version=version
        )
        if context is not None:
            return opened(context=context)
        context = min(config.context, _DEFAULT_CONTEXT)
        if not is_own:
            return opened(context=context, longest=min(config.longest, LONGEST_FITTED))
        task = opened(context=context)
        # A run's own chats are cut exactly where the run cut them.
        is_cut_early = isinstance(task, ChatTask) and context < config.context
        return opened(context=config.context) if is_cut_early else task
    if source.images is None:
        raise UserError(f"{source.name} does not say what its classes are, so it cannot be scored.")
    field = text_options.get("label_field", (source.data or {}).get("label_field"))
    return ImageTask(
        dataclasses.replace(ImageOptions(**origin), label_field=field),
        image_size=config.image_size,
        channels=config.channels,
        class_names=source.images.class_names,
        normalization=(source.images.mean, source.images.std),
        framing=source.images.framing,
        ignore=ignore,
        version=version,
    )


def evaluate(model: Model, batches: Iterable[Batch]) -> dict[str, float]:
    """Scores a model on `batches`, as after `eval()`, and returns the means over them.

    The keys are `"loss"`, the `"count"` of targets or images, and for a ViT `"accuracy"`. A ViT
    with over five classes also has `"top5_accuracy"`.
    """
    totals = total_scores(evaluating(model), batches)
    return means(totals) | {"count": totals["count"]}


class Classified(NamedTuple):
    """The result of `classify`: a ViT's mean scores, and its prediction for each image."""

    scores: dict[str, float]
    """The mean loss, the accuracy and the count, as `evaluate` returns them."""
    labels: np.ndarray
    """Each image's true class, `(images,)`."""
    predicted: np.ndarray
    """Each image's likeliest class, `(images,)`."""

    def by_class(self) -> dict[int, tuple[int, float]]:
        """Maps each class that has images to their number, and the accuracy on them."""
        counts = np.bincount(self.labels)
        right = np.bincount(self.labels, self.labels == self.predicted)
        return {int(i): (int(counts[i]), right[i] / counts[i]) for i in np.flatnonzero(counts)}


def classify(model: Model, batches: Iterable[Batch]) -> Classified:
    """Scores a ViT as `evaluate` does, and also keeps each image's label and predicted class."""
    scores, *rows = zip(*for_each(_classify, evaluating(model), batches), strict=True)
    labels, mask, predicted = map(np.concatenate, rows)
    totals = add_up(scores)
    scored = means(totals) | {"count": totals["count"]}
    return Classified(scored, labels[mask > 0], predicted[mask > 0])


def _classify(model: Any, batch: Batch) -> tuple:
    """Runs one batch, and returns its summed scores, labels, mask and predicted classes."""
    logits = model(batch["images"])
    labels, mask = labels_and_mask(batch, "labels", logits.shape[:1])
    return class_scores(logits, batch), labels, mask, logits.argmax(axis=-1)
