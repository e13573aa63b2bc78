"""How every script reads its flags, reports a mistake, and ends."""

import contextlib
import inspect
import io
import os
import re
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence

import tyro

from nnx_fp8.errors import UserError, discard, show
from nnx_fp8.training.interrupts import stop_signals

_SHOW_CURSOR = b"\x1b[?25h"
_SAVES_MEMORY = {
    "microbatches": "raise `microbatches`",
    "remat": "set `remat` to full",
    "param_dtype": "set `param_dtype` to bfloat16 and `optimizer` to adamw8",
    "batch_size": "lower `batch_size`",
    "context": "shorten `context`",
    "mesh": "spread the model over more devices with `mesh`",
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def run(function: Callable[..., object], argv: Sequence[str] | None = None) -> None:
    """Calls `function` with its parameters read from flags; its docstring is the help."""
    with short_errors(inspect.signature(function).parameters.keys() - {"model"}):
        tyro.cli(function, args=argv, config=(tyro.conf.OmitArgPrefixes,))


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
    """Makes Ctrl-C and its kin end the process at once, except while `train` is handling them.

    Python runs a handler only between two lines of Python, so not during a compilation, and it
    drops a KeyboardInterrupt that is raised inside a garbage collection. But it also writes each
    signal's number to a socket straight away, and here a thread waits on that.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def end(number: int, _: object) -> None:
        if os.isatty(2):  # A progress bar may have hidden it.
            os.write(2, _SHOW_CURSOR)
        os._exit(128 + number)

    def watch() -> None:
        while numbers := reader.recv(1):
            if signal.getsignal(numbers[0]) is end:
                end(numbers[0], None)

    reader, writer = socket.socketpair()
    writer.setblocking(False)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    old_socket = signal.set_wakeup_fd(writer.fileno())
    heeded = [number for number in stop_signals() if signal.getsignal(number) != signal.SIG_IGN]
    old_handlers = {number: signal.signal(number, end) for number in heeded}
    try:
        yield
    finally:
        for number, handler in old_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        signal.set_wakeup_fd(old_socket)
        writer.close()
        watcher.join()
        reader.close()
