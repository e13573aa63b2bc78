"""One interface to every kind of layer that has a kernel: its axes, and how to hook FP8 in.

`convert`, `compress`, `add_lora` and the diagnostics get a `LayerKind` for each layer from
`matmul_layers`, and know the layer only through it. A new kind is a subclass here, and an entry of
`_KINDS`.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from nnx_fp8.layers import own_params
from nnx_fp8.layers.grouped import Fp8GroupedLinear
from nnx_fp8.layers.hooks import ConvHook, DotHook, EinsumHook, einsum_axes, is_matmul
from nnx_fp8.layers.site import OWN_SITES, Site, path_name
from nnx_fp8.layers.weights import Compressed
from nnx_fp8.numerics.stored import GROUPED_AXES, KernelAxes
from nnx_fp8.recipes import Recipe, RecipeLike
from nnx_fp8.scaling.shared_inputs import note_copy


class LayerKind:
    """Wraps one layer, to describe its kernel and to add or remove its FP8 site.

    There is a subclass for each kind of layer. This base class serves a module that is only a site
    and has no kernel, such as an `Fp8DotGeneral`.
    """

    def __init__(self, module: Any, shape: tuple[int, ...] = (), axes: KernelAxes | None = None):
        self.module = module
        self.kernel: Any = getattr(module, "kernel", None)
        self.shape = shape  # the kernel's, before any stacking
        self.axes = axes  # None unless the kernel is used as one plain matrix product
        self.sides = axes and axes.matrix_shape(shape)[-2:]  # input and output features

    @property
    def site(self) -> Site | None:
        """The module that holds the recipe: the layer itself, or its hook if it has one."""
        return self.module if isinstance(self.module, Site) else None

    @property
    def recipe(self) -> Recipe | None:
        return self.site.recipe if self.site else None

    @property
    def stack(self) -> tuple[int, ...]:
        """The leading axes that `nnx.vmap` added, over which each layer needs its own history."""
        return self.module.stack_shape() or ()

    def hook(self) -> Site:
        """Returns the layer's site. A layer that has none first gets one, with no recipe yet."""
        return self.module

    def unhook(self) -> None:
        """Removes the site that `hook` added, which leaves the plain layer."""

    def set_recipe(self, recipe: RecipeLike) -> None:
        """Gives the layer this recipe, and hooks it first if it has no site."""
        self.hook().set_recipe(recipe, self.stack)

    def unhook_if_idle(self) -> None:
        """Removes the layer's hook if that has neither a recipe nor an adapter."""
        if self.site and self.site.recipe is None and self.site.adapter is None:
            self.unhook()

    def why_no_site(self) -> str | None:
        """Returns the reason why the layer cannot be hooked, or None if it can."""
        return None

    def obstacle(self, min_size: int = 0) -> str | None:
        """Returns the reason why the layer cannot be converted, or None if it can.

        Having fewer than `min_size` input or output features is one such reason.
        """
        if reason := self.why_no_site():
            return reason
        if self.shape and self.kernel.shape[-len(self.shape) :] != self.shape:
            return "is stacked on an axis other than the first"
        if self.shape and jnp.issubdtype(self.kernel.dtype, jnp.complexfloating):
            return "has complex weights"
        if self.sides and min(self.sides) < min_size:
            return f"{self.sides[0]} x {self.sides[1]} is below min_size={min_size}"
        return None

    def label(self, scope: str) -> None:
        """Puts the layer's matmul in a named scope, to find it in a jaxpr or a compiled program."""
        if self.site:
            self.site.scope = scope


class NoFp8Form(LayerKind):
    """The kind of a layer that cannot be converted, such as `nnx.Embed`. Reports still list it."""

    def why_no_site(self) -> str:
        return f"{type(self.module).__name__} has no FP8 form"


class Grouped(LayerKind):
    """The kind of an `Fp8GroupedLinear`, whose kernel has a matrix for each expert."""

    def __init__(self, module: Fp8GroupedLinear):
        shape = module.num_groups, module.in_features, module.out_features
        super().__init__(module, shape, GROUPED_AXES)


class OwnParam(LayerKind):
    """The kind of the matmuls that the module `owner` applies to a Param by hand, as in `x @ w`.

    The wrapped module is their `ParamSite`, which `hook` installs in `owner` under `name`.
    """

    def __init__(self, site: own_params.ParamSite, owner: nnx.Module, name: str):
        super().__init__(site)
        self.owner, self.name, self.axes, self.sides = owner, name, site.axes, site.sides
        self.kernel = own_params.param_at(owner, site.keys)

    def hook(self) -> Site:
        if self.name not in own_params.sites_of(self.owner):
            own_params.install(self.owner, self.name, self.module)
        return self.module

    def unhook(self) -> None:
        own_params.remove(self.owner, self.module)


class Stock(LayerKind):
    """The base kind of Flax's own layers, which multiply by a function in one of their attributes.

    `hook` replaces the function in `attribute` by an instance of `hook_class`.
    """

    attribute: ClassVar[str] = "dot_general"
    plain: ClassVar[Callable | None] = None
    """The function that Flax puts in that attribute, and that `unhook` restores."""
    hook_class: ClassVar[type[Site]] = DotHook
    input_shape: tuple[int, ...]
    """The shape of a typical input, for a trial call of the layer."""

    @property
    def site(self) -> Site | None:
        hook = vars(self.module).get(self.attribute)
        return super().site or (hook if isinstance(hook, Site) else None)

    @property
    def stack(self) -> tuple[int, ...]:
        return self.kernel.shape[: self.kernel.ndim - len(self.shape)]

    @property
    def has_own_call(self) -> bool:
        """Whether a subclass has replaced Flax's `__call__`."""
        return own_params.own_class(self.module).__call__ not in [c.__call__ for c in _STOCK]

    def hook(self) -> Site:
        layer, site = self.module, self.site
        if site is None:
            site = self.hook_class(None)
            site.kernel_grad = getattr(layer, "kernel_grad", "narrow")
            site.has_bias = getattr(layer, "bias", None) is not None
            setattr(layer, self.attribute, nnx.data(site))
            layer.promote_dtype = _SparingTheKernel(layer.promote_dtype)
        if site is not layer and isinstance(self.kernel, Compressed) and self.has_own_call:
            # Interception recognizes the compressed kernel even after the subclass's `astype`.
            own_params.intercept(layer)
        return site

    def unhook(self) -> None:
        layer, site = self.module, self.site
        if site is not None and site is not layer:
            own_params.remove(layer, site)
            setattr(layer, self.attribute, nnx.static(type(self).plain))
            if isinstance(layer.promote_dtype, _SparingTheKernel):
                layer.promote_dtype = layer.promote_dtype.promote

    def why_no_site(self) -> str | None:
        if self.site is None:
            if getattr(self.module, self.attribute) not in (
                None,
                lax.dot_general,
                type(self).plain,
            ):
                return f"has a {self.attribute} of its own"
            if getattr(self.module, "dot_general_cls", None) is not None:
                return "has a dot_general_cls of its own"
        return None

    def label(self, scope: str) -> None:
        super().label(scope)
        if self.site in (None, self.module):
            plain = getattr(self.module, self.attribute) or lax.dot_general
            setattr(self.module, self.attribute, nnx.static(jax.named_call(plain, name=scope)))


class Linear(Stock):
    """The kind of an `nnx.Linear`, or of an `Fp8Linear`, which is its own site."""

    plain = lax.dot_general

    def __init__(self, module: nnx.Linear):
        super().__init__(module, (module.in_features, module.out_features), KernelAxes())
        self.input_shape = 1, module.in_features


class LinearGeneral(Stock):
    """The kind of an `nnx.LinearGeneral`, such as a projection of `nnx.MultiHeadAttention`."""

    def __init__(self, module: Any):
        batch, inputs = tuple(module.batch_axis.values()), module.in_features
        shape = (*batch, *inputs, *module.out_features)
        summed = range(len(batch), len(batch) + len(inputs))
        super().__init__(module, shape, KernelAxes.of(len(shape), summed, range(len(batch))))
        self.input_shape = (*(batch or (1,)), *inputs)


class Einsum(Stock):
    """The kind of an `nnx.Einsum` or `Fp8Einsum`. Its equation gives the kernel's axes."""

    attribute, plain, hook_class = "einsum_op", jnp.einsum, EinsumHook

    def __init__(self, module: nnx.Einsum):
        x, w, out = module.einsum_str.replace("->", ",").split(",")
        super().__init__(module, tuple(module.kernel_shape), einsum_axes(x, w, out))
        # The size of each axis that the equation names in the kernel.
        before, _, after = w.partition("...")
        sizes = dict(zip(before, self.shape, strict=False))
        sizes |= zip(after[::-1], self.shape[::-1], strict=False)
        self.input_shape = tuple(sizes.get(name, 1) for name in x.strip("."))
        self.sides = tuple(math.prod(sizes[n] for n in sizes if n not in s) for s in (out, x))


class Conv(Stock):
    """The kind of an `nnx.Conv`, which can be converted only if it is 1 x 1 or a patch embedding.

    It takes no adapter, and its kernel is never compressed.
    """

    attribute, plain, hook_class = "conv_general_dilated", lax.conv_general_dilated, ConvHook

    def __init__(self, module: nnx.Conv):
        shape = tuple(module.kernel_shape)
        super().__init__(module, shape, KernelAxes.of(len(shape), range(len(shape) - 1), ()))
        self.input_shape = 1, *shape[:-1]

    def why_no_site(self) -> str | None:
        x = self.module
        dilations = x.input_dilation, x.kernel_dilation
        if is_matmul(x.kernel_size, x.strides, *dilations, x.feature_group_count):
            return super().why_no_site()
        return "Conv has no FP8 form, unless it is 1 x 1 or a patch embedding, and has no groups"


_STOCK = {nnx.Linear: Linear, nnx.LinearGeneral: LinearGeneral, nnx.Einsum: Einsum, nnx.Conv: Conv}
# The order matters: a module takes the kind of the first class that it is an instance of.
_KINDS: dict[Any, type[LayerKind]] = {
    **_STOCK,
    Fp8GroupedLinear: Grouped,
    Site: LayerKind,
    (nnx.ConvTranspose, nnx.Embed, nnx.LoRA): NoFp8Form,
}


def matmul_layers(model: Any) -> dict[str, LayerKind]:
    """Returns a `LayerKind` for each layer of `model` that multiplies by a kernel, by its path.

    Converted and plain layers both count. A shared layer is listed once, and a hook is not listed
    apart from its layer.
    """
    nodes = dict(nnx.iter_graph(model, graph=True))
    found: dict[tuple, LayerKind] = {}
    for path, node in nodes.items():
        kind = next((kind for cls, kind in _KINDS.items() if isinstance(node, cls)), None)
        if kind and path[-2:-1] == (OWN_SITES,):
            found[path] = OwnParam(node, nodes[path[:-2]], str(path[-1]))
        elif kind:  # A subclass that never ran Flax's `__init__` has no place for a hook.
            bare = issubclass(kind, Stock) and not hasattr(node, kind.attribute)
            found[path] = NoFp8Form(node) if bare else kind(node)
    hooks = {id(layer.site) for layer in found.values() if layer.site is not layer.module}
    return {path_name(path): x for path, x in found.items() if id(x.module) not in hooks}


@dataclasses.dataclass(frozen=True)
class _SparingTheKernel:
    """Wraps a converted layer's `promote_dtype`, so that it promotes everything but the kernel.

    As in `Fp8Linear`, the kernel is then rounded only once, straight to FP8.
    """

    promote: Callable[..., Any]

    def __call__(self, arrays: tuple, /, **options: Any) -> tuple:
        promoted = tuple(self.promote(arrays, **options))
        note_copy(promoted[0], arrays[0])
        # A subclass may promote other things than a stock layer's inputs, kernel and bias.
        return (promoted[0], arrays[1], promoted[2]) if len(arrays) == 3 else promoted


class _HooksRecipe:
    """A descriptor by which `layer.recipe`, on a converted Flax layer, gets and sets its hook's.

    Layers without a hook behave as before. The descriptor has to lie on Flax's class, since a
    converted layer keeps its class. A property would not do: it would hide a layer's own attribute
    of that name, and Flax 0.12.8 would count it as state.
    """

    def __init__(self, stock: Any, kind: type[Stock]):
        def set_attribute(layer: Any, name: str, value: Any) -> None:
            if name == "recipe" and name not in vars(layer) and self._hook_of(layer):
                kind(layer).set_recipe(value)
            else:
                super(stock, layer).__setattr__(name, value)

        self.kind, stock.recipe, stock.__setattr__ = kind, self, set_attribute

    def __get__(self, layer: Any, cls: type) -> Recipe | None:
        if layer is None or (hook := self._hook_of(layer)) is None:
            raise AttributeError(f"This {cls.__name__} has no recipe. fp8.convert gives it one.")
        return hook.recipe

    def _hook_of(self, layer: Any) -> Site | None:
        hook = vars(layer).get(self.kind.attribute)
        return hook if isinstance(hook, Site) else None


for _stock, _kind in _STOCK.items():
    _HooksRecipe(_stock, _kind)
