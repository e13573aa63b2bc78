"""Finds the documents and passages that a held-out text and a training text have in common.

The held-out text is indexed by the hashes of its short documents, and of a block of tokens at
every 16th place. The training text is then hashed at every place, in one pass. So a common passage
is always found if it is 15 tokens longer than a block, and memory follows the held-out text alone.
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
_BASE = 0x9E3779B97F4A7C15  # Odd, so that it has an inverse modulo 2^64.


@dataclasses.dataclass(frozen=True, eq=False)
class Text:
    ids: Any
    starts: np.ndarray
    """Where each document starts."""
    gap: int
    """The number of ids that separate a document from the next."""


class _Hashed(NamedTuple):
    """The hashes of some stretches, and where each begins and ends."""

    hashes: np.ndarray
    begins: np.ndarray
    ends: np.ndarray


class _Index:
    """Looks up hashes. A table of their first bits turns most away before the slower search."""

    def __init__(self, parts: list[_Hashed]):
        hashes, begins, ends = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(hashes)
        self.hashes, self.begins, self.ends = hashes[order], begins[order], ends[order]
        self.seen = np.zeros(len(order), bool)
        bits = max(len(order).bit_length() + 4, 16)
        self._shift, self._table = np.uint64(64 - bits), np.zeros(1 << bits, bool)
        self._table[self.hashes >> self._shift] = True

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of `hashes` it holds, and the first entry for each. Those are marked as seen."""
        likely = np.flatnonzero(self._table.take((hashes >> self._shift).view(np.int64)))
        entries = np.searchsorted(self.hashes, hashes[likely]).clip(max=len(self.hashes) - 1)
        found = self.hashes[entries] == hashes[likely]
        self.seen[entries[found]] = True
        return likely[found], entries[found]

    def found(self) -> tuple[np.ndarray, np.ndarray]:
        """Where the stretches with a hash that was seen begin and end."""
        seen = self.seen[np.searchsorted(self.hashes, self.hashes)]
        return self.begins[seen], self.ends[seen]


def shared(held_out: Text, train: Text, passage: int) -> tuple[Spans, Spans]:
    """The spans of each text that are copies: whole documents, and passages of this length."""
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

    # A passage may reach almost a stride beyond the blocks that were found.
    (begins, ends), (firsts, lasts) = blocks.found(), documents.found()
    begins, ends = np.append(begins - _STRIDE + 1, firsts), np.append(ends + _STRIDE - 1, lasts)
    in_held_out = merged(begins.clip(min=0), ends.clip(max=len(held_out.ids)))
    return in_held_out, merged(*np.concatenate(in_train).T)


@functools.cache
def _powers(base: int) -> np.ndarray:
    return np.cumprod(np.full(_CHUNK + _LONGEST_PASSAGE, base, np.uint64))


def _hash(text: Text, block: int, stride: int) -> Iterator[tuple[_Hashed, _Hashed]]:
    """Chunk by chunk: a block at every `stride`, and the documents too short to hold one for sure.

    The hash is a polynomial in the ids, so that of any stretch is a difference of running sums.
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
    """The blocks at `begins`, which equal those of `other` at `theirs`, as far as the two agree."""
    if not len(begins):
        return np.zeros((0, 2), np.int64)

    def agreeing(which: np.ndarray, steps: np.ndarray) -> np.ndarray:
        here, there = begins[which, None] + steps, theirs[which, None] + steps
        inside = (np.minimum(here, there) >= 0) & (here < len(ids)) & (there < len(other))
        return (inside & (ids[here * inside] == other[there * inside])).cumprod(1).sum(1)

    apart = np.flatnonzero(np.diff(begins) > block)
    firsts, lasts, steps = np.append(0, apart + 1), np.append(apart, -1), np.arange(_STRIDE - 1)
    before, after = agreeing(firsts, -1 - steps), agreeing(lasts, block + steps)
    return np.stack([begins[firsts] - before, begins[lasts] + block + after], 1)


def _at_document_edges(spans: Spans, text: Text) -> Spans:
    """Moves ends that lie near a document's edge onto it, so that its neighbours stay whole."""
    begins, ends = spans.T
    starts = text.starts
    after = starts[np.searchsorted(starts, begins).clip(max=len(starts) - 1)]
    is_whole = (begins <= after) & (after <= begins + _STRIDE)
    before = starts[np.searchsorted(starts, ends + text.gap, side="right") - 1]
    # Where only the end of a document goes, its separator stays.
    ends = np.where(before >= ends - _STRIDE, before - text.gap * ~is_whole, ends)
    return merged(np.where(is_whole, after, begins), ends)
