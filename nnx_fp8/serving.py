"""Fixing a model's recorded scales for serving, and forgetting them."""

import warnings
from typing import Any

import jax.numpy as jnp

from nnx_fp8.errors import Fp8Warning, UserError
from nnx_fp8.layers.site import Site, sites_in
from nnx_fp8.scaling.meta import metas_in


def freeze(model: Any, frozen: bool = True) -> None:
    """Makes plain calls use the recorded scales, so that no row depends on the rest of its batch.

    Inputs larger than any recorded are then clipped. `freeze(model, False)` undoes this.
    Call it outside jit, and again after more training or restoring a checkpoint.
    """
    layers = {path or "the layer": layer for path, layer in sites_in(model)}
    if frozen:
        unrecorded = [path for path, layer in layers.items() if _depends_on_batch(layer)]
        problem = (
            f"No scales are recorded for {', '.join(unrecorded)}, so outputs would still depend "
            "on the rest of the batch. Use recipe='delayed' and take fp8.grad of a few typical "
            "batches in train() mode first, or use recipe='rowwise', which needs no history."
        )
        if unrecorded and len(unrecorded) == len(layers):
            raise UserError(problem)
        if unrecorded:
            warnings.warn(problem, Fp8Warning, stacklevel=2)
    for layer in layers.values():
        layer.set_frozen(frozen)


def _depends_on_batch(site: Site) -> bool:
    """Whether the rows of an input would share a scale that is taken from the input itself."""
    cast = site.recipe and site.recipe.table().forward.lhs
    if not (cast and (cast.per_tensor or cast.scale_format == "e4m3")):
        return False
    return not (cast.history_len and site.input_meta.amax_history.any(axis=-1).all())


def reset(model: Any) -> None:
    """Forgets all histories, and unfreezes. Call it after replacing a model's weights."""
    for meta in metas_in(model):
        meta.set_value(jnp.zeros_like(meta.amax_history))
    freeze(model, False)
