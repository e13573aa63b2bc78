"""Real models against the outputs of transformers, kept in tests/reference/transformers.npz."""

from pathlib import Path

import numpy as np
import pytest
from flax import nnx
from zoo import logits_of

from nnx_fp8.models import GPT, ViT, generate, open_source

pytestmark = pytest.mark.download


@pytest.fixture(scope="module")
def reference():
    with np.load(Path(__file__).parents[1] / "reference" / "transformers.npz") as arrays:
        return dict(arrays)


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("gpt2", "openai-community/gpt2"),
        ("distilgpt2", "distilbert/distilgpt2"),
        ("smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ],
)
def test_language_models(reference, key, name):
    ids = open_source(name).tokenizer.encode(str(reference["text"]))
    np.testing.assert_array_equal(ids, reference[f"{key}_ids"])

    model = GPT.from_pretrained(name, recipe=None)
    batch = {"inputs": ids[None, :-1], "targets": ids[None, 1:]}
    logits, loss = nnx.jit(lambda model: (model(ids[None]), model.loss(batch)))(model)
    np.testing.assert_allclose(logits[0, -1], reference[f"{key}_last_logits"], rtol=0, atol=2e-3)
    assert loss == pytest.approx(reference[f"{key}_loss"], abs=1e-4)
    greedy = generate(model, ids, 12, temperature=0)
    np.testing.assert_array_equal(greedy, reference[f"{key}_greedy"])


def test_vit(reference):
    name = "google/vit-base-patch16-224"
    _, mean, std, *_ = open_source(name).images
    image = ((reference["vit_pixels"] / 255 - mean) / std).astype(np.float32)
    logits = logits_of(ViT.from_pretrained(name, recipe=None), image[None])
    np.testing.assert_allclose(logits[0], reference["vit_logits"], rtol=0, atol=2e-3)
