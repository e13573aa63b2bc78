"""From what `--data` names to token ids, prepared once and memory-mapped."""

import dataclasses
import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnx_fp8.data import cache, files, nanogpt
from nnx_fp8.data.corpus import Corpus
from nnx_fp8.data.files import PathLike
from nnx_fp8.data.tokenizer import CharTokenizer, Tokenizer, load_tokenizer
from nnx_fp8.errors import UserError

TINY_SHAKESPEARE = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt",
    "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
)

_HELD_OUT_NAME = re.compile(r"(val|valid|validation|test)[-_.]", re.IGNORECASE)

# The ids of each source, a digest of each, and the tokenizer.
_Loaded = tuple[list[np.ndarray], list[str], Tokenizer]


@dataclasses.dataclass(frozen=True, eq=False)
class TextData:
    train: np.ndarray
    val: np.ndarray
    tokenizer: Tokenizer
    fingerprint: str
    """A digest of the ids, the split and the tokenizer. Where the files lie plays no part."""

    def summary(self) -> list[str]:
        """Lines for the user that say what was read and held out."""
        return [
            f"{len(self.train):,} tokens to train on and {len(self.val):,} held out, "
            f"from a vocabulary of {self.tokenizer.vocab_size:,}."
        ]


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
        data: A text or JSON Lines file (either may be gzip), a folder of them, nanoGPT's
            train.bin or its folder, or "tinyshakespeare". None is Python's language reference.
        val_data: Held-out data of the same kinds. By default, the end of `data`.
        tokenizer: "char" for the characters in the data, or anything `load_tokenizer` takes.
        val_fraction: How much of `data` to hold out, where there is no other held-out data.
        encoding: That of files with no byte order mark. By default, UTF-8.
        text_field: The field of JSON Lines that holds the text.
        ignore: Paths inside the data that are no part of it, such as the run's own folder.
    """
    if not 0 <= val_fraction <= 1:
        raise UserError(f"--val-fraction must be between 0 and 1, not {val_fraction}.")
    paths = [_language_reference() if data is None else _locate(data, "--data")]
    if val_data is not None:
        paths.append(_locate(val_data, "--val-data"))
    given = None if tokenizer == "char" else load_tokenizer(tokenizer)

    if token_files := _token_files(paths):
        arrays, digests, used = _read_token_files(token_files, given)
    else:
        arrays, digests, used = _tokenize(_corpora(paths, encoding, text_field, ignore), given)

    if len(arrays) == 1:
        cut = int(len(arrays[0]) * (1 - val_fraction))
        arrays = [arrays[0][:cut], arrays[0][cut:]]
    train, val = arrays
    return TextData(train, val, used, cache.digest(digests, len(train), used.fingerprint))


def _locate(data: PathLike, flag: str) -> Path:
    if data == "tinyshakespeare" and not Path(data).exists():
        return cache.download(*TINY_SHAKESPEARE)
    return files.existing(data, flag)


def _language_reference() -> Path:
    """Real text that every Python has, as a file."""
    from pydoc_data.topics import topics

    text = "\n".join(topics[name] for name in sorted(topics))

    def write(folder: Path) -> cache.Info:
        (folder / "reference.txt").write_text(text, "utf-8-sig")
        return {}

    return cache.cached("python", cache.digest(text), "", write)[0] / "reference.txt"


def _token_files(paths: list[Path]) -> list[Path]:
    """The training and held-out files, if the data comes already tokenized."""
    train = nanogpt.find(paths[0], "train.bin")
    if len(paths) == 2:
        val = nanogpt.find(paths[1], "val.bin")
        if (train is None) != (val is None):
            raise UserError("--data and --val-data must both be text, or both be .bin token files.")
    else:
        val = nanogpt.find(train.parent, "val.bin") if train and train.stem == "train" else None
    return [path for path in (train, val) if path]


def _read_token_files(paths: list[Path], given: Tokenizer | None) -> _Loaded:
    arrays, largest, digests = zip(*map(nanogpt.read, paths), strict=True)
    return list(arrays), list(digests), nanogpt.choose_tokenizer(paths, max(largest), given)


def _corpora(
    roots: list[Path], encoding: str | None, text_field: str, ignore: Sequence[PathLike]
) -> list[Corpus]:
    """Lists the files, so that held-out ones inside the training folder are not trained on."""
    train, *held_out = listed = [files.walk(root, files.resolved(ignore)) for root in roots]
    if held_out:
        taken = {path.resolve() for path in held_out[0]}
        listed[0] = [path for path in train if path.resolve() not in taken] or train
    elif roots[0].is_dir() and (named := [p for p in train if _HELD_OUT_NAME.match(p.name)]):
        files.notify(
            f"{named[0]} is read as part of --data. To hold it out, pass it as --val-data."
        )
    return [Corpus(root, listed[i], encoding, text_field) for i, root in enumerate(roots)]


def _tokenize(corpora: list[Corpus], given: Tokenizer | None) -> _Loaded:
    def build(folder: Path) -> cache.Info:
        tokenizer = given or _fit_characters(corpora)
        dtype = np.min_scalar_type(tokenizer.vocab_size - 1)
        return {
            "digests": [
                _write_ids(corpus, tokenizer, dtype, folder / f"{index}.bin")
                for index, corpus in enumerate(corpora)
            ],
            "dtype": dtype.str,
            "tokenizer": None if given else tokenizer.to_dict(),
        }

    key = [[c.root.resolve(), c.encoding, c.text_field] for c in corpora]
    state = cache.digest([files.signature(c.paths) for c in corpora])
    folder, info = cache.cached("text", [key, given and given.fingerprint], state, build)
    arrays = [np.memmap(folder / f"{i}.bin", info["dtype"], mode="r") for i in range(len(corpora))]
    return list(arrays), info["digests"], given or load_tokenizer(info["tokenizer"])


def _fit_characters(corpora: list[Corpus]) -> CharTokenizer:
    alphabet: set[str] = set()
    for corpus in corpora:
        with corpus.open("Listing characters") as documents:
            alphabet |= CharTokenizer.alphabet_of(documents)
    return CharTokenizer("".join(sorted(alphabet)))


def _write_ids(corpus: Corpus, tokenizer: Tokenizer, dtype: np.dtype, path: Path) -> str:
    digest = hashlib.sha256()
    with corpus.open("Tokenizing") as documents, path.open("wb") as file:
        for ids in tokenizer.encode_documents(documents):
            block = ids.astype(dtype).data
            file.write(block)
            digest.update(block)
        if not file.tell():
            raise UserError(f"{corpus.root} is empty: its text gives no tokens.")
    return digest.hexdigest()
