"""From what `data` names to token ids, prepared once and memory-mapped."""

import collections
import copy
import dataclasses
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnx_fp8.data import cache, files, holding_out, messages, versions
from nnx_fp8.data.files import PathLike
from nnx_fp8.data.holding_out import Tokens
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.text import nanogpt, shares
from nnx_fp8.data.text.corpus import Corpus, Document, Rows, first_fields, is_chat
from nnx_fp8.data.text.layout import Layout
from nnx_fp8.data.text.tokenizer import (
    DOCUMENT_START,
    CharTokenizer,
    RowTokenizer,
    Tokenizer,
)
from nnx_fp8.data.text.tokenizer_specs import load_tokenizer
from nnx_fp8.errors import one_line

TINY_SHAKESPEARE = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt",
    "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
)


@dataclasses.dataclass(frozen=True, eq=False)
class TextData:
    train: np.ndarray
    """The ids. Over 16 million with parts cut out are a `Spliced`, which is indexed alike."""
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
            of them; a .bin of token ids or nanoGPT's folder; or "tinyshakespeare". None is
            Python's language reference.
        val_data: Held-out data of the same kinds. By default, the validation or test split
            in the folder `data`, or else a part of each file. No copy of it is trained on.
        tokenizer: "char" for the characters in the data, or anything `load_tokenizer` takes.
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
    if token_files := _token_files(paths):
        splits, used = _read_token_files(token_files, given, find_documents)
    else:
        corpora = layout.corpora(paths, val_fraction)
        if version >= versions.MISSES_NOTHING and text_field is None:
            _refuse_text_beside_chats(corpora[0], version)
        splits, used = _tokenize(corpora, given, layout, find_documents)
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
            unused = list(_unused(layout, used))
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


def _refuse_text_beside_chats(corpus: Corpus, version: int) -> None:
    for source in corpus.sources[:1]:
        fields = first_fields(source)
        if is_chat(fields, alpaca=version >= versions.HEEDS_ROWS) and "text" in fields:
            raise DataError(
                f"The rows of {source.path} hold both a 'text' and a chat. Say which to train on: "
                "set `text_field` to text, or to messages for the chats."
            )


def _unused(layout: Layout, tokenizer: Tokenizer) -> Iterator[Tokens]:
    """The held-out splits that are not scored. Copies of them are not to be trained on either."""
    given = None if isinstance(tokenizer, CharTokenizer) else tokenizer
    for paths in layout.unused:
        try:
            (split,), own = _tokenize([layout.unused_corpus(paths)], given, layout, False)
        except DataError:  # A test split need not have the training data's form.
            continue
        if isinstance(tokenizer, CharTokenizer):
            # It may have other characters, which become an id that the training text lacks.
            alphabet = own.decode(np.arange(own.vocab_size))
            ids = np.array([tokenizer.alphabet.find(c) for c in alphabet]).astype(np.uint32)
            digest = cache.digest(split.digest, alphabet, tokenizer.alphabet)
            split = dataclasses.replace(split, ids=ids[split.ids], digest=digest)
        yield split


def locate(data: PathLike | None, val_data: PathLike | None, val_fraction: float) -> list[Path]:
    """The path or the glob of the training data, and of the held-out data if that is given."""
    if not 0 <= val_fraction <= 1:
        raise DataError(f"`val_fraction` must be between 0 and 1, not {val_fraction}.")
    paths = [_language_reference() if data is None else _locate(data, "`data`")]
    return paths if val_data is None else [*paths, _locate(val_data, "`val_data`")]


def _locate(data: PathLike, keyword: str) -> Path:
    if data == "tinyshakespeare" and not Path(data).exists():
        return cache.download(*TINY_SHAKESPEARE)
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


def _read_token_files(
    paths: list[Path], given: Tokenizer | None, find_documents: bool
) -> tuple[list[Tokens], Tokenizer]:
    arrays, largest, digests = zip(*map(nanogpt.read, paths), strict=True)
    tokenizer, splits = nanogpt.choose_tokenizer(paths, max(largest), given), []
    for path, ids, digest in zip(paths, arrays, digests, strict=True):
        starts = _starts_in(ids, tokenizer) if find_documents else np.zeros(1, np.int64)
        edges, gap = np.array([0, len(ids)]), int(find_documents)
        splits.append(Tokens(ids, starts, gap, digest, [str(path)], edges))
    return splits, tokenizer


def _starts_in(ids: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    """In a file of ids, a document starts after each end-of-text token."""
    if tokenizer.eos_id is None:
        raise DataError(
            "Only an end-of-text token shows where the documents of a token file end. Name the "
            "`tokenizer` that has one, or drop `mask_documents`."
        )
    chunk = 1 << 24
    runs = range(0, len(ids), chunk)
    ends = (np.flatnonzero(ids[i : i + chunk] == tokenizer.eos_id) + i + 1 for i in runs)
    return np.concatenate([[0], *ends])


def _tokenize(
    corpora: list[Corpus], given: Tokenizer | None, layout: Layout, find_documents: bool
) -> tuple[list[Tokens], Tokenizer]:
    opens_once = layout.version >= versions.KNOWS_FORMATS

    def build(folder: Path) -> cache.Info:
        tokenizer = given or _fit_characters(corpora)
        if not opens_once:
            tokenizer = copy.copy(tokenizer)
            tokenizer.always_opens = True
        dtype = np.min_scalar_type(tokenizer.vocab_size - 1)
        written = [
            _write_ids(corpus, tokenizer, dtype, folder / f"{index}.bin")
            for index, corpus in enumerate(corpora)
        ]
        return {
            "digests": [digest for digest, _, _ in written],
            "counts": [counts for _, counts, _ in written],
            "starts": [digest for _, _, digest in written],
            "dtype": dtype.str,
            "tokenizer": None if given else tokenizer.to_dict(),
        }

    def checksums(info: cache.Info) -> dict[str, str]:
        kinds = {"bin": info["digests"], "starts": info.get("starts", ())}
        return {f"{i}.{kind}": x for kind, digests in kinds.items() for i, x in enumerate(digests)}

    places = [[corpus.root.resolve(), layout.encoding, layout.text_field] for corpus in corpora]
    key = [places, given and given.fingerprint]
    # Naming the methods keeps out ids from a version that read the same files in another way.
    signatures = [files.signature(corpus.watched) for corpus in corpora]
    methods = [method for corpus in corpora for method in corpus.methods]
    methods += ["one opening"] * bool(given and given.opening and opens_once)
    state = cache.digest(signatures, *methods)
    # The oldest entries have no counts and starts. An entry under the second key has them.
    if not find_documents:
        folder, info = cache.cached("text", key, state, build, checksums)
    if find_documents or ("starts" not in info and layout.version >= versions.KEEPS_APART):
        folder, info = cache.cached("text", [*key, "starts"], state, build, checksums)

    tokenizer, splits = given or load_tokenizer(info["tokenizer"]), []
    for index, corpus in enumerate(corpora):
        ids = np.memmap(folder / f"{index}.bin", info["dtype"], mode="r")
        names = [str(source.path) for source in corpus.sources]
        if {"starts", "counts"} <= info.keys() and info["counts"][index]:
            edges = np.cumsum([0, *info["counts"][index]])
            starts: np.ndarray = np.memmap(folder / f"{index}.starts", "<i8", mode="r")
        elif find_documents:
            raise DataError("This tokenizer marks no documents. Drop `mask_documents`.")
        else:
            names, edges, starts = [shares.span(names)], np.array([0, len(ids)]), np.zeros(1, int)
        gap = tokenizer.gap if len(starts) > 1 else 0
        splits.append(Tokens(ids, starts, gap, info["digests"][index], names, edges))
    return splits, tokenizer


def _fit_characters(corpora: list[Corpus]) -> CharTokenizer:
    alphabet: set[str] = set()
    for corpus in corpora:
        with corpus.open("Listing characters") as documents:
            alphabet |= CharTokenizer.alphabet_of(document for _, document in documents)
    return CharTokenizer("".join(sorted(alphabet)))


def _write_ids(
    corpus: Corpus, tokenizer: Tokenizer, dtype: np.dtype, path: Path
) -> tuple[str, list[int], str]:
    """Writes the ids, and beside them the index at which each document starts.

    Returns the digest of the ids, how many came from each source, and the digest of the starts.
    """
    digests, counts = (hashlib.sha256(), hashlib.sha256()), [0] * len(corpus.sources)
    by_rows = all(source.records for source in corpus.sources)
    encode = _encode_rows if by_rows and isinstance(tokenizer, RowTokenizer) else _encode_documents
    total = 0
    with (
        corpus.open("Tokenizing") as documents,
        path.open("wb") as id_file,
        path.with_suffix(".starts").open("wb") as start_file,
    ):
        for source, ids, starts in encode(tokenizer, documents):
            blocks = ids.astype(dtype).data, (np.array(starts, "<i8") + total).data
            for block, file, digest in zip(blocks, (id_file, start_file), digests, strict=True):
                file.write(block)
                digest.update(block)
            counts[source] += len(ids)
            if (total + len(ids)) >> 24 > total >> 24:
                cache.require_room(path.parent)
            total += len(ids)
        if not total:
            raise DataError(f"{corpus.root} is empty: its text gives no tokens.")
        # A tokenizer of the user's own may mark no documents, which leaves the counts unknown.
        return digests[0].hexdigest(), counts if start_file.tell() else [], digests[1].hexdigest()


_Documents = Iterator[tuple[int, Document]]
# The number of a source, some of its ids, and where among them documents start.
_Encoded = Iterator[tuple[int, np.ndarray, Any]]


def _encode_rows(tokenizer: Any, documents: _Documents) -> _Encoded:
    previous = None
    for source, rows in documents:
        ids, starts = tokenizer.encode_rows(rows, first=previous is None)
        if previous is not None:  # A separator counts as part of the document that it ends.
            yield previous, ids[: starts[0]], []
        yield source, ids[starts[0] :], starts - starts[0]
        previous = source


def _encode_documents(tokenizer: Tokenizer, documents: _Documents) -> _Encoded:
    # A tokenizer may read ahead, so these are the sources of the documents that it still holds.
    waiting: collections.deque[int] = collections.deque()

    def one_by_one() -> Iterator[Document]:
        for index, document in documents:
            for single in ([row] for row in document) if isinstance(document, Rows) else [document]:
                waiting.append(index)
                yield single

    source = 0
    for ids in tokenizer.encode_documents(one_by_one()):
        source = waiting.popleft() if ids is DOCUMENT_START else source
        yield source, ids, [0] if ids is DOCUMENT_START else []
