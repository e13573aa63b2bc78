"""The report of --dry-run: whether a job fits its GPUs, how fast it should be and what would help.

`command_line.py` calls `dry_run` in place of training. The figures come from `prediction.py`, and
this module puts them into words and advice.
"""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator

import jax

from nnx_fp8.diagnostics.compiled import cost
from nnx_fp8.diagnostics.compiled.gpus import GPUS, GPUS_IN_A_MACHINE
from nnx_fp8.errors import show
from nnx_fp8.models import GPTConfig
from nnx_fp8.scripts.common import launch
from nnx_fp8.scripts.common.flags import Flags, RunOptions
from nnx_fp8.scripts.common.job import Job
from nnx_fp8.scripts.common.prediction import DEFAULT_SHARE, LARGEST_SHARE, Prediction, gigabytes
from nnx_fp8.training.config import OptimizerConfig

# A part of the step gets advice if it takes more than this share of the step's time.
_LARGE = 0.2
# Devices that do over this many times the FLOPs that a model needs are repeating each other's work.
# Recomputation and masked attention scores alone explain up to about 1.5 times.
_REPEATED = 1.9


def dry_run(make_job: Callable[[Flags], Job], flags: Flags) -> None:
    """Compiles the script's training step on shapes in place of arrays, and prints a report.

    For a known GPU, it also compiles the same job in bfloat16 without FP8, to give the speed-up.
    """
    options = flags.build(RunOptions)
    if options.target:
        # Keeps JAX from looking for a real GPU, which prints a traceback where there is none.
        jax.config.update("jax_platforms", "cpu")
    # With --json, standard output holds the object alone, and the words go to standard error.
    with contextlib.redirect_stdout(sys.stderr) if options.json else contextlib.nullcontext():
        job = make_job(flags)
        print(f"Compiling a step for {_hardware(job)}...", file=sys.stderr)
        ours = baseline = Prediction.of(job)
        show("\n".join(_report(ours)))
        if ours.gpu and (flags.recipe() or job.model.config.dtype != "bfloat16"):
            baseline = Prediction.of(make_job(flags.in_bf16()))
            show(
                f"The same in BF16: {_gb(baseline.program.total_mib)} of memory and "
                f"{baseline.cost.ms:,.1f} ms. This job should be "
                f"{baseline.cost.ms / ours.cost.ms:.2f} times as fast."
            )
        show("\n".join(_closing(ours, baseline)))
    if options.json:
        print(json.dumps(ours.figures(baseline)))


def _hardware(job: Job) -> str:
    """Describes the job's devices and mesh, as in "8 x H100 (fsdp=8)"."""
    device = job.mesh.devices.flat[0] if job.mesh else jax.devices()[0]
    sizes = job.mesh.shape if job.mesh else {}
    axes = ",".join(f"{axis}={size}" for axis, size in sizes.items() if size > 1)
    return f"{job.devices} x {device.device_kind}{f' ({axes})' * bool(axes)}"


def _report(ours: Prediction) -> Iterator[str]:
    """Yields the report's main lines: the model, its memory and, for a known GPU, work and time."""
    job, program, figures = ours.job, ours.program, ours.figures()
    yield (
        f"Dry run on {_hardware(job)}, with a batch of {job.batch_size}. "
        "Nothing was run or written."
    )
    yield f"{launch.describe(job.model)}."
    yield from launch.describe_precision(job.flags, job.model, job.mesh)
    yield ours.attention.describe()
    yield (
        f"Memory of each device (compiled): {_gb(program.total_mib)}, of which "
        f"{_gb(job.state_mib)} are weights and optimizer state."
    )
    if ours.gpu is None:
        return
    yield _verdict(ours)
    yield (
        f"Work of each device (compiled): {figures['tflop']:,.4g} TFLOP, of which "
        f"{figures['fp8_share']:.1%} in FP8. Other kernels move {_gb(program.other_mib)}, and it "
        f"sends {_gb(program.link_mib)}."
    )
    step = ours.cost
    rate, unit = figures["tokens_per_second"], "tokens"
    if not isinstance(job.model.config, GPTConfig):
        rate, unit = rate / job.tokens, "images"
    yield f"Step (modelled): {step.ms:,.1f} ms, or {rate:,.0f} {unit} a second on each device."
    for part, ms in step.parts.items():
        yield f"  {ms / step.ms:4.0%} {ms:9,.1f} ms  {part}"


def _closing(ours: Prediction, baseline: Prediction) -> Iterator[str]:
    """Yields the report's last lines: advice on speed, and the caveats of its figures."""
    if ours.gpu is None:
        yield "For a GPU's figures, add --target, such as --target h100."
        return
    if advice := list(_faster(ours, baseline)):
        yield "What would help:" + "".join(f"\n  - {line}" for line in advice)
    if getattr(ours.job.task, "masks_attention", False):
        yield "A packed row is priced as one document. With shorter ones, attention takes less."
    if ours.attention.name == "cudnn" and ours.job.flags.build(RunOptions).target:
        yield "The memory leaves out cuDNN's workspace, which only a real GPU knows."


def _faster(ours: Prediction, baseline: Prediction) -> Iterator[str]:
    """Yields advice on making the step faster. `baseline` is the same job in bfloat16."""
    job, config, step = ours.job, ours.job.model.config, ours.cost
    shares = {part: ms / step.ms for part, ms in step.parts.items()}
    repeats = ours.program.flops * job.devices / job.step_flops
    if job.devices > 1 and repeats > _REPEATED:
        yield (
            f"The devices repeat each other's work: together they do {repeats:.1f} times the "
            f"arithmetic that the model needs. Try another --mesh."
        )
    if shares.get(cost.LINKS, 0) > _LARGE:
        remedy = "Give each device more tokens at once, by --batch-size or fewer --microbatches"
        if job.mesh and job.mesh.shape["tensor"] > 1:
            remedy = "Give the devices of --mesh tensor to fsdp"
        elif job.mesh and job.mesh.shape["fsdp"] > GPUS_IN_A_MACHINE:
            outer, inner = ("fsdp", "expert") if config.experts else ("data", "fsdp")
            mesh = f"{outer}=-1,{inner}={GPUS_IN_A_MACHINE}"
            remedy += f", or keep {inner} inside a machine: --mesh {mesh}"
        yield f"The job is bound by the links between its GPUs. {remedy}."
    if shares.get(cost.ATTENTION, 0) > _LARGE and ours.attention.name != "cudnn":
        yield f"cuDNN's attention is several times faster. {ours.attention.describe()}"
    if shares.get(cost.LAUNCHES, 0) > _LARGE:
        yield "The kernels are too small to keep the GPU busy. Raise --batch-size."
    if config.remat in ("full", "save-fp8") and ours.memory_share < DEFAULT_SHARE / 2:
        yield "There is memory to spare. --remat dots would compute no matmul twice."
    if config.dtype != "bfloat16":
        yield "--dtype bfloat16 would halve the bytes of the activations."
    if job.flags.recipe() and baseline.cost.ms < step.ms:
        yield "FP8 does not pay here. Try another --recipe, or --recipe none."


def _verdict(ours: Prediction) -> str:
    """Says whether the job fits the GPU's memory, and if it does not, which flags need less."""
    assert ours.gpu is not None
    job, config, capacity = ours.job, ours.job.model.config, GPUS[ours.gpu].memory_mib
    memory = f"the {ours.gpu.upper()}'s {gigabytes(capacity):.1f} GB"
    if ours.memory_share <= DEFAULT_SHARE:
        return f"It fits {memory}."
    if ours.memory_share <= LARGEST_SHARE:
        return f"It fits {memory}, but only with XLA_PYTHON_CLIENT_MEM_FRACTION={LARGEST_SHARE}."
    options, optimizer = job.flags.build(RunOptions), job.flags.build(OptimizerConfig).optimizer
    compact = config.param_dtype == "bfloat16" and optimizer == "adamw8"
    for_weights = {
        "spread the model over more devices, as by --mesh fsdp=8 or more": True,
        "add --param-dtype bfloat16 --optimizer adamw8": not (compact or options.lora_rank),
        "fine-tune with --lora-rank 16 --compress-base": not options.compress_base,
    }
    for_activations = {
        "set --attention auto": config.attention == "plain",
        "raise --microbatches, or lower --batch-size": options.batch_size > 1,
        "set --remat full": config.remat != "full",
        "shorten --context": isinstance(config, GPTConfig),
        "lower --image-size": not isinstance(config, GPTConfig),
    }
    # Gradients take up to half as much again as the weights and the optimizer's state.
    remedies = for_weights | (for_activations if 1.5 * job.state_mib < capacity else {})
    if 3 * job.state_mib < ours.program.total_mib:
        remedies = for_activations | remedies
    advice = "".join(f"\n  - {remedy}" for remedy, applies in remedies.items() if applies)
    return f"It does not fit {memory}. To need less:{advice}"


def _gb(mib: float) -> str:
    """Formats a size in MiB as text in GB, with more decimals for a small one."""
    return f"{gigabytes(mib):,.{2 if mib > 100 or not mib else 4}f} GB"
