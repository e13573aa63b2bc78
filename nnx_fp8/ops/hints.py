"""Hints that traced code leaves for the cost model, as named scopes in the compiled program.

Code with a data-dependent loop or branch writes them, and `diagnostics/compiled/` reads them.
"""

import contextlib
import re

import jax

_RUNS = re.compile(r"expected_runs_(\d+\.\d+)")


def expected_runs(count: float) -> contextlib.AbstractContextManager:
    """Returns a scope that tells the cost model how often a branch or loop body runs on average.

    The compiler does not know, since the data decides. Use it directly inside that branch of a
    `cond`, or that body of a `while_loop`. It does not change what is computed.
    """
    return jax.named_scope(f"expected_runs_{count:.4f}")


def expected_runs_in(scope: str) -> list[float]:
    """Returns the counts that `expected_runs` left in a path of named scopes, outermost first."""
    return [float(count) for count in _RUNS.findall(scope)]
