"""Runs the cast kernel, and turns what it writes into the `Operand` that the matmul takes.

`backend.py` calls `per_tensor` or `per_block`, which launch `cast_kernel.py` on each device's
shard. A transposed copy is handed on as a view with the matrix's own shape. The product that reads
it transposes that view back, and XLA cancels the two.
"""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp

from nnx_fp8.backends import partitioning
from nnx_fp8.backends.base import FindAmax
from nnx_fp8.backends.hopper import cast_kernel, shares
from nnx_fp8.backends.hopper.cast_kernel import Scaling
from nnx_fp8.backends.hopper.memory import BLOCK
from nnx_fp8.numerics.formats import FORMATS, Format, nan_unless
from nnx_fp8.numerics.quantization import Computed, Operand, Quantized, scale_for
from nnx_fp8.recipes import Cast
from nnx_fp8.scaling.records import Record

# Whether to write the matrix as it is, and whether to write it transposed.
Layouts = tuple[bool, bool]

# The axes of each result, for `partitioning.Axes`: s is the stack, m the rows and n the columns.
_AXES = {"data": "smn", "data_t": "snm", "scale": "sNM", "scale_t": "sMN", "peaks": "sMN"}


def as_computed(x: jax.Array | Computed) -> Computed:
    """Returns `x` as a `Computed`. An array is wrapped with the identity function."""
    return x if isinstance(x, Computed) else Computed(_identity, (x,), x.shape[-1])


def scaling_of(cast: Cast) -> Scaling | None:
    """Returns the cast kernel's mode for this cast, or None if the cast kernel cannot do it."""
    # Every field that the cast kernel does not read must have its default.
    served = Cast(cast.format, cast.block, history_len=cast.history_len, margin=cast.margin)
    if cast != served or cast.format not in ("e4m3", "e5m2"):
        return None
    by_block: dict[tuple[int, int], Scaling] = {(1, BLOCK): "vector", (BLOCK, BLOCK): "square"}
    return "tensor" if cast.per_tensor else None if cast.margin else by_block.get(cast.block)


def per_tensor(
    x: Computed, cast: Cast, layouts: Layouts, record: Record | None, find_amax: FindAmax
) -> Operand:
    """Casts `x` with one scale for the tensor, by the cast kernel, in the wanted `layouts`.

    With a one-pass record, that launch also finds the amax. Otherwise XLA finds it first.
    """
    fmt = FORMATS[cast.format]
    if record is not None and record.one_pass:
        like = jax.eval_shape(lambda x: find_amax(x.value(), None), x)
        amax = jnp.zeros(like.shape, like.dtype)
    else:
        amax = functools.reduce(jnp.maximum, (find_amax(run, None) for run in x.runs()))
    scaled_by = amax if record is None else record.amax_to_scale_by(amax, cast.margin)
    scale, reciprocal = scale_for(scaled_by, fmt, cast.rounding, cast.margin)

    out = _launch(x, reciprocal.reshape(-1), fmt, "tensor", layouts)

    scale = nan_unless(jnp.isfinite(scaled_by), scale)
    if record is not None:
        amax = find_amax(out["peaks"], None) if record.one_pass else amax
        scale = record.checked(scale, amax)
    return _operand(
        Quantized(out["data"], scale) if layouts[0] else None,
        Quantized(out["data_t"].mT, scale) if layouts[1] else None,
        amax,
    )


def per_block(x: Computed, cast: Cast, layouts: Layouts) -> Operand:
    """Casts `x` in 1x128 or 128x128 scale blocks, by the cast kernel, in the wanted `layouts`."""
    scaling = scaling_of(cast)
    assert scaling is not None
    out = _launch(x, None, FORMATS[cast.format], scaling, layouts)
    stack, (across, along) = (1,) * (x.arrays[0].ndim - 2), cast.block
    rows = columns = None
    if layouts[0]:
        rows = Quantized(out["data"], out["scale"].mT, (*stack, across, along))
    if layouts[1]:
        columns = Quantized(out["data_t"].mT, out["scale_t"], (*stack, along, across))
    return _operand(rows, columns, None)


def _identity(x: jax.Array) -> tuple[jax.Array]:
    return (x,)


def _operand(rows: Quantized | None, columns: Quantized | None, amax: jax.Array | None) -> Operand:
    """Builds an `Operand` from the two layouts. If only one was written, it stands for both."""
    first, second = rows or columns, columns or rows
    assert first is not None and second is not None
    return Operand(first, second, amax)


def _launch(
    x: Computed, reciprocal: jax.Array | None, fmt: Format, scaling: Scaling, layouts: Layouts
) -> dict[str, jax.Array]:
    """Runs the cast kernel on each device's shard of `x`, and returns its results by name.

    They are those of `fused_cast`, but have a leading axis only if `x` is a stack of matrices.
    """
    leading, m = x.arrays[0].shape[:-2], x.arrays[0].shape[-2]
    x = jax.tree.map(lambda array: array.reshape(-1, *array.shape[-2:]), x)
    widths = [array.shape[2] for array in (*x.arrays, jax.eval_shape(Computed.value, x))]
    # A device's share of the columns has to come from every run. So where the mesh can cut
    # columns, runs travel as arrays of their own, although that costs a copy.
    apart = max(widths) > x.width and shares.mesh_sizes(x.arrays[0])[1] > 1
    if apart:
        cut = (jnp.split(array, array.shape[2] // x.width, axis=2) for array in x.arrays)
        x = dataclasses.replace(x, arrays=tuple(itertools.chain(*cut)))
    pieces = widths[-1] // x.width if apart else 1
    columns_can_be_cut = apart or max(widths) == x.width

    names = list(cast_kernel.result_types((1, BLOCK, BLOCK), fmt, scaling, layouts))
    count, function, width = len(x.arrays), x.function, x.width

    def kernel(*operands: jax.Array) -> list[jax.Array]:
        own = Computed(function, operands[:count], min(width, operands[0].shape[2]))
        options = {"fmt": fmt, "scaling": scaling, "layouts": layouts}
        out = cast_kernel.fused_cast(own, *operands[count:], **options)  # type: ignore[arg-type]
        return [part for name in names for part in jnp.split(out[name], pieces, _columns(name))]

    def letters(text: str) -> str:
        return text if columns_can_be_cut else text.replace("n", ".").replace("N", ".")

    given = [] if reciprocal is None else [reciprocal]
    columns = {"n": width // BLOCK} if columns_can_be_cut else {}
    axes = partitioning.Axes(
        [letters("smn")] * count + ["s" if len(array) > 1 else "." for array in given],
        [letters(_AXES[name]) for name in names for _ in range(pieces)],
        {"s": len(x.arrays[0]), "m": m // BLOCK} | columns,
        spread="s",
    )
    parts = iter(partitioning.partitioned(kernel, axes, *x.arrays, *given))
    out = {n: jnp.concatenate([next(parts) for _ in range(pieces)], _columns(n)) for n in names}
    return {name: array.reshape(*leading, *array.shape[1:]) for name, array in out.items()}


def _columns(name: str) -> int:
    """Returns which axis of the cast kernel's result `name` runs along the matrix's columns."""
    return _AXES[name].lower().index("n")
