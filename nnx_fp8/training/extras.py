"""Passes a user's functions what they ask for by name: the step, a key, and further state.

`train` wraps the loss, `after_step` and `evaluate` in one `Extras`, which reads their signatures.
The step and the loop then call those functions through it, always with the same arguments.
"""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from flax import nnx

from nnx_fp8.errors import UserError
from nnx_fp8.layers.serving import evaluating
from nnx_fp8.training.checkpoint import parts

# This is folded into the seed first, so that a step's key differs from those of `nnx.Rngs(seed)`,
# which are `fold_in(key(seed), count)`.
_OWN_STREAM = 0xF8F8F8F8


class _Numbered(NamedTuple):
    """A batch, bundled with its step number and its random key.

    They travel as one, so a step that is redone or run again has the same, and microbatching splits
    the key along with the rows.
    """

    batch: Any
    step: Any
    key: jax.Array | None


class _Function:
    """Wraps a user's function, to pass it those `offered` names that its signature requires.

    The first `positional` arguments are given by position. `role` names the function in errors.
    """

    def __init__(
        self, role: str, function: Callable, positional: int, offered: Sequence[str]
    ) -> None:
        self._role, self._function, self._offered = role, function, offered
        required = _required_after(positional, function)
        self.takes = [name for name in required if name in offered]
        # Other required arguments are no error yet, since a decorator may supply them.
        self._unknown = [name for name in required if name not in offered]

    def __call__(self, args: tuple, values: Mapping[str, Any]) -> Any:
        """Calls the function with `args`, and by name with the `values` that it takes."""
        try:
            return self._function(*args, **{name: values[name] for name in self.takes})
        except TypeError as error:
            if missing := [name for name in self._unknown if repr(name) in str(error)]:
                raise UserError(
                    f"{self._role} takes {missing[0]!r}, which train does not have. It can take "
                    f"{', '.join(self._offered)}, and whatever else state= names."
                ) from error
            raise


def _required_after(positional: int, function: Callable) -> list[str]:
    """Returns the names of a function's required arguments, after the first `positional` ones."""
    try:
        signature = inspect.signature(function)
        given = signature.bind_partial(*[None] * positional).arguments
    except (TypeError, ValueError):  # Its signature is hidden, or is not that of its wrapper.
        return []
    return [
        name
        for name, p in signature.parameters.items()
        if name not in given and p.default is p.empty
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]


class Extras:
    """Holds a run's further state, and calls the user's functions with the arguments they name."""

    def __init__(
        self,
        loss_fn: Callable,
        state: parts.State | None = None,
        after_step: Callable | None = None,
        seed: int = 0,
    ) -> None:
        self.state, self._seed = parts.checked_state(state), seed
        self._loss = _Function("The loss", loss_fn, 2, ["step", "key", *self.state])
        self._after = after_step and _Function("after_step", after_step, 1, ["step", *self.state])
        self._read = [name for name in self._loss.takes if name in self.state]
        takes = {*self._loss.takes, *(self._after.takes if self._after else ())}
        self._numbered = bool({"step", "key"} & takes)
        if not (isinstance(seed, int) and 0 <= seed < 2**32):
            raise UserError(f"seed must be an integer from 0 to 2^32 - 1, not {seed!r}.")

    @property
    def nodes(self) -> tuple:
        """The objects of the further state, in the order of their names."""
        return tuple(self.state.values())

    @property
    def takes_key(self) -> bool:
        """Whether the loss has a `key` argument."""
        return "key" in self._loss.takes

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that no resume may change: the state's names, and the seed if it is used."""
        seed = {"seed of the loss's key": self._seed} if self.takes_key else {}
        return {"further state": list(self.state), **seed}

    def feed(self, batch: Any, step: int) -> Any:
        """Returns the batch argument of a step: `batch`, bundled with its step number and key.

        If neither the loss nor `after_step` asks for those, it is `batch` alone.
        """
        if not self._numbered:
            return batch
        key = _key(np.uint32(self._seed), np.uint32(step)) if self.takes_key else None
        return _Numbered(batch, np.int32(step), key)

    def _opened(self, fed: Any) -> dict[str, Any]:
        """Unpacks what `feed` returned into a dict: "batch", and any "step" and "key"."""
        return fed._asdict() if self._numbered else {"batch": fed}

    def read_by_loss(self, nodes: Sequence[Any]) -> list[Any]:
        """Picks the objects that the loss takes from `nodes`, the further state or a copy of it."""
        by_name = dict(zip(self.state, nodes, strict=True))
        return [by_name[name] for name in self._read]

    def loss(self, model: Any, fed: Any, *nodes: Any) -> Any:
        """Calls the user's loss. `fed` comes from `feed`, and `nodes` from `read_by_loss`."""
        values = self._opened(fed) | dict(zip(self._read, nodes, strict=True))
        return self._loss((model, values["batch"]), values)

    def weight(self, microbatch_weight: Callable | None) -> Callable | None:
        """Wraps `microbatch_weight`, so that it takes what `feed` returns in place of a batch."""
        if microbatch_weight is None:
            return None
        return lambda fed: microbatch_weight(self._opened(fed)["batch"])

    def after_step(self, model: Any, nodes: Sequence[Any], fed: Any) -> None:
        """Calls the user's `after_step`, if any. `nodes` is the further state inside the step."""
        if self._after is None:
            return
        values = self._opened(fed) | dict(zip(self.state, nodes, strict=True))
        if self._after((model,), values) is not None:
            raise UserError(
                "after_step returned a value, which would be lost. It must change its arguments "
                "in place, as nnx.update does, and return nothing."
            )

    def evaluate(self, evaluate: Callable, model: nnx.Module, step: int) -> Any:
        """Calls `evaluate` on copies in `eval()` mode, so that it cannot change the run."""
        function = _Function("evaluate", evaluate, 1, ["step", *self.state])
        copies = {
            name: evaluating(node) if isinstance(node, nnx.Module) else nnx.clone(node, graph=True)
            for name, node in self.state.items()
            if name in function.takes
        }
        return function((evaluating(model),), {"step": step, **copies})

    @contextlib.contextmanager
    def out_of_reach(self) -> Iterator[None]:
        """Makes it an error to read the further state by a closure. Trace the step under this.

        The step would hold those values as constants, and never see them change.
        """
        held = [
            (name, variable, variable.get_raw_value())
            for name, node in self.state.items()
            for _, variable in nnx.iter_graph(node, graph=True)
            if isinstance(variable, nnx.Variable)
        ]
        for name, variable, _ in held:
            variable.set_raw_value(_Unreadable(name))
        try:
            yield
        finally:
            for _, variable, value in held:
                variable.set_raw_value(value)


@dataclasses.dataclass
class _Unreadable:
    """Stands in for a Variable's value during `out_of_reach`, and raises when it is read."""

    name: str


def _refuse(value: _Unreadable) -> NoReturn:
    """Raises the error for state read through a closure. It is `_Unreadable`'s flatten function."""
    raise UserError(
        f"A step reads the state {value.name!r} from outside, and would never see it change. Make "
        f"`{value.name}` an argument of the loss or of after_step, with no default."
    )


# A Variable flattens its value whenever it is read, so raising there catches every read.
jax.tree_util.register_pytree_node(_Unreadable, _refuse, lambda *_: _Unreadable(""))


@jax.jit
def _key(seed: jax.Array, step: jax.Array) -> jax.Array:
    """Returns the loss's random key for one step, which depends on the seed and the step alone."""
    stream = jax.random.fold_in(jax.random.key(seed), np.uint32(_OWN_STREAM))
    return jax.random.fold_in(stream, step)
