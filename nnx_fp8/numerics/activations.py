"""Activations, in a form that a back end can fuse with the FP8 cast that follows them.

`Fp8NormMLP` looks its activation up here by name. `Matmul.gated` uses `Gated` to cast a gated
activation and its gradient as they are computed.
"""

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
    """Returns the derivative of `_gelu_tanh` at `x`."""
    gate = jax.nn.sigmoid(_GELU_SCALE * x * (1 + _GELU_CUBIC * x * x))
    return gate * (1 + x * (1 - gate) * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x * x))


def _silu_slope(x: jax.Array) -> jax.Array:
    """Returns the derivative of SiLU at `x`."""
    # The sigmoid is written by hand. With `jax.nn.sigmoid`, XLA finds the gradient too costly to
    # fuse with its cast, and stores it in float32.
    gate = 1 / (1 + jnp.exp(-x))
    return gate * (1 + x * (1 - gate))


ACTIVATIONS: dict[str, Elementwise] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": _gelu_tanh,
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
}
# The activations' derivatives. They are written by hand, since a GPU kernel of ours cannot hold
# what `jax.vjp` makes.
SLOPES: dict[str, Elementwise] = {"gelu_tanh": _gelu_tanh_slope, "silu": _silu_slope}


@dataclasses.dataclass(frozen=True)
class Gated:
    """A gated activation, `activation(gate) * value`, as in SwiGLU.

    Its input is `(..., 2 * hidden)`, with the gate in the first half and the value in the second.
    """

    activation: str
    """The activation's name, a key of `SLOPES`."""

    def output(self, h: jax.Array) -> Computed:
        """Returns the activation of `h` as a lazy `Computed` matrix, `(..., hidden)`."""
        return Computed(_forward(self.activation), (h,), h.shape[-1] // 2)

    def gradient(self, h: jax.Array, cotangent: jax.Array) -> Computed:
        """Returns the gradient for `h`, given the output's `cotangent`, as a lazy `Computed`."""
        return Computed(_backward(self.activation), (h, cotangent), h.shape[-1] // 2)


# These two are cached, because the functions that they return become part of jit's cache keys.
@functools.cache
def _forward(name: str) -> Callable[..., tuple[jax.Array, ...]]:
    """Returns the function from `(gate, value)` to the gated activation, in a tuple."""
    return lambda gate, value: (ACTIVATIONS[name](gate) * value,)


@functools.cache
def _backward(name: str) -> Callable[..., tuple[jax.Array, ...]]:
    """Returns the function from `(gate, value, cotangent)` to the gate's and value's gradients."""
    return lambda gate, value, d: (d * value * SLOPES[name](gate), d * ACTIVATIONS[name](gate))
