"""The image classifier: a vision transformer."""

import jax
import jax.numpy as jnp
from flax import nnx

from nnx_fp8.errors import UserError
from nnx_fp8.models import losses
from nnx_fp8.models.card import ZooModel
from nnx_fp8.models.config import ViTConfig
from nnx_fp8.models.layers import Projection, cast_params, normal
from nnx_fp8.models.positions import Positions
from nnx_fp8.models.transformer import Output, Transformer
from nnx_fp8.ops.attention import Mask
from nnx_fp8.recipes import RecipeLike, resolve
from nnx_fp8.sharding import annotate, constrain


class ViT(ZooModel):
    """A vision transformer whose blocks' linear layers are FP8. It classifies from a class token.

    The patch embedding, norms, softmax and the head stay out of FP8. `recipe=None` is the plain
    baseline, with the same parameters and initial values. With `classes=0` it is a bare backbone,
    which has only `features`.

    A batch is `{"images": normalized NHWC, "labels": [batch]}`, and optionally a `"mask"` that
    weighs the images. The loss takes soft `"targets"`, `[batch, classes]`, if the batch has them.
    """

    config_class = ViTConfig

    def __init__(self, config: ViTConfig, recipe: RecipeLike = "delayed", *, rngs: nnx.Rngs):
        def head(inputs: int) -> Projection:
            layer = Projection(inputs, config.classes, std=config.init_std, rngs=rngs)
            annotate(layer.kernel, "embed", None)
            return layer

        def rows(count: int) -> nnx.Param:
            return nnx.Param(normal(config.init_std)(rngs.params(), (count, config.width)))

        self.config, variant = config, config.variant
        pixels = config.patch_size**2 * config.channels
        self.patches = Projection(pixels, config.width, std=pixels**-0.5, rngs=rngs)
        self.class_token = nnx.Param(jnp.zeros(config.width, jnp.float32))
        self.positions = rows(config.class_tokens + config.patches)
        self.transformer = Transformer(config, recipe=resolve(recipe), rngs=rngs)
        inputs = config.width * (2 if variant.readout == "class_and_mean" else 1)
        self.head = head(inputs) if config.classes else None
        if variant.readout == "two_heads" and config.classes:
            self.distillation_head = head(inputs)
        if variant.distillation_token:
            self.distillation_token = nnx.Param(jnp.zeros(config.width, jnp.float32))
        if variant.mask_token:
            self.mask_token = nnx.Param(jnp.zeros(config.width, jnp.float32))
        if variant.registers:
            self.registers = rows(variant.registers)
        annotate(self.patches.kernel, None, "embed")
        cast_params(self, config.param_dtype)

    def __call__(self, images: jax.typing.ArrayLike) -> jax.Array:
        """Float32 logits, `[batch, classes]`, for normalized NHWC images."""
        return self._classify(images)[0]

    def features(self, images: jax.typing.ArrayLike, *, all_tokens: bool = False) -> jax.Array:
        """Float32 embeddings, `[batch, width]`: each image's class token, after the last norm.

        With `all_tokens` they are `[batch, tokens, width]`, as transformers' `last_hidden_state`.
        The patches are the last `config.patches` tokens, row by row.
        """
        tokens = self._encode(images).features.astype(jnp.float32)
        return tokens if all_tokens else tokens[:, 0]

    def loss(self, batch: losses.Batch) -> jax.Array:
        """What training minimizes: the mean cross-entropy, and the experts' balancing loss."""
        return self.loss_and_metrics(batch)[0]

    def loss_and_metrics(self, batch: losses.Batch) -> tuple[jax.Array, dict[str, jax.Array]]:
        """`loss`, and what a run logs beside it: the largest and the smallest expert's load."""
        _, weights = losses.labels_and_mask(batch, "labels", jnp.shape(batch["images"])[:1])
        logits, output = self._classify(batch["images"], weights != 0)
        return losses.class_loss(logits, batch) + output.balance_loss, output.metrics

    def score(self, batch: losses.Batch) -> dict[str, jax.Array]:
        """Sums that add up over batches: `"loss"` and `"correct"`, of `"count"` images.

        With over five classes, `"in_top5"` counts the labels that are among the five likeliest.
        """
        return losses.class_scores(self(batch["images"]), batch)

    def _classify(
        self, images: jax.typing.ArrayLike, real: jax.Array | None = None
    ) -> tuple[jax.Array, Output]:
        if self.head is None:
            raise UserError(
                "This ViT is a backbone without a head, so it has no logits. Use its `features`, "
                "or train a head with train-vit --init-from."
            )
        output, readout = self._encode(images, real), self.config.variant.readout

        def mean_of(start: int, count: int = 1) -> jax.Array:
            tokens = output.features[:, start : start + count].astype(jnp.float32)
            # Or the gradient would take the layout of the head's kernel, and be gathered whole.
            return constrain(tokens.mean(axis=1), "batch", None)

        features = mean_of(0)
        if readout == "two_heads":
            return (self.head(features) + self.distillation_head(mean_of(1))) / 2, output
        if readout == "class_and_mean":
            patches = mean_of(self.config.tokens - self.config.patches, self.config.patches)
            features = constrain(jnp.concatenate([features, patches], axis=1), "batch", None)
        return self.head(features), output

    def _encode(self, images: jax.typing.ArrayLike, real: jax.Array | None = None) -> Output:
        """The transformer's output. `real` is false for the images that only pad a batch."""

        def for_each_image(param: nnx.Param) -> jax.Array:
            rows = jnp.atleast_2d(param[...].astype(jnp.float32))
            return jnp.broadcast_to(rows, (len(patches), *rows.shape))

        variant, first = self.config.variant, self.config.class_tokens
        patches = self.patches(self._cut_patches(jnp.asarray(images))).astype(jnp.float32)
        own = [self.class_token, *([self.distillation_token] if variant.distillation_token else [])]
        x = jnp.concatenate([*map(for_each_image, own), patches], axis=1)
        x += self.positions[...][None].astype(x.dtype)
        if variant.registers:
            x = jnp.concatenate(
                [x[:, :first], for_each_image(self.registers), x[:, first:]], axis=1
            )
        real = None if real is None else jnp.broadcast_to(real[:, None], x.shape[:2])
        return self.transformer(x, Positions(Mask(causal=False), real=real))

    def _cut_patches(self, images: jax.Array) -> jax.Array:
        """`[batch, patches, pixels]`, row by row. A matmul on these is the strided convolution."""
        size, patch, channels = self.config.image_size, self.config.patch_size, self.config.channels
        if images.shape[1:] != (size, size, channels) or jnp.issubdtype(images.dtype, jnp.integer):
            raise UserError(
                f"Images must be normalized floats of [batch, {size}, {size}, {channels}], not "
                f"{images.dtype} of {list(images.shape)}."
            )
        grid = images.reshape(len(images), size // patch, patch, size // patch, patch * channels)
        patches = grid.swapaxes(2, 3).reshape(len(images), self.config.patches, patch**2 * channels)
        return patches.astype(self.config.dtype)
