"""`Fp8NormMLP`, a transformer's norm and MLP as one module that stores little for its gradient.

It is built from two `Fp8Linear`s, and fuses them through `ops.dots.gated_mlp` where it can. The zoo
also uses `make_norm` and `activate` by themselves.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Initializer
from jax.typing import DTypeLike

from nnx_fp8.errors import UserError
from nnx_fp8.layers.linear import Fp8Linear, mark_fused
from nnx_fp8.layers.weights import Compressed
from nnx_fp8.numerics import hardware
from nnx_fp8.numerics.activations import ACTIVATIONS, SLOPES, Gated
from nnx_fp8.numerics.stored import KernelAxes
from nnx_fp8.ops import dots
from nnx_fp8.ops.derivatives import beyond_one_gradient
from nnx_fp8.recipes import Cast, Recipe, RecipeLike

Norm = Literal["layernorm", "rmsnorm", "rmsnorm_offset"]
Activation = str | Callable[[jax.Array], jax.Array]
_LECUN_NORMAL = nnx.initializers.lecun_normal()


class Fp8NormMLP(nnx.Module):
    """A norm followed by a two-layer FP8 MLP: `down(activation(up(norm(x))))`, with no residual.

    For the backward pass it keeps only its input, the output of `up`, and each matmul's input in
    FP8. It recomputes the norm and the activation. The parts are `.norm`, and the `Fp8Linear`s
    `.up` and `.down`.

    Prefer it to a `jax.checkpoint` around just `jax.nn.gelu` after an FP8 layer, which can stop
    XLA's cuBLAS path with `RET_CHECK failure ... !has_aux_output`.

    Args:
        features: The size of the last axis of the input and of the output.
        hidden: The size of the activation between the two layers.
        norm: "layernorm", "rmsnorm", or "rmsnorm_offset", which multiplies by `1 + scale`, as in
            Gemma.
        activation: "gelu", "gelu_tanh", "silu", "relu", or a function that has no state.
        gated: If True, `up` is twice as wide: its first half is activated, and multiplies the
            second, as in SwiGLU. One matmul serves both halves, so their input is cast once.
        use_bias: Whether `up` and `down` have biases. It does not affect the norm.
        epsilon: The norm's epsilon.
        recipe: The recipe of both layers: a name, a recipe object, or `None` for no FP8.
        dtype: The dtype of the computation. By default, that which the input and the parameters
            promote to.
        param_dtype: The dtype of the parameters.
        kernel_init: Initializes the kernels.
        down_kernel_init: Initializes the kernel of `down`. By default, `kernel_init`.
        rngs: The random streams for the initial values.

    Examples:
        >>> mlp = fp8.Fp8NormMLP(8, 32, activation="silu", gated=True, rngs=nnx.Rngs(0))
        >>> mlp.up.kernel.shape, mlp.down.kernel.shape
        ((8, 64), (32, 8))
        >>> jax.jit(mlp)(jnp.ones((2, 8))).shape
        (2, 8)
    """

    def __init__(
        self,
        features: int,
        hidden: int,
        *,
        norm: Norm = "layernorm",
        activation: Activation = "gelu_tanh",
        gated: bool = False,
        use_bias: bool = True,
        epsilon: float = 1e-6,
        recipe: RecipeLike = "delayed",
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = _LECUN_NORMAL,
        down_kernel_init: Initializer | None = None,
        rngs: nnx.Rngs,
    ):
        if isinstance(activation, nnx.Module) or not callable(
            ACTIVATIONS.get(activation) if isinstance(activation, str) else activation
        ):
            raise UserError(
                f"Unknown activation {activation!r}. Choose one of {', '.join(ACTIVATIONS)}, "
                "or pass a function that has no state."
            )
        linear = functools.partial(
            Fp8Linear,
            recipe=recipe,
            use_bias=use_bias,
            dtype=dtype,
            param_dtype=param_dtype,
            rngs=rngs,
        )
        self.norm = make_norm(
            norm, features, epsilon=epsilon, dtype=dtype, param_dtype=param_dtype, rngs=rngs
        )
        self.up = linear(features, 2 * hidden if gated else hidden, kernel_init=kernel_init)
        self.down = linear(hidden, features, kernel_init=down_kernel_init or kernel_init)
        self.activation, self.gated = activation, gated
        if gated:
            mark_fused(self.up.kernel, hidden, hidden)

    @property
    def recipe(self) -> Recipe | None:
        """The recipe of `up`. Assigning one changes `down` as well."""
        return self.up.recipe

    def __setattr__(self, name: str, value: Any) -> None:
        # This stands in for a property setter, with which Flax 0.12.8 would count `recipe` as an
        # attribute.
        if name == "recipe":
            self.up.set_recipe(value)
            self.down.set_recipe(value)
        else:
            super().__setattr__(name, value)

    def __call__(self, x: jax.Array) -> jax.Array:
        """Applies the norm and the MLP.

        Args:
            x: An array of shape `(..., features)`.

        Returns:
            An array of the same shape. The caller adds the residual.
        """
        # The backward pass recomputes the norm, and so keeps only the norm's input.
        normed = jax.checkpoint(_call, prevent_cse=False)(self.norm, x)
        if not self._can_fuse(normed):
            return self.down(activate(self.up(normed), self.activation, self.gated))
        x, _ = self.up.promote_dtype((normed, self.up.kernel[...]), dtype=self.up.dtype)
        x, *up = self.up.prepare(x, self.up.kernel[...], KernelAxes(), x.dtype)
        x, *down = self.down.prepare(x, self.down.kernel[...], KernelAxes(), x.dtype, reads_x=False)
        kernels, matmuls, requests = zip(up, down, strict=True)
        scopes = self.up.scope_name(), self.down.scope_name()
        return dots.gated_mlp(x, kernels, matmuls, requests, scopes, Gated(str(self.activation)))

    def _can_fuse(self, x: jax.Array) -> bool:
        """Returns whether `up`, the activation and `down` can run as one `dots.gated_mlp`.

        That needs two matmuls that are wholly in FP8, with nothing but a gated activation between
        them: no bias, adapter, observer or compressed kernel.
        """
        device = hardware.current(x)

        def fuses(cast: Cast | None) -> bool:
            # With finer scales XLA would store the activation in float32. Our GPU kernels do not.
            return cast is not None and (cast.per_tensor or device.kernels_multiply(cast))

        def is_bare(layer: nnx.Module) -> bool:
            return (
                type(layer) is Fp8Linear
                and layer.recipe is not None
                and all(fuses(product.lhs) for product in layer.table(device))
                and layer.bias is None
                and layer.observer is None
                and layer.adapter is None
                and not isinstance(layer.kernel, Compressed)
                and layer.preferred_element_type is None
            )

        return (
            self.gated
            and self.activation in SLOPES
            and not beyond_one_gradient()
            and is_bare(self.up)
            and is_bare(self.down)
            and self.up.dtype == self.down.dtype
            and not any(jax.typeof(a).sharding.mesh.explicit_axes for a in (x, self.up.kernel[...]))
        )


class OffsetRMSNorm(nnx.RMSNorm):
    """Gemma's RMSNorm, which multiplies by 1 + `scale` in float32."""

    def __init__(self, num_features: int, **options: Any):
        super().__init__(num_features, scale_init=nnx.initializers.zeros, **options)

    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        assert self.scale is not None
        wide, scale = x.astype(jnp.float32), 1 + self.scale[...].astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True, where=mask) + self.epsilon)
        return (wide * jax.lax.broadcast_to_rank(scale, x.ndim)).astype(self.dtype or x.dtype)


def make_norm(kind: Norm, features: int, **options: Any) -> nnx.LayerNorm | nnx.RMSNorm:
    """Builds the norm that `kind` names, over `features`. `options` go to its constructor."""
    norms = {"layernorm": nnx.LayerNorm, "rmsnorm": nnx.RMSNorm, "rmsnorm_offset": OffsetRMSNorm}
    if kind not in norms:
        raise UserError(f"norm must be one of {', '.join(norms)}, not {kind!r}.")
    return norms[kind](features, **options)


@functools.partial(jax.checkpoint, static_argnums=(1, 2))
def activate(h: jax.Array, activation: Activation, gated: bool) -> jax.Array:
    """Applies an activation to `h`. If `gated`, the activated first half multiplies the second.

    The backward pass keeps only `h` and recomputes the rest. Without the checkpoint, XLA would also
    store a bfloat16 copy of the activation.
    """
    function = activation if callable(activation) else ACTIVATIONS[activation]
    if not gated:
        return function(h)
    gate, value = jnp.split(h, 2, axis=-1)
    return function(gate) * value


def _call(module: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Returns `module(x)`. Through this, `jax.checkpoint` takes the module as an argument."""
    return module(x)
