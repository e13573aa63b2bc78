"""A site: one place in a model that multiplies in FP8, with its recipe, its metas and its mode."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from nnx_fp8 import backends
from nnx_fp8.backends.layouts import row_major
from nnx_fp8.errors import UserError, warn_once
from nnx_fp8.layers.adapter import Adapter
from nnx_fp8.layers.summaries import untabulated
from nnx_fp8.layers.weights import source_of
from nnx_fp8.numerics import hardware
from nnx_fp8.numerics.quantization import require_real
from nnx_fp8.numerics.stored import GROUPED_AXES, KernelAxes
from nnx_fp8.ops import dots, ragged
from nnx_fp8.ops.derivatives import StraightThrough, beyond_one_gradient
from nnx_fp8.ops.matmul import Matmul, Records, Request
from nnx_fp8.recipes import ROLES, Product, Recipe, RecipeLike, Role, Table, resolve
from nnx_fp8.scaling import max_dtype
from nnx_fp8.scaling.meta import Fp8Meta
from nnx_fp8.scaling.records import Record
from nnx_fp8.scaling.seeds import RoundingSeed
from nnx_fp8.scaling.shared_inputs import shared
from nnx_fp8.scaling.transforms import refuse_new_transforms, watched

_NOT_RECORDED = (
    "This gradient is accurate, but delayed scaling recorded no history, so it scaled each tensor "
    "from its own values. Use fp8.grad or fp8.value_and_grad, with the model as an argument, or "
    "recipe='current'."
)
_TRAINED_WHILE_FIXED = (
    "An FP8 layer with fixed scales is being trained, and nothing updates them, so inputs that "
    "outgrow them are clipped. Call fp8.freeze(model, False), or use fp8.grad in train() mode."
)
_STORED_OTHERWISE = (
    "A compressed kernel's scales do not suit its layer's recipe, so their product is emulated in "
    "bfloat16. Use the recipe 'block' for scales per block, and 'rowwise' for scales per channel."
)

# The attribute in which a module keeps the sites of its own Params.
OWN_SITES = "fp8_sites"
# The attribute that Qwix gives each module of a model that it wraps.
QWIX_MARK = "qwix_path"
QWIX_REFUSAL = (
    "Qwix's LoRA and quantization cannot be combined with nnx-fp8. Each takes over the model's "
    "matmuls, so Qwix's adapters would get no gradient. Use fp8.add_lora, or "
    "leave this model out of FP8, as by fp8.convert(model, None)."
)


class Site(nnx.Module):
    """The base of every FP8 layer and hook. With delayed scaling it has a meta for each operand."""

    recipe: Recipe | None = None
    input_meta: Fp8Meta
    kernel_meta: Fp8Meta
    grad_meta: Fp8Meta
    rounding_seed: RoundingSeed | None = None
    fixed_scales: bool
    """Whether `fp8.freeze` has made plain calls scale by the records."""
    adapter: Adapter | None = None
    """What `add_lora` put beside the kernel."""
    kernel_grad: Literal["full", "narrow"] = "full"
    """As in `Request`. Converted layers and the zoo's ask for a narrow one."""
    has_bias = True
    """False only tells a back end that the output's gradient is not summed for a bias."""
    # Diagnostics set these two on a copy of a model.
    observer: Callable[[Matmul], Matmul] | None = None
    """Is handed each call's matmul, and returns the one to run."""
    scope = ""
    """Goes into the name of the matmul, so that it can be found in a compiled program."""

    def __init__(self, recipe: RecipeLike = "delayed"):
        self.deterministic = False  # the attribute that Module.eval() and .train() set
        self.set_recipe(recipe, stack=())

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "recipe":  # The metas must follow.
            self.set_recipe(value)
        elif name == QWIX_MARK and self.recipe is not None:
            raise UserError(QWIX_REFUSAL)
        else:
            super().__setattr__(name, value)

    def set_recipe(self, recipe: RecipeLike, stack: tuple[int, ...] | None = None) -> None:
        """Changes the recipe, which empties the histories and unfixes the scales, if it is new.

        `stack` is the leading shape of a layer that `nnx.vmap` has stacked, if the caller knows it.
        """
        resolved = resolve(recipe)
        if "recipe" in vars(self) and resolved == self.recipe:
            return
        table = resolved.table() if resolved else Table()
        roles = [role for role in ROLES if table.history_len(role)]
        stack = self.stack_shape() if stack is None else stack
        if (roles or table.is_stochastic) and stack is None:
            raise UserError(
                "This hook cannot tell whether its layer is stacked, and so how many histories it "
                f"needs. Use fp8.convert(model, {recipe!r}, include=...) to change its recipe."
            )
        for role in self.metas():
            delattr(self, f"{role}_meta")
        for role in roles:
            assert resolved is not None and stack is not None
            meta = Fp8Meta.empty(resolved, role, stack + self._scale_shape(role))
            setattr(self, f"{role}_meta", nnx.data(meta))
        if self.rounding_seed is not None:
            del self.rounding_seed
        if table.is_stochastic:
            self.rounding_seed = nnx.data(RoundingSeed(jnp.zeros(stack, jnp.uint32)))
        super().__setattr__("recipe", resolved)
        self.fixed_scales = False

    def stack_shape(self) -> tuple[int, ...] | None:
        """The leading axes that `nnx.vmap` added. None if nothing here shows them."""
        for role, meta in self.metas().items():
            return meta.shape[: -1 - len(self._scale_shape(role))]
        return None if self.rounding_seed is None else self.rounding_seed.shape

    def _scale_shape(self, role: Role) -> tuple[int, ...]:
        return ()

    def _kernel_axes(self) -> tuple[str | None, ...]:
        return ()

    @untabulated
    def metas(self) -> dict[Role, Fp8Meta]:
        return {
            role: getattr(self, f"{role}_meta") for role in ROLES if f"{role}_meta" in vars(self)
        }

    def set_view(self, deterministic: bool | None = None) -> None:
        """For `nnx.view`.

        Args:
            deterministic: If True, as after `eval()`, each row of an input has scales of its own,
                and a gradient records no amax.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _dot(
        self,
        x: jax.Array,
        w: jax.Array,
        numbers: lax.DotDimensionNumbers,
        compute_dtype: DTypeLike,
        dtype: DTypeLike | None,
        out_sharding: Any,
        precision: lax.PrecisionLike = None,
    ) -> jax.Array:
        """`lax.dot_general` in this site's recipe, if it has one, with the adapter."""
        dimensions = _hashable(numbers)
        if self.recipe is None:
            lhs, rhs = x.astype(compute_dtype), w.astype(compute_dtype)
            y = lax.dot_general(lhs, rhs, dimensions, precision, dtype, out_sharding=out_sharding)
        else:
            call = self.prepare(x, w, KernelAxes.in_dot(w.ndim, dimensions), compute_dtype, dtype)
            with jax.named_scope(self.scope_name()):
                y = dots.dot_general(*call, dimensions, out_sharding)
        return self._adapted(y, x, dimensions)

    def _adapted(self, y: jax.Array, x: jax.Array, numbers: lax.DotDimensionNumbers) -> jax.Array:
        """Adds the adapter's part, if there is one, to the `dot_general` of `x` and the kernel."""
        return y if self.adapter is None else self.adapter.add_to(y, x, _hashable(numbers))

    def _grouped_dot(
        self, x: jax.Array, w: Any, sizes: Any, dtypes: tuple, tile: int | None = None
    ) -> jax.Array:
        """`lax.ragged_dot`, likewise. The `dtypes` are those to compute in and to return."""
        matmul, request = None, Request(x.dtype)
        if self.recipe is not None:
            x, w, matmul, request = self.prepare(x, w, GROUPED_AXES, *dtypes)
        with jax.named_scope(self.scope_name()):
            y = ragged.grouped_dot(x, w, sizes, matmul, request, tile or 0)
        return y if self.adapter is None else self.adapter.add_to_groups(y, x, sizes)

    def _as_stored(self, w: jax.Array, axes: KernelAxes) -> dots.Kernel:
        """The FP8 values that `w` was read from, if it was."""
        source = source_of(w)
        if source is None or source.axes != axes:
            return w
        device = hardware.current(w)
        lhs, rhs, _ = self.table(device).forward
        if lhs and rhs and device.is_native(lhs, rhs) and not device.is_native(lhs, source.cast):
            warn_once(_STORED_OTHERWISE)
        # Or XLA would transpose a whole stack of kernels for cuBLAS, before the loop over them.
        return dataclasses.replace(source, data=row_major(source.data)) if device.fp8 else source

    @untabulated
    def scope_name(self) -> str:
        return self.scope + ("fp8_matmul" if self.recipe else "matmul")

    @untabulated
    def table(self, device: hardware.Hardware) -> Table:
        """The casts of this mode. In evaluation, no row of an input bears on another's output."""
        table = device.table(self.recipe) if self.recipe else Table()
        if not self.deterministic or table.forward.lhs is None:
            return table
        lhs, rhs = (cast and cast._replace(stochastic=False) for cast in table.forward[:2])
        return table._replace(forward=self._evaluated(table.forward._replace(lhs=lhs, rhs=rhs)))

    def _evaluated(self, forward: Product) -> Product:
        """The forward product in evaluation. A fixed scale depends on no row, and stays."""
        assert forward.lhs is not None
        fixed = self.fixed_scales and forward.lhs.history_len
        return forward if fixed else forward._replace(lhs=forward.lhs.by_row())

    @untabulated
    def prepare(
        self,
        x: jax.Array,
        w: jax.Array,
        axes: KernelAxes,
        compute_dtype: DTypeLike,
        dtype: DTypeLike | None = None,
        reads_x: bool = True,
    ) -> tuple[jax.Array, Any, Matmul, Request]:
        """A call's operands, its matmul for this mode and the device of `x`, and its request.

        Without `reads_x`, the matmul's input will be made from `x`, and shares no record with it.
        """
        assert self.recipe is not None
        refuse_new_transforms()
        require_real(x, w)
        dtype = jnp.dtype(compute_dtype if dtype is None else dtype)
        if not jnp.issubdtype(dtype, jnp.floating):
            raise UserError(f"An FP8 matmul returns floats, not {dtype}. Cast its operands first.")
        device = hardware.current(x)
        if device.platform != "cpu" and not device.runs_natively(self.recipe):
            warn_once(device.describe(self.recipe))
        table, straight = self.table(device), self.observer is None and beyond_one_gradient()
        records, (x_warning, w_warning) = self._records(straight)
        if records.input is not None and reads_x:
            records = records._replace(input=shared(x, records.input, table.forward.lhs))
        seed = None if self.rounding_seed is None else self.rounding_seed[...]
        matmul = (StraightThrough if straight else Matmul)(
            table, backends.choose(device, self.has_bias), jnp.dtype(compute_dtype), records, seed
        )
        request = Request(dtype, "none" if self.adapter else self.kernel_grad, self._kernel_axes())
        if self.observer is not None:  # It measures a compressed kernel's real values.
            return x, w, self.observer(matmul), request
        return watched(x, x_warning), watched(self._as_stored(w, axes), w_warning), matmul, request

    def _records(self, straight: bool) -> tuple[Records, tuple[str | None, str | None]]:
        """The records that this call may scale by, and the warnings for a gradient by x and by w.

        A `straight` call records nothing, so it relies on no record that it would have to keep up.
        """
        histories = {role: meta.get_value() for role, meta in self.metas().items()}
        tracked = any(map(max_dtype.is_tracked, histories.values()))
        if tracked and not self.deterministic:
            records = {role: Record(h, max_dtype.rule_of(h)) for role, h in histories.items()}
            return Records() if straight else Records(**records), (None, None)
        if histories and self.fixed_scales:
            return self.fixed_records(), (None, None if tracked else _TRAINED_WHILE_FIXED)
        warning = _NOT_RECORDED if histories and not (self.deterministic or straight) else None
        return Records(), (warning, warning)

    @untabulated
    def fixed_records(self) -> Records:
        """The kernel does not depend on the batch, so there is no reason ever to clip it."""
        histories = {role: meta.get_value() for role, meta in self.metas().items()}
        return Records(
            Record(histories["input"], "fixed").detached() if "input" in histories else None,
            Record(histories["kernel"], "safe").detached() if "kernel" in histories else None,
        )


def _hashable(numbers: lax.DotDimensionNumbers) -> dots.Dimensions:
    summed, batch = ((tuple(map(int, lhs)), tuple(map(int, rhs))) for lhs, rhs in numbers)
    return summed, batch


def common_dtype(x: jax.Array, w: jax.Array) -> DTypeLike:
    with jax.numpy_dtype_promotion("standard"):  # `lax.dot_general` takes mixed dtypes too.
        return jnp.result_type(x, w)


def sites_in(node: Any) -> Iterator[tuple[str, Site]]:
    """Each site under `node` that has a recipe, with its path."""
    for path, site in nnx.iter_graph(node, graph=True):
        if isinstance(site, Site) and site.recipe is not None:
            yield path_name(path), site


def path_name(path: tuple) -> str:
    """A path as users write it: "blocks.0.mlp.up". A site goes by its layer's or its Param's."""
    if path and path[-1] in ("dot_general", "einsum_op", "conv_general_dilated"):
        path = path[:-1]
    return ".".join(str(key) for key in path if key != OWN_SITES)
