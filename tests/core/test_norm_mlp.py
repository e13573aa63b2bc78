import itertools

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from fp8_helpers import RECIPES, every_recipe, named
from jax import P
from jax.sharding import AxisType
from oracle import assert_same, normal

import nnx_fp8 as fp8
from nnx_fp8.autodiff.gradients import gradient_by_rule
from nnx_fp8.scaling.records import missed

X, DY = normal(0, 4, 24, 32), normal(1, 4, 24, 32)
GPT2 = {"norm": "layernorm", "activation": "gelu_tanh", "gated": False, "use_bias": True}
LLAMA = {"norm": "rmsnorm", "activation": "silu", "gated": True, "use_bias": False}
# The recipes take the two forms in turn, and the default recipe takes both.
CASES = [*zip([*RECIPES, None], itertools.cycle([GPT2, LLAMA])), (RECIPES[0], LLAMA)]


def make(recipe, form):
    mlp = fp8.Fp8NormMLP(32, 96, recipe=recipe, rngs=nnx.Rngs(0), **form)
    if form["use_bias"]:
        mlp.up.bias[...], mlp.down.bias[...] = normal(2, 96), normal(3, 32)
    return mlp


def results(call, mlp, x):
    def loss(mlp, x):
        y = call(mlp, x)
        return (y * DY).sum(), y

    out = nnx.jit(fp8.grad(loss, argnums=(0, 1), has_aux=True))(mlp, x)
    return (*jax.tree.leaves(out), *jax.tree.leaves(nnx.state(mlp, fp8.Fp8Meta)))


def unfused(mlp, x):
    h = mlp.up(mlp.norm(x))
    return mlp.down(jax.nn.silu(h[..., :96]) * h[..., 96:] if mlp.gated else jax.nn.gelu(h))


@pytest.mark.parametrize(("recipe", "form"), CASES, ids=named)
@pytest.mark.slow
def test_equals_its_composition_on_one_device_and_on_a_mesh(recipe, form):
    expected = results(unfused, make(recipe, form), X)
    # The last bit of an activation can flip an FP8 rounding. Dropping FP8 would give 25 dB.
    assert_same(results(fp8.Fp8NormMLP.__call__, make(recipe, form), X), expected, db=60)

    names, devices = ("data", "tensor"), jax.devices("cpu")[:4]
    with jax.set_mesh(jax.make_mesh((2, 2), names, (AxisType.Auto,) * 2, devices=devices)):
        mlp = make(recipe, form)
        mlp.up.kernel.set_value(jax.device_put(mlp.up.kernel[...], P(None, "tensor")))
        mlp.down.kernel.set_value(jax.device_put(mlp.down.kernel[...], P("tensor")))
        sharded = results(fp8.Fp8NormMLP.__call__, mlp, jax.device_put(X, P("data")))
    assert_same(sharded, expected, db=40)


@pytest.mark.filterwarnings("ignore:.*only emulated")
@every_recipe
def test_keeps_two_bfloat16_arrays_and_two_in_fp8(recipe):
    rows, features, hidden = 8192, 256, 1024

    def residuals(x):
        mlp = fp8.Fp8NormMLP(features, hidden, recipe=recipe, dtype=x.dtype, rngs=nnx.Rngs(0))
        return jax.vjp(lambda mlp, x: fp8.track(mlp)(x), mlp, x)[1]

    with fp8.hardware.target("h100"):
        kept = jax.eval_shape(residuals, jax.ShapeDtypeStruct((rows, features), jnp.bfloat16))
    large = [
        (a.shape, a.dtype.itemsize) for a in jax.tree.leaves(kept) if a.size >= rows * features
    ]
    assert sorted(large) == [((rows, n), size) for n in (features, hidden) for size in (1, 2)]


def test_bad_options_are_named():
    with pytest.raises(fp8.UserError, match="Unknown activation 'swish'"):
        fp8.Fp8NormMLP(4, 4, activation="swish", rngs=nnx.Rngs(0))
    with pytest.raises(fp8.UserError, match="norm must be"):
        fp8.Fp8NormMLP(4, 4, norm="batchnorm", rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("recipe", "activation", "target"),
    [
        ("delayed", "silu", "h100"),
        ("delayed", "gelu_tanh", "cpu"),
        ("block", "silu", "cpu"),
        ("block", "gelu_tanh", "h100"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*only emulated")
def test_a_fused_gate_equals_the_layers_called_one_by_one(recipe, activation, target):
    function = {"silu": jax.nn.silu, "gelu_tanh": jax.nn.gelu}[activation]

    def one_by_one(mlp, x):
        gate, value = jnp.split(mlp.up(mlp.norm(x)), 2, axis=-1)
        return mlp.down(function(gate) * value)

    def run(call):
        options = {"activation": activation, "gated": True, "use_bias": False, "recipe": recipe}
        mlp = fp8.Fp8NormMLP(16, 24, rngs=nnx.Rngs(0), **options)
        step = fp8.value_and_grad(lambda m, x: (call(m, x) ** 2).sum(), argnums=(0, 1))
        with fp8.hardware.target(target):
            results = nnx.jit(step)(mlp, normal(0, 2, 5, 16))
        return tuple(jax.tree.leaves((results, nnx.state(mlp, fp8.Fp8Meta))))

    assert_same(run(fp8.Fp8NormMLP.__call__), run(one_by_one), db=100)


def test_the_fused_activation_is_scaled_by_its_own_record():
    """It is far larger than the input here, so the input's record would make a one-pass miss."""
    mlp = make("delayed", {"activation": "silu", "gated": True, "use_bias": False})
    mlp.up.kernel[...] *= 10

    def loss(mlp):
        return (mlp(X) ** 2).mean()

    nnx.jit(fp8.grad(loss))(mlp)
    assert mlp.down.input_meta[0] > 4 * mlp.up.input_meta[0]
    assert not missed(nnx.jit(gradient_by_rule(loss, rule="checked"))(mlp).observed)
