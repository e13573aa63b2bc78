"""Skipping loss spikes, and telling what caused them."""

from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from toy_training import arrays_of, assert_same_bits, batch_at, dataset, fit, fixed, records

import nnx_fp8 as fp8
from nnx_fp8.training.shadow import Comparison
from nnx_fp8.training.spikes import SpikeDetector, find_cause

OUTLIER, BAD_LABELS = 80, 150


class Padded(nnx.Module):
    """Its second layer also reads a row of padding, on which the loss does not depend."""

    def __init__(self, recipe="delayed"):
        def layer(scale):
            return fp8.Fp8Linear(4, 4, recipe=recipe, kernel_init=fixed(scale), rngs=nnx.Rngs(0))

        self.first, self.second = layer(0.5), layer(0.4)
        self.dropout = nnx.Dropout(0.01, rngs=nnx.Rngs(0))

    def __call__(self, x, padding):
        return self.second(jnp.concatenate([self.dropout(self.first(x)), padding[:1]]))[:-1]


def planted(index):
    batch = batch_at(index, rows=64)
    batch["y"] *= -9 if index + 1 == BAD_LABELS else 1
    return batch | {"padding": np.full((64, 4), 1e9 * (index + 1 == OUTLIER), np.float32)}


def loss(model, batch):
    return jnp.mean((model(batch["x"], batch["padding"]) - batch["y"]) ** 2)


def run(out, model=None, **options):
    model = model or Padded()
    # The model starts near its goal, so that the usual losses are small.
    model.first.kernel[...], model.second.kernel[...] = jnp.eye(4), 2 * jnp.eye(4)
    options = {"steps": 152, "log_every": 50, "skip_spikes": True} | options
    fit(model, out, data=dataset(planted), loss=loss, chain=optax.adam(1e-3), **options)
    return model


@pytest.mark.parametrize(
    "options",
    [{}, {"one_pass": "always", "microbatches": 2, "mesh": "data=2"}],
)
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Many steps miss")  # Rare dropouts make up this gradient.
def test_each_spike_is_skipped_and_blamed_on_its_cause_and_a_resume_agrees(
    tmp_path, capsys, options
):
    whole = run(tmp_path / "whole", **options)
    spikes = {x["step"]: x["spike"] for x in records(tmp_path / "whole") if "spike" in x}
    assert {step: (x["cause"], x["layers"]) for step, x in spikes.items()} == {
        OUTLIER: ("fp8", ["second"]),
        BAD_LABELS: ("data", []),
    }
    assert "So FP8 caused it, in second" in capsys.readouterr().out

    before = arrays_of(run(tmp_path / "parts", stop_at=OUTLIER - 1, **options))
    assert_same_bits(arrays_of(run(tmp_path / "parts", stop_at=OUTLIER, **options)), before)
    assert_same_bits(arrays_of(run(tmp_path / "parts", **options)), arrays_of(whole))
    kept = [
        [(x["loss"], x["skipped_spikes"]) for x in records(tmp_path / f)]
        for f in ("parts", "whole")
    ]
    assert kept[0] == kept[1]


@pytest.mark.parametrize(
    ("loss", "grad_norm", "has_fp8", "cause"),
    [
        (2, 5, True, "fp8"),
        (4, 1, True, "data"),
        (2, 8, True, "data"),
        (np.nan, 1, True, "data"),
        (2, 5, False, "data"),
    ],
)
def test_fp8_is_blamed_only_if_both_figures_are_usual_without_it(loss, grad_norm, has_fp8, cause):
    recipe = fp8.DelayedScaling()
    layers = [
        SimpleNamespace(name=name, error=error, recipe=recipe, loss_noise=0)
        for name, error in [("sound", 0.01), ("bad", 0.6), ("worst", 0.9)]
    ]
    found = find_cause(Comparison(loss, grad_norm, layers * has_fp8, 0, 0), np.array([3, 7]))
    assert (found["cause"], found["layers"]) == (cause, ["worst", "bad"] if cause == "fp8" else [])


def test_the_limit_is_six_sigma_over_the_last_128_steps_from_step_64_on():
    detector, values = SpikeDetector(), np.random.default_rng(0).normal(size=(200, 2))
    for count, (a, b) in enumerate(values):
        assert np.isinf(detector.limits()).all() == (count < 64)
        detector.observe(a, b)
    detector.observe(np.nan, 1)
    expected = values[-128:].mean(0) + 6 * values[-128:].std(0)
    np.testing.assert_allclose(detector.limits(), expected, rtol=1e-6)
