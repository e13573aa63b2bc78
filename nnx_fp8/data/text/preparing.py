"""Tokenizes a corpus ahead of time, into a folder that `load_text` takes in place of the text.

This is the work of `nnx-fp8 prepare`. `prepared.py` defines the folder's format, `workers.py`
spreads the tokenizing over processes, and `journal.py` lets a stopped call go on.
"""

import contextlib
import json
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from pathlib import Path

import filelock

from nnx_fp8 import buckets
from nnx_fp8.data import cache, files, messages, versions
from nnx_fp8.data.files import PathLike
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.text import (
    encoding,
    id_files,
    loading,
    prepared,
    token_files,
    tokenizing,
    workers,
)
from nnx_fp8.data.text.corpus import ChatRowError, Corpus, first_fields, is_chat
from nnx_fp8.data.text.journal import Journal
from nnx_fp8.data.text.layout import Layout
from nnx_fp8.data.text.tokenizer import CharTokenizer, Tokenizer
from nnx_fp8.data.text.tokenizer_specs import load_tokenizer

_BYTES_PER_WORKER = 1 << 20  # Less text than this does not repay the start of a process.
_ELSEWHERE = "Give another `out`, or remove that folder."


def prepare(
    data: PathLike | None,
    out: PathLike,
    *,
    tokenizer: PathLike | Tokenizer = "char",
    val_data: PathLike | None = None,
    encoding: str | None = None,
    text_field: str | None = None,
    processes: int | None = None,
) -> prepared.Prepared:
    """Tokenizes `data` into the folder `out`, resuming any stopped call, and opens the result.

    `processes` is how many may tokenize, by default one for each core. The other keywords are those
    of `load_text`. A folder that holds anything else, or other data's tokens, is refused.
    """
    buckets.refuse_url(out, "What `prepare` writes from Python")
    if processes is not None and processes < 1:
        raise DataError(f"`processes` must be at least 1, not {processes}.")
    folder, paths = Path(out).expanduser(), loading.locate(data, val_data, 0)
    layout = Layout(encoding, text_field or "text", files.resolved([folder, cache.cache_dir()]))
    corpora = _text_at(paths, layout, text_field)
    given = None if tokenizer == "char" else load_tokenizer(tokenizer)
    options = [given and given.fingerprint, encoding, layout.text_field]
    settings = cache.digest([path.resolve().name for path in paths], options)
    watched = [*(corpus.watched for corpus in corpora), *layout.unused]
    sources = cache.digest(list(map(files.signature, watched)))
    try:
        with _claimed(folder):
            if _has_work(folder, settings, sources):
                prepared.write_manifest(folder, settings=settings)
                info = _fill(folder, corpora, given, layout, options, processes or workers.cores())
                prepared.write_manifest(folder, settings=settings, sources=sources, info=info)
            for journal in folder.glob("*.journal"):
                journal.unlink()
    except OSError as error:
        raise DataError(
            f"Cannot write to {folder}: {error.strerror or error}. Mend that and give the same "
            "command again, or give another `out`."
        ) from error
    except BrokenExecutor:
        raise DataError(
            "A process that was tokenizing has died, perhaps for lack of memory. Give the command "
            "again with fewer `processes`, and it goes on from there."
        ) from None
    return prepared.read(folder, given)


def _text_at(paths: list[Path], layout: Layout, text_field: str | None) -> list[Corpus]:
    """Returns the corpora to tokenize, and raises if the data is token ids already, or chats."""
    if any(map(prepared.is_prepared, paths)) or token_files.find(paths, layout, 0, text_field):
        raise DataError(f"{paths[0]} holds token ids already. Give it to train-gpt as `data`.")
    corpora = layout.corpora(paths, 0)
    if text_field is None:
        tokenizing.refuse_text_beside_chats(corpora[0], versions.CURRENT)
    for source in corpora[0].sources[:1]:
        fields = first_fields(source)
        if is_chat(fields) and (layout.text_field not in fields or is_chat([layout.text_field])):
            raise ChatRowError(
                f"{source.path} holds conversations, whose tokens depend on a run's template and "
                "context. Give them to train-gpt as `data`, which tokenizes them once."
            )
    return corpora


@contextlib.contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    """Creates and locks the output folder. It raises if that has other files or another writer.

    Only its owner can open a new folder, as with the cache.
    """
    is_empty = folder.is_dir() and all(map(_is_clutter, folder.iterdir()))
    if folder.exists() and not (is_empty or prepared.is_prepared(folder)):
        raise DataError(f"{folder} holds something else. Give a new or empty folder as `out`.")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    try:
        with filelock.FileLock(folder / ".lock", blocking=False):
            yield
    except filelock.Timeout:
        raise DataError(f"Another process is preparing {folder}. Wait for it to end.") from None


def _is_clutter(path: Path) -> bool:
    return path.name.startswith(".") or path.name == "lost+found"


def _has_work(folder: Path, settings: str, sources: str) -> bool:
    """Whether the folder is still to be filled. Raises if it has other data's tokens."""
    if not prepared.is_prepared(folder):
        return True
    manifest = prepared.manifest_of(folder)
    is_finished = "info" in manifest
    if manifest["settings"] != settings and (
        is_finished or files.total_size(list(folder.glob("*.journal")))
    ):
        raise DataError(
            f"{folder} was {'prepared' if is_finished else 'begun'} with other data, another "
            f"tokenizer or other options. {_ELSEWHERE}"
        )
    if is_finished and manifest["sources"] != sources:
        raise DataError(f"The data has changed since {folder} was prepared. {_ELSEWHERE}")
    return not is_finished


def _fill(
    folder: Path,
    corpora: list[Corpus],
    given: Tokenizer | None,
    layout: Layout,
    options: object,
    processes: int,
) -> cache.Info:
    """Writes the tokenizer and every split, and returns what the manifest says of them."""
    tokenizer = given or _characters(corpora, options)
    (folder / prepared.TOKENIZER).write_text(json.dumps(tokenizer.to_dict()))
    digests = {prepared.TOKENIZER: cache.checksum(folder / prepared.TOKENIZER)}
    size = files.total_size([source.path for corpus in corpora for source in corpus.sources])
    count = min(processes, size // _BYTES_PER_WORKER)

    def write(name: str, corpus: Corpus, own: Tokenizer) -> cache.Info:
        path = folder / f"{name}.ids"
        by_workers = encode if own is tokenizer else None
        written = _write(path, corpus, own, [options, own.fingerprint], by_workers)
        digests.update(zip((p.name for p in id_files.both(path)), written.digests, strict=True))
        return {
            "file": path.name,
            "names": [str(source.path) for source in corpus.sources],
            "counts": written.counts(len(corpus.sources), id_files.dtype_for(own)),
        }

    with workers.pool(folder, count) if count > 1 else contextlib.nullcontext() as encode:
        splits = [
            write(name, c, tokenizer) for name, c in zip(("train", "val"), corpora, strict=False)
        ]
        unused = []
        for index, paths in enumerate(layout.unused):
            with contextlib.suppress(DataError):  # A test split need not have the same form.
                corpus, name = layout.unused_corpus(paths), f"unused-{index}"
                if isinstance(tokenizer, CharTokenizer):
                    own = _characters([corpus], options)
                    unused.append(write(name, corpus, own) | {"alphabet": own.alphabet})
                else:
                    unused.append(write(name, corpus, tokenizer))
    for path in [*folder.glob("*.ids"), *folder.glob("*.starts")]:
        if prepared.owns(path) and path.name not in digests:
            path.unlink()
    sizes = {name: files.total_size([folder / name]) for name in digests}
    return {
        "files": {name: {"bytes": sizes[name], "sha256": digests[name]} for name in digests},
        "splits": splits,
        "unused": unused,
        "left_out": [[str(path), reason] for path, reason in layout.left_out],
    }


def _write(
    path: Path,
    corpus: Corpus,
    tokenizer: Tokenizer,
    settings: object,
    encode: workers.Encode | None,
) -> id_files.Written:
    """Tokenizes one split into `path`, from where its journal says that an earlier call stopped."""
    journal = Journal(path, corpus, settings)
    written = journal.resume()
    if done := written.sizes[0] // id_files.dtype_for(tokenizer).itemsize:
        messages.notify(f"Resuming {path}, after the {done:,} tokens that are done.")
    encoding.write(corpus, tokenizer, path, encode=encode, written=written, note=journal.note)
    written.place = len(corpus.sources), 0
    journal.note(written)
    return written


def _characters(corpora: list[Corpus], options: object) -> CharTokenizer:
    """Returns the corpora's character tokenizer, cached so that a resume need not scan them."""
    key = [[corpus.root.resolve() for corpus in corpora], options]
    state = cache.digest([files.signature(corpus.watched) for corpus in corpora])
    _, info = cache.cached(
        "chars", key, state, lambda _: encoding.fit_characters(corpora).to_dict()
    )
    return CharTokenizer(info["alphabet"])
