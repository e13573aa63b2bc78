"""Chat data: from files of conversations to packed examples, tokenized once."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnx_fp8.data import cache, files, messages, text
from nnx_fp8.data.chat_rows import RowEncoder
from nnx_fp8.data.corpus import Corpus
from nnx_fp8.data.files import PathLike
from nnx_fp8.data.layout import Layout
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.packing import Examples
from nnx_fp8.data.tokenizer import Tokenizer
from nnx_fp8.data.tokenizer_specs import load_tokenizer

# A cache entry has these three files for each split.
_DTYPES = {"ids": "<i4", "trained": "?", "lengths": "<i8"}
_LONGEST_SHOWN = 1200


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
        cut = sum(int((s.lengths > s.context + 1).sum()) for s in splits)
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
        return [messages.printable(line) for line in lines]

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
    val_data: PathLike | None = None,
    val_fraction: float = 0.1,
    encoding: str | None = None,
    text_field: str = "text",
    ignore: Sequence[PathLike] = (),
) -> Chats:
    """As `load_text`, for JSON Lines or Parquet whose rows are chats. It holds out whole rows."""
    if tokenizer == "char":
        raise DataError(
            "Chat rows need a model's tokenizer: give `init_from` or `tokenizer`. For a prompt and "
            "a completion that are strings, the tokenizer byte will do too."
        )
    tokenizer = load_tokenizer(tokenizer)
    layout = Layout(encoding, text_field, files.resolved([*ignore, cache.cache_dir()]))
    corpora = layout.corpora(*text.locate(data, val_data, val_fraction))

    def build(folder: Path) -> cache.Info:
        encoder = RowEncoder(tokenizer, text_field)
        written = (_write(split, encoder, folder / str(i)) for i, split in enumerate(corpora))
        return {name: digest for digests in written for name, digest in digests.items()}

    key = [[split.root.resolve() for split in corpora], encoding, text_field, tokenizer.fingerprint]
    signatures = [files.signature(split.watched) for split in corpora]
    state = cache.digest(signatures, getattr(tokenizer, "config", None))
    folder, digests = cache.cached("chat", key, state, build, dict)

    splits = [_read(folder / str(i), context) for i in range(len(corpora))]
    if len(splits) == 1:
        held_out = max(round(len(splits[0]) * val_fraction), val_fraction > 0)
        cut = len(splits[0]) - held_out
        splits = [splits[0][:cut], splits[0][cut:]]
    train, val = splits
    fingerprint = f"{len(train)} + {len(val)} examples, {cache.digest(digests, len(train))[:16]}"
    return Chats(train, val, tokenizer, fingerprint, messages.left_out_lines(layout.left_out))


def _write(split: Corpus, encoder: RowEncoder, stem: Path) -> dict[str, str]:
    """Returns the digest of each file that it wrote."""
    paths = [stem.with_suffix(f".{name}") for name in _DTYPES]
    size = files.total_size([source.path for source in split.sources])
    with (
        paths[0].open("wb") as id_file,
        paths[1].open("wb") as flag_file,
        paths[2].open("wb") as length_file,
        messages.progress("Tokenizing", size) as (bar, task),
    ):
        for source in split.sources:
            if source.records is None:
                raise DataError(f"{source.path} lies among chats, but is no JSON Lines or Parquet.")
            with files.open_binary(source.path, lambda f: bar.wrap_file(f, task_id=task)) as binary:
                for place, row in source.records(source, binary):
                    with messages.about(f"{source.path}, {place}"):
                        ids, trained = encoder(row)
                    id_file.write(ids.astype(_DTYPES["ids"]).tobytes())
                    flag_file.write(trained.tobytes())
                    length_file.write(len(ids).to_bytes(8, "little"))
        if not id_file.tell():
            raise DataError(f"{split.root} is empty: its rows give no tokens.")
    return {path.name: cache.checksum(path) for path in paths}


def _read(stem: Path, context: int) -> Examples:
    ids, trained, lengths = (
        np.asarray(np.memmap(stem.with_suffix(f".{name}"), dtype, mode="r"))
        for name, dtype in _DTYPES.items()
    )
    return Examples(ids, trained, np.cumsum(lengths) - lengths, lengths, context)
