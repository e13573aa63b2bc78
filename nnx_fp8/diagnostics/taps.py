"""Measuring what FP8 would do to each matmul, while the model itself runs in full precision.

A tap stands in for a layer's FP8 matmul. Like an amax, its measurements exist only in the
backward pass and leave as a cotangent. They are all sums, which is just how autodiff merges
the uses of a layer.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from nnx_fp8 import autodiff, conversion, hardware, tiles
from nnx_fp8.errors import UserError
from nnx_fp8.layers.base import OPERANDS, Fp8Layer, layers_in
from nnx_fp8.matmul import Histories, Plan, cast_operand
from nnx_fp8.recipes import DelayedScaling, Operand, Recipe
from nnx_fp8.scaling.meta import Fp8Meta
from nnx_fp8.scaling.transforms import observation, vary_alike

PRODUCTS = ("output", "input_grad", "kernel_grad")
# The sums that a tap keeps for each recipe. Energies are sums of squares.
_SUMS = (
    *(f"{o}_{what}" for o in OPERANDS for what in ("count", "clipped", "flushed")),
    *(f"{name}_{what}" for name in (*OPERANDS, *PRODUCTS) for what in ("energy", "noise")),
    "loss_noise",
)


class Sums(nnx.Variable):
    """Zeros, whose gradient is the measurement."""


class Tap(nnx.Module):
    """Replaces `Fp8Layer._plan`. The first recipe is the layer's own."""

    def __init__(self, layer: Fp8Layer, candidates: Sequence[Recipe], stack: tuple[int, ...]):
        assert layer.recipe is not None
        self.recipes = (layer.recipe, *candidates)
        self.grouped = bool(layer._scale_shape("kernel"))
        # Plain arrays: these are the next step's scales, and nothing is recorded into them.
        self.histories = nnx.data(Histories(*(m.amax_history for m in layer._metas().values())))
        once = DelayedScaling(history_len=1)
        self.amaxes = nnx.Dict({o: Fp8Meta.empty(once, o, stack) for o in OPERANDS})
        shape = (*stack, len(self.recipes))
        self.sums = nnx.Dict({name: Sums(jnp.zeros(shape, jnp.float32)) for name in _SUMS})

    def __call__(self, x: jax.Array, w: jax.Array, dtype: DTypeLike) -> tuple[Plan, Any]:
        plan = _TapPlan(
            self.recipes[0],
            hardware.current(x),
            jnp.dtype(dtype),
            candidates=self.recipes[1:],
            rows=len(x) if self.grouped else None,
        )
        amaxes = [self.amaxes[operand].get_value() for operand in OPERANDS]
        return plan, (self.histories, amaxes, {name: self.sums[name][...] for name in _SUMS})


def tapped_copy(model: nnx.Module, candidates: Sequence[Recipe] = ()) -> tuple[Any, dict[str, Tap]]:
    """A copy of `model` with a tap on each FP8 layer, and those taps by the layers' paths."""
    copy, taps = nnx.clone(model, graph=True), {}
    for path, layer in conversion.matmul_layers(copy).items():
        part = conversion.fp8_part(layer)
        if part is not None and part.recipe is not None:
            taps[path] = Tap(part, candidates, conversion.stack_shape(layer))
            part._plan = nnx.data(taps[path])  # type: ignore[method-assign]
    return copy, taps


def run(loss_fn: Callable, model: Any, *batch: Any, wrt: Any = Sums, **options: Any) -> Any:
    """The loss and its gradient, which for a tapped model holds the measurements."""

    def loss_alone(*args: Any) -> jax.Array:
        result = loss_fn(*args)
        return result[0] if isinstance(result, tuple) else result

    step = autodiff.value_and_grad(loss_alone, argnums=nnx.DiffState(0, wrt), **options)
    return step(model, *batch)


def saturation_meter(
    loss_fn: Callable, model: nnx.Module, **options: Any
) -> Callable[[Any], dict[str, jax.Array]]:
    """A function of a batch: the largest shares that any layer would now clip and flush."""

    @jax.jit(static_argnums=0)
    def measure(graphdef: nnx.GraphDef, state: nnx.State, batch: Any) -> dict[str, jax.Array]:
        copy, taps = tapped_copy(nnx.merge(graphdef, state))
        copy.train()
        nnx.update(copy, run(loss_fn, copy, batch, **options)[1])

        def share(tap: Tap, operand: Operand, what: str) -> jax.Array:
            count = jnp.maximum(tap.sums[f"{operand}_count"][...], 1)
            return jnp.max(tap.sums[f"{operand}_{what}"][...] / count)

        return {
            f"{operand}_{what}": jnp.array([share(t, operand, what) for t in taps.values()]).max()
            for operand in OPERANDS
            for what in ("clipped", "flushed")
        }

    if not any(layers_in(model)):
        raise UserError(
            "There is no FP8 layer to watch. Choose a recipe, or drop saturation_every."
        )
    return lambda batch: measure(*nnx.split(model, graph=True), batch)


@dataclasses.dataclass(frozen=True)
class _TapPlan(Plan):
    candidates: tuple[Recipe, ...] = ()
    rows: int | None = None  # of a grouped layer, before padding

    def matmul(
        self, x: jax.Array, w: jax.Array, histories: Any, groups: jax.Array | None = None
    ) -> jax.Array:
        recorded, amaxes, sums = histories
        x, w, sums = vary_alike((x, w, sums), groups)
        y = _plain(x, w.astype(x.dtype), groups).astype(self.dtype)
        return _observed(self, y, (x, w, recorded, groups), amaxes, sums)


def _plain(x: jax.Array, w: jax.Array, groups: jax.Array | None) -> jax.Array:
    return x @ w if groups is None else tiles.plain_matmul(x, w, groups)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _observed(plan: _TapPlan, y: jax.Array, operands: Any, amaxes: Any, sums: Any) -> jax.Array:
    return y


def _observe(plan: _TapPlan, kept: Any, dy: jax.Array) -> tuple[Any, ...]:
    (x, w, recorded, groups), amaxes = kept
    tensors = [a.astype(jnp.float32) for a in (x, w, dy)]
    with jax.default_matmul_precision("highest"):
        exact = _products(lambda x, w: _plain(x, w, groups), *tensors)
    rows = [_measure(plan, plan.recipe, recorded, tensors, exact, groups)]
    rows += [_measure(plan, r, Histories(), tensors, exact, groups) for r in plan.candidates]
    sums = {name: jnp.stack([row[name] for row in rows]).astype(jnp.float32) for name in _SUMS}
    seen = [observation(jnp.abs(a).max(initial=0), m) for a, m in zip(tensors, amaxes, strict=True)]
    return dy, None, seen, sums


_observed.defvjp(lambda plan, y, operands, amaxes, sums: (y, (operands, amaxes)), _observe)


def _measure(
    tap: _TapPlan,
    recipe: Recipe,
    histories: Histories,
    tensors: list[jax.Array],
    exact: Sequence[jax.Array],
    groups: jax.Array | None,
) -> dict[str, jax.Array]:
    plan, sums = Plan(recipe, tap.hardware, jnp.float32), {}
    for operand, a, history in zip(OPERANDS, tensors, histories, strict=True):
        casts = cast_operand(plan, a, operand, history, groups)
        q = casts.along_columns if operand == "kernel" else casts.along_rows
        # With a hair's room, since amax / scale may round to just above the format's maximum.
        top = tap.hardware.format(recipe, operand).max * (1 + 2**-20)
        limits = dataclasses.replace(q, data=jnp.full_like(a, top)).dequantize()
        count = a.size if tap.rows is None or operand == "kernel" else tap.rows * a.shape[-1]
        sums[f"{operand}_count"] = jnp.full_like(a, count, shape=())
        sums[f"{operand}_clipped"] = jnp.sum(jnp.abs(a) > limits, dtype=jnp.float32)
        sums[f"{operand}_flushed"] = jnp.sum((q.data == 0) & (a != 0), dtype=jnp.float32)
        sums |= _energies(operand, q.dequantize(), a)

    rounded = _products(lambda x, w: plan.matmul(x, w, histories, groups), *tensors)
    for name, actual, expected in zip(PRODUCTS, rounded, exact, strict=True):
        sums |= _energies(name, actual, expected)
    # To first order, a row's error changes the loss by its dot product with that row's gradient.
    sums["loss_noise"] = jnp.sum(jnp.sum((rounded[0] - exact[0]) * tensors[2], axis=-1) ** 2)
    return sums


def _products(matmul: Callable, x: jax.Array, w: jax.Array, dy: jax.Array) -> list[jax.Array]:
    y, pull_back = jax.vjp(matmul, x, w)
    return [y, *pull_back(dy)]


def _energies(name: str, actual: jax.Array, expected: jax.Array) -> dict[str, jax.Array]:
    noise = jnp.sum((actual - expected) ** 2)
    return {f"{name}_energy": jnp.sum(expected**2), f"{name}_noise": noise}
