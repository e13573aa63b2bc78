"""The FP8 and FP4 formats, rounding to them, and exact arithmetic on float32 exponents.

The values here have been scaled already. `quantization.py` and `nvfp4.py` choose the scales, and
look a `Cast`'s format up in `FORMATS`.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from nnx_fp8.recipes import FormatName

_MANTISSA_BITS = 23
_MANTISSA_MASK = (1 << _MANTISSA_BITS) - 1
_EXPONENT_MASK = 0xFF << _MANTISSA_BITS
_SIGN_MASK = -(1 << 31)
EXPONENT_BIAS = 127


@dataclasses.dataclass(frozen=True)
class Format:
    """An FP8 or FP4 format: its name, its JAX dtype, and the ways to round float32 to it."""

    name: str
    dtype: DTypeLike

    @property
    def max(self) -> float:
        """The format's largest finite value, such as 448 for E4M3."""
        return float(jnp.finfo(self.dtype).max)

    def cast(self, x: jax.Array) -> jax.Array:
        """Converts float32 to this dtype. It clips first, so that an overflow stays finite."""
        return jnp.clip(x, -self.max, self.max).astype(self.dtype)

    def round(self, x: jax.Array) -> jax.Array:
        """Returns the values of `cast(x)`, but in float32.

        On a CPU, this is several times faster than XLA's conversion to FP8 and back. Adding a
        number so large that its last bit is worth one FP8 step makes the hardware round to that
        step, ties to even. Subtracting it again is exact.
        """
        info = jnp.finfo(self.dtype)
        x = jnp.clip(x, -self.max, self.max)
        # The number is 1.5 x 2^(23 - nmant) times x's power of two. With 1.5 and not 1, adding a
        # negative x does not lower the sum's exponent.
        shift = ((_MANTISSA_BITS - info.nmant) << _MANTISSA_BITS) + (1 << _MANTISSA_BITS - 1)
        large = from_bits(self._binade(x) + shift)
        return (x + large) - large

    def round_outwards(self, x: jax.Array, offset: jax.Array | None = None) -> jax.Array:
        """Rounds `x` away from zero to this format's values, clips it, and returns float32.

        With an `offset` that is uniform from 0 to 1, this is stochastic rounding instead.
        """
        magnitude = jnp.minimum(jnp.abs(x), self.max)
        step = from_bits(self._binade(magnitude) - (jnp.finfo(self.dtype).nmant << _MANTISSA_BITS))
        steps = jnp.ceil(magnitude / step if offset is None else magnitude / step - offset)
        return with_sign_of(x, steps * step)

    def _binade(self, x: jax.Array) -> jax.Array:
        """Returns the float32 bits of 2^floor(log2 |x|), but at least the smallest normal's."""
        smallest_normal = (jnp.finfo(self.dtype).minexp + EXPONENT_BIAS) << _MANTISSA_BITS
        return jnp.maximum(to_bits(x) & _EXPONENT_MASK, smallest_normal)

    def scale_exponent(self, amax: jax.Array, *, round_up: bool) -> jax.Array:
        """Returns the int32 exponent of a power-of-two scale for `amax`, computed exactly.

        With `round_up` it is ceil(log2(amax / max)), which never clips. Otherwise it is the OCP
        rule, floor(log2(amax)) - floor(log2(max)).
        """
        fraction, exponent = math.frexp(self.max)
        result = (to_bits(amax) >> _MANTISSA_BITS) - EXPONENT_BIAS - (exponent - 1)
        if round_up:
            mantissa = int((2 * fraction - 1) * (1 << _MANTISSA_BITS))
            result += ((to_bits(amax) & _MANTISSA_MASK) > mantissa).astype(jnp.int32)
        return result


FORMATS: dict[FormatName, Format] = {
    "e4m3": Format("e4m3", jnp.float8_e4m3fn),
    "e5m2": Format("e5m2", jnp.float8_e5m2),
    "e4m3fnuz": Format("e4m3fnuz", jnp.float8_e4m3fnuz),
    "e5m2fnuz": Format("e5m2fnuz", jnp.float8_e5m2fnuz),
    "e2m1": Format("e2m1", jnp.float4_e2m1fn),
}


def power_of_two(exponent: jax.Array) -> jax.Array:
    """Returns exactly 2^exponent in float32, for -126 to 127. `jnp.exp2` is not exact."""
    return from_bits((exponent + EXPONENT_BIAS) << _MANTISSA_BITS)


def with_sign_of(source: jax.Array, x: jax.Array) -> jax.Array:
    """Returns float32 `x` with the sign of `source`.

    With `jnp.copysign`, XLA would store every sign in memory.
    """
    return from_bits(to_bits(jnp.abs(x)) | (to_bits(source) & _SIGN_MASK))


def nan_unless(valid: jax.Array, x: jax.Array) -> jax.Array:
    """Returns `x`, with NaN where `valid` is false: the way for a traced value to report an error.

    The NaN is computed only where it is needed, since `jax.debug_nans` would stop at a constant.
    """
    one = valid.astype(x.dtype)
    return x * (one / one)


def to_bits(x: jax.Array) -> jax.Array:
    """Reinterprets float32 as int32."""
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(bits: jax.Array) -> jax.Array:
    """Reinterprets int32 as float32."""
    return lax.bitcast_convert_type(bits, jnp.float32)
