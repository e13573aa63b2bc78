"""Reads WebDataset's tar shards, in which `001.jpg` has its label in `001.cls` or `001.json`.

It is one of the two readers of `shards.py`. A shard must be uncompressed, so that a batch can read
each picture at its byte offset. Nothing is extracted to the disk.
"""

import json
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from nnx_fp8.data import files
from nnx_fp8.data.images import pixels
from nnx_fp8.data.images.samples import MAX_BYTES, Sample, label_of
from nnx_fp8.data.messages import DataError

_NAME_FILES = ("classes.txt", "classnames.txt")
_LABEL_SUFFIXES = (".cls", ".class", ".cls2", ".label")
_FIELDS = ("label", "cls", "class")


def class_names(path: Path, _: str | None) -> list[str]:
    """Returns the lines of a classes.txt beside the shard or one folder up, or else []."""
    for folder in path.absolute().parents[:2]:
        for listing in filter(files.is_file, map(folder.joinpath, _NAME_FILES)):
            with files.reading(listing):
                text = _text(listing.read_bytes(), str(listing))
            return [line.strip() for line in text.rstrip().splitlines()]
    return []


def samples(path: Path, field: str | None) -> Iterator[Sample]:
    """Yields each picture of a tar file, with its label and its byte offset.

    `field` names the field of the .json files that holds the label.
    """
    with files.reading(path), path.open("rb") as file:
        members = _members(path, file)

        def content(name: PurePosixPath) -> bytes:
            member = members[name]
            if not member.isreg() or member.issparse() or member.size > MAX_BYTES:
                raise DataError(
                    f"{name} in {path} is a link, is sparse, or has over {MAX_BYTES >> 20} MiB. "
                    "Pack plain files, as with tar --dereference --hard-dereference."
                )
            file.seek(member.offset_data)
            return file.read(member.size)

        # A .cls counts before a .json, unless a field of the .json is asked for.
        suffixes = (".json",) if field else (".json", *_LABEL_SUFFIXES)
        labels = {
            key: name
            for suffix in suffixes
            for name in members
            if name.suffix.lower() == suffix
            for key in _keys(name)
        }
        unused = {name for name in members if name.suffix.lower() in _LABEL_SUFFIXES and not field}
        owners: dict[PurePosixPath, PurePosixPath] = {}
        for name in (name for name in members if name.suffix.lower() in pixels.SUFFIXES):
            place, label = f"{name} in {path}", None
            if own := next((labels[key] for key in _keys(name) if key in labels), None):
                if owners.setdefault(own, name) != name:
                    raise DataError(
                        f"{place} shares the label {own} with {owners[own]}. Keep one picture "
                        "for each key."
                    )
                value = _value(content(own), own.suffix.lower(), field, f"{own} in {path}")
                label = label_of(value, place)
            yield Sample(pixels.Packed(place, content(name)), label, -1, members[name].offset_data)
        if orphans := unused - owners.keys():
            raise DataError(
                f"{min(orphans)} in {path} is the label of no picture that can be read. Put its "
                "picture in the same shard, as JPEG or PNG."
            )


def _keys(name: PurePosixPath) -> tuple[str, str]:
    """Returns a member's name up to its last dot, and up to its first (WebDataset's key)."""
    return str(name.parent / name.stem), str(name.parent / name.name.partition(".")[0])


def _members(path: Path, file: BinaryIO) -> dict[PurePosixPath, tarfile.TarInfo]:
    """Lists a tar's visible files by name, and refuses one that is compressed or cut short."""
    if packing := files.head(path)[1]:
        raise DataError(
            f"{path} is compressed with {packing}, so it cannot be read at random. Decompress it "
            "to a plain .tar. Its pictures are compressed already."
        )
    members: dict[PurePosixPath, tarfile.TarInfo] = {}
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                name = PurePosixPath(member.name)
                is_hidden = not name.name or name.name[0] == "." or "__MACOSX" in name.parts
                if member.isdir() or is_hidden:
                    continue
                if members.setdefault(name, member) is not member:
                    raise DataError(f"{path} holds {name} twice. Give each sample its own key.")
            # tarfile takes a broken header, or a cut between two files, for the end.
            file.seek(archive.offset)
            rest = file.read(1 << 20)
            if not rest or rest.strip(b"\0"):
                raise tarfile.ReadError(f"it breaks off at byte {archive.offset:,}")
    except (tarfile.TarError, ValueError) as error:
        if isinstance(error, DataError):
            raise
        raise DataError(
            f"{path} is damaged, incomplete or no single tar file ({error}). Fetch it again."
        ) from None
    return members


def _value(content: bytes, suffix: str, field: str | None, place: str) -> Any:
    """Returns the label in a .cls or .json member. A number written as text becomes a number."""
    value: Any = _text(content, place)
    if suffix == ".json":
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{place} is not JSON: {error}.") from None
    if isinstance(value, dict):
        value = next((value[x] for x in ([field] if field else _FIELDS) if x in value), None)
    is_number = isinstance(value, str) and re.fullmatch(r"\s*-?[0-9]+(\.[0-9]*)?\s*", value)
    return float(value) if is_number else value


def _text(content: bytes, place: str) -> str:
    """Decodes a file's bytes as UTF-8, and raises with `place` if they are not text."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise DataError(f"{place} is not UTF-8 text. Save it as that.")
    return text
