"""Errors that the user can mend, and that scripts therefore print without a traceback."""

import importlib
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
