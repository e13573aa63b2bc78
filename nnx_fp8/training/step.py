"""One training step: as a pure function, and bound to a model for cheap repeated calls."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh

from nnx_fp8 import autodiff
from nnx_fp8.scaling import meta
from nnx_fp8.training.mesh import place

Arrays = list[jax.Array]
Metrics = dict[str, jax.Array]
LossFn = Callable[[Any, Any], Any]


def state_arrays(model: nnx.Module, optimizer: nnx.Optimizer) -> Arrays:
    """The first argument of a step. A flat list is the cheapest thing for `jax.jit` to take."""
    return jax.tree.leaves(nnx.state((model, optimizer), graph=True))


def make_step(
    model: nnx.Module, optimizer: nnx.Optimizer, loss_fn: LossFn, **grad_options: Any
) -> Callable[[Arrays, Any], tuple[Arrays, Metrics]]:
    """The bare step `(state_arrays, batch) -> (state_arrays, metrics)`, ready for `jax.jit`.

    Only the structure of the model and the optimizer is read, so they may be abstract.
    `grad_options` are those of `fp8.value_and_grad`. A step whose loss or gradient is not finite
    changes nothing but the metas and the random streams, and reports `finite=False`.
    """
    graphdef, state = nnx.split((model, optimizer), graph=True)
    treedef = jax.tree.structure(state)

    def loss_and_extras(model: nnx.Module, batch: Any) -> tuple[jax.Array, Metrics]:
        result = loss_fn(model, batch)
        return result if isinstance(result, tuple) else (result, {})

    differentiate = autodiff.value_and_grad(
        loss_and_extras, argnums=nnx.DiffState(0, optimizer.wrt), has_aux=True, **grad_options
    )

    def step(arrays: Arrays, batch: Any) -> tuple[Arrays, Metrics]:
        model, optimizer = nnx.merge(graphdef, jax.tree.unflatten(treedef, arrays))
        model.train()
        metas = meta.metas_in(model)
        histories = [x.amax_history for x in metas]
        (loss, extras), grads = differentiate(model, batch)
        grad_norm = optax.tree.norm(optax.tree.cast(grads, jnp.float32))
        finite = jnp.isfinite(loss) & jnp.isfinite(grad_norm)
        optimizer.update(model, grads)
        metrics = {**extras, "loss": loss, "grad_norm": grad_norm, **_learning_rate(optimizer)}
        if metas:
            metrics["missed_records"] = meta.count_misses(metas, histories)
        committed = _commit_if(finite, jax.tree.unflatten(treedef, arrays), (model, optimizer))
        return committed, {**metrics, "finite": finite}

    return step


def _commit_if(finite: jax.Array, before: nnx.State, nodes: Any) -> Arrays:
    after = dict(nnx.to_flat_state(nnx.state(nodes, graph=True)))

    def choose(path: tuple[Any, ...], old: Any) -> Arrays:
        pairs = zip(jax.tree.leaves(after[path]), jax.tree.leaves(old), strict=True)
        # The scales must adapt to what overflowed, and the next step needs new dropout masks.
        always = isinstance(old, meta.Fp8Meta | nnx.RngState)
        return [new if always or new is x else jnp.where(finite, new, x) for new, x in pairs]

    # Going by the old state's paths leaves out any intermediates that the model has stored.
    return jax.tree.leaves(nnx.map_state(choose, before))


def _learning_rate(optimizer: nnx.Optimizer) -> Metrics:
    """The rate of the last update, where `optax.inject_hyperparams` has put it in the state."""
    found = optax.tree_utils.tree_get_all_with_path(
        nnx.as_pure(optimizer.opt_state), "learning_rate"
    )
    rates = [rate for _, rate in found if isinstance(rate, jax.Array)]
    return {"learning_rate": rates[0]} if len(rates) == 1 else {}


class Stepper:
    """Runs steps on a model's arrays in place.

    Each step consumes the arrays of the one before, so the model and the optimizer are only
    valid between `release()` and the next step.
    """

    def __init__(
        self,
        model: nnx.Module,
        optimizer: nnx.Optimizer,
        loss_fn: LossFn,
        mesh: Mesh | None,
        **grad_options: Any,
    ) -> None:
        self._nodes = (model, optimizer)
        self._mesh = mesh
        self._bare_step = make_step(model, optimizer, loss_fn, **grad_options)
        self._step: Callable[..., Any] | None = None
        self._treedef = jax.tree.structure(nnx.state(self._nodes, graph=True))
        self._arrays: Arrays | None = None

    def __call__(self, batch: Any) -> Metrics:
        """Starts a step, and returns its metrics without waiting for them."""
        if self._arrays is None:
            self._arrays = self._claim()
        if self._step is None:
            shardings = [array.sharding for array in self._arrays]
            self._step = jax.jit(self._bare_step, donate_argnums=0, out_shardings=(shardings, None))
        self._arrays, metrics = self._step(self._arrays, batch)
        return metrics

    def _claim(self) -> Arrays:
        # Copies, since a step destroys its inputs: the user may hold these arrays too, and two
        # Variables may hold the same one.
        place(self._nodes, self._mesh)
        return state_arrays(*self._nodes)

    def release(self) -> None:
        """Hands the arrays back. They may then be read, kept or replaced."""
        if self._arrays is not None:
            nnx.update(self._nodes, jax.tree.unflatten(self._treedef, self._arrays))
            self._arrays = None
