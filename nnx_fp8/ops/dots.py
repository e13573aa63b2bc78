"""General contractions, brought into the one shape that `matmul` takes."""

import functools
import math
from typing import Any

import jax
from jax import lax

from nnx_fp8.numerics.activations import Gated
from nnx_fp8.numerics.stored import StoredKernel
from nnx_fp8.ops.matmul import Matmul
from nnx_fp8.scaling.transforms import sharded_like

Kernel = jax.Array | StoredKernel
Axes = tuple[int, ...]
Dimensions = tuple[tuple[Axes, Axes], tuple[Axes, Axes]]


# Jitted, so that an eager call is one cached program instead of dozens of small ones.
@functools.partial(jax.jit, static_argnames=("dimensions", "out_sharding"))
def dot_general(
    x: jax.Array,
    w: Kernel,
    matmul: Matmul,
    *,
    dimensions: Dimensions,
    out_sharding: Any = None,
) -> jax.Array:
    """`lax.dot_general(x, w, dimensions)` in FP8."""
    (x_contracted, w_contracted), (x_batch, w_batch) = dimensions

    def plain(x: jax.Array, w: Kernel, _: Matmul) -> jax.Array:
        return lax.dot_general(x, w.astype(x.dtype), dimensions, out_sharding=out_sharding)

    def fp8(x: jax.Array, w: Kernel, matmul: Matmul) -> jax.Array:
        x_free, w_free = _rest(x, x_batch + x_contracted), _rest(w, w_batch + w_contracted)
        y = matmul(
            as_matrices(x, x_batch, x_free, x_contracted),
            w.matrices()
            if isinstance(w, StoredKernel)
            else as_matrices(w, w_batch, w_contracted, w_free),
        )
        return y.reshape(_sizes(x, x_batch + x_free) + _sizes(w, w_free))

    jax.eval_shape(plain, x, w, matmul)  # for its errors: a reshape could hide a mismatch
    return sharded_like(plain, fp8, x, w, matmul)


@functools.partial(jax.jit, static_argnames=("gate", "scopes"))
def gated_mlp(
    x: jax.Array,
    kernels: tuple[jax.Array, jax.Array],
    matmuls: tuple[Matmul, Matmul],
    *,
    gate: Gated,
    scopes: tuple[str, str],
) -> jax.Array:
    """`gate(x @ kernels[0]) @ kernels[1]` in FP8, with each product in its own named scope."""
    up, down = matmuls
    with jax.named_scope(scopes[0]):
        hidden = up.gated(x.reshape(-1, x.shape[-1]), kernels[0], gate, down)
    with jax.named_scope(scopes[1]):
        return down(hidden, kernels[1]).reshape(*x.shape[:-1], kernels[1].shape[-1])


def fast_dot_general(
    lhs: jax.Array,
    rhs: jax.Array,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: Any = None,
    *,
    out_sharding: Any = None,
) -> jax.Array:
    """`lax.dot_general` that accumulates fast in the primal and fully in every derivative.

    It quantizes nothing, and works under `jax.jvp` as well as `jax.grad`. A `precision`
    replaces the fast one of the primal.
    """
    dot = functools.partial(
        lax.dot_general,
        dimension_numbers=dimension_numbers,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )

    @jax.custom_jvp
    def fast(a: jax.Array, b: jax.Array) -> jax.Array:
        return dot(a, b, precision=precision or lax.Precision.DEFAULT)

    fast.defjvps(
        lambda da, _, a, b: dot(da, b, precision=lax.Precision.HIGHEST),
        lambda db, _, a, b: dot(a, db, precision=lax.Precision.HIGHEST),
    )
    return fast(lhs, rhs)


def _rest(x: Kernel, axes: Axes) -> Axes:
    return tuple(axis for axis in range(x.ndim) if axis not in axes)


def _sizes(x: Kernel, axes: Axes) -> Axes:
    return tuple(x.shape[axis] for axis in axes)


def as_matrices(x: jax.Array, batch: Axes, rows: Axes, columns: Axes) -> jax.Array:
    shape = (*_sizes(x, batch), math.prod(_sizes(x, rows)), math.prod(_sizes(x, columns)))
    return x.transpose(batch + rows + columns).reshape(shape)
