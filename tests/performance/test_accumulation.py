"""Full accumulation, checked below the HLO's attribute, which Triton once ignored."""

import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from gpu_steps import lowered_step

import nnx_fp8 as fp8
from nnx_fp8.diagnostics.compiled import hlo, offline
from nnx_fp8.models import GPTConfig

pytestmark = pytest.mark.compiled
FULL = fp8.CurrentScaling(fast_forward=False)


def fast_accumulations(lowered, options, folder):
    """How many Triton kernels and cuBLAS calls may accumulate FP8 products at reduced precision."""
    dump = {"xla_dump_to": str(folder), "xla_dump_emitter_re": "triton"}
    compiled = lowered.compile(options | dump)
    kernels = [file.read_text() for file in folder.glob("*triton-to-llvm*")]
    triton = [bool(re.search(r"maxNumImpreciseAcc = [1-9].*xf8E", ir)) for ir in kernels]
    # XLA asks cuBLAS for the fast mode unless the call has a precision or an algorithm.
    matmuls = hlo.inspect(compiled).matmuls
    cublas = [m.fp8 and not m.full_accumulation for m in matmuls if m.kind == "cublas"]
    return sum(triton) + sum(cublas)


@pytest.mark.parametrize("path", offline.PATHS)
@pytest.mark.parametrize(("recipe", "fast"), [(FULL, 0), ("delayed", 1), ("rowwise", 1)])
def test_only_the_products_that_ask_for_it_accumulate_fast(recipe, fast, path, tmp_path):
    layer = nnx.eval_shape(
        lambda: fp8.Fp8Linear(512, 256, recipe=recipe, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    )
    step = fp8.grad(lambda m, x: (m(x) ** 2).sum(), argnums=(0, 1))
    lowered = offline.lower_for("h100", step, layer, jax.ShapeDtypeStruct((1024, 512), "bfloat16"))
    assert fast_accumulations(lowered, offline.PATHS[path], tmp_path) == fast


@pytest.mark.parametrize("path", offline.PATHS)
def test_sharding_keeps_the_accumulation_full(path, tmp_path):
    config = GPTConfig(layers=1, width=256, context=128, dtype="bfloat16")
    lowered = lowered_step(config, FULL, "fsdp=4")
    assert fast_accumulations(lowered, offline.PATHS[path], tmp_path) == 0
