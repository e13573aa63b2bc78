"""Words the summary's lines on how many of each file's tokens are trained on and held out.

`load_text` and a prepared folder use it for their `summary()`.
"""

from collections.abc import Sequence

import numpy as np

from nnx_fp8.data.holding_out import Tokens

_MOST_LINES = 5  # More files than this share one line.


def describe(train: Tokens, val: Tokens) -> list[str]:
    """Returns a line for each file, with how many of its tokens are in `train` and in `val`."""
    if train.names is val.names:
        return _lines(train.names, {"to train on": train, "held out": val})
    return _lines(train.names, {"to train on": train}) + _lines(val.names, {"held out": val})


def span(names: Sequence[str]) -> str:
    """Names a list of files briefly: the only one, or "first to last (N files)"."""
    return names[0] if len(names) == 1 else f"{names[0]} to {names[-1]} ({len(names):,} files)"


def _lines(names: Sequence[str], uses: dict[str, Tokens]) -> list[str]:
    """Returns a line for each file with its count for each use, or one line for many files."""
    counts = np.stack([np.diff(tokens.edges) for tokens in uses.values()], 1)
    if len(names) > _MOST_LINES:
        names, counts = [span(names)], counts.sum(0, keepdims=True)
    shares = ([f"{n:,} {use}" for n, use in zip(row, uses, strict=True) if n] for row in counts)
    return [f"{name}: {', and '.join(s)}" for name, s in zip(names, shares, strict=True) if s]
