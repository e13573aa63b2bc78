"""Tasks whose batches are random, with the keys, shapes and dtypes of the real data's.

The dry run and the benchmark use them in place of the tasks in `nnx_fp8.data`, so that they compile
the real step without reading any data.
"""

import abc
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from nnx_fp8 import buckets
from nnx_fp8.data.options import ImageOptions, TextOptions
from nnx_fp8.data.task import Task
from nnx_fp8.errors import UserError
from nnx_fp8.models.config import GPTConfig, ViTConfig

if TYPE_CHECKING:
    import grain

_DOCUMENT_TOKENS = 2048


class Synthetic(Task):
    """A Task that reads no data, and whose every batch is the same random `example`."""

    fingerprint = "synthetic"
    summary: Sequence[str] = ()
    settings: Mapping[str, Any] = {}
    metadata: Mapping[str, Any] = {}

    @abc.abstractmethod
    def example(self, batch_size: int) -> dict[str, np.ndarray]:
        """Returns a training batch, with the keys, shapes and dtypes of the real Task's."""

    def batches(self, batch_size: int, **_: Any) -> "grain.MapDataset":
        return self.held_out(batch_size).repeat()

    def held_out(self, batch_size: int, **_: Any) -> "grain.MapDataset":
        import grain

        return grain.MapDataset.source([self.example(batch_size)])


class SyntheticText(Synthetic):
    """A text Task of random token ids. If `packed`, each row holds documents of 2,048 tokens."""

    unit = "tokens"

    def __init__(self, options: TextOptions, config: GPTConfig, *, packed: bool) -> None:
        self.options, self._config, self.units_per_example = options, config, config.context
        self.masks_attention = packed
        if packed:
            self.microbatch_weight = lambda batch: batch["mask"].sum()

    def example(self, batch_size: int) -> dict[str, np.ndarray]:
        shape = batch_size, self._config.context
        rng = np.random.default_rng(0)
        inputs, targets = rng.integers(self._config.vocab_size, size=(2, *shape), dtype=np.int32)
        batch = {"inputs": inputs, "targets": targets}
        if not self.masks_attention:
            return batch
        positions = np.broadcast_to(np.arange(shape[1], dtype=np.int32) % _DOCUMENT_TOKENS, shape)
        return batch | {"positions": positions, "mask": np.ones(shape, np.float32)}


def holds_chats(options: TextOptions) -> bool:
    """Returns whether any corpus of `options` holds chats, judging by its first row.

    Data that is in a bucket, or cannot be read, is taken for plain text.
    """
    from nnx_fp8.data.text import corpus
    from nnx_fp8.data.text import loading as text
    from nnx_fp8.data.text.layout import Layout

    field = options.text_field or "text"

    def is_chat(data: str | None) -> bool:
        if data in (None, "tinyshakespeare") or buckets.is_url(data):
            return False
        try:
            corpora = Layout(options.encoding, field, ()).corpora(text.locate(data, None, 1), 1)
            fields = corpus.first_fields(corpora[0].sources[0])
        except (UserError, IndexError):
            return False
        is_text = field in fields and not corpus.is_chat([field])
        return corpus.is_chat(fields) and not is_text

    return any(is_chat(data) for data, _ in options.corpora())


class SyntheticImages(Synthetic):
    """An image Task that repeats one random image, with the real augmentation on the device."""

    unit = "images"
    options: ImageOptions

    def __init__(self, options: ImageOptions, config: ViTConfig) -> None:
        self.options, self._config = options, config

    def example(self, batch_size: int) -> dict[str, np.ndarray]:
        from nnx_fp8.data.images import augmentation, blending

        size, rows = self._config.image_size, np.arange(batch_size, dtype=np.int32)
        shape = size, size, self._config.channels
        image = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        images = np.broadcast_to(image, (batch_size, *shape))  # A large batch takes no memory.
        moves = augmentation.draw(self.options.augment, size, 0, rows)
        moves |= blending.draw(self.options, size, 0, 0, batch_size)
        return {"images": images, "labels": rows % self._config.classes, **moves}

    def on_device(self, batch: Mapping[str, jax.Array]) -> Mapping[str, jax.Array]:
        from nnx_fp8.data.images import augmentation, blending

        channels = self._config.channels
        batch = augmentation.on_device(batch, [0.5] * channels, [0.25] * channels)
        return blending.on_device(batch, self._config.classes, self.options.label_smoothing)
