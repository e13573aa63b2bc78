"""The entry point of attention, which the zoo's models call.

It asks `choice.py` for an implementation, and runs that with each device on its own rows and heads.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from nnx_fp8.numerics import hardware
from nnx_fp8.ops.attention import blockwise, choice, cudnn, fused, plain
from nnx_fp8.ops.attention.masks import Mask
from nnx_fp8.sharding import traced_mesh

_is_named_result = jax.checkpoint_policies.save_only_these_names(blockwise.RESULT)


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask,
    *,
    scale: float,
    rate: float = 0.0,
    key: jax.Array | None = None,
    implementation: str = "auto",
) -> jax.Array:
    """Computes `dropout(softmax(scale q k^T)) v`, over the keys that `mask` lets each query see.

    Args:
        q: Queries, `(batch, tokens, heads, head_size)`. The result has this shape too.
        k: Keys, `(batch, keys, kv_heads, head_size)`. Consecutive query heads share a key head.
        v: Values, in the shape of the keys.
        rate: The share of the weights that dropout removes, by the random `key`.
        implementation: "auto", "cudnn", "blockwise" or "plain".
    """
    device, (rows, tokens, heads, head_size) = hardware.current(q), q.shape
    mesh = traced_mesh(q)
    call = choice.Call(
        *(rows, tokens, heads, k.shape[2], head_size, q.dtype.name, mask.causal),
        packed=mask.reach is not None,
        windowed=mask.window is not None,
        dropout=bool(rate),
        cached=mask.start is not None,
    )
    name = choice.choose(implementation, call.on_one_device(mesh), device).name
    if name == "plain":
        return checkpoint_name(plain.attention(q, k, v, mask, scale, rate, key), blockwise.RESULT)
    seeds = None if key is None or not rate else jax.random.bits(key, (rows, heads), jnp.uint32)
    settings = name, scale, rate, choice.block_size(device)
    return _on_each_device(settings, call, mesh, q, k, v, mask, seeds)


def is_result(primitive: Any, *args: Any, **params: Any) -> bool:
    """A `jax.checkpoint` policy that keeps attention's result, so that it is not computed again."""
    return cudnn.is_forward_kernel(primitive) or _is_named_result(primitive, *args, **params)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _on_each_device(
    settings: tuple[str, float, float, int],
    call: choice.Call,
    mesh: jax.sharding.AbstractMesh,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask,
    seeds: jax.Array | None,
) -> jax.Array:
    """Runs cuDNN's or blockwise attention on each device's own rows and heads.

    `settings` is the implementation's name, the scale, the dropout rate and the block size. It uses
    `shard_map`, so that each device skips its own blocks and finds its own documents.
    """
    name, scale, rate, block = settings

    def local(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, seeds: Any) -> jax.Array:
        if name == "cudnn":
            return fused.attention(q, k, v, mask, scale, block=block)
        return blockwise.attention(q, k, v, mask, scale, rate, seeds, block=block)

    if math.prod(mesh.shape[axis] for axis in mesh.auto_axes) == 1:
        return local(q, k, v, mask, seeds)
    row_axes, head_axes = call.mesh_axes(mesh)
    share = call.on_one_device(mesh)
    copies = (call.heads // call.kv_heads) // (share.heads // share.kv_heads)
    k, v = (jnp.repeat(x, copies, axis=2) for x in (k, v))
    by_head = jax.P(row_axes or None, None, head_axes or None)
    by_row = jax.tree.map(
        lambda x: jax.P(row_axes or None) if jnp.shape(x)[:1] == (call.rows,) else jax.P(), mask
    )
    return jax.shard_map(
        local,
        mesh=mesh,
        in_specs=(by_head, by_head, by_head, by_row, jax.P(row_axes or None, head_axes or None)),
        out_specs=by_head,
        axis_names=set(mesh.auto_axes),
        check_vma=False,
    )(q, k, v, mask, seeds)
