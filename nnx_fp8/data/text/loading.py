"""From what `data` names to token ids, prepared once and memory-mapped."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnx_fp8.data import cache, files, holding_out, messages, remote, versions
from nnx_fp8.data.files import PathLike
from nnx_fp8.data.holding_out import Tokens
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.text import megatron, prepared, shares, token_files, tokenizing
from nnx_fp8.data.text.id_files import Encoded
from nnx_fp8.data.text.layout import Layout
from nnx_fp8.data.text.tokenizer import CharTokenizer, Tokenizer
from nnx_fp8.data.text.tokenizer_specs import load_tokenizer
from nnx_fp8.errors import one_line

TINY_SHAKESPEARE = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt",
    "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
)


@dataclasses.dataclass(frozen=True, eq=False)
class TextData:
    train: np.ndarray
    """The ids. Over 16 million in several stretches are a `Spliced`, which is indexed alike."""
    val: np.ndarray
    tokenizer: Tokenizer
    fingerprint: str
    """A digest of the ids, the split and the tokenizer. Where the files lie plays no part."""
    _details: tuple[str, ...] = ()
    train_starts: np.ndarray | None = None
    """With `find_documents`, the index at which each document starts. `val_starts` likewise."""
    val_starts: np.ndarray | None = None
    _splits: Sequence[Tokens] = ()
    """The training text, and then each held-out one."""

    def summary(self) -> list[str]:
        """Lines for the user that say what was read, held out and left out, by source."""
        total = (
            f"{len(self.train):,} tokens to train on and {len(self.val):,} held out, "
            f"from a vocabulary of {self.tokenizer.vocab_size:,}."
        )
        return [total, *(f"  {one_line(line)}" for line in self._details)]


def load_text(
    data: PathLike | None = None,
    *,
    val_data: PathLike | None = None,
    tokenizer: PathLike | Mapping[str, Any] | Tokenizer = "char",
    val_fraction: float = 0.1,
    encoding: str | None = None,
    text_field: str | None = None,
    ignore: Sequence[PathLike] = (),
    find_documents: bool = False,
    version: int = versions.CURRENT,
) -> TextData:
    """Tokenizes a corpus as a stream, or finds that already done, and holds out a part of it.

    Args:
        data: A text, JSON Lines, Parquet or CSV file, which may be compressed; a folder or a glob
            of them; a folder that `nnx-fp8 prepare` wrote; token ids, as nanoGPT, llm.c and
            Megatron store them or in Parquet; or "tinyshakespeare". None is Python's language
            reference. Files may be in a bucket.
        val_data: Held-out data of the same kinds. By default, the validation or test split
            in the folder `data`, or else a part of each file. No copy of it is trained on.
        tokenizer: "char" for the characters in the data, or anything `load_tokenizer` takes.
            A prepared folder brings its own.
        val_fraction: How much of `data` to hold out, where there is no other held-out data.
        encoding: The files' encoding, UTF-8 by default. A file's byte order mark overrides it.
        text_field: The field of JSON Lines, or the column of a table, that holds the text.
            By default, "text".
        ignore: Paths inside the data that are no part of it, such as the run's own folder.
        find_documents: Also note where each document starts, for `text_batches` to keep them apart.
        version: The rules that choose and split the data. A stored run has its own.
    """
    paths = locate(data, val_data, val_fraction)
    given = None if tokenizer == "char" else load_tokenizer(tokenizer)
    ignored = files.resolved([*ignore, cache.cache_dir()])
    layout = Layout(encoding, text_field or "text", ignored, version)
    if prepared.is_prepared(paths[0]):
        splits, used, others = _read_prepared(paths, given, layout)
    elif prepared.is_prepared(paths[-1]):
        raise DataError("`val_data` is a prepared folder, so `data` must be one too.")
    elif found := token_files.find(paths, layout, val_fraction, text_field):
        splits, used, others = token_files.read(found, given, layout, find_documents, text_field)
    else:
        corpora = layout.corpora(paths, val_fraction)
        if version >= versions.MISSES_NOTHING and text_field is None:
            tokenizing.refuse_text_beside_chats(corpora[0], version)
        splits, used = tokenizing.tokenize(corpora, given, layout, find_documents)
        others = tokenizing.unused(layout, used)
    if data is None:
        splits[0] = dataclasses.replace(splits[0], names=["Python's language reference"])

    if len(splits) == 2:
        train, val = splits
    else:
        end = holding_out.end_of(splits[0], val_fraction)
        train, val = splits[0].without(end), splits[0].only(end)
    fingerprint = cache.digest([split.digest for split in splits], len(train), used.fingerprint)
    unused: list[Tokens] = []
    if version >= versions.KEEPS_APART:
        plain = train.digest, val.digest
        if len(splits) == 1:
            train, val = holding_out.split_text(splits[0], val_fraction)
        elif val_data is not None or val_fraction < 1:  # Otherwise it is only to be scored.
            unused = list(others)
            train = holding_out.without_copies(train, [val, *unused])
        if (train.digest, val.digest) != plain:
            fingerprint = cache.digest(train.digest, val.digest, used.fingerprint)

    details = shares.describe(train, val) + messages.left_out_lines(layout.left_out)
    if repeated := sum(map(len, splits)) - len(train) - len(val):
        details.append(f"Left out, so that no text is both trained on and held out: {repeated:,}.")
    return TextData(
        train.ids,
        val.ids,
        used,
        fingerprint,
        tuple(details),
        train_starts=train.starts if find_documents else None,
        val_starts=val.starts if find_documents else None,
        _splits=[train, val, *unused],
    )


def apart_from(text: TextData, others: Sequence[TextData]) -> TextData:
    """`text`, with nothing left to train on that one of the `others` holds out."""
    whole, *held_out = text._splits
    train = holding_out.without_copies(whole, [s for other in others for s in other._splits[1:]])
    if len(train) == len(whole):
        return text
    cut = f"Cut from the above, since another corpus holds them out: {len(whole) - len(train):,}."
    return dataclasses.replace(
        text,
        train=train.ids,
        train_starts=None if text.train_starts is None else train.starts,
        fingerprint=cache.digest(text.fingerprint, train.digest),
        _details=(*text._details, cut),
        _splits=[train, *held_out],
    )


def _read_prepared(paths: list[Path], given: Tokenizer | None, layout: Layout) -> Encoded:
    """A prepared folder. Held-out data that is named beside it replaces the folder's own."""
    folder = prepared.read(paths[0])
    parts, unused = [(split, folder.tokenizer) for split in folder.splits], folder.unused
    layout.left_out += folder.left_out
    if paths[1:]:
        if prepared.is_prepared(paths[1]):
            other = prepared.read(paths[1])
            val, its_tokenizer = other.splits[-1], other.tokenizer
        else:
            fixed = None if isinstance(folder.tokenizer, CharTokenizer) else folder.tokenizer
            corpora = [layout.whole_corpus(paths[1])]
            (val,), its_tokenizer = tokenizing.tokenize(corpora, given or fixed, layout, False)
        parts, unused = [parts[0], (val, its_tokenizer)], [*parts[1:], *unused]
    tokenizer = given or tokenizing.joint([own for _, own in parts])
    splits = []
    for (split, own), path in zip(parts, (paths[0], paths[-1]), strict=False):
        with messages.about(path):
            splits.append(tokenizing.translated(split, own, tokenizer))
    return Encoded(splits, tokenizer, (tokenizing.comparable(*part, tokenizer) for part in unused))


def locate(data: PathLike | None, val_data: PathLike | None, val_fraction: float) -> list[Path]:
    """The path or the glob of the training data, and of the held-out data if that is given."""
    if not 0 <= val_fraction <= 1:
        raise DataError(f"`val_fraction` must be between 0 and 1, not {val_fraction}.")
    paths = [_language_reference() if data is None else _locate(data, "`data`")]
    return paths if val_data is None else [*paths, _locate(val_data, "`val_data`")]


def _locate(data: PathLike, keyword: str) -> Path:
    if data == "tinyshakespeare" and not Path(data).exists():
        return cache.download(*TINY_SHAKESPEARE)
    data = remote.local(data, token_files.read_beside)
    if file := megatron.with_prefix(Path(data).expanduser()):
        return file
    if files.is_pattern(pattern := Path(data).expanduser()):
        if not files.matches(pattern):
            raise DataError(f"{keyword}: there is no file or folder '{data}', and no match for it.")
        return pattern
    return files.existing(data, keyword)


def _language_reference() -> Path:
    """Real text that every Python has, as a file."""
    from pydoc_data.topics import topics

    text = "\n".join(topics[name] for name in sorted(topics))
    content = text.encode("utf-8-sig")
    checksums = {"reference.txt": hashlib.sha256(content).hexdigest()}

    def write(folder: Path) -> cache.Info:
        (folder / "reference.txt").write_bytes(content)
        return {}

    folder, _ = cache.cached("python", cache.digest(text), "", write, lambda _: checksums)
    return folder / "reference.txt"
