"""Sampling from a GPT, one token at a time, with a cache of the tokens so far.

`generate` returns ids and `stream_text` yields text. Both run the loop in `_stream`, which calls
`GPT.decode` under jit. The `sample` command is built on this module.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set, Sized
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnx_fp8.autodiff.hoisting import with_weights_cast
from nnx_fp8.data.chat.template import ChatTemplate
from nnx_fp8.errors import UserError
from nnx_fp8.models.gpt import GPT
from nnx_fp8.models.hf.tokenizing import closing_id
from nnx_fp8.models.transformer import Caches

if TYPE_CHECKING:
    from nnx_fp8.data import Tokenizer

# Prompts and caches are padded to powers of two from these on, so that few steps are compiled.
_SHORTEST_PROMPT = 16
_SMALLEST_CACHE = 128

Ids = Sequence[int] | np.ndarray | jax.Array


def generate(
    model: GPT,
    prompt_ids: Ids | Sequence[Ids],
    max_new_tokens: int,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    vocab_size: int | None = None,
    stop_id: int | Collection[int] | None = None,
    start_id: int | None = None,
) -> Any:
    """Samples a continuation of a prompt, or of several in one batch, and returns the new ids.

    It computes as after `eval()`, whatever the model's mode, so no prompt affects another. The size
    of the batch still can, by a rounding, since XLA orders its sums by shape. Prompts are padded to
    powers of two, so that few steps are compiled.

    Of a prompt that is longer than the context, the model sees the end. Whenever the context fills
    up, the model starts again from its newer half.

    The weights are cast once for all new tokens, and the casts are kept until the text ends. They
    take a byte for each weight that is multiplied in FP8, up to two for one that is multiplied in
    bfloat16, and four on a CPU. Compressed kernels get no such copy, so load the model with
    `compressed=True` where memory is short.

    Args:
        model: The language model.
        prompt_ids: One sequence of token ids, `(tokens,)`, or a list of them, of any lengths.
        max_new_tokens: The most tokens to draw for each prompt.
        temperature: Divides the logits. 0 always takes the likeliest token.
        top_k: Sample only among this many of the likeliest tokens.
        top_p: Sample only among the fewest likeliest tokens whose probabilities add up to this. It
            is applied after `top_k`.
        seed: Seeds the draws. Each prompt of a list has a random stream of its own.
        vocab_size: Sample only ids below this, for a model with more ids than its tokenizer.
        stop_id: End a continuation when this id is drawn, or one of several, such as
            `tokenizer.stop_ids`. That id is not returned.
        start_id: A prompt that begins with this id, such as `tokenizer.bos_id`, keeps it when the
            context fills up. Models that were trained with a start token go astray without it.

    Returns:
        The new ids without the prompt, as an int32 NumPy array of at most `max_new_tokens`. For a
            list of prompts, a list of such arrays.

    Raises:
        UserError: If a prompt is empty or has an id outside the vocabulary, if a sampling option is
            out of range, or if the model's logits are not finite.

    Examples:
        >>> from nnx_fp8.models import GPT, GPTConfig, generate
        >>> model = GPT(GPTConfig(layers=1, heads=2, width=16), None, rngs=nnx.Rngs(0))
        >>> new_ids = generate(model, [72, 105, 33], 4, temperature=0)
        >>> new_ids.shape, new_ids.dtype.name
        ((4,), 'int32')
    """
    is_batch = len(np.shape(prompt_ids[0])) > 0 if _has_items(prompt_ids) else False
    prompts: Any = list(prompt_ids) if is_batch else [prompt_ids]
    sampling = _Sampling(temperature, top_k, top_p, vocab_size)
    rows: list[list[int]] = [[] for _ in prompts]
    for row, token in _stream(model, prompts, max_new_tokens, sampling, seed, stop_id, start_id):
        rows[row].append(token)
    results = [np.array(row, np.int32) for row in rows]
    return results if is_batch else results[0]


def stream_text(
    model: GPT,
    tokenizer: "Tokenizer",
    prompt: str | Sequence[Mapping[str, Any]],
    max_new_tokens: int,
    **sampling: Any,
) -> Iterator[str]:
    """Samples a continuation of a text, or the answer in a chat, and yields it piece by piece.

    It is `generate` with a tokenizer around it. The text ends at any of the tokenizer's stop
    tokens, and an answer also at the token with which the chat template closes it. Ids that the
    tokenizer lacks are never drawn.

    Args:
        model: The language model.
        tokenizer: The model's tokenizer, such as `open_source(name).tokenizer`.
        prompt: A text to continue, or the messages to answer, such as
            `[{"role": "user", "content": "Hi"}]`, which need a tokenizer with a chat template. An
            empty text stands for the start token, or else the end-of-text token, or else a line
            break.
        max_new_tokens: The most tokens to draw.
        **sampling: `temperature`, `top_k`, `top_p`, `seed` and `vocab_size`, as for `generate`.

    Returns:
        An iterator over pieces of the new text, without the prompt. A character whose bytes span
            several tokens is held back until it is whole.

    Examples:
        The first 128 bytes are one character each.

        >>> from nnx_fp8.data import load_tokenizer
        >>> from nnx_fp8.models import GPT, GPTConfig, stream_text
        >>> model = GPT(GPTConfig(layers=1, heads=2, width=16), None, rngs=nnx.Rngs(0))
        >>> pieces = stream_text(model, load_tokenizer("byte"), "Hi!", 4, vocab_size=128)
        >>> [len(piece) for piece in pieces]
        [1, 1, 1, 1]
    """
    if isinstance(prompt, str):
        ids = tokenizer.encode(prompt).tolist() if prompt else []
    else:
        ids, stop_ids = chat_prompt(tokenizer, prompt)
        sampling.setdefault("stop_id", stop_ids)
    return stream_from_ids(model, tokenizer, ids, max_new_tokens, **sampling)


def chat_prompt(tokenizer: Any, messages: Sequence[Any]) -> tuple[list[int], list[int]]:
    """Renders a chat as a prompt for the assistant's turn. Returns its ids, and the stop ids."""
    template = ChatTemplate(tokenizer)
    closing = closing_id(tokenizer)
    # A base model with a chat template does not list the token that ends a turn among its stops.
    stop_ids = [*tokenizer.stop_ids, *(() if closing is None else [closing])]
    return tokenizer.bare_ids(template.render(messages, True)), stop_ids


def stream_from_ids(
    model: GPT, tokenizer: "Tokenizer", ids: list[int], max_new_tokens: int, **sampling: Any
) -> Iterator[str]:
    """Yields the text that the model samples after `ids`: `stream_text` for an encoded prompt."""
    ids = ids or _opening(tokenizer)
    sampling = {"vocab_size": tokenizer.vocab_size, "stop_id": tokenizer.stop_ids, **sampling}
    seed, stop_id = sampling.pop("seed", 0), sampling.pop("stop_id")
    drawn = _stream(
        model, [ids], max_new_tokens, _Sampling(**sampling), seed, stop_id, tokenizer.bos_id
    )
    return _pieces(tokenizer, ids, (token for _, token in drawn))


class _Sampling(NamedTuple):
    """The options of `generate` that shape one draw. Being hashable, they are static in jit."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    vocab_size: int | None = None

    def check(self) -> None:
        if not self.temperature >= 0:
            raise UserError(f"The temperature must be 0 or more, not {self.temperature}.")
        if self.top_k is not None and self.top_k < 1:
            raise UserError(f"top_k must be 1 or more, not {self.top_k}.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UserError(f"top_p must be above 0 and at most 1, not {self.top_p}.")


def _stream(
    model: GPT,
    prompts: Sequence[Ids],
    count: int,
    sampling: _Sampling,
    seed: int,
    stop_id: Any,
    start_id: int | None,
) -> Iterator[tuple[int, int]]:
    """Samples up to `count` tokens for each prompt, and yields `(row, id)` as each is drawn.

    The arguments are checked by this call, and not only when the first token is asked for.
    """
    rows = [_checked_prompt(prompt, model.config.vocab_size) for prompt in prompts]
    if count < 0:
        raise UserError(f"The number of new tokens cannot be negative, but is {count}.")
    sampling.check()
    stops = set(np.ravel(list(stop_id) if isinstance(stop_id, Set) else stop_id).tolist())
    capacity = _padded(max(map(len, rows)) + count, _SMALLEST_CACHE, model.config.longest)
    # At this length LongRoPE changes the angles of all of a row's tokens, so the row is read again.
    long = model.config.rope_context + 1 if model.config.rope_kind == "longrope" else None

    def newest(ids: list[int], count: int) -> list[int]:
        """Cuts `ids` to at most `count` by dropping the oldest, but keeps a leading start token."""
        keeps_start = ids[0] == start_id and 1 < count < len(ids)
        return [ids[0], *ids[1 - count :]] if keeps_start else ids[-count:]

    def draws() -> Iterator[tuple[int, int]]:
        caches = model.transformer.empty_caches(len(rows), capacity)
        # The model is flattened only once, since that can take longer than decoding a token.
        arrays, structure = jax.tree.flatten(model)
        key = jax.random.key(seed)
        keys = jnp.stack([key, *(jax.random.fold_in(key, i + 1) for i in range(1, len(rows)))])
        seen, running = [newest(row, capacity) for row in rows], set(range(len(rows)))
        decode_token = None
        for step in range(count):
            reads_prompt = step == 0 or max(map(len, seen)) > capacity
            reads_prompt |= any(len(seen[row]) == long for row in running)
            if reads_prompt:
                # A row that overflows the cache keeps its newer half. Sliding by one token would
                # cost a whole pass for every token, since every position shifts.
                seen = [s if len(s) <= capacity else newest(s, max(capacity // 2, 1)) for s in seen]
                width = _padded(max(map(len, seen)), _SHORTEST_PROMPT, capacity)
                # No token sees the padding after it, and later ones overwrite it in the cache.
                ids = [np.pad(s, (0, width - len(s)), "edge") for s in seen]
                starts, lasts = [0] * len(seen), [len(s) - 1 for s in seen]
            else:
                ids = [np.array(s[-1:]) for s in seen]
                starts, lasts = [len(s) - 1 for s in seen], [0] * len(seen)
            inputs = [np.array(values, np.int32) for values in (ids, starts, lasts)]
            if reads_prompt:
                logits, caches = _decode_prompt(structure, arrays, caches, *inputs)
            else:
                decode_token = decode_token or _cast_weights(structure, arrays, caches, *inputs)
                logits, caches = _run(decode_token, arrays, caches, *inputs)
            tokens, keys = _draw(logits, keys, sampling)
            for row, token in enumerate(tokens.tolist()):
                if row in running and token < 0:
                    raise UserError(
                        "The model's logits are not finite, so its weights have diverged."
                    )
                if token in stops:
                    running.discard(row)
                if row in running:
                    seen[row].append(token)
                    yield row, token
            if not running:
                return

    return draws()


def _padded(size: int, least: int, most: int) -> int:
    """Rounds `size` up to a power of two, and clips the result to between `least` and `most`."""
    return min(max(1 << (size - 1).bit_length(), least), most)


def _has_items(prompt: Any) -> bool:
    """Whether `prompt` is a sequence or an array with at least one item along its first axis."""
    return getattr(prompt, "ndim", 1) > 0 and isinstance(prompt, Sized) and len(prompt) > 0


def filter_logits(logits: jax.Array, top_k: int | None, top_p: float | None) -> jax.Array:
    """Sets a vector's logits outside the top k, and then outside the top p, to minus infinity."""
    if top_k is None and top_p is None:
        return logits
    best, ids = jax.lax.top_k(logits, min(top_k or len(logits), len(logits)))
    if top_p is not None and top_p < 1:
        probabilities = jax.nn.softmax(best)
        best = jnp.where(jnp.cumsum(probabilities) - probabilities < top_p, best, -jnp.inf)
    return jnp.full_like(logits, -jnp.inf).at[ids].set(best)


def _decode(structure: Any, arrays: list, caches: Caches, ids: jax.Array, *places: Any) -> tuple:
    """Calls `GPT.decode` on a model that is given as its pytree structure and its flat arrays.

    `places` are the `start` and `last` of that method.
    """
    return jax.tree.unflatten(structure, arrays).decode(ids, caches, *places)


_decode_prompt = jax.jit(_decode, static_argnames="structure", donate_argnames="caches")


@functools.partial(jax.jit, static_argnames="structure")
def _cast_weights(structure: Any, arrays: list, *inputs: Any) -> Callable:
    """Casts the model's weights once, and returns a `_decode` that reuses those casts.

    Casting them at every step would cost more than one token's matmuls do.
    """
    return with_weights_cast(functools.partial(_decode, structure), arrays, *inputs)


@functools.partial(jax.jit, donate_argnames="caches")
def _run(decode: Callable, arrays: list, caches: Caches, *inputs: Any) -> tuple:
    """Calls the function that `_cast_weights` returned, under jit and with the caches donated."""
    return decode(arrays, caches, *inputs)


@functools.partial(jax.jit, static_argnames="sampling")
def _draw(logits: jax.Array, keys: jax.Array, sampling: _Sampling) -> tuple[jax.Array, jax.Array]:
    """Draws each row's next id from `logits`, `(batch, vocab)`. Returns the ids and the next keys.

    A row whose logits are not finite gets the id -1.
    """

    def one(logits: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        key, next_key = jax.random.split(key)
        if sampling.temperature == 0:
            token = logits.argmax()
        else:
            scaled = (logits - logits.max()) / sampling.temperature
            token = jax.random.categorical(key, filter_logits(scaled, *sampling[1:3]))
        return jnp.where(jnp.isfinite(logits).all(), token, -1), next_key

    return jax.vmap(one)(logits[:, : sampling.vocab_size], keys)


def _pieces(tokenizer: "Tokenizer", prompt: list[int], new_ids: Iterator[int]) -> Iterator[str]:
    """Decodes `new_ids` as they arrive, and yields their text in pieces of whole characters.

    An id is decoded together with the ids before it, since those decide the spaces around it.
    """
    # The whole prompt is the first context, since a tail of it might begin inside a character.
    shown = prompt
    pending: list[int] = []

    def piece() -> str:
        return tokenizer.decode(shown + pending)[len(tokenizer.decode(shown)) :]

    for token in new_ids:
        pending.append(token)
        # A character's bytes may be spread over several tokens.
        if (text := piece()) and not text.endswith("\N{REPLACEMENT CHARACTER}"):
            yield text
            shown, pending = pending, []
    # Leftover ids end inside a character. They are decoded alone, since the broken character
    # would spoil the bytes before them too.
    if pending:
        yield tokenizer.decode(pending)


def _opening(tokenizer: "Tokenizer") -> list[int]:
    """The ids that stand for an empty prompt: the start or end-of-text token, or a line break."""
    known = [i for i in (tokenizer.bos_id, tokenizer.eos_id) if i is not None]
    if known:
        return list(tokenizer.opening) or known[:1]
    try:
        return tokenizer.encode("\n").tolist() or [0]
    except UserError:  # A character tokenizer whose text had no line break.
        return [0]


def _checked_prompt(prompt_ids: Any, vocab_size: int) -> list[int]:
    """Returns a prompt as a list, or raises unless it is one or more ids of the vocabulary."""
    ids = np.asarray(prompt_ids)
    if ids.ndim != 1 or not ids.size or not np.issubdtype(ids.dtype, np.integer):
        raise UserError(
            f"A prompt must be one sequence of at least one id, not {ids.dtype} of {ids.shape}."
        )
    if (unknown := ids[(ids < 0) | (ids >= vocab_size)]).size:
        raise UserError(
            f"The prompt holds id {unknown[0]}, but the model's ids are 0 to {vocab_size - 1}. "
            "Encode it with the model's own tokenizer."
        )
    return ids.tolist()
