"""A top-k mixture of experts that drops no token. It takes the MLP's place in a `Block`.

This module has the router and the balancing loss. The experts are `Fp8GroupedLinear` layers, and
`ops/routing.py` and `ops/rounds.py` bring each token to its experts, also across devices.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

import nnx_fp8 as fp8
from nnx_fp8.layers.linear import mark_fused
from nnx_fp8.layers.norm_mlp import activate
from nnx_fp8.models.config import TransformerConfig
from nnx_fp8.models.layers import (
    Projection,
    dense_mlp,
    input_norm,
    normal,
    residual_init,
    set_up_linear,
)
from nnx_fp8.models.variant import Variant
from nnx_fp8.ops.rounds import mixture
from nnx_fp8.ops.routing import Assignment, Routes, Shares, devices_along
from nnx_fp8.recipes import Recipe
from nnx_fp8.sharding import constrain


class Balance(NamedTuple):
    """How evenly tokens went to the experts. Each figure is 1 for an even load."""

    imbalance: jax.Array
    """The Switch Transformer's balancing loss."""
    largest_load: jax.Array
    """The busiest expert's number of tokens, divided by the mean over the experts."""
    smallest_load: jax.Array
    """The idlest expert's number of tokens, divided by that mean."""


class SharedExpert(nnx.Module):
    """An MLP that every token passes through, weighted by a sigmoid gate of its own."""

    def __init__(self, config: TransformerConfig, *, recipe: Recipe | None, rngs: nnx.Rngs):
        bare = Variant(pre_norms=False)  # `MixtureOfExperts` has normalized its input already.
        own = dataclasses.replace(config, hidden=config.variant.shared_hidden, variant=bare)
        self.mlp = dense_mlp(own, recipe=recipe, rngs=rngs)
        self.router = Projection(config.width, 1, std=config.init_std, bias=False, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.mlp(x) * jax.nn.sigmoid(self.router(x.astype(jnp.float32))).astype(x.dtype)


class MixtureOfExperts(nnx.Module):
    """Normalizes each token, sends it through its top-k expert MLPs, and sums their results.

    The weights of that sum come from a float32 router. The experts multiply in FP8.
    """

    def __init__(self, config: TransformerConfig, *, recipe: Recipe | None, rngs: nnx.Rngs):
        self.config = config
        experts, width, hidden = config.experts, config.width, config.hidden_size
        common: dict[str, Any] = {
            "use_bias": config.bias,
            "recipe": recipe,
            "dtype": jnp.dtype(config.dtype),
            "rngs": rngs,
        }
        self.norm = input_norm(config, rngs)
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
        set_up_linear(self.up, "whole_expert", "embed", "mlp")
        set_up_linear(self.down, "whole_expert", "mlp", "embed")
        if config.variant.shared_hidden:
            self.shared = SharedExpert(config, recipe=recipe, rngs=rngs)

    def __call__(self, x: jax.Array, real: jax.Array | None = None) -> tuple[jax.Array, Balance]:
        """Applies the experts to `x`, `(batch, tokens, width)`. Returns the result and the balance.

        `real`, `(batch, tokens)`, is false for padding, which is routed to no expert.
        """
        config = self.config
        normed = constrain(self.norm(x), "batch", None, None)
        tokens = normed.reshape(-1, config.width)
        real = jnp.ones(len(tokens), bool) if real is None else real.ravel()
        shares = Shares.of(len(tokens), config.experts)
        probabilities = jax.nn.softmax(self.router(tokens.astype(jnp.float32)))
        # Each device runs `top_k` on its own tokens. Left to itself, XLA would gather them all.
        best = functools.partial(jax.lax.top_k, k=config.experts_per_token)
        weights, chosen = shares.run(best, (shares.tokens,), shares.tokens)(probabilities)
        if config.normalizes_experts:
            weights /= weights.sum(axis=-1, keepdims=True)

        # Each expert's rows are padded to whole tiles, whose size follows the rows at an even load.
        # With a plain `ragged_dot`, XLA would multiply every token by every expert.
        rows = chosen.size // devices_along(shares.replicas) // config.experts
        tile = max(layer.tile_for(x, rows) for layer in (self.up, self.down))
        assignment = Assignment.of(
            jnp.where(real[:, None], chosen, -1), config.experts, shares, tile
        )

        def experts(layers: tuple, tokens: jax.Array, routes: Routes) -> jax.Array:
            hidden = activate(layers[0].routed(tokens, routes), config.activation, config.gated)
            return layers[1].routed(hidden, routes)

        layers, in_order = (self.up, self.down), self.up.deterministic
        mixed = mixture(experts, layers, tokens, weights, assignment, in_order=in_order)
        balance = _balance(assignment.expert_loads(), probabilities, real)
        y = constrain(mixed.astype(x.dtype).reshape(x.shape), "batch", None, None)
        return y + self.shared(normed) if config.variant.shared_hidden else y, balance


def _balance(loads: jax.Array, probabilities: jax.Array, real: jax.Array) -> Balance:
    """Computes the balancing loss and the extreme loads, over the real tokens of all devices.

    `loads`, `(experts,)`, counts each expert's tokens. `probabilities`, `(tokens, experts)`, is the
    router's output, and the gradient flows only through that.
    """
    shares = loads.astype(jnp.float32) / jnp.maximum(loads.sum(), 1)
    means = jnp.where(real[:, None], probabilities, 0).sum(0) / jnp.maximum(real.sum(), 1)
    count = len(loads)
    return Balance(count * jnp.sum(shares * means), count * shares.max(), count * shares.min())
