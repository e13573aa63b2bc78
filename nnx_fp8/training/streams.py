"""Lets a run resume on data that cannot report its position, such as a list or a generator.

`batches.py` wraps such data in a `Stream`, which counts the batches, and on a resume skips as many.
"""

import collections
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from nnx_fp8.errors import UserError
from nnx_fp8.processes import say, warn

_COUNT = "batches_read"


def fingerprint(batch: Any) -> str:
    """Returns a text that identifies a batch: its arrays' shapes and a hash of their values."""

    def values(x: Any) -> np.ndarray:
        is_key = isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(x) if is_key else x)

    leaves = [values(leaf) for leaf in jax.tree.leaves(batch)]
    digest = hashlib.sha256(b"".join(leaf.tobytes() for leaf in leaves)).hexdigest()[:12]
    return f"{[leaf.shape for leaf in leaves]} {digest}"


def is_stream_state(state: Any) -> bool:
    """Whether a stored position came from a `Stream`, and not from the user's own iterator."""
    return isinstance(state, dict) and state.keys() == {_COUNT, "first", "last"}


class Stream:
    """Gives plain batches the `get_state` and `set_state` of a Grain iterator.

    The state is how many batches were read, with fingerprints of the first and the last. To resume,
    an iterator is read up to there again, and a function is asked for the batches after that count.
    """

    def __init__(self, source: Iterator[Any] | Callable[[int], Iterable[Any]]) -> None:
        self._source = source
        self._iterator = source if isinstance(source, Iterator) else None
        self._count = 0
        self._first: str | None = None
        self._last: Any = None

    def __next__(self) -> Any:
        batch = self._open() if self._iterator is None else next(self._iterator)
        # Copy the batch, since a loader may refill its buffer while an earlier step still reads it.
        self._last = jax.tree.map(_copy, batch)
        self._first = self._first or fingerprint(self._last)
        self._count += 1
        return self._last

    def _open(self) -> Any:
        """Asks the user's function for the batches after those already read. Returns the first."""
        assert callable(self._source)
        batches = self._source(self._count)
        require_batches(batches)
        self._iterator = iter(batches)
        batch = next(self._iterator)
        if self._count and fingerprint(batch) == self._first:
            warn(
                f"The data goes on with the run's very first batch, after {self._count} were read. "
                "Unless an epoch has just ended, its function ignores that count."
            )
        return batch

    def get_state(self) -> dict[str, Any]:
        """Returns the count of batches read, with fingerprints of the first and the last."""
        return {_COUNT: self._count, "first": self._first, "last": fingerprint(self._last)}

    def set_state(self, state: dict[str, Any]) -> None:
        """Moves to a stored position, and raises if the data is not what the run has had.

        An iterator is read up to there. A function is not checked, and is given the count later.
        """
        self._count, self._first = state[_COUNT], state["first"]
        if self._iterator is None:
            return
        say(f"Reading past the {self._count:,} batches that the run has had...")
        earlier = enumerate(itertools.islice(self._iterator, self._count), 1)
        first = next(earlier, (0, None))
        self._check(first, 1, state["first"])
        last = collections.deque(itertools.chain([first], earlier), maxlen=1).pop()
        self._check(last, self._count, state["last"])
        self._last = last[1]

    def _check(self, numbered: tuple[int, Any], number: int, expected: str) -> None:
        """Raises unless a `(count, batch)` pair has this `number` and `expected` fingerprint."""
        if numbered[0] != number:
            problem = f"it ends after {numbered[0]} batches"
        elif fingerprint(numbered[1]) != expected:
            problem = f"its batch {number} is not the one that the run had"
        else:
            return
        raise UserError(
            f"The data cannot be resumed after batch {self._count}: {problem}, so rows could be "
            "read twice or left out. Give an iterable that starts from the beginning, with the "
            "same seed. If yours goes on by itself or never repeats, give `lambda read: batches`."
        )


def require_batches(batches: Any) -> None:
    """Raises a UserError for what cannot be iterated, or is more likely one batch than several."""
    is_iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if not is_iterable or isinstance(batches, str | bytes | dict | np.ndarray | jax.Array):
        raise UserError(
            f"Expected an iterable of batches, not a {type(batches).__name__}. Give a Grain "
            "dataset, a list, a generator or a data loader, each element of which is a whole batch."
        )


def _copy(x: Any) -> Any:
    """Copies a host array, such as NumPy's or PyTorch's, to NumPy. Anything else is unchanged."""
    is_buffer = hasattr(x, "__array__") and not isinstance(x, jax.Array)
    return np.asarray(x).copy() if is_buffer else x
