"""The few things that several processes must agree on. With one process, each is trivial."""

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
    """Whether this is the one process that prints, and that writes everything but arrays."""
    return jax.process_index() == 0


def say(message: str) -> None:
    if is_leader():
        show(message)


def warn(message: str) -> None:
    if is_leader():
        show(message, sys.stderr)


def gather(value: Any) -> list[Any]:
    """Every process's JSON-able value, in process order. All of them must call this."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    with jax.set_mesh(None):
        longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
        rows = multihost_utils.process_allgather(np.frombuffer(text.ljust(longest), np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


def meet() -> None:
    """Makes the first exchange. Call it right after joining, before anything that takes long.

    XLA gives the processes only minutes to reach their first collective, which connects them.
    Tokenizing or a download can hold one of them up for longer.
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
    """As `together`, but the others only wait for the leader's result."""
    return together(function if is_leader() else lambda: None)  # type: ignore[arg-type, return-value]
