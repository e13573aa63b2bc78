"""`load_text`: from a path or a name to training and held-out token ids.

It tells what the path holds: a prepared folder, token files, or text to tokenize into the cache. It
then has `holding_out.py` split the ids and remove copies. `TextTask` calls it for the scripts, and
`windows.py` makes batches of the result.
"""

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
    """A tokenized corpus, split into training and held-out ids. `load_text` returns it.

    Examples:
        >>> from pathlib import Path
        >>> from nnx_fp8 import data
        >>> _ = Path("pangram.txt").write_text("Sphinx of black quartz, judge my vow")
        >>> text = data.load_text("pangram.txt", tokenizer="byte")
        >>> text.tokenizer.decode(text.train), text.tokenizer.decode(text.val)
        ('Sphinx of black quartz, judge my', ' vow')
    """

    train: np.ndarray
    """The ids to train on, `(tokens,)`, as unsigned integers. Pass them to `text_batches`.

    Over 16 million ids that lie in several stretches on disk are not a NumPy array, but an object
    that has a length and reads an index, a slice or an array of indices in the same way.
    """
    val: np.ndarray
    """The held-out ids, in the same form as `train`. Pass them to `text_eval_batches`."""
    tokenizer: Tokenizer
    """The tokenizer that the ids belong to."""
    fingerprint: str
    """A digest of the ids, the split and the tokenizer. Moving the files does not change it."""
    _details: tuple[str, ...] = ()
    train_starts: np.ndarray | None = None
    """The index in `train` at which each document starts. None without `find_documents=True`."""
    val_starts: np.ndarray | None = None
    """The index in `val` at which each document starts. None without `find_documents=True`."""
    _splits: Sequence[Tokens] = ()
    """The training text, and then each held-out one."""

    def summary(self) -> list[str]:
        """Describes how many tokens of each file are trained on, held out and left out.

        Returns:
            Lines to print. The first has the totals.
        """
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
    """Tokenizes a corpus, and splits its ids into a training part and a held-out part.

    The text is streamed, so it may be larger than memory. Its ids are written once to the cache
    (`$NNX_FP8_CACHE`, by default `~/.cache/nnx-fp8`) and memory-mapped from there. Between
    documents stands the tokenizer's end-of-text token, or a blank line if it has none.

    The held-out part is `val_data`, or else the validation or test split in the folder `data`, or
    else `val_fraction` of each file. No document or long passage ends up in both parts: exact
    copies are cut from one side. The split involves no random seed.

    Args:
        data: A text file, which is one document; a JSON Lines, JSON, Parquet or CSV file, with a
            document in each row; a folder or a glob of such files; a folder that `nnx-fp8 prepare`
            wrote; token ids, as nanoGPT, llm.c and Megatron store them or in Parquet; or
            `"tinyshakespeare"`, which is downloaded once. Files may be compressed, and may lie in a
            bucket. None is Python's language reference: half a megabyte that needs no network, but
            differs between Python versions.
        val_data: Held-out data, of the same kinds as `data`.
        tokenizer: `"char"` for one id per character of the data, or anything that `load_tokenizer`
            takes. Under `"char"`, a prepared folder brings its own tokenizer, and so does nanoGPT's
            `meta.pkl`.
        val_fraction: The share of `data` to hold out, from 0 to 1, where there is no other held-out
            data. Of a single file, its end is held out.
        encoding: The files' encoding. None is UTF-8. A byte order mark overrides it, and nothing
            else is guessed.
        text_field: The field or column that holds a row's text. None is `"text"`.
        ignore: Paths inside the data to pass over, such as the run's own folder.
        find_documents: Whether to fill in `train_starts` and `val_starts`, with which
            `text_batches` keeps the documents of a row apart.
        version: The version of the rules that choose and split the data. Leave it, unless you are
            rebuilding the data of a run that stored an earlier one.

    Returns:
        The ids of both parts, and their tokenizer.

    Raises:
        UserError: If a file is missing, damaged or holds chats, if a name in the folder may or may
            not mean held-out data, or if all of the training text is also held out.

    Examples:
        >>> from pathlib import Path
        >>> from nnx_fp8 import data
        >>> _ = Path("numbers.txt").write_text(" ".join(map(str, range(100))))
        >>> text = data.load_text("numbers.txt")
        >>> print(*text.summary(), sep="\\n")
        260 tokens to train on and 29 held out, from a vocabulary of 11.
          numbers.txt: 260 to train on, and 29 held out
        >>> text.tokenizer.decode(text.train[:9])
        '0 1 2 3 4'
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

    # The fingerprint is that of the plain split, unless the rules further down change the split.
    # So data that they leave alone has the same fingerprint under every version.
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
        elif val_data is not None or val_fraction < 1:  # Otherwise the data is only evaluated.
            unused = list(others)
            train = holding_out.without_copies(train, [val, *unused])
        if (train.digest, val.digest) != plain:
            fingerprint = cache.digest(train.digest, val.digest, used.fingerprint)

    details = shares.describe(train, val) + messages.left_out_lines(layout.left_out)
    if repeated := sum(map(len, splits)) - len(train) - len(val):
        details.append(f"Left out {repeated:,} tokens that training and held-out text share.")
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
    """Returns `text` with everything that the `others` hold out cut from its training ids."""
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
    """Opens the prepared folder `paths[0]`. A second path replaces the folder's held-out split."""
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
    """Returns the local path or glob of `data`, followed by that of `val_data` if it is given.

    Data in a bucket, or known by name, is fetched first. `val_fraction` is only range-checked.
    """
    if not 0 <= val_fraction <= 1:
        raise DataError(f"`val_fraction` must be between 0 and 1, not {val_fraction}.")
    paths = [_language_reference() if data is None else _locate(data, "`data`")]
    return paths if val_data is None else [*paths, _locate(val_data, "`val_data`")]


def _locate(data: PathLike, keyword: str) -> Path:
    """Resolves one name, URL, Megatron prefix, glob or path. Errors name the argument `keyword`."""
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
    """Writes the default corpus, Python's language reference, to the cache and returns its path."""
    from pydoc_data.topics import topics

    text = "\n".join(topics[name] for name in sorted(topics))
    content = text.encode("utf-8-sig")
    checksums = {"reference.txt": hashlib.sha256(content).hexdigest()}

    def write(folder: Path) -> cache.Info:
        (folder / "reference.txt").write_bytes(content)
        return {}

    folder, _ = cache.cached("python", cache.digest(text), "", write, lambda _: checksums)
    return folder / "reference.txt"
