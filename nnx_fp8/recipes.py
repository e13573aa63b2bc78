"""Recipes: plain data that says how each operand of a matmul is scaled and rounded.

A recipe's one job is to build a `Table`, which holds the two `Cast`s of each of a layer's three
products. Layers hand that table to `ops/matmul.py`. Nothing here imports JAX, because the commands
build their flags from the recipes' fields, and show the fields' docstrings as help.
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
    """How one operand of one product is scaled and rounded to FP8 or FP4.

    Return one from `Recipe.cast` to write a recipe of your own. Every device follows every field. A
    combination that breaks one of the fields' rules is refused when a layer is given the recipe.

    Examples:
        E4M3 values, rounded at random, with one scale for each 64 along the contracted axis:

        >>> cast = fp8.Cast("e4m3", block=(1, 64), stochastic=True)
        >>> cast.blocked, cast.per_tensor
        (True, False)
    """

    format: FormatName
    """The values' format: `"e4m3"` or `"e5m2"`, with or without `"fnuz"`, or the four-bit `"e2m1"`,
    which needs scale blocks."""
    block: tuple[int, int] = (WHOLE_AXIS, WHOLE_AXIS)
    """The values that share a scale: how many across the contracted axis, and how many along it.
    `(-1, -1)` is the whole tensor, and `(1, -1)` each vector that the product sums over. Sizes such
    as `(1, 32)` and `(128, 128)` give scale blocks."""
    scale_format: ScaleFormat = "float32"
    """The scales' format: `"float32"`, or with scale blocks `"e8m0"` or `"e4m3"`. E8M0 needs a
    `rounding` other than `"exact"`. E4M3 is NVFP4's: it adds a float32 scale for the whole tensor,
    needs `"e2m1"` values, and takes no `rounding` or `margin`."""
    rounding: Rounding = "exact"
    """How a scale follows from the amax. `"exact"` is `amax / format maximum`. `"up"` rounds that
    up to a power of two. `"floor"` is the OCP rule for a power of two, which can clip."""
    history_len: int = 0
    """For how many steps the amax is remembered, as in delayed scaling. With 0, the scale always
    comes from the tensor itself. A history needs one scale for the tensor, and no `hadamard`."""
    margin: int = 0
    """The scale leaves room for values of `2**margin` times the amax. From 0 to 16."""
    stochastic: bool = False
    """Whether values round up or down at random, so that they are right on average. After `eval()`,
    the forward product rounds to nearest."""
    hadamard: bool = False
    """Whether each run of 16 along the contracted axis is first rotated by a Hadamard matrix, which
    spreads outliers. Both operands of a product must agree on it."""
    outer_by_row: bool = False
    """Whether each row, and not the tensor, has the float32 scale above its E4M3 ones. Layers set
    it in evaluation. A recipe must not."""

    @property
    def per_tensor(self) -> bool:
        """Whether the whole tensor shares one scale."""
        return self.block == (WHOLE_AXIS, WHOLE_AXIS)

    @property
    def blocked(self) -> bool:
        """Whether scales change along the contracted axis, and so cannot be applied after a sum."""
        return self.block[1] != WHOLE_AXIS

    @property
    def is_plain(self) -> bool:
        """Whether values are only scaled and rounded to nearest: not rotated, nor at random."""
        return not (self.stochastic or self.hadamard)

    def fault(self) -> str | None:
        """Returns the first rule that this cast's fields break, as text, or None if it is valid."""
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
        """Rebuilds a cast from its `_asdict()`, after that was stored as JSON and read back."""
        return cls(**_with_tuples(fields))

    def by_row(self) -> "Cast":
        """Returns this cast with scales for each row, and with no history or margin.

        A row runs along the contracted axis. Layers cast their input so in evaluation, where
        no row may affect another's output.
        """
        two_levels = self.scale_format == "e4m3"
        return self._replace(
            block=(1, self.block[1]), history_len=0, margin=0, outer_by_row=two_levels
        )


class Product(NamedTuple):
    """The casts of one product's two operands. With None, it runs in the compute dtype."""

    lhs: Cast | None = None
    rhs: Cast | None = None
    fast: bool = False
    """Whether the product may accumulate at reduced precision, which is faster on a GPU."""


class Table(NamedTuple):
    """A recipe spelled out: the casts of each of the three products of a linear layer.

    `forward` is y = x w, `input_grad` is dx = dy w^T, and `kernel_grad` is dw = x^T dy.
    """

    forward: Product = Product()
    input_grad: Product = Product()
    kernel_grad: Product = Product()

    def casts(self, role: Role) -> tuple[Cast | None, Cast | None]:
        """Returns an operand's two casts, one for each product that it takes part in.

        The first is for the product that sums along the matrix's rows (axis -1), and the second
        for the one that sums along its columns (axis -2). None means that product is not in FP8.
        """
        return {
            "input": (self.forward.lhs, self.kernel_grad.lhs),
            "kernel": (self.input_grad.rhs, self.forward.rhs),
            "grad": (self.input_grad.lhs, self.kernel_grad.rhs),
        }[role]

    @property
    def is_stochastic(self) -> bool:
        """Whether any cast rounds at random, so that the layer needs a seed."""
        return any(cast and cast.stochastic for role in ROLES for cast in self.casts(role))

    def history_len(self, role: Role) -> int:
        """Returns the length of this operand's amax history, or 0 if it needs none."""
        return max((cast.history_len for cast in self.casts(role) if cast), default=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """The base class of all recipes. A recipe is the rule for a layer's casts.

    Choose one of the subclasses, or write one that overrides `cast`. All recipes have the fields
    below, which are passed by keyword. Wherever a recipe is taken, a built-in one's name, such as
    `"delayed"`, stands for it with its defaults.

    The two formats may be `"e4m3"` or `"e5m2"`, with or without `"fnuz"`, or the matching dtype.
    The `fast_` fields have no effect on block-scaled or emulated products, in the Hopper GPU
    kernels, or on a TPU.

    To give your own recipe settings, make it a `@dataclasses.dataclass(frozen=True, kw_only=True)`
    whose fields hold numbers, strings, None or tuples of those. A checkpoint stores the recipe's
    name, fields and casts. It imports nothing, so define or import the class before you load it.

    Examples:
        A recipe with one scale for each 64 values, which rounds gradients at random:

        >>> class Block64(fp8.Recipe):
        ...     def cast(self, role):
        ...         return fp8.Cast("e4m3", block=(1, 64), stochastic=role == "grad")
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
    """Accumulate the product for the input's gradient at reduced precision."""
    fast_kernel_grad: bool = False
    """Accumulate the product for the kernel's gradient at reduced precision."""
    quantize_forward: bool = True
    """Run the forward product in FP8. Otherwise it stays in the dtype of the activations."""
    quantize_input_grad: bool = True
    """Run the product for the input's gradient in FP8."""
    quantize_kernel_grad: bool = True
    """Run the product for the kernel's gradient in FP8."""

    name: ClassVar[str]
    """The recipe's name in reports and checkpoints. By default, the name of its class."""
    plain_share: ClassVar[float] = 0
    """The share of a transformer's last blocks that the zoo leaves unquantized by default."""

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
        """Returns how one of a layer's three operands is cast. Override it in your own recipe.

        The base class gives the operand's format, and one scale for the tensor.

        Args:
            role: The operand: `"input"`, `"kernel"`, or `"grad"` for the output's gradient.

        Returns:
            The `Cast` for both products that the operand takes part in.

        Examples:
            >>> fp8.BlockScaling().cast("kernel").block
            (128, 128)
        """
        return Cast(self.grad_format if role == "grad" else self.forward_format)

    @property
    def has_four_bits(self) -> bool:
        """Whether any operand is cast to FP4 (E2M1)."""
        return any(self.cast(role).format == "e2m1" for role in ROLES)

    def table(self) -> Table:
        """Returns the casts of all three products, built from `cast` and the recipe's fields.

        Override it to cast one operand differently in its two products, as `NVFP4Scaling` does.

        Returns:
            A named tuple of `forward`, `input_grad` and `kernel_grad`. Each holds the casts `lhs`
                and `rhs`, which are None if the product is left out of FP8, and the flag `fast`.

        Examples:
            >>> table = fp8.CurrentScaling(quantize_kernel_grad=False).table()
            >>> table.input_grad.lhs.format, table.kernel_grad.lhs
            ('e5m2', None)
        """
        x, w, dy = map(self.cast, ROLES)
        return Table(
            Product(x, w, self.fast_forward) if self.quantize_forward else Product(),
            Product(dy, w, self.fast_input_grad) if self.quantize_input_grad else Product(),
            Product(x, dy, self.fast_kernel_grad) if self.quantize_kernel_grad else Product(),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class DelayedScaling(Recipe):
    """The recipe `"delayed"`: one scale per tensor, from the largest amax of recent steps.

    A layer keeps each operand's amaxes in an `Fp8Meta`, which `fp8.grad` updates. The largest is
    the record, and the scale is `record / format maximum * 2**margin`. By default a record is used
    only where it fits: the tensor's amax is at most `2**margin` times the record, and at least a
    sixteenth of it. Any other tensor is scaled from its own values, as in `CurrentScaling`.

    Only this built-in recipe can cast without waiting for the amax: see `one_pass` in
    `fp8.value_and_grad`. It is native on NVIDIA GPUs from Ada on. It also takes `Recipe`'s fields.

    Examples:
        >>> recipe = fp8.DelayedScaling(history_len=4)
        >>> layer = fp8.Fp8Linear(8, 8, recipe=recipe, rngs=nnx.Rngs(0))
        >>> layer.input_meta.amax_history.shape
        (4,)
    """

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
        """Returns the operand's cast: one scale for the tensor, with a history and the margin."""
        return super().cast(role)._replace(history_len=self.history_len, margin=self.margin)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CurrentScaling(Recipe):
    """The recipe `"current"`: one scale per tensor, from that tensor's own amax.

    It keeps no state, so it needs no `fp8.grad`, but each cast reads its tensor twice. It is native
    on NVIDIA GPUs from Ada on. It also takes `Recipe`'s fields.

    Examples:
        The scale brings the amax to 448, the largest E4M3 value:

        >>> fp8.quantize(jnp.array([1.0, 896.0]), fp8.CurrentScaling()).scale.item()
        2.0
    """

    grad_format: FormatName = "e5m2"
    """FP8 format of output gradients."""

    name = "current"


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowwiseScaling(Recipe):
    """The recipe `"rowwise"`: one scale for each vector along the contracted axis.

    In the forward product, that is one for each row of the input and each column of the kernel,
    so an outlier costs only its own vector precision. Scales are rounded up to a power of two. The
    recipe keeps no state, and is native on NVIDIA GPUs from Ada on. It takes `Recipe`'s fields.

    Examples:
        >>> x = jnp.array([[1.0, 448.0], [1.0, 1000.0]])
        >>> fp8.quantize(x, fp8.RowwiseScaling()).scale.tolist()
        [[1.0], [4.0]]
    """

    name = "rowwise"

    def cast(self, role: Role) -> Cast:
        """Returns the operand's cast: a power-of-two scale for each contracted vector."""
        return super().cast(role)._replace(block=(1, WHOLE_AXIS), rounding="up")


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockScaling(Recipe):
    """The recipe `"block"`: a float32 scale per 1x128 values, or per 128x128 of a kernel.

    The 1x128 scale blocks of inputs and gradients run along the contracted axis. Any shape works,
    and there is no state. The recipe is native only on Hopper with `fp8.hardware.use_kernels()`.
    On other accelerators it is emulated, which is slower than bfloat16. It takes `Recipe`'s fields.

    Examples:
        >>> fp8.quantize(jnp.ones((2, 256)), fp8.BlockScaling()).scale.shape
        (2, 2)
    """

    name = "block"
    block: ClassVar[int] = 128

    def cast(self, role: Role) -> Cast:
        """Returns the operand's cast: 128x128 scale blocks for the kernel, and else 1x128."""
        across = self.block if role == "kernel" else 1
        return super().cast(role)._replace(block=(across, self.block))


@dataclasses.dataclass(frozen=True, kw_only=True)
class MXFP8Scaling(Recipe):
    """The recipe `"mxfp8"`: a power-of-two (E8M0) scale per 32 values along the contracted axis.

    Any shape works, and there is no state. The recipe is native on Blackwell GPUs, but not inside a
    `shard_map` over several devices, nor on a mesh before jax 0.12.1. It also takes `Recipe`'s
    fields, except for the FNUZ formats.

    Examples:
        The OCP rule rounds the scale down, which here clips 500 to the largest E4M3 value:

        >>> q = fp8.quantize(jnp.full((2, 50), 500.0), fp8.MXFP8Scaling(scale_rounding="floor"))
        >>> q.scale.shape, q.dequantize().max().item()
        ((2, 2), 448.0)
    """

    scale_rounding: Literal["up", "floor"] = "up"
    """How scales round to a power of two: `up` never clips, and `floor`, the OCP rule, can."""

    name = "mxfp8"
    block: ClassVar[int] = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scale_rounding not in ("up", "floor"):
            raise UserError(f"scale_rounding must be 'up' or 'floor', not {self.scale_rounding!r}.")
        if "fnuz" in self.forward_format + self.grad_format:
            raise UserError("MXFP8 has no FNUZ elements. Use the format 'e4m3' or 'e5m2'.")

    def cast(self, role: Role) -> Cast:
        """Returns the operand's cast: 1x32 scale blocks, with E8M0 scales."""
        return Cast(super().cast(role).format, (1, self.block), "e8m0", self.scale_rounding)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NVFP4Scaling(Recipe):
    """The recipe `"nvfp4"`: four-bit values, with an E4M3 scale per 16 and a float32 one for all.

    The values are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with either sign (arXiv 2509.25149). Three
    measures help them train, and each has a field. Stochastic rounding needs no key: each layer has
    a seed that `fp8.grad` advances. Quantizing every layer is reported to diverge at scale, so
    leave the last transformer blocks out, with `exclude=` in `fp8.convert`.

    The recipe is native on Blackwell GPUs from jax 0.12.1, but not inside a `shard_map` over
    several devices. It also takes `Recipe`'s fields, but both formats must stay `"e2m1"`.

    Examples:
        >>> q = fp8.quantize(jnp.array([[6.0, 2.9, -0.6]]), fp8.NVFP4Scaling())
        >>> q.data.astype(jnp.float32).tolist()
        [[6.0, 3.0, -0.5]]
    """

    forward_format: FormatName = "e2m1"
    """Format of inputs and kernels: e2m1 in nvfp4, and an FP8 format in every other recipe."""
    grad_format: FormatName = "e2m1"
    """Format of output gradients: e2m1 in nvfp4, and an FP8 format in every other recipe."""
    square_blocks: bool = True
    """Scale kernels in 16x16 blocks, so that both passes see the same rounded kernel."""
    stochastic_rounding: bool = True
    """Round gradients up or down at random, so that they are right on average."""
    hadamard: bool = True
    """Spread outliers over runs of 16 tokens before the product for the kernel's gradient."""

    name = "nvfp4"
    plain_share = 0.15
    block: ClassVar[int] = 16

    def cast(self, role: Role) -> Cast:
        """Returns the operand's cast: E2M1 values in 1x16 or 16x16 blocks, with E4M3 scales."""
        across = self.block if role == "kernel" and self.square_blocks else 1
        stochastic = role == "grad" and self.stochastic_rounding
        return Cast("e2m1", (across, self.block), "e4m3", stochastic=stochastic)

    def table(self) -> Table:
        """Returns the three products' casts, with `hadamard` set for the kernel's gradient."""
        table = super().table()
        x, dy, fast = table.kernel_grad
        x, dy = (cast and cast._replace(hadamard=self.hadamard) for cast in (x, dy))
        return table._replace(kernel_grad=Product(x, dy, fast))


RECIPES: dict[str, type[Recipe]] = {recipe.name: recipe for recipe in Recipe.__subclasses__()}
"""The built-in recipes, by name."""
RecipeLike = Recipe | str | None


def resolve(recipe: RecipeLike) -> Recipe | None:
    """Returns the checked recipe object for a name or a recipe, and None for None or "none".

    Raises `UserError` for an unknown name, or for a recipe that the library cannot follow.
    """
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
    """Returns why the library cannot follow or store this recipe, or None if it can."""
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
    """Whether a value is None, a number, a string or a tuple of those, which JSON can hold."""
    if type(value) is tuple:
        return all(map(_is_plain_data, value))
    return value is None or isinstance(value, int | float | str)


class UnknownRecipe(UserError):
    """Raised for a stored recipe whose class has not been imported, or has changed since."""


def recipe_to_json(recipe: Recipe | None) -> dict[str, Any] | None:
    """Returns a recipe's name and fields as a JSON-able dict, or None for no recipe.

    A user's own recipe also stores its casts, so that loading notices a class that has changed.
    """
    if recipe is None:
        return None
    stored = {"name": recipe.name, **dataclasses.asdict(recipe)}
    if type(recipe) not in RECIPES.values():
        stored["table"] = [[c and c._asdict() for c in product[:2]] for product in recipe.table()]
    return stored


def recipe_from_json(stored: Mapping[str, Any] | None) -> Recipe | None:
    """Rebuilds the recipe that `recipe_to_json` stored.

    It imports nothing. If no matching class has been defined, it raises `UnknownRecipe`.
    """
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
    """Yields all subclasses of `cls`, the newest first, since a notebook may redefine one."""
    for subclass in reversed(cls.__subclasses__()):
        yield from _subclasses(subclass)
        yield subclass


def _with_tuples(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `fields` with each list turned back into the tuple that it was before JSON."""

    def restored(value: Any) -> Any:
        return tuple(map(restored, value)) if isinstance(value, list) else value

    return {name: restored(value) for name, value in fields.items()}


def _format_name(field: str, value: object) -> str:
    """Returns a format's name, such as "e4m3", from a name or a dtype like `jnp.float8_e4m3fn`.

    `field` names the recipe's field in the error for any other value.
    """
    name = str(getattr(value, "__name__", value)).lower().rpartition("_")[2].removesuffix("fn")
    if name not in get_args(FormatName):
        raise UserError(f"{field} must be one of {', '.join(get_args(FormatName))}, not {value!r}.")
    return name
