"""`Task`: all that training and evaluation need to know about one kind of data.

The scripts open a task from their flags, and use only this interface to get batches and to describe
the data in checkpoints. `text/task.py`, `chat/task.py` and `images/task.py` implement it.
"""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from nnx_fp8.data.options import DataOptions

if TYPE_CHECKING:  # The benchmark's synthetic tasks do without Grain.
    import grain

    from nnx_fp8.data.order import Shard
    from nnx_fp8.data.reading import Member, Reading


class Task(abc.ABC):
    """Data that has been opened: its training batches, its held-out batches and its description.

    A subclass reads the data in its constructor, and sets these fields.
    """

    options: DataOptions
    summary: Sequence[str]
    """Lines for the user that say what was read and held out."""
    fingerprint: str
    """Identifies the data and its split, wherever the files lie. A resume compares it."""
    settings: Mapping[str, Any]
    """The other values that a resume compares, such as the tokenizer or the augmentation."""
    metadata: Mapping[str, Any]
    """What a checkpoint stores so that its model can be used, and its held-out data found again."""
    unit: ClassVar[str]
    """What the progress display counts: "tokens" or "images"."""
    units_per_example: int = 1
    """How many of those units one row of a batch has."""
    epoch_size: int | None = None
    """The number of rows in one pass over the training data. None for endless synthetic data."""
    microbatch_weight: Callable[[Any], Any] | None = None
    """Gives a microbatch's weight in the loss, for `train`. Masked training batches need it."""
    class_names: Sequence[str] | None = None
    """The name of each class, if the data has labels."""
    members: "Sequence[Member]" = ()
    """The corpora that it reads. Synthetic data has none."""
    reading: "Reading | None" = None
    """The run's position in each corpus. Once set, it decides the order, and `seed` does not."""
    earlier: "Reading | None" = None
    """The `reading` of the run that is resumed, or that this one starts from."""

    @abc.abstractmethod
    def batches(
        self, batch_size: int, *, seed: int, shard: "Shard" = (0, 1)
    ) -> "grain.MapDataset | grain.IterDataset":
        """Returns endless training batches, with this process's rows of each global batch."""

    def on_device(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        """Turns a training batch into what the loss takes. It runs inside the compiled step."""
        return batch

    @abc.abstractmethod
    def held_out(self, batch_size: int, *, shard: "Shard" = (0, 1)) -> "grain.MapDataset":
        """Returns the finite dataset of evaluation batches, with this process's rows of each."""

    def held_out_parts(
        self, batch_size: int, *, shard: "Shard" = (0, 1)
    ) -> "Mapping[str, grain.MapDataset]":
        """Returns the evaluation batches of each corpus, by name. A lone corpus is named ""."""
        return {"": self.held_out(batch_size, shard=shard)}

    def fresh_reading(self, batch_size: int, seed: int, eval_batch_size: int) -> "Reading":
        """Returns the `Reading` of a new run with these settings, at the start of every corpus."""
        from nnx_fp8.data.reading import Reading

        return Reading.fresh(
            self.members,
            batch_size=batch_size,
            context=self.units_per_example,
            seed=seed,
            eval_batches=self.settings.get("eval_batches"),
            eval_batch_size=eval_batch_size,
        )

    def _reading(self, batch_size: int, seed: int = 0) -> "Reading":
        """Returns `reading` if it is set, or else a fresh one."""
        return self.reading or self.fresh_reading(batch_size, seed, batch_size)

    def _origin(self, version: int, *more: str) -> dict[str, Any]:
        """Returns what a checkpoint stores to find and split the data again.

        That is the `DataOptions` with absolute paths, the options named in `more`, and `version`.
        """
        options = self.options.with_absolute_paths()
        names = [field.name for field in dataclasses.fields(DataOptions)]
        return {name: getattr(options, name) for name in (*names, *more)} | {"version": version}
