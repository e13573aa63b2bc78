"""Batches of next-token windows over an array of ids."""

import grain
import numpy as np

from nnx_fp8.data import order
from nnx_fp8.data.messages import DataError

# Multiples of the golden ratio, modulo 1, spread evenly and never repeat.
_GOLDEN = (5**0.5 - 1) / 2
# A shuffle's cost is that of its many NumPy calls, so this many batches share one.
_BATCHES_PER_SHUFFLE = 64


def text_batches(
    tokens: np.ndarray, *, context: int, batch_size: int, seed: int, shard: order.Shard = (0, 1)
) -> grain.MapDataset:
    """Endless training batches: `{"inputs", "targets"}`, int32 `[rows, context]`.

    An epoch cuts the text into windows and takes each once, in shuffled order. The next one cuts
    at another offset, so a token is seen at many places in the context. Element k holds this
    process's rows of global batch k.
    """
    _check_context(context)
    if len(tokens) <= context:
        raise DataError(
            f"The training text is too short: it has {len(tokens):,} tokens, and a context of "
            f"{context:,} needs {context + 1:,}. Give more text with `data`, or lower `context`."
        )
    tokens, rows = np.asarray(tokens), order.shard_rows(batch_size, shard)
    windows = max(len(tokens) // context - 1, 1)  # One is given up, to leave room for the offset.
    offsets = len(tokens) - windows * context
    phase = order.uniform(seed, "offset", np.zeros(1))
    span = np.arange(context + 1)

    def starts_of(group: int) -> np.ndarray:
        """Where the windows of a group of batches start: `[batches, rows]`."""
        numbers = group * _BATCHES_PER_SHUFFLE + np.arange(_BATCHES_PER_SHUFFLE)
        positions = numbers[:, None] * batch_size + rows
        epochs, chosen = order.shuffled(positions.ravel(), windows, seed)
        starts = chosen * context + ((phase + epochs * _GOLDEN) % 1 * offsets).astype(np.int64)
        return starts.reshape(positions.shape)

    # Not `functools.lru_cache`, which Grain could not send to its worker processes.
    latest: dict[int, np.ndarray] = {}

    def batch(k: int) -> order.Batch:
        group, place = divmod(k, _BATCHES_PER_SHUFFLE)
        starts = latest.get(group)
        if starts is None:
            latest.clear()
            starts = latest[group] = starts_of(group)
        return _shifted(tokens[starts[place, :, None] + span])

    return order.dataset(batch)


def text_eval_batches(
    tokens: np.ndarray,
    *,
    context: int,
    batch_size: int,
    max_batches: int | None = None,
    shard: order.Shard = (0, 1),
) -> grain.MapDataset:
    """Consecutive windows in which every token after the first is a target once.

    All batches have one shape: a float32 `"mask"` is 0 on the padding at the end.
    `max_batches` keeps only the first so many.
    """
    _check_context(context)
    if len(tokens) < 2:
        raise DataError(
            f"The held-out text is too short: it has {len(tokens)} of the 2 tokens that evaluation "
            "needs. Give more text with `data` or `val_data`."
        )
    if max_batches is not None and max_batches < 1:
        raise DataError(f"Evaluation needs at least one batch, not {max_batches}.")
    tokens, rows = np.asarray(tokens), order.shard_rows(batch_size, shard)
    batches = -(-(len(tokens) - 1) // (context * batch_size))

    def batch(k: int) -> order.Batch:
        places = (k * batch_size + rows)[:, None] * context + np.arange(context + 1)
        mask = (places[:, 1:] < len(tokens)).astype(np.float32)
        return _shifted(tokens[np.minimum(places, len(tokens) - 1)]) | {"mask": mask}

    return order.dataset(batch, min(batches, max_batches or batches))


def _check_context(context: int) -> None:
    if context < 1:
        raise DataError(f"`context` must be at least 1, not {context}.")


def _shifted(windows: np.ndarray) -> order.Batch:
    return {"inputs": windows[:, :-1].astype(np.int32), "targets": windows[:, 1:].astype(np.int32)}
