"""What --chat-template and --add-tokens do to a tokenizer, and to the tables that LoRA freezes."""

from pathlib import Path
from typing import Any

import numpy as np

from nnx_fp8.data import Tokenizer, load_tokenizer
from nnx_fp8.data.chat.template import ChatTemplate
from nnx_fp8.data.options import TextOptions
from nnx_fp8.data.text.huggingface import HuggingFaceTokenizer
from nnx_fp8.errors import UserError
from nnx_fp8.models.hf.tokenizing import closing_id
from nnx_fp8.models.io.sources import Source
from nnx_fp8.processes import say

# Pre-training pushes the rows of all tokens that it never sees the same way, so they end up alike.
# SmolLM2-135M-Instruct's closing token, which it has learned, is still at 0.991 to another.
_TWINS_COSINE = 0.999


def extended(tokenizer: Any, options: TextOptions) -> Any:
    """A tokenizer, or its name, with the options' tokens and template."""
    if not (options.add_tokens or options.chat_template):
        return tokenizer
    own = None if tokenizer == "char" else load_tokenizer(tokenizer)
    if not isinstance(own, HuggingFaceTokenizer):
        raise UserError(
            "--add-tokens and --chat-template need a Hugging Face tokenizer. Name one with "
            "--tokenizer, or start from a model that has one."
        )
    own = own.with_tokens(options.add_tokens)
    if not options.chat_template:
        return own
    own = own.with_template(Path(options.chat_template).expanduser())
    closing = ChatTemplate(own).end_of_turn()
    if closing_id(own) is None:
        raise UserError(
            f"--chat-template {options.chat_template} ends an answer with {closing!r}, which has "
            "no token of its own, so no server could stop there. Name it in --add-tokens, or end "
            "answers with {{ eos_token }}."
        )
    return own


def tables_to_train(source: Source, tokenizer: Tokenizer, task: Any | None) -> list[str]:
    """The tables with rows that the source never learned, and that adapters cannot reach.

    `task` has the chats, if there are any. A dry run's are not read, and nor are its weights.
    """
    if tokenizer.vocab_size > source.tokenizer.vocab_size:
        say("The embedding and the head train whole, for the added tokens.")
        return ["tokens", "head"]
    closing = closing_id(tokenizer) if task else None
    if task is None or closing is None or closing >= source.config.vocab_size:
        return []
    is_read = hasattr(task, "tokenizer")
    if is_read:  # A prompt and a completion that are strings take no template.
        batch = task.batches(16, seed=0)[0]
        if closing not in batch["targets"][batch["mask"] > 0]:
            return []
    if closing in source.tokenizer.stop_ids and not (is_read and _has_a_twin(source, closing)):
        return []
    say(
        f"{source.name} has not learned {tokenizer.decode([closing])!r}, which ends an answer, so "
        "its head trains whole."
    )
    return ["head"]


def _has_a_twin(source: Source, token: int) -> bool:
    """Whether the head cannot tell this token from another."""
    name = "tokens.embedding" if source.config.tie_head else "head.embedding"
    head = np.asarray(source.weights()(name))
    norms = np.sqrt(np.einsum("ij,ij->i", head, head))
    alike = head @ head[token] >= _TWINS_COSINE * norms * norms[token]
    return not norms[token] or (alike & (norms > 0)).sum() > 1
