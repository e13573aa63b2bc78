"""`Site`, the module in which one of a model's matmuls keeps its recipe, metas, mode and adapter.

Every FP8 layer, and every hook that `convert` installs, is a `Site`. On each call it turns that
state into an `ops.matmul.Matmul`, which does the casts and the products.
"""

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
    """The base class of every FP8 layer and hook: it holds the state of one matmul.

    With delayed scaling it has a meta, or amax history, for each operand. A subclass multiplies by
    calling `_dot` or `_grouped_dot`. Assigning to `recipe` calls `set_recipe`.
    """

    recipe: Recipe | None = None
    input_meta: Fp8Meta
    kernel_meta: Fp8Meta
    grad_meta: Fp8Meta
    rounding_seed: RoundingSeed | None = None
    fixed_scales: bool
    """Whether `fp8.freeze` has made calls outside training scale by the recorded amaxes."""
    adapter: Adapter | None = None
    """The LoRA adapter that `add_lora` put beside the kernel, if any."""
    kernel_grad: Literal["full", "narrow"] = "full"
    """The precision of the kernel's gradient. A "narrow" one is rounded to the compute dtype, as
    a plain layer's is. Converted layers and the zoo's layers ask for that."""
    has_bias = True
    """A hint for the back end. False says that no bias needs a sum of the output's gradient."""
    # Diagnostics and calibration set the next two attributes, on a copy of the model.
    observer: Callable[[Matmul], Matmul] | None = None
    """A function that is given each call's matmul, and returns the matmul to run in its place."""
    scope = ""
    """A prefix for the matmul's named scope, by which it can be found in a compiled program."""

    def __init__(self, recipe: RecipeLike = "delayed"):
        self.deterministic = False  # the attribute that Module.eval() and .train() set
        self.set_recipe(recipe, stack=())

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "recipe":  # A new recipe needs new metas.
            self.set_recipe(value)
        elif name == QWIX_MARK and self.recipe is not None:
            raise UserError(QWIX_REFUSAL)
        else:
            super().__setattr__(name, value)

    def set_recipe(self, recipe: RecipeLike, stack: tuple[int, ...] | None = None) -> None:
        """Changes the recipe. Assigning to `layer.recipe` does the same.

        A new recipe starts with empty histories, and undoes `fp8.freeze`. Setting the current
        recipe again changes nothing.

        Args:
            recipe: A recipe's name, a recipe object, or `None` for no FP8.
            stack: The leading axes that `nnx.vmap` gave the layer. By default, `stack_shape()`.

        Raises:
            UserError: If the recipe needs state, and the site cannot tell whether it is stacked.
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
        """Returns the leading axes that `nnx.vmap` added, or None if no state here shows them."""
        for role, meta in self.metas().items():
            return meta.shape[: -1 - len(self._scale_shape(role))]
        return None if self.rounding_seed is None else self.rounding_seed.shape

    def _scale_shape(self, role: Role) -> tuple[int, ...]:
        """Returns the shape of an operand's scales: `()`, unless each expert has its own."""
        return ()

    def _kernel_axes(self) -> tuple[str | None, ...]:
        """Returns the logical names of the kernel's axes, for sharding, or `()` if it has none."""
        return ()

    @untabulated
    def metas(self) -> dict[Role, Fp8Meta]:
        """Returns the amax histories by role: "input", "kernel" and "grad".

        A recipe without delayed scaling has none, and gives an empty dict.
        """
        return {
            role: getattr(self, f"{role}_meta") for role in ROLES if f"{role}_meta" in vars(self)
        }

    def set_view(self, deterministic: bool | None = None) -> None:
        """Sets the mode. `nnx.view` calls this method.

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
        """Computes `lax.dot_general(x, w)` in this site's recipe, and adds the adapter's output.

        Without a recipe it is a plain product in `compute_dtype`. `dtype` is the result's.
        """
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
        """Adds the adapter's output, if there is one, to `y`, the product of `x` and the kernel."""
        return y if self.adapter is None else self.adapter.add_to(y, x, _hashable(numbers))

    def _grouped_dot(
        self, x: jax.Array, w: Any, sizes: Any, dtypes: tuple, tile: int | None = None
    ) -> jax.Array:
        """Computes `lax.ragged_dot(x, w, sizes)` in this site's recipe, plus the adapter's output.

        `w` is `(groups, inputs, outputs)`, and `sizes` holds the group sizes or is a `Routes`.
        `dtypes` is a pair: the dtype to compute in, and the result's.
        """
        matmul, request = None, Request(x.dtype)
        if self.recipe is not None:
            x, w, matmul, request = self.prepare(x, w, GROUPED_AXES, *dtypes)
        with jax.named_scope(self.scope_name()):
            y = ragged.grouped_dot(x, w, sizes, matmul, request, tile or 0)
        return y if self.adapter is None else self.adapter.add_to_groups(y, x, sizes)

    def _as_stored(self, w: jax.Array, axes: KernelAxes) -> dots.Kernel:
        """Returns the compressed kernel that `w` was read from, or else `w` itself.

        The matmul then uses the stored FP8 values, and does not cast the real ones again.
        """
        source = source_of(w)
        if source is None or source.axes != axes:
            return w
        device = hardware.current(w)
        lhs, rhs, _ = self.table(device).forward
        if lhs and rhs and device.is_native(lhs, rhs) and not device.is_native(lhs, source.cast):
            warn_once(_STORED_OTHERWISE)
        # Pin this layer's kernel to row-major order. Otherwise XLA transposes a whole stack of
        # kernels for cuBLAS before the loop over layers, and so holds a second copy of it.
        return dataclasses.replace(source, data=row_major(source.data)) if device.fp8 else source

    @untabulated
    def scope_name(self) -> str:
        """Returns the `jax.named_scope` for this site's matmul, which says whether it is FP8."""
        return self.scope + ("fp8_matmul" if self.recipe else "matmul")

    @untabulated
    def table(self, device: hardware.Hardware) -> Table:
        """Returns the casts of the three products, for `device` and this site's mode.

        In `eval()` mode the forward product scales each input row by itself and never rounds at
        random, so that no row affects another row's output.
        """
        table = device.table(self.recipe) if self.recipe else Table()
        if not self.deterministic or table.forward.lhs is None:
            return table
        lhs, rhs = (cast and cast._replace(stochastic=False) for cast in table.forward[:2])
        return table._replace(forward=self._evaluated(table.forward._replace(lhs=lhs, rhs=rhs)))

    def _evaluated(self, forward: Product) -> Product:
        """Returns the forward product for `eval()` mode, with a scale for each input row.

        A scale that `fp8.freeze` has fixed depends on no row, so it stays.
        """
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
        """Returns `(x, w, matmul, request)`: all that the functions of `ops` need for one call.

        The matmul suits this site's mode and the device of `x`. A compressed `w` is replaced by its
        stored values. Pass `reads_x=False` if the matmul's input is only computed from `x`, so that
        it shares no record with the layers that read `x` itself.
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
        """Returns the records that this call may scale by, and a pair of optional warnings.

        The first warning is for a gradient with respect to the input, and the second for one with
        respect to the kernel. `straight` marks a call under `jax.jvp` or a higher derivative. It
        records no amax, so it uses no record that it would have to update.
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
        """Returns the records to scale by after `fp8.freeze`.

        The input always takes its record, and may be clipped. The kernel does not depend on the
        batch, so it takes its own amax wherever its record does not fit.
        """
        histories = {role: meta.get_value() for role, meta in self.metas().items()}
        return Records(
            Record(histories["input"], "fixed").detached() if "input" in histories else None,
            Record(histories["kernel"], "safe").detached() if "kernel" in histories else None,
        )


def _hashable(numbers: lax.DotDimensionNumbers) -> dots.Dimensions:
    """Converts `dot_general`'s dimension numbers to tuples of ints, so that they can be hashed."""
    summed, batch = ((tuple(map(int, lhs)), tuple(map(int, rhs))) for lhs, rhs in numbers)
    return summed, batch


def common_dtype(x: jax.Array, w: jax.Array) -> DTypeLike:
    """Returns the dtype that `x` and `w` promote to, even under strict dtype promotion."""
    with jax.numpy_dtype_promotion("standard"):  # `lax.dot_general` takes mixed dtypes too.
        return jnp.result_type(x, w)


def sites_in(node: Any) -> Iterator[tuple[str, Site]]:
    """Yields `(path, site)` for each site under `node` that has a recipe."""
    for path, site in nnx.iter_graph(node, graph=True):
        if isinstance(site, Site) and site.recipe is not None:
            yield path_name(path), site


def path_name(path: tuple) -> str:
    """Joins an NNX path as users write it, such as "blocks.0.mlp.up".

    A hook is named after its layer, and the site of a module's own Param after that Param.
    """
    if path and path[-1] in ("dot_general", "einsum_op", "conv_general_dilated"):
        path = path[:-1]
    return ".".join(str(key) for key in path if key != OWN_SITES)
