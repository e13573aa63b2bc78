"""--dry-run: whether a job fits its GPUs, and whether FP8 should pay, from a compile alone."""

import dataclasses
import math
import re
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from nnx_fp8 import sharding
from nnx_fp8.data import load_tokenizer
from nnx_fp8.data.tasks import TextOptions
from nnx_fp8.diagnostics import hlo, offline, ptx
from nnx_fp8.models import GPT, GPTConfig, ViT
from nnx_fp8.models.loading import Source
from nnx_fp8.recipes import Recipe
from nnx_fp8.scripts import devices, launch
from nnx_fp8.scripts.flags import Flags, RunOptions
from nnx_fp8.training.config import OptimizerConfig, TrainConfig
from nnx_fp8.training.loop import takes_one_pass
from nnx_fp8.training.optimizer import make_chain
from nnx_fp8.training.processes import say
from nnx_fp8.training.step import make_step, state_arrays

_GPUS_IN_A_MACHINE = 8
# JAX takes this share of a GPU's memory by default. Above the second, CUDA itself runs short.
_DEFAULT_SHARE, _LARGEST_SHARE = 0.75, 0.95


class _Compiled(NamedTuple):
    program: hlo.Program
    state_mib: float
    """Each device's weights and optimizer state."""
    lines: list[str]


def dry_run(flags: Flags, kind: Any) -> None:
    options = flags.build(RunOptions)
    if options.target:  # Or JAX looks for a real GPU, and prints a traceback where there is none.
        jax.config.update("jax_platforms", "cpu")
    source = launch.open_init_from(flags, kind)
    config, notes = _architecture(flags, kind, source)
    mesh = _mesh(flags)
    devices.check_batch_size(flags, mesh)
    count, device = (mesh.size, mesh.devices.flat[0]) if mesh else (1, jax.devices()[0])
    gpu = offline.gpu_named(device.device_kind)
    print(f"Compiling a step for {count} x {device.device_kind}...", file=sys.stderr)
    ours = _compile(flags, config, source, flags.recipe(), mesh)
    axes = ",".join(f"{axis}={n}" for axis, n in (mesh.shape if mesh else {}).items() if n > 1)
    lines = [
        f"Dry run on {count} x {device.device_kind}{f' ({axes})' * bool(axes)}, with a batch of "
        f"{options.batch_size}. Nothing was run or written.",
        *ours.lines,
        f"Memory of each device (compiled): {_gb(ours.program.total_mib)}, of which "
        f"{_gb(ours.state_mib)} are weights and optimizer state.",
    ]
    if gpu is None:
        say(
            "\n".join([*lines, *notes, "For a GPU's figures, add --target, such as --target h100."])
        )
        return
    lines.append(_verdict(flags, config, ours, gpu))
    matmuls = ours.program.matmuls
    share = sum(m.flops for m in matmuls if m.runs_in_fp8) / sum(m.flops for m in matmuls)
    ms = offline.modelled_ms(gpu, ours.program)
    lines += [
        f"FP8 share of the matmul FLOPs (compiled): {share:.1%}.",
        f"Traffic outside matmuls (compiled): {_gb(ours.program.other_mib)} on each device.",
        f"Step (modelled): {ms:,.1f} ms.",
    ]
    say("\n".join(lines))
    if flags.recipe() is not None:
        plain = _compile(flags, dataclasses.replace(config, dtype="bfloat16"), source, None, mesh)
        plain_ms = offline.modelled_ms(gpu, plain.program)
        say(
            f"The same in BF16: {_gb(plain.program.total_mib)} of memory, "
            f"{_gb(plain.program.other_mib)} of traffic, {plain_ms:,.1f} ms. "
            f"This job should be {plain_ms / ms:.2f} times as fast."
        )
    notes.append("Times take the data sheet's peak rates, and leave out traffic between devices.")
    if options.target:
        notes.append(
            "Attention is compiled as XLA's, which holds all its scores. Where a real GPU takes "
            "cuDNN's, both steps need less memory and less time."
        )
    say("\n".join(notes))


def _architecture(flags: Flags, kind: Any, source: Source | None) -> tuple[Any, list[str]]:
    """The model's config, and a note where the data could change it."""
    config = flags.architecture(kind, source.config if source else None)
    if source or kind is not GPTConfig or "vocab_size" in flags.given:
        return config, []
    if flags.given.get("tokenizer", "char") != "char":
        ids = load_tokenizer(flags.given["tokenizer"]).vocab_size
        return dataclasses.replace(config, vocab_size=ids), []
    return config, [
        f"The vocabulary of {config.vocab_size:,} is the preset's. A run takes --tokenizer's."
    ]


def _mesh(flags: Flags) -> Mesh | None:
    """For a --target, a size of -1 fills whole machines."""
    target, spec = flags.build(RunOptions).target, flags.build(TrainConfig).mesh
    if target is None:
        return sharding.make_mesh(spec)
    spec = spec or "data=1"
    named = math.prod(map(int, re.findall(r"=\s*(\d+)", spec)))
    count = math.lcm(named, _GPUS_IN_A_MACHINE) if "-1" in spec else named
    sharding.parse_mesh(spec, count)  # For its errors, before any device is made.
    return sharding.make_mesh(spec, offline.gpu_devices(target, count))


def _compile(
    flags: Flags, config: Any, source: Source | None, recipe: Recipe | None, mesh: Mesh | None
) -> _Compiled:
    """The trainer's own step, on shapes in place of arrays."""
    train, cls = flags.build(TrainConfig), GPT if isinstance(config, GPTConfig) else ViT

    def build() -> tuple[Any, nnx.Optimizer]:
        model = launch.adapt(cls(config, recipe, rngs=nnx.Rngs(0)), flags, source)
        chain = make_chain(flags.build(OptimizerConfig), train.steps)
        return model, nnx.Optimizer(model, chain, wrt=nnx.Param)

    model, optimizer = sharding.abstract(build, mesh)
    state = state_arrays(model, optimizer)
    with sharding.using(mesh):
        lines = [f"{launch.describe(model)}.", *launch.describe_precision(flags, model)]
        one_pass = takes_one_pass(train, cls.loss, mesh)
        step = make_step(
            model, optimizer, cls.loss, one_pass=one_pass, microbatches=train.microbatches
        )
        layouts = [array.sharding for array in state]
        jitted = jax.jit(step, donate_argnums=0, out_shardings=(layouts, None))
        lowered = jitted.lower(state, _batch(flags, config, mesh))
    # Without a GPU to time them on, only Triton has block-scaled matmuls, and cuBLAS the others.
    path = "triton" if recipe and recipe.cast("input").scale_format != "float32" else "cublas"
    compiler_options = offline.PATHS[path] if flags.build(RunOptions).target else {}
    shapes = (x.sharding.shard_shape(x.shape) if mesh else x.shape for x in state)
    size = sum(math.prod(shape) * x.dtype.itemsize for shape, x in zip(shapes, state, strict=True))
    return _Compiled(ptx.compile_and_inspect(lowered, compiler_options), size / 2**20, lines)


def _batch(flags: Flags, config: Any, mesh: Mesh | None) -> dict[str, jax.ShapeDtypeStruct]:
    rows = flags.build(RunOptions).batch_size
    layout = mesh and jax.NamedSharding(mesh, jax.P(sharding.LOGICAL_AXES["batch"]))

    def array(dtype: Any, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, *shape), dtype, sharding=layout)

    if not isinstance(config, GPTConfig):
        size = config.image_size
        return {
            "images": array(jnp.float32, size, size, config.channels),
            "labels": array(jnp.int32),
        }
    names = ["inputs", "targets", *["positions"] * flags.build(TextOptions).mask_documents]
    return dict.fromkeys(names, array(jnp.int32, config.context))


def _verdict(flags: Flags, config: Any, compiled: _Compiled, gpu: str) -> str:
    memory_gb = offline.GPUS[gpu].memory_gb
    capacity, needed = memory_gb * 1e9 / 2**20, compiled.program.total_mib
    if needed <= _DEFAULT_SHARE * capacity:
        return f"It fits the {gpu.upper()}'s {memory_gb} GB."
    if needed <= _LARGEST_SHARE * capacity:
        return (
            f"It fits the {gpu.upper()}'s {memory_gb} GB, but only with "
            f"XLA_PYTHON_CLIENT_MEM_FRACTION={_LARGEST_SHARE} set."
        )
    options, optimizer = flags.build(RunOptions), flags.build(OptimizerConfig).optimizer
    compact = config.param_dtype == "bfloat16" and optimizer == "adamw8"
    for_weights = {
        "spread the model over more devices, as by --mesh fsdp=8 or more": True,
        "add --param-dtype bfloat16 --optimizer adamw8": not (compact or options.lora_rank),
        "fine-tune with --lora-rank 16 --compress-base": not options.compress_base,
    }
    for_activations = {
        "raise --microbatches, or lower --batch-size": options.batch_size > 1,
        "set --remat full": config.remat != "full",
        "shorten --context": isinstance(config, GPTConfig),
    }
    # Gradients take up to half as much again as the weights and the optimizer's state.
    remedies = for_weights | (for_activations if 1.5 * compiled.state_mib < capacity else {})
    if 3 * compiled.state_mib < needed:
        remedies = for_activations | remedies
    advice = "".join(f"\n  - {remedy}" for remedy, applies in remedies.items() if applies)
    return f"It does not fit the {gpu.upper()}'s {memory_gb} GB. To need less:{advice}"


def _gb(mib: float) -> str:
    return f"{mib * 2**20 / 1e9:,.{2 if mib > 100 else 4}f} GB"
