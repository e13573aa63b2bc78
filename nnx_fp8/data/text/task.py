"""The `Task` of plain text, for one corpus or a mix, and the base class that chats share.

`train-gpt` and `eval-model` open it through `chat/task.py`. It loads each corpus with `load_text`,
has `roster.py` keep them apart, and takes its rows from `windows.py`.
"""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import grain

from nnx_fp8.data import cache, holding_out, messages, mixing, order, roster, versions
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.options import TextOptions
from nnx_fp8.data.order import Shard
from nnx_fp8.data.reading import Rows
from nnx_fp8.data.task import Task
from nnx_fp8.data.text.loading import TextData, apart_from, load_text
from nnx_fp8.data.text.tokenizer import CharTokenizer, Tokenizer
from nnx_fp8.data.text.windows import Windows, text_batches, text_eval_batches, windows_in
from nnx_fp8.errors import printable


class LanguageTask(Task):
    """The base of the text and chat tasks, which mixes and evaluates their corpora's rows."""

    options: TextOptions
    tokenizer: Tokenizer
    unit = "tokens"
    context: int
    """The number of tokens in a row."""
    masks_attention = False
    """Whether its rows hold several documents that must not see each other."""

    @abc.abstractmethod
    def largest_id(self) -> int:
        """Returns the largest token id in the data, for which it reads all of it."""

    def sample_prompt(self) -> list[int]:
        """Returns the prompt's ids for the sample that ends a run. Plain text has none."""
        return []

    def batches(self, batch_size: int, *, seed: int, shard: Shard = (0, 1)) -> grain.MapDataset:
        def rows_of(index: int, seed: int) -> Rows:
            with self._about(index):
                return self._rows_of(index, seed)

        return self._reading(batch_size, seed).batches(rows_of, batch_size, shard)

    def held_out(self, batch_size: int, *, shard: Shard = (0, 1)) -> grain.MapDataset:
        return mixing.interleaved([*self.held_out_parts(batch_size, shard=shard).values()])

    def held_out_parts(
        self, batch_size: int, *, shard: Shard = (0, 1)
    ) -> dict[str, grain.MapDataset]:
        """Returns the evaluation batches of each corpus, by name. A lone corpus is named "".

        A corpus that joined later is left out if the earlier ones train on all that it held out.
        """
        members, parts = self._reading(batch_size).members, {}
        first = min(member.joined for member in members)
        for index, member in enumerate(members):
            if member.joined == first or self._holds_out_any(index):
                with self._about(index):
                    batches = self._held_out_of(index, batch_size, shard)
                name = member.name if members[1:] else ""
                parts[name] = order.first_rows(batches, member.scored, batch_size, shard)
        return parts

    @abc.abstractmethod
    def _rows_of(self, index: int, seed: int) -> Rows:
        """Returns the function that gives corpus `index`'s training rows, shuffled by `seed`."""

    @abc.abstractmethod
    def _held_out_of(self, index: int, batch_size: int, shard: Shard) -> grain.MapDataset:
        """Returns all the evaluation batches of corpus `index`."""

    @abc.abstractmethod
    def _holds_out_any(self, index: int) -> bool:
        """Whether corpus `index` has a held-out token to score."""

    def _about(self, index: int) -> Any:
        """Returns a context that, in a mix, puts corpus `index`'s path before a `DataError`."""
        return messages.about(self.options.entries()[index].path if self.members[1:] else None)

    def _digest_of_mix(self) -> str:
        """Returns a digest of each corpus's training data, its share, and when it joined."""
        trained, shares, joined = zip(
            *((x.trained, x.share, x.joined) for x in self.members), strict=True
        )
        return cache.digest(trained, shares, *([joined] if any(joined) else []))

    def _describe(self, sets: Sequence[Any], fingerprint: str, context: int, version: int) -> None:
        """Sets the `Task` fields that describe the data, such as `summary` and `metadata`."""
        tokenizer, options, lines = self.tokenizer, self.options, []
        for entry, member, own in zip(options.entries(), self.members, sets, strict=True):
            total, *details = own.summary()
            title = f"{entry.path} gives {member.share / mixing.PERIOD:.2%} of the rows: "
            lines += [printable(title if sets[1:] else "") + total, *details]
        self.summary = [*lines, *versions.notes(version)]
        self.fingerprint, self.context, self.units_per_example = fingerprint, context, context
        self.settings = {
            "tokenizer": f"{tokenizer.vocab_size} ids, {tokenizer.fingerprint[:16]}",
            "eval_batches": options.eval_batches,
            "mask_documents": options.mask_documents,
        }
        newer = [name for name in ("mix", "mask_documents") if getattr(options, name)]
        origin = self._origin(version, "encoding", "text_field", *newer)
        self.metadata = {"tokenizer": tokenizer.to_dict(), "data": origin}
        if self.masks_attention:
            self.microbatch_weight = lambda batch: batch["mask"].sum()


class TextTask(LanguageTask):
    """The task of predicting the next token, in windows of `context` tokens of a corpus or a mix.

    `past` has the corpora of the run that is resumed or started from. Further keywords go to
    `load_text`, and override the options of the same names.
    """

    def __init__(
        self,
        options: TextOptions,
        *,
        context: int,
        version: int = versions.CURRENT,
        past: roster.Past | None = None,
        **more: Any,
    ) -> None:
        keywords = options.for_reading(**more, find_documents=options.mask_documents)
        load = functools.partial(_load, keywords=keywords | {"version": version})
        self.members, texts, self.options = roster.assemble(
            options,
            roster.Kind(load, apart_from, _unseen_by),
            past or roster.Past(),
            cuts_first_sets=version >= versions.KEEPS_APART,
        )
        self._texts: list[TextData] = texts
        self.tokenizer, self.masks_attention = texts[0].tokenizer, options.mask_documents

        trained = [text for text, x in zip(texts, self.members, strict=True) if x.share]
        self.epoch_size = sum(windows_in(text.train, context) for text in trained)
        digest = self._digest_of_mix() if texts[1:] else texts[0].fingerprint
        train, val = sum(len(t.train) for t in texts), sum(len(t.val) for t in texts)
        self._describe(texts, f"{train} + {val} tokens, {digest[:16]}", context, version)

    def batches(self, batch_size: int, *, seed: int, shard: Shard = (0, 1)) -> grain.MapDataset:
        """Returns endless training batches. A lone corpus gets them faster, by `text_batches`."""
        if self._texts[1:]:
            return super().batches(batch_size, seed=seed, shard=shard)
        reading = self._reading(batch_size, seed)
        return text_batches(
            self._texts[0].train,
            context=self.context,
            batch_size=batch_size,
            seed=reading.members[0].seed,
            shard=shard,
            starts=self._texts[0].train_starts,
            skip=reading.members[0].read - reading.step * batch_size,
        )

    def _rows_of(self, index: int, seed: int) -> Rows:
        text = self._texts[index]
        return Windows(text.train, self.context, seed, text.train_starts).shuffled

    def _held_out_of(self, index: int, batch_size: int, shard: Shard) -> grain.MapDataset:
        ids, starts = self._texts[index].val, self._texts[index].val_starts
        return text_eval_batches(
            ids, context=self.context, batch_size=batch_size, shard=shard, starts=starts
        )

    def _holds_out_any(self, index: int) -> bool:
        return len(self._texts[index].val) > 1

    def largest_id(self) -> int:
        splits, size = [ids for t in self._texts for ids in (t.train, t.val)], 1 << 24
        return max(int(ids[i : i + size].max()) for ids in splits for i in range(0, len(ids), size))


def _load(names: Sequence[str | None], keywords: dict[str, Any]) -> list[TextData]:
    """Loads several corpora under one tokenizer. For "char", that has all of their characters."""
    texts = [load_text(name, **keywords) for name in names]
    tokenizers = [text.tokenizer for text in texts]
    if len({tokenizer.fingerprint for tokenizer in tokenizers}) > 1:
        alphabets = [t.alphabet for t in tokenizers if isinstance(t, CharTokenizer)]
        if len(alphabets) < len(texts) or keywords["tokenizer"] != "char":
            raise DataError("The corpora of `mix` have different tokenizers. Name one `tokenizer`.")
        joint = CharTokenizer("".join(sorted(set().union(*alphabets))))
        keywords = {**keywords, "tokenizer": joint}
        texts = [load_text(name, **keywords) for name in names]
        if any(text.tokenizer.fingerprint != joint.fingerprint for text in texts):
            raise DataError("The token files of `mix` were made with different alphabets.")
    return texts


def _unseen_by(text: TextData, others: Sequence[TextData]) -> TextData:
    """Returns `text` with everything that the `others` train on cut from its held-out ids."""
    whole = text._splits[1]
    val = holding_out.unseen_by(whole, [other._splits[0] for other in others])
    if len(val) == len(whole):
        return text
    cut = f"Not scored, since an earlier corpus trains on them: {len(whole) - len(val):,}."
    starts = None if text.val_starts is None else val.starts
    return dataclasses.replace(text, val=val.ids, val_starts=starts, _details=(*text._details, cut))
