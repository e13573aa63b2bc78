"""`Fp8Einsum`, and the hook that turns a stock `nnx.Einsum` to FP8."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from opt_einsum.parser import parse_einsum_input

from nnx_fp8.layers.base import Fp8Layer
from nnx_fp8.recipes import RecipeLike


class Fp8EinsumOp(Fp8Layer):
    """Called like a two-operand `jnp.einsum`.

    `jnp.einsum` itself may swap its operands, which would file the kernel's amax as the input's.
    """

    def __init__(self, recipe: RecipeLike = "delayed"):
        self._init_scaling(recipe)

    def __call__(self, equation: str, x: jax.Array, w: jax.Array, **options: Any) -> jax.Array:
        if self.recipe is None:
            return jnp.einsum(equation, x, w, **options)
        operands, out, _ = parse_einsum_input((equation, x, w))
        x_names, w_names = operands.split(",")
        shared = [n for n in dict.fromkeys(x_names) if n in w_names]
        batch = "".join(n for n in shared if n in out)
        contracted = "".join(n for n in shared if n not in out)
        x_free = "".join(n for n in out if n not in w_names)
        w_free = "".join(n for n in out if n not in x_names)

        # Shared axes first. This also takes diagonals, and sums axes that only one side has.
        x = jnp.einsum(f"{x_names}->{batch}{contracted}{x_free}", x)
        w = jnp.einsum(f"{w_names}->{batch}{contracted}{w_free}", w)
        sizes = jnp.broadcast_shapes(x.shape[: len(shared)], w.shape[: len(shared)])
        x, w = (jnp.broadcast_to(a, sizes + a.shape[len(shared) :]) for a in (x, w))

        axes = (range(len(batch), len(shared)),) * 2, (range(len(batch)),) * 2
        dtype = options.get("preferred_element_type") or jnp.result_type(x, w)
        names = batch + x_free + w_free
        y = self._dot(x, w, axes, dtype, _reorder(options.get("out_sharding"), out, names))
        return y.transpose([names.index(n) for n in out])


class Fp8Einsum(nnx.Einsum):
    """`nnx.Einsum` in FP8, with its arguments and parameters. The metas are in `.einsum_op`.

    >>> layer = Fp8Einsum("btd,dhk->bthk", (8, 2, 4), rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((3, 5, 8))).shape
    (3, 5, 2, 4)
    """

    def __init__(self, *args: Any, recipe: RecipeLike = "delayed", **kwargs: Any):
        super().__init__(*args, einsum_op=Fp8EinsumOp(recipe), **kwargs)


def _reorder(sharding: Any, names: str, new_names: str) -> Any:
    """The sharding of an array whose axes `names` are rearranged as `new_names`."""
    if sharding is None:
        return None
    placed = dict(zip(names, getattr(sharding, "spec", sharding), strict=False))
    spec = jax.P(*(placed.get(name) for name in new_names))
    return sharding.update(spec=spec) if isinstance(sharding, jax.NamedSharding) else spec
