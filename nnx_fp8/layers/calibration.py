"""`calibrate`, which fills delayed scaling's histories from forward calls alone, for `freeze`.

In training, an amax leaves the computation as a cotangent. A sampler has no backward pass, and may
well loop in a way that allows none. So here each layer sends its amaxes to the host instead.
"""

import dataclasses
import threading
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnx_fp8 import processes
from nnx_fp8.errors import UserError
from nnx_fp8.layers.serving import evaluating, reset
from nnx_fp8.layers.site import sites_in
from nnx_fp8.ops.matmul import Matmul, Request
from nnx_fp8.scaling.meta import Fp8Meta
from nnx_fp8.scaling.transforms import max_over_vmap

_ROLES = ("input", "kernel")


def calibrate(model: nnx.Module, fn: Callable[[Any], object]) -> None:
    """Replaces the model's histories by the largest amaxes that its layers see in `fn(model)`.

    Use it before `fp8.freeze`, on weights that have no records of their own, such as an averaged
    copy or a pretrained model. It needs no gradient. The history of each input and kernel then
    holds one entry. Those of gradients, and of layers that were not called, are empty. Nothing else
    of the model changes, except that an earlier `freeze` is undone.

    Args:
        model: Any NNX model with layers in delayed scaling. It is changed in place.
        fn: A function that calls its argument on typical inputs, any number of times, in a `jit`,
            `scan` or `while_loop` too. It is given a copy of the model in `eval()` mode.

    Raises:
        UserError: If no layer has delayed scaling, `fn` reaches none, or an input or a kernel is
            not finite. The model is then unchanged.

    Examples:
        >>> layer = fp8.Fp8Linear(8, 8, rngs=nnx.Rngs(0))
        >>> batches = [size * jnp.ones((2, 8)) for size in (3, 5, 2)]
        >>> fp8.calibrate(layer, lambda layer: [layer(x) for x in batches])
        >>> float(layer.input_meta.amax_history.max())
        5.0
        >>> fp8.freeze(layer)
    """
    if isinstance(fn, nnx.Module) or not callable(fn):
        raise UserError("calibrate needs a function of the model, such as lambda model: model(x).")
    copy, amaxes = evaluating(model), _Amaxes()
    reset(copy)
    slots: dict[str, dict[str, np.ndarray]] = {}
    for path, site in list(sites_in(copy)):
        if metas := {role: meta for role, meta in site.metas().items() if role in _ROLES}:
            slots[path] = {role: amaxes.allot(meta.shape[:-1]) for role, meta in metas.items()}
            site.observer = nnx.data(_Observer(metas, slots[path], amaxes.note))
    if not slots:
        raise UserError(
            "No layer of this model has delayed scaling, so there are no scales to record. Call "
            "fp8.convert(model, 'delayed') first. Other recipes need no calibration."
        )
    fn(copy)
    jax.effects_barrier()
    largest = np.max(np.float32(processes.gather(amaxes.values.tolist())), axis=0)
    if not largest.any():
        raise UserError(
            "The function reached no FP8 layer of the model that it was given. It must call its "
            "argument, as lambda model: model(x) does."
        )
    for path, by_role in slots.items():
        if not all(np.isfinite(largest[at]).all() for at in by_role.values()):
            raise UserError(
                f"An input or the kernel of {path or 'the layer'} was not finite, so nothing was "
                "recorded. Look for bad data."
            )
    reset(model)
    for path, site in sites_in(model):
        for role, at in slots.get(path, {}).items():
            meta = getattr(site, f"{role}_meta")
            meta.set_value(meta.amax_history.at[..., 0].set(largest[at]))


class _Amaxes:
    """The largest amaxes seen so far, in one flat array on the host.

    Each input and each kernel has an index, or slot, in it. So has each layer of a stack.
    """

    def __init__(self) -> None:
        self.values = np.zeros(0, np.float32)
        self._lock = threading.Lock()  # Each device calls from a thread of its own.

    def allot(self, shape: tuple[int, ...]) -> np.ndarray:
        """Adds an array of new slots, and returns their indices, in this `shape`."""
        slots = len(self.values) + np.arange(np.prod(shape, dtype=int)).reshape(shape)
        self.values = np.pad(self.values, (0, slots.size))
        return slots

    def note(self, slots: Any, amaxes: Any) -> None:
        """Raises each slot to its new amax, if that is larger. Devices call this by a callback."""
        with self._lock, np.errstate(invalid="ignore"):
            np.maximum.at(self.values, np.asarray(slots, int), np.asarray(amaxes))


class _Observer(nnx.Module):
    """A site's observer during calibration: it makes each matmul report its amaxes.

    It holds the site's slot numbers in metas, so that a `scan` or `vmap` over a stack of layers
    slices them as it slices the site's own metas.
    """

    def __init__(
        self, metas: Mapping[Any, Fp8Meta], slots: Mapping[str, np.ndarray], note: Callable
    ) -> None:
        self.note = note
        self.slots = nnx.Dict(
            {role: meta.replace(np.float32(slots[role])[..., None]) for role, meta in metas.items()}
        )

    def __call__(self, matmul: Matmul) -> Matmul:
        fields = {field.name: getattr(matmul, field.name) for field in dataclasses.fields(Matmul)}
        slots = {role: meta.amax_history[..., 0] for role, meta in self.slots.items()}
        return _Reporting(**fields, slots=jax.lax.stop_gradient(slots), note=self.note)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class _Reporting(Matmul):
    """A matmul that first sends its operands' amaxes to the host."""

    slots: dict[str, jax.Array]
    note: Callable = dataclasses.field(metadata={"static": True})

    def __call__(self, x: Any, w: Any, request: Request) -> jax.Array:
        for role, slots in self.slots.items():
            values = jax.lax.stop_gradient(x if role == "input" else w).astype(jnp.float32)
            # A CPU's maximum may skip a NaN.
            sizes = jnp.where(jnp.isnan(values), jnp.inf, jnp.abs(values))
            amaxes = sizes.max(tuple(range(slots.ndim, sizes.ndim)), initial=0)
            jax.debug.callback(self.note, slots, max_over_vmap(amaxes, slots))
        return super().__call__(x, w, request)
