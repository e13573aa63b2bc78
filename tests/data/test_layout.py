"""Which files of a folder are trained on, held out and left out, and what the user is told."""

import gzip
from pathlib import Path

import pytest

from nnx_fp8 import UserError
from nnx_fp8.data import load_text


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def folder(*names, contents=None):
    """Makes the folder `data`. A file holds its own name, unless `contents` has something else."""
    for name, content in ({name: name for name in names} | (contents or {})).items():
        path = Path("data", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if content == name and name.endswith(".jsonl"):
            content = f'{{"text": "{name}"}}'
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return "data"


def documents(path, **options):
    """The documents that are trained on, and those that are held out."""
    data = load_text(path, val_fraction=0, **options)
    return tuple(data.tokenizer.decode(ids).split() for ids in (data.train, data.val))


@pytest.mark.parametrize(
    ("train", "held_out", "left_out"),
    [
        (["a.txt"], ["val/b.txt"], []),
        (["a.txt"], ["wiki.valid.raw"], []),
        (["wiki.train.raw"], ["wiki.valid.raw"], ["README.md", "wiki.test.raw"]),
        (["train/a.txt", "train/the-test.txt"], ["test/a.txt"], []),
        (["en/c4-train.00-of-09.jsonl"], ["en/c4-validation.00-of-01.jsonl"], []),
        (["StoriesV2-train.txt"], ["StoriesV2-valid.txt"], []),
        (["news.train"], ["news.dev"], ["news.test"]),
        (["training_set/a.txt"], ["TestSet/a.txt"], []),
        (
            ["train-00000-of-00001-0a1b2c3d4e5f6a7b.jsonl"],
            ["test-0-of-1-f7dfac4afe5b93f4.jsonl"],
            [],
        ),
        (["corpus.txt"], ["test.txt"], []),
        (["a.jsonl"], ["dev.jsonl", "held-out.jsonl", "holdout.jsonl"], ["en/test/b.jsonl"]),
        (["chats.jsonl"], ["chats_val.jsonl"], []),
        (["train.jsonl"], ["validation_matched.jsonl"], []),
        (["train/a.txt"], ["train/val.txt"], []),
        (["a.py"], ["val/b.py"], []),
    ],
)
def test_splits_inside_the_folder_are_not_trained_on(train, held_out, left_out):
    path = folder(*train, *held_out, *left_out)
    assert documents(path) == (train, held_out)
    summary = "\n".join(load_text(path).summary())
    assert all(name in summary for name in train + held_out + left_out)


@pytest.mark.parametrize(
    "names",
    [
        ["a.txt", "the-test-of-time.txt"],
        ["a.txt", "gsm8k_test.jsonl"],
        ["a.txt", "dev-blog/b.txt"],
        ["a.py", "test/test_model.py"],
        ["a.md", "testing.md"],
    ],
)
def test_a_name_that_may_mean_held_out_is_refused_until_the_user_says_which(names):
    with pytest.raises(UserError, match=rf"{names[1]} may mean held-out.*data/val.*data/train"):
        load_text(folder(*names))
    assert documents("data", val_data=f"data/{names[1]}") == ([names[0]], [names[1]])
    assert len(load_text("data", val_fraction=1).val) > len("".join(names))
    Path("data").rename("train")
    assert documents("train") == (names, [])


@pytest.mark.parametrize(
    "names",
    [
        ["contest.txt", "the-night-train.txt", "valuable.txt"],
        ["test_model.py", "train.py", "unit-test/a.py", "val.py"],
        ["README.md", "training.md", "unit-testing.md"],
    ],
)
def test_names_that_only_sound_like_splits_are_trained_on(names):
    assert documents(folder(*names)) == (names, [])


def test_given_held_out_data_replaces_the_folders_own():
    path = folder("train.txt", "val.txt", "test.txt", "other.txt")
    assert documents(path, val_data="data/other.txt") == (["train.txt"], ["other.txt"])
    assert documents("data/train.txt", val_data=path) == (["train.txt"], ["val.txt"])


def test_a_separate_held_out_folder_is_read_whole():
    folder("train.txt", "later/a.txt", "later/val.txt")
    held_out = documents("data/train.txt", val_data="data/later")[1]
    assert held_out == ["later/a.txt", "later/val.txt"]


def test_held_out_files_alone_are_scored_and_trained_on_only_if_named():
    names = ["val-0.txt", "val-1.txt"]
    with pytest.raises(UserError, match="holds only held-out data"):
        load_text(folder(*names))
    scored = load_text("data", val_fraction=1)
    assert scored.tokenizer.decode(scored.val).split() == names
    assert documents("data/val-*") == (names, [])


def test_held_out_data_that_is_the_training_data_is_refused():
    folder(contents={"a.txt": "one text", "b.txt": "one text"})
    for data, val_data in [("data", "data"), ("data/a.txt",) * 2, ("data/a.txt", "data/b.txt")]:
        with pytest.raises(UserError, match="nothing is left to train on"):
            load_text(data, val_data=val_data)


def test_what_runs_write_is_not_data(monkeypatch):
    monkeypatch.setenv("NNX_FP8_CACHE", "data/cache")
    path = folder("a.txt", "out/config.yaml", "nohup.out", "slurm-12.out")
    folder("runs/earlier/checkpoints/.nnx-fp8", "runs/earlier/metrics.jsonl")
    for _ in range(2):  # The second time, the cache is there.
        assert documents(path, ignore=[Path("data/out").absolute()]) == (["a.txt"], [])
    assert documents(path, ignore=[".", "data/out"]) == (["a.txt"], [])
    with pytest.raises(UserError, match="a folder of its own"):
        load_text(path, ignore=[path])


def test_the_papers_of_a_data_set_are_not_its_text():
    assert documents(folder("README.md", "LICENSE", "dataset_info.json", "a.jsonl"))[0] == [
        "a.jsonl"
    ]


def test_a_file_that_is_there_packed_and_unpacked_is_read_once():
    assert documents(folder("a.txt", contents={"a.txt.gz": gzip.compress(b"a.txt")}))[0] == [
        "a.txt"
    ]


def test_a_folder_is_refused_if_any_of_its_text_cannot_be_read():
    pdf = b"%PDF-1.4\n" + b"\xe2" * 100
    path = folder(contents={"a.txt": "a" * 200, "a.pdf": pdf * 9})
    assert documents(path)[0] == ["a" * 200]
    assert "a.pdf (a PDF)" in load_text(path).summary()[-1]
    with pytest.raises(UserError, match=r"b\.pdf is a PDF.*move it out"):
        load_text(folder(contents={"b.pdf": pdf}))
    with pytest.raises(UserError, match=r"b\.parquet: it is damaged"):
        load_text(folder(contents={"b.pdf": pdf, "b.parquet": b"PAR1\x15"}))


def test_the_summary_says_what_each_file_gives():
    assert load_text(folder(contents={"a.txt": "a" * 90, "b.txt": "b" * 10})).summary() == [
        "92 tokens to train on and 10 held out, from a vocabulary of 3.",
        "  data/a.txt: 83 to train on, and 9 held out",
        "  data/b.txt: 9 to train on, and 1 held out",
    ]


def test_many_files_share_a_line_of_the_summary():
    path = folder(contents={f"{index:02}.txt": f"{index:010}" for index in range(30)})
    line = "  data/00.txt to data/29.txt (30 files): 328 to train on, and 30 held out"
    assert load_text(path).summary()[1] == line


def test_names_carry_no_escapes_to_the_terminal(capsys):
    path = folder("a\x1b[2J.txt", contents={"b\x1b]0;title\a.png": b"\x89PNG"})
    said = [*load_text(path).summary(), *capsys.readouterr().err.splitlines()]
    with pytest.raises(UserError) as error:
        load_text(folder(contents={"c\x9b2J.jsonl": "[\x1b[2J]"}))
    assert all(line.isprintable() for line in [*said, str(error.value)])
    assert r"a\x1b[2J.txt" in said[1]
