"""Scores a model on held-out batches, and names the results for the log.

The loop uses only `as_logged`. The rest is for the zoo's models, whose `score(batch)` returns sums
that add up over batches, so that a mean is exact whatever the batches' sizes.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import grain
import jax
from flax import nnx

from nnx_fp8.errors import UserError
from nnx_fp8.sharding import mesh_of
from nnx_fp8.training.batches import to_mesh

Evaluate = Callable[..., Mapping[str, Any]]


def as_logged(scores: Any) -> dict[str, float]:
    """Turns the dict that `evaluate` returned into floats, with "val_" before each name."""
    if not isinstance(scores, Mapping):
        raise UserError(f'`evaluate` must return a dict such as {{"loss": 0.5}}, not {scores!r}.')
    return {f"val_{name.removeprefix('val_')}": float(value) for name, value in scores.items()}


def total_scores(model: nnx.Module, batches: Iterable[Any]) -> dict[str, float]:
    """Sums `model.score(batch)` over the batches: "loss", "count" and perhaps "correct"."""
    return add_up(for_each(_score, model, batches))


def for_each(function: Callable, model: nnx.Module, batches: Iterable[Any]) -> list[Any]:
    """Runs `function(model, batch)` under jit on each batch, and brings the results to the host."""
    if isinstance(batches, grain.MapDataset):
        # Grain would read 500 batches ahead, and a batch of large images takes 150 MB.
        batches = batches.to_iter_dataset(grain.ReadOptions(num_threads=8, prefetch_buffer_size=8))
    mesh = mesh_of(model)
    graphdef, state = nnx.split(model, graph=True)
    return jax.device_get([_call(function, graphdef, state, to_mesh(x, mesh)) for x in batches])


def add_up(scores: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Sums dicts of scalars key by key, as Python floats."""
    return {name: math.fsum(float(score[name]) for score in scores) for name in scores[0]}


def means(totals: Mapping[str, float]) -> dict[str, float]:
    """Divides the sums of `total_scores` by their count, to give the loss and any accuracies."""
    names = {"loss": "loss", "correct": "accuracy", "in_top5": "top5_accuracy"}
    return {mean: totals[name] / totals["count"] for name, mean in names.items() if name in totals}


def means_by_part(model: nnx.Module, parts: Mapping[str, Iterable[Any]]) -> dict[str, float]:
    """Returns the `means` over all batches, and over each named part's alone, as in "loss/web"."""
    totals = {name: total_scores(model, batches) for name, batches in parts.items()}
    scores = means(add_up([*totals.values()]))
    for name, own in totals.items():
        if name and own["count"]:
            scores |= {f"{key}/{name}": value for key, value in means(own).items()}
    return scores


def _score(model: Any, batch: Any) -> dict[str, jax.Array]:
    return model.score(batch)


@jax.jit(static_argnums=(0, 1))
def _call(function: Callable, graphdef: nnx.GraphDef, state: nnx.State, batch: Any) -> Any:
    """Rebuilds the model under jit, and calls `function` on it. The compiled program is reused."""
    return function(nnx.merge(graphdef, state), batch)
