"""Decides which of the text files in a folder are trained on, held out, or left out."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from nnx_fp8.data import files, formats, splits
from nnx_fp8.data.corpus import Corpus, Source
from nnx_fp8.data.messages import DataError, LeftOut, left_out_lines, notify, some

Role = Literal["train", "validation", "test"]

_ABOUT = "a description of the data"
_UNPACKED = "also there unpacked"
_DESCRIPTION = re.compile(
    r"(readme|licen[cs]e|copying|citation|changelog|(md5|sha\d+)sums)(\.(md|txt|rst|cff))?", re.I
)
_BOOKKEEPING = re.compile(r"(dataset_(infos?|dict)|state)\.json|nohup\.out|slurm-[\d_]+\.out")
# Other suffixes are too often source code or manuals, where train.py and test.py are no splits.
_DATA_SUFFIXES = {".txt", ".text", ".raw", ".tokens", ".csv", ".tsv", ".parquet"}
_DATA_SUFFIXES |= set(formats.JSON_LINES.suffixes)


class _File(NamedTuple):
    path: Path
    format: formats.Format
    encoding: str
    packing: str
    plainly_binary: bool


@dataclasses.dataclass
class Layout:
    """Chooses the files of one data set, and remembers those that it left out."""

    encoding: str | None
    text_field: str
    ignore: Sequence[Path]
    left_out: list[LeftOut] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise DataError(f"`encoding`: there is no text encoding '{self.encoding}'.") from None

    def corpora(self, root: Path, val_root: Path | None = None) -> list[Corpus]:
        """The training text, and then the held-out text if any is given or lies in `root`."""
        found = self._by_role(root)
        train, held_out = found["train"], found["validation"] or found["test"]
        if val_root is not None:
            held_out = self._given_held_out(root, val_root)
        elif held_out:  # A folder with splits is a packaged data set, and its README is no data.
            self.left_out += [LeftOut(path, _ABOUT) for path in train if _describes(path)]
            train = [path for path in train if not _describes(path)]

        taken = {path.resolve() for path in held_out}
        for role in ("validation", "test"):
            unused = [path for path in found[role] if path.resolve() not in taken]
            self.left_out += [LeftOut(path, f"a {role} split") for path in unused]
        if rest := [path for path in train if not taken or path.resolve() not in taken]:
            train = rest
        elif train:
            notify(f"The held-out text includes {root}, which is also trained on.")

        corpora = [self._corpus(root, train)]
        if val_root is not None or held_out:
            corpora.append(self._corpus(val_root or root, held_out))
        _warn_of_held_out_names(corpora[0])
        return corpora

    def _given_held_out(self, root: Path, val_root: Path) -> list[Path]:
        """All of `val_root`, or only its held-out split if it also holds the training text."""
        if not root.resolve().is_relative_to(val_root.resolve()):
            return files.walk(val_root, self.ignore)
        found = self._by_role(val_root)
        return found["validation"] or found["test"] or found["train"]

    def _by_role(self, root: Path) -> dict[Role, list[Path]]:
        found: dict[Role, list[Path]] = {"train": [], "validation": [], "test": []}
        paths = files.walk(root, self.ignore)
        roles = list(_roles(files.top_of(root), paths))
        # A folder that holds only a validation split was named in order to read that split.
        has_train = any(
            role == "train" and not _describes(path)
            for path, role in zip(paths, roles, strict=True)
        )
        for path, role in zip(paths, roles, strict=True):
            found[role if has_train else "train"].append(path)
        return found

    def _corpus(self, root: Path, paths: list[Path]) -> Corpus:
        # Even a look into a zstd file needs an extra, so one that is not needed is not opened.
        present = set(paths)
        unpacked = {p for p in paths if p.suffix == ".zst" and p.with_suffix("") in present}
        self.left_out += [LeftOut(path, _UNPACKED) for path in sorted(unpacked)]
        found = [self._identify(p, in_folder=p != root) for p in paths if p not in unpacked]
        chosen = self._choose(found) if not root.is_file() else found
        sources = []
        for file in chosen:
            if file.format.read is None:
                raise _refusal(file)
            read, records = file.format.read, file.format.records
            sources.append(Source(file.path, read, file.encoding, self.text_field, records))
        taken = {file.path for file in chosen}
        watched = [file.path for file in found if file.path in taken or file.plainly_binary]
        methods = {name for file in chosen for name in (file.format.name, file.packing)}
        methods -= {formats.TEXT.name, formats.JSON_LINES.name, "gzip", ""}
        return Corpus(root, sources, watched, sorted(methods))

    def _identify(self, path: Path, *, in_folder: bool) -> _File:
        head, packing = files.head(path)
        encoding = formats.encoding_of(head, self.encoding or "utf-8")
        format = formats.identify(path, head, encoding, in_folder=in_folder)
        if format is formats.TEXT and head.decode(encoding, errors="ignore").startswith('{"'):
            notify(f"Reading {path} as plain text. If it is JSON Lines, name it .jsonl.")
        plainly_binary = formats.is_plainly_binary(path, head, encoding)
        return _File(path, format, encoding, packing, plainly_binary)

    def _choose(self, found: list[_File]) -> list[_File]:
        reasons = _reasons_to_leave_out(found)
        chosen = [file for file in found if file.path not in reasons]
        left_out = [LeftOut(path, reason) for path, reason in reasons.items()]
        for line in left_out_lines(left_out):
            notify(line)
        self.left_out += left_out
        return chosen


def _reasons_to_leave_out(found: list[_File]) -> dict[Path, str]:
    """The files that a folder can do without. It is refused if much of its text cannot be read."""
    present = {file.path for file in found}
    reasons = {}
    for path in [file.path for file in found]:
        if _BOOKKEEPING.fullmatch(path.name):
            reasons[path] = "a log or bookkeeping"
        elif files.unpacked_path(path) != path and files.unpacked_path(path) in present:
            reasons[path] = _UNPACKED

    # A table is not read twice where its conversion to text lies beside it.
    as_text = {_stem(f.path) for f in found if f.format.read and f.format is not formats.PARQUET}
    twins = [f.path for f in found if f.format is formats.PARQUET and _stem(f.path) in as_text]
    reasons |= dict.fromkeys(twins, "Parquet, also there as text")

    content = [f for f in found if f.path not in reasons and not _describes(f.path)]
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

    # An original is not missed where its conversion lies beside it: a.pdf and a.txt, a.zip and a/.
    converted = {_stem(file.path) for file in readable}
    converted |= {parent for file in readable for parent in file.path.parents}
    missed = [file for file in unreadable if _stem(file.path) not in converted]
    prose = [file.path for file in missed if file.format.holds == "prose"]
    mostly_missed = files.total_size(prose) > files.total_size([file.path for file in readable])
    for file in missed:
        if file.format.holds == "records" or (file.format.holds == "prose" and mostly_missed):
            raise _refusal(file, " Or move it out of the folder.")
    return reasons | {file.path: file.format.name for file in unreadable}


def _refusal(file: _File, advice: str = "") -> DataError:
    return DataError(f"{file.path} is {file.format.name}. {file.format.remedy}{advice}")


def _describes(path: Path) -> bool:
    return bool(_DESCRIPTION.fullmatch(path.name) or _BOOKKEEPING.fullmatch(path.name))


def _stem(path: Path) -> Path:
    return files.unpacked_path(path).with_suffix("")


def _roles(root: Path, paths: list[Path]) -> Iterator[Role]:
    """The role of each file: that of the outermost folder or file on its path that has one."""
    routes = [path.parts[len(root.parts) :] for path in paths]
    folders = {route[:depth] for route in routes for depth in range(1, len(route))}
    names = {place: _split_name(place[-1], is_file=False) for place in folders}
    names |= {route: _split_name(route[-1], is_file=True) for route in routes if route}
    trained = {(place[:-1], rest) for place, (word, rest) in names.items() if word in splits.TRAIN}

    def role_of(place: tuple[str, ...]) -> Role | None:
        word, rest = names[place]
        if word is None or word in splits.TRAIN:
            return None
        if (place[:-1], rest) in trained:
            return "test" if word in splits.TEST else "validation"
        # With no training split to match, only the plainest names at the top count.
        stands_alone = not rest or word in place[-1].lower().split(".")
        if len(place) == 1 and word in splits.VALIDATION and stands_alone:
            return "validation"
        return None

    for route in routes:
        roles = (role_of(route[: depth + 1]) for depth in range(len(route)))
        yield next(filter(None, roles), "train")


def _split_name(name: str, *, is_file: bool) -> tuple[str | None, tuple[str, ...]]:
    path = files.unpacked_path(Path(name))
    if not is_file or splits.parse(path.suffix)[0]:  # The suffix may be the split: news.dev.
        return splits.parse(path.name)
    is_data = not path.suffix or _DATA_SUFFIXES & {suffix.lower() for suffix in path.suffixes}
    return splits.parse(path.stem) if is_data else (None, ())


def _warn_of_held_out_names(corpus: Corpus) -> None:
    top = files.top_of(corpus.root)
    depth = len(top.parts)
    suspects = [
        str(source.path)
        for source in corpus.sources
        if set(splits.words("/".join(source.path.parts[depth:]))) & set(splits.HELD_OUT)
    ]
    if 0 < len(suspects) < len(corpus.sources):
        notify(
            f"Reading {some(suspects, 3)} as training text, in spite of the name. "
            f"To hold a file out, move it to {top / 'val'}."
        )
