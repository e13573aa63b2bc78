"""What the benchmark measures: a layer, an MLP block and whole models, each as one training step.

`suites.py` picks a workload, and `measuring.py` asks it for each contender's step and arrays.
`Layers` has a step of its own, as a user would write it, and `Training` has the trainer's.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import nnx_fp8 as fp8
from nnx_fp8 import sharding
from nnx_fp8.diagnostics.compiled import offline
from nnx_fp8.scaling.meta import metas_in
from nnx_fp8.scripts.benchmarking import peers
from nnx_fp8.scripts.benchmarking.stock import Block
from nnx_fp8.scripts.common.job import Job, job_of
from nnx_fp8.training.step import state_arrays

BASELINE = "baseline"
WARM = "delayed, assume_warm"
ONE_PASS = "delayed, one pass"
KERNELS = ", kernels"  # Appended to a contender of ours, this turns on the Hopper GPU kernels.


class Start(NamedTuple):
    """The initial arguments of a workload's `step(state, *inputs) -> (state, results)`."""

    state: list[jax.Array]
    inputs: tuple


class Workload(Protocol):
    """A training step that can be built for each contender, with only its matmuls differing.

    A contender is a name: `BASELINE`, a peer, a recipe, `WARM` or `ONE_PASS`. `tokens` is the
    number of tokens, or rows, in one step.
    """

    @property
    def name(self) -> str: ...

    @property
    def tokens(self) -> int: ...

    def lower(self, contender: str, target: str | None = None) -> jax.stages.Lowered:
        """Lowers the contender's step for the GPU `target`, or else for this device."""

    def start(self, contender: str) -> Start:
        """Builds real arrays for the contender's step, ready to be timed."""


@dataclasses.dataclass(frozen=True)
class Layers:
    """A workload that takes the loss and gradients of a few layers, as a user's own loop would.

    `make_model` builds the model for a contender. `make_batch` returns its input, and the gradient
    of its output.
    """

    name: str
    tokens: int
    make_model: Callable[[str], nnx.Module]
    make_batch: Callable[[], Any]
    argnums: tuple[int, ...] = ()  # Further arguments to differentiate: (1,) for the input.
    chain: optax.GradientTransformation | None = None  # With one, the step applies the gradients.

    def model(self, contender: str) -> nnx.Module:
        """Builds the contender's model, with a peer's matmuls if the contender is a peer."""
        model = self.make_model(contender)
        if contender in peers.PEERS:
            peers.install(model, contender)
        return model

    def _nodes(self, contender: str) -> tuple[nnx.Module, nnx.Optimizer | None]:
        """Builds the contender's model and its optimizer, which is None without a `chain`."""
        model = self.model(contender)
        return model, self.chain and nnx.Optimizer(model, self.chain, wrt=nnx.Param)

    def lower(self, contender: str, target: str | None = None) -> jax.stages.Lowered:
        graphdef, shapes = jax.eval_shape(lambda: nnx.split(self._nodes(contender)))
        leaves, treedef = jax.tree.flatten(shapes)
        wrt = nnx.DiffState(0, (nnx.Param, peers.Overwritten))

        def step(state: list[jax.Array], batch: Any) -> tuple[list[jax.Array], Any]:
            model, optimizer = nnx.merge(graphdef, jax.tree.unflatten(treedef, state))
            value, (grads, *others) = fp8.value_and_grad(
                _weighted_sum,
                argnums=(wrt, *self.argnums),
                assume_warm=contender.startswith(WARM),
                one_pass=contender.startswith(ONE_PASS),
            )(model, *batch)
            grads, overwritten = nnx.split_state(grads, nnx.Param, ...)
            nnx.update(model, overwritten)
            if optimizer:
                optimizer.update(model, grads)
            results = value, None if optimizer else grads, others
            return jax.tree.leaves(nnx.state((model, optimizer))), results

        batch = jax.eval_shape(self.make_batch)
        if target:
            return offline.lower_for(target, step, leaves, batch, donate_argnums=0)
        return jax.jit(step, donate_argnums=0).lower(leaves, batch)

    def start(self, contender: str) -> Start:
        def build() -> list[jax.Array]:
            nodes = self._nodes(contender)
            # Warm each history with a made-up amax. A one-pass step would miss that record, so its
            # histories stay empty until its first call.
            for meta in () if contender.startswith(ONE_PASS) else metas_in(nodes):
                meta[...] = meta[...].at[..., -1].set(1)
            return jax.tree.leaves(nnx.state(nodes))

        return Start(jax.jit(build)(), (self.make_batch(),))


@dataclasses.dataclass(frozen=True)
class Training:
    """A workload that is a training script's own step: a `preset`, with `changes` to its flags."""

    name: str
    kind: str  # "gpt" or "vit"
    preset: str
    changes: Mapping[str, Any]

    @property
    def tokens(self) -> int:
        job = self.job(BASELINE)
        return job.batch_size * job.tokens

    def job(self, contender: str, target: str | None = None, *, real: bool = False) -> Job:
        """Builds the script's `Job` for a contender. Its model holds only shapes, unless `real`."""
        given = {
            "recipe": _recipe(contender) or "none",
            "one_pass": "always" if contender.startswith(ONE_PASS) else "never",
            # At this rate the one batch is never learned, so no tensor comes to miss its record.
            "learning_rate": 1e-9,
        }
        job = job_of(
            self.kind, self.preset, {"mesh": None, **given, **self.changes, "target": target}
        )

        cls: Any = type(job.model)

        def build() -> tuple[Any, Any]:
            model = cls(job.model.config, job.flags.recipe(), rngs=nnx.Rngs(0))
            if contender in peers.PEERS:
                peers.install(model, contender)
            optimizer = nnx.Optimizer(model, job.optimizer.tx, wrt=nnx.Param)
            return model, peers.Overwriting(optimizer) if contender == "flax" else optimizer

        if not real and contender not in peers.PEERS:
            return job
        model, optimizer = (sharding.create if real else sharding.abstract)(build, mesh=job.mesh)
        return dataclasses.replace(job, model=model, optimizer=optimizer)

    def lower(self, contender: str, target: str | None = None) -> jax.stages.Lowered:
        return self.job(contender, target).lower()

    def start(self, contender: str) -> Start:
        """Builds the step's real arrays. For one pass, a first step fills the empty histories."""
        job = self.job(contender, real=True)
        state, redo = state_arrays(job.model, job.optimizer), job.programs().redo
        batch = jax.device_put(job.example())
        if redo is None:
            return Start(state, (batch, None, None))
        return Start(redo(state, batch)[0], (batch, None, jax.device_put(np.True_)))


def _recipe(contender: str) -> str | None:
    """Returns the name of a contender's recipe, or None for the baseline and the peers."""
    return None if contender in (BASELINE, *peers.PEERS) else contender.partition(",")[0]


def setting_of(contender: str) -> contextlib.AbstractContextManager:
    """Returns the context in which to trace a contender's step: our GPU kernels on or off."""
    return fp8.hardware.use_kernels(contender.endswith(KERNELS))


def _normal(dtype: str, *shapes: tuple[int, ...]) -> list[jax.Array]:
    """Returns one array of standard normal values for each shape."""
    return [jax.random.normal(jax.random.key(i), s, dtype) for i, s in enumerate(shapes)]


def _weighted_sum(model: Any, x: jax.Array, dy: jax.Array) -> jax.Array:
    """Returns `sum(model(x) * dy)`, a loss whose gradient by the model's output is `dy`."""
    return jnp.sum((model(x) * dy).astype(jnp.float32))


def linear(rows: int, inputs: int, outputs: int, dtype: str) -> Layers:
    """Returns the workload of one linear layer, with all three of its products."""

    def make(contender: str) -> nnx.Module:
        recipe = _recipe(contender)
        return fp8.Fp8Linear(inputs, outputs, recipe=recipe, dtype=dtype, rngs=nnx.Rngs(0))

    return Layers(
        f"linear {rows}x{inputs}x{outputs}",
        rows,
        make,
        lambda: _normal(dtype, (rows, inputs), (rows, outputs)),
        argnums=(1,),
    )


def mlp(rows: int, width: int, dtype: str, *, stock: bool = False) -> Layers:
    """Returns the workload of an MLP: LayerNorm, linear to `4 * width`, GELU, and linear back.

    The model is an `Fp8NormMLP`, or with `stock` NNX's own layers, converted.
    """

    def make(contender: str) -> nnx.Module:
        options: dict[str, Any] = {"dtype": dtype, "rngs": nnx.Rngs(0)}
        if not stock:
            return fp8.Fp8NormMLP(width, 4 * width, recipe=_recipe(contender), **options)
        model = nnx.Sequential(
            nnx.LayerNorm(width, **options),
            nnx.Linear(width, 4 * width, **options),
            jax.nn.gelu,
            nnx.Linear(4 * width, width, **options),
        )
        fp8.convert(model, _recipe(contender))
        return model

    shape = (rows, width)
    name = f"{'stock ' * stock}mlp {rows}x{width}x{4 * width}"
    return Layers(name, rows, make, lambda: _normal(dtype, shape, shape))


def converted_llama(batch_size: int, context: int, dtype: str, **sizes: int) -> Layers:
    """Returns the workload of two Llama-3-8B blocks of stock layers, converted, under AdamW."""
    sizes = {"width": 4096, "heads": 32, "kv_heads": 8, "hidden": 14336} | sizes

    def make(contender: str) -> nnx.Module:
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(*(Block(**sizes, dtype=dtype, rngs=rngs) for _ in range(2)))
        fp8.convert(model, _recipe(contender))
        return model

    shape = (batch_size, context, sizes["width"])
    return Layers(
        f"converted llama, width {sizes['width']}",
        batch_size * context,
        make,
        lambda: _normal(dtype, shape, shape),
        chain=optax.adamw(1e-9),  # So low that the batch is never learned, and no tensor misses.
    )


def gpt(preset: str, batch_size: int, **changes: Any) -> Training:
    """Returns the workload of `train-gpt`'s step for a preset, with `changes` to its flags."""
    return Training(f"gpt {preset}", "gpt", preset, {"batch_size": batch_size, **changes})


def llama(**changes: Any) -> Training:
    """Returns the workload of `train-gpt`'s step on two of Llama-3-8B's layers.

    The vocabulary shrinks with the depth, so that the head keeps its share of the work.
    """
    shape = {"layers": 2, "vocab_size": 8016, "context": 256, "scan_layers": False, "remat": "none"}
    workload = gpt("llama3-8b", 32, **shape | changes)
    return dataclasses.replace(workload, name=f"llama, width {changes.get('width', 4096)}")


def vit(preset: str, batch_size: int, **changes: Any) -> Training:
    """Returns the workload of `train-vit`'s step for a preset, with `changes` to its flags."""
    return Training(f"vit {preset}", "vit", preset, {"batch_size": batch_size, **changes})
