"""Which workloads each suite runs, at sizes that suit the device."""

from collections.abc import Iterator, Sequence

from nnx_fp8 import hardware
from nnx_fp8.errors import UserError
from nnx_fp8.scripts.benchmarking import measuring, peers, studies, workloads
from nnx_fp8.scripts.benchmarking.measuring import Row
from nnx_fp8.scripts.benchmarking.workloads import BASELINE, WARM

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
        table = list(_study(suite, recipes, target, seconds))
        yield [{**row, "basis": "compiled" if target else "run"} for row in table]
        return
    device = hardware.current()
    small = target is None and device.platform == "cpu"
    dtype = "float32" if small else "bfloat16"
    contenders = [BASELINE, *recipes]
    if "delayed" in recipes and not small:  # Flax's rule. On a CPU, one pass saves nothing.
        contenders.insert(contenders.index("delayed") + 1, WARM)
    if with_peers and (target or not device.fnuz):
        contenders += peers.installed()

    sweep = [(768, 128, 512), (2048, 768, 3072)] if small else _GPU_SWEEP
    cases: list[tuple[workloads.Workload, tuple[int, int, int] | None]]
    if suite == "linear":
        cases = [(workloads.linear(*shape, dtype), shape) for shape in shapes or sweep]
    elif suite == "mlp":
        rows, width = (768, 128) if small else (16384, 4096)
        cases = [(workloads.mlp(rows, width, dtype, stock=s), None) for s in (False, True)]
    else:
        cases = [(_whole(suite, small, bool(target)), None)]
    for workload, shape in cases:
        if target:
            table = measuring.modelled(target, workload, contenders)
        else:
            torch = with_peers and shape and device.fp8 and peers.torch_matmuls(shape, device.fnuz)
            extra = {"torch, matmuls only": torch} if torch else {}
            table = measuring.timed(workload, contenders, seconds, extra)
        if table:
            yield [{**row, "basis": "modelled" if target else "run"} for row in table]


_GPU_SWEEP = [(8192, width, 4 * width) for width in (512, 1024, 2048, 4096)]


def _whole(suite: str, small: bool, offline: bool) -> workloads.Workload:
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
