"""Turns Ctrl-C, SIGTERM and SIGHUP into requests to save and stop.

The loop installs these handlers once the step is compiled, looks at `received` between steps, and
calls `deliver` after its last save.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Interrupts:
    """Catches the stopping signals, as a context manager, and holds them back until `deliver()`.

    `received` is the signal's number, or None. A second Ctrl-C raises at once.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self._shielded = False
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "Interrupts":
        # Python runs handlers in the main thread only, so no other is ever interrupted.
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
                numbers.append(signal.SIGHUP)  # Under `nohup` it stays ignored.
            for number in numbers:
                self._handlers[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _receive(self, number: int, _: object) -> None:
        """Handles a signal: notes it and tells the user, or on a second Ctrl-C raises."""
        if number == self.received == signal.SIGINT and not self._shielded:
            raise KeyboardInterrupt
        if self.received is None:
            # `print` is not safe here, since the signal may have interrupted another `print`.
            with contextlib.suppress(OSError):  # After SIGHUP there is no terminal to write to.
                os.write(2, b"\nStopping after this step. A second Ctrl-C stops without saving.\n")
        self.received = number

    @contextlib.contextmanager
    def shield(self) -> Iterator[None]:
        """Holds back even a second Ctrl-C, for code in which raising would lose the arrays."""
        self._shielded = True
        try:
            yield
        finally:
            self._shielded = False

    def deliver(self) -> None:
        """Raises KeyboardInterrupt or SystemExit for the signal that was held back, if any.

        So a program that trains several runs in turn ends too.
        """
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received is not None:
            raise SystemExit(128 + self.received)
