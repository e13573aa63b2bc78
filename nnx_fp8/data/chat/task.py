"""The Task of chat data, and the choice between it and plain text."""

from typing import Any

import grain

from nnx_fp8.data import versions
from nnx_fp8.data.chat.loading import load_chats
from nnx_fp8.data.options import TextOptions
from nnx_fp8.data.order import Shard, first
from nnx_fp8.data.text.corpus import ChatRowError
from nnx_fp8.data.text.task import LanguageTask, TextTask

LONGEST_FITTED = 8192
"""The most tokens to which a context that nobody chose grows, to hold long chats."""


def open_language_task(
    options: TextOptions, *, longest: int | None = None, **keywords: Any
) -> LanguageTask:
    """A `TextTask`, or a `ChatTask` if the rows turn out to be chats. It takes their keywords."""
    try:
        return TextTask(options, **keywords)
    except ChatRowError:
        if options.mix:
            raise
    return ChatTask(options, longest=longest, **keywords)


class ChatTask(LanguageTask):
    """Predicting the assistant's turns, in rows that are packed with whole conversations.

    The keywords are those of `load_chats`, and take the place of the options of their names.
    """

    masks_attention = True

    def __init__(self, options: TextOptions, version: int = versions.CURRENT, **more: Any) -> None:
        self._chats = load_chats(options.data, version=version, **options.for_reading(**more))
        self.options, self.tokenizer = options, self._chats.tokenizer
        self.summary = self._chats.summary()
        self._describe(self._chats.fingerprint, self._chats.train.context, version)

    def batches(self, batch_size: int, *, seed: int, shard: Shard = (0, 1)) -> grain.MapDataset:
        return self._chats.train.batches(batch_size, seed, shard)

    def held_out(self, batch_size: int, *, shard: Shard = (0, 1)) -> grain.MapDataset:
        return first(self._chats.val.eval_batches(batch_size, shard), self.options.eval_batches)

    def largest_id(self) -> int:
        return max(int(split.ids.max(initial=0)) for split in (self._chats.train, self._chats.val))

    def sample_prompt(self) -> list[int]:
        return self._chats.held_out_prompt()
