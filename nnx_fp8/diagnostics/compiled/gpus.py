"""The GPUs that can be compiled for and modelled, with the figures of their data sheets.

`offline.py` describes a GPU to the compiler from these, and `cost.py` takes its rates from them.
"""

import dataclasses
import re


@dataclasses.dataclass(frozen=True)
class Gpu:
    """The data sheet of one GPU."""

    capability: tuple[int, int]
    """The CUDA compute capability."""
    cores: int
    """The number of streaming multiprocessors."""
    memory_mib: int
    """The size of its memory, as nvidia-smi gives it."""
    bandwidth_gbs: int
    """The bandwidth of its memory, in GB a second."""
    link_gbs: int
    """GB a second to the other GPUs of a machine, in one direction: by NVLink, or else PCIe."""
    l2_mib: int
    shared_kib: int
    """The shared memory of one multiprocessor."""
    tflops: dict[str, float]
    """Peak TFLOP/s of dense matmuls that accumulate in float32, by their operands' format."""


_A100 = {"f32": 19.5, "tf32": 156, "bf16": 312}
_HOPPER: dict[str, float] = {"f32": 67, "tf32": 494, "bf16": 989, "fp8": 1979}
_L4 = {"f32": 30.3, "tf32": 60, "bf16": 121, "fp8": 242}
_L40S = {"f32": 91.6, "tf32": 183, "bf16": 362, "fp8": 733}
_RTX4090 = {"f32": 82.6, "tf32": 82.6, "bf16": 165, "fp8": 330}
_RTX5090 = {"f32": 104.8, "tf32": 104.8, "bf16": 209.5, "fp8": 419, "fp4": 1676}
_B200: dict[str, float] = {"f32": 75, "tf32": 1100, "bf16": 2250, "fp8": 4500, "fp4": 9000}

GPUS = {
    "a100-40gb": Gpu((8, 0), 108, 40960, 1555, 300, 40, 164, _A100),
    "a100": Gpu((8, 0), 108, 81920, 2039, 300, 40, 164, _A100),
    "l4": Gpu((8, 9), 58, 23034, 300, 32, 48, 100, _L4),
    "l40s": Gpu((8, 9), 142, 46068, 864, 32, 96, 100, _L40S),
    "rtx4090": Gpu((8, 9), 128, 24564, 1008, 32, 72, 100, _RTX4090),
    "h100": Gpu((9, 0), 132, 81559, 3350, 450, 50, 228, _HOPPER),
    "h200": Gpu((9, 0), 132, 143771, 4800, 450, 50, 228, _HOPPER),
    "b200": Gpu((10, 0), 148, 183359, 7700, 900, 126, 228, _B200),
    "rtx5090": Gpu((12, 0), 170, 32607, 1792, 64, 96, 100, _RTX5090),
}
GPUS_IN_A_MACHINE = 8


def gpu_named(device_kind: str) -> str | None:
    """Returns the key of `GPUS` for a JAX `device_kind`, such as "NVIDIA H100 80GB HBM3", or None.

    Slower forms of these chips, such as a laptop's or the PCIe H100, give None too.
    """
    words = set(re.split(r"[ -]", device_kind.lower().replace("rtx ", "rtx")))
    name = next((name for name in GPUS if set(name.split("-")) <= words), None)
    slower = words & {"laptop", "d"} or (name in ("h100", "h200") and words & {"pcie", "nvl"})
    return None if slower else name
