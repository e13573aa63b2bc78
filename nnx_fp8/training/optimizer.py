"""The optimizer that the scripts use."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from nnx_fp8.training.config import OptimizerConfig


def schedule(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """The learning rate as a function of the number of updates already made."""

    def rate(updates: Any) -> jax.Array:
        step = jnp.asarray(updates + 1, jnp.float32)
        rising = jnp.minimum(step / max(config.warmup_steps, 1), 1)
        done = jnp.clip((step - config.warmup_steps) / max(steps - config.warmup_steps, 1), 0, 1)
        left = {"cosine": (1 + jnp.cos(jnp.pi * done)) / 2, "linear": 1 - done}.get(config.decay, 1)
        floor = config.final_rate_fraction
        return config.learning_rate * rising * (floor + (1 - floor) * left)

    return rate


def adamw(config: OptimizerConfig, steps: int) -> optax.GradientTransformation:
    # Spelled out so that only the rate is injected, where the loop can log it. Injected constants
    # would be saved too, and would override the flags of a run that starts from this state.
    return optax.chain(
        optax.clip_by_global_norm(config.grad_clip) if config.grad_clip else optax.identity(),
        optax.scale_by_adam(config.beta1, config.beta2, config.adam_epsilon),
        optax.add_decayed_weights(config.weight_decay, mask=_decays),
        optax.inject_hyperparams(optax.scale_by_learning_rate)(schedule(config, steps)),
    )


def restart_schedule(optimizer: nnx.Optimizer) -> None:
    """Takes an `adamw` back to the start of its warm-up, and keeps Adam's moments."""
    counts = nnx.state((optimizer.step, optimizer.opt_state[-1]), graph=True)
    for _, variable in nnx.to_flat_state(counts):
        variable.set_value(variable[...] * 0)


def _decays(params: Any) -> Any:
    # By name, not by rank: the biases of stacked layers and of experts are matrices too.
    def decays(path: Any, _: Any) -> bool:
        return any(getattr(key, "key", None) in ("kernel", "embedding") for key in path)

    return jax.tree.map_with_path(decays, params)
