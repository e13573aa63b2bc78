"""Several corpora, each of which gives its share of the rows."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import grain
import numpy as np

from nnx_fp8.data import cache, messages, order, versions
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.text.loading import TextData, apart_from, load_text
from nnx_fp8.data.text.tokenizer import CharTokenizer
from nnx_fp8.data.text.windows import Windows, text_batches, text_eval_batches

# The corpora take turns in a pattern that repeats after this many rows.
PERIOD = 10_000


@dataclasses.dataclass(frozen=True)
class Mix:
    """A single corpus is a mix too, and gives exactly the batches of `text_batches`."""

    names: Sequence[str | None]
    texts: Sequence[TextData]
    counts: np.ndarray
    """Each corpus's rows in a period."""

    @classmethod
    def load(cls, corpora: Sequence[tuple[str | None, float]], **options: Any) -> Self:
        """`corpora` are paths and weights. The options are those of `load_text`."""
        names, weights = zip(*corpora, strict=True)
        counts = np.diff(np.rint(np.cumsum([0, *weights]) / sum(weights) * PERIOD)).astype(np.int64)
        if not counts.all():
            raise DataError(f"Each weight in `mix` must be at least 1/{PERIOD:,} of their sum.")
        texts = [load_text(name, **options) for name in names]
        tokenizers = [text.tokenizer for text in texts]
        if len({tokenizer.fingerprint for tokenizer in tokenizers}) > 1:
            alphabets = [t.alphabet for t in tokenizers if isinstance(t, CharTokenizer)]
            if len(alphabets) < len(texts) or options["tokenizer"] != "char":
                raise DataError(
                    "The corpora of `mix` have different tokenizers. Name one `tokenizer`."
                )
            joint = CharTokenizer("".join(sorted(set().union(*alphabets))))
            options["tokenizer"] = joint
            texts = [load_text(name, **options) for name in names]
            if any(text.tokenizer.fingerprint != joint.fingerprint for text in texts):
                raise DataError("The token files of `mix` were made with different alphabets.")
        if texts[1:] and options.get("version", versions.CURRENT) == versions.CURRENT:
            for index, name in enumerate(names):
                with messages.about(name):
                    texts[index] = apart_from(texts[index], texts[:index] + texts[index + 1 :])
        return cls(names, texts, counts)

    @property
    def fingerprint(self) -> str:
        digests = [text.fingerprint for text in self.texts]
        digest = cache.digest(digests, self.counts.tolist()) if digests[1:] else digests[0]
        train, val = (sum(len(getattr(t, split)) for t in self.texts) for split in ("train", "val"))
        return f"{train} + {val} tokens, {digest[:16]}"

    def summary(self) -> list[str]:
        if len(self.texts) == 1:
            return self.texts[0].summary()
        lines = []
        for name, text, count in zip(self.names, self.texts, self.counts, strict=True):
            total, *details = text.summary()
            title = messages.printable(f"{name} gives {count / PERIOD:.2%} of the rows")
            lines += [f"{title}: {total}", *details]
        return lines

    def batches(
        self, context: int, batch_size: int, seed: int, shard: order.Shard
    ) -> grain.MapDataset:
        """As with one text, batch k depends on the seed and k alone."""
        if len(self.texts) == 1:
            text = self.texts[0]
            sizes = {"context": context, "batch_size": batch_size}
            return text_batches(
                text.train, **sizes, seed=seed, shard=shard, starts=text.train_starts
            )
        windows = []
        for index, (name, text) in enumerate(zip(self.names, self.texts, strict=True)):
            with messages.about(name):
                windows.append(
                    Windows(text.train, context, seed + (index << 32), text.train_starts)
                )
        rows, (corpora, turns) = order.shard_rows(batch_size, shard), _pattern(self.counts)

        def batch(k: int) -> order.Batch:
            periods, places = np.divmod(k * batch_size + rows, PERIOD)
            chosen = corpora[places]
            numbers = periods * self.counts[chosen] + turns[places]
            parts = [w.batch(w.firsts(numbers[chosen == i])) for i, w in enumerate(windows)]
            back = np.argsort(np.argsort(chosen, kind="stable"))
            return {key: np.concatenate([part[key] for part in parts])[back] for key in parts[0]}

        return order.dataset(batch)

    def held_out(
        self, context: int, batch_size: int, max_batches: int | None, shard: order.Shard
    ) -> grain.MapDataset:
        """Batches of each corpus in turn. Each gets its share of `max_batches`, or one."""
        parts = []
        for name, text, count in zip(self.names, self.texts, self.counts, strict=True):
            most = max_batches
            if max_batches is not None and max_batches > 0:
                most = max(round(max_batches * count / PERIOD), 1)
            sizes: dict[str, Any] = {
                "context": context,
                "batch_size": batch_size,
                "max_batches": most,
            }
            with messages.about(name if len(self.texts) > 1 else None):
                parts.append(
                    text_eval_batches(text.val, **sizes, shard=shard, starts=text.val_starts)
                )
        corpora, turns = _pattern(np.array([len(part) for part in parts]))
        return order.dataset(lambda k: parts[corpora[k]][int(turns[k])], len(corpora))


def _pattern(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Spreads each corpus's turns evenly. Gives each place's corpus, and that turn's number."""
    corpora = np.repeat(np.arange(len(counts)), counts)
    turns = np.concatenate([np.arange(count) for count in counts])
    in_order = np.argsort((turns + 0.5) / counts[corpora], kind="stable")
    return corpora[in_order], turns[in_order]
