"""Muon against NumPy, on one device and on meshes."""

import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from toy_training import dataset, fit
from zoo import GPT2, LLAMA, MOE, replace

from nnx_fp8 import UserError, sharding
from nnx_fp8.layers.linear import mark_fused
from nnx_fp8.models import GPT
from nnx_fp8.models.weights import blank_model
from nnx_fp8.training.config import OptimizerConfig
from nnx_fp8.training.optimizer import make_chain

BARE = OptimizerConfig(
    optimizer="muon", learning_rate=1, warmup_steps=0, decay="constant", weight_decay=0, grad_clip=0
)
SCANNED = replace(LLAMA, layers=3, scan_layers=True)


def orthogonalized(matrices):
    """By the singular values, where the library multiplies matrices."""
    u, s, v = np.linalg.svd(matrices, full_matrices=False)
    s /= np.linalg.norm(s, axis=-1, keepdims=True)
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    return 0.2 * max(matrices.shape[-2:]) ** 0.5 * (u * s[..., None, :]) @ v


def owners(config, layer, columns):
    """Which matrix each column of a layer's kernel belongs to."""
    if layer == "qkv":
        heads = ["q"] * (config.heads // config.num_kv_heads) + ["k", "v"]
        return np.repeat(heads * config.num_kv_heads, config.head_size)
    return np.repeat(["gate", "up" if layer == "up" and config.gated else "gate"], columns // 2)


def second_direction(config, layer, first, second):
    momentum = 0.95 * 0.05 * first + 0.05 * second.astype(float)
    ahead = 0.95 * momentum / (1 - 0.95**3) + 0.05 * second / (1 - 0.95**2)
    owner = owners(config, layer, first.shape[-1])
    for name in set(owner):
        ahead[..., owner == name] = orthogonalized(ahead[..., owner == name])
    return ahead


def muon_for(model, mesh):
    chain = make_chain(BARE, 10)
    return sharding.create(lambda m: nnx.Optimizer(m, chain, wrt=nnx.Param), model, mesh=mesh)


def update(model, optimizer, grads):
    return optimizer.update(model, grads)


@pytest.mark.parametrize(
    ("config", "mesh"),
    [
        pytest.param(LLAMA, None, id="unrolled"),
        pytest.param(replace(GPT2, scan_layers=True), None, id="ungated"),
        pytest.param(SCANNED, "fsdp=2", id="three-layers-on-two"),
        pytest.param(SCANNED, "data=2,fsdp=2,tensor=2", id="three-layers-on-eight"),
        pytest.param(replace(LLAMA, layers=3), "tensor=2", id="unrolled-three-on-two"),
        pytest.param(LLAMA, "data=2,fsdp=3", id="replicated-on-six"),
        pytest.param(MOE, "data=2,fsdp=2,tensor=2", id="whole-experts"),
        pytest.param(
            replace(MOE, experts=3, layers=2, scan_layers=True), "fsdp=4", id="cut-experts"
        ),
    ],
)
@pytest.mark.slow
def test_each_projection_of_each_layer_and_expert_is_orthogonalized_by_itself(config, mesh):
    mesh, draw = sharding.make_mesh(mesh), np.random.default_rng(0).normal
    model = blank_model(config, None, mesh)
    optimizer, params = muon_for(model, mesh), nnx.state(model, nnx.Param)
    grads = [jax.tree.map(lambda p: draw(size=p.shape).astype("f4"), params) for _ in range(2)]
    with sharding.using(mesh):
        step = nnx.jit(update)
        updates = [step(model, optimizer, g) for g in grads][-1]

    flat = [dict(nnx.to_flat_state(nnx.as_pure(tree))) for tree in (*grads, updates)]
    kernels = [path for path in flat[0] if path[-1] == "kernel" and path[-2] != "router"]
    assert {path[-2] for path in kernels} == {"qkv", "out", "up", "down"}
    for path in kernels:
        first, second, result = (np.asarray(tree[path]) for tree in flat)
        expected = second_direction(config, path[-2], first, second)
        np.testing.assert_allclose(-result, expected, atol=3e-5, err_msg=str(path))


@pytest.mark.parametrize("scan_layers", [True, False])
def test_under_fsdp_each_shard_travels_there_and_back_and_nothing_is_gathered(scan_layers):
    config, mesh = replace(LLAMA, layers=4, scan_layers=scan_layers), sharding.make_mesh("fsdp=4")
    model = sharding.abstract(lambda: GPT(config, None, rngs=nnx.Rngs(0)), mesh)
    params, chain = nnx.state(model, nnx.Param), make_chain(BARE, 10)
    state = sharding.abstract(lambda: chain.init(jax.tree.map(jax.numpy.zeros_like, params)), mesh)
    with sharding.using(mesh):
        program = jax.jit(chain.update).lower(params, state, params).compile().as_text()

    assert not re.search("all-gather|all-reduce|collective-permute", program)
    results = " ".join(re.findall(r"= (.*) all-to-all\(", program))
    shapes = re.findall(r"f32\[([\d,]+)\]", results)
    traded = sum(np.prod([int(size) for size in shape.split(",")]) for shape in shapes)
    weights = sum(v.size for path, v in nnx.to_flat_state(params) if path[-1] == "kernel")
    assert traded == 2 * weights // 4


def test_widths_that_do_not_fill_a_kernel_are_refused():
    with pytest.raises(UserError, match="do not fill"):
        mark_fused(nnx.Param(np.zeros((4, 10))), 2, 2)


def test_a_stored_run_resumes_with_its_momentum(tmp_path):
    """The fixture is this run after its first step, saved while Muon took fused kernels whole."""
    run = shutil.copytree(Path(__file__).parent / "muon_run", tmp_path / "run")
    model = nnx.Dict(blocks=nnx.Linear(4, 6, rngs=nnx.Rngs(0)))
    grads = np.random.default_rng(0).normal(size=(2, 4, 6)).astype("f4")
    fit(
        model,
        run,
        data=dataset(lambda index: grads[index % 2]),
        loss=lambda model, grad: (model.blocks.kernel[...] * grad).sum(),
        chain=make_chain(BARE, 2),
        steps=2,
    )
    moved = orthogonalized(grads[0].astype(float)) + second_direction(GPT2, "out", *grads)
    np.testing.assert_allclose(model.blocks.kernel[...], -moved, atol=3e-5)
