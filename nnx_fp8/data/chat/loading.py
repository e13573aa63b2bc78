"""Chat data: from files of conversations to packed examples, tokenized once."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from nnx_fp8.data import cache, files, holding_out, messages, versions
from nnx_fp8.data.chat.packing import Examples
from nnx_fp8.data.chat.rows import RowEncoder
from nnx_fp8.data.files import PathLike
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.text import loading as text
from nnx_fp8.data.text.corpus import Corpus, Source
from nnx_fp8.data.text.layout import Layout
from nnx_fp8.data.text.tokenizer import Tokenizer
from nnx_fp8.data.text.tokenizer_specs import load_tokenizer
from nnx_fp8.errors import one_line

# A cache entry has these three files for each split.
_DTYPES = {"ids": "<i4", "trained": "?", "lengths": "<i8"}
_LONGEST_SHOWN = 1200
_CONTEXT_STEP = 128  # A context that is fitted to the data is a multiple of this.


@dataclasses.dataclass(frozen=True)
class Chats:
    train: Examples
    val: Examples
    tokenizer: Tokenizer
    fingerprint: str
    details: Sequence[str]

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
            *(f"  {line}" for line in self.details),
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
    tokenizer: Any,
    context: int,
    longest: int | None = None,
    val_data: PathLike | None = None,
    val_fraction: float = 0.1,
    encoding: str | None = None,
    text_field: str | None = None,
    ignore: Sequence[PathLike] = (),
    version: int = versions.CURRENT,
) -> Chats:
    """As `load_text`, for JSON Lines or Parquet whose rows are chats. It holds out whole rows.

    Examples are cut to `context`. With `longest`, the context instead grows to hold them, and
    those that need more than `longest` are refused.
    """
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
    splits, digests, file_of = _prepare(corpora, tokenizer, layout, context)
    whole, details = splits[0], messages.left_out_lines(layout.left_out)

    # The fingerprint names the examples only where they are not simply the first so many.
    count = len(whole) - (0 if splits[1:] else _last(np.zeros(len(whole)), val_fraction).sum())
    kept, held = np.arange(count), np.arange(count, len(whole))
    if version >= versions.KEEPS_APART and (val_data is not None or val_fraction < 1):
        if splits[1:]:
            for paths in layout.unused:
                with contextlib.suppress(DataError):  # A test split need not have the same form.
                    splits += _prepare([layout.unused_corpus(paths)], tokenizer, layout, context)[0]
            kept = holding_out.not_among(whole.keys(), [split.keys() for split in splits[1:]])
        else:
            kept, held = holding_out.split_examples(whole.keys(), file_of, val_fraction, _last)
    is_plain = np.array_equal(kept, np.arange(count))
    digest = cache.digest(digests, int(count) if is_plain else [kept.tolist(), held.tolist()])
    if copies := len(whole) - len(kept) - len(held):
        details.append(f"Left out, as copies of held-out examples: {copies:,}.")

    train, val = whole[kept], splits[1] if splits[1:] else whole[held]
    if longest is not None and version >= versions.MISSES_NOTHING:
        context = _fitted_context([train, val], longest)
        train, val = (dataclasses.replace(split, context=context) for split in (train, val))
    fingerprint = f"{len(train)} + {len(val)} examples, {digest[:16]}"
    return Chats(train, val, tokenizer, fingerprint, details)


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


def _prepare(
    corpora: list[Corpus], tokenizer: Tokenizer, layout: Layout, context: int
) -> tuple[list[Examples], cache.Info, np.ndarray]:
    """The examples of each corpus, their digests, and each training example's file."""

    def build(folder: Path) -> cache.Info:
        encoder = RowEncoder(tokenizer, layout.text_field)
        counts = [_write(split, encoder, folder / str(i)) for i, split in enumerate(corpora)]
        digests = {path.name: cache.checksum(path) for path in folder.iterdir()}
        return digests | {"counts": counts[0]}

    def checksums(info: cache.Info) -> cache.Info:
        return {name: digest for name, digest in info.items() if name != "counts"}

    roots = [split.root.resolve() for split in corpora]
    key = [roots, layout.encoding, layout.text_field, tokenizer.fingerprint]
    signatures = [files.signature(split.watched) for split in corpora]
    state = cache.digest(signatures, getattr(tokenizer, "config", None))
    folder, info = cache.cached("chat", key, state, build, checksums)
    # The oldest entries have no counts. An entry under the second key has them.
    if "counts" not in info and corpora[0].sources[1:] and layout.version >= versions.KEEPS_APART:
        folder, info = cache.cached("chat", [*key, "counts"], state, build, checksums)
    splits = [_read(folder / str(i), context) for i in range(len(corpora))]
    counts = info.get("counts", [len(splits[0])])
    return splits, checksums(info), np.repeat(np.arange(len(counts)), counts)


def _write(split: Corpus, encoder: RowEncoder, stem: Path) -> list[int]:
    """Returns the number of examples in each file."""

    def encode(source: Source, binary: BinaryIO) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        if source.records is None:
            raise DataError(f"{source.path} lies among chats, but is no JSON Lines or Parquet.")
        for place, row in source.records(source, binary):
            with messages.about(f"{source.path}, {place}"):
                yield encoder(row)

    counts = [0] * len(split.sources)
    with (
        stem.with_suffix(".ids").open("wb") as id_file,
        stem.with_suffix(".trained").open("wb") as flag_file,
        stem.with_suffix(".lengths").open("wb") as length_file,
        split.open("Tokenizing", encode) as examples,
    ):
        for index, (ids, trained) in examples:
            id_file.write(ids.astype(_DTYPES["ids"]).tobytes())
            flag_file.write(trained.tobytes())
            length_file.write(len(ids).to_bytes(8, "little"))
            counts[index] += 1
            if not counts[index] % 1000:
                cache.require_room(stem.parent)
        if not id_file.tell():
            raise DataError(f"{split.root} is empty: its rows give no tokens.")
    return counts


def _read(stem: Path, context: int) -> Examples:
    ids, trained, lengths = (
        np.asarray(np.memmap(stem.with_suffix(f".{name}"), dtype, mode="r"))
        for name, dtype in _DTYPES.items()
    )
    return Examples(ids, trained, np.cumsum(lengths) - lengths, lengths, context)
