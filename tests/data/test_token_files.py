"""Tokens that others prepared. The writers here follow llm.c's and Megatron's layouts."""

import pickle
import struct
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from chat_models import write_tokenizer

from nnx_fp8 import UserError
from nnx_fp8.data import files, load_text, load_tokenizer, spliced, text_batches
from nnx_fp8.data.text import megatron, shards, token_files

HEADERS = {"<u2": (20240520, 1), "<u4": (20240801, 7)}
CODES = {"u1": 1, "<i2": 3, "<i4": 4, "<i8": 5, "<f4": 7, "<u2": 8}


def write_llmc(path, ids, dtype="<u2"):
    header = struct.pack("<3i", *HEADERS[dtype], len(ids)).ljust(1024, b"\0")
    path.write_bytes(header + np.array(ids, dtype).tobytes())
    return path


def write_megatron(prefix, documents, dtype="<u2"):
    """Each document is a list of sequences."""
    sequences = [sequence for document in documents for sequence in document]
    lengths = np.array(list(map(len, sequences)), "<i4")
    offsets = ((np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize).astype("<i8")
    numbers = np.cumsum([0, *map(len, documents)]).astype("<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES[dtype], len(lengths), len(numbers))
    path = prefix.with_name(f"{prefix.name}.bin")
    path.with_suffix(".idx").write_bytes(b"".join([header, lengths, offsets, numbers]))
    np.concatenate(sequences).astype(dtype).tofile(path)
    return path


def write_table(path, rows, **more):
    pyarrow.parquet.write_table(pyarrow.table({"input_ids": rows, **more}), path, row_group_size=2)
    return path


def write_rows(path, ids):
    return write_table(path.with_suffix(".parquet"), [list(ids)])


def write_pair(path, ids):
    return write_megatron(path.with_suffix(""), [[ids]])


WRITERS = {"llm.c": write_llmc, "Megatron": write_pair, "Parquet": write_rows}
each_kind = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


def random_ids(seed, count=500, below=50_000):
    return np.random.default_rng(seed).integers(below, size=count)


@pytest.mark.parametrize(("dtype", "below"), [("<u2", 50_257), ("<u4", 128_256)])
@pytest.mark.parametrize("small", [0, 1 << 24], ids=["mapped", "copied"])
def test_llmc_shards_are_one_array(tmp_path, monkeypatch, dtype, below, small):
    monkeypatch.setattr(spliced, "_SMALL", small)
    val, *train = (random_ids(seed, 300 + seed, below) for seed in range(4))
    write_llmc(tmp_path / "fineweb_val_000000.bin", val, dtype)
    for number, ids in enumerate(train, 1):
        write_llmc(tmp_path / f"fineweb_train_{number:06}.bin", ids, dtype)
    whole, globs = np.concatenate(train), [tmp_path / f"*_{s}_*.bin" for s in ("train", "val")]
    for text in (load_text(tmp_path), load_text(globs[0], val_data=globs[1])):
        np.testing.assert_array_equal(text.val, val)
        for key in (slice(None), slice(301, 603), slice(300, 604), slice(5, 5), 301, -1):
            np.testing.assert_array_equal(text.train[key], whole[key], strict=False)
        ours, theirs = (
            text_batches(ids, context=64, batch_size=13, seed=0)[0]
            for ids in (pickle.loads(pickle.dumps(text.train)), whole)
        )
        np.testing.assert_equal(ours, theirs)


def test_many_shards_take_neither_memory_nor_a_descriptor_each(tmp_path, monkeypatch):
    monkeypatch.setattr(spliced, "_SMALL", 0)
    monkeypatch.setattr(files, "_SMALL", 0)
    monkeypatch.setattr(shards, "_CHUNK", 1 << 12)
    for number in range(200):
        write_llmc(tmp_path / f"{number:03}.bin", np.full(30_000, number))
    tracemalloc.start()
    try:
        text = load_text(tmp_path, tokenizer="byte", val_fraction=0)
        assert tracemalloc.get_traced_memory()[1] < 4e6  # The ids are 12 MB.
    finally:
        tracemalloc.stop()
    assert text.train[np.arange(200) * 30_000].tolist() == list(range(200))
    assert shards._mapped.cache_info().currsize == 128


@each_kind
def test_splits_go_by_name_and_no_copy_of_one_is_trained_on(tmp_path, write):
    train, val, test = map(random_ids, range(3))
    write(tmp_path / "train.bin", np.concatenate([train, val, test]))
    write(tmp_path / "valid.bin", val)
    write(tmp_path / "test.bin", test)
    (tmp_path / "README.md").write_text("About these tokens.")
    text = load_text(tmp_path)
    np.testing.assert_equal([text.train, text.val], [train, val])


@each_kind
def test_an_id_beyond_the_vocabulary_names_its_file(tmp_path, write):
    for name, ids in {"a": [1, 2], "b": [3, 256], "c": [255, 4]}.items():
        write(tmp_path / f"{name}.bin", ids)
    with pytest.raises(UserError, match=r"b\.\w+ has the id 256, but the tokenizer has only 256"):
        load_text(tmp_path, tokenizer="byte")


@each_kind
@pytest.mark.parametrize("length", [0, 3, 20, -2, -1])
def test_a_cut_file_is_refused_by_name(tmp_path, write, length):
    for seed, name in enumerate("abc"):
        write(tmp_path / f"{name}.bin", random_ids(seed))
    for path in sorted(tmp_path.glob("[ab].*")):
        whole = path.read_bytes()
        path.write_bytes(whole[:length])
        with pytest.raises(UserError, match=path.name):
            load_text(tmp_path)
        path.write_bytes(whole)


def test_files_of_different_kinds_are_refused(tmp_path):
    write_llmc(tmp_path / "a.bin", [1, 2])
    write_llmc(tmp_path / "b.bin", [1, 2], "<u4")
    with pytest.raises(UserError, match=r"a\.bin is llm.c's, of uint16, and .*b\.bin .* uint32"):
        load_text(tmp_path)


def test_tokens_may_lie_beside_their_source_but_not_beside_other_text(tmp_path):
    write_llmc(tmp_path / "tiny_train.bin", [1, 2, 3])
    write_llmc(tmp_path / "tiny_val.bin", [4, 5])
    (tmp_path / "tiny.txt").write_text("The source.")
    text = load_text(tmp_path)
    assert text.train.tolist() == [1, 2, 3] and "tiny.txt (no token file)" in text.summary()[-1]
    assert load_text(tmp_path, version=4, val_fraction=0).tokenizer.decode([0]) == " "
    (tmp_path / "book.txt").write_text("Other text.")
    with pytest.raises(UserError, match=r"both token ids.*book\.txt.*glob"):
        load_text(tmp_path)


@pytest.mark.parametrize("chunk", [1, 3, 4, 100])
def test_documents_are_found_in_every_chunk_of_a_long_file(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(token_files, "_CHUNK", chunk)
    tokenizer = load_tokenizer(write_tokenizer(tmp_path))
    (bos,), eos = tokenizer.opening, tokenizer.eos_id
    path = write_llmc(tmp_path / "a.bin", [1, 2, eos, 3, 4, 5, 6, eos, 7, 8, bos, 9, eos, 10])
    text = load_text(path, tokenizer=tokenizer, val_fraction=0, find_documents=True)
    assert text.train_starts.tolist() == [0, 3, 8, 10, 13]


def test_an_opening_token_starts_a_document(tmp_path):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path))
    (bos,), eos = tokenizer.opening, tokenizer.eos_id
    path = write_llmc(tmp_path / "a.bin", [bos, 20, 21, bos, 22, eos, bos, 23], "<u4")
    for version, starts in [(5, [0, 3, 6]), (4, [0, 6])]:
        options = {"val_fraction": 0, "find_documents": True, "version": version}
        assert load_text(path, tokenizer=tokenizer, **options).train_starts.tolist() == starts


@pytest.mark.parametrize("dtype", ["u1", "<i2", "<i4", "<i8", "<u2"])
def test_megatron_gives_its_ids_and_documents_under_any_name(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(megatron, "_CHUNK", 2)
    documents = [[[1, 2], [3]], [], [[4, 5, 6]], [[]], [[7]], [[8], [9, 200]], []]
    write_megatron(tmp_path / "web.v1_text_document", documents, dtype)
    (tmp_path / "web.v1_text_document/cache").mkdir(parents=True)
    (tmp_path / "web.v1_text_document/cache/train-description.txt").write_text("Megatron's")
    names = ["", "*.idx", "*.bin", *(f"web.v1_text_document{s}" for s in ("", ".bin", ".idx"))]
    for name in names:
        text = load_text(tmp_path / name, val_fraction=0, find_documents=True)
        assert text.train.tolist() == [*range(1, 10), 200]
        assert text.train_starts.tolist() == [0, 3, 6, 7]


def test_the_documents_of_several_megatron_files_follow_each_other(tmp_path):
    for name in "ab":
        write_megatron(tmp_path / name, [[[1, 2]], [[3]]], "<i4")
    text = load_text(tmp_path, val_fraction=0, find_documents=True)
    assert text.train_starts.tolist() == [0, 2, 3, 5]


@pytest.mark.parametrize(
    ("at", "content", "cause"),
    [
        (0, b"TNTIDX", "not Megatron's index"),
        (9, b"\2", "version 2"),
        (17, b"\7", "no whole numbers"),
        (18, b"\xff" * 8, "header promises"),
        (34, b"\1", "contradicts itself"),
        (66, b"\7", "contradicts itself"),
        (82, b"\0\0", "multimodal"),
    ],
)
def test_a_wrong_index_is_refused(tmp_path, at, content, cause):
    path = write_megatron(tmp_path / "a", [[[1, 2]], [[3]]])
    with path.with_suffix(".idx").open("r+b") as file:
        file.seek(at)
        file.write(content)
    with pytest.raises(UserError, match=rf"a\.idx .*{cause}"):
        load_text(path)


def test_half_a_pair_and_impossible_ids_are_refused(tmp_path):
    for id, cause in [(-1, "id -1, as token 2"), (2**31 - 1, "beyond any vocabulary")]:
        with pytest.raises(UserError, match=rf"a\.bin has the .*{cause}"):
            load_text(write_megatron(tmp_path / "a", [[[1, id]]], "<i4"))
    write_pair(tmp_path / "b.bin", [1, 2]).with_suffix(".idx").unlink()
    with pytest.raises(UserError, match=r"b\.bin is bare ids"):
        load_text(tmp_path)
    (tmp_path / "a.bin").unlink()
    for name in ("", "a", "a.idx"):
        with pytest.raises(UserError, match=r"a\.bin"):
            load_text(tmp_path / name)


@pytest.mark.parametrize(
    "kind",
    [
        pyarrow.list_(pyarrow.int32()),
        pyarrow.large_list(pyarrow.uint64()),
        pyarrow.list_(pyarrow.uint16(), 3),
    ],
)
def test_parquet_rows_are_documents_without_their_padding(tmp_path, kind):
    rows = pyarrow.array([[1, 2, 3], [0, 0, 0], [0, 4, 5], [60_000, 0, 0], [6, 0, 7]], kind)
    mask = [[1, 1, 1], [0, 0, 0], [0, 1, 1], [1, 0, 0], [1, 1, 1]]
    labels = np.where(mask, rows.to_pylist(), -100).tolist()
    path = write_table(tmp_path / "a.parquet", rows, attention_mask=mask, labels=labels)
    text = load_text(path, val_fraction=0, find_documents=True)
    assert text.train.tolist() == [1, 2, 3, 4, 5, 60_000, 6, 0, 7]
    assert text.train_starts.tolist() == [0, 3, 5, 6]


@pytest.mark.parametrize(
    ("last", "more", "cause"),
    [
        (None, {}, "row 3: 'input_ids' is null"),
        ([3, None], {}, "row 3: 'input_ids' holds a null"),
        ([-100], {}, "row 3: the id -100"),
        ([2**32 + 1], {}, "row 3: the id 4294967297"),
        ([0.5], {}, "needs a list of whole numbers"),
        ([3], {"attention_mask": [[1], [1], [1, 1]]}, "row 3: .* differ in length"),
        ([3], {"labels": [[1], [2], [-100]]}, "row 3: its 'labels' leave tokens out"),
    ],
)
def test_a_wrong_row_of_ids_is_named(tmp_path, last, more, cause):
    with pytest.raises(UserError, match=rf"a\.parquet.*{cause}"):
        load_text(write_table(tmp_path / "a.parquet", [[1], [2], last], **more))


def test_text_beside_ids_is_read_unless_the_ids_are_named(tmp_path, capsys):
    path = write_table(tmp_path / "a.parquet", [[1, 2]], text=["ab"], labels=[[-100, 2]])
    options = {"tokenizer": "byte", "val_fraction": 0}
    assert load_text(path, **options).train.tolist() == [97, 98]
    assert "--text-field input_ids" in capsys.readouterr().err
    assert load_text(path, text_field="input_ids", **options).train.tolist() == [1, 2]
