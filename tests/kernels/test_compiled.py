"""The Hopper kernels as they compile for one H100 and for eight."""

import math
import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import nnx_fp8 as fp8
from nnx_fp8 import sharding
from nnx_fp8.diagnostics.compiled import hlo, offline
from nnx_fp8.errors import warn_once
from nnx_fp8.models import GPT, GPTConfig

pytestmark = [
    pytest.mark.compiled,
    pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need jax 0.11.2"),
]
CUBLAS = offline.PATHS["cublas"]
LLAMA = {"norm": "rmsnorm", "activation": "silu", "gated": True, "bias": False, "dtype": "bfloat16"}


@pytest.fixture(autouse=True)
def _kernels_on():
    with fp8.hardware.use_kernels():
        yield


def rows(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def layer_and_step(recipe, inputs=512, outputs=256):
    options = {"recipe": recipe, "dtype": jnp.bfloat16}
    layer = nnx.eval_shape(lambda: fp8.Fp8Linear(inputs, outputs, **options, rngs=nnx.Rngs(0)))
    return layer, fp8.grad(lambda m, x: (m(x) ** 2).sum(), argnums=(0, 1))


def gradient_on_8_gpus(config, recipe, spec):
    """The compiled program of a GPT's gradient, with one row for each GPU."""
    mesh = sharding.make_mesh(spec)
    model = sharding.abstract(lambda: GPT(config, recipe, rngs=nnx.Rngs(0)), mesh)
    by_rows = jax.NamedSharding(mesh, jax.P(sharding.LOGICAL_AXES["batch"]))
    ids = jax.ShapeDtypeStruct((8, config.context), jnp.int32, sharding=by_rows)
    lowered = offline.lower_for("h100", fp8.grad(GPT.loss), model, {"inputs": ids, "targets": ids})
    return hlo.inspect(lowered.compile(CUBLAS))


def test_no_kernel_spills_or_serializes_its_products(tmp_path, monkeypatch):
    from nnx_fp8.backends.hopper import first_use
    from nnx_fp8.backends.hopper.backend import Hopper

    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    with fp8.hardware.target("h100"):
        backend = Hopper(fp8.hardware.current())
    # No other test has these sizes, and a kernel is compiled only once in a process.
    cases = list(first_use.cases(rows=1152, inputs=896, outputs=384))
    for case in cases:
        operands = jax.eval_shape(case.operands)
        offline.lower_for("h100", lambda *a, run=case.run: run(backend, *a), *operands).compile()
    reports = [file.read_text() for file in tmp_path.glob("*.ptxas")]
    assert len(reports) == len(cases)
    for report in reports:
        assert re.findall(r"(\d+) bytes spill", report) == ["0", "0"]
        assert "serialized" not in report
    code = [file.read_text() for file in tmp_path.glob("*.ptx")]
    with_fp8_wgmma = [bool(re.search(r"wgmma\.mma_async\S*\.f32\.e4m3\.e[45]m", c)) for c in code]
    assert sum(with_fp8_wgmma) == sum(case.flops > 0 for case in cases)


def test_the_largest_kernels_fit_in_shared_memory():
    """Those are in float32: the cast of a gated activation's gradient, and the products."""
    options = {"activation": "silu", "gated": True, "use_bias": False, "recipe": "block"}
    mlp = nnx.eval_shape(lambda: fp8.Fp8NormMLP(128, 256, rngs=nnx.Rngs(0), **options))
    step = fp8.grad(lambda m, x: (m(x) ** 2).sum(), argnums=(0, 1))
    lowered = offline.lower_for("h100", step, mlp, jax.ShapeDtypeStruct((128, 128), jnp.float32))
    program = hlo.inspect(lowered.compile(CUBLAS))
    assert [matmul.runs_in_fp8 for matmul in program.matmuls] == [True] * 6
    ours = [launch.arrays for launch in program.launches if "fp8_cast" in launch.scope]
    assert any(arrays.startswith("f32[1,128,512] f32[1,128,256] ->") for arrays in ours)


def test_verify_sees_the_kernels_and_where_they_fall_back():
    layer, step = layer_and_step("block")
    report = fp8.verify(step, layer, rows(256, 512), target="h100")
    assert report.ok and report.layers[0].matmuls == 3
    assert "nnx-fp8's kernel" in report.layers[0].evidence
    warn_once.cache_clear()  # An earlier test may have had this warning.
    with pytest.warns(fp8.Fp8Warning, match="only emulated"):
        assert fp8.verify(step, layer, rows(200, 512), target="h100").fallbacks


@pytest.mark.filterwarnings("ignore:.*only emulated")
@pytest.mark.parametrize("gpu", ["l40s", "b200"])
def test_other_gpus_get_no_kernel(gpu):
    layer, step = layer_and_step("block")
    assert "mosaic" not in offline.lower_for(gpu, step, layer, rows(256, 512)).as_text()


def test_a_batch_of_layers_falls_back_and_says_so():
    layer, _ = layer_and_step("block")
    mapped = jax.vmap(lambda m, x: m(x), (None, 0))
    warn_once.cache_clear()  # An earlier test may have had this warning.
    with pytest.warns(fp8.Fp8Warning, match="only emulated"):
        lowered = offline.lower_for("h100", mapped, layer, rows(2, 256, 512))
    assert [matmul.kind for matmul in hlo.inspect(lowered.compile(CUBLAS)).matmuls] == ["cublas"]


# Delayed scaling adds four launches for each operand, on its scale and its history.
@pytest.mark.parametrize(("recipe", "launches"), [("block", 20), ("delayed", 30)])
def test_eight_experts_take_few_launches(recipe, launches):
    options = {"recipe": recipe, "use_bias": False, "dtype": jnp.bfloat16}
    layer = nnx.eval_shape(lambda: fp8.Fp8GroupedLinear(8, 1024, 2048, **options, rngs=nnx.Rngs(0)))

    def both_ways(layer, x, sizes, dy):
        y, pull_back = jax.vjp(lambda m, x: fp8.track(m, assume_warm=True)(x, sizes), layer, x)
        return y, pull_back(dy)

    operands = rows(8192, 1024), jax.ShapeDtypeStruct((8,), jnp.int32), rows(8192, 2048)
    program = hlo.inspect(offline.lower_for("h100", both_ways, layer, *operands).compile(CUBLAS))
    assert [(m.kind, m.runs_in_fp8) for m in program.matmuls] == [("mosaic", True)] * 3
    assert 3 + program.other_kernels <= launches
    assert sum(launch.mib > 1 for launch in program.launches) == 7  # 3 casts, and 4 moves of rows


@pytest.mark.parametrize(
    ("mesh", "recipe"),
    [("fsdp=8", "block"), ("data=2,fsdp=2,tensor=2", "block"), ("fsdp=4,tensor=2", "delayed")],
)
def test_each_of_8_gpus_multiplies_its_share_and_gathers_each_kernel_once_in_fp8(mesh, recipe):
    width, hidden, tokens = 1024, 3072, 8 * 640
    config = GPTConfig(
        layers=1, width=width, hidden=hidden, heads=8, context=640, vocab_size=256, **LLAMA
    )
    program = gradient_on_8_gpus(config, recipe, mesh)
    sizes = [width * n for n in (3 * width, width, 2 * hidden, hidden)]
    ours = [matmul for matmul in program.matmuls if matmul.runs_in_fp8]
    assert len(ours) == 4 * 3
    assert sum(matmul.flops for matmul in ours) == 6 * tokens * sum(sizes) / 8

    shares = sorted(size // (2 if "tensor" in mesh else 1) for size in sizes)
    gathered = [(dtype, math.prod(shape)) for dtype, shape in program.all_gathers]
    kernels = sorted(pair for pair in gathered if pair[1] in shares)
    assert kernels == [("f8e4m3fn", size) for size in shares]


@pytest.mark.release
def test_experts_are_shared_out_too():
    config = GPTConfig(
        layers=1, width=512, hidden=1024, context=1024, vocab_size=256, experts=4, **LLAMA
    )
    matmuls = gradient_on_8_gpus(config, "block", "data=2,fsdp=2,tensor=2").matmuls
    flops = [m.flops for m in matmuls if m.runs_in_fp8 and "grouped_dot" in m.scope]
    rows = 8 * 1024 * config.experts_per_token
    assert len(flops) == 2 * 3
    # The first round has room for a quarter more than an even share. Empty tiles are skipped.
    assert 1 <= 8 * sum(flops) / (6 * rows * 512 * 3 * 1024) <= 1.25
