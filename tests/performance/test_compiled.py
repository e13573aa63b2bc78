"""What XLA makes of our programs for an H100. Deterministic, so the targets are guarded here."""

import dataclasses
import functools
import math
import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from gpu_steps import compiled_step
from oracle import RECIPES

import nnx_fp8 as fp8
from nnx_fp8.diagnostics.compiled import cost, hlo, offline
from nnx_fp8.models import GPT_PRESETS, GPTConfig
from nnx_fp8.scripts.benchmarking import measuring, studies, workloads

pytestmark = [pytest.mark.compiled, pytest.mark.filterwarnings("ignore:.*only emulated")]
SMALL = GPTConfig(layers=1, width=256, context=128, dtype="bfloat16")
FAST_BACKWARD = fp8.CurrentScaling(fast_forward=False, fast_input_grad=True, fast_kernel_grad=True)


# test_accumulation.py has every pair of a path and a choice of accumulation, on one layer.
@pytest.mark.parametrize(
    ("recipe", "full_accumulations", "path"),
    [
        ("delayed", 8, "cublas"),
        (FAST_BACKWARD, 4, "triton"),
        pytest.param("delayed", 8, "triton", marks=pytest.mark.release),
        pytest.param(FAST_BACKWARD, 4, "cublas", marks=pytest.mark.release),
    ],
)
def test_every_linear_matmul_of_the_gpt_step_is_fp8(recipe, full_accumulations, path):
    recipe = fp8.recipes.resolve(recipe)
    ours = [matmul for matmul in compiled_step(SMALL, recipe, path=path).matmuls if matmul.fp8]
    assert len(ours) == 4 * 3
    assert sum(matmul.full_accumulation for matmul in ours) == full_accumulations
    for matmul in ours:
        fast = recipe.fast_input_grad if "transpose(" in matmul.scope else recipe.fast_forward
        assert matmul.full_accumulation != fast


def test_dequantizing_first_would_fail_that_check(monkeypatch):
    def dequantize_first(self, a, b, contract, fast, dtype):
        axes = [(2 + axis,) for axis in contract]
        operands = a.dequantize(jnp.bfloat16), b.dequantize(jnp.bfloat16)
        return jax.lax.dot_general(*operands, (axes, ((), ()))).astype(dtype)

    monkeypatch.setattr("nnx_fp8.backends.xla.Xla.product", dequantize_first)
    jax.clear_caches()
    program = compiled_step(SMALL, "delayed", path="triton")
    jax.clear_caches()
    assert program.fp8_matmuls < 4 * 3 <= len(program.matmuls)


@functools.cache
def llama_step(contender):
    return measuring.compile_for("h100", workloads.llama(), contender, ["cublas"])["cublas"]


needs_kernels = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs jax 0.11.2")


@pytest.mark.parametrize(
    ("contender", "most_bytes", "least_speed"),
    [
        ("delayed", 1.40, 1.29),
        (workloads.ONE_PASS, 1.13, 1.39),
        pytest.param(workloads.ONE_PASS + workloads.KERNELS, 1.06, 1.43, marks=needs_kernels),
        pytest.param("block" + workloads.KERNELS, 1.08, 1.43, marks=needs_kernels),
    ],
)
@pytest.mark.release
def test_the_llama_step_beside_bf16s(contender, most_bytes, least_speed):
    ours, bf16 = llama_step(contender), llama_step(workloads.BASELINE)
    assert sum(matmul.runs_in_fp8 for matmul in ours.matmuls) == 2 * 4 * 3
    assert sum(m.flops for m in ours.matmuls) == sum(m.flops for m in bf16.matmuls)
    assert ours.other_mib <= most_bytes * bf16.other_mib
    assert (
        cost.price("h100", bf16.schedule).ms >= least_speed * cost.price("h100", ours.schedule).ms
    )
    assert ours.total_mib <= 0.95 * bf16.total_mib


@pytest.mark.release
def test_with_the_compact_optimizer_it_takes_two_thirds_of_the_memory_and_moves_less():
    workload = workloads.llama(param_dtype="bfloat16", optimizer="adamw8")
    ours = measuring.compile_for("h100", workload, workloads.ONE_PASS, ["cublas"])["cublas"]
    bf16 = llama_step(workloads.BASELINE)
    assert ours.total_mib <= 0.62 * bf16.total_mib and ours.other_mib <= 0.95 * bf16.other_mib


@pytest.mark.release
def test_under_fsdp_the_compact_optimizer_stores_no_gradient_in_float32():
    config = dataclasses.replace(
        GPT_PRESETS["llama3-8b"], layers=2, context=128, vocab_size=1024, param_dtype="bfloat16"
    )
    launches = compiled_step(config, None, "fsdp=8", optimizer="adamw8").launches
    written = " ".join(launch.arrays.partition("->")[2] for launch in launches)
    assert "s8[2,14336,512]" in written and "f32[2,14336,512]" not in written


@pytest.mark.release
def test_a_converted_llama_beside_bf16s():
    workload = workloads.converted_llama(32, 256, "bfloat16")
    bf16, one_pass, two = (
        measuring.compile_for("h100", workload, name, ["cublas"])["cublas"].other_mib
        for name in (workloads.BASELINE, workloads.ONE_PASS, "delayed")
    )
    assert one_pass <= 1.12 * bf16 and two <= 1.32 * bf16


def mlp_programs(*contenders, stock=False):
    workload = workloads.mlp(16384, 4096, "bfloat16", stock=stock)
    return [measuring.compile_for("h100", workload, name) for name in contenders]


@pytest.mark.release
def test_the_mlp_beside_flax_and_bf16_in_the_same_body():
    safe, warm, flax, bf16 = mlp_programs("delayed", workloads.WARM, "flax", "baseline")
    assert warm["cublas"].other_mib <= 0.78 * flax["cublas"].other_mib
    assert safe["cublas"].other_mib <= 0.94 * flax["cublas"].other_mib
    assert warm["triton"].other_mib <= 0.96 * flax["triton"].other_mib
    assert safe["triton"].other_mib <= 1.17 * flax["triton"].other_mib
    for ours in (safe, warm):
        assert [matmul.runs_in_fp8 for matmul in ours["cublas"].matmuls] == [True] * 6
        assert ours["triton"].temp_mib <= 0.91 * bf16["triton"].temp_mib
        assert ours["cublas"].temp_mib <= 1.04 * bf16["cublas"].temp_mib


@pytest.mark.release
def test_a_converted_stock_mlp_moves_less_than_flaxs():
    safe, warm, flax = mlp_programs("delayed", workloads.WARM, "flax", stock=True)
    assert safe["cublas"].other_mib <= 0.92 * flax["cublas"].other_mib
    # Flax's rule is the classic one. The safe mode's second pass loses to it on Triton's path.
    assert warm["cublas"].other_mib <= 0.84 * flax["cublas"].other_mib
    assert warm["triton"].other_mib <= 0.97 * flax["triton"].other_mib


def test_layers_that_share_an_input_cast_it_once():
    def build():
        layer = nnx.MultiHeadAttention(
            4, 512, 256, dtype="bfloat16", decode=False, rngs=nnx.Rngs(0)
        )
        fp8.convert(layer, "delayed")
        return layer

    step = fp8.grad(lambda layer, x: (layer(x) ** 2).sum())
    x = jax.ShapeDtypeStruct((8, 128, 512), jnp.bfloat16)
    program = hlo.inspect(offline.lower_for("h100", step, nnx.eval_shape(build), x).compile())
    written = " ".join(launch.arrays.partition("->")[2] for launch in program.launches)
    assert len(re.findall(r"f8e4m3fn\[(?:8,128|1024),512\]", written)) == 1


def test_about_half_of_bf16s_bytes_are_handed_to_the_backward_pass():
    baseline, *rows = studies.kept("h100", RECIPES)
    assert baseline["kept_mib"] == 64
    assert [0.5 <= row["ratio"] <= 0.55 for row in rows] == [True] * len(RECIPES)


@pytest.mark.parametrize("recipe", ["delayed", "mxfp8"])
@pytest.mark.release
def test_and_the_compiler_does_not_keep_the_bf16_input_instead(recipe):
    if recipe == "mxfp8" and jax.__version_info__ < (0, 12):
        pytest.skip("this compiler saves no memory for an emulated recipe")

    def bytes_per_layer(recipe):
        def layer():
            return fp8.Fp8Linear(512, 512, recipe=recipe, dtype="bfloat16", rngs=nnx.Rngs(0))

        def temporary(depth):
            model = nnx.eval_shape(lambda: nnx.Sequential(*(layer() for _ in range(depth))))
            x = jax.ShapeDtypeStruct((8192 * 8, 512), jnp.bfloat16)
            lowered = offline.lower_for("h100", fp8.grad(lambda m, x: (m(x) ** 2).sum()), model, x)
            return hlo.inspect(lowered.compile()).temp_mib

        return (temporary(8) - temporary(4)) / 4

    assert bytes_per_layer(recipe) <= 0.55 * bytes_per_layer(None)


@pytest.mark.release
def test_gpt2_xl_takes_less_memory_than_its_bf16_twin():
    workload = workloads.gpt("gpt2-xl", 2)
    ours, bf16 = (
        measuring.compile_for("h100", workload, name, ["triton"])["triton"]
        for name in ("delayed", "baseline")
    )
    assert ours.total_mib < bf16.total_mib


@pytest.mark.release
def test_llama3_8b_on_8_gpus_gathers_fp8_kernels_and_fits():
    config = GPT_PRESETS["llama3-8b"]
    program = compiled_step(config, "delayed", "fsdp=8")
    # Four layers, each with three products, and all but the last run again for remat.
    kernels = {4096 * n for n in (6144, 4096, 2 * 14336, 14336)}
    per_token = 2 * config.layers * (4 * sum(kernels) - 4096 * 14336)
    assert sum(m.flops for m in program.matmuls if m.fp8) == config.context * per_token
    gathered = [(dtype, math.prod(shape)) for dtype, shape in program.all_gathers]
    assert {(d, size) for d, size in gathered if size in kernels} == {
        ("f8e4m3fn", n) for n in kernels
    }
    assert program.total_mib * 2**20 < 80e9


def test_a_loop_is_charged_for_its_slices_not_for_their_stack():
    stack = jax.ShapeDtypeStruct((16, 512, 512), jnp.float32)  # 16 MiB
    lowered = offline.lower_for("h100", lambda xs: jax.lax.map(jnp.sin, xs), stack)
    assert 2 * 16 <= hlo.inspect(lowered.compile()).other_mib <= 3.1 * 16
