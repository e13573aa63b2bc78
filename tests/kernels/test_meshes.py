"""How the kernels' operands are shared out, run on 8 CPU devices.

The interpreter cannot run on a mesh, so plain JAX stands in for the kernels themselves.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from oracle import assert_same, normal

import nnx_fp8 as fp8
from nnx_fp8 import sharding
from nnx_fp8.models import GPT_PRESETS
from nnx_fp8.models.experts import MixtureOfExperts
from nnx_fp8.models.layers import set_up_linear
from nnx_fp8.numerics.quantization import scale_for
from nnx_fp8.recipes import resolve

if jax.__version_info__ < (0, 11, 2):
    pytest.skip("the kernels need jax 0.11.2", allow_module_level=True)

from nnx_fp8.backends.hopper import cast_kernel, matmul_kernel
from nnx_fp8.scripts.benchmarking.kernels import timed_alone

pytestmark = pytest.mark.slow
# Each mesh meets both recipes and both kinds of layer.
MESHES = ["data=4", "tensor=4", "fsdp=4", "data=2,fsdp=2,tensor=2"]
RECIPES = ["delayed", "block"] * 2


def fused_cast(x, reciprocal=None, *, fmt, scaling, layouts):
    y, out = x.value(), {}
    for suffix, z in [("", y), ("_t", y.mT)]:
        stack, rows, depth = z.shape
        if scaling == "tensor":
            out[f"data{suffix}"] = fmt.cast(z * reciprocal[:, None, None])
            continue
        blocks = z.reshape(stack, -1, 128 if scaling == "square" else 1, depth // 128, 128)
        scale, factor = scale_for(jnp.abs(blocks).max((2, 4), keepdims=True), fmt)
        out[f"data{suffix}"] = fmt.cast(blocks * factor).reshape(stack, rows, depth)
        out[f"scale{suffix}"] = scale.squeeze((2, 4)).mT
    out["peaks"] = jnp.abs(y).reshape(len(y), -1, 64, y.shape[2] // 128, 128).max((2, 4))
    return {name: out[name] for name in cast_kernel.result_types(y.shape, fmt, scaling, layouts)}


def values(data, scale):
    if scale.ndim == 1:
        return data.astype(jnp.float32) * scale[:, None, None]
    by_row = scale.mT.repeat(data.shape[1] // scale.shape[2], axis=1)
    return data.astype(jnp.float32) * by_row.repeat(128, axis=2)


def times_kernels(a, a_scale, b, b_scale, groups=None, *, dtype):
    kernels = values(b, b_scale)
    return (values(a, a_scale) @ (kernels if groups is None else kernels[groups]).mT).astype(dtype)


def sum_by_group(a, a_scale, b, b_scale, groups, *, count, dtype):
    each = values(a, a_scale) @ values(b, b_scale).mT
    return jax.ops.segment_sum(each, groups, count).astype(dtype)


@pytest.fixture
def calls(monkeypatch):
    """The names of the stand-ins that were traced."""
    names = set()

    def stand_in(module, function):
        def noted(*args, **options):
            names.add(function.__name__)
            return function(*args, **options)

        monkeypatch.setattr(module, function.__name__, noted)

    stand_in(cast_kernel, fused_cast)
    stand_in(matmul_kernel, times_kernels)
    stand_in(matmul_kernel, sum_by_group)
    jax.clear_caches()
    yield names
    jax.clear_caches()


def compare(make, mesh, *extra):
    """One step with the stand-ins on a mesh, against the emulation on one device."""
    x = normal(0, 512, 512) * np.exp(normal(1, 512, 1) + normal(2, 512)) / 4

    def loss(model, x):
        y = model(sharding.constrain(x, "batch", None), *extra)
        return (y * x[::-1]).sum(), y

    def results(mesh):
        model = sharding.create(make, mesh=mesh)
        with sharding.using(mesh):
            out = nnx.jit(fp8.grad(loss, argnums=(0, 1), has_aux=True))(model, x)
        return tuple(jax.tree.leaves((out, nnx.state(model, fp8.Fp8Meta))))

    expected = results(None)
    with fp8.hardware.use_kernels(), fp8.hardware.target("h100"):
        # Another order of summing can flip an FP8 rounding. A misplaced scale would give 10 dB.
        assert_same(results(sharding.make_mesh(mesh)), expected, db=50)


@pytest.mark.parametrize(("recipe", "mesh"), list(zip(RECIPES, MESHES, strict=True)))
def test_a_gated_mlp(recipe, mesh, calls):
    def make():
        options = {"activation": "silu", "gated": True, "use_bias": False, "recipe": recipe}
        mlp = fp8.Fp8NormMLP(512, 512, rngs=nnx.Rngs(0), **options)
        set_up_linear(mlp.up, "embed", "mlp")
        set_up_linear(mlp.down, "mlp", "embed")
        return mlp

    compare(make, mesh)
    assert calls == {"fused_cast"} | ({"times_kernels"} if recipe == "block" else set())


@pytest.mark.parametrize(("recipe", "mesh"), list(zip(RECIPES[::-1], MESHES, strict=True)))
def test_experts(recipe, mesh, calls):
    def make():
        layer = fp8.Fp8GroupedLinear(4, 512, 512, recipe=recipe, use_bias=False, rngs=nnx.Rngs(0))
        set_up_linear(layer, "expert", "embed", "mlp")
        return layer

    compare(make, mesh, jnp.array([300, 0, 200, 12]))
    assert calls == {"fused_cast", "times_kernels", "sum_by_group"}


@pytest.mark.parametrize(("recipe", "mesh"), [("delayed", "fsdp=2,expert=2"), ("block", "fsdp=4")])
def test_a_mixture_that_routes_on_each_device(recipe, mesh, calls):
    config = replace(GPT_PRESETS["moe-tiny"], width=512, hidden=256)

    class Mixture(MixtureOfExperts):
        def __call__(self, x):
            return super().__call__(x)[0]

    compare(lambda: Mixture(config, recipe=resolve(recipe), rngs=nnx.Rngs(0)), mesh)
    assert calls == {"fused_cast", "times_kernels", "sum_by_group"}


@pytest.mark.release
def test_the_benchmark_times_each_kernel_beside_xla_and_each_product_beside_cublas(calls):
    with fp8.hardware.target("h100"):
        rows = list(timed_alone(0, with_peers=False, shape=(256, 128, 128)))
    contenders = {row["workload"]: [] for row in rows}
    for row in rows:
        contenders[row["workload"]].append(row["contender"])
    assert contenders["block cast of SwiGLU"] == ["XLA", "our kernel"]
    assert contenders["block product"][2:] == ["cuBLAS, BF16", "cuBLAS, FP8 per tensor"]
    assert calls == {"fused_cast", "times_kernels", "sum_by_group"}
