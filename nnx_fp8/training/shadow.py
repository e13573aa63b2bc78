"""The shadow of a step: its gradient taken again without FP8, to show what FP8 costs a run.

The loop takes one every `shadow_every` steps, and after a loss spike. It builds on the taps of
`diagnostics/taps.py`, which run each layer without FP8 and measure the error that FP8 would add.
"""

import dataclasses
import functools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from nnx_fp8.diagnostics import measurements, taps
from nnx_fp8.diagnostics.measurements import LayerHealth
from nnx_fp8.training.metrics import LogLine
from nnx_fp8.training.step import LossFn

COSINE = "shadow_grad_cosine"
# In a sound run, the cosine between the two gradients stays well above these floors, and their
# lengths stay within this factor of each other.
_FLOOR, _FLOOR_FP4, _MOST_STRETCH = 0.95, 0.8, 1.25
# A cosine has fallen if it is _FALL times as far from 1 as the median of the last _RECENT, of which
# there must be at least _FEWEST.
_FALL, _FEWEST, _RECENT = 5, 3, 10
_BROKEN = 0.3  # A relative error that no sound 8-bit product has.
_NO_ROOM = (
    "There is too little memory to take this step without FP8, so it has no shadow. Training goes "
    "on. More microbatches, or more remat, would make room."
)


class Comparison(NamedTuple):
    """The loss and gradient norm of a step without FP8, and FP8's error in each of its layers."""

    loss: float
    grad_norm: float
    layers: list[LayerHealth]
    fp8_grad_norm: float
    """The norm of the gradient that it was compared with."""
    dot: float
    """The inner product of the gradients with FP8 and without."""


@dataclasses.dataclass
class Shadow:
    """Compares a batch's gradient with FP8 and without it, and warns when the two drift apart.

    It works on copies of the model's state, so the run is unchanged. It compiles at first use.
    """

    loss_fn: LossFn
    model: nnx.Module
    wrt: Any
    """The filter for the Variables that train."""
    grad_options: Mapping[str, Any]
    others: Sequence[Any]
    """NNX objects that the loss takes after the batch."""
    one_pass: bool = False
    """Whether the run's steps cast in one pass."""

    _cosines: list[float] = dataclasses.field(default_factory=list)

    def remember(self, log: Sequence[LogLine]) -> None:
        """Keeps the latest gradient cosines in these log lines, against which a fall is judged."""
        cosines = (line.get(COSINE, math.nan) for line in log)
        self._cosines = [*self._cosines, *filter(math.isfinite, cosines)][-_RECENT:]

    def measure(self, batch: Any) -> tuple[LogLine, str | None]:
        """Takes the batch's gradient with FP8 and without. Returns metrics, and a warning or None.

        The metrics are the `shadow_` keys of the log line. There are none if memory runs out.
        """
        try:
            # Two programs, so that the two passes' activations are never in memory together.
            fp8_loss, fp8_grads = self._with_fp8(*self._state(), batch)
            found = self.without_fp8(batch, fp8_grads)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return {}, _NO_ROOM
        lengths = found.grad_norm * found.fp8_grad_norm
        both_zero = found.grad_norm == found.fp8_grad_norm == 0
        line: LogLine = {
            COSINE: min(found.dot / lengths, 1.0) if lengths else float(both_zero),
            "shadow_grad_norm_ratio": found.fp8_grad_norm / found.grad_norm if lengths else 1.0,
            "shadow_loss_gap": float(fp8_loss) - found.loss,
        }
        if not found.layers:
            return line, None
        worst = max(found.layers, key=_badness)
        line |= {"shadow_worst_layer": worst.name, "shadow_worst_error": worst.error}
        if not math.isfinite(found.grad_norm):  # The batch is at fault, and its step is skipped.
            return line, None
        has_four_bits = any(layer.recipe.has_four_bits for layer in found.layers)
        warning = _warning(line, self._cosines, worst, _FLOOR_FP4 if has_four_bits else _FLOOR)
        self.remember([line])
        return line, warning

    def without_fp8(self, batch: Any, fp8_grads: Any = None) -> Comparison:
        """Takes the batch's loss and gradient without FP8, and measures each FP8 layer's error.

        `fp8_grads` are the leaves of the gradient to compare with. By default that is its own.
        """
        loss, (own, fp8, dot), found = self._without_fp8(*self._state(), batch, fp8_grads)
        layers = [x for path, tap in found.items() for x in measurements.read(path, tap, [None])]
        return Comparison(float(loss), math.sqrt(own), layers, math.sqrt(fp8), float(dot))

    def lower(self, batch: Any) -> list[jax.stages.Lowered]:
        """Lowers the two programs that `line` runs. The model may hold only shapes."""
        first = self._with_fp8.lower(*self._state(), batch)
        weights = jax.tree.leaves(nnx.state(self.model, self.wrt, graph=True))
        return [first, self._without_fp8.lower(*self._state(), batch, weights)]

    def _state(self) -> tuple[nnx.GraphDef, nnx.State]:
        """Splits the model and `others` into the graphdef and state that the jitted passes take."""
        return nnx.split((self.model, *self.others), graph=True)

    @functools.cached_property
    def _with_fp8(self) -> Any:
        """The jitted function that returns a batch's loss and its gradient's leaves, in FP8."""

        def gradient(graphdef: nnx.GraphDef, state: nnx.State, batch: Any) -> tuple:
            model, *others = nnx.merge(graphdef, state)
            model.train()
            options = {**self.grad_options, "one_pass": self.one_pass}
            loss, grads = taps.run(self.loss_fn, model, batch, *others, wrt=self.wrt, **options)
            return _on_every_process(loss), jax.tree.leaves(grads)

        return jax.jit(gradient, static_argnums=0)

    @functools.cached_property
    def _without_fp8(self) -> Any:
        """The jitted function that gives the loss without FP8, three inner products and the taps.

        The inner products are of this gradient with itself, of FP8's with itself, and of the two.
        """

        def measure(graphdef: nnx.GraphDef, state: nnx.State, batch: Any, fp8: Any) -> tuple:
            model, *others = nnx.merge(graphdef, state)
            model.train()
            copy, found = taps.tapped_copy(model)
            wrt = taps.Sums, self.wrt
            loss, grads = taps.run(self.loss_fn, copy, batch, *others, wrt=wrt, **self.grad_options)
            sums, grads = nnx.split_state(grads, taps.Sums, ...)
            nnx.update(copy, sums)
            own = jax.tree.leaves(grads)
            fp8 = own if fp8 is None else fp8
            dots = _dot(own, own), _dot(fp8, fp8), _dot(own, fp8)
            return _on_every_process((loss, dots, found))

        return jax.jit(measure, static_argnums=0)


def _dot(first: Sequence[jax.Array], second: Sequence[jax.Array]) -> jax.Array:
    """Returns the inner product of two gradients, each a list of arrays, in float32."""

    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        wide = jnp.complex64 if jnp.iscomplexobj(a) else jnp.float32
        return jnp.sum(a.astype(wide).conj() * b.astype(wide)).real

    return jnp.sum(jnp.array([product(*pair) for pair in zip(first, second, strict=True)]))


def _on_every_process(results: Any) -> Any:
    """Replicates results over the mesh, if there is one, so that every process can read them."""
    if jax.sharding.get_abstract_mesh().empty:
        return results
    return jax.lax.with_sharding_constraint(results, jax.P())


def _badness(layer: LayerHealth) -> tuple[bool, bool, float]:
    """Returns a sort key by which the layer most harmed by FP8 is the greatest.

    A layer is judged by the error of its own products, since one layer's fault turns every
    gradient. FP8's range is wide enough to hide a scale that is far too large, so a layer that
    wastes its range ranks above all but the broken ones.
    """
    is_broken = layer.error > _BROKEN
    return is_broken, not is_broken and layer.wastes_range, layer.error


def _warning(
    line: LogLine, cosines: Sequence[float], worst: LayerHealth, floor: float
) -> str | None:
    """Returns a warning if FP8's gradient points elsewhere or has another length, and else None.

    The cosine in the log `line` must reach `floor`, and not fall far below the earlier
    `cosines`. The warning names the layer `worst`.
    """
    cosine, stretch = line[COSINE], line["shadow_grad_norm_ratio"]
    usual = statistics.median(cosines) if len(cosines) >= _FEWEST else None
    # A fall that leaves the cosine this near to 1 is harmless.
    has_fallen = usual is not None and 1 - cosine > max(_FALL * (1 - usual), (1 - floor) / 5)
    if cosine >= floor and not has_fallen and 1 / _MOST_STRETCH <= stretch <= _MOST_STRETCH:
        return None
    before = "" if usual is None else f", where {usual:.4f} was usual"
    return (
        f"FP8 is changing the gradient: its cosine to the one without FP8 is {cosine:.4f}{before}, "
        f"and it is {stretch:.3g} times as long. The worst layer is {worst.name}, with an error "
        f"of {worst.error:.2g}. `nnx-fp8 diagnose` or fp8.diagnose proposes a remedy."
    )
