"""A run's settings, and which of them a resume may change: freely, by an amendment, or never.

`train` gathers the current ones with `settings_of`, and `StoredRun` compares them with those in a
checkpoint. The scripts add their flags through `scripts/common/steering.py`.
"""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import grain
import jax
from flax import nnx

from nnx_fp8.errors import UserError
from nnx_fp8.recipes import Recipe
from nnx_fp8.training import launches
from nnx_fp8.training.batches import Data
from nnx_fp8.training.checkpoint import parts, storage
from nnx_fp8.training.config import TrainConfig
from nnx_fp8.training.extras import Extras
from nnx_fp8.training.streams import fingerprint

Changes = dict[str, dict[str, Any]]
"""For each setting that changed, what it "was" and what it is "now"."""

_ADVICE = (
    "Change them back, or choose a new `out`. To carry the weights over to a model of the same "
    "shape, `restore` it from there first."
)


@dataclasses.dataclass(frozen=True)
class Settings:
    """The values that a resume compares with the stored ones, and the rules for changing each.

    A setting that is in neither `fixed` nor `free` may be changed only by an amendment.
    """

    values: Mapping[str, Any]
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The value to assume for a setting that the stored run lacks. Without one, any passes."""
    fixed: Collection[str] = ()
    """The settings that not even an amendment changes."""
    free: Collection[str] = ()
    """The settings that any resume may change, since they bear on nothing but the rounding."""
    scores_differ: bool = False
    """Whether this launch evaluates on other data, so that earlier scores do not count."""

    def changes_from(self, earlier: Mapping[str, Any]) -> Changes:
        """Returns the settings that differ from the `earlier` values, leaving out free ones."""
        earlier = _as_stored({**self.defaults, **earlier})
        return {
            name: {"was": earlier[name], "now": value}
            for name, value in _as_stored(self.values).items()
            if name not in self.free and earlier.get(name, value) != value
        }


def describe(changes: Changes) -> str:
    """Formats changes for a message: an indented line for each, after a line break."""
    return "".join(f"\n  {k}: was {x['was']!r}, is now {x['now']!r}" for k, x in changes.items())


def _as_stored(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns settings as they come back from JSON. NaN becomes text, so that it equals itself."""
    return json.loads(json.dumps(settings), parse_constant=str)


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """The run in a folder, as one of its checkpoints describes it."""

    name: str
    """The run's folder, or its place in a bucket."""
    metadata: Mapping[str, Any]

    @classmethod
    def find(cls, out: str | None) -> "StoredRun | None":
        """Returns the run that training into `out` would resume, or None. No array is read."""
        if out is None or not storage.is_run(out):
            return None
        return cls.read(out, storage.find(out, quiet=True))

    @classmethod
    def read(cls, name: str, checkpoint: Path) -> "StoredRun":
        """Reads a run from one checkpoint's metadata. Refuses one that `train` did not write."""
        metadata = storage.read_metadata(checkpoint)
        if "training" not in metadata:
            raise UserError(
                f"The checkpoints in {name} come from `save`, not from a training run. Train into "
                "a new folder, from a model that has these weights."
            )
        return cls(name, metadata)

    @functools.cached_property
    def path(self) -> Path:
        """A local folder from which the run's launches.jsonl and config.yaml can be read."""
        return storage.local_run(self.name, launches.FILE, "config.yaml")

    @property
    def step(self) -> int:
        return self.metadata["step"]

    @property
    def state(self) -> Mapping[str, Any]:
        """The settings, counters and data position that `Run.save` stored in the checkpoint."""
        return self.metadata["training"]

    def latest_settings(self) -> Mapping[str, Any]:
        """Returns the checkpoint's settings, or those of an amendment made right after it.

        An amendment counts from its launch, so the moment of a kill does not decide what resumes.
        """
        for launch in launches.read(self.path):
            if launch.get("step") == self.step and "amended" in launch:
                return launch["settings"]
        return self.state["settings"]

    def refuse_changes(self, settings: Settings, amend: bool, advice: str = _ADVICE) -> None:
        """Raises a UserError that lists the changes, if `settings` cannot resume this run.

        With `amend`, only a change of one in `settings.fixed` is refused. `advice` ends the text.
        """
        changes = settings.changes_from(self.latest_settings())
        if fixed := {name: x for name, x in changes.items() if name in settings.fixed}:
            how = ", even with `amend`" if amend else ""
            raise UserError(
                f"{self.name} holds a run with other settings, and cannot be resumed{how}:"
                f"{describe(fixed if amend else changes)}\n{advice}"
            )
        if changes and not amend:
            raise UserError(
                f"{self.name} holds a run with other settings:{describe(changes)}\n"
                f"To go on from step {self.step} with the new ones, set `amend`. Or else:\n"
                f"{advice}"
            )


def settings_of(
    model: nnx.Module,
    dataset: Data,
    config: TrainConfig,
    extras: Extras,
    given: Settings | Mapping[str, Any],
) -> Settings:
    """Returns all that a resume compares: the `given` settings, and those that `train` can see.

    It sees the recipes, the layers in FP8, the microbatches, the further state's names, the seed
    and the first batch. Where both have a name, the given value wins.
    """
    given = given if isinstance(given, Settings) else Settings(given)
    by_layer = parts.recipes_of(model)
    recipes: list[Recipe] = list(dict.fromkeys(by_layer.values()))
    values: dict[str, Any] = {
        "microbatches": config.microbatches,
        "recipe": ", ".join(recipe.name for recipe in recipes) or "none",
        **extras.settings,
    }
    defaults: dict[str, Any] = {"further state": []}
    for number, recipe in enumerate(recipes, 1):
        suffix = f" of recipe {number}" if number > 1 else ""
        layers = [path for path in by_layer if by_layer[path] == recipe]
        values["layers in FP8" + suffix] = f"{len(layers)} layers, {_digest(repr(layers).encode())}"
        for field in dataclasses.fields(recipe):
            values[field.name + suffix] = getattr(recipe, field.name)
            defaults[field.name + suffix] = field.default
    first_batch = None if "data" in given.values else _first_batch(dataset)
    if first_batch:
        values["first batch"] = first_batch
    # Random draws and batch statistics depend on how a batch is cut into microbatches.
    by_part = extras.takes_key or nnx.state(model, (nnx.RngState, nnx.BatchStat), graph=True)
    return dataclasses.replace(
        given,
        values={**values, **given.values},
        defaults={**defaults, **given.defaults},
        # The first batch cannot be amended: a MapDataset's position counts batches, so with other
        # batches it would point to another place.
        fixed={*given.fixed, *extras.settings, "first batch"},
        free={
            *given.free,
            *([] if by_part or "microbatches" in given.values else ["microbatches"]),
        },
    )


def _first_batch(dataset: Data) -> str | None:
    """Returns a hash of the first batch, to notice other data, order or batch size.

    It returns None if there is no reliable one: for anything but a MapDataset, for one that gives
    another batch at each look, and with several processes, whose number the batch depends on.
    """
    if not isinstance(dataset, grain.MapDataset) or jax.process_count() > 1:
        return None
    first = fingerprint(dataset[0])
    return first if first == fingerprint(dataset[0]) else None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
