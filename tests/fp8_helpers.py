"""Small things that the tests of the FP8 core share."""

import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import nnx

import nnx_fp8 as fp8

NEAREST = fp8.NVFP4Scaling(stochastic_rounding=False)
RECIPES = [*oracle.RECIPES, NEAREST]


def named(value):
    """A test's id for a recipe object."""
    return value.name if isinstance(value, fp8.Recipe) else None


every_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=named)
eager_and_jitted = pytest.mark.parametrize("jit", [lambda f: f, nnx.jit], ids=["eager", "jit"])


def linear(kernel, recipe="delayed", use_bias=False, **options):
    return fp8.Fp8Linear(
        *kernel.shape,
        recipe=recipe,
        use_bias=use_bias,
        kernel_init=lambda key, shape, dtype: jnp.asarray(kernel, dtype),
        rngs=nnx.Rngs(0),
        **options,
    )


def products(layer, x, dy, *extra, jit=nnx.jit, **options):
    """One training step's output, input gradient and kernel gradient."""

    def loss(layer, x):
        y = layer(x, *extra)
        return (y * dy.astype(y.dtype)).sum(), y

    step = fp8.grad(loss, argnums=(0, 1), has_aux=True, **options)
    (grads, dx), y = jit(step)(layer, x)
    return y, dx, grads["kernel"][...]


def entries(meta):
    """The recorded amaxes, newest first."""
    history = np.asarray(meta.amax_history)
    return history[history != 0].tolist()


def histories(model):
    return {
        path: np.asarray(m[...]).tolist()
        for path, m in nnx.to_flat_state(nnx.state(model, fp8.Fp8Meta))
    }
