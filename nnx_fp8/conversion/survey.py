"""Tracing one call of a model, to learn which matmuls it has and whose Params they read."""

import collections
import dataclasses
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from nnx_fp8.conversion import jaxprs, layers
from nnx_fp8.errors import UserError
from nnx_fp8.layers import hooks, own_params
from nnx_fp8.layers.own_params import Keys
from nnx_fp8.layers.site import Site, path_name
from nnx_fp8.layers.weights import WEIGHTS, Compressed
from nnx_fp8.numerics import hardware
from nnx_fp8.numerics.stored import KernelAxes

_LABEL = re.compile(r"surveyed(\d+)_matmul")


@dataclasses.dataclass(frozen=True)
class Use:
    """A module whose methods multiply by a Param, and have no site for that yet."""

    module: nnx.Module
    path: str  # the module's
    keys: Keys
    groups: int | None
    sides: tuple[int, int]
    shape: tuple[int, ...]
    """The Param's, as the methods see it: without the axes of a stack."""
    axes: KernelAxes | None = None
    """As `ParamSite.axes`."""


@dataclasses.dataclass(frozen=True)
class Survey:
    uses: dict[str, Use]
    """By the path of the layer that each would become."""
    flops: dict[str | None, int]
    """By layer. Under None are those of all other matmuls."""
    kernels: dict[str | None, set[int]]
    """The ids of the Params that those matmuls read."""


def survey(model: nnx.Module, call: Callable[[Any], object]) -> Survey:
    """Traces `call` on a copy of the model, which has shapes in place of values."""
    graphdef, params, *rest = nnx.split(model, WEIGHTS, ..., graph=True)
    paths = list(layers.matmul_layers(model))
    uses: dict[str, Use] = {}
    modules = dict(nnx.iter_modules(model, graph=True))
    # By a Param's path: the axes of each matmul that reads it, and None for any other use.
    readings: dict[str, set[KernelAxes | None]] = collections.defaultdict(set)

    def found(probe: _Probe, groups: int | None, sides: tuple[int, int]) -> str:
        name = first = path_name(probe.path + probe.keys)
        use = Use(
            modules[probe.path], path_name(probe.path), probe.keys, groups, sides, probe.shape
        )
        while name in paths and not _is_same(uses.get(name), use):
            name = f"{first}@{int(name.partition('@')[2] or 1) + 1}"  # A Param's further sites.
        if name not in paths:
            paths.append(name)
            uses[name] = use
        return f"surveyed{paths.index(name)}_matmul"

    def traced(params: nnx.State, rest: list[nnx.State]) -> None:
        copy = nnx.merge(graphdef, params, *rest)
        for i, layer in enumerate(layers.matmul_layers(copy).values()):
            _mark(layer, f"surveyed{i}_matmul")
        for path, module in list(nnx.iter_modules(copy, graph=True)):
            if path in modules and not isinstance(module, Site | nnx.List | nnx.Dict):
                probes = tuple(
                    _Probe(path, keys, found, readings[path_name(path + keys)])
                    for keys in _matrices_in(module)
                )
                setattr(module, own_params.PROBES, nnx.static(probes))
                own_params.intercept(module)
        call(copy)

    with hardware.target("cpu"):  # There, an FP8 layer is one plain matmul of the same size.
        dots = jaxprs.dots_in(jax.make_jaxpr(traced)(params, rest).jaxpr)
    for name, use in uses.items():
        if len(readings.get(name, ())) == 1 and f"{name}@2" not in uses:
            uses[name] = dataclasses.replace(use, axes=readings[name].pop())
    owners = [id(p) for _, p in nnx.to_flat_state(params) for _ in jax.tree.leaves(p)]
    result = Survey(uses, collections.Counter(), collections.defaultdict(set))
    for dot in dots:
        labels = _LABEL.findall(dot.scope)
        path = paths[int(labels[-1])] if labels else None
        result.flops[path] += dot.flops
        inputs = dot.operands[1] if labels else dot.operands[0] | dot.operands[1]
        result.kernels[path] |= {owners[i] for i in inputs if i < len(owners)}
    if not (any(result.kernels.values()) or any(path is not None for path in result.flops)):
        raise UserError(
            "trace= reached no matmul of the model that it was given. It must call its argument, "
            "as in trace=lambda model: model(x)."
        )
    return result


def _is_same(earlier: Use | None, use: Use) -> bool:
    return earlier is not None and earlier.module is use.module and earlier.groups == use.groups


def _mark(layer: Any, scope: str) -> None:
    """Labels a layer's matmul, and puts it in FP8 so that no probe takes it for one by hand."""
    if layers.obstacle(layer, 0) is None:
        site = layers.fp8_part(layer) or hooks.install(layer)
        site.set_recipe("current", layers.stack_shape(layer))
        site.scope = scope


def _matrices_in(module: nnx.Module) -> Iterator[Keys]:
    for keys, node in nnx.iter_graph(module, graph=True):
        if isinstance(node, WEIGHTS) and getattr(node.get_raw_value(), "ndim", 0) > 1:
            yield keys  # type: ignore[misc]


@dataclasses.dataclass(eq=False)
class _Probe:
    """Stands in for the site that a module could have for one Param, and reports its matmuls."""

    path: tuple
    keys: Keys
    found: Callable[["_Probe", int | None, tuple[int, int]], str]
    readings: set[KernelAxes | None]
    shape: tuple[int, ...] = ()

    def value_in(self, module: nnx.Module) -> jax.Array:
        param = own_params.param_at(module, self.keys)
        value = param[...] if isinstance(param, Compressed) else param.get_raw_value()
        self.shape = value.shape
        return value

    def takes(self, groups: int | None) -> bool:
        return len(self.shape) > 1

    def note_other_use(self) -> None:
        self.readings.add(None)

    def dense(
        self, x: jax.Array, w: jax.Array, dimensions: Any, dtype: Any, out_sharding: Any
    ) -> jax.Array:
        (_, summed), (_, batch) = dimensions
        self.readings.add(KernelAxes.of(w.ndim, summed, batch) if w.shape == self.shape else None)
        inputs = math.prod(w.shape[axis] for axis in summed)
        outputs = math.prod(n for axis, n in enumerate(w.shape) if axis not in (*summed, *batch))
        with jax.named_scope(self.found(self, None, (inputs, outputs))):
            return lax.dot_general(
                x, _hidden(w), dimensions, None, dtype, out_sharding=out_sharding
            )

    def ragged(self, x: jax.Array, w: jax.Array, sizes: jax.Array, dtype: Any) -> jax.Array:
        self.readings.add(KernelAxes(batch=(-3,)) if w.shape == self.shape else None)
        with jax.named_scope(self.found(self, len(w), (w.shape[1], w.shape[2]))):
            return lax.ragged_dot(x, _hidden(w), sizes, preferred_element_type=dtype)


def _hidden(w: jax.Array) -> jax.Array:
    """No value is followed through this, so a module further out does not claim the matmul too."""
    return jnp.negative(w)
