"""The step that casts in one pass, and is taken again where a tensor missed its record."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from fp8_helpers import linear
from oracle import normal
from toy_training import Net, arrays_of, assert_same_bits, batch_at, dataset, fit, loss_fn, records

import nnx_fp8 as fp8
from nnx_fp8.autodiff.gradients import gradient_by_rule
from nnx_fp8.models import GPT, GPTConfig
from nnx_fp8.training import TrainConfig, programs
from nnx_fp8.training.step import make_step, state_arrays

# The inputs outgrow the headroom twice and collapse once. The first step has no record.
SIZES = [1, 1, 1, 30, 1, 1, 1000, 1e-3, 1e3, 1e3]
# "h100" traces the casts that a GPU gets, and the CPU then runs them.
on_both_back_ends = pytest.mark.parametrize("target", ["cpu", "h100"])


def jumpy(index):
    x = np.float32(SIZES[index % len(SIZES)]) * normal(index, 64, 32)
    return {"x": x, "y": np.roll(x, 1, axis=1)}


def relative_loss(model, batch):
    return loss_fn(model, batch) / jnp.mean(batch["y"] ** 2)


def losses(recipe, **options):
    model = linear(normal(0, 32, 32) / 6, recipe)
    settings = {"data": dataset(jumpy), "loss": relative_loss, "chain": optax.sgd(3.0)}
    history = fit(model, steps=len(SIZES), **settings, **options).history
    return np.array([line["loss"] for line in history]), history


@on_both_back_ends
def test_forced_misses_leave_the_losses_as_near_to_currents_as_the_safe_modes(target):
    with fp8.hardware.target(target):
        current, _ = losses("current")
        safe, _ = losses("delayed", one_pass="never")
        one_pass, history = losses("delayed", one_pass="always")
    assert [line["step"] for line in history if line["redone_steps"]][:2] == [1, 4]
    assert 3 < sum(line["redone_steps"] for line in history) < len(SIZES)
    assert history[-1]["skipped_steps"] == 0
    assert np.abs(one_pass / current - 1).max() <= 1.25 * np.abs(safe / current - 1).max() < 0.04


def test_the_classic_rule_would_fail_that_check():
    model = linear(normal(0, 32, 32) / 6)
    step = fp8.value_and_grad(relative_loss)
    step(model, jumpy(0))
    clipped, _ = fp8.value_and_grad(relative_loss, assume_warm=True)(nnx.clone(model), jumpy(3))
    assert abs(clipped / step(model, jumpy(3))[0] - 1) > 0.2


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_missed_step_and_the_one_queued_behind_it_leave_no_trace(microbatches):
    model = Net()
    optimizer = nnx.Optimizer(model, optax.adam(0.05), wrt=nnx.Param)
    safe, one_pass = (
        jax.jit(make_step(model, optimizer, loss_fn, one_pass=flag, microbatches=microbatches))
        for flag in (False, True)
    )

    def unchanged(result):
        return [bool((a == b).all()) for a, b in zip(result[0], warm, strict=True)]

    warm, _ = safe(state_arrays(model, optimizer), batch_at(0))
    usual = one_pass(warm, batch_at(0), None, np.True_)
    assert usual[1]["finite"] and not all(unchanged(usual))
    outlier = jax.tree.map(lambda x: 100 * x, batch_at(1))
    for batch, in_turn in ((outlier, np.True_), (batch_at(0), np.False_)):
        result = one_pass(warm, batch, None, in_turn)
        assert not result[1]["finite"] and all(unchanged(result))


def test_a_step_that_is_redone_late_gives_the_bits_of_one_that_is_redone_at_once():
    def run(**options):
        model = Net()
        data = dataset(lambda i: jax.tree.map(lambda x: x * np.float32(SIZES[i % 10]), batch_at(i)))
        history = fit(model, data=data, steps=10, one_pass="always", **options).history
        return arrays_of(model), [(line["loss"], line["redone_steps"]) for line in history]

    # A callback needs the model after each step, so then no step is queued behind another.
    (late, late_log), (at_once, log) = run(), run(callback=lambda line: None)
    assert late_log == log and 3 < sum(redone for _, redone in log) < 10
    assert_same_bits(late, at_once)


def test_the_usual_step_holds_no_second_copy_of_the_matmuls():
    model = Net()
    optimizer = nnx.Optimizer(model, optax.adam(0.05), wrt=nnx.Param)
    steps = programs.Programs.build(model, optimizer, loss_fn, TrainConfig(one_pass="always"), None)
    text = steps.lower(state_arrays(model, optimizer), batch_at(0)).as_text()
    assert text.count("stablehlo.dot_general") == 5 and steps.redo is not None


def test_a_batch_that_is_really_bad_is_redone_and_then_skipped():
    def bad_second(index):
        return jax.tree.map(lambda x: x * np.float32(np.nan if index == 1 else 1), batch_at(0))

    history = fit(Net(), data=dataset(bad_second), steps=3, one_pass="always").history
    assert history[1]["redone_steps"] == history[-1]["skipped_steps"] == 1
    assert np.isfinite(history[-1]["loss"])


@pytest.mark.slow
def test_it_resumes_bit_for_bit(tmp_path):
    def run(out, **options):
        def make(index):
            return jax.tree.map(lambda x: x * np.float32(SIZES[index % 10]), batch_at(index))

        model = Net()
        fit(model, tmp_path / out, data=dataset(make), steps=9, one_pass="always", **options)
        return arrays_of(model)

    whole = run("whole")
    run("parts", stop_at=3)  # The next step misses.
    run("parts", stop_at=5)
    assert_same_bits(run("parts"), whole)
    assert records(tmp_path / "parts") == records(tmp_path / "whole")


@pytest.mark.parametrize(("target", "expected"), [("h100", True), ("a100", False), ("cpu", False)])
def test_by_default_it_needs_an_fp8_gpu(target, expected):
    with fp8.hardware.target(target):
        assert programs.takes_one_pass(TrainConfig(steps=1)) == expected


def test_a_miss_that_the_loss_hides_is_redone_and_a_run_of_misses_is_pointed_out():
    def hiding(model, batch):
        return jnp.nan_to_num(model(batch["x"])).sum()

    def after_an_outlier(index):
        return {"x": np.float32(1000 if index == 0 else 1) * normal(0, 8, 8)}

    model = linear(normal(0, 8, 8), fp8.DelayedScaling(history_len=32))
    settings = {"data": dataset(after_an_outlier), "loss": hiding, "chain": optax.sgd(0.0)}
    with pytest.warns(fp8.Fp8Warning, match="faster with one_pass='never'"):
        history = fit(model, steps=30, one_pass="always", **settings).history
    assert [line["redone_steps"] for line in history] == [1] * 30


@pytest.mark.slow
def test_a_miss_in_any_tensor_of_a_gpt_is_seen():
    shape = {"layers": 1, "width": 16, "heads": 2, "context": 8, "vocab_size": 16}
    model = GPT(GPTConfig(**shape, experts=2, gated=True), rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.0), wrt=nnx.Param)
    step = jax.jit(make_step(model, optimizer, GPT.loss, one_pass=True))
    ids = np.random.default_rng(0).integers(0, 16, (4, 9))
    batch = {"inputs": ids[:, :-1], "targets": ids[:, 1:]}
    warm, _ = jax.jit(make_step(model, optimizer, GPT.loss))(state_arrays(model, optimizer), batch)
    assert step(warm, batch)[1]["finite"]
    state = jax.tree.leaves(nnx.state((model, optimizer)), is_leaf=nnx.graph.is_node_leaf)
    metas = [i for i, variable in enumerate(state) if isinstance(variable, fp8.Fp8Meta)]
    assert len(metas) == 4 * 3
    for i in metas:
        for factor in (1 / 3, 20):
            stale = [factor * x if j == i else x for j, x in enumerate(warm)]
            assert not step(stale, batch)[1]["finite"], (i, factor)


@pytest.mark.parametrize("options", [{"remat": "full", "experts": 2}, {"remat": "dots"}])
def test_a_scanned_gpt_does_not_fall_back_to_two_passes(options):
    shape = {"layers": 2, "width": 16, "heads": 2, "context": 8, "vocab_size": 16}
    config = GPTConfig(**shape, **options, gated=True, scan_layers=True)
    model, ids = nnx.eval_shape(lambda: GPT(config, rngs=nnx.Rngs(0))), np.zeros((4, 8), "i4")
    step = gradient_by_rule(GPT.loss, rule="checked")
    traced = jax.make_jaxpr(lambda model: step(nnx.clone(model), {"inputs": ids, "targets": ids}))
    assert "fp8_misses_reported" in str(traced(model))
