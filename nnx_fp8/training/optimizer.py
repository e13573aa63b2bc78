"""The optimizers that the scripts use."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from nnx_fp8.errors import warn_once
from nnx_fp8.optim import adam
from nnx_fp8.optim.muon import scale_by_muon
from nnx_fp8.optim.remainder import keep_remainders, remainders_in
from nnx_fp8.training.config import OptimizerConfig


def schedule(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """The learning rate as a function of the number of updates already made."""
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


def make_chain(config: OptimizerConfig, steps: int) -> optax.GradientTransformation:
    """Clipping, the optimizer's direction, weight decay and the schedule."""
    scale_by_adam = adam.scale_by_adam if config.optimizer == "adamw8" else optax.scale_by_adam
    direction = scale_by_adam(config.beta1, config.beta2, config.adam_epsilon)
    if config.optimizer == "muon":
        direction = optax.partition({"muon": scale_by_muon(), "adam": direction}, _muon_or_adam)
    clip = _clip_by_one_factor if config.optimizer == "adamw8" else optax.clip_by_global_norm
    # Spelled out so that only the rate is injected, where the loop can log it. Injected constants
    # would be saved too, and would override the flags of a run that starts from this state.
    parts = [
        clip(config.grad_clip) if config.grad_clip else optax.identity(),
        direction,
        optax.add_decayed_weights(config.weight_decay, mask=_decays),
        optax.inject_hyperparams(optax.scale_by_learning_rate)(schedule(config, steps)),
    ]
    remainders = [] if config.optimizer == "adamw" else [keep_remainders()]
    return optax.chain(*map(_in_float32, parts), *remainders)


def restart_schedule(optimizer: nnx.Optimizer) -> None:
    """Takes a chain of ours back to the start of its warm-up, and keeps its moments."""
    counts = nnx.state((optimizer.step, optimizer.opt_state[3]), graph=True)
    for _, variable in nnx.to_flat_state(counts):
        variable.set_value(variable[...] * 0)


def warn_of_lost_updates(model: nnx.Module, optimizer: nnx.Optimizer) -> None:
    params = jax.tree.leaves(nnx.state(model, optimizer.wrt, graph=True))
    if any(p.dtype == jnp.bfloat16 for p in params) and not list(remainders_in(optimizer)):
        warn_once(
            "The parameters are bfloat16, and this optimizer loses every update below about 1/500 "
            "of its weight. Use fp8.optim.adamw (--optimizer adamw8), or float32 parameters."
        )


def _in_float32(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """optax gives moments, norms and the rate the parameters' dtype, and bfloat16 is too coarse."""

    def wide(tree: Any) -> Any:
        return optax.tree.cast(tree, jnp.float32)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        return inner.update(wide(updates), state, wide(params))

    return optax.GradientTransformation(lambda params: inner.init(wide(params)), update)


def _clip_by_one_factor(limit: float) -> optax.GradientTransformation:
    """Clips as optax does. Its division would make XLA store the gradients again, in float32."""

    def clip(grads: Any, _: Any) -> Any:
        return optax.tree.scale(limit / jnp.maximum(optax.tree.norm(grads), limit), grads)

    return optax.stateless(clip)


def _muon_or_adam(params: Any) -> Any:
    def label(path: Any, _: Any) -> str:
        keys = {getattr(key, "key", None) for key in path}
        return "muon" if {"blocks", "kernel"} <= keys and "router" not in keys else "adam"

    # A Variable gets one label, so that the other optimizer's state has no empty Variable for it.
    return jax.tree.map_with_path(label, params, is_leaf=lambda x: isinstance(x, nnx.Variable))


def _decays(params: Any) -> Any:
    # By name, not by rank: the biases of stacked layers and of experts are matrices too.
    def decays(path: Any, _: Any) -> bool:
        return any(getattr(key, "key", None) in ("kernel", "embedding") for key in path)

    return jax.tree.map_with_path(decays, params)
