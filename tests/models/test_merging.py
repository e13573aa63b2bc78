"""A small adapter survives its merge, or the merge is refused."""

import numpy as np
import pytest
from flax import nnx
from oracle import assert_same, normal
from zoo import LLAMA, random_model, replace, weights_of

import nnx_fp8 as fp8
from nnx_fp8 import models, training
from nnx_fp8.conversion.lora import adapters_in
from nnx_fp8.models.weights import blank_model, get_weights, set_weights

CONFIG = replace(LLAMA, layers=1, param_dtype="bfloat16")
NAME = "transformer.blocks.0.mlp.up.kernel"


def adapted(share, config=CONFIG, compressed=False):
    """A model whose adapters are about this share of their kernels."""
    model = random_model(config)
    if compressed:
        fp8.compress(model, "current")
    fp8.add_lora(model, 2, rngs=nnx.Rngs(0))
    for adapter in adapters_in(model).values():
        adapter.lora_b[...] = share / 2 * normal(0, *adapter.lora_b.shape)
    return model


def test_an_export_that_would_round_adapters_away_is_refused_and_writes_nothing(tmp_path):
    model = adapted(0.01)
    with pytest.raises(fp8.UserError, match=r"bfloat16, the adapters would be off by 1\d%"):
        models.export(model, tmp_path / "narrow", format="bfloat16")
    assert not list(tmp_path.iterdir())
    exported = models.export(model, tmp_path / "wide")
    np.testing.assert_array_equal(exported.weights(NAME), weights_of(model)[NAME])


def test_and_so_is_one_in_the_fp8_format_that_the_base_came_in(tmp_path):
    models.export(random_model(CONFIG), tmp_path / "base", format="fp8")
    model = models.GPT.from_pretrained(tmp_path / "base", recipe=None)
    fp8.add_lora(model, 2, rngs=nnx.Rngs(0))
    model.transformer.blocks[0].mlp.up.adapter.lora_b[...] += 0.002
    with pytest.raises(fp8.UserError, match="rounded to FP8, the adapters"):
        models.export(model, tmp_path / "tuned", format="fp8")


@pytest.mark.parametrize(
    ("share", "dtype"), [(0.1, "bfloat16"), (0, "bfloat16"), (0.01, "float32")]
)
def test_but_not_one_that_keeps_them_or_would_round_the_kernels_anyway(share, dtype, tmp_path):
    model = adapted(share, replace(CONFIG, param_dtype=dtype))
    exported = models.export(model, tmp_path, format="bfloat16")
    assert_same(exported.weights(NAME), weights_of(model)[NAME], db=50)


@pytest.mark.parametrize("compressed", [False, True])
def test_nor_are_they_loaded_into_kernels_that_would_lose_them(compressed):
    wide = replace(CONFIG, param_dtype="float32")
    config = wide if compressed else CONFIG
    weights, narrow = get_weights(adapted(0.01, config, compressed)), blank_model(config, None)
    if compressed:
        fp8.compress(narrow, "current")
    with pytest.raises(fp8.UserError, match="use float32 parameters"):
        set_weights(narrow, weights)
    set_weights(model := blank_model(wide, None), weights)
    np.testing.assert_array_equal(weights_of(model)[NAME], weights(NAME))


def test_a_merged_model_is_saved_and_loaded_with_its_float32_kernels(tmp_path):
    model = adapted(0.001)
    expected = weights_of(model)[NAME]
    fp8.merge_lora(model)
    training.save(tmp_path, model)
    assert_same(weights_of(models.load_run(tmp_path))[NAME], expected, db=130)
