"""A text as token ids, and which of them lie in the stretches that are trained on."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nnx_fp8.data.chat.template import Span, common_length
from nnx_fp8.data.text import corpus
from nnx_fp8.data.text.tokenizer import Tokenizer

Encode = Callable[[str], list[int]]

MARGIN = 256  # Characters before a place that could bear on the tokens after it.


class Example(NamedTuple):
    ids: np.ndarray
    trained: np.ndarray
    """For each id, whether it is a target."""


def masked(
    encode: Encode, text: str, spans: list[Span], most: int | None = None, margin: int = MARGIN
) -> Example:
    """The text is tokenized whole. A token that lies across the start of a span is trained on.

    Past the `most` ids that a row holds it keeps one more, as a target if any of the rest is one.
    """
    corpus.check_characters(text, "the row")
    # Enough of the text is read that its end cannot change the ids that are kept.
    size = len(text) if most is None else 4 * (most + margin)
    while len(ids := encode(text[:size])) <= (most or 0) + margin and size < len(text):
        size *= 2
    places = sorted({min(place, size) for span in spans for place in span})
    before = _tokens_before(encode, text[:size], ids, places, margin)
    trained = np.zeros(len(ids), bool)
    for start, end in spans:
        trained[before[min(start, size)] : before[min(end, size)]] = True
    trained[:1] = False  # Nothing predicts the first token.
    if most is not None and len(ids) > most:
        trained[most] = trained[most:].any() or any(end > size for _, end in spans)
        ids, trained = ids[: most + 1], trained[: most + 1]
    return Example(np.array(ids, np.int32), trained)


def continued(
    tokenizer: Tokenizer,
    prompt: str,
    completion: str,
    most: int | None = None,
    margin: int = MARGIN,
) -> Example:
    """The completion is trained on, and an end-of-text token after it."""

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text).tolist()

    text, eos_id = prompt + completion, tokenizer.eos_id
    ids, trained = masked(encode, text, [(len(prompt), len(text))], most, margin)
    if eos_id is None or ids[-1:].tolist() == [eos_id]:
        return Example(ids, trained)
    return Example(np.append(ids, np.int32(eos_id)), np.append(trained, bool(completion)))


def _tokens_before(
    encode: Encode, text: str, ids: list[int], places: list[int], margin: int
) -> dict[int, int]:
    """For each place in the text, how many of `ids` the text up to there gives by itself.

    Tokenizing all of that for each turn would take time by the square of the chat's length. So it
    starts a little before the last place that lay between two tokens.
    """
    counts, edge, at_edge = {len(text): len(ids)}, 0, 0
    for place in (place for place in places if place < len(text)):
        start = max(edge - margin, 0)
        own, known, skipped = encode(text[start:place]), 0, 0
        if start:
            lead = encode(text[start:edge])
            if own[: len(lead)] == lead:
                known, skipped = at_edge, len(lead)
            else:
                own = encode(text[:place])
        own = own[skipped:]
        counts[place] = known + common_length(ids[known : known + len(own)], own)
        if counts[place] == known + len(own):
            edge, at_edge = place, counts[place]
    return counts
