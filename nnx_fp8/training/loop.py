"""The training loop."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh

from nnx_fp8.diagnostics.taps import saturation_meter
from nnx_fp8.errors import UserError
from nnx_fp8.training import checkpoints, processes
from nnx_fp8.training.batches import Batches, Dataset
from nnx_fp8.training.config import TrainConfig
from nnx_fp8.training.interrupts import Interrupts
from nnx_fp8.training.mesh import create, make_mesh, mesh_of, place, using
from nnx_fp8.training.metrics import Record
from nnx_fp8.training.processes import say
from nnx_fp8.training.progress import Progress
from nnx_fp8.training.run_folder import RunFolder
from nnx_fp8.training.settings import with_own_settings
from nnx_fp8.training.step import LossFn, Metrics, Stepper

# Several processes must stop at the same step, and asking each other makes them wait.
_STEPS_BETWEEN_VOTES = 10


@dataclasses.dataclass(frozen=True)
class TrainResult:
    step: int
    """The step that the model has reached."""
    history: list[Record] = dataclasses.field(repr=False)
    """The lines that this call added to metrics.jsonl."""


def train(
    model: nnx.Module,
    optimizer: nnx.Optimizer | optax.GradientTransformation,
    loss_fn: LossFn,
    dataset: Dataset,
    config: TrainConfig,
    *,
    evaluate: Callable[[Any], Mapping[str, Any]] | None = None,
    callback: Callable[[Record], object] | None = None,
    microbatch_weight: Callable[[Any], Any] | None = None,
    throughput: tuple[str, int] | None = None,
    settings: Mapping[str, Any] | None = None,
    metadata: Mapping[str, Any] | None = None,
    files: Mapping[str, str] | None = None,
) -> TrainResult:
    """Trains `model` in place, from the newest checkpoint in `config.out` if there is one.

    A step whose loss or gradient is not finite is skipped and counted. Ctrl-C saves and then raises
    KeyboardInterrupt, and SIGTERM SystemExit. The model stays usable after either.

    Args:
        model: Any NNX model. Steps see it in `train()` mode; its own mode is left alone.
        optimizer: An optax chain for all Params, or an `nnx.Optimizer`.
        loss_fn: `loss_fn(model, batch)` gives the loss, or `(loss, dict of scalars to log)`.
        dataset: A Grain dataset of batches. With several processes, each gives its own rows.
        config: The length of the run, its folder, its mesh and its intervals.
        evaluate: `evaluate(model)`, given a copy in `eval()` mode, returns scalars, which are
            logged as `val_<name>`. The best checkpoint is that of the lowest "loss", or
            failing that the highest "accuracy".
        callback: Called with each line of metrics.jsonl, when the model and the optimizer may be
            read or changed. Return True to save and stop.
        microbatch_weight: `microbatch_weight(microbatch)`, such as its count of unmasked tokens.
        throughput: A unit and its count in one step, such as `("tokens", 768)`, for the display.
        settings: JSON-able values that may not change on a resume, such as hyperparameters.
        metadata: JSON-able values to store in each checkpoint, for `read_metadata`.
        files: Texts to write to `config.out`, by file name, once the run is accepted.
    """
    mesh = (None if config.mesh else mesh_of(model)) or make_mesh(config.mesh)
    optimizer = _placed_optimizer(model, optimizer, mesh)
    accumulation = {"microbatches": config.microbatches, "microbatch_weight": microbatch_weight}

    with contextlib.ExitStack() as stack:
        batches = stack.enter_context(contextlib.closing(Batches(dataset, mesh, config.steps)))
        settings = with_own_settings(settings or {}, model, dataset, config)
        # So that what cannot be stored fails now, and not at the first checkpoint.
        checkpoints.encode_metadata(metadata or {}, step=0, optional={}, training=settings)
        loop = _Loop(
            model=model,
            optimizer=optimizer,
            config=config,
            mesh=mesh,
            batches=batches,
            stepper=Stepper(model, optimizer, loss_fn, mesh, **accumulation),
            folder=stack.enter_context(RunFolder(config, files or {})) if config.out else None,
            evaluate=evaluate,
            saturation=saturation_meter(loss_fn, model, **accumulation)
            if config.saturation_every
            else None,
            callback=callback,
            settings=settings,
            metadata=metadata or {},
        )
        if loop.start():
            loop.run(throughput)
    return TrainResult(loop.step, loop.history)


def _placed_optimizer(
    model: nnx.Module, optimizer: nnx.Optimizer | optax.GradientTransformation, mesh: Mesh | None
) -> nnx.Optimizer:
    """Moves the model to the mesh, and its optimizer, which is made there if need be."""
    if not isinstance(optimizer, nnx.Optimizer):
        place(model, mesh)
        build = functools.partial(nnx.Optimizer, tx=optimizer, wrt=nnx.Param, graph=True)
        optimizer = create(build, model, mesh=mesh)
    place((model, optimizer), mesh)
    return optimizer


def _validate(evaluate: Callable[[Any], Mapping[str, Any]], model: nnx.Module) -> Record:
    # On a copy of the Variables, so that how often a run is evaluated cannot change it.
    copy = nnx.merge(*nnx.split(model, graph=True), copy=True)
    copy.eval()
    scores = evaluate(copy)
    if not isinstance(scores, Mapping):
        raise UserError(f'`evaluate` must return a dict such as {{"loss": 0.5}}, not {scores!r}.')
    return {f"val_{name.removeprefix('val_')}": float(value) for name, value in scores.items()}


@dataclasses.dataclass(kw_only=True)
class _Loop:
    model: nnx.Module
    optimizer: nnx.Optimizer
    config: TrainConfig
    mesh: Mesh | None
    batches: Batches
    stepper: Stepper
    folder: RunFolder | None
    evaluate: Callable[[Any], Mapping[str, Any]] | None
    saturation: Callable[[Any], Metrics] | None
    callback: Callable[[Record], object] | None
    settings: Mapping[str, Any]
    metadata: Mapping[str, Any]
    interrupts: Interrupts = dataclasses.field(default_factory=Interrupts)
    history: list[Record] = dataclasses.field(default_factory=list)
    step_seconds: list[float] = dataclasses.field(default_factory=list)
    clock: float = 0.0
    first: int = 1
    step: int = 0
    saved_step: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    best_score: float | None = None
    stop_requested: bool = False

    @property
    def last(self) -> int:
        return min(self.config.steps, self.config.stop_at or self.config.steps)

    def start(self) -> bool:
        """Resumes, if there is a run to resume. Returns whether any step is left."""
        if self.folder is None:
            return True
        if saved := self.folder.resume(self.model, self.optimizer, self.settings):
            state = saved["training"]
            self.step = self.saved_step = saved["step"]
            self.first = self.step + 1
            self.skipped, self.skipped_in_a_row = state["skipped"], state["skipped_in_a_row"]
            self.best_score = state["best_score"]
            self.batches.seek(state["data"])
            if self.step >= self.config.steps:
                say(
                    f"The run in {self.folder.path} is already finished, at step {self.step}. "
                    "Raise --steps to continue it."
                )
                return False
            if self.step >= self.last:
                say(f"The run is already at step {self.step}. Raise or drop --stop-at to go on.")
                return False
            say(f"Resuming {self.folder.path} from step {self.step}.")
        self.folder.begin(self.step)
        return True

    def run(self, throughput: tuple[str, int] | None) -> None:
        say("Compiling the first step...")
        with self.interrupts:
            try:
                with using(self.mesh), Progress(self.step, self.last, throughput) as progress:
                    ran_dry = self._run_steps(progress)
            finally:
                self._release()
            self._save()
            if self.folder:
                self.folder.wait()
        if ran_dry:
            raise UserError(
                f"The dataset ended after step {self.step} of {self.config.steps}. "
                "Add `.repeat()` to it, or lower `steps`."
            )
        ended = "Finished" if self.step == self.config.steps else "Paused"
        skipped = f", having skipped {self.skipped} that were not finite" if self.skipped else ""
        saved = f" Saved in {self.folder.path}." if self.folder else ""
        again = " Run the same again to resume." if self.folder and ended == "Paused" else ""
        say(f"{ended} at step {self.step}{skipped}.{saved}{again}")
        self.interrupts.deliver()

    def _run_steps(self, progress: Progress) -> bool:
        """Returns whether the data ran out.

        A step's metrics are read only once the next step is queued, so that the device never waits
        for the host. The exception is a step after which the model itself is needed.
        """
        running: Metrics | None = None
        batch: Any = ()
        self.clock = time.perf_counter()
        for step in range(self.first, self.last + 1):
            if self._must_stop(step) or (batch := self.batches.next()) is None:
                break
            measured: Metrics = {}
            if self.saturation and self._due(step, self.config.saturation_every):
                self._release()  # Before the step, whose amaxes would hide what it clipped.
                measured = self.saturation(batch)
            with self.interrupts.shield():
                previous, running = running, self.stepper(batch) | measured
            if previous is not None:
                self._finish_step(previous, progress)
            if self._needs_model(step):
                self._finish_step(running, progress)
                running = None
        if running is not None:
            self._finish_step(running, progress)
        return batch is None

    def _must_stop(self, step: int) -> bool:
        if jax.process_count() > 1 and (step - 1) % _STEPS_BETWEEN_VOTES:
            return False
        wish = self.stop_requested or bool(self.folder and self.folder.failed)
        votes = processes.gather([wish, self.interrupts.received])
        if signals := [number for _, number in votes if number]:
            self.interrupts.received = signals[0]
        return any(wish or number for wish, number in votes)

    def _due(self, step: int, every: int | None) -> bool:
        return every is not None and (step % every == 0 or step == self.config.steps)

    def _needs_model(self, step: int) -> bool:
        return (
            (self.evaluate is not None and self._due(step, self.config.eval_every))
            or (self.folder is not None and self._due(step, self.config.checkpoint_every))
            or (self.callback is not None and self._due(step, self.config.log_every))
        )

    def _finish_step(self, metrics: Metrics, progress: Progress) -> None:
        record = self._read(metrics)
        if needs_model := self._needs_model(self.step):
            self._release()
        intervals = self.config.log_every, self.config.saturation_every
        logged = any(self._due(self.step, every) for every in intervals)
        if self.evaluate is not None and self._due(self.step, self.config.eval_every):
            record |= _validate(self.evaluate, self.model)
            logged = True
        progress.show(record, logged=logged)
        if logged:
            self._log(record)
        if logged or self.step == self.first:  # The first step's time is that of compiling.
            self.step_seconds.clear()
        if self.skipped_in_a_row >= self.config.max_skipped_steps:
            raise UserError(
                f"The loss or its gradient has not been finite for {self.skipped_in_a_row} steps, "
                f"up to step {self.step}. Checkpoints from before that are intact. Look for bad "
                "data, or lower the learning rate."
            )
        if needs_model:
            self._save_if_due(record)
            self.clock = time.perf_counter()

    def _read(self, metrics: Metrics) -> Record:
        """Waits for a step, and counts it."""
        values = {name: float(value) for name, value in metrics.items()}
        now = time.perf_counter()
        self.step_seconds.append(now - self.clock)
        self.clock = now
        self.step += 1
        finite = values.pop("finite")
        self.skipped += not finite
        self.skipped_in_a_row = 0 if finite else self.skipped_in_a_row + 1
        return {
            "step": self.step,
            "loss": values.pop("loss"),
            **values,
            "step_seconds": sum(self.step_seconds) / len(self.step_seconds),
            "skipped_steps": self.skipped,
        }

    def _log(self, record: Record) -> None:
        self.history.append(record)
        if self.folder:
            self.folder.log(record)
        if self.callback is not None and self.callback(dict(record)) is True:
            self.stop_requested = True

    def _release(self) -> None:
        with self.interrupts.shield():
            self.stepper.release()

    def _save_if_due(self, record: Record) -> None:
        score = record.get("val_loss", -record.get("val_accuracy", math.nan))
        best = math.isfinite(score) and (self.best_score is None or score < self.best_score)
        # While steps are being skipped, new checkpoints would only push out the good ones.
        healthy = not self.skipped_in_a_row or self.step == self.config.steps
        if healthy and (best or self._due(self.step, self.config.checkpoint_every)):
            self.best_score = score if best else self.best_score
            self._save(score if math.isfinite(score) else None)

    def _save(self, score: float | None = None) -> None:
        if self.folder is None or self.step == self.saved_step:
            return
        if not _all_finite(jax.tree.leaves(nnx.state(self.model, nnx.Param, graph=True))):
            raise UserError(
                f"Some parameters are not finite after step {self.step}, so it was not saved. "
                "Earlier checkpoints are intact. Lower the learning rate."
            )
        state = {
            "settings": self.settings,
            "steps": self.config.steps,
            "data": self.batches.position(),
            "score": score,
            "best_score": self.best_score,
            "skipped": self.skipped,
            "skipped_in_a_row": self.skipped_in_a_row,
        }
        self.folder.save(
            self.model, self.optimizer, self.step, {**self.metadata, "training": state}
        )
        self.saved_step = self.step


@jax.jit
def _all_finite(arrays: list[jax.Array]) -> jax.Array:
    return jnp.array([jnp.isfinite(array).all() for array in arrays]).all()
