import json

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import nnx
from fp8_helpers import histories, linear, products
from oracle import E4M3, E5M2, decibels, normal

import nnx_fp8 as fp8

X, TARGET = normal(0, 64, 32), normal(1, 64, 32)


class Planted(nnx.Module):
    """One row of the second layer's input is a million times the rest, until the norm."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List(nnx.Linear(32, 32, rngs=rngs) for _ in range(3))
        self.norm = nnx.RMSNorm(32, rngs=rngs)

    def before(self, x):
        return self.layers[0](x) * jnp.ones((64, 1)).at[5].set(1e6)

    def __call__(self, x):
        return self.layers[2](self.norm(self.layers[1](self.before(x))))


def loss(model, x):
    return ((model(x) - TARGET) ** 2).mean()


@pytest.fixture(scope="module")
def report():
    return fp8.diagnose(loss, Planted(), X)


def test_the_planted_layer_comes_first_and_its_shares_equal_a_numpy_count(report):
    model = Planted()
    x = np.asarray(model.before(X))
    dy = jax.grad(lambda y: loss(lambda _: model.layers[2](model.norm(y)), X))(model.layers[1](x))
    first = report.layers[0]
    assert (first.path, report.worst) == ("layers.1", ["layers.1"])
    for tensor, a, dtype in [
        (first.input, x, E4M3),
        (first.kernel, model.layers[1].kernel[...], E4M3),
        (first.grad, np.asarray(dy), E5M2),
    ]:
        rounded = oracle.round_trip(a, dtype)
        assert tensor.flushed == np.mean((rounded == 0) & (np.asarray(a) != 0))
        assert tensor.clipped == 0
        assert tensor.amax == pytest.approx(np.abs(a).max(), rel=1e-5)
        assert tensor.snr_db == pytest.approx(decibels(rounded, a), abs=0.01)
    assert first.input.flushed > 0.9


def test_following_the_proposal_lowers_the_error(report):
    model, exact = Planted(), Planted()(X)
    fp8.convert(model)
    assert report.loss == pytest.approx(float(loss(Planted(), X)), rel=1e-5)
    assert report.fp8_loss == pytest.approx(float(loss(model, X)), rel=1e-5)
    assert decibels(model(X), exact) < 3
    assert list(report.proposal) == ["layers.1"]
    report.apply(model)
    assert decibels(model(X), exact) > 22


def test_the_cosine_is_between_whole_model_gradients(report):
    model = Planted()
    exact = nnx.grad(loss)(model, X)
    fp8.convert(model)
    rounded = fp8.grad(loss)(model, X)
    for layer in report.layers:
        a, b = (np.ravel(g["layers"][int(layer.path[-1])]["kernel"][...]) for g in (exact, rounded))
        assert layer.cosine == pytest.approx(
            a @ b / np.linalg.norm(a) / np.linalg.norm(b), abs=1e-4
        )


def test_clipping_by_frozen_scales_is_counted_over_all_uses_and_no_state_changes():
    model = nnx.Sequential(linear(normal(2, 32, 32)), nnx.Dropout(0.1, rngs=nnx.Rngs(0)))
    products(model.layers[0], X, TARGET)
    before = histories(model)

    def diagnosed():
        twice = lambda m: (loss(m, X) + loss(m, 3 * X), "aux")  # noqa: E731
        return fp8.diagnose(twice, model, candidates=[]).layers[0]

    assert diagnosed().input.clipped == 0
    model.layers[0].eval()
    fp8.freeze(model)
    layer = diagnosed()
    assert layer.input.clipped == np.mean(np.abs([X, 3 * X]) > np.abs(X).max()) > 0.05
    assert layer.input.amax == np.abs(3 * X).max()
    assert histories(model) == before
    assert model.layers[1].rngs.count[...] == 0


@pytest.mark.slow
def test_stacked_and_grouped_layers():
    keys = jax.random.split(jax.random.key(0), 2)
    stack = nnx.vmap(lambda key: fp8.Fp8GroupedLinear(2, 32, 32, rngs=nnx.Rngs(key)))(keys)
    xs = np.stack([X, X * np.where(np.arange(64) == 0, 1e7, 1)[:, None]], dtype=np.float32)

    def total(stack):
        return jax.lax.map(lambda pair: pair[0](pair[1], [20, 44]).sum(), (stack, xs)).sum()

    bad, good = fp8.diagnose(total, stack, candidates=[]).layers
    assert (bad.index, good.index) == ((1,), (0,))
    assert bad.input.flushed == np.mean(oracle.round_trip(xs[1], E4M3) == 0)


def test_a_sound_model_gets_no_proposal_and_names_are_escaped():
    model = nnx.Dict({"<b>[red]": linear(normal(2, 32, 32), "current")})
    report = fp8.diagnose(lambda m: loss(m["<b>[red]"], X), model, candidates=[])
    assert not report.proposal and "No layer stands out" in str(report)
    assert "<b>[red]" in str(report)
    assert "&lt;b&gt;" in report._repr_html_() and "<b>" not in report._repr_html_()
    assert json.loads(json.dumps(report.to_dict()))["layers"][0]["recipe"] == "current"


def test_a_loss_that_ignores_the_model_is_refused():
    with pytest.raises(fp8.UserError, match="depends on no FP8 layer"):
        fp8.diagnose(lambda m: jnp.float32(1), Planted())


@pytest.mark.slow
def test_layers_that_only_matter_more_than_others_get_no_proposal():
    model = nnx.Dict({name: linear(normal(2, 32, 32) / 6, "current") for name in "abcd"})
    weights = {"a": 1, "b": 0.01, "c": 0.01, "d": 0.01}
    report = fp8.diagnose(lambda m: sum(w * loss(m[n], X) for n, w in weights.items()), model)
    assert report.layers[0].loss_noise > 100 * report.layers[1].loss_noise
    assert not report.proposal and str(report).startswith("FP8 does this model no harm")


def test_a_product_leaves_fp8_before_its_layer_does():
    # One huge token, whose gradient is as small: only the kernel's gradient sums over tokens.
    row = np.where(np.arange(64) == 5, 1e9, 1).astype(np.float32)[:, None]
    layer = linear(normal(2, 32, 32), "rowwise")
    report = fp8.diagnose(lambda m: (m(X * row) * TARGET / row).sum(), layer, candidates=[])
    assert report.proposal == {"": fp8.RowwiseScaling(quantize_kernel_grad=False)}
    assert "keep 1 of 1 layers in FP8" in str(report)
    report.apply(layer)
    dw = products(layer, X * row, TARGET / row)[2]
    assert decibels(dw, X.T @ TARGET) > 100


@pytest.mark.slow
def test_rounding_that_adds_up_is_flagged_and_mended_without_leaving_fp8():
    kernels = np.linalg.qr(normal(2, 2, 20, 32, 32))[0]
    make = nnx.vmap(lambda kernel: linear(kernel, "current"))
    model = nnx.Dict(loud=make(kernels[0]), quiet=make(kernels[1]))

    def through(stack):
        return jax.lax.scan(lambda x, layer: (layer(x), None), X, stack)[0]

    targets = [X @ np.linalg.multi_dot(stack) + 0.2 * TARGET for stack in kernels]

    def total(model):
        loud, quiet = (
            through(model[name]) - t for name, t in zip(("loud", "quiet"), targets, strict=True)
        )
        return (loud**2).mean() + 0.1 * (quiet**2).mean()

    report = fp8.diagnose(total, model, candidates=["rowwise"])
    text = str(report).splitlines()
    assert text[0].startswith("FP8 changes the loss by") and len(text) < 24
    assert len(report.details().splitlines()) == 2 + 3 * 40
    assert report.proposal == {"loud": fp8.CurrentScaling(quantize_forward=False)}
    report.apply(model)
    assert total(model) == pytest.approx(report.proposed_loss, rel=1e-3)
    assert report.proposed_loss - report.loss < 0.2 * (report.fp8_loss - report.loss)


def test_it_says_how_much_of_the_model_it_saw():
    model = nnx.Dict(layer=linear(normal(2, 32, 32)), other=nnx.Param(jnp.ones((96, 32))))
    report = fp8.diagnose(lambda m: loss(m["layer"], X), model, candidates=[])
    assert "The judged layers hold 25% of the weights" in str(report)


def test_layers_whose_gradients_are_all_zero_are_not_called_unharmed():
    model = nnx.Sequential(*(nnx.Linear(32, 32, rngs=nnx.Rngs(i)) for i in range(2)))
    model.layers[1].kernel[...] *= 0
    report = fp8.diagnose(loss, model, X, candidates=[])
    text = " ".join(str(report).split())
    assert "no harm" not in text
    assert "1 of 2 layers cannot be judged, since their gradients are all zero: layers.0." in text
    assert {x.path: x.cosine is None for x in report.layers} == {
        "layers.0": True,
        "layers.1": False,
    }


def test_a_model_in_eval_mode_is_judged_as_it_would_train(report):
    model = Planted()
    fp8.convert(model)
    model.eval()
    assert fp8.diagnose(loss, model, X, candidates=[]).layers[0].error == report.layers[0].error


@pytest.mark.parametrize("check", [fp8.diagnose, fp8.verify])
def test_a_model_before_its_loss_function_is_refused(check):
    model = fp8.Fp8Linear(4, 4, rngs=nnx.Rngs(0))
    with pytest.raises(fp8.UserError, match="function comes first"):
        check(model, lambda model, x: model(x).sum(), np.ones((2, 4)))
