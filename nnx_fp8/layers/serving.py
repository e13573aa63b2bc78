"""Serving: a copy of a model in `eval()` mode, and fixing or forgetting its recorded scales."""

import warnings
from typing import Any, TypeVar

import jax.numpy as jnp
from flax import nnx

from nnx_fp8.errors import Fp8Warning, UserError
from nnx_fp8.layers.site import Site, sites_in
from nnx_fp8.scaling.meta import metas_in

Model = TypeVar("Model", bound=nnx.Module)


def evaluating(model: Model) -> Model:
    """A copy in `eval()` mode. It shares the arrays, but calling it cannot change `model`."""
    copy = nnx.merge(*nnx.split(model, graph=True), copy=True)
    copy.eval()
    return copy


def freeze(model: Any, frozen: bool = True) -> None:
    """Makes plain calls scale each input by its record, in place of a scale from its own values.

    Inputs larger than any recorded are then clipped. `freeze(model, False)` undoes this.
    Call it outside jit, and again after more training or restoring a checkpoint.
    """
    layers = {path or "the layer": layer for path, layer in sites_in(model)}
    unrecorded = [path for path, layer in layers.items() if frozen and _lacks_a_record(layer)]
    if unrecorded:
        problem = (
            f"No scales are recorded for {', '.join(unrecorded)}, so there are none to freeze. "
            "Use recipe='delayed', and first train or call fp8.calibrate on a few typical "
            "batches. Or call eval(), after which such a layer scales each row by itself."
        )
        if len(unrecorded) == len(layers):
            raise UserError(problem)
        warnings.warn(problem, Fp8Warning, stacklevel=2)
    for path, layer in layers.items():
        layer.fixed_scales = frozen and path not in unrecorded


def _lacks_a_record(site: Site) -> bool:
    """Whether the recipe gives a whole input one scale, and no history says what that is."""
    cast = site.recipe and site.recipe.table().forward.lhs
    if not cast or cast == cast.by_row():
        return False
    return not (cast.history_len and site.input_meta.amax_history.any(axis=-1).all())


def reset(model: Any) -> None:
    """Forgets all histories, and undoes `freeze`. Call it after replacing a model's weights."""
    for meta in metas_in(model):
        meta.set_value(jnp.zeros_like(meta.amax_history))
    freeze(model, False)
