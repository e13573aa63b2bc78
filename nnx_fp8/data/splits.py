"""Tells from their names which files and folders are a data set's validation and test splits."""

import re
from pathlib import Path

TRAIN = ("train", "training")
VALIDATION = ("val", "valid", "validation")
TEST = ("test", "testing", "t10k")
HELD_OUT = (*VALIDATION, *TEST)  # In order of preference.
DEVELOPMENT = ("dev", "eval", "holdout", "heldout")  # Rarer names for a validation split.

_SPLIT_WORDS = {*TRAIN, *HELD_OUT, *DEVELOPMENT}
_FILLER = {"set", "data", "split", "of"}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")


def words(name: str) -> list[str]:
    """The words of a name, without numbers and filler: `c4-TrainSet.01` has "c" and "train"."""
    found = [word.lower().removesuffix("set") for word in _WORD.findall(name)]
    return [word for word in found if word and word not in _FILLER]


def parse(name: str) -> tuple[str | None, tuple[str, ...]]:
    """The last word of a name that stands for a split, if there is one, and its other words.

    Two names are splits of one data set if their other words agree, as in `wiki.train` and
    `wiki.valid`. That keeps `the-night-train` and `the-test-of-time` apart.
    """
    found = words(name)
    for index in reversed(range(len(found))):
        if found[index] in _SPLIT_WORDS:
            return found[index], (*found[:index], *found[index + 1 :])
    return None, tuple(found)


def word_of(path: Path) -> str | None:
    return parse(path.name)[0]
