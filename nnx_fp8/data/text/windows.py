"""Cuts an array of token ids into batches for next-token prediction.

A window is `context + 1` consecutive ids, which give one row of inputs and one of targets. The ids
come from `load_text`, and the shuffle from `order.py`.
"""

import grain
import numpy as np

from nnx_fp8.data import order
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.spliced import indexable

# Multiples of the golden ratio, modulo 1, spread evenly and never repeat.
_GOLDEN = (5**0.5 - 1) / 2
# This many batches are shuffled in one call, since a shuffle's cost is mostly NumPy's overhead.
_BATCHES_PER_SHUFFLE = 64


def windows_in(tokens: np.ndarray, context: int) -> int:
    """Returns the number of windows in an epoch. One is given up to leave room for the offset."""
    _check_context(context)
    return max(len(tokens) // context - 1, 1)


class Windows:
    """The windows of one text, as an endless sequence of shuffled epochs.

    A window's running number is its position in that sequence. Each epoch cuts the text at another
    offset.
    """

    def __init__(self, tokens: np.ndarray, context: int, seed: int, starts: np.ndarray | None):
        _check_context(context)
        if len(tokens) <= context:
            raise DataError(
                f"The training text is too short: it has {len(tokens):,} tokens, and a context of "
                f"{context:,} needs {context + 1:,}. Give more text with `data`, or lower "
                "`context`."
            )
        self._tokens, self._context, self._seed = indexable(tokens), context, seed
        self._starts = starts
        self._count = windows_in(tokens, context)
        self._phase = order.uniform(seed, "offset", np.zeros(1))

    def firsts(self, numbers: np.ndarray) -> np.ndarray:
        """Returns the index of each window's first token, given its running number."""
        epochs, chosen = order.shuffled(numbers, self._count, self._seed)
        room = len(self._tokens) - self._count * self._context
        offsets = (self._phase + epochs * _GOLDEN) % 1 * room
        return chosen * self._context + offsets.astype(np.int64)

    def shuffled(self, numbers: np.ndarray) -> order.Batch:
        """Returns a batch of the windows with these running numbers."""
        return self.batch(self.firsts(numbers))

    def batch(self, firsts: np.ndarray) -> order.Batch:
        """Returns a batch of the windows that begin at the token indices `firsts`."""
        return _cut(self._tokens, firsts[:, None] + np.arange(self._context + 1), self._starts)


def text_batches(
    tokens: np.ndarray,
    *,
    context: int,
    batch_size: int,
    seed: int,
    shard: order.Shard = (0, 1),
    starts: np.ndarray | None = None,
    skip: int = 0,
) -> grain.MapDataset:
    """Makes an endless, shuffled dataset of training batches for next-token prediction.

    An epoch cuts the text into windows of `context` tokens and takes each once, which covers all
    but less than two windows at the ends. The next epoch cuts at another offset, so a token is seen
    at many places in the context. Batch `k` is computed from the seed and `k` alone: a run can
    resume at any step, and the global batch is the same for any number of processes.

    Args:
        tokens: The ids, `(tokens,)`, such as `load_text(...).train`.
        context: The number of tokens in a row.
        batch_size: The number of rows in the global batch, over all processes.
        seed: Decides the order of the windows and the offsets of the epochs.
        shard: This process's index and the number of processes, which must divide `batch_size`.
            Each process gets its own consecutive rows of every global batch.
        starts: The sorted indices at which documents start, such as `TextData.train_starts`. Give
            them to keep the documents in a row apart.
        skip: The number of windows to pass over at the start of the shuffled order.

    Returns:
        A dataset whose element `k` is a dict of NumPy arrays, each `(rows, context)`, where `rows`
        is this process's share of `batch_size`. `"inputs"` and `"targets"` are int32, and the
        targets are one token ahead. With `starts` it also has int32 `"positions"`, which restart at
        0 with each document, and a float32 `"mask"`, which is 0 where the target is the first token
        of a document.

    Raises:
        UserError: If there are fewer than `context + 1` tokens.

    Examples:
        >>> from nnx_fp8 import data
        >>> batches = data.text_batches(np.arange(100), context=8, batch_size=4, seed=0)
        >>> batch = batches[1_000_000]
        >>> batch["inputs"].shape
        (4, 8)
        >>> (batch["targets"] - batch["inputs"])[0].tolist()
        [1, 1, 1, 1, 1, 1, 1, 1]
    """
    windows, rows = Windows(tokens, context, seed, starts), order.shard_rows(batch_size, shard)

    def firsts_of(group: int) -> np.ndarray:
        """Returns where each window of a group of batches begins, as `(batches, rows)`."""
        batches = group * _BATCHES_PER_SHUFFLE + np.arange(_BATCHES_PER_SHUFFLE)
        numbers = skip + batches[:, None] * batch_size + rows
        return windows.firsts(numbers.ravel()).reshape(numbers.shape)

    # Caches the latest group. Grain could not send a `functools.lru_cache` to its worker processes.
    latest: dict[int, np.ndarray] = {}

    def batch(k: int) -> order.Batch:
        group, place = divmod(k, _BATCHES_PER_SHUFFLE)
        firsts = latest.get(group)
        if firsts is None:
            latest.clear()
            firsts = latest[group] = firsts_of(group)
        return windows.batch(firsts[place])

    return order.dataset(batch)


def text_eval_batches(
    tokens: np.ndarray,
    *,
    context: int,
    batch_size: int,
    max_batches: int | None = None,
    shard: order.Shard = (0, 1),
    starts: np.ndarray | None = None,
) -> grain.MapDataset:
    """Makes a finite dataset of evaluation batches, which takes the text once and in order.

    The windows are consecutive, so every token after the first is a target exactly once. The last
    batch is padded to the shape of the others, so weight the loss by `"mask"`.

    Args:
        tokens: The ids, `(tokens,)`, such as `load_text(...).val`.
        context: The number of tokens in a row.
        batch_size: The number of rows in the global batch, over all processes.
        max_batches: Keeps only the first so many batches. None keeps all.
        shard: This process's index and the number of processes, which must divide `batch_size`.
        starts: The sorted indices at which documents start, such as `TextData.val_starts`. With
            them, batches also have `"positions"`, and the first token of a document is masked.

    Returns:
        A dataset of dicts of NumPy arrays, each `(rows, context)`, where `rows` is this process's
        share of `batch_size`: int32 `"inputs"` and `"targets"`, and a float32 `"mask"` that is 1 on
        the targets to score and 0 on padding.

    Raises:
        UserError: If there are fewer than 2 tokens.

    Examples:
        >>> from nnx_fp8 import data
        >>> batches = data.text_eval_batches(np.arange(7), context=4, batch_size=2)
        >>> len(batches)
        1
        >>> batches[0]["targets"].tolist()
        [[1, 2, 3, 4], [5, 6, 6, 6]]
        >>> batches[0]["mask"].tolist()
        [[1.0, 1.0, 1.0, 1.0], [1.0, 1.0, 0.0, 0.0]]
    """
    _check_context(context)
    if len(tokens) < 2:
        raise DataError(
            f"The held-out text is too short: it has {len(tokens)} of the 2 tokens that evaluation "
            "needs. Give more text with `data` or `val_data`."
        )
    tokens, rows = indexable(tokens), order.shard_rows(batch_size, shard)
    batches = -(-(len(tokens) - 1) // (context * batch_size))

    def batch(k: int) -> order.Batch:
        places = (k * batch_size + rows)[:, None] * context + np.arange(context + 1)
        mask = (places[:, 1:] < len(tokens)).astype(np.float32)
        cut = _cut(tokens, places, starts)
        return cut | {"mask": mask * cut.get("mask", 1)}

    return order.first(order.dataset(batch, batches), max_batches)


def _check_context(context: int) -> None:
    if context < 1:
        raise DataError(f"`context` must be at least 1, not {context}.")


def _cut(tokens: np.ndarray, places: np.ndarray, starts: np.ndarray | None) -> order.Batch:
    """Gathers the ids at `places`, `(rows, context + 1)`, into a batch of inputs and targets.

    Places past the end repeat the last id. With `starts`, it adds positions that restart with each
    document, and a mask that is 0 where the target opens a new one.
    """
    windows = tokens[np.minimum(places, len(tokens) - 1)].astype(np.int32)
    batch = {"inputs": windows[:, :-1], "targets": windows[:, 1:]}
    if starts is None:
        return batch
    documents = np.searchsorted(starts, places, side="right")
    goes_on = documents[:, 1:] == documents[:, :-1]
    columns = np.arange(places.shape[1], dtype=np.int32)
    begins = np.maximum.accumulate(np.where(np.pad(goes_on, ((0, 0), (1, 0))), 0, columns), axis=1)
    return batch | {"positions": (columns - begins)[:, :-1], "mask": goes_on.astype(np.float32)}
