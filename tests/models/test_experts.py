"""A mixture of experts on a mesh gives one device's results, whatever its load."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from oracle import normal
from zoo import MOE, random_batch, random_model, replace

import nnx_fp8 as fp8
from nnx_fp8 import sharding
from nnx_fp8.autodiff.gradients import gradient_by_rule
from nnx_fp8.diagnostics.compiled import hlo
from nnx_fp8.models import GPT, generate
from nnx_fp8.models.experts import MixtureOfExperts
from nnx_fp8.models.gpt import _bear_on_a_target
from nnx_fp8.numerics.comparing import decibels
from nnx_fp8.recipes import resolve
from nnx_fp8.scaling.records import missed

CONFIG = replace(MOE, width=32, hidden=16, experts=8, bias=True)
TOKENS = 2048
# What is added to the router's scores. Experts 0 and 1 share a device, and 6 and 7 another.
LOADS = {
    "even": np.zeros(8),
    "all to one device": 30.0 * (np.arange(8) < 2),
    "one device idle": -30.0 * (np.arange(8) >= 6),
}


def layer_on(spec, recipe, config=CONFIG):
    def build():
        layer = MixtureOfExperts(config, recipe=resolve(recipe), rngs=nnx.Rngs(0))
        for i, param in enumerate(
            jax.tree.leaves(nnx.state(layer, nnx.Param), is_leaf=is_variable)
        ):
            param[...] += 0.2 * jax.random.normal(jax.random.key(i), param.shape)
        return layer

    mesh = sharding.make_mesh(spec)
    return sharding.create(build, mesh=mesh), mesh


def is_variable(x):
    return isinstance(x, nnx.Variable)


def inputs():
    x = normal(0, 8, TOKENS // 8, 32)
    x[..., 0] = 3  # so that the router's first row acts as a bias
    return x, normal(1, *x.shape)


def steer(layer, load):
    layer.router.kernel[...] = (
        layer.router.kernel[...].at[0].set(LOADS[load][: layer.config.experts])
    )


def weighted(layer, x, dy):
    y, balance = layer(sharding.constrain(x, "batch", None, None))
    return (y * dy).sum() + 100 * balance.imbalance, (y, balance)


@functools.cache
def results(spec, recipe, config=CONFIG):
    """For each load: the output, the balance, all gradients, and the histories afterwards."""
    layer, mesh = layer_on(spec, recipe, config)
    step, out = nnx.jit(fp8.grad(weighted, argnums=(0, 1), has_aux=True)), {}
    with sharding.using(mesh):
        for load in LOADS:
            steer(layer, load)
            fp8.reset(layer)
            step(layer, *inputs())  # Delayed scaling now has a record.
            grads, aux = step(layer, *inputs())
            leaves = jax.tree.leaves_with_path((aux, grads, nnx.state(layer, fp8.Fp8Meta)))
            out[load] = {jax.tree_util.keystr(path): np.asarray(x) for path, x in leaves}
    return out


def lowest_db(actual, expected):
    differing = (k for k in expected if not np.array_equal(actual[k], expected[k]))
    return min(((decibels(actual[k], expected[k]), k) for k in differing), default=(np.inf, ""))


def test_one_device_equals_a_dense_sum_over_all_experts():
    layer, _ = layer_on(None, None)

    def dense(layer, x, dy):
        tokens = layer.norm(x)
        p = jax.nn.softmax(layer.router(tokens))
        kept = jnp.where(p >= jnp.sort(p)[..., -2:-1], p, 0)
        h = jnp.einsum("btd,edh->bteh", tokens, layer.up.kernel[...]) + layer.up.bias[...]
        h = jax.nn.silu(h[..., :16]) * h[..., 16:]
        y = jnp.einsum("bteh,ehd->bted", h, layer.down.kernel[...]) + layer.down.bias[...]
        y = (y * (kept / kept.sum(-1, keepdims=True))[..., None]).sum(2)
        return (y * dy).sum() + 100 * 8 * ((kept > 0).mean((0, 1)) / 2) @ p.mean((0, 1))

    steer(layer, "one device idle")
    expected = nnx.jit(nnx.grad(dense, argnums=(0, 1)))(layer, *inputs())
    actual = results(None, None)["one device idle"]
    for path, grad in jax.tree.leaves_with_path(expected):
        assert decibels(actual["[1]" + jax.tree_util.keystr(path)], np.asarray(grad)) > 100


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("spec", "recipe"),
    [
        ("fsdp=4", None),
        slow("expert=4", "delayed"),
        slow("data=2,expert=2,tensor=2", None),
        slow("fsdp=8", "block"),
        slow("fsdp=4", "mxfp8"),
    ],
)
def test_a_mesh_gives_one_devices_results_at_any_load(spec, recipe):
    for load in LOADS:
        db, name = lowest_db(results(spec, recipe)[load], results(None, recipe)[load])
        assert db > 100, (load, name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "recipe"),
    [("fsdp=2,expert=4", "current"), ("data=2,fsdp=2", "rowwise"), ("fsdp=4", "nvfp4")],
)
def test_a_further_round_with_scales_of_its_own_is_as_accurate_as_one_device(spec, recipe):
    """NVFP4's random bits follow a row's place, so its gradients differ at an even load too."""
    if recipe != "nvfp4":
        assert lowest_db(results(spec, recipe)["even"], results(None, recipe)["even"])[0] > 100
    for load in LOADS:
        exact = results(None, None)[load]
        ours, alone = (lowest_db(results(s, recipe)[load], exact)[0] for s in (spec, None))
        assert ours > alone - 1 > 5, load


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["fsdp=8", "fsdp=2,tensor=4"])
def test_an_axis_that_does_not_divide_the_experts_shares_out_tokens(spec):
    six = replace(CONFIG, experts=6)
    for load in LOADS:
        assert lowest_db(results(spec, None, six)[load], results(None, None, six)[load])[0] > 100


def test_the_loads_are_those_of_the_whole_batch():
    found = results("fsdp=4", None)
    assert found["all to one device"]["[0][1].largest_load"] == 4
    assert found["one device idle"]["[0][1].smallest_load"] == 0
    assert 0 < found["even"]["[0][1].smallest_load"] < 1 < found["even"]["[0][1].largest_load"]


@pytest.mark.slow
def test_each_of_4_devices_takes_little_more_than_its_share_of_memory_and_arithmetic():
    config = replace(CONFIG, width=64, hidden=256, bias=False)

    def program(spec):
        mesh = sharding.make_mesh(spec)
        build = functools.partial(MixtureOfExperts, config, recipe=None)
        layer = sharding.abstract(lambda: build(rngs=nnx.Rngs(0)), mesh)
        rows = mesh and jax.NamedSharding(mesh, jax.P("fsdp"))
        x = jax.ShapeDtypeStruct((8, 1024, 64), jnp.float32, sharding=rows)
        with sharding.using(mesh):
            step = jax.jit(jax.grad(weighted, has_aux=True))
            return hlo.inspect(step.lower(layer, x, x).compile())

    shared, alone = program("fsdp=4"), program(None)
    assert shared.temp_mib < 0.6 * alone.temp_mib
    assert 0.25 * alone.flops <= shared.flops < 0.35 * alone.flops


@pytest.mark.slow
def test_in_evaluation_no_bit_depends_on_where_the_other_rows_go():
    layer, mesh = layer_on("fsdp=4", "rowwise", replace(CONFIG, experts_per_token=4))
    layer.eval()
    x, _ = inputs()
    crowded = np.concatenate([np.broadcast_to(x[-1, :1], x[1:].shape), x[-1:]])
    with sharding.using(mesh):
        call = nnx.jit(lambda layer, x: layer(x))
        (usual, _), (y, balance) = call(layer, x), call(layer, crowded)
    assert balance.largest_load > 1.8
    np.testing.assert_array_equal(y[-1], usual[-1])


@pytest.mark.slow
def test_a_further_round_of_small_rows_is_no_miss_in_one_pass():
    layer, mesh = layer_on("fsdp=4", "delayed")
    steer(layer, "all to one device")
    x, dy = inputs()
    dy[4:] *= 1e-4  # The last rounds take the last rows.
    with sharding.using(mesh):
        _, expected = nnx.jit(fp8.value_and_grad(weighted, has_aux=True))(layer, x, dy)
        one_pass = gradient_by_rule(weighted, rule="checked", has_aux=True)
        *_, grads, observed = nnx.jit(one_pass)(layer, x, dy)
        assert not missed(observed)
    assert decibels(*(np.asarray(g["down"]["kernel"][...]) for g in (grads, expected))) > 15


def chat_in_a_row_of(length, packed):
    """A prompt of 20 tokens, an answer of 20, and padding."""
    ids = np.zeros((1, length + 1), np.int32)
    ids[0, :41] = np.random.default_rng(0).integers(1, 50, 41)
    index = np.arange(length)[None]
    batch = {"inputs": ids[:, :-1], "targets": ids[:, 1:], "mask": (index >= 20) & (index < 40)}
    return batch | ({"positions": np.where(index < 41, index, 0)} if packed else {})


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.slow
def test_padding_is_no_load(packed):
    model = random_model(replace(MOE, context=180, balance_weight=1.0))
    step = nnx.jit(nnx.value_and_grad(GPT.loss_and_metrics, has_aux=True))
    short, long = (step(model, chat_in_a_row_of(n, packed)) for n in (45, 180))
    for a, b in zip(jax.tree.leaves(short), jax.tree.leaves(long), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-6)


def test_a_prompt_is_load_and_a_document_without_targets_is_none():
    weights = jnp.array([[0, 0, 1, 0, 0, 0, 0, 0.5, 0]])
    positions = jnp.array([[0, 1, 2, 3, 0, 1, 0, 1, 0]])
    assert _bear_on_a_target(weights, positions).tolist() == [[1, 1, 1, 0, 0, 0, 1, 1, 0]]


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.release)])
def test_a_whole_model_with_scan_remat_and_microbatches_trains_and_generates_on_a_mesh(lora, capfd):
    config = replace(MOE, layers=2, context=256, scan_layers=True, remat="full", balance_weight=1.0)
    batch = random_batch(config, size=8)
    batch["inputs"][:, 8:] = 7  # Most tokens choose the same experts.

    def run(spec):
        mesh = sharding.make_mesh(spec)
        model = random_model(config, "block", mesh=mesh)
        with sharding.using(mesh):
            if lora:
                fp8.compress(model, "block")
                fp8.add_lora(model, 2, rngs=nnx.Rngs(0))
            grad = fp8.value_and_grad(GPT.loss_and_metrics, has_aux=True, microbatches=2)
            (loss, metrics), grads = nnx.jit(grad)(model, batch)
            halves = [{k: v[i::2] for k, v in batch.items()} for i in (0, 1)]
            each = [] if spec or lora else [nnx.jit(GPT.loss)(model, half) for half in halves]
        assert metrics["largest_expert_load"] > 1.5
        assert not each or loss == pytest.approx(np.mean(each), rel=1e-5)
        ids = [] if lora else generate(model, [[1, 2, 3], [4]], 4, temperature=0)
        return float(loss), jax.tree.leaves(grads), [list(row) for row in ids]

    (loss, grads, ids), (expected_loss, expected, expected_ids) = run("fsdp=2,expert=2"), run(None)
    assert loss == pytest.approx(expected_loss, rel=1e-4) and ids == expected_ids
    for actual, wanted in zip(grads, expected, strict=True):
        assert not wanted.any() or decibels(np.asarray(actual), np.asarray(wanted)) > 25
    assert "Involuntary full rematerialization" not in capfd.readouterr().err
