"""The FP8 matmul, which every layer and every recipe goes through. Start reading here.

An 8-bit float has little range: E4M3 ends at 448. So a matrix is *cast* before it is multiplied.
It is divided by a scale that brings its largest magnitude, its *amax*, to the top of that range,
and then rounded. The FP8 values are multiplied and summed in more bits, and the scales go back in:

    x_scale = amax(x) / 448
    x8      = round_to_fp8(x / x_scale)        and likewise for w
    x @ w   is about (x8 @ w8) * x_scale * w_scale

Training a linear layer takes three such products, of the input x, the kernel w and the output's
gradient dy:

    y  = x   w      contracts the input features
    dx = dy  w^T    contracts the output features
    dw = x^T dy     contracts the rows

Autodiff cannot find the last two: rounding has no useful derivative, and dy needs a cast of its
own. So all three are written out in one `custom_vjp`, as `_forward` and `_backward` below. The
backward pass keeps x and w in FP8. Weights, results and gradients stay in high precision.

A recipe's `Table` says how each product casts its operands. With one scale per tensor, each of x, w
and dy is cast once and serves two products. Finer scales are laid out by the contracted axis, so
each product casts its own copy from high precision. An `Operand` holds a matrix's two casts.

Finding an amax takes a pass over the tensor. *Delayed scaling* scales by the amaxes of earlier
steps, which a layer keeps in histories. But dy's amax exists only in the backward pass, from which
nothing gets out except cotangents. So all three amaxes leave as the cotangents of their histories,
and `fp8.grad` stores them. `scaling/max_dtype.py` merges those of several uses by max.

`layers/site.py` builds a `Matmul` for each call, and `dots.py` or `ragged.py` reshapes the operands
into matrices. The casts and the products themselves are the work of one of the `backends/`.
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
"""A `jax.checkpoint` policy that keeps only the amaxes. The two policies below keep them too.

Each is one number. To find it again, XLA would read its tensor again and repeat its all-reduce.
"""
_SAVED = "fp8_operand"
SAVE_FP8 = jax.checkpoint_policies.save_only_these_names(_SAVED, AMAX)
"""A `jax.checkpoint` policy that keeps each FP8 matmul's cast input, and recomputes the rest.

Pass it as `policy=fp8.SAVE_FP8` to `jax.checkpoint` or `nnx.remat`. It keeps the input's FP8 values
and scales, which the kernel's gradient reads, and the amaxes.
"""
_PRODUCT = "fp8_product"
SAVE_PRODUCTS = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.save_only_these_names(_PRODUCT, AMAX),
    jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
)
"""A `jax.checkpoint` policy that keeps the result of each layer's matmul, FP8 or plain."""
CAST_KERNEL = "fp8_kernel"
"""The `checkpoint_name` of a kernel that has been cast."""

# `autodiff/one_pass.py` counts these two markers, to find a matmul that has no backward pass.
CAST_UNCHECKED = transforms.identity_primitive("fp8_cast_unchecked")
"""Marks the forward pass of a matmul that may have missed its records."""
MISSES_REPORTED = transforms.identity_primitive("fp8_misses_reported")
"""Marks the backward pass of such a matmul, which alone can say whether it did."""

# The contracted axis of each product's two matrices.
_CONTRACTIONS = {"forward": (-1, -2), "input_grad": (-1, -1), "kernel_grad": KERNEL_GRAD}
_STATIC = {"static": True}


class Records(NamedTuple):
    """The `Record` of each of the three operands. One without is scaled from its own values."""

    input: Record | None = None
    kernel: Record | None = None
    grad: Record | None = None


class Request(NamedTuple):
    """The options of one matmul call that do not come from the recipe."""

    dtype: DTypeLike = jnp.float32
    """The dtype of the result."""
    kernel_grad: Literal["full", "narrow", "none"] = "full"
    """The precision of the kernel's gradient. "full" is the kernel's own dtype. "narrow" is rounded
    to the compute dtype, as a plain layer's is. With "none" it is not computed."""
    kernel_axes: tuple[str | None, ...] = ()
    """The names that `sharding.annotate` gave the kernel's axes, if any."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matmul:
    """An FP8 matmul: calling it gives `x @ w`, with a backward pass that is in FP8 too.

    It holds a recipe's table of casts, the back end that runs them, and what they read: the records
    and the seed. Either operand may be an array, an `Operand` from `cast`, or a `Quantized`, which
    is used as it is and gets no gradient.
    """

    table: Table = dataclasses.field(metadata=_STATIC)
    backend: Backend
    compute_dtype: DTypeLike = dataclasses.field(metadata=_STATIC)
    """The dtype of a product that the table leaves out of FP8."""
    records: Records = dataclasses.field(default_factory=Records)
    seed: jax.Array | None = None
    """The uint32 seed of stochastic rounding, if a cast needs one."""

    @property
    def can_miss(self) -> bool:
        """Whether an operand is cast by the checked rule, so that its record may fail to fit."""
        return any(record and record.rule == "checked" for record in self.records)

    def __call__(self, x: Matrix | Operand, w: Matrix | Operand, request: Request) -> jax.Array:
        """Multiplies `(..., rows, in)` by `(..., in, out)`, which gives `(..., rows, out)`."""
        return self._apply(x, w, request, None)[0]

    def gated(
        self, x: jax.Array, w: jax.Array, request: Request, gate: Gated, following: "Matmul"
    ) -> Operand:
        """Returns the gated activation of `x @ w`, cast as the input of the `following` matmul.

        `x @ w` is `(rows, 2 * hidden)`, and the result `(rows, hidden)`. The activation and its
        gradient are cast as they are computed, so neither is stored in high precision.
        """
        # The activated result only receives the gradient. Its values are cast from `y` instead.
        handle, y = self._apply(x, w, request, gate)
        y, handle = transforms.vary_alike((y, handle), following)
        return dataclasses.replace(following.cast(gate.output(y), "input"), handle=handle)

    def _operands(
        self, x: Matrix | Operand, w: Matrix | Operand, request: Request
    ) -> tuple[Operand, Operand]:
        """Casts `x` and `w`, unless they are already. A kernel without a gradient has no handle."""
        x, w = transforms.vary_alike((x, w), self)
        x = x if isinstance(x, Operand) else self.cast(x, "input")
        w = w if isinstance(w, Operand) else _gathered(self.cast(w, "kernel"), request.kernel_axes)
        return x, dataclasses.replace(w, handle=None) if request.kernel_grad == "none" else w

    def _apply(
        self, x: Matrix | Operand, w: Matrix | Operand, request: Request, gate: Gated | None
    ) -> tuple[jax.Array, ...]:
        """Casts the operands and runs `_three_products`, whose results it returns.

        The handles and the tracked histories go in as the arguments that get cotangents. The FP8
        values and everything else go in as constants.
        """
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
        """Casts a matrix as the operand `role`, for both products that it takes part in.

        The result serves any number of calls with the same table. Its handle is `x` itself, which
        receives the gradient. A `Quantized` or a `Computed` gets no handle.
        """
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
        if role == "input":  # The backward pass reads only the input's cast along the columns.
            operand = _named(operand, _SAVED, rows=False)
        elif role == "kernel":
            operand = _named(operand, CAST_KERNEL, rows=True)
        return operand if isinstance(x, Computed) else dataclasses.replace(operand, handle=x)

    def _adopt(self, q: Quantized, role: Role) -> Operand:
        """Makes an `Operand` of a matrix that is already in FP8, such as a compressed kernel.

        A product whose contracted axis suits the stored scales uses the values as they are. For
        the other product, they are dequantized and cast again.
        """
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
        if record is not None:  # Report the largest value that q could hold, to warm the history.
            tops = q.real_scale().reshape(*record.history.shape[:-1], -1)
            amax = tops.max(-1) * float(jnp.finfo(q.data.dtype).max)
        return Operand(
            q if rows_fit else again.along_rows, q if columns_fit else again.along_columns, amax
        )

    def product(self, name: str, a: Matrix, b: Matrix, dtype: DTypeLike) -> jax.Array:
        """Runs the product "forward", "input_grad" or "kernel_grad" on two matrices.

        Neither is passed transposed: `name` decides which axes are contracted. If both are cast,
        the product is in FP8, and otherwise in the compute dtype. The result has `dtype`.
        """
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
    """The inputs of `_three_products` that get no gradient: the matmul and its cast operands."""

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
    """Computes `y = x @ w` from the cast operands in `constants`, with a custom FP8 gradient.

    The values of `handles` and `histories` are not used. They are arguments so that they get
    cotangents: dx and dw, and the three amaxes. Returns `(y,)`, or with a gated activation
    `(activated, y)`. Only the first result has a gradient.
    """
    return _forward(static, handles, histories, constants)[0]


def _forward(
    static: _Static, handles: _PerOperand, histories: _PerOperand, constants: _Constants
) -> tuple[tuple[jax.Array, ...], tuple]:
    """Runs the forward product, and saves the casts of x and w that the backward products read."""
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
    """Casts dy, and runs the products for dx and dw.

    Returns those as the handles' cotangents, and the amaxes of x, w and dy as the histories'.
    """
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
    """Returns `y` and `dy` unchanged, but hides from XLA that `y` is the forward pass's.

    Otherwise XLA stores parts of the forward activation, to reuse them in its gradient. A barrier
    on `y` makes XLA copy it out of a scan's stack. So where it can, this multiplies `y` by a 1 from
    behind a barrier, which fuses into XLA's cast. It cannot fuse into a GPU kernel of ours.
    """
    if isinstance(backend, Xla) and not backend.device.kernels:
        one, dy = jax.lax.optimization_barrier((jnp.ones((), y.dtype), dy))
        return y * one, dy
    return jax.lax.optimization_barrier((y, dy))


def _named(x: Operand, name: str, *, rows: bool) -> Operand:
    """Returns `x` with a `checkpoint_name` on its FP8 arrays, so that a remat policy can keep them.

    It names the amax and the cast along the columns, and with `rows` the cast along the rows too.
    """

    def named(part: Any) -> Any:
        return jax.tree.map(lambda array: checkpoint_name(array, name), part)

    layouts = [x.along_columns, x.along_rows] if rows else [x.along_columns]
    once = {id(matrix): named(matrix) for matrix in layouts if isinstance(matrix, Quantized)}
    along_rows, along_columns = (once.get(id(m), m) for m in (x.along_rows, x.along_columns))
    return Operand(along_rows, along_columns, named(x.amax) if once else x.amax)


def _gathered(w: Operand, axes: tuple[str | None, ...]) -> Operand:
    """Gathers a cast kernel over the fsdp axis once, for both products that read it.

    On a mesh with an fsdp and a tensor axis, XLA would gather it for each product. On other meshes,
    or if the two products have different casts, `w` is returned as it is.
    """
    q = w.along_rows
    if not (isinstance(q, Quantized) and q is w.along_columns and len(axes) == q.data.ndim == 2):
        return w
    if splits("embed") == 1 or splits("mlp") == 1:
        return w
    data = constrain(q.data, *(None if name == "embed" else name for name in axes))
    both = dataclasses.replace(q, data=data)
    return dataclasses.replace(w, along_rows=both, along_columns=both)


def plain(x: Matrix, dtype: DTypeLike) -> jax.Array:
    """Returns a matrix's real values in `dtype`, and dequantizes it first if it has been cast."""
    return x.dequantize(dtype) if isinstance(x, Quantized) else x.astype(dtype)
