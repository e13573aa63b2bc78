"""Several data sets as one, of which each gives its share of the rows."""

from collections.abc import Callable, Sequence

import grain
import numpy as np

from nnx_fp8.data import messages, order
from nnx_fp8.data.messages import DataError
from nnx_fp8.errors import printable

# The sets take turns in a pattern that repeats after this many rows.
PERIOD = 10_000


class Mix:
    """The sets' names and weights. A single set is a mix too."""

    def __init__(self, sets: Sequence[tuple[str | None, float]]):
        self.names, weights = zip(*sets, strict=True)
        shares = np.cumsum([0, *weights]) / sum(weights)
        self.counts = np.diff(np.rint(shares * PERIOD)).astype(np.int64)
        """How many rows each set gives in a period."""
        if not self.counts.all():
            raise DataError(f"Each weight in `mix` must be at least 1/{PERIOD:,} of their sum.")

    def summary(self, summaries: Sequence[Sequence[str]]) -> list[str]:
        """The sets' own lines, each set's first one with its share."""
        lines = []
        for name, (total, *details), count in zip(self.names, summaries, self.counts, strict=True):
            title = f"{name} gives {count / PERIOD:.2%} of the rows: " if self.names[1:] else ""
            lines += [printable(title) + total, *details]
        return lines

    def batches(
        self,
        parts: Sequence[Callable[[np.ndarray], order.Batch]],
        batch_size: int,
        shard: order.Shard,
    ) -> grain.MapDataset:
        """Endless batches. Each of the `parts` gives its set's rows, by their running numbers."""
        counts = self.counts
        rows, (sets, turns) = order.shard_rows(batch_size, shard), _pattern(counts)

        def batch(k: int) -> order.Batch:
            periods, places = np.divmod(k * batch_size + rows, PERIOD)
            chosen = sets[places]
            numbers = periods * counts[chosen] + turns[places]
            found = [part(numbers[chosen == i]) for i, part in enumerate(parts)]
            back = np.argsort(np.argsort(chosen, kind="stable"))
            return {key: np.concatenate([part[key] for part in found])[back] for key in found[0]}

        return order.dataset(batch)

    def held_out(
        self, batches_of: Callable[[int], grain.MapDataset], most: int | None
    ) -> grain.MapDataset:
        """Batches of each set in turn. Each gets its share of the `most` batches, or one."""
        parts = []
        for index, (name, count) in enumerate(zip(self.names, self.counts, strict=True)):
            own = max(round(most * count / PERIOD), 1) if most is not None and most > 0 else most
            with messages.about(name if self.names[1:] else None):
                parts.append(order.first(batches_of(index), own))
        sets, turns = _pattern(np.array([len(part) for part in parts]))
        return order.dataset(lambda k: parts[sets[k]][int(turns[k])], len(sets))


def seed_of(index: int, seed: int) -> int:
    """Each set is shuffled in its own way."""
    return seed + (index << 32)


def _pattern(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Spreads each corpus's turns evenly. Gives each place's corpus, and that turn's number."""
    corpora = np.repeat(np.arange(len(counts)), counts)
    turns = np.concatenate([np.arange(count) for count in counts])
    in_order = np.argsort((turns + 0.5) / counts[corpora], kind="stable")
    return corpora[in_order], turns[in_order]
