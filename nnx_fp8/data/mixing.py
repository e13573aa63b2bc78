"""Interleaves the corpora of a mix, so that each gives its share of the rows.

No randomness is involved: the corpora take turns in one evenly spread pattern, so the corpus
of any row can be computed directly. `reading.py` builds a run's batches on `Turns`.
"""

from collections.abc import Sequence

import grain
import numpy as np

from nnx_fp8.data import order
from nnx_fp8.data.messages import DataError

# The corpora take turns in a pattern that repeats after this many rows.
PERIOD = 10_000


def shares_of(weights: Sequence[float]) -> list[int]:
    """Turns weights into how many of every `PERIOD` rows each corpus gives."""
    shares = np.diff(np.rint(np.cumsum([0, *weights]) / sum(weights) * PERIOD)).astype(np.int64)
    if np.count_nonzero(shares) < np.count_nonzero(weights):
        raise DataError(f"Each weight in `mix` must be 0, or at least 1/{PERIOD:,} of their sum.")
    return shares.tolist()


class Turns:
    """Maps each coming row of a run to a corpus, and to a row number within that corpus.

    `shares` are from `shares_of`, and `read` is how many rows each corpus has given already. Each
    goes on from there, whatever shares it was read with. With unchanged shares, the order is
    exactly that of a run that never stopped.
    """

    def __init__(self, shares: Sequence[int], read: Sequence[int]) -> None:
        self._shares, self._start = np.array(shares), sum(read)
        self._sets, self._turns = _pattern(self._shares)
        self._offsets = np.array(read) - self._among_first(self._start)

    def of(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's corpus and its running number there. Row 0 is the next to be read."""
        periods, places = np.divmod(self._start + rows, PERIOD)
        sets = self._sets[places]
        return sets, self._offsets[sets] + periods * self._shares[sets] + self._turns[places]

    def read_after(self, rows: int) -> list[int]:
        """Returns how many rows each corpus has given in all, once `rows` more have been read."""
        return (self._offsets + self._among_first(self._start + rows)).tolist()

    def _among_first(self, rows: int) -> np.ndarray:
        """Returns how many of the first `rows` rows of the repeating pattern each corpus gives."""
        periods, place = divmod(rows, PERIOD)
        return periods * self._shares + np.bincount(self._sets[:place], minlength=len(self._shares))


def interleaved(parts: Sequence[grain.MapDataset]) -> grain.MapDataset:
    """Merges finite datasets into one, with the batches of each spread evenly through it."""
    sets, turns = _pattern(np.array([len(part) for part in parts]))
    return order.dataset(lambda k: parts[sets[k]][int(turns[k])], len(sets))


def _pattern(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Orders `counts[i]` turns of each corpus i so that they are spread evenly.

    Returns, for each position, its corpus and how many turns that corpus has had before.
    """
    corpora = np.repeat(np.arange(len(counts)), counts)
    turns = np.concatenate([np.arange(count) for count in counts])
    in_order = np.argsort((turns + 0.5) / counts[corpora], kind="stable")
    return corpora[in_order], turns[in_order]
