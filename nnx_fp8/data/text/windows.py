"""Batches of next-token windows over an array of ids."""

import grain
import numpy as np

from nnx_fp8.data import order
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.spliced import indexable

# Multiples of the golden ratio, modulo 1, spread evenly and never repeat.
_GOLDEN = (5**0.5 - 1) / 2
# A shuffle's cost is that of its many NumPy calls, so this many batches share one.
_BATCHES_PER_SHUFFLE = 64


def windows_in(tokens: np.ndarray, context: int) -> int:
    """How many an epoch has. One is given up, to leave room for the offset."""
    _check_context(context)
    return max(len(tokens) // context - 1, 1)


class Windows:
    """The windows of one text, in endless shuffled epochs."""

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
        """Where the windows with these running numbers begin."""
        epochs, chosen = order.shuffled(numbers, self._count, self._seed)
        room = len(self._tokens) - self._count * self._context
        offsets = (self._phase + epochs * _GOLDEN) % 1 * room
        return chosen * self._context + offsets.astype(np.int64)

    def shuffled(self, numbers: np.ndarray) -> order.Batch:
        """The windows with these running numbers."""
        return self.batch(self.firsts(numbers))

    def batch(self, firsts: np.ndarray) -> order.Batch:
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
    """Endless training batches: `{"inputs", "targets"}`, int32 `[rows, context]`.

    An epoch cuts the text into windows and takes each once, in shuffled order. The next one cuts
    at another offset, so a token is seen at many places in the context. Element k holds this
    process's rows of global batch k. The first `skip` windows of that order are passed over.

    Given the `starts` of the documents, a batch also has `"positions"` that begin again with each,
    and a `"mask"` that leaves out each one's first token.
    """
    windows, rows = Windows(tokens, context, seed, starts), order.shard_rows(batch_size, shard)

    def firsts_of(group: int) -> np.ndarray:
        """Where the windows of a group of batches begin: `[batches, rows]`."""
        batches = group * _BATCHES_PER_SHUFFLE + np.arange(_BATCHES_PER_SHUFFLE)
        numbers = skip + batches[:, None] * batch_size + rows
        return windows.firsts(numbers.ravel()).reshape(numbers.shape)

    # Not `functools.lru_cache`, which Grain could not send to its worker processes.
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
    """Consecutive windows in which every token after the first is a target once.

    All batches have one shape: a float32 `"mask"` is 0 on the padding at the end.
    `max_batches` keeps only the first so many. `starts` is as for `text_batches`.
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
    windows = tokens[np.minimum(places, len(tokens) - 1)].astype(np.int32)
    batch = {"inputs": windows[:, :-1], "targets": windows[:, 1:]}
    if starts is None:
        return batch
    documents = np.searchsorted(starts, places, side="right")
    goes_on = documents[:, 1:] == documents[:, :-1]
    columns = np.arange(places.shape[1], dtype=np.int32)
    begins = np.maximum.accumulate(np.where(np.pad(goes_on, ((0, 0), (1, 0))), 0, columns), axis=1)
    return batch | {"positions": (columns - begins)[:, :-1], "mask": goes_on.astype(np.float32)}
