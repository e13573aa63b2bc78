"""Measures what FP8 would do to each matmul, while the model itself runs in full precision.

A tap replaces a layer's FP8 matmul on a copy of the model, for `diagnose` and the trainer's
monitors. Like an amax, its measurements exist only in the backward pass, and leave as a cotangent.
They are all sums, since adding is how autodiff merges the uses of a layer.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from nnx_fp8.autodiff import gradients
from nnx_fp8.errors import UserError
from nnx_fp8.layers.kinds import matmul_layers
from nnx_fp8.layers.site import Site, sites_in
from nnx_fp8.numerics import hardware
from nnx_fp8.numerics.formats import FORMATS
from nnx_fp8.numerics.quantization import Quantized
from nnx_fp8.ops.matmul import Matmul, Records, Request
from nnx_fp8.ops.ragged import Grouped
from nnx_fp8.recipes import ROLES, DelayedScaling, Recipe, Role, Table
from nnx_fp8.scaling.meta import Fp8Meta
from nnx_fp8.scaling.records import Record
from nnx_fp8.scaling.transforms import observation, vary_alike

PRODUCTS = ("output", "input_grad", "kernel_grad")
# The sums that a tap keeps for each recipe. Energies are sums of squares.
_SUMS = (
    *(f"{o}_{what}" for o in ROLES for what in ("count", "clipped", "flushed", "high")),
    *(f"{name}_{what}" for name in (*ROLES, *PRODUCTS) for what in ("energy", "noise")),
    "loss_noise",
)
# A value is "high" if it is within this factor of being clipped. With a sound scale, some are.
_HIGH = 256


class Sums(nnx.Variable):
    """A Variable of zeros, whose gradient carries one of a tap's sums out of the backward pass."""


class Tap(nnx.Module):
    """A site's observer, which runs its matmul without FP8 and measures what each recipe would do.

    `recipes` holds the site's own recipe and then the candidates. Each of `sums` has the shape
    `(*stack, len(recipes))`, and its gradient is the measurement.
    """

    def __init__(self, site: Site, candidates: Sequence[Recipe], stack: tuple[int, ...]):
        assert site.recipe is not None
        self.recipes = (site.recipe, *candidates)
        # Judge delayed scaling by the records that the next step would use. They are held as plain
        # arrays, so that nothing is recorded into them.
        records = {role: Record(m.amax_history, "safe") for role, m in site.metas().items()}
        serving = site.fixed_scales and site.deterministic
        self.records = nnx.data(site.fixed_records() if serving else Records(**records))
        once = DelayedScaling(history_len=1)
        self.amaxes = nnx.Dict({role: Fp8Meta.empty(once, role, stack) for role in ROLES})
        shape = (*stack, len(self.recipes))
        self.sums = nnx.Dict({name: Sums(jnp.zeros(shape, jnp.float32)) for name in _SUMS})

    def __call__(self, matmul: Matmul) -> Matmul:
        """Returns the measuring matmul to run in place of the site's own."""
        amaxes = [self.amaxes[role].get_value() for role in ROLES]
        return _Tapped(
            matmul.table,
            matmul.backend,
            matmul.compute_dtype,
            self.records,
            candidates=tuple(map(hardware.current().table, self.recipes[1:])),
            amaxes=amaxes,
            sums={name: self.sums[name][...] for name in _SUMS},
        )


def tapped_copy(model: nnx.Module, candidates: Sequence[Recipe] = ()) -> tuple[Any, dict[str, Tap]]:
    """Returns a copy of `model` with a tap on each FP8 layer, and those taps by path."""
    copy, taps = nnx.clone(model, graph=True), {}
    for path, layer in matmul_layers(copy).items():
        if layer.site and layer.recipe:
            taps[path] = Tap(layer.site, candidates, layer.stack)
            layer.site.observer = nnx.data(taps[path])
    return copy, taps


def run(loss_fn: Callable, model: Any, *batch: Any, wrt: Any = Sums, **options: Any) -> Any:
    """Returns `loss_fn(model, *batch)`, without any aux, and its gradient for the `wrt` Variables.

    For a tapped model, the gradient for `Sums` holds the measurements. `options` go to
    `fp8.value_and_grad`.
    """

    def loss_alone(*args: Any) -> jax.Array:
        result = loss_fn(*args)
        return result[0] if isinstance(result, tuple) else result

    step = gradients.value_and_grad(loss_alone, argnums=nnx.DiffState(0, wrt), **options)
    return step(model, *batch)


def saturation_meter(
    loss_fn: Callable, model: nnx.Module, *others: Any, **options: Any
) -> Callable[[Any], dict[str, jax.Array]]:
    """Returns a function of a batch that measures how many values FP8 would clip or flush.

    That function reads the model's current state, and returns the largest share in any layer, under
    keys such as "input_clipped" and "grad_flushed". `others` are NNX objects that the loss takes
    after the batch.
    """

    @jax.jit(static_argnums=0)
    def measure(graphdef: nnx.GraphDef, state: nnx.State, batch: Any) -> dict[str, jax.Array]:
        model, *others = nnx.merge(graphdef, state)
        model.train()
        copy, taps = tapped_copy(model)
        nnx.update(copy, run(loss_fn, copy, batch, *others, **options)[1])

        def share(tap: Tap, operand: Role, what: str) -> jax.Array:
            count = jnp.maximum(tap.sums[f"{operand}_count"][...], 1)
            return jnp.max(tap.sums[f"{operand}_{what}"][...] / count)

        return {
            f"{operand}_{what}": jnp.array([share(t, operand, what) for t in taps.values()]).max()
            for operand in ROLES
            for what in ("clipped", "flushed")
        }

    if not any(sites_in(model)):
        raise UserError(
            "There is no FP8 layer to watch. Choose a recipe, or drop saturation_every."
        )
    return lambda batch: measure(*nnx.split((model, *others), graph=True), batch)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class _Tapped(Matmul):
    """Multiplies without FP8, and measures in the backward pass what FP8 would have done."""

    candidates: tuple[Table, ...] = dataclasses.field(metadata={"static": True})
    amaxes: list[jax.Array]
    sums: dict[str, jax.Array]

    def __call__(self, x: Any, w: Any, request: Request) -> jax.Array:
        x, w, sums = vary_alike((x, w, self.sums), self.backend)
        y = Matmul(Table(), self.backend, self.compute_dtype)(x, w, Request(request.dtype))
        judged = [Matmul(self.table, self.backend, self.compute_dtype, self.records)]
        judged += [Matmul(t, self.backend, self.compute_dtype) for t in self.candidates]
        return _observed(y, (x, w, judged), self.amaxes, sums)


@jax.custom_vjp
def _observed(y: jax.Array, operands: Any, amaxes: Any, sums: Any) -> jax.Array:
    """Returns `y` unchanged. Its backward pass, `_observe`, takes the measurements."""
    return y


def _observe(saved: Any, dy: jax.Array) -> tuple[Any, ...]:
    """Passes `dy` on, and returns the measurements as the cotangents of the amaxes and the sums."""
    (x, w, judged), amaxes = saved
    tensors = [a.astype(jnp.float32) for a in (x, w, dy)]
    with jax.default_matmul_precision("high"):  # TF32 on a GPU, a hundred times finer than FP8
        exact = _products(Matmul(Table(), judged[0].backend, jnp.float32), *tensors)
    rows = [_measure(matmul, tensors, exact) for matmul in judged]
    sums = {name: jnp.stack([row[name] for row in rows]).astype(jnp.float32) for name in _SUMS}
    seen = [observation(jnp.abs(a).max(initial=0), m) for a, m in zip(tensors, amaxes, strict=True)]
    return dy, None, seen, sums


_observed.defvjp(lambda y, operands, amaxes, sums: (y, (operands, amaxes)), _observe)


def _measure(
    matmul: Matmul, tensors: list[jax.Array], exact: Sequence[jax.Array]
) -> dict[str, jax.Array]:
    """Returns each of `_SUMS` for one recipe's matmul.

    `tensors` are the input, the kernel and the output's gradient. `exact` holds their three
    products without FP8.
    """
    sums = {}
    for role, a in zip(ROLES, tensors, strict=True):
        count: Any = a.size
        if isinstance(matmul.backend, Grouped) and role != "kernel":
            count = matmul.backend.groups.rows * a.shape[-1]
        values, limits = _rounded(matmul, a, role)
        sums[f"{role}_count"] = jnp.full_like(a, count, shape=())
        sums[f"{role}_clipped"] = jnp.sum(jnp.abs(a) > limits, dtype=jnp.float32)
        sums[f"{role}_flushed"] = jnp.sum((values == 0) & (a != 0), dtype=jnp.float32)
        sums[f"{role}_high"] = jnp.sum(jnp.abs(a) * _HIGH > limits, dtype=jnp.float32)
        sums |= _energies(role, values, a)

    rounded = _products(matmul, *tensors)
    for name, actual, expected in zip(PRODUCTS, rounded, exact, strict=True):
        sums |= _energies(name, actual, expected)
    # To first order, a row's error changes the loss by its dot product with that row's gradient.
    sums["loss_noise"] = jnp.sum(jnp.sum((rounded[0] - exact[0]) * tensors[2], axis=-1) ** 2)
    return sums


def _rounded(matmul: Matmul, a: jax.Array, role: Role) -> tuple[jax.Array, jax.Array]:
    """Returns `a` as rounded for its first FP8 product, and the magnitudes above which it clips.

    A tensor that is never cast, or only after a rotation, comes back unchanged.
    """
    operand = matmul.cast(a, role)
    layouts = [
        *zip(matmul.table.casts(role), (operand.along_rows, operand.along_columns), strict=True)
    ]
    for cast, q in reversed(layouts) if role == "kernel" else layouts:
        if cast and not cast.hadamard and isinstance(q, Quantized):
            # Allow a little more, since amax / scale may round to just above the format's maximum.
            top = FORMATS[cast.format].max * (1 + 2**-20)
            return q.dequantize(), dataclasses.replace(q, data=jnp.full_like(a, top)).dequantize()
    return a, jnp.abs(a)


def _products(matmul: Matmul, x: jax.Array, w: jax.Array, dy: jax.Array) -> list[jax.Array]:
    """Returns the three products of `matmul`: the output, and the gradients for `x` and for `w`."""
    y, pull_back = jax.vjp(lambda x, w: matmul(x, w, Request(jnp.float32)), x, w)
    return [y, *pull_back(dy)]


def _energies(name: str, actual: jax.Array, expected: jax.Array) -> dict[str, jax.Array]:
    """Returns sums of squares: `{name}_energy` of `expected`, and `{name}_noise` of the error."""
    noise = jnp.sum((actual - expected) ** 2)
    return {f"{name}_energy": jnp.sum(expected**2), f"{name}_noise": noise}
