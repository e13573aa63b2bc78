"""Splits data into a training and a held-out part, and keeps copies out of one or the other.

The loaders of text, chats and images call it. No seed is involved, so runs that differ only in
their seed are scored on the same data.

In text, a copy is an identical document or passage, which `copies.py` finds. If the data names its
held-out split, passages of 128 tokens are cut from the training text (`without_copies`). If we
choose the split, passages of 64 are cut from the held-out text (`split_text`). For chats and
images, a copy is an example with the same key, a hash of the rendered text or of the pixels
(`not_among`, `split_examples`). Near copies, such as a resized picture, are not found.
"""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from nnx_fp8.data import cache, copies, spliced
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.spliced import Spans

# How many tokens a shared passage needs to count as a copy. Cutting the held-out text costs
# nothing, but the training text should keep its stock phrases and ruled lines.
_CUT_FROM_HELD_OUT, _CUT_FROM_TRAINING = 64, 128
_QUICK = 1 << 22  # Tokens that are compared too quickly to be worth a cache entry.
_GOLDEN = (5**0.5 - 1) / 2


@dataclasses.dataclass(frozen=True, eq=False)
class Tokens(copies.Text):
    """The token ids of some files, end to end, with where each file and each document starts."""

    digest: str
    """Identifies the ids, for cache keys and fingerprints."""
    names: Sequence[str]
    """The name of each file."""
    edges: np.ndarray
    """The index at which each file begins, and then the end of the last."""

    def __len__(self) -> int:
        return len(self.ids)

    def only(self, spans: Any) -> Self:
        """Returns the ids within `spans`, `(count, 2)`, joined. Each span starts a document."""
        spans = spliced.merged(*np.reshape(spans, (-1, 2)).T)
        if spans.tolist() == [[0, len(self)]]:
            return self
        offsets = np.append(0, np.cumsum(spans[:, 1] - spans[:, 0]))
        inner = zip(
            np.searchsorted(self.starts, spans[:, 0], side="right"),
            np.searchsorted(self.starts, spans[:, 1]),
            offsets[:-1] - spans[:, 0],
            strict=True,
        )
        # If the last document keeps its separator, an empty one starts after it.
        last = spans[-1:, 1]
        is_closed = np.searchsorted(self.starts, last, "right") > np.searchsorted(self.starts, last)
        seams = offsets if is_closed.any() else offsets[:-1]
        starts = np.concatenate([seams, *(self.starts[a:b] + by for a, b, by in inner)])
        starts.sort(kind="stable")
        span = np.searchsorted(spans[:, 1], self.edges)
        edges = offsets[span] + (self.edges - np.append(spans[:, 0], len(self))[span]).clip(min=0)
        ids, digest = spliced.splice(self.ids, spans), cache.digest(self.digest, spans.tolist())
        return dataclasses.replace(self, ids=ids, digest=digest, edges=edges, starts=starts)

    def without(self, spans: Any) -> Self:
        """Returns the ids outside `spans`, `(count, 2)`, joined."""
        return self.only(spliced.between(np.reshape(spans, (-1, 2)), len(self)))


def end_of(whole: Tokens, fraction: float) -> Spans:
    """Returns the one span that covers the last `fraction` of the tokens."""
    return np.array([[int(len(whole) * (1 - fraction)), len(whole)]])


def split_text(whole: Tokens, fraction: float) -> tuple[Tokens, Tokens]:
    """Splits a text that has no held-out split of its own, and returns `(train, held_out)`.

    It holds out `fraction`: the end of a single file, or else a stretch of each file. Passages that
    also occur in the training text are then cut from the held-out text.
    """
    is_single = np.count_nonzero(np.diff(whole.edges)) == 1 or fraction in (0, 1)
    spans = end_of(whole, fraction) if is_single else _stretch_of_each(whole, fraction)
    train, val = whole.without(spans), whole.only(spans)
    repeated = _shared(val, train, _CUT_FROM_HELD_OUT)[0]
    if 10 * len(fresh := val.without(repeated)) >= len(val):
        return train, fresh
    # Over nine tenths of the held-out text are copies. So they are cut from the training text
    # instead, and the held-out text is halved until at least half of the training text remains.
    while 2 * len(rest := train.without(_shared(val, train, _CUT_FROM_HELD_OUT)[1])) < len(train):
        val = val.only([len(val) - len(val) // 2, len(val)])
    return rest, val


def without_copies(train: Tokens, held_out: Sequence[Tokens]) -> Tokens:
    """Returns `train` without any document or long passage that a `held_out` text also has."""
    spans = [_shared(other, train, _CUT_FROM_TRAINING)[1] for other in held_out]
    train = train.without(spliced.merged(*np.concatenate(spans).T))
    _require_some(len(train))
    return train


def unseen_by(held_out: Tokens, trained: Sequence[Tokens]) -> Tokens:
    """Returns `held_out` without any document or passage that a `trained` text also has."""
    spans = [_shared(held_out, other, _CUT_FROM_HELD_OUT)[0] for other in trained]
    return held_out.without(spliced.merged(*np.concatenate(spans).T))


def _stretch_of_each(whole: Tokens, fraction: float) -> Spans:
    """Returns a span to hold out in each file, of about `fraction` of its tokens.

    The span's position is derived from the file's length. It differs from file to file, so the
    model still trains on beginnings and endings.
    """
    firsts, nexts = whole.edges[:-1], whole.edges[1:]
    lengths = (nexts - firsts - whole.gap * (nexts < len(whole))).clip(min=0)
    sizes = np.minimum(np.rint(lengths * fraction), lengths - 1).clip(min=0).astype(np.int64)
    begins = firsts + (lengths * _GOLDEN % 1 * (lengths - sizes)).astype(np.int64)
    exact = np.stack([begins, begins + sizes], 1)
    # A span moves to document boundaries, unless that makes it empty, whole or much larger.
    starts = np.append(whole.starts, len(whole))
    rows = starts[np.searchsorted(starts, exact)]
    size = rows[:, 1] - rows[:, 0]
    is_near = (size > 0) & (size < lengths) & (size <= 3 * sizes)
    return spliced.merged(*np.where(is_near[:, None], rows, exact).T)


def _shared(held_out: Tokens, train: Tokens, passage: int) -> Sequence[Spans]:
    """Calls `copies.shared`, and caches the result if the texts are long."""
    if not (len(held_out) and len(train)):
        return [np.zeros((0, 2), np.int64)] * 2
    if len(held_out) + len(train) < _QUICK:
        return copies.shared(held_out, train, passage)
    names = "held-out.npy", "train.npy"

    def build(folder: Path) -> cache.Info:
        for name, spans in zip(names, copies.shared(held_out, train, passage), strict=True):
            np.save(folder / name, spans)
        return {name: cache.checksum(folder / name) for name in names}

    key = [passage, *([t.digest, len(t.starts), t.gap] for t in (held_out, train))]
    folder, _ = cache.cached("copies", key, "", build, dict)
    return [np.load(folder / name) for name in names]


Choice = Callable[[np.ndarray, float], np.ndarray]
"""A function from each example's group, and a fraction, to a mask of the examples to hold out."""


def split_examples(
    keys: np.ndarray, groups: np.ndarray, fraction: float, choose: Choice
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of the examples to train on, and of those to hold out.

    Copies have equal `keys`. `choose` picks among the examples that have no copy. If those are
    under half of the distinct ones, it picks among all distinct ones, and their copies are not
    trained on. No group, such as a class or a file, is held out whole unless `fraction` is 1.
    """
    if fraction == 1:
        return np.arange(0), np.arange(len(keys))
    _, firsts, counts = np.unique(keys, return_index=True, return_counts=True)
    single = firsts[counts == 1]
    pool = np.sort(single if 2 * len(single) >= len(firsts) else firsts)
    held = pool[choose(groups[pool], fraction)]
    # A group that would have nothing left to train on gets its first example back.
    lost = ~np.isin(groups, groups[~np.isin(keys, keys[held])])
    spared = keys[lost][np.unique(groups[lost], return_index=True)[1]]
    held = held[~np.isin(keys[held], spared)]
    return np.flatnonzero(~np.isin(keys, keys[held])), held


def not_among(keys: np.ndarray, held_out: Sequence[np.ndarray]) -> np.ndarray:
    """Returns the indices of the `keys` that are in no `held_out` array. Raises if none is left."""
    kept = np.flatnonzero(~np.isin(keys, np.concatenate([keys[:0], *held_out])))
    _require_some(len(kept))
    return kept


def _require_some(count: int) -> None:
    if not count:
        raise DataError(
            "All of the training data is also held out, so nothing is left to train on. Give "
            "held-out data that differs from it, or give none, and a part of `data` is held out."
        )
