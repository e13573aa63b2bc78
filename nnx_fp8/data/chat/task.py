"""The Task of chat data, and the choice between it and plain text."""

import functools
from typing import Any

import grain

from nnx_fp8.data import cache, messages, versions
from nnx_fp8.data.chat.loading import LONGEST_FITTED as LONGEST_FITTED
from nnx_fp8.data.chat.loading import apart_from, load_chats, with_context
from nnx_fp8.data.chat.packing import chat_batches, chat_eval_batches
from nnx_fp8.data.mixing import Mix, seed_of
from nnx_fp8.data.options import TextOptions
from nnx_fp8.data.order import Shard
from nnx_fp8.data.text.corpus import ChatRowError
from nnx_fp8.data.text.task import LanguageTask, TextTask


def open_language_task(
    options: TextOptions, *, longest: int | None = None, **keywords: Any
) -> LanguageTask:
    """A `TextTask`, or a `ChatTask` if the rows turn out to be chats. It takes their keywords."""
    try:
        return TextTask(options, **keywords)
    except ChatRowError:
        pass
    return ChatTask(options, longest=longest, **keywords)


class ChatTask(LanguageTask):
    """Predicting the assistant's turns, in rows that are packed with whole conversations.

    The keywords are those of `load_chats`, and take the place of the options of their names.
    """

    masks_attention = True

    def __init__(self, options: TextOptions, version: int = versions.CURRENT, **more: Any) -> None:
        self._mix = mix = Mix(options.corpora())
        keywords = options.for_reading(**more)
        sets = [load_chats(name, version=version, **keywords) for name in mix.names]
        context, fingerprint = max(chats.context for chats in sets), sets[0].fingerprint
        if sets[1:]:
            for index, name in enumerate(mix.names):
                with messages.about(name):
                    apart = apart_from(sets[index], sets[:index] + sets[index + 1 :])
                sets[index] = with_context(apart, context)
            digest = cache.digest([chats.fingerprint for chats in sets], mix.counts.tolist())
            fingerprint = f"{len(sets)} sets of chats, {digest[:16]}"
        self._sets, self.options, self.tokenizer = sets, options, sets[0].tokenizer
        self.summary = mix.summary([chats.summary() for chats in sets])
        self.epoch_size = sum(len(chats.train.rows) for chats in sets)
        self._describe(fingerprint, context, version)

    def batches(self, batch_size: int, *, seed: int, shard: Shard = (0, 1)) -> grain.MapDataset:
        if len(self._sets) == 1:
            return chat_batches(self._sets[0].train, batch_size=batch_size, seed=seed, shard=shard)
        parts = []
        for index, (name, chats) in enumerate(zip(self._mix.names, self._sets, strict=True)):
            with messages.about(name):
                chats.train.require_rows("training")
            parts.append(functools.partial(chats.train.shuffled, seed=seed_of(index, seed)))
        return self._mix.batches(parts, batch_size, shard)

    def held_out(self, batch_size: int, *, shard: Shard = (0, 1)) -> grain.MapDataset:
        def batches_of(index: int) -> grain.MapDataset:
            return chat_eval_batches(self._sets[index].val, batch_size=batch_size, shard=shard)

        return self._mix.held_out(batches_of, self.options.eval_batches)

    def largest_id(self) -> int:
        return max(int(s.ids.max(initial=0)) for c in self._sets for s in (c.train, c.val))

    def sample_prompt(self) -> list[int]:
        return self._sets[0].held_out_prompt()
