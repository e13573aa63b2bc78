"""Tokenizes chat rows into the cache once, and memory-maps the examples from there.

`load_chats` calls `prepare`, which has `rows.py` encode each row. An entry takes 5 bytes a token.
Its key has the paths, the tokenizer's fingerprint and the context. Its state has the files'
signature and the tokenizer's config, so that an edited chat template replaces the entry.
"""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from nnx_fp8.data import cache, files, messages, versions
from nnx_fp8.data.chat.earlier import EarlierEncoder
from nnx_fp8.data.chat.packing import Examples
from nnx_fp8.data.chat.rows import Encoded, RowEncoder
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.text.corpus import Corpus, Source
from nnx_fp8.data.text.layout import Layout
from nnx_fp8.data.text.tokenizer import Tokenizer

# An entry has these files for each split. Before `HEEDS_ROWS`, it had only the first three.
_DTYPES = {"ids": "<i4", "trained": "?", "lengths": "<i8", "sizes": "<i8", "keys": "<u8"}
_EARLIER_FILES = ("ids", "trained", "lengths")


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """The chats of one split, each with one example or more. A chat's examples stay together."""

    examples: Examples
    sizes: np.ndarray
    """How many examples each chat has."""
    keys: np.ndarray
    """For each chat, a 64-bit hash that its copies share."""

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, chats: np.ndarray) -> "Split":
        """Selects chats, with all of their examples, by a sorted array of indices."""
        chosen = np.repeat(np.isin(np.arange(len(self)), chats), self.sizes)
        return Split(self.examples[chosen], self.sizes[chats], self.keys[chats])


class Prepared(NamedTuple):
    """What `prepare` returns: a `Split` for each corpus, and `notes` for the summary."""

    splits: list[Split]
    digests: Any
    """Values for the fingerprint. They change with what is trained on, but not with the context."""
    file_of: np.ndarray
    """For each chat in the first split, the index of its file."""
    notes: Sequence[str]


def prepare(
    corpora: list[Corpus], tokenizer: Tokenizer, layout: Layout, context: int, longest: int | None
) -> Prepared:
    """Returns the tokenized chats of each corpus, from the cache if it has them.

    Without `longest`, examples are stored only as far as `context` needs. With it they are stored
    whole, so that the context can grow afterwards.
    """
    is_earlier = layout.version < versions.HEEDS_ROWS
    names = _EARLIER_FILES if is_earlier else tuple(_DTYPES)
    reach = max(context, longest or 0), longest is not None

    def build(folder: Path) -> cache.Info:
        earlier = EarlierEncoder(tokenizer, layout.text_field)
        encoder = RowEncoder(tokenizer, layout.text_field, *reach)
        encode = (lambda row: Encoded([earlier(row)], b"", b"")) if is_earlier else encoder
        written = [_write(c, encode, folder / str(i), names) for i, c in enumerate(corpora)]
        info = {path.name: cache.checksum(path) for path in folder.iterdir()}
        more = {"contents": [digest for _, digest in written], "notes": encoder.notes()}
        return info | {"counts": written[0][0]} | ({} if is_earlier else more)

    def checksums(info: cache.Info) -> cache.Info:
        return {name: digest for name, digest in info.items() if "." in name}

    roots = [split.root.resolve() for split in corpora]
    key: list[Any] = [roots, layout.encoding, layout.text_field, tokenizer.fingerprint]
    key += [] if is_earlier else [versions.HEEDS_ROWS, *reach]
    signatures = [files.signature(split.watched) for split in corpora]
    state = cache.digest(signatures, getattr(tokenizer, "config", None))
    folder, info = cache.cached("chat", key, state, build, checksums)
    # Entries from the first releases lack each file's count of chats. Where that is needed, an
    # entry under a second key is used, which always has it.
    if "counts" not in info and corpora[0].sources[1:] and layout.version >= versions.KEEPS_APART:
        folder, info = cache.cached("chat", [*key, "counts"], state, build, checksums)
    splits = [_read(folder / str(i), context, names) for i in range(len(corpora))]
    counts = info.get("counts", [len(splits[0])])
    template = getattr(tokenizer, "config", {}).get("chat_template")
    digests = checksums(info) if is_earlier else [info["contents"], tokenizer.fingerprint, template]
    file_of = np.repeat(np.arange(len(counts)), counts)
    return Prepared(splits, digests, file_of, info.get("notes", ()))


def _write(
    split: Corpus, encode: Callable[[Any], Encoded | None], stem: Path, names: Sequence[str]
) -> tuple[list[int], str]:
    """Encodes a corpus's rows into a file `stem.name` for each of `names`.

    Returns the number of chats in each source, and a digest of their content.
    """

    def chats_of(source: Source, binary: BinaryIO) -> Iterator[Encoded | None]:
        if source.rows is None:
            raise DataError(
                f"{source.path} lies among chats, but is no JSON or Parquet. To train on it with "
                'them, write it as JSON Lines of {"text": "..."}.'
            )
        for place, row in source.rows(source, binary):
            with messages.about(f"{source.path}, {place}"):
                yield encode(row)

    counts, digest = [0] * len(split.sources), hashlib.sha256()
    with contextlib.ExitStack() as stack:
        out = {name: stack.enter_context(stem.with_suffix(f".{name}").open("wb")) for name in names}
        for index, chat in stack.enter_context(split.open("Tokenizing", chats_of)):
            if chat is None:
                continue
            for ids, trained in chat.examples:
                out["ids"].write(ids.astype(_DTYPES["ids"]).tobytes())
                out["trained"].write(trained.tobytes())
                out["lengths"].write(len(ids).to_bytes(8, "little"))
            if "keys" in out:
                out["sizes"].write(len(chat.examples).to_bytes(8, "little"))
                out["keys"].write(chat.key)
            digest.update(chat.content)
            counts[index] += 1
            if not counts[index] % 1000:
                cache.require_room(stem.parent)
        if not out["ids"].tell():
            raise DataError(
                f"{split.root} is empty: its rows give no tokens, or all have the label false."
            )
    return counts, digest.hexdigest()


def _read(stem: Path, context: int, names: Sequence[str]) -> Split:
    """Memory-maps the files that `_write` wrote, as a `Split`.

    In the earlier layout each chat is one example, and its key is a hash of its ids.
    """
    ids, trained, lengths, *of_chats = (
        np.asarray(np.memmap(stem.with_suffix(f".{name}"), _DTYPES[name], mode="r"))
        for name in names
    )
    ends = np.cumsum(lengths)
    examples = Examples(ids, trained, ends - lengths, lengths, context)
    if of_chats:
        return Split(examples, *of_chats)
    spans = zip(examples.starts.tolist(), ends.tolist(), strict=True)
    keys = b"".join(hashlib.sha256(ids[a:b].data).digest()[:8] for a, b in spans)
    return Split(examples, np.ones(len(lengths), np.int64), np.frombuffer(keys, np.uint64))
