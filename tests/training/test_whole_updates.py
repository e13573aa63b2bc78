"""`train` loses no part of an update, whatever the parameters' dtype."""

import json
import shutil
from pathlib import Path

import grain
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from oracle import normal

import nnx_fp8 as fp8
from nnx_fp8.optim.remainder import join
from nnx_fp8.training import TrainConfig, restore, train
from nnx_fp8.training.checkpoint.entries import entries_of
from nnx_fp8.training.config import OptimizerConfig
from nnx_fp8.training.optimizer import make_chain

BATCHES = grain.MapDataset.range(20).map(lambda i: {"x": normal(i, 1, 64, 64) + 0.5})


def chain(optimizer="adamw", rate=1e-4):
    config = OptimizerConfig(
        optimizer=optimizer, learning_rate=rate, warmup_steps=0, decay="constant", grad_clip=0
    )
    return make_chain(config, len(BATCHES))


def ones(dtype, names="a"):
    return nnx.Dict({name: nnx.Param(jnp.ones((64, 64), dtype)) for name in names})


def loss(model, batch):
    return sum((param[...] * batch["x"]).sum() for param in model.values())


def fit(model, tx, steps=20, out=None):
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    train(model, optimizer, loss, BATCHES, TrainConfig(steps=steps, out=out and str(out)))
    return optimizer


def movement(model, optimizer, name="a"):
    state = entries_of(optimizer).items()
    kept = [entry.value for key, entry in state if key.endswith(f"/remainder/{name}")]
    return np.asarray(join(model[name][...], *kept) if kept else model[name][...]) - 1


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("tx", [chain(), optax.sgd(1e-4)], ids=["the scripts'", "a user's own"])
def test_bfloat16_parameters_move_as_float32_ones_and_resume(tx, tmp_path):
    wide, narrow, resumed = ones("float32"), ones("bfloat16"), ones("bfloat16")
    in_float32 = fit(wide, tx)
    assert not any("remainder" in name for name in entries_of(in_float32))
    moved = movement(narrow, fit(narrow, tx))
    assert error(moved, movement(wide, in_float32)) < 0.06
    fit(ones("bfloat16"), tx, 7, tmp_path)
    np.testing.assert_array_equal(movement(resumed, fit(resumed, tx, out=tmp_path)), moved)


def test_an_optimizer_that_train_has_not_seen_is_restored_without_the_remainders(tmp_path):
    fit(model := ones("bfloat16"), optax.sgd(1e-4), 1, tmp_path)
    restored = restore(tmp_path, model, nnx.Optimizer(model, optax.sgd(1e-4), wrt=nnx.Param))
    assert "last_state/kept_remainders/remainder/a" in restored.dropped


def test_float16_parameters_are_refused():
    with pytest.raises(fp8.UserError, match="Use float32 or bfloat16"):
        fit(ones("float16"), optax.sgd(1e-4))


def both_adams():
    chains = {"a": chain(rate=2**-6), "b": chain("adamw8", 2**-6)}
    return optax.partition(chains, lambda params: nnx.State({name: name for name in params}))


def test_a_run_without_adamws_remainders_and_with_the_first_8_bit_codes_resumes(tmp_path):
    """`narrow_run` is `fit(ones("bfloat16", "ab"), both_adams(), 10, out)` in those formats."""
    run = shutil.copytree(Path(__file__).parent / "narrow_run", tmp_path / "run")
    stored, resumed, wide = ones("bfloat16", "ab"), ones("bfloat16", "ab"), ones("float32")
    stored_optimizer = nnx.Optimizer(stored, both_adams(), wrt=nnx.Param)
    restore(run, stored, stored_optimizer)
    optimizer = fit(resumed, both_adams(), out=run)
    manifests = sorted(run.glob("checkpoints/step-*/manifest.json"))
    assert json.loads(manifests[-1].read_text())["version"] == 3

    fit(halfway := ones("float32"), chain(rate=2**-6), 10)
    fit(wide, chain(rate=2**-6))
    for name in "ab":
        since = movement(resumed, optimizer, name) - movement(stored, stored_optimizer, name)
        assert error(since, wide["a"][...] - halfway["a"][...]) < 0.01


@pytest.mark.parametrize("clip", [0, 1])
def test_a_complex_gradient_is_measured_clipped_and_followed_whole(clip):
    model = nnx.Dict(z=nnx.Param(jnp.array([1.5 + 2j])))
    tx = make_chain(OptimizerConfig(learning_rate=0.1, warmup_steps=0, grad_clip=clip), 1)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    history = train(
        model, optimizer, lambda m, _: (abs(m.z[...]) ** 2).sum(), BATCHES, TrainConfig(steps=1)
    ).history
    np.testing.assert_allclose(history[0]["grad_norm"], 5, rtol=1e-6)
    direction = 0.6 + 0.8j
    mean = optimizer.opt_state[1].mu["z"][...]
    np.testing.assert_allclose(mean, 0.1 * (clip or 5) * direction, rtol=1e-5)
    np.testing.assert_allclose(
        model.z[...], (2.5 - history[0]["learning_rate"]) * direction, rtol=1e-5
    )
