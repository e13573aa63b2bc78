"""Compiling for an NVIDIA GPU on a machine that has none. Nothing here can be run or timed."""

import dataclasses
import functools
import importlib.metadata
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

from nnx_fp8.diagnostics import hlo
from nnx_fp8.errors import UserError, missing_extra

# A real GPU autotunes each matmul between these two paths, so a claim has to hold on both.
PATHS: dict[str, dict[str, Any]] = {
    "triton": {},
    "cublas": {
        "xla_gpu_enable_triton_gemm": False,
        "xla_gpu_experimental_scaled_dot_with_triton": False,  # or jax 0.11 fails on MXFP8
    },
}


@dataclasses.dataclass(frozen=True)
class Gpu:
    """Figures from the vendor's data sheets. FLOP rates are for dense matmuls."""

    capability: tuple[int, int]
    cores: int
    memory_gb: int
    bandwidth_gbs: int
    l2_mib: int
    shared_kib: int
    bf16_tflops: int
    fp8_tflops: int | None


GPUS = {
    "a100": Gpu((8, 0), 108, 80, 2039, 40, 164, 312, None),
    "l40s": Gpu((8, 9), 142, 48, 864, 96, 100, 362, 733),
    "h100": Gpu((9, 0), 132, 80, 3350, 50, 228, 989, 1979),
    "h200": Gpu((9, 0), 132, 141, 4800, 50, 228, 989, 1979),
    "b200": Gpu((10, 0), 148, 180, 7700, 126, 228, 2250, 4500),
}


def modelled_ms(gpu: str, program: hlo.Program) -> float:
    """A modelled time: matmuls at the peak rate, and all else at the peak bandwidth."""
    sheet = GPUS[gpu]
    rates = {True: sheet.fp8_tflops or sheet.bf16_tflops, False: sheet.bf16_tflops}
    matmuls = sum(matmul.flops / rates[matmul.runs_in_fp8] / 1e9 for matmul in program.matmuls)
    return matmuls + program.other_mib * 2**20 / sheet.bandwidth_gbs / 1e6


def gpu_named(device_kind: str) -> str | None:
    """The row of `GPUS` for a device. The PCIe and NVL forms of an H100 are slower than theirs."""
    words = set(device_kind.lower().replace("-", " ").split())
    name = next((name for name in GPUS if name in words), None)
    return None if name in ("h100", "h200") and words & {"pcie", "nvl"} else name


@functools.cache
def gpu_devices(name: str, count: int = 1) -> list[jax.Device]:
    """Devices that can be compiled for. FP8 layers recognize them in an array's sharding."""
    if name.lower() not in GPUS:
        raise UserError(f"Cannot compile for {name!r}. Choose one of: {', '.join(GPUS)}.")
    _require_plugin()
    # The compiler would run llvm-symbolizer, where installed, for minutes on unseen diagnostics.
    os.environ.setdefault("LLVM_DISABLE_SYMBOLIZATION", "1")
    gpu = GPUS[name.lower()]
    major, minor = gpu.capability
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    # Without runtime_version, XLA turns every cuBLAS FP8 matmul into BF16.
    # The sizes and speeds feed the cost model that decides what is fused.
    config = f"""
      platform_name: "CUDA"
      device_description_str: "{name.upper()}"
      gpu_device_info {{
        cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
        runtime_version: "13.0.0"
        core_count: {gpu.cores} fpus_per_core: 128 clock_rate_ghz: 1.98
        device_memory_size: {gpu.memory_gb * 10**9} memory_bandwidth: {gpu.bandwidth_gbs * 10**9}
        l2_cache_size: {gpu.l2_mib * 2**20}
        threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
        registers_per_block_limit: 65536 registers_per_core_limit: 65536
        shared_memory_per_block: {48 * 1024}
        shared_memory_per_block_optin: {(gpu.shared_kib - 1) * 1024}
        shared_memory_per_core: {gpu.shared_kib * 1024}
        block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
      }}"""
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=f"1x1x{count}"
    )
    return list(topology.devices)


def lower_for(gpu: str, function: Callable, *args: Any, **jit_options: Any) -> jax.stages.Lowered:
    """Lowers `function` for such GPUs. `args` are pytrees of arrays, or of their shapes."""
    return trace_for(gpu, function, *args, **jit_options).lower()


def trace_for(gpu: str, function: Callable, *args: Any, **jit_options: Any) -> jax.stages.Traced:
    """For as many GPUs as the current mesh has devices, or else the arguments' mesh, or one."""
    shardings = [getattr(x, "sharding", None) for x in jax.tree.leaves(args)]
    meshes = [s.mesh.abstract_mesh for s in shardings if isinstance(s, jax.NamedSharding)]
    like = next((m for m in (jax.sharding.get_abstract_mesh(), *meshes) if not m.empty), None)
    like = like or jax.sharding.AbstractMesh((1,), ("device",), (jax.sharding.AxisType.Auto,))
    devices = np.array(gpu_devices(gpu, like.size)).reshape(like.axis_sizes)
    mesh = jax.sharding.Mesh(devices, like.axis_names, axis_types=like.axis_types)

    def placed(x: Any) -> jax.ShapeDtypeStruct:
        shape = x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x)
        own = getattr(x, "sharding", None)
        sharding = jax.NamedSharding(mesh, getattr(own, "spec", jax.P()))
        return jax.ShapeDtypeStruct(
            shape.shape, shape.dtype, sharding=sharding, weak_type=shape.weak_type
        )

    with jax.set_mesh(mesh):
        return jax.jit(function, **jit_options).trace(*jax.tree.map(placed, args))


def _require_plugin() -> None:
    for package in ("jax-cuda13-plugin", "jax-cuda12-plugin"):
        try:
            version = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
        if version != jax.__version__:
            raise UserError(
                f"{package} is {version} but jax is {jax.__version__}. "
                f"Run: pip install {package}=={jax.__version__}"
            )
        return
    raise missing_extra("JAX's CUDA compiler (Linux only, no GPU or driver)", "compile")
