"""What the training scripts share, from their flags to the call of `train`."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
from flax import nnx
from jax.experimental.compilation_cache import compilation_cache

from nnx_fp8 import hardware
from nnx_fp8.data.cache import cache_dir
from nnx_fp8.errors import UserError, require
from nnx_fp8.models.loading import RunSource, Source, describe, open_source
from nnx_fp8.scripts.allocator import reuse_freed_memory
from nnx_fp8.scripts.flags import Cluster, Flags, RunOptions
from nnx_fp8.training import optimizer as optimizers
from nnx_fp8.training import read_metadata, restore, storage, train
from nnx_fp8.training.batches import Dataset, batch_splits, data_shard, summed
from nnx_fp8.training.config import OptimizerConfig, TrainConfig
from nnx_fp8.training.mesh import create, make_mesh
from nnx_fp8.training.processes import say
from nnx_fp8.training.settings import check_settings

# Stored with a run, so that the other scripts find its held-out data again.
_ORIGIN = ("data", "val_data", "val_fraction", "encoding", "text_field")


class Job:
    """One launch of a training script. Creating it checks the flags and finds the devices."""

    def __init__(self, flags: Flags) -> None:
        self.flags = flags
        self.options = flags.build(RunOptions)
        self.config = flags.build(TrainConfig)
        self.optimizer_config = flags.build(OptimizerConfig)
        self.recipe = flags.recipe()
        if self.config.tensorboard:
            require("tensorboardX", "tensorboard")
        _join(flags.build(Cluster))
        reuse_freed_memory()

        self.mesh = make_mesh(self.config.mesh)
        self.shard = data_shard(self.mesh)
        self._check_batch_size()
        # Evaluation must fit in the memory that one microbatch needs.
        self.eval_batch_size = self.options.batch_size // self.config.microbatches

        self.out = Path(self.config.out).expanduser() if self.config.out else None
        self.saved = read_metadata(self.out) if self.out and storage.saved_steps(self.out) else None
        self._refuse_changes({"init_from": self.options.init_from})
        self.source: Source | None = None
        if self.options.init_from:  # A run under way no longer needs the model it started from.
            self.source = (
                RunSource(str(self.out)) if self.saved else open_source(self.options.init_from)
            )

    def _check_batch_size(self) -> None:
        size, parts, splits = (
            self.options.batch_size,
            self.config.microbatches,
            batch_splits(self.mesh),
        )
        if size % (parts * splits):
            over = f" times the mesh's data and fsdp devices ({splits})" if splits > 1 else ""
            raise UserError(
                f"--batch-size ({size}) must be a multiple of --microbatches ({parts}){over}."
            )

    def _refuse_changes(self, settings: Mapping[str, Any]) -> None:
        if self.out and self.saved:
            check_settings(self.out, self.saved, settings)

    def model_config(self, cls: Any) -> Any:
        """The preset's model, or that of --init-from, as changed by the flags."""
        if self.source and not isinstance(self.source.config, cls):
            kind = type(self.source.config).__name__.removesuffix("Config")
            raise UserError(
                f"--init-from {self.options.init_from} is a {kind}. Use train_{kind.lower()}.py."
            )
        return self.flags.build(cls, self.source.config if self.source else None)

    def fit(
        self,
        model_class: Callable[..., Any],
        model_config: Any,
        dataset: Dataset,
        eval_batches: Iterable[Any],
        *,
        data_options: Any,
        data_settings: Mapping[str, Any],
        derived: Collection[str],
        throughput: tuple[str, int],
        tokenizer: Any = None,
        images: Any = None,
    ) -> Any:
        """Builds the model and trains it. Returns it if this launch finished the run, else None.

        `data_settings` may not change on a resume. `derived` names the flags that the data decided.
        """
        settings = {**data_settings, **self._settings(model_config)}
        self._refuse_changes(settings)
        model = create(
            lambda: model_class(model_config, self.recipe, rngs=nnx.Rngs(self.options.seed)),
            mesh=self.mesh,
        )
        chain = optimizers.adamw(self.optimizer_config, self.config.steps)
        optimizer = create(lambda m: nnx.Optimizer(m, chain, wrt=nnx.Param), model, mesh=self.mesh)
        self._introduce(model)
        if self.saved:
            self._explain_new_schedule(self.saved)
        elif self.source:
            self._initialize(model, optimizer, images)

        data_options = _with_absolute_paths(data_options)
        origin = {name: value for name, value in vars(data_options).items() if name in _ORIGIN}
        groups = (self.options, data_options, self.config)
        groups += (self.optimizer_config, model_config, self.recipe)  # type: ignore[assignment]
        total = summed(lambda model, batch: model.score(batch), eval_batches)
        result = train(
            model,
            optimizer,
            lambda model, batch: model.loss(batch),
            dataset,
            self.config,
            evaluate=lambda model: _averages(total(model)),
            throughput=throughput,
            settings=settings,
            metadata=describe(model, tokenizer=tokenizer, images=images, data=origin),
            files={"config.yaml": self.flags.to_yaml(groups, derived)},
        )
        return model if result.history and result.step == self.config.steps else None

    def _settings(self, model_config: Any) -> dict[str, Any]:
        fixed = ("seed", "batch_size", "recipe", "init_from", "init_optimizer")
        return {
            **{name: getattr(self.options, name) for name in fixed},
            **vars(model_config),
            **(vars(self.recipe) if self.recipe else {}),
            **vars(self.optimizer_config),
        }

    def _introduce(self, model: Any) -> None:
        size = sum(array.size for array in jax.tree.leaves(nnx.state(model, nnx.Param)))
        used = 1 if self.mesh is None else self.mesh.size
        where = f"{used} of {jax.device_count()} devices (see --mesh)"
        if used == jax.device_count():
            where = "1 device" if used == 1 else f"{used} devices"
        say(f"{type(model).__name__} of {size:,} parameters, in {model.config.dtype}, on {where}.")
        say(hardware.describe(self.recipe))

    def _initialize(self, model: Any, optimizer: nnx.Optimizer, images: Any) -> None:
        assert self.source is not None and self.options.init_from is not None
        if self.options.init_optimizer:
            try:
                restore(self.options.init_from, model, optimizer)
            except UserError as error:
                raise UserError(
                    f"--init-optimizer needs one of our runs, with the same parameters. {error}"
                ) from error
            optimizers.restart_schedule(optimizer)
        for note in self.source.load_into(model, class_names=images and images.class_names):
            say(note)
        say(
            f"Starting from {self.options.init_from}, for {self.config.steps} steps of "
            f"{self.options.batch_size} at a peak rate of {self.optimizer_config.learning_rate:g}."
        )

    def _explain_new_schedule(self, saved: Mapping[str, Any]) -> None:
        step, old, new = saved["step"], saved["training"]["steps"], self.config.steps
        if old != new and step < new:
            before, after = (optimizers.schedule(self.optimizer_config, n) for n in (old, new))
            rate, was = f"{after(step):.3g}", f"{before(step):.3g}"
            change = f"stays {rate}" if rate == was else f"is {rate} in place of {was}"
            say(
                f"--steps was {old} and is now {new}, so the schedule ends there. The learning "
                f"rate of step {step + 1} {change}, and the last will be {after(new - 1):.3g}."
            )


def _join(cluster: Cluster) -> None:
    if cluster.processes > 1:
        jax.distributed.initialize(
            cluster.coordinator,
            cluster.processes,
            cluster.process_id,
            cluster_detection_method="deactivate",  # The flags say it all.
        )


def _averages(sums: Mapping[str, float]) -> dict[str, float]:
    names = {"loss": "loss", "correct": "accuracy"}
    return {mean: sums[name] / sums["count"] for name, mean in names.items() if name in sums}


def _with_absolute_paths(options: Any) -> Any:
    """So that the written config can be used from any folder."""
    paths = {name: getattr(options, name) for name in ("data", "val_data")}
    found = {k: str(Path(v).absolute()) for k, v in paths.items() if v and Path(v).exists()}
    return dataclasses.replace(options, **found)


@contextlib.contextmanager
def cached_compiles() -> Iterator[None]:
    """Keeps compiled programs between launches, unless JAX was told where to keep them."""
    ours = {
        "jax_compilation_cache_dir": str(cache_dir() / "compiled"),
        "jax_persistent_cache_min_compile_time_secs": 0.2,
    }
    before = {name: getattr(jax.config, name) for name in ours}

    def apply(options: Mapping[str, Any]) -> None:
        for name, value in options.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    apply(before if before["jax_compilation_cache_dir"] else ours)
    try:
        yield
    finally:
        apply(before)
