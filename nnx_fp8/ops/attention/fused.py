"""cuDNN's attention for any `Mask`, and the check that it must pass on a GPU before it is used.

`dispatch.py` calls `attention`, and `choice.py` calls `fault`. The calls into cuDNN itself are in
`cudnn.py`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnx_fp8.numerics.comparing import decibels, outside_traces
from nnx_fp8.ops.attention import blockwise, cudnn, plain
from nnx_fp8.ops.attention.masks import Mask, Window
from nnx_fp8.ops.hints import expected_runs

# Rounding to bfloat16 leaves about 45 dB. One key too many in a window of 24 leaves under 20.
MIN_AGREEMENT_DB = 30.0
_CHECKED_TOKENS, _CHECKED_WINDOW = 192, 24


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, scale: float, *, block: int
) -> jax.Array:
    """Computes attention by cuDNN, with shapes as in `plain.attention`, and without dropout.

    If any packed row has more documents than cuDNN's call has room for, all the rows run blockwise
    instead, in blocks of `block` tokens.
    """
    if mask.reach is None:
        whole = functools.partial(cudnn.attention, q, k, v, causal=mask.causal, scale=scale)
        return _by_window(whole, mask.window)
    first, _ = Mask(reach=mask.reach).bounds(q.shape[1], k.shape[1])
    rows = cudnn.documents(jnp.broadcast_to(first, q.shape[:2]))
    packed = functools.partial(cudnn.packed_attention, q, k, v, rows, scale=scale)
    y = _either(
        rows.fit,
        lambda: _by_window(packed, mask.window),
        lambda: blockwise.attention(q, k, v, mask, scale, block=block),
        share=1,
    )
    # A token that sees only itself gets its own value. This is done outside the `cond`, so that XLA
    # fuses it with the next cast.
    return jnp.where(rows.alone[..., None, None], jnp.repeat(v, q.shape[2] // v.shape[2], 2), y)


def _by_window(attend: Callable[..., jax.Array], window: Window | None) -> jax.Array:
    """Calls `attend(window=...)` with the window's size, or with None if this layer has no window.

    A cuDNN kernel is built for one window, so a scan over layers of both kinds needs a `cond`.
    """
    if window is None or window.share == 1:
        return attend(window=window and window.size)
    return _either(
        window.applies,
        lambda: attend(window=window.size),
        lambda: attend(window=None),
        share=window.share,
    )


def _either(condition: Any, usual: Callable, other: Callable, *, share: float) -> jax.Array:
    """Runs `usual()` if `condition`, else `other()`, and tells the cost model `usual`'s `share`."""

    def branch(function: Callable, runs: float) -> jax.Array:
        with expected_runs(runs):
            return function()

    return lax.cond(condition, lambda: branch(usual, share), lambda: branch(other, 1 - share))


@functools.cache
def fault(
    *, group: int, head_size: int, causal: bool, packed: bool, windowed: bool, odd: bool
) -> str | None:
    """Tests cuDNN's attention on a small call of this kind, forward and backward, on the GPU.

    Returns None if it agrees with plain attention, and otherwise what went wrong, as text. `group`
    is the query heads for each key head, and `odd` says that the number of tokens is odd.
    """
    tokens = _CHECKED_TOKENS + odd
    rng = np.random.default_rng(0)
    q, dy = rng.standard_normal((2, 2, tokens, 2 * group, head_size), np.float32)
    k, v = rng.standard_normal((2, 2, tokens, 2, head_size), np.float32)
    # One row has three documents. The other has one, and then padding.
    positions = np.array([np.r_[:7, :120, : tokens - 127], np.r_[:150, [0] * (tokens - 150)]])

    def results(attend: Callable, dtype: Any) -> tuple:
        def both_passes(*arrays: jax.Array) -> tuple:
            reach = jnp.asarray(positions + 1) if packed else None
            mask = Mask(causal, reach, Window(_CHECKED_WINDOW) if windowed else None)
            *qkv, dy = (a.astype(dtype) for a in arrays)
            y, pull_back = jax.vjp(lambda *qkv: attend(*qkv, mask, head_size**-0.5), *qkv)
            return y, *pull_back(dy)

        arrays = (jnp.asarray(a, jnp.bfloat16) for a in (q, k, v, dy))
        return jax.device_get(jax.jit(both_passes)(*arrays))

    try:
        ours = outside_traces(results, functools.partial(attention, block=tokens), jnp.bfloat16)
    except (RuntimeError, ValueError) as error:
        return f"it fails here ({str(error).strip().splitlines()[0][:200]})"
    db = decibels(ours, outside_traces(results, plain.attention, jnp.float32))
    agrees = db >= MIN_AGREEMENT_DB
    return None if agrees else f"it disagrees with plain attention here ({db:.0f} dB)"
