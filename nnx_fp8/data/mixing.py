"""Several data sets as one, of which each gives its share of the rows."""

from collections.abc import Sequence

import grain
import numpy as np

from nnx_fp8.data import order
from nnx_fp8.data.messages import DataError

# The sets take turns in a pattern that repeats after this many rows.
PERIOD = 10_000


def shares_of(weights: Sequence[float]) -> list[int]:
    """How many rows each set gives in a period."""
    shares = np.diff(np.rint(np.cumsum([0, *weights]) / sum(weights) * PERIOD)).astype(np.int64)
    if np.count_nonzero(shares) < np.count_nonzero(weights):
        raise DataError(f"Each weight in `mix` must be 0, or at least 1/{PERIOD:,} of their sum.")
    return shares.tolist()


class Turns:
    """Which set gives each further row of a run, and which of its own rows that is.

    It goes on after the rows that were `read` of each set, whatever shares those were read with.
    With the same shares, it goes on exactly as it would have.
    """

    def __init__(self, shares: Sequence[int], read: Sequence[int]) -> None:
        self._shares, self._start = np.array(shares), sum(read)
        self._sets, self._turns = _pattern(self._shares)
        self._offsets = np.array(read) - self._among_first(self._start)

    def of(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For further rows, counted from 0: each one's set, and its running number in that set."""
        periods, places = np.divmod(self._start + rows, PERIOD)
        sets = self._sets[places]
        return sets, self._offsets[sets] + periods * self._shares[sets] + self._turns[places]

    def read_after(self, rows: int) -> list[int]:
        """How many rows each set has given in all, after so many further ones."""
        return (self._offsets + self._among_first(self._start + rows)).tolist()

    def _among_first(self, rows: int) -> np.ndarray:
        periods, place = divmod(rows, PERIOD)
        return periods * self._shares + np.bincount(self._sets[:place], minlength=len(self._shares))


def interleaved(parts: Sequence[grain.MapDataset]) -> grain.MapDataset:
    """All the batches of several datasets, with each one's spread evenly."""
    sets, turns = _pattern(np.array([len(part) for part in parts]))
    return order.dataset(lambda k: parts[sets[k]][int(turns[k])], len(sets))


def _pattern(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Spreads each corpus's turns evenly. Gives each place's corpus, and that turn's number."""
    corpora = np.repeat(np.arange(len(counts)), counts)
    turns = np.concatenate([np.arange(count) for count in counts])
    in_order = np.argsort((turns + 0.5) / counts[corpora], kind="stable")
    return corpora[in_order], turns[in_order]
