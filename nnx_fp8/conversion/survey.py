"""Traces one call of a model, to learn which matmuls it has and which Params they read.

This is the `trace=` of `convert`. On a copy of the model, a probe stands in for each site that a
module could have, and `layers/interception.py` hands it the matmuls on its Param. Each matmul runs
in a numbered scope, by which `jaxprs.py` finds it again.
"""

import collections
import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from nnx_fp8.conversion import jaxprs
from nnx_fp8.errors import UserError
from nnx_fp8.layers import own_params
from nnx_fp8.layers.kinds import LayerKind, OwnParam, Stock, matmul_layers
from nnx_fp8.layers.own_params import Keys
from nnx_fp8.layers.site import Site, path_name
from nnx_fp8.layers.weights import WEIGHTS
from nnx_fp8.numerics import hardware
from nnx_fp8.numerics.stored import GROUPED_AXES, KernelAxes
from nnx_fp8.scaling.transforms import refuse_new_transforms

_LABEL = re.compile(r"surveyed(\d+)_matmul")


class _Use(NamedTuple):
    """A Param that one module's methods multiply by, and that has no site there yet."""

    path: tuple  # the module's path in the model
    keys: Keys
    shape: tuple[int, ...]  # the Param's, as the methods see it: without the axes of a stack
    groups: int | None
    sides: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Survey:
    """The matmuls that one traced call of a model reached."""

    new_layers: dict[str, LayerKind]
    """The matmuls by hand that could be converted, by the path that each would have."""
    flops: dict[str | None, int]
    """The FLOPs of each layer, by path. Those of all matmuls outside a layer are under None."""
    kernels: dict[str | None, set[int]]
    """The ids of the Params that each layer's matmuls read, under the same keys."""


def survey(model: nnx.Module, call: Callable[[Any], object]) -> Survey:
    """Traces `call(model)` on an abstract copy, and returns the matmuls that it reached.

    Nothing is computed, and `model` does not change.
    """
    refuse_new_transforms()
    graphdef, params, *rest = nnx.split(model, WEIGHTS, ..., graph=True)
    paths = list(matmul_layers(model))
    uses: dict[str, _Use] = {}
    modules = dict(nnx.iter_modules(model, graph=True))
    # By a Param's path: the axes of each matmul that reads it, and None for any other use.
    readings: dict[str, set[KernelAxes | None]] = collections.defaultdict(set)

    def found(use: _Use) -> str:
        """Gives a matmul by hand a path, and returns the named scope that identifies it."""
        name = first = path_name(use.path + use.keys)
        while name in paths and not _is_same(uses.get(name), use):
            name = f"{first}@{int(name.partition('@')[2] or 1) + 1}"  # A Param's further sites.
        if name not in paths:
            paths.append(name)
            uses[name] = use
        return f"surveyed{paths.index(name)}_matmul"

    def traced(params: nnx.State, rest: list[nnx.State]) -> None:
        copy = nnx.merge(graphdef, params, *rest)
        for i, layer in enumerate(matmul_layers(copy).values()):
            if layer.obstacle() is None:  # In FP8, so that no probe takes it for a matmul by hand.
                layer.set_recipe("current")
                layer.label(f"surveyed{i}_matmul")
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
    result = Survey({}, collections.Counter(), collections.defaultdict(set))
    for name, use in uses.items():
        read_one_way = len(readings.get(name, ())) == 1 and f"{name}@2" not in uses
        axes = readings[name].pop() if read_one_way else None
        result.new_layers[name] = _new_layer(modules[use.path], name, use, axes)
    owners = [id(p) for _, p in nnx.to_flat_state(params) for _ in jax.tree.leaves(p)]
    reached = False
    for dot in dots:
        labels = _LABEL.findall(dot.scope)
        path = paths[int(labels[-1])] if labels else None
        result.flops[path] += dot.flops
        inputs = dot.operands[1] if labels else dot.operands[0] | dot.operands[1]
        read = {owners[i] for i in inputs if i < len(owners)}
        reached = reached or bool(read or labels)
        if not dot.is_convolution:  # The report names those by their layers.
            result.kernels[path] |= read
    if not reached:
        raise UserError(
            "trace= reached no matmul of the model that it was given. It must call its argument, "
            "as in trace=lambda model: model(x)."
        )
    return result


def _is_same(earlier: _Use | None, use: _Use) -> bool:
    """Returns whether two uses of a Param can share a site: their module and groups match."""
    return earlier is not None and (earlier.path, earlier.groups) == (use.path, use.groups)


def _new_layer(owner: nnx.Module, path: str, use: _Use, axes: KernelAxes | None) -> OwnParam:
    """Returns the `OwnParam` for a matmul by hand. Its site is not yet installed in `owner`."""
    stack = own_params.param_at(owner, use.keys).shape[: -len(use.shape)]
    site = own_params.ParamSite(use.keys, stack, use.groups, use.sides, axes)
    layer = OwnParam(site, owner, path.removeprefix(path_name(use.path)).lstrip("."))
    layer.shape = use.shape if stack else ()  # Then `obstacle` checks where the stack's axes lie.
    return layer


def _matrices_in(module: nnx.Module) -> Iterator[Keys]:
    """Yields the keys that lead from `module` to each weight of rank 2 or more under it."""
    for keys, node in nnx.iter_graph(module, graph=True):
        if isinstance(node, WEIGHTS) and getattr(node.get_raw_value(), "ndim", 0) > 1:
            yield keys  # type: ignore[misc]


@dataclasses.dataclass(eq=False)
class _Probe:
    """Stands in for the site that a module could have for one Param, and reports its matmuls.

    It is an `interception.Multiplier`. It calls `found` for each matmul, and adds the kernel's axes
    in that matmul to `readings`, or None for any other use of the Param.
    """

    path: tuple
    keys: Keys
    found: Callable[[_Use], str]
    readings: set[KernelAxes | None]
    shape: tuple[int, ...] = ()

    def value_in(self, module: nnx.Module) -> jax.Array:
        value = own_params.value_to_follow(own_params.param_at(module, self.keys))
        self.shape = value.shape
        return value

    def takes(self, groups: int | None) -> bool:
        return len(self.shape) > 1

    def note_other_use(self) -> None:
        self.readings.add(None)

    def dense(
        self, x: jax.Array, w: jax.Array, dimensions: Any, dtype: Any, out_sharding: Any
    ) -> jax.Array:
        with self._noted(w, KernelAxes.in_dot(w.ndim, dimensions), None):
            return lax.dot_general(
                x, _hidden(w), dimensions, None, dtype, out_sharding=out_sharding
            )

    def ragged(self, x: jax.Array, w: jax.Array, sizes: jax.Array, dtype: Any) -> jax.Array:
        with self._noted(w, GROUPED_AXES, len(w)):
            return lax.ragged_dot(x, _hidden(w), sizes, preferred_element_type=dtype)

    def _noted(self, w: jax.Array, axes: KernelAxes, groups: int | None) -> Any:
        """Reports a matmul, and returns the named scope to run it in."""
        self.readings.add(axes if w.shape == self.shape else None)
        sides = axes.matrix_shape(w.shape)[-2:]
        return jax.named_scope(self.found(_Use(self.path, self.keys, self.shape, groups, sides)))


def _hidden(w: jax.Array) -> jax.Array:
    """Returns `-w`, which `interception` does not follow, so no outer module claims the matmul too.

    The sign does not matter, since a survey computes no values.
    """
    return jnp.negative(w)


class _Reached(Exception):
    """Raised by a stand-in hook, to end a trial call as soon as the layer calls its hook."""


def reaches_its_site(layer: LayerKind) -> bool | None:
    """Returns whether calling the layer would call its hook, or None if a trial call cannot tell.

    A subclass of a Flax layer may replace `__call__` and multiply by hand, which bypasses a hook.
    The trial is traced on a copy, so it computes and changes nothing.
    """
    if layer.site or not (isinstance(layer, Stock) and layer.has_own_call):
        return True
    stack, (graphdef, state) = layer.stack, nnx.split(layer.module, graph=True)

    def hook(*args: object, **kwargs: object) -> NoReturn:
        raise _Reached

    def unstacked(x: jax.Array) -> jax.Array:
        return x[(0,) * len(stack)] if x.shape[: len(stack)] == stack else x

    def trial(state: nnx.State) -> None:
        copy = nnx.merge(graphdef, jax.tree.map(unstacked, state))
        setattr(copy, layer.attribute, nnx.static(hook))
        parameters = inspect.signature(copy).parameters.values()
        required = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
        copy(*[jnp.zeros(layer.input_shape)] * max(len(required), 1))

    try:
        jax.eval_shape(trial, state)
    except _Reached:
        return True
    except Exception:  # The user's code may fail in any way on arguments that we made up.
        return None
    return False
