"""What is measured: a layer, an MLP block and whole models, each as one training step."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import nnx_fp8 as fp8
from nnx_fp8.models import GPT, GPT_PRESETS, VIT_PRESETS, GPTConfig, ViT
from nnx_fp8.scaling.meta import metas_in
from nnx_fp8.scripts.benchmarking import peers
from nnx_fp8.training.config import OptimizerConfig
from nnx_fp8.training.optimizer import make_chain
from nnx_fp8.training.step import make_step

BASELINE = "baseline"
WARM = "delayed, assume_warm"
ONE_PASS = "delayed, one pass"
KERNELS = ", kernels"  # after any FP8 contender of ours


@dataclasses.dataclass(frozen=True)
class Workload:
    """A contender is the baseline, a peer, a recipe, WARM or ONE_PASS. All get the same body."""

    name: str
    tokens: int
    make_model: Callable[[str], nnx.Module]
    make_batch: Callable[[], Any]
    loss: Callable[..., Any]
    optimized: bool = False  # the trainer's step, with AdamW; otherwise it returns the gradients
    argnums: tuple[int, ...] = ()  # of the batch too, for a layer's input gradient
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)

    def nodes(self, contender: str) -> tuple[nnx.Module, Any]:
        """The model, and its optimizer or None."""
        model = self.make_model(contender)
        if contender in peers.PEERS:
            peers.install(model, contender)
        if not self.optimized:
            return model, None
        optimizer = nnx.Optimizer(model, make_chain(self.optimizer, 1000), wrt=nnx.Param)
        return model, peers.Overwriting(optimizer) if contender == "flax" else optimizer

    def step(self, contender: str) -> tuple[Callable, Any]:
        """`step(state, batch) -> (state, results)`, and the shapes of its state."""
        graphdef, shapes = jax.eval_shape(lambda: nnx.split(self.nodes(contender)))
        leaves, treedef = jax.tree.flatten(shapes)
        warm, one_pass = contender.startswith(WARM), contender.startswith(ONE_PASS)
        if self.optimized:
            model, optimizer = nnx.merge(graphdef, shapes)
            return make_step(
                model, optimizer, self.loss, assume_warm=warm, one_pass=one_pass
            ), leaves
        wrt = nnx.DiffState(0, (nnx.Param, peers.Overwritten))

        def step(state: list[jax.Array], batch: Any) -> tuple[list[jax.Array], Any]:
            model, _ = nnx.merge(graphdef, jax.tree.unflatten(treedef, state))
            value, (grads, *others) = fp8.value_and_grad(
                self.loss, argnums=(wrt, *self.argnums), assume_warm=warm
            )(model, *batch)
            grads, overwritten = nnx.split_state(grads, nnx.Param, ...)
            nnx.update(model, overwritten)
            return jax.tree.leaves(nnx.state(model)), (value, grads, others)

        return step, leaves

    def state(self, contender: str) -> list[jax.Array]:
        """Initial state, with one amax in each history so that `assume_warm` holds."""

        def build() -> list[jax.Array]:
            nodes = self.nodes(contender)
            for meta in metas_in(nodes):
                meta[...] = meta[...].at[..., -1].set(1)
            return jax.tree.leaves(nnx.state(nodes))

        return jax.jit(build)()


def _recipe(contender: str) -> str | None:
    return None if contender in (BASELINE, *peers.PEERS) else contender.partition(",")[0]


def setting_of(contender: str) -> contextlib.AbstractContextManager:
    """The context in which to trace a contender's step."""
    return fp8.hardware.use_kernels(contender.endswith(KERNELS))


def _normal(dtype: str, *shapes: tuple[int, ...]) -> list[jax.Array]:
    return [jax.random.normal(jax.random.key(i), s, dtype) for i, s in enumerate(shapes)]


def _weighted_sum(model: Any, x: jax.Array, dy: jax.Array) -> jax.Array:
    return jnp.sum((model(x) * dy).astype(jnp.float32))


def linear(rows: int, inputs: int, outputs: int, dtype: str) -> Workload:
    """All three products of one layer."""

    def make(contender: str) -> nnx.Module:
        recipe = _recipe(contender)
        return fp8.Fp8Linear(inputs, outputs, recipe=recipe, dtype=dtype, rngs=nnx.Rngs(0))

    return Workload(
        f"linear {rows}x{inputs}x{outputs}",
        rows,
        make,
        lambda: _normal(dtype, (rows, inputs), (rows, outputs)),
        _weighted_sum,
        argnums=(1,),
    )


def mlp(rows: int, width: int, dtype: str, *, stock: bool = False) -> Workload:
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
    return Workload(name, rows, make, lambda: _normal(dtype, shape, shape), _weighted_sum)


def gpt(preset: str, batch_size: int, **changes: Any) -> Workload:
    config: GPTConfig = dataclasses.replace(GPT_PRESETS[preset], **changes)

    def batch() -> Any:
        shape = (batch_size, config.context + 1)
        ids = jax.random.randint(jax.random.key(0), shape, 0, config.vocab_size)
        return {"inputs": ids[:, :-1], "targets": ids[:, 1:]}

    return _whole(f"gpt {preset}", batch_size * config.context, GPT, config, batch)


def llama(**changes: Any) -> Workload:
    """Two of Llama-3-8B's layers. The vocabulary shrinks with the depth, to keep its share."""
    shape = {"layers": 2, "vocab_size": 8016, "context": 256, "scan_layers": False, "remat": "none"}
    workload = gpt("llama3-8b", 32, **shape | changes)
    return dataclasses.replace(workload, name=f"llama, width {changes.get('width', 4096)}")


def vit(preset: str, batch_size: int, **changes: Any) -> Workload:
    config = dataclasses.replace(VIT_PRESETS[preset], **changes)

    def batch() -> Any:
        shape = (batch_size, config.image_size, config.image_size, config.channels)
        labels = jnp.arange(batch_size) % config.classes
        return {"images": _normal("float32", shape)[0], "labels": labels}

    return _whole(f"vit {preset}", batch_size * (config.patches + 1), ViT, config, batch)


def _whole(name: str, tokens: int, cls: Any, config: Any, batch: Callable) -> Workload:
    return Workload(
        name,
        tokens,
        lambda contender: cls(config, _recipe(contender), rngs=nnx.Rngs(0)),
        batch,
        cls.loss,
        optimized=True,
    )
