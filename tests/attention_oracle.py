"""Attention and its gradients in NumPy, one query at a time, and a cuDNN that runs on a CPU."""

import contextlib
import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as fused
from jax.interpreters import mlir

from nnx_fp8.numerics import hardware
from nnx_fp8.ops.attention import Mask, Window, attention, cudnn
from nnx_fp8.ops.attention import fused as checked

SCALE = 0.4


def positions_of(*rows):
    """Positions for rows that hold documents of these lengths."""
    return np.array([np.concatenate([np.arange(n) for n in row]) for row in rows], np.int32)


@dataclasses.dataclass
class Case:
    tokens: int
    heads: int = 4
    kv_heads: int = 2
    causal: bool = True
    positions: np.ndarray | None = None
    window: int | None = None
    rows: int = 2
    size: int = 8

    def arrays(self, dtype="float32"):
        """Queries, keys, values and the result's gradient."""
        rng = np.random.default_rng(0)
        counts = self.heads, self.kv_heads, self.kv_heads, self.heads
        shapes = ((self.rows, self.tokens, count, self.size) for count in counts)
        return [jnp.asarray(rng.normal(size=shape), dtype) for shape in shapes]

    def mask(self):
        reach = None if self.positions is None else jnp.asarray(self.positions + 1)
        return Mask(self.causal, reach, self.window and Window(self.window))

    def run(self, implementation, dtype="float32", mask=None):
        def both_passes(mask, q, k, v, dy):
            def attend(*qkv):
                return attention(*qkv, mask, scale=SCALE, implementation=implementation)

            y, pull_back = jax.vjp(attend, q, k, v)
            return y, *pull_back(dy)

        return jax.jit(both_passes)(mask or self.mask(), *self.arrays(dtype))

    def expected(self, dtype="float32", kept=None):
        """The result and the three gradients. `kept` multiplies the weights, as dropout does."""
        q, k, v, dy = (np.asarray(a).astype(np.float64) for a in self.arrays(dtype))
        y, dq, dk, dv = (np.zeros_like(a) for a in (q, q, k, v))
        for row, t, head in np.ndindex(q.shape[:3]):
            back = t if self.positions is None else min(self.positions[row, t], t)
            back = min(back, (self.window or self.tokens) - 1)
            seen = slice(t - back, t + 1) if self.causal else slice(None)
            here, there = (row, t, head), (row, seen, head * self.kv_heads // self.heads)
            p = np.exp(SCALE * k[there] @ q[here])
            p /= p.sum()
            factor = 1 if kept is None else kept[row, t, head, seen]
            y[here] = factor * p @ v[there]
            d_scores = SCALE * (np.diag(p) - np.outer(p, p)) @ (factor * (v[there] @ dy[here]))
            dq[here] = d_scores @ k[there]
            dk[there] += np.outer(d_scores, q[here])
            dv[there] += np.outer(factor * p, dy[here])
        return y, dq, dk, dv


def lowest_db(results, expected):
    pairs = zip((np.asarray(a).astype(np.float64) for a in results), expected, strict=True)
    return np.min([10 * np.log10(np.sum(b**2) / np.sum((a - b) ** 2)) for a, b in pairs])


def _as_cudnn(q, k, v, q_lengths, k_lengths, q_offsets, k_offsets, params):
    """What cuDNN computes from the operands that JAX hands it, by NVIDIA's description of them.

    With offsets, sequence i starts that many values into the flat array, and has its own length.
    A query that belongs to no sequence gets NaN, where cuDNN leaves whatever the memory held.
    """
    batch, tokens, heads, size = q.shape
    flat, kind = jnp.arange(batch * tokens), params["mask_type"].name

    def sequences(x, lengths, offsets):
        """`[sequences, flat tokens]`: each token's place in each sequence, or -1."""
        starts = jnp.arange(batch) * tokens
        lengths = lengths.ravel() if "PADDING" in kind else jnp.full(batch, tokens)
        if offsets.size:
            starts = offsets.ravel()[: len(lengths)] // (x.shape[2] * size)
        place = flat[None] - starts[:, None]
        return jnp.where((place >= 0) & (place < lengths[:, None]), place, -1)

    own, other = sequences(q, q_lengths, q_offsets), sequences(k, k_lengths, k_offsets)
    own, other = own[:, :, None], other[:, None]
    seen = (own >= 0) & (other >= 0)
    if "CAUSAL" in kind:
        seen &= (other <= own) & (own - other < (params["sliding_window_length"] or tokens))
    seen = seen.any(0)
    wide = [x.astype(jnp.float32).reshape(len(flat), -1, size) for x in (q, k, v)]
    keys, values = (x.repeat(heads // x.shape[1], 1) for x in wide[1:])
    scores = params["scale"] * jnp.einsum("qhd,khd->hqk", wide[0], keys)
    y = jnp.einsum("hqk,khd->qhd", jax.nn.softmax(jnp.where(seen, scores, -1e30)), values)
    if q_offsets.size:
        y = jnp.where(seen.any(1)[:, None, None], y, jnp.nan)
    return y.reshape(q.shape).astype(q.dtype)


def _forward(q, k, v, bias, *rest, **params):
    y = _as_cudnn(q, k, v, *rest[:4], params)
    most = fused.get_max_seg_per_batch(rest[2])
    statistics = jnp.zeros((len(q) * most, q.shape[2], q.shape[1]))
    return [y, statistics] if params["is_training"] else [y]


def _backward(q, k, v, bias, *rest, **params):
    return jax.vjp(lambda *qkv: _as_cudnn(*qkv, *rest[:4], params), q, k, v)[1](rest[8])


for primitive, rule in (
    (fused._dot_product_attention_fwd_p, _forward),
    (fused._dot_product_attention_bwd_p, _backward),
):
    mlir.register_lowering(primitive, mlir.lower_fun(rule), platform="cpu")


@contextlib.contextmanager
def pretend_gpu(name="h100", attached=False):
    """Attention is chosen as on this GPU. JAX's own cuDNN code runs, down to the kernel's call."""
    device = dataclasses.replace(hardware.lookup(name), attached=attached)
    capability = divmod(int(device.name.removeprefix("sm_")), 10)
    checked.fault.cache_clear()
    with cudnn.stand_in(capability), mock.patch.object(hardware, "current", lambda *_: device):
        yield
    checked.fault.cache_clear()
