"""The data of a pre-training run: Parquet, zstd, globs, mixes and document boundaries."""

import sys

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from chat_models import write_rows, write_tokenizer

from nnx_fp8 import UserError
from nnx_fp8.data import load_text, text_batches, text_eval_batches
from nnx_fp8.data.options import TextOptions
from nnx_fp8.data.text import corpus
from nnx_fp8.data.text.task import TextTask

TEXTS = [f"döcument {i}\n" * (i % 4) for i in range(1500)]


def write_parquet(path, **columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), path, row_group_size=700)
    return path


@pytest.mark.parametrize("tokenizer", ["char", "byte", "huggingface"])
def test_every_format_gives_the_same_ids_and_documents(tmp_path, monkeypatch, tokenizer):
    monkeypatch.setattr(corpus, "_ROWS_CHUNK", 5000)
    tokenizer = write_tokenizer(tmp_path / "model") if tokenizer == "huggingface" else tokenizer
    lines = write_rows(tmp_path / "a.jsonl", [{"text": text} for text in TEXTS]).read_bytes()
    (tmp_path / "b.jsonl.zst").write_bytes(
        b"".join(map(zstandard.compress, (lines[:99], lines[99:])))
    )
    (tmp_path / "c.csv").write_text("text\n" + "".join(f'"{text}"\n' for text in TEXTS), "utf-8")
    for shard, texts in enumerate((TEXTS[:900], TEXTS[900:])):
        write_parquet(tmp_path / f"d-{shard}.parquet", id=range(len(texts)), text=texts)
    first, *others = (
        load_text(tmp_path / name, tokenizer=tokenizer, val_fraction=0, find_documents=True)
        for name in ("c.csv", "a.jsonl", "b.jsonl.zst", "d-*.parquet")
    )
    documents = [
        first.tokenizer.decode(ids) for ids in np.split(first.train, first.train_starts[1:])
    ]
    assert [d.removeprefix("<s>").removesuffix("</s>").strip() for d in documents] == [
        text.strip() for text in TEXTS if text
    ]
    for other in others:
        assert other.fingerprint == first.fingerprint
        np.testing.assert_array_equal(other.train_starts, first.train_starts)


def test_a_bad_shard_is_named(tmp_path):
    def refused(name, message):
        with pytest.raises(UserError, match=message):
            load_text(tmp_path / name)

    whole = write_parquet(tmp_path / "a.parquet", text=TEXTS).read_bytes()
    write_parquet(tmp_path / "b.parquet", body=TEXTS)
    refused("", r"b\.parquet has no column 'text' among \['body'\].*`text_field`")
    write_parquet(tmp_path / "b.parquet", text=[*TEXTS[:800], None])
    refused("*.parquet", r"b\.parquet, row 801: 'text' is null")
    for damaged in (whole[:-9], bytes(99) + whole[99:], b""):
        (tmp_path / "b.parquet").write_bytes(damaged)
        refused("", r"b\.parquet: it is damaged")
    packed = zstandard.compress("".join(TEXTS).encode())
    for damaged in (packed[:-9], packed + b"more"):
        (tmp_path / "c.txt.zst").write_bytes(damaged)
        refused("c.txt.zst", r"c\.txt\.zst: it is damaged")
    refused("*.jsonl", "no match")


def test_a_glob_finds_its_own_splits_and_keeps_to_its_matches(tmp_path):
    for name in ("train-0.txt", "train-1.txt", "validation-0.txt", "notes.md"):
        (tmp_path / name).write_text(name[0] * 9)
    for data, val_data in (("*-?.txt", None), ("**/train*", tmp_path / "val*")):
        text = load_text(tmp_path / data, val_data=val_data)
        assert text.tokenizer.decode(text.train) == "t" * 9 + "\n\n" + "t" * 9
        assert text.tokenizer.decode(text.val) == "v" * 9


def test_a_mix_keeps_its_weights_holds_out_some_of_each_and_ignores_the_process_count(tmp_path):
    weights = {"a": 7, "b": 2.7, "c": 0.3}
    for name in weights:
        (tmp_path / name).write_text(
            "".join(np.random.default_rng(0).choice([name, name.upper()], 500))
        )
    mix = tuple(f"{tmp_path / name}={weight}" for name, weight in weights.items())
    task = TextTask(TextOptions(mix=mix, eval_batches=4), context=8)

    def sources(batches):
        rows = np.concatenate([batch["inputs"] for batch in batches])
        texts = [task.tokenizer.decode(row).lower() for row in rows]
        assert all(len(set(text)) == 1 for text in texts)
        return [text[0] for text in texts]

    batches = task.batches(100, seed=3)
    drawn = sources(batches[k] for k in range(37, 137))
    assert [drawn.count(name) for name in weights] == [7000, 2700, 300]
    assert [drawn[:100].count(name) for name in weights] == [70, 27, 3]
    assert sorted(sources(task.held_out(1))) == list("aaabc")
    halves = [task.batches(100, seed=3, shard=(i, 2))[555]["inputs"] for i in range(2)]
    np.testing.assert_array_equal(np.concatenate(halves), batches[555]["inputs"])
    other = TextOptions(mix=(*mix[:2], f"{tmp_path / 'c'}=1"))
    assert TextTask(other, context=8).fingerprint != task.fingerprint


@pytest.mark.parametrize(
    "options",
    [{"mix": ("a",)}, {"mix": ("a=-1",)}, {"mix": ("a=1,b=2",)}, {"mix": ("a=1",), "data": "b"}],
)
def test_a_bad_mix_is_refused(options):
    with pytest.raises(UserError, match="`mix`"):
        TextOptions(**options)


def test_positions_restart_with_each_document_whose_first_token_is_no_target():
    starts, tokens = np.array([0, 3, 4, 9]), np.arange(12)
    (batch,) = text_eval_batches(tokens, context=6, batch_size=2, starts=starts)
    assert batch["positions"].tolist() == [[0, 1, 2, 0, 0, 1], [0, 1, 2, 0, 1, 2]]
    assert batch["mask"].tolist() == [[1, 1, 0, 0, 1, 1], [1, 1, 0, 1, 1, 0]]
    batch = text_batches(tokens, context=5, batch_size=8, seed=0, starts=starts)[0]
    np.testing.assert_array_equal(batch["mask"], ~np.isin(batch["targets"], starts))


def test_files_that_are_also_there_as_text_need_no_extra(tmp_path, monkeypatch):
    write_parquet(tmp_path / "a.parquet", text=["other"])
    (tmp_path / "a.txt.zst").write_bytes(zstandard.compress(b"other"))
    (tmp_path / "a.txt").write_text("text")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert len(load_text(tmp_path, val_fraction=0).train) == 4
    with pytest.raises(UserError, match=r'pip install "\.\[data\]"'):
        load_text(tmp_path / "a.parquet")
