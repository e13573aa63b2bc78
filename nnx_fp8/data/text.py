"""From what `data` names to token ids, prepared once and memory-mapped."""

import collections
import dataclasses
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnx_fp8.data import cache, files, messages, nanogpt, shares
from nnx_fp8.data.corpus import Corpus, Document
from nnx_fp8.data.files import PathLike
from nnx_fp8.data.layout import Layout
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.tokenizer import DOCUMENT_START, CharTokenizer, Tokenizer, load_tokenizer

TINY_SHAKESPEARE = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt",
    "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
)


class _Split(NamedTuple):
    ids: np.ndarray
    digest: str
    sources: list[tuple[str, int]]
    """The name of each file and the number of its ids, in order."""


@dataclasses.dataclass(frozen=True, eq=False)
class TextData:
    train: np.ndarray
    val: np.ndarray
    tokenizer: Tokenizer
    fingerprint: str
    """A digest of the ids, the split and the tokenizer. Where the files lie plays no part."""
    _details: tuple[str, ...] = ()

    def summary(self) -> list[str]:
        """Lines for the user that say what was read, held out and left out, by source."""
        total = (
            f"{len(self.train):,} tokens to train on and {len(self.val):,} held out, "
            f"from a vocabulary of {self.tokenizer.vocab_size:,}."
        )
        return [total, *(f"  {messages.printable(line)}" for line in self._details)]


def load_text(
    data: PathLike | None = None,
    *,
    val_data: PathLike | None = None,
    tokenizer: PathLike | Mapping[str, Any] | Tokenizer = "char",
    val_fraction: float = 0.1,
    encoding: str | None = None,
    text_field: str = "text",
    ignore: Sequence[PathLike] = (),
) -> TextData:
    """Tokenizes a corpus, in memory that does not grow with it, or finds that already done.

    Args:
        data: A text, JSON Lines or CSV file, which may be compressed; a folder of them; a .bin of
            token ids or nanoGPT's folder; or "tinyshakespeare". None is Python's language
            reference.
        val_data: Held-out data of the same kinds. By default, the validation or test split
            in the folder `data`, or else the end of `data`.
        tokenizer: "char" for the characters in the data, or anything `load_tokenizer` takes.
        val_fraction: How much of `data` to hold out, where there is no other held-out data.
        encoding: The files' encoding, UTF-8 by default. A file's byte order mark overrides it.
        text_field: The field of JSON Lines, or the column of CSV, that holds the text.
        ignore: Paths inside the data that are no part of it, such as the run's own folder.
    """
    if not 0 <= val_fraction <= 1:
        raise DataError(f"`val_fraction` must be between 0 and 1, not {val_fraction}.")
    paths = [_language_reference() if data is None else _locate(data, "`data`")]
    if val_data is not None:
        paths.append(_locate(val_data, "`val_data`"))
    given = None if tokenizer == "char" else load_tokenizer(tokenizer)

    layout = Layout(encoding, text_field, files.resolved([*ignore, cache.cache_dir()]))
    if token_files := _token_files(paths):
        splits, used = _read_token_files(token_files, given)
    else:
        splits, used = _tokenize(layout.corpora(*paths), given, layout)

    if len(splits) == 2:
        train, val = (split.ids for split in splits)
    else:
        cut = int(len(splits[0].ids) * (1 - val_fraction))
        train, val = splits[0].ids[:cut], splits[0].ids[cut:]
    fingerprint = cache.digest([split.digest for split in splits], len(train), used.fingerprint)

    sources = [source for split in splits for source in split.sources]
    if data is None:
        sources[0] = ("Python's language reference", sources[0][1])
    details = shares.describe(sources, len(train), by_fraction=len(splits) == 1)
    details += messages.left_out_lines(layout.left_out)
    return TextData(train, val, used, fingerprint, tuple(details))


def _locate(data: PathLike, keyword: str) -> Path:
    if data == "tinyshakespeare" and not Path(data).exists():
        return cache.download(*TINY_SHAKESPEARE)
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


def _token_files(paths: list[Path]) -> list[Path]:
    """The training and held-out files, if the data comes already tokenized."""
    train = nanogpt.find(paths[0], "train.bin")
    if len(paths) == 2:
        val = nanogpt.find(paths[1], "val.bin")
        if (train is None) != (val is None):
            raise DataError("`data` and `val_data` must both be text, or both be .bin token files.")
    else:
        val = nanogpt.find(train.parent, "val.bin") if train and train.stem == "train" else None
    return [path for path in (train, val) if path]


def _read_token_files(paths: list[Path], given: Tokenizer | None) -> tuple[list[_Split], Tokenizer]:
    splits, largest = [], 0
    for path in paths:
        ids, largest_here, digest = nanogpt.read(path)
        splits.append(_Split(ids, digest, [(str(path), len(ids))]))
        largest = max(largest, largest_here)
    return splits, nanogpt.choose_tokenizer(paths, largest, given)


def _tokenize(
    corpora: list[Corpus], given: Tokenizer | None, layout: Layout
) -> tuple[list[_Split], Tokenizer]:
    def build(folder: Path) -> cache.Info:
        tokenizer = given or _fit_characters(corpora)
        dtype = np.min_scalar_type(tokenizer.vocab_size - 1)
        written = [
            _write_ids(corpus, tokenizer, dtype, folder / f"{index}.bin")
            for index, corpus in enumerate(corpora)
        ]
        return {
            "digests": [digest for digest, _ in written],
            "counts": [counts for _, counts in written],
            "dtype": dtype.str,
            "tokenizer": None if given else tokenizer.to_dict(),
        }

    def checksums(info: cache.Info) -> dict[str, str]:
        return {f"{index}.bin": digest for index, digest in enumerate(info["digests"])}

    places = [[corpus.root.resolve(), layout.encoding, layout.text_field] for corpus in corpora]
    key = [places, given and given.fingerprint]
    # Naming the methods keeps out ids from a version that read the same files in another way.
    signatures = [files.signature(corpus.watched) for corpus in corpora]
    state = cache.digest(signatures, *(method for c in corpora for method in c.methods))
    folder, info = cache.cached("text", key, state, build, checksums)

    splits = []
    for index, corpus in enumerate(corpora):
        ids = np.memmap(folder / f"{index}.bin", info["dtype"], mode="r")
        names = [str(source.path) for source in corpus.sources]
        counts = info["counts"][index] if "counts" in info else None  # 0.1.0 stored none.
        splits.append(_Split(ids, info["digests"][index], shares.named(names, counts, len(ids))))
    return splits, given or load_tokenizer(info["tokenizer"])


def _fit_characters(corpora: list[Corpus]) -> CharTokenizer:
    alphabet: set[str] = set()
    for corpus in corpora:
        with corpus.open("Listing characters") as documents:
            alphabet |= CharTokenizer.alphabet_of(document for _, document in documents)
    return CharTokenizer("".join(sorted(alphabet)))


def _write_ids(
    corpus: Corpus, tokenizer: Tokenizer, dtype: np.dtype, path: Path
) -> tuple[str, list[int]]:
    """Returns the digest of the ids, and how many of them came from each source."""
    digest, counts, source = hashlib.sha256(), [0] * len(corpus.sources), 0
    # A tokenizer may read ahead, so these are the sources of the documents that it still holds.
    waiting: collections.deque[int] = collections.deque()

    def noting_sources(documents: Iterator[tuple[int, Document]]) -> Iterator[Document]:
        for index, document in documents:
            waiting.append(index)
            yield document

    with corpus.open("Tokenizing") as documents, path.open("wb") as file:
        for ids in tokenizer.encode_documents(noting_sources(documents)):
            if ids is DOCUMENT_START:
                source = waiting.popleft()
                continue
            block = ids.astype(dtype).data
            file.write(block)
            digest.update(block)
            counts[source] += len(ids)
        if not file.tell():
            raise DataError(f"{corpus.root} is empty: its text gives no tokens.")
    # A tokenizer of the user's own may mark no documents, which leaves the counts unknown.
    return digest.hexdigest(), [] if waiting else counts
