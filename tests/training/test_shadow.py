"""Comparing a step with the same one without FP8, while a run trains."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from toy_training import (
    Net,
    arrays_of,
    assert_same_bits,
    batch_at,
    dataset,
    fit,
    fixed,
    loss_fn,
    records,
)

import nnx_fp8 as fp8
from nnx_fp8.backends.emulated import Emulated
from nnx_fp8.diagnostics import plots
from nnx_fp8.training import shadow

WIDTHS = (4, 48, 40, 32, 4)


class Deep(nnx.Module):
    def __init__(self, recipe="delayed"):
        options = {"recipe": recipe, "kernel_init": fixed(0.2), "rngs": nnx.Rngs(0)}
        pairs = itertools.pairwise(WIDTHS)
        self.layers = nnx.List([fp8.Fp8Linear(*pair, **options) for pair in pairs])

    def __call__(self, x):
        for layer in self.layers:
            x = jnp.tanh(layer(x))
        return x


def rows(index):
    return batch_at(index, rows=64)


def run(model, out=None, **options):
    return fit(model, out, data=dataset(rows), chain=optax.adam(1e-3), **options).history


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("delayed", {"microbatches": 2, "mesh": "data=2,fsdp=2"}),
        pytest.param("delayed", {"one_pass": "always"}, marks=pytest.mark.slow),
        pytest.param("nvfp4", {}, marks=pytest.mark.slow),
    ],
)
def test_it_changes_nothing_of_the_run(tmp_path, recipe, options):
    """The model has dropout and running statistics."""
    plain, watched = Net(recipe), Net(recipe)
    fit(plain, tmp_path / "plain", **options)
    fit(watched, tmp_path / "watched", shadow_every=4, **options)
    assert_same_bits(arrays_of(watched), arrays_of(plain))
    lines = records(tmp_path / "watched")
    assert [line["step"] for line in lines if shadow.COSINE in line] == [4, 6]
    rest = [{k: v for k, v in line.items() if not k.startswith("shadow_")} for line in lines]
    assert rest == records(tmp_path / "plain")
    assert lines[3][shadow.COSINE] > 0.8  # Other dropout masks would give about 0.5.


def test_its_figures_are_those_of_two_plain_gradients(tmp_path, capsys):
    def gradient(model):
        loss, grads = fp8.value_and_grad(loss_fn)(model, rows(0))
        return loss, np.concatenate([np.float64(g).ravel() for g in jax.tree.leaves(grads)])

    (ours, a), (plain, b) = gradient(Deep()), gradient(Deep(None))
    (line,) = run(Deep(), tmp_path, steps=1, shadow_every=1)
    cosine = a @ b / np.linalg.norm(a) / np.linalg.norm(b)
    assert 1e-4 < 1 - cosine < 1e-2
    assert 1 - line[shadow.COSINE] == pytest.approx(1 - cosine, rel=2e-3)
    ratio = np.linalg.norm(a) / np.linalg.norm(b)
    assert line["shadow_grad_norm_ratio"] == pytest.approx(ratio, rel=1e-5)
    assert line["shadow_loss_gap"] == pytest.approx(float(ours - plain), abs=1e-6)
    assert abs(line["shadow_loss_gap"]) > 1e-4
    assert "FP8 is changing" not in capsys.readouterr().err
    (drawn,) = plots.losses(tmp_path).axes[2].lines
    assert drawn.get_xydata().tolist() == [[1, line[shadow.COSINE]]]


@pytest.mark.slow
def test_a_layer_that_is_multiplied_by_too_large_a_scale_is_named(monkeypatch, capsys):
    cast = Emulated.cast

    def faulty(self, x, *args, **kwargs):
        found = cast(self, x, *args, **kwargs)
        if x.shape != WIDTHS[1:3]:
            return found
        is_cast = lambda q: isinstance(q, fp8.Quantized)  # noqa: E731
        enlarged = lambda q: dataclasses.replace(q, scale=1000 * q.scale) if is_cast(q) else q  # noqa: E731
        return jax.tree.map(enlarged, found, is_leaf=is_cast)

    monkeypatch.setattr(Emulated, "cast", faulty)
    jax.clear_caches()
    try:
        (line,) = run(Deep(), steps=1, shadow_every=1)
    finally:
        jax.clear_caches()
    assert line["shadow_worst_layer"] == "layers.1" and line["shadow_worst_error"] > 900
    assert "The worst layer is layers.1" in capsys.readouterr().err


@pytest.mark.slow
def test_so_is_one_that_is_cast_by_such_a_scale():
    """E4M3's range absorbs most of this fault, so other layers have larger errors."""
    model = Deep()
    model.layers[1].recipe = fp8.DelayedScaling(margin=10)
    assert run(model, steps=2, shadow_every=2)[-1]["shadow_worst_layer"] == "layers.1"


@pytest.mark.parametrize(
    ("cosine", "ratio", "earlier", "warns"),
    [
        (0.96, 1, [], False),
        (0.94, 1, [], True),
        (float("nan"), 1, [], True),
        (0.999, 2, [], True),
        (0.97, 1, [0.998] * 3, True),
        (0.97, 1, [0.98] * 3, False),
        (0.998, 1, [0.9999] * 3, False),
    ],
)
def test_it_warns_of_a_low_cosine_and_of_a_fall(cosine, ratio, earlier, warns):
    record = {shadow.COSINE: cosine, "shadow_grad_norm_ratio": ratio}
    worst = type("Layer", (), {"name": "up", "error": 0.1})
    assert bool(shadow._warning(record, earlier, worst, shadow._FLOOR)) == warns


def test_a_shadow_that_does_not_fit_stops_nothing(monkeypatch, capsys):
    def too_large(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(shadow.Shadow, "_with_fp8", too_large)
    assert [line["step"] for line in run(Deep(), steps=2, shadow_every=2)] == [1, 2]
    assert "too little memory" in capsys.readouterr().err


def test_a_run_without_fp8_has_no_shadow(capsys):
    assert shadow.COSINE not in run(Deep(None), steps=1, shadow_every=1)[0]
    assert "nothing to shadow" in capsys.readouterr().out
