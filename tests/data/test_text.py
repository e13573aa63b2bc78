"""Preparing text: the split, the cache's keys, and nanoGPT's files."""

import collections
import gzip
import json
import os
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from nnx_fp8 import UserError
from nnx_fp8.data import files, load_text
from nnx_fp8.data.text import corpus
from nnx_fp8.data.text import loading as text


@pytest.fixture
def poem(tmp_path):
    path = tmp_path / "poem.txt"
    path.write_text("abcdefghij" * 10)
    return path


def test_the_default_is_the_language_reference():
    data = load_text()
    assert len(data.train) > 300_000
    assert 'The "assert" statement' in data.tokenizer.decode(data.train[:100_000])


def test_the_last_tenth_is_held_out(poem):
    data = load_text(poem)
    assert isinstance(data.train, np.memmap)
    assert data.train.tolist() == list(range(10)) * 9
    assert data.val.tolist() == list(range(10))


def test_the_fingerprint_follows_the_content_and_not_the_path(poem):
    before = load_text(poem).fingerprint
    moved = poem.rename(poem.with_name("moved.txt"))
    others = [load_text(moved, val_fraction=0.2), load_text(moved, tokenizer="byte")]
    assert load_text(moved).fingerprint == before
    moved.write_text("ABCDEFGHIJ" * 10)  # The same ids, for other characters.
    assert before not in [data.fingerprint for data in [*others, load_text(moved)]]


@pytest.mark.parametrize("small", [0, 1 << 20], ids=["by-times", "by-content"])
def test_text_is_tokenized_once_until_it_changes(poem, monkeypatch, small):
    monkeypatch.setattr(files, "_SMALL", small)
    first = load_text(poem)
    with monkeypatch.context() as patch:
        patch.setattr(corpus.Corpus, "open", lambda *_: pytest.fail("read again"))
        assert load_text(poem).fingerprint == first.fingerprint

    before = poem.stat()
    poem.write_text("jihgfedcba" * 10)
    os.utime(poem, ns=(before.st_atime_ns, before.st_mtime_ns))
    while poem.stat().st_ctime_ns == before.st_ctime_ns:
        os.utime(poem, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load_text(poem).val.tolist() == list(range(9, -1, -1))
    assert first.val.tolist() == list(range(10))  # A run in progress keeps its data.


@pytest.mark.parametrize(("size", "dtype"), [(256, "u1"), (257, "u2"), (65_537, "u4")])
def test_the_dtype_widens_with_the_vocabulary(poem, size, dtype):
    poem.write_text("".join(map(chr, range(0x10000, 0x10000 + size))), "utf-8")
    ids = load_text(poem, val_fraction=0).train
    assert ids.dtype == dtype
    np.testing.assert_array_equal(ids, np.arange(size))


@pytest.mark.parametrize("name", ["one-line.txt", "lines.jsonl"])
def test_memory_does_not_grow_with_the_text(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "_SMALL", 0)
    words = "word " * 2000
    record = f'{{"text": "{words}"}}\n' if name.endswith(".jsonl") else words

    def peak(records):
        (tmp_path / name).write_text(record * records)
        tracemalloc.start()
        try:
            load_text(tmp_path / name, val_fraction=0)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1000) < peak(100) + 1e6  # 10 MB of text against 1 MB.


def test_tinyshakespeare_is_downloaded_unless_a_file_has_that_name(poem, monkeypatch):
    monkeypatch.chdir(poem.parent)
    monkeypatch.setattr(text.cache, "download", lambda url, sha256: poem)
    assert len(load_text("tinyshakespeare").train) == 90
    Path("tinyshakespeare").write_text("0123456789")
    assert len(load_text("tinyshakespeare").train) == 9


@pytest.fixture
def bins(tmp_path):
    np.array([0, 1, 2, 3, 2, 1], np.uint16).tofile(tmp_path / "train.bin")
    np.array([3, 4], np.uint16).tofile(tmp_path / "val.bin")
    return tmp_path


def write_meta(folder, characters, protocol=4, **more):
    table = dict(enumerate(characters))
    meta = {"vocab_size": len(table), "itos": table, "stoi": {c: i for i, c in table.items()}}
    (folder / "meta.pkl").write_bytes(pickle.dumps(meta | more, protocol))


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_nanogpt_files_come_with_their_alphabet(bins, protocol):
    write_meta(bins, "\n aéz" + "".join(map(chr, range(300, 1500))), protocol)
    for path in (bins, bins / "train.bin"):
        data = load_text(path)
        assert data.tokenizer.decode(data.train) == "\n aéa "
        assert data.tokenizer.decode(data.val) == "éz"


def test_meta_pkl_is_never_unpickled(bins):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(bins / "sprung"),)

    write_meta(bins, "abcde", trap=Trap())
    assert load_text(bins).tokenizer.decode([4]) == "e"
    assert not (bins / "sprung").exists()


def test_ids_with_no_known_tokenizer_still_train(bins, capsys):
    data = load_text(bins)
    assert (data.tokenizer.vocab_size, data.tokenizer.decode(data.val)) == (5, " 3 4")
    assert "openai-community/gpt2" in capsys.readouterr().err


def test_ids_must_fit_the_tokenizer(bins, poem):
    with pytest.raises(UserError, match="both be text"):
        load_text(bins, val_data=poem)
    with pytest.raises(UserError, match=r"the id 4.*only 2 tokens.*`tokenizer`"):
        load_text(bins, tokenizer={"kind": "char", "alphabet": "ab"})
    write_meta(bins, "abcde")
    with pytest.raises(UserError, match="other tokens"):
        load_text(bins, tokenizer="byte")


@pytest.mark.parametrize(
    "meta",
    [
        lambda itos, stoi: {"stoi": stoi, "itos": itos, "vocab_size": 5},
        lambda itos, stoi: {"itos": dict(reversed(itos.items()))},
        lambda itos, stoi: {"vocab_size": np.int64(5), "stoi": stoi},
        lambda itos, stoi: {"itos": list(itos.values()), "more": collections.Counter("aa")},
    ],
    ids=["stoi-first", "reversed", "only-stoi", "list"],
)
def test_meta_pkl_may_be_laid_out_otherwise(bins, meta):
    write_meta(bins, "edcba")
    usual = load_text(bins)
    itos = dict(enumerate("edcba"))
    (bins / "meta.pkl").write_bytes(pickle.dumps(meta(itos, {c: i for i, c in itos.items()})))
    data = load_text(bins)
    assert (data.tokenizer.decode(data.train), data.fingerprint) == ("edcbcd", usual.fingerprint)


def test_a_meta_pkl_that_cannot_be_trusted_is_refused(bins):
    write_meta(bins, "abcde", stoi={c: i for i, c in enumerate("edcba")})
    with pytest.raises(UserError, match="disagree"):
        load_text(bins)
    (bins / "meta.pkl").write_bytes((bins / "meta.pkl").read_bytes()[:-9])
    with pytest.raises(UserError, match=r"meta\.pkl is damaged"):
        load_text(bins)


def llmc(magic, version, ids, dtype):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(ids)
    return header.tobytes() + np.array(ids, dtype).tobytes()


@pytest.mark.parametrize(
    ("magic", "version", "dtype", "largest"),
    [(20240520, 1, "<u2", 50_256), (20240801, 7, "<u4", 128_000)],
)
def test_llmc_files_are_read_without_their_header(tmp_path, magic, version, dtype, largest):
    path, ids = tmp_path / "shard.bin", [largest, 5, 6, 7]
    path.write_bytes(llmc(magic, version, ids, dtype))
    data = load_text(path, val_fraction=0)
    assert (data.train.tolist(), data.tokenizer.vocab_size) == (ids, largest + 1)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(UserError, match="promises 4 tokens"):
        load_text(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"abc", "odd number"),
        (b"\x93NUMPY\1\0", "NumPy"),
        (np.arange(100, dtype="<u4").tobytes(), "wider"),
        (np.arange(100, dtype="<i8").tobytes(), "wider"),
        (llmc(20240522, 1, [1, 2], "<u2"), "header, 20240522"),
        (gzip.compress(bytes(64)), "compressed"),
        (b"Plain text. " * 20, "it is text"),
    ],
    ids=["odd", "npy", "uint32", "int64", "llm.c-eval", "gzip", "text"],
)
def test_other_formats_are_not_taken_for_ids(bins, content, cause):
    (bins / "train.bin").write_bytes(content)
    with pytest.raises(UserError, match=f"not in nanoGPT's format.*{cause}"):
        load_text(bins)


def overwrite(path, content):
    """Changes the first bytes of a file, and waits until its times show that."""
    before = path.stat().st_ctime_ns
    while path.stat().st_ctime_ns == before:
        with path.open("r+b") as file:
            file.write(content)


def without_the_optional_keys(entry):
    manifest = json.loads((entry / "manifest.json").read_text())
    del manifest["info_digest"], manifest["info"]["counts"], manifest["info"]["starts"]
    (entry / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("small", [0, 1 << 20], ids=["by-times", "by-content"])
@pytest.mark.parametrize("old", [False, True], ids=["new", "oldest"])
def test_overwritten_ids_in_the_cache_are_prepared_again(poem, monkeypatch, capsys, small, old):
    monkeypatch.setattr(files, "_SMALL", small)
    ids = Path(load_text(poem).train.filename)
    if old:
        without_the_optional_keys(ids.parent)
    load_text(poem)
    overwrite(ids, b"\7\7\7")
    assert load_text(poem).train.tolist() == list(range(10)) * 9
    assert "damaged" in capsys.readouterr().err


def test_an_altered_alphabet_in_the_cache_is_prepared_again(poem):
    manifest = Path(load_text(poem).train.filename).with_name("manifest.json")
    manifest.write_text(manifest.read_text().replace("abcdefghij", "Xbcdefghij"))
    assert load_text(poem).tokenizer.decode([0]) == "a"


def test_the_cached_default_text_is_checked_too():
    before = load_text().fingerprint
    overwrite(text._language_reference(), b"\xef\xbb\xbfDamage")
    assert load_text().fingerprint == before


def test_a_cache_entry_of_the_first_rules_opens(poem, monkeypatch):
    poem.with_name("prose.txt").write_text("jihgfedcba")
    poem.with_name("picture.png").write_bytes(b"\x89PNG\0")
    first = load_text(poem.parent, version=1)
    entry = Path(first.train.filename).parent
    without_the_optional_keys(entry)
    assert json.loads((entry / "manifest.json").read_text())["state"].startswith("ddbb45964e2b603a")
    monkeypatch.setattr(corpus.Corpus, "open", lambda *_: pytest.fail("read again"))
    again = load_text(poem.parent, version=1)
    assert again.fingerprint == first.fingerprint
    # As computed by commit a75d875, whose runs store it.
    assert again.fingerprint.startswith("1c08cec4ff6a32dc")
    assert "(2 files): 100 to train on, and 12 held out" in again.summary()[1]
