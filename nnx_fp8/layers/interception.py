"""Catching the matmuls that a method applies to its module's own Params.

JAX hands every operation to its current trace. Ours passes them all on to the one before it, and
meanwhile follows each Param's value through casts, slices and transposes. A matmul that reads such
a value goes to that Param's site instead. Nothing is patched, so other code is not affected.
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

# After one of these, the first operand's values are as they were, but for rounding.
_KEEPING = {
    "convert_element_type", "copy", "device_put", "name", "pvary", "reshard",
    "sharding_constraint", "stop_gradient", READ,
}  # fmt: skip

# After one of these, they are at least still the kernel's.
_REARRANGING = _KEEPING | {
    "broadcast_in_dim", "dynamic_slice", "reshape", "slice", "split", "squeeze", "transpose",
    "unstack",
}  # fmt: skip

# Part of jit's cache key. A cached call such as that of `jnp.matmul` would go past every trace.
_intercepting = jax.make_user_context(False)


class Multiplier(Protocol):
    """What takes over the matmuls of one Param. In both methods, `w` comes from that Param."""

    def takes(self, groups: int | None) -> bool:
        """Whether it is for a `ragged_dot` of this many groups, or with None for a dense matmul."""

    def dense(
        self, x: jax.Array, w: jax.Array, dimensions: Any, dtype: Any, out_sharding: Any
    ) -> jax.Array: ...

    def ragged(self, x: jax.Array, w: jax.Array, sizes: jax.Array, dtype: Any) -> jax.Array: ...

    def note_other_use(self) -> None:
        """Is told that the Param was rearranged, or read by something that is no matmul."""


Followed = Iterable[tuple[Any, Sequence[Multiplier]]]


@contextlib.contextmanager
def following(values: Followed) -> Iterator[None]:
    """In this context, each value's matmuls go to the first of its multipliers that takes them."""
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
    def __init__(self, parent: Any):
        super().__init__()
        self.parent_trace, self.requires_low = parent, parent.requires_low
        # NNX lets a method change state only in the trace that made it, and compares them by this.
        self._weakref = parent._weakref
        # By a value's id: the value, which keeps the id in use, and the id of its Param's value.
        self.origins: dict[int, tuple[Any, int]] = {}
        # For each method that is running, the multipliers by those second ids.
        self.calls: list[dict[int, list[Multiplier]]] = []

    def process_primitive(self, primitive: Any, args: Sequence, params: dict, /) -> Any:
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
        """Those of the innermost method come first."""
        if followed is None:
            return []
        return [m for call in reversed(self.calls) for m in call.get(followed[1], ())]

    # Everything else is the parent's, so a custom gradient or a `shard_map` is not looked into.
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
    """The operand of which the result is only a rearranged or rescaled copy."""
    if name in _REARRANGING:
        return followed[0] if name != "device_put" or len(args) == 1 else None
    if name in ("mul", "div") and jnp.ndim(args[1]) == 0:
        return followed[0]
    return followed[1] if name == "mul" and jnp.ndim(args[0]) == 0 else None


def _evaluate(jaxpr: Any, args: Sequence) -> list[Any]:
    return core.eval_jaxpr(getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ()), *args)


# A rule gets the operands, the multipliers of each, and the parameters. None leaves it to JAX.
_Multipliers = list[list[Multiplier]]


def _chosen(
    args: Sequence, multipliers: _Multipliers, side: int, groups: int | None = None
) -> Multiplier | None:
    """A product of two Params has no input, and so is left alone."""
    if multipliers[1 - side] or not all(jnp.issubdtype(a.dtype, jnp.floating) for a in args[:2]):
        return None
    return next((m for m in multipliers[side] if m.takes(groups)), None)


def _dot_general(args: Sequence, multipliers: _Multipliers, params: dict) -> jax.Array | None:
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dimensions = params["dimension_numbers"]
    dtype, sharding = params["preferred_element_type"], params["out_sharding"]
    if not lhs_summed:  # `jnp.einsum` writes an elementwise product this way.
        return None
    if multiplier := _chosen(args, multipliers, 1):
        return multiplier.dense(args[0], args[1], dimensions, dtype, sharding)
    multiplier = _chosen(args, multipliers, 0)
    if multiplier is None:
        return None

    # The kernel comes first. The product is taken the other way round, and its axes put back.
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
    """Only the form of `lax.ragged_dot`: rows in groups, and a matrix for each group."""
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
    """The body of a loop, a branch or a checkpoint, in which its operands are followed."""

    def body(*args: Any) -> list[Any]:
        for arg, operand, own in zip(args, operands, multipliers, strict=True):
            note_source(arg, source_of(operand) if own else None)
        with following((a, own) for a, own in zip(args, multipliers, strict=True) if own):
            return _evaluate(jaxpr, args)

    return body


def _checkpoint(args: Sequence, multipliers: _Multipliers, params: dict) -> list[Any]:
    body = _traced_again(params["jaxpr"], args, multipliers)
    return jax.checkpoint(body, prevent_cse=params["prevent_cse"], policy=params["policy"])(*args)


def _cond(args: Sequence, multipliers: _Multipliers, params: dict) -> list[Any] | None:
    if params.get("branches_platforms"):  # The compiler chooses this branch, and not the index.
        return None
    branches = [_traced_again(branch, args[1:], multipliers[1:]) for branch in params["branches"]]
    return lax.switch(args[0], branches, *args[1:])


def _scan(args: Sequence, multipliers: _Multipliers, params: dict) -> list[Any]:
    if "ft_in" in params:  # since jax 0.11
        fixed, carried, _ = (len(list(part)) for part in params["ft_in"].update(args).unpack())
    else:
        fixed, carried = params["num_consts"], params["num_carry"]
    end = fixed + carried
    # What a loop carries is no longer the Param after its first turn.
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
