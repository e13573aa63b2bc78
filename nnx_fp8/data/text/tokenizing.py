"""Text as ids in the cache: tokenized once, and memory-mapped."""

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
    """The ids of each corpus, under the `given` tokenizer or else one of their characters."""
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
    for source in corpus.sources[:1]:
        fields = first_fields(source)
        if is_chat(fields, alpaca=version >= versions.HEEDS_ROWS) and "text" in fields:
            raise DataError(
                f"The rows of {source.path} hold both a 'text' and a chat. Say which to train on: "
                "set `text_field` to text, or to messages for the chats."
            )


def unused(layout: Layout, tokenizer: Tokenizer) -> Iterator[Tokens]:
    """The held-out splits that are not scored. Copies of them are not to be trained on either."""
    given = None if isinstance(tokenizer, CharTokenizer) else tokenizer
    for paths in layout.unused:
        try:
            (split,), own = tokenize([layout.unused_corpus(paths)], given, layout, False)
        except DataError:  # A test split need not have the training data's form.
            continue
        yield comparable(split, own, tokenizer)


def comparable(split: Tokens, own: Tokenizer, tokenizer: Tokenizer) -> Tokens:
    """Ids of their `own` alphabet, as those of `tokenizer`, for the search for copies alone.

    A character that `tokenizer` lacks becomes an id that no training text has.
    """
    if not (isinstance(own, CharTokenizer) and isinstance(tokenizer, CharTokenizer)):
        return split
    ids = np.array([tokenizer.alphabet.find(c) for c in own.alphabet]).astype(np.uint32)
    digest = cache.digest(split.digest, own.alphabet, tokenizer.alphabet)
    return dataclasses.replace(split, ids=ids[split.ids], digest=digest)


def joint(tokenizers: Sequence[Tokenizer]) -> Tokenizer:
    """One with all their characters, if they are all of characters. Otherwise the first."""
    alphabets = [own.alphabet for own in tokenizers if isinstance(own, CharTokenizer)]
    if len(alphabets) < len(tokenizers) or len(set(alphabets)) == 1:
        return tokenizers[0]
    return CharTokenizer("".join(sorted(set().union(*alphabets))))


def translated(split: Tokens, own: Tokenizer, tokenizer: Tokenizer) -> Tokens:
    """Ids of their `own` tokenizer, as `tokenizer` would give them. Only alphabets may differ."""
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
        written = id_files.write(map(id_files.Block, parts), dtype, folder / "0.bin")
        return {"0.bin": written.digests[0]}

    key = [split.digest, own.fingerprint, tokenizer.fingerprint]
    folder, info = cache.cached("alphabet", key, "", build, dict)
    ids = np.memmap(folder / "0.bin", dtype, mode="r")
    return dataclasses.replace(split, ids=ids, digest=info["0.bin"])
