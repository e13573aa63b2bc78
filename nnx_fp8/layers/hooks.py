"""Hooks: the sites that make a stock NNX layer multiply in FP8.

A Flax layer multiplies by calling a function in one of its attributes, such as `dot_general`.
`kinds.py` puts a hook there, which has that function's signature and calls `Site._dot`.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from opt_einsum.parser import parse_einsum_input

from nnx_fp8.errors import UserError
from nnx_fp8.layers.site import Site
from nnx_fp8.layers.weights import source_of
from nnx_fp8.numerics.stored import KernelAxes
from nnx_fp8.scaling.shared_inputs import note_copy


class DotHook(Site):
    """The FP8 `dot_general` of a converted `nnx.Linear` or `nnx.LinearGeneral`."""

    def __call__(
        self,
        lhs: jax.Array,
        rhs: jax.Array,
        dimension_numbers: lax.DotDimensionNumbers,
        precision: lax.PrecisionLike = None,
        preferred_element_type: Any = None,
        *,
        out_sharding: Any = None,
    ) -> jax.Array:
        dtypes = self._compute_dtype(lhs, rhs), preferred_element_type
        return self._dot(lhs, rhs, dimension_numbers, *dtypes, out_sharding, precision)

    def _compute_dtype(self, lhs: jax.Array, rhs: jax.Array) -> DTypeLike:
        """Returns the input's dtype. The layer has promoted its input, but not its kernel."""
        return lhs.dtype


class EinsumHook(Site):
    """The FP8 `einsum_op` of an `nnx.Einsum`, called like a two-operand `jnp.einsum`.

    It turns the equation into a `dot_general` itself, because `jnp.einsum` may swap its operands,
    which would record the kernel's amax as the input's.
    """

    def __call__(self, equation: str, x: jax.Array, w: jax.Array, **options: Any) -> jax.Array:
        if self.recipe is None and self.adapter is None:
            return jnp.einsum(equation, x, w.astype(x.dtype), **options)
        operands, out, _ = parse_einsum_input((equation, x, w))
        x_names, w_names = operands.split(",")
        # An adapter and a compressed kernel are laid out by the kernel's axes, so with either of
        # them the kernel is not transposed.
        as_it_is = einsum_axes(x_names, w_names, out) and (self.adapter or source_of(w))
        shared = sorted(set(x_names) & set(w_names), key=(w_names if as_it_is else x_names).index)
        batch = "".join(n for n in shared if n in out)
        contracted = "".join(n for n in shared if n not in out)
        x_free = "".join(n for n in out if n not in w_names)
        w_free = "".join(n for n in (w_names if as_it_is else out) if n not in x_names)

        # Move the shared axes to the front. These one-operand einsums also take diagonals, and sum
        # the axes that only one operand has.
        x_order, w_order = batch + contracted + x_free, batch + contracted + w_free
        given, x = x, jnp.einsum(f"{x_names}->{x_order}", x)
        if as_it_is:
            w_order = w_names
        else:
            w = jnp.einsum(f"{w_names}->{w_order}", w)
            sizes = jnp.broadcast_shapes(x.shape[: len(shared)], w.shape[: len(shared)])
            x, w = (jnp.broadcast_to(a, sizes + a.shape[len(shared) :]) for a in (x, w))

        axes: Any = [
            [[order.index(n) for n in names] for order in (x_order, w_order)]
            for names in (contracted, batch)
        ]
        names, dtype = batch + x_free + w_free, options.get("preferred_element_type")
        sharding = _reorder(options.get("out_sharding"), out, names)
        note_copy(x, given)
        y = self._dot(x, w, axes, x.dtype, dtype, sharding, options.get("precision"))
        return y.transpose([names.index(n) for n in out])


class ConvHook(Site):
    """The FP8 `conv_general_dilated` of an `nnx.Conv` whose windows do not overlap.

    Such a convolution cuts its input into patches, and multiplies each by the kernel.
    """

    def __call__(
        self,
        lhs: jax.Array,
        rhs: jax.Array,
        window_strides: Sequence[int],
        padding: Any,
        lhs_dilation: Sequence[int] | None = None,
        rhs_dilation: Sequence[int] | None = None,
        dimension_numbers: Any = None,
        feature_group_count: int = 1,
        *,
        precision: lax.PrecisionLike = None,
        preferred_element_type: Any = None,
        out_sharding: Any = None,
    ) -> jax.Array:
        window, last = rhs.shape[:-2], lhs.ndim - 1
        layout = (0, last, *range(1, last))  # batch, features, and then the spatial axes
        channels_last = layout, (last, last - 1, *range(last - 1)), layout
        if lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers) != channels_last or (
            not is_matmul(window, window_strides, lhs_dilation, rhs_dilation, feature_group_count)
        ):
            raise UserError(
                "This call of a converted nnx.Conv is no matmul of patches with their channels "
                "last. Take the layer out of FP8, with fp8.convert(model, None, include=...)."
            )
        x = _patches(lhs, window, window_strides, padding)
        note_copy(x, lhs)
        dimensions = ((*range(2, x.ndim - 1, 2), x.ndim - 1), range(rhs.ndim - 1)), ((), ())
        dtypes = lhs.dtype, preferred_element_type
        return self._dot(x, rhs, dimensions, *dtypes, out_sharding, precision)


def is_matmul(
    window: Sequence[int], strides: Any, input_dilation: Any, kernel_dilation: Any, groups: int
) -> bool:
    """Returns whether a convolution is 1 x 1 or a patch embedding, given `nnx.Conv`'s options."""
    strides, input_dilation, kernel_dilation = (
        np.broadcast_to(1 if sizes is None else sizes, len(window))
        for sizes in (strides, input_dilation, kernel_dilation)
    )
    apart = np.equal(window, 1) | (np.equal(window, strides) & (kernel_dilation == 1))
    return groups == 1 and bool(np.all(apart & (input_dilation == 1)))


def _patches(
    x: jax.Array, window: Sequence[int], strides: Sequence[int], padding: Any
) -> jax.Array:
    """Pads `x`, of shape `(batch, *sizes, features)`, and cuts it into non-overlapping patches.

    Each spatial axis becomes two, so an image gives `(batch, rows, window[0], columns, window[1],
    features)`.
    """
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(x.shape[1:-1], window, strides, padding)
    if np.any(padding):
        x = lax.pad(x, jnp.zeros((), x.dtype), [(a, b, 0) for a, b in ((0, 0), *padding, (0, 0))])
    shape = [len(x)]
    for axis, (size, stride) in enumerate(zip(window, strides, strict=True), 1):
        # A window of 1 keeps every `stride`th value. A larger window equals its stride, and drops
        # only the values at the end that fill no whole patch.
        x = lax.slice_in_dim(x, 0, x.shape[axis] // size * size, stride // size, axis)
        shape += [x.shape[axis] // size, size]
    return x.reshape(*shape, x.shape[-1])


def einsum_axes(x: str, w: str, out: str) -> KernelAxes | None:
    """Sorts the kernel's axes into batch, summed and free, for the einsum equation `x,w->out`.

    Returns None if that is no plain matrix product: if `w` has an ellipsis, a repeated axis, or an
    axis that neither `x` nor `out` has.
    """
    if "." in w or len(set(w)) < len(w) or not set(w) <= set(x + out):
        return None
    shared = [(axis, name in out) for axis, name in enumerate(w) if name in x]
    summed, batch = ([axis for axis, stays in shared if stays == kind] for kind in (False, True))
    return KernelAxes.of(len(w), summed, batch)


def _reorder(sharding: Any, names: str, new_names: str) -> Any:
    """Returns the sharding of an array after its axes `names` are transposed to `new_names`."""
    if sharding is None:
        return None
    placed = dict(zip(names, getattr(sharding, "spec", sharding), strict=False))
    spec = jax.P(*(placed.get(name) for name in new_names))
    return sharding.update(spec=spec) if isinstance(sharding, jax.NamedSharding) else spec
