"""Chat data: from files of conversations to packed examples, tokenized once."""

import contextlib
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnx_fp8.data import cache, files, holding_out, messages, versions
from nnx_fp8.data.chat.packing import Examples
from nnx_fp8.data.chat.prepared import Split, prepare
from nnx_fp8.data.files import PathLike
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.text import loading as text
from nnx_fp8.data.text.layout import Layout
from nnx_fp8.data.text.tokenizer import Tokenizer
from nnx_fp8.data.text.tokenizer_specs import load_tokenizer
from nnx_fp8.errors import one_line

LONGEST_FITTED = 8192
"""The most tokens to which a context that nobody chose grows, to hold long chats."""

_LONGEST_SHOWN = 1200
_CONTEXT_STEP = 128  # A context that is fitted to the data is a multiple of this.


@dataclasses.dataclass(frozen=True)
class ChatData:
    train: Examples
    val: Examples
    tokenizer: Tokenizer
    fingerprint: str
    """A digest of what the chats teach, and of the split. Where the files lie plays no part."""
    _details: Sequence[str]
    _splits: Sequence[Split]
    """The training chats, and then each held-out split."""

    @property
    def context(self) -> int:
        """The length of a packed row."""
        return self.train.context

    def summary(self) -> list[str]:
        """Lines for the user: the counts, what was cut or left out, and one example as trained."""
        train, splits = self.train, (self.train, self.val)
        cut = sum(int((s.contexts_needed() > s.context).sum()) for s in splits)
        idle = sum(int((s.targets == 0).sum()) for s in splits)
        lines = [
            f"{len(train):,} examples to train on and {len(self.val):,} held out.",
            f"  {train.targets.sum():,} trained tokens, in {len(train.rows):,} packed rows.",
            f"  Cut to fit the context of {train.context:,}: {cut:,}.",
            f"  Left out, with nothing to learn: {idle:,}.",
            *(f"  {line}" for line in self._details),
        ]
        if train.rows:
            lines.append("  An example, with the trained tokens in [[double brackets]]:")
            lines += [f"    {line}" for line in self._marked().split("\n")]
        return [one_line(line) for line in lines]

    def held_out_prompt(self) -> list[int]:
        """A held-out example up to its first trained token."""
        ids, trained = self.val.example(int(np.flatnonzero(self.val.targets)[0]))
        return ids[: trained.argmax()].tolist()

    def _marked(self) -> str:
        ids, trained = self.train.example(int(np.flatnonzero(self.train.targets)[0]))
        edges = [0, *np.flatnonzero(np.diff(trained)) + 1, len(ids)]
        # Each part is decoded after those before it, which decide its spaces.
        texts = [self.tokenizer.decode(ids[:edge]) for edge in edges]
        parts = [after[len(before) :] for before, after in itertools.pairwise(texts)]
        shown = "".join(f"[[{part}]]" if i % 2 else part for i, part in enumerate(parts)).rstrip()
        half = _LONGEST_SHOWN // 2
        return shown if len(shown) <= _LONGEST_SHOWN else f"{shown[:half]} ... {shown[-half:]}"


def load_chats(
    data: PathLike | None,
    *,
    tokenizer: PathLike | Mapping[str, Any] | Tokenizer,
    context: int | None = None,
    longest: int | None = None,
    val_data: PathLike | None = None,
    val_fraction: float = 0.1,
    encoding: str | None = None,
    text_field: str | None = None,
    ignore: Sequence[PathLike] = (),
    version: int = versions.CURRENT,
) -> ChatData:
    """Tokenizes chats under the tokenizer's template, and holds out some of them whole.

    Args:
        data: JSON Lines, a JSON array or Parquet whose rows are chats, or a folder or a glob.
        tokenizer: Anything that `load_tokenizer` takes. Messages need one with a chat template.
        context: The length of a row. Longer examples are cut. By default, what the longest needs.
        longest: Lets the context grow up to this, and refuses the examples that need more.
            Without a `context`, it is 8,192.

    The other keywords are those of `load_text`. `chat_batches` makes batches of the result's
    `train`, and `chat_eval_batches` of its `val`.
    """
    if context is None:
        longest = longest or LONGEST_FITTED
        context = min(_CONTEXT_STEP, longest)
    if context < 1:
        raise DataError(f"`context` must be at least 1, not {context}.")
    if tokenizer == "char":
        raise DataError(
            "Chat rows need a model's tokenizer: give `init_from` or `tokenizer`. For a prompt and "
            "a completion that are strings, the tokenizer byte will do too."
        )
    tokenizer = load_tokenizer(tokenizer)
    layout = Layout(
        encoding, text_field or "text", files.resolved([*ignore, cache.cache_dir()]), version
    )
    corpora = layout.corpora(text.locate(data, val_data, val_fraction), val_fraction)
    splits, digests, file_of, notes = prepare(corpora, tokenizer, layout, context, longest)
    whole, details = splits[0], [*notes, *messages.left_out_lines(layout.left_out)]
    details += versions.chat_notes(version)

    # The fingerprint names the examples only where they are not simply the first so many.
    count = len(whole) - (0 if splits[1:] else _last(np.zeros(len(whole)), val_fraction).sum())
    kept, held = np.arange(count), np.arange(count, len(whole))
    if version >= versions.KEEPS_APART and (val_data is not None or val_fraction < 1):
        if splits[1:]:
            for paths in layout.unused:
                with contextlib.suppress(DataError):  # A test split need not have the same form.
                    unused = [layout.unused_corpus(paths)]
                    splits += prepare(unused, tokenizer, layout, context, longest).splits
            kept = holding_out.not_among(whole.keys, [split.keys for split in splits[1:]])
        else:
            kept, held = holding_out.split_examples(whole.keys, file_of, val_fraction, _last)
    is_plain = np.array_equal(kept, np.arange(count))
    digest = cache.digest(digests, int(count) if is_plain else [kept.tolist(), held.tolist()])
    if copies := len(whole) - len(kept) - len(held):
        details.append(f"Left out, as copies of held-out examples: {copies:,}.")

    train, val = whole[kept], splits[1] if splits[1:] else whole[held]
    unit = "chats" if version >= versions.HEEDS_ROWS else "examples"
    fingerprint = f"{len(train)} + {len(val)} {unit}, {digest[:16]}"
    splits = [train, val, *splits[2:]]
    chats = ChatData(train.examples, val.examples, tokenizer, fingerprint, details, splits)
    if longest is not None and version >= versions.MISSES_NOTHING:
        return with_context(chats, _fitted_context([chats.train, chats.val], longest))
    return chats


def with_context(chats: ChatData, context: int) -> ChatData:
    """The same chats in longer rows. They must have been loaded with `longest`."""
    train, val = (dataclasses.replace(s, context=context) for s in (chats.train, chats.val))
    return dataclasses.replace(chats, train=train, val=val)


def apart_from(chats: ChatData, others: Sequence[ChatData]) -> ChatData:
    """`chats`, with nothing left to train on that one of the `others` holds out."""
    whole, *held_out = chats._splits
    kept = holding_out.not_among(
        whole.keys, [s.keys for other in others for s in other._splits[1:]]
    )
    if len(kept) == len(whole):
        return chats
    train = whole[kept]
    note = f"Left out, since another set holds them out: {len(whole) - len(train):,}."
    return dataclasses.replace(
        chats,
        train=dataclasses.replace(train.examples, context=chats.context),
        fingerprint=cache.digest(chats.fingerprint, kept.tolist()),
        _details=[*chats._details, note],
        _splits=[train, *held_out],
    )


def _last(file_of: np.ndarray, fraction: float) -> np.ndarray:
    """Marks the last examples of each file. If that gives none, the largest file gives one."""
    _, sizes = np.unique(file_of, return_counts=True)
    held = np.diff(np.rint(np.cumsum([0, *sizes]) * fraction))
    if fraction and not held.any():
        held[sizes.argmax()] = 1
    return np.arange(len(file_of)) >= np.repeat(np.cumsum(sizes) - held, sizes)


def _fitted_context(splits: Sequence[Examples], longest: int) -> int:
    needed, context = np.concatenate([s.contexts_needed() for s in splits]), splits[0].context
    most = int(needed.max(initial=0))
    if most > (longest := max(longest, context)):
        raise DataError(
            f"{(needed > longest).sum():,} of the {len(needed):,} chats need a context of over "
            f"{longest:,} tokens, and the longest needs {most:,}. Shorten them, or set `context` "
            "to choose the length. Longer chats are then cut, and lose the ends of their answers."
        )
    return context if most <= context else min(most + -most % _CONTEXT_STEP, longest)
