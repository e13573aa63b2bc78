"""The frozen weights that a LoRA run's checkpoints share."""

import shutil

import numpy as np
import pytest
from flax import nnx

import nnx_fp8 as fp8
from nnx_fp8 import training
from nnx_fp8.training.checkpoint import saving, storage


def adapted(seed):
    model = nnx.Linear(4, 4, rngs=nnx.Rngs(seed))
    fp8.add_lora(model, 1, rngs=nnx.Rngs(0))
    return model


def save(run, model, step, bases):
    saving.start_save(folder := storage.folder_of(run, step), {"model": model}, step, {}, bases)()
    return folder


def kernel_in(path):
    training.restore(path, model := adapted(9))
    return model.kernel[...]


@pytest.mark.parametrize("lost", [".", "arrays/model"])
def test_a_base_that_is_lost_in_mid_run_is_written_again(tmp_path, lost):
    model, bases = adapted(0), set()
    shutil.rmtree(storage.base_of(save(tmp_path, model, 1, bases)) / lost)
    save(tmp_path, model, 2, bases)
    for step in (1, 2):
        np.testing.assert_array_equal(kernel_in(f"{tmp_path}@{step}"), model.kernel[...])


def test_a_step_opens_with_its_own_base_alone(tmp_path, monkeypatch):
    ours, other = (save(tmp_path / str(seed), adapted(seed), 1, set()) for seed in range(2))
    (tmp_path / "link").symlink_to(ours)
    monkeypatch.chdir(ours)
    for path in (".", tmp_path / "link", "arrays/.."):
        np.testing.assert_array_equal(kernel_in(path), adapted(0).kernel[...])
    shutil.rmtree(base := storage.base_of(ours))
    storage.base_of(other).rename(base)
    with pytest.raises(fp8.UserError, match="the weights are those of base-"):
        kernel_in(ours)
