"""The cast kernel: a GPU kernel that reads a matrix once, and writes it in FP8 with its scales.

`casts.py` launches it. It can compute a gated activation or its gradient on the way. FP8 wgmma
reads only operands whose contracted axis is contiguous, so a matrix that takes part in two products
is written twice: as it is, and transposed.
"""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from nnx_fp8.backends.hopper.memory import BLOCK, HALF, WGMMA, require_whole_blocks, swizzled
from nnx_fp8.numerics.formats import Format
from nnx_fp8.numerics.quantization import Computed, scale_for

Ref = Any
Scaling = Literal["tensor", "vector", "square"]

_LARGEST_INPUTS = 3 * BLOCK * BLOCK * 4  # bytes: the gate, the value and the cotangent


def fused_cast(
    x: Computed,
    reciprocal: jax.Array | None = None,
    *,
    fmt: Format,
    scaling: Scaling,
    layouts: tuple[bool, bool] = (True, True),
) -> dict[str, jax.Array]:
    """Casts a stack of matrices, `(stack, m, n)`, to FP8 in one launch. Returns arrays by name.

    `layouts` says which of "data", `(stack, m, n)`, and "data_t", `(stack, n, m)`, to write.
    The other results depend on the scaling:

    - "tensor" multiplies by `reciprocal`, which has one entry or one for each matrix. "peaks",
      `(stack, m / 64, n / 128)`, holds the amax of each tile. XLA reduces those further.
    - "vector" scales 1 x 128 blocks along the last axis of each layout. "scale" is
      `(stack, n / 128, m)` and "scale_t" is `(stack, m / 128, n)`.
    - "square" scales 128 x 128 blocks. "scale" is `(stack, n / 128, m / 128)`, and "scale_t"
      its transpose.
    """
    stack, m, n = jax.eval_shape(Computed.value, x).shape
    require_whole_blocks(m, x.width)
    # A block's columns span two warpgroups. One alone would run out of registers.
    warpgroups = 1 if scaling == "tensor" else 2
    height, across = warpgroups * HALF, x.width // BLOCK
    sources = [
        (i, start) for i, a in enumerate(x.arrays) for start in range(0, a.shape[2], x.width)
    ]
    runs = n // x.width

    def kernel(arrays: list[Ref], given: list[Ref], out: dict[str, Ref], *scratch: Any) -> None:
        inputs, staged, peaks_smem, loaded, reduced, exchanged = scratch
        matrix, i = lax.axis_index("fp8_matrix"), lax.axis_index("fp8_row")
        j, part = lax.axis_index("fp8_column"), lax.axis_index("fp8_warpgroup")
        rows = pl.ds(i * height + part * HALF, HALF)
        for (source, start), smem in zip(sources, inputs, strict=True):
            tile = arrays[source].at[matrix, rows, pl.ds(start + j * BLOCK, BLOCK)]
            plgpu.copy_gmem_to_smem(tile, smem.at[part], loaded.at[part])
        plgpu.barrier_wait(loaded.at[part])

        def column_peaks(y: jax.Array, run: int) -> jax.Array:
            """Returns each column's amax over the rows of both warpgroups, `(128,)`."""
            # Mosaic gives all warpgroups the same scratch memory for a reduction across warps, so
            # they take turns. The interpreter does not model that memory, and would see no race.
            pl.when(part == 1)(lambda: plgpu.barrier_wait(reduced.at[run]))
            peaks = jnp.abs(y).max(0)

            def stored() -> jax.Array:
                return plgpu.load(peaks_smem.at[run], layout=WGMMA.reduce(0))

            @pl.when(part == 0)
            def _() -> None:
                peaks_smem[run] = peaks
                plgpu.barrier_arrive(reduced.at[run])

            @pl.when(part == 1)
            def _() -> None:
                peaks_smem[run] = jnp.maximum(peaks, stored())

            plgpu.barrier_arrive(exchanged.at[run])
            plgpu.barrier_wait(exchanged.at[run])
            return stored()

        def store_once(name: str, index: tuple, value: jax.Array) -> None:
            """Writes a value that both warpgroups hold, from the first of them only."""

            @pl.when(part == 0)
            def _() -> None:
                out[name][index] = value

        for run in range(runs):
            values = (plgpu.load(smem.at[part], layout=WGMMA) for smem in inputs)
            y = x.function(*(value.astype(jnp.float32) for value in values))[run]
            block = run * across + j
            columns = pl.ds(block * BLOCK, BLOCK)

            if scaling == "tensor":
                # Mosaic reduces one axis at a time.
                out["peaks"][matrix, i, block] = jnp.abs(y).max(1).max(0)
                factor = factor_t = given[0][matrix if given[0].shape[0] > 1 else 0]
            elif scaling == "square":
                scale, factor = _scales(column_peaks(y, run).max(0), fmt)
                factor_t = factor
                if layouts[0]:
                    store_once("scale", (matrix, block, i), scale)
                if layouts[1]:
                    store_once("scale_t", (matrix, i, block), scale)
            else:
                if layouts[0]:
                    scale, factor = _scales(jnp.abs(y).max(1), fmt)
                    out["scale"][matrix, block, rows] = scale
                    factor = lax.broadcast_in_dim(factor, y.shape, [0])
                if layouts[1]:
                    scale, factor_t = _scales(column_peaks(y, run), fmt)
                    store_once("scale_t", (matrix, i, columns), scale)
                    factor_t = lax.broadcast_in_dim(factor_t, y.shape, [1])

            if run:  # The previous run's copies must have read the buffers.
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            targets = {}
            if layouts[0]:
                staged["data"][part] = fmt.cast(y * factor)
                targets["data"] = out["data"].at[matrix, rows, columns]
            if layouts[1]:
                _store_transposed(staged["data_t"].at[part], fmt.cast(y * factor_t))
                targets["data_t"] = out["data_t"].at[matrix, columns, rows]
            plgpu.commit_smem()
            for name, target in targets.items():
                plgpu.copy_smem_to_gmem(staged[name].at[part], target)
        plgpu.wait_smem_to_gmem(0)

    def tiles(shape: tuple[int, int], dtype: Any) -> Any:
        """Describes a buffer in shared memory with a tile of this shape for each warpgroup."""
        row_bytes = min(128, shape[1] * jnp.dtype(dtype).itemsize)
        return plgpu.SMEM((warpgroups, *shape), dtype, transforms=swizzled(dtype, row_bytes))

    results = result_types((stack, m, n), fmt, scaling, layouts)
    staging = {"data": (HALF, BLOCK), "data_t": (BLOCK, HALF)}
    # Approximate math affects only the activations' exponential, far below FP8's rounding error.
    options = plgpu.CompilerParams(approx_math=True)
    # A gated activation's gradient in float32 leaves 3 KiB of shared memory for everything else.
    if height * BLOCK * sum(x.arrays[i].dtype.itemsize for i, _ in sources) >= _LARGEST_INPUTS:
        options = dataclasses.replace(options, reduction_scratch_bytes=1024)
    return plgpu.kernel(
        kernel,
        out_type=results,
        scratch_types=[
            [tiles((HALF, BLOCK), x.arrays[source].dtype) for source, _ in sources],
            {name: tiles(shape, fmt.dtype) for name, shape in staging.items() if name in results},
            plgpu.SMEM((runs, BLOCK), jnp.float32),
            plgpu.Barrier(num_arrivals=len(sources), num_barriers=warpgroups),
            plgpu.Barrier(num_arrivals=1, num_barriers=runs),
            plgpu.Barrier(num_arrivals=2, num_barriers=runs),
        ],
        grid=(stack, m // height, across),
        grid_names=("fp8_matrix", "fp8_row", "fp8_column"),
        num_threads=warpgroups,
        thread_name="fp8_warpgroup",
        compiler_params=options,
        kernel_name=f"fp8_cast_{scaling}",
    )(list(x.arrays), [] if reciprocal is None else [reciprocal])


def result_types(
    shape: tuple[int, int, int], fmt: Format, scaling: Scaling, layouts: tuple[bool, bool]
) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the shape and dtype of each result of `fused_cast`, by name."""
    stack, m, n = shape
    results = {}
    if scaling == "tensor":
        results["peaks"] = jax.ShapeDtypeStruct((stack, m // HALF, n // BLOCK), jnp.float32)
    for wanted, suffix, (rows, depth) in zip(layouts, ("", "_t"), [(m, n), (n, m)], strict=True):
        if wanted:
            results[f"data{suffix}"] = jax.ShapeDtypeStruct((stack, rows, depth), fmt.dtype)
        if wanted and scaling != "tensor":
            scales = stack, depth // BLOCK, rows if scaling == "vector" else rows // BLOCK
            results[f"scale{suffix}"] = jax.ShapeDtypeStruct(scales, jnp.float32)
    return results


def _scales(amax: jax.Array, fmt: Format) -> tuple[jax.Array, jax.Array]:
    """Returns the scale for `amax` and its reciprocal. The scale is NaN if `amax` is not finite."""
    scale, reciprocal = scale_for(amax, fmt)
    return jnp.where(amax < jnp.inf, scale, jnp.nan), reciprocal


def _store_transposed(smem: Ref, values: jax.Array) -> None:
    """Writes a tile of FP8 values into shared memory, transposed."""
    # Mosaic transposes only 16- and 32-bit values, and float16 holds every FP8 value.
    wide = plgpu.layout_cast(values.astype(jnp.float16), plgpu.Layout.WGMMA_TRANSPOSED)
    smem.transpose((1, 0))[...] = wide.astype(values.dtype)
