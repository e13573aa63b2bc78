"""Turns an array into FP8 values and scales: one for the tensor, or per vector or scale block.

`quantize_along` does what a `Cast` says, in plain JAX. The back ends build their casts on it, and
the public `quantize` wraps it. `Quantized`, `Computed` and `Operand` are the types in which the
matmul and the back ends pass matrices.
"""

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
    """An array in FP8 or FP4 with its scales, as `quantize` returns it: real value = data x scale.

    It is a pytree, so it passes through `jax.jit`. A NaN or an infinity in the original
    dequantizes to NaN, and can take with it the values that share its scale.

    Attributes:
        data: The scaled and rounded values, in the shape of the original array.
        scale: The scales, in float32, E8M0 or E4M3. Without `block`, they broadcast against `data`.
            With it, there is one for each scale block, and a partial one counts.
        block: The shape of a scale block, with a size for each axis of `data`. None for one scale
            for the tensor or for each vector.
        tensor_scale: NVFP4's second, float32 level of scales, which broadcasts against `data` and
            multiplies the values too. None for other recipes.

    Examples:
        >>> q = fp8.Quantized(jnp.array([1.0, 448.0], jnp.float8_e4m3fn), jnp.float32(0.5))
        >>> q.dequantize().tolist()
        [0.5, 224.0]
    """

    data: jax.Array
    scale: jax.Array
    block: tuple[int, ...] | None = dataclasses.field(default=None, metadata={"static": True})
    tensor_scale: jax.Array | None = None

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """Returns the real values: `data` times its scales, computed in float32.

        Args:
            dtype: The dtype of the result.

        Returns:
            An array of the shape of `data`.

        Examples:
            >>> fp8.quantize(jnp.array([17.3, 448.0]), "current").dequantize().tolist()
            [18.0, 448.0]
        """
        values, scale = self.data.astype(jnp.float32), self.real_scale()
        if self.block is None:
            return (values * scale).astype(dtype)
        blocks = _split(values, self.block) * jnp.expand_dims(scale, _inner_axes(self.block))
        values = _join(blocks, values.shape, self.block)
        return (values if self.tensor_scale is None else values * self.tensor_scale).astype(dtype)

    def real_scale(self) -> jax.Array:
        """Returns `scale` in float32, whatever format it is stored in, without `tensor_scale`."""
        return _to_float32(self.scale)

    def can_contract(self, axis: int) -> bool:
        """Whether the scales suit a product that sums along `axis`.

        They do if they are constant along that axis, or if the scale blocks extend along it.

        Args:
            axis: An axis of `data`.
        """
        if self.block is not None:
            return self.block[axis] > 1
        return jnp.broadcast_shapes(self.scale.shape, (1,) * self.data.ndim)[axis] == 1


Matrix = Quantized | jax.Array  # cast, or not


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Computed:
    """A lazy matrix: an elementwise function of other arrays, which a cast can compute on the way.

    Each of `arrays` is cut into runs of `width` columns. `function` takes all those runs, in
    float32, and returns the runs that the matrix consists of.
    """

    function: Callable[..., tuple[jax.Array, ...]] = dataclasses.field(metadata={"static": True})
    arrays: tuple[jax.Array, ...]
    width: int = dataclasses.field(metadata={"static": True})

    def runs(self) -> tuple[jax.Array, ...]:
        """Computes the matrix as a tuple of float32 arrays, each `width` of its columns."""
        cut = (jnp.split(a, a.shape[-1] // self.width, axis=-1) for a in self.arrays)
        return self.function(*(run.astype(jnp.float32) for runs in cut for run in runs))

    def value(self) -> jax.Array:
        """Computes the whole matrix, in float32."""
        return jnp.concatenate(self.runs(), axis=-1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """A matrix that has been cast for both of its products, ready for any number of matmuls.

    `along_rows` serves the product that sums along its rows (axis -1), and `along_columns` the one
    that sums along its columns (axis -2). Both have the matrix's own shape, and they may be the
    same object. For a product that stays out of FP8, the matrix is held uncast.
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
    """Scales an array and rounds it to FP8 or FP4, as a layer with this recipe casts an operand.

    Use it to see what a recipe does to your values. There is no history here, so delayed scaling
    takes its scale from `x` itself. Any shape works.

    Args:
        x: A real array.
        recipe: A recipe, or its name.
        axis: The axis that the matmul would sum over: -1 for an input `(rows, in)`, and -2 for a
            kernel `(in, out)`. It does not matter with one scale for the tensor.
        operand: `"input"`, `"kernel"` or `"grad"`, which picks the format and the scale blocks.

    Returns:
        A `Quantized`, with `.data` in the shape of `x`, `.scale` and `.dequantize()`.

    Raises:
        UserError: If `recipe` is None, `operand` is unknown, `axis` is out of range or `x` is
            complex.

    Examples:
        >>> q = fp8.quantize(jnp.array([[1.0, 896.0]]), "rowwise")
        >>> q.data.dtype.name, q.data.astype(jnp.float32).tolist(), q.scale.tolist()
        ('float8_e4m3fn', [[0.5, 448.0]], [[2.0]])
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
    """Raises `UserError` if any of the arrays is complex."""
    if any(jnp.iscomplexobj(x) for x in arrays):
        raise UserError("FP8 has no complex values. Treat the real and imaginary parts apart.")


def amax_of(x: jax.Array, axes: Sequence[int] | None = None) -> jax.Array:
    """Returns the largest magnitude in float32: a scalar, or over `axes`, which stay at size 1."""
    magnitudes = jnp.abs(x.astype(jnp.float32))
    return jnp.max(magnitudes, axis=axes, keepdims=axes is not None, initial=0)


def scale_for(
    amax: jax.Array, fmt: Format, rounding: Rounding = "exact", margin: int = 0
) -> tuple[jax.Array, jax.Array]:
    """Returns the scale that brings `amax` to the top of the format, and its reciprocal.

    `rounding` and `margin` are as in `Cast`. Both results are kept within float32's normal range.
    """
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
    # An amax that is not finite gives a NaN scale, since clipping would hide the divergence.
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
    """Quantizes `x` as `cast` says, with scales from its own values, for a sum along `axis`.

    `find_amax(x, axes)` finds the amax of the tensor or of each vector, which a caller may want to
    take differently. `as_float32` and `seed` are as for `quantize_by`.
    """
    across, along = cast.block
    x = rotated_for(x, cast, axis)
    if along == WHOLE_AXIS:
        amax = find_amax(x, None if cast.per_tensor else [axis])
        return quantize_by(x, cast, amax, as_float32, seed, axis)
    axis %= x.ndim
    other_axis = x.ndim - 2 if axis == x.ndim - 1 else x.ndim - 1
    block = tuple({axis: along, other_axis: across}.get(i, 1) for i in range(x.ndim))
    if cast.scale_format == "e4m3":  # NVFP4, with its two levels of scales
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
    """Applies the cast's Hadamard rotation, if any, along `axis`, after padding that to 16s."""
    if not cast.hadamard:
        return x
    axis %= x.ndim
    return nvfp4.rotated(pad_to_multiple(x, [16 if i == axis else 1 for i in range(x.ndim)]), axis)


def pad_to_multiple(x: jax.Array, multiples: Sequence[int]) -> jax.Array:
    """Pads each axis of `x` to its multiple with zeros, which change no amax and no product."""
    widths = [(0, -size % multiple) for size, multiple in zip(x.shape, multiples, strict=True)]
    return jnp.pad(x, widths) if any(width for _, width in widths) else x


def _split(x: jax.Array, block: Sequence[int]) -> jax.Array:
    """Pads `x` to whole scale blocks, and reshapes each blocked axis to `(blocks, block size)`.

    The other axes get no axis of size 1, over which a CPU reduces many times more slowly.
    """
    x = pad_to_multiple(x, block)
    parts = [(size // b, b) if b > 1 else (size,) for size, b in zip(x.shape, block, strict=True)]
    return x.reshape(sum(parts, ()))


def _inner_axes(block: Sequence[int]) -> list[int]:
    """Returns the axes of `_split`'s result that run inside a scale block."""
    blocked = [axis for axis, size in enumerate(block) if size > 1]
    return [axis + added for added, axis in enumerate(blocked, 1)]


def _join(blocks: jax.Array, shape: Sequence[int], block: Sequence[int]) -> jax.Array:
    """Undoes `_split`: merges the scale blocks' axes, and cuts the padding off to give `shape`."""
    padded = [size + -size % b for size, b in zip(shape, block, strict=True)]
    return blocks.reshape(padded)[tuple(slice(size) for size in shape)]


def _to_e8m0(scale: jax.Array) -> jax.Array:
    """Converts float32 scales, each a power of two, 0 or NaN, to E8M0.

    E8M0 is float32's exponent field, so a shift does it.
    """
    field = lax.bitcast_convert_type(scale, jnp.uint32) >> 23
    return lax.bitcast_convert_type(field.astype(jnp.uint8), jnp.float8_e8m0fnu)


def _to_float32(scale: jax.Array) -> jax.Array:
    """Converts scales of any format to float32. E8M0 is decoded from its bits."""
    if scale.dtype != jnp.float8_e8m0fnu:
        return scale.astype(jnp.float32)
    field = lax.bitcast_convert_type(scale, jnp.uint8).astype(jnp.int32)
    return nan_unless(field != _E8M0_NAN, power_of_two(field - EXPONENT_BIAS))
