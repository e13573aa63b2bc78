"""Preparing a model for inference: `freeze` fixes its scales, and `reset` empties its histories.

Both act on every `Site` in the model. `calibration.py` fills the histories that `freeze` needs.
"""

import warnings
from typing import Any, TypeVar

import jax.numpy as jnp
from flax import nnx

from nnx_fp8.errors import Fp8Warning, UserError
from nnx_fp8.layers.site import Site, sites_in
from nnx_fp8.scaling.meta import metas_in

Model = TypeVar("Model", bound=nnx.Module)


def evaluating(model: Model) -> Model:
    """Returns a copy in `eval()` mode. It shares the arrays, but calls cannot change `model`."""
    copy = nnx.merge(*nnx.split(model, graph=True), copy=True)
    copy.eval()
    return copy


def freeze(model: Any, frozen: bool = True) -> None:
    """Fixes the scale of each layer's input at its recorded value, for inference. Acts in place.

    This is optional. After `model.eval()` alone, each input row is scaled by its own amax. After
    `freeze`, a delayed layer uses its record instead: the largest amax in its history. Either way
    no row affects another, but a fixed scale clips inputs larger than any recorded. No weight is
    frozen, and `fp8.grad` in `train()` mode goes on recording as usual.

    The setting is not saved in a checkpoint. Call `freeze` outside jit, and again after restoring
    or more training, since a cached trace may hold the old scales.

    Args:
        model: An NNX model with delayed layers, whose histories were filled by training or by
            `fp8.calibrate`.
        frozen: False undoes an earlier call.

    Raises:
        UserError: If every FP8 layer lacks the record that it needs. If only some do, a warning
            names them, and their scales are not fixed. Recipes with scales by row or by block,
            other than NVFP4, need no record.

    Examples:
        >>> layer = fp8.Fp8Linear(8, 8, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        >>> x = jnp.ones((2, 8))
        >>> fp8.calibrate(layer, lambda layer: layer(x))  # records an amax of 1
        >>> layer.eval()
        >>> round(float(layer(3 * x)[0, 0]))
        24
        >>> fp8.freeze(layer)
        >>> round(float(layer(3 * x)[0, 0]))  # The inputs are clipped to 1.
        8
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
    """Returns whether the recipe shares a scale among input rows, but has no record for it."""
    cast = site.recipe and site.recipe.table().forward.lhs
    if not cast or cast == cast.by_row():
        return False
    return not (cast.history_len and site.input_meta.amax_history.any(axis=-1).all())


def reset(model: Any) -> None:
    """Empties all of a model's amax histories, and undoes `fp8.freeze`. Acts in place.

    Call it after replacing a model's weights by hand: with `assume_warm=True` or after `freeze`,
    the old amaxes would clip the new values. This package's loaders call it for you.

    Args:
        model: Any NNX model. Its weights and recipes stay as they are.

    Examples:
        >>> layer = fp8.Fp8Linear(8, 8, rngs=nnx.Rngs(0))
        >>> fp8.calibrate(layer, lambda layer: layer(jnp.ones((2, 8))))
        >>> float(layer.input_meta.amax_history.max())
        1.0
        >>> fp8.reset(layer)
        >>> float(layer.input_meta.amax_history.max())
        0.0
    """
    for meta in metas_in(model):
        meta.set_value(jnp.zeros_like(meta.amax_history))
    freeze(model, False)
