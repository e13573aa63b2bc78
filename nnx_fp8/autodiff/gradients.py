"""`grad` and `value_and_grad`: NNX's own, which also keep the amax histories up to date."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from flax import nnx

from nnx_fp8.autodiff.microbatching import Result, accumulate
from nnx_fp8.autodiff.one_pass import in_one_pass
from nnx_fp8.errors import UserError
from nnx_fp8.scaling import seeds, shared_inputs
from nnx_fp8.scaling.max_dtype import MaxDtype, Rule
from nnx_fp8.scaling.meta import Fp8Meta, metas_in, push, tracked
from nnx_fp8.scaling.transforms import refuse_new_transforms

Argnums = int | nnx.DiffState | Sequence[int | nnx.DiffState]


def value_and_grad(
    f: Callable[..., Any] | None = None,
    *,
    argnums: Argnums = 0,
    has_aux: bool = False,
    microbatches: int = 1,
    microbatch_weight: Callable[..., Any] | None = None,
    one_pass: bool = False,
    assume_warm: bool = False,
) -> Callable[..., Any]:
    """As `nnx.value_and_grad`, and records the amaxes that each FP8 layer saw.

    The gradients are those of the parameters alone. The amaxes go straight into the metas of
    the arguments, as BatchNorm's statistics do, so no optimizer can clip, decay or sum them.

    Args:
        f: A function that returns a scalar loss, or `(loss, aux)` with `has_aux`.
        argnums: Which arguments to differentiate, by position or as `nnx.DiffState`.
        has_aux: Whether `f` also returns something that is not differentiated.
        microbatches: Splits the other array arguments on their first axis, and averages the
            results. Scalars are passed whole, and a single PRNG key is split. Aux arrays with
            one row per example are joined, other floats averaged and integers added.
        microbatch_weight: Takes a microbatch's data arguments and returns its weight, such as
            its number of unmasked tokens, so that a masked mean equals the whole batch's.
        one_pass: Lets delayed scaling cast each tensor without waiting for its amax. If one does
            not fit its record, the gradient is taken again in the default way, from the same
            state. `f` is traced, so it cannot branch on an array's values.
        assume_warm: Uses the classic rule of Flax and Transformer Engine: every tensor is scaled
            by its record, so no cast waits for an amax, and one that outgrows its record is
            clipped. An empty history then gives NaN. By default a record is used only if it fits.
    """
    if one_pass and assume_warm:
        raise UserError("one_pass redoes what assume_warm would clip. Pass only one of them.")

    def decorate(f: Callable[..., Any]) -> Callable[..., Any]:
        differentiate = gradient_by_rule(
            f,
            rule="checked" if one_pass else "classic" if assume_warm else "safe",
            redo=True,
            argnums=argnums,
            has_aux=has_aux,
            microbatches=microbatches,
            microbatch_weight=microbatch_weight,
        )

        @functools.wraps(f)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            loss, aux, grads, _ = differentiate(*args, **kwargs)
            return (loss, aux) if has_aux else loss, grads

        return wrapped

    return decorate if f is None else decorate(f)


def gradient_by_rule(
    f: Callable[..., Any],
    *,
    rule: Rule,
    redo: bool = False,
    argnums: Argnums = 0,
    has_aux: bool = False,
    microbatches: int = 1,
    microbatch_weight: Callable[..., Any] | None = None,
) -> Callable[..., Result]:
    """`value_and_grad`, with a rule of `scaling/records.py`. `redo` is as for `in_one_pass`."""
    if not isinstance(microbatches, int) or microbatches < 1:
        raise UserError(f"microbatches must be an integer from 1 up, not {microbatches!r}.")
    single = isinstance(argnums, int | nnx.DiffState)
    wanted = [_diff_state(a) for a in (argnums if isinstance(argnums, Sequence) else [argnums])]

    def step(rule: Rule, share: jax.Array | None, args: tuple, kwargs: dict) -> Result:
        def observing(histories: list[jax.Array], kwargs: dict, *args: Any) -> Any:
            with _holding(metas_in((args, kwargs)), _track(histories, rule)):
                out = f(*args, **kwargs)
            if has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
                raise UserError("With has_aux=True, the function must return (loss, aux).")
            loss, aux = out if has_aux else (out, None)
            # Weighted before the backward pass, which then sees the whole batch's gradients.
            return loss if share is None else loss * share.astype(loss.dtype), aux

        # Always in graph mode: tree mode would differentiate every leaf, metas and keys too.
        differentiate = nnx.value_and_grad(
            observing,
            argnums=(0, *(nnx.DiffState(d.argnum % len(args) + 2, d.filter) for d in wanted)),
            has_aux=True,
            graph=True,
            graph_updates=True,
        )
        shared_inputs.forget()
        seeds.advance((args, kwargs))
        histories = [meta.amax_history for meta in metas_in((args, kwargs))]
        (loss, aux), (observed, *grads) = differentiate(histories, kwargs, *args)
        return Result(loss, aux, grads[0] if single else tuple(grads), observed)

    def gradient(rule: Rule, args: tuple, kwargs: dict) -> Result:
        if microbatches == 1:
            return step(rule, None, args, kwargs)
        return accumulate(
            functools.partial(step, rule),
            args,
            kwargs,
            count=microbatches,
            differentiated={d.argnum % len(args) for d in wanted},
            weight=microbatch_weight,
        )

    def recording(*args: Any, **kwargs: Any) -> Result:
        refuse_new_transforms()
        args, kwargs = _positional(f, args, kwargs, wanted)
        with _explaining_sums():
            if rule == "checked" and metas_in((args, kwargs)):
                result = in_one_pass(gradient, args, kwargs, redo=redo)
            else:
                result = gradient(rule, args, kwargs)
        metas = metas_in((args, kwargs))
        histories = _push([meta.amax_history for meta in metas], result.observed)
        for meta, history in zip(metas, histories, strict=True):
            meta.set_value(history)
        return result

    return recording


def grad(
    f: Callable[..., Any] | None = None, *, has_aux: bool = False, **options: Any
) -> Callable[..., Any]:
    """As `value_and_grad`, whose options it takes, but returns `grads` or `(grads, aux)`."""
    if f is None:
        return functools.partial(grad, has_aux=has_aux, **options)
    both = value_and_grad(f, has_aux=has_aux, **options)

    @functools.wraps(f)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return wrapped


# Jitted, so that an eager step handles all metas in one dispatch.
@functools.partial(jax.jit, static_argnums=1)
def _track(histories: list[jax.Array], rule: Rule) -> list[jax.Array]:
    return [tracked(history, rule) for history in histories]


@jax.jit
def _push(histories: list[jax.Array], observed: list[jax.Array]) -> list[jax.Array]:
    return jax.tree.map(push, histories, observed)


@contextlib.contextmanager
def _holding(metas: list[Fp8Meta], values: list[jax.Array]) -> Iterator[None]:
    """Lends the metas other values, so that the max dtype never leaves the gradient."""
    before = [meta.get_value() for meta in metas]
    for meta, value in zip(metas, values, strict=True):
        meta.set_value(value)
    yield
    for meta, value in zip(metas, before, strict=True):
        meta.set_value(value)


@contextlib.contextmanager
def _explaining_sums() -> Iterator[None]:
    """The max dtype has no sum, so JAX fails where it would add amaxes. This says why."""
    try:
        yield
    except (TypeError, ValueError, NotImplementedError) as error:
        if MaxDtype.name not in str(error):
            raise
        raise UserError(
            "JAX tried to sum or to compute with FP8 amaxes, which merge only by max. Known "
            "causes: (1) vmap of a cond whose predicate is batched: run both branches and "
            "choose with jnp.where; (2) arithmetic on all of a model's state inside the loss: "
            "select nnx.Param first. Any recipe but 'delayed' avoids both."
        ) from error


def _diff_state(argnum: int | nnx.DiffState) -> nnx.DiffState:
    if isinstance(argnum, int):
        return nnx.DiffState(argnum, nnx.Param)
    return nnx.DiffState(argnum.argnum, nnx.All(argnum.filter, nnx.Not(Fp8Meta)))


def _positional(
    f: Callable, args: tuple, kwargs: dict, wanted: list[nnx.DiffState]
) -> tuple[tuple, dict]:
    """NNX lets `argnums` count arguments that were passed by name."""
    if kwargs:
        bound = inspect.signature(f).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    for d in wanted:
        if not -len(args) <= d.argnum < len(args):
            raise UserError(f"argnums has {d.argnum}, but the call has {len(args)} arguments.")
    return args, kwargs
