"""Compares a device's own FP8 arithmetic with the CPU's emulation, which the test suite verifies.

The benchmark checks each recipe in this way before it times a GPU.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from nnx_fp8.autodiff import gradients
from nnx_fp8.layers.linear import Fp8Linear
from nnx_fp8.numerics import hardware
from nnx_fp8.numerics.comparing import decibels
from nnx_fp8.recipes import RecipeLike, resolve

# FP8 rounding is 25 to 29 dB below the signal, so a path that skips or misplaces a cast scores
# under 30. Fast accumulation and bfloat16 results leave more than 40.
MIN_AGREEMENT_DB = 36.0


def keep_the_cpu() -> None:
    """Adds the CPU to a `JAX_PLATFORMS` that lacks it, since `agreement` needs it as the reference.

    Call this before JAX first uses a device.
    """
    platforms = jax.config.jax_platforms
    if platforms and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")


def agreement(
    recipe: RecipeLike,
    shape: tuple[int, int, int],
    dtype: DTypeLike,
    device: jax.Device,
    mean: float = 0.0,
) -> float:
    """Returns how well an `Fp8Linear` on `device` agrees with one on the CPU, in decibels.

    That is the lowest signal-to-noise ratio among the output and the two gradients, on random data.
    `shape` is `(rows, inputs, outputs)`. `mean` shifts the input and the output's gradient, in
    standard deviations. Their products then pile up over the rows, which shows whether the kernel's
    gradient is accumulated in full.
    """
    resolved = resolve(recipe)
    assert resolved is not None
    with jax.default_device(device):  # The CPU has to round to this device's formats.
        forward, grad = (hardware.current().adapt(resolved.cast(r)) for r in ("input", "grad"))
    recipe = dataclasses.replace(resolved, forward_format=forward.format, grad_format=grad.format)
    rows, inputs, outputs = shape
    rng = np.random.default_rng(0)
    x, kernel, dy = (
        (scale * rng.normal(centre, size=size)).astype(np.float32)
        for scale, centre, size in [
            (30, mean, (rows, inputs)),
            (0.02, 0, shape[1:]),
            (1e-4, mean, (rows, outputs)),
        ]
    )

    def loss(layer: Fp8Linear, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        y = layer(x)
        return jnp.sum(y.astype(jnp.float32) * dy), y

    def products(device: jax.Device) -> tuple[jax.Array, ...]:
        with jax.default_device(device):
            layer = Fp8Linear(inputs, outputs, recipe=recipe, dtype=dtype, rngs=nnx.Rngs(0))
            layer.kernel[...] = kernel
            step = nnx.jit(gradients.grad(loss, argnums=(0, 1), has_aux=True))
            step(layer, 1.5 * x)  # so that delayed scaling has a history to scale by
            (grads, dx), y = step(layer, x)
        return y, dx, grads["kernel"][...]

    return decibels(products(device), products(jax.devices("cpu")[0]))
