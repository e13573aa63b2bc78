"""Activations, in a form that a back end can fuse with the FP8 cast that follows them."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from nnx_fp8.numerics.quantization import Computed

Elementwise = Callable[[jax.Array], jax.Array]

_GELU_SCALE, _GELU_CUBIC = math.sqrt(8 / math.pi), 0.044715


def _gelu_tanh(x: jax.Array) -> jax.Array:
    """GELU's tanh approximation, by the identity (1 + tanh(u)) / 2 = sigmoid(2u).

    XLA fuses a sigmoid with the FP8 cast and the amax that follow, but writes a tanh to memory.
    """
    return x * jax.nn.sigmoid(_GELU_SCALE * x * (1 + _GELU_CUBIC * x * x))


def _gelu_tanh_slope(x: jax.Array) -> jax.Array:
    gate = jax.nn.sigmoid(_GELU_SCALE * x * (1 + _GELU_CUBIC * x * x))
    return gate * (1 + x * (1 - gate) * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x * x))


def _silu_slope(x: jax.Array) -> jax.Array:
    # With jax.nn.sigmoid, XLA finds the gradient too costly to fuse with its cast, and stores it.
    gate = 1 / (1 + jnp.exp(-x))
    return gate * (1 + x * (1 - gate))


ACTIVATIONS: dict[str, Elementwise] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": _gelu_tanh,
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
}
# Written by hand, since a GPU kernel of ours cannot hold what `jax.vjp` makes.
SLOPES: dict[str, Elementwise] = {"gelu_tanh": _gelu_tanh_slope, "silu": _silu_slope}


@dataclasses.dataclass(frozen=True)
class Gated:
    """`activation(gate) * value`, for a matrix whose first half is the gate, as in SwiGLU."""

    activation: str
    """One of `SLOPES`."""

    def output(self, h: jax.Array) -> Computed:
        return Computed(_forward(self.activation), (h,), h.shape[-1] // 2)

    def gradient(self, h: jax.Array, cotangent: jax.Array) -> Computed:
        """The gradient with respect to `h`, given that with respect to the output."""
        return Computed(_backward(self.activation), (h, cotangent), h.shape[-1] // 2)


# Cached, because these functions become part of jit's cache keys.
@functools.cache
def _forward(name: str) -> Callable[..., tuple[jax.Array, ...]]:
    return lambda gate, value: (ACTIVATIONS[name](gate) * value,)


@functools.cache
def _backward(name: str) -> Callable[..., tuple[jax.Array, ...]]:
    return lambda gate, value, d: (d * value * SLOPES[name](gate), d * ACTIVATIONS[name](gate))
