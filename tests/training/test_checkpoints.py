import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from toy_training import Line, Net, arrays_of, assert_same_bits, dataset, fit, records, saved_arrays

import nnx_fp8 as fp8
from nnx_fp8.sharding import make_mesh, place
from nnx_fp8.training import read_metadata, restore, save
from nnx_fp8.training.checkpoint import arrays, storage

FORMAT_1 = Path(__file__).parent / "format_1"
METAS = ("hidden/grad_meta", "hidden/input_meta", "hidden/kernel_meta")


def adam_for(model):
    return nnx.Optimizer(model, optax.adam(0.05), wrt=nnx.Param)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder saved from a mesh after 5 steps, and the model's and the optimizer's arrays."""
    model = Net()
    optimizer = adam_for(model)
    fit(model, chain=optimizer, steps=5, mesh="fsdp=2,tensor=4")
    folder = tmp_path_factory.mktemp("trained")
    save(folder, model, optimizer)
    return folder, arrays_of(model), arrays_of(optimizer)


@pytest.mark.parametrize(
    ("mesh", "shard"), [(None, (4, 8)), ("data=2,fsdp=4", (1, 8)), ("tensor=2", (4, 4))]
)
def test_a_checkpoint_travels_to_another_mesh(trained, mesh, shard, capsys):
    folder, *saved = trained
    model = Net(scale=1.0)
    optimizer = adam_for(model)
    place((model, optimizer), make_mesh(mesh))
    assert restore(folder, model, optimizer).step == 5
    assert_same_bits(arrays_of(model), saved[0])
    assert_same_bits(arrays_of(optimizer), saved[1])
    for kernel in (model.tied, optimizer.opt_state[0].mu["hidden"]["kernel"]):
        assert kernel[...].addressable_shards[0].data.shape == shard
    assert not capsys.readouterr().err


@pytest.mark.parametrize("recipe", [None, "mxfp8"])
def test_metas_are_dropped_and_created(trained, recipe, tmp_path, capsys):
    folder, saved, _ = trained
    model = Net(recipe)
    assert restore(folder, model, adam_for(model)).dropped == METAS
    assert "dropped hidden/grad_meta" in capsys.readouterr().err
    assert_same_bits(arrays_of(model), {k: v for k, v in saved.items() if k not in METAS})

    save(tmp_path, model)
    back = Net()
    back.hidden.input_meta[...] = jnp.ones(16)
    assert restore(tmp_path, back).created == METAS
    assert_same_bits(arrays_of(back), saved | dict.fromkeys(METAS, np.zeros(16, np.float32)))


@pytest.mark.parametrize("length", [3, 20])
def test_another_history_length_keeps_the_newest_entries(trained, length):
    folder, saved, _ = trained
    model = Net(fp8.DelayedScaling(history_len=length))
    assert restore(folder, model).resized == METAS
    newest = saved["hidden/input_meta"][:5].tolist()
    assert all(newest)
    assert model.hidden.input_meta.amax_history.tolist() == (newest + [0] * 15)[:length]


def test_an_abstract_model_is_filled(tmp_path):
    def build(recipe):
        model = Net(recipe)
        del model.offset  # Flax has no abstract form for an array outside a Variable.
        return model

    save(tmp_path, build(None))
    model = nnx.eval_shape(lambda: build("delayed"))
    restore(tmp_path, model)
    assert_same_bits(arrays_of(model), arrays_of(build("delayed")))


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda m: setattr(m, "extra", Line()), "Missing from the checkpoint: extra/weight"),
        (lambda m: delattr(m, "norm"), "Missing from the model: norm/bias"),
        (
            lambda m: m.tied.set_value(jnp.ones((4, 2))),
            r"float32\[4, 8\] there and float32\[4, 2\]",
        ),
        (lambda m: m.tied.set_value(m.tied[...].astype("bfloat16")), "there and bfloat16"),
    ],
)
def test_parameters_that_do_not_fit_are_an_error_that_changes_nothing(trained, edit, named):
    model = Net()
    edit(model)
    before = arrays_of(model)
    with pytest.raises(fp8.UserError, match=named):
        restore(trained[0], model)
    assert_same_bits(arrays_of(model), before)


def test_an_optimizer_that_does_not_fit_is_an_error(trained, tmp_path):
    model = Net()
    with pytest.raises(fp8.UserError, match="does not fit this optimizer"):
        restore(trained[0], model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param))
    save(tmp_path, model)
    with pytest.raises(fp8.UserError, match="without an optimizer"):
        restore(tmp_path, model, adam_for(model))


def test_unusual_state_round_trips(tmp_path):
    class Odd(nnx.Module):
        def __init__(self, n):
            self.keys = nnx.Variable(jax.random.split(jax.random.key(n, impl="rbg"), 3))
            self.nested = nnx.Variable({"a": jnp.full(2, n, jnp.bfloat16), "b": [jnp.array(n > 1)]})
            self.layers = nnx.List([nnx.Param(jnp.full(2, n, jnp.float8_e4m3fn))])
            self.empty = nnx.Param(jnp.zeros((0, 3)))
            self.host = nnx.data(np.full(2, n, np.int32))
            self.count = nnx.Variable(n)

    save(tmp_path, Odd(2))
    model = Odd(1)
    restore(tmp_path, model)
    expected = Odd(2)
    expected.count.set_value(jnp.array(2))
    assert_same_bits(arrays_of(model), arrays_of(expected))
    assert model.keys.dtype == expected.keys.dtype


def test_steps_are_chosen_by_argument_or_by_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = save("run", Line(), step=3, metadata={"note": "first"})
    save("run", Line(), step=10)
    assert read_metadata("run")["step"] == 10
    for path, step in [("run@3", None), ("run", 3), (first, None)]:
        assert read_metadata(path, step)["note"] == "first"
    for path, step, named in [
        ("run@4", None, r"one of \[3, 10\]"),
        ("run", "best", "none is the best"),
        ("run@3", 10, "Give only one"),
        ("elsewhere", None, "no checkpoint in elsewhere"),
    ]:
        with pytest.raises(fp8.UserError, match=named):
            restore(path, Line(), step=step)
    with pytest.raises(fp8.UserError, match="exists already"):
        save("run", Line(), step=3)


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    fit(Line(), tmp_path, steps=2, checkpoint_every=1)
    manifest = tmp_path / "checkpoints" / "step-00000002" / "manifest.json"
    manifest.write_text(json.dumps({"version": 99}))
    for read in (lambda: restore(tmp_path, Line()), lambda: fit(Line(), tmp_path)):
        with pytest.raises(fp8.UserError, match=r"format version 99.*Upgrade"):
            read()
    assert manifest.exists()


def format_1_run(out, **options):
    """The run that wrote the fixture, with `stop_at=2`. Its values can be worked out by hand."""
    ones = nnx.initializers.ones
    model = fp8.Fp8Linear(
        2, 2, recipe=fp8.DelayedScaling(history_len=3), kernel_init=ones, rngs=nnx.Rngs(0)
    )
    data = dataset(lambda index: np.full((1, 2), 2.0**-index, np.float32))
    chain = optax.sgd(0.25, momentum=0.5)
    fit(model, out, data=data, loss=lambda m, x: m(x).sum(), chain=chain, steps=3, **options)
    return model


def test_format_1_stays_readable_and_resumable(tmp_path):
    run = shutil.copytree(FORMAT_1, tmp_path / "run")
    model = format_1_run(run)
    # The kernel's gradients are 1, 1/2 and 1/4, so its momenta are 1, 1 and 3/4.
    np.testing.assert_allclose(model.kernel[...], 1 - 0.25 * 2.75, rtol=1e-6)
    assert model.input_meta.amax_history.tolist() == [0.25, 0.5, 1]
    assert [record["step"] for record in records(run)] == [1, 2, 3]
    restore(FORMAT_1, model)
    np.testing.assert_allclose(model.kernel[...], 0.5, rtol=1e-6)


@pytest.mark.parametrize(
    "name", ["exp[1]", "[a-z]/run", "a\\b", "**", "x.__lock", "gs:", "link/../run"]
)
def test_a_folder_of_any_name_holds_a_run(tmp_path, name):
    (tmp_path / "far" / "away").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "far" / "away")
    run, model = tmp_path / name, Line()
    fit(model, run, steps=1)
    restored = Line()
    restore(run, restored)
    assert_same_bits(arrays_of(restored), arrays_of(model))
    written = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert all(path.resolve().is_relative_to(run.resolve()) for path in written)


def test_arrays_that_do_not_open_are_never_committed(tmp_path, monkeypatch):
    run = tmp_path / "exp[1]"
    save(run, Line(), step=1)
    monkeypatch.setattr(arrays, "_is_plain", lambda path: True)
    with pytest.raises(fp8.UserError, match="do not open again"):
        save(run, Line(), step=2)
    assert [folder.name for folder in (run / "checkpoints").iterdir()] == ["step-00000001"]


def test_a_run_that_brackets_left_without_its_joint_index_resumes(tmp_path):
    run = shutil.copytree(FORMAT_1, tmp_path / "exp[1]")
    checkpoint = storage.folder_of(run, 2)
    partial = checkpoint.rename(storage.unfinished(checkpoint))
    (partial / "manifest.json").unlink()
    for item in ("model", "optimizer"):
        (partial / "arrays" / item / "manifest.ocdbt").unlink()
        shutil.rmtree(partial / "arrays" / item / "d")
    storage.commit(checkpoint, (partial / "metadata.json").read_text())
    np.testing.assert_allclose(format_1_run(run).kernel[...], 1 - 0.25 * 2.75, rtol=1e-6)


def holding(value):
    model = Line()
    model.held = nnx.Variable(value)
    return model


@pytest.mark.parametrize(
    "value",
    [np.array([5 * 10**9]), np.int64(-(5 * 10**9)), np.array([0.1, 1e300]), 5 * 10**9, 0.1],
    ids=repr,
)
def test_64_bit_values_come_back_whole(tmp_path, value):
    save(tmp_path, holding(value))
    model = holding(value * 0)
    restore(tmp_path, model)
    np.testing.assert_array_equal(model.held.get_value(), value, strict=True)


@pytest.mark.parametrize("value", [np.array([1, 5 * 10**9]), 5 * 10**9, np.array(1e300)], ids=repr)
def test_training_refuses_a_value_that_32_bits_cannot_hold(value):
    model = holding(value)
    with pytest.raises(fp8.UserError, match="JAX_ENABLE_X64"):
        fit(model)
    np.testing.assert_array_equal(model.held.get_value(), value)


def test_a_restored_number_still_takes_the_dtype_of_what_it_multiplies(tmp_path):
    fit(holding(0.1), tmp_path, steps=1)
    model = holding(0.0)
    restore(tmp_path, model)
    assert model.held.get_value() == np.float32(0.1)
    assert (model.held.get_value() * jnp.ones(2, jnp.bfloat16)).dtype == jnp.bfloat16


def test_a_slash_in_a_key_is_not_taken_for_a_deeper_path(tmp_path):
    def build(flat, nested):
        params = {"enc/proj": nnx.Param(jnp.array(flat))}
        if nested is not None:
            params["enc"] = {"proj": nnx.Param(jnp.array(nested))}
        model = nnx.Module()
        model.parts = nnx.data(params)
        return model

    save(tmp_path, build([1.0], [2.0]), step=1)
    model = build([0.0], [0.0])
    restore(tmp_path, model)
    assert (model.parts["enc/proj"][0], model.parts["enc"]["proj"][0]) == (1, 2)
    save(tmp_path, build([1.0], None), step=2)  # Alone, it keeps the name that it always had.
    assert list(saved_arrays(tmp_path)) == ["model/parts/enc/proj"]


def test_adapters_are_not_restored_under_another_alpha(tmp_path):
    def adapted(**options):
        model = nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)))
        fp8.add_lora(model, 2, rngs=nnx.Rngs(1), **options)
        return model

    save(tmp_path, adapted(alpha=32), step=3)
    assert restore(tmp_path, adapted(alpha=32)).step == 3
    with pytest.raises(fp8.UserError, match=r"layers\.0.* 32 there and 2 here.*alpha=32"):
        restore(tmp_path, adapted())
