"""What each device runs natively, and which device the code being traced is meant for."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator

import jax

from nnx_fp8.errors import UserError
from nnx_fp8.numerics.formats import FORMATS, Format
from nnx_fp8.recipes import (
    RECIPES,
    Cast,
    FormatName,
    Product,
    Recipe,
    RecipeLike,
    Role,
    Table,
    resolve,
)
from nnx_fp8.sharding import traced_mesh

_FNUZ: dict[FormatName, FormatName] = {"e4m3": "e4m3fnuz", "e5m2": "e5m2fnuz"}
_KERNEL_BLOCKS = {(1, 128), (128, 128)}
_KERNELS_NEED_JAX = (0, 11, 2)
_BEFORE_JAX_0_12 = jax.__version_info__ < (0, 12)


@dataclasses.dataclass(frozen=True)
class Hardware:
    name: str
    platform: str
    products: tuple[str, ...] = ()  # as they appear in a device's `device_kind`
    fp8: bool = False  # multiplies FP8 operands
    mx: bool = False  # applies E8M0 block scales inside the multiplication
    fp4: bool = False  # the same for E4M3 scales on 16 four-bit values
    fnuz: bool = False  # has the FNUZ formats instead of the OCP ones
    attached: bool = False  # False while compiling for a device that is not here
    kernels: bool = False  # runs our own kernels: see `use_kernels`
    meshed: bool = False  # the traced code runs on several devices
    manual: bool = False  # and does so inside a `shard_map`

    def adapt(self, cast: Cast) -> Cast:
        """The cast, in the variant of its format that this device multiplies."""
        if self.fnuz and cast.scale_format != "e8m0":
            return cast._replace(format=_FNUZ.get(cast.format, cast.format))
        return cast

    def format(self, recipe: Recipe, role: Role) -> Format:
        return FORMATS[self.adapt(recipe.cast(role)).format]

    def table(self, recipe: Recipe) -> Table:
        """The recipe's table, in this device's formats."""
        return _table(self, recipe)

    def multiplies(self, lhs: Cast, rhs: Cast) -> bool:
        """Whether XLA has FP8 instructions here for a product of operands that were cast so."""
        if any(cast.format.endswith("fnuz") != self.fnuz for cast in (lhs, rhs)):
            return False
        if "e2m1" in (lhs.format, rhs.format):
            nvfp4 = (c.scale_format == "e4m3" and c.block[1] == 16 for c in (lhs, rhs))
            return self.fp4 and all(nvfp4) and not self._obstacle(lhs)
        if lhs.blocked or rhs.blocked:
            microscaled = (c.scale_format == "e8m0" and c.block == (1, 32) for c in (lhs, rhs))
            return self.mx and all(microscaled) and not self._obstacle(lhs)
        # The GPU vendors' matmul libraries have no E5M2 x E5M2 product.
        both_e5m2 = all(cast.format.startswith("e5m2") for cast in (lhs, rhs))
        return self.fp8 and (self.platform == "tpu" or not both_e5m2)

    def _obstacle(self, cast: Cast) -> str:
        """Why XLA cannot use the device's block-scaled instructions here, or else nothing."""
        if not (self.fp4 if cast.format == "e2m1" else self.mx and cast.scale_format == "e8m0"):
            return ""
        if self.manual:  # The compiler would crash.
            return "XLA has no block-scaled matmul inside shard_map. Shard with jax.jit instead."
        if _BEFORE_JAX_0_12 and (self.meshed or cast.format == "e2m1"):
            what = "FP4" if cast.format == "e2m1" else "MXFP8 on a mesh"
            return f"Native {what} needs jax 0.12.1 or later, and so Python 3.12."
        return ""

    def runs_natively(self, recipe: Recipe) -> bool:
        pairs = [(lhs, rhs) for lhs, rhs, _ in self.table(recipe) if lhs and rhs]
        return all(self.is_native(*pair) for pair in pairs)

    def is_native(self, lhs: Cast, rhs: Cast) -> bool:
        return self.multiplies(lhs, rhs) or self.kernels_multiply(lhs, rhs)

    def kernels_multiply(self, *casts: Cast) -> bool:
        """Whether our own kernels are on, and have these block-scaled casts."""
        served = (c.block in _KERNEL_BLOCKS and c.format in _FNUZ for c in casts)
        return self.kernels and all(served) and all(c.scale_format == "float32" for c in casts)

    def describe(self, recipe: Recipe) -> str:
        bits = "FP4" if recipe.has_four_bits else "FP8"
        if not any(product.lhs for product in recipe.table()):
            return f"No FP8: this {recipe.name} recipe quantizes none of its three products."
        if self.runs_natively(recipe):
            own = ", with nnx-fp8's kernels" if self.kernels else ""
            return f"{bits} ({recipe.name}): native {bits} matmuls on {self.name}{own}."
        if self.platform == "cpu":
            return (
                f"{bits} ({recipe.name}): emulated on the CPU, with the same {bits} values "
                "multiplied in float32. This is no faster than float32."
            )
        native = [name for name, default in RECIPES.items() if self.runs_natively(default())]
        advice = f"Native there, in their default formats: {', '.join(native)}."
        reason = self._obstacle(recipe.cast("input"))
        return (
            f"{bits} ({recipe.name}): only emulated on {self.name}, with {bits} values multiplied "
            f"in bfloat16, which is slower than plain bfloat16. "
            + (reason and f"{reason} ")
            + (advice if native else "No recipe is native there.")
        )


# The AMD and TPU rows follow the vendors' documents. Nothing has been compiled for them.
HARDWARE = {
    row.name: row
    for row in (
        Hardware("cpu", "cpu"),
        Hardware("sm_70", "cuda", ("v100",)),
        Hardware("sm_80", "cuda", ("a100",)),
        Hardware("sm_89", "cuda", ("l40s", "l4", "rtx4090", "4090"), fp8=True),
        Hardware("sm_90", "cuda", ("h100", "h200"), fp8=True),
        Hardware("sm_100", "cuda", ("b200", "b300"), fp8=True, mx=True, fp4=True),
        Hardware("sm_120", "cuda", ("rtx5090", "5090"), fp8=True, mx=True, fp4=True),
        Hardware("gfx90a", "rocm", ("mi250",)),
        Hardware("gfx942", "rocm", ("mi300x", "mi325x"), fp8=True, fnuz=True),
        Hardware("gfx950", "rocm", ("mi350x", "mi355x"), fp8=True, mx=True),
        Hardware("tpu7", "tpu", ("tpu7x", "v7"), fp8=True),
        Hardware("tpu", "tpu"),
    )
}

# Part of jit's cache key, so that a trace for one device is never reused for another.
_target = jax.make_user_context(None)
_kernels = jax.make_user_context(False)


@contextlib.contextmanager
def target(name: str) -> Iterator[None]:
    """Traces for a device that need not be here, such as "h100" or "gfx942"."""
    with _target(lookup(name)):
        yield


def use_kernels(enabled: bool = True) -> contextlib.AbstractContextManager:
    """Turns the Hopper kernels on or off, in all threads. Other devices ignore the setting.

    It takes effect at once. In a `with` statement, the previous setting returns at the end.
    A jitted function is traced again when the setting changes.

    >>> with use_kernels(), target("h100"):
    ...     print(describe("block"))
    FP8 (block): native FP8 matmuls on sm_90, with nnx-fp8's kernels.
    """
    if enabled and jax.__version_info__ < _KERNELS_NEED_JAX:
        raise UserError(
            f"The Hopper kernels need jax {'.'.join(map(str, _KERNELS_NEED_JAX))} or later, and "
            f"this is jax {jax.__version__}. Upgrade it, or leave the kernels off."
        )
    undo = contextlib.ExitStack()
    undo.callback(_kernels.set_global, _kernels.value)
    _kernels.set_global(bool(enabled))
    return undo


def lookup(name: str) -> Hardware:
    row = _find(name)
    if row is None:
        names = [n for row in HARDWARE.values() for n in (row.name, *row.products)]
        raise UserError(f"Unknown target {name!r}. Choose one of: {', '.join(names)}.")
    return row


def current(operand: jax.Array | None = None) -> Hardware:
    """The `target` if one is set, else the device of the operand's mesh, else the default one."""
    mesh = traced_mesh(operand)
    row = _traced_for(mesh)
    if row.mx and mesh.size > 1:  # Only block-scaled matmuls depend on the mesh.
        row = dataclasses.replace(row, meshed=True, manual=bool(mesh.manual_axes))
    # No other architecture has wgmma, and a compile for one can abort the process.
    return dataclasses.replace(row, kernels=True) if _kernels.value and row.name == "sm_90" else row


def _traced_for(mesh: jax.sharding.AbstractMesh) -> Hardware:
    if _target.value is not None:
        return _target.value
    device = jax.config.jax_default_device
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    kind = getattr(mesh.abstract_device, "device_kind", device.device_kind)
    return (kind != device.device_kind and _find(kind)) or _identify(device)


def describe(recipe: RecipeLike) -> str:
    """One line on how this recipe runs on the current device."""
    resolved = resolve(recipe)
    return current().describe(resolved) if resolved else f"No FP8, on {current().name}."


@functools.cache  # Every eager call asks for it.
def _table(device: Hardware, recipe: Recipe) -> Table:
    products = (
        Product(lhs and device.adapt(lhs), rhs and device.adapt(rhs), fast)
        for lhs, rhs, fast in recipe.table()
    )
    return Table(*products)


def _find(name: str) -> Hardware | None:
    words = set(name.lower().replace("-", " ").split())
    return next((row for row in HARDWARE.values() if words & {row.name, *row.products}), None)


@functools.cache
def _identify(device: jax.Device) -> Hardware:
    capability = str(getattr(device, "compute_capability", ""))
    if device.platform == "tpu":
        row = _find(device.device_kind) or HARDWARE["tpu"]
    elif device.platform != "gpu":
        row = HARDWARE.get(device.platform, Hardware(device.platform, device.platform))
    elif capability.startswith("gfx"):
        name = capability.split(":")[0]
        row = HARDWARE.get(name, Hardware(name, "rocm"))
    else:
        major, minor = map(int, capability.split("."))
        reached = [sm for sm in (80, 89, 90, 100, 120) if 10 * major + minor >= sm]
        row = HARDWARE[f"sm_{max(reached, default=70)}"]
    return dataclasses.replace(row, attached=True)
