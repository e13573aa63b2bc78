"""How every script reads its flags and reports a mistake."""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator, Sequence

import tyro

from nnx_fp8.errors import UserError


def run(function: Callable[..., object], argv: Sequence[str] | None = None) -> None:
    """Calls `function` with its parameters read from flags; its docstring is the help."""
    with short_errors():
        tyro.cli(function, args=argv, config=(tyro.conf.OmitArgPrefixes,))


@contextlib.contextmanager
def short_errors() -> Iterator[None]:
    """Turns the user's mistakes and Ctrl-C into an exit status, without a traceback."""
    try:
        yield
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
