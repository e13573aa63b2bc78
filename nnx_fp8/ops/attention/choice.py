"""Chooses the implementation of an attention call, and says why.

cuDNN's comes first, if the call is within its limits and passes the check in `fused.py`. Otherwise
short rows get `plain.py`, and long ones `blockwise.py`. `dispatch.py` runs the choice.
"""

import math
from typing import NamedTuple, Self

from jax.sharding import AbstractMesh

from nnx_fp8.errors import UserError, warn_once
from nnx_fp8.numerics.hardware import Hardware
from nnx_fp8.ops.attention import cudnn, fused
from nnx_fp8.sharding import LOGICAL_AXES


class Call(NamedTuple):
    """The shapes and options of one attention call, from which its implementation is chosen."""

    rows: int
    tokens: int
    heads: int
    kv_heads: int
    head_size: int
    dtype: str
    causal: bool = True
    packed: bool = False
    windowed: bool = False
    dropout: bool = False
    cached: bool = False

    def mesh_axes(self, mesh: AbstractMesh) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Returns the mesh axes that shard the batch's rows, and those that shard the heads."""
        row_axes: tuple[str, ...] = ()
        head_axes: tuple[str, ...] = ()
        for axis in mesh.auto_axes:
            if axis in LOGICAL_AXES["heads"]:
                head_axes += (axis,) * (self.heads % _size(mesh, (*head_axes, axis)) == 0)
            else:
                row_axes += (axis,) * (self.rows % _size(mesh, (*row_axes, axis)) == 0)
        return row_axes, head_axes

    def on_one_device(self, mesh: AbstractMesh) -> Self:
        """Returns the call as one device sees it. Key heads that devices share are copied."""
        row_parts, head_parts = (_size(mesh, axes) for axes in self.mesh_axes(mesh))
        return self._replace(
            rows=self.rows // row_parts,
            heads=self.heads // head_parts,
            kv_heads=math.lcm(self.kv_heads, head_parts) // head_parts,
        )


def _size(mesh: AbstractMesh, axes: tuple[str, ...]) -> int:
    """Returns the product of the sizes of these mesh axes."""
    return math.prod(mesh.shape[axis] for axis in axes)


class Choice(NamedTuple):
    """A chosen implementation, "cudnn", "blockwise" or "plain", and the reason in words."""

    name: str
    reason: str

    def describe(self) -> str:
        """Returns a line for the user, with the implementation and the reason for it."""
        return f"Attention: {self.name}, {self.reason}."


def block_size(device: Hardware) -> int:
    """Returns how many tokens a block of blockwise attention has on this device.

    A CPU's blocks must fit its cache, and a GPU's must be worth their launches.
    """
    return 256 if device.platform == "cpu" else 1024


def choose(wanted: str, call: Call, device: Hardware) -> Choice:
    """Chooses the implementation, for `wanted` of "auto", "cudnn", "blockwise" or "plain".

    `call` is one device's share. If "cudnn" is wanted but cannot serve, it raises `UserError`. A
    call with a cache is the exception: cuDNN never serves one, so there "cudnn" means "auto".
    """
    if wanted in ("blockwise", "plain"):
        return Choice(wanted, "as asked")
    refusal = _refusal(call, device)
    fault = None if refusal or not device.attached else _fault(call)
    if not (refusal or fault):
        return Choice("cudnn", "as asked" if wanted == "cudnn" else "NVIDIA's fused kernel")
    if wanted == "cudnn" and not call.cached:
        raise UserError(
            f"cuDNN's attention cannot serve, since {refusal or fault}. Set attention to auto or "
            "blockwise."
        )
    reason = f"cuDNN cannot be used: {refusal or fault}"
    if fault:
        warn_once(f"A slower attention is used, with the right results, since {reason}.")
    if call.tokens <= block_size(device):
        return Choice("plain", f"since the rows are short and {reason}")
    return Choice("blockwise", f"since {reason}")


def _refusal(call: Call, device: Hardware) -> str | None:
    """Returns the first of cuDNN's known limits that the call is beyond, as text, or None."""
    if device.platform != "cuda":
        return "this is no NVIDIA GPU"
    generation = int(device.name.removeprefix("sm_"))
    largest_head = 256 if generation == 90 else 128
    values = call.rows * (call.tokens + 1) * call.heads * call.head_size
    limits = {
        "it needs an Ampere GPU or later": generation < 80,
        "the GPU is not here": not (device.attached or cudnn.standing_in.value),
        "it takes no cache": call.cached,
        f"it needs bfloat16, not {call.dtype}": call.dtype != "bfloat16",
        "the attention weights have dropout": call.dropout,
        f"it needs a head size that is a multiple of 8, up to {largest_head}": (
            call.head_size % 8 or call.head_size > largest_head
        ),
        "packed rows need a Hopper GPU or later": call.packed and generation < 90,
        "a device's packed rows overflow its 32-bit offsets": call.packed and values >= 2**31,
    }
    return next((limit for limit, is_beyond in limits.items() if is_beyond), None)


def _fault(call: Call) -> str | None:
    """Tries cuDNN on a small call of this kind, and returns what went wrong, or None."""
    return fused.fault(
        group=call.heads // call.kv_heads,
        head_size=call.head_size,
        causal=call.causal,
        packed=call.packed,
        windowed=call.windowed,
        odd=bool(call.tokens % 2),
    )
