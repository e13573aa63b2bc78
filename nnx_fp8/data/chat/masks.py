"""Tokenizes a text, and turns the character spans to train on into a flag for each token.

This is the last step of `rows.py`. The text is tokenized whole, as it will be in serving, since
tokenizing its turns one by one could give other tokens at their edges.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nnx_fp8.data.chat.template import Span, common_length
from nnx_fp8.data.text import corpus
from nnx_fp8.data.text.tokenizer import Tokenizer

Encode = Callable[[str], list[int]]

MARGIN = 256  # Characters before a place that could bear on the tokens after it.


class Example(NamedTuple):
    """One sequence to train on: int32 ids and a flag for each, both `(tokens,)`."""

    ids: np.ndarray
    trained: np.ndarray
    """For each id, whether it is a target."""


def masked(
    encode: Encode, text: str, spans: list[Span], most: int | None = None, margin: int = MARGIN
) -> Example:
    """Tokenizes `text`, and flags the tokens within the character `spans` as trained on.

    A token that straddles the start of a span is flagged, and the text's first token never is. With
    `most`, a longer text is cut to that many ids and one more. The extra id is flagged if anything
    from there on is, which shows that the cut lost trained tokens.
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
    """Tokenizes a prompt and its completion together, and flags the completion as trained on.

    An end-of-text token is added and trained on too, if the tokenizer has one.
    """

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
    """Maps each character position in `places` to the number of `ids` that lie wholly before it.

    It tokenizes the text up to that position, and counts the ids that agree. Doing so from the
    start each time would take quadratic time, so it starts `margin` characters before the last
    position that lay between two tokens.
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
