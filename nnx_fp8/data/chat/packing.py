"""Whole examples, packed into rows in which none sees another."""

import bisect
import dataclasses
import functools

import grain
import numpy as np

from nnx_fp8.data import order
from nnx_fp8.data.messages import DataError


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """Examples that lie end to end in `ids`. Those longer than a row are cut."""

    ids: np.ndarray
    trained: np.ndarray
    """For each id, whether it is a target."""
    starts: np.ndarray
    lengths: np.ndarray
    context: int

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, which: slice | np.ndarray) -> "Examples":
        return dataclasses.replace(self, starts=self.starts[which], lengths=self.lengths[which])

    def example(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Its ids and their flags, as far as a row holds them."""
        start = self.starts[index]
        span = slice(start, start + min(self.lengths[index], self.context + 1))
        return self.ids[span], self.trained[span]

    def contexts_needed(self) -> np.ndarray:
        """For each example, a context that reaches its last trained token."""
        needed = np.minimum(self.lengths - 1, self.context)
        for index in np.flatnonzero(self.lengths - 1 > self.context):
            start = self.starts[index]
            trained = self.trained[start : start + self.lengths[index]]
            needed[index] = np.flatnonzero(trained).max(initial=0)
        return needed

    @functools.cached_property
    def targets(self) -> np.ndarray:
        """How many tokens each example is trained on."""
        return np.array([self.example(i)[1].sum() for i in range(len(self))], np.int64)

    @functools.cached_property
    def rows(self) -> list[list[int]]:
        """Each example goes to the fullest row with room for it. The seed plays no part."""
        useful = np.flatnonzero(self.targets)
        if not len(useful):
            return []
        rows: list[list[int]] = []
        free: list[tuple[int, int]] = []  # The room that is left in a row, and its number. Sorted.
        for index in useful[order.shuffled(np.arange(len(useful)), len(useful), 0)[1]].tolist():
            size = min(int(self.lengths[index]) - 1, self.context)  # The last id is only a target.
            at = bisect.bisect_left(free, (size, 0))
            if at == len(free):
                rows.append([])
            room, row = free.pop(at) if at < len(free) else (self.context, len(rows) - 1)
            rows[row].append(index)
            if room > size:
                bisect.insort(free, (room - size, row))
        return rows

    def shuffled(self, numbers: np.ndarray, seed: int) -> order.Batch:
        """The rows with these running numbers, in endless shuffled passes."""
        return self.batch(order.shuffled(numbers, len(self.rows), seed)[1])

    def batch(self, rows: np.ndarray) -> order.Batch:
        """A number past the last row gives a row that is masked."""
        shape = len(rows), self.context
        batch = {name: np.zeros(shape, np.int32) for name in ("inputs", "targets", "positions")}
        batch["mask"] = np.zeros(shape, np.float32)
        for i, row in enumerate(rows):
            start = 0
            for ids, trained in map(self.example, self.rows[row] if row < len(self.rows) else ()):
                span = np.s_[i, start : start + len(ids) - 1]
                batch["inputs"][span], batch["targets"][span] = ids[:-1], ids[1:]
                batch["positions"][span], batch["mask"][span] = np.arange(len(ids) - 1), trained[1:]
                start += len(ids) - 1
            # Padding repeats a real token, so that it cannot stretch a scale that it shares.
            batch["inputs"][i, start:] = batch["inputs"][i, 0] if start else self.ids[0]
        return batch

    def require_rows(self, kind: str) -> None:
        if not len(self):
            raise DataError(
                f"The split leaves no {kind} examples. Give more rows that differ from each other, "
                "or change `val_fraction`."
            )
        if not self.rows:
            raise DataError(
                f"None of the {len(self):,} {kind} examples has an assistant's turn or a "
                f"completion in its first {self.context + 1:,} tokens. Give more data, or raise "
                "`context`."
            )


def chat_batches(
    examples: Examples, *, batch_size: int, seed: int, shard: order.Shard = (0, 1)
) -> grain.MapDataset:
    """Endless training batches of packed rows, from `load_chats(...).train`.

    A batch has int32 `"inputs"`, `"targets"` and `"positions"`, and a float32 `"mask"` that is 1
    on the targets to learn, all `[rows, context]`. Positions begin again with each example. An
    epoch takes each row once. Element k holds this process's rows of global batch k.
    """
    examples.require_rows("training")
    own = order.shard_rows(batch_size, shard)
    return order.dataset(lambda k: examples.shuffled(k * batch_size + own, seed))


def chat_eval_batches(
    examples: Examples,
    *,
    batch_size: int,
    max_batches: int | None = None,
    shard: order.Shard = (0, 1),
) -> grain.MapDataset:
    """Every packed row once, as in `chat_batches`. Masked rows fill up the last batch.

    `max_batches` keeps only the first so many.
    """
    examples.require_rows("held-out")
    own, count = order.shard_rows(batch_size, shard), -(-len(examples.rows) // batch_size)
    batches = order.dataset(lambda k: examples.batch(k * batch_size + own), count)
    return order.first(batches, max_batches)
