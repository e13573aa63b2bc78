"""`nnx-fp8 sample`: continues a prompt, or chats, with a trained or pretrained GPT.

The model is opened by `models.open_source`, and the text comes from `models.stream_text`.
"""

import contextlib
import itertools
import json
import sys
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from nnx_fp8.errors import UserError, printable, show
from nnx_fp8.models.config import GPTConfig
from nnx_fp8.scripts.common import arguments
from nnx_fp8.scripts.common.help_pages import Help

# Settings of transformers that sampling here lacks, each with the value that switches it off.
_NOT_APPLIED = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "num_beams": 1, "min_p": 0}


def sample(
    model: arguments.ModelName,
    prompt: str = "",
    tokens: int = 200,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    recipe: str | None = None,
    dtype: Literal["float32", "bfloat16"] | None = None,
    chat: bool = False,
    system: str | None = None,
) -> None:
    """Continues a prompt, or chats, with a language model. Prints the text as it is generated.

    Args:
        model: A run's folder (RUN, RUN@best or RUN@STEP), or a Hugging Face name or folder.
        prompt: The text to continue. If it is longer than the context, the model sees its end. If
            it is empty, the model begins a new text.
        tokens: The most tokens to generate. Any of the model's stop tokens ends it sooner.
        temperature: Divide the logits by this, so that higher is more random and 0 always takes the
            likeliest token. By default as in the model's generation_config.json, or else 0.8.
        top_k: Sample among this many likeliest tokens only. It is applied before --top-p. By
            default as in the model's generation_config.json, or else no limit.
        top_p: Sample among the fewest likeliest tokens whose probabilities add up to this. By
            default as in the model's generation_config.json, or else no limit.
        seed: The random seed: the same one gives the same text.
        recipe: The FP8 recipe to compute in, such as delayed or rowwise, or none for no FP8. By
            default a run's own, and no FP8 for a Hugging Face model.
        dtype: The dtype of activations. By default a run's own, or else float32.
        chat: Answer the prompt, or without one each line that is typed, through the model's chat
            template. Ctrl-D ends the chat.
        system: With --chat, the system message. By default, the template's own.
    """
    from nnx_fp8.data import load_tokenizer
    from nnx_fp8.data.chat.template import ChatTemplate
    from nnx_fp8.models import open_source, stream_text
    from nnx_fp8.models.io.loading import NO_TOKENIZER

    if system is not None and not chat:
        raise UserError("--system is a message of a conversation: add --chat.")
    source = open_source(model)
    if not isinstance(source.config, GPTConfig):
        raise UserError(f"{model} classifies images. Only a GPT can continue a prompt.")
    if source.has_tokenizer:
        tokenizer = source.tokenizer
    else:
        show(f"{model} reads and writes ids as numbers. {NO_TOKENIZER}", sys.stderr)
        tokenizer = load_tokenizer({"kind": "ids", "vocab_size": source.config.vocab_size})
    if chat:
        ChatTemplate(tokenizer)  # Reports a missing template before the weights are read.
    length, context = len(tokenizer.encode(prompt)), source.config.longest
    if length > context:
        print(
            f"The prompt has {length:,} tokens, and the model sees only the last {context:,}.",
            file=sys.stderr,
        )
    gpt = source.load("saved" if recipe is None else recipe, dtype=dtype)
    given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    sampling = _advised(source.origin) | {k: v for k, v in given.items() if v is not None}
    if not chat:
        _show(itertools.chain([prompt], stream_text(gpt, tokenizer, prompt, tokens, **sampling)))
        return
    messages = [] if system is None else [{"role": "system", "content": system}]
    for turn, line in enumerate([prompt] if prompt else _typed_lines()):
        messages.append({"role": "user", "content": line})
        sampling["seed"] = seed + turn
        answer = _show(stream_text(gpt, tokenizer, messages, tokens, **sampling))
        messages.append({"role": "assistant", "content": answer})


def _advised(origin: str) -> dict[str, Any]:
    """Returns the sampling arguments that the model's generation_config.json asks for.

    `origin` is the source's JSON of its Hugging Face files. The temperature is 0.8 if they give
    none. Settings that cannot be applied here are named on standard error.
    """
    said = json.loads(origin or "{}").get("generation_config.json", {})
    advice = {k: said[k] for k in ("temperature", "top_k", "top_p") if said.get(k) is not None}
    if wrong := [name for name, value in advice.items() if not isinstance(value, int | float)]:
        raise UserError(f"The {wrong[0]} in the model's generation_config.json is not a number.")
    if lacking := [name for name, off in _NOT_APPLIED.items() if said.get(name) not in (None, off)]:
        show(f"Not applied, of its generation_config.json: {', '.join(lacking)}.", sys.stderr)
    advice["top_k"] = int(advice.get("top_k", 0)) if advice.get("top_k", 0) > 0 else None
    return (
        {"temperature": 0.8}
        | advice
        | ({"temperature": 0} if said.get("do_sample") is False else {})
    )


def _typed_lines() -> Iterator[str]:
    """Yields each line of standard input that is not blank, with a prompt on a terminal."""
    if sys.stdin.isatty():
        print("Type a message, and press Enter. Ctrl-D ends the chat.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line


def _show(pieces: Iterable[str]) -> str:
    """Prints a text as it comes, and returns it whole."""
    text = ""
    for piece in pieces:
        print(printable(piece), end="", flush=True)
        text += piece
    print()
    return text


HELP = Help(
    examples="""
    # Continue a prompt
    nnx-fp8 sample runs/gpt --prompt 'The class' --tokens 100
    # Always take the likeliest token, with the run's best checkpoint
    nnx-fp8 sample runs/gpt@best --temperature 0
    """,
    common=("model", "prompt", "tokens", "temperature", "top_k", "top_p", "seed", "chat"),
)
main = arguments.command(sample, HELP)

if __name__ == "__main__":
    main()
