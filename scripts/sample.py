"""Continues a prompt with a trained or pretrained GPT."""

import sys
from collections.abc import Sequence
from typing import Annotated, Literal

import tyro

from nnx_fp8 import terminal
from nnx_fp8.errors import UserError
from nnx_fp8.models.config import GPTConfig
from nnx_fp8.scripts import arguments


def sample(
    model: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="MODEL")],
    prompt: str = "",
    tokens: int = 200,
    temperature: float = 0.8,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    recipe: str | None = None,
    dtype: Literal["float32", "bfloat16"] | None = None,
) -> None:
    """Continues a prompt, printing the text as it is generated.

    Args:
        model: A run (FOLDER, FOLDER@best or FOLDER@1200), or a Hugging Face name or folder.
        prompt: The text to continue. Of one longer than the context, the model sees the end.
        tokens: The most tokens to generate. An end-of-text token stops sooner.
        temperature: Divides the logits. 0 always takes the likeliest token.
        top_k: Sample among this many likeliest tokens only.
        top_p: Sample among the fewest likeliest tokens whose probabilities reach this.
        seed: The same seed gives the same text.
        recipe: An FP8 recipe, or none. By default the run's own, and none for Hugging Face models.
        dtype: The dtype of activations. By default the run's own, or else float32.
    """
    from nnx_fp8.data import load_tokenizer
    from nnx_fp8.models import open_source, stream_text
    from nnx_fp8.models.loading import NO_TOKENIZER

    source = open_source(model)
    if not isinstance(source.config, GPTConfig):
        raise UserError(f"{model} classifies images. Only a GPT can continue a prompt.")
    if source.has_tokenizer:
        tokenizer = source.tokenizer
    else:
        terminal.show(f"{model} reads and writes ids as numbers. {NO_TOKENIZER}", sys.stderr)
        tokenizer = load_tokenizer({"kind": "ids", "vocab_size": source.config.vocab_size})
    length, context = len(tokenizer.encode(prompt)), source.config.context
    if length > context:
        print(
            f"The prompt has {length:,} tokens, and the model sees only the last {context:,}.",
            file=sys.stderr,
        )
    gpt = source.load("saved" if recipe is None else recipe, dtype=dtype)
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    pieces = stream_text(gpt, tokenizer, prompt, tokens, **sampling)
    print(terminal.printable(prompt), end="", flush=True)
    for piece in pieces:
        print(terminal.printable(piece), end="", flush=True)
    print()


def main(argv: Sequence[str] | None = None) -> None:
    with arguments.exit_on_signal():
        arguments.run(sample, argv)


if __name__ == "__main__":
    main()
