"""Stretches of a long array of ids, read as one array without being copied."""

from typing import Any

import numpy as np

Spans = np.ndarray
"""`[count, 2]`: where each stretch begins and ends. They are sorted, and do not overlap."""

_SMALL = 1 << 24  # Up to this many ids are simply copied.


def merged(begins: np.ndarray, ends: np.ndarray) -> Spans:
    """The spans that cover all of these stretches, which may overlap and come in any order."""
    order = np.argsort(begins, kind="stable")
    order = order[begins[order] < ends[order]]
    begins, ends = begins[order], np.maximum.accumulate(ends[order])
    apart = np.flatnonzero(begins[1:] > ends[:-1])
    begins, ends = np.append(begins[:1], begins[apart + 1]), np.append(ends[apart], ends[-1:])
    return np.stack([begins, ends], 1).astype(np.int64)


def between(spans: Spans, length: int) -> Spans:
    """All of an array of this length that `spans` leave out."""
    return merged(np.append(0, spans[:, 1]), np.append(spans[:, 0], length))


def splice(ids: Any, spans: Spans) -> Any:
    """The stretches end to end: a NumPy array, or a `Spliced` where a copy would be large."""
    if len(spans) < 2:
        begin, end = spans[0] if len(spans) else (0, 0)
        if isinstance(ids, np.ndarray) or end - begin <= _SMALL:
            return ids[begin:end]
    view = Spliced(ids, spans)
    return view if len(view) > _SMALL else view[:]


def indexable(ids: Any) -> Any:
    """Any ids as something that an array of indices reads quickly. Nothing large is copied."""
    return ids if isinstance(ids, Spliced) else np.asarray(ids)


class Spliced:
    """Takes an index, a slice or an array of indices. `np.asarray` copies the whole."""

    def __init__(self, ids: Any, spans: Spans):
        self._ids, self._spans, self.dtype = ids, spans, ids.dtype
        self._ends = np.cumsum(spans[:, 1] - spans[:, 0])

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, key: Any) -> np.ndarray:
        if isinstance(key, slice):
            wanted = range(len(self))[key]
            if wanted.step == 1 and wanted:
                return self._stretch(wanted.start, wanted.stop)
            key = np.array(wanted, np.int64)
        places = np.where(np.less(key, 0), np.add(key, len(self)), key)
        span = np.searchsorted(self._ends, places, side="right")
        return self._ids[places + self._spans[span, 1] - self._ends[span]]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def _stretch(self, begin: int, end: int) -> np.ndarray:
        first, last = np.searchsorted(self._ends, [begin, end - 1], side="right")
        spans = self._spans[first : last + 1].copy()
        spans[0, 0] = spans[0, 1] - (self._ends[first] - begin)
        spans[-1, 1] -= self._ends[last] - end
        return np.concatenate([self._ids[a:b] for a, b in spans.tolist()])
