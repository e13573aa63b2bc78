"""A top-k mixture of experts that drops no token."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import nnx_fp8 as fp8
from nnx_fp8.layers.linear import mark_fused
from nnx_fp8.layers.norm_mlp import activate
from nnx_fp8.models.config import TransformerConfig
from nnx_fp8.models.layers import Projection, norm_layer, normal, residual_init, set_up_linear
from nnx_fp8.recipes import Recipe


class MixtureOfExperts(nnx.Module):
    """Normalizes, sends each token through its best few expert MLPs, and mixes the results."""

    def __init__(self, config: TransformerConfig, *, recipe: Recipe | None, rngs: nnx.Rngs):
        self.config = config
        experts, width, hidden = config.experts, config.width, config.hidden_size
        common: dict[str, Any] = {
            "use_bias": config.bias,
            "recipe": recipe,
            "dtype": jnp.dtype(config.dtype),
            "rngs": rngs,
        }
        self.norm = norm_layer(config, rngs)
        self.router = Projection(width, experts, std=config.init_std, bias=False, rngs=rngs)
        self.up = fp8.Fp8GroupedLinear(
            experts,
            width,
            2 * hidden if config.gated else hidden,
            kernel_init=normal(config.init_std),
            **common,
        )
        self.down = fp8.Fp8GroupedLinear(
            experts, hidden, width, kernel_init=residual_init(config), **common
        )
        if config.gated:
            mark_fused(self.up.kernel, hidden, hidden)
        set_up_linear(self.up, "expert", "embed", "mlp")
        set_up_linear(self.down, "expert", "mlp", "embed")

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the mixture, shaped like `x`, and the imbalance, which is 1 for an even load."""
        config = self.config
        tokens = self.norm(x).reshape(-1, config.width)
        probabilities = jax.nn.softmax(self.router(tokens.astype(jnp.float32)))
        weights, chosen = jax.lax.top_k(probabilities, config.experts_per_token)
        if config.normalizes_experts:
            weights /= weights.sum(axis=-1, keepdims=True)

        order = jnp.argsort(chosen.ravel())
        loads = jnp.bincount(chosen.ravel(), length=config.experts)
        hidden = self.up(tokens[order // config.experts_per_token], loads)
        outputs = self.down(activate(hidden, config.activation, config.gated), loads)
        outputs = outputs[jnp.argsort(order).reshape(chosen.shape)]
        mixed = jnp.sum(weights[..., None] * outputs.astype(jnp.float32), axis=1)

        # The Switch Transformer's balancing loss. Its gradient flows through the probabilities.
        shares = loads.astype(jnp.float32) / chosen.size
        imbalance = config.experts * jnp.sum(shares * probabilities.mean(axis=0))
        return mixed.astype(x.dtype).reshape(x.shape), imbalance
