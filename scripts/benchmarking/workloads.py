"""What is measured: a layer, an MLP block and whole models, each as one training step."""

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
KERNELS = ", kernels"  # after any FP8 contender of ours


class Start(NamedTuple):
    """The first arguments of `step(state, *inputs) -> (state, results)`."""

    state: list[jax.Array]
    inputs: tuple


class Workload(Protocol):
    """A contender is the baseline, a peer, a recipe, WARM or ONE_PASS. All get the same body."""

    @property
    def name(self) -> str: ...

    @property
    def tokens(self) -> int: ...

    def lower(self, contender: str, target: str | None = None) -> jax.stages.Lowered:
        """The contender's step, for that GPU or else for this device."""

    def start(self, contender: str) -> Start:
        """Real arrays for it, in which delayed scaling has a record."""


@dataclasses.dataclass(frozen=True)
class Layers:
    """The loss and the gradients of a few layers, in a loop of the user's own."""

    name: str
    tokens: int
    make_model: Callable[[str], nnx.Module]
    make_batch: Callable[[], Any]
    argnums: tuple[int, ...] = ()  # of the batch too, for a layer's input gradient
    chain: optax.GradientTransformation | None = None  # With one, the step applies the gradients.

    def model(self, contender: str) -> nnx.Module:
        model = self.make_model(contender)
        if contender in peers.PEERS:
            peers.install(model, contender)
        return model

    def _nodes(self, contender: str) -> tuple[nnx.Module, nnx.Optimizer | None]:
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
            # A one-pass step would miss a made-up record. Its first call makes a true one.
            for meta in () if contender.startswith(ONE_PASS) else metas_in(nodes):
                meta[...] = meta[...].at[..., -1].set(1)
            return jax.tree.leaves(nnx.state(nodes))

        return Start(jax.jit(build)(), (self.make_batch(),))


@dataclasses.dataclass(frozen=True)
class Training:
    """A training script's own step, on one device."""

    name: str
    kind: str  # "gpt" or "vit"
    preset: str
    changes: Mapping[str, Any]

    @property
    def tokens(self) -> int:
        job = self.job(BASELINE)
        return job.batch_size * job.tokens

    def job(self, contender: str, target: str | None = None, *, real: bool = False) -> Job:
        """Its model holds only shapes, unless it is to be `real`."""
        given = {
            "recipe": _recipe(contender) or "none",
            "one_pass": "always" if contender.startswith(ONE_PASS) else "never",
            # The one batch is never learned, so no tensor comes to miss its record.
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
        job = self.job(contender, real=True)
        state, redo = state_arrays(job.model, job.optimizer), job.programs().redo
        batch = jax.device_put(job.example())
        if redo is None:
            return Start(state, (batch, None, None))
        return Start(redo(state, batch)[0], (batch, None, jax.device_put(np.True_)))


def _recipe(contender: str) -> str | None:
    return None if contender in (BASELINE, *peers.PEERS) else contender.partition(",")[0]


def setting_of(contender: str) -> contextlib.AbstractContextManager:
    """The context in which to trace a contender's step."""
    return fp8.hardware.use_kernels(contender.endswith(KERNELS))


def _normal(dtype: str, *shapes: tuple[int, ...]) -> list[jax.Array]:
    return [jax.random.normal(jax.random.key(i), s, dtype) for i, s in enumerate(shapes)]


def _weighted_sum(model: Any, x: jax.Array, dy: jax.Array) -> jax.Array:
    return jnp.sum((model(x) * dy).astype(jnp.float32))


def linear(rows: int, inputs: int, outputs: int, dtype: str) -> Layers:
    """All three products of one layer."""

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
    """LayerNorm, linear, GELU, linear: as an `Fp8NormMLP`, or from NNX's stock layers."""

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
    """Two of Llama-3-8B's blocks, written with `nnx.Linear` and then converted, under AdamW."""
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
        chain=optax.adamw(1e-9),  # The one batch is never learned, so no tensor comes to miss.
    )


def gpt(preset: str, batch_size: int, **changes: Any) -> Training:
    return Training(f"gpt {preset}", "gpt", preset, {"batch_size": batch_size, **changes})


def llama(**changes: Any) -> Training:
    """Two of Llama-3-8B's layers. The vocabulary shrinks with the depth, to keep its share."""
    shape = {"layers": 2, "vocab_size": 8016, "context": 256, "scan_layers": False, "remat": "none"}
    workload = gpt("llama3-8b", 32, **shape | changes)
    return dataclasses.replace(workload, name=f"llama, width {changes.get('width', 4096)}")


def vit(preset: str, batch_size: int, **changes: Any) -> Training:
    return Training(f"vit {preset}", "vit", preset, {"batch_size": batch_size, **changes})
