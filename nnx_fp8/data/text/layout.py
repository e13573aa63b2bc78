"""Decides which of the text files in a folder are trained on, held out, or left out.

The loaders of text and chats give a `Layout` their paths, and get a `Corpus` for each split. It
goes by the files' names (`splits.py`) and formats (`formats.py`). A name that may or may not mean
held-out data is refused, since a wrong guess either way would go unnoticed.
"""

import collections
import dataclasses
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nnx_fp8.data import files, splits, versions
from nnx_fp8.data.messages import DataError, LeftOut, left_out_lines, notify, some
from nnx_fp8.data.text import corpus, formats, prepared
from nnx_fp8.data.text.corpus import Corpus, Source

_ABOUT = "a description of the data"
_DESCRIPTION = re.compile(
    r"(readme|licen[cs]e|copying|citation|changelog|(md5|sha\d+)sums)(\.(md|txt|rst|cff))?", re.I
)
_BOOKKEEPING = re.compile(r"(dataset_(infos?|dict)|state)\.json|nohup\.out|slurm-[\d_]+\.out")
# The suffixes of files whose name can mark a split. Others are too often source code or manuals,
# where train.py and test.py are no splits.
_DATA_SUFFIXES = {".txt", ".text", ".raw", ".tokens", ".csv", ".tsv", ".parquet"}
_DATA_SUFFIXES |= set(formats.JSON_LINES.suffixes)


class _File(NamedTuple):
    """A file, with what its name and its first bytes show. `packing` is its compression, or ""."""

    path: Path
    format: formats.Format
    encoding: str
    packing: str
    plainly_binary: bool


@dataclasses.dataclass
class Layout:
    """Sorts the files of one corpus into splits, and remembers those that it left out."""

    encoding: str | None
    text_field: str
    ignore: Sequence[Path]
    version: int = versions.CURRENT
    left_out: list[LeftOut] = dataclasses.field(default_factory=list)
    unused: list[list[Path]] = dataclasses.field(default_factory=list)
    """The files of each held-out split that is not scored, such as a test split beside `val`."""
    token_files: Collection[Path] = ()
    """If the data is token ids, their files. All other files are then ignored."""

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise DataError(f"`encoding`: there is no text encoding '{self.encoding}'.") from None

    def corpora(self, paths: Sequence[Path], val_fraction: float) -> list[Corpus]:
        """Returns the training corpus, followed by the held-out one if there is any.

        `paths` is the data's path, optionally followed by that of the held-out data. Without the
        second, a validation or test split within the first is held out.
        """
        roots = paths[0], paths[-1]
        return list(map(self._corpus, roots, self.split(paths, val_fraction)))

    def split(self, paths: Sequence[Path], val_fraction: float) -> list[list[Path]]:
        """Returns the files to train on, followed by the held-out files if there are any.

        It goes by names alone, and takes the arguments of `corpora`. A `val_fraction` of 1 means
        that nothing is trained on, so unclear names are then not refused.
        """
        root, val_root = (*paths, None)[:2]
        assert root is not None
        to_train = val_root is not None or val_fraction < 1
        is_checked = to_train and self.version >= versions.READS_SPLIT_WORDS
        found = self._by_role(root, is_checked)
        train, held_out = found["train"], found["validation"] or found["test"]
        if val_root is not None:
            held_out = self._given_held_out(root, val_root)
        elif held_out:  # A folder with splits is a packaged data set, and its README is no data.
            self.left_out += [LeftOut(path, _ABOUT) for path in train if describes(path)]
            train = [path for path in train if not describes(path)]

        taken = {path.resolve() for path in held_out}
        for role in ("validation", "test"):
            unused = [path for path in found[role] if path.resolve() not in taken]
            self.left_out += [LeftOut(path, f"a {role} split") for path in unused]
            self.unused += [unused] if unused else []
        unclear = [str(path) for path in found["unclear"] if path.resolve() not in taken]
        if unclear and is_checked:
            top = files.top_of(root)
            raise DataError(
                f"The name of {some(unclear, 3)} may mean held-out data. If it does, move it to "
                f"{top / 'val'}, or name it with `val_data`. If it is to be trained on, rename it, "
                f"or move it or all the data to {top / 'train'}."
            )
        rest = [path for path in train if not taken or path.resolve() not in taken]
        if train and not rest and is_checked:
            raise DataError(
                f"`val_data` includes all of {root}, so nothing is left to train on. Give other "
                "held-out data, or drop `val_data`, and a part of `data` is held out."
            )
        return [rest or train, held_out] if val_root is not None or held_out else [rest or train]

    def whole_corpus(self, root: Path) -> Corpus:
        """Returns all the text at `root` as one corpus, whatever splits its names suggest."""
        return self._corpus(root, self._walk(root))

    def unused_corpus(self, paths: list[Path]) -> Corpus:
        """Returns one of the `unused` splits as a corpus, without adding to `left_out`."""
        return dataclasses.replace(self, left_out=[])._corpus(paths[0], paths)

    def _given_held_out(self, root: Path, val_root: Path) -> list[Path]:
        """Returns the files at `val_root`, or only its held-out split if it contains `root`."""
        if not root.resolve().is_relative_to(val_root.resolve()):
            return self._walk(val_root)
        found = self._by_role(val_root, False)
        return found["validation"] or found["test"] or found["train"]

    def _walk(self, root: Path) -> list[Path]:
        """Lists the files at `root` that `prepare` did not write, or only the token files."""
        paths = files.walk(root, self.ignore)
        if self.token_files:  # Megatron's index stands for its .bin.
            bins = (path.with_suffix(".bin") if path.suffix == ".idx" else path for path in paths)
            return [path for path in dict.fromkeys(bins) if path in self.token_files]
        folders = sorted(
            filter(prepared.is_prepared, {p.parent for p in paths if prepared.owns(p)})
        )
        paths = [path for path in paths if path.parent not in folders or not prepared.owns(path)]
        if folders and not paths:
            named = some(list(map(str, folders)), 3)
            raise DataError(
                f"{root} holds no text, only the prepared tokens of {named}. "
                "Name one such folder with `data`, or several with `mix`."
            )
        left_out = (LeftOut(folder, "prepared tokens") for folder in folders)
        self.left_out += [item for item in left_out if item not in self.left_out]
        return paths

    def _by_role(self, root: Path, is_checked: bool) -> dict[str, list[Path]]:
        """Groups the files at `root` under "train", "validation", "test" and "unclear".

        Unclear files are also under "train". If there is only held-out data, all of it goes under
        "train", or with `is_checked` is refused unless the name of `root` says what it is.
        """
        paths, top = self._walk(root), files.top_of(root)
        # The name of a token file counts as that of a text file does.
        named = [path.with_suffix(".tokens") for path in paths] if self.token_files else paths
        routes = [path.parts[len(top.parts) :] for path in named]
        by_words = self.version >= versions.READS_SPLIT_WORDS
        roles = _roles(top, routes) if by_words else versions.text_roles(self.version, routes)
        found = collections.defaultdict(list)
        for path, role in zip(paths, roles, strict=True):
            found[role].append(path)
            if role == "unclear":
                found["train"].append(path)
        if any(not describes(path) for path in found["train"]):
            return found
        # To train on nothing but a held-out split, the user has to name that split.
        only, name = found["validation"] + found["test"], splits.parse(root.name)
        if only and is_checked and not (name.sounds_held_out and (name.plain or root != top)):
            raise DataError(
                f"{root} holds only held-out data: {some(list(map(str, only)), 3)}. Add the "
                "training data, or name the files to train on with `data`."
            )
        return collections.defaultdict(list, train=paths)

    def _corpus(self, root: Path, paths: list[Path]) -> Corpus:
        """Builds a `Corpus` of those `paths` that hold text, with a reader for each."""
        if self.version < versions.KNOWS_FORMATS:
            return self._corpus_of_version_1(root, paths)
        found = [self._identify(path, in_folder=path != root) for path in paths]
        chosen = found if paths == [root] else self._choose(found)
        sources = []
        for file in chosen:
            if file.format.read is None:
                raise _refusal(file)
            read, rows = file.format.read, file.format.rows
            sources.append(Source(file.path, read, file.encoding, self.text_field, rows))
        taken = {file.path for file in chosen}
        watched = [file.path for file in found if file.path in taken or file.plainly_binary]
        methods = {name for file in chosen for name in (file.format.name, file.packing)}
        methods -= {formats.TEXT.name, formats.JSON_LINES.name, "gzip", ""}
        return Corpus(root, sources, watched, sorted(methods))

    def _corpus_of_version_1(self, root: Path, paths: list[Path]) -> Corpus:
        """Builds a `Corpus` as version 1 did: any file but JSON Lines or binary is plain text."""
        sources = []
        for file in (self._identify(path, in_folder=True) for path in paths):
            if file.packing in ("", "gzip") and not file.plainly_binary:
                is_json = {*map(str.lower, file.path.suffixes)} & {*formats.JSON_LINES.suffixes}
                read = corpus.read_json_lines if is_json else corpus.read_text
                sources.append(Source(file.path, read, file.encoding, self.text_field))
        return Corpus(root, sources, paths, [])

    def _identify(self, path: Path, *, in_folder: bool) -> _File:
        """Finds a file's format, encoding and compression, from its name and its first bytes."""
        head, packing = files.head(path)
        encoding = formats.marked_encoding(head) or self.encoding or "utf-8"
        format = formats.identify(path, head, encoding, in_folder=in_folder)
        if format is formats.TEXT and self.version >= versions.MISSES_NOTHING:
            start = head.decode(encoding, errors="ignore")
            format = formats.of_text(start, self.text_field, self.version)
        plainly_binary = formats.is_plainly_binary(path, head, encoding)
        return _File(path, format, encoding, packing, plainly_binary)

    def _choose(self, found: list[_File]) -> list[_File]:
        """Returns the files of a folder that are to be read, and reports those left out."""
        reasons = _reasons_to_leave_out(found, self.version)
        chosen = [file for file in found if file.path not in reasons]
        left_out = [LeftOut(path, reason) for path, reason in reasons.items()]
        for line in left_out_lines(left_out):
            notify(line)
        self.left_out += left_out
        return chosen


def _reasons_to_leave_out(found: list[_File], version: int) -> dict[Path, str]:
    """Returns the files of a folder to pass over, such as logs and duplicates, with the reasons.

    It raises if a file that may hold text has no reader, and no readable conversion beside it.
    """
    present = {file.path for file in found}
    reasons = {}
    for path in [file.path for file in found]:
        if _BOOKKEEPING.fullmatch(path.name):
            reasons[path] = "a log or bookkeeping"
        elif files.unpacked_path(path) != path and files.unpacked_path(path) in present:
            reasons[path] = "also there unpacked"

    # A table is not read twice where its conversion to text lies beside it.
    as_text = {_stem(f.path) for f in found if f.format.read and f.format is not formats.PARQUET}
    twins = [f.path for f in found if f.format is formats.PARQUET and _stem(f.path) in as_text]
    reasons |= dict.fromkeys(twins, "Parquet, also there as text")

    content = [f for f in found if f.path not in reasons and not describes(f.path)]
    readable = [file for file in content if file.format.read]
    # Among other prose a README is one more document. Beside anything else it describes the data.
    if content and not any(file.format is formats.TEXT for file in readable):
        about = [file.path for file in found if _DESCRIPTION.fullmatch(file.path.name)]
        reasons |= dict.fromkeys(about, _ABOUT)
    unreadable = [file for file in content if not file.format.read]
    if not unreadable:
        return reasons
    if not readable:
        raise _refusal(min(content, key=lambda file: file.format.holds == "no text"))

    # An unreadable file is passed over if its conversion lies beside it: a.txt for a.pdf, or a/
    # for a.zip.
    converted = {_stem(file.path) for file in readable}
    converted |= {parent for file in readable for parent in file.path.parents}
    needed = ("rows", "prose") if version >= versions.MISSES_NOTHING else ("rows",)
    for file in unreadable:
        if file.format.holds in needed and _stem(file.path) not in converted:
            raise _refusal(file, " Or move it out of the folder.")
    return reasons | {file.path: file.format.name for file in unreadable}


def _refusal(file: _File, advice: str = "") -> DataError:
    """Returns the error for a file that has no reader, with its format's remedy."""
    return DataError(f"{file.path} is {file.format.name}. {file.format.remedy}{advice}")


def describes(path: Path) -> bool:
    """Whether a file's name marks it as no data: a README, a licence, a log or bookkeeping."""
    return bool(_DESCRIPTION.fullmatch(path.name) or _BOOKKEEPING.fullmatch(path.name))


def _stem(path: Path) -> Path:
    """Returns a path without its compression suffix and its format's suffix."""
    return files.unpacked_path(path).with_suffix("")


def _roles(top: Path, routes: list[tuple[str, ...]]) -> Iterator[str]:
    """Returns each file's split: "train", "validation", "test" or "unclear".

    A route is the parts of a file's path below `top`. Its first name that clearly means held-out
    data decides. A doubtful name makes it "unclear", unless it lies in a folder such as train/.
    """
    places = {route[:depth] for route in routes for depth in range(1, len(route))}
    names = {place: splits.parse(place[-1]) for place in places}
    names |= {route: _name_of_file(route[-1]) for route in routes if route}
    neighbours = collections.defaultdict(set)
    for place, name in names.items():
        neighbours[place[:-1]].add(name)
    outermost = splits.parse(top.absolute().name)

    def role_of(route: tuple[str, ...]) -> str:
        way = [route[: depth + 1] for depth in range(len(route))]
        is_data, unclear = bool(route) and is_data_name(route[-1]), False
        for place in way:
            name = names[place]
            if name.role is None or name.role == "train":
                continue
            has_twin = name.has_twin(neighbours[place[:-1]])
            if is_data:
                is_clear = name.plain or has_twin
            else:  # Source code and manuals have a test/ or a testing.md of their own.
                is_clear = place != route and (has_twin or _is_val_folder(place))
            if is_clear:
                return name.role
            unclear |= is_data or name.plain
        is_vouched = any(
            n.role == "train" and n.plain for n in (outermost, *map(names.__getitem__, way))
        )
        return "unclear" if unclear and not is_vouched else "train"

    return map(role_of, routes)


def _is_val_folder(place: tuple[str, ...]) -> bool:
    """Whether a folder is at the top of the data, and has a plain validation name such as val/."""
    name = splits.parse(place[-1])
    return len(place) == 1 and name.plain and name.role == "validation"


def _name_of_file(name: str) -> splits.Name:
    """Parses a file's name for a split word. Source code and the like get `NO_SPLIT`."""
    path = files.unpacked_path(Path(name))
    if splits.parse(path.suffix).role:  # The suffix may be the split: news.dev.
        return splits.parse(path.name)
    if is_data_name(name) or path.suffix.lower() == ".md":
        return splits.parse(re.sub(r"\.(jsonl?|ndjson)\b", "", path.stem))
    return splits.NO_SPLIT


def is_data_name(name: str) -> bool:
    """Whether a file is named like data: its suffix is a data suffix, a split word or none."""
    path = files.unpacked_path(Path(name))
    is_named = _DATA_SUFFIXES & {suffix.lower() for suffix in path.suffixes}
    return bool(is_named or not path.suffix or splits.parse(path.suffix).role)
