import concurrent.futures
import io
import json
import signal

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import rich.console
from flax import nnx
from toy_training import (
    Line,
    Net,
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
from nnx_fp8.sharding import annotate
from nnx_fp8.training import TrainConfig, read_metadata, stepper, train
from nnx_fp8.training.checkpoint import storage


def test_it_computes_what_a_hand_written_loop_does():
    model = Net()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)

    @nnx.jit
    def by_hand(model, optimizer, batch):
        loss, grads = fp8.value_and_grad(loss_fn)(model, batch)
        optimizer.update(model, grads)
        return loss, jnp.sqrt(sum(jnp.sum(g**2) for g in jax.tree.leaves(grads)))

    expected = [by_hand(model, optimizer, batch_at(index)) for index in range(6)]

    trained = Net()
    trained.eval()
    result = fit(trained, chain=optax.sgd(0.1, momentum=0.9))
    np.testing.assert_allclose(
        [(r["loss"], r["grad_norm"]) for r in result.history], expected, rtol=1e-5
    )
    for name, array in arrays_of(model).items():
        np.testing.assert_allclose(arrays_of(trained)[name], array, atol=1e-5, err_msg=name)
    assert trained.tied is trained.hidden.kernel
    assert trained.dropout.deterministic


def test_a_resumed_run_equals_an_unbroken_one_whatever_the_intervals(tmp_path):
    def loss(model, batch):
        mask = model.dropout(jnp.ones(20)) > 0
        return loss_fn(model, batch), {"mask": jnp.sum(mask * 2 ** jnp.arange(20))}

    def evaluate(model):
        model.dropout(jnp.ones(3), deterministic=False)  # Drawing here must not disturb the run.
        return {"loss": loss_fn(model, batch_at(99))}

    fit(Net(), tmp_path / "whole", loss=loss)
    assert fit(Net(), tmp_path / "parts", loss=loss, stop_at=3).step == 3
    fit(Net(), tmp_path / "parts", loss=loss, evaluate=evaluate, eval_every=2, checkpoint_every=1)

    whole, parts = records(tmp_path / "whole"), records(tmp_path / "parts")
    assert [record["step"] for record in parts if record.pop("val_loss", None)] == [4, 6]
    assert whole == parts
    assert len({record["mask"] for record in whole}) == 6
    assert_same_bits(saved_arrays(tmp_path / "whole"), saved_arrays(tmp_path / "parts"))


def iter_dataset():
    rows = grain.MapDataset.range(100).shuffle(1).map(lambda index: batch_at(index, rows=1))
    kept = rows.to_iter_dataset(grain.ReadOptions(2, 4)).filter(lambda row: row["x"][0, 0] > 0)
    return kept.batch(3)


def data_loader():
    sampler = grain.samplers.IndexSampler(20, shuffle=True, num_epochs=1, seed=1)
    return grain.DataLoader(data_source=[batch_at(index) for index in range(20)], sampler=sampler)


@pytest.mark.parametrize("make", [iter_dataset, data_loader])
def test_other_grain_datasets_resume_exactly(tmp_path, make):
    whole = fit(Line(), data=make()).history
    fit(Line(), tmp_path, data=make(), stop_at=2)
    fit(Line(), tmp_path, data=make())
    assert [r["loss"] for r in records(tmp_path)] == [r["loss"] for r in whole]


def test_a_resume_at_step_one_million_replays_no_data(tmp_path):
    fit(Line(), tmp_path, steps=1)
    metadata = read_metadata(tmp_path)
    assert metadata["training"]["data"] == [{"next_index": 1}]
    metadata["step"] = metadata["training"]["data"][0]["next_index"] = 1_000_000
    folder = storage.folder_of(tmp_path, 1_000_000)
    storage.find(tmp_path).rename(storage.unfinished(folder)).joinpath("manifest.json").unlink()
    storage.commit(folder, json.dumps(metadata))

    read = []
    result = fit(
        Line(), tmp_path, steps=1_000_002, data=dataset(lambda i: read.append(i) or batch_at(i))
    )
    assert [record["step"] for record in result.history] == [1_000_001, 1_000_002]
    assert set(read) == {0, 1_000_000, 1_000_001}  # The first batch is the data's fingerprint.


def test_weighted_microbatches_give_the_whole_batchs_step():
    def masked(model, batch):
        errors = jnp.sum((model(batch["x"]) - batch["y"]) ** 2, axis=1)
        return jnp.sum(errors * batch["mask"]) / batch["mask"].sum()

    data = dataset(lambda i: batch_at(i) | {"mask": np.float32([1, 1, 1, 0, 1, 0, 0, 0])})
    options = {"data": data, "loss": masked, "chain": optax.sgd(0.1)}
    whole, split = Line(), Line()
    fit(whole, **options)
    fit(split, microbatches=2, microbatch_weight=lambda batch: batch["mask"].sum(), **options)
    np.testing.assert_allclose(split.weight[...], whole.weight[...], rtol=1e-5)


def test_only_the_optimizers_own_parameters_are_trained_and_its_rate_is_logged():
    model = Net("current")
    before = arrays_of(model)
    chain = optax.inject_hyperparams(optax.sgd)(lambda count: 0.5 / (count + 1))
    optimizer = nnx.Optimizer(model, chain, wrt=nnx.All(nnx.Param, nnx.PathContains("norm")))
    result = fit(model, chain=optimizer, steps=2)
    changed = {name for name, x in arrays_of(model).items() if not np.array_equal(x, before[name])}
    assert {name.split("/")[0] for name in changed} == {"norm", "dropout"}
    assert [record["learning_rate"] for record in result.history] == [0.5, 0.25]
    assert optimizer.step[...] == 2


def poisoned(indices):
    def make(index):
        batch = batch_at(index)
        if index in indices:
            batch["x"][0, 0], batch["y"][0, 0] = 1000, np.nan
        return batch

    return dataset(make)


def test_a_step_that_is_not_finite_is_skipped_and_counted_while_the_scales_adapt(tmp_path):
    model, states = Net(), []
    optimizer = nnx.Optimizer(model, optax.adam(0.05), wrt=nnx.Param)
    fit(
        model,
        tmp_path,
        chain=optimizer,
        data=poisoned({2}),
        steps=4,
        callback=lambda _: states.append(arrays_of(model) | arrays_of(optimizer)),
    )
    changed = {name for name, x in states[2].items() if not np.array_equal(x, states[1][name])}
    assert changed == {"hidden/input_meta", "hidden/kernel_meta", "dropout/rngs/count"}
    assert states[2]["hidden/input_meta"][0] == 1000
    lines = records(tmp_path)
    assert [line["skipped_steps"] for line in lines] == [0, 0, 1, 1]
    assert [line["loss"] is None for line in lines] == [False, False, True, False]


def test_a_run_that_stays_non_finite_stops_with_its_last_good_checkpoint(tmp_path):
    model = Line()
    options = {"steps": 50, "checkpoint_every": 1, "keep_checkpoints": 1, "max_skipped_steps": 4}
    with pytest.raises(fp8.UserError, match="not been finite for 4 steps, up to step 7"):
        fit(model, tmp_path, data=poisoned(range(3, 50)), **options)
    assert storage.saved_steps(tmp_path) == [3]
    np.testing.assert_array_equal(saved_arrays(tmp_path)["model/weight"], model.weight[...])


def test_parameters_that_overflow_are_never_saved(tmp_path):
    chain = optax.sgd(lambda count: jnp.where(count < 2, 0.1, jnp.inf))
    with pytest.raises(fp8.UserError, match="not finite after step 3"):
        fit(Line(), tmp_path, chain=chain, checkpoint_every=1)
    assert storage.saved_steps(tmp_path) == [1, 2]


def signalling(number, at, times=1):
    def make(index):
        for _ in range(times * (index == at)):
            signal.raise_signal(number)
        return batch_at(index)

    return dataset(make)


@pytest.mark.parametrize(
    ("number", "raised"),
    [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit), (signal.SIGHUP, SystemExit)],
)
def test_a_signal_saves_and_leaves_the_model_usable(tmp_path, number, raised):
    model, handler = Line(), signal.signal(number, signal.SIG_DFL)  # Under nohup it is ignored.
    with pytest.raises(raised):
        fit(model, tmp_path, data=signalling(number, at=2))
    assert signal.signal(number, handler) is signal.SIG_DFL
    np.testing.assert_array_equal(saved_arrays(tmp_path, 3)["model/weight"], model.weight[...])
    fit(model, tmp_path)
    assert [r["loss"] for r in records(tmp_path)] == [r["loss"] for r in fit(Line()).history]


def test_a_second_ctrl_c_stops_at_once_and_leaves_the_model_usable(tmp_path):
    model, reference = Line(), Line()
    with pytest.raises(KeyboardInterrupt):
        fit(model, tmp_path, data=signalling(signal.SIGINT, at=2, times=2))
    fit(reference, steps=2)
    assert_same_bits(arrays_of(model), arrays_of(reference))
    assert not storage.saved_steps(tmp_path)


def test_it_runs_outside_the_main_thread(tmp_path):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(fit, Line(), tmp_path).result().step == 6


def test_arrays_that_the_user_holds_survive_donation():
    model = Line()
    model.twin = nnx.Param(model.weight[...])
    model.rngs = nnx.Rngs(0)
    held, key = [model.weight[...]], model.rngs.default.key[...]
    fit(model, steps=3, callback=lambda _: held.append(model.weight[...]))
    assert len({np.asarray(array).tobytes() for array in held}) == 4
    assert key == jax.random.key(0)


def test_a_model_stays_on_the_device_that_the_user_chose():
    model, device = Line(), jax.devices()[3]
    model.weight.set_value(jax.device_put(model.weight[...], device))
    fit(model, chain=nnx.Optimizer(model, optax.adam(0.05), wrt=nnx.Param))
    assert model.weight[...].devices() == {device}


def test_a_callback_may_change_the_model_and_stop_the_run(tmp_path):
    def callback(record):
        if record["step"] == 1:
            model.weight[...] = jnp.full(4, 2.0)
        return record["loss"] == 0

    model = Line()
    assert fit(model, tmp_path, chain=optax.sgd(0.1), callback=callback).step == 2
    assert storage.saved_steps(tmp_path) == [2]


def test_a_model_may_keep_intermediates():
    def loss(model, batch):
        model.seen = nnx.Intermediate(batch["x"])
        return loss_fn(model, batch)

    model = Line()
    assert fit(model, loss=loss).step == 6
    assert not hasattr(model, "seen")


def test_the_next_step_is_queued_before_a_loss_is_read(monkeypatch):
    events = []
    call = stepper.Stepper.__call__

    class Loss:
        def __float__(self):
            events.append("read")
            return 1.0

    def queue(self, batch):
        events.append("queue")
        return call(self, batch) | {"loss": Loss()}

    monkeypatch.setattr(stepper.Stepper, "__call__", queue)
    fit(Line(), steps=3)
    assert events == ["queue", "queue", "read", "queue", "read", "read"]


def test_data_that_runs_out_is_an_error_that_loses_nothing(tmp_path):
    with pytest.raises(fp8.UserError, match=r"3 batches, too few for 6 steps.*repeat"):
        fit(Line(), data=dataset()[:3])
    with pytest.raises(fp8.UserError, match="ended after step 3 of 6"):
        fit(Line(), tmp_path, data=dataset()[:3].to_iter_dataset())
    assert storage.saved_steps(tmp_path) == [3]


def test_mistakes_are_named():
    with pytest.raises(fp8.UserError, match="Expected an iterable of batches, not a dict"):
        fit(Line(), data=batch_at(0))
    with pytest.raises(fp8.UserError, match="must be JSON-able"):
        fit(Line(), settings={"schedule": optax.constant_schedule(1)})
    with pytest.raises(fp8.UserError, match="must return a dict"):
        fit(Line(), evaluate=lambda model: 0.5)
    with pytest.raises(fp8.UserError, match="log_every must be at least 1"):
        TrainConfig(log_every=0)
    with pytest.raises(fp8.UserError, match="must be a folder, s3"):
        TrainConfig(out="store://bucket/run")


def test_progress_is_plain_lines_off_a_terminal(capsys):
    fit(Line(), log_every=3, throughput=("rows", 8))
    first, *lines = capsys.readouterr().out.splitlines()
    assert first.startswith("Compiling")
    assert [line.split("  ")[0] for line in lines] == [
        "step 3/6",
        "step 6/6",
        "Finished at step 6.",
    ]
    assert "loss" in lines[0] and "rows/s" in lines[0] and lines[0].endswith(" left")


def test_progress_is_a_bar_on_a_terminal(monkeypatch):
    screen = io.StringIO()
    terminal = rich.console.Console(
        file=screen,
        force_terminal=True,
        force_interactive=True,
        width=100,
        _environ={"TERM": "xterm"},
    )
    monkeypatch.setattr(rich.console, "Console", lambda: terminal)
    fit(Line(), throughput=("rows", 8))
    assert all(part in screen.getvalue() for part in ("━", "step 6/6", "rows/s", "left"))


def test_saturation_is_that_of_the_step_itself_and_changes_nothing():
    x = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
    faint = 3 * x
    faint[:, 0] = 1e-9  # Far too small for FP8, beside the other columns.
    data = grain.MapDataset.source([x, faint, 3 * x])

    def run(recipe="delayed", **options):
        layer = fp8.Fp8Linear(4, 4, recipe=recipe, rngs=nnx.Rngs(0))
        config = TrainConfig(steps=3, microbatches=2, **options)
        return layer, train(layer, optax.sgd(0.01), lambda m, x: (m(x) ** 2).mean(), data, config)

    watched, result = run(saturation_every=2)
    shares = {r["step"]: (r["input_flushed"], r["input_clipped"]) for r in result.history}
    # The input of step 2 outgrows its record, so it is scaled from its own values and not clipped.
    assert shares == {2: (0.25, 0), 3: (0, 0)}
    unwatched, result = run()
    assert "input_clipped" not in result.history[-1]
    assert_same_bits(arrays_of(watched), arrays_of(unwatched))
    with pytest.raises(fp8.UserError, match="no FP8 layer to watch"):
        run(None, saturation_every=1)


def test_a_callback_leaves_no_second_copy_of_the_model_in_memory():
    def copies(_):
        seen.append(sum(array.shape == (37, 4) for array in jax.live_arrays()))

    seen = []
    fit(Line((37, 4)), chain=optax.sgd(0.1), callback=copies, evaluate=lambda _: {}, eval_every=1)
    assert seen == [1] * 6


def test_a_callback_changes_no_array_and_no_type():
    def trained(**options):
        model = Net()
        model.gain = nnx.Variable(2.0)  # Weakly typed: it must not promote what it multiplies.
        fit(model, **options)
        assert model.gain[...].weak_type
        return arrays_of(model)

    assert_same_bits(trained(callback=lambda _: None), trained())


def test_a_callback_may_add_no_array():
    model = Line()
    with pytest.raises(fp8.UserError, match="not add or remove any"):
        fit(model, callback=lambda _: setattr(model, "more", nnx.Param(jnp.ones(2))))


@pytest.mark.parametrize("mesh", [None, "fsdp=2"])
@pytest.mark.parametrize("role", ["callback", "evaluate"])
def test_whatever_the_users_code_keeps_stays_valid(role, mesh):
    model, kept = Line(), []
    model.rngs = nnx.Rngs(0)
    annotate(model.weight, "embed")
    ways = iter(
        [
            lambda x: x,
            lambda x: jax.device_put(x, x.sharding),
            lambda x: x.addressable_shards[0].data,
            np.asarray,
            lambda x: jax.random.key_data(model.rngs.default.key[...]),
            lambda x: x,
        ]
    )

    def keep(_):
        array = next(ways)(model.weight[...])
        with jax.set_mesh(None):
            kept.append((array, array + 0))
        return {}

    fit(model, mesh=mesh, eval_every=1, **{role: keep})
    assert len(kept) == 6
    for array, values in kept:
        np.testing.assert_array_equal(array, values)


def test_a_callback_can_read_the_model_on_a_line_that_only_saturation_logs():
    model, seen = Net(), []
    fit(
        model,
        steps=3,
        log_every=9,
        saturation_every=1,
        callback=lambda _: seen.append(arrays_of(model)),
    )
    assert len({arrays["hidden/kernel"].tobytes() for arrays in seen}) == 3


@pytest.mark.parametrize("mesh", [None, "data=2"])
def test_the_step_is_compiled_once(mesh, caplog):
    with jax.log_compiles():
        fit(Line(), mesh=mesh, callback=lambda _: None)
    assert caplog.text.count("Finished XLA compilation of jit(step)") == 1


@pytest.mark.parametrize("weight", [np.nan, np.inf, -1.0])
def test_a_microbatch_weight_that_makes_no_sense_is_not_taken_for_zero(weight):
    data = dataset(lambda i: batch_at(i) | {"weight": np.float32([weight, 3] * 4)})
    options = {"microbatches": 2, "microbatch_weight": lambda batch: batch["weight"].sum()}
    with pytest.raises(fp8.UserError, match="not been finite since step 1"):
        fit(Line(), data=data, steps=1, **options)


def test_optimizers_that_read_the_loss_get_it():
    batch, line = batch_at(0), Line()
    loss, grads = nnx.value_and_grad(loss_fn)(line, batch)
    gradient = grads["weight"][...]
    expected = line.weight[...] - loss / jnp.sum(gradient**2) * gradient
    fit(line, chain=optax.polyak_sgd(max_learning_rate=100), steps=1)
    np.testing.assert_allclose(line.weight[...], expected, rtol=1e-5)

    plateau = optax.MultiSteps(optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau()), 2)
    for chain, shrinks_to in [(plateau, 0.9), (optax.lbfgs(), 1e-3)]:
        history = fit(Line(), chain=chain, data=dataset(lambda _: batch)).history
        assert history[-1]["loss"] < shrinks_to * history[0]["loss"]


@pytest.mark.parametrize("how", ["its value", "the Variable"])
def test_a_callback_may_replace(how):
    model = Line()

    def callback(record):
        if record["step"] == 1 and how == "its value":
            model.weight[...] = jnp.full(4, 5.0)
        elif record["step"] == 1:
            model.weight = nnx.Param(jnp.full(4, 5.0))

    fit(model, steps=3, callback=callback)  # Adam moves a weight by at most 0.05 in each step.
    assert 4.85 < model.weight[...].min() <= model.weight[...].max() < 5
