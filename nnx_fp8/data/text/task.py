"""The Task of plain text: one corpus, or several of which each gives its share of the rows."""

import abc
from collections.abc import Sequence
from typing import Any

import grain
import numpy as np

from nnx_fp8.data import cache, messages, order, versions
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.options import TextOptions
from nnx_fp8.data.order import Shard
from nnx_fp8.data.task import Task
from nnx_fp8.data.text.loading import TextData, apart_from, load_text
from nnx_fp8.data.text.tokenizer import CharTokenizer, Tokenizer
from nnx_fp8.data.text.windows import Windows, text_batches, text_eval_batches
from nnx_fp8.errors import one_line

# The corpora take turns in a pattern that repeats after this many rows.
PERIOD = 10_000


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
        self._names, weights = zip(*options.corpora(), strict=True)
        shares = np.cumsum([0, *weights]) / sum(weights)
        self._counts = np.diff(np.rint(shares * PERIOD)).astype(np.int64)  # Rows in a period.
        if not self._counts.all():
            raise DataError(f"Each weight in `mix` must be at least 1/{PERIOD:,} of their sum.")
        keywords = options.for_reading(**more) | {"find_documents": options.mask_documents}
        self._texts = texts = _load(self._names, version, keywords)
        self.options, self.tokenizer = options, texts[0].tokenizer
        self.masks_attention = options.mask_documents

        self.summary = []
        for name, text, count in zip(self._names, texts, self._counts, strict=True):
            total, *details = text.summary()
            title = f"{name} gives {count / PERIOD:.2%} of the rows: " if texts[1:] else ""
            self.summary += [one_line(title) + total, *details]
        digests = [text.fingerprint for text in texts]
        digest = cache.digest(digests, self._counts.tolist()) if digests[1:] else digests[0]
        train, val = sum(len(t.train) for t in texts), sum(len(t.val) for t in texts)
        self._describe(f"{train} + {val} tokens, {digest[:16]}", context, version)

    def batches(self, batch_size: int, *, seed: int, shard: Shard = (0, 1)) -> grain.MapDataset:
        """For a mix as for one text, batch k depends on the seed and k alone."""
        context, counts = self.context, self._counts
        if len(self._texts) == 1:
            ids, starts = self._texts[0].train, self._texts[0].train_starts
            return text_batches(
                ids, context=context, batch_size=batch_size, seed=seed, shard=shard, starts=starts
            )
        windows = []
        for index, (name, text) in enumerate(zip(self._names, self._texts, strict=True)):
            own_seed = seed + (index << 32)
            with messages.about(name):
                windows.append(Windows(text.train, context, own_seed, text.train_starts))
        rows, (corpora, turns) = order.shard_rows(batch_size, shard), _pattern(counts)

        def batch(k: int) -> order.Batch:
            periods, places = np.divmod(k * batch_size + rows, PERIOD)
            chosen = corpora[places]
            numbers = periods * counts[chosen] + turns[places]
            parts = [w.batch(w.firsts(numbers[chosen == i])) for i, w in enumerate(windows)]
            back = np.argsort(np.argsort(chosen, kind="stable"))
            return {key: np.concatenate([part[key] for part in parts])[back] for key in parts[0]}

        return order.dataset(batch)

    def held_out(self, batch_size: int, *, shard: Shard = (0, 1)) -> grain.MapDataset:
        """Batches of each corpus in turn. Each gets its share of `eval_batches`, or one."""
        parts = []
        sizes: dict[str, Any] = {"context": self.context, "batch_size": batch_size, "shard": shard}
        for name, text, count in zip(self._names, self._texts, self._counts, strict=True):
            most = self.options.eval_batches
            if most is not None and most > 0:
                most = max(round(most * count / PERIOD), 1)
            with messages.about(name if self._texts[1:] else None):
                parts.append(
                    text_eval_batches(text.val, **sizes, max_batches=most, starts=text.val_starts)
                )
        corpora, turns = _pattern(np.array([len(part) for part in parts]))
        return order.dataset(lambda k: parts[corpora[k]][int(turns[k])], len(corpora))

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


def _pattern(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Spreads each corpus's turns evenly. Gives each place's corpus, and that turn's number."""
    corpora = np.repeat(np.arange(len(counts)), counts)
    turns = np.concatenate([np.arange(count) for count in counts])
    in_order = np.argsort((turns + 0.5) / counts[corpora], kind="stable")
    return corpora[in_order], turns[in_order]
