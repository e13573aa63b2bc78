"""Other libraries' FP8 matmuls, each in its own standard per-tensor form, to compare ours with.

`workloads.py` installs Flax's or Qwix's in the same model that our recipes get. PyTorch's are timed
as bare matmuls.
"""

import importlib.util
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.linen import fp8_ops

from nnx_fp8.recipes import DelayedScaling

PEERS = ("flax", "qwix")


class Overwritten(nnx.Variable):
    """A Variable for Flax's scales and histories, whose next value arrives as its gradient."""


class Overwriting(nnx.Pytree):
    """Wraps an optimizer, so that its update also sets each `Overwritten` to its gradient."""

    wrt = (nnx.Param, Overwritten)

    def __init__(self, inner: nnx.Optimizer):
        self.inner = inner

    def __getattr__(self, name: str) -> Any:
        if name not in ("tx", "opt_state"):
            raise AttributeError(name)
        return getattr(self.inner, name)

    def update(self, model: nnx.Module, grads: nnx.State, **options: Any) -> None:
        """Sets each `Overwritten` to its gradient, and updates the Params by the optimizer."""
        grads, overwritten = nnx.split_state(grads, nnx.Param, ...)
        nnx.update(model, overwritten)
        self.inner.update(model, grads, **options)


class FlaxDot(nnx.Module):
    """A `dot_general` with Flax's own delayed scaling, and histories as long as ours.

    `stack` is the leading shape of a scanned layer's kernel, and `()` for a single layer.
    """

    def __init__(self, stack: tuple[int, ...]):
        self.state: Any = nnx.Dict()
        for operand in ("lhs", "rhs", "grad"):
            history = jnp.zeros((*stack, DelayedScaling.history_len))
            self.state[f"{operand}_scale"] = Overwritten(jnp.ones((*stack, 1)))
            self.state[f"{operand}_amax_history"] = Overwritten(history)

    def __call__(self, x: jax.Array, w: jax.Array, dimensions: Any, **_: Any) -> jax.Array:
        state = {name: variable[...] for name, variable in self.state.items()}
        return fp8_ops.fp8_scaled_dot_general(
            x, w, dimensions, None, x.dtype, quantize_compute_type=x.dtype, **state
        )


def _qwix_dot(x: jax.Array, w: jax.Array, dimensions: Any, **_: Any) -> jax.Array:
    """A `dot_general` with Qwix's per-tensor FP8: E4M3 for the operands, and E5M2 for gradients."""
    # The public API rewrites a whole model, attention included, which would be another workload.
    qt = importlib.import_module("qwix._src.core.dot_general_qt")
    config = qt.DotGeneralQtConfig(
        lhs_qtype=jnp.float8_e4m3fn,
        rhs_qtype=jnp.float8_e4m3fn,
        dlhs_grad_qtype=jnp.float8_e5m2,
        drhs_grad_qtype=jnp.float8_e5m2,
        **{f"{a}_disable_channelwise_axes": True for a in ("lhs", "rhs", "dlhs_grad", "drhs_grad")},
    )
    return qt.dot_general_qt(x, w, dimensions, config)


def installed() -> list[str]:
    """Returns the names of the peers that can be imported."""
    return [name for name in PEERS if importlib.util.find_spec(name)]


def install(model: nnx.Module, peer: str) -> None:
    """Sends every linear layer of a plain model through the peer's matmul."""
    for _, layer in list(nnx.iter_modules(model)):
        if isinstance(layer, nnx.Linear):
            flax = peer == "flax"
            layer.dot_general = nnx.data(FlaxDot(layer.kernel.shape[:-2])) if flax else _qwix_dot


def torch_matmuls(
    shape: tuple[int, ...], fnuz: bool = False, device: str = "cuda", products: slice = slice(3)
) -> Callable[[], object] | None:
    """Returns a function that runs a layer's three products by `torch._scaled_mm`, for timing.

    It returns None if PyTorch or its `device` is missing. `shape` is `(rows, inputs, outputs)`, and
    `products` picks from the output, the input's gradient and the kernel's gradient. The operands
    are cast and laid out beforehand, so the time is a lower bound for a layer's.
    """
    if not importlib.util.find_spec("torch"):
        return None
    torch = importlib.import_module("torch")
    backend = getattr(torch, device)
    if not backend.is_available():
        return None
    # PyTorch refuses sizes that 16 does not divide. XLA pads them too.
    rows, inputs, outputs = (size + -size % 16 for size in shape)
    dtype = torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn
    one = torch.ones((), device=device)

    def operands(m: int, k: int, n: int) -> tuple[Any, Any]:
        a, b = (torch.randn(size, k, device=device).to(dtype) for size in (m, n))
        return a, b.t()

    sizes = (rows, inputs, outputs), (rows, outputs, inputs), (inputs, rows, outputs)
    pairs = [operands(*size) for size in sizes][products]

    def run() -> object:
        for i, (a, b) in zip(range(3)[products], pairs, strict=True):
            torch._scaled_mm(a, b, one, one, out_dtype=torch.bfloat16, use_fast_accum=i == 0)
        # The timer waits on this once for each sample, as it does on the others' arrays.
        return types.SimpleNamespace(block_until_ready=backend.synchronize)

    return run
