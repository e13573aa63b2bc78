"""How far a run has read each of its data sets, so that it goes on there after any change."""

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
"""Gives a set's training rows by their running numbers."""


@dataclasses.dataclass(frozen=True)
class Member:
    """One data set of a run. A Task describes it, and a `Reading` sets the last three fields."""

    name: str
    """What the log calls it. It keeps that when its files move."""
    path: str | None
    fingerprint: str
    """Of the set by itself."""
    trained: str
    """Its fingerprint without what the other sets hold out. With the seed, it decides the order."""
    share: int = PERIOD
    """The rows that it gives in a period of the mix."""
    joined: int = 0
    """0 if the run began with it. Each amendment that adds sets gives them the next number."""
    seed: int = 0
    read: int = 0
    """How many of its rows have been trained on."""
    scored: int | None = None
    """How many of its held-out rows are evaluated. None: all."""


@dataclasses.dataclass(frozen=True)
class Reading:
    """A run's place in its data after `step`, and how it reads on. Checkpoints store it."""

    members: Sequence[Member]
    batch_size: int
    context: int
    eval_batches: int | None
    step: int = 0
    rows: int = 0
    """How many the run has had, not counting those of a run that it started from."""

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
        """At the start of every set. Each has its own shuffle, and its share of `eval_batches`."""

        def scored(member: Member) -> int | None:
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
        """The mix in words, such as "web=0.8 code=0.2"."""
        return " ".join(f"{member.name}={member.share / PERIOD:g}" for member in self.members)

    def at(self, step: int) -> Self:
        """The same, once `step` has been taken."""
        rows = (step - self.step) * self.batch_size
        members = [
            dataclasses.replace(member, read=read)
            for member, read in zip(self.members, self._turns().read_after(rows), strict=True)
        ]
        return dataclasses.replace(self, members=members, step=step, rows=self.rows + rows)

    def continued(self, earlier: "Reading") -> dict[str, Member]:
        """The members of `earlier` that have the same rows here, by name."""
        own = {(member.name, member.trained) for member in self.members}
        same = (member for member in earlier.members if (member.name, member.trained) in own)
        return {member.name: member for member in same if earlier.context == self.context}

    def after(self, earlier: "Reading", *, same_run: bool) -> Self:
        """Each set goes on where `earlier` left it, in the order that it had.

        In the `same_run` it is also scored on the same rows, unless `eval_batches` has changed.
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
        """Endless batches, of which element k is that of step k + 1.

        `rows_of(index, seed)` gives a member's rows. A member without a share is not asked.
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
