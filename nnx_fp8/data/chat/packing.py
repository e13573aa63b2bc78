"""Packs tokenized chat examples whole into rows of one length, and makes batches of the rows.

Positions restart with each example, which is how attention keeps the examples of a row apart. The
examples come from `load_chats`, and the shuffle from `order.py`.
"""

import bisect
import dataclasses
import functools

import grain
import numpy as np

from nnx_fp8.data import order
from nnx_fp8.data.messages import DataError


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """Tokenized examples, and their packing into rows of `context` tokens.

    Example i is the `lengths[i]` ids from `starts[i]` on. One that is longer than a row is cut.
    """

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
        """Returns one example's ids and `trained` flags, cut to at most `context + 1`."""
        start = self.starts[index]
        span = slice(start, start + min(self.lengths[index], self.context + 1))
        return self.ids[span], self.trained[span]

    def contexts_needed(self) -> np.ndarray:
        """Returns, for each example, a context that reaches its last trained token."""
        needed = np.minimum(self.lengths - 1, self.context)
        for index in np.flatnonzero(self.lengths - 1 > self.context):
            start = self.starts[index]
            trained = self.trained[start : start + self.lengths[index]]
            needed[index] = np.flatnonzero(trained).max(initial=0)
        return needed

    @functools.cached_property
    def targets(self) -> np.ndarray:
        """The number of trained tokens in each example, once it is cut to the context."""
        return np.array([self.example(i)[1].sum() for i in range(len(self))], np.int64)

    @functools.cached_property
    def rows(self) -> list[list[int]]:
        """The packing: for each row, the indices of the examples in it.

        Examples are taken in one shuffled order, and each goes to the fullest row with room for
        it (best fit). Those with no trained token are left out. The run's seed plays no part.
        """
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
        """Returns a batch of the rows at positions `numbers` in an endless series of shuffles."""
        return self.batch(order.shuffled(numbers, len(self.rows), seed)[1])

    def batch(self, rows: np.ndarray) -> order.Batch:
        """Builds a batch of these packed rows. An index past the last gives a masked row."""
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
            # Padding repeats a real token, so that its activations cannot inflate an FP8 scale.
            batch["inputs"][i, start:] = batch["inputs"][i, 0] if start else self.ids[0]
        return batch

    def require_rows(self, kind: str) -> None:
        """Raises `DataError` if no example has a trained token. `kind` names the split for that."""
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
    """Makes an endless, shuffled dataset of training batches from tokenized chats.

    Examples are packed whole into rows, several to a row, and an epoch takes each row once. The
    packing is the same for every seed. Batch `k` is computed from the seed and `k` alone: a run can
    resume at any step, and the global batch is the same for any number of processes.

    Args:
        examples: The `train` of what `load_chats` returned.
        batch_size: The number of packed rows in the global batch, over all processes.
        seed: Decides the order of the rows.
        shard: This process's index and the number of processes, which must divide `batch_size`.
            Each process gets its own consecutive rows of every global batch.

    Returns:
        A dataset whose element `k` is a dict of NumPy arrays, each `(rows, context)`, where `rows`
        is this process's share of `batch_size`. `"inputs"`, `"targets"` and `"positions"` are
        int32, and the positions restart at 0 with each example. The float32 `"mask"` is 1 on the
        targets to learn, and 0 on prompts and padding.

    Raises:
        UserError: If no example has a trained token within the context.

    Examples:
        Two examples share a row, and only their completions are trained on.

        >>> from pathlib import Path
        >>> from nnx_fp8 import data
        >>> _ = Path("two.json").write_text(
        ...     '[{"prompt": "1+1=", "completion": "2"}, {"prompt": "2+2=", "completion": "4"}]'
        ... )
        >>> chats = data.load_chats("two.json", tokenizer="byte", context=8, val_fraction=0)
        >>> batch = data.chat_batches(chats.train, batch_size=1, seed=0)[0]
        >>> batch["positions"].tolist()
        [[0, 1, 2, 3, 0, 1, 2, 3]]
        >>> batch["mask"].tolist()
        [[0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0]]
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
    """Makes a finite dataset of evaluation batches, which takes every packed row once.

    Fully masked rows fill up the last batch, so weight the loss by `"mask"`.

    Args:
        examples: The `val` of what `load_chats` returned.
        batch_size: The number of packed rows in the global batch, over all processes.
        max_batches: Keeps only the first so many batches. None keeps all.
        shard: This process's index and the number of processes, which must divide `batch_size`.

    Returns:
        A dataset of dicts with `"inputs"`, `"targets"`, `"positions"` and `"mask"`, each
        `(rows, context)`, as from `chat_batches`.

    Raises:
        UserError: If no example has a trained token within the context.

    Examples:
        >>> from pathlib import Path
        >>> from nnx_fp8 import data
        >>> _ = Path("one.jsonl").write_text('{"prompt": "6+6=", "completion": "12"}')
        >>> chats = data.load_chats("one.jsonl", tokenizer="byte", context=6, val_fraction=1)
        >>> batches = data.chat_eval_batches(chats.val, batch_size=2)
        >>> len(batches), batches[0]["mask"].astype(int).tolist()
        (1, [[0, 0, 0, 1, 1, 0], [0, 0, 0, 0, 0, 0]])
    """
    examples.require_rows("held-out")
    own, count = order.shard_rows(batch_size, shard), -(-len(examples.rows) // batch_size)
    batches = order.dataset(lambda k: examples.batch(k * batch_size + own), count)
    return order.first(batches, max_batches)
