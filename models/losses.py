"""Cross-entropy, and a form of it for large vocabularies that never holds all the logits."""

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
    """A batch's labels, and the weight of each: its `"mask"`, or else ones."""
    labels = jnp.asarray(batch[name])
    mask = jnp.asarray(batch["mask"] if "mask" in batch else jnp.ones(shape), jnp.float32)
    for key, array in ((name, labels), ("mask", mask)):
        if array.shape != shape:
            raise UserError(f"The batch's {key!r} must have shape {shape}, not {array.shape}.")
    return labels, mask


def mean_loss(total: jax.Array, count: jax.Array) -> jax.Array:
    """The mean, or 0 for a batch that is all masked."""
    return total / jnp.where(count > 0, count, 1)


def cross_entropy(logits: jax.Array, labels: jax.Array, mask: jax.Array) -> jax.Array:
    """The masked sum of the losses. It is infinite if a label that counts is out of range."""
    # Unlike a gather, a selection fuses with its neighbours and splits over a sharded vocabulary.
    is_label = labels[..., None] == jnp.arange(logits.shape[-1])
    picked = jnp.sum(jnp.where(is_label, logits, 0), axis=-1)
    picked = jnp.where((labels >= 0) & (labels < logits.shape[-1]), picked, -jnp.inf)
    return jnp.sum(jnp.where(mask > 0, jax.nn.logsumexp(logits, axis=-1) - picked, 0) * mask)


def class_loss(logits: jax.Array, batch: Batch) -> jax.Array:
    """The mean cross-entropy to a batch's "targets", `[batch, classes]`, or else to its labels."""
    labels, mask = labels_and_mask(batch, "labels", logits.shape[:1])
    if "targets" not in batch:
        return mean_loss(cross_entropy(logits, labels, mask), mask.sum())
    if (shape := jnp.shape(batch["targets"])) != logits.shape:
        raise UserError(f"The batch's 'targets' must have shape {logits.shape}, not {shape}.")
    each = -jnp.sum(batch["targets"] * jax.nn.log_softmax(logits), axis=-1)
    return mean_loss(jnp.sum(jnp.where(mask > 0, each, 0) * mask), mask.sum())


def class_scores(logits: jax.Array, batch: Batch) -> dict[str, jax.Array]:
    """Sums over a batch: "loss", "correct", "count", and with over five classes "in_top5"."""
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
    """Float32 logits for each row of `table`, and minus infinity for the rows that pad it."""
    logits = logits_einsum("btd,vd->btv", features, table.astype(features.dtype))
    logits = jnp.where(jnp.arange(len(table)) < vocab_size, logits, -jnp.inf)
    return constrain(logits, "batch", None, "vocab")


def token_loss(
    features: jax.Array, table: jax.Array, targets: jax.Array, mask: jax.Array, vocab_size: int
) -> jax.Array:
    """The summed cross-entropy of `token_logits`, a few positions at a time if they are many."""
    devices = max(jax.sharding.get_abstract_mesh().size, 1)
    chunks = min(math.ceil(targets.size * len(table) / devices / MAX_LOGITS), targets.shape[1])
    if chunks <= 1:
        return _loss(vocab_size, features, table, targets, mask)
    features, targets, mask = (_split_positions(a, chunks) for a in (features, targets, mask))
    return _chunked_loss(vocab_size, features, table, targets, mask)


def _gathered(table: jax.Array, features: jax.Array) -> jax.Array:
    """The table as the matmul needs it. Under FSDP this is a transfer, so loops do it ahead."""
    return constrain(table.astype(features.dtype), "vocab", None)


def _loss(
    vocab_size: int, features: jax.Array, table: jax.Array, targets: jax.Array, mask: jax.Array
) -> jax.Array:
    return cross_entropy(token_logits(features, table, vocab_size), targets, mask)


def _split_positions(x: jax.Array, chunks: int) -> jax.Array:
    """`[batch, tokens, ...]` to `[chunks, batch, fewer tokens, ...]`, which keeps its sharding."""
    padding = [(0, 0), (0, -x.shape[1] % chunks)] + [(0, 0)] * (x.ndim - 2)
    return jnp.pad(x, padding).reshape(len(x), chunks, -1, *x.shape[2:]).swapaxes(0, 1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked_loss(
    vocab_size: int, features: jax.Array, table: jax.Array, targets: jax.Array, mask: jax.Array
) -> jax.Array:
    gathered = _gathered(table, features)

    def step(chunk: tuple) -> jax.Array:
        return _loss(vocab_size, chunk[0], gathered, *chunk[1:])

    return jax.lax.map(step, (features, targets, mask)).sum()


def _chunked_forward(
    vocab_size: int, features: jax.Array, table: jax.Array, targets: jax.Array, mask: jax.Array
) -> tuple[jax.Array, tuple]:
    """Takes each chunk's gradients while its logits exist, so that they are never recomputed.

    The loss is a scalar, so the backward pass has only to scale these.
    """
    gathered = _gathered(table, features)
    # Each device sums the table's gradient over its own rows, and these sums cross the links once.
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

    # A bfloat16 sum would lose the later chunks.
    zeros = jnp.zeros_like(table, jnp.float32, shape=(parts, *table.shape))
    sums, (losses, features_grad, mask_grad) = jax.lax.scan(step, zeros, (features, targets, mask))
    sent = sums if parts == 1 else sums.astype(features.dtype)
    table_grad = constrain(jax.lax.reduce_sum(sent, (0,)), "vocab", "embed")
    return losses.sum(), (features_grad, table_grad.astype(table.dtype), None, mask_grad)


def _chunked_backward(vocab_size: int, grads: tuple, cotangent: jax.Array) -> tuple:
    return jax.tree.map(lambda g: (cotangent * g.astype(cotangent.dtype)).astype(g.dtype), grads)


_chunked_loss.defvjp(_chunked_forward, _chunked_backward)
