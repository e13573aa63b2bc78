"""How every script reads its flags, reports a mistake, and ends."""

import contextlib
import functools
import inspect
import io
import math
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Annotated, Any

import tyro

from nnx_fp8.errors import UserError, discard, show

ModelName = Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="MODEL")]

_SAVES_MEMORY = {
    "microbatches": "raise `microbatches`",
    "remat": "set `remat` to full",
    "param_dtype": "set `param_dtype` to bfloat16 and `optimizer` to adamw8",
    "batch_size": "lower `batch_size`",
    "context": "shorten `context`",
    "mesh": "spread the model over more devices with `mesh`",
}

# JAX computes in 32 bits, and a seed is unsigned.
LARGEST_INTEGER, _LARGEST_SEED = 2**31 - 1, 2**32 - 1
_LARGEST = {int: LARGEST_INTEGER, float: 3.4e38}
# These flags only set a limit, so any large number means never, or all.
_LIMITS = re.compile(
    r"\w+_every|stop_at|keep_checkpoints|max_skipped_steps|(eval_|calibration_)?batches|grad_clip"
)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_numbers(flags: Mapping[str, Any]) -> None:
    """Refuses the numbers that no flag takes: NaN, negative ones, and those beyond 32 bits."""
    for name, given in flags.items():
        for value in given if isinstance(given, tuple) else [given]:
            if type(value) not in _LARGEST:
                continue
            largest = _LARGEST_SEED if name == "seed" else _LARGEST[type(value)]
            if _LIMITS.fullmatch(name):
                largest = math.inf
            if not 0 <= value <= largest:
                problem = f"is at most {largest:,}" if value > 0 else "cannot be negative"
                problem = problem if value == value else "must be a number"
                raise UserError(f"{flag(name)} {problem}, but {value} was given.")


def command(function: Callable[..., object], *, tidies_up: bool = False) -> Callable[..., None]:
    """A script's `main`, which reads `function`'s parameters from flags. Its docstring is the help.

    Ctrl-C ends it at once, unless it `tidies_up` half-written files or processes of its own.
    """
    signature = inspect.signature(function)
    flags = signature.parameters.keys() - {"model"}

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> None:
        check_numbers(signature.bind(*args, **kwargs).arguments)
        function(*args, **kwargs)

    def main(argv: Sequence[str] | None = None) -> None:
        with contextlib.nullcontext() if tidies_up else exit_on_signal(), short_errors(flags):
            tyro.cli(checked, args=argv, config=(tyro.conf.OmitArgPrefixes,))

    return main


@contextlib.contextmanager
def short_errors(flags: Collection[str] = ()) -> Iterator[None]:
    """Turns the user's mistakes, Ctrl-C and a closed pipe into an exit status, with no traceback.

    The library's messages name keywords in backticks. Those among `flags` are shown as flags.
    """

    def fail(message: str) -> SystemExit:
        message = re.sub(r"`(\w+)`", lambda m: flag(m[1]) if m[1] in flags else m[0], message)
        show(f"error: {message}", sys.stderr)
        return SystemExit(2)

    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal has every letter.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Python's own form quotes a line of the script, which means nothing to its user.
    usual_form, warnings.formatwarning = warnings.formatwarning, _plain_warning
    try:
        try:
            yield
        finally:
            warnings.formatwarning = usual_form
            sys.stdout.flush()  # Left to Python's exit, this would report a closed pipe itself.
    except UserError as error:
        raise fail(str(error)) from None
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    except BrokenPipeError:
        discard(sys.stdout)
        raise SystemExit(141) from None  # The status of a program that SIGPIPE has ended.
    except (MemoryError, RuntimeError, ValueError) as error:
        # XLA reports it only in the text of one of the latter two.
        if not isinstance(error, MemoryError) and "out of memory" not in str(error).lower():
            raise
        remedies = [remedy for name, remedy in _SAVES_MEMORY.items() if name in flags]
        advice = " or ".join([", ".join(remedies), "use a smaller model"]).removeprefix(" or ")
        cause = str(error).partition("\n")[0] or "MemoryError"
        raise fail(f"Out of memory ({cause}). To need less, {advice}.") from None


def _plain_warning(message: Warning | str, *args: object, **kwargs: object) -> str:
    return f"warning: {message}\n"


@contextlib.contextmanager
def exit_on_signal() -> Iterator[None]:
    """Lets Ctrl-C end the process at once, as SIGTERM does, except while `train` is handling it.

    Python's own handler runs only between two lines of Python, so not during a compilation.
    """
    is_pythons = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    # The system ends a container's first process for no signal, so that one keeps Python's handler.
    if not is_pythons or os.getpid() == 1 or threading.current_thread() != threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
