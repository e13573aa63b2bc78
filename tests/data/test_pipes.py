"""Nothing in a data folder can make a reader wait for ever, or pass for data unseen."""

import os

import numpy as np
import pytest
from PIL import Image

from nnx_fp8 import UserError
from nnx_fp8.data import load_chats, load_images, load_text


def text(folder):
    (folder / "a.txt").write_text("some text")
    return load_text


def chats(folder):
    (folder / "a.jsonl").write_text('{"prompt": "a", "completion": "b"}\n')
    return lambda path: load_chats(path, tokenizer="byte")


def tokens(folder):
    np.arange(50, dtype="<u2").tofile(folder / "train.bin")
    return load_text


def pictures(folder):
    for shade, name in enumerate(("cat", "dog")):
        (folder / name).mkdir()
        Image.new("L", (4, 4), shade).save(folder / name / "1.png")
    return load_images


@pytest.mark.parametrize("make", [os.mkfifo, lambda path: path.symlink_to(os.devnull)])
@pytest.mark.parametrize(
    ("fill", "name"),
    [
        *((text, name) for name in ("b.txt", "val.txt", "b.parquet", "b.bin", "b.idx")),
        (chats, "b.jsonl"),
        *((tokens, name) for name in ("val.bin", "train.idx", "meta.pkl")),
        *((pictures, name) for name in ("cat/2.png", "cat/notes", "2.png")),
        (pictures, "t10k-images-idx3-ubyte"),
    ],
)
def test_a_pipe_or_a_device_is_refused_by_name(tmp_path, fill, name, make):
    load = fill(tmp_path)
    make(tmp_path / name)
    with pytest.raises(UserError, match=f"{name} is a pipe or a device"):
        load(tmp_path)


def test_a_run_that_was_copied_without_its_hidden_files_is_no_data(tmp_path):
    text(tmp_path)
    (checkpoint := tmp_path / "run/checkpoints/step-00000001").mkdir(parents=True)
    (checkpoint / "metadata.json").write_text("{}")
    (tmp_path / "run/log.txt").write_text("step 1")
    assert len(load_text(tmp_path, val_fraction=0).train) == len("some text")
