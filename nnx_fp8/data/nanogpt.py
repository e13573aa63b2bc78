"""Token files as nanoGPT prepares them: bare uint16 ids, with meta.pkl for a character model."""

import hashlib
import pickletools
from pathlib import Path

import numpy as np

from nnx_fp8.data import cache, files
from nnx_fp8.data.tokenizer import CharTokenizer, IdTokenizer, Tokenizer
from nnx_fp8.errors import UserError


def find(path: Path, name: str) -> Path | None:
    """The token file that `path` is, or the one called `name` that it holds."""
    file = path / name if path.is_dir() else path
    return file if file.suffix.lower() == ".bin" and file.is_file() else None


def read(path: Path) -> tuple[np.ndarray, int, str]:
    """The ids, memory-mapped where they lie, the largest of them, and their digest."""
    _, info = cache.cached("bin", path.resolve(), files.signature([path]), lambda _: _scan(path))
    with files.reading(path):
        return np.memmap(path, "<u2", mode="r"), info["largest"], info["digest"]


def _scan(path: Path) -> cache.Info:
    size = files.total_size([path])
    if not size:
        raise UserError(f"{path} is empty: it holds no tokens.")
    largest, digest = 0, hashlib.sha256()
    with (
        files.reading(path),
        files.progress(f"Checking {path.name}", size) as (bar, task),
        path.open("rb") as file,
    ):
        if size % 2 or _is_another_format(file.read(4096)):
            raise UserError(f"{path} is not in nanoGPT's format: uint16 ids with no header.")
        file.seek(0)
        while block := file.read(1 << 22):
            largest = max(largest, int(np.frombuffer(block, "<u2").max()))
            digest.update(block)
            bar.advance(task, len(block))
    return {"largest": largest, "digest": digest.hexdigest()}


def _is_another_format(head: bytes) -> bool:
    """Spots files that would otherwise pass for ids: .npy, zip, llm.c's, and wider integers."""
    if head.startswith((b"\x93NUMPY", b"PK\x03\x04", (20240520).to_bytes(4, "little"))):
        return True
    ids = np.frombuffer(head, "<u2")
    return bool(len(ids) >= 64 and ids[1::2].max() < 4 <= ids[::2].max())


def choose_tokenizer(paths: list[Path], largest: int, tokenizer: Tokenizer | None) -> Tokenizer:
    """The tokenizer that made the ids in `paths`, as far as that can be known."""
    for path in paths:
        if alphabet := _alphabet(meta := path.with_name("meta.pkl")):
            own = CharTokenizer(alphabet)
            if (tokenizer := tokenizer or own).fingerprint != own.fingerprint:
                raise UserError(
                    f"{path} holds the characters listed in {meta}, but the model or --tokenizer "
                    "uses other tokens. Pass the text itself instead."
                )
    if tokenizer is None:
        files.notify(
            f"Nothing says which tokenizer made {paths[0]}, so samples will show ids. "
            "For nanoGPT's usual data, pass --tokenizer openai-community/gpt2."
        )
        return IdTokenizer(largest + 1)
    if largest >= tokenizer.vocab_size:
        raise UserError(
            f"{paths[0]} or its held-out file has the id {largest}, but the tokenizer has only "
            f"{tokenizer.vocab_size} tokens. Name the one that made it with --tokenizer."
        )
    return tokenizer


def _alphabet(meta: Path) -> str | None:
    """The characters in a meta.pkl, if it is there and as nanoGPT writes it.

    Unpickling can run code, so this only lists the file's numbers and strings, which read
    "vocab_size", n, "itos", 0, a character, 1, a character, and so on.
    """
    try:
        with meta.open("rb") as file:
            values = [
                value
                for opcode, value, _ in pickletools.genops(file)
                if opcode.stack_after in ([pickletools.pyint], [pickletools.pyunicode])
            ]
        size = values[values.index("vocab_size") + 1]
        table = values[values.index("itos") + 1 :][: 2 * size]  # type: ignore[operator]
        alphabet = "".join(table[1::2])  # type: ignore[arg-type]
    except (OSError, ValueError, TypeError, IndexError):
        return None
    return alphabet if len(alphabet) == size and table[::2] == list(range(size)) else None
