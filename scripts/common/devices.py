"""Sets up where a training script computes: its processes, its mesh and its compilation cache.

`command_line.py` turns the cache on, and `launch.find_mesh` comes here for the real devices of a
run.
"""

import contextlib
from typing import Any

import jax
from jax.sharding import Mesh

from nnx_fp8 import processes
from nnx_fp8.data.cache import cache_dir
from nnx_fp8.diagnostics.compiled.ptx import cache_settings
from nnx_fp8.errors import UserError
from nnx_fp8.scripts.common.allocator import reuse_freed_memory
from nnx_fp8.scripts.common.flags import Cluster, Flags, RunOptions
from nnx_fp8.sharding import make_mesh
from nnx_fp8.training.batches import batch_splits
from nnx_fp8.training.config import TrainConfig


def find_mesh(flags: Flags) -> Mesh | None:
    """Joins the job's other processes, and returns the mesh of --mesh, or None for one device.

    A batch size that the mesh cannot split is refused.
    """
    cluster, config = flags.build(Cluster), flags.build(TrainConfig)
    if cluster.processes > 1:
        # JAX's preemption service would catch SIGTERM, which `train` must get in order to save.
        jax.config.update("jax_enable_preemption_service", False)
        jax.distributed.initialize(
            cluster.coordinator,
            cluster.processes,
            cluster.process_id,
            cluster_detection_method="deactivate",  # The flags say it all.
        )
    _check_joined(cluster)
    processes.meet()
    reuse_freed_memory()
    mesh = make_mesh(config.mesh)
    check_batch_size(flags, mesh)
    return mesh


def _check_joined(cluster: Cluster) -> None:
    """Refuses a launch whose processes, as JAX sees them, are not those that the flags name.

    A TPU pod's hosts find each other without the flags, but could then save no checkpoint.
    """
    found = jax.process_count()
    if found > 1 and not jax.distributed.is_initialized():
        raise UserError(
            f"This machine is one of {found} that share their devices, as in a TPU pod. Start the "
            f"command on each with --processes {found}, --coordinator HOST:PORT of the first, and "
            "a --process-id of its own."
        )
    if cluster.processes not in (1, found):
        raise UserError(
            f"--processes is {cluster.processes}, but the {jax.default_backend()} devices span "
            f"{found}. Start one process on each machine of the same pod or cluster."
        )


def check_batch_size(flags: Flags, mesh: Mesh | None) -> None:
    """Refuses a --batch-size that does not split evenly into microbatches and over the mesh."""
    size = flags.build(RunOptions).batch_size
    parts, splits = flags.build(TrainConfig).microbatches, batch_splits(mesh)
    if size % (parts * splits):
        over = f" times the mesh's data, fsdp and expert devices ({splits})" if splits > 1 else ""
        raise UserError(
            f"--batch-size ({size}) must be a multiple of --microbatches ({parts}){over}."
        )


def cached_compiles(cluster: Cluster) -> contextlib.AbstractContextManager:
    """Returns a context in which compiled programs are cached on disk, for later launches.

    A cache folder that JAX was already given is kept. Several processes get none from here: only
    process 0 would write to it, so without a shared home folder it alone would skip a compilation,
    while the others wait for its share of the autotuning.
    """
    # A program with cuDNN's attention on a mesh holds an address that changes with each launch, so
    # that address must stay out of the cache's key.
    ours: dict[str, Any] = {"jax_remove_custom_partitioning_ptr_from_cache_key": True}
    alone = cluster.processes == 1 and not jax.distributed.is_initialized()
    if alone and not jax.config.jax_compilation_cache_dir:
        ours["jax_compilation_cache_dir"] = str(cache_dir() / "compiled")
        ours["jax_persistent_cache_min_compile_time_secs"] = 0.2
    return cache_settings(ours)
