"""The training loop."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import optax
from flax import nnx
from jax.sharding import Mesh

from nnx_fp8 import processes
from nnx_fp8.diagnostics.taps import saturation_meter
from nnx_fp8.errors import UserError
from nnx_fp8.layers.site import sites_in
from nnx_fp8.processes import say, warn
from nnx_fp8.sharding import create, make_mesh, mesh_of, place, using
from nnx_fp8.training.batches import TOO_SHORT, Batches, Data
from nnx_fp8.training.checkpoint import saving
from nnx_fp8.training.config import TrainConfig
from nnx_fp8.training.evaluation import Evaluate, as_logged
from nnx_fp8.training.extras import Extras
from nnx_fp8.training.interrupts import Interrupts
from nnx_fp8.training.metrics import Record, read_metrics
from nnx_fp8.training.optimizer import add_remainders
from nnx_fp8.training.programs import Programs
from nnx_fp8.training.progress import Progress
from nnx_fp8.training.run import Run
from nnx_fp8.training.run_folder import RunFolder
from nnx_fp8.training.settings import Settings, settings_of
from nnx_fp8.training.shadow import Shadow
from nnx_fp8.training.spikes import describe_spike, find_cause
from nnx_fp8.training.step import LossFn, Metrics
from nnx_fp8.training.stepper import Stepper
from nnx_fp8.training.usage import Usage, profiled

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
    dataset: Data,
    config: TrainConfig,
    *,
    evaluate: Evaluate | None = None,
    callback: Callable[[Record], object] | None = None,
    state: Mapping[str, Any] | None = None,
    after_step: Callable[..., None] | None = None,
    seed: int = 0,
    microbatch_weight: Callable[[Any], Any] | None = None,
    throughput: tuple[str, int] | None = None,
    step_flops: float | None = None,
    settings: Mapping[str, Any] | Settings | None = None,
    metadata: Mapping[str, Any] | None = None,
    files: Mapping[str, str] | None = None,
) -> TrainResult:
    """Trains `model` in place, from the newest checkpoint in `config.out` if there is one.

    A step whose loss or gradient is not finite is skipped and counted, and a run that ends on one
    is an error. Ctrl-C saves and then raises KeyboardInterrupt; SIGTERM and SIGHUP save and raise
    SystemExit. The model stays usable after all of these.

    The loss, `after_step` and `evaluate` get `step`, counted from 1, and any part of `state`, by
    having an argument of that name with no default. The loss can also have a `key`:

        def loss_fn(model, batch, key): ...

        train(model, chain, loss_fn, dataset, config,
              state={"ema": nnx.EMA(model, 0.999, only=nnx.Param)},
              after_step=lambda model, ema: ema.update(model))

    Args:
        model: Any NNX model. Steps see it in `train()` mode; its own mode is left alone.
        optimizer: An optax chain for all Params, or an `nnx.Optimizer`.
        loss_fn: `loss_fn(model, batch)` gives the loss, or `(loss, dict of scalars to log)`.
        dataset: Any iterable of batches. With several processes, each gives its own rows. On a
            resume, a Grain dataset goes straight to its place. Any other is read up to there again,
            and refused if it gives other batches than it did. To find the place yourself, give a
            function from the number of batches already read to an iterable of the rest.
        config: The length of the run, its folder, its mesh and its intervals.
        evaluate: `evaluate(model)`, given the model in `eval()` mode, returns scalars, which are
            logged as `val_<name>`. `config.best_metric` says which chooses the best checkpoint.
        callback: Called with each line of metrics.jsonl, when the model and the optimizer may be
            read or changed. Return True to save and stop.
        state: Further NNX objects by name, such as an averaged copy. They are updated in place,
            and saved and resumed with the model.
        after_step: `after_step(model)` is compiled into the step, after the optimizer's update.
            What it changes is undone if the step is skipped.
        seed: Decides the loss's `key`, which is new for each step and microbatch.
        microbatch_weight: `microbatch_weight(microbatch)`, such as its count of unmasked tokens.
        throughput: A unit and its count in one step, such as `("tokens", 768)`. The log then has
            "tokens", "tokens_per_second" and "peak_memory_mib".
        step_flops: The FLOPs of one step. On a GPU whose peak is known, the log then has "mfu".
        settings: JSON-able values, such as hyperparameters, that a resume may change only with
            `config.amend`.
        metadata: JSON-able values to store in each checkpoint, as for `save`.
        files: Texts to write to `config.out`, by file name, once the run is accepted.
    """
    extras = Extras(loss_fn, state, after_step, seed)
    config.require_packages()
    if config.shadow_every and not any(sites_in(model)):  # As after FP8 was switched off.
        say("No layer is in FP8, so there is nothing to shadow.")
        config = dataclasses.replace(config, shadow_every=None)
    if config.best_metric and evaluate is None:
        raise UserError("best_metric names a metric of the evaluation, so pass evaluate= too.")
    mesh = (None if config.mesh else mesh_of(model)) or make_mesh(config.mesh)
    optimizer = _placed_optimizer(model, optimizer, mesh)
    add_remainders(model, optimizer)
    nodes = model, optimizer, *extras.nodes
    if extras.nodes:
        place(extras.nodes, mesh)  # A resume restores each array to where it lies.
    weight, read = extras.weight(microbatch_weight), extras.read_by_loss(extras.nodes)
    accumulation = {"microbatches": config.microbatches, "microbatch_weight": weight}

    with contextlib.ExitStack() as stack:
        batches = stack.enter_context(contextlib.closing(Batches(dataset, mesh, config.steps)))
        compared = settings_of(model, dataset, config, extras, settings or {})
        # So that what cannot be stored fails now, and not at the first checkpoint.
        saving.encode_metadata(metadata or {}, step=0, optional={}, training=compared.values)
        saturation = None
        if config.saturation_every:
            saturation = saturation_meter(extras.loss, model, *read, **accumulation)
        run = Run(
            model=model,
            optimizer=optimizer,
            extras=extras,
            batches=batches,
            config=config,
            folder=stack.enter_context(RunFolder(config, files or {})) if config.out else None,
            settings=compared,
            metadata=metadata or {},
            units_per_step=throughput[1] if throughput else 0,
        )
        if not run.start(mesh):
            return TrainResult(run.step, [])
        place(nodes, mesh)  # It copies, since steps destroy what they are given.
        programs = Programs.build(
            model, optimizer, loss_fn, config, mesh, microbatch_weight, extras
        )
        stepper = Stepper(nodes, programs)
        usage = Usage(throughput, step_flops, mesh)
        shadow = Shadow(extras.loss, model, optimizer.wrt, accumulation, read, stepper.can_miss)
        if config.shadow_every and run.folder and processes.is_leader():
            shadow.remember(read_metrics(run.folder.path))
        loop = _Loop(run, config, stepper, evaluate, saturation, callback, usage, shadow)
        loop.train(mesh, throughput)
    return TrainResult(run.step, loop.history)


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


class _Started(NamedTuple):
    """A step that the devices may still be working on."""

    metrics: Metrics
    inputs: tuple
    measured: Record
    """What was measured before it, to be logged with it."""


@dataclasses.dataclass
class _Loop:
    """The steps of one launch, and what happens between them."""

    run: Run
    config: TrainConfig
    stepper: Stepper
    evaluate: Evaluate | None
    saturation: Callable[[Any], Metrics] | None
    callback: Callable[[Record], object] | None
    usage: Usage
    shadow: Shadow
    interrupts: Interrupts = dataclasses.field(default_factory=Interrupts)
    history: list[Record] = dataclasses.field(default_factory=list)
    step_seconds: list[float] = dataclasses.field(default_factory=list)
    clock: float = 0.0
    first_step: int = 1
    redone: int = 0  # since the last line of the log
    stop_requested: bool = False

    def train(self, mesh: Mesh | None, throughput: tuple[str, int] | None) -> None:
        run = self.run
        self.first_step = run.step + 1
        self.clock = time.perf_counter()
        # Signals are held back only after this, since until then there is nothing to save.
        say("Compiling the first step...")
        with using(mesh):
            batch = self._next_batch(self.first_step)
            if batch is not None:
                with run.extras.out_of_reach():
                    self.stepper.compile(*self._inputs(batch))
        with self.interrupts:
            try:
                with using(mesh), Progress(run.step, run.last_step, throughput) as progress:
                    ran_dry = self._run_steps(batch, progress)
            finally:
                self._release()
            run.save()
            if run.folder:
                run.folder.wait()
        if ran_dry:
            ended = f"The dataset ended after step {run.step} of {self.config.steps}."
            raise UserError(f"{ended} {TOO_SHORT}")
        self._report_ending()
        self.interrupts.deliver()

    def _run_steps(self, batch: Any | None, progress: Progress) -> bool:
        """Starts with `batch`, and returns whether the data ran out.

        A step's metrics are read only once the next step is queued, so that the device never waits
        for the host. The exceptions are a step after which the model itself is needed, and a run
        that skips spikes, whose limits depend on the step before.
        """
        running: _Started | None = None
        numbers = range(self.first_step, self.run.last_step + 1)
        steps: Iterable[int] = numbers
        if self.config.profile and self.run.folder:
            steps = profiled(numbers, self.run.folder.path / "profile", self.stepper.wait)
        for step in steps:
            if self._must_stop(step):
                break
            if step > self.first_step:
                batch = self._next_batch(step)
            if batch is None:
                break
            measured: Record = {}
            intervals = self.config.saturation_every, self.config.shadow_every
            if any(self.config.is_due(step, every) for every in intervals):
                if running is not None:
                    running = self._finish_step(running, progress)
                self._release()  # Before the step, whose amaxes would hide what it clipped.
                measured = self._measure(step, batch)
            previous, running = running, self._start(self._inputs(batch), measured)
            if previous is not None:
                running = self._finish_step(previous, progress, queued=running)
            if running is not None and (self._needs_model(step) or self.config.skip_spikes):
                running = self._finish_step(running, progress)
        if running is not None:
            self._finish_step(running, progress)
        return batch is None

    def _next_batch(self, step: int) -> Any | None:
        batch = self.run.batches.next()
        return None if batch is None else self.run.extras.feed(batch, step)

    def _measure(self, step: int, batch: Any) -> Record:
        """What FP8 is about to do to this step."""
        measured: Record = {}
        if self.saturation and self.config.is_due(step, self.config.saturation_every):
            measured |= {name: float(value) for name, value in self.saturation(batch).items()}
        if self.config.is_due(step, self.config.shadow_every):
            record, warning = self.shadow.record(batch)
            measured |= record
            if warning:
                warn(f"Step {step}: {warning}")
        return measured

    def _start(self, inputs: tuple, measured: Record) -> _Started:
        with self.interrupts.shield():
            return _Started(self.stepper(*inputs), inputs, measured)

    def _inputs(self, batch: Any) -> tuple:
        return (batch, self.run.spikes.limits()) if self.config.skip_spikes else (batch,)

    def _must_stop(self, step: int) -> bool:
        if jax.process_count() > 1 and (step - 1) % _STEPS_BETWEEN_VOTES:
            return False
        wish = self.stop_requested or bool(self.run.folder and self.run.folder.failed)
        votes = processes.gather([wish, self.interrupts.received])
        if signals := [number for _, number in votes if number]:
            self.interrupts.received = signals[0]
        return any(wish or number for wish, number in votes)

    def _needs_model(self, step: int) -> bool:
        config = self.config
        return (
            (self.evaluate is not None and config.is_due(step, config.eval_every))
            or (self.run.folder is not None and config.is_due(step, config.checkpoint_every))
            or (self.callback is not None and self._is_logged(step))
        )

    def _is_logged(self, step: int) -> bool:
        config = self.config
        eval_every = None if self.evaluate is None else config.eval_every
        intervals = config.log_every, config.saturation_every, config.shadow_every, eval_every
        return any(config.is_due(step, every) for every in intervals)

    def _finish_step(
        self, step: _Started, progress: Progress, queued: _Started | None = None
    ) -> _Started | None:
        """Waits for a step, redoes it if it missed, and logs it. Returns the step that follows it.

        After a miss the `queued` step has changed nothing, and so is started again.
        """
        run, metrics = self.run, step.metrics
        if self.stepper.can_miss and not metrics["finite"]:
            self.redone += 1
            with self.interrupts.shield():
                metrics = self.stepper.redo(*step.inputs)
            queued = queued and self._start(queued.inputs, queued.measured)
        record = self._read(metrics) | step.measured
        if self.config.skip_spikes:
            self._judge_spike(record, step.inputs[0])
        needs_model = self._needs_model(run.step) or "spike" in record
        if needs_model:
            self._release()
        self._report_step(record, progress)
        if run.skipped_in_a_row >= self.config.max_skipped_steps:
            raise UserError(
                f"The loss or its gradient has not been finite for {run.skipped_in_a_row} steps, "
                f"up to step {run.step}. Checkpoints from before that are intact. Look for bad "
                "data, or lower the learning rate."
            )
        if needs_model:
            run.save_if_due(record)
            self.stepper.take_back()
            self.clock = time.perf_counter()
        return queued

    def _judge_spike(self, record: Record, batch: Any) -> None:
        """If the step was skipped as a spike, finds out why and adds that to its record."""
        spikes = self.run.spikes
        if record.pop("spike"):
            self._release()
            record["spike"] = find_cause(self.shadow.without_fp8(batch), spikes.limits())
            spikes.count += 1
            say(describe_spike(record))
        spikes.observe(record["loss"], record["grad_norm"])
        record["skipped_spikes"] = spikes.count

    def _read(self, metrics: Metrics) -> Record:
        """Waits for a step, and counts it."""
        values = {name: float(value) for name, value in metrics.items()}
        now = time.perf_counter()
        self.step_seconds.append(now - self.clock)
        self.clock = now
        self.run.count_step(bool(values.pop("finite")))
        if self.stepper.can_miss:
            values["redone_steps"] = self.redone
        seconds = sum(self.step_seconds) / len(self.step_seconds)
        values.pop("step", None)  # A loss that logs its step must not renumber the line.
        return {
            "step": self.run.step,
            "loss": values.pop("loss"),
            **values,
            "step_seconds": seconds,
            "skipped_steps": self.run.skipped,
        }

    def _report_step(self, record: Record, progress: Progress) -> None:
        """Adds the evaluation to `record` if one is due, then shows and logs it."""
        step = self.run.step
        if self.evaluate is not None and self.config.is_due(step, self.config.eval_every):
            record |= as_logged(self.run.extras.evaluate(self.evaluate, self.run.model, step))
        logged = self._is_logged(step) or "spike" in record
        if logged:
            record |= self.usage.figures(self.run.units, record["step_seconds"])
            if (elapsed := self.run.elapsed_seconds) is not None:
                record["elapsed_seconds"] = elapsed
        progress.show(record, logged=logged)
        if logged or step == self.first_step:  # The first step's time is that of compiling.
            self.step_seconds.clear()
        if logged:
            self.redone = 0
            self.history.append(record)
            if self.run.folder:
                self.run.folder.log(record)
            if self.callback is not None and self.callback(dict(record)) is True:
                self.stop_requested = True

    def _release(self) -> None:
        with self.interrupts.shield():
            self.stepper.release()

    def _report_ending(self) -> None:
        run = self.run
        finished = run.step == self.config.steps
        if finished:
            run.check_ending()
        skipped = f", having skipped {run.skipped} that were not finite" if run.skipped else ""
        skipped += f", and skipped {run.spikes.count} as spikes" if run.spikes.count else ""
        saved = f" Saved in {run.folder.name}." if run.folder else ""
        again = " Run the same again to resume." if run.folder and not finished else ""
        say(f"{'Finished' if finished else 'Paused'} at step {run.step}{skipped}.{saved}{again}")
