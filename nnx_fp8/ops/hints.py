"""Notes that traced code leaves for the cost model, as named scopes in the compiled program."""

import contextlib
import re

import jax

_RUNS = re.compile(r"expected_runs_(\d+\.\d+)")


def expected_runs(count: float) -> contextlib.AbstractContextManager:
    """Says how often a branch of a `cond`, or the body of a `while_loop`, runs on average.

    The compiler does not know, since the data decides. Use it directly inside that branch or body.
    """
    return jax.named_scope(f"expected_runs_{count:.4f}")


def expected_runs_in(scope: str) -> list[float]:
    """The counts in a path of scopes, outermost first."""
    return [float(count) for count in _RUNS.findall(scope)]
