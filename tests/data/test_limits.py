"""Input past a limit is refused by name, before it takes much time or memory."""

import gzip
import io
import json
import lzma
import struct
import tracemalloc
import types
import zipfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from chat_models import CHAT, write_tokenizer

from nnx_fp8 import UserError
from nnx_fp8.data import cache, files, load_images, load_text, load_tokenizer
from nnx_fp8.data.chat import rows as chat_rows
from nnx_fp8.data.chat import sandbox


@pytest.fixture(autouse=True)
def _in_little_memory():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6


@pytest.mark.parametrize(
    ("template", "limit"),
    [
        (
            "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
            "sec",
        ),
        (
            "{% macro m(n) %}{% if n %}{{ m(n - 1) }}{{ m(n - 1) }}{% endif %}"
            "{% endmacro %}{{ m(60) }}",
            "sec",
        ),
        ("{% for a in range(99999) %}" + "long " * 9000 + "{% endfor %}", "char"),
        (
            "{% set n = namespace(s='a') %}{% for a in range(99) %}"
            "{% set n.s = n.s ~ n.s %}{% endfor %}",
            "char",
        ),
        ("{% macro m(s) %}{{ m(s=s + s) }}{% endmacro %}{{ m('a') }}", "char"),
        ("{{ 'a' * 10 ** 10 }}", "char"),
        ("{{ 9 ** (9 ** 9) }}", "char"),
        ("{{ 'a' | center(10000000000) }}", "char"),
        ("{{ 'a'.ljust(10000000000) }}", "char"),
        ("{{ '%10000000000s' % 'a' }}", "char"),
        ("{{ '{:10000000000}'.format('a') }}", "char"),
    ],
    ids=lambda value: value[:30],
)
def test_a_template_that_does_not_end_is_stopped(tmp_path, monkeypatch, template, limit):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.1 if limit == "sec" else 20)
    encode = chat_rows.RowEncoder(load_tokenizer(write_tokenizer(tmp_path, template)))
    with pytest.raises(UserError, match=f"template was stopped.*limit of [0-9,.]+ {limit}"):
        encode({"messages": CHAT})


@pytest.mark.parametrize(
    ("row", "limit"),
    [
        ({"messages": [CHAT[0], CHAT[1] | {"content": "a " * 2_100_000}]}, "4,194,304 characters"),
        ({"prompt": "a", "completion": "a " * 2_100_000}, "4,194,304 characters"),
        ({"messages": CHAT * 251}, "1,000 messages"),
    ],
    ids=["messages", "completion", "turns"],
)
def test_a_huge_chat_is_refused_before_it_is_tokenized(tmp_path, row, limit):
    with pytest.raises(UserError, match=f"limit of {limit}"):
        chat_rows.RowEncoder(load_tokenizer(write_tokenizer(tmp_path)))(row)


def test_a_huge_row_of_text_is_tokenized_in_pieces_to_the_same_ids(tmp_path, monkeypatch):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path))
    rows = ["short", "some words, " * 500, "<s>end"]

    def loaded(name):
        (tmp_path / name).write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))
        text = load_text(tmp_path / name, tokenizer=tokenizer, val_fraction=0, find_documents=True)
        return text.train, text.train_starts

    whole = loaded("whole.jsonl")
    monkeypatch.setattr("nnx_fp8.data.text.encoding._MOST_UNCUT", 1000)
    monkeypatch.setattr("nnx_fp8.data.text.tokenizer.CHUNK", 1000)
    assert len(list(tokenizer.pieces(rows[1:2]))) > 4
    np.testing.assert_equal(loaded("cut.jsonl"), whole)


@pytest.mark.parametrize("pack", [gzip.compress, lzma.compress, zstandard.compress])
def test_an_archive_out_of_all_proportion_is_refused(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(files, "_SMALL", 1 << 20)
    (tmp_path / "a.txt").write_bytes(pack(b"a" * 1_000_000) * 5000)
    with pytest.raises(UserError, match=r"a\.txt unpacks to over 200 times its size"):
        load_text(tmp_path / "a.txt", tokenizer="byte")


def test_packed_tables_and_arrays_have_the_same_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_SMALL", 1 << 20)
    table = pyarrow.table({"text": ["a" * 3_000_000]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", compression="zstd")
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros((3000, 32, 32), np.uint8), y=[0])
    for load, name in [(load_text, "a.parquet"), (load_images, "a.npz")]:
        with pytest.raises(UserError, match=f"{name} unpacks to over 200 times"):
            load(tmp_path / name)


def test_the_cache_stops_before_the_disk_is_full(tmp_path, monkeypatch):
    monkeypatch.setattr(cache.shutil, "disk_usage", lambda _: types.SimpleNamespace(free=1 << 20))
    (tmp_path / "a.txt").write_bytes(b"a" * 17_000_000)
    with pytest.raises(UserError, match=r"under 256 MiB would be left.*NNX_FP8_CACHE"):
        load_text(tmp_path / "a.txt", tokenizer="byte")


@pytest.mark.parametrize(
    "shape", [(2**32 - 1,) * 3, (0, 2**32 - 1, 2**32 - 1), (1, 2, 2), (1,) * 99], ids=str
)
def test_an_idx_header_that_lies_is_refused(tmp_path, shape):
    header = bytes([0, 0, 8, len(shape)]) + struct.pack(f">{len(shape)}I", *shape)
    (tmp_path / "train-images-idx3-ubyte").write_bytes(header + bytes(9 * min(shape[0], 1)))
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(b"")
    with pytest.raises(UserError, match=r"ubyte is (damaged: it promises|not an IDX file)"):
        load_images(tmp_path)


@pytest.mark.parametrize(
    ("descr", "shape"),
    [("|u1", (10**6,) * 3), ("|u1", (1000,) * 3), ("<U0", (10**12,)), ("|u1", (0, 10**30))],
)
def test_an_npz_header_that_lies_is_refused(tmp_path, descr, shape):
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", file.getvalue() + bytes(99))
    with pytest.raises(UserError, match=r"a\.npz is damaged: x\.npy promises"):
        load_images(tmp_path / "a.npz")
