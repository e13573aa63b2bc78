"""A run's position in each of its corpora, from which its batches are computed.

Checkpoints store a `Reading`. It counts the rows read and not the steps, so a run can change its
batch size or its mix and neither skip nor repeat a row. A `Task` makes its batches through it, and
`mixing.py` says whose turn each row is.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import grain
import numpy as np

from nnx_fp8.data import order
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.mixing import PERIOD, Turns

VERSION = 1

Rows = Callable[[np.ndarray], order.Batch]
"""A function from running numbers in one corpus's shuffled order to a batch of those rows."""


@dataclasses.dataclass(frozen=True)
class Member:
    """One corpus of a run: its identity, its share of the mix, and how far it has been read.

    A `Task` describes it, and a `Reading` sets the last three fields.
    """

    name: str
    """Its name in the log, which stays the same when its files move."""
    path: str | None
    fingerprint: str
    """The fingerprint of the corpus as it loads by itself. A resumed run recognizes it by this."""
    trained: str
    """Its fingerprint once what other corpora hold out is cut. Its order holds while this does."""
    share: int = PERIOD
    """How many of every `PERIOD` rows of the mix it gives."""
    joined: int = 0
    """0 if the run began with it. Each amendment that adds corpora gives them the next number."""
    seed: int = 0
    """The seed of its shuffle."""
    read: int = 0
    """How many of its rows have been trained on."""
    scored: int | None = None
    """How many of its held-out rows are evaluated. None: all."""


@dataclasses.dataclass(frozen=True)
class Reading:
    """A run's position in its data after `step`, with the settings that decide its next batches."""

    members: Sequence[Member]
    batch_size: int
    context: int
    eval_batches: int | None
    step: int = 0
    rows: int = 0
    """How many rows the run has trained on, not counting those of a run that it started from."""

    @classmethod
    def fresh(
        cls,
        members: Sequence[Member],
        *,
        batch_size: int,
        context: int,
        seed: int,
        eval_batches: int | None,
        eval_batch_size: int,
    ) -> Self:
        """Returns the reading of a new run, at the start of every corpus.

        Each corpus gets a seed of its own, and a share of `eval_batches` by its weight.
        """

        def scored(member: Member) -> int | None:
            """Returns how many of a member's held-out rows to evaluate, or None for all."""
            if eval_batches is None:
                return None
            if eval_batches < 1:
                raise DataError(f"Evaluation needs at least one batch, not {eval_batches}.")
            return max(round(eval_batches * member.share / PERIOD), 1) * eval_batch_size

        members = [
            dataclasses.replace(member, seed=seed + (index << 32), scored=scored(member))
            for index, member in enumerate(members)
        ]
        return cls(members, batch_size, context, eval_batches)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        fields = dict(stored)
        if fields.pop("version") > VERSION:
            raise DataError("A newer nnx-fp8 stored this run's place in its data. Upgrade.")
        members = [Member(**member) for member in fields.pop("members")]
        return cls(members, **fields)

    def to_dict(self) -> dict[str, Any]:
        return {"version": VERSION, **dataclasses.asdict(self)}

    @property
    def shares(self) -> str:
        """The mix as text, such as "web=0.8 code=0.2"."""
        return " ".join(f"{member.name}={member.share / PERIOD:g}" for member in self.members)

    def at(self, step: int) -> Self:
        """Returns this reading advanced to just after `step`."""
        rows = (step - self.step) * self.batch_size
        members = [
            dataclasses.replace(member, read=read)
            for member, read in zip(self.members, self._turns().read_after(rows), strict=True)
        ]
        return dataclasses.replace(self, members=members, step=step, rows=self.rows + rows)

    def continued(self, earlier: "Reading") -> dict[str, Member]:
        """Returns, by name, the members of `earlier` whose position carries over to this reading.

        Those have the same name, the same training data and the same context, and so the same rows.
        """
        own = {(member.name, member.trained) for member in self.members}
        same = (member for member in earlier.members if (member.name, member.trained) in own)
        return {member.name: member for member in same if earlier.context == self.context}

    def after(self, earlier: "Reading", *, same_run: bool) -> Self:
        """Returns this reading, with each corpus at the position and seed it had in `earlier`.

        A corpus that is new or has changed stays at its start. With `same_run`, the counts of steps
        and rows carry over too, and so do the rows to evaluate unless `eval_batches` has changed.
        """
        continued = self.continued(earlier)
        scores_alike = same_run and earlier.eval_batches == self.eval_batches

        def moved(member: Member) -> Member:
            was = continued.get(member.name, member)
            scored = was.scored if scores_alike else member.scored
            return dataclasses.replace(member, seed=was.seed, read=was.read, scored=scored)

        step, rows = (earlier.step, earlier.rows) if same_run else (0, 0)
        members = [moved(member) for member in self.members]
        return dataclasses.replace(self, members=members, step=step, rows=rows)

    def batches(
        self, rows_of: Callable[[int, int], Rows], batch_size: int, shard: order.Shard
    ) -> grain.MapDataset:
        """Returns the run's endless training batches, in which element k is for step k + 1.

        `rows_of(index, seed)` gives the `Rows` of one member. It is not called for a share of 0.
        """
        parts = {i: rows_of(i, x.seed) for i, x in enumerate(self.members) if x.share}
        rows, turns, first = order.shard_rows(batch_size, shard), self._turns(), self.step

        def batch(k: int) -> order.Batch:
            sets, numbers = turns.of((k - first) * batch_size + rows)
            found = [part(numbers[sets == index]) for index, part in parts.items()]
            if len(found) == 1:
                return found[0]
            back = np.argsort(np.argsort(sets, kind="stable"))
            return {key: np.concatenate([part[key] for part in found])[back] for key in found[0]}

        return order.dataset(batch)

    def _turns(self) -> Turns:
        return Turns([x.share for x in self.members], [x.read for x in self.members])
