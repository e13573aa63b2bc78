"""Helpers for a job of several JAX processes: printing once, and agreeing on results and errors.

Process 0 is the leader. The training loop, checkpoints and the commands call these helpers whatever
the number of processes. With a single one, nothing is exchanged.
"""

import json
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from nnx_fp8.errors import UserError, show

T = TypeVar("T")


def is_leader() -> bool:
    """Whether this is process 0, which alone prints, and writes everything but arrays."""
    return jax.process_index() == 0


def say(message: str) -> None:
    """Prints a line to stdout, in the leader process only."""
    if is_leader():
        show(message)


def warn(message: str) -> None:
    """Prints a line to stderr, in the leader process only."""
    if is_leader():
        show(message, sys.stderr)


def gather(value: Any) -> list[Any]:
    """Returns every process's JSON-able `value`, in process order. All of them must call this."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    with jax.set_mesh(None):
        longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
        rows = multihost_utils.process_allgather(np.frombuffer(text.ljust(longest), np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


def meet() -> None:
    """Connects the processes, by waiting until all of them have made a first, empty exchange.

    Call it in every process right after `jax.distributed.initialize`. XLA gives the processes only
    minutes to reach their first collective, and tokenizing or a download can hold one of them up
    for longer. With one process it returns at once.

    Examples:
        >>> from nnx_fp8 import processes
        >>> processes.meet()
    """
    gather(None)


def together(function: Callable[[], T]) -> T:
    """Calls `function` in every process, and returns the leader's JSON-able result.

    A UserError in one is raised in all, so that none is left waiting for the others.
    """
    if jax.process_count() == 1:
        return function()
    try:
        outcome: dict[str, Any] = {"result": function()}
    except UserError as error:
        outcome = {"error": str(error)}
    outcomes = gather(outcome)
    if errors := [outcome["error"] for outcome in outcomes if "error" in outcome]:
        raise UserError(errors[0])
    return outcomes[0]["result"]


def on_leader(function: Callable[[], T]) -> T:
    """Calls `function` in the leader only, and returns its JSON-able result in every process.

    All processes must call this. A `UserError` in the leader is raised in all of them.
    """
    return together(function if is_leader() else lambda: None)  # type: ignore[arg-type, return-value]
