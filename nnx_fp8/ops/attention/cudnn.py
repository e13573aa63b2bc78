"""Calls NVIDIA's fused attention, on one device's share of the rows and heads.

`fused.py` builds on it. JAX's public function has no packed rows, and cannot be compiled without a
GPU. So this file, and no other, uses the private module behind it.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused

MOST_DOCUMENTS = 32
"""The most documents in a packed row. cuDNN's buffers grow with this, even if there are fewer."""
KEEPS_GROUPED_KEYS_APART = jax.__version_info__ >= (0, 11, 1)
"""Whether packed rows may have fewer key heads than query heads. Earlier versions of JAX compute
the keys' offsets as if each query head had its own."""
STAND_IN = "stand_in_"
"""Replaces "__cudnn$" in the name of a GPU kernel that is compiled for a GPU that is not here."""
STAND_IN_OPTIONS = {"xla_gpu_mock_custom_calls": True}

standing_in = jax.make_user_context(False)


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, *, causal: bool, window: int | None, scale: float
) -> jax.Array:
    """Computes attention by cuDNN, for rows that hold one document each.

    Shapes are as in `plain.attention`. With a `window`, a token sees that many, itself included.
    """
    batch, tokens = q.shape[:2]
    options: dict[str, Any] = {"local_window_size": (window - 1, 0)} if window else {}
    if tokens % 2 and not causal:  # A causal mask already hides the added key from real queries.
        options["key_value_seq_lengths"] = jnp.full(batch, tokens, jnp.int32)
    y = jax.nn.dot_product_attention(
        *map(_even, (q, k, v)), scale=scale, is_causal=causal, implementation="cudnn", **options
    )
    return y[:, :tokens]


class Documents(NamedTuple):
    """Packed rows as cuDNN takes them. Entries beyond a row's last document are -1."""

    lengths: jax.Array  # (batch, MOST_DOCUMENTS)
    offsets: jax.Array  # (batch, MOST_DOCUMENTS + 1)
    alone: jax.Array  # (batch, tokens): whether a token sees only itself
    fit: jax.Array
    """Whether these describe every row. If not, cuDNN must not be called."""


def documents(first: jax.Array) -> Documents:
    """Finds the documents in packed rows, and returns their lengths and offsets for cuDNN.

    `first` is `(batch, tokens)`: each token sees the keys from that position up to itself.
    """
    tokens = first.shape[1]
    alone = first == jnp.arange(tokens)[None]
    # The mask is a list of documents only if each token starts one, or continues the one before.
    regular = (alone[:, 1:] | (first[:, 1:] == first[:, :-1])).all() & alone[:, 0].all()
    # Each token of a row's padding is a document. A run of those counts as one, and the caller
    # replaces its results.
    single = alone & jnp.pad(alone[:, 1:], ((0, 0), (0, 1)), constant_values=True)
    begins = alone & ~(single & jnp.pad(single[:, :-1], ((0, 0), (1, 0))))
    end = tokens + tokens % 2
    find = functools.partial(jnp.flatnonzero, size=MOST_DOCUMENTS + 1, fill_value=end)
    offsets = jax.vmap(find)(begins).astype(jnp.int32)
    lengths = jnp.diff(offsets)
    # A row's end is left out, since JAX would take it for the start of a document.
    return Documents(
        jnp.where(lengths > 0, lengths, -1),
        jnp.where(offsets < end, offsets, -1),
        alone,
        regular & (offsets[:, -1] == end).all(),
    )


def packed_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, rows: Documents, *, window: int | None, scale: float
) -> jax.Array:
    """Computes causal attention inside each document of packed rows, by cuDNN.

    The results of tokens that are `rows.alone` may be wrong, and the caller must replace them.
    """
    if not KEEPS_GROUPED_KEYS_APART:
        k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    y = fused.dot_product_attention(
        _even(q),
        _even(k),
        _even(v),
        q_seqlen=rows.lengths,
        kv_seqlen=rows.lengths,
        q_offsets=rows.offsets,
        kv_offsets=rows.offsets,
        scale=scale,
        mask_type=fused.MaskType.PADDING_CAUSAL,
        sliding_window_length=window,
    )
    return y[:, : q.shape[1]]


def _even(x: jax.Array) -> jax.Array:
    """Pads an odd number of tokens, such as a ViT's 197, by one. JAX has no gradient for odd ones.

    That is done here and not to the model's input, so that no FP8 scale depends on it.
    """
    return jnp.pad(x, ((0, 0), (0, 1), (0, 0), (0, 0))) if x.shape[1] % 2 else x


def is_forward_kernel(primitive: Any) -> bool:
    """Whether a JAX primitive is the forward pass of cuDNN's attention."""
    return primitive is fused._dot_product_attention_fwd_p_wrapper


@contextlib.contextmanager
def stand_in(capability: tuple[int, int]) -> Iterator[None]:
    """Lets cuDNN's calls be traced and compiled for a GPU that is not here.

    JAX's questions to the device are answered for that GPU. The GPU kernels get other names, so
    that XLA does not ask cuDNN to build them: compile with `STAND_IN_OPTIONS`. Shapes, layouts and
    buffers are the real ones, and only cuDNN's own workspace is missing.
    """
    from unittest import mock

    def version(text: str) -> tuple[int, ...]:
        return tuple(map(int, text.split(".")))

    def renamed(*args: Any, **kwargs: Any) -> str:
        return real_name(*args, **kwargs).replace("__cudnn$", STAND_IN)

    real_name = fused.get_custom_call_name
    answers = mock.patch.multiple(
        fused,
        check_cudnn_version=lambda: 91900,
        check_compute_capability=lambda least: capability >= version(least),
        is_cuda_compute_capability_equal=lambda other: capability == version(other),
        get_custom_call_name=renamed,
    )
    with answers, standing_in(True):
        yield
