"""The example of DPO with tunix."""

import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from chat_models import write_tokenizer
from zoo import LLAMA, logits_of, random_model, replace

from nnx_fp8.models import GPT, export, open_source

pytestmark = [pytest.mark.release, pytest.mark.filterwarnings("ignore")]  # tunix's own


def test_the_tuned_model_prefers_the_chosen_answers(tmp_path):
    pytest.importorskip("tunix")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/dpo.py"))
    export(random_model(replace(LLAMA, vocab_size=260, layers=1, context=128)), tmp_path / "base")
    tokenizer = open_source(write_tokenizer(tmp_path / "base")).tokenizer
    example["main"](str(tmp_path / "base"), str(tmp_path / "tuned"))
    base, tuned = (GPT.from_pretrained(tmp_path / name, recipe=None) for name in ("base", "tuned"))

    def gain(question, answer):
        prompt = tokenizer.bare_ids(f"<s><start>user\n\n{question}<end><start>assistant\n\n")
        ids = np.array([*prompt, *tokenizer.bare_ids(answer + "<end>")])
        after, before = (jax.nn.log_softmax(logits_of(m, ids[None])[0]) for m in (tuned, base))
        return (after - before)[np.arange(len(prompt), len(ids)) - 1, ids[len(prompt) :]].sum()

    for question, chosen, rejected in example["PAIRS"]:
        assert gain(question, chosen) > 1 and gain(question, rejected) < -1

    padded = example["ForTunix"](base)(np.array([[0, 0, 5, 6]]), np.array([[0, 0, 0, 1]]))[0]
    np.testing.assert_allclose(padded[:, 2:], base(np.array([[5, 6]])), atol=1e-5)
