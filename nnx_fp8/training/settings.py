"""A run's settings, and which of them a resume may change: freely, by an amendment, or never."""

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
    """What a resume compares. Only an amendment changes a setting that is not `free`."""

    values: Mapping[str, Any]
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """What a run had that was stored before a setting existed. Without one, any value passes."""
    fixed: Collection[str] = ()
    """The settings that not even an amendment changes."""
    free: Collection[str] = ()
    """Those that any resume may change, since they bear on nothing but the rounding."""
    scores_differ: bool = False
    """Whether the run is now evaluated on other data, so that its earlier scores do not count."""

    def changes_from(self, earlier: Mapping[str, Any]) -> Changes:
        earlier = _as_stored({**self.defaults, **earlier})
        return {
            name: {"was": earlier[name], "now": value}
            for name, value in _as_stored(self.values).items()
            if name not in self.free and earlier.get(name, value) != value
        }


def describe(changes: Changes) -> str:
    """An indented line for each change, each after a line break."""
    return "".join(f"\n  {k}: was {x['was']!r}, is now {x['now']!r}" for k, x in changes.items())


def _as_stored(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings as they come back from JSON. NaN becomes text, since it does not equal itself."""
    return json.loads(json.dumps(settings), parse_constant=str)


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """The run in a folder, as one of its checkpoints describes it."""

    name: str
    """Its folder, or its place in a bucket."""
    metadata: Mapping[str, Any]

    @classmethod
    def find(cls, out: str | None) -> "StoredRun | None":
        """The run that training into `out` would resume, if any. No array is read."""
        if out is None or not storage.is_run(out):
            return None
        return cls.read(out, storage.find(out, quiet=True))

    @classmethod
    def read(cls, name: str, checkpoint: Path) -> "StoredRun":
        metadata = storage.read_metadata(checkpoint)
        if "training" not in metadata:
            raise UserError(
                f"The checkpoints in {name} come from `save`, not from a training run. Train into "
                "a new folder, from a model that has these weights."
            )
        return cls(name, metadata)

    @functools.cached_property
    def path(self) -> Path:
        """Where its launches and its config.yaml can be read."""
        return storage.local_run(self.name, launches.FILE, "config.yaml")

    @property
    def step(self) -> int:
        return self.metadata["step"]

    @property
    def state(self) -> Mapping[str, Any]:
        """What `Run.save` stored."""
        return self.metadata["training"]

    def latest_settings(self) -> Mapping[str, Any]:
        """The checkpoint's settings, or those of an amendment that was made right after it.

        An amendment counts from its launch, so the moment of a kill does not decide what resumes.
        """
        for launch in launches.read(self.path):
            if launch.get("step") == self.step and "amended" in launch:
                return launch["settings"]
        return self.state["settings"]

    def refuse_changes(self, settings: Settings, amend: bool, advice: str = _ADVICE) -> None:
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
    """The caller's settings, over those that can be seen in the model and the data."""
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
    # Random draws and batch statistics depend on how a batch is cut.
    by_part = extras.takes_key or nnx.state(model, (nnx.RngState, nnx.BatchStat), graph=True)
    return dataclasses.replace(
        given,
        values={**values, **given.values},
        defaults={**defaults, **given.defaults},
        # A MapDataset's position counts batches, so in other batches it would be another place.
        fixed={*given.fixed, *extras.settings, "first batch"},
        free={
            *given.free,
            *([] if by_part or "microbatches" in given.values else ["microbatches"]),
        },
    )


def _first_batch(dataset: Data) -> str | None:
    """A hash of the first batch, which changes with the data, its order and the batch size.

    None where a second look is costly or differs, or where the batch depends on the process count.
    """
    if not isinstance(dataset, grain.MapDataset) or jax.process_count() > 1:
        return None
    first = fingerprint(dataset[0])
    return first if first == fingerprint(dataset[0]) else None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
