"""Jits the training step, with its donation, its output shardings and XLA's options.

The loop, the dry run and the benchmark all get their step from `Programs`, so what is predicted and
timed is what trains. The step itself is in `step.py`.
"""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from nnx_fp8.numerics import hardware
from nnx_fp8.scaling.meta import metas_in
from nnx_fp8.sharding import using
from nnx_fp8.training.config import TrainConfig
from nnx_fp8.training.extras import Extras
from nnx_fp8.training.step import Arrays, LossFn, make_step, state_arrays

# XLA's options that let transfers between GPUs run beside the arithmetic.
OVERLAP: dict[str, Any] = {"xla_gpu_enable_latency_hiding_scheduler": True}
if jax.__version_info__ >= (0, 12):
    OVERLAP |= {
        # A loop over layers gathers the next layer's kernels while it computes with this one's.
        "xla_gpu_pipeline_all_gather": "COLLECTIVE_PIPELINING_MODE_ON",
        # XLA overestimates the memory of such a loop, and its own rematerialization would then
        # compute the head's logits three times.
        "xla_disable_hlo_passes": "rematerialization",
    }


@dataclasses.dataclass(frozen=True)
class Programs:
    """A run's jitted steps. Each is called like `make_step`'s, and donates its first argument."""

    usual: Any
    """The step that every batch goes to first."""
    redo: Any | None
    """The step without one pass, for redoing a miss. None unless the usual one can miss."""
    mesh: Mesh | None
    replicated: jax.sharding.Sharding | None
    """The sharding of the metrics: replicated on the mesh, or on the model's one device."""

    @classmethod
    def build(
        cls,
        model: nnx.Module,
        optimizer: nnx.Optimizer,
        loss_fn: LossFn,
        config: TrainConfig,
        mesh: Mesh | None,
        microbatch_weight: Callable[[Any], Any] | None = None,
        extras: Extras | None = None,
    ) -> "Programs":
        """Jits the run's step, and a second one for redoing a miss if the first casts in one pass.

        Nothing is compiled yet. The model and the optimizer may hold shapes in place of arrays.
        """
        extras = extras or Extras(loss_fn)
        layouts = [array.sharding for array in state_arrays(model, optimizer, *extras.nodes)]
        replicated = jax.NamedSharding(mesh, jax.P()) if mesh else layouts[0]
        with using(mesh):
            one_pass = takes_one_pass(config) and bool(metas_in(model))
            options = _compiler_options(mesh)

        def jitted(one_pass: bool) -> Any:
            step = make_step(
                *(model, optimizer, loss_fn),
                one_pass=one_pass,
                extras=extras,
                microbatches=config.microbatches,
                microbatch_weight=extras.weight(microbatch_weight),
            )
            outputs = layouts, replicated
            return jax.jit(step, donate_argnums=0, out_shardings=outputs, compiler_options=options)

        return cls(jitted(one_pass), jitted(False) if one_pass else None, mesh, replicated)

    def lower(self, arrays: Arrays, batch: Any, limits: Any = None) -> jax.stages.Lowered:
        """Lowers the usual step for these arguments, which may be arrays or only their shapes."""
        in_turn = self.redo and jax.ShapeDtypeStruct((), jnp.bool_, sharding=self.replicated)
        with using(self.mesh):
            return self.usual.lower(arrays, batch, limits, in_turn)


def takes_one_pass(config: TrainConfig) -> bool:
    """Whether delayed scaling should cast in one pass on the current device.

    "auto" says yes only on a device with FP8 matmuls, where casts take a large share of a step.
    """
    return hardware.current().fp8 if config.one_pass == "auto" else config.one_pass == "always"


def _compiler_options(mesh: Mesh | None) -> dict[str, Any]:
    """Returns `OVERLAP` on several NVIDIA GPUs, unless XLA_FLAGS sets any of it. Else nothing."""
    chosen = any(name in os.environ.get("XLA_FLAGS", "") for name in OVERLAP)
    several = mesh is not None and mesh.size > 1 and mesh.devices.flat[0].platform == "gpu"
    return OVERLAP if several and hardware.current().platform == "cuda" and not chosen else {}
