"""Tokenizes text into the cache once, and memory-maps the ids from there.

`load_text` calls `tokenize`, which has `encoding.py` do the work. An entry's key is the corpora's
paths, the encoding, the text field and the tokenizer's fingerprint, and its state is the files'
signature. The rest of this module translates ids from one alphabet of characters to another.
"""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from nnx_fp8.data import cache, files, versions
from nnx_fp8.data.holding_out import Tokens
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.text import encoding, id_files, shares
from nnx_fp8.data.text.corpus import Corpus, first_fields, is_chat
from nnx_fp8.data.text.layout import Layout
from nnx_fp8.data.text.tokenizer import CharTokenizer, Tokenizer
from nnx_fp8.data.text.tokenizer_specs import load_tokenizer

_CHUNK = 1 << 20


def tokenize(
    corpora: list[Corpus], given: Tokenizer | None, layout: Layout, find_documents: bool
) -> tuple[list[Tokens], Tokenizer]:
    """Returns the ids of each corpus and their tokenizer, from the cache if it has them.

    If no tokenizer is `given`, one is made of the corpora's characters.
    """
    opens_once = layout.version >= versions.KNOWS_FORMATS

    def build(folder: Path) -> cache.Info:
        tokenizer = given or encoding.fit_characters(corpora)
        if not opens_once:
            tokenizer = copy.copy(tokenizer)
            tokenizer.always_opens = True
        dtype = id_files.dtype_for(tokenizer)
        written = [encoding.write(c, tokenizer, folder / f"{i}.bin") for i, c in enumerate(corpora)]
        return {
            "digests": [part.digests[0] for part in written],
            # A tokenizer of the user's own may mark no documents, which leaves the counts unknown.
            "counts": [
                part.counts(len(corpus.sources), dtype) if part.firsts else []
                for part, corpus in zip(written, corpora, strict=True)
            ],
            "starts": [part.digests[1] for part in written],
            "dtype": dtype.str,
            "tokenizer": None if given else tokenizer.to_dict(),
        }

    def checksums(info: cache.Info) -> dict[str, str]:
        kinds = {"bin": info["digests"], "starts": info.get("starts", ())}
        return {f"{i}.{kind}": x for kind, digests in kinds.items() for i, x in enumerate(digests)}

    places = [[corpus.root.resolve(), layout.encoding, layout.text_field] for corpus in corpora]
    key = [places, given and given.fingerprint]
    # The state names the formats that are read, so that it differs from that of ids which an
    # earlier version made by reading the same files in another way.
    signatures = [files.signature(corpus.watched) for corpus in corpora]
    methods = [method for corpus in corpora for method in corpus.methods]
    methods += ["one opening"] * bool(given and given.opening and opens_once)
    state = cache.digest(signatures, *methods)
    # Entries from the first releases lack each file's count and the documents' starts. Where those
    # are needed, an entry under a second key is used, which always has them.
    if not find_documents:
        folder, info = cache.cached("text", key, state, build, checksums)
    if find_documents or ("starts" not in info and layout.version >= versions.KEEPS_APART):
        folder, info = cache.cached("text", [*key, "starts"], state, build, checksums)

    tokenizer, splits = given or load_tokenizer(info["tokenizer"]), []
    for index, corpus in enumerate(corpora):
        path, dtype, digest = folder / f"{index}.bin", info["dtype"], info["digests"][index]
        names = [str(source.path) for source in corpus.sources]
        if {"starts", "counts"} <= info.keys() and (counts := info["counts"][index]):
            splits.append(id_files.read(path, dtype, digest, names, counts, tokenizer))
        elif find_documents:
            raise DataError("This tokenizer marks no documents. Drop `mask_documents`.")
        else:
            ids = np.memmap(path, dtype, mode="r")
            edges = np.array([0, len(ids)])
            splits.append(Tokens(ids, np.zeros(1, int), 0, digest, [shares.span(names)], edges))
    return splits, tokenizer


def refuse_text_beside_chats(corpus: Corpus, version: int) -> None:
    """Raises if the corpus's first row has both a `text` and a chat, since either may be meant."""
    for source in corpus.sources[:1]:
        fields = first_fields(source)
        if is_chat(fields, alpaca=version >= versions.HEEDS_ROWS) and "text" in fields:
            raise DataError(
                f"The rows of {source.path} hold both a 'text' and a chat. Say which to train on: "
                "set `text_field` to text, or to messages for the chats."
            )


def unused(layout: Layout, tokenizer: Tokenizer) -> Iterator[Tokens]:
    """Yields the ids of each held-out split that is not scored, so that its copies can be cut."""
    given = None if isinstance(tokenizer, CharTokenizer) else tokenizer
    for paths in layout.unused:
        try:
            (split,), own = tokenize([layout.unused_corpus(paths)], given, layout, False)
        except DataError:  # A test split need not have the training data's form.
            continue
        yield comparable(split, own, tokenizer)


def comparable(split: Tokens, own: Tokenizer, tokenizer: Tokenizer) -> Tokens:
    """Renumbers character ids from their `own` alphabet to `tokenizer`'s, to search for copies.

    A character that `tokenizer` lacks becomes an id that no training text has. Ids of other
    tokenizers are returned as they are.
    """
    if not (isinstance(own, CharTokenizer) and isinstance(tokenizer, CharTokenizer)):
        return split
    ids = np.array([tokenizer.alphabet.find(c) for c in own.alphabet]).astype(np.uint32)
    digest = cache.digest(split.digest, own.alphabet, tokenizer.alphabet)
    return dataclasses.replace(split, ids=ids[split.ids], digest=digest)


def joint(tokenizers: Sequence[Tokenizer]) -> Tokenizer:
    """Returns a tokenizer of all their characters if all are by character, and else the first."""
    alphabets = [own.alphabet for own in tokenizers if isinstance(own, CharTokenizer)]
    if len(alphabets) < len(tokenizers) or len(set(alphabets)) == 1:
        return tokenizers[0]
    return CharTokenizer("".join(sorted(set().union(*alphabets))))


def translated(split: Tokens, own: Tokenizer, tokenizer: Tokenizer) -> Tokens:
    """Converts ids from their `own` tokenizer to `tokenizer`, and caches the result.

    It raises unless the two are the same, or are both by character and no character is missing.
    """
    if own is tokenizer or own.fingerprint == tokenizer.fingerprint:
        return split
    if not (isinstance(own, CharTokenizer) and isinstance(tokenizer, CharTokenizer)):
        raise DataError(
            f"it was prepared with a tokenizer of {own.vocab_size:,} ids, and the model or "
            f"`tokenizer` has another, of {tokenizer.vocab_size:,}. Prepare the text with that "
            "one. For a new model, drop `tokenizer`: the folder brings its own."
        )
    table, dtype = tokenizer.encode(own.alphabet), id_files.dtype_for(tokenizer)

    def build(folder: Path) -> cache.Info:
        parts = (table[split.ids[at : at + _CHUNK]] for at in range(0, len(split), _CHUNK))
        written = id_files.write(map(id_files.Chunk, parts), dtype, folder / "0.bin")
        return {"0.bin": written.digests[0]}

    key = [split.digest, own.fingerprint, tokenizer.fingerprint]
    folder, info = cache.cached("alphabet", key, "", build, dict)
    ids = np.memmap(folder / "0.bin", dtype, mode="r")
    return dataclasses.replace(split, ids=ids, digest=info["0.bin"])
