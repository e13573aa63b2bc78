"""Assembles the corpora of a mix, given those that its run has had, and keeps them apart.

`TextTask` and `ChatTask` call `assemble`. A corpus's order of rows holds only while its training
data stays the same, which leads to two rules:

- A corpus that is dropped stays on the roster with a weight of 0, so what it holds out stays cut
  from the others.
- A corpus that joins later takes nothing from the earlier ones. What they train on is cut from its
  held-out data instead, since the model may have learned that already.
"""

import dataclasses
import glob
import itertools
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from nnx_fp8.data import messages, mixing
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.options import MixEntry, TextOptions, absolute
from nnx_fp8.data.reading import Member


class Past(NamedTuple):
    """The corpora of the run being resumed (`same_run`), or of one that a new run starts from."""

    members: Sequence[Member] = ()
    same_run: bool = False


class Kind(NamedTuple):
    """The functions for one kind of corpus: `TextData`, or `ChatData`.

    They load the corpora of a mix, and remove what one trains on and another holds out.
    """

    load: Callable[[list[str | None]], list[Any]]
    """Loads a corpus from each path."""
    apart_from: Callable[[Any, list[Any]], Any]
    """Cuts from a corpus's training data what the other corpora hold out."""
    unseen_by: Callable[[Any, list[Any]], Any]
    """Cuts from a corpus's held-out data what the other corpora train on."""


class Roster(NamedTuple):
    """The corpora of a run: a `Member` for each, and in `sets` its loaded and cut data."""

    members: list[Member]
    sets: list[Any]
    options: TextOptions
    """The options, with a `mix` that gives this roster again without a `Past`."""


def assemble(options: TextOptions, kind: Kind, past: Past, cuts_first_sets: bool = True) -> Roster:
    """Loads the corpora that `options` name, and cuts each one's held-out data from the others.

    Those that `past` had come first, in their old order, and are recognized by their content. With
    `cuts_first_sets=False`, for early data versions, a run's first corpora are not cut.
    """
    entries, sets = _load(options, kind, past)
    places: list[int] = []
    names: list[str] = []
    for member in past.members:
        alike = (i for i, own in enumerate(sets) if own.fingerprint == member.fingerprint)
        if (place := next((i for i in alike if i not in places), None)) is not None:
            entries[place] = entries[place]._replace(joined=member.joined)
            places.append(place)
            names.append(member.name)
    latest = max((entries[place].joined for place in places), default=None)
    for place in [i for i in range(len(options.entries())) if i not in places]:
        if latest is not None:
            entries[place] = entries[place]._replace(joined=latest + 1)
        others = [entry.path for entry in entries if entry.path != entries[place].path]
        places.append(place)
        names.append(_name(entries[place].path, others, names))
    entries, whole = [entries[place] for place in places], [sets[place] for place in places]
    shares = mixing.shares_of([float(entry.weight) for entry in entries])

    sets, members = list(whole), []
    for i, (path, _, joined) in enumerate(entries):
        peers = [x for j, x in enumerate(whole) if j != i and entries[j].joined <= joined]
        if peers and (joined or cuts_first_sets):
            with messages.about(path):
                sets[i] = kind.apart_from(whole[i], peers)
        fingerprints = whole[i].fingerprint, sets[i].fingerprint
        members.append(Member(names[i], path and absolute(path), *fingerprints, shares[i], joined))
    for i, member in enumerate(members):
        if earlier := [x for j, x in enumerate(sets) if members[j].joined < member.joined]:
            sets[i] = kind.unseen_by(sets[i], earlier)
    if entries[1:]:
        options = dataclasses.replace(options, data=None, mix=tuple(map(str, entries)))
    return Roster(members, sets, options)


def _load(options: TextOptions, kind: Kind, past: Past) -> tuple[list[MixEntry], list[Any]]:
    """Loads the corpora that `options` name, and at weight 0 any that a resumed run has dropped."""
    entries = options.entries()
    sets = kind.load([entry.path for entry in entries])
    found = {own.fingerprint for own in sets}
    named = {entry.path and absolute(entry.path) for entry in entries}
    dropped = [
        member.path
        for member in past.members
        if member.path and member.fingerprint not in found and member.path not in named
    ]
    # Keeping a dropped corpus makes a mix, which can have neither `val_data` nor the built-in text.
    if not (past.same_run and dropped) or options.val_data or None in named:
        return entries, sets
    entries += [MixEntry(path, "0") for path in dropped]
    try:
        return entries, kind.load([entry.path for entry in entries])
    except DataError as error:
        raise type(error)(
            f"The run has read {', '.join(dropped)}, and needs that to keep its held-out data "
            f"apart. {error} If it has moved, name it in `mix`, with a weight of 0 to read no more "
            "of it. To do without it, start a new run with `init_from`."
        ) from None


def _name(path: str | None, others: Sequence[str | None], taken: Collection[str]) -> str:
    """Names a corpus by the shortest end of its path that tells it from the `others`.

    So web/*.parquet is "web". If every end is shared or `taken`, a number is added.
    """

    def ends(path: str | None) -> list[str]:
        parts = PurePath(absolute(path) if path else "default").parts
        plain = [re.sub(r"[^\w.-]", "_", part) for part in parts if glob.escape(part) == part]
        return ["/".join(plain[start:]) for start in reversed(range(len(plain)))] or ["data"]

    own, theirs = ends(path), {end for other in others for end in ends(other)}
    numbered = (f"{own[0]}-{number}" for number in itertools.count(1))
    choices = itertools.chain((end for end in own if end not in theirs), numbered)
    return next(name for name in choices if name not in taken)
