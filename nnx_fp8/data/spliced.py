"""Reads several spans of a long array of ids as one array, without copying them.

Cutting held-out text and its copies from a memory-mapped corpus leaves many spans, which may not
fit in memory. `holding_out.py` joins them with `splice`, and `text/windows.py` indexes the result.
"""

from typing import Any

import numpy as np

Spans = np.ndarray
"""`(count, 2)`: where each span begins and ends (exclusive). They are sorted and do not overlap."""

_SMALL = 1 << 24  # Up to this many ids are simply copied.


def merged(begins: np.ndarray, ends: np.ndarray) -> Spans:
    """Returns the union of the intervals from `begins` to `ends`, which may be in any order."""
    order = np.argsort(begins, kind="stable")
    order = order[begins[order] < ends[order]]
    begins, ends = begins[order], np.maximum.accumulate(ends[order])
    apart = np.flatnonzero(begins[1:] > ends[:-1])
    begins, ends = np.append(begins[:1], begins[apart + 1]), np.append(ends[apart], ends[-1:])
    return np.stack([begins, ends], 1).astype(np.int64)


def between(spans: Spans, length: int) -> Spans:
    """Returns the complement of `spans` within an array of this length."""
    return merged(np.append(0, spans[:, 1]), np.append(spans[:, 0], length))


def splice(ids: Any, spans: Spans) -> Any:
    """Joins the `spans` of `ids` into a NumPy array, or into a `Spliced` if a copy is large."""
    if len(spans) < 2:
        begin, end = spans[0] if len(spans) else (0, 0)
        if isinstance(ids, np.ndarray) or end - begin <= _SMALL:
            return ids[begin:end]
    view = Spliced(ids, spans)
    return view if len(view) > _SMALL else view[:]


def indexable(ids: Any) -> Any:
    """Returns `ids` as a plain NumPy array for quick indexing, but leaves a `Spliced` uncopied."""
    return ids if isinstance(ids, Spliced) else np.asarray(ids)


class Spliced:
    """A read-only view of some `spans` of `ids`, as if they were one array.

    It takes an index, a slice or an array of indices. `np.asarray` copies the whole of it.
    """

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
        """Returns `self[begin:end]`, read as one slice from each span that it crosses."""
        first, last = np.searchsorted(self._ends, [begin, end - 1], side="right")
        spans = self._spans[first : last + 1].copy()
        spans[0, 0] = spans[0, 1] - (self._ends[first] - begin)
        spans[-1, 1] -= self._ends[last] - end
        return np.concatenate([self._ids[a:b] for a, b in spans.tolist()])
