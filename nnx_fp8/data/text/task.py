"""The Task of plain text: one corpus, or several of which each gives its share of the rows."""

import abc
from collections.abc import Sequence
from typing import Any

import grain

from nnx_fp8.data import cache, messages, versions
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.mixing import Mix, seed_of
from nnx_fp8.data.options import TextOptions
from nnx_fp8.data.order import Shard
from nnx_fp8.data.task import Task
from nnx_fp8.data.text.loading import TextData, apart_from, load_text
from nnx_fp8.data.text.tokenizer import CharTokenizer, Tokenizer
from nnx_fp8.data.text.windows import Windows, text_batches, text_eval_batches, windows_in


class LanguageTask(Task):
    """What plain text and chats have in common."""

    options: TextOptions
    tokenizer: Tokenizer
    unit = "tokens"
    context: int
    """The length of a row."""
    masks_attention = False
    """Whether its rows hold several documents that must not see each other."""

    @abc.abstractmethod
    def largest_id(self) -> int:
        """It reads all the data."""

    def sample_prompt(self) -> list[int]:
        """The ids for the trained model to continue, as a sample of what it has learned."""
        return []

    def _describe(self, fingerprint: str, context: int, version: int) -> None:
        tokenizer, options = self.tokenizer, self.options
        self.fingerprint, self.context, self.units_per_example = fingerprint, context, context
        self.summary = [*self.summary, *versions.notes(version)]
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
    """Predicting the next token, in windows of `context` tokens of one corpus or of a mix.

    The keywords are those of `load_text`, and take the place of the options of their names.
    """

    def __init__(
        self, options: TextOptions, *, context: int, version: int = versions.CURRENT, **more: Any
    ) -> None:
        self._mix = Mix(options.corpora())
        keywords = options.for_reading(**more) | {"find_documents": options.mask_documents}
        self._texts = texts = _load(self._mix.names, version, keywords)
        self.options, self.tokenizer = options, texts[0].tokenizer
        self.masks_attention = options.mask_documents

        self.summary = self._mix.summary([text.summary() for text in texts])
        self.epoch_size = sum(windows_in(text.train, context) for text in texts)
        digests = [text.fingerprint for text in texts]
        digest = cache.digest(digests, self._mix.counts.tolist()) if digests[1:] else digests[0]
        train, val = sum(len(t.train) for t in texts), sum(len(t.val) for t in texts)
        self._describe(f"{train} + {val} tokens, {digest[:16]}", context, version)

    def batches(self, batch_size: int, *, seed: int, shard: Shard = (0, 1)) -> grain.MapDataset:
        """For a mix as for one text, batch k depends on the seed and k alone."""
        context = self.context
        if len(self._texts) == 1:
            ids, starts = self._texts[0].train, self._texts[0].train_starts
            return text_batches(
                ids, context=context, batch_size=batch_size, seed=seed, shard=shard, starts=starts
            )
        parts = []
        for index, (name, text) in enumerate(zip(self._mix.names, self._texts, strict=True)):
            with messages.about(name):
                windows = Windows(text.train, context, seed_of(index, seed), text.train_starts)
            parts.append(windows.shuffled)
        return self._mix.batches(parts, batch_size, shard)

    def held_out(self, batch_size: int, *, shard: Shard = (0, 1)) -> grain.MapDataset:
        def batches_of(index: int) -> grain.MapDataset:
            ids, starts = self._texts[index].val, self._texts[index].val_starts
            return text_eval_batches(
                ids, context=self.context, batch_size=batch_size, shard=shard, starts=starts
            )

        return self._mix.held_out(batches_of, self.options.eval_batches)

    def largest_id(self) -> int:
        splits, size = [ids for t in self._texts for ids in (t.train, t.val)], 1 << 24
        return max(int(ids[i : i + size].max()) for ids in splits for i in range(0, len(ids), size))


def _load(names: Sequence[str | None], version: int, keywords: dict[str, Any]) -> list[TextData]:
    """The corpora under one tokenizer. None of them trains on what another holds out."""
    texts = [load_text(name, version=version, **keywords) for name in names]
    tokenizers = [text.tokenizer for text in texts]
    if len({tokenizer.fingerprint for tokenizer in tokenizers}) > 1:
        alphabets = [t.alphabet for t in tokenizers if isinstance(t, CharTokenizer)]
        if len(alphabets) < len(texts) or keywords["tokenizer"] != "char":
            raise DataError("The corpora of `mix` have different tokenizers. Name one `tokenizer`.")
        keywords["tokenizer"] = joint = CharTokenizer("".join(sorted(set().union(*alphabets))))
        texts = [load_text(name, version=version, **keywords) for name in names]
        if any(text.tokenizer.fingerprint != joint.fingerprint for text in texts):
            raise DataError("The token files of `mix` were made with different alphabets.")
    if texts[1:] and version >= versions.KEEPS_APART:
        for index, name in enumerate(names):
            with messages.about(name):
                texts[index] = apart_from(texts[index], texts[:index] + texts[index + 1 :])
    return texts
