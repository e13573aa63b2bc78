"""Chooses the workloads and contenders of each benchmark suite, at sizes that suit the device.

`scripts/benchmark.py` calls `run` once for each suite. The suites in `COMPARISONS` measure the
steps of `workloads.py` through `measuring.py`, and most others are functions of `studies.py`.
"""

import dataclasses
from collections.abc import Iterator, Sequence

from nnx_fp8.errors import UserError
from nnx_fp8.numerics import hardware
from nnx_fp8.scripts.benchmarking import jobs, measuring, peers, studies, workloads
from nnx_fp8.scripts.benchmarking.measuring import Row
from nnx_fp8.scripts.benchmarking.workloads import BASELINE, KERNELS, ONE_PASS, WARM

COMPARISONS = ("step", "converted", "linear", "mlp", "gpt", "vit", "long")


def run(
    suite: str,
    recipes: Sequence[str],
    *,
    target: str | None,
    shapes: Sequence[tuple[int, int, int]],
    seconds: float,
    with_peers: bool,
    kernels: bool,
    paths: Sequence[str],
    heaviest: int,
    job_names: Sequence[str],
) -> Iterator[list[Row]]:
    """Runs one suite, and yields its tables, each a list of rows.

    They come one at a time, so that the caller can stop when its time is up. Each row's "basis"
    says whether it was run, compiled or modelled. The options are the flags of `benchmark.py`.
    """
    if suite == "kernels":
        from nnx_fp8.scripts.benchmarking.kernels import timed_alone  # Pallas is slow to import.

        yield [{**row, "basis": "run"} for row in timed_alone(seconds, with_peers)]
        return
    if suite == "jobs":
        if not target:
            raise UserError("The suite 'jobs' needs --target. To time such jobs, use 'long'.")
        yield from ([{**row, "basis": "modelled"}] for row in jobs.predicted(target, job_names))
        return
    if suite not in COMPARISONS:
        table = list(_study(suite, recipes, target, seconds))
        yield [{**row, "basis": "compiled" if target else "run"} for row in table]
        return
    device = hardware.current()
    small = target is None and device.platform == "cpu"
    dtype = "float32" if small else "bfloat16"
    ours = list(recipes)
    if "delayed" in recipes and not small:  # On a CPU, one pass saves nothing.
        # Single layers also get `assume_warm`, which is Flax's rule, and whole steps get one pass.
        ours.insert(ours.index("delayed") + 1, WARM if suite in ("linear", "mlp") else ONE_PASS)
    contenders = [BASELINE, *ours, *(name + KERNELS for name in ours if kernels)]
    if with_peers and (target or not device.fnuz):
        contenders += peers.installed()

    sweep = [(768, 128, 512), (2048, 768, 3072)] if small else _GPU_SWEEP
    cases: list[tuple[workloads.Workload, tuple[int, int, int] | None]]
    if suite == "linear":
        cases = [(workloads.linear(*shape, dtype), shape) for shape in shapes or sweep]
    elif suite == "mlp":
        rows, width = (768, 128) if small else (16384, 4096)
        cases = [(workloads.mlp(rows, width, dtype, stock=s), None) for s in (False, True)]
    elif suite == "long":
        cases = [(workload, None) for workload in _long_rows(small)]
        contenders = [BASELINE, ONE_PASS]  # Only two, since each fills much of a GPU.
    else:
        cases = [(_whole(suite, small, bool(target)), None)]
    for workload, shape in cases:
        if target:
            programs = {n: measuring.compile_for(target, workload, n, paths) for n in contenders}
            table = measuring.modelled(target, workload.name, programs)
        else:
            torch = with_peers and shape and device.fp8 and peers.torch_matmuls(shape, device.fnuz)
            extra = {"torch, matmuls only": torch} if torch else {}
            table = measuring.timed(workload, contenders, seconds, extra)
        if table:
            yield [{**row, "basis": "modelled" if target else "run"} for row in table]
        if target and suite == "step" and heaviest:
            yield [
                {"contender": name, "path": paths[-1], **row, "basis": "compiled"}
                for name, by_path in programs.items()
                for row in measuring.heaviest(by_path[paths[-1]], heaviest)
            ]


_GPU_SWEEP = [(8192, width, 4 * width) for width in (512, 1024, 2048, 4096)]


_NARROW = {"width": 128, "heads": 4, "kv_heads": 1, "hidden": 448, "vocab_size": 256}


def _long_rows(small: bool) -> Iterator[workloads.Workload]:
    """Yields the `long` suite's workloads: two of `jobs.JOBS`, cut to four layers.

    Both contenders then fit on one GPU together. `small` cuts them to one narrow layer, for a CPU.
    """
    cut = {"layers": 4, "vocab_size": 16032}
    if small:
        cut = {**_NARROW, "layers": 1, "context": 512}
    for name in ("llama, remat dots", "qwen, packed"):
        preset, changes, _ = jobs.JOBS[name]
        workload = workloads.gpt(preset, 1, **{**changes, **cut})
        yield dataclasses.replace(workload, name=f"{name}, {cut['layers']} of its layers")


def _whole(suite: str, small: bool, offline: bool) -> workloads.Workload:
    """Returns the one workload of the suite `step`, `converted`, `vit` or `gpt`.

    `small` chooses a size for a CPU. `offline` means that it is only compiled, and may be larger.
    """
    if suite == "step":
        return (
            workloads.llama(**_NARROW, context=32, dtype="float32") if small else workloads.llama()
        )
    if suite == "converted":
        if small:
            sizes = {name: size for name, size in _NARROW.items() if name != "vocab_size"}
            return workloads.converted_llama(32, 32, "float32", **sizes)
        return workloads.converted_llama(32, 256, "bfloat16")
    if suite == "vit":
        return workloads.vit("tiny", 128) if small else workloads.vit("b16", 128, scan_layers=True)
    if small:
        return workloads.gpt("tiny", 12, vocab_size=65)
    # A timed model must be smaller, since all its contenders are in memory at once.
    return (
        workloads.gpt("gpt2-xl", 2)
        if offline
        else workloads.gpt("gpt2-medium", 8, scan_layers=True)
    )


def _study(suite: str, recipes: Sequence[str], target: str | None, seconds: float) -> Iterator[Row]:
    """Returns the rows of a suite that compares no libraries. Refuses an unfit `target`."""
    if suite == "shadow":
        return studies.shadow(target, seconds)
    if (suite in ("kept", "llama")) != bool(target):
        raise UserError(f"The suite {suite!r} {'runs without' if target else 'needs'} --target.")
    if target:
        return (studies.kept if suite == "kept" else studies.llama)(target, recipes)
    if suite == "eager":
        return studies.eager(recipes, seconds)
    if suite == "attention":
        return studies.attention(seconds)
    if suite == "chats":
        from nnx_fp8.scripts.benchmarking.chats import preparing  # It loads Grain.

        return preparing()
    if suite == "pictures":
        from nnx_fp8.scripts.benchmarking.pictures import reading

        return reading()
    if suite == "accuracy":
        return studies.accuracy(recipes)
    return studies.loop() if suite == "loop" else studies.depth()
