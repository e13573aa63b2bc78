"""Recipes: plain data that says how each operand of a matmul is scaled.

A recipe's one job is to build a `Table`, which the rest of the library works from. Nothing here
imports JAX, because the scripts build their flags from these fields.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, get_args

from nnx_fp8.errors import UserError

FormatName = Literal["e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz", "e2m1"]
Role = Literal["input", "kernel", "grad"]
Rounding = Literal["exact", "up", "floor"]
ScaleFormat = Literal["float32", "e8m0", "e4m3"]

ROLES: tuple[Role, ...] = get_args(Role)
WHOLE_AXIS = -1
_NVFP4 = "e2m1", "exact", 0  # the format, rounding and margin that go with E4M3 scales


class Cast(NamedTuple):
    """How one operand of one product is brought to FP8. A recipe's `cast` method returns one.

    Every device follows every field, or else the recipe is refused when a layer is given it.

    >>> Cast("e4m3", block=(1, 64), stochastic=True).blocked
    True
    """

    format: FormatName
    """Of the values. The four-bit "e2m1" needs blocks."""
    block: tuple[int, int] = (WHOLE_AXIS, WHOLE_AXIS)
    """The values that share a scale: how many across the contracted axis, and how many along it.
    (-1, -1) is the tensor, and (1, -1) each vector that the product sums over."""
    scale_format: ScaleFormat = "float32"
    """E4M3 has little range, so such scales lie under a float32 one for the tensor."""
    rounding: Rounding = "exact"
    """Whether a scale is amax / format max exactly, or a power of two near that."""
    history_len: int = 0
    """For how many steps a tensor's amax is remembered. With 0, it always comes from the tensor."""
    margin: int = 0
    """The scale leaves room for values 2^margin times the amax."""
    stochastic: bool = False
    """Whether values round up or down at random in training, so that they are right on average."""
    hadamard: bool = False
    """Whether each run of 16 along the contracted axis is rotated first. Both operands must be."""
    outer_by_row: bool = False
    """Set in evaluation: each row, and not the tensor, has a float32 scale above its E4M3 ones."""

    @property
    def per_tensor(self) -> bool:
        return self.block == (WHOLE_AXIS, WHOLE_AXIS)

    @property
    def blocked(self) -> bool:
        """Whether scales change along the contraction, so that they cannot be applied after it."""
        return self.block[1] != WHOLE_AXIS

    @property
    def is_plain(self) -> bool:
        """Whether the values are only scaled, and rounded to the nearest."""
        return not (self.stochastic or self.hadamard)

    def fault(self) -> str | None:
        """Why the library cannot do what this cast says, if it cannot."""
        for field, kind in (
            ("format", FormatName),
            ("scale_format", ScaleFormat),
            ("rounding", Rounding),
        ):
            if getattr(self, field) not in get_args(kind):
                return f"{field} must be one of {', '.join(get_args(kind))}"
        match self.block:
            case tuple((-1 | 1, -1)):
                pass
            case tuple((int(across), int(along))) if across > 0 and along > 1:
                pass
            case _:
                return "block must be (-1, -1), (1, -1), or a tuple of sizes from (1, 2) up"
        if not isinstance(self.history_len, int) or self.history_len < 0:
            return "history_len must be an integer from 0 up"
        if not (isinstance(self.margin, int | float) and 0 <= self.margin <= 16):
            return "margin must be from 0 to 16"
        if self.history_len and (self.hadamard or not self.per_tensor):
            return "a history needs one scale for the tensor, and no hadamard"
        if not self.blocked and (self.format == "e2m1" or self.scale_format != "float32"):
            return "e2m1 values, and scales other than float32, need blocks such as (1, 32)"
        if self.scale_format == "e8m0" and self.rounding == "exact":
            return "an e8m0 scale is a power of two, so it needs rounding='up' or 'floor'"
        if self.scale_format == "e4m3" and (self.format, self.rounding, self.margin) != _NVFP4:
            return "e4m3 scales are NVFP4's, for e2m1 values with no rounding= and no margin="
        return "outer_by_row is set by eval(), and not by a recipe" if self.outer_by_row else None

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Cast":
        """The inverse of `_asdict`, after a trip through JSON."""
        return cls(**_with_tuples(fields))

    def by_row(self) -> "Cast":
        """This cast with no scale that two rows share. A row runs along the contracted axis."""
        two_levels = self.scale_format == "e4m3"
        return self._replace(
            block=(1, self.block[1]), history_len=0, margin=0, outer_by_row=two_levels
        )


class Product(NamedTuple):
    """The casts of a product's two operands. Without them it runs in the compute dtype."""

    lhs: Cast | None = None
    rhs: Cast | None = None
    fast: bool = False
    """Whether it accumulates at reduced precision."""


class Table(NamedTuple):
    """The three products of y = x w: y itself, dx = dy w^T and dw = x^T dy."""

    forward: Product = Product()
    input_grad: Product = Product()
    kernel_grad: Product = Product()

    def casts(self, role: Role) -> tuple[Cast | None, Cast | None]:
        """A matrix's casts: for the product that sums along its rows, and along its columns."""
        return {
            "input": (self.forward.lhs, self.kernel_grad.lhs),
            "kernel": (self.input_grad.rhs, self.forward.rhs),
            "grad": (self.input_grad.lhs, self.kernel_grad.rhs),
        }[role]

    @property
    def is_stochastic(self) -> bool:
        return any(cast and cast.stochastic for role in ROLES for cast in self.casts(role))

    def history_len(self, role: Role) -> int:
        return max((cast.history_len for cast in self.casts(role) if cast), default=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """What all recipes share. Choose one of the subclasses, or write one that overrides `cast`.

    >>> class Block64(Recipe):
    ...     def cast(self, role):
    ...         return Cast("e4m3", block=(1, 64), stochastic=role == "grad")
    >>> Block64().table().input_grad.lhs.stochastic
    True
    """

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
    quantize_forward: bool = True
    """Run the forward product in FP8. Otherwise it stays in the dtype of the activations."""
    quantize_input_grad: bool = True
    """The same for the product that gives the input's gradient."""
    quantize_kernel_grad: bool = True
    """The same for the product that gives the kernel's gradient."""

    name: ClassVar[str]
    """What reports and checkpoints call it. By default, the name of its class."""
    plain_share: ClassVar[float] = 0
    """The share of a transformer's blocks, at its end, that is best left out of this recipe."""

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    def __post_init__(self) -> None:
        if type(self) is Recipe:
            raise UserError(f"Recipe is only a base class. Choose one of: {', '.join(RECIPES)}.")
        for field in ("forward_format", "grad_format"):
            object.__setattr__(self, field, _format_name(field, getattr(self, field)))
            if (getattr(self, field) == "e2m1") != isinstance(self, NVFP4Scaling):
                raise UserError(
                    f"{field} cannot be {getattr(self, field)} in the recipe {self.name}. nvfp4 "
                    "has only e2m1, and no other recipe has that."
                )

    def cast(self, role: Role) -> Cast:
        """How the "input", the "kernel" or the output's "grad" is cast.

        Each recipe adds its way of scaling to the format.
        """
        return Cast(self.grad_format if role == "grad" else self.forward_format)

    @property
    def has_four_bits(self) -> bool:
        return any(self.cast(role).format == "e2m1" for role in ROLES)

    def table(self) -> Table:
        """The casts of the three products. Override it to cast one operand in two ways."""
        x, w, dy = map(self.cast, ROLES)
        return Table(
            Product(x, w, self.fast_forward) if self.quantize_forward else Product(),
            Product(dy, w, self.fast_input_grad) if self.quantize_input_grad else Product(),
            Product(x, dy, self.fast_kernel_grad) if self.quantize_kernel_grad else Product(),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class DelayedScaling(Recipe):
    """One scale per tensor, from the largest amax of recent steps wherever that fits it."""

    grad_format: FormatName = "e5m2"
    """FP8 format of output gradients."""
    history_len: int = 16
    """How many steps an amax is remembered for."""
    margin: int = 0
    """Headroom: a tensor may grow to 2^margin times its recorded amax and still fit it."""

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

    def cast(self, role: Role) -> Cast:
        return super().cast(role)._replace(history_len=self.history_len, margin=self.margin)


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

    def cast(self, role: Role) -> Cast:
        return super().cast(role)._replace(block=(1, WHOLE_AXIS), rounding="up")


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockScaling(Recipe):
    """One float32 scale per 1x128 block of an input or gradient, and per 128x128 of a kernel."""

    name = "block"
    block: ClassVar[int] = 128

    def cast(self, role: Role) -> Cast:
        across = self.block if role == "kernel" else 1
        return super().cast(role)._replace(block=(across, self.block))


@dataclasses.dataclass(frozen=True, kw_only=True)
class MXFP8Scaling(Recipe):
    """One E8M0 scale per 32 values along the contracted axis."""

    scale_rounding: Literal["up", "floor"] = "up"
    """`up` never clips. `floor` is the OCP rule, which can clip a block's largest values."""

    name = "mxfp8"
    block: ClassVar[int] = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scale_rounding not in ("up", "floor"):
            raise UserError(f"scale_rounding must be 'up' or 'floor', not {self.scale_rounding!r}.")
        if "fnuz" in self.forward_format + self.grad_format:
            raise UserError("MXFP8 has no FNUZ elements. Use the format 'e4m3' or 'e5m2'.")

    def cast(self, role: Role) -> Cast:
        return Cast(super().cast(role).format, (1, self.block), "e8m0", self.scale_rounding)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NVFP4Scaling(Recipe):
    """Four-bit values, an E4M3 scale for each 16 of them, and a float32 scale for the tensor."""

    forward_format: FormatName = "e2m1"
    """FP8 format of inputs and kernels. A device that has only the FNUZ variant uses that."""
    grad_format: FormatName = "e2m1"
    """FP8 format of output gradients."""
    square_blocks: bool = True
    """Scale kernels in 16x16 blocks, so that the forward and backward passes see the same one."""
    stochastic_rounding: bool = True
    """Round gradients up or down at random, so that they are right on average."""
    hadamard: bool = True
    """Spread outliers over runs of 16 tokens before the product for the kernel's gradient."""

    name = "nvfp4"
    plain_share = 0.15
    block: ClassVar[int] = 16

    def cast(self, role: Role) -> Cast:
        across = self.block if role == "kernel" and self.square_blocks else 1
        stochastic = role == "grad" and self.stochastic_rounding
        return Cast("e2m1", (across, self.block), "e4m3", stochastic=stochastic)

    def table(self) -> Table:
        table = super().table()
        x, dy, fast = table.kernel_grad
        x, dy = (cast and cast._replace(hadamard=self.hadamard) for cast in (x, dy))
        return table._replace(kernel_grad=Product(x, dy, fast))


RECIPES: dict[str, type[Recipe]] = {recipe.name: recipe for recipe in Recipe.__subclasses__()}
"""The recipes above, by name."""
RecipeLike = Recipe | str | None


def resolve(recipe: RecipeLike) -> Recipe | None:
    """The recipe that a name stands for. None and "none" mean no FP8."""
    if isinstance(recipe, Recipe):
        if fault := _fault(recipe):
            raise UserError(f"The recipe {recipe.name} cannot be used: {fault}.")
        return recipe
    if recipe is None or recipe == "none":
        return None
    if isinstance(recipe, str) and recipe in RECIPES:
        return RECIPES[recipe]()
    raise UserError(
        f"Unknown recipe {recipe!r}. Choose one of {', '.join(RECIPES)} or none, "
        "or pass a recipe object such as DelayedScaling()."
    )


def _fault(recipe: Recipe) -> str | None:
    """Why the library cannot do what a recipe says, or could not store it."""
    fields = {field.name: getattr(recipe, field.name) for field in dataclasses.fields(recipe)}
    for name, value in vars(recipe).items():
        if name not in fields or not _is_plain_data(value):
            return (
                f"{name} must be a field of a frozen dataclass, and hold a number, a string, None "
                "or a tuple of those"
            )
    own = {role: recipe.cast(role) for role in ROLES}
    if not all(isinstance(cast, Cast) for cast in own.values()):
        return "cast() must return an fp8.Cast. To leave a product out, set its quantize_ field"
    table = recipe.table()
    for role, first in own.items():
        for cast in filter(None, (first, *table.casts(role))):
            if fault := cast.fault():
                return f"in the {role}'s {cast}, {fault}"
            recorded = cast.per_tensor and (first.history_len or table.history_len(role))
            if recorded and (cast.history_len, cast.margin) != (first.history_len, first.margin):
                return f"the {role} has one history, so its history_len and margin must be cast()'s"
    for name, (lhs, rhs, _) in table._asdict().items():
        if (lhs and lhs.hadamard) != (rhs and rhs.hadamard):
            return f"the {name} product must cast both operands or neither, and rotate them alike"
    return None


def _is_plain_data(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain_data, value))
    return value is None or isinstance(value, int | float | str)


class UnknownRecipe(UserError):
    """A stored recipe whose class has not been imported."""


def recipe_to_json(recipe: Recipe | None) -> dict[str, Any] | None:
    """A recipe's name and fields. A user's own also has its casts, by which it is known again."""
    if recipe is None:
        return None
    stored = {"name": recipe.name, **dataclasses.asdict(recipe)}
    if type(recipe) not in RECIPES.values():
        stored["table"] = [[c and c._asdict() for c in product[:2]] for product in recipe.table()]
    return stored


def recipe_from_json(stored: Mapping[str, Any] | None) -> Recipe | None:
    """The inverse of `recipe_to_json`. It imports nothing: the class must have been defined."""
    if stored is None:
        return None
    fields = _with_tuples({key: x for key, x in stored.items() if key not in ("name", "table")})
    name, table = stored["name"], stored.get("table")
    if table is None and name in RECIPES:
        return RECIPES[name](**fields)
    casts = table and [tuple(c and Cast.from_json(c) for c in pair) for pair in table]
    classes = [c for c in _subclasses(Recipe) if c.name == name and c not in RECIPES.values()]
    for cls in classes:
        if fields.keys() <= {field.name for field in dataclasses.fields(cls)}:
            recipe = cls(**fields)
            if casts in (None, [product[:2] for product in recipe.table()]):
                return recipe
    problem = (
        "the class of that name now has other fields or casts. Import it as it was"
        if classes
        else "no class of that name has been imported. Import the module that defines it"
    )
    raise UnknownRecipe(f"The stored recipe is {name!r}, but {problem}.")


def _subclasses(cls: type[Recipe]) -> Iterator[type[Recipe]]:
    """The newest first, since a notebook may define a class again."""
    for subclass in reversed(cls.__subclasses__()):
        yield from _subclasses(subclass)
        yield subclass


def _with_tuples(fields: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has turned each tuple into a list."""

    def restored(value: Any) -> Any:
        return tuple(map(restored, value)) if isinstance(value, list) else value

    return {name: restored(value) for name, value in fields.items()}


def _format_name(field: str, value: object) -> str:
    """Takes a dtype such as `jnp.float8_e4m3fn` as well as a name."""
    name = str(getattr(value, "__name__", value)).lower().rpartition("_")[2].removesuffix("fn")
    if name not in get_args(FormatName):
        raise UserError(f"{field} must be one of {', '.join(get_args(FormatName))}, not {value!r}.")
    return name
