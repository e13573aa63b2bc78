"""From an array to FP8 values and their scales, at any granularity."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from nnx_fp8.errors import UserError
from nnx_fp8.numerics import hardware, nvfp4
from nnx_fp8.numerics.formats import EXPONENT_BIAS, FORMATS, Format, nan_unless, power_of_two
from nnx_fp8.numerics.hashing import flat_indices
from nnx_fp8.recipes import ROLES, WHOLE_AXIS, Cast, RecipeLike, Role, Rounding, resolve

# XLA flushes subnormals to zero, so a scale and its reciprocal must both be normal.
_MAX_EXPONENT = 126
_E8M0_NAN = 0xFF


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """FP8 values and their scales: real value = `data` x `scale`.

    `block` is the shape of the values that share a scale. If it is None, `scale` broadcasts
    against `data`. A NaN or an infinity among the values dequantizes to NaN. NVFP4 has a second
    level: its values are also multiplied by `tensor_scale`, which broadcasts against `data`.
    """

    data: jax.Array
    scale: jax.Array
    block: tuple[int, ...] | None = dataclasses.field(default=None, metadata={"static": True})
    tensor_scale: jax.Array | None = None

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        values, scale = self.data.astype(jnp.float32), self.real_scale()
        if self.block is None:
            return (values * scale).astype(dtype)
        blocks = _split(values, self.block) * jnp.expand_dims(scale, _inner_axes(self.block))
        values = _join(blocks, values.shape, self.block)
        return (values if self.tensor_scale is None else values * self.tensor_scale).astype(dtype)

    def real_scale(self) -> jax.Array:
        """`scale` in float32, whatever format it is stored in."""
        return _to_float32(self.scale)

    def can_contract(self, axis: int) -> bool:
        """Whether the scales were chosen for a product that sums along `axis`."""
        if self.block is not None:
            return self.block[axis] > 1
        return jnp.broadcast_shapes(self.scale.shape, (1,) * self.data.ndim)[axis] == 1


Matrix = Quantized | jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Computed:
    """A matrix that is an elementwise function of others, so that it can be cast as it is made.

    Each of `arrays` is cut into runs of `width` columns. `function` takes all those runs, in
    float32, and returns the runs that the matrix consists of.
    """

    function: Callable[..., tuple[jax.Array, ...]] = dataclasses.field(metadata={"static": True})
    arrays: tuple[jax.Array, ...]
    width: int = dataclasses.field(metadata={"static": True})

    def runs(self) -> tuple[jax.Array, ...]:
        cut = (jnp.split(a, a.shape[-1] // self.width, axis=-1) for a in self.arrays)
        return self.function(*(run.astype(jnp.float32) for runs in cut for run in runs))

    def value(self) -> jax.Array:
        return jnp.concatenate(self.runs(), axis=-1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """A matrix that has been cast, ready for any number of matmuls.

    Each matrix takes part in two products: one sums along its rows, and one along its columns.
    For a product that stays out of FP8, the matrix is held as it was.
    """

    along_rows: Matrix
    along_columns: Matrix
    amax: jax.Array | None = None
    """The largest magnitude before the cast, where a history is to record it."""
    handle: jax.Array | None = None
    """The array that receives the gradient. A matmul neither reads nor keeps its values."""


def quantize(
    x: ArrayLike, recipe: RecipeLike, axis: int = -1, operand: Role = "input"
) -> Quantized:
    """Quantizes `x` as a layer would for a matmul that contracts `axis`.

    `operand` ("input", "kernel" or "grad") picks the format and the block shape. Delayed
    scaling has no history here, so it scales from `x` itself.

    >>> quantize(jnp.array([[1.0, 896.0]]), "rowwise").scale.item()
    2.0
    """
    resolved, x = resolve(recipe), jnp.asarray(x)
    if resolved is None:
        raise UserError("quantize needs a recipe, such as 'current' or 'mxfp8', not None.")
    if operand not in ROLES:
        raise UserError(f"operand must be 'input', 'kernel' or 'grad', not {operand!r}.")
    cast = hardware.current(x).adapt(resolved.cast(operand))
    if (cast.hadamard or not cast.per_tensor) and not -x.ndim <= axis < x.ndim:
        raise UserError(f"axis {axis} is out of range for an array of shape {x.shape}.")
    require_real(x)
    return quantize_along(x, cast, axis)


def require_real(*arrays: jax.Array) -> None:
    if any(jnp.iscomplexobj(x) for x in arrays):
        raise UserError("FP8 has no complex values. Treat the real and imaginary parts apart.")


def amax_of(x: jax.Array, axes: Sequence[int] | None = None) -> jax.Array:
    """The largest magnitude, in float32: a scalar, or with `axes` kept at size 1."""
    magnitudes = jnp.abs(x.astype(jnp.float32))
    return jnp.max(magnitudes, axis=axes, keepdims=axes is not None, initial=0)


def scale_for(
    amax: jax.Array, fmt: Format, rounding: Rounding = "exact", margin: int = 0
) -> tuple[jax.Array, jax.Array]:
    """The scale that fits `amax` into the format, and its reciprocal."""
    if rounding == "exact":
        limit = 2.0**_MAX_EXPONENT
        top = fmt.max / 2**margin
        reciprocal = jnp.clip(top / jnp.where(amax == 0, top, amax), 1 / limit, limit)
        return 1 / reciprocal, reciprocal
    exponent = fmt.scale_exponent(amax * 2**margin if margin else amax, round_up=rounding == "up")
    exponent = jnp.clip(exponent, -_MAX_EXPONENT, _MAX_EXPONENT)
    return power_of_two(exponent), power_of_two(-exponent)


def quantize_by(
    x: jax.Array,
    cast: Cast,
    amax: jax.Array,
    as_float32: bool = False,
    seed: jax.Array | None = None,
    axis: int = -1,
) -> Quantized:
    """Quantizes with one scale for each element of `amax`, which broadcasts against `x`.

    With `as_float32`, the FP8 values are held in float32, which is what a CPU multiplies.
    The `seed` and the contracted `axis` choose the random bits of stochastic rounding.
    """
    fmt = FORMATS[cast.format]
    scale, reciprocal = scale_for(amax, fmt, cast.rounding, cast.margin)
    # Clipping would turn an infinity into an ordinary value, and hide a divergence.
    scale = nan_unless(jnp.isfinite(amax), scale)
    if cast.scale_format == "e8m0":
        scale = _to_e8m0(jnp.where(amax == 0, 0, scale))
    scaled = x.astype(jnp.float32) * reciprocal
    if cast.stochastic:
        offsets = nvfp4.offsets(flat_indices(x.shape), seed, amax, axis % max(x.ndim, 1))
        scaled = fmt.round_outwards(scaled, offsets)
    return Quantized(fmt.round(scaled) if as_float32 else fmt.cast(scaled), scale)


def quantize_along(
    x: jax.Array,
    cast: Cast,
    axis: int,
    as_float32: bool = False,
    find_amax: Callable[..., jax.Array] = amax_of,
    seed: jax.Array | None = None,
) -> Quantized:
    """Quantizes `x` from its own values, for a product that contracts `axis`.

    `find_amax` is for scales that reach beyond a block, and `seed` for stochastic rounding.
    """
    across, along = cast.block
    x = rotated_for(x, cast, axis)
    if along == WHOLE_AXIS:
        amax = find_amax(x, None if cast.per_tensor else [axis])
        return quantize_by(x, cast, amax, as_float32, seed, axis)
    axis %= x.ndim
    other_axis = x.ndim - 2 if axis == x.ndim - 1 else x.ndim - 1
    block = tuple({axis: along, other_axis: across}.get(i, 1) for i in range(x.ndim))
    if cast.scale_format == "e4m3":
        blocks, inner = _split(x, block), _inner_axes(block)
        amaxes = nvfp4.magnitudes(blocks).max(inner, keepdims=True, initial=0)
        amax = find_amax(amaxes.squeeze(inner), [axis - x.ndim] if cast.outer_by_row else None)
        outer = jnp.expand_dims(amax, inner) if cast.outer_by_row else amax
        scales, offsets = nvfp4.scales_for(amaxes, outer, cast.stochastic), None
        if cast.stochastic:
            offsets = nvfp4.offsets(flat_indices(blocks.shape), seed, amax, axis)
        values = nvfp4.rounded(blocks, scales.factors, offsets)
        data = _join(values if as_float32 else values.astype(FORMATS["e2m1"].dtype), x.shape, block)
        return Quantized(
            data, scales.blocks.squeeze(inner), block, scales.tensor.reshape(amax.shape)
        )
    blocks = _split(x, block)
    amaxes = amax_of(
        nvfp4.magnitudes(blocks) if cast.format == "e2m1" else blocks, _inner_axes(block)
    )
    q = quantize_by(blocks, cast, amaxes, as_float32, seed, axis)
    return Quantized(_join(q.data, x.shape, block), q.scale.squeeze(_inner_axes(block)), block)


def rotated_for(x: jax.Array, cast: Cast, axis: int) -> jax.Array:
    """`x` after the cast's Hadamard transform along `axis`, if it has one. That pads the axis."""
    if not cast.hadamard:
        return x
    axis %= x.ndim
    return nvfp4.rotated(pad_to_multiple(x, [16 if i == axis else 1 for i in range(x.ndim)]), axis)


def pad_to_multiple(x: jax.Array, multiples: Sequence[int]) -> jax.Array:
    """Pads with zeros, which change neither an amax nor a product."""
    widths = [(0, -size % multiple) for size, multiple in zip(x.shape, multiples, strict=True)]
    return jnp.pad(x, widths) if any(width for _, width in widths) else x


def _split(x: jax.Array, block: Sequence[int]) -> jax.Array:
    """Turns each blocked axis into two: which block, and where in the block.

    The others get no axis of size 1, over which a CPU reduces many times more slowly.
    """
    x = pad_to_multiple(x, block)
    parts = [(size // b, b) if b > 1 else (size,) for size, b in zip(x.shape, block, strict=True)]
    return x.reshape(sum(parts, ()))


def _inner_axes(block: Sequence[int]) -> list[int]:
    """The axes that `_split` adds."""
    blocked = [axis for axis, size in enumerate(block) if size > 1]
    return [axis + added for added, axis in enumerate(blocked, 1)]


def _join(blocks: jax.Array, shape: Sequence[int], block: Sequence[int]) -> jax.Array:
    padded = [size + -size % b for size, b in zip(shape, block, strict=True)]
    return blocks.reshape(padded)[tuple(slice(size) for size in shape)]


def _to_e8m0(scale: jax.Array) -> jax.Array:
    """E8M0 is float32's exponent field, so a power of two, 0 and NaN all convert by a shift."""
    field = lax.bitcast_convert_type(scale, jnp.uint32) >> 23
    return lax.bitcast_convert_type(field.astype(jnp.uint8), jnp.float8_e8m0fnu)


def _to_float32(scale: jax.Array) -> jax.Array:
    if scale.dtype != jnp.float8_e8m0fnu:
        return scale.astype(jnp.float32)
    field = lax.bitcast_convert_type(scale, jnp.uint8).astype(jnp.int32)
    return nan_unless(field != _E8M0_NAN, power_of_two(field - EXPONENT_BIAS))
