"""Says how many of each file's tokens are trained on, and how many are held out."""

import itertools
from typing import NamedTuple

from nnx_fp8.data.messages import some

_MOST_LINES = 5  # More files than this in a row, if they are used alike, share one line.


class _Share(NamedTuple):
    name: str
    train: int
    held_out: int


def named(names: list[str], counts: list[int] | None, total: int) -> list[tuple[str, int]]:
    """Each file with its count of tokens, or all files as one where the counts are not known."""
    if counts:
        return list(zip(names, counts, strict=True))
    return [(_span(names), total)]


def describe(sources: list[tuple[str, int]], cut: int, *, by_fraction: bool) -> list[str]:
    """Lines about files that lie end to end, of which the first `cut` tokens are trained on."""
    shares, start = [], 0
    for name, count in sources:
        train = min(max(cut - start, 0), count)
        if count:
            shares.append(_Share(name, train, count - train))
        start += count

    lines: list[str] = []
    for _, group in itertools.groupby(shares, lambda s: (s.train > 0, s.held_out > 0)):
        alike = list(group)
        if len(alike) > _MOST_LINES:
            names, trained, held_out = zip(*alike, strict=True)
            alike = [_Share(_span(list(names)), sum(trained), sum(held_out))]
        lines += map(_line, alike)

    unseen = [share.name for share in shares if not share.train]
    if by_fraction and cut and unseen:
        lines.append(
            f"The end of the data is held out, so nothing of {some(unseen, 3)} is trained on. "
            "To choose what is held out, put it in a folder named val."
        )
    return lines


def _span(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} to {names[-1]} ({len(names):,} files)"


def _line(share: _Share) -> str:
    if share.train and share.held_out:
        return (
            f"{share.name}: {share.train:,} to train on, and the last {share.held_out:,} held out"
        )
    if share.train:
        return f"{share.name}: {share.train:,} to train on"
    return f"{share.name}: {share.held_out:,} held out"
