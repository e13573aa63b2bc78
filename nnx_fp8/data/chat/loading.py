"""`load_chats`: from files of conversations to training and held-out examples.

It finds the files as `load_text` does, has `prepared.py` tokenize them into the cache, holds out
whole chats, and fits the context to the longest. `ChatTask` calls it for the scripts, and
`packing.py` makes batches of the result.
"""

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
"""The default limit, in tokens, on a context that grows to hold the longest chat."""

_LONGEST_SHOWN = 1200
_CONTEXT_STEP = 128  # A context that is fitted to the data is a multiple of this.


@dataclasses.dataclass(frozen=True)
class ChatData:
    """Tokenized chats, split into training and held-out examples. `load_chats` returns it.

    An example is a sequence of ids, each with a flag that says whether it is trained on. A chat
    usually gives one. It gives more if the template cuts the reasoning from earlier turns, since
    each such answer then needs its own.

    Examples:
        >>> import json
        >>> from pathlib import Path
        >>> from nnx_fp8 import data
        >>> rows = [{"prompt": f"{n} * 2 =", "completion": f" {n * 2}"} for n in range(10)]
        >>> _ = Path("doubles.json").write_text(json.dumps(rows))
        >>> chats = data.load_chats("doubles.json", tokenizer="byte")
        >>> len(chats.train), len(chats.val), chats.context
        (9, 1, 128)
        >>> chats.tokenizer.decode(chats.held_out_prompt())
        '9 * 2 ='
    """

    train: Examples
    """The examples to train on. Pass them to `chat_batches`."""
    val: Examples
    """The held-out examples. Pass them to `chat_eval_batches`."""
    tokenizer: Tokenizer
    """The tokenizer that the ids belong to."""
    fingerprint: str
    """A digest of the chats, the tokenizer and the split. Moving the files does not change it."""
    _details: Sequence[str]
    _splits: Sequence[Split]
    """The training chats, and then each held-out split."""

    @property
    def context(self) -> int:
        """The number of tokens in a packed row."""
        return self.train.context

    def summary(self) -> list[str]:
        """Describes how many examples are trained on, held out, cut and left out, and shows one.

        Returns:
            Lines to print. The example's trained tokens stand in double brackets.
        """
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
        """Gives a prompt for sampling, from the first held-out example that has an answer.

        Returns:
            The example's ids before its first trained token.
        """
        ids, trained = self.val.example(int(np.flatnonzero(self.val.targets)[0]))
        return ids[: trained.argmax()].tolist()

    def _marked(self) -> str:
        """Decodes the first training example, with its trained tokens in double brackets."""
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
    """Tokenizes conversations under the tokenizer's chat template, and holds out some of them.

    A row of the data has one of these forms:

    - `messages`, or ShareGPT's `conversations`. Each of the assistant's turns is trained on,
      through the token that closes it, unless it has `"weight": 0`.
    - Alpaca's `instruction`, `input` and `output`. The output is trained on.
    - `prompt` and `completion`, both lists of messages or both strings. The completion is trained
      on. Strings use no template, and are followed by the end-of-text token if there is one.
    - `text`, among such rows. All of it is trained on.

    A row with `"label": false` or `"weight": 0` is left out. One with a part that the template
    would drop, such as its `tools`, is refused. The held-out chats are `val_data`, or else the
    validation or test split in the folder `data`, or else about the last `val_fraction` of each
    file. No copy of one is trained on. The ids are cached, as by `load_text`.

    Args:
        data: A JSON Lines, JSON or Parquet file with a chat in each row, or a folder or a glob of
            such files. They may lie in a bucket.
        tokenizer: Anything that `load_tokenizer` takes. Messages need one with a chat template.
        context: The number of tokens in a packed row. Longer examples are cut, unless `longest` is
            given. None takes the smallest multiple of 128 that holds every example.
        longest: Lets the context grow from `context` up to this many tokens, and refuses examples
            that need more. Without a `context`, None means 8,192.
        val_data: Held-out chats, of the same kinds as `data`.
        val_fraction: The share of the chats to hold out, from 0 to 1, where there is no other
            held-out data.
        encoding: The files' encoding. None is UTF-8. A byte order mark overrides it.
        text_field: The field that holds the text of a row that is no chat. None is `"text"`.
        ignore: Paths inside the data to pass over, such as the run's own folder.
        version: The version of the rules that read and split the data. Leave it, unless you are
            rebuilding the data of a run that stored an earlier one.

    Returns:
        The examples of both parts, for `chat_batches` and `chat_eval_batches`.

    Raises:
        UserError: If a row is malformed, has a part that the template does not write, or is over
            4,194,304 characters or 1,000 messages. The message names the file and the row.

    Examples:
        >>> import json
        >>> from nnx_fp8 import data
        >>> with open("sums.jsonl", "w") as file:
        ...     for n in range(20):
        ...         row = {"prompt": f"{n} + 1 =", "completion": f" {n + 1}"}
        ...         print(json.dumps(row), file=file)
        >>> chats = data.load_chats("sums.jsonl", tokenizer="byte", context=32)
        >>> chats.summary()[0]
        '18 examples to train on and 2 held out.'
        >>> chats.summary()[-1].strip()
        '0 + 1 =[[ 1]]'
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

    # The plain split trains on the first `count` chats. The fingerprint lists the chats' indices
    # only if the split differs from that, so a plain split has the fingerprint that runs stored.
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
    """Returns the same chats in rows of `context` tokens.

    To lengthen rows, load the chats with `longest`. Otherwise their ids were cut in the cache.
    """
    train, val = (dataclasses.replace(s, context=context) for s in (chats.train, chats.val))
    return dataclasses.replace(chats, train=train, val=val)


def apart_from(chats: ChatData, others: Sequence[ChatData]) -> ChatData:
    """Returns `chats` without the training chats that one of the `others` holds out."""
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
    """Returns a mask of the chats to hold out: the last `fraction` of each file.

    `file_of` has each chat's file, in order. If rounding leaves none, the largest file gives one.
    """
    _, sizes = np.unique(file_of, return_counts=True)
    held = np.diff(np.rint(np.cumsum([0, *sizes]) * fraction))
    if fraction and not held.any():
        held[sizes.argmax()] = 1
    return np.arange(len(file_of)) >= np.repeat(np.cumsum(sizes) - held, sizes)


def _fitted_context(splits: Sequence[Examples], longest: int) -> int:
    """Returns a context that reaches every trained token, or raises if that is over `longest`.

    It is the present context if that will do, and else the next multiple of 128, up to `longest`.
    """
    needed, context = np.concatenate([s.contexts_needed() for s in splits]), splits[0].context
    most = int(needed.max(initial=0))
    if most > (longest := max(longest, context)):
        raise DataError(
            f"{(needed > longest).sum():,} of the {len(needed):,} chats need a context of over "
            f"{longest:,} tokens, and the longest needs {most:,}. Shorten them, or set `context` "
            "to choose the length. Longer chats are then cut, and lose the ends of their answers."
        )
    return context if most <= context else min(most + -most % _CONTEXT_STEP, longest)
