"""The chunked delta rule against its definition, and what it costs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from families import config_of
from flax import nnx
from oracle import assert_same
from zoo import logits_of, random_model, replace, weights_of

from nnx_fp8.conversion import jaxprs
from nnx_fp8.diagnostics.compiled.instructions import Module
from nnx_fp8.models import GPT
from nnx_fp8.models.delta_net import CHUNK, delta_rule
from nnx_fp8.models.positions import Positions
from nnx_fp8.ops.attention import Mask

LINEAR = config_of("qwen3_5_text", num_hidden_layers=1)


def token_by_token(q, k, v, rates, log_decays, starts, state):
    """The definition, in NumPy and float64."""
    state, ys = np.float64(state), []
    for t in range(q.shape[1]):
        state = state * (np.exp(log_decays[:, t]) * ~starts[:, t, None])[..., None, None]
        change = rates[:, t, :, None] * (v[:, t] - np.einsum("bhk,bhkv->bhv", k[:, t], state))
        state = state + k[:, t, :, :, None] * change[:, :, None]
        ys.append(np.einsum("bhk,bhkv->bhv", q[:, t], state))
    return np.stack(ys, axis=1), state


def inputs(spread=1.0, speed=0.1):
    """Documents begin at a chunk's start, twice in a row, and at its end. One row has none."""
    rng, shape = np.random.default_rng(0), (2, 2 * CHUNK + 9, 3)
    q, k, v = (rng.normal(size=(*shape, size)) for size in (5, 5, 4))
    k = 1 + spread * k
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    starts = np.zeros(shape[:2], bool)
    starts[0, [20, 21, CHUNK, 2 * CHUNK - 1]] = True
    rates, log_decays = rng.uniform(0.5, 1, shape), -speed * rng.uniform(size=shape)
    return q, k, v, rates, log_decays, starts, rng.normal(size=(2, 3, 5, 4))


@pytest.mark.parametrize(
    "options",
    [{}, {"spread": 0.0, "speed": 0.0}, {"speed": 30.0}],
    ids=["usual", "one key that is never forgotten", "quick decay"],
)
def test_chunks_give_the_recurrence_in_each_document(options):
    arrays = inputs(**options)
    assert_same(jax.jit(delta_rule)(*arrays), token_by_token(*arrays), db=100)


def test_its_gradient_is_the_slope_of_the_recurrence():
    *arrays, starts, state = inputs()
    rng, arrays = np.random.default_rng(1), [*arrays, state]
    weights = rng.normal(size=arrays[2].shape)

    def total(rule, arrays):
        return (rule(*arrays[:5], starts, arrays[5])[0] * weights).sum()

    grads = jax.jit(jax.grad(lambda arrays: total(delta_rule, arrays)))(arrays)
    for i, grad in enumerate(grads):
        step = 1e-6 * rng.normal(size=grad.shape)
        ends = ([*arrays[:i], arrays[i] + s, *arrays[i + 1 :]] for s in (step, -step))
        high, low = (total(token_by_token, end) for end in ends)
        np.testing.assert_allclose((np.float64(grad) * step).sum(), (high - low) / 2, rtol=1e-3)


def mixer_alone(weights, x):
    """LINEAR's mixer on one document, in NumPy: 2 key heads of 8, each with 3 value heads of 4."""

    def silu(a):
        return a / (1 + np.exp(-a))

    def unit(a):
        return (a / np.sqrt((a**2).sum(-1, keepdims=True) + 1e-6)).repeat(3, axis=1)

    tokens = len(x)
    qkv, gate = np.split((x @ weights["qkv.kernel"]).reshape(tokens, 2, -1), [28], axis=-1)
    padded = np.pad(qkv.reshape(tokens, -1), ((2, 0), (0, 0)))
    mixed = silu(sum(padded[i : i + tokens] * tap for i, tap in enumerate(weights["conv"])))
    q, k, v = np.split(mixed.reshape(tokens, 2, -1), [8, 16], axis=-1)
    rates, steps = np.split(x @ weights["gates.kernel"], 2, axis=-1)
    log_decays = -np.exp(weights["log_speed"]) * np.logaddexp(0, steps + weights["step_bias"])
    arrays = unit(q) / 8**0.5, unit(k), v.reshape(tokens, 6, 4), 1 / (1 + np.exp(-rates))
    arrays = (a[None] for a in (*arrays, log_decays, np.zeros(tokens, bool)))
    (y,), _ = token_by_token(*arrays, np.zeros((1, 6, 8, 4)))
    y = y / np.sqrt((y**2).mean(-1, keepdims=True) + 1e-3) * weights["norm.scale"]
    return (y.reshape(tokens, -1) * silu(gate.reshape(tokens, -1))) @ weights["out.kernel"]


def test_the_mixer_equals_numpys_on_each_packed_document_alone():
    model, prefix = random_model(replace(LINEAR, activation="silu")), "blocks.0.delta_net."
    weights = {name.partition(prefix)[2]: np.float64(w) for name, w in weights_of(model).items()}
    x = np.random.default_rng(0).normal(size=(1, 16, 32)).astype(np.float32)
    positions = Positions(Mask(), indices=np.r_[:6, :1, :9][None])
    mix = nnx.jit(lambda mixer, x: mixer(x, positions, None, None)[0])
    expected = [mixer_alone(weights, document) for document in np.split(x[0], [6, 7])]
    assert_same(mix(model.transformer.blocks[0].mixer, x)[0], np.concatenate(expected), db=100)


@pytest.mark.slow
def test_a_cache_skips_padding_continues_and_starts_again():
    model, ids = random_model(LINEAR), np.random.default_rng(0).integers(50, size=(2, 16))
    expected, decode = logits_of(model, ids), nnx.jit(GPT.decode)
    caches = jax.tree.map(jnp.ones_like, model.transformer.empty_caches(2, 16))  # An old text's.
    rows, seen = np.arange(2)[:, None], np.zeros(2, int)
    for counts in ([1, 5], [6, 1], [3, 6]):
        piece = ids[rows, seen[:, None] + np.arange(6)]
        logits, caches = decode(model, piece, caches, seen, np.array(counts) - 1)
        seen = seen + counts
        assert_same(logits, expected[rows[:, 0], seen - 1], db=100)


@pytest.mark.slow
def test_memory_and_arithmetic_grow_linearly_with_the_tokens():
    def costs(tokens):
        config = replace(LINEAR, context=tokens)
        model = nnx.eval_shape(lambda: GPT(config, None, rngs=nnx.Rngs(0)))
        batch = dict.fromkeys(("inputs", "targets", "positions"), np.zeros((1, tokens), np.int32))
        traced = jax.jit(jax.grad(GPT.loss)).trace(model, batch)
        flops = sum(dot.flops for dot in jaxprs.dots_in(traced.jaxpr.jaxpr))
        return np.array([flops, traced.lower().compile().memory_analysis().temp_size_in_bytes])

    np.testing.assert_allclose(costs(16384) / costs(1024), 16, rtol=0.1)


def test_the_dry_run_counts_no_workspace_for_a_matmul_in_the_loop_over_chunks():
    result = "(f32[4,4], s8[4096])"
    module = Module(f"""
%sliced (a: f32[9,4,4], i: s32[]) -> {result} {{
  %a = f32[9,4,4] parameter(0)
  %chunk = f32[1,4,4] dynamic-slice(%a, %i)
  ROOT %dot = {result} custom-call(%chunk, %chunk), custom_call_target="__cublas$lt$matmul"
}}
ENTRY %main (x: f32[9,4,4], j: s32[]) -> {result} {{
  ROOT %step = {result} fusion(%x, %j), kind=kCustom, calls=%sliced
}}""")
    assert module.bytes_moved(module.entry[0]) == 2 * 4 * 4 * 4
