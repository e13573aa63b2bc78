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
    baseline, with the same parameters and initial values.

    A batch is `{"images": normalized NHWC, "labels": [batch]}`, and optionally a `"mask"` that
    weighs the images.
    """

    config_class = ViTConfig

    def __init__(self, config: ViTConfig, recipe: RecipeLike = "delayed", *, rngs: nnx.Rngs):
        self.config = config
        pixels = config.patch_size**2 * config.channels
        self.patches = Projection(pixels, config.width, std=pixels**-0.5, rngs=rngs)
        self.class_token = nnx.Param(jnp.zeros(config.width, jnp.float32))
        self.positions = nnx.Param(
            normal(config.init_std)(rngs.params(), (1 + config.patches, config.width))
        )
        self.transformer = Transformer(config, recipe=resolve(recipe), rngs=rngs)
        self.head = Projection(config.width, config.classes, std=config.init_std, rngs=rngs)
        annotate(self.patches.kernel, None, "embed")
        annotate(self.head.kernel, "embed", None)
        cast_params(self, config.param_dtype)

    def __call__(self, images: jax.typing.ArrayLike) -> jax.Array:
        """Float32 logits, `[batch, classes]`, for normalized NHWC images."""
        return self._classify(images)[0]

    def loss(self, batch: losses.Batch) -> jax.Array:
        """What training minimizes: the mean cross-entropy, and the experts' balancing loss."""
        return self.loss_and_metrics(batch)[0]

    def loss_and_metrics(self, batch: losses.Batch) -> tuple[jax.Array, dict[str, jax.Array]]:
        """`loss`, and what a run logs beside it: the largest and the smallest expert's load."""
        _, weights = losses.labels_and_mask(batch, "labels", jnp.shape(batch["images"])[:1])
        logits, output = self._classify(batch["images"], weights != 0)
        sums = _score(logits, batch)
        return losses.mean_loss(sums["loss"], sums["count"]) + output.balance_loss, output.metrics

    def score(self, batch: losses.Batch) -> dict[str, jax.Array]:
        """Sums that add up over batches: `"loss"` and `"correct"`, of `"count"` images."""
        return _score(self(batch["images"]), batch)

    def _classify(
        self, images: jax.typing.ArrayLike, real: jax.Array | None = None
    ) -> tuple[jax.Array, Output]:
        x = self.patches(self._cut_patches(jnp.asarray(images)))
        class_token = jnp.broadcast_to(
            self.class_token[...].astype(jnp.float32), (len(x), 1, self.config.width)
        )
        x = jnp.concatenate([class_token, x.astype(jnp.float32)], axis=1)
        real = None if real is None else jnp.broadcast_to(real[:, None], x.shape[:2])
        positions = Positions(Mask(causal=False), real=real)
        output = self.transformer(x + self.positions[...][None].astype(x.dtype), positions)
        # Or the gradient would take the layout of the head's kernel, and be gathered whole.
        features = constrain(output.features[:, 0].astype(jnp.float32), "batch", None)
        return self.head(features), output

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


def _score(logits: jax.Array, batch: losses.Batch) -> dict[str, jax.Array]:
    labels, mask = losses.labels_and_mask(batch, "labels", logits.shape[:1])
    return {
        "loss": losses.cross_entropy(logits, labels, mask),
        "correct": jnp.sum(jnp.where(logits.argmax(axis=-1) == labels, mask, 0)),
        "count": mask.sum(),
    }
