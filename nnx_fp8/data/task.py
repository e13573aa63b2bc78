"""A Task is all that training and evaluation need to know about one kind of data."""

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
    """One kind of data, opened. A subclass reads it in its constructor and sets these fields."""

    options: DataOptions
    summary: Sequence[str]
    """Lines for the user that say what was read and held out."""
    fingerprint: str
    """Changes with the data and with its split, wherever the files lie."""
    settings: Mapping[str, Any]
    """What else a resume compares."""
    metadata: Mapping[str, Any]
    """What a checkpoint stores so that its model can be used, and its held-out data found again."""
    unit: ClassVar[str]
    """What the progress display counts."""
    units_per_example: int = 1
    epoch_size: int | None = None
    """The rows of batches in one pass over the training data. Synthetic data has no end."""
    microbatch_weight: Callable[[Any], Any] | None = None
    """As for `train`. Data whose training batches have a mask needs one."""
    class_names: Sequence[str] | None = None
    """The meaning of the labels, if the data has any."""
    members: "Sequence[Member]" = ()
    """The data sets that it reads. Synthetic data has none."""
    reading: "Reading | None" = None
    """Where a run is in each set. Once this is set, it decides the order, and `seed` does not."""
    earlier: "Reading | None" = None
    """The `reading` of the run that is resumed, or that this one starts from."""

    @abc.abstractmethod
    def batches(
        self, batch_size: int, *, seed: int, shard: "Shard" = (0, 1)
    ) -> "grain.MapDataset | grain.IterDataset":
        """Endless training batches, with this process's rows of each."""

    def on_device(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        """What the model's loss takes, from a training batch. This runs inside the step."""
        return batch

    @abc.abstractmethod
    def held_out(self, batch_size: int, *, shard: "Shard" = (0, 1)) -> "grain.MapDataset":
        """The batches to evaluate on."""

    def held_out_parts(
        self, batch_size: int, *, shard: "Shard" = (0, 1)
    ) -> "Mapping[str, grain.MapDataset]":
        """The same batches, by the name of their set. A lone set's name is empty."""
        return {"": self.held_out(batch_size, shard=shard)}

    def fresh_reading(self, batch_size: int, seed: int, eval_batch_size: int) -> "Reading":
        """That of a run that begins with these settings, and with no earlier one."""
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
        return self.reading or self.fresh_reading(batch_size, seed, batch_size)

    def _origin(self, version: int, *more: str) -> dict[str, Any]:
        """The options that find and split the data, and those named in `more`."""
        options = self.options.with_absolute_paths()
        names = [field.name for field in dataclasses.fields(DataOptions)]
        return {name: getattr(options, name) for name in (*names, *more)} | {"version": version}
