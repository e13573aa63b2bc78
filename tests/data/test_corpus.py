"""Text files as people save them."""

import codecs
import gzip
import json
import os

import pytest

from nnx_fp8 import UserError
from nnx_fp8.data import corpus, load_text

TEXT = "Déjà vu, said the naïve fox.\nIt cost 5 €.\n\nThe end.\n"
DOCUMENTS = ["First line\nof one.", "Zoë's \u2028 second 🦊", "third"]
LINES = "".join(json.dumps({"id": 1, "text": d}, ensure_ascii=False) + "\n" for d in DOCUMENTS)

SAVED = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16-le": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip-utf-16": lambda text: gzip.compress(text.encode("utf-16")),
}


def read(path, **options):
    data = load_text(path, val_fraction=0, **options)
    return data.tokenizer.decode(data.train)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_every_way_of_saving_gives_the_clean_result(tmp_path, monkeypatch, save):
    monkeypatch.setattr(corpus, "CHUNK", 7)
    saved = write(tmp_path / "mes données" / "été 1.txt", save(TEXT))
    assert read(saved) == TEXT
    assert load_text(saved).fingerprint == load_text(write(tmp_path / "a.txt", TEXT)).fingerprint
    assert read(write(tmp_path / "a.JSONL", save(LINES))) == "\n\n".join(DOCUMENTS)


def test_json_lines_may_have_blank_lines_empty_texts_and_be_joined(tmp_path):
    content = '\n{"body": "a"}\n \t\n{"body": ""}\n\ufeff{"body": "b\\u00e9"}'
    path = write(tmp_path / "shard.json.gz", gzip.compress(content.encode()))
    assert read(path, text_field="body") == "a\n\nbé"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_an_encoding_that_cannot_be_known_must_be_named(tmp_path, encoding):
    path = write(tmp_path / "old.txt", TEXT.encode(encoding))
    with pytest.raises(UserError, match=r"old\.txt.*--encoding"):
        read(path)
    assert read(path, encoding=encoding) == TEXT


def test_text_is_otherwise_taken_as_it_is(tmp_path, capsys):
    text = '{"text": "a stray\0, e\u0301\xa0\x1b[0m"}  \n\n'
    assert read(write(tmp_path / "a.txt", text)) == text
    assert capsys.readouterr().err.count("name it .jsonl") == 1


def test_a_bad_byte_is_located(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "CHUNK", 64)
    with pytest.raises(UserError, match="line 101: the byte 0xe9"):
        read(write(tmp_path / "a.txt", b"fine\n" * 100 + b"caf\xe9\n"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut sho', "not JSON"),
        pytest.param("[" * 100_000, "not JSON", id="deep"),
        ('["text"]', "one object a line"),
        ('{"body": "a"}', r"no field 'text' among \['body'\].*--text-field"),
        ('{"text": null}', "null, not a string"),
        ('{"text": "\\ud83e"}', "surrogate"),
        pytest.param('{"text": "' + "a" * 200_000 + '"}', "limit of 150,000", id="long"),
    ],
)
def test_a_broken_line_is_named(tmp_path, monkeypatch, line, message):
    monkeypatch.setattr(corpus, "MAX_LINE", 150_000)
    with pytest.raises(UserError, match=rf"a\.jsonl, line 3: .*{message}"):
        read(write(tmp_path / "a.jsonl", f'{{"text": "fine"}}\n\n{line}\n'))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8, "is empty"),
        (gzip.compress(bytes(range(1, 128)) * 50)[:-20], "damaged or incomplete"),
        ("abc".encode("utf-16")[:-1], "not valid utf-16"),
        (b"PK\x03\x04\x14\0\0\0", "archive"),
    ],
    ids=["empty", "only-a-mark", "cut-gzip", "cut-utf-16", "zip"],
)
def test_an_unusable_file_is_named(tmp_path, content, message):
    with pytest.raises(UserError, match=rf"a\.txt.*{message}"):
        read(write(tmp_path / "a.txt", content))


def test_bad_arguments_name_their_flags(tmp_path):
    path = write(tmp_path / "a.txt", TEXT)
    os.mkfifo(tmp_path / "pipe")
    for flag, options in [
        ("--data", {"data": tmp_path / "missing.txt"}),
        ("--data", {"data": ""}),
        ("--data", {"data": tmp_path / "pipe"}),
        ("--val-data", {"data": path, "val_data": tmp_path / "missing.txt"}),
        ("--encoding", {"data": path, "encoding": "klingon"}),
        ("--encoding", {"data": path, "encoding": "zlib"}),
        ("--val-fraction", {"data": path, "val_fraction": 10}),
    ]:
        with pytest.raises(UserError, match=f"^{flag}"):
            load_text(**options)


def test_a_folder_is_read_in_name_order_without_its_clutter(tmp_path, capsys):
    write(tmp_path / "b" / "inner.jsonl", '{"text": "two"}')
    write(tmp_path / "a.txt", "one".encode("utf-16"))
    write(tmp_path / "c.py", "three")
    write(tmp_path / "empty.txt", "")
    write(tmp_path / "cover.png", b"\x89PNG\0\0")
    for clutter in [".DS_Store", "Thumbs.db", ".git/config", "__MACOSX/a.txt"]:
        write(tmp_path / clutter, "clutter")
    (tmp_path / "b" / "circle").symlink_to(tmp_path)
    assert read(tmp_path) == "one\n\ntwo\n\nthree"
    assert capsys.readouterr().err.count("cover.png") == 1


def test_held_out_files_inside_the_folder_are_not_trained_on(tmp_path, capsys):
    write(tmp_path / "train.txt", "seen")
    val = write(tmp_path / "val.txt", "hidden")
    data = load_text(tmp_path, val_data=val)
    assert data.tokenizer.decode(data.train) == "seen"
    assert data.tokenizer.decode(data.val) == "hidden"
    load_text(tmp_path)
    assert "--val-data" in capsys.readouterr().err
