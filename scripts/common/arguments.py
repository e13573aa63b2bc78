"""How every command reads its flags, reports a mistake, and exits.

Most scripts wrap one function with `command`. The training scripts have more flags, and go through
`command_line.py`, which builds on the same parts. Tyro does the parsing, and JAX is not imported.
"""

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
from nnx_fp8.scripts.common.help_pages import Help, flag, with_flags

# The type of the positional argument that names a run or a Hugging Face model.
ModelName = Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="MODEL")]

# The advice for a command that runs out of memory, by the flag that the command must have for it.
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


def parse(schema: Callable[..., Any], argv: Sequence[str], **options: Any) -> Any:
    """Calls `schema` with the flags in `argv`. A bad flag exits with status 2.

    The other arguments are `tyro.cli`'s.
    """
    config = (tyro.conf.OmitArgPrefixes,)
    try:
        return tyro.cli(schema, args=argv, add_help=False, config=config, **options)
    except SystemExit:
        show(f"For every flag, run: {sys.argv[0]} --help-all", sys.stderr)
        raise


def check_numbers(flags: Mapping[str, Any]) -> None:
    """Refuses a flag's number if it is NaN, negative or beyond 32 bits.

    `flags` holds the values by name. A flag that only sets a limit may be any larger.
    """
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


def command(
    function: Callable[..., object], help: Help, *, tidies_up: bool = False
) -> Callable[..., None]:
    """Returns a script's `main(argv)`, which calls `function` with its parameters read from flags.

    The function's docstring gives the help its description, and under `Args:` each flag's text.
    Ctrl-C ends the process at once. With `tidies_up` it raises KeyboardInterrupt instead, so that
    the function can deal with its half-written files or its child processes.
    """
    signature = inspect.signature(function)
    flags = signature.parameters.keys() - {"model"}

    @functools.wraps(function)
    def bind(*args: Any, **kwargs: Any) -> inspect.BoundArguments:
        return signature.bind(*args, **kwargs)

    def main(argv: Sequence[str] | None = None) -> None:
        argv = sys.argv[1:] if argv is None else argv
        with contextlib.nullcontext() if tidies_up else exit_on_signal(), short_errors(flags):
            description = (inspect.getdoc(function) or "").partition("\n\nArgs:")[0]
            help.exit_if_asked(argv, description, {"": function}, {})
            given = parse(bind, argv).arguments
            check_numbers(given)
            function(**given)

    return main


@contextlib.contextmanager
def short_errors(flags: Collection[str] = ()) -> Iterator[None]:
    """Turns a user's mistake, Ctrl-C or a closed pipe into an exit status, with no traceback.

    A `UserError` prints as one message, and so does running out of memory, with the flags that need
    less. Warnings print as one line. The library's messages name keywords in backticks, and those
    among `flags`, the names of this command's flags, are shown as flags.
    """

    def fail(message: str) -> SystemExit:
        show(f"error: {with_flags(message, flags)}", sys.stderr)
        return SystemExit(2)

    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal has every letter.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Python's own format for a warning quotes a line of source, which means nothing to a user.
    usual_form, warnings.formatwarning = warnings.formatwarning, _plain_warning
    try:
        try:
            yield
        finally:
            warnings.formatwarning = usual_form
            sys.stdout.flush()  # Flushed only at exit, a closed pipe would print an error.
    except UserError as error:
        raise fail(str(error)) from None
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    except BrokenPipeError:
        discard(sys.stdout)
        raise SystemExit(141) from None  # The status of a program that SIGPIPE has ended.
    except (MemoryError, RuntimeError, ValueError) as error:
        # XLA reports a lack of memory only in the text of a RuntimeError or a ValueError.
        if not isinstance(error, MemoryError) and "out of memory" not in str(error).lower():
            raise
        remedies = [remedy for name, remedy in _SAVES_MEMORY.items() if name in flags]
        advice = " or ".join([", ".join(remedies), "use a smaller model"]).removeprefix(" or ")
        cause = str(error).partition("\n")[0] or "MemoryError"
        raise fail(f"Out of memory ({cause}). To need less, {advice}.") from None


def _plain_warning(message: Warning | str, *args: object, **kwargs: object) -> str:
    """Formats a warning as its message alone, without the file and line that raised it."""
    return f"warning: {message}\n"


@contextlib.contextmanager
def exit_on_signal() -> Iterator[None]:
    """Makes Ctrl-C end the process at once, as SIGTERM does, unless `train` is handling it.

    Python's own handler runs only between two lines of Python, so it would wait for a compilation
    to finish.
    """
    is_pythons = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    # A container's first process ignores signals that have no handler, so it keeps Python's.
    if not is_pythons or os.getpid() == 1 or threading.current_thread() != threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
