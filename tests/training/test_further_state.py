"""Further state, the step and the key of a loss, and the metric that chooses the best."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from toy_training import (
    Line,
    arrays_of,
    assert_same_bits,
    batch_at,
    dataset,
    fit,
    loss_fn,
    records,
    saved_arrays,
)

import nnx_fp8 as fp8
from nnx_fp8.training import TrainConfig, restore, spikes
from nnx_fp8.training.checkpoint import storage


def follow(model, average):
    average.weight[...] += (model.weight[...] - average.weight[...]) / 4


def test_an_average_follows_every_step_that_counts_across_a_resume_on_another_mesh(tmp_path):
    def third_is_bad(index):
        return jax.tree.map(lambda x: x * np.float32(np.nan if index == 2 else 1), batch_at(index))

    weights, averages = [], []
    for options in ({"stop_at": 4}, {"mesh": "data=2"}):
        model, average = Line(), Line()
        history = fit(
            model,
            tmp_path,
            data=dataset(third_is_bad),
            state={"average": average},
            after_step=follow,
            evaluate=lambda model, average, step: {"first": average.weight[0], "at": step},
            eval_every=1,
            callback=lambda _, model=model: weights.append(np.array(model.weight[...])),
            **options,
        ).history
        averages += [(line["val_at"], line["val_first"]) for line in history]

    expected, oracle = np.array(Line().weight[...], np.float64), []
    for step, weight in enumerate(weights, 1):
        expected = expected if step == 3 else 0.75 * expected + 0.25 * weight
        oracle.append((step, expected[0]))
    np.testing.assert_allclose(averages, oracle, rtol=1e-6)
    np.testing.assert_allclose(average.weight[...], expected, rtol=1e-6)
    restore(tmp_path, alone := Line(), part="average")
    assert_same_bits(arrays_of(alone), arrays_of(average))
    with pytest.raises(fp8.UserError, match=r"further state: was \['average'\], is now \[\]"):
        fit(Line(), tmp_path, data=dataset(third_is_bad), steps=7)


def test_flaxs_own_average_resumes_bit_for_bit(tmp_path):
    def run(out, **options):
        model = Line()
        state = {"ema": nnx.EMA(model, 0.9, only=nnx.Param)}
        fit(model, out, state=state, after_step=lambda model, ema: ema.update(model), **options)
        return np.array(state["ema"].apply_to(model).weight[...])

    halfway = run(tmp_path, stop_at=3)
    assert run(tmp_path).tobytes() == run(None).tobytes() != halfway.tobytes()


def test_a_loss_reads_the_state_as_it_is_at_that_step(monkeypatch):
    def loss(model, batch, key, counter):
        # The third step is a spike, which is replayed with the same key and state.
        size = 1 + 99 * (counter.n[...] == 2) + jax.random.uniform(key)
        return size + 1e-6 * loss_fn(model, batch), {"seen": counter.n[...]}

    def count(model, counter):
        counter.n[...] += 1

    monkeypatch.setattr(spikes.SpikeDetector, "limits", lambda _: np.float32([50, np.inf]))
    state = {"counter": nnx.Dict(n=nnx.Variable(jnp.float32(0)))}
    options = {"steps": 3, "skip_spikes": True, "saturation_every": 3}
    layer = fp8.Fp8Linear(4, 4, recipe="current", rngs=nnx.Rngs(0))
    history = fit(layer, loss=loss, state=state, after_step=count, **options).history
    assert [line["seen"] for line in history] == [0, 1, 2] and state["counter"].n[...] == 2
    assert history[2]["spike"]["loss_without_fp8"] == pytest.approx(history[2]["loss"], rel=1e-6)


def drawn(out=None, model=None, **options):
    """Each step's number, and the mean and the mean square of its microbatches' draws."""

    def loss(model, batch, step, key):
        draw = jax.random.uniform(key)
        logs = {"number": jnp.float32(step), "draw": draw, "square": draw**2, "step": step}
        return loss_fn(model, batch), logs

    options |= {"microbatches": 2, "microbatch_weight": lambda batch: len(batch["x"])}
    history = fit(model or Line(), out, loss=loss, steps=4, **options).history
    return [(x["step"], x["number"], x["draw"], x["square"]) for x in history], history


@pytest.mark.slow
def test_each_step_and_microbatch_has_its_own_key_also_when_redone_or_resumed(tmp_path):
    whole, _ = drawn()
    steps, numbers, means, squares = np.array(whole).T
    assert steps.tolist() == numbers.tolist() == [1, 2, 3, 4]
    assert len(set(means)) == 4 and (squares - means**2 > 1e-6).all()
    assert drawn(tmp_path, stop_at=2)[0] + drawn(tmp_path)[0] == whole
    with pytest.raises(fp8.UserError, match="seed of the loss's key: was 0, is now 1"):
        drawn(tmp_path, seed=1)
    assert not {x[2] for x in drawn(seed=1)[0]} & set(means)

    jumpy = dataset(lambda i: jax.tree.map(lambda x: x * np.float32(100 ** (i // 2)), batch_at(i)))
    layer = fp8.Fp8Linear(4, 4, rngs=nnx.Rngs(0))
    redone, history = drawn(model=layer, data=jumpy, one_pass="always")
    assert redone == whole and history[0]["redone_steps"] == history[2]["redone_steps"] == 1


def test_the_key_is_none_of_flaxs_and_an_argument_with_a_default_keeps_it():
    def loss(model, batch, *, key, step=7.0):
        return loss_fn(model, batch), {"draw": jax.random.uniform(key), "number": step}

    (line,) = fit(Line(), loss=loss, steps=1).history
    rngs = nnx.Rngs(0)
    assert line["number"] == 7 and line["draw"] not in [float(rngs.uniform()) for _ in range(4)]


AVERAGE = Line()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"loss": lambda model, batch, rng: 0.0}, "takes 'rng'.*step, key, average"),
        ({"loss": lambda model, batch: loss_fn(AVERAGE, batch)}, "reads the state 'average' from"),
        ({"after_step": lambda model, average: average.weight[...]}, "returned a value"),
        ({"state": {"average": jnp.zeros(2)}}, "Give an NNX object"),
        ({"state": {"key": AVERAGE}}, "cannot name further state"),
        ({"state": AVERAGE}, "must be a dict"),
        ({"seed": -1}, "seed must be"),
        ({"best_metric": "fid"}, "pass evaluate="),
    ],
)
def test_mistakes_are_named_and_harm_no_state(options, named):
    with pytest.raises(fp8.UserError, match=named):
        fit(Line(), **{"state": {"average": AVERAGE}} | options)
    assert_same_bits(arrays_of(AVERAGE), arrays_of(Line()))


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("fid", ("lowest", "val_fid")),
        ("max:val_psnr", ("highest", "val_psnr")),
        ("top5_accuracy", ("highest", "val_top5_accuracy")),
        ("min:accuracy", ("lowest", "val_accuracy")),
        *((wrong, None) for wrong in ("", "-psnr", "psnr:max", "max:", "highest:psnr")),
    ],
)
def test_best_metric_names_a_metric_and_its_direction(given, meant):
    if meant:
        assert TrainConfig(best_metric=given).best == meant
        return
    with pytest.raises(fp8.UserError, match="best_metric must be"):
        TrainConfig(best_metric=given)


def test_the_best_checkpoint_is_that_of_the_chosen_metric(tmp_path):
    def run(best_metric, **options):
        def evaluate(model, step):
            return {"loss": -step, "psnr": [1, 2, 9, 3, 4][step - 1]}

        options |= {"steps": 5, "eval_every": 1, "keep_checkpoints": 1, "chain": optax.sgd(0.1)}
        fit(Line(), tmp_path, evaluate=evaluate, best_metric=best_metric, **options)

    with pytest.raises(fp8.UserError, match=r"names val_pnsr, but .* gave val_loss, val_psnr"):
        run("max:pnsr")
    assert saved_arrays(tmp_path, 1)
    run("max:psnr", stop_at=4)
    with pytest.raises(fp8.UserError, match="by the highest val_psnr, which cannot be compared"):
        run(None)
    run("max:val_psnr")
    assert storage.saved_steps(tmp_path) == [3, 5] and len(records(tmp_path)) == 5
    assert restore(f"{tmp_path}@best", Line()).step == 3
