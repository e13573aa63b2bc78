"""Cross-entropy losses and scores, for class labels and for next tokens.

`GPT` and `ViT` call these. `token_loss` includes the head's matmul, so that with a large vocabulary
it can work through the positions in chunks, and never hold all the logits.
"""

import functools
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from nnx_fp8.errors import UserError
from nnx_fp8.ops.logits import logits_einsum
from nnx_fp8.sharding import constrain, splits

Batch = Mapping[str, jax.typing.ArrayLike]

# The most logits that one device holds at a time: 1 GiB of float32.
MAX_LOGITS = 2**28


def labels_and_mask(batch: Batch, name: str, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """Returns `batch[name]` and its float32 weights: the batch's `"mask"`, or else ones.

    Raises unless both have the given `shape`.
    """
    labels = jnp.asarray(batch[name])
    mask = jnp.asarray(batch["mask"] if "mask" in batch else jnp.ones(shape), jnp.float32)
    for key, array in ((name, labels), ("mask", mask)):
        if array.shape != shape:
            raise UserError(f"The batch's {key!r} must have shape {shape}, not {array.shape}.")
    return labels, mask


def mean_loss(total: jax.Array, count: jax.Array) -> jax.Array:
    """Divides a summed loss by its `count`. A batch that is all masked gives 0, and not NaN."""
    return total / jnp.where(count > 0, count, 1)


def cross_entropy(logits: jax.Array, labels: jax.Array, mask: jax.Array) -> jax.Array:
    """Sums the cross-entropies of `logits`, `(..., classes)`, to integer `labels`, times `mask`.

    The sum is infinite if a label with a positive weight is out of range.
    """
    # Unlike a gather, a selection fuses with its neighbours and splits over a sharded vocabulary.
    is_label = labels[..., None] == jnp.arange(logits.shape[-1])
    picked = jnp.sum(jnp.where(is_label, logits, 0), axis=-1)
    picked = jnp.where((labels >= 0) & (labels < logits.shape[-1]), picked, -jnp.inf)
    return jnp.sum(jnp.where(mask > 0, jax.nn.logsumexp(logits, axis=-1) - picked, 0) * mask)


def class_loss(logits: jax.Array, batch: Batch) -> jax.Array:
    """Returns a classifier's mean cross-entropy over a batch, weighted by the batch's mask.

    It is to the soft `"targets"`, `(batch, classes)`, if there are any, and else to the `"labels"`.
    """
    labels, mask = labels_and_mask(batch, "labels", logits.shape[:1])
    if "targets" not in batch:
        return mean_loss(cross_entropy(logits, labels, mask), mask.sum())
    if (shape := jnp.shape(batch["targets"])) != logits.shape:
        raise UserError(f"The batch's 'targets' must have shape {logits.shape}, not {shape}.")
    each = -jnp.sum(batch["targets"] * jax.nn.log_softmax(logits), axis=-1)
    return mean_loss(jnp.sum(jnp.where(mask > 0, each, 0) * mask), mask.sum())


def class_scores(logits: jax.Array, batch: Batch) -> dict[str, jax.Array]:
    """Returns a classifier's `"loss"`, `"correct"` and `"count"`, each summed over a batch.

    With over five classes, `"in_top5"` counts the labels that are among the five likeliest.
    """
    labels, mask = labels_and_mask(batch, "labels", logits.shape[:1])
    scores = {
        "loss": cross_entropy(logits, labels, mask),
        "correct": jnp.sum(jnp.where(logits.argmax(axis=-1) == labels, mask, 0)),
        "count": mask.sum(),
    }
    if logits.shape[-1] > 5:
        found = (jax.lax.top_k(logits, 5)[1] == labels[:, None]).any(axis=-1)
        scores["in_top5"] = jnp.sum(jnp.where(found, mask, 0))
    return scores


def token_logits(features: jax.Array, table: jax.Array, vocab_size: int) -> jax.Array:
    """Multiplies `features`, `(batch, tokens, width)`, by the head's `table`, `(rows, width)`.

    Returns float32 logits, `(batch, tokens, rows)`. The rows from `vocab_size` on are padding, and
    get minus infinity.
    """
    logits = logits_einsum("btd,vd->btv", features, table.astype(features.dtype))
    logits = jnp.where(jnp.arange(len(table)) < vocab_size, logits, -jnp.inf)
    return constrain(logits, "batch", None, "vocab")


def token_loss(
    features: jax.Array, table: jax.Array, targets: jax.Array, mask: jax.Array, vocab_size: int
) -> jax.Array:
    """Applies the head's `table` to `features`, and returns the masked sum of the cross-entropies.

    `features` is `(batch, tokens, width)`, and `targets` and `mask` are `(batch, tokens)`. If a
    device would hold more than `MAX_LOGITS` logits, the positions are taken in chunks.
    """
    devices = max(jax.sharding.get_abstract_mesh().size, 1)
    chunks = min(math.ceil(targets.size * len(table) / devices / MAX_LOGITS), targets.shape[1])
    if chunks <= 1:
        return _loss(vocab_size, features, table, targets, mask)
    features, targets, mask = (_split_positions(a, chunks) for a in (features, targets, mask))
    return _chunked_loss(vocab_size, features, table, targets, mask)


def _gathered(table: jax.Array, features: jax.Array) -> jax.Array:
    """Casts the head's table to the features' dtype, and gathers its width onto each device.

    Under FSDP that is a transfer, so the loops over chunks do it once, beforehand.
    """
    return constrain(table.astype(features.dtype), "vocab", None)


def _loss(
    vocab_size: int, features: jax.Array, table: jax.Array, targets: jax.Array, mask: jax.Array
) -> jax.Array:
    """Returns the summed cross-entropy of the head's logits, all of which are held at once."""
    return cross_entropy(token_logits(features, table, vocab_size), targets, mask)


def _split_positions(x: jax.Array, chunks: int) -> jax.Array:
    """Pads and splits `(batch, tokens, ...)` into `(chunks, batch, tokens / chunks, ...)`.

    Splitting the positions, and not the batch, keeps the array's sharding.
    """
    padding = [(0, 0), (0, -x.shape[1] % chunks)] + [(0, 0)] * (x.ndim - 2)
    return jnp.pad(x, padding).reshape(len(x), chunks, -1, *x.shape[2:]).swapaxes(0, 1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked_loss(
    vocab_size: int, features: jax.Array, table: jax.Array, targets: jax.Array, mask: jax.Array
) -> jax.Array:
    """Sums the cross-entropy one chunk at a time, over arrays that `_split_positions` has split."""
    gathered = _gathered(table, features)

    def step(chunk: tuple) -> jax.Array:
        return _loss(vocab_size, chunk[0], gathered, *chunk[1:])

    return jax.lax.map(step, (features, targets, mask)).sum()


def _chunked_forward(
    vocab_size: int, features: jax.Array, table: jax.Array, targets: jax.Array, mask: jax.Array
) -> tuple[jax.Array, tuple]:
    """The forward rule of `_chunked_loss`: returns the loss, and its gradients as the residuals.

    Each chunk's gradients are taken while its logits exist, so that those are never recomputed. The
    loss is a scalar, so the backward pass has only to scale these gradients.
    """
    gathered = _gathered(table, features)
    # Each device sums the table's gradient over all chunks of its own rows of the batch, and those
    # sums are reduced once, after the loop. Otherwise XLA reduces across devices for every chunk.
    parts = math.gcd(splits("batch"), features.shape[1])

    def by_device(x: jax.Array) -> jax.Array:
        return x.reshape(parts, -1, x.shape[-1])

    def step(sums: jax.Array, chunk: tuple) -> tuple[jax.Array, tuple]:
        features, targets, mask = chunk
        logits = token_logits(features, gathered, vocab_size)
        loss, (grad, mask_grad) = jax.value_and_grad(cross_entropy, (0, 2))(logits, targets, mask)
        grad = grad.astype(features.dtype)
        sums += logits_einsum("ptv,ptd->pvd", by_device(grad), by_device(features))
        features_grad = jnp.einsum("btv,vd->btd", grad, gathered)
        return constrain(sums, "batch", "vocab", None), (loss, features_grad, mask_grad)

    # The running sums are float32, since bfloat16 ones would lose the later chunks.
    zeros = jnp.zeros_like(table, jnp.float32, shape=(parts, *table.shape))
    sums, (losses, features_grad, mask_grad) = jax.lax.scan(step, zeros, (features, targets, mask))
    sent = sums if parts == 1 else sums.astype(features.dtype)
    table_grad = constrain(jax.lax.reduce_sum(sent, (0,)), "vocab", "embed")
    return losses.sum(), (features_grad, table_grad.astype(table.dtype), None, mask_grad)


def _chunked_backward(vocab_size: int, grads: tuple, cotangent: jax.Array) -> tuple:
    """The backward rule of `_chunked_loss`: scales the saved gradients by the loss's cotangent."""
    return jax.tree.map(lambda g: (cotangent * g.astype(cotangent.dtype)).astype(g.dtype), grads)


_chunked_loss.defvjp(_chunked_forward, _chunked_backward)
