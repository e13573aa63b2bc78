"""Recipes: plain data that says how each operand of a matmul is scaled.

Nothing here imports JAX, because the scripts build their flags from these fields.
"""

import dataclasses
from typing import ClassVar, Literal, get_args

from nnx_fp8.errors import UserError

FormatName = Literal["e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"]
Operand = Literal["input", "kernel", "grad"]
Rounding = Literal["exact", "up", "floor"]

WHOLE_AXIS = -1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """What all recipes share. Choose one of the subclasses."""

    forward_format: FormatName = "e4m3"
    """FP8 format of inputs and kernels. A device that has only the FNUZ variant uses that."""
    grad_format: FormatName = "e4m3"
    """FP8 format of output gradients."""
    fast_forward: bool = True
    """Accumulate the forward product at reduced precision, which is faster on a GPU."""
    fast_input_grad: bool = False
    """The same for the product that gives the input's gradient."""
    fast_kernel_grad: bool = False
    """The same for the product that gives the kernel's gradient."""

    name: ClassVar[str]
    # How many values along the contracted axis share a scale. None: the whole tensor does.
    block: ClassVar[int | None] = None
    square_kernel_blocks: ClassVar[bool] = False
    e8m0_scales: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if type(self) is Recipe:
            raise UserError(f"Recipe is only a base class. Choose one of: {', '.join(RECIPES)}.")
        for field in ("forward_format", "grad_format"):
            object.__setattr__(self, field, _format_name(field, getattr(self, field)))

    @property
    def rounding(self) -> Rounding:
        """Whether a scale is amax / format max exactly, or a power of two near that."""
        return "exact"

    @property
    def constant_along_contraction(self) -> bool:
        """Whether the scales can be applied after a plain FP8 matmul."""
        return self.block in (None, WHOLE_AXIS)

    def format_of(self, operand: Operand) -> FormatName:
        return self.grad_format if operand == "grad" else self.forward_format


@dataclasses.dataclass(frozen=True, kw_only=True)
class DelayedScaling(Recipe):
    """One scale per tensor, from the largest amax of recent steps, so no cast waits for an amax."""

    grad_format: FormatName = "e5m2"
    """FP8 format of output gradients."""
    history_len: int = 16
    """How many steps an amax is remembered for."""
    margin: int = 0
    """Headroom: a tensor may grow to 2^margin times its recorded amax before it is clipped."""

    name = "delayed"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.history_len, int) or self.history_len < 1:
            raise UserError(f"history_len must be an integer from 1 up, not {self.history_len!r}.")
        if not 0 <= self.margin <= 16:
            raise UserError(
                f"margin must be from 0 to 16, not {self.margin!r}: less would clip every "
                "tensor, and more would flush it to zero."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class CurrentScaling(Recipe):
    """One scale per tensor, from the tensor itself."""

    grad_format: FormatName = "e5m2"
    """FP8 format of output gradients."""

    name = "current"


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowwiseScaling(Recipe):
    """One power-of-two scale per vector along the contracted axis."""

    name = "rowwise"
    block = WHOLE_AXIS

    @property
    def rounding(self) -> Rounding:
        return "up"


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockScaling(Recipe):
    """One float32 scale per 1x128 block of an input or gradient, and per 128x128 of a kernel."""

    name = "block"
    block = 128
    square_kernel_blocks = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class MXFP8Scaling(Recipe):
    """One E8M0 scale per 32 values along the contracted axis."""

    scale_rounding: Literal["up", "floor"] = "up"
    """`up` never clips. `floor` is the OCP rule, which can clip a block's largest values."""

    name = "mxfp8"
    block = 32
    e8m0_scales = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scale_rounding not in ("up", "floor"):
            raise UserError(f"scale_rounding must be 'up' or 'floor', not {self.scale_rounding!r}.")
        if "fnuz" in self.forward_format + self.grad_format:
            raise UserError("MXFP8 has no FNUZ elements. Use the format 'e4m3' or 'e5m2'.")

    @property
    def rounding(self) -> Rounding:
        return self.scale_rounding


RECIPES: dict[str, type[Recipe]] = {
    recipe.name: recipe
    for recipe in (DelayedScaling, CurrentScaling, RowwiseScaling, BlockScaling, MXFP8Scaling)
}
RecipeLike = Recipe | str | None


def resolve(recipe: RecipeLike) -> Recipe | None:
    """The recipe that a name stands for. None and "none" mean no FP8."""
    if recipe is None or isinstance(recipe, Recipe):
        return recipe
    if recipe == "none":
        return None
    if isinstance(recipe, str) and recipe in RECIPES:
        return RECIPES[recipe]()
    raise UserError(
        f"Unknown recipe {recipe!r}. Choose one of {', '.join(RECIPES)} or none, "
        "or pass a recipe object such as DelayedScaling()."
    )


def _format_name(field: str, value: object) -> str:
    """Takes a dtype such as `jnp.float8_e4m3fn` as well as a name."""
    name = str(getattr(value, "__name__", value)).lower().removeprefix("float8_").removesuffix("fn")
    if name not in get_args(FormatName):
        raise UserError(f"{field} must be one of {', '.join(get_args(FormatName))}, not {value!r}.")
    return name
