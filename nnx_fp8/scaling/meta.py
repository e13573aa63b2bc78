"""`Fp8Meta`, the Variable that holds an amax history, and the functions that update it.

A layer with delayed scaling has a meta for each operand. `autodiff/gradients.py` updates them by
`tracked` and `push`. The public `track` and `record` do the same for users of plain `jax.grad`.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from nnx_fp8.errors import UserError
from nnx_fp8.numerics import hardware
from nnx_fp8.numerics.formats import FORMATS
from nnx_fp8.numerics.quantization import scale_for
from nnx_fp8.recipes import Recipe, Role
from nnx_fp8.scaling import max_dtype, records, shared_inputs

Tree = TypeVar("Tree")


class Fp8Meta(nnx.Variable[jax.Array]):
    """The Variable in which delayed scaling keeps the recent amaxes of one operand.

    A layer creates its own: `input_meta`, `kernel_meta` and `grad_meta`. `fp8.grad` adds an entry
    to each in every step. Use the class as a filter, to select them. It is not a `Param`, so no
    optimizer sees it. Its value is a plain float32 array, which prints, shards and saves as usual.

    Attributes:
        recipe: The recipe of the layer.
        operand: Whose amaxes it holds: `"input"`, `"kernel"`, or `"grad"` (the output's gradient).

    Examples:
        >>> layer = fp8.Fp8Linear(8, 8, recipe="delayed", rngs=nnx.Rngs(0))
        >>> sorted(nnx.state(layer, fp8.Fp8Meta))
        ['grad_meta', 'input_meta', 'kernel_meta']
        >>> layer.input_meta.amax_history.shape, layer.input_meta.scale.item()
        ((16,), 1.0)
    """

    recipe: Recipe
    operand: Role

    @classmethod
    def empty(cls, recipe: Recipe, operand: Role, shape: tuple[int, ...] = ()) -> "Fp8Meta":
        """Returns a meta whose history has no entry yet. Layers call this for their own metas.

        Args:
            recipe: The recipe, which gives the history's length.
            operand: `"input"`, `"kernel"` or `"grad"`.
            shape: Leading axes, for a history for each stacked layer or expert.

        Returns:
            A meta of zeros, `(*shape, history_len)`.
        """
        history = jnp.zeros((*shape, recipe.cast(operand).history_len), jnp.float32)
        return cls(history, recipe=recipe, operand=operand)

    @property
    def amax_history(self) -> jax.Array:
        """The amaxes of recent steps, newest first, and 0 where there is no entry yet.

        It is float32, `(..., history_len)`. Stacked layers and experts' kernels have leading axes.
        """
        return max_dtype.unwrap(self.get_value())

    @property
    def scale(self) -> jax.Array:
        """The scale of a tensor that fits the record: real value = FP8 value x scale.

        It is `max(amax_history) / format maximum * 2**margin`, or 1 if the history is empty.
        """
        cast = hardware.current().adapt(self.recipe.cast(self.operand))
        record = self.amax_history.max(-1)
        scale, _ = scale_for(record, FORMATS[cast.format], cast.rounding, cast.margin)
        return jnp.where(record > 0, scale, 1)


def metas_in(node: Any) -> list[Fp8Meta]:
    """Returns every meta in a model or a pytree of models, each once, in a fixed order."""
    found = (x for _, x in nnx.iter_graph(node, graph=True) if isinstance(x, Fp8Meta))
    return list({id(meta): meta for meta in found}.values())


def is_warm(model: Any) -> jax.Array:
    """Returns whether every amax history in a model has an entry, as `assume_warm=True` requires.

    Args:
        model: A Module, or a pytree that holds Modules or metas.

    Returns:
        A boolean scalar array. It is true for a model without histories.

    Examples:
        >>> layer = fp8.Fp8Linear(8, 8, recipe="delayed", rngs=nnx.Rngs(0))
        >>> bool(fp8.is_warm(layer))
        False
        >>> grads = nnx.jit(fp8.grad(lambda layer: layer(jnp.ones((4, 8))).sum()))(layer)
        >>> bool(fp8.is_warm(layer))
        True
    """
    return jnp.array([(meta.amax_history.max(-1) > 0).all() for meta in metas_in(model)]).all()


def track(state: Tree, *, assume_warm: bool = False) -> Tree:
    """Returns `state` with its metas tracked, so that their gradient is the amax that each saw.

    With `record`, it does for `jax.grad` and `jax.vjp` what `fp8.grad` does for NNX. Call it once,
    inside the differentiated function, and outside any `scan` or `vmap` in it. Until then the metas
    are plain floats, whose cotangents add. Those of tracked metas merge by max.

    Args:
        state: A pytree with `Fp8Meta`s, such as a State from `nnx.split`. Other leaves are kept.
        assume_warm: Whether to scale every tensor by its record and clip, as in `value_and_grad`.

    Returns:
        A copy of `state`, to merge into the model that the loss calls.

    Examples:
        >>> layer = fp8.Fp8Linear(8, 8, recipe="delayed", rngs=nnx.Rngs(0))
        >>> graphdef, params, metas = nnx.split(layer, nnx.Param, fp8.Fp8Meta)
        >>> def loss(params, metas):
        ...     model = nnx.merge(graphdef, params, fp8.track(metas))
        ...     return model(jnp.full((4, 8), 7.0)).sum()
        >>> grads, observed = jax.jit(jax.grad(loss, argnums=(0, 1)))(params, metas)
        >>> metas = fp8.record(metas, observed)
        >>> metas["input_meta"].amax_history[:2].tolist()
        [7.0, 0.0]
    """

    def convert(x: Any) -> Any:
        if not _is_meta(x) or max_dtype.is_tracked(x.get_value()):
            return x
        return x.replace(tracked(x.amax_history, "classic" if assume_warm else "safe"))

    shared_inputs.forget()
    return jax.tree.map(convert, state, is_leaf=_is_meta)


def record(state: Tree, observed: Any) -> Tree:
    """Adds the amaxes that a gradient observed to the histories in `state`, as new entries.

    Call it after `jax.grad` or `jax.vjp` of a function that calls `track`. An amax that is 0, as
    for a layer that did not run, or that is not finite, leaves its history as it was.

    Args:
        state: A pytree with `Fp8Meta`s, such as a State, or a Module.
        observed: The gradient with respect to those metas, at the same paths. It may hold more,
            such as the parameters' gradients. Merge those of several gradients with `jnp.maximum`.

    Returns:
        `state` with the new histories. A Module is updated in place, and returned.

    Raises:
        UserError: If `observed` has nothing for one of the metas.

    Examples:
        >>> layer = fp8.Fp8Linear(8, 8, recipe="delayed", rngs=nnx.Rngs(0))
        >>> graphdef, metas, rest = nnx.split(layer, fp8.Fp8Meta, ...)
        >>> def loss(metas):
        ...     return nnx.merge(graphdef, fp8.track(metas), rest)(jnp.full((4, 8), 2.0)).sum()
        >>> layer = fp8.record(layer, jax.jit(jax.grad(loss))(metas))
        >>> layer.input_meta.amax_history[:2].tolist()
        [2.0, 0.0]
    """
    if isinstance(state, nnx.Module):
        nnx.update(state, record(nnx.state(state, Fp8Meta), observed))
        return state
    leaves, _ = jax.tree.flatten_with_path(observed, is_leaf=_is_meta)
    amaxes = {_path(path): x.amax_history for path, x in leaves if _is_meta(x)}

    def update(path: Any, x: Any) -> Any:
        if not _is_meta(x):
            return x
        if _path(path) not in amaxes:
            raise UserError(
                f"The gradient has nothing for the meta {_path(path)!r}. Differentiate with "
                "respect to the metas too, and pass that gradient to record."
            )
        return x.replace(push(x.amax_history, amaxes[_path(path)]))

    return jax.tree.map_with_path(update, state, is_leaf=_is_meta)


def tracked(history: jax.Array, rule: max_dtype.Rule) -> jax.Array:
    """Converts a float32 history to the `MaxDtype` for this rule and the current `shard_map`."""
    manual_axes = tuple(jax.sharding.get_abstract_mesh().manual_axes)
    return max_dtype.wrap(history, max_dtype.MaxDtype(rule, manual_axes))


def push(history: jax.Array, observed: jax.Array) -> jax.Array:
    """Returns `history` with the observed amax as its newest entry, and without its oldest.

    Both are `(..., history_len)`, and the amax is `observed[..., 0]`. One that is 0, since the
    layer did not run, or that is not finite, leaves the history as it was.
    """
    amax = observed[..., :1]
    shifted = jnp.concatenate([amax, history[..., :-1]], axis=-1)
    return jnp.where((amax > 0) & jnp.isfinite(amax), shifted, history)


def count_misses(metas: Sequence[Fp8Meta], earlier: Sequence[jax.Array]) -> jax.Array:
    """Counts the tensors that did not fit their records in the last step, for the training log.

    It compares each meta's newest entry with its `earlier` history, from before that step. A tensor
    that was not observed, or that had no record yet, does not count.
    """
    count = jnp.zeros((), jnp.int32)
    casts = [meta.recipe.cast(meta.operand) for meta in metas]
    kinds = [(cast.history_len, cast.margin) for cast in casts]
    # Histories of the same length and margin are joined, so that this takes only a few launches.
    for length, margin in dict.fromkeys(kinds):
        chosen = [i for i, kind in enumerate(kinds) if kind == (length, margin)]
        before = jnp.concatenate([earlier[i].reshape(-1, length) for i in chosen])
        after = jnp.concatenate([metas[i].amax_history.reshape(-1, length) for i in chosen])
        record, observed = before.max(-1), (after != before).any(-1)
        missed = observed & (record > 0) & ~records.fits(after[:, 0], record, margin)
        count += missed.sum(dtype=jnp.int32)
    return count


def _is_meta(x: Any) -> bool:
    return isinstance(x, Fp8Meta)


def _path(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
