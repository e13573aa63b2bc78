"""Redirects the matmuls that a method applies to its module's own Params, such as `x @ self.w`.

JAX hands every operation to its current trace. Ours passes them all on to its parent, and meanwhile
follows each Param's value through casts, slices and transposes. A matmul that reads such a value
goes to that Param's site instead. Nothing is patched, so other code is not affected.
`own_params.py` runs a converted module's methods under `following`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax._src import core
from jax.extend import source_info_util

from nnx_fp8.layers.weights import READ, note_source, source_of
from nnx_fp8.scaling.transforms import refuse_new_transforms

source_info_util.register_exclusion(__file__)  # Operations keep the user's line as their source.

# Primitives whose result has the values of their first operand, apart from rounding.
_KEEPING = {
    "convert_element_type", "copy", "device_put", "name", "pvary", "reshard",
    "sharding_constraint", "stop_gradient", READ,
}  # fmt: skip

# Primitives whose result still holds a kernel's values, though perhaps sliced or rearranged.
_REARRANGING = _KEEPING | {
    "broadcast_in_dim", "dynamic_slice", "reshape", "slice", "split", "squeeze", "transpose",
    "unstack",
}  # fmt: skip

# A flag that is part of jit's cache key. Without it, a jitted function such as `jnp.matmul` could
# run from its cache, and never reach our trace.
_intercepting = jax.make_user_context(False)


class Multiplier(Protocol):
    """An object that takes over the matmuls of one Param: a `ParamSite`, or a probe of `convert`.

    In `dense` and `ragged`, `w` comes from that Param, and `x` is the other operand.
    """

    def takes(self, groups: int | None) -> bool:
        """Returns whether it takes a `ragged_dot` of this many groups, or if None a dense dot."""

    def dense(
        self, x: jax.Array, w: jax.Array, dimensions: Any, dtype: Any, out_sharding: Any
    ) -> jax.Array: ...

    def ragged(self, x: jax.Array, w: jax.Array, sizes: jax.Array, dtype: Any) -> jax.Array: ...

    def note_other_use(self) -> None:
        """Called when the Param is rearranged, or is read by an operation that is no matmul."""


Followed = Iterable[tuple[Any, Sequence[Multiplier]]]


@contextlib.contextmanager
def following(values: Followed) -> Iterator[None]:
    """A context in which the matmuls that read any of the given arrays are redirected.

    `values` pairs each array with its multipliers. A matmul on that array, or on a cast, slice or
    transpose of it, goes to the first multiplier that takes it. Contexts may be nested.
    """
    refuse_new_transforms()
    with core.take_current_trace() as current:
        trace = current if isinstance(current, _Intercept) else _Intercept(current)
    multipliers: dict[int, list[Multiplier]] = {}
    for value, own in values:
        origin = trace.origins.setdefault(id(value), (value, id(value)))[1]
        multipliers.setdefault(origin, []).extend(own)
    trace.calls.append(multipliers)
    try:
        with core.set_current_trace(trace), _intercepting(True):
            yield
    finally:
        trace.calls.pop()


class _Intercept(core.Trace):
    """A JAX trace that redirects the matmuls on followed values, and passes all else on."""

    def __init__(self, parent: Any):
        super().__init__()
        self.parent_trace, self.requires_low = parent, parent.requires_low
        # Pose as the parent. NNX lets a method change state only in the trace that made that state,
        # and compares traces by `_weakref`.
        self._weakref = parent._weakref
        # Maps a followed value's id to the value itself, which keeps that id in use, and to the id
        # of the Param's value that it came from.
        self.origins: dict[int, tuple[Any, int]] = {}
        # One entry for each running method: its multipliers, by the id of their Param's value.
        self.calls: list[dict[int, list[Multiplier]]] = []

    def process_primitive(self, primitive: Any, args: Sequence, params: dict, /) -> Any:
        """Runs one operation, by `_RULES` if it reads a followed value, and follows its results."""
        followed = [self.origins.get(id(arg)) for arg in args]
        name = primitive.name
        if name == "jit" and params["name"] == READ:
            name = READ
        elif name == "jit":  # as inside `@` and `jnp.einsum`
            closed_over = (id(value) in self.origins for value in params["jaxpr"].consts)
            if any(followed) or any(closed_over):
                with core.set_current_trace(self):
                    return _evaluate(params["jaxpr"], args)
        with core.set_current_trace(self.parent_trace), _intercepting(False):
            if any(followed) and name in _RULES:
                out = _RULES[name](args, list(map(self._multipliers, followed)), params)
                if out is not None:
                    return out
            out = primitive.bind(*args, **params)
        if name in _KEEPING:  # A compressed kernel is still that kernel, so it is not cast again.
            for result, operand in zip(jax.tree.leaves(out), args, strict=False):
                note_source(result, source_of(operand))
        else:
            for multiplier in (m for origin in followed for m in self._multipliers(origin)):
                multiplier.note_other_use()
        origin = _origin_of(name, args, followed)
        if origin is not None:
            self.origins |= {id(value): (value, origin[1]) for value in jax.tree.leaves(out)}
        return out

    def _multipliers(self, followed: tuple[Any, int] | None) -> list[Multiplier]:
        """Returns the multipliers of an entry of `origins`, with the innermost method's first."""
        if followed is None:
            return []
        return [m for call in reversed(self.calls) for m in call.get(followed[1], ())]

    # All other methods go to the parent trace, so a matmul inside a custom gradient or a
    # `shard_map` is not seen.
    def __getattr__(self, name: str) -> Any:
        return getattr(self.parent_trace, name)

    def _pass_on(self, method: str, *args: Any, **options: Any) -> Any:
        with core.set_current_trace(self.parent_trace), _intercepting(False):
            return getattr(self.parent_trace, method)(*args, **options)

    stage_value = functools.partialmethod(_pass_on, "stage_value")
    process_call = functools.partialmethod(_pass_on, "process_call")
    process_custom_jvp_call = functools.partialmethod(_pass_on, "process_custom_jvp_call")
    process_custom_vjp_call = functools.partialmethod(_pass_on, "process_custom_vjp_call")


def _origin_of(name: str, args: Sequence, followed: list) -> tuple[Any, int] | None:
    """Returns the `followed` entry of the operand that primitive `name` rearranges or rescales.

    Rescaling means multiplying or dividing by a scalar. For any other operation it returns None,
    and the result is not followed.
    """
    if name in _REARRANGING:
        return followed[0] if name != "device_put" or len(args) == 1 else None
    if name in ("mul", "div") and jnp.ndim(args[1]) == 0:
        return followed[0]
    return followed[1] if name == "mul" and jnp.ndim(args[0]) == 0 else None


def _evaluate(jaxpr: Any, args: Sequence) -> list[Any]:
    """Runs a jaxpr, open or closed, one operation at a time under the current trace."""
    return core.eval_jaxpr(getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ()), *args)


# A rule of `_RULES` gets a primitive's operands, the multipliers of each operand, and its
# parameters. It returns the result, or None to let JAX run the primitive unchanged.
_Multipliers = list[list[Multiplier]]


def _chosen(
    args: Sequence, multipliers: _Multipliers, side: int, groups: int | None = None
) -> Multiplier | None:
    """Returns the multiplier for a matmul whose kernel is operand `side`, or None to leave it.

    A product of two Params has no input, so it is left alone, as is one that is not of floats.
    """
    if multipliers[1 - side] or not all(jnp.issubdtype(a.dtype, jnp.floating) for a in args[:2]):
        return None
    return next((m for m in multipliers[side] if m.takes(groups)), None)


def _dot_general(args: Sequence, multipliers: _Multipliers, params: dict) -> jax.Array | None:
    """Hands a `dot_general` with a Param on either side to that Param's multiplier, if any."""
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dimensions = params["dimension_numbers"]
    dtype, sharding = params["preferred_element_type"], params["out_sharding"]
    if not lhs_summed:  # `jnp.einsum` writes an elementwise product this way.
        return None
    if multiplier := _chosen(args, multipliers, 1):
        return multiplier.dense(args[0], args[1], dimensions, dtype, sharding)
    multiplier = _chosen(args, multipliers, 0)
    if multiplier is None:
        return None

    # Here the kernel is the left operand. Swap the operands, and transpose the result back.
    w, x = args
    batch = len(lhs_batch)
    x_end = x.ndim - len(rhs_summed)
    rank = x_end + w.ndim - len(lhs_summed) - batch
    order = [*range(batch), *range(x_end, rank), *range(batch, x_end)]
    if sharding is not None:
        spec = [*sharding.spec, *[None] * rank]
        sharding = sharding.update(spec=jax.P(*(spec[order.index(i)] for i in range(rank))))
    swapped = (rhs_summed, lhs_summed), (rhs_batch, lhs_batch)
    return multiplier.dense(x, w, swapped, dtype, sharding).transpose(order)


def _ragged_dot(args: Sequence, multipliers: _Multipliers, params: dict) -> jax.Array | None:
    """Hands a ragged product to its kernel's multiplier, if it has the form of `lax.ragged_dot`.

    That form is `(rows, inputs)` in groups, times a matrix for each group. Others give None.
    """
    x, w, sizes = args
    numbers = params["ragged_dot_dimension_numbers"]
    (x_summed, w_summed), (batch, _) = numbers.dot_dimension_numbers
    form = x.ndim, w.ndim, *x_summed, *numbers.lhs_ragged_dimensions, *numbers.rhs_group_dimensions
    if form != (2, 3, 1, 0, 0) or batch or params["group_offset"] is not None:
        return None
    multiplier = _chosen(args, multipliers, 1, groups=len(w))
    if multiplier is None:
        return None
    if tuple(w_summed) != (1,):
        w = w.mT
        multiplier.note_other_use()
    return multiplier.ragged(x, w, sizes, params["preferred_element_type"])


def _traced_again(
    jaxpr: Any, operands: Sequence, multipliers: _Multipliers
) -> Callable[..., list[Any]]:
    """Returns a function that evaluates `jaxpr`, and follows the arguments that have multipliers.

    This carries the interception into the body of a loop, a branch or a checkpoint.
    """

    def body(*args: Any) -> list[Any]:
        for arg, operand, own in zip(args, operands, multipliers, strict=True):
            note_source(arg, source_of(operand) if own else None)
        with following((a, own) for a, own in zip(args, multipliers, strict=True) if own):
            return _evaluate(jaxpr, args)

    return body


def _checkpoint(args: Sequence, multipliers: _Multipliers, params: dict) -> list[Any]:
    """Traces a `jax.checkpoint` again, with the matmuls in its body redirected."""
    body = _traced_again(params["jaxpr"], args, multipliers)
    return jax.checkpoint(body, prevent_cse=params["prevent_cse"], policy=params["policy"])(*args)


def _cond(args: Sequence, multipliers: _Multipliers, params: dict) -> list[Any] | None:
    """Traces a `cond` again, with the matmuls in its branches redirected."""
    if params.get("branches_platforms"):  # The platform picks the branch, and not the index.
        return None
    branches = [_traced_again(branch, args[1:], multipliers[1:]) for branch in params["branches"]]
    return lax.switch(args[0], branches, *args[1:])


def _scan(args: Sequence, multipliers: _Multipliers, params: dict) -> list[Any]:
    """Traces a `scan` again, with the matmuls in its body redirected."""
    if "ft_in" in params:  # since jax 0.11
        fixed, carried, _ = (len(list(part)) for part in params["ft_in"].update(args).unpack())
    else:
        fixed, carried = params["num_consts"], params["num_carry"]
    end = fixed + carried
    # The carry is not followed, since after the first iteration it is no longer the Param.
    followed = [[] if fixed <= i < end else own for i, own in enumerate(multipliers)]
    body = _traced_again(params["jaxpr"], args, followed)

    def turn(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        out = body(*args[:fixed], *carry, *slices)
        return out[:carried], out[carried:]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, stacked = lax.scan(turn, list(args[fixed:end]), list(args[end:]), **options)
    return [*carry, *stacked]


_RULES: dict[str, Callable[[Sequence, _Multipliers, dict], Any]] = {
    "dot_general": _dot_general,
    "ragged_dot_general": _ragged_dot,
    "remat2": _checkpoint,
    "cond": _cond,
    "scan": _scan,
}
