"""Checks our GPU kernels against XLA on the attached GPU, before a model may use them.

The interpreter and the compiler cannot show everything: not the order of wgmma instructions, the
tensor cores' accumulation, or a fault in code generation. So `backends.choose` calls `checked`,
which runs each GPU kernel once beside XLA. The benchmark times the same cases.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnx_fp8.backends.base import KERNEL_GRAD
from nnx_fp8.backends.hopper.backend import Hopper
from nnx_fp8.backends.xla import Xla
from nnx_fp8.errors import UserError
from nnx_fp8.numerics.activations import Gated
from nnx_fp8.numerics.comparing import decibels, outside_traces
from nnx_fp8.numerics.hardware import Hardware
from nnx_fp8.numerics.quantization import quantize_along
from nnx_fp8.recipes import BlockScaling, DelayedScaling, Recipe, Role
from nnx_fp8.scaling.records import Record

# XLA emulates a block-scaled product in bfloat16, which leaves about 50 dB. FP8's own rounding is
# under 32 dB below the signal, so a skipped or misplaced scale cannot pass.
MIN_AGREEMENT_DB = 40.0


@dataclasses.dataclass(frozen=True)
class Case:
    """A test case for one GPU kernel. `run(backend, *operands())` takes `Hopper` or `Xla`."""

    name: str
    run: Callable[..., Any]
    operands: Callable[[], tuple]
    """Builds the operands of `run`, on the default device."""
    flops: int = 0


def checked(device: Hardware) -> Hopper:
    """Returns the Hopper back end, or raises `UserError` if its GPU kernels disagree with XLA.

    The comparison runs once in a process, and not at all for a GPU that is only compiled for.
    """
    if device.attached and (wrong := _disagreements(device)):
        raise UserError(
            f"On this GPU, with jax {jax.__version__}, these kernels of nnx-fp8 disagree with XLA: "
            f"{'; '.join(wrong)}. Drop --kernels, or call fp8.hardware.use_kernels(False)."
        )
    return Hopper(device)


def cases(rows: int = 768, inputs: int = 640, outputs: int = 256, count: int = 3) -> Iterator[Case]:
    """Yields a case for every kind of cast and product, for this layer size and `count` experts.

    At the default size the matmul takes more steps than its pipeline has stages. The second expert
    gets no rows.
    """
    block, delayed, gate = BlockScaling(), DelayedScaling(), Gated("silu")
    tiles = rows // 128

    def cast(name: str, recipe: Recipe, role: Role, source: Callable, *shapes: tuple) -> Case:
        def run(backend: Xla, history: jax.Array, *arrays: jax.Array) -> Any:
            record = Record(history, "classic") if recipe is delayed else None
            return backend.cast(source(*arrays), role, recipe.table().casts(role), record)

        dtype = jnp.float32 if role == "kernel" else jnp.bfloat16
        return Case(name, run, lambda: (jnp.full(1, 50.0), *(_uneven(s, dtype) for s in shapes)))

    gradient = (rows, 2 * outputs), (rows, outputs)
    for recipe, scaling in ((delayed, "per-tensor"), (block, "block")):
        yield cast(f"{scaling} cast of a kernel", recipe, "kernel", lambda w: w, (inputs, outputs))
        yield cast(f"{scaling} cast of SwiGLU", recipe, "input", gate.output, gradient[0])
        yield cast(f"{scaling} cast of SwiGLU's gradient", recipe, "grad", gate.gradient, *gradient)

    def product(name: str, recipe: Recipe, summed: bool, a: tuple, b: tuple) -> Case:
        contract = KERNEL_GRAD if summed else (-1, -2)
        casts = recipe.cast("input"), recipe.cast("grad" if summed else "kernel")

        def operands() -> tuple:
            sides = zip((a, b), casts, contract, strict=True)
            lhs, rhs = (quantize_along(_uneven(shape), c, axis) for shape, c, axis in sides)
            # Stored with the contracted axis last, as the cast kernel would have left them.
            data = lhs.data.mT if summed else lhs.data, rhs.data.mT
            groups = np.arange(tiles) * count // tiles
            return data, (lhs, rhs), jnp.asarray(np.where(groups == 1, 0, groups), jnp.int32)

        def run(backend: Xla, data: tuple, like: tuple, groups: jax.Array) -> jax.Array:
            lhs = dataclasses.replace(like[0], data=data[0].mT if summed else data[0])
            rhs = dataclasses.replace(like[1], data=data[1].mT)
            if len(a) == 2:
                return backend.product(lhs, rhs, contract, False, jnp.bfloat16)
            return backend.grouped_product(lhs, rhs, contract, False, jnp.bfloat16, groups, count)

        return Case(name, run, operands, 2 * rows * inputs * outputs)

    x, w, dy = (rows, inputs), (inputs, outputs), (rows, outputs)
    yield product("block product", block, False, x, w)
    yield product("block product for a kernel's gradient", block, True, x, dy)
    x_tiles, dy_tiles = (tiles, 128, inputs), (tiles, 128, outputs)
    for recipe, scaling in ((delayed, "per-tensor"), (block, "block")):
        yield product(f"{scaling} product by group", recipe, False, x_tiles, (count, *w))
        yield product(f"{scaling} product summed by group", recipe, True, x_tiles, dy_tiles)


def agreement(case: Case, device: Hardware) -> float:
    """Runs a case on both back ends, and returns the lowest signal-to-noise ratio, in dB."""

    def results(backend: Xla) -> Any:
        out = jax.jit(functools.partial(case.run, backend))(*operands)
        if isinstance(out, jax.Array):
            return out
        return out.along_rows.dequantize(), out.along_columns.dequantize(), out.amax

    operands = case.operands()
    return decibels(results(Hopper(device)), results(Xla(device)))


@functools.cache
def _disagreements(device: Hardware) -> list[str]:
    """Runs all cases on the GPU, and returns the name and the score of each that fails."""
    scores = outside_traces(lambda: {case.name: agreement(case, device) for case in cases()})
    return [f"{name} ({db:.0f} dB)" for name, db in scores.items() if not db >= MIN_AGREEMENT_DB]


def _uneven(shape: tuple[int, ...], dtype: Any = jnp.float32) -> jax.Array:
    """Returns a random array whose rows and columns vary in magnitude, to show a wrong scale."""
    rng = np.random.default_rng(shape)
    sizes = rng.uniform(0.2, 2, (*shape[:-1], 1)) * rng.uniform(0.2, 2, shape[-1])
    return jnp.asarray(rng.standard_normal(shape, np.float32) * sizes.astype(np.float32), dtype)
