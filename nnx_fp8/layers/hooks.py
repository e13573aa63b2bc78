"""Hooks: the sites that turn a stock NNX layer to FP8, through its `dot_general` or `einsum_op`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from opt_einsum.parser import parse_einsum_input

from nnx_fp8.layers.dot_general import Fp8DotGeneral
from nnx_fp8.layers.grouped import Fp8GroupedLinear
from nnx_fp8.layers.site import Site
from nnx_fp8.layers.weights import source_of
from nnx_fp8.numerics.stored import KernelAxes
from nnx_fp8.recipes import Recipe, RecipeLike

STOCK_LAYERS = (nnx.Linear, nnx.LinearGeneral, nnx.Einsum)


def hook_name(layer: nnx.Module) -> str:
    return "einsum_op" if isinstance(layer, nnx.Einsum) else "dot_general"


def install(layer: Any) -> Site:
    """Gives a stock layer a hook, which has no recipe yet."""
    hook = EinsumHook(None) if isinstance(layer, nnx.Einsum) else DotHook(None)
    setattr(layer, hook_name(layer), nnx.data(hook))
    layer.promote_dtype = _SparingTheKernel(layer.promote_dtype)
    return hook


def remove(layer: Any) -> None:
    if isinstance(layer, nnx.Einsum):
        layer.einsum_op = nnx.static(jnp.einsum)
    else:
        stock = None if isinstance(layer, nnx.LinearGeneral) else lax.dot_general
        layer.dot_general = nnx.static(stock)
    if isinstance(layer.promote_dtype, _SparingTheKernel):
        layer.promote_dtype = layer.promote_dtype.promote


class _HooksRecipe:
    """Reads `layer.recipe` from the hook. A layer's own attribute of that name comes first."""

    def __get__(self, layer: Any, cls: type) -> Recipe | None:
        if layer is None or (hook := _hook_of(layer)) is None:
            raise AttributeError(f"This {cls.__name__} has no recipe. fp8.convert gives it one.")
        return hook.recipe


def _forward_recipe(stock: Any) -> None:
    """Makes `recipe` of a converted layer stand for its hook's. Other layers behave as before.

    This has to lie on the stock class, since a converted layer keeps its class.
    """

    def set_attribute(layer: Any, name: str, value: Any) -> None:
        if name == "recipe" and name not in vars(layer) and (hook := _hook_of(layer)):
            hook.set_recipe(value, layer.kernel.shape[: -len(kernel_shape(layer))])
        else:
            super(stock, layer).__setattr__(name, value)

    stock.recipe, stock.__setattr__ = _HooksRecipe(), set_attribute


for _stock in STOCK_LAYERS:
    _forward_recipe(_stock)


def _hook_of(layer: Any) -> Site | None:
    hook = vars(layer).get(hook_name(layer))
    return hook if isinstance(hook, Site) else None


def kernel_shape(layer: Any) -> tuple[int, ...]:
    """The shape that a layer gave its kernel, before any stacking."""
    if isinstance(layer, nnx.Einsum):
        return tuple(layer.kernel_shape)
    if isinstance(layer, nnx.LinearGeneral):
        return (*layer.batch_axis.values(), *layer.in_features, *layer.out_features)
    groups = (layer.num_groups,) if isinstance(layer, Fp8GroupedLinear) else ()
    return (*groups, layer.in_features, layer.out_features)


@dataclasses.dataclass(frozen=True)
class _SparingTheKernel:
    """A layer's `promote_dtype` that leaves the kernel as it is stored.

    As in `Fp8Linear`, the kernel is then rounded only once, and its gradient keeps its precision.
    """

    promote: Callable[..., Any]

    def __call__(self, arrays: tuple, /, **options: Any) -> tuple:
        promoted = tuple(self.promote(arrays, **options))
        # A subclass may promote other things than a stock layer's inputs, kernel and bias.
        return (promoted[0], arrays[1], promoted[2]) if len(arrays) == 3 else promoted


class DotHook(Fp8DotGeneral):
    """The `dot_general` of a converted `nnx.Linear` or `nnx.LinearGeneral`."""

    def _compute_dtype(self, lhs: jax.Array, rhs: jax.Array) -> DTypeLike:
        return lhs.dtype

    _evaluated = Site._evaluated  # The right-hand side is known to be a kernel.

    def _drop_cached_traces(self) -> None:
        """A layer calls its hook directly, so no trace of it is cached."""


class EinsumHook(Site):
    """The `einsum_op` of an `nnx.Einsum`, called like a two-operand `jnp.einsum`.

    `jnp.einsum` itself may swap its operands, which would file the kernel's amax as the input's.
    """

    def __init__(self, recipe: RecipeLike = "delayed"):
        self._init_site(recipe)

    def __call__(self, equation: str, x: jax.Array, w: jax.Array, **options: Any) -> jax.Array:
        if self.recipe is None and self.adapter is None:
            return jnp.einsum(equation, x, w.astype(x.dtype), **options)
        operands, out, _ = parse_einsum_input((equation, x, w))
        x_names, w_names = operands.split(",")
        # An adapter and stored FP8 values follow the kernel's axes, which then keep their order.
        as_it_is = einsum_axes(x_names, w_names, out) and (self.adapter or source_of(w))
        shared = sorted(set(x_names) & set(w_names), key=(w_names if as_it_is else x_names).index)
        batch = "".join(n for n in shared if n in out)
        contracted = "".join(n for n in shared if n not in out)
        x_free = "".join(n for n in out if n not in w_names)
        w_free = "".join(n for n in (w_names if as_it_is else out) if n not in x_names)

        # Shared axes first. This also takes diagonals, and sums axes that only one side has.
        x_order, w_order = batch + contracted + x_free, batch + contracted + w_free
        x = jnp.einsum(f"{x_names}->{x_order}", x)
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
        if self.recipe is None:
            plain = f"{x_order},{w_order}->{names}"
            y = jnp.einsum(plain, x, w.astype(x.dtype), **options | {"out_sharding": sharding})
        else:
            y = self._dot(x, w, axes, x.dtype, dtype, sharding)
        return self._adapted(y, x, axes).transpose([names.index(n) for n in out])


def einsum_axes(x: str, w: str, out: str) -> KernelAxes | None:
    """The roles of the kernel's axes, from the three parts of an equation. None if any has none."""
    if "." in w or len(set(w)) < len(w) or not set(w) <= set(x + out):
        return None
    shared = [(axis, name in out) for axis, name in enumerate(w) if name in x]
    summed, batch = ([axis for axis, stays in shared if stays == kind] for kind in (False, True))
    return KernelAxes.of(len(w), summed, batch)


def _reorder(sharding: Any, names: str, new_names: str) -> Any:
    """The sharding of an array whose axes `names` are rearranged as `new_names`."""
    if sharding is None:
        return None
    placed = dict(zip(names, getattr(sharding, "spec", sharding), strict=False))
    spec = jax.P(*(placed.get(name) for name in new_names))
    return sharding.update(spec=spec) if isinstance(sharding, jax.NamedSharding) else spec
