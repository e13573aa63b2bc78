"""A GPT's training step, compiled for GPUs that are not here."""

import dataclasses

from nnx_fp8.diagnostics.compiled import hlo, offline
from nnx_fp8.recipes import resolve
from nnx_fp8.scripts.common.job import job_of
from nnx_fp8.sharding import parse_mesh


def lowered_step(config, recipe, mesh="data=1", *, target="h100", **flags):
    """With one row for each GPU. The step casts in two passes unless `flags` say otherwise."""
    recipe, sizes = resolve(recipe), parse_mesh(mesh, 64)
    given = {**vars(config), "target": target, "mesh": mesh, "one_pass": "never"}
    given["batch_size"] = sizes["data"] * sizes["fsdp"] * sizes["tensor"]
    given |= {"recipe": recipe.name, **dataclasses.asdict(recipe)} if recipe else {"recipe": "none"}
    with offline.with_cudnn(target):
        return job_of("gpt", "tiny", given | flags).lower()


def compiled_step(*args, path="cublas", **flags):
    return hlo.inspect(lowered_step(*args, **flags).compile(offline.PATHS[path]))
