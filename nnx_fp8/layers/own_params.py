"""FP8 for a module that multiplies by its Params by hand, as in `x @ self.w[...]`.

`convert(trace=...)` gives such a module a site for each of those Params, in `module.fp8_sites`. The
module also becomes an instance of a subclass of its class, whose methods run under
`interception.following`.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from nnx_fp8.layers import interception
from nnx_fp8.layers.site import OWN_SITES, Site, common_dtype
from nnx_fp8.layers.summaries import untabulated
from nnx_fp8.layers.weights import Compressed, note_source
from nnx_fp8.numerics.stored import KernelAxes
from nnx_fp8.recipes import Role

# The attributes and indices that lead from a module to one of its Params.
Keys = tuple[str | int, ...]
# The attribute in which `convert` leaves stand-ins for sites, on the copy that it traces.
PROBES = "fp8_probes"


class ParamSite(Site):
    """The site of the matmuls that a module's methods apply to one Param.

    It is an `interception.Multiplier`. `keys` lead from the module to the Param. `stack` is the
    leading shape that `nnx.vmap` gave the module. `groups` is the number of kernels in a
    `lax.ragged_dot`, and None for any other matmul.
    """

    def __init__(
        self, keys: Keys, stack: tuple, groups: int | None, sides: tuple, axes: KernelAxes | None
    ):
        self.keys, self.stack, self.groups = keys, stack, groups
        self.sides = sides  # the numbers of input and output features
        self.axes = axes  # None unless only this matmul reads the Param, and reads it as it is
        super().__init__(None)

    def stack_shape(self) -> tuple[int, ...]:
        # Prefer the metas' shape, which stays right if the module is stacked or sliced later.
        shown = super().stack_shape()
        return self.stack if shown is None else shown

    def _scale_shape(self, role: Role) -> tuple[int, ...]:
        return (self.groups,) if self.groups and role == "kernel" else ()

    @untabulated
    def value_in(self, module: nnx.Module) -> jax.Array:
        """Returns the array of this site's Param in `module`, for `interception` to follow."""
        return value_to_follow(param_at(module, self.keys))

    @untabulated
    def takes(self, groups: int | None) -> bool:
        return (self.recipe is not None or self.adapter is not None) and groups == self.groups

    @untabulated
    def note_other_use(self) -> None:
        """Does nothing. Only the probes of `convert` track a Param's other uses."""

    def dense(
        self, x: jax.Array, w: jax.Array, dimensions: Any, dtype: Any, out_sharding: Any
    ) -> jax.Array:
        return self._dot(x, w, dimensions, common_dtype(x, w), dtype, out_sharding)

    def ragged(self, x: jax.Array, w: jax.Array, sizes: jax.Array, dtype: Any) -> jax.Array:
        y = self._grouped_dot(x, w, sizes.astype(jnp.int32), (common_dtype(x, w), dtype))
        return y.astype(dtype or common_dtype(x, w))


def param_at(module: Any, keys: Keys) -> nnx.Param:
    """Returns the Param that `keys`, a path of attributes and indices, lead to from `module`."""
    for key in keys:
        by_name = isinstance(key, str) and not isinstance(module, dict)
        module = getattr(module, str(key)) if by_name else module[key]
    return module


def value_to_follow(param: nnx.Variable) -> jax.Array:
    """Returns the array from which every read of a Param starts: if compressed, its FP8 data.

    A Param that holds a NumPy array is first changed, in place, to hold a JAX array.
    """
    if not isinstance(jax.tree.leaves(param)[0], jax.Array):  # A NumPy array cannot be followed.
        param.set_value(jax.tree.map(jnp.asarray, param.get_value()))
    value = param.get_raw_value()
    if isinstance(param, Compressed):
        note_source(value.data, value)
        return value.data
    return value


def sites_of(module: Any) -> dict[str, ParamSite]:
    """Returns the sites that a module has for its own Params, by name. Most modules have none."""
    # Read the `nnx.Dict` through `vars`, since `nnx.tabulate` would jit its own methods.
    held = vars(vars(module)[OWN_SITES]) if OWN_SITES in vars(module) else {}
    return {name: site for name, site in held.items() if isinstance(site, ParamSite)}


def install(module: Any, name: str, site: ParamSite) -> None:
    """Adds a Param's site to `module.fp8_sites`, and starts intercepting the module's matmuls."""
    setattr(module, OWN_SITES, nnx.data(nnx.Dict(sites_of(module) | {name: site})))
    intercept(module)


def remove(module: Any, site: Site) -> None:
    """Removes a site from `module.fp8_sites`. With none left, the module regains its class."""
    rest = {name: other for name, other in sites_of(module).items() if other is not site}
    if rest:
        setattr(module, OWN_SITES, nnx.data(nnx.Dict(rest)))
        return
    if OWN_SITES in vars(module):
        delattr(module, OWN_SITES)
    object.__setattr__(module, "__class__", own_class(module))


def intercept(module: nnx.Module) -> None:
    """Changes a module's class, in place, to a subclass whose methods redirect their matmuls."""
    object.__setattr__(module, "__class__", _intercepting(own_class(module)))


def own_class(module: nnx.Module) -> type:
    """Returns the class that the module had before `intercept`, or else its present class."""
    return vars(type(module)).get("_fp8_own_class", type(module))


@functools.cache
def _intercepting(cls: Any) -> type:
    """Returns a subclass of `cls`, of the same name, with each method wrapped by `_intercepted`."""
    methods = {name: _intercepted(name, cls) for name in _method_names(cls)}
    names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    members = methods | names | {"_fp8_own_class": cls, "__reduce_ex__": _reduce}
    return type(cls)(cls.__name__, (cls,), members, pytree=cls._pytree__is_pytree)


def _method_names(cls: type) -> Iterable[str]:
    """Yields the names of the methods to intercept: `__call__`, and those that `nnx.Module` lacks.

    Other special methods and static ones are left out. A method may be under `jax.jit`.
    """
    for name in dir(cls):
        member = inspect.getattr_static(cls, name)
        is_method = callable(member) and hasattr(member, "__get__")
        if is_method and not isinstance(member, staticmethod | type):
            special = name.startswith("__") or hasattr(nnx.Module, name)
            if name == "__call__" or not special:
                yield name


def _intercepted(name: str, cls: type) -> Callable:
    """Wraps the method `name` of `cls`, so that its matmuls on Params go to their sites."""

    @functools.wraps(getattr(cls, name), updated=())
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        sites = [*sites_of(self).values(), *vars(self).get(PROBES, ())]
        with interception.following([(site.value_in(self), [site]) for site in sites]):
            return getattr(cls, name)(self, *args, **kwargs)

    return method


def _reduce(module: Any, protocol: int) -> tuple:
    """Tells pickle how to rebuild an intercepted module, as its `__reduce_ex__`.

    Pickle finds a class by its name, which would give the module's own class and not the subclass.
    """
    return _empty, (own_class(module),), module.__getstate__()


def _empty(cls: type) -> nnx.Module:
    """Returns an empty instance of the intercepting subclass of `cls`, for pickle to fill."""
    return object.__new__(_intercepting(cls))
