"""`Fp8GroupedLinear`, the linear layer of a mixture of experts.

It is a `Site` over `ops.ragged`, which pads each expert's rows to whole tiles. Users call it with
group sizes, and the zoo's experts call `routed`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.nnx.nn.dtypes import canonicalize_dtype
from flax.typing import Initializer
from jax.typing import ArrayLike, DTypeLike

from nnx_fp8.backends import tiles
from nnx_fp8.errors import UserError
from nnx_fp8.layers.site import Site
from nnx_fp8.layers.summaries import untabulated
from nnx_fp8.numerics import hardware
from nnx_fp8.numerics.formats import nan_unless
from nnx_fp8.ops.ragged import has_kernels
from nnx_fp8.ops.routing import Routes
from nnx_fp8.recipes import BlockScaling, RecipeLike, Role
from nnx_fp8.sharding import constrain

_LECUN_NORMAL = nnx.initializers.lecun_normal()


class Fp8GroupedLinear(Site):
    """An FP8 linear layer with a kernel for each expert, for rows that are sorted by expert.

    The first `group_sizes[0]` rows are multiplied by `kernel[0]`, the next `group_sizes[1]` by
    `kernel[1]`, and so on, as in `lax.ragged_dot`. The sizes may change from call to call without a
    recompile. The kernel is `(num_groups, in_features, out_features)`, and each expert's matrix has
    scales of its own.

    Each group is padded to whole tiles of rows, and each tile is multiplied by its expert's matrix.
    For a plain `ragged_dot`, XLA would multiply every row by every expert.

    Args:
        num_groups: The number of experts.
        in_features: The size of an input row.
        out_features: The size of an output row.
        recipe: A recipe's name, a recipe object, or `None` for no FP8.
        use_bias: Whether to add a bias, of shape `(num_groups, out_features)`.
        tile: The rows in a tile, a multiple of 128. A larger tile wastes more rows on padding, and
            runs fewer and larger matmuls. By default it follows the rows per expert.
        dtype: The dtype of the computation and the output. By default, that which the input and the
            kernel promote to.
        param_dtype: The dtype of the kernel and the bias.
        kernel_init: Initializes one expert's `(in_features, out_features)` matrix.
        bias_init: Initializes one expert's bias.
        rngs: The random streams for the initial values.

    Examples:
        >>> experts = fp8.Fp8GroupedLinear(3, 8, 16, rngs=nnx.Rngs(0))
        >>> experts.kernel.shape
        (3, 8, 16)
        >>> group_sizes = jnp.array([4, 0, 6])  # The second expert gets no row.
        >>> jax.jit(experts)(jnp.ones((10, 8)), group_sizes).shape
        (10, 16)
    """

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        *,
        recipe: RecipeLike = "delayed",
        use_bias: bool = True,
        tile: int | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = _LECUN_NORMAL,
        bias_init: Initializer = nnx.initializers.zeros,
        rngs: nnx.Rngs,
    ):
        if num_groups < 1:
            raise UserError(f"num_groups must be at least 1, not {num_groups}.")
        if tile is not None and (tile < 1 or tile % BlockScaling.block):
            raise UserError(f"tile must be a multiple of 128, the largest block, not {tile}.")

        def stacked(init: Initializer, *shape: int) -> nnx.Param:
            keys = jax.random.split(rngs.params(), num_groups)
            return nnx.Param(jax.vmap(lambda key: init(key, shape, param_dtype))(keys))

        self.kernel = stacked(kernel_init, in_features, out_features)
        self.bias = nnx.data(stacked(bias_init, out_features) if use_bias else None)
        self.num_groups, self.in_features, self.out_features = num_groups, in_features, out_features
        self.tile, self.dtype = tile, dtype
        super().__init__(recipe)

    def stack_shape(self) -> tuple[int, ...]:
        return self.kernel.shape[:-3]

    def _scale_shape(self, role: Role) -> tuple[int, ...]:
        return (self.num_groups,) if role == "kernel" else ()

    def __call__(self, inputs: jax.Array, group_sizes: ArrayLike) -> jax.Array:
        """Multiplies each group of rows by its expert's kernel, and adds that expert's bias.

        Args:
            inputs: An array of shape `(rows, in_features)`, sorted by expert.
            group_sizes: The number of rows for each expert, of shape `(num_groups,)`.

        Returns:
            An array of shape `(rows, out_features)`, with the rows in the same order.

        Raises:
            UserError: If a shape is wrong, or the sizes are not counts that add up to `rows`. Under
                jit the sizes are not known, so bad ones give an output of NaN instead.
        """
        self._check(inputs, group_sizes)
        sizes = jnp.asarray(group_sizes, jnp.int32)
        kernel = self.kernel[...]
        x = inputs.astype(canonicalize_dtype(inputs, kernel, dtype=self.dtype))
        y = self._grouped_dot(x, kernel, sizes, (x.dtype, x.dtype), self.tile)
        if self.bias is not None:
            member = jnp.diff(jnp.arange(len(x))[:, None] < jnp.cumsum(sizes), prepend=False)
            y += jnp.dot(
                member.astype(y.dtype), self.bias[...].astype(y.dtype), precision="highest"
            )
        # Under jit bad sizes cannot raise an error, so they give NaN, and drop no rows silently.
        return nan_unless((sizes.sum() == len(x)) & (sizes >= 0).all(), y)

    @untabulated
    def routed(self, x: jax.Array, routes: Routes) -> jax.Array:
        """Applies the layer to tokens that `ops.routing` has assigned to tiles, and returns tiles.

        `x` is `(tokens, in_features)`, or is already `(tiles, tile, in_features)`. The result is
        `(tiles, tile, out_features)`.
        """
        kernel = self.kernel[...]
        x = x.astype(canonicalize_dtype(x, kernel, dtype=self.dtype))
        y = self._grouped_dot(x, kernel, routes, (x.dtype, x.dtype))
        if self.bias is None:
            return y
        biases = constrain(self.bias[...].astype(jnp.float32), None, None)  # Whole, on each device.
        bias = jnp.take(biases, routes.groups, axis=0, mode="clip")
        # An empty slot stays zero, or it would count in the next layer's amax.
        return y + jnp.where(routes.filled[..., None], bias[:, None], 0).astype(y.dtype)

    @untabulated
    def tile_for(self, x: jax.Array, rows: int) -> int:
        """Returns the tile size for experts with `rows` rows each on the device of `x`."""
        device = hardware.current(x)
        in_one_launch = has_kernels(device, self.table(device), self.kernel.shape)
        return self.tile or (tiles.SMALLEST if in_one_launch else tiles.size_for(rows, 1))

    def _check(self, inputs: jax.Array, group_sizes: Any) -> None:
        """Raises `UserError` for wrong shapes, and for bad group sizes unless they are traced."""
        if inputs.shape[1:] != (self.in_features,) or np.shape(group_sizes) != (self.num_groups,):
            raise UserError(
                f"This layer takes inputs of shape (rows, {self.in_features}) and "
                f"{self.num_groups} group sizes, not {inputs.shape} and {np.shape(group_sizes)}."
            )
        if not isinstance(group_sizes, jax.core.Tracer):
            sizes = np.asarray(group_sizes)
            if sizes.sum() != len(inputs) or (sizes < 0).any() or (sizes % 1).any():
                raise UserError(
                    f"Group sizes must be counts that add up to the {len(inputs)} rows, "
                    f"not {sizes.tolist()}."
                )
