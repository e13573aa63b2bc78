"""Reading and writing a model's arrays without walking its graph each time.

One walk takes as long as a quarter of a small model's step.
"""

import operator
from typing import Any

import jax
from flax import nnx

from nnx_fp8.training.step import Arrays


class Slots:
    """The places of the arrays of some NNX objects, in the order of `nnx.state`."""

    def __init__(self, nodes: Any) -> None:
        self._nodes = nodes
        self._find()

    def read(self) -> Arrays:
        if self._each_is_a_variable():
            return jax.tree.leaves([variable.get_raw_value() for variable in self._variables])
        return jax.tree.leaves(nnx.state(self._nodes, graph=True))

    def write(self, arrays: Arrays) -> None:
        if self._each_is_a_variable():
            for variable, array in zip(self._variables, arrays, strict=True):
                variable.set_raw_value(array)
        else:
            nnx.update(self._nodes, jax.tree.unflatten(self._treedef, arrays))

    def _each_is_a_variable(self) -> bool:
        """Whether each array has a Variable to itself. They are found again if any was replaced."""
        members = self._members()
        if len(members) != len(self._seen) or not all(map(operator.is_, members, self._seen)):
            self._find()
        return all(
            isinstance(variable, nnx.Variable) and isinstance(variable.get_raw_value(), jax.Array)
            for variable in self._variables
        )

    def _find(self) -> None:
        state = nnx.state(self._nodes, graph=True)
        self._treedef = jax.tree.structure(state)
        self._variables = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, nnx.Variable))
        self._containers: list[dict | list] = []
        for _, node in nnx.iter_graph(self._nodes, graph=True):
            if isinstance(node, nnx.Pytree):
                self._containers.append(vars(node))
            elif isinstance(node, nnx.State | dict | list):
                self._containers.append(getattr(node, "raw_mapping", node))  # type: ignore[arg-type]
        self._seen = self._members()

    def _members(self) -> list[Any]:
        return [x for c in self._containers for x in (c.values() if isinstance(c, dict) else c)]
