"""Text files as people save them."""

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import os
import random
import tarfile

import pytest
import zstandard

from nnx_fp8 import UserError
from nnx_fp8.data import load_text
from nnx_fp8.data.text import corpus, formats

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
    "xz": lambda text: lzma.compress(text.encode(), preset=0),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "zstd": lambda text: zstandard.compress(text.encode()),
    "pzstd": lambda text: b"\x50\x2a\x4d\x18\4\0\0\0size" + zstandard.compress(text.encode()),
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
    with pytest.raises(UserError, match=r"old\.txt.*`encoding`"):
        read(path)
    assert read(path, encoding=encoding) == TEXT


def test_text_is_otherwise_taken_as_it_is(tmp_path):
    text = '{"note": "a stray\0, e\u0301\xa0\x1b[0m"}  \n\n'
    assert read(write(tmp_path / "a.txt", text)) == text


@pytest.mark.parametrize(
    ("name", "text"),
    [("a", "今天天气很好。" * 2000), ("a.txt", "BMW sales rose."), ("a.gz", "unpacked")],
    ids=["chinese", "like-a-bitmap", "misnamed"],
)
def test_text_that_a_library_would_take_for_binary_is_read(tmp_path, name, text):
    write(tmp_path / name, text)
    assert read(tmp_path) == text


@pytest.mark.parametrize("name", ["rows.txt", "part-00000"])
def test_json_lines_are_known_under_any_name(tmp_path, name):
    assert read(write(tmp_path / name, LINES), version=2) == LINES
    assert read(tmp_path / name) == "\n\n".join(DOCUMENTS)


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
        ('{"body": "a"}', r"no field 'text' among \['body'\].*`text_field`"),
        ('{"messages": [{"role": "user", "content": "Hi"}]}', "chat row.*chat template"),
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
        (lzma.compress(b"abc", preset=0)[:30] + bytes(30), "damaged or incomplete"),
        (bz2.compress(b"abc")[:-9], "damaged or incomplete"),
        (gzip.compress(b"abc")[:10] + b"\xff" * 30, "damaged or incomplete"),
        ("abc".encode("utf-16")[:-1], "not valid utf-16"),
        (b"PK\x03\x04\x14\0\0\0", "archive"),
    ],
    ids=[
        "empty",
        "only-a-mark",
        "cut-gzip",
        "bad-xz",
        "cut-bzip2",
        "bad-gzip",
        "cut-utf-16",
        "zip",
    ],
)
def test_an_unusable_file_is_named(tmp_path, content, message):
    with pytest.raises(UserError, match=rf"a\.txt.*{message}"):
        read(write(tmp_path / "a.txt", content))


def test_text_may_start_like_bzip2(tmp_path):
    assert read(write(tmp_path / "a.txt", "BZh9 is no archive.")) == "BZh9 is no archive."
    with pytest.raises(UserError, match="is empty"):
        read(write(tmp_path / "b.txt", bz2.compress(b"")))


def test_bad_arguments_name_their_keywords(tmp_path):
    path = write(tmp_path / "a.txt", TEXT)
    os.mkfifo(tmp_path / "pipe")
    for keyword, options in [
        ("`data`", {"data": tmp_path / "missing.txt"}),
        ("`data`", {"data": ""}),
        ("`data`", {"data": tmp_path / "pipe"}),
        ("`val_data`", {"data": path, "val_data": tmp_path / "missing.txt"}),
        ("`encoding`", {"data": path, "encoding": "klingon"}),
        ("`encoding`", {"data": path, "encoding": "zlib"}),
        ("`val_fraction`", {"data": path, "val_fraction": 10}),
    ]:
        with pytest.raises(UserError, match=f"^{keyword}"):
            load_text(**options)
    with pytest.raises(UserError, match="pipe is a pipe"):
        load_text(tmp_path)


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


@pytest.mark.parametrize(
    ("name", "delimiter"), [("a.csv", ","), ("a.CSV", ";"), ("a.tsv", "\t"), ("a.csv.gz", ",")]
)
def test_a_table_gives_its_text_column(tmp_path, name, delimiter):
    documents = [*DOCUMENTS, 'She said "a, b; c"']
    rows = [["id", "text"], *enumerate(documents), [], [9, ""], ["id", "text"]]
    csv.writer(table := io.StringIO(), delimiter=delimiter).writerows(rows)
    content = table.getvalue().encode("utf-8-sig")
    path = write(tmp_path / name, gzip.compress(content) if name.endswith("gz") else content)
    assert read(path) == "\n\n".join(documents)


@pytest.mark.parametrize(
    ("top", "delimiter"),
    [
        ("sep=,\n", ","),
        ("sep=|\r\n", "|"),
        ("Reviews of 2024\n", ","),
        ("Reviews;;\nExported by Zoë;;\n;;\n", ";"),
        ('sep=;\n"Reviews, as text"\n\n', ";"),
        ("\n\n", "\t"),
        ("Details,,Values\n", ","),
    ],
)
def test_a_spreadsheets_sep_line_and_title_give_the_clean_result(tmp_path, top, delimiter):
    table = "id,text,stars\n1,one,5\n2,two,4\n".replace(",", delimiter)
    assert read(write(tmp_path / "a.csv", (top + table).encode("utf-8-sig"))) == "one\n\ntwo"
    with pytest.raises(UserError, match=f"line {top.count(chr(10)) + 4}: the row has 1 fields"):
        read(write(tmp_path / "a.csv", top + table + "short"))


def test_a_table_may_be_typed_with_spaces_and_capitals(tmp_path):
    assert read(write(tmp_path / "a.csv", 'ID, Text\n1, one\n2, "a, b"\n')) == "one\n\na, b"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('id\ttext\n1\t"I came.\n2\tI saw."\n', "line 3: .*over several rows"),
        ("id,body\n1,a\n", "one column 'text': 'id,body'.*`text_field`"),
        ("kind,body\ntext,a\nlink,b\n", "one column 'text': 'kind,body'"),
        (",kind\n0,text\n1,link\n", "one column 'text'"),
        ("text,text\na,b\n", "one column 'text'"),
        ("id,text\n1,a\n2,b, c\n", "line 3: the row has 3 fields and the header 2"),
        ('id,text\n1,"cut sho', "line 2: unexpected end"),
    ],
)
def test_a_table_that_cannot_be_read_for_sure_is_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=rf"a\.csv.*{message}"):
        read(write(tmp_path / "a.csv", content))


def test_ids_cached_when_a_table_was_read_as_plain_text_are_not_used(tmp_path, monkeypatch):
    path = write(tmp_path / "a.csv", "id,text\n1,a\n")
    with monkeypatch.context() as patch:
        patch.setattr(formats, "FORMATS", ())
        assert read(path) == "id,text\n1,a\n"
    assert read(path) == "a"


def tar():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return buffer.getvalue()


NOT_TEXT = {
    "a.pdf": (b"%PDF-1.4\n%\xe2\xe3\n", "PDF.*pdftotext"),
    "pdf.txt": (b"%PDF-1.4\nplain", "PDF"),
    "a.docx": (b"PK\x03\x04\x14\0", "word processor.*plain text"),
    "a.rtf": (b"{\\rtf1\\ansi Hello}", "word processor"),
    "a.xlsx": (b"PK\x03\x04\x14\0", "spreadsheet.*CSV"),
    "a.tgz": (tar(), "tar archive"),
    "lfs.txt": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    "a.dat": (random.Random(0).randbytes(4096), "binary data"),
}


@pytest.mark.parametrize("encoding", [None, "latin-1"])
@pytest.mark.parametrize("name", NOT_TEXT)
def test_what_is_not_text_is_refused_by_name_in_any_encoding(tmp_path, name, encoding):
    content, message = NOT_TEXT[name]
    write(tmp_path / "README.md", "A data set.")
    for path in (write(tmp_path / "data" / name, content), tmp_path):
        with pytest.raises(UserError, match=f"{name} is .*{message}") as error:
            read(path, encoding=encoding)
        assert "`encoding`" not in str(error.value)
