"""Builds the scripts' optax chain and learning-rate schedule from an `OptimizerConfig`.

The chain's parts come from optax and `nnx_fp8.optim`. `add_remainders` and `update` serve any
optimizer that `train` is given, so that bfloat16 weights do not lose small updates.
"""

import functools
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from nnx_fp8.errors import UserError
from nnx_fp8.optim import adam
from nnx_fp8.optim.arrays import widened
from nnx_fp8.optim.muon import scale_by_muon
from nnx_fp8.optim.remainder import (
    is_narrow,
    keep_narrow_remainders,
    keep_remainders,
    remainders_in,
)
from nnx_fp8.sharding import create, mesh_of
from nnx_fp8.training.config import OptimizerConfig


def schedule(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """Returns the learning rate as a function of the number of updates already made.

    It rises linearly over the warm-up, and then follows `config.decay` until the last of `steps`.
    """
    start: float = config.warmup_steps
    if config.decay == "wsd":
        start = max(start, steps * (1 - config.decay_fraction))

    def rate(updates: Any) -> jax.Array:
        step = jnp.asarray(updates + 1, jnp.float32)
        rising = jnp.minimum(step / max(config.warmup_steps, 1), 1)
        done = jnp.clip((step - start) / max(steps - start, 1), 0, 1)
        curves: dict[str, Any] = {"cosine": (1 + jnp.cos(jnp.pi * done)) / 2, "constant": 1}
        left = curves.get(config.decay, 1 - done)
        floor = config.final_rate_fraction
        return config.learning_rate * rising * (floor + (1 - floor) * left)

    return rate


def make_chain(
    config: OptimizerConfig, steps: int, layers: int | None = None
) -> optax.GradientTransformation:
    """Builds the optax chain that `config` describes, for a run of so many `steps`.

    In order: clipping, Adam's or Muon's direction, weight decay, the scheduled rate, and the
    remainders of bfloat16 weights. `config.layer_decay` needs `layers`, the zoo model's depth.
    """
    weight_decay = optax.add_decayed_weights(config.weight_decay, mask=_decays)
    if config.layer_decay != 1:
        if layers is None:
            raise UserError("layer_decay needs the model's depth: give make_chain its `layers`.")
        weight_decay = _then_by_layer(weight_decay, config.layer_decay, layers)
    scale_by_adam = adam.scale_by_adam if config.optimizer == "adamw8" else optax.scale_by_adam
    direction = scale_by_adam(config.beta1, config.beta2, config.adam_epsilon)
    if config.optimizer == "muon":
        direction = optax.partition({"muon": scale_by_muon(), "adam": direction}, _muon_or_adam)
    clip = _clip_by_one_factor if config.optimizer == "adamw8" else optax.clip_by_global_norm
    # The chain is spelled out so that only the rate is injected, for the loop to log. Injected
    # constants would be saved too, and override the flags of a run that starts from this state.
    parts = [
        clip(config.grad_clip) if config.grad_clip else optax.identity(),
        direction,
        weight_decay,
        optax.inject_hyperparams(optax.scale_by_learning_rate)(schedule(config, steps)),
    ]
    # Checkpoints of adamw8 and muon hold the remainders' count even for float32 weights, and
    # those of adamw do not. So each keeps the form that its checkpoints have.
    remainders = keep_narrow_remainders() if config.optimizer == "adamw" else keep_remainders()
    return optax.chain(*map(_in_float32, parts), remainders)


def restart_schedule(optimizer: nnx.Optimizer) -> None:
    """Resets an optimizer from `make_chain` to the start of its warm-up, and keeps its moments."""
    counts = nnx.state((optimizer.step, optimizer.opt_state[3]), graph=True)
    for _, variable in nnx.to_flat_state(counts):
        variable.set_value(variable[...] * 0)


def add_remainders(model: nnx.Module, optimizer: nnx.Optimizer) -> None:
    """Adds state to an optimizer for what bfloat16 rounds off its weights, if it has none.

    These remainders lie beside the chain's state, in `last_state`, so the chain's stored names do
    not change. `update` maintains them. With only float32 weights, this does nothing.
    """
    params = jax.tree.leaves(nnx.state(model, optimizer.wrt, graph=True))
    if any(map(is_narrow, params)) and not list(remainders_in(optimizer)):
        build = functools.partial(
            nnx.Optimizer, tx=keep_narrow_remainders(), wrt=optimizer.wrt, graph=True
        )
        state = create(build, model, mesh=mesh_of(model)).opt_state
        optimizer.last_state = nnx.data(state)  # type: ignore[attr-defined]


def update(model: nnx.Module, optimizer: nnx.Optimizer, grads: Any, **extras: Any) -> None:
    """Calls `optimizer.update`, and also maintains any remainders that `add_remainders` added."""
    if hasattr(optimizer, "last_state"):
        optimizer = nnx.merge(*nnx.split(optimizer, graph=True))  # A copy, with shared Variables.
        optimizer.tx = optax.chain(optimizer.tx, keep_narrow_remainders())
        optimizer.opt_state = nnx.data((optimizer.opt_state, optimizer.last_state))
    optimizer.update(model, grads, **extras)


def _in_float32(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Wraps a transformation so that it sees updates and parameters widened to float32.

    optax gives moments, norms and the rate the parameters' dtype, and bfloat16 is too coarse.
    """

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        return inner.update(widened(updates), state, widened(params))

    return optax.GradientTransformation(lambda params: inner.init(widened(params)), update)


def _then_by_layer(
    inner: optax.GradientTransformation, decay: float, layers: int
) -> optax.GradientTransformation:
    """Wraps `inner`, and multiplies its updates by `decay` once for each level below the head.

    This is layer-wise rate decay, as in timm. It adds nothing to the stored state.
    """

    def scaled(path: Any, update: jax.Array) -> jax.Array:
        keys = [str(getattr(key, "key", "")) for key in path]
        factors = np.float32(decay ** _steps_below_the_head(keys, update.shape, layers))
        return update * np.reshape(factors, factors.shape + (1,) * (update.ndim - factors.ndim))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        updates, state = inner.update(updates, state, params)
        return jax.tree.map_with_path(scaled, updates), state

    return optax.GradientTransformation(inner.init, update)


def _steps_below_the_head(keys: list[str], shape: tuple[int, ...], layers: int) -> Any:
    """Returns how many levels a zoo model's parameter lies below the head, given its path `keys`.

    The head is 0, the last block and the final norm are 1, and the embeddings `layers + 1`. For a
    stack of scanned blocks it returns an array, with one number for each block.
    """
    if keys[0] != "transformer":
        return 0 if "head" in keys[0] else layers + 1
    if keys[1] != "blocks":
        return 1
    if keys[2].isdecimal():
        return layers - int(keys[2])
    turns = re.fullmatch(r"(\d+)n\+(\d+)", keys[2])  # The stack "4n+1" holds blocks 1, 5, 9...
    period, first = map(int, turns.groups()) if turns else (1, 0)
    return layers - first - period * np.arange(shape[0])


def _clip_by_one_factor(limit: float) -> optax.GradientTransformation:
    """Clips by global norm as optax does, but multiplies all gradients by a single factor.

    optax divides each gradient by the norm, which makes XLA store the gradients again in float32.
    """

    def clip(grads: Any, _: Any) -> Any:
        return optax.tree.scale(limit / jnp.maximum(optax.tree.norm(grads), limit), grads)

    return optax.stateless(clip)


def _muon_or_adam(params: Any) -> Any:
    """Labels the blocks' kernels "muon", except for routers, and every other parameter "adam"."""

    def label(path: Any, _: Any) -> str:
        keys = {getattr(key, "key", None) for key in path}
        return "muon" if {"blocks", "kernel"} <= keys and "router" not in keys else "adam"

    # A Variable gets one label, so that the other optimizer's state has no empty Variable for it.
    return jax.tree.map_with_path(label, params, is_leaf=lambda x: isinstance(x, nnx.Variable))


def _decays(params: Any) -> Any:
    """Returns the weight decay's mask: True for kernels and embeddings, and False for the rest."""

    # Go by name, not by rank: the biases of stacked layers and of experts are matrices too.
    def decays(path: Any, _: Any) -> bool:
        return any(getattr(key, "key", None) in ("kernel", "embedding") for key in path)

    return jax.tree.map_with_path(decays, params)
