"""One training step as a pure function: the gradient, the update, and whether to keep the result.

`make_step` builds it on `autodiff/gradients.py`. `programs.py` jits it, and `stepper.py` runs it
for the loop. Inside the step, a rejected update is undone by selecting the old arrays.
"""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from nnx_fp8.autodiff import gradients
from nnx_fp8.backends.layouts import row_major
from nnx_fp8.optim.arrays import widened
from nnx_fp8.scaling import meta, records
from nnx_fp8.scaling.max_dtype import Rule
from nnx_fp8.scaling.seeds import RoundingSeed
from nnx_fp8.training.extras import Extras
from nnx_fp8.training.optimizer import update

Arrays = list[jax.Array]
Metrics = dict[str, jax.Array]
LossFn = Callable[..., Any]
Step = Callable[..., tuple[Arrays, Metrics]]


def state_arrays(model: nnx.Module, optimizer: nnx.Optimizer, *further: Any) -> Arrays:
    """Returns all arrays of the model, the optimizer and any further state, as one flat list.

    That is a step's first argument, since a flat list is the cheapest thing for `jax.jit` to take.
    """
    return jax.tree.leaves(nnx.state((model, optimizer, *further), graph=True))


def make_step(
    model: nnx.Module,
    optimizer: nnx.Optimizer,
    loss_fn: LossFn,
    *,
    one_pass: bool = False,
    extras: Extras | None = None,
    **grad_options: Any,
) -> Step:
    """Builds the training step as a pure function of a flat list of arrays, ready for `jax.jit`.

    The step is `step(arrays, batch, limits=None, in_turn=None) -> (arrays, metrics)`, where
    `arrays` is what `state_arrays` gives. It rejects its own update in these cases:

    - The loss or the gradient is not finite. It reports `finite=False`. Without `one_pass` the
      metas and the random streams still move on, and with it nothing changes.
    - With `one_pass`, a tensor misses its record. It reports `finite=False` too, and changes
      nothing. The caller then redoes the step without `one_pass`.
    - The loss or the gradient norm exceeds `limits`, which holds the largest of each to accept. It
      reports `spike=True` and changes nothing, so that the batch can be run again from that state.
    - `in_turn`, the `finite` of the one-pass step before, is false. It changes nothing, so a step
      can be queued before the host knows whether the one before it missed.

    Args:
        model: The model. Only its structure is read, so it may be abstract.
        optimizer: Its optimizer, which may be abstract too.
        loss_fn: The user's loss, as for `train`.
        one_pass: Whether delayed scaling casts each tensor without waiting for its amax.
        extras: The `Extras` that were made for `loss_fn`. The arrays then end with those of the
            further state, and a batch is what `extras.feed` returns.
        **grad_options: `microbatches` and `microbatch_weight`, as for `fp8.value_and_grad`.
    """
    extras = extras or Extras(loss_fn)
    given: Any = model, optimizer, *extras.nodes
    graphdef, state = nnx.split(given, graph=True)
    treedef = jax.tree.structure(state)
    # These Variables move on even in a skipped step: after an overflow the scales must adapt, and
    # the next step needs new dropout masks. A one-pass step will be redone, so it leaves no trace.
    always_updated = () if one_pass else (meta.Fp8Meta, nnx.RngState, RoundingSeed)

    def loss_and_logs(model: nnx.Module, batch: Any, *further: Any) -> tuple[jax.Array, Metrics]:
        result = extras.loss(model, batch, *further)
        return result if isinstance(result, tuple) else (result, {})

    wrt = nnx.DiffState(0, optimizer.wrt)
    rule: Rule = "checked" if one_pass else "safe"
    differentiate = gradients.gradient_by_rule(
        loss_and_logs, rule=rule, argnums=wrt, has_aux=True, **grad_options
    )

    def step(
        arrays: Arrays, batch: Any, limits: Any = None, in_turn: jax.Array | None = None
    ) -> tuple[Arrays, Metrics]:
        model, optimizer, *further = nnx.merge(graphdef, jax.tree.unflatten(treedef, arrays))
        model.train()
        metas = meta.metas_in(model)
        histories = [x.amax_history for x in metas]
        loss, logs, grads, observed = differentiate(model, batch, *extras.read_by_loss(further))
        # JAX's gradient of a complex weight is the conjugate of the direction that optax needs.
        grads = jax.tree.map(lambda g: _stored_as_its_weight(g.conj()), grads)
        grad_norm = optax.tree.norm(widened(grads))
        finite = jnp.isfinite(loss) & jnp.isfinite(grad_norm)
        if one_pass and metas:
            finite &= ~records.missed(observed)
        finite = finite if in_turn is None else finite & in_turn

        def loss_at(params: nnx.State) -> jax.Array:
            """Returns this batch's loss at other parameters, for an optimizer's line search."""
            # Each trial starts from the state before the step, so it draws the same dropout masks.
            trial, _, *others = nnx.merge(graphdef, jax.tree.unflatten(treedef, arrays))
            trial.train()
            nnx.update(trial, params)
            return loss_and_logs(trial, batch, *extras.read_by_loss(others))[0]

        offered = {"value": loss, "grad": nnx.as_pure(grads), "value_fn": loss_at}
        update(model, optimizer, grads, **_accepted(optimizer.tx, offered))
        extras.after_step(model, further, batch)
        metrics = {**logs, "loss": loss, "grad_norm": grad_norm, **_learning_rate(optimizer)}
        if metas:
            metrics["missed_records"] = meta.count_misses(metas, histories)
        before = jax.tree.unflatten(treedef, arrays)
        accepted, moves_on = finite, None
        if limits is not None:
            metrics["spike"] = finite & ((loss > limits[0]) | (grad_norm > limits[1]))
            accepted, moves_on = finite & ~metrics["spike"], ~metrics["spike"]
        nodes = model, optimizer, *further
        committed = _commit(before, nodes, accepted, always_updated, moves_on)
        return committed, {**metrics, "finite": finite}

    return step


def _stored_as_its_weight(grad: jax.Array) -> jax.Array:
    """Pins the gradient of a bfloat16 matrix to row-major layout, which its weight has.

    Under FSDP some gradients arrive transposed, and XLA would otherwise turn them round in float32.
    """
    if grad.dtype != jnp.bfloat16 or grad.ndim < 2:
        return grad
    return jax.lax.optimization_barrier(row_major(grad))


def _accepted(chain: optax.GradientTransformation, offered: dict[str, Any]) -> dict[str, Any]:
    """Returns those `offered` keyword arguments that the chain's `update` takes.

    Plateau schedules and line searches need extras such as the loss, which other chains may refuse.
    """
    parameters = inspect.signature(chain.update).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return offered
    return {name: value for name, value in offered.items() if name in parameters}


def _commit(
    before: nnx.State,
    nodes: Any,
    accepted: jax.Array,
    exempt: tuple[type, ...],
    exempt_accepted: jax.Array | None,
) -> Arrays:
    """Returns the step's output arrays: those of `nodes` if `accepted`, and else those of `before`.

    Variables of the `exempt` types go by `exempt_accepted` instead, and are always new if it is
    None.
    """
    after = dict(nnx.to_flat_state(nnx.state(nodes, graph=True)))

    def choose(path: tuple[Any, ...], old: Any) -> Arrays:
        pairs = zip(jax.tree.leaves(after[path]), jax.tree.leaves(old), strict=True)
        take = exempt_accepted if isinstance(old, exempt) else accepted
        return [new if take is None or new is x else jnp.where(take, new, x) for new, x in pairs]

    # Going by the old state's paths leaves out any intermediates that the model has stored.
    return jax.tree.leaves(nnx.map_state(choose, before))


def _learning_rate(optimizer: nnx.Optimizer) -> Metrics:
    """Returns the last update's rate as a metric, if `optax.inject_hyperparams` holds just one."""
    found = optax.tree_utils.tree_get_all_with_path(
        nnx.as_pure(optimizer.opt_state), "learning_rate"
    )
    rates = [rate for _, rate in found if isinstance(rate, jax.Array)]
    return {"learning_rate": rates[0]} if len(rates) == 1 else {}
