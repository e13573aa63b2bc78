"""A run across launches: whether it may resume, from where, and what it stores to that end."""

import dataclasses
import hashlib
import json
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import grain
import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from nnx_fp8 import processes
from nnx_fp8.errors import UserError
from nnx_fp8.processes import say
from nnx_fp8.recipes import Recipe
from nnx_fp8.training import launches
from nnx_fp8.training.batches import Batches, Data
from nnx_fp8.training.checkpoint import hyperparameters, parts, positions, restoring, storage
from nnx_fp8.training.config import TrainConfig
from nnx_fp8.training.extras import Extras
from nnx_fp8.training.metrics import Record
from nnx_fp8.training.run_folder import RunFolder
from nnx_fp8.training.spikes import SpikeDetector
from nnx_fp8.training.streams import fingerprint

_ADVICE = (
    "Change them back, or choose a new `out`. To carry the weights over to a model of the same "
    "shape, `restore` it from there first."
)


@dataclasses.dataclass(frozen=True)
class Settings:
    """What may not change when a run is resumed."""

    values: Mapping[str, Any]
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """What a run had that was stored before a setting existed. Without one, any value passes."""


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """The run in a folder, as one of its checkpoints describes it."""

    path: Path
    step: int
    state: Mapping[str, Any]
    """What `Run.save` stored."""
    origin: Any
    """What the caller stored under "data" in its metadata, if anything."""

    @classmethod
    def find(cls, out: str | None) -> "StoredRun | None":
        """The run that training into `out` would resume, if any. No array is read."""
        if out is None or not storage.saved_steps(Path(out).expanduser()):
            return None
        return cls.read(Path(out).expanduser(), storage.find(out, quiet=True))

    @classmethod
    def read(cls, path: Path, checkpoint: Path) -> "StoredRun":
        metadata = storage.read_metadata(checkpoint)
        if "training" not in metadata:
            raise UserError(
                f"The checkpoints in {path} come from `save`, not from a training run. Train into "
                "a new folder, from a model that has these weights."
            )
        return cls(path, metadata["step"], metadata["training"], metadata.get("data"))

    def refuse_changes(self, settings: Settings, advice: str = _ADVICE) -> None:
        stored = _as_stored({**settings.defaults, **self.state["settings"]})
        differences = [
            f"\n  {name}: was {stored[name]!r}, is now {value!r}"
            for name, value in _as_stored(settings.values).items()
            if name in stored and stored[name] != value
        ]
        if differences:
            raise UserError(
                f"{self.path} holds a run with other settings, and cannot be resumed:"
                f"{''.join(differences)}\n{advice}"
            )


def _as_stored(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings as they come back from JSON. NaN becomes text, since it does not equal itself."""
    return json.loads(json.dumps(settings), parse_constant=str)


def settings_of(
    model: nnx.Module, dataset: Data, config: TrainConfig, extras: Extras, given: Mapping[str, Any]
) -> Settings:
    """The caller's settings, over those that can be seen in the model and the data."""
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
    first_batch = None if "data" in given else _first_batch(dataset)
    if first_batch:
        values["first batch"] = first_batch
    return Settings({**values, **given}, defaults)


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


@dataclasses.dataclass(kw_only=True)
class Run:
    """All that a run carries from one launch to the next. Without a folder, it only counts."""

    model: nnx.Module
    optimizer: nnx.Optimizer
    extras: Extras
    batches: Batches
    config: TrainConfig
    folder: RunFolder | None
    settings: Settings
    metadata: Mapping[str, Any]
    step: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    val_loss_finite: bool = True
    """False if the latest evaluation gave a loss that is not finite."""
    best_score: float | None = None
    spikes: SpikeDetector = dataclasses.field(default_factory=SpikeDetector)
    _hyperparameters: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    _best_step: int | None = None
    _saved_step: int = 0
    _launched: float = dataclasses.field(default_factory=time.monotonic)
    _earlier_seconds: float | None = 0.0

    @property
    def elapsed_seconds(self) -> float | None:
        """Over all launches. None for a run that began before checkpoints stored it."""
        if self._earlier_seconds is None:
            return None
        return self._earlier_seconds + time.monotonic() - self._launched

    @property
    def nodes(self) -> dict[str, Any]:
        """The parts of its checkpoints."""
        return parts.by_name(self.model, self.optimizer, self.extras.state)

    @property
    def last_step(self) -> int:
        """The step after which this launch ends."""
        return min(self.config.steps, self.config.stop_at or self.config.steps)

    @property
    def _best_by(self) -> str | None:
        return self.config.best and "the {} {}".format(*self.config.best)

    def start(self, mesh: Mesh | None) -> bool:
        """Resumes from the newest whole checkpoint, if any. Returns whether a step is left."""
        if self.folder is None:
            return True
        path = self.folder.path
        self._hyperparameters = hyperparameters.as_json(
            hyperparameters.constants_of(self.optimizer)
        )
        checkpoint = processes.on_leader(lambda: self._choose_checkpoint(path))
        if checkpoint is not None:
            self._resume(path, Path(checkpoint))
            if self.step >= self.config.steps:
                self.check_ending()
                say(
                    f"The run in {path} is already finished, at step {self.step}. "
                    "To continue it, ask for more steps."
                )
                return False
            if self.step >= self.last_step:
                say(f"The run is already at step {self.step}. To go on, stop it at a later step.")
                return False
            say(f"Resuming {path} from step {self.step}.")
        if self._best_by:
            say(f"The best checkpoint will be that of {self._best_by}.")
        self.batches.position()  # So that one that cannot be stored fails now, and not at a save.
        device, *_ = self.optimizer.step[...].sharding.device_set
        launch = launches.describe(self.step, self.settings.values, self.config, mesh, device)
        self.folder.begin(self.step, launch)
        return True

    def _choose_checkpoint(self, path: Path) -> str | None:
        steps = storage.saved_steps(path)
        if not steps:
            return None
        checkpoint = storage.find(path, verify=storage.ARRAYS)
        stored = StoredRun.read(path, checkpoint)
        stored.refuse_changes(self.settings)
        was, now = stored.state.get("best_by"), self._best_by
        if stored.state["best_score"] is not None and was != now:
            raise UserError(
                f"{path} has chosen its best checkpoint by {was or 'the default metric'}, which "
                f"cannot be compared with {now or 'the default metric'}. Change `best_metric` "
                "back, or choose a new `out`."
            )
        for step in steps:
            if step > stored.step:
                with storage.writing(path):
                    aside = storage.set_aside(storage.folder_of(path, step))
                processes.warn(f"The damaged checkpoint is kept as {aside}.")
        return str(checkpoint)

    def _resume(self, path: Path, checkpoint: Path) -> None:
        stored = StoredRun.read(path, checkpoint)
        state, given = stored.state, hyperparameters.constants_of(self.optimizer)
        restoring.load(checkpoint, self.nodes)
        if stored.step < self.last_step:
            earlier = state.get("hyperparameters")
            self._hyperparameters = hyperparameters.take_new(self.optimizer, given, earlier)
            self.batches.seek(state["data"], state.get("data_version", 1))
        self.step = self._saved_step = stored.step
        self.skipped, self.skipped_in_a_row = state["skipped"], state["skipped_in_a_row"]
        self.val_loss_finite = state.get("val_loss_finite", True)
        self.best_score = state["best_score"]
        self._earlier_seconds = state.get("elapsed_seconds")
        self.spikes = SpikeDetector(**state.get("spikes", {}))
        scores = storage.read_scores(path)
        self._best_step = min(scores, key=scores.__getitem__, default=None)

    def count_step(self, finite: bool) -> None:
        self.step += 1
        self.skipped += not finite
        self.skipped_in_a_row = 0 if finite else self.skipped_in_a_row + 1

    def save_if_due(self, record: Record) -> None:
        """Saves at the checkpoint interval, and whenever `record` has the best score so far."""
        if "val_loss" in record:
            self.val_loss_finite = math.isfinite(record["val_loss"])
        score = self._score(record)
        best = math.isfinite(score) and (self.best_score is None or score < self.best_score)
        # While steps are being skipped, new checkpoints would only push out the good ones.
        healthy = not self.skipped_in_a_row or self.step == self.config.steps
        if healthy and best:
            self.best_score, self._best_step = score, self.step
        if healthy and (best or self.config.is_due(self.step, self.config.checkpoint_every)):
            self.save(score if math.isfinite(score) else None)

    def _score(self, record: Record) -> float:
        """Lower is better. NaN if the step has no score."""
        if self.config.best is None:
            return record.get("val_loss", -record.get("val_accuracy", math.nan))
        end, name = self.config.best
        evaluated = [key for key in record if key.startswith("val_")]
        if evaluated and name not in record and self.best_score is None:
            self.save()
            raise UserError(
                f"`best_metric` names {name}, but the evaluation gave {', '.join(evaluated)}. "
                f"Choose one of those, and run again to go on from step {self.step}."
            )
        return record.get(name, math.nan) * (-1 if end == "highest" else 1)

    def save(self, score: float | None = None) -> None:
        """Starts to write this step's checkpoint, unless it has one."""
        if self.folder is None or self.step == self._saved_step:
            return
        if not self._parameters_are_finite():
            raise UserError(
                f"Some parameters are not finite after step {self.step}, so it was not saved. "
                "Earlier checkpoints are intact. Lower the learning rate."
            )
        state = {
            "settings": self.settings.values,
            "steps": self.config.steps,
            "hyperparameters": self._hyperparameters,
            "data": self.batches.position(),
            "data_version": positions.VERSION,
            "score": score,
            "best_score": self.best_score,
            "best_by": self._best_by,
            "skipped": self.skipped,
            "skipped_in_a_row": self.skipped_in_a_row,
            "val_loss_finite": self.val_loss_finite,
            "spikes": dataclasses.asdict(self.spikes),
            "elapsed_seconds": self.elapsed_seconds,
        }
        metadata = {**self.metadata, "training": state}
        self.folder.save(self.nodes, self.step, metadata, best=self._best_step)
        self._saved_step = self.step

    def check_ending(self) -> None:
        """A run that has made all its steps is a success only if it ended on finite numbers."""
        if self.skipped_in_a_row:
            first = self.step - self.skipped_in_a_row + 1
            what = f"The loss or its gradient has not been finite since step {first}"
        elif not self.val_loss_finite:
            what = "The validation loss is not finite"
        elif not self._parameters_are_finite():
            what = "Some parameters are not finite"
        else:
            return
        raise UserError(
            f"{what}, and the run ended that way at step {self.step}. Look for bad data, or lower "
            "the learning rate."
        )

    def _parameters_are_finite(self) -> bool:
        return bool(_all_finite(jax.tree.leaves(nnx.state(self.model, nnx.Param, graph=True))))


@jax.jit
def _all_finite(arrays: list[jax.Array]) -> jax.Array:
    return jnp.array([jnp.isfinite(array).all() for array in arrays]).all()
