"""The small parts that the zoo's models are built from."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Initializer

from nnx_fp8.layers.norm_mlp import Fp8NormMLP, make_norm
from nnx_fp8.models.config import TransformerConfig
from nnx_fp8.recipes import Recipe
from nnx_fp8.sharding import annotate


class Projection(nnx.Module):
    """A linear layer that stays out of FP8. It is no `nnx.Linear`, so `convert` passes it by."""

    def __init__(
        self, in_features: int, out_features: int, *, std: float, bias: bool = True, rngs: nnx.Rngs
    ):
        self.kernel = nnx.Param(normal(std)(rngs.params(), (in_features, out_features)))
        self.bias = nnx.Param(jnp.zeros(out_features, jnp.float32)) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        # A GPU's default precision would round float32 operands to 10 bits.
        y = jnp.dot(x, self.kernel[...].astype(x.dtype), precision="highest")
        return y if self.bias is None else y + self.bias[...].astype(x.dtype)


class NoNorm(nnx.Module):
    """Stands where other families have a norm."""

    def __call__(self, x: jax.Array) -> jax.Array:
        return x


def normal(std: float) -> Initializer:
    return nnx.initializers.normal(std, jnp.float32)


def residual_init(config: TransformerConfig) -> Initializer:
    """For layers that add to the residual stream, whose variance must not grow with depth."""
    return normal(config.init_std / math.sqrt(2 * config.layers))


def norm_layer(
    config: TransformerConfig, rngs: nnx.Rngs, features: int | None = None
) -> nnx.LayerNorm | nnx.RMSNorm:
    size, dtype = features or config.width, jnp.dtype(config.dtype)
    return make_norm(config.norm, size, epsilon=config.norm_epsilon, dtype=dtype, rngs=rngs)


def input_norm(config: TransformerConfig, rngs: nnx.Rngs) -> nnx.LayerNorm | nnx.RMSNorm | NoNorm:
    """The norm before a mixer or an MLP."""
    return norm_layer(config, rngs) if config.variant.pre_norms else NoNorm()


def dense_mlp(config: TransformerConfig, *, recipe: Recipe | None, rngs: nnx.Rngs) -> Fp8NormMLP:
    mlp = Fp8NormMLP(
        config.width,
        config.hidden_size,
        norm=config.norm,
        activation=config.activation,
        gated=config.gated,
        use_bias=config.bias,
        epsilon=config.norm_epsilon,
        recipe=recipe,
        dtype=jnp.dtype(config.dtype),
        kernel_init=normal(config.init_std),
        down_kernel_init=residual_init(config),
        rngs=rngs,
    )
    if not config.variant.pre_norms:
        mlp.norm = NoNorm()  # type: ignore[assignment]
    set_up_linear(mlp.up, "embed", "mlp")
    set_up_linear(mlp.down, "mlp", "embed")
    return mlp


def cast_params(model: nnx.Module, dtype: str) -> None:
    """Parameters are drawn in float32, so that a seed gives the same weights in either dtype."""
    for _, param in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        param.set_value(param[...].astype(dtype))


def set_up_linear(layer: Any, *names: str | None) -> None:
    """Names the axes of a layer's kernel, and gives its gradient the precision it has without FP8.

    The bias has the same axes, but for the input's.
    """
    annotate(layer.kernel, *names)
    if layer.bias is not None:
        annotate(layer.bias, *names[:-2], names[-1])
    layer.kernel_grad = "narrow"


def dropout(x: jax.Array, rate: float, key: jax.Array | None) -> jax.Array:
    """Dropout with the mask that `key` gives. Without a key, nothing is dropped."""
    return x if key is None else nnx.Dropout(rate)(x, rngs=key)


def drop_path(x: jax.Array, rate: jax.Array, key: jax.Array) -> jax.Array:
    """Zeroes whole examples of `[batch, tokens, width]`, and enlarges the rest to keep the mean."""
    kept = jax.random.bernoulli(key, 1 - rate, (len(x), 1, 1))
    return jnp.where(kept, x.astype(jnp.float32) / (1 - rate), 0).astype(x.dtype)


def split_key(key: jax.Array | None, count: int) -> list[jax.Array | None]:
    return [None] * count if key is None else list(jax.random.split(key, count))
