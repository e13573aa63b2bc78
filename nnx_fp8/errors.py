"""Errors that the user can mend, which scripts print without a traceback, and our warning."""

import functools
import importlib
import inspect
import traceback
import warnings
from types import ModuleType

_LIBRARIES = ("nnx_fp8", "jax", "flax", "contextlib")


class UserError(ValueError):
    """Bad input. The message names the cause and the remedy."""


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(module, extra) from error


def missing_extra(what: str, extra: str) -> UserError:
    return UserError(
        f'This needs {what}. In the nnx-fp8 checkout, run: pip install ".[{extra}]"',
    )


def hub_failure(error: Exception) -> str:
    """All that Hugging Face's client said. Only its later lines say that a model is gated."""
    lines = (line.strip() for line in str(error).splitlines())
    return " ".join(line for line in lines if line and not line.startswith("Request ID"))


class Fp8Warning(UserWarning):
    """The results are right, but FP8 is not doing what was probably expected of it."""


@functools.cache
def warn_once(message: str) -> None:
    """Once, since every layer would repeat it, and at the user's line, far above JAX's frames."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames)
    level = next((i for i, package in enumerate(packages, 1) if package not in _LIBRARIES), 1)
    warnings.warn(message, Fp8Warning, stacklevel=level)
