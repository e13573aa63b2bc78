"""Finds the documents and passages that a held-out text and a training text have in common.

`holding_out.py` calls `shared`, and cuts the spans that it returns. Only exact copies of ids are
found, by a rolling hash. Here a block is a run of tokens, 16 shorter than the passages sought.

The held-out text is indexed by the hash of a block at every 16th position, and of each document
that is too short to be sure to hold such a block. The training text is then hashed at every
position, in one pass, and looked up in that index. So a common passage is always found if it is 15
tokens longer than a block, and may be found down to the length of one. Memory grows only with the
held-out text: about 4 bytes for each token.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nnx_fp8.data import messages
from nnx_fp8.data.spliced import Spans, merged

_STRIDE = 16
_CHUNK = 1 << 16
_LONGEST_PASSAGE = 1 << 10
_BASE = 0x9E3779B97F4A7C15  # The hash's base. It is odd, so that it has an inverse modulo 2^64.


@dataclasses.dataclass(frozen=True, eq=False)
class Text:
    """A sequence of token ids, `(tokens,)`, with the boundaries of its documents."""

    ids: Any
    starts: np.ndarray
    """The index at which each document starts."""
    gap: int
    """The number of ids that separate a document from the next."""


class _Hashed(NamedTuple):
    """The hashes of some spans of a text, with the indices at which each span begins and ends."""

    hashes: np.ndarray
    begins: np.ndarray
    ends: np.ndarray


class _Index:
    """A sorted set of hashed spans, which remembers those that a lookup has matched.

    A table of the hashes' top bits rejects most lookups before the slower binary search.
    """

    def __init__(self, parts: list[_Hashed]):
        hashes, begins, ends = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(hashes)
        self.hashes, self.begins, self.ends = hashes[order], begins[order], ends[order]
        self.seen = np.zeros(len(order), bool)
        bits = max(len(order).bit_length() + 4, 16)
        self._shift, self._table = np.uint64(64 - bits), np.zeros(1 << bits, bool)
        self._table[self.hashes >> self._shift] = True

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Looks up `hashes`, and marks the matches as seen.

        Returns the indices of the `hashes` that match, and the first entry that each matches.
        """
        likely = np.flatnonzero(self._table.take((hashes >> self._shift).view(np.int64)))
        entries = np.searchsorted(self.hashes, hashes[likely]).clip(max=len(self.hashes) - 1)
        found = self.hashes[entries] == hashes[likely]
        self.seen[entries[found]] = True
        return likely[found], entries[found]

    def found(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the begins and the ends of all indexed spans whose hash `find` has matched."""
        seen = self.seen[np.searchsorted(self.hashes, self.hashes)]
        return self.begins[seen], self.ends[seen]


def shared(held_out: Text, train: Text, passage: int) -> tuple[Spans, Spans]:
    """Finds what two texts have in common. Returns its spans in `held_out`, and those in `train`.

    That is every identical document, and every identical run of at least `passage` tokens. Some
    runs that are up to 16 tokens shorter count too.
    """
    block = passage - _STRIDE
    blocks, documents = map(_Index, map(list, zip(*_hash(held_out, block, _STRIDE), strict=True)))
    passages, whole = [], []
    size = len(train.ids) * train.ids.dtype.itemsize
    with messages.progress("Looking for copies of held-out text", size) as (bar, task):
        for its_blocks, its_documents in _hash(train, block, 1):
            hits, entries = blocks.find(its_blocks.hashes)
            begins, theirs = its_blocks.begins[hits], blocks.begins[entries]
            passages.append(_widened(train.ids, begins, held_out.ids, theirs, block))
            hits, _ = documents.find(its_documents.hashes)
            whole.append(merged(its_documents.begins[hits], its_documents.ends[hits]))
            bar.advance(task, _CHUNK * train.ids.dtype.itemsize)
    in_train = [_at_document_edges(merged(*np.concatenate(passages).T), train), *whole]

    # Held-out spans are padded, since a passage may reach almost a stride beyond its blocks.
    (begins, ends), (firsts, lasts) = blocks.found(), documents.found()
    begins, ends = np.append(begins - _STRIDE + 1, firsts), np.append(ends + _STRIDE - 1, lasts)
    in_held_out = merged(begins.clip(min=0), ends.clip(max=len(held_out.ids)))
    return in_held_out, merged(*np.concatenate(in_train).T)


@functools.cache
def _powers(base: int) -> np.ndarray:
    """Returns `base`, its square, its cube and so on, modulo 2^64, for one chunk of ids."""
    return np.cumprod(np.full(_CHUNK + _LONGEST_PASSAGE, base, np.uint64))


def _hash(text: Text, block: int, stride: int) -> Iterator[tuple[_Hashed, _Hashed]]:
    """Hashes a text, and yields `(blocks, short documents)` for each chunk of it.

    The blocks have `block` tokens, and begin at every `stride`. The documents are those too short
    to be sure to hold an indexed block. The hash is a polynomial in the ids, so the hash of any
    span is a difference of two running sums.
    """
    up, down = _powers(_BASE), _powers(pow(_BASE, -1, 1 << 64)) * np.uint64(_BASE**2 % (1 << 64))
    for at in range(0, len(text.ids), _CHUNK):
        ids = np.asarray(text.ids[at : at + _CHUNK + block + _STRIDE])
        sums = np.zeros(len(ids) + 1, np.uint64)
        np.cumsum((ids + np.uint64(1)) * up[: len(ids)], out=sums[1:])
        count = max(min(_CHUNK, len(ids) - block + 1), 0)
        hashes = (sums[block : block + count : stride] - sums[:count:stride]) * down[:count:stride]
        begins = np.arange(at, at + count, stride)

        low, high = np.searchsorted(text.starts, [at, at + _CHUNK])
        edges = np.append(text.starts[low : high + 1], len(text.ids) + text.gap)[: high - low + 1]
        lengths = np.diff(edges) - text.gap
        short = np.flatnonzero((lengths > 0) & (lengths < block + _STRIDE))
        firsts = edges[short] - at
        whole = (sums[firsts + lengths[short]] - sums[firsts]) * down[firsts]
        lasts = edges[short + 1].clip(max=len(text.ids))
        yield _Hashed(hashes, begins, begins + block), _Hashed(whole, edges[short], lasts)


def _widened(ids: Any, begins: np.ndarray, other: Any, theirs: np.ndarray, block: int) -> Spans:
    """Extends runs of matching blocks at both ends, while the two texts still agree.

    The blocks of `ids` at `begins` equal those of `other` at `theirs`. The result is spans of
    `ids`, each extended by less than a stride on either side.
    """
    if not len(begins):
        return np.zeros((0, 2), np.int64)

    def agreeing(which: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Counts how many of the offsets `steps` from each chosen block match, up to a mismatch."""
        here, there = begins[which, None] + steps, theirs[which, None] + steps
        inside = (np.minimum(here, there) >= 0) & (here < len(ids)) & (there < len(other))
        return (inside & (ids[here * inside] == other[there * inside])).cumprod(1).sum(1)

    apart = np.flatnonzero(np.diff(begins) > block)
    firsts, lasts, steps = np.append(0, apart + 1), np.append(apart, -1), np.arange(_STRIDE - 1)
    before, after = agreeing(firsts, -1 - steps), agreeing(lasts, block + steps)
    return np.stack([begins[firsts] - before, begins[lasts] + block + after], 1)


def _at_document_edges(spans: Spans, text: Text) -> Spans:
    """Snaps span ends that lie near a document's edge onto it, so that neighbours stay whole."""
    begins, ends = spans.T
    starts = text.starts
    after = starts[np.searchsorted(starts, begins).clip(max=len(starts) - 1)]
    is_whole = (begins <= after) & (after <= begins + _STRIDE)
    before = starts[np.searchsorted(starts, ends + text.gap, side="right") - 1]
    # If only the tail of a document is cut, the separator after it is kept.
    ends = np.where(before >= ends - _STRIDE, before - text.gap * ~is_whole, ends)
    return merged(np.where(is_whole, after, begins), ends)
