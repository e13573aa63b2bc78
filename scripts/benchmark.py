"""`nnx-fp8 benchmark`: times FP8 beside its baseline and other libraries, or models those times.

The suites are in `benchmarking/`. This script checks the flags, prints each table as it comes, and
writes the results.
"""

import importlib.metadata
import importlib.util
import json
import time
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

from nnx_fp8 import buckets
from nnx_fp8.errors import Fp8Warning, UserError
from nnx_fp8.recipes import RECIPES, resolve
from nnx_fp8.scripts.common import arguments
from nnx_fp8.scripts.common.help_pages import Help

Suite = Literal[
    "step",
    "converted",
    "linear",
    "mlp",
    "gpt",
    "vit",
    "long",
    "jobs",
    "attention",
    "kernels",
    "eager",
    "loop",
    "depth",
    "kept",
    "llama",
    "accuracy",
    "chats",
    "pictures",
    "shadow",
]


def benchmark(
    suites: tuple[Suite, ...] = ("step", "linear", "mlp", "gpt", "vit"),
    recipes: tuple[str, ...] = (),
    target: str | None = None,
    shapes: tuple[str, ...] = (),
    peers: bool = True,
    seconds: float = 5.0,
    minutes: float = 6.0,
    out: Path = Path("runs/benchmark"),
    kernels: bool = False,
    paths: tuple[Literal["triton", "cublas"], ...] = ("triton", "cublas"),
    heaviest: int = 4,
    reuse_memory: bool = True,
    jobs: tuple[str, ...] = (),
) -> None:
    """Times FP8 beside the baseline without it and beside other libraries, or models those times.

    Prints tables, and writes them to --out as JSON and as a plot.

    Args:
        suites: What to measure, such as step for a whole training step or linear for one layer.
            step times the trainer's step on a Llama, beside the baseline, Flax and Qwix. So do gpt
            and vit for those models, and linear and mlp for one layer and one block. converted
            times two Llama blocks of stock layers, converted, in a loop of one's own. long times a
            few layers of two 8B jobs on long rows, and attention each implementation of attention.
            jobs dry-runs those jobs and others whole, and needs --target. kernels times each Hopper
            GPU kernel alone, and needs --kernels. eager, loop and depth time overheads. With
            --target, kept gives the bytes saved for the backward pass, and llama the memory of 8
            GPUs. accuracy gives each recipe's error. chats times the preparing of chat data, and
            shadow a step's comparison without FP8. pictures times the reading and augmenting of
            images, for each core.
        recipes: The FP8 recipes to measure, such as delayed rowwise. By default those that the GPU
            runs natively, or else all.
        target: Compile for this GPU, such as h100, and model the times instead of measuring them.
            The GPU need not be here. Needs the `compile` extra. By default the work runs on this
            machine's device.
        shapes: For the linear suite, the matmuls to measure, as ROWSxINxOUT, from small to large.
            By default, a sweep that suits the device.
        peers: Include Flax, and Qwix and PyTorch where they are installed.
        seconds: How long to time each workload.
        minutes: Start no further workload after this long.
        out: The folder for results.json and ratios.png. Any that it already holds are kept under
            earlier/.
        kernels: Also measure each recipe with nnx-fp8's own GPU kernels for Hopper, and on a GPU
            each of those alone.
        paths: With --target, which of XLA's two implementations of a matmul to compile for.
        heaviest: With --target, how many of the step's costliest GPU kernels to list for each
            contender.
        reuse_memory: On a CPU, keep freed memory as the training scripts do. A program of your own
            runs without this.
        jobs: For the jobs suite, the names of the rows to give. By default, all.
    """
    import jax

    from nnx_fp8.diagnostics.compiled.gpus import GPUS
    from nnx_fp8.diagnostics.selfcheck import keep_the_cpu
    from nnx_fp8.numerics import hardware
    from nnx_fp8.scripts.benchmarking import report
    from nnx_fp8.scripts.benchmarking import suites as runner
    from nnx_fp8.scripts.benchmarking.jobs import JOBS
    from nnx_fp8.scripts.common.allocator import reuse_freed_memory

    buckets.refuse_url(out, "The benchmark's `out`")
    if target and target not in GPUS:
        raise UserError(f"Cannot compile for {target!r}. Choose one of: {', '.join(GPUS)}.")
    if unknown := set(jobs) - JOBS.keys():
        raise UserError(f"There is no job {min(unknown)!r}. Choose from: {'; '.join(JOBS)}.")
    keep_the_cpu()
    if reuse_memory:
        reuse_freed_memory()  # It applies to all contenders alike.
    deadline = time.monotonic() + 60 * minutes
    sweep = [_parse_shape(shape) for shape in shapes]
    with hardware.use_kernels(kernels), hardware.target(target) if target else nullcontext():
        device = hardware.current()
    if kernels and not device.kernels:
        raise UserError("--kernels needs an H100 or an H200. Without one, add --target h100.")
    if "kernels" in suites and (target or not kernels):
        raise UserError("The suite 'kernels' needs --kernels, and a real H100 or H200.")
    if kernels and not target and "kernels" not in suites:
        suites = (*suites, "kernels")
    if not paths:
        raise UserError("--paths needs triton, cublas or both.")
    native = [name for name, recipe in RECIPES.items() if device.runs_natively(recipe())]
    chosen = [recipe.name for recipe in map(resolve, recipes or native or RECIPES) if recipe]
    title = (
        f"Modelled for {target}, not run" if target else f"Run on {jax.devices()[0].device_kind}"
    )
    print(title, *(device.describe(RECIPES[name]()) for name in chosen), sep="\n")
    if not target and device.platform != "cpu":
        _check_numerics(chosen)
    if peers and device.fnuz:
        print("Flax and Qwix are left out: they use formats that this device only emulates.")

    rows: list[dict[str, Any]] = []
    for suite in suites:
        start = len(rows)
        # The lines under the title have already said which recipes are emulated.
        with warnings.catch_warnings(action="ignore", category=Fp8Warning):
            for table in runner.run(
                suite,
                chosen,
                target=target,
                shapes=sweep,
                seconds=seconds,
                with_peers=peers,
                kernels=kernels,
                paths=paths,
                heaviest=heaviest,
                job_names=jobs,
            ):
                print("", report.table(table), sep="\n", flush=True)
                is_first = not rows
                rows += [{"suite": suite, **row} for row in table]
                _write(out, title, rows, is_first)
                if time.monotonic() > deadline:
                    break
        if suite == "linear" and (target or device.platform != "cpu"):
            print("", *report.break_even(rows[start:]), sep="\n")
        elif suite == "linear":
            print("\nFP8 pays at no size on a CPU: a ratio below 1 is noise.")
        if time.monotonic() > deadline:
            print(f"\nStopped in {suite!r}, after --minutes {minutes:g}. Raise that for the rest.")
            break

    compared = [row for row in rows if row["suite"] in runner.COMPARISONS and "ratio" in row]
    if compared and importlib.util.find_spec("matplotlib"):
        report.plot(compared, title, out / "ratios.png")
    elif compared:
        print('For a plot too, run: pip install ".[plot]"')
    print(f"\nWrote {out}.")


def _check_numerics(recipes: Sequence[str]) -> None:
    """Compares each recipe on the device with the CPU's emulation, and refuses one that differs."""
    import jax

    from nnx_fp8.diagnostics.selfcheck import MIN_AGREEMENT_DB, agreement

    for recipe in recipes:
        db = agreement(recipe, (256, 512, 384), "bfloat16", jax.devices()[0])
        print(f"{recipe}: agrees with the CPU's emulation to {db:.1f} dB.")
        if not db >= MIN_AGREEMENT_DB:
            raise UserError(
                f"That is below {MIN_AGREEMENT_DB:g} dB, so {recipe} is wrong on this device. "
                "Please report it, and leave it out with --recipes."
            )


def _parse_shape(text: str) -> tuple[int, int, int]:
    """Returns the rows, input features and output features in a text such as 8192x1024x4096."""
    sizes = [int(size) if size.isdecimal() else 0 for size in text.split("x")]
    if len(sizes) != 3 or not all(sizes):
        raise UserError(f"Cannot read the shape {text!r}. Write it as in 8192x1024x4096.")
    return sizes[0], sizes[1], sizes[2]


def _write(out: Path, title: str, rows: list[dict[str, Any]], is_first: bool) -> None:
    """Writes all rows so far to results.json in `out`.

    `is_first` marks this launch's first write, before which older results are kept in earlier/.
    """
    from nnx_fp8.training import earlier

    versions = {name: importlib.metadata.version(name) for name in ("jax", "flax")}
    results = {"format_version": 1, "title": title, "versions": versions, "rows": rows}
    try:
        out.mkdir(parents=True, exist_ok=True)
        if is_first:
            earlier.keep(out, ["results.json", "ratios.png"])
            (out / "ratios.png").unlink(missing_ok=True)  # It is not the plot of these results.
        (out / "results.json").write_text(json.dumps(results, indent=1))
    except OSError as error:
        raise UserError(f"Cannot write to {out}: {error.strerror}. Choose another --out.") from None


HELP = Help(
    examples="""
    # Time one layer on this machine
    nnx-fp8 benchmark --suites linear --recipes delayed --seconds 1
    # Model it for an H100 instead, which needs the `compile` extra
    nnx-fp8 benchmark --suites linear --recipes delayed --target h100
    """,
    common=("suites", "recipes", "target", "seconds", "minutes", "out"),
)
main = arguments.command(benchmark, HELP, tidies_up=True)

if __name__ == "__main__":
    main()
