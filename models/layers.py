"""The small parts that the zoo's models are built from."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Initializer

from nnx_fp8.layers.norm_mlp import make_norm
from nnx_fp8.models.config import TransformerConfig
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


def split_key(key: jax.Array | None, count: int) -> list[jax.Array | None]:
    return [None] * count if key is None else list(jax.random.split(key, count))
