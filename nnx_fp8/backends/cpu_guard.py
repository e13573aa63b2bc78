"""Keeps the CPU's emulation out of programs for other devices.

A layer chooses its back end while it is traced. `jax.export(platforms=...)` names the device only
afterwards, so a GPU would silently get float32 matmuls.
"""

from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from nnx_fp8.errors import UserError

_identity = Primitive("fp8_emulated_on_a_cpu")


def only_on_a_cpu(x: jax.Array) -> jax.Array:
    """`x`, in a program that can be lowered only for a CPU."""
    return _identity.bind(x)


def _refuse(*_: Any) -> NoReturn:
    raise UserError(
        "An FP8 layer was traced for the CPU, where it is only emulated, and is now being compiled "
        "or exported for another device. Name that device while tracing, as in: "
        'with fp8.hardware.target("h100"): jax.export.export(f, platforms=["cuda"])(...)'
    )


_identity.def_impl(lambda x: x)
_identity.def_abstract_eval(lambda x: x)
batching.defvectorized(_identity)
mlir.register_lowering(_identity, lambda _, x: [x], platform="cpu")
mlir.register_lowering(_identity, _refuse)
