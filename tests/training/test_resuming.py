"""What a resumed run must find as it was: its place in the data, and its settings."""

import json

import grain
import numpy as np
import optax
import pytest
from flax import nnx
from toy_training import Line, Net, fit, records, rewrite_metadata, saved_arrays

import nnx_fp8 as fp8
from nnx_fp8.training import read_metadata
from nnx_fp8.training.checkpoint import positions


def packed():
    """Its state has tuples, and it compares them with one of its own."""
    lengths = np.random.default_rng(0).integers(1, 5, (200, 2))
    documents = [
        {"x": np.arange(x, dtype=np.float32) + index, "y": np.ones(y, np.float32)}
        for index, (x, y) in enumerate(lengths)
    ]
    source = grain.MapDataset.source(documents).to_iter_dataset(grain.ReadOptions(0, 0))
    return grain.experimental.ConcatThenSplitIterDataset(source, length_struct={"x": 4, "y": 4})


def without_tags(metadata):
    state = metadata["training"]
    state["data"] = json.loads(json.dumps(positions.decode(state["data"])))
    del state["data_version"]


@pytest.mark.parametrize("stored_as_plain_json", [False, True])
def test_packed_documents_resume_on_the_same_batches(tmp_path, stored_as_plain_json):
    whole = [record["loss"] for record in fit(Line(), data=packed(), steps=8).history]
    for stop in range(1, 5):
        fit(Line(), tmp_path, data=packed(), steps=8, stop_at=stop)
        if stored_as_plain_json:
            rewrite_metadata(tmp_path, without_tags)
    fit(Line(), tmp_path, data=packed(), steps=8)
    assert [record["loss"] for record in records(tmp_path)] == whole


def test_an_iterators_state_keeps_its_types():
    state = {
        "nested": [(1, (2.5, None)), {3: b"\xff", (4, 5): True}, {"$type": "tuple"}],
        "numpy": [np.int64(5 * 10**9), np.arange(4, dtype=np.uint8).reshape(2, 2)],
    }
    assert repr(positions.decode(json.loads(json.dumps(positions.encode(state))))) == repr(state)
    with pytest.raises(fp8.UserError, match="holds a set"):
        positions.encode({"seen": {1}})


def test_a_state_stored_as_plain_json_gets_its_types_from_a_new_iterator():
    assert positions.decode_untagged({"0": [1, 2]}, {0: (0, 0)}) == {0: (1, 2)}
    assert positions.decode_untagged({"utf8": "{}"}, b"") == b"{}"


def test_a_recipe_field_that_a_stored_run_lacks_had_its_default(tmp_path):
    fit(Net(), tmp_path, steps=1)
    rewrite_metadata(tmp_path, lambda metadata: metadata["training"]["settings"].pop("margin"))
    with pytest.raises(fp8.UserError, match="margin: was 0, is now 1") as refusal:
        fit(Net(fp8.DelayedScaling(margin=1)), tmp_path, steps=1)
    assert "--" not in str(refusal.value).replace(str(tmp_path), "")
    assert fit(Net(), tmp_path, steps=1).step == 1


def test_another_choice_of_layers_in_fp8_is_refused(tmp_path):
    def build(first, second):
        model = Net(first)
        model.spare = Net(second).hidden
        return model

    fit(build("current", None), tmp_path, steps=1)
    with pytest.raises(fp8.UserError, match="layers in FP8: was"):
        fit(build(None, "current"), tmp_path, steps=1)


def test_a_setting_of_nan_equals_itself(tmp_path):
    for steps in (1, 2):
        fit(Line(), tmp_path, steps=steps, settings={"fill": float("nan")})
    assert read_metadata(tmp_path)["step"] == 2


def rates_of(run, rate, steps, halve_at=None):
    """Trains with an injected rate, which a callback may halve. Returns the logged ones."""
    model = Line()
    chain = optax.chain(optax.clip(9), optax.inject_hyperparams(optax.sgd)(rate))
    optimizer = nnx.Optimizer(model, chain, wrt=nnx.Param)

    def halve(record):
        if record["step"] == halve_at:
            optimizer.opt_state[1].hyperparams["learning_rate"][...] /= 2

    history = fit(model, run, chain=optimizer, steps=steps, callback=halve).history
    return [record["learning_rate"] for record in history]


def test_a_resume_takes_a_newly_injected_rate_and_keeps_one_that_a_callback_set(tmp_path, capsys):
    assert rates_of(tmp_path, 0.25, 2, halve_at=1) == [0.25, 0.125]
    assert rates_of(tmp_path, 0.25, 3) == [0.125]
    assert rates_of(tmp_path, 0.0, 4) == [0.0]
    assert "learning_rate was 0.125, and is now 0.0" in capsys.readouterr().out
    np.testing.assert_array_equal(*(saved_arrays(tmp_path, n)["model/weight"] for n in (3, 4)))
    assert rates_of(tmp_path, 0.25, 5) == [0.25]


def test_a_run_that_did_not_store_its_injected_rate_refuses_another_once(tmp_path):
    rates_of(tmp_path, 0.25, 1)
    rewrite_metadata(tmp_path, lambda metadata: metadata["training"].pop("hyperparameters"))
    with pytest.raises(
        fp8.UserError, match=r"learning_rate is 0\.5, and the checkpoint's is 0\.25"
    ):
        rates_of(tmp_path, 0.5, 2)
    assert rates_of(tmp_path, 0.25, 2) + rates_of(tmp_path, 0.5, 3) == [0.25, 0.5]


def test_an_injected_schedule_goes_on_where_it_was(tmp_path):
    rates_of(tmp_path, lambda count: 0.25**count, 2)
    rewrite_metadata(tmp_path, lambda metadata: metadata["training"].pop("hyperparameters"))
    assert rates_of(tmp_path, lambda count: 0.25**count, 3) == [0.0625]
