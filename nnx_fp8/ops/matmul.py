"""The FP8 matmul, which every layer and every recipe goes through.

A linear map y = x w takes three products, and a recipe's table says how each casts its operands:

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
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from nnx_fp8.backends.base import AMAX, KERNEL_GRAD, Backend
from nnx_fp8.backends.xla import Xla
from nnx_fp8.errors import UserError
from nnx_fp8.numerics.activations import Gated
from nnx_fp8.numerics.formats import FORMATS
from nnx_fp8.numerics.quantization import Computed, Matrix, Operand, Quantized
from nnx_fp8.recipes import Role, Table
from nnx_fp8.scaling import max_dtype, transforms
from nnx_fp8.scaling.records import Record
from nnx_fp8.sharding import constrain, splits

SAVE_AMAXES = jax.checkpoint_policies.save_only_these_names(AMAX)
"""A `jax.checkpoint` policy that keeps only the amaxes, as the next two do as well.

Each is one number, and finding it again would take a pass over its tensor and an all-reduce.
"""
_SAVED = "fp8_operand"
SAVE_FP8 = jax.checkpoint_policies.save_only_these_names(_SAVED, AMAX)
"""A `jax.checkpoint` policy that keeps each matmul's FP8 input and recomputes the rest."""
_PRODUCT = "fp8_product"
SAVE_PRODUCTS = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.save_only_these_names(_PRODUCT, AMAX),
    jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
)
"""A `jax.checkpoint` policy that keeps the result of each layer's matmul, FP8 or plain."""
CAST_KERNEL = "fp8_kernel"
"""The `checkpoint_name` of a kernel that has been cast."""

CAST_UNCHECKED = transforms.identity_primitive("fp8_cast_unchecked")
"""Marks the forward pass of a matmul that may have missed its records."""
MISSES_REPORTED = transforms.identity_primitive("fp8_misses_reported")
"""Marks the backward pass of such a matmul, which alone can say whether it did."""

_CONTRACTIONS = {"forward": (-1, -2), "input_grad": (-1, -1), "kernel_grad": KERNEL_GRAD}
_STATIC = {"static": True}


class Records(NamedTuple):
    """What each operand may be scaled by. One that has no record scales from its own values."""

    input: Record | None = None
    kernel: Record | None = None
    grad: Record | None = None


class Request(NamedTuple):
    """What a caller wants of one call, whatever the recipe."""

    dtype: DTypeLike = jnp.float32
    """The dtype of the result."""
    kernel_grad: Literal["full", "narrow", "none"] = "full"
    """A narrow gradient is rounded to the compute dtype, as a plain layer's is."""
    kernel_axes: tuple[str | None, ...] = ()
    """The names that `sharding.annotate` gave the kernel's axes, if any."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matmul:
    """A table of casts, and a back end to run it. Calling it gives `x @ w`, with its gradients.

    Either operand may be an array, an `Operand` from `cast`, or a `Quantized`, which is used as it
    is and gets no gradient.
    """

    table: Table = dataclasses.field(metadata=_STATIC)
    backend: Backend
    compute_dtype: DTypeLike = dataclasses.field(metadata=_STATIC)
    """The dtype of a product that the table leaves out of FP8."""
    records: Records = dataclasses.field(default_factory=Records)
    seed: jax.Array | None = None
    """For stochastic rounding."""

    @property
    def can_miss(self) -> bool:
        return any(record and record.rule == "checked" for record in self.records)

    def __call__(self, x: Matrix | Operand, w: Matrix | Operand, request: Request) -> jax.Array:
        """(..., rows, in) x (..., in, out) gives (..., rows, out)."""
        return self._apply(x, w, request, None)[0]

    def gated(
        self, x: jax.Array, w: jax.Array, request: Request, gate: Gated, following: "Matmul"
    ) -> Operand:
        """The gated activation of `x @ w`, cast as the input of the `following` matmul.

        Both the activation and its gradient are cast as they are made, and so are never stored.
        """
        handle, y = self._apply(x, w, request, gate)
        y, handle = transforms.vary_alike((y, handle), following)
        return dataclasses.replace(following.cast(gate.output(y), "input"), handle=handle)

    def _operands(
        self, x: Matrix | Operand, w: Matrix | Operand, request: Request
    ) -> tuple[Operand, Operand]:
        x, w = transforms.vary_alike((x, w), self)
        x = x if isinstance(x, Operand) else self.cast(x, "input")
        w = w if isinstance(w, Operand) else _gathered(self.cast(w, "kernel"), request.kernel_axes)
        return x, dataclasses.replace(w, handle=None) if request.kernel_grad == "none" else w

    def _apply(
        self, x: Matrix | Operand, w: Matrix | Operand, request: Request, gate: Gated | None
    ) -> tuple[jax.Array, ...]:
        histories = [record.history if record else None for record in self.records]
        transforms.refuse_unchecked_shard_map(histories)
        x, w = self._operands(x, w, request)

        tracked = [history if max_dtype.is_tracked(history) else None for history in histories]
        records = Records(*(record and record.detached() for record in self.records))
        constants = _Constants(
            dataclasses.replace(self, records=records),
            dataclasses.replace(x, handle=None),
            dataclasses.replace(w, handle=None),
        )
        handles = x.handle, w.handle
        x_dtype, w_dtype = (None if handle is None else handle.dtype for handle in handles)
        return _three_products((x_dtype, w_dtype, request, gate), handles, tracked, constants)

    def cast(self, x: Matrix | Computed, role: Role) -> Operand:
        """Casts a matrix once, for any number of calls with the same table."""
        if isinstance(x, Quantized):
            return self._adopt(jax.lax.stop_gradient(x), role)
        values = jax.lax.stop_gradient(x)  # The custom gradient carries the derivative instead.
        record, casts = getattr(self.records, role), self.table.casts(role)
        values = jax.tree.map(record.marked, values) if record else values
        record = record and record.detached()
        operand = self.backend.cast(values, role, casts, record, seed=self.seed)
        if record and operand.amax is not None:
            margin = next(cast.margin for cast in casts if cast and cast.per_tensor)
            operand = dataclasses.replace(operand, amax=record.reported(operand.amax, margin))
        if role == "input":  # The backward pass needs only one of its layouts.
            operand = _named(operand, _SAVED, rows=False)
        elif role == "kernel":
            operand = _named(operand, CAST_KERNEL, rows=True)
        return operand if isinstance(x, Computed) else dataclasses.replace(operand, handle=x)

    def _adopt(self, q: Quantized, role: Role) -> Operand:
        """Uses stored values wherever their scales allow, and casts them again for the rest."""
        formats = [fmt.dtype for fmt in FORMATS.values()]
        if q.data.dtype not in formats or not q.can_contract(-1 if role == "input" else -2):
            raise UserError(
                f"The {role} must hold FP8 values, scaled for the axis that the product sums over. "
                f"Use quantize(x, recipe, axis={-1 if role == 'input' else -2}, operand={role!r})."
            )
        if q.scale.ndim:
            q = dataclasses.replace(q, scale=jax.lax.broadcast_to_rank(q.scale, q.data.ndim))
        rows, columns = self.table.casts(role)
        rows_fit = rows and not rows.hadamard and q.can_contract(-1)
        columns_fit = columns and not columns.hadamard and q.can_contract(-2)
        missing = (None if rows_fit else rows, None if columns_fit else columns)
        again = self.backend.cast(q.dequantize(), role, missing, None, seed=self.seed)
        record, amax = getattr(self.records, role), None
        if record is not None:  # The history stays warm, with the largest value that q could hold.
            tops = q.real_scale().reshape(*record.history.shape[:-1], -1)
            amax = tops.max(-1) * float(jnp.finfo(q.data.dtype).max)
        return Operand(
            q if rows_fit else again.along_rows, q if columns_fit else again.along_columns, amax
        )

    def product(self, name: str, a: Matrix, b: Matrix, dtype: DTypeLike) -> jax.Array:
        """One of the table's three products, by its name there."""
        contract, fast = _CONTRACTIONS[name], getattr(self.table, name).fast
        if isinstance(a, Quantized) and isinstance(b, Quantized):
            with jax.named_scope(f"fp8_{name}"):
                return self.backend.product(a, b, contract, fast, dtype).astype(dtype)
        a, b = (plain(matrix, self.compute_dtype) for matrix in (a, b))
        # A plain layer rounds its gradients to the compute dtype, and so does this.
        rounded_to = dtype if name == "forward" else self.compute_dtype
        with jax.named_scope(f"plain_{name}"):
            out = self.backend.product(a, b, contract, fast, rounded_to).astype(dtype)
        if rounded_to == jnp.bfloat16 and out.dtype != jnp.bfloat16:
            # XLA may otherwise skip a rounding that is followed by a widening.
            return jax.lax.reduce_precision(out, exponent_bits=8, mantissa_bits=7)
        return out


class _Constants(NamedTuple):
    """What the products read. Gradients go to the handles and the histories instead."""

    matmul: Matmul
    x: Operand
    w: Operand


_PerOperand = Sequence[jax.Array | None]
# The dtypes of the two handles, the request, and the activation that follows the product, if any.
_Static = tuple[DTypeLike | None, DTypeLike | None, Request, Gated | None]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _three_products(
    static: _Static, handles: _PerOperand, histories: _PerOperand, constants: _Constants
) -> tuple[jax.Array, ...]:
    """Returns `(y,)`, or with an activation `(activated, y)`. Only the first has a gradient."""
    return _forward(static, handles, histories, constants)[0]


def _forward(
    static: _Static, handles: _PerOperand, histories: _PerOperand, constants: _Constants
) -> tuple[tuple[jax.Array, ...], tuple]:
    *_, request, gate = static
    matmul, x, w = constants

    y = matmul.product("forward", x.along_rows, w.along_columns, request.dtype)
    y = transforms.first_order_only(y, handles)
    y = checkpoint_name(CAST_UNCHECKED.bind(y) if matmul.can_miss else y, _PRODUCT)

    saved = matmul, x.along_columns, w.along_rows, x.amax, w.amax, histories
    if gate is None:
        return (y,), (*saved, None)
    return (gate.output(y).value().astype(y.dtype), y), (*saved, y)


def _backward(static: _Static, saved: tuple, cotangents: tuple[jax.Array, ...]) -> tuple:
    x_dtype, w_dtype, request, gate = static
    matmul, x, w, x_amax, w_amax, histories, y = saved
    cotangent = transforms.first_order_only(cotangents[0])
    made = gate.gradient(*_disguised(y, cotangent, matmul.backend)) if gate else cotangent
    dy = matmul.cast(made, "grad")

    dx = None if x_dtype is None else matmul.product("input_grad", dy.along_rows, w, x_dtype)
    dw = None
    if w_dtype is not None:
        narrow = request.kernel_grad == "narrow" and isinstance(x, Quantized)
        dtype = matmul.compute_dtype if narrow else w_dtype
        dw = matmul.product("kernel_grad", x, dy.along_columns, dtype).astype(w_dtype)

    amaxes, structure = jax.tree.flatten((x_amax, w_amax, dy.amax))
    if matmul.can_miss and amaxes:
        amaxes[-1] = MISSES_REPORTED.bind(amaxes[-1])
    observed = [
        None if amax is None or history is None else transforms.observation(amax, history)
        for amax, history in zip(jax.tree.unflatten(structure, amaxes), histories, strict=True)
    ]
    return (dx, dw), observed, None


_three_products.defvjp(_forward, _backward)


def _disguised(y: jax.Array, dy: jax.Array, backend: Backend) -> tuple[jax.Array, jax.Array]:
    """Hides that `y` is the forward pass's, or XLA would store parts of its activation for reuse.

    A barrier makes XLA copy `y` out of a loop's stack, while a hidden factor of 1 fuses into the
    cast. It cannot fuse into a kernel of ours.
    """
    if isinstance(backend, Xla) and not backend.device.kernels:
        one, dy = jax.lax.optimization_barrier((jnp.ones((), y.dtype), dy))
        return y * one, dy
    return jax.lax.optimization_barrier((y, dy))


def _named(x: Operand, name: str, *, rows: bool) -> Operand:
    """Gives the FP8 arrays a `checkpoint_name`: those along the columns, and perhaps the rows."""

    def named(part: Any) -> Any:
        return jax.tree.map(lambda array: checkpoint_name(array, name), part)

    layouts = [x.along_columns, x.along_rows] if rows else [x.along_columns]
    once = {id(matrix): named(matrix) for matrix in layouts if isinstance(matrix, Quantized)}
    along_rows, along_columns = (once.get(id(m), m) for m in (x.along_rows, x.along_columns))
    return Operand(along_rows, along_columns, named(x.amax) if once else x.amax)


def _gathered(w: Operand, axes: tuple[str | None, ...]) -> Operand:
    """On a mesh with an fsdp and a tensor axis, XLA would gather the kernel for each product."""
    q = w.along_rows
    if not (isinstance(q, Quantized) and q is w.along_columns and len(axes) == q.data.ndim == 2):
        return w
    if splits("embed") == 1 or splits("mlp") == 1:
        return w
    data = constrain(q.data, *(None if name == "embed" else name for name in axes))
    both = dataclasses.replace(q, data=data)
    return dataclasses.replace(w, along_rows=both, along_columns=both)


def plain(x: Matrix, dtype: DTypeLike) -> jax.Array:
    """The real values of a matrix, cast or not."""
    return x.dequantize(dtype) if isinstance(x, Quantized) else x.astype(dtype)
