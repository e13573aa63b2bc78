"""Errors that the user can mend, which scripts print without a traceback, and our warning."""

import functools
import importlib
import warnings
from types import ModuleType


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


class Fp8Warning(UserWarning):
    """The results are right, but FP8 is not doing what was probably expected of it."""


@functools.cache
def warn_once(message: str) -> None:
    # Raised while JAX traces, where no frame is the user's and every layer would repeat it.
    warnings.warn(message, Fp8Warning, stacklevel=2)
