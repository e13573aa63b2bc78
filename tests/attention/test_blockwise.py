"""Our own two attentions against NumPy, and the memory and the work that blocks save."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_oracle import SCALE, Case, lowest_db, positions_of
from flax import nnx
from zoo import GEMMA, GPT2, VIT, random_batch, random_model, replace

from nnx_fp8 import sharding
from nnx_fp8.models import GPT, GPT_PRESETS
from nnx_fp8.ops.attention import Mask, attention, choice

PACKED = positions_of([3, 1, 1, 20, 12], [16, 18, 1, 1, 1])
CASES = {
    "odd": Case(37),
    "packed": Case(37, positions=PACKED, kv_heads=4),
    "window": Case(40, window=11, kv_heads=1),
    "packed, window": Case(37, positions=PACKED, window=5),
    "positions that skip": Case(20, positions=np.array([[9] * 20, [0, 1, 2, 2] * 5])),
    "not causal": Case(19, causal=False),
    "one block": Case(5),
}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(choice, "block_size", lambda device: 8)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("implementation", ["blockwise", "plain"])
def test_the_result_and_its_gradients_equal_numpys(name, implementation, small_blocks):
    assert lowest_db(CASES[name].run(implementation), CASES[name].expected()) > 120


def test_bfloat16_loses_only_a_few_roundings(small_blocks):
    case = CASES["packed, window"]
    results = case.run("blockwise", "bfloat16")
    assert {a.dtype.name for a in results} == {"bfloat16"}
    assert lowest_db(results, case.expected("bfloat16")) > 48  # One rounding leaves 55.


@pytest.mark.parametrize("mesh", ["data=2,tensor=4", "fsdp=4"])
def test_on_a_mesh_with_more_devices_than_key_heads_or_rows(mesh, small_blocks):
    case = CASES["packed, window"]
    with sharding.using(sharding.make_mesh(mesh)):
        assert lowest_db(case.run("blockwise"), case.expected()) > 120


def test_hidden_blocks_are_never_read(small_blocks):
    """A NaN in a block that is multiplied would spread, since it is NaN times a weight of 0."""
    q, k, v, _ = Case(32).arrays()
    mask = Mask(reach=jnp.asarray(positions_of([8, 16, 8], [8, 16, 8]) + 1))
    v = v.at[:, :8].set(jnp.nan).at[:, 24:].set(jnp.nan)
    for name, finite in (("blockwise", True), ("plain", False)):
        y = attention(q, k, v, mask, scale=SCALE, implementation=name)
        assert np.isfinite(y[:, 8:24]).all() == finite


def test_dropout_is_the_same_in_both_passes_whatever_the_blocks_and_the_mesh(monkeypatch):
    case, rate = Case(24, size=24, causal=False), 0.25
    q, k, v, dy = case.arrays()

    def attend(block, *qkv):
        monkeypatch.setattr(choice, "block_size", lambda device: block)
        options = {"rate": rate, "key": jax.random.key(0), "implementation": "blockwise"}
        return attention(*qkv, case.mask(), scale=SCALE, **options)

    # With equal scores and one-hot values, the result is the mask itself.
    one_hot = jnp.broadcast_to(jnp.eye(24)[None, :, None], v.shape)
    with sharding.using(sharding.make_mesh("data=2,tensor=2")):
        kept = np.asarray(jax.jit(lambda: attend(16, 0 * q, k, one_hot))()) > 0
    assert kept.mean() == pytest.approx(1 - rate, abs=0.02)
    for axis in range(4):
        assert abs(np.corrcoef(kept.ravel(), np.roll(kept, 1, axis).ravel())[0, 1]) < 0.07
    y, pull_back = jax.vjp(lambda *qkv: attend(8, *qkv), q, k, v)
    assert lowest_db((y, *pull_back(dy)), case.expected(kept=kept / (1 - rate))) > 120


@pytest.mark.parametrize(
    "config", [replace(GEMMA, scan_layers=True, remat="dots"), VIT], ids=["gemma", "vit"]
)
@pytest.mark.slow
def test_a_model_has_plain_attentions_loss_and_gradients(config, small_blocks):
    batch = random_batch(config)
    if config is not VIT:
        batch["positions"] = positions_of([16], [7, 9], [1, 12, 3], [8, 8])
    step = nnx.jit(nnx.value_and_grad(lambda model: model.loss(batch)))
    ours, plain = (
        jax.tree.leaves(step(random_model(replace(config, **changes))))
        for changes in ({"attention": "blockwise"}, {"attention": "plain", "remat": "none"})
    )
    for a, b in zip(ours, plain, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-5)


def test_a_long_prompt_fills_the_cache_block_by_block(small_blocks):
    model, ids = random_model(replace(GPT2, window=5)), random_batch(GPT2, size=2)["inputs"]

    @nnx.jit
    def in_two_parts(model):
        _, caches = model.decode(ids[:, :3], model.transformer.empty_caches(2, 16), 0)
        return model.decode(ids[:, 3:14], caches, jnp.array([3, 3]))[0]

    assert "while" in in_two_parts.lower(model).as_text()
    whole = nnx.jit(lambda m: m(ids))(random_model(replace(GPT2, window=5, attention="plain")))
    np.testing.assert_allclose(in_two_parts(model), whole[:, 13], atol=2e-5)


@pytest.mark.slow
def test_four_times_the_tokens_take_under_six_times_the_scratch_memory():
    def scratch(tokens, implementation):
        changes = {"layers": 1, "context": tokens, "attention": implementation}
        config = replace(GPT_PRESETS["llama-tiny"], **changes)
        model = nnx.eval_shape(lambda: GPT(config, None, rngs=nnx.Rngs(0)))
        ids = jax.ShapeDtypeStruct((1, tokens), jnp.int32)
        batch = {"inputs": ids, "targets": ids, "positions": ids}
        compiled = jax.jit(jax.grad(GPT.loss)).lower(model, batch).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(4096, "auto") < 4.5 * scratch(1024, "auto")
    assert scratch(4096, "plain") > 12 * scratch(1024, "plain")
