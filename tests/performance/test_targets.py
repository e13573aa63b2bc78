"""Every recipe, forward and backward, on each kind of mesh and for each GPU that we can name."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from fp8_helpers import linear, products
from oracle import assert_same, normal

import nnx_fp8 as fp8
from nnx_fp8 import sharding
from nnx_fp8.diagnostics.compiled import hlo, offline, ptx
from nnx_fp8.errors import warn_once
from nnx_fp8.models.layers import set_up_linear
from nnx_fp8.numerics import hardware
from nnx_fp8.recipes import RECIPES, resolve

pytestmark = pytest.mark.filterwarnings("ignore:.*only emulated")
ROWS, WIDTH, HIDDEN = 1024, 256, 1024
NEW_JAX = jax.__version_info__ >= (0, 12)
# An amax that differs in its last bit would give other random bits.
NEAREST = fp8.NVFP4Scaling(stochastic_rounding=False)


def pair(recipe, dtype=None, width=WIDTH, hidden=HIDDEN):
    """Two layers that a mesh cuts as it does an MLP's: one by its outputs, one by its inputs."""
    options = {"recipe": recipe, "dtype": dtype, "use_bias": False, "rngs": nnx.Rngs(0)}
    up, down = fp8.Fp8Linear(width, hidden, **options), fp8.Fp8Linear(hidden, width, **options)
    set_up_linear(up, "embed", "mlp")
    set_up_linear(down, "mlp", "embed")
    return nnx.Sequential(up, down)


def loss(model, x):
    y = sharding.constrain(model(sharding.constrain(x, "batch", None)), "batch", None)
    return (y.astype(jnp.float32) ** 2).sum(), y


STEP = fp8.grad(loss, argnums=(0, 1), has_aux=True)


def check(gpu, recipe, spec):
    """Each GPU multiplies its share alone, and in FP8 or FP4 just where the run says "native"."""
    mesh = sharding.make_mesh(spec)
    model = sharding.abstract(lambda: pair(recipe, jnp.bfloat16), mesh)
    with sharding.using(mesh):
        x = jax.ShapeDtypeStruct((ROWS, WIDTH), jnp.bfloat16)
        lowered = offline.lower_for(gpu, STEP, model, x)
        with hardware.target(gpu):
            said = hardware.describe(recipe)
    # Only Triton has block-scaled matmuls. For the others, its untuned tiles say little.
    path = "triton" if resolve(recipe).cast("input").blocked else "cublas"
    matmuls = ptx.compile_and_inspect(lowered, offline.PATHS[path]).matmuls
    assert [m.flops for m in matmuls] == [2 * ROWS * WIDTH * HIDDEN / mesh.size] * 6
    assert [m.runs_in_fp8 for m in matmuls] == [": native" in said] * 6, said
    return matmuls


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("gpu", "recipe", "mesh"),
    [
        ("a100", "block", "tensor=2"),
        ("l40s", "rowwise", "data=2"),
        ("h100", "delayed", "fsdp=2"),
        ("b200", "nvfp4", "fsdp=2"),
        ("rtx5090", "mxfp8", "data=2,fsdp=2,tensor=2"),
    ],
)
def test_each_architecture_compiles_on_a_mesh(gpu, recipe, mesh):
    check(gpu, recipe, mesh)


@pytest.mark.compiled
def test_a_forward_product_that_accumulates_in_full_stays_fp8_on_a_mesh():
    matmuls = check("h100", fp8.CurrentScaling(fast_forward=False), "fsdp=2")
    assert all(matmul.runs_in_fp8 and matmul.full_accumulation for matmul in matmuls)


@pytest.mark.release
@pytest.mark.optimized
@pytest.mark.parametrize(
    ("gpu", "recipe", "axis"), list(itertools.product(offline.GPUS, RECIPES, sharding.MESH_AXES))
)
def test_every_recipe_compiles_on_every_mesh_for_every_gpu(gpu, recipe, axis):
    check(gpu, recipe, f"{axis}=2")


@pytest.mark.compiled
def test_inside_shard_map_mxfp8_is_emulated_and_says_so():
    layer = nnx.eval_shape(lambda: fp8.Fp8Linear(128, 128, recipe="mxfp8", rngs=nnx.Rngs(0)))
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P("data")}
    forward, x = jax.shard_map(lambda m, x: m(x), **specs), jax.ShapeDtypeStruct((256, 128), "f4")
    warn_once.cache_clear()  # An earlier test may have had this warning.
    said = pytest.warns(fp8.Fp8Warning, match="only emulated.*inside shard_map")
    with sharding.using(sharding.make_mesh("data=2")), said:
        lowered = offline.lower_for("b200", forward, layer, x)
    assert [m.dtypes for m in hlo.inspect(lowered.compile()).matmuls] == [("bf16", "bf16")]


@pytest.mark.compiled
@pytest.mark.skipif(not NEW_JAX, reason="NVFP4 is emulated before jax 0.12")
def test_nvfp4s_casts_store_nothing_wide():
    rows, inputs, outputs = 8192, 2048, 8192
    options = {"recipe": "nvfp4", "use_bias": False, "dtype": jnp.bfloat16}
    layer = nnx.eval_shape(lambda: fp8.Fp8Linear(inputs, outputs, **options, rngs=nnx.Rngs(0)))
    x, dy = (jax.ShapeDtypeStruct((rows, n), jnp.bfloat16) for n in (inputs, outputs))
    step = fp8.grad(lambda m, x, dy: (m(x) * dy).sum(), argnums=(0, 1))
    program = hlo.inspect(offline.lower_for("b200", step, layer, x, dy).compile())
    # Each cast reads its matrix twice. The input and the gradient have two casts, the kernel one.
    read_mib = (4 * 2 * rows * (inputs + outputs) + 2 * 4 * inputs * outputs) / 2**20
    assert program.other_mib <= 1.55 * read_mib and program.other_kernels <= 38


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "mesh", "rows"),
    [
        ("mxfp8", "fsdp=4", 128),
        ("mxfp8", "data=2,tensor=4", 72),  # The devices cannot have equally many blocks of rows.
        (NEAREST, "data=2,fsdp=2,tensor=2", 128),
    ],
)
def test_blackwells_products_on_a_mesh_equal_one_devices(recipe, mesh, rows):
    x = normal(0, rows, 128) * np.exp(normal(1, rows, 1) + normal(2, 128))

    def results(mesh):
        model = sharding.create(lambda: pair(recipe, width=128, hidden=256), mesh=mesh)
        with sharding.using(mesh):
            return tuple(jax.tree.leaves(nnx.jit(STEP)(model, x)))

    expected = results(None)
    with hardware.target("b200"):
        assert_same(results(sharding.make_mesh(mesh)), expected)


def test_blackwells_products_under_vmap_on_an_explicit_mesh():
    xs, layer = normal(0, 2, 64, 64), linear(normal(1, 64, 32), "mxfp8")
    expected = np.stack([layer(x) for x in xs])
    with hardware.target("b200"), jax.set_mesh(jax.make_mesh((2,), ("data",))):
        mapped = jax.jit(jax.vmap(lambda m, x: m(x), (None, 0)))
        assert_same(mapped(layer, jax.device_put(xs, jax.P(None, "data"))), expected)


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("NVIDIA GeForce RTX 4090", "sm_89"),
        ("NVIDIA GeForce RTX 5090", "sm_120"),
        ("TPU7x", "tpu7"),
        ("TPU v7", "tpu7"),
        ("TPU v6 lite", "tpu"),
    ],
)
def test_a_device_is_known_by_its_name(name, row):
    assert hardware.lookup(name).name == row


@pytest.mark.skipif(NEW_JAX, reason="this jax has both")
def test_an_old_jax_is_named_as_the_reason_for_emulating():
    with hardware.target("b200"):
        assert "Native FP4 needs jax 0.12.1" in hardware.describe("nvfp4")
        assert ": native" in hardware.describe("mxfp8")
        with sharding.using(sharding.make_mesh("fsdp=2")):
            assert "Native MXFP8 on a mesh needs jax 0.12.1" in hardware.describe("mxfp8")


@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
def test_a_tpu_v7_is_handed_fp8_operands(recipe):
    """Only the request can be checked here. Nothing has been compiled for a TPU."""
    x, w, dy = normal(0, 32, 64), normal(1, 64, 48), normal(2, 32, 48)
    expected = products(linear(w, recipe), x, dy)
    step = jax.jit(fp8.value_and_grad(lambda m, x: (m(x) * dy).sum(), argnums=(0, 1)))
    with hardware.target("tpu7x"):
        assert_same(products(linear(w, recipe), x, dy), expected)
        lowered = step.trace(linear(w, recipe), x).lower(lowering_platforms=("tpu",))
    # On a TPU, the highest precision asks for several passes.
    asked = [(m.fp8, m.full_accumulation) for m in hlo.requested_matmuls(lowered)]
    assert asked == [(True, False)] * 3
