"""Runs DPO on a model in FP8, with the trainer of tunix (pip install google-tunix).

It shows that a converted model with LoRA adapters trains in another library's loop.

    python examples/dpo.py MODEL OUT

MODEL is a chat model's name or folder. OUT gets its adapters, for PEFT or `nnx-fp8 sample`.
"""

import sys

import jax
import numpy as np
import optax
from flax import nnx
from tunix.sft.dpo import dpo_trainer

import nnx_fp8 as fp8
from nnx_fp8.data.chat.template import ChatTemplate
from nnx_fp8.models import GPT, export, open_source

# A question, the answer to prefer, and the one to avoid.
PAIRS = [
    ("Say hello.", "Ahoy, matey!", "Hello there."),
    ("Is it far?", "Aye, a league.", "Yes, it is far."),
]


class ForTunix(nnx.Module):
    """Wraps a GPT in the call that tunix expects: ids and positions in, `(logits, cache)` out."""

    def __init__(self, gpt: GPT):
        self.gpt = gpt

    def __call__(self, ids: jax.Array, positions: jax.Array, **unused: object) -> tuple:
        # Positions start from 0 after the padding, so no token sees it, and no mask is needed.
        return self.gpt(ids, positions), None


def batch_of(pairs: list[tuple[str, str, str]], tokenizer) -> dpo_trainer.TrainingInput:
    """Tokenizes `(question, preferred, avoided)` texts into one batch of ids and masks for tunix.

    Prompts are padded on the left, and answers on the right.
    """
    template = ChatTemplate(tokenizer)
    rows = []
    for question, *answers in pairs:
        prompt = template.render([{"role": "user", "content": question}], True)
        texts = [prompt, *(answer + template.end_of_turn() for answer in answers)]
        rows.append([tokenizer.bare_ids(text) for text in texts])
    length, fields = max(len(ids) for row in rows for ids in row), {}
    for name, column in zip(("prompt", "chosen", "rejected"), zip(*rows, strict=True), strict=True):
        sides = [(length - len(ids), 0)[:: 1 if name == "prompt" else -1] for ids in column]
        padded = np.array([np.pad(*x, constant_values=-1) for x in zip(column, sides, strict=True)])
        fields |= {f"{name}_ids": padded.clip(0), f"{name}_mask": (padded >= 0).astype(np.int32)}
    return dpo_trainer.TrainingInput(**fields)


def main(name: str, out: str, steps: int = 10) -> None:
    """Trains LoRA adapters for the model `name` on `PAIRS`, and exports them to `out`."""
    source = open_source(name)
    model = source.load(None)
    fp8.convert(model, "rowwise")  # This recipe has no state, so tunix's own gradient will do.
    reference = nnx.clone(model)
    fp8.add_lora(model, 8, rngs=nnx.Rngs(0))

    config = dpo_trainer.DPOTrainingConfig(max_steps=steps, eval_every_n_steps=steps, beta=0.1)
    trainer = dpo_trainer.DPOTrainer(ForTunix(model), ForTunix(reference), optax.adam(1e-3), config)
    trainer.train([batch_of(PAIRS, source.tokenizer)] * steps)
    print(export(model, out, format="peft", tokenizer=source.tokenizer))


if __name__ == "__main__":
    main(*sys.argv[1:3])
