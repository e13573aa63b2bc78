"""Tells from a file's or a folder's name whether it is a training, validation or test split.

The readers of text, chats and images all parse names here, so the same words count for each. They
decide for themselves what to do with a name that is unclear, such as `the-test-of-time`.
"""

import re
from collections.abc import Collection
from typing import Literal, NamedTuple

Role = Literal["train", "validation", "test"]

WORDS: dict[str, Role] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("holdout", "heldout"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}

_FILLER = {"of", "split", "part", "shard", "images"}
_HASH = re.compile(r"(?<![^\W_])(?=[a-f]*\d)[\da-f]{8,}(?![^\W_])")  # As in the Hub's shards.
_WORD = re.compile(r"(?i:t10k|h[eo]ld[-_ ]out)|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")


class Name(NamedTuple):
    """A name, parsed into its split word and its other words."""

    role: Role | None
    """The split that the name's split word stands for, or None if it has no such word."""
    rest: tuple[str, ...]
    """Its other words, without numbers, hashes, single letters and filler such as "set"."""
    plain: bool
    """Whether the split word stands alone or between dots, as in `TestSet-01` or `wiki.test`."""

    @property
    def sounds_held_out(self) -> bool:
        """Whether the name has a word for a validation or a test split."""
        return self.role in ("validation", "test")

    def has_twin(self, neighbours: Collection["Name"]) -> bool:
        """Whether `neighbours` has a training split for it: x_train, x or train for x_val."""
        return (
            Name("train", (), True) in neighbours
            or any(Name("train", self.rest, plain) in neighbours for plain in (True, False))
            or (bool(self.rest) and Name(None, self.rest, False) in neighbours)
        )


NO_SPLIT = Name(None, (), False)


def parse(name: str) -> Name:
    """Parses a name that has no file suffix. A held-out word wins over a training word."""
    found = (re.sub("[-_ ]", "", word.lower()) for word in _WORD.findall(_HASH.sub(" ", name)))
    stems = (word.removesuffix("set").removesuffix("data") for word in found)
    words = [word for word in stems if word not in _FILLER and len(word.encode()) > 1]
    word = min(WORDS.keys() & words, key=lambda w: (WORDS[w] == "train", w), default=None)
    rest = tuple(other for other in words if other != word)
    if word is None:
        return Name(None, rest, False)
    return Name(WORDS[word], rest, not rest or word in name.lower().split("."))
