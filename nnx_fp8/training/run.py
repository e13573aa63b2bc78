"""A run across its launches: whether it may resume, from where, and what it stores to that end.

A launch is one call of `train`. The loop tells `Run` about each step, and `Run` decides when to
save. It compares settings through `settings.py`, and writes through `run_folder.py`.
"""

import dataclasses
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from nnx_fp8 import processes
from nnx_fp8.errors import UserError
from nnx_fp8.processes import say
from nnx_fp8.training import launches
from nnx_fp8.training.batches import Batches
from nnx_fp8.training.checkpoint import hyperparameters, parts, positions, restoring, storage
from nnx_fp8.training.config import TrainConfig
from nnx_fp8.training.extras import Extras
from nnx_fp8.training.metrics import LogLine
from nnx_fp8.training.run_folder import RunFolder
from nnx_fp8.training.settings import Changes, Settings, StoredRun, describe
from nnx_fp8.training.spikes import SpikeDetector


@dataclasses.dataclass(kw_only=True)
class Run:
    """Saves and resumes all that a run carries from one launch to the next.

    Without a `folder` nothing is saved, and it only counts steps.
    """

    model: nnx.Module
    optimizer: nnx.Optimizer
    extras: Extras
    batches: Batches
    config: TrainConfig
    folder: RunFolder | None
    settings: Settings
    metadata: Mapping[str, Any]
    units_per_step: int = 0
    """How many of `throughput`'s units one step has, such as the tokens of a batch."""
    step: int = 0
    units: int = 0
    """The units of all steps so far. It is a running sum, since the batch size can be amended."""
    skipped: int = 0
    skipped_in_a_row: int = 0
    val_loss_finite: bool = True
    """False if the latest evaluation gave a loss that is not finite."""
    best_score: float | None = None
    spikes: SpikeDetector = dataclasses.field(default_factory=SpikeDetector)
    _hyperparameters: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    _amendments: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    _best_step: int | None = None
    _scored_since: int = 0
    """Scores up to this step were taken on other data, and do not count."""
    _saved_step: int = 0
    _launched: float = dataclasses.field(default_factory=time.monotonic)
    _earlier_seconds: float | None = 0.0

    @property
    def elapsed_seconds(self) -> float | None:
        """The run's time so far, over all launches. None if its checkpoint did not store that."""
        if self._earlier_seconds is None:
            return None
        return self._earlier_seconds + time.monotonic() - self._launched

    @property
    def nodes(self) -> dict[str, Any]:
        """The objects that a checkpoint holds, by their parts' names."""
        return parts.by_name(self.model, self.optimizer, self.extras.state)

    @property
    def last_step(self) -> int:
        """The step after which this launch ends."""
        return min(self.config.steps, self.config.stop_at or self.config.steps)

    @property
    def _best_by(self) -> str | None:
        """`best_metric` in words, such as "the lowest val_fid", or None for the default."""
        return self.config.best and "the {} {}".format(*self.config.best)

    def start(self, mesh: Mesh | None) -> bool:
        """Resumes from the newest whole checkpoint, if any, and opens the folder for this launch.

        Returns whether a step is left to take. Raises a UserError if the settings forbid a resume.
        """
        if self.folder is None:
            return True
        name, path = self.folder.name, self.folder.path
        self._hyperparameters = hyperparameters.as_json(
            hyperparameters.constants_of(self.optimizer)
        )
        checkpoint = processes.on_leader(lambda: self._choose_checkpoint(name, path))
        amended: Changes = {}
        if checkpoint is not None:
            stored = StoredRun.read(name, Path(checkpoint))
            amended = self.settings.changes_from(stored.state["settings"])
            self._resume(stored, Path(checkpoint), quiet=bool(amended))
            if self.step >= self.config.steps:
                self.check_ending()
                say(
                    f"The run in {name} is already finished, at step {self.step}. "
                    "To continue it, ask for more steps."
                )
                return False
            if self.step >= self.last_step:
                say(f"The run is already at step {self.step}. To go on, stop it at a later step.")
                return False
            say(f"Resuming {name} from step {self.step}.")
            self._steer(stored, amended)
        if self._best_by:
            say(f"The best checkpoint will be that of {self._best_by}.")
        self.batches.position()  # A position that cannot be stored fails here, not at a save.
        device, *_ = self.optimizer.step[...].sharding.device_set
        launch = launches.describe(self.step, self.settings.values, self.config, mesh, device)
        self.folder.begin(self.step, launch | ({"amended": amended} if amended else {}))
        return True

    def _choose_checkpoint(self, name: str, path: Path) -> str | None:
        """Returns the newest whole checkpoint's folder, or None for a new run. Runs on the leader.

        It raises if the settings or `best_metric` forbid a resume. Otherwise it sets aside any
        newer checkpoints, which are damaged.
        """
        steps = storage.saved_steps(path)
        if not steps:
            return None
        checkpoint = storage.find(name, verify=storage.ARRAYS)
        stored = StoredRun.read(name, checkpoint)
        stored.refuse_changes(self.settings, self.config.amend)
        was, now = stored.state.get("best_by"), self._best_by
        if stored.state["best_score"] is not None and was != now:
            raise UserError(
                f"{name} has chosen its best checkpoint by {was or 'the default metric'}, which "
                f"cannot be compared with {now or 'the default metric'}. Change `best_metric` "
                "back, or choose a new `out`."
            )
        for step in steps:
            if step > stored.step:
                with storage.writing(path):
                    aside = storage.set_aside(storage.folder_of(path, step))
                processes.warn(f"The damaged checkpoint is kept as {aside}.")
        return str(checkpoint)

    def _resume(self, stored: StoredRun, checkpoint: Path, quiet: bool) -> None:
        """Loads the arrays, the position in the data and the run's counters from a checkpoint."""
        state, given = stored.state, hyperparameters.constants_of(self.optimizer)
        restoring.load(checkpoint, self.nodes, quiet=quiet)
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
        self.units = state.get("units") or self._units_of(stored)
        self._amendments = state.get("amendments", [])
        self._scored_since = state.get("scored_since", 0)
        scores = storage.read_scores(storage.run_of(checkpoint))
        self._best_step = min(scores, key=scores.__getitem__, default=None)

    def _units_of(self, stored: StoredRun) -> int:
        """Works out `units` for a checkpoint that lacks it. All its batches had the stored size."""
        was, now = (x.get("batch_size") for x in (stored.state["settings"], self.settings.values))
        units = stored.step * self.units_per_step
        return (
            units * was // now if isinstance(was, int) and isinstance(now, int) and now else units
        )

    def _steer(self, stored: StoredRun, amended: Changes) -> None:
        """Prints and keeps an amendment, and forgets what the new settings cannot be compared with.

        An amendment empties the spike detector's window. Other held-out data voids the best score.
        """
        if amended:
            say(f"Amended after step {self.step}:{describe(amended)}")
            self._amendments = [*self._amendments, {"step": self.step, "amended": amended}]
            self.spikes.recent = []  # Another mix or batch size has other losses and norms.
        elif self.config.amend and (undone := self.settings.changes_from(stored.latest_settings())):
            say(f"The amendment after step {self.step} is taken back:{describe(undone)}")
        if self.settings.scores_differ and self.best_score is not None:
            say(
                "Other held-out data is scored from here on, so the best checkpoint is chosen anew."
            )
            self.best_score, self._scored_since = None, self.step

    def count_step(self, finite: bool) -> None:
        """Advances the counters by one step, which counts as skipped unless it was `finite`."""
        self.step += 1
        self.units += self.units_per_step
        self.skipped += not finite
        self.skipped_in_a_row = 0 if finite else self.skipped_in_a_row + 1

    def save_if_due(self, line: LogLine) -> None:
        """Saves at the checkpoint interval, and whenever this log line has the best score yet."""
        if "val_loss" in line:
            self.val_loss_finite = math.isfinite(line["val_loss"])
        score = self._score(line)
        best = math.isfinite(score) and (self.best_score is None or score < self.best_score)
        # While steps are being skipped, new checkpoints would only push out the good ones.
        healthy = not self.skipped_in_a_row or self.step == self.config.steps
        if healthy and best:
            self.best_score, self._best_step = score, self.step
        if healthy and (best or self.config.is_due(self.step, self.config.checkpoint_every)):
            self.save(score if math.isfinite(score) else None)

    def _score(self, line: LogLine) -> float:
        """Returns a log line's score for choosing the best checkpoint, where lower is better.

        It is NaN if the step was not evaluated. If the first evaluation lacks `best_metric`, the
        run saves and raises.
        """
        if self.config.best is None:
            return line.get("val_loss", -line.get("val_accuracy", math.nan))
        end, name = self.config.best
        evaluated = [key for key in line if key.startswith("val_")]
        if evaluated and name not in line and self.best_score is None:
            self.save()
            raise UserError(
                f"`best_metric` names {name}, but the evaluation gave {', '.join(evaluated)}. "
                f"Choose one of those, and run again to go on from step {self.step}."
            )
        return line.get(name, math.nan) * (-1 if end == "highest" else 1)

    def save(self, score: float | None = None) -> None:
        """Starts to write this step's checkpoint, unless it has one. Refuses non-finite weights."""
        if self.folder is None or self.step == self._saved_step:
            return
        if not self._parameters_are_finite():
            raise UserError(
                f"Some parameters are not finite after step {self.step}, so it was not saved. "
                "Earlier checkpoints are intact. Lower the learning rate."
            )
        state = {
            "settings": self.settings.values,
            "amendments": self._amendments,
            "steps": self.config.steps,
            "units": self.units,
            "hyperparameters": self._hyperparameters,
            "data": self.batches.position(),
            "data_version": positions.VERSION,
            "score": score,
            "best_score": self.best_score,
            "best_by": self._best_by,
            "scored_since": self._scored_since,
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
        """Raises a UserError if the last step, the validation loss or a weight is not finite."""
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
