"""Chooses what is held out where no split is given, and keeps all copies of it out of training."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from nnx_fp8.data import cache, copies, spliced
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.spliced import Spans

# The tokens that make a passage a copy. Cutting the held-out text costs nothing, but the training
# text is to keep its stock phrases and ruled lines.
_CUT_FROM_HELD_OUT, _CUT_FROM_TRAINING = 64, 128
_QUICK = 1 << 22  # Tokens that are compared too quickly to be worth a cache entry.
_GOLDEN = (5**0.5 - 1) / 2


@dataclasses.dataclass(frozen=True, eq=False)
class Tokens(copies.Text):
    """The ids of some files, end to end."""

    digest: str
    names: Sequence[str]
    edges: np.ndarray
    """Where each file begins, and where the last one ends."""

    def __len__(self) -> int:
        return len(self.ids)

    def only(self, spans: Any) -> Self:
        """These stretches alone. Each begins a document."""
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
        return self.only(spliced.between(np.reshape(spans, (-1, 2)), len(self)))


def end_of(whole: Tokens, fraction: float) -> Spans:
    return np.array([[int(len(whole) * (1 - fraction)), len(whole)]])


def split_text(whole: Tokens, fraction: float) -> tuple[Tokens, Tokens]:
    """Holds out the end of a single file, or else a stretch of each file, less what is repeated."""
    is_single = np.count_nonzero(np.diff(whole.edges)) == 1 or fraction in (0, 1)
    spans = end_of(whole, fraction) if is_single else _stretch_of_each(whole, fraction)
    train, val = whole.without(spans), whole.only(spans)
    repeated = _shared(val, train, _CUT_FROM_HELD_OUT)[0]
    if 10 * len(fresh := val.without(repeated)) >= len(val):
        return train, fresh
    # The data repeats itself throughout. So the training text gives way instead, and less is held
    # out until that leaves most of it.
    while 2 * len(rest := train.without(_shared(val, train, _CUT_FROM_HELD_OUT)[1])) < len(train):
        val = val.only([len(val) - len(val) // 2, len(val)])
    return rest, val


def without_copies(train: Tokens, held_out: Sequence[Tokens]) -> Tokens:
    """The training text without any document or long passage of the `held_out` texts."""
    spans = [_shared(other, train, _CUT_FROM_TRAINING)[1] for other in held_out]
    train = train.without(spliced.merged(*np.concatenate(spans).T))
    _require_some(len(train))
    return train


def unseen_by(held_out: Tokens, trained: Sequence[Tokens]) -> Tokens:
    """The held-out text without any document or passage of the `trained` texts."""
    spans = [_shared(held_out, other, _CUT_FROM_HELD_OUT)[0] for other in trained]
    return held_out.without(spliced.merged(*np.concatenate(spans).T))


def _stretch_of_each(whole: Tokens, fraction: float) -> Spans:
    """The place depends on the file's length, so the model still sees beginnings and endings."""
    firsts, nexts = whole.edges[:-1], whole.edges[1:]
    lengths = (nexts - firsts - whole.gap * (nexts < len(whole))).clip(min=0)
    sizes = np.minimum(np.rint(lengths * fraction), lengths - 1).clip(min=0).astype(np.int64)
    begins = firsts + (lengths * _GOLDEN % 1 * (lengths - sizes)).astype(np.int64)
    exact = np.stack([begins, begins + sizes], 1)
    # A file of many documents gives whole ones.
    starts = np.append(whole.starts, len(whole))
    rows = starts[np.searchsorted(starts, exact)]
    size = rows[:, 1] - rows[:, 0]
    is_near = (size > 0) & (size < lengths) & (size <= 3 * sizes)
    return spliced.merged(*np.where(is_near[:, None], rows, exact).T)


def _shared(held_out: Tokens, train: Tokens, passage: int) -> Sequence[Spans]:
    """`copies.shared`, which is cached for long texts."""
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
"""Given the group of each example and a fraction, says which examples to hold out."""


def split_examples(
    keys: np.ndarray, groups: np.ndarray, fraction: float, choose: Choice
) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the examples to train on, and of those to hold out.

    Copies have equal `keys`. Examples that have no copy are held out first, and otherwise the
    copies go untrained. No group, such as a class or a file, is held out whole.
    """
    if fraction == 1:
        return np.arange(0), np.arange(len(keys))
    _, firsts, counts = np.unique(keys, return_index=True, return_counts=True)
    single = firsts[counts == 1]
    pool = np.sort(single if 2 * len(single) >= len(firsts) else firsts)
    held = pool[choose(groups[pool], fraction)]
    lost = ~np.isin(groups, groups[~np.isin(keys, keys[held])])
    spared = keys[lost][np.unique(groups[lost], return_index=True)[1]]
    held = held[~np.isin(keys[held], spared)]
    return np.flatnonzero(~np.isin(keys, keys[held])), held


def not_among(keys: np.ndarray, held_out: Sequence[np.ndarray]) -> np.ndarray:
    """The indices of the examples that are no copy of a held-out one."""
    kept = np.flatnonzero(~np.isin(keys, np.concatenate([keys[:0], *held_out])))
    _require_some(len(kept))
    return kept


def _require_some(count: int) -> None:
    if not count:
        raise DataError(
            "All of the training data is also held out, so nothing is left to train on. Give "
            "held-out data that differs from it, or give none, and a part of `data` is held out."
        )
