"""`nnx-fp8 prepare`: its folder stands in for the text, wherever it lies."""

import contextlib
import gzip
import json
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import filelock
import numpy as np
import pytest
from chat_models import write_tokenizer

from nnx_fp8 import UserError
from nnx_fp8.data import files, load_chats, load_text, load_tokenizer
from nnx_fp8.data.options import TextOptions
from nnx_fp8.data.text import corpus, encoding, preparing
from nnx_fp8.data.text.huggingface import HuggingFaceTokenizer
from nnx_fp8.data.text.journal import Journal
from nnx_fp8.data.text.preparing import prepare
from nnx_fp8.data.text.task import TextTask
from nnx_fp8.data.text.tokenizer import RowTokenizer
from nnx_fp8.scripts import cli, train_gpt
from nnx_fp8.scripts.common.flags import Flags

STORED = Path(__file__).parents[1] / "stored" / "prepared"
WORDS = np.array(["the", "cat", "sat", "on", "a", "mat", "and", "dog", "ran", "off", "home"])


def prose(seed, words=300):
    return " ".join(np.random.default_rng(seed).choice(WORDS, words))


def rows(seed, count=40):
    return "".join(json.dumps({"text": prose([seed, row], 20)}) + "\n" for row in range(count))


@pytest.fixture
def raw(tmp_path, monkeypatch):
    """A corpus of several kinds of file, which takes many batches."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(corpus, "_ROWS_CHUNK", 500)
    monkeypatch.setattr("nnx_fp8.data.text.tokenizer.CHUNK", 600)
    for kind in (RowTokenizer, HuggingFaceTokenizer):
        monkeypatch.setattr(kind, "batch_size", 1000)
    (folder := Path("raw")).mkdir()
    (folder / "a.jsonl").write_text(rows(0))
    (folder / "b.txt").write_text(prose(1, 1000))
    (folder / "c.txt").write_text("")
    (folder / "d.jsonl.gz").write_bytes(gzip.compress(rows(2).encode()))
    return folder


@pytest.fixture(params=["char", "byte", "hf"])
def tokenizer(request, tmp_path):
    return str(write_tokenizer(tmp_path)) if request.param == "hf" else request.param


def add_splits(raw):
    """Each repeats some of the training text."""
    (raw / "val.jsonl").write_text(rows(3, 5) + rows(0, 2))
    (raw / "test.jsonl").write_text(rows(2, 3) + '{"text": "Other letters!"}\n')


def contents(text):
    starts = text.train_starts, text.val_starts
    return text.train, text.val, *starts, text.fingerprint, text.tokenizer.to_dict(), text.summary()


def stored_files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*")}


@pytest.mark.parametrize("has_splits", [False, True])
def test_a_bare_copy_of_the_folder_gives_what_the_text_gives(raw, tokenizer, has_splits):
    if has_splits:
        add_splits(raw)
    uses = [{"val_fraction": fraction, "find_documents": True} for fraction in (0.1, 0.3, 1)]
    expected = [contents(load_text(raw, tokenizer=tokenizer, **use)) for use in uses]
    prepare(raw, "out", tokenizer=tokenizer)
    assert Path("out").stat().st_mode & 0o777 == 0o700
    shutil.copytree(
        "out", "copy", copy_function=shutil.copyfile, ignore=shutil.ignore_patterns(".*")
    )
    shutil.rmtree(raw), shutil.rmtree("out")
    np.testing.assert_equal([contents(load_text("copy", **use)) for use in uses], expected)
    named = load_text("copy", tokenizer=tokenizer, **uses[0])
    np.testing.assert_equal(contents(named), expected[0])


def test_held_out_text_may_be_named_before_or_after(raw, tokenizer):
    Path("held.txt").write_text(prose(1, 200) + " Other letters!")
    options = {"tokenizer": tokenizer, "find_documents": True}
    expected = contents(load_text(raw, val_data="held.txt", **options))
    prepare(raw, "both", val_data="held.txt", tokenizer=tokenizer)
    prepare(raw, "train", tokenizer=tokenizer)
    prepare("held.txt", "val", tokenizer=tokenizer)
    for data, val_data in [("both", None), ("train", "held.txt"), ("train", "val")]:
        text = load_text(data, val_data=val_data, find_documents=True)
        np.testing.assert_equal(contents(text), expected)


def test_a_mix_of_folders_gives_the_batches_of_their_texts(raw):
    Path("other.txt").write_text(prose(5).upper())  # So that the alphabets have to be joined.
    prepare(raw, "one"), prepare("other.txt", "two")
    tasks = [
        TextTask(TextOptions(mix=(f"{a}=2", f"{b}=1"), mask_documents=True), context=16)
        for a, b in [(raw, "other.txt"), ("one", "two"), ("one", "other.txt")]
    ]
    expected, *found = ((t.fingerprint, t.batches(8, seed=0)[3], t.held_out(8)[0]) for t in tasks)
    np.testing.assert_equal(found, [expected] * 2)


def stop_after(blocks, monkeypatch, *arguments, **options):
    """Prepares, but stops after so many blocks. Returns how many batches were encoded."""
    encode, note, counts = encoding.Batch.encode, Journal.note, [0, 0]

    def counted(*arguments):
        counts[0] += 1
        return encode(*arguments)

    def noted(*arguments):
        counts[1] += 1
        if counts[1] > blocks:
            raise KeyboardInterrupt
        note(*arguments)

    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(encoding.Batch, "encode", counted)
        patch.setattr(Journal, "note", noted)
        prepare(*arguments, **options)
    return counts[0]


def test_it_resumes_after_any_block_and_repeats_only_that(raw, tokenizer, monkeypatch):
    add_splits(raw)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    total = stop_after(1000, monkeypatch, raw, "whole", tokenizer=tokenizer)
    assert total > 10
    for blocks in range(total + 3):
        before = stop_after(blocks, monkeypatch, raw, f"{blocks}", tokenizer=tokenizer)
        with pytest.raises(UserError, match="not fully prepared"):
            load_text(f"{blocks}")
        after = stop_after(1000, monkeypatch, raw, f"{blocks}", tokenizer=tokenizer)
        assert before + after <= total + 1
        assert stored_files(f"{blocks}") == stored_files("whole")
    assert stop_after(1000, monkeypatch, raw, "whole", tokenizer=tokenizer) == 0


def flip(path, at):
    content = bytearray(Path(path).read_bytes())
    content[at] ^= 1
    Path(path).write_bytes(content)


@pytest.mark.parametrize(
    "change",
    [
        lambda: os.truncate("out/train.journal", Path("out/train.journal").stat().st_size - 1),
        lambda: os.truncate("out/train.ids", 2500),
        lambda: flip("out/train.ids", 2500),
        lambda: flip("out/train.starts", 200),
        lambda: Path("raw/b.txt").write_text(prose(9, 1000)),
        lambda: Path("raw/ab.txt").write_text("a new file"),
        lambda: Path("raw/b.txt").unlink(),
    ],
)
def test_a_resume_keeps_only_what_still_holds(raw, monkeypatch, capsys, change):
    stop_after(6, monkeypatch, raw, "out", tokenizer="byte")
    change()
    prepare(raw, "out", tokenizer="byte"), prepare(raw, "whole", tokenizer="byte")
    assert "Resuming out/train.ids" in capsys.readouterr().err
    assert stored_files("out") == stored_files("whole")


def test_damage_to_any_file_is_named(raw):
    add_splits(raw)
    prepare(raw, "out", tokenizer="byte")
    for path in sorted(Path("out").glob("[!.]*")):
        whole = path.read_bytes()
        for harm in (lambda p: flip(p, -3), lambda p: os.truncate(p, 8), Path.unlink):
            harm(path)
            with pytest.raises(UserError, match=f"{path} is (damaged|missing)"):
                load_text("out")
            path.write_bytes(whole)
    Path("out/nnx-fp8.json").write_text('{"format": 2}')
    with pytest.raises(UserError, match="A newer nnx-fp8"):
        load_text("out")


def test_nothing_else_is_overwritten(raw, monkeypatch):
    prepare(raw, "done", tokenizer="byte")
    stop_after(2, monkeypatch, raw, "begun", tokenizer="byte")
    Path("mine").mkdir(), Path("mine/notes").write_text("mine")
    (raw / "b.txt").write_text("changed")
    before = [stored_files(name) for name in ("done", "begun", "mine", raw)]
    for out, tokenizer, cause in [
        ("done", "char", "prepared with other data, another tokenizer"),
        ("begun", "char", "begun with other data, another tokenizer"),
        ("done", "byte", "The data has changed"),
        ("mine", "byte", "holds something else"),
        ("mine/notes", "byte", "holds something else"),
        ("mine/notes/below", "byte", "Cannot write to"),
        (raw, "byte", "cannot hold both"),
        ("s3://bucket/out", "byte", "cannot be in a bucket"),
    ]:
        with pytest.raises(UserError, match=cause):
            prepare(raw, out, tokenizer=tokenizer)
    with filelock.FileLock("begun/.lock"), pytest.raises(UserError, match="Another process"):
        prepare(raw, "begun", tokenizer="byte")
    assert [stored_files(name) for name in ("done", "begun", "mine", raw)] == before


@pytest.mark.parametrize(
    ("option", "expected"), [({"text_field": "title"}, "B"), ({"encoding": "latin-1"}, "Ã©")]
)
def test_a_folder_is_not_taken_for_that_of_other_options(tmp_path, option, expected):
    (path := tmp_path / "a.jsonl").write_text('{"text": "é", "title": "B"}\n', "utf-8")

    def text_in(out, **options):
        done = prepare(path, tmp_path / out, tokenizer="byte", **options)
        return done.tokenizer.decode(done.splits[0].ids)

    assert text_in("first") == "é"
    with pytest.raises(UserError, match="other options"):
        text_in("first", **option)
    assert text_in("second", **option) == expected


def test_misuses_are_refused(raw):
    prepare(raw, "all/out", tokenizer="byte")
    Path("chats.jsonl").write_text('{"prompt": "a", "completion": "b"}\n')
    for call, cause in [
        (lambda: load_text("all/out", tokenizer=write_tokenizer(Path())), "tokenizer of 256 ids"),
        (lambda: load_text("all"), "only the prepared tokens of all/out.*`mix`"),
        (lambda: load_text(raw, val_data="all/out"), "must be one too"),
        (lambda: load_chats("all/out", tokenizer="byte"), "holds no text"),
        (lambda: prepare("all/out", "new"), "token ids already"),
        (lambda: prepare("chats.jsonl", "new"), "holds conversations"),
        (lambda: prepare(raw, "new", processes=0), "at least 1"),
    ]:
        with pytest.raises(UserError, match=cause):
            call()
    assert not Path("new").exists()


def test_the_folder_may_lie_inside_its_data(raw, capsys):
    expected = load_text(raw).fingerprint
    for _ in ("fresh", "done"):
        cli.main(["prepare", "--data", "raw", "--out", "raw/tokens"])
        assert "tokens to train on, in 81 documents" in capsys.readouterr().out
    assert load_text(raw).fingerprint == load_text(raw / "tokens").fingerprint == expected


def test_added_tokens_are_those_of_a_run(raw):
    folder = write_tokenizer(Path())
    cli.main(f"prepare --data raw --out out --tokenizer {folder} --add-tokens <cat>".split())
    expected = load_tokenizer(folder).with_tokens(["<cat>"])
    assert load_text("out").tokenizer.fingerprint == expected.fingerprint


def test_memory_does_not_grow_with_the_text(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_SMALL", 0)
    row = json.dumps({"text": "word " * 2000}) + "\n"

    def peak(count):
        (path := tmp_path / f"{count}.jsonl").write_text(row * count)
        tracemalloc.start()
        try:
            prepare(path, tmp_path / f"{count}", tokenizer="byte", processes=1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # The first call imports modules, which take more memory than the text does.
    assert peak(1000) < peak(100) + 1e6  # 10 MB of text against 1 MB.


def test_a_folder_of_format_1_opens():
    text = load_text(STORED, find_documents=True)
    assert text.tokenizer.decode(text.train) == "one two\n\nthree\n\n"
    assert (text.tokenizer.decode(text.val), text.train_starts.tolist()[:2]) == ("four", [0, 9])


@pytest.mark.slow
def test_processes_write_what_one_writes(raw, monkeypatch):
    monkeypatch.setattr(preparing, "_BYTES_PER_WORKER", 1)
    add_splits(raw)
    tokenizer = write_tokenizer(Path())
    prepare(raw, "one", tokenizer=tokenizer, processes=1)
    monkeypatch.setattr(encoding.Batch, "encode", lambda *_: pytest.fail("encoded in the parent"))
    prepare(raw, "two", tokenizer=tokenizer, processes=2)
    assert stored_files("two") == stored_files("one")


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=lambda how: how.name)
def test_a_stopped_command_leaves_no_worker_and_resumes(tmp_path, monkeypatch, capsys, how):
    monkeypatch.chdir(tmp_path)
    Path("a.jsonl").write_text(rows(0, 100) * 500)
    # It waits after three blocks, so that the signal finds it at work.
    program = """if True:
        import signal, time
        from nnx_fp8.data.text.journal import Journal
        from nnx_fp8.scripts import cli
        signal.signal(signal.SIGINT, signal.default_int_handler)
        note, notes = Journal.note, []
        def noted(*arguments):
            notes.append(note(*arguments))
            if len(notes) == 3:
                print("at work", flush=True)
                time.sleep(300)
        Journal.note = noted
        cli.main("prepare --data a.jsonl --tokenizer byte --out out --processes 2".split())
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
        assert process.stdout.readline() == "at work\n"
        process.send_signal(how)
        _, errors = process.communicate(
            timeout=120
        )  # The workers hold these pipes while they live.
    assert process.returncode in (-signal.SIGKILL, 130) and "Traceback" not in errors
    for out in ("out", "whole"):
        prepare("a.jsonl", out, tokenizer="byte", processes=1)
    assert "Resuming" in capsys.readouterr().err
    assert stored_files("out") == stored_files("whole")


def test_a_dry_run_takes_the_vocabulary_of_the_folder(raw):
    ids = prepare(raw, "tokens", processes=1).tokenizer.vocab_size
    job = train_gpt.make_job(Flags({"dry_run": True, "data": "tokens", "layers": 1}, {}))
    assert job.model.config.vocab_size == ids < 100
