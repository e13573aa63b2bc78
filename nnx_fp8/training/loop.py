"""The training loop: `train` sets a run up, and `_Loop` takes its steps.

The scripts and users' own programs both call `train`. It builds on `step.py` for the step,
`stepper.py` for running it in place, and `run.py` for resuming and saving. Evaluation, logging,
callbacks and signals are handled here, between steps.
"""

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
from nnx_fp8.training.metrics import LogLine, read_metrics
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

# Several processes must stop at the same step. Asking each other makes them wait, so they vote only
# once in this many steps.
_STEPS_BETWEEN_VOTES = 10


@dataclasses.dataclass(frozen=True)
class TrainResult:
    """What `train` returns: how far the run got, and what this call logged."""

    step: int
    """The step that the model has reached."""
    history: list[LogLine] = dataclasses.field(repr=False)
    """The log lines of this call, oldest first, as they go to `metrics.jsonl`."""


def train(
    model: nnx.Module,
    optimizer: nnx.Optimizer | optax.GradientTransformation,
    loss_fn: LossFn,
    dataset: Data,
    config: TrainConfig,
    *,
    evaluate: Evaluate | None = None,
    callback: Callable[[LogLine], object] | None = None,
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
    """Trains `model` in place, with logging, evaluation and checkpoints, and resumes if it can.

    If `config.out` holds a checkpoint, the model, the optimizer, `state` and the position in the
    data come back from the newest whole one. A finished run is restored, and takes no step.

    **Arguments by name.** Your functions get each of these by having an argument of that name,
    *with no default*:

    | Argument | Of | Value |
    |---|---|---|
    | `step` | The loss, `after_step`, `evaluate` | The step's number, from 1. Skipped steps count |
    | `key` | The loss | A random key that depends only on `seed`, the step and the microbatch |
    | A name in `state` | The loss, `after_step`, `evaluate` | That object |

    **What a resume checks.** It refuses other parameter shapes, other recipes or layers in FP8,
    other names in `state`, and, in a single process, another first batch of a `MapDataset`. It
    refuses other microbatches if the model has a random stream or batch statistics, or the loss
    takes a `key`. It cannot see inside your optax chain, your loss or an `IterDataset`, so describe
    those in `settings`. `config.amend` accepts and prints a change of the recipes, the microbatches
    or `settings`, and stores it with the run. A new constant of `optax.inject_hyperparams` is taken
    without `amend`. An unchanged one gives way to the stored value, which a callback may have set.

    **Bad steps and signals.** A step whose loss or gradient is not finite is skipped and counted:
    only the amax histories and the random streams move on. Ctrl-C, SIGTERM and SIGHUP let the step
    end, save, and then raise. The model stays usable, as do arrays that you took from it earlier.

    **Devices.** The mesh is `config.mesh`, or else the one that the model is already on. Batches
    are split over its `data`, `fsdp` and `expert` axes. With several processes, all must call this,
    each with its own rows of every batch: `nnx_fp8.training.batches.data_shard` says which.

    Args:
        model: Any NNX model. Steps see it in `train()` mode, and its own mode is left alone. To
            keep a BatchNorm's statistics unchanged, call its `eval()` inside the loss. Without
            `JAX_ENABLE_X64`, float64 values are rounded, and one beyond 32 bits' range is refused.
        optimizer: An optax chain, which trains every `nnx.Param`, or an `nnx.Optimizer`, whose
            `wrt=` chooses what trains. A chain that takes `value`, `grad` or `value_fn`, as
            `optax.lbfgs` does, gets them; `value_fn` runs the whole batch at once. The learning
            rate is logged if the chain is wrapped in `optax.inject_hyperparams`.
        loss_fn: `loss_fn(model, batch)` returns the scalar loss, or `(loss, {name: scalar})` to log
            more from each step.
        dataset: The batches, each a pytree of arrays with the examples on the first axis. They are
            read once, so data that ends with its epoch must be repeated. There are three kinds:

            - A Grain dataset, or any iterable whose iterator has `get_state` and `set_state`. A
              resume goes straight to the stored position. A `MapDataset` is read without threads,
              and its position counts batches. For threads, or to be able to amend the batch size,
              pass `rows.to_iter_dataset(...).batch(size)`.
            - Any other iterable, such as a list, a generator or PyTorch's `DataLoader`. A resume
              reads the earlier batches again and drops them, and is refused if the first or the
              last of them has changed. Batches are copied, so a loader may reuse its buffer.
            - A function from the number of batches already read to an iterable of the rest. Use it
              to skip ahead quickly, or for a stream that never repeats.

            Where the processes' positions differ, as with the last two kinds, a resume needs the
            same number of processes.
        config: The number of steps, the run's folder, the mesh, and how often to log, evaluate and
            save.
        evaluate: `evaluate(model)` gets a copy of the model in `eval()` mode, and returns a dict of
            scalars, which are logged as `val_<name>`. `config.best_metric` says which of them
            chooses the best checkpoint.
        callback: Called with each log line, as a dict. It may read the model and the optimizer, and
            change their values. If it returns `True`, the run saves and stops.
        state: Further NNX objects by name, such as an `nnx.EMA` or a clone of the model. They are
            updated in place, and saved and resumed with the model. The loss takes no gradient by
            them, and `evaluate` gets copies. A step that reads one through a closure is refused.
            Keep an average in float32, since bfloat16 would round its small updates away.
        after_step: `after_step(model)` is compiled into the step, after the optimizer's update. It
            changes its arguments in place and returns nothing. A skipped step undoes its changes.
        seed: The seed of the loss's `key`, from 0 to `2**32 - 1`. A step that is redone or resumed
            gets the same key again.
        microbatch_weight: `microbatch_weight(microbatch)` returns that microbatch's weight in the
            mean, such as its count of unmasked tokens. By default all weigh the same. A negative or
            non-finite weight makes the loss NaN.
        throughput: A unit and its count in one step, such as `("tokens", 768)`. The log then has
            `tokens`, `tokens_per_second` and `peak_memory_mib`.
        step_flops: The FLOPs of one step, over all devices. On a GPU whose peak is known, the log
            then has `mfu`, the share of the BF16 peak that the run attains.
        settings: JSON-able values, such as hyperparameters, that a resume may change only with
            `config.amend`. Include `"microbatches"` if the loss is no mean over rows, as a
            contrastive loss is not.
        metadata: JSON-able values to store in each checkpoint, for `read_metadata`. The commands
            read a `GPT`'s tokenizer from `{"tokenizer": tokenizer.to_dict()}`.
        files: Texts to write into `config.out`, by file name, once the run is accepted.

    Returns:
        A `TrainResult`. Its `step` is the step that the model has reached, and its `history` has
            the log lines of this call, as dicts.

    Raises:
        UserError: If a resume is refused, the data runs out, `config.max_skipped_steps` steps in a
            row are not finite, or the run ends on a step or a validation loss that is not finite.
        KeyboardInterrupt: After Ctrl-C. A second Ctrl-C raises at once, without saving.
        SystemExit: After SIGTERM or SIGHUP, with the status 143 or 129.

    Examples:
        Fit a layer to the identity, and keep a moving average of its weights:

        >>> import optax
        >>> from nnx_fp8.training import TrainConfig, read_metadata, train
        >>> model = fp8.Fp8Linear(8, 8, rngs=nnx.Rngs(0))
        >>> batches = list(np.random.default_rng(0).standard_normal((20, 16, 8), np.float32))
        >>> def loss_fn(model, batch):
        ...     return ((model(batch) - batch) ** 2).mean()
        >>> result = train(
        ...     model,
        ...     optax.adam(0.05),
        ...     loss_fn,
        ...     batches,
        ...     TrainConfig(steps=20, out="run"),
        ...     state={"ema": nnx.EMA(model, 0.9, only=nnx.Param)},
        ...     after_step=lambda model, ema: ema.update(model),
        ... )
        Compiling the first step...
        step 10/20  loss ...
        step 20/20  loss ...
        Finished at step 20. Saved in run.
        >>> first, last = result.history
        >>> last["loss"] < first["loss"]
        True
        >>> read_metadata("run")["step"]
        20
    """
    extras = Extras(loss_fn, state, after_step, seed)
    config.require_packages()
    if config.shadow_every and not any(sites_in(model)):  # A resume may have turned FP8 off.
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
        # A trial encoding: metadata that cannot be stored fails here, not at the first checkpoint.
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
        place(nodes, mesh)  # Copies every array, since a step donates the ones it is given.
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
    """Moves the model and its optimizer to the mesh, and returns that `nnx.Optimizer`.

    An optax chain is wrapped in a new one, whose state is created straight into its shards.
    """
    if not isinstance(optimizer, nnx.Optimizer):
        place(model, mesh)
        build = functools.partial(nnx.Optimizer, tx=optimizer, wrt=nnx.Param, graph=True)
        optimizer = create(build, model, mesh=mesh)
    place((model, optimizer), mesh)
    return optimizer


class _Started(NamedTuple):
    """A step that has been dispatched, and that the devices may still be working on."""

    metrics: Metrics
    inputs: tuple
    measured: LogLine
    """The saturation and shadow metrics that were taken before the step, for its log line."""


@dataclasses.dataclass
class _Loop:
    """Takes the steps of one launch, and logs, evaluates and saves between them."""

    run: Run
    config: TrainConfig
    stepper: Stepper
    evaluate: Evaluate | None
    saturation: Callable[[Any], Metrics] | None
    callback: Callable[[LogLine], object] | None
    usage: Usage
    shadow: Shadow
    interrupts: Interrupts = dataclasses.field(default_factory=Interrupts)
    history: list[LogLine] = dataclasses.field(default_factory=list)
    step_seconds: list[float] = dataclasses.field(default_factory=list)
    clock: float = 0.0
    first_step: int = 1
    redone: int = 0  # The steps that were redone since the last log line.
    stop_requested: bool = False

    def train(self, mesh: Mesh | None, throughput: tuple[str, int] | None) -> None:
        """Compiles the step, trains until the end or a stop, saves, and raises any held signal."""
        run = self.run
        self.first_step = run.step + 1
        self.clock = time.perf_counter()
        # Signals are held back only after compiling, since until then there is nothing to save.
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
        """Takes this launch's steps, the first on `batch`. Returns whether the data ran out.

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
            measured: LogLine = {}
            intervals = self.config.saturation_every, self.config.shadow_every
            if any(self.config.is_due(step, every) for every in intervals):
                if running is not None:
                    running = self._finish_step(running, progress)
                # Measure before the step, whose new amaxes would hide what it clipped.
                self._release()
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
        """Returns the next batch, with any step number and key, or None if the data has ended."""
        batch = self.run.batches.next()
        return None if batch is None else self.run.extras.feed(batch, step)

    def _measure(self, step: int, batch: Any) -> LogLine:
        """Returns the saturation and shadow metrics that are due, taken before the step runs."""
        measured: LogLine = {}
        if self.saturation and self.config.is_due(step, self.config.saturation_every):
            measured |= {name: float(value) for name, value in self.saturation(batch).items()}
        if self.config.is_due(step, self.config.shadow_every):
            line, warning = self.shadow.measure(batch)
            measured |= line
            if warning:
                warn(f"Step {step}: {warning}")
        return measured

    def _start(self, inputs: tuple, measured: LogLine) -> _Started:
        """Dispatches a step without waiting for it.

        `measured` holds the figures that were taken before the step, for its log line.
        """
        with self.interrupts.shield():
            return _Started(self.stepper(*inputs), inputs, measured)

    def _inputs(self, batch: Any) -> tuple:
        """Returns a step's arguments: the batch, and the spike limits if spikes are skipped."""
        return (batch, self.run.spikes.limits()) if self.config.skip_spikes else (batch,)

    def _must_stop(self, step: int) -> bool:
        """Whether a signal, the callback or a failed save ends the run before `step`.

        Several processes vote, only every few steps, and all stop if any one asks to.
        """
        if jax.process_count() > 1 and (step - 1) % _STEPS_BETWEEN_VOTES:
            return False
        wish = self.stop_requested or bool(self.run.folder and self.run.folder.failed)
        votes = processes.gather([wish, self.interrupts.received])
        if signals := [number for _, number in votes if number]:
            self.interrupts.received = signals[0]
        return any(wish or number for wish, number in votes)

    def _needs_model(self, step: int) -> bool:
        """Whether an evaluation, a checkpoint or the callback reads the model after `step`."""
        config = self.config
        return (
            (self.evaluate is not None and config.is_due(step, config.eval_every))
            or (self.run.folder is not None and config.is_due(step, config.checkpoint_every))
            or (self.callback is not None and self._is_logged(step))
        )

    def _is_logged(self, step: int) -> bool:
        """Whether `step` gets a log line, because logging, a measurement or evaluation is due."""
        config = self.config
        eval_every = None if self.evaluate is None else config.eval_every
        intervals = config.log_every, config.saturation_every, config.shadow_every, eval_every
        return any(config.is_due(step, every) for every in intervals)

    def _finish_step(
        self, step: _Started, progress: Progress, queued: _Started | None = None
    ) -> _Started | None:
        """Waits for a step, redoes it if it missed, then logs, evaluates and saves as due.

        Returns `queued`, the step that was dispatched behind it. After a miss that step has changed
        nothing, so it is dispatched again.
        """
        run, metrics = self.run, step.metrics
        if self.stepper.can_miss and not metrics["finite"]:
            self.redone += 1
            with self.interrupts.shield():
                metrics = self.stepper.redo(*step.inputs)
            queued = queued and self._start(queued.inputs, queued.measured)
        line = self._read(metrics) | step.measured
        if self.config.skip_spikes:
            self._judge_spike(line, step.inputs[0])
        needs_model = self._needs_model(run.step) or "spike" in line
        if needs_model:
            self._release()
        self._report_step(line, progress)
        if run.skipped_in_a_row >= self.config.max_skipped_steps:
            raise UserError(
                f"The loss or its gradient has not been finite for {run.skipped_in_a_row} steps, "
                f"up to step {run.step}. Checkpoints from before that are intact. Look for bad "
                "data, or lower the learning rate."
            )
        if needs_model:
            run.save_if_due(line)
            self.stepper.take_back()
            self.clock = time.perf_counter()
        return queued

    def _judge_spike(self, line: LogLine, batch: Any) -> None:
        """Shows the step to the spike detector, and adds the count of spikes to its log line.

        If the step was skipped as a spike, its batch is run again without FP8 to find the cause.
        """
        spikes = self.run.spikes
        if line.pop("spike"):
            self._release()
            line["spike"] = find_cause(self.shadow.without_fp8(batch), spikes.limits())
            spikes.count += 1
            say(describe_spike(line))
        spikes.observe(line["loss"], line["grad_norm"])
        line["skipped_spikes"] = spikes.count

    def _read(self, metrics: Metrics) -> LogLine:
        """Waits for a step's metrics, counts the step, and returns the start of its log line."""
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

    def _report_step(self, line: LogLine, progress: Progress) -> None:
        """Evaluates if due, and shows progress. If the step is logged, logs it and calls back."""
        step = self.run.step
        if self.evaluate is not None and self.config.is_due(step, self.config.eval_every):
            line |= as_logged(self.run.extras.evaluate(self.evaluate, self.run.model, step))
        logged = self._is_logged(step) or "spike" in line
        if logged:
            line |= self.usage.figures(self.run.units, line["step_seconds"])
            if (elapsed := self.run.elapsed_seconds) is not None:
                line["elapsed_seconds"] = elapsed
        progress.show(line, logged=logged)
        if logged or step == self.first_step:  # The first step's time includes compiling.
            self.step_seconds.clear()
        if logged:
            self.redone = 0
            self.history.append(line)
            if self.run.folder:
                self.run.folder.log(line)
            if self.callback is not None and self.callback(dict(line)) is True:
                self.stop_requested = True

    def _release(self) -> None:
        """Puts the stepper's current arrays into the model, safe from a second Ctrl-C."""
        with self.interrupts.shield():
            self.stepper.release()

    def _report_ending(self) -> None:
        """Prints how the launch ended. Raises if the run finished on values that are not finite."""
        run = self.run
        finished = run.step == self.config.steps
        if finished:
            run.check_ending()
        skipped = f", having skipped {run.skipped} that were not finite" if run.skipped else ""
        skipped += f", and skipped {run.spikes.count} as spikes" if run.spikes.count else ""
        saved = f" Saved in {run.folder.name}." if run.folder else ""
        again = " Run the same again to resume." if run.folder and not finished else ""
        say(f"{'Finished' if finished else 'Paused'} at step {run.step}{skipped}.{saved}{again}")
