"""Which workloads each suite runs, at sizes that suit the device."""

from collections.abc import Iterator, Sequence

from nnx_fp8 import hardware
from nnx_fp8.errors import UserError
from nnx_fp8.scripts.benchmarking import measuring, peers, studies, workloads
from nnx_fp8.scripts.benchmarking.measuring import Row
from nnx_fp8.scripts.benchmarking.workloads import BASELINE

RACES = ("linear", "mlp", "gpt", "vit")


def run(
    suite: str,
    recipes: Sequence[str],
    *,
    target: str | None,
    shapes: Sequence[tuple[int, int, int]],
    seconds: float,
    with_peers: bool,
) -> Iterator[list[Row]]:
    """Yields a table at a time, so that the caller can stop when its time is up."""
    if suite not in RACES:
        rows = list(_study(suite, recipes, target, seconds))
        yield [{**row, "basis": "compiled" if target else "run"} for row in rows]
        return
    device = hardware.current()
    small = target is None and device.platform == "cpu"
    dtype = "float32" if small else "bfloat16"
    # Our MLP saves traffic even without FP8, and that gain must not pass for FP8's.
    contenders = [BASELINE, *["none"] * (suite == "mlp"), *recipes]
    contenders += peers.installed() if with_peers else []

    sweep = [(768, 128, 512), (2048, 768, 3072)] if small else _GPU_SWEEP
    for shape in (shapes or sweep) if suite == "linear" else [None]:
        workload = workloads.linear(*shape, dtype) if shape else _whole(suite, small, bool(target))
        if target:
            rows = measuring.modelled(target, workload, contenders)
        else:
            torch = with_peers and shape and device.fp8 and peers.torch_matmuls(shape)
            extra = {"torch, matmuls only": torch} if torch else {}
            rows = measuring.timed(workload, contenders, seconds, extra)
        yield [{**row, "basis": "modelled" if target else "run"} for row in rows]


_GPU_SWEEP = [(8192, width, 4 * width) for width in (512, 1024, 2048, 4096)]


def _whole(suite: str, small: bool, offline: bool) -> workloads.Workload:
    if suite == "mlp":
        return (
            workloads.mlp(768, 128, "float32") if small else workloads.mlp(16384, 4096, "bfloat16")
        )
    if suite == "vit":
        return workloads.vit("tiny", 128) if small else workloads.vit("b16", 128, scan_layers=True)
    if small:
        return workloads.gpt("tiny", 12, vocab_size=65)
    # Timed contenders are all in memory at once.
    return (
        workloads.gpt("gpt2-xl", 2)
        if offline
        else workloads.gpt("gpt2-medium", 8, scan_layers=True)
    )


def _study(suite: str, recipes: Sequence[str], target: str | None, seconds: float) -> Iterator[Row]:
    if (suite in ("kept", "llama")) != bool(target):
        raise UserError(f"The suite {suite!r} {'runs without' if target else 'needs'} --target.")
    if target:
        return (studies.kept if suite == "kept" else studies.llama)(target, recipes)
    if suite == "eager":
        return studies.eager(recipes, seconds)
    if suite == "accuracy":
        return studies.accuracy(recipes)
    return studies.loop() if suite == "loop" else studies.depth()
