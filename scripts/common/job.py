"""`Job`: the task, model, optimizer, loss and mesh that a training script builds from its flags.

Training, the dry run, `diagnose` and the benchmark all start from a Job, so that what is predicted
or timed is what would run. `Job.train` hands it to `nnx_fp8.training.train`.
"""

import dataclasses
import functools
import importlib
import math
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from nnx_fp8 import sharding
from nnx_fp8.data.task import Task
from nnx_fp8.errors import UserError
from nnx_fp8.models.config import GPT_PRESETS, VIT_PRESETS, GPTConfig
from nnx_fp8.models.weights import Model
from nnx_fp8.numerics import hardware
from nnx_fp8.ops import attention
from nnx_fp8.scripts.common.flags import Flags, RunOptions
from nnx_fp8.scripts.common.presets import GPT_SCHEDULES, VIT_SCHEDULES
from nnx_fp8.scripts.common.synthetic import Synthetic
from nnx_fp8.training import averaging
from nnx_fp8.training.config import TrainConfig
from nnx_fp8.training.extras import Extras
from nnx_fp8.training.programs import Programs
from nnx_fp8.training.step import Arrays, LossFn, state_arrays

if TYPE_CHECKING:
    from nnx_fp8.models.io.sources import Source
    from nnx_fp8.training.loop import TrainResult

T = TypeVar("T")


def create(flags: Flags, factory: Callable[..., T], *args: Any, mesh: Mesh | None) -> T:
    """Returns `factory(*args)`, a model or an optimizer, made directly in its shards on `mesh`.

    For --dry-run, it holds shapes in place of arrays.
    """
    if flags.build(RunOptions).dry_run:
        return sharding.abstract(factory, mesh, *args)
    return sharding.create(factory, *args, mesh=mesh)


@dataclasses.dataclass(frozen=True)
class Job:
    """Everything that decides a training step, ready to be trained, compiled or timed."""

    flags: Flags
    task: Task
    model: Model
    optimizer: nnx.Optimizer
    loss: LossFn
    """The loss of the model on a batch that is ready for it, as held-out batches are. A training
    batch first goes through `task.on_device`."""
    mesh: Mesh | None
    source: "Source | None" = None
    """The model of --init-from."""
    derived: Collection[str] = ()
    """The flags that the data or the source decides, which config.yaml leaves out."""

    def __post_init__(self) -> None:
        devices, experts = (
            self.mesh.shape.get("expert") if self.mesh else 0,
            self.model.config.experts,
        )
        if devices and (not experts or experts % devices):
            raise UserError(
                f"--mesh expert={devices} cannot share out this model's {experts} experts. Choose "
                "a size that divides their number, and give the other devices to fsdp."
            )

    @property
    def config(self) -> TrainConfig:
        return self.flags.build(TrainConfig)

    @property
    def batch_size(self) -> int:
        return self.flags.build(RunOptions).batch_size

    @property
    def devices(self) -> int:
        """The number of devices that the job runs on."""
        return self.mesh.size if self.mesh else 1

    @property
    def tokens(self) -> int:
        """The tokens in one example: a GPT's context, or a ViT's patches and further tokens."""
        config = self.model.config
        return config.context if isinstance(config, GPTConfig) else config.tokens

    @property
    def step_flops(self) -> float:
        """The FLOPs that the model needs to train on one batch, without recomputation."""
        options = self.flags.build(RunOptions)
        frozen = bool(options.lora_rank or options.trainable)
        return self.batch_size * self.model.config.flops_per_example(frozen=frozen)

    @functools.cached_property
    def _averaging(self) -> dict[str, Any]:
        """The `state` and `after_step` arguments that make `train` keep a moving average.

        It is empty without --ema-decay. The first use copies the model's weights.
        """
        decay = self.flags.build(RunOptions).ema_decay
        if not decay:
            return {}
        average = create(self.flags, averaging.WeightAverage, self.model, mesh=self.mesh)
        return {
            "state": {averaging.PART: average},
            "after_step": lambda model, weight_average: weight_average.update(model, decay),
        }

    def _arrays(self) -> Arrays:
        """Returns the arrays of the model, the optimizer and any average, as a step takes them."""
        return state_arrays(self.model, self.optimizer, *self._averaging.get("state", {}).values())

    @property
    def state_mib(self) -> float:
        """The MiB that each device holds of the weights, the optimizer's state and any average."""
        arrays = self._arrays()
        shapes = (x.sharding.shard_shape(x.shape) if self.mesh else x.shape for x in arrays)
        sizes = (math.prod(s) * x.dtype.itemsize for s, x in zip(shapes, arrays, strict=True))
        return sum(sizes) / 2**20

    def attention(self) -> attention.Choice:
        """Returns the implementation of attention that the training step gets, with the reason."""
        config = self.model.config
        is_gpt = isinstance(config, GPTConfig)
        window = config.window if isinstance(config, GPTConfig) and any(config.windowed) else None
        call = attention.Call(
            rows=self.flags.microbatch_size,
            tokens=self.tokens,
            heads=config.heads,
            kv_heads=config.num_kv_heads,
            head_size=config.head_size,
            dtype=config.dtype,
            causal=is_gpt,
            packed=getattr(self.task, "masks_attention", False),
            windowed=window is not None and window < self.tokens,
            dropout=config.attention_dropout > 0,
        )
        with sharding.using(self.mesh):
            share = call.on_one_device(jax.sharding.get_abstract_mesh())
            return attention.choose(config.attention, share, hardware.current())

    def _training_loss(self) -> LossFn:
        """Returns the loss of a training batch as the task yields it.

        It first applies `task.on_device`, such as the blending of images, so that this work is
        compiled into the step.
        """

        def loss(model: Model, batch: Any) -> Any:
            return self.loss(model, self.task.on_device(batch))

        return loss

    def programs(self) -> Programs:
        """Returns the jitted training steps that `train` would build for this job."""
        loss, weight = self._training_loss(), self.task.microbatch_weight
        parts = self.model, self.optimizer, loss, self.config, self.mesh
        return Programs.build(*parts, weight, Extras(loss, **self._averaging))

    def example(self) -> dict[str, np.ndarray]:
        """Returns one training batch of random data. The task must be a `Synthetic` one."""
        assert isinstance(self.task, Synthetic)
        return self.task.example(self.batch_size)

    def lower(self) -> jax.stages.Lowered:
        """Lowers the ordinary training step, ready to compile, for batches like `example()`."""
        layout = self.mesh and jax.NamedSharding(
            self.mesh, jax.P(sharding.axes_for("batch", self.mesh.shape))
        )
        batch = {
            name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout)
            for name, x in self.example().items()
        }
        limits = np.zeros(2, np.float32) if self.config.skip_spikes else None
        return self.programs().lower(self._arrays(), batch, limits)

    def train(self) -> "TrainResult":
        """Trains the model in place, or resumes its run, and returns `train`'s result."""
        # These load Grain and Orbax, which a machine that only runs the benchmark need not have.
        from nnx_fp8 import processes
        from nnx_fp8.scripts.common import launch, steering
        from nnx_fp8.training import evaluation, train

        flags, task, architecture = self.flags, self.task, self.model.config
        batches, held_out = launch.batches(flags, task, self.mesh)
        launch.prepare(flags, self.model, self.optimizer, self.source, task)
        processes.say(self.attention().describe())
        steering.warn_of_a_slow_average(flags)

        def evaluate(model: Model) -> dict[str, float]:
            return evaluation.means_by_part(model, held_out)

        def evaluate_average(model: Model, weight_average: Any) -> dict[str, float]:
            return evaluate(weight_average.into(model))  # `train` gives it a copy of the model.

        result = train(
            self.model,
            self.optimizer,
            self._training_loss(),
            batches,
            self.config,
            evaluate=evaluate_average if self._averaging else evaluate,
            **self._averaging,
            microbatch_weight=task.microbatch_weight,
            throughput=(task.unit, self.batch_size * task.units_per_example),
            step_flops=self.step_flops,
            settings=steering.settings(flags, task, architecture),
            metadata={**task.metadata, "reading": task.reading and task.reading.to_dict()},
            files={"config.yaml": flags.to_yaml(task.options, architecture, self.derived)},
        )
        for average in self._averaging.get("state", {}).values():
            average.into(self.model)  # What a script goes on to sample is what was scored.
        return result


def job_of(kind: str, preset: str, given: Mapping[str, Any]) -> Job:
    """Returns the job that a training script would build for a dry run: with shapes, not arrays.

    `kind` is "gpt" or "vit", and `given` holds flags by field name, over the defaults of `preset`.
    The job keeps no average of its weights unless `given` asks for one, since the libraries that
    the benchmark compares it with have none.
    """
    script = importlib.import_module(f"nnx_fp8.scripts.train_{kind}")  # It loads Grain and Orbax.
    models: Mapping[str, Any] = GPT_PRESETS if kind == "gpt" else VIT_PRESETS
    defaults = vars(models[preset]) | (GPT_SCHEDULES if kind == "gpt" else VIT_SCHEDULES)[preset]
    defaults["ema_decay"] = 0.0
    vocabulary = {} if "init_from" in given else {"vocab_size": defaults.get("vocab_size")}
    return script.make_job(Flags({"dry_run": True, **vocabulary, **given}, defaults))
