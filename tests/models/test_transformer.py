"""Training the shared blocks: FP8, scan, remat, dropout, tree mode and sharding."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx
from zoo import GPT2, LLAMA, MOE, VIT, logits_of, random_batch, random_model, replace, weights_of

import nnx_fp8 as fp8
from nnx_fp8 import sharding
from nnx_fp8.models import GPT, ViT
from nnx_fp8.models.weights import blank_model, set_weights

DROPPING = replace(GPT2, dropout=0.2, attention_dropout=0.1)


def loss_and_grads(model, batch):
    return fp8.value_and_grad(lambda model: model.loss(batch))(model)


def flat(state):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(state)])


def decibels(got, expected):
    return 20 * np.log10(np.linalg.norm(expected) / (np.linalg.norm(got - expected) + 1e-30))


def histories(model):
    """`[layers, metas, history]`, scanned or not."""
    blocks = model.transformer.blocks
    if model.config.scan_layers:
        return np.stack(jax.tree.leaves(nnx.state(blocks, fp8.Fp8Meta)), axis=1)
    return np.array([jax.tree.leaves(nnx.state(block, fp8.Fp8Meta)) for block in blocks])


@functools.cache
def two_steps(scan_layers, remat, graph):
    """Two gradients of one batch, from initial values, with dropout on."""
    config = replace(DROPPING, scan_layers=scan_layers, remat=remat)
    model = sharding.create(lambda: GPT(config, "delayed", rngs=nnx.Rngs(1)), mesh=None)
    step = nnx.jit(loss_and_grads, graph=graph)
    (first, _), (second, grads) = (step(model, random_batch(config)) for _ in range(2))
    initial, recorded = weights_of(model), histories(model)
    nnx.update(model, grads)
    return initial, np.array([first, second]), weights_of(model), recorded


@pytest.mark.parametrize(
    ("scan_layers", "remat", "graph"), [(True, "full", False), (False, "save-fp8", True)]
)
@pytest.mark.slow
def test_scan_and_remat_train_as_the_unrolled_model_does(scan_layers, remat, graph):
    initial, losses, grads, recorded = two_steps(scan_layers, remat, graph)
    plain = two_steps(False, "none", True)
    for name, weight in initial.items():
        np.testing.assert_allclose(weight, plain[0][name], rtol=1e-6, err_msg=name)
    np.testing.assert_allclose(losses, plain[1], rtol=1e-5)
    assert decibels(flat(grads), flat(plain[2])) > 40
    np.testing.assert_allclose(recorded, plain[3], rtol=0.02)


def test_each_step_records_one_amax_for_each_operand_of_four_layers_a_block():
    recorded = two_steps(False, "none", True)[3]
    assert recorded.shape[:2] == (2, 12)
    assert (recorded[..., :2] > 0).all() and not recorded[..., 2:].any()


@pytest.mark.slow
def test_blocks_start_from_different_weights():
    initial = two_steps(True, "full", False)[0]
    first, second = (initial[f"transformer.blocks.{i}.mlp.up.kernel"] for i in range(2))
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.1
    assert first.std() == pytest.approx(0.02, rel=0.05)
    assert initial["transformer.blocks.0.mlp.down.kernel"].std() == pytest.approx(0.01, rel=0.05)


def test_every_branch_and_every_step_has_its_own_dropout_mask():
    """Branch n outputs 2^n, so bit n + 1 of the stream is its mask, kept values being doubled."""
    config = replace(GPT2, dropout=0.5, scan_layers=True)
    model = blank_model(config, None)
    weights = {name: np.zeros_like(w) for name, w in weights_of(model).items()}
    branches = [f"{i}.{layer}" for i in range(2) for layer in ("attention.out", "mlp.down")]
    for n, branch in enumerate(branches):
        weights[f"transformer.blocks.{branch}.bias"] += 2**n
    set_weights(model, weights.get)
    model.transformer.norm = nnx.Sequential(nnx.identity)
    stream = nnx.jit(lambda model: model._transform(np.zeros((4, 16), np.int32)).features)

    steps = [np.asarray(stream(model), int).ravel() for _ in range(2)]
    masks = np.array([step >> (n + 1) & 1 for step in steps for n in range(4)])
    np.testing.assert_allclose(masks.mean(axis=1), 0.5, atol=0.05)
    np.testing.assert_allclose(np.corrcoef(masks), np.eye(8), atol=0.1)


def test_attention_dropout_acts_only_in_training():
    model = random_model(replace(GPT2, attention_dropout=0.3))
    ids = random_batch(GPT2)["inputs"]
    plain = logits_of(random_model(GPT2), ids)
    assert not np.allclose(logits_of(model, ids), plain, atol=0.1)
    model.eval()
    np.testing.assert_allclose(logits_of(model, ids), plain, atol=1e-5)
    assert model.transformer.dropout.rngs.count[...] == 1


@pytest.mark.parametrize(
    "config",
    [replace(LLAMA, scan_layers=True), MOE, replace(VIT, layers=1)],
    ids=["llama", "moe", "vit"],
)
@pytest.mark.slow
def test_sharded_fp8_gradients_follow_the_plain_ones_on_one_device(config):
    batch, mesh = random_batch(config, size=8), sharding.make_mesh("data=2,fsdp=2,tensor=2")
    loss, grads = nnx.jit(loss_and_grads)(random_model(config), batch)
    model = random_model(config, "delayed", mesh=mesh)
    with sharding.using(mesh):
        fp8_loss, fp8_grads = nnx.jit(loss_and_grads)(model, batch)
    assert fp8_loss == pytest.approx(float(loss), rel=0.02)
    assert 10 < decibels(flat(fp8_grads), flat(grads)) < 40
    for path, param in nnx.to_flat_state(nnx.state(model.transformer, nnx.Param)):
        if path[-1] == "kernel" and "router" not in path:
            assert param[...].addressable_shards[0].data.size == param.size // 4, path


@pytest.mark.parametrize("config", [MOE, VIT], ids=["moe", "vit"])
def test_convert_leaves_the_router_embeddings_and_head_out_of_fp8(config):
    converted, built = blank_model(config, None), blank_model(config, "delayed")
    fp8.convert(converted, "delayed")
    assert converted.recipe == built.recipe == fp8.DelayedScaling()
    assert jax.tree.structure(nnx.state(converted)) == jax.tree.structure(nnx.state(built))


def test_a_scanned_program_does_not_grow_with_depth():
    def equations(layers):
        config = replace(VIT, layers=layers, scan_layers=True, dropout=0.1)

        def init_and_step():
            return loss_and_grads(ViT(config, rngs=nnx.Rngs(0)), random_batch(config))

        return len(jax.jit(init_and_step).lower().as_text().splitlines())

    assert equations(48) == equations(4)
