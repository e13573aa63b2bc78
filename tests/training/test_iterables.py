"""Training on batches that do not come from Grain, and resuming on them."""

import itertools
import shutil

import jax
import numpy as np
import pytest
from toy_training import Line, batch_at, compile_quickly, dataset, fit, records

import nnx_fp8 as fp8
from nnx_fp8.training import streams


def stream(start=0):
    return map(batch_at, itertools.count(start))


def one_buffer():
    buffer = batch_at(0)
    for batch in stream():
        for name in buffer:
            buffer[name][...] = batch[name]
        yield buffer


class WithState:
    index = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.index += 1
        return batch_at(self.index - 1)

    def get_state(self):
        return self.index

    def set_state(self, state):
        self.index = state


def losses(lines):
    return [line["loss"] for line in lines]


@pytest.fixture(scope="module")
def whole():
    compile_quickly()
    return losses(fit(Line()).history)


@pytest.fixture(scope="module")
def paused(tmp_path_factory):
    compile_quickly()
    run = tmp_path_factory.mktemp("paused")
    fit(Line(), run, data=stream(), stop_at=3)
    return run


@pytest.fixture
def run(paused, tmp_path):
    return shutil.copytree(paused, tmp_path / "run")


@pytest.mark.parametrize(
    "make", [lambda: [batch_at(i) for i in range(6)], one_buffer, lambda: stream]
)
def test_a_resume_reads_no_row_twice_and_leaves_none_out(run, whole, make, capsys):
    fit(Line(), run, data=make())
    assert losses(records(run)) == whole
    assert not capsys.readouterr().err


def test_an_iterator_with_a_state_is_not_read_again(tmp_path, whole, capsys):
    fit(Line(), tmp_path, data=WithState(), stop_at=2)
    with pytest.raises(fp8.UserError, match="has read from data that stores its position"):
        fit(Line(), tmp_path, data=stream())
    fit(Line(), tmp_path, data=WithState())
    assert losses(records(tmp_path)) == whole and "Reading past" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (stream(3), "its batch 1 is not the one"),
        (map(batch_at, [0, 2, 1, 3, 4, 5]), "its batch 3 is not the one"),
        (map(batch_at, [0, 1]), "it ends after 2 batches"),
        (dataset(), "has read from a plain iterable"),
    ],
)
def test_other_batches_than_the_run_had_are_refused(run, data, named):
    with pytest.raises(fp8.UserError, match=named):
        fit(Line(), run, data=data)
    assert len(records(run)) == 3


def test_a_function_that_ignores_the_count_is_reported(run, capsys):
    fit(Line(), run, data=lambda read: stream())
    assert "very first batch, after 3 were read" in capsys.readouterr().err


def test_a_generator_stays_open_at_the_next_batch():
    data = (batch for batch in stream())
    fit(Line(), data=data, steps=2)
    np.testing.assert_array_equal(next(data)["x"], batch_at(2)["x"])


def test_a_batch_outlives_its_buffer_and_may_hold_a_key():
    batches = streams.Stream(batch | {"key": jax.random.key(0)} for batch in one_buffer())
    first, _ = next(batches), next(batches)
    np.testing.assert_array_equal(first["x"], batch_at(0)["x"])
