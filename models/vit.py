"""The image classifier: a vision transformer, which its config also makes a DeiT or a DINOv2.

`ViT` puts a patch embedding, class tokens and a head around the `Transformer` of `transformer.py`,
which it shares with `GPT`. The training scripts call its `loss_and_metrics`.
"""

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
    """A vision transformer that classifies square images, with FP8 linear layers in its blocks.

    The patch embedding, norms, softmax and the head stay out of FP8. `eval()` turns dropout and
    stochastic depth off, and scales each token by itself. With `config.classes=0` the model is a
    bare backbone, which gives `features` but no logits.

    Args:
        config: The architecture and dtypes, such as an entry of `VIT_PRESETS`.
        recipe: The FP8 recipe of the blocks' linear layers, as a name or a `Recipe`. `None` gives
            the baseline without FP8, which has the same parameters and initial values.
        rngs: Seeds the initial weights, and dropout and stochastic depth if the config has them.

    Examples:
        >>> from nnx_fp8.models import ViT, ViTConfig
        >>> config = ViTConfig(layers=1, heads=2, width=16, classes=10)
        >>> model = ViT(config, recipe="delayed", rngs=nnx.Rngs(0))
        >>> type(model.transformer.blocks[0].mlp.up).__name__, model.head.kernel.shape
        ('Fp8Linear', (16, 10))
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
        """Computes the class logits of a batch of images.

        Args:
            images: Normalized floats, `(batch, image_size, image_size, channels)`. For a stored
                model, `open_source(name).prepare_image(file)` makes one such image.

        Returns:
            Float32 logits, `(batch, classes)`.

        Raises:
            UserError: If the images are integers or have another shape, or the model has no head.

        Examples:
            >>> from nnx_fp8.models import ViT, ViTConfig
            >>> model = ViT(ViTConfig(layers=1, heads=2, width=16), None, rngs=nnx.Rngs(0))
            >>> model(jnp.ones((2, 28, 28, 1))).shape
            (2, 10)
        """
        return self._classify(images)[0]

    def features(self, images: jax.typing.ArrayLike, *, all_tokens: bool = False) -> jax.Array:
        """Computes an embedding of each image: its class token, after the last norm.

        It needs no head. The recipe changes the embeddings slightly, so make a search index and its
        queries in the same one.

        Args:
            images: Normalized floats, `(batch, image_size, image_size, channels)`.
            all_tokens: Return every token, like `last_hidden_state` in transformers. The class
                token comes first, then any distillation token and registers. The last
                `config.patches` tokens are the patches, row by row.

        Returns:
            Float32 embeddings, `(batch, width)`, or with `all_tokens` `(batch, tokens, width)`.

        Examples:
            >>> from nnx_fp8.models import ViT, ViTConfig
            >>> model = ViT(ViTConfig(layers=1, heads=2, width=16), None, rngs=nnx.Rngs(0))
            >>> images = jnp.ones((2, 28, 28, 1))
            >>> model.features(images).shape, model.features(images, all_tokens=True).shape
            ((2, 16), (2, 17, 16))
        """
        tokens = self._encode(images).features.astype(jnp.float32)
        return tokens if all_tokens else tokens[:, 0]

    def loss(self, batch: losses.Batch) -> jax.Array:
        """Computes the training loss: the mean cross-entropy, plus any experts' balancing loss.

        Args:
            batch: A dict with normalized `"images"`, `(batch, image_size, image_size, channels)`,
                and integer `"labels"`, `(batch,)`. An optional `"mask"`, `(batch,)`, weighs the
                images. Optional soft `"targets"`, `(batch, classes)`, take the labels' place in the
                loss, as for mixup or label smoothing.

        Returns:
            A float32 scalar, in nats per image. A label out of range makes it non-finite.

        Examples:
            An untrained model's loss is close to the logarithm of the number of classes.

            >>> from nnx_fp8.models import ViT, ViTConfig
            >>> model = ViT(ViTConfig(layers=1, heads=2, width=16), None, rngs=nnx.Rngs(0))
            >>> loss = model.loss({"images": jnp.ones((2, 28, 28, 1)), "labels": np.array([3, 7])})
            >>> bool(abs(loss - np.log(10)) < 0.5)
            True
        """
        return self.loss_and_metrics(batch)[0]

    def loss_and_metrics(self, batch: losses.Batch) -> tuple[jax.Array, dict[str, jax.Array]]:
        """Computes the training loss, and the metrics that a run logs beside it.

        Args:
            batch: `"images"` and `"labels"`, and optionally `"mask"` and `"targets"`, as for
                `loss`.

        Returns:
            What `loss` returns, and a dict of scalars. With experts the dict has
                `"largest_expert_load"` and `"smallest_expert_load"`, where 1 is an even share of
                the tokens. Without experts it is empty.

        Examples:
            >>> from nnx_fp8.models import ViT, ViTConfig
            >>> model = ViT(ViTConfig(layers=1, heads=2, width=16), None, rngs=nnx.Rngs(0))
            >>> batch = {"images": jnp.ones((2, 28, 28, 1)), "labels": np.array([3, 7])}
            >>> loss, metrics = model.loss_and_metrics(batch)
            >>> loss.shape, metrics
            ((), {})
        """
        _, weights = losses.labels_and_mask(batch, "labels", jnp.shape(batch["images"])[:1])
        logits, output = self._classify(batch["images"], weights != 0)
        return losses.class_loss(logits, batch) + output.balance_loss, output.metrics

    def score(self, batch: losses.Batch) -> dict[str, jax.Array]:
        """Computes the sums by which a batch is evaluated. Unlike means, they add up over batches.

        Args:
            batch: `"images"`, `"labels"` and optionally `"mask"`, as for `loss`. Soft `"targets"`
                are ignored.

        Returns:
            Scalars, each weighted by the mask: the summed cross-entropy, `"loss"`, the number of
                right predictions, `"correct"`, and the number of images, `"count"`. With over five
                classes, `"in_top5"` counts the labels that are among the five likeliest.

        Examples:
            >>> from nnx_fp8.models import ViT, ViTConfig
            >>> model = ViT(ViTConfig(layers=1, heads=2, width=16), None, rngs=nnx.Rngs(0))
            >>> sums = model.score({"images": jnp.ones((2, 28, 28, 1)), "labels": np.array([3, 7])})
            >>> sorted(sums), float(sums["count"])
            (['correct', 'count', 'in_top5', 'loss'], 2.0)
        """
        return losses.class_scores(self(batch["images"]), batch)

    def _classify(
        self, images: jax.typing.ArrayLike, real: jax.Array | None = None
    ) -> tuple[jax.Array, Output]:
        """Returns the logits, `(batch, classes)`, and the transformer's output that the head read.

        `real`, `(batch,)`, is false for the images that only pad a batch.
        """
        if self.head is None:
            raise UserError(
                "This ViT is a backbone without a head, so it has no logits. Use its `features`, "
                "or train a head with train-vit --init-from."
            )
        output, readout = self._encode(images, real), self.config.variant.readout

        def mean_of(start: int, count: int = 1) -> jax.Array:
            """The mean of `count` tokens from index `start` on, `(batch, width)`."""
            tokens = output.features[:, start : start + count].astype(jnp.float32)
            # Keep the result sharded by batch. Without this, its gradient would take the sharding
            # of the head's kernel, and be gathered whole.
            return constrain(tokens.mean(axis=1), "batch", None)

        features = mean_of(0)
        if readout == "two_heads":
            return (self.head(features) + self.distillation_head(mean_of(1))) / 2, output
        if readout == "class_and_mean":
            patches = mean_of(self.config.tokens - self.config.patches, self.config.patches)
            features = constrain(jnp.concatenate([features, patches], axis=1), "batch", None)
        return self.head(features), output

    def _encode(self, images: jax.typing.ArrayLike, real: jax.Array | None = None) -> Output:
        """Embeds the images' patches, puts the class tokens before them, and runs the blocks.

        `real`, `(batch,)`, is false for the images that only pad a batch, which experts pass over.
        """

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
        """Cuts images into flat patches, `(batch, patches, pixels)`, in row-major order.

        A matmul on the result equals the usual strided convolution.
        """
        size, patch, channels = self.config.image_size, self.config.patch_size, self.config.channels
        if images.shape[1:] != (size, size, channels) or jnp.issubdtype(images.dtype, jnp.integer):
            raise UserError(
                f"Images must be normalized floats of [batch, {size}, {size}, {channels}], not "
                f"{images.dtype} of {list(images.shape)}."
            )
        grid = images.reshape(len(images), size // patch, patch, size // patch, patch * channels)
        patches = grid.swapaxes(2, 3).reshape(len(images), self.config.patches, patch**2 * channels)
        return patches.astype(self.config.dtype)
