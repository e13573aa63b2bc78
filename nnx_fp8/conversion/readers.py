"""Finds the layers whose kernels are also read by other code, as for a tied embedding.

`merge_lora` keeps the adapters of such layers, since merging would change what that code reads.
"""

import dis
import inspect
import types
from collections.abc import Iterator

from flax import nnx

from nnx_fp8.layers.kinds import matmul_layers

_LIBRARIES = ("flax.", "nnx_fp8.", "builtins.", "typing.")
_NOT_VALUES = ("shape", "dtype", "ndim", "size", "sharding")


def other_readers(model: nnx.Module) -> dict[str, str]:
    """Maps the path of each layer whose kernel is read outside its call to the reader's class name.

    It inspects the methods' bytecode, since no input is at hand to trace them with.
    `self.head.kernel` counts for the layers named `head`, and `layer.kernel` or
    `self.layers[0].kernel` for all layers under that module.
    """
    paths = {id(layer.module): path for path, layer in matmul_layers(model).items()}
    found: dict[str, str] = {}
    for _, module in nnx.iter_modules(model, graph=True):
        for method in _methods(type(module)):
            for holder in _holders(method):
                inner: list[object] = [each for _, each in nnx.iter_modules(module, graph=True)]
                if holder.opname == "LOAD_ATTR":
                    inner = [getattr(each, holder.argval, None) for each in inner]
                elif holder.argval == "self":  # A layer's own call includes its adapter.
                    inner = [] if method.co_name == "__call__" else [module]
                found |= {paths[id(x)]: type(module).__name__ for x in inner if id(x) in paths}
    return found


def _methods(cls: type) -> Iterator[types.CodeType]:
    """Yields the code of the methods and properties of `cls`, but for `__init__` and libraries'."""
    for base in cls.__mro__:
        if not f"{base.__module__}.".startswith(_LIBRARIES):
            for name, member in vars(base).items():
                function = inspect.unwrap(getattr(member, "fget", member))
                if name != "__init__" and isinstance(function, types.FunctionType):
                    yield function.__code__


def _holders(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Yields the instruction that loads `x`, for each `x.kernel` in `code` and its inner functions.

    Reads of the kernel's shape, dtype and the like do not count.
    """
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
        is_read = step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval == "kernel"
        if is_read and after.argval not in _NOT_VALUES:
            yield before
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _holders(constant)
