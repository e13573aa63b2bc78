"""Applies --chat-template and --add-tokens to a tokenizer, and finds the tables that must train.

`train_gpt.py` calls it. Adapters cannot teach a token for which the model has no useful row, so the
embedding or the head may have to train whole in a run that freezes the rest.
"""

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
    """Returns the tokenizer with the `add_tokens` and the `chat_template` of `options` applied.

    `tokenizer` may be a name. If the options have neither, it is returned as it was given.
    """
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
    """Returns which of "tokens" (the embedding) and "head" must train whole, and prints why.

    Both must if `tokenizer` has added tokens, and the head if the source has not learned the token
    that ends an answer. `task` holds the chats, or is None for plain text. In a dry run, neither
    the chats nor the weights are read.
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
    """Returns whether the head's row for `token` is zero, or nearly parallel to another token's.

    Either means that pre-training never taught the model this token.
    """
    name = "tokens.embedding" if source.config.tie_head else "head.embedding"
    head = np.asarray(source.weights()(name))
    norms = np.sqrt(np.einsum("ij,ij->i", head, head))
    alike = head @ head[token] >= _TWINS_COSINE * norms * norms[token]
    return not norms[token] or (alike & (norms > 0)).sum() > 1
