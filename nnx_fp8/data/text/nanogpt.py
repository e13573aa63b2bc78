"""Reads the token files of nanoGPT and llm.c, and finds the tokenizer for any token files.

nanoGPT's .bin is bare uint16 ids, and llm.c's has a header. `shards.py` maps both. A character
model's alphabet is in a meta.pkl, which is unpickled without importing anything that it names.
"""

import pickle
import re
from pathlib import Path

import numpy as np

from nnx_fp8.data import files, messages
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.text import formats
from nnx_fp8.data.text.tokenizer import CharTokenizer, IdTokenizer, Tokenizer

# llm.c's files start with 256 int32: a date that names the format, a version, and a count.
_LLMC_HEADER = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_FORMATS = "nanoGPT's format (uint16 ids with no header) or llm.c's, and has no Megatron .idx"
_MOST_IDS = 1 << 24


def has_header(path: Path) -> bool:
    """Whether a file starts as llm.c's do."""
    with files.reading(path), path.open("rb") as file:
        return int.from_bytes(file.read(4), "little") in {magic for magic, _ in _LLMC_DTYPES}


def storage(path: Path) -> tuple[str, int]:
    """Returns the dtype of a .bin file's ids, and the byte at which they start.

    It raises if the file is empty, is cut short, or is plainly something else.
    """
    size = files.total_size([path])
    with files.reading(path), path.open("rb") as file:
        head = file.read(4096)
    magic, version, count = (int.from_bytes(head[at : at + 4], "little") for at in (0, 4, 8))
    dtype = _LLMC_DTYPES.get((magic, version))
    if size == 0 or (dtype and size == _LLMC_HEADER and count == 0):
        raise DataError(f"{path} is empty: it holds no tokens.")
    if dtype:
        if size != _LLMC_HEADER + count * np.dtype(dtype).itemsize:
            raise DataError(
                f"{path} is damaged: its llm.c header promises {count:,} tokens, but it has "
                f"{size:,} bytes. Prepare it again."
            )
        return dtype, _LLMC_HEADER
    if size < _LLMC_HEADER and has_header(path):
        raise DataError(f"{path} is damaged: it ends inside its llm.c header. Copy it again.")
    if cause := _another_format(head, magic, size):
        raise DataError(f"{path} is not in {_FORMATS}: {cause}.")
    return "<u2", 0


def _another_format(head: bytes, magic: int, size: int) -> str | None:
    """Returns the reason why a file cannot be bare uint16 ids, or None if it can."""
    # Ids can start with any two or three bytes, so only longer signatures count.
    known = formats.by_content(head)
    if known and not formats.by_content(head[:3]):
        return f"it is {known.name}"
    if head.startswith((b"\x1f\x8b\x08\x00", b"\x1f\x8b\x08\x08", b"\xfd7zXZ", b"BZh91AY")):
        return "it is compressed. Unpack it first"
    if 20240000 < magic < 20300000 and not any(head[_LLMC_HEADER // 2 : _LLMC_HEADER]):
        return f"its header, {magic}, is not that of llm.c's training tokens"
    if re.fullmatch(rb"[\t\n\r -~]{128,}", head):
        return "it is text. Rename it to .txt"
    if size % 2:
        return "it has an odd number of bytes, as if cut short"
    ids = np.frombuffer(head, "<u2")
    if len(ids) >= 64 and ids[1::2].max() < 4 <= ids[::2].max():
        return "its ids are wider than 16 bits"
    return None


def choose_tokenizer(largest: dict[Path, int], tokenizer: Tokenizer | None) -> Tokenizer:
    """Returns the tokenizer for some token files, given the largest id in each.

    That is `tokenizer`, or else the alphabet in a meta.pkl beside them, or else an `IdTokenizer`.
    It raises if the first two disagree, or if an id is beyond the vocabulary.
    """
    # A model that was trained on bare ids reads them whatever they stand for.
    for path in [] if isinstance(tokenizer, IdTokenizer) else largest:
        if alphabet := _alphabet(meta := path.with_name("meta.pkl")):
            own = CharTokenizer(alphabet)
            if (tokenizer := tokenizer or own).fingerprint != own.fingerprint:
                raise DataError(
                    f"{path} holds the characters listed in {meta}, but the model or `tokenizer` "
                    "uses other tokens. Pass the text itself instead."
                )
    path, id = max(largest.items(), key=lambda item: item[1])
    if tokenizer is None:
        if id >= _MOST_IDS:
            raise DataError(
                f"{path} has the id {id}, which is beyond any vocabulary. It is damaged, or holds "
                "no tokens."
            )
        messages.notify(
            f"Nothing says which tokenizer made {next(iter(largest))}, so samples will show ids. "
            "Name it with --tokenizer: nanoGPT's and llm.c's usual one is openai-community/gpt2."
        )
        return IdTokenizer(id + 1)
    if id >= tokenizer.vocab_size:
        raise DataError(
            f"{path} has the id {id}, but the tokenizer has only {tokenizer.vocab_size} tokens. "
            "Name the one that made it with `tokenizer`."
        )
    return tokenizer


class _Inert(dict[object, object]):
    """Stands in for every class and function that a pickle names, and does nothing."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass

    def extend(self, _: object) -> None:
        pass


class _PlainUnpickler(pickle.Unpickler):
    """Loads numbers, strings and containers. It imports nothing, so a pickle can run no code."""

    def find_class(self, module: str, name: str) -> type:
        return _Inert


def _alphabet(meta: Path) -> str | None:
    """Returns a meta.pkl's characters in the order of their ids, or None if it lists none."""
    if not files.is_file(meta):
        return None
    advice = "Prepare the data again, or remove the file to train on bare ids."
    with files.reading(meta), meta.open("rb") as file:
        try:
            content = _PlainUnpickler(file).load()
        except Exception as error:  # A damaged pickle raises errors of many types.
            raise DataError(f"{meta} is damaged ({error}). {advice}") from None
    if not isinstance(content, dict):
        return None
    itos, stoi = content.get("itos"), content.get("stoi")
    tables = [dict(enumerate(itos)) if isinstance(itos, list | tuple | str) else itos]
    if isinstance(stoi, dict) and all(isinstance(index, int) for index in stoi.values()):
        tables.append({index: character for character, index in stoi.items()})
    alphabets = {_in_order(table) for table in tables} - {None}
    if len(alphabets) > 1:
        raise DataError(f"In {meta}, 'itos' and 'stoi' disagree. {advice}")
    return alphabets.pop() if alphabets else None


def _in_order(table: object) -> str | None:
    """Joins a table from ids to characters into a string. None if it has gaps or longer tokens."""
    if not isinstance(table, dict):
        return None
    tokens = [table.get(index) for index in range(len(table))]
    characters = [token for token in tokens if isinstance(token, str) and len(token) == 1]
    return "".join(characters) if tokens and characters == tokens else None
