"""The language model: GPT-2, and by its options Llama and a mixture of experts."""

import os
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from nnx_fp8.errors import UserError
from nnx_fp8.models import losses
from nnx_fp8.models.attention import Positions, rotary_frequencies
from nnx_fp8.models.card import Card
from nnx_fp8.models.config import GPTConfig
from nnx_fp8.models.layers import normal
from nnx_fp8.models.transformer import Caches, Output, Transformer
from nnx_fp8.recipes import Recipe, RecipeLike, resolve
from nnx_fp8.scaling.records import allow_one_pass
from nnx_fp8.sharding import annotate, constrain, splits


class GPT(nnx.Module):
    """A decoder-only transformer whose blocks' linear layers are FP8.

    Embeddings, norms, softmax, the router and the head stay out of FP8. `recipe=None` is the
    plain baseline, with the same parameters and initial values.

    A batch is `{"inputs": ids, "targets": ids}`, each `[batch, tokens]`, and optionally a
    `"mask"` of that shape that weighs the targets.
    """

    def __init__(self, config: GPTConfig, recipe: RecipeLike = "delayed", *, rngs: nnx.Rngs):
        def table(rows: int, axis: str | None) -> nnx.Embed:
            embed = nnx.Embed(rows, config.width, embedding_init=normal(config.init_std), rngs=rngs)
            annotate(embed.embedding, axis, "embed")
            return embed

        self.config = config
        self.tokens = table(config.padded_vocab_size, "vocab")
        self.positions = table(config.context, None) if config.positions == "learned" else None
        self.head = None if config.tie_head else table(config.padded_vocab_size, "vocab")
        self.transformer = Transformer(config, causal=True, recipe=resolve(recipe), rngs=rngs)

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike,
        *,
        recipe: RecipeLike = "delayed",
        dtype: DTypeLike | None = None,
    ) -> "GPT":
        """Loads a GPT-2 or a Llama from a Hugging Face name or folder."""
        from nnx_fp8.models.loading import from_pretrained  # That module imports this one.

        return from_pretrained(cls, name, recipe=recipe, dtype=dtype)

    @property
    def recipe(self) -> Recipe | None:
        return self.transformer.recipe

    def checkpoint_metadata(self) -> dict[str, Any]:
        """What `save` and `train` store for `load_run`, which could not build a subclass."""
        return {"model": Card.of(self).to_dict()} if type(self) is GPT else {}

    def __call__(self, ids: jax.typing.ArrayLike) -> jax.Array:
        """Float32 logits, `[batch, tokens, vocab_size]`, for ids of `[batch, tokens]`."""
        return self._logits(self._transform(ids).features)

    @allow_one_pass
    def loss(self, batch: losses.Batch) -> jax.Array:
        """What training minimizes: the mean cross-entropy, and the experts' balancing loss."""
        output = self._transform(batch["inputs"])
        sums = self._score(output.features, batch)
        return losses.mean_loss(sums["loss"], sums["count"]) + output.balance_loss

    def score(self, batch: losses.Batch) -> dict[str, jax.Array]:
        """Sums that add up over batches: the cross-entropy, `"loss"`, of `"count"` targets."""
        return self._score(self._transform(batch["inputs"]).features, batch)

    def decode(
        self, ids: jax.Array, caches: Caches, start: int | jax.Array
    ) -> tuple[jax.Array, Caches | None]:
        """Caches `ids` from position `start` on, and returns the logits that follow the last."""
        output = self._transform(ids, caches, start)
        return self._logits(output.features[:, -1:])[:, 0], output.caches

    @property
    def _head_table(self) -> jax.Array:
        # Reading the embedding ties the head without a shared Variable, which tree mode refuses.
        return (self.tokens if self.head is None else self.head).embedding[...]

    def _transform(
        self, ids: jax.typing.ArrayLike, caches: Caches | None = None, start: int | jax.Array = 0
    ) -> Output:
        ids = jnp.asarray(ids)
        if ids.ndim != 2 or not 0 < ids.shape[1] <= self.config.context:
            raise UserError(
                f"Token ids must be [batch, tokens], with 1 to {self.config.context} tokens (the "
                f"context), but their shape is {ids.shape}."
            )
        # An id outside the vocabulary reads NaN, not a padding row or a row from the end.
        known = (ids >= 0) & (ids < self.config.vocab_size)
        x = jnp.where(known[..., None], self._look_up(ids), jnp.nan)
        indices, angles = start + jnp.arange(ids.shape[1]), None
        if self.positions is None:
            angles = indices[:, None].astype(jnp.float32) * rotary_frequencies(self.config)[None]
        else:
            x += self.positions(indices[None])
        return self.transformer(x, Positions(start, angles), caches)

    def _look_up(self, ids: jax.Array) -> jax.Array:
        table = self.tokens.embedding[...]
        if splits("embed") > 1 and splits("vocab") > 1:
            # With a table cut both ways, XLA would give every device the whole batch's embeddings.
            table = constrain(table, "vocab", None)
        return constrain(jnp.take(table, ids, axis=0), "batch", None, None)

    def _logits(self, features: jax.Array) -> jax.Array:
        vocab_size = self.config.vocab_size
        return losses.token_logits(features, self._head_table, vocab_size)[..., :vocab_size]

    def _score(self, features: jax.Array, batch: losses.Batch) -> dict[str, jax.Array]:
        targets, mask = losses.labels_and_mask(batch, "targets", features.shape[:2])
        with jax.named_scope("head"):
            loss = losses.token_loss(
                features, self._head_table, targets, mask, self.config.vocab_size
            )
        return {"loss": loss, "count": mask.sum()}
