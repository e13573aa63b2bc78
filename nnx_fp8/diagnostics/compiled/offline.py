"""Compiles for an NVIDIA GPU on a machine that has none. The programs cannot be run or timed.

It describes a GPU of `gpus.py` to JAX's CUDA plugin, which the `compile` extra installs. `verify`,
the dry run and the benchmark use it for their `target`.
"""

import contextlib
import functools
import importlib.metadata
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

from nnx_fp8.diagnostics.compiled.gpus import GPUS, Gpu
from nnx_fp8.errors import UserError, missing_extra
from nnx_fp8.ops.attention import cudnn

# Compiler options for every path. The machine code is left unoptimized, since nothing runs it, and
# optimizing it would take a third of a compile.
_ALWAYS = {
    "xla_llvm_disable_expensive_passes": True,
    "xla_backend_optimization_level": 0,
    **cudnn.STAND_IN_OPTIONS,
}
# The compiler options for matmuls by Triton, and by cuBLAS. A real GPU chooses between the two for
# each matmul by timing them, so a claim has to hold on both paths.
PATHS: dict[str, dict[str, Any]] = {
    "triton": _ALWAYS,
    "cublas": {
        **_ALWAYS,
        "xla_gpu_enable_triton_gemm": False,
        # Only this path skips the assembler's optimizations. Without them Triton's matmuls spill
        # registers, and XLA picks other tiles.
        "xla_gpu_disable_gpuasm_optimizations": True,
        "xla_gpu_experimental_scaled_dot_with_triton": False,  # or jax 0.11 fails on MXFP8
    },
}


def with_cudnn(gpu: str | None) -> contextlib.AbstractContextManager:
    """Returns a context in which attention is traced and compiled as the GPU `gpu` would run it.

    Compile with one of `PATHS` inside it. None stands for this machine's own device, for which the
    context does nothing.
    """
    return cudnn.stand_in(_sheet(gpu).capability) if gpu else contextlib.nullcontext()


def _sheet(name: str) -> Gpu:
    """Returns the data sheet of the GPU with this name, or raises `UserError` with the choices."""
    if name.lower() not in GPUS:
        raise UserError(f"Cannot compile for {name!r}. Choose one of: {', '.join(GPUS)}.")
    return GPUS[name.lower()]


@functools.cache
def gpu_devices(name: str, count: int = 1) -> list[jax.Device]:
    """Returns `count` stand-in devices of the named GPU, which can be compiled for but run nothing.

    FP8 layers recognize such a device in an array's sharding, and trace as they would on it.
    """
    gpu = _sheet(name)
    _require_plugin()
    # The compiler would run llvm-symbolizer, where installed, for minutes on unseen diagnostics.
    os.environ.setdefault("LLVM_DISABLE_SYMBOLIZATION", "1")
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
        device_memory_size: {gpu.memory_mib * 2**20} memory_bandwidth: {gpu.bandwidth_gbs * 10**9}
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
    """Lowers `jax.jit(function)` for the named GPU. `args` are pytrees of arrays, or of shapes."""
    return trace_for(gpu, function, *args, **jit_options).lower()


def trace_for(gpu: str, function: Callable, *args: Any, **jit_options: Any) -> jax.stages.Traced:
    """Traces `jax.jit(function)` for the named GPU. `args` are pytrees of arrays, or of shapes.

    It uses as many GPUs as the current mesh has devices, or else the arguments' mesh, or else one.
    """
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
    """Raises an error unless JAX's CUDA plugin is installed, in the same version as JAX."""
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
