"""What every FP8 layer shares: a recipe, its metas, and the choice of scales for a call."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from nnx_fp8 import dots, hardware
from nnx_fp8.errors import UserError, warn_once
from nnx_fp8.matmul import Histories, Plan
from nnx_fp8.quantization import require_real
from nnx_fp8.recipes import DelayedScaling, Operand, Recipe, RecipeLike, resolve
from nnx_fp8.scaling import max_dtype
from nnx_fp8.scaling.meta import Fp8Meta

OPERANDS: tuple[Operand, ...] = ("input", "kernel", "grad")


class Fp8Layer(nnx.Module):
    """A layer with one FP8 matmul. With delayed scaling it holds a meta for each operand."""

    recipe: Recipe | None = None
    input_meta: Fp8Meta
    kernel_meta: Fp8Meta
    grad_meta: Fp8Meta
    _label = ""  # set by `verify`, to find this layer again in a compiled program

    def _init_scaling(self, recipe: RecipeLike) -> None:
        self.deterministic = False  # the attribute that Module.eval() and .train() set
        self._set_recipe(recipe)

    def _set_recipe(self, recipe: RecipeLike, stack: tuple[int, ...] = ()) -> None:
        """`stack` is the leading shape of a layer that `nnx.vmap` has stacked."""
        for operand in self._metas():
            delattr(self, f"{operand}_meta")
        self.recipe = resolve(recipe)
        self._set_frozen(False)
        if isinstance(self.recipe, DelayedScaling):
            for operand in OPERANDS:
                meta = Fp8Meta.empty(self.recipe, operand, stack + self._scale_shape(operand))
                setattr(self, f"{operand}_meta", nnx.data(meta))

    def _set_frozen(self, frozen: bool) -> None:
        self.frozen = frozen

    def _scale_shape(self, operand: Operand) -> tuple[int, ...]:
        return ()

    def _metas(self) -> dict[Operand, Fp8Meta]:
        if not isinstance(self.recipe, DelayedScaling):
            return {}
        return {operand: getattr(self, f"{operand}_meta") for operand in OPERANDS}

    def set_view(self, deterministic: bool | None = None) -> None:
        """For `nnx.view`.

        Args:
            deterministic: If True, as after `eval()`, a gradient records no amax.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _dot(
        self,
        x: jax.Array,
        w: jax.Array,
        dimension_numbers: lax.DotDimensionNumbers,
        dtype: DTypeLike,
        out_sharding: Any = None,
    ) -> jax.Array:
        plan, histories = self._plan(x, w, dtype)
        contracted, batch = (tuple(tuple(map(int, a)) for a in pair) for pair in dimension_numbers)
        options = {"dimensions": (contracted, batch), "out_sharding": out_sharding}
        with self._scope():
            return dots.dot_general(x, w, histories, plan=plan, **options)

    def _scope(self) -> contextlib.AbstractContextManager:
        return jax.named_scope(self._label + ("fp8_matmul" if self.recipe else "matmul"))

    def _plan(self, x: jax.Array, w: jax.Array, dtype: DTypeLike) -> tuple[Plan, Histories]:
        assert self.recipe is not None
        require_real(x, w)
        if not jnp.issubdtype(dtype, jnp.floating):
            raise UserError(f"An FP8 matmul returns floats, not {dtype}. Cast its operands first.")
        device = hardware.current(x)
        if device.platform != "cpu" and not device.runs_natively(self.recipe):
            warn_once(device.describe(self.recipe))

        # Recorded scales are used only while they are kept up, or frozen on purpose. Anywhere
        # else they may be stale, and would clip silently.
        values = {operand: meta.get_value() for operand, meta in self._metas().items()}
        training = bool(values) and not self.deterministic
        recording = training and any(map(max_dtype.is_tracked, values.values()))
        if recording:
            histories = Histories(**values)
        elif values and self.frozen:
            histories = Histories(self.input_meta.amax_history, self.kernel_meta.amax_history)
        else:
            histories = Histories()
        missed = training and not (recording or self.frozen)
        return Plan(self.recipe, device, jnp.dtype(dtype), missed), histories


def layers_in(node: Any) -> Iterator[tuple[str, Fp8Layer]]:
    """Each layer under `node` that has a recipe, with its path."""
    for path, layer in nnx.iter_graph(node, graph=True):
        if isinstance(layer, Fp8Layer) and layer.recipe is not None:
            yield path_name(path), layer


def path_name(path: tuple) -> str:
    """A path as users write it: "blocks.0.mlp.up". A hook goes by the name of its layer."""
    if path and path[-1] in ("dot_general", "einsum_op"):
        path = path[:-1]
    return ".".join(map(str, path))
