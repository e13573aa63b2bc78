"""The language model: GPT-2 by default, and Llama and later families through its config.

`GPT` puts token embeddings, positions and an output head around the `Transformer` of
`transformer.py`. The training scripts call its `loss_and_metrics`, and `generation.py` samples
from it through `decode`.
"""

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
    """A decoder-only language model whose blocks' linear layers multiply in FP8.

    Embeddings, norms, softmax, the experts' router, a DeltaNet's recurrence and the head stay out
    of FP8. `eval()` turns dropout off, and scales each token by itself. Inside the model the
    vocabulary is padded to a multiple of 64. The padding ids get no probability, and are not among
    the logits.

    Args:
        config: The architecture and dtypes, such as an entry of `GPT_PRESETS`.
        recipe: The FP8 recipe of the blocks' linear layers, as a name or a `Recipe`. `None` gives
            the baseline without FP8, which has the same parameters and initial values.
        rngs: Seeds the initial weights, and dropout if the config has any.

    Examples:
        >>> from nnx_fp8.models import GPT, GPTConfig
        >>> config = GPTConfig(vocab_size=256, layers=1, heads=2, width=16)
        >>> model = GPT(config, recipe="delayed", rngs=nnx.Rngs(0))
        >>> type(model.transformer.blocks[0].mlp.up).__name__, type(model.recipe).__name__
        ('Fp8Linear', 'DelayedScaling')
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
        """Computes the logits of the next token at every position.

        Args:
            ids: Token ids, `(batch, tokens)`, with at most `config.longest` tokens. An id outside
                the vocabulary gives NaN logits.
            positions: For rows that pack several documents, each token's place in its document,
                `(batch, tokens)`, starting again from 0 with each. A token then sees only its own
                document. By default each row is one document.

        Returns:
            Float32 logits, `(batch, tokens, vocab_size)`.

        Raises:
            UserError: If `ids` or `positions` has another shape.

        Examples:
            >>> from nnx_fp8.models import GPT, GPTConfig
            >>> model = GPT(GPTConfig(layers=1, heads=2, width=16), None, rngs=nnx.Rngs(0))
            >>> model(np.array([[72, 105, 33]])).shape
            (1, 3, 256)
        """
        return self._logits(self._transform(ids, positions).features)

    def loss(self, batch: losses.Batch) -> jax.Array:
        """Computes the training loss: the mean cross-entropy, plus any experts' balancing loss.

        Once one device's logits would exceed 1 GiB, they are computed a few positions at a time.

        Args:
            batch: A dict of arrays that are each `(batch, tokens)`. `"inputs"` has the token ids,
                and `"targets"` the id that should follow each. An optional `"mask"` weighs the
                targets, and optional `"positions"` mark packed documents, as in `__call__`.

        Returns:
            A float32 scalar, in nats per target. An id or a target out of range makes it
                non-finite.

        Examples:
            An untrained model's loss is close to the logarithm of the vocabulary's size.

            >>> from nnx_fp8.models import GPT, GPTConfig
            >>> model = GPT(GPTConfig(layers=1, heads=2, width=16), None, rngs=nnx.Rngs(0))
            >>> ids = np.array([[72, 105, 33, 10]])
            >>> loss = model.loss({"inputs": ids[:, :-1], "targets": ids[:, 1:]})
            >>> bool(abs(loss - np.log(256)) < 0.5)
            True
        """
        return self.loss_and_metrics(batch)[0]

    def loss_and_metrics(self, batch: losses.Batch) -> tuple[jax.Array, dict[str, jax.Array]]:
        """Computes the training loss, and the metrics that a run logs beside it.

        Args:
            batch: `"inputs"` and `"targets"`, and optionally `"mask"` and `"positions"`, as for
                `loss`.

        Returns:
            What `loss` returns, and a dict of scalars. With experts the dict has
                `"largest_expert_load"` and `"smallest_expert_load"`, where 1 is an even share of
                the tokens. Without experts it is empty.

        Examples:
            >>> from nnx_fp8.models import GPT, GPTConfig
            >>> model = GPT(GPTConfig(layers=1, heads=2, width=16), None, rngs=nnx.Rngs(0))
            >>> ids = np.array([[72, 105, 33, 10]])
            >>> loss, metrics = model.loss_and_metrics(
            ...     {"inputs": ids[:, :-1], "targets": ids[:, 1:]}
            ... )
            >>> loss.shape, metrics
            ((), {})
        """
        output, sums = self._score(batch)
        return losses.mean_loss(sums["loss"], sums["count"]) + output.balance_loss, output.metrics

    def score(self, batch: losses.Batch) -> dict[str, jax.Array]:
        """Computes the sums by which a batch is evaluated. Unlike means, they add up over batches.

        Args:
            batch: `"inputs"` and `"targets"`, and optionally `"mask"` and `"positions"`, as for
                `loss`.

        Returns:
            Two scalars. `"loss"` is the summed cross-entropy, without the experts' balancing loss.
                `"count"` is the number of targets, or the sum of the mask.

        Examples:
            >>> from nnx_fp8.models import GPT, GPTConfig
            >>> model = GPT(GPTConfig(layers=1, heads=2, width=16), None, rngs=nnx.Rngs(0))
            >>> ids = np.array([[72, 105, 33, 10]])
            >>> sums = model.score({"inputs": ids[:, :-1], "targets": ids[:, 1:]})
            >>> sorted(sums), float(sums["count"])
            (['count', 'loss'], 3.0)
        """
        return self._score(batch)[1]

    def decode(
        self, ids: jax.Array, caches: Caches, start: int | jax.Array, last: int | jax.Array = -1
    ) -> tuple[jax.Array, Caches | None]:
        """Runs one step of cached decoding: adds `ids` to the caches, and predicts the next token.

        It computes as after `eval()`, whatever the model's mode. `generate` is a loop around it.
        With LongRoPE, start again from position 0 once a row outgrows `config.rope_context`, since
        all of its rotary angles then change.

        Args:
            ids: The new tokens, `(batch, tokens)`: a whole prompt, or one token for each row.
            caches: What the previous call returned, or at first
                `model.transformer.empty_caches(batch, capacity)` for up to `capacity` tokens a row.
            start: The position of the first of `ids` in its sequence: a number, or `(batch,)`.
            last: The index in `ids` of a row's last real token: a number, or `(batch,)`. The ids
                after it are padding.

        Returns:
            The float32 logits of the token that follows index `last`, `(batch, vocab_size)`, and
                the updated caches.

        Examples:
            >>> from nnx_fp8.models import GPT, GPTConfig
            >>> model = GPT(GPTConfig(layers=1, heads=2, width=16), None, rngs=nnx.Rngs(0))
            >>> caches = model.transformer.empty_caches(1, 8)
            >>> logits, caches = jax.jit(GPT.decode)(model, np.array([[72, 105, 33]]), caches, 0)
            >>> logits.shape
            (1, 256)
        """
        real = jnp.arange(ids.shape[1])[None] <= jnp.reshape(last, (-1, 1)) % ids.shape[1]
        real = jnp.broadcast_to(real, ids.shape)
        output = evaluating(self)._transform(ids, None, caches, start, real=real)
        features = output.features[jnp.arange(len(ids)), last]
        return self._logits(features[:, None])[:, 0], output.caches

    @property
    def _head_table(self) -> jax.Array:
        """The head's weights, `(padded vocabulary, width)`. If tied, they are the embedding."""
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
        """Embeds `ids`, `(batch, tokens)`, and runs the blocks. It is the model without its head.

        In decoding, `ids` begin at position `start` of the `caches`, and `real` is false for their
        padding. In training, the mask of `batch` tells the experts which tokens are padding.
        """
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
        # Blocks of one kind share one `Positions` object, by which the scan tells the kinds apart.
        kinds = list(zip(config.windowed, config.turning, strict=True))
        own = {kind: self._positions(indices, mask, real, *kind) for kind in dict.fromkeys(kinds)}
        if config.experts and batch is not None and "mask" in batch:
            # Keep padding away from the experts. This is done after the rotary angles are made,
            # since the loss's mask must not change a document's length for LongRoPE, or its logits.
            weights = losses.labels_and_mask(batch, "targets", ids.shape)[1]
            real = _bear_on_a_target(weights, indices)
            own = {kind: positions._replace(real=real) for kind, positions in own.items()}
        return self.transformer(x, [own[kind] for kind in kinds], caches)

    def _positions(
        self, indices: jax.Array, mask: Mask, real: jax.Array | None, windowed: bool, turns: bool
    ) -> Positions:
        """Builds the attention mask and the rotary angles for one kind of block.

        `windowed` says whether that kind has the sliding window, and `turns` whether it has rotary
        positions.
        """
        config, turn = self.config, None
        if self.positions is None:
            turn = rotation(config, indices, real, windowed=windowed, turns=turns)
        # Scanned blocks share one program, so all of them get a `Window` if any has one, and a
        # flag in it says whether it applies. `share` is the share of blocks where it does.
        share = sum(config.windowed) / config.layers if config.scan_layers else float(windowed)
        if config.window and share and (mask.start is not None or indices.shape[1] > config.window):
            mask = dataclasses.replace(mask, window=Window(config.window, share, windowed))
        return Positions(mask, turn, real, indices)

    def _look_up(self, ids: jax.Array) -> jax.Array:
        """Returns the float32 embeddings of `ids`, `(batch, tokens, width)`."""
        # The table is read in float32, since the backward pass sums a frequent token's gradients,
        # and a bfloat16 sum would lose most of them.
        table = self.tokens.embedding[...].astype(jnp.float32)
        if splits("embed") > 1 and splits("vocab") > 1:
            # Gather the table's width first. With a table that is sharded along both axes, XLA
            # would give every device the whole batch's embeddings.
            table = constrain(table, "vocab", None)
        return constrain(jnp.take(table, ids, axis=0), "batch", None, None)

    def _logits(self, features: jax.Array) -> jax.Array:
        """Applies the head to `(batch, tokens, width)`, and cuts off the vocabulary's padding."""
        vocab_size = self.config.vocab_size
        return losses.token_logits(features, self._head_table, vocab_size)[..., :vocab_size]

    def _score(self, batch: losses.Batch) -> tuple[Output, dict[str, jax.Array]]:
        """Runs a batch, and returns the transformer's output and the sums that `score` reports."""
        output = self._transform(batch["inputs"], batch.get("positions"), batch=batch)
        features = output.features
        targets, mask = losses.labels_and_mask(batch, "targets", features.shape[:2])
        with jax.named_scope("head"):
            loss = losses.token_loss(
                features, self._head_table, targets, mask, self.config.vocab_size
            )
        return output, {"loss": loss, "count": mask.sum()}


def _bear_on_a_target(weights: jax.Array, positions: jax.Array) -> jax.Array:
    """Marks the tokens that some target with a nonzero weight can see. All others are padding.

    The result and `weights` are `(batch, tokens)`. `positions` has each token's place in its
    document. A masked prompt is therefore no padding, since the answer after it sees it.
    """
    index = jnp.arange(weights.shape[1])[None]
    earliest_seen = jnp.where(weights != 0, index - positions, index.size)
    return jax.lax.cummin(earliest_seen, axis=1, reverse=True) <= index
