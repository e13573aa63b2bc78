"""General contractions in FP8: their operands are reshaped to the matrices that `Matmul` takes.

Layers call `dot_general` and `gated_mlp`, and `matmul.py` does the arithmetic. `fast_dot_general`
is a public helper that quantizes nothing.
"""

import functools
from typing import Any

import jax
from jax import lax

from nnx_fp8.numerics.activations import Gated
from nnx_fp8.numerics.stored import KernelAxes, StoredKernel
from nnx_fp8.ops.matmul import Matmul, Request
from nnx_fp8.scaling.transforms import sharded_like

Kernel = jax.Array | StoredKernel
Axes = tuple[int, ...]
Dimensions = tuple[tuple[Axes, Axes], tuple[Axes, Axes]]


# Jitted, so that an eager call is one cached program instead of dozens of small ones.
@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def dot_general(
    x: jax.Array, w: Kernel, matmul: Matmul, request: Request, dims: Dimensions, out_sharding: Any
) -> jax.Array:
    """Computes `lax.dot_general(x, w, dims)` by `matmul`, with the same shape and sharding."""

    def plain(x: jax.Array, w: Kernel, _: Matmul) -> jax.Array:
        return lax.dot_general(x, w.astype(x.dtype), dims, out_sharding=out_sharding)

    def fp8(x: jax.Array, w: Kernel, matmul: Matmul) -> jax.Array:
        rows, axes = input_matrices(x, dims), KernelAxes.in_dot(w.ndim, dims)
        kernels = w.matrices() if isinstance(w, StoredKernel) else axes.to_matrices(w)
        return matmul(rows, kernels, request).reshape(shape)

    shape = jax.eval_shape(plain, x, w, matmul).shape  # This also finds axes that do not match.
    return sharded_like(plain, fp8, x, w, matmul)


def input_matrices(x: jax.Array, dims: Dimensions) -> jax.Array:
    """Transposes and reshapes the left operand of a `dot_general` to `(*batch, rows, summed)`."""
    (summed, _), (batch, _) = dims
    axes = KernelAxes.of(x.ndim, summed, batch)
    return KernelAxes(axes.batch, axes.free, axes.summed).to_matrices(x)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def gated_mlp(
    x: jax.Array,
    kernels: tuple[jax.Array, jax.Array],
    matmuls: tuple[Matmul, Matmul],
    requests: tuple[Request, Request],
    scopes: tuple[str, str],
    gate: Gated,
) -> jax.Array:
    """Computes `gate(x @ kernels[0]) @ kernels[1]` in FP8, each product in its own named scope.

    `x` is `(..., width)`, and the kernels are `(width, 2 * hidden)` and `(hidden, out)`.
    """
    up, down = matmuls
    with jax.named_scope(scopes[0]):
        hidden = up.gated(x.reshape(-1, x.shape[-1]), kernels[0], requests[0], gate, down)
    with jax.named_scope(scopes[1]):
        return down(hidden, kernels[1], requests[1]).reshape(*x.shape[:-1], kernels[1].shape[-1])


def fast_dot_general(
    lhs: jax.Array,
    rhs: jax.Array,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: Any = None,
    *,
    out_sharding: Any = None,
) -> jax.Array:
    """Computes `lax.dot_general` with fast accumulation, but its derivatives with full.

    It quantizes nothing, so pass it operands that you have cast yourself. The product runs at
    `Precision.DEFAULT`, and those of its derivatives at `Precision.HIGHEST`. It works under
    `jax.jvp` as well as `jax.grad`.

    Args:
        lhs: The left operand.
        rhs: The right operand.
        dimension_numbers: `((lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch))`.
        precision: Replaces `Precision.DEFAULT` in the product. The derivatives do not use it.
        preferred_element_type: The dtype of the result, as for `lax.dot_general`.
        out_sharding: The sharding of the result on an explicit mesh, as for `lax.dot_general`.

    Returns:
        The product. Its axes are the batch axes, then the free ones of `lhs`, then those of `rhs`.

    Examples:
        >>> a, b = jnp.ones((2, 8)), jnp.ones((8, 1))
        >>> fp8.fast_dot_general(a, b, (((1,), (0,)), ((), ()))).tolist()
        [[8.0], [8.0]]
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
