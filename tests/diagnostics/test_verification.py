import importlib.metadata
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.experimental.compilation_cache import compilation_cache

import nnx_fp8 as fp8
from nnx_fp8.diagnostics.compiled import offline
from nnx_fp8.models import GPT, GPTConfig

pytestmark = pytest.mark.filterwarnings("ignore:.*only emulated")
X = jnp.ones((256, 256), jnp.bfloat16)
STEP = fp8.value_and_grad(lambda m, x: (m(x) ** 2).sum(), argnums=(0, 1))


def layer(recipe):
    return fp8.Fp8Linear(256, 256, recipe=recipe, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))


def test_a_cpu_is_a_fallback_and_a_plain_layer_was_never_meant():
    model = nnx.Sequential(layer("delayed"), layer(None), nnx.Linear(256, 8, rngs=nnx.Rngs(0)))
    report = fp8.verify(STEP, model, X)
    assert [(x.name, x.status, x.matmuls) for x in report.layers] == [
        ("layers.0", "fallback", 3),
        ("layers.1", "not meant", 3),
        ("layers.2", "not meant", 3),
    ]
    assert not report.ok and "only emulates" in str(report)
    assert fp8.verify(model, X).fallbacks == ["layers.0"]
    assert fp8.verify(lambda x: model(x), X).fallbacks == ["(layers not among the arguments)"]


def test_a_missing_extra_gives_the_install_line(monkeypatch):
    def missing(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", missing)
    offline.gpu_devices.cache_clear()
    with pytest.raises(fp8.UserError, match=r'pip install "\.\[compile\]"'):
        fp8.verify(layer("current"), X, target="h100")


@pytest.mark.compiled
def test_the_gpt_has_no_fallback_on_an_h100():
    config = GPTConfig(layers=2, width=256, context=128, dtype="bfloat16", scan_layers=True)
    model = nnx.eval_shape(lambda: GPT(config, rngs=nnx.Rngs(0)))
    ids = jnp.zeros((4, 128), jnp.int32)
    report = fp8.verify(
        fp8.grad(GPT.loss, microbatches=2), model, {"inputs": ids, "targets": ids}, target="h100"
    )
    assert report.ok, report
    assert [x.matmuls for x in report.layers if x.status == "fp8"] == [3] * 4
    others = " ".join(x.name for x in report.layers if x.status == "not meant")
    assert "head" in others and "attention" in others


@pytest.mark.compiled
def test_a_fallback_that_the_hlo_hides_is_found(monkeypatch):
    # An H100 takes `scaled_dot` with FP8 operands, and then multiplies in BF16.
    monkeypatch.setattr(fp8.hardware.Hardware, "multiplies", lambda self, lhs, rhs: True)
    report = fp8.verify(STEP, layer(fp8.MXFP8Scaling(fast_forward=False)), X, target="h100")
    assert report.fallbacks == ["(the model)"], report
    assert "16-bit instructions" in report.layers[0].evidence


@pytest.mark.compiled
def test_layers_that_share_a_kernel_all_count_with_or_without_a_cached_program(tmp_path):
    options = {
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: getattr(jax.config, name) for name in options}
    model = nnx.Sequential(*(layer("mxfp8") for _ in range(4)))
    try:
        for name, value in options.items():
            jax.config.update(name, value)
        for _ in range(2):
            report = fp8.verify(STEP, model, X, target="b200")
            assert [(x.status, x.matmuls) for x in report.layers] == [("fp8", 3)] * 4, report
        fp8.verify(lambda x: x @ x, X)
        assert not list(tmp_path.iterdir())
        jax.jit(lambda x: x @ x)(X)
        assert list(tmp_path.iterdir())
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()


@pytest.mark.compiled
def test_a_product_that_the_recipe_leaves_out_is_no_fallback():
    recipes = [
        fp8.DelayedScaling(quantize_kernel_grad=False),
        fp8.CurrentScaling(quantize_forward=False),
    ]
    report = fp8.verify(STEP, nnx.Sequential(*map(layer, recipes)), X, target="h100")
    assert [(x.status, x.matmuls) for x in report.layers] == [("fp8", 2)] * 2, report
    assert report.ok and "leaves 1 more out of FP8" in str(report)


def documented():
    """The cells of the table of recipe by hardware, for the GPUs that can be compiled for."""
    page = (Path(__file__).parents[2] / "docs/recipes.md").read_text("utf-8")
    header, _, *rows = re.search(r"^\| Hardware .*?\n\n", page, re.M | re.S)[0].strip().split("\n")
    cells = [[cell.strip() for cell in row.split("|")[1:-1]] for row in (header, *rows)]
    return {row[0]: dict(zip(cells[0][1:7], row[1:7], strict=True)) for row in cells[1:]}


def test_the_documented_table_is_the_librarys():
    for name, row in documented().items():
        device = fp8.hardware.HARDWARE[name.split()[0].lower()]
        for recipe, cell in row.items():
            # As the page says below its table, an older jax emulates NVFP4 everywhere.
            is_too_old = recipe == "nvfp4" and jax.__version_info__ < (0, 12, 1)
            native = cell.startswith("native") and not is_too_old
            assert device.runs_natively(fp8.recipes.resolve(recipe)) == native


@pytest.mark.compiled
@pytest.mark.parametrize("gpu", ["A100", "L40S", "H100", "B200"])
@pytest.mark.release
def test_the_documented_table_is_what_the_compiler_emits(gpu):
    (row,) = (row for name, row in documented().items() if gpu in name)
    model = nnx.Sequential(*map(layer, row))
    report = fp8.verify(STEP, model, X, target=gpu)
    expected = ["fp8" if cell.startswith("native") else "fallback" for cell in row.values()]
    assert [(x.status, x.matmuls) for x in report.layers] == [(s, 3) for s in expected], report
    for check, bits in zip(report.layers[-2:], ("FP8", "FP4"), strict=True):
        assert (f"block-scaled {bits} instructions" in check.evidence) == (gpu == "B200")


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("recipe", "gpu"),
    [
        ("delayed", "h100"),
        ("mxfp8", "b200"),
        pytest.param("nvfp4", "b200", marks=pytest.mark.release),
    ],
)
def test_odd_shapes_and_experts_stay_fp8(recipe, gpu):
    class Model(nnx.Module):
        def __init__(self, recipe):
            options = {"recipe": recipe, "dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}
            self.odd = fp8.Fp8Linear(50, 712, **options)
            self.experts = fp8.Fp8GroupedLinear(2, 712, 48, use_bias=False, **options)

        def __call__(self, x):
            return self.experts(self.odd(x), jnp.array([90, 107]))

    x = jax.ShapeDtypeStruct((197, 50), jnp.bfloat16)
    report = fp8.verify(STEP, Model(recipe), x, target=gpu)
    assert report.ok, report


class Sharded(nnx.Module):
    def __init__(self):
        self.layer, self.w = layer("delayed"), nnx.Param(jnp.ones((256, 768), jnp.bfloat16))

    def __call__(self, x):
        return jax.lax.with_sharding_constraint(self.layer(x), jax.P("fsdp")) @ self.w[...]


def test_other_matmuls_come_with_their_shapes_and_their_source():
    with jax.set_mesh(jax.make_mesh((2,), ("fsdp",), (jax.sharding.AxisType.Auto,))):
        report = fp8.verify(Sharded(), X)
    (other,) = report.others
    assert (other.shapes, other.count) == ("[256,256] x [256,768]", 1)
    assert re.search(r"test_verification\.py:\d+.*Sharded\.__call__", other.source)
    assert other.source in str(report) and report.flop_share == 0


@pytest.mark.compiled
@pytest.mark.parametrize("devices", [4, 64])
def test_a_target_takes_a_mesh_of_any_size_and_gives_the_share_of_flops(devices):
    layout = (devices,), ("fsdp",), (jax.sharding.AxisType.Auto,)
    here = devices <= jax.device_count()
    mesh = jax.make_mesh(*layout) if here else jax.sharding.AbstractMesh(*layout)
    rows = jax.NamedSharding(mesh, jax.P("fsdp"))
    x = jax.ShapeDtypeStruct((128 * devices, 256), jnp.bfloat16, sharding=rows)
    model = Sharded()
    with jax.set_mesh(mesh) if here else jax.sharding.use_abstract_mesh(mesh):
        report = fp8.verify(STEP, model, x, target="h100")
        assert report.ok and report.flop_share == 0.25, report
        assert sum(other.count for other in report.others) == 3
        fp8.convert(model, trace=lambda model: model(jnp.zeros(x.shape, x.dtype)))
    report = fp8.verify(STEP, model, x, target="h100")  # The argument's mesh will do.
    assert report.ok and report.flop_share == 1 and not report.others, report
