"""The language model: GPT-2, and by its options Llama and the families that followed it."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from nnx_fp8.errors import UserError
from nnx_fp8.layers.serving import evaluating
from nnx_fp8.models import losses
from nnx_fp8.models.card import ZooModel
from nnx_fp8.models.config import GPTConfig
from nnx_fp8.models.layers import cast_params, normal
from nnx_fp8.models.positions import Positions
from nnx_fp8.models.rotary import rotation
from nnx_fp8.models.transformer import Caches, Output, Transformer
from nnx_fp8.ops.attention import Mask, Window
from nnx_fp8.recipes import RecipeLike, resolve
from nnx_fp8.sharding import annotate, constrain, splits


class GPT(ZooModel):
    """A decoder-only transformer whose blocks' linear layers are FP8.

    Embeddings, norms, softmax, the router and the head stay out of FP8. `recipe=None` is the
    plain baseline, with the same parameters and initial values.

    A batch is `{"inputs": ids, "targets": ids}`, each `[batch, tokens]`, and optionally a
    `"mask"` of that shape that weighs the targets. If its rows hold several documents, it also has
    `"positions"`, which start again from 0 with each. A token then sees only its own document.
    """

    config_class = GPTConfig

    def __init__(self, config: GPTConfig, recipe: RecipeLike = "delayed", *, rngs: nnx.Rngs):
        def table(rows: int, axis: str | None) -> nnx.Embed:
            embed = nnx.Embed(rows, config.width, embedding_init=normal(config.init_std), rngs=rngs)
            annotate(embed.embedding, axis, "embed")
            return embed

        self.config = config
        self.tokens = table(config.padded_vocab_size, "vocab")
        self.positions = table(config.longest, None) if config.positions == "learned" else None
        self.head = None if config.tie_head else table(config.padded_vocab_size, "vocab")
        self.transformer = Transformer(config, recipe=resolve(recipe), rngs=rngs)
        cast_params(self, config.param_dtype)

    def __call__(self, ids: ArrayLike, positions: ArrayLike | None = None) -> jax.Array:
        """Float32 logits, `[batch, tokens, vocab_size]`, for ids of `[batch, tokens]`."""
        return self._logits(self._transform(ids, positions).features)

    def loss(self, batch: losses.Batch) -> jax.Array:
        """What training minimizes: the mean cross-entropy, and the experts' balancing loss."""
        return self.loss_and_metrics(batch)[0]

    def loss_and_metrics(self, batch: losses.Batch) -> tuple[jax.Array, dict[str, jax.Array]]:
        """`loss`, and what a run logs beside it: the largest and the smallest expert's load."""
        output, sums = self._score(batch)
        return losses.mean_loss(sums["loss"], sums["count"]) + output.balance_loss, output.metrics

    def score(self, batch: losses.Batch) -> dict[str, jax.Array]:
        """Sums that add up over batches: the cross-entropy, `"loss"`, of `"count"` targets."""
        return self._score(batch)[1]

    def decode(
        self, ids: jax.Array, caches: Caches, start: int | jax.Array, last: int | jax.Array = -1
    ) -> tuple[jax.Array, Caches | None]:
        """Caches `ids` from position `start` on, and returns the logits that follow index `last`.

        Each of the two is one number for all rows, or one for each. The ids after `last` are
        padding. It computes as after `eval()`, whatever the model's mode.

        With LongRoPE, start again from 0 once a row outgrows `rope_context`: all its angles change.
        """
        real = jnp.arange(ids.shape[1])[None] <= jnp.reshape(last, (-1, 1)) % ids.shape[1]
        real = jnp.broadcast_to(real, ids.shape)
        output = evaluating(self)._transform(ids, None, caches, start, real=real)
        features = output.features[jnp.arange(len(ids)), last]
        return self._logits(features[:, None])[:, 0], output.caches

    @property
    def _head_table(self) -> jax.Array:
        # Reading the embedding ties the head without a shared Variable, which tree mode refuses.
        return (self.tokens if self.head is None else self.head).embedding[...]

    def _transform(
        self,
        ids: ArrayLike,
        positions: ArrayLike | None = None,
        caches: Caches | None = None,
        start: int | jax.Array = 0,
        batch: losses.Batch | None = None,
        real: jax.Array | None = None,
    ) -> Output:
        ids, config = jnp.asarray(ids), self.config
        if ids.ndim != 2 or not 0 < ids.shape[1] <= config.longest:
            raise UserError(
                f"Token ids must be [batch, tokens], with 1 to {config.longest} tokens (the "
                f"context), but their shape is {ids.shape}."
            )
        if positions is None:
            indices = jnp.reshape(start, (-1, 1)) + jnp.arange(ids.shape[1])[None]
        elif (indices := jnp.asarray(positions)).shape != ids.shape:
            raise UserError(f"positions must have the ids' shape {ids.shape}, not {indices.shape}.")
        # An id outside the vocabulary reads NaN, not a padding row or a row from the end.
        known = (ids >= 0) & (ids < config.vocab_size)
        x = jnp.where(known[..., None], self._look_up(ids), jnp.nan)
        if config.scale_embeddings:
            x *= config.width**0.5
        if self.positions is not None:
            x += self.positions(indices)
        mask = Mask(
            reach=None if positions is None else indices + 1,
            start=None if caches is None else start,
        )
        kinds = list(zip(config.windowed, config.turning, strict=True))
        own = {kind: self._positions(indices, mask, real, *kind) for kind in dict.fromkeys(kinds)}
        if config.experts and batch is not None and "mask" in batch:
            # This comes after the rotation, since a mask must not change a document's logits.
            weights = losses.labels_and_mask(batch, "targets", ids.shape)[1]
            real = _bear_on_a_target(weights, indices)
            own = {kind: positions._replace(real=real) for kind, positions in own.items()}
        return self.transformer(x, [own[kind] for kind in kinds], caches)

    def _positions(
        self, indices: jax.Array, mask: Mask, real: jax.Array | None, windowed: bool, turns: bool
    ) -> Positions:
        """Those of one kind of block: with or without the window, and rotary positions."""
        config, turn = self.config, None
        if self.positions is None:
            turn = rotation(config, indices, real, windowed=windowed, turns=turns)
        # Scanned blocks are one program, in which only a flag can tell the two kinds apart.
        share = sum(config.windowed) / config.layers if config.scan_layers else float(windowed)
        if config.window and share and (mask.start is not None or indices.shape[1] > config.window):
            mask = dataclasses.replace(mask, window=Window(config.window, share, windowed))
        return Positions(mask, turn, real, indices)

    def _look_up(self, ids: jax.Array) -> jax.Array:
        # In float32, since a bfloat16 sum of a frequent token's gradients would lose most of them.
        table = self.tokens.embedding[...].astype(jnp.float32)
        if splits("embed") > 1 and splits("vocab") > 1:
            # With a table cut both ways, XLA would give every device the whole batch's embeddings.
            table = constrain(table, "vocab", None)
        return constrain(jnp.take(table, ids, axis=0), "batch", None, None)

    def _logits(self, features: jax.Array) -> jax.Array:
        vocab_size = self.config.vocab_size
        return losses.token_logits(features, self._head_table, vocab_size)[..., :vocab_size]

    def _score(self, batch: losses.Batch) -> tuple[Output, dict[str, jax.Array]]:
        output = self._transform(batch["inputs"], batch.get("positions"), batch=batch)
        features = output.features
        targets, mask = losses.labels_and_mask(batch, "targets", features.shape[:2])
        with jax.named_scope("head"):
            loss = losses.token_loss(
                features, self._head_table, targets, mask, self.config.vocab_size
            )
        return output, {"loss": loss, "count": mask.sum()}


def _bear_on_a_target(weights: jax.Array, positions: jax.Array) -> jax.Array:
    """Which tokens a target with a weight can see. The others are padding, whatever they hold."""
    index = jnp.arange(weights.shape[1])[None]
    earliest_seen = jnp.where(weights != 0, index - positions, index.size)
    return jax.lax.cummin(earliest_seen, axis=1, reverse=True) <= index
