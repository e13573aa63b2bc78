"""The zoo's newer options: packed documents, bfloat16 parameters, and blocks out of NVFP4."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import nnx
from oracle import assert_same, decibels
from zoo import GEMMA, GPT2, LLAMA, QWEN_MOE, logits_of, random_batch, random_model, replace

import nnx_fp8 as fp8
from nnx_fp8 import sharding
from nnx_fp8.conversion import jaxprs
from nnx_fp8.models import GPT
from nnx_fp8.recipes import RECIPES


@pytest.mark.parametrize("config", [GPT2, GEMMA], ids=["gpt2", "gemma3"])
def test_a_packed_document_gets_the_logits_that_it_gets_alone(config):
    model, ids = random_model(replace(config, scan_layers=True), "rowwise"), np.arange(16)[None]
    call = nnx.jit(lambda model, ids, positions: model(ids, positions))
    packed = call(model, ids, np.r_[:7, :9][None])
    assert_same(packed[:, 7:], logits_of(model, ids[:, 7:]), db=100)
    assert decibels(packed[:, 7:], call(model, ids, ids)[:, 7:]) < 20


def test_gradients_of_bfloat16_parameters_are_summed_in_float32():
    config = replace(LLAMA, layers=1, param_dtype="bfloat16")
    narrow, wide = random_model(config), random_model(replace(config, param_dtype="float32"))
    nnx.update(wide, jax.tree.map(lambda x: x.astype("f4"), nnx.state(narrow, nnx.Param)))
    ids = np.ones((512, 16), np.int32)  # One row of the embedding gets 8,192 gradients.
    batch = {"inputs": ids, "targets": 2 * ids}
    ours = nnx.jit(fp8.grad(GPT.loss, microbatches=256))(narrow, batch)
    for a, b in zip(
        *map(jax.tree.leaves, (ours, nnx.jit(nnx.grad(GPT.loss))(wide, batch))), strict=True
    ):
        assert a.dtype == jnp.bfloat16 and decibels(a, b) > 40


@pytest.mark.slow
def test_the_last_blocks_stay_out_of_nvfp4_scanned_or_not():
    config, ids = replace(LLAMA, layers=3), random_batch(LLAMA)["inputs"]
    unrolled = random_model(config, "nvfp4")
    assert [b.mlp.up.recipe is None for b in unrolled.transformer.blocks] == [False, False, True]
    scanned = random_model(replace(config, scan_layers=True), "nvfp4")
    assert_same(logits_of(scanned, ids), logits_of(unrolled, ids), db=100)
    for mixed in (scanned, unrolled):
        fp8.convert(mixed, None, include="*.qkv")
    assert_same(logits_of(scanned, ids), logits_of(unrolled, ids), db=100)
    with pytest.raises(fp8.UserError, match="none to freeze"):
        fp8.freeze(unrolled)
    model = nnx.eval_shape(lambda: GPT(replace(config, plain_blocks=0), "nvfp4", rngs=nnx.Rngs(0)))
    assert model.transformer.blocks[2].mlp.up.recipe == fp8.NVFP4Scaling()


@pytest.mark.slow
def test_in_a_stack_the_plain_blocks_record_no_amax():
    model = random_model(replace(LLAMA, scan_layers=True, plain_blocks=1), "delayed")
    nnx.jit(fp8.grad(GPT.loss))(model, random_batch(LLAMA))
    for history in jax.tree.leaves(nnx.state(model, fp8.Fp8Meta)):
        assert history.any(axis=-1).tolist() == [True, False]


@pytest.mark.parametrize("config", [GPT2, replace(LLAMA, experts=4)], ids=["gpt2", "experts"])
def test_the_flops_of_mfu_are_those_of_the_traced_matmuls(config):
    config = replace(config, vocab_size=64)
    model = nnx.eval_shape(lambda: GPT(replace(config, experts=0), None, rngs=nnx.Rngs(0)))
    traced = jax.make_jaxpr(lambda m, ids: m(ids))(model, np.zeros((1, 16), np.int32))
    forward = sum(dot.flops for dot in jaxprs.dots_in(traced.jaxpr))
    masked = 2 * 2 * 16 * 16 * 32  # Half of each block's two attention products.
    # A token meets a second expert, and the router.
    more = 2 * 2 * 16 * 32 * (3 * 48 + 4) if config.experts else 0
    assert config.flops_per_example() == 3 * (forward - masked + more)


@pytest.mark.slow
@pytest.mark.parametrize("config", [GEMMA, QWEN_MOE], ids=["gemma3", "qwen3_moe"])
def test_the_new_blocks_train_on_a_mesh_and_trace_in_every_recipe(config):
    config, batch = replace(config, scan_layers=config.can_scan), random_batch(config)
    step = nnx.jit(fp8.grad(GPT.loss))
    expected = step(random_model(config), batch)
    mesh = sharding.make_mesh("fsdp=2,tensor=2")
    with jax.set_mesh(mesh):
        sharded = step(random_model(config, mesh=mesh), batch)
    assert_same(*(tuple(jax.tree.leaves(grads)) for grads in (sharded, expected)), db=80)
    for recipe in RECIPES:
        model = nnx.eval_shape(lambda recipe=recipe: GPT(config, recipe, rngs=nnx.Rngs(0)))
        grads = nnx.eval_shape(lambda model: fp8.grad(GPT.loss)(model, batch), model)
        assert jax.tree.structure(grads) == jax.tree.structure(expected)


def oracle_product(recipe):
    """`x @ w` and its gradients, each computed in NumPy by the oracle."""

    def call(pick, like, x, w, dy):
        def compute(*arrays):
            return np.float32(oracle.linear(*map(np.asarray, arrays), recipe)[pick])

        return jax.pure_callback(compute, jax.ShapeDtypeStruct(like.shape, "f4"), x, w, dy)

    @jax.custom_vjp
    def product(x, w):
        return call(0, x @ w, x, w, x @ w)

    product.defvjp(
        lambda x, w: (product(x, w), (x, w)),
        lambda saved, dy: (call(1, saved[0], *saved, dy), call(2, saved[1], *saved, dy)),
    )
    return product


@pytest.mark.slow
def test_gemmas_gradients_are_those_of_the_oracles_products(monkeypatch):
    """Scales that are powers of two keep the sums exact, so no rounding differs between CPUs."""
    config, batch = replace(GEMMA, scan_layers=True), random_batch(GEMMA, size=1)
    ours = nnx.jit(fp8.grad(GPT.loss))(random_model(config, "rowwise"), batch)
    product = oracle_product("rowwise")
    monkeypatch.setattr(fp8.Fp8Linear, "__call__", lambda m, x: product(x[0], m.kernel[...])[None])
    expected = nnx.jit(nnx.grad(GPT.loss))(random_model(config), batch)
    assert_same(*(tuple(jax.tree.leaves(grads)) for grads in (ours, expected)), db=60)
