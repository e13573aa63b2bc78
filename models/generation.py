"""Sampling from a GPT, one token at a time, with a key-value cache."""

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from nnx_fp8.errors import UserError
from nnx_fp8.models.gpt import GPT
from nnx_fp8.models.transformer import Caches

if TYPE_CHECKING:
    from nnx_fp8.data import Tokenizer

# Cache sizes are multiples of this, so that requests of similar length share a compiled step.
_CAPACITY_MULTIPLE = 128


def generate(
    model: GPT,
    prompt_ids: Sequence[int] | np.ndarray | jax.Array,
    max_new_tokens: int,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    vocab_size: int | None = None,
    stop_id: int | None = None,
) -> np.ndarray:
    """Continues one prompt, and returns the new ids alone. Dropout is off in any mode.

    Of a prompt longer than the context, the model sees the end. Whenever the context fills up,
    it starts again from the newer half.

    Args:
        temperature: Divides the logits. 0 always takes the likeliest token.
        top_k: Sample among this many likeliest tokens only.
        top_p: Then among the fewest likeliest tokens whose probabilities reach this.
        vocab_size: Sample only ids below this, for a model with more ids than its tokenizer.
        stop_id: End when this id is drawn. It is not returned.
    """
    ids = stream_ids(
        model,
        prompt_ids,
        max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        vocab_size=vocab_size,
        stop_id=stop_id,
    )
    return np.fromiter(ids, np.int32)


def stream_text(
    model: GPT, tokenizer: "Tokenizer", prompt: str, max_new_tokens: int, **sampling: Any
) -> Iterator[str]:
    """Yields a continuation piece by piece, up to the tokenizer's end-of-text token.

    `sampling` is `generate`'s `temperature`, `top_k`, `top_p` and `seed`. An empty prompt stands
    for the end-of-text token or, where the tokenizer has none, for a line break.
    """
    ids = tokenizer.encode(prompt).tolist() if prompt else _opening(tokenizer)
    sampling = {"vocab_size": tokenizer.vocab_size, "stop_id": tokenizer.eos_id} | sampling
    return _pieces(tokenizer, ids, stream_ids(model, ids, max_new_tokens, **sampling))


def stream_ids(
    model: GPT,
    prompt_ids: Sequence[int] | np.ndarray | jax.Array,
    max_new_tokens: int,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    vocab_size: int | None = None,
    stop_id: int | None = None,
) -> Iterator[int]:
    """`generate`, yielding each id as it is drawn. The arguments are checked at once."""
    ids = _checked_prompt(prompt_ids, model.config.vocab_size)
    _check_sampling(max_new_tokens, temperature, top_k, top_p)

    def draws() -> Iterator[int]:
        total = len(ids) + max_new_tokens
        capacity = min(total + -total % _CAPACITY_MULTIPLE, model.config.context)
        caches = model.transformer.empty_caches(1, capacity)
        arrays, structure = jax.tree.flatten(model)  # Once: it can take longer than a token.
        unread, start, key = ids[-capacity:], 0, jax.random.key(seed)
        for _ in range(max_new_tokens):
            if start + len(unread) > capacity:
                # Sliding by one would cost a whole pass per token, since every position shifts.
                unread, start = ids[-max(capacity // 2, 1) :], 0
            logits, caches = _decode(structure, arrays, np.array([unread], np.int32), caches, start)
            token, key = _draw(logits, key, temperature, top_k, top_p, vocab_size)
            ids.append(int(token))
            if ids[-1] < 0:
                raise UserError("The model's logits are not finite, so its weights have diverged.")
            if ids[-1] == stop_id:
                return
            yield ids[-1]
            unread, start = ids[-1:], start + len(unread)

    return draws()


def filter_logits(logits: jax.Array, top_k: int | None, top_p: float | None) -> jax.Array:
    """Sets a vector's logits outside the top k, and then outside the top p, to minus infinity."""
    if top_k is None and top_p is None:
        return logits
    best, ids = jax.lax.top_k(logits, min(top_k or len(logits), len(logits)))
    if top_p is not None and top_p < 1:
        probabilities = jax.nn.softmax(best)
        best = jnp.where(jnp.cumsum(probabilities) - probabilities < top_p, best, -jnp.inf)
    return jnp.full_like(logits, -jnp.inf).at[ids].set(best)


@functools.partial(jax.jit, static_argnames="structure", donate_argnames="caches")
def _decode(structure: Any, arrays: list, ids: jax.Array, caches: Caches, start: int) -> tuple:
    return jax.tree.unflatten(structure, arrays).decode(ids, caches, start)


@functools.partial(jax.jit, static_argnames=("temperature", "top_k", "top_p", "vocab_size"))
def _draw(
    logits: jax.Array,
    key: jax.Array,
    temperature: float,
    top_k: int | None,
    top_p: float | None,
    vocab_size: int | None,
) -> tuple[jax.Array, jax.Array]:
    """The next id, or -1 if the logits are not finite, and the key for the draw after it."""
    logits = logits[0, :vocab_size]
    key, next_key = jax.random.split(key)
    if temperature == 0:
        token = logits.argmax()
    else:
        scaled = (logits - logits.max()) / temperature
        token = jax.random.categorical(key, filter_logits(scaled, top_k, top_p))
    return jnp.where(jnp.isfinite(logits).all(), token, -1), next_key


def _pieces(tokenizer: "Tokenizer", prompt: list[int], new_ids: Iterator[int]) -> Iterator[str]:
    """Decodes ids as they come. Each is decoded after its predecessors, which decide its spaces."""
    shown = prompt[-8:]
    pending: list[int] = []

    def piece() -> str:
        return tokenizer.decode(shown + pending)[len(tokenizer.decode(shown)) :]

    for token in new_ids:
        pending.append(token)
        # A character's bytes may be spread over several tokens.
        if (text := piece()) and not text.endswith("\N{REPLACEMENT CHARACTER}"):
            yield text
            shown, pending = pending, []
    if pending:
        yield piece()


def _opening(tokenizer: "Tokenizer") -> list[int]:
    if tokenizer.eos_id is not None:
        return [tokenizer.eos_id]
    try:
        return tokenizer.encode("\n").tolist() or [0]
    except UserError:  # The model has only ever seen one line.
        return [0]


def _checked_prompt(prompt_ids: Any, vocab_size: int) -> list[int]:
    ids = np.asarray(prompt_ids)
    if ids.ndim != 1 or not ids.size or not np.issubdtype(ids.dtype, np.integer):
        raise UserError(
            f"The prompt must be one sequence of at least one id, not {ids.dtype} of {ids.shape}."
        )
    if (unknown := ids[(ids < 0) | (ids >= vocab_size)]).size:
        raise UserError(
            f"The prompt holds id {unknown[0]}, but the model's ids are 0 to {vocab_size - 1}. "
            "Encode it with the model's own tokenizer."
        )
    return ids.tolist()


def _check_sampling(
    max_new_tokens: int, temperature: float, top_k: int | None, top_p: float | None
) -> None:
    if max_new_tokens < 0:
        raise UserError(f"The number of new tokens cannot be negative, but is {max_new_tokens}.")
    if not temperature >= 0:
        raise UserError(f"The temperature must be 0 or more, not {temperature}.")
    if top_k is not None and top_k < 1:
        raise UserError(f"top_k must be 1 or more, not {top_k}.")
    if top_p is not None and not 0 < top_p <= 1:
        raise UserError(f"top_p must be above 0 and at most 1, not {top_p}.")
