"""`Fp8Meta`, the amax history of delayed scaling, and the functions that keep it up."""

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
    """The recent amaxes of one operand. It is no `Param`, so no optimizer ever sees it.

    The value is a plain float32 array, so printing, sharding and saving need nothing special.
    """

    recipe: Recipe
    operand: Role

    @classmethod
    def empty(cls, recipe: Recipe, operand: Role, shape: tuple[int, ...] = ()) -> "Fp8Meta":
        history = jnp.zeros((*shape, recipe.cast(operand).history_len), jnp.float32)
        return cls(history, recipe=recipe, operand=operand)

    @property
    def amax_history(self) -> jax.Array:
        """float32, newest first on the last axis, and 0 where empty."""
        return max_dtype.unwrap(self.get_value())

    @property
    def scale(self) -> jax.Array:
        """The scale of a tensor that fits the record: real value = FP8 value x scale.

        It is 1 without a history.
        """
        cast = hardware.current().adapt(self.recipe.cast(self.operand))
        record = self.amax_history.max(-1)
        scale, _ = scale_for(record, FORMATS[cast.format], cast.rounding, cast.margin)
        return jnp.where(record > 0, scale, 1)


def metas_in(node: Any) -> list[Fp8Meta]:
    """Every meta under `node`, each once, in a fixed order."""
    found = (x for _, x in nnx.iter_graph(node, graph=True) if isinstance(x, Fp8Meta))
    return list({id(meta): meta for meta in found}.values())


def is_warm(model: Any) -> jax.Array:
    """Whether every meta has an entry, as `assume_warm=True` requires."""
    return jnp.array([(meta.amax_history.max(-1) > 0).all() for meta in metas_in(model)]).all()


def track(state: Tree, *, assume_warm: bool = False) -> Tree:
    """Readies the metas in `state` to observe. Call it inside the differentiated function.

    The gradient with respect to a tracked meta is the largest amax that its layer saw.
    `assume_warm` is as for `value_and_grad`. Pass the gradient to `record`:

        graphdef, params, metas = nnx.split(model, nnx.Param, Fp8Meta)

        def loss(params, metas):
            return loss_fn(nnx.merge(graphdef, params, track(metas)), batch)

        grads, observed = jax.grad(loss, argnums=(0, 1))(params, metas)
        metas = record(metas, observed)
    """

    def convert(x: Any) -> Any:
        if not _is_meta(x) or max_dtype.is_tracked(x.get_value()):
            return x
        return x.replace(tracked(x.amax_history, "classic" if assume_warm else "safe"))

    shared_inputs.forget()
    return jax.tree.map(convert, state, is_leaf=_is_meta)


def record(state: Tree, observed: Any) -> Tree:
    """Returns `state` with the amaxes from the gradient `observed` pushed into its metas.

    `observed` may hold more than the metas. A Module is updated in place.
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
    manual_axes = tuple(jax.sharding.get_abstract_mesh().manual_axes)
    return max_dtype.wrap(history, max_dtype.MaxDtype(rule, manual_axes))


def push(history: jax.Array, observed: jax.Array) -> jax.Array:
    """Adds an observation, unless it is 0 (the layer did not run) or not finite."""
    amax = observed[..., :1]
    shifted = jnp.concatenate([amax, history[..., :-1]], axis=-1)
    return jnp.where((amax > 0) & jnp.isfinite(amax), shifted, history)


def count_misses(metas: Sequence[Fp8Meta], earlier: Sequence[jax.Array]) -> jax.Array:
    """How many tensors did not fit their record in the step that followed the `earlier` histories.

    A tensor that was not observed, or that had no record yet, is no miss.
    """
    count = jnp.zeros((), jnp.int32)
    casts = [meta.recipe.cast(meta.operand) for meta in metas]
    kinds = [(cast.history_len, cast.margin) for cast in casts]
    # Like histories are joined, so that a step gains only a few small kernels.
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
