"""The `Task` of chat data, and the choice between it and plain text.

`train-gpt` and `eval-model` call `open_language_task`. `ChatTask` loads each corpus with
`load_chats`, and leaves the mixing to its base class in `text/task.py`.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import grain
import numpy as np

from nnx_fp8.data import roster, versions
from nnx_fp8.data.chat.loading import LONGEST_FITTED as LONGEST_FITTED
from nnx_fp8.data.chat.loading import ChatData, apart_from, load_chats, with_context
from nnx_fp8.data.chat.packing import chat_eval_batches
from nnx_fp8.data.options import TextOptions
from nnx_fp8.data.order import Shard
from nnx_fp8.data.reading import Rows
from nnx_fp8.data.text.corpus import ChatRowError
from nnx_fp8.data.text.task import LanguageTask, TextTask


def open_language_task(
    options: TextOptions, *, longest: int | None = None, **keywords: Any
) -> LanguageTask:
    """Opens the data as a `TextTask`, or as a `ChatTask` if its rows turn out to be chats.

    `keywords` go to either. `longest` is for chats only, as in `load_chats`.
    """
    try:
        return TextTask(options, **keywords)
    except ChatRowError:
        pass
    return ChatTask(options, longest=longest, **keywords)


class ChatTask(LanguageTask):
    """The task of predicting the assistant's turns, in rows packed with whole conversations.

    `past` has the corpora of the run that is resumed or started from. Further keywords go to
    `load_chats`, and override the options of the same names.
    """

    masks_attention = True

    def __init__(
        self,
        options: TextOptions,
        version: int = versions.CURRENT,
        past: roster.Past | None = None,
        **more: Any,
    ) -> None:
        def load(names: Sequence[str | None]) -> list[ChatData]:
            return [load_chats(x, version=version, **options.for_reading(**more)) for x in names]

        kind = roster.Kind(load, apart_from, _unseen_by)
        self.members, sets, self.options = roster.assemble(options, kind, past or roster.Past())
        context, fingerprint = max(chats.context for chats in sets), sets[0].fingerprint
        if sets[1:]:
            sets = [with_context(chats, context) for chats in sets]
            fingerprint = f"{len(sets)} sets of chats, {self._digest_of_mix()[:16]}"
        self._sets: list[ChatData] = sets
        self.tokenizer = sets[0].tokenizer
        trained = [chats for chats, x in zip(sets, self.members, strict=True) if x.share]
        self.epoch_size = sum(len(chats.train.rows) for chats in trained)
        self._describe(sets, fingerprint, context, version)

    def _rows_of(self, index: int, seed: int) -> Rows:
        self._sets[index].train.require_rows("training")
        return functools.partial(self._sets[index].train.shuffled, seed=seed)

    def _held_out_of(self, index: int, batch_size: int, shard: Shard) -> grain.MapDataset:
        return chat_eval_batches(self._sets[index].val, batch_size=batch_size, shard=shard)

    def _holds_out_any(self, index: int) -> bool:
        return bool(self._sets[index].val.rows)

    def largest_id(self) -> int:
        return max(int(s.ids.max(initial=0)) for c in self._sets for s in (c.train, c.val))

    def sample_prompt(self) -> list[int]:
        return self._sets[0].held_out_prompt()


def _unseen_by(chats: ChatData, others: Sequence[ChatData]) -> ChatData:
    """Returns `chats` without the held-out chats that one of the `others` trains on."""
    whole = chats._splits[1]
    seen = np.isin(whole.keys, np.concatenate([other._splits[0].keys for other in others]))
    if not seen.any():
        return chats
    val = dataclasses.replace(whole[np.flatnonzero(~seen)].examples, context=chats.context)
    note = f"Not scored, since an earlier set trains on them: {seen.sum():,}."
    return dataclasses.replace(chats, val=val, _details=[*chats._details, note])
