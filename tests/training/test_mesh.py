import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from fp8_helpers import RECIPES, named
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from toy_training import Line, Net, arrays_of, batch_at, dataset, fit

from nnx_fp8 import UserError, sharding
from nnx_fp8.models import GPT, GPTConfig, ViT, ViTConfig
from nnx_fp8.sharding import parse_mesh
from nnx_fp8.training.step import make_step, state_arrays

CUBE = "data=2,fsdp=2,tensor=2"
SIZES = {"data": 2, "fsdp": 2, "tensor": 2}
BLOCK = {"layers": 1, "heads": 8, "width": 64}
MODELS = {
    "gpt": (GPT, GPTConfig(**BLOCK, vocab_size=65, context=16, dropout=0.1)),
    "moe": (GPT, GPTConfig(**BLOCK, vocab_size=65, context=16, experts=4, hidden=64)),
    "vit": (ViT, ViTConfig(**BLOCK, image_size=8, patch_size=4)),
}


def test_a_mesh_is_read_from_text():
    assert parse_mesh("tensor=2, fsdp=-1", 8) == {"data": 1, "fsdp": 4, "tensor": 2}
    assert sharding.make_mesh("data=2").size == 2
    assert sharding.make_mesh(None) is None


@pytest.mark.parametrize(
    "text", ["model=2", "data", "data=0", "data=2,data=2", "data=-1,fsdp=-1", "data=16"]
)
def test_a_bad_mesh_is_named(text):
    with pytest.raises(UserError, match=text):
        parse_mesh(text, 8)


@pytest.mark.parametrize(
    ("shape", "names", "expected"),
    [
        ((3, 8, 8), ("embed", "mlp"), P(None, "fsdp", "tensor")),
        ((65, 8), ("vocab", "embed"), P(None, "fsdp")),
        ((4, 5, 8), ("batch", None, "embed"), P(("data", "fsdp"), None, None)),
        ((4, 8, 8), ("expert", "embed", "mlp"), P("fsdp", None, "tensor")),
        ((3, 8, 8), ("expert", "embed", "mlp"), P(None, "fsdp", "tensor")),
        ((8,), ("embed", "mlp"), P()),
    ],
)
def test_each_mesh_axis_goes_to_the_first_array_axis_that_it_divides(shape, names, expected):
    assert sharding.partition_spec(shape, names, SIZES) == expected


def test_an_activation_is_constrained_only_under_a_mesh():
    x = jnp.ones((8, 4))
    assert sharding.constrain(x, "batch", "mlp") is x
    with sharding.using(sharding.make_mesh(CUBE)):
        y = jax.jit(lambda x: sharding.constrain(x, "batch", "mlp"))(x)
    assert y.addressable_shards[0].data.shape == (2, 2)


def test_parameters_and_optimizer_state_are_born_in_their_shards():
    mesh = sharding.make_mesh(CUBE)
    model = sharding.create(Net, mesh=mesh)
    optimizer = sharding.create(
        lambda m: nnx.Optimizer(m, optax.adam(1), wrt=nnx.Param), model, mesh=mesh
    )
    for kernel in (model.hidden.kernel, optimizer.opt_state[0].nu["hidden"]["kernel"]):
        assert kernel[...].addressable_shards[0].data.shape == (2, 4)


def test_the_bare_step_is_lowered_from_shapes_alone():
    def build():
        model = GPT(MODELS["gpt"][1], rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.adam(1), wrt=nnx.Param)

    mesh = sharding.make_mesh("fsdp=8")
    model, optimizer = sharding.abstract(build, mesh)
    ids = jax.ShapeDtypeStruct((8, 16), jnp.int32, sharding=NamedSharding(mesh, P("fsdp")))
    arrays = state_arrays(model, optimizer)
    with sharding.using(mesh):
        step = jax.jit(make_step(model, optimizer, GPT.loss, one_pass=True), donate_argnums=0)
        new, metrics = step.lower(arrays, {"inputs": ids, "targets": ids}).out_info
    assert [(x.shape, x.dtype) for x in new] == [(x.shape, x.dtype) for x in arrays]
    assert set(metrics) == {"loss", "grad_norm", "finite", "missed_records"}
    assert model.tokens.embedding.sharding.spec == P(None, "fsdp")


@pytest.mark.parametrize("mesh", ["data=8", CUBE])
def test_every_replica_records_the_global_amax(mesh):
    x = np.ones((8, 4), np.float32)
    x[5, 3] = 90
    model = Net()
    fit(model, data=dataset(lambda _: {"x": x, "y": x}), steps=1, mesh=mesh)
    replicas = model.hidden.input_meta.amax_history.addressable_shards
    assert [replica.data.tolist()[:2] for replica in replicas] == [[90, 0]] * 8


def test_a_model_on_the_users_own_mesh_keeps_its_layout():
    mesh = jax.make_mesh((2, 4), ("data", "model"), axis_types=(AxisType.Auto,) * 2)
    model, reference = Line((8, 4)), Line((8, 4))
    model.weight.set_value(jax.device_put(model.weight[...], NamedSharding(mesh, P("model"))))
    optimizer = nnx.Optimizer(model, optax.adam(0.05), wrt=nnx.Param)
    fit(model, chain=optimizer)
    fit(reference)
    assert model.weight[...].sharding == NamedSharding(mesh, P("model"))
    np.testing.assert_allclose(model.weight[...], reference.weight[...], rtol=1e-5)


def test_a_batch_that_the_mesh_does_not_divide_is_named():
    with pytest.raises(UserError, match="A batch of 6 cannot be split 4 ways"):
        fit(Line(), data=dataset(lambda i: batch_at(i, rows=6)), mesh="data=2,fsdp=2")


@functools.cache
def initial(kind, recipe):
    cls, config = MODELS[kind]
    return sharding.create(lambda: cls(config, recipe, rngs=nnx.Rngs(0)), mesh=None)


@functools.cache
def first_step(kind, recipe, mesh):
    """The loss and the gradients, which a trace that does not decay is left holding."""
    rng = np.random.default_rng(0)
    batch = {"inputs": rng.integers(65, size=(8, 16)), "targets": rng.integers(65, size=(8, 16))}
    if kind == "vit":
        batch = {"images": rng.normal(size=(8, 8, 8, 1)), "labels": rng.integers(10, size=8)}
    model = nnx.clone(initial(kind, recipe))
    optimizer = nnx.Optimizer(model, optax.trace(0), wrt=nnx.Param)
    data, loss = dataset(lambda _: batch), type(model).loss
    (record,) = fit(model, chain=optimizer, data=data, loss=loss, steps=1, mesh=mesh).history
    split = any(not x.is_fully_replicated for x in jax.tree.leaves(nnx.state(model, nnx.Param)))
    assert split == (mesh not in (None, "data=8"))
    return record["loss"], arrays_of(optimizer.opt_state)


CASES = [
    *(
        ("gpt", recipe, mesh)
        for recipe in (*RECIPES, "none")
        # The cube has every axis, so only the default recipe tries each alone as well.
        for mesh in ((CUBE, "data=8", "fsdp=8", "tensor=8") if recipe == "delayed" else (CUBE,))
    ),
    *(
        pytest.param("gpt", "delayed", mesh, marks=pytest.mark.release)  # The cube has each pair.
        for mesh in ("data=2,fsdp=4", "data=4,tensor=2", "fsdp=2,tensor=4")
    ),
    ("moe", "delayed", CUBE),
    ("vit", "delayed", CUBE),
]


@pytest.mark.parametrize(
    ("kind", "recipe", "mesh"),
    CASES,
    ids=named,
)
@pytest.mark.slow
def test_a_mesh_gives_the_one_device_loss_and_gradients(kind, recipe, mesh):
    loss, grads = first_step(kind, recipe, mesh)
    expected_loss, expected = first_step(kind, recipe, None)
    assert loss == pytest.approx(expected_loss, rel=1e-4)
    errors = {k: np.linalg.norm(grads[k] - v) / np.linalg.norm(v) for k, v in expected.items()}
    assert all(error < 10 ** (-30 / 20) for error in errors.values()), errors  # 30 dB each.


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_xla_finds_no_array_that_it_must_replicate_to_lay_it_out_anew(name, capfd):
    cls, config = MODELS[name]
    mesh = sharding.make_mesh("fsdp=4,tensor=2")

    def build():
        model = cls(config, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.sgd(1), wrt=nnx.Param)

    def rows(*shape, dtype="int32"):
        return jax.ShapeDtypeStruct((8, *shape), dtype, sharding=NamedSharding(mesh, P("fsdp")))

    batch = {"inputs": rows(16), "targets": rows(16)}
    if cls is ViT:
        batch = {"images": rows(8, 8, config.channels, dtype="float32"), "labels": rows()}
    model, optimizer = sharding.abstract(build, mesh)
    with sharding.using(mesh):
        step = jax.jit(make_step(model, optimizer, cls.loss))
        step.lower(state_arrays(model, optimizer), batch).compile()
    assert "Involuntary full rematerialization" not in capfd.readouterr().err
