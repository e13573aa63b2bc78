"""The FP8 matmul, which every layer and every recipe goes through.

A linear map y = x w takes three products, and each gets FP8 operands:

    y  = x   w      contracts the input features
    dx = dy  w^T    contracts the output features
    dw = x^T dy     contracts the rows

With one scale per tensor, each of x, w and dy is cast once and serves two products. Finer
scales run along the contracted axis, so each product casts its own from high precision.

Delayed scaling needs dy's amax, which exists only in the backward pass. So all three amaxes
leave as the cotangents of their histories, where `max_dtype` merges those of several uses.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from nnx_fp8 import tiles
from nnx_fp8.errors import warn_once
from nnx_fp8.hardware import Hardware
from nnx_fp8.products import Contraction, product
from nnx_fp8.quantization import Quantized, Scheme, amax_of
from nnx_fp8.recipes import WHOLE_AXIS, Operand, Recipe
from nnx_fp8.scaling import max_dtype
from nnx_fp8.scaling.transforms import (
    first_order_only,
    observation,
    refuse_unchecked_shard_map,
    vary_alike,
)

_SAVED = "fp8_operand"
SAVE_FP8 = jax.checkpoint_policies.save_only_these_names(_SAVED)
"""A `jax.checkpoint` policy that keeps each matmul's FP8 input and recomputes the rest."""


class Histories(NamedTuple):
    """Amax histories to scale by. An operand that has none scales from its own values."""

    input: jax.Array | None = None
    kernel: jax.Array | None = None
    grad: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Plan:
    """Everything about a matmul that is fixed when it is traced."""

    recipe: Recipe
    hardware: Hardware
    dtype: DTypeLike
    missed_history: bool = False  # training with delayed scaling, but outside fp8.grad

    def matmul(
        self, x: jax.Array, w: jax.Array, histories: Histories, groups: jax.Array | None = None
    ) -> jax.Array:
        """(..., rows, in) x (..., in, out). With `groups`, `x[i]` meets `w[groups[i]]`."""
        refuse_unchecked_shard_map(histories.input)
        x, w = vary_alike((x, w), histories, groups)
        return _matmul((self, x.dtype, w.dtype), x, w, histories, groups)


_Static = tuple[Plan, DTypeLike, DTypeLike]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmul(static: _Static, *args: Any) -> jax.Array:
    return _forward(static, *args)[0]


def _forward(
    static: _Static, x: jax.Array, w: jax.Array, histories: Histories, groups: jax.Array | None
) -> tuple[jax.Array, Any]:
    plan = static[0]
    x, w = first_order_only((x, w))
    qx = cast_operand(plan, x, "input", histories.input, groups)
    qw = cast_operand(plan, w, "kernel", histories.kernel, groups)

    y = _multiply(plan, "forward", qx.along_rows, qw.along_columns, plan.dtype, groups)

    return y, (qx.along_columns, qw.along_rows, qx.amax, qw.amax, histories, groups)


def _backward(static: _Static, kept: Any, dy: jax.Array) -> tuple[Any, ...]:
    plan, x_dtype, w_dtype = static
    x, w, x_amax, w_amax, histories, groups = kept
    qdy = cast_operand(plan, first_order_only(dy), "grad", histories.grad, groups)

    dx = _multiply(plan, "input_grad", qdy.along_rows, w, x_dtype, groups)
    dw = _multiply(plan, "kernel_grad", x, qdy.along_columns, w_dtype, groups, kernels=w.data)

    if plan.missed_history:
        warn_once(
            "This gradient is accurate, but delayed scaling recorded no history, so it scaled "
            "each tensor from its own values, which is slower. Use fp8.grad or "
            "fp8.value_and_grad, with the model as an argument, or recipe='current'."
        )
    observed = (
        observation(amax, history) if amax is not None and max_dtype.is_tracked(history) else None
        for amax, history in zip((x_amax, w_amax, qdy.amax), histories, strict=True)
    )
    return dx, dw, Histories(*observed), None


_matmul.defvjp(_forward, _backward)


class Casts(NamedTuple):
    """An operand in FP8, for the product that sums along its rows and the one along its columns."""

    along_rows: Quantized
    along_columns: Quantized
    amax: jax.Array | None


def cast_operand(
    plan: Plan, x: jax.Array, operand: Operand, history: jax.Array | None, groups: jax.Array | None
) -> Casts:
    recipe, fmt = plan.recipe, plan.hardware.format(plan.recipe, operand)
    on_cpu = plan.hardware.platform == "cpu"
    scheme = Scheme(recipe, fmt, as_float32=on_cpu)
    tiled = groups is not None and operand != "kernel"

    def kept(arrays: Any) -> Any:
        name = functools.partial(checkpoint_name, name=_SAVED)
        return jax.tree.map(name, arrays) if operand == "input" else arrays

    # Without the barrier, XLA fuses the cast into the backward pass, and keeps x itself till then.
    def materialized(*casts: Quantized) -> list[Quantized]:
        data = [q.data for q in casts]
        data = data if on_cpu else lax.optimization_barrier(data)
        return [dataclasses.replace(q, data=d) for q, d in zip(casts, data, strict=True)]

    if recipe.block is None:
        # A CPU finds a tensor's amax up to three times faster by way of its rows'.
        peaks = amax_of(x, [-1]) if on_cpu else x
        amax = amax_of(peaks, None if groups is None or tiled else (1, 2))
        (q,), amax = kept((materialized(_per_tensor(scheme, x, amax, history)), amax))
        return Casts(q, q, amax)

    if groups is not None and tiled and recipe.block == WHOLE_AXIS:
        # A column runs through all the tiles of its group.
        columns = scheme.by_amax(x, tiles.group_max(amax_of(x, [-2]), groups))
    else:
        columns = scheme.along_axis(x, -2, operand)
    square = operand == "kernel" and recipe.square_kernel_blocks
    rows, columns = materialized(columns if square else scheme.along_axis(x, -1, operand), columns)
    return Casts(rows, kept(columns), None)


def _per_tensor(
    scheme: Scheme, x: jax.Array, amax: jax.Array, history: jax.Array | None
) -> Quantized:
    if history is None:
        return scheme.by_amax(x, amax)
    recorded = max_dtype.unwrap(history).max(-1).reshape(amax.shape)
    if not max_dtype.is_warm(history):
        # A first step at scale 1 would flush its gradients to zero.
        recorded = jnp.where(recorded > 0, recorded, amax)
    q = scheme.by_amax(x, recorded)
    # Only the scale waits for this amax, not the cast. A false `assume_warm` shows here too.
    usable = jnp.isfinite(amax) & ((recorded > 0) | (amax == 0))
    return Quantized(q.data, jnp.where(usable, q.scale, jnp.nan))


_CONTRACTIONS: dict[str, Contraction] = {
    "forward": (-1, -2),
    "input_grad": (-1, -1),
    "kernel_grad": (-2, -2),
}


def _multiply(
    plan: Plan,
    name: str,
    a: Quantized,
    b: Quantized,
    dtype: DTypeLike,
    groups: jax.Array | None,
    kernels: jax.Array | None = None,
) -> jax.Array:
    multiply = functools.partial(
        product,
        contract=_CONTRACTIONS[name],
        dtype=dtype,
        fast=getattr(plan.recipe, f"fast_{name}"),
        native=plan.hardware.runs_natively(plan.recipe),
    )
    with jax.named_scope(f"fp8_{name}"):
        if groups is None:
            return multiply(a, b)
        if kernels is None:
            return tiles.times_kernels(multiply, a, b, groups)
        multiply = functools.partial(multiply, dtype=jnp.float32)
        return tiles.sum_by_group(multiply, a, b, groups, kernels).astype(dtype)
