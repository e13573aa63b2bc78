"""What each device runs natively, and which device the code being traced is meant for.

Users reach `describe`, `target` and `use_kernels` as `fp8.hardware`. A layer calls `current()`
while it is traced, and chooses its formats and its back end by the `Hardware` that it gets.
"""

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
    """A kind of device and its FP8 abilities, with the facts of a trace that bear on those."""

    name: str
    platform: str
    products: tuple[str, ...] = ()  # as they appear in a device's `device_kind`
    fp8: bool = False  # multiplies FP8 operands
    mx: bool = False  # applies E8M0 block scales inside the multiplication
    fp4: bool = False  # multiplies NVFP4: four-bit values with an E4M3 scale for each 16
    fnuz: bool = False  # has the FNUZ formats instead of the OCP ones
    attached: bool = False  # False while compiling for a device that is not here
    kernels: bool = False  # runs our own GPU kernels: see `use_kernels`
    meshed: bool = False  # the traced code runs on several devices
    manual: bool = False  # the traced code is also inside a `shard_map`

    def adapt(self, cast: Cast) -> Cast:
        """Returns the cast in the variant of its format, OCP or FNUZ, that this device uses."""
        if self.fnuz and cast.scale_format != "e8m0":
            return cast._replace(format=_FNUZ.get(cast.format, cast.format))
        return cast

    def format(self, recipe: Recipe, role: Role) -> Format:
        """Returns the format that this device casts a recipe's operand to."""
        return FORMATS[self.adapt(recipe.cast(role)).format]

    def table(self, recipe: Recipe) -> Table:
        """Returns the recipe's table, in this device's formats."""
        return _table(self, recipe)

    def multiplies(self, lhs: Cast, rhs: Cast) -> bool:
        """Whether XLA can use FP8 or FP4 instructions here, for operands with these two casts."""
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
        """Returns why XLA cannot use block-scaled instructions that the device has, or else ""."""
        if not (self.fp4 if cast.format == "e2m1" else self.mx and cast.scale_format == "e8m0"):
            return ""
        if self.manual:  # The compiler would crash.
            return "XLA has no block-scaled matmul inside shard_map. Shard with jax.jit instead."
        if _BEFORE_JAX_0_12 and (self.meshed or cast.format == "e2m1"):
            what = "FP4" if cast.format == "e2m1" else "MXFP8 on a mesh"
            return f"Native {what} needs jax 0.12.1 or later, and so Python 3.12."
        return ""

    def runs_natively(self, recipe: Recipe) -> bool:
        """Whether every product that the recipe quantizes is native on this device."""
        pairs = [(lhs, rhs) for lhs, rhs, _ in self.table(recipe) if lhs and rhs]
        return all(self.is_native(*pair) for pair in pairs)

    def is_native(self, lhs: Cast, rhs: Cast) -> bool:
        """Whether XLA or our GPU kernels multiply operands with these casts natively here."""
        return self.multiplies(lhs, rhs) or self.kernels_multiply(lhs, rhs)

    def kernels_multiply(self, *casts: Cast) -> bool:
        """Whether our Hopper GPU kernels are on, and multiply operands with these scale blocks."""
        served = (c.block in _KERNEL_BLOCKS and c.format in _FNUZ for c in casts)
        return self.kernels and all(served) and all(c.scale_format == "float32" for c in casts)

    def describe(self, recipe: Recipe) -> str:
        """Returns a line that says whether the recipe is native or emulated on this device."""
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

# These settings are part of jit's cache key, so a trace for one device is never used for another.
_target = jax.make_user_context(None)
_kernels = jax.make_user_context(False)


@contextlib.contextmanager
def target(name: str) -> Iterator[None]:
    """Returns a context in which FP8 layers are traced for a named device, which may be absent.

    A layer chooses its formats and its matmuls while it is traced. So call `jax.export` in this
    context, to export for a GPU from a machine without one. Without it, that is refused. A jitted
    function is traced again for each target.

    Args:
        name: A product, such as `"h100"`, `"b200"` or `"mi300x"`, or an architecture, such as
            `"sm_90"`, `"gfx942"`, `"tpu7"` or `"cpu"`.

    Raises:
        UserError: If the name is unknown. The message lists the known ones.

    Examples:
        >>> with fp8.hardware.target("b200"):
        ...     print(fp8.hardware.describe("mxfp8"))
        FP8 (mxfp8): native FP8 matmuls on sm_100.
    """
    with _target(lookup(name)):
        yield


def use_kernels(enabled: bool = True) -> contextlib.AbstractContextManager:
    """Turns nnx-fp8's own GPU kernels for the H100 and the H200 on or off, in all threads.

    They make the recipe `"block"` native, and run all experts of a layer in one launch. They have
    never run on a GPU and are not tuned, so they are off by default. Their first use on a GPU runs
    each once beside XLA, and raises an error if the two disagree. Other devices ignore the setting.

    The call takes effect at once, and a jitted function is traced again when the setting changes.

    Args:
        enabled: Whether to use the GPU kernels.

    Returns:
        A context manager, which you may ignore. At the end of a `with` statement, it restores the
            previous setting.

    Raises:
        UserError: If they are turned on with a jax before 0.11.2.

    Examples:
        >>> with fp8.hardware.use_kernels(), fp8.hardware.target("h100"):
        ...     print(fp8.hardware.describe("block"))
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
    """Returns the `Hardware` for a name such as "h100" or "sm_90", or raises `UserError`."""
    row = _find(name)
    if row is None:
        names = [n for row in HARDWARE.values() for n in (row.name, *row.products)]
        raise UserError(f"Unknown target {name!r}. Choose one of: {', '.join(names)}.")
    return row


def current(operand: jax.Array | None = None) -> Hardware:
    """Returns the `Hardware` that the code being traced is meant for.

    That is the `target` if one is set, else the device of the current mesh or the operand's, else
    JAX's default device.
    """
    mesh = traced_mesh(operand)
    row = _traced_for(mesh)
    if row.mx and mesh.size > 1:  # Only block-scaled matmuls depend on the mesh.
        row = dataclasses.replace(row, meshed=True, manual=bool(mesh.manual_axes))
    # Only sm_90 has the wgmma instruction. Compiling our GPU kernels for another can abort Python.
    return dataclasses.replace(row, kernels=True) if _kernels.value and row.name == "sm_90" else row


def _traced_for(mesh: jax.sharding.AbstractMesh) -> Hardware:
    """Returns the `Hardware` of the target if set, else of this mesh or the default device."""
    if _target.value is not None:
        return _target.value
    device = jax.config.jax_default_device
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    kind = getattr(mesh.abstract_device, "device_kind", device.device_kind)
    return (kind != device.device_kind and _find(kind)) or _identify(device)


def describe(recipe: RecipeLike) -> str:
    """Says whether a recipe's matmuls are native or only emulated on the current device.

    The device is the `target` if one is set, else that of the current mesh, else JAX's default. The
    answer comes from a table of devices. `fp8.verify` checks a compiled program instead.

    Args:
        recipe: A recipe, its name, or None for no FP8.

    Returns:
        One line of text. Where an accelerator emulates the recipe, it names the native ones.

    Examples:
        >>> with fp8.hardware.target("h100"):
        ...     print(fp8.hardware.describe("delayed"))
        FP8 (delayed): native FP8 matmuls on sm_90.
    """
    resolved = resolve(recipe)
    return current().describe(resolved) if resolved else f"No FP8, on {current().name}."


@functools.cache  # Cached, since every eager call of a layer asks for its table.
def _table(device: Hardware, recipe: Recipe) -> Table:
    """Returns the recipe's table with every cast adapted to the device's formats."""
    products = (
        Product(lhs and device.adapt(lhs), rhs and device.adapt(rhs), fast)
        for lhs, rhs, fast in recipe.table()
    )
    return Table(*products)


def _find(name: str) -> Hardware | None:
    """Returns the `Hardware` that some word names in a text such as "NVIDIA H100", or None."""
    words = set(name.lower().replace("-", " ").split())
    return next((row for row in HARDWARE.values() if words & {row.name, *row.products}), None)


@functools.cache
def _identify(device: jax.Device) -> Hardware:
    """Returns the `Hardware` of an attached JAX device, by its platform and its architecture."""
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
