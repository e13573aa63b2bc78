"""`grad` and `value_and_grad`: NNX's gradients, which also keep the amax histories up to date.

The histories are differentiated beside the parameters. Each matmul returns its amaxes as their
cotangents (`ops/matmul.py`), and this module pushes those into the metas (`scaling/meta.py`). Users
call it in their own loops, and the trainer calls `gradient_by_rule`.
"""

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
    """Differentiates `f` as `nnx.value_and_grad` does, and records the amaxes of its FP8 layers.

    The gradients are those of the parameters alone. The amaxes go straight into the `Fp8Meta`s of
    the arguments, as BatchNorm's statistics do, so no optimizer can clip, decay or sum them. Each
    history gets one entry a call: the largest amax over all uses of its layer and all microbatches.
    The seeds of stochastic rounding advance too.

    Pass the model as an argument, in `train()` mode: one that `f` closes over, or that is in
    `eval()` mode, records nothing. Compile the step with `nnx.jit`, since plain `jax.jit` drops
    updates to a model that it does not return.

    Args:
        f: A function that returns a scalar loss, or `(loss, aux)` with `has_aux`. Leave it out to
            get a decorator.
        argnums: Which arguments to differentiate: a position, an `nnx.DiffState`, or a sequence of
            those. A position stands for a model's `nnx.Param`s.
        has_aux: Whether `f` also returns something that is not differentiated.
        microbatches: Into how many parts to split the batch. They run in one scan, so memory holds
            one part's activations, and the loss and the gradients are averaged. Array arguments
            must have one length on their first axis, which this number `n` divides, and row `i`
            goes to microbatch `i % n`. A single PRNG key is split. Scalars, models and
            differentiated arguments are passed whole. An aux array as long as a microbatch is put
            back in the batch's order, other floats are averaged, and integers are added.
        microbatch_weight: A function that takes a microbatch's data arguments, without models and
            differentiated ones, and returns its weight in the average. With the number of unmasked
            tokens, a masked mean equals the whole batch's. A microbatch of weight 0 is left out.
        one_pass: Lets delayed scaling cast each tensor by twice its record, without waiting for its
            amax. If a tensor does not fit, or has no record yet, the gradient is taken again in the
            default way, from the same state. A jitted program holds both gradients, so it takes
            longer to compile. `f` is traced, so it cannot branch on an array's values. If a delayed
            layer has no backward pass, or the state is in `jax.Ref`s, this option has no effect.
        assume_warm: Uses the classic rule of Flax and Transformer Engine: every tensor is scaled
            by its record, so no cast waits for an amax, and one that outgrows its record is
            clipped. An empty history then gives NaN, so check `fp8.is_warm` first. By default a
            record is used only where it fits.

    Returns:
        A function with the arguments of `f`. It returns `(loss, grads)`, or `((loss, aux), grads)`
            with `has_aux`. For a sequence of `argnums`, `grads` is a tuple.

    Raises:
        UserError: If both `one_pass` and `assume_warm` are set, or the batch does not divide into
            `microbatches`.

    Examples:
        >>> layer = fp8.Fp8Linear(8, 8, recipe="delayed", rngs=nnx.Rngs(0))
        >>> step = nnx.jit(fp8.value_and_grad(lambda layer, x: layer(x).sum()))
        >>> loss, grads = step(layer, jnp.full((4, 8), 3.0))
        >>> sorted(grads)
        ['bias', 'kernel']
        >>> layer.input_meta.amax_history[:2].tolist()
        [3.0, 0.0]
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
    """Returns a function that differentiates `f`, records the amaxes, and gives a `Result`.

    `rule` says how casts use their records: see `Record` in `scaling/records.py`. Under "checked",
    `redo` takes a missed gradient again at once. Without it, the caller must ask `records.missed`
    and discard a missed step. The other arguments are as for `value_and_grad`.
    """
    if not isinstance(microbatches, int) or microbatches < 1:
        raise UserError(f"microbatches must be an integer from 1 up, not {microbatches!r}.")
    single = isinstance(argnums, int | nnx.DiffState)
    wanted = [_diff_state(a) for a in (argnums if isinstance(argnums, Sequence) else [argnums])]

    def step(rule: Rule, share: jax.Array | None, args: tuple, kwargs: dict) -> Result:
        """Takes one gradient, of the batch or of a microbatch that is this `share` of it."""

        def observing(histories: list[jax.Array], kwargs: dict, *args: Any) -> Any:
            """Calls `f` with the metas tracked, so that the gradient by `histories` is amaxes."""
            with _holding(metas_in((args, kwargs)), _track(histories, rule)):
                out = f(*args, **kwargs)
            if has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
                raise UserError("With has_aux=True, the function must return (loss, aux).")
            loss, aux = out if has_aux else (out, None)
            # The weight is applied before the backward pass, so that a microbatch's gradients,
            # and with them its amaxes, are as large as they would be in the whole batch.
            return loss if share is None else loss * share.astype(loss.dtype), aux

        # The histories and `kwargs` come first in `observing`, so the user's argnums move by 2.
        # Graph mode is forced, since tree mode would differentiate every leaf, metas and keys too.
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
        """Takes the whole batch's gradient by this rule, without changing any history."""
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
        """Takes the gradient, and pushes the observed amaxes into the arguments' metas."""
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
    """Differentiates `f` as `nnx.grad` does, and records the amaxes of its FP8 layers.

    It is `value_and_grad` without the loss among its results.

    Args:
        f: A function that returns a scalar loss, or `(loss, aux)` with `has_aux`. Leave it out to
            get a decorator.
        has_aux: Whether `f` also returns something that is not differentiated.
        **options: `argnums`, `microbatches`, `microbatch_weight`, `one_pass` and `assume_warm`, as
            for `value_and_grad`.

    Returns:
        A function with the arguments of `f`. It returns `grads`, or `(grads, aux)` with `has_aux`.

    Examples:
        A layer that is used twice records the larger amax, and not the sum:

        >>> layer = fp8.Fp8Linear(8, 8, recipe="delayed", rngs=nnx.Rngs(0))
        >>> def loss(layer, x):
        ...     return layer(3 * x).sum() + layer(5 * x).sum()
        >>> nnx.jit(fp8.grad(loss))(layer, jnp.ones((4, 8)))["kernel"].shape
        (8, 8)
        >>> layer.input_meta.amax_history[:2].tolist()
        [5.0, 0.0]
    """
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
    """Converts each history to `MaxDtype`, so that its cotangent is the largest amax observed."""
    return [tracked(history, rule) for history in histories]


@jax.jit
def _push(histories: list[jax.Array], observed: list[jax.Array]) -> list[jax.Array]:
    """Returns each history with its observed amax added as the newest entry."""
    return jax.tree.map(push, histories, observed)


@contextlib.contextmanager
def _holding(metas: list[Fp8Meta], values: list[jax.Array]) -> Iterator[None]:
    """Gives the metas these `values` inside the context, and their own back afterwards.

    That way a history of `MaxDtype` never leaves the differentiated function.
    """
    before = [meta.get_value() for meta in metas]
    for meta, value in zip(metas, values, strict=True):
        meta.set_value(value)
    yield
    for meta, value in zip(metas, before, strict=True):
        meta.set_value(value)


@contextlib.contextmanager
def _explaining_sums() -> Iterator[None]:
    """Turns JAX's error at summing `MaxDtype` values into a `UserError` with the known causes."""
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
    """Returns an argnum as a `DiffState` that excludes metas. A bare position selects Params."""
    if isinstance(argnum, int):
        return nnx.DiffState(argnum, nnx.Param)
    return nnx.DiffState(argnum.argnum, nnx.All(argnum.filter, nnx.Not(Fp8Meta)))


def _positional(
    f: Callable, args: tuple, kwargs: dict, wanted: list[nnx.DiffState]
) -> tuple[tuple, dict]:
    """Returns a call's arguments with keywords made positional, and checks that each argnum exists.

    NNX lets `argnums` count arguments that were passed by name, so this does too.
    """
    if kwargs:
        bound = inspect.signature(f).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    for d in wanted:
        if not -len(args) <= d.argnum < len(args):
            raise UserError(f"argnums has {d.argnum}, but the call has {len(args)} arguments.")
    return args, kwargs
