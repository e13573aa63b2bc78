"""Finds and opens token ids that other programs prepared: nanoGPT, llm.c, Megatron or Parquet.

`load_text` calls `find` to tell such files from text and to sort them into splits, and then `read`.
That maps .bin files with `shards.py`, and copies Parquet with `id_tables.py`.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from nnx_fp8.data import files, splits, versions
from nnx_fp8.data.holding_out import Tokens
from nnx_fp8.data.messages import DataError, LeftOut, some
from nnx_fp8.data.text import id_tables, megatron, nanogpt, shards
from nnx_fp8.data.text.id_files import Encoded
from nnx_fp8.data.text.layout import Layout, describes, is_data_name
from nnx_fp8.data.text.tokenizer import Tokenizer

_CHUNK = 1 << 24
_PARQUET, _MEGATRON = "Parquet", "Megatron's, with an .idx"


def find(
    paths: list[Path], layout: Layout, val_fraction: float, text_field: str | None
) -> list[list[Path]]:
    """Returns the token files to train on, followed by any held-out ones. For text it returns [].

    `paths` is the data's path, optionally followed by that of the held-out data.
    """
    named = [_named(path, name) for path, name in zip(paths, ("train", "val"), strict=False)]
    found = [
        [file] if file else _among(path, layout, text_field)
        for path, file in zip(paths, named, strict=True)
    ]
    if not any(found):
        return []
    if not all(found):
        raise DataError("`data` and `val_data` must both be text, or both be token files.")
    train, roots = named[0], [file or path for path, file in zip(paths, named, strict=True)]
    if train and paths[0].is_dir() and layout.version >= versions.KNOWS_SHARDS:
        # Beside train.bin, every .bin with a split's word counts.
        bins = [p for p in files.children(paths[0]) if p.suffix == ".bin" and files.is_file(p)]
        roots[0], found[0] = paths[0], [path for path in bins if splits.parse(path.stem).role]
        layout.left_out += [LeftOut(path, "of no split") for path in bins if path not in found[0]]
    elif all(named):
        val = _named(train.parent, "val") if train and train.stem == "train" else None
        return [*found, [val]] if val and not paths[1:] else found
    layout.token_files = set(itertools.chain(*found))
    return layout.split(roots, val_fraction)


def read_beside(name: str) -> list[str]:
    """Returns the names of the files to copy from a bucket along with the token file `name`.

    Those are its .bin and .idx, meta.pkl, and for train.bin the val files. `name` may also be
    Megatron's prefix.
    """
    stem = name.removesuffix(".bin").removesuffix(".idx")
    stems = [stem, "val"] if name in ("train.bin", "train.idx") else [stem]
    pairs = [stem + suffix for stem in stems for suffix in (".bin", ".idx")]
    return pairs if stem == name else [*pairs, "meta.pkl"]


def _named(path: Path, stem: str) -> Path | None:
    """Returns the .bin that `path` is, or indexes, or as a folder holds under `stem`; or None."""
    file = path / f"{stem}.bin" if path.is_dir() else path
    if file.suffix == ".idx" and files.is_file(file) and megatron.is_index(file):
        return _bin_of(file)
    return file if file.suffix.lower() == ".bin" and files.is_file(file) else None


def _bin_of(index: Path) -> Path:
    """Returns the .bin that a Megatron index belongs to, and raises if it is missing."""
    if not files.is_file(path := index.with_suffix(".bin")):
        raise DataError(f"{index} is Megatron's index of {path.name}, which is missing beside it.")
    return path


def _among(root: Path, layout: Layout, text_field: str | None) -> list[Path]:
    """Returns the token files in a folder or a glob, or [] for text. It refuses a blend of both."""
    if layout.version < versions.KNOWS_SHARDS:
        return []
    paths = files.walk(root, layout.ignore)
    bins, tables, indexes = (
        [path for path in paths if path.suffix.lower() == suffix]
        for suffix in (".bin", ".parquet", ".idx")
    )
    indexed = [_bin_of(path) for path in indexes if megatron.is_index(path)]
    # Parquet whose conversion lies beside it is never opened.
    stems = {files.unpacked_path(path).with_suffix("") for path in {*paths} - {*tables}}
    tables = [path for path in tables if path.with_suffix("") not in stems]
    if indexed or any(map(nanogpt.has_header, bins)):
        found = list(dict.fromkeys(bins + indexed))
    elif tables and id_tables.holds_ids(tables[0], text_field):
        found = tables
    elif all(describes(path) or path.name == "meta.pkl" for path in {*paths} - {*bins, *indexes}):
        found = bins  # Bare ids look like any binary file, so they count only among themselves.
    else:
        found = []
    if not found:
        return []
    others = sorted({*paths} - {*found, *(path.with_suffix(".idx") for path in found)})
    if texts := [str(path) for path in others if _is_other_text(path, found, files.top_of(root))]:
        raise DataError(
            f"{root} holds both token ids ({some(list(map(str, found)), 1)}) and text "
            f"({some(texts, 3)}). Name those to train on with a quoted glob, such as "
            f"'{files.top_of(root)}/*{found[0].suffix}'."
        )
    layout.left_out += [
        LeftOut(path, "no token file") for path in others if path.name != "meta.pkl"
    ]
    return found


def _is_other_text(path: Path, token_files: Sequence[Path], top: Path) -> bool:
    """Whether a file beside token files is more data, and not their source, settings or cache."""
    if describes(path) or path.suffix == ".json" or path.name == "merges.txt":
        return False
    stem = path.relative_to(top).parts[0].partition(".")[0]
    return is_data_name(path.name) and not any(own.name.startswith(stem) for own in token_files)


def read(
    found: list[list[Path]],
    given: Tokenizer | None,
    layout: Layout,
    find_documents: bool,
    text_field: str | None,
) -> Encoded:
    """Opens the splits that `find` returned, and checks their ids against the vocabulary.

    `given` is the user's tokenizer, if any. With `find_documents`, files that do not list their
    documents are searched for end-of-text tokens.
    """
    knows_shards = layout.version >= versions.KNOWS_SHARDS

    def opened(paths: list[Path]) -> tuple[Tokens, dict[Path, int], bool]:
        """Returns a split's ids, each file's largest, and whether documents are listed."""
        if (kind := _one_kind(paths) if knows_shards else "") == _PARQUET:
            return *id_tables.read(paths, heed_labels=text_field is None), True
        return *shards.read(paths, indexed=kind == _MEGATRON), kind == _MEGATRON

    parts = list(map(opened, found))
    largest = {path: id for _, own, _ in parts for path, id in own.items()}
    tokenizer = nanogpt.choose_tokenizer(largest, given)

    def with_documents(tokens: Tokens, is_listed: bool) -> Tokens:
        if is_listed or not find_documents:
            return tokens
        starts = _starts_in(tokens.ids, tokenizer, knows_shards)
        return dataclasses.replace(tokens, starts=starts, gap=1)

    def unused() -> Iterator[Tokens]:
        for tokens, _, is_listed in map(opened, layout.unused):
            yield with_documents(tokens, is_listed)

    used = [with_documents(tokens, is_listed) for tokens, _, is_listed in parts]
    return Encoded(used, tokenizer, unused())


def _one_kind(paths: list[Path]) -> str:
    """Returns the format that all these token files share, and raises if they differ.

    Files of different formats come from different tokenizers, or one has lost its index.
    """
    kinds = {_kind(path): path for path in paths}
    if len(kinds) > 1:
        listed = ", and ".join(f"{path} is {kind}" for kind, path in kinds.items())
        raise DataError(f"The token files differ: {listed}. Mend or remove the odd ones.")
    return next(iter(kinds))


def _kind(path: Path) -> str:
    """Returns the name of a token file's format, as an error would give it."""
    if path.suffix.lower() == ".parquet":
        return _PARQUET
    if files.is_file(path.with_suffix(".idx")):
        return _MEGATRON
    dtype, offset = nanogpt.storage(path)
    return f"llm.c's, of {np.dtype(dtype)}" if offset else "bare ids, with no header and no .idx"


def _starts_in(ids: np.ndarray, tokenizer: Tokenizer, heed_opening: bool) -> np.ndarray:
    """Returns the indices at which documents start: 0, and after each end-of-text token.

    With `heed_opening`, one also starts at each token that the tokenizer opens a text with.
    """
    if tokenizer.eos_id is None:
        raise DataError(
            "Only an end-of-text token shows where the documents of a token file end. Name the "
            "`tokenizer` that has one, or drop `mask_documents`."
        )
    # llm.c's files for Llama 3 have only the opening token between documents.
    opening = [id for id in tokenizer.opening[:1] if heed_opening and id != tokenizer.eos_id]
    starts = [np.zeros(1, np.int64)]
    for at in range(0, len(ids), _CHUNK):
        part = ids[at : at + _CHUNK]
        starts.append(np.flatnonzero(part == tokenizer.eos_id) + at + 1)
        starts += [np.flatnonzero(part == id) + at for id in opening]
    return np.unique(np.concatenate(starts))
