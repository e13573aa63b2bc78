"""Small parts that the zoo's models are built from: norms, the MLP, initializers and dropout.

Most build one of the library's layers, or Flax's, from a `TransformerConfig`. The blocks, the
mixers, the experts, `GPT` and `ViT` all use them.
"""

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
    """A linear layer that never runs in FP8, for routers, gates and a ViT's patches and head.

    It is not an `nnx.Linear`, so that `fp8.convert` leaves it alone.
    """

    def __init__(
        self, in_features: int, out_features: int, *, std: float, bias: bool = True, rngs: nnx.Rngs
    ):
        self.kernel = nnx.Param(normal(std)(rngs.params(), (in_features, out_features)))
        self.bias = nnx.Param(jnp.zeros(out_features, jnp.float32)) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        # Ask for full precision, since a GPU's default would round float32 operands to 10 bits.
        y = jnp.dot(x, self.kernel[...].astype(x.dtype), precision="highest")
        return y if self.bias is None else y + self.bias[...].astype(x.dtype)


class NoNorm(nnx.Module):
    """The identity. It takes a norm's place in families that have none there, such as OLMo."""

    def __call__(self, x: jax.Array) -> jax.Array:
        return x


def normal(std: float) -> Initializer:
    return nnx.initializers.normal(std, jnp.float32)


def residual_init(config: TransformerConfig) -> Initializer:
    """Returns the initializer for layers that add to the residual stream.

    It divides `init_std` by `sqrt(2 * layers)`, so the stream's variance does not grow with depth.
    """
    return normal(config.init_std / math.sqrt(2 * config.layers))


def norm_layer(
    config: TransformerConfig, rngs: nnx.Rngs, features: int | None = None
) -> nnx.LayerNorm | nnx.RMSNorm:
    """Builds the config's kind of norm, over `features` or by default over the model's width."""
    size, dtype = features or config.width, jnp.dtype(config.dtype)
    return make_norm(config.norm, size, epsilon=config.norm_epsilon, dtype=dtype, rngs=rngs)


def input_norm(config: TransformerConfig, rngs: nnx.Rngs) -> nnx.LayerNorm | nnx.RMSNorm | NoNorm:
    """Builds the norm before a mixer or an MLP, or the identity if the variant has no pre-norms."""
    return norm_layer(config, rngs) if config.variant.pre_norms else NoNorm()


def dense_mlp(config: TransformerConfig, *, recipe: Recipe | None, rngs: nnx.Rngs) -> Fp8NormMLP:
    """Builds a block's MLP without experts, with its input norm and its axes named for sharding."""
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
    """Casts all of a model's Params to `dtype`, in place.

    They are drawn in float32 and cast afterwards, so a seed gives the same weights in either dtype.
    """
    for _, param in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        param.set_value(param[...].astype(dtype))


def set_up_linear(layer: Any, *names: str | None) -> None:
    """Gives a linear layer's kernel the logical axes `names`, and sets its gradient's precision.

    The bias gets the same names, without the input axis. The kernel's gradient is rounded to the
    compute dtype, as it is without FP8.
    """
    annotate(layer.kernel, *names)
    if layer.bias is not None:
        annotate(layer.bias, *names[:-2], names[-1])
    layer.kernel_grad = "narrow"


def dropout(x: jax.Array, rate: float, key: jax.Array | None) -> jax.Array:
    """Applies dropout with the mask that `key` gives. Without a key, returns `x` unchanged."""
    return x if key is None else nnx.Dropout(rate)(x, rngs=key)


def drop_path(x: jax.Array, rate: jax.Array, key: jax.Array) -> jax.Array:
    """Applies stochastic depth: zeroes each example of `(batch, tokens, width)` with chance `rate`.

    The other examples are divided by `1 - rate`, which keeps the mean.
    """
    kept = jax.random.bernoulli(key, 1 - rate, (len(x), 1, 1))
    return jnp.where(kept, x.astype(jnp.float32) / (1 - rate), 0).astype(x.dtype)


def split_key(key: jax.Array | None, count: int) -> list[jax.Array | None]:
    """Splits a random key into a list of `count` keys. None gives a list of as many Nones."""
    return [None] * count if key is None else list(jax.random.split(key, count))
