"""Decides which examples make up batch k, as a pure function of the seed and k.

Nothing is carried from one batch to the next. So resuming at any step costs one batch, the shuffle
needs no memory, and the global batch is the same however many processes share it. The batches of
text, chats and images all take their order and their random numbers from here.
"""

import hashlib
import math
import sys
from collections.abc import Callable
from typing import Any

import grain
import numpy as np

from nnx_fp8.data.messages import DataError

Batch = dict[str, np.ndarray]
Shard = tuple[int, int]
"""This process's index, and the number of processes."""

_ROUNDS = 4


def shard_rows(batch_size: int, shard: Shard) -> np.ndarray:
    """Returns the indices of the rows that this process reads of each global batch."""
    index, count = shard
    if not 0 <= index < count:
        raise DataError(f"A shard is (index, count) with 0 <= index < count, not {shard}.")
    if batch_size < 1 or batch_size % count:
        raise DataError(
            f"`batch_size` must be a positive multiple of the number of processes ({count}), "
            f"not {batch_size}."
        )
    return np.arange(batch_size).reshape(count, -1)[index]


def random_bits(seed: int, purpose: str, counters: np.ndarray) -> np.ndarray:
    """Returns a random uint64 for each counter, the same on every machine and NumPy version.

    Each `purpose`, such as "flip", gives an independent stream from the same seed.
    """
    key = hashlib.sha256(f"{seed} {purpose}".encode()).digest()[:8]
    return _mix(counters.astype(np.uint64) + np.frombuffer(key, "<u8"))


def uniform(seed: int, purpose: str, counters: np.ndarray) -> np.ndarray:
    """Returns a random float in [0, 1) for each counter, from `random_bits`."""
    return (random_bits(seed, purpose, counters) >> 11) / 2**53


def _mix(bits: np.ndarray) -> np.ndarray:
    """Scrambles uint64 values, with SplitMix64's constants."""
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def shuffled(positions: np.ndarray, size: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Maps positions in an endless series of shuffled epochs to `(epochs, example indices)`.

    Each epoch is another permutation of `size` examples, which is computed and not stored: a
    Feistel network permutes the smallest square that holds `size`, and an index that lands outside
    goes through again. (Grain's `index_shuffle` takes one index a call, needs milliseconds for
    small sizes, and repeats an example at size 65,537.)
    """
    epochs, examples = np.divmod(positions.astype(np.uint64), size)
    keys, side = random_bits(seed, "shuffle", epochs), math.isqrt(size - 1) + 1
    todo = np.arange(len(positions))
    while len(todo):
        key, (left, right) = keys[todo], np.divmod(examples[todo], side)
        for turn in range(_ROUNDS):
            left, right = right, (left + (_mix(key + turn * side + right) >> 1)) % side
        examples[todo] = left * side + right
        todo = todo[examples[todo] >= size]
    return epochs.astype(np.int64), examples.astype(np.int64)


def dataset(batch: Callable[[int], Batch], length: int = sys.maxsize) -> grain.MapDataset:
    """Returns a Grain dataset whose element k is `batch(k)`. By default it is endless."""
    return grain.MapDataset.source(range(length)).map(batch)


def first(batches: grain.MapDataset, count: int | None) -> grain.MapDataset:
    """Returns the first `count` evaluation batches, or all if `count` is None."""
    if count is not None and count < 1:
        raise DataError(f"Evaluation needs at least one batch, not {count}.")
    return batches[:count]


def first_rows(
    batches: grain.MapDataset, count: int | None, batch_size: int, shard: Shard
) -> grain.MapDataset:
    """Limits evaluation batches of tokens to their first `count` rows. None keeps all.

    Rows are counted over all processes. Those of the last batch that are past `count` are masked.
    """
    if count is None:
        return batches
    rows, needed = shard_rows(batch_size, shard), first(batches, -(-count // batch_size))

    def batch(k: int) -> Batch:
        whole: Any = needed[k]
        return whole | {"mask": whole["mask"] * (k * batch_size + rows < count)[:, None]}

    return dataset(batch, len(needed))
