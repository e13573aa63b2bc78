"""Nothing that is held out, nor a copy of it, reaches a training batch, and all the rest does."""

import random
import string

import numpy as np
import pytest
from chat_models import write_rows
from PIL import Image

from nnx_fp8 import UserError
from nnx_fp8.data import copies, holding_out, load_images, load_text, spliced, text_batches
from nnx_fp8.data.chat.task import open_language_task
from nnx_fp8.data.images.task import ImageTask
from nnx_fp8.data.options import ImageOptions, TextOptions

TRAIN_NAMES = ["corpus", "train", "train-00000-of-00001-0a1b2c3d4e5f6a7b", "more/notes", "train/a"]
HELD_OUT_NAMES = [
    *("test", "dev", "holdout", "Held-Out", "val_set", "eval2", "wiki.valid", "more/test"),
    *("test-00000-of-00001-f7dfac4afe5b93f4", "val/a", "test/train", "train/dev", "my_test"),
]


def noise(length, seed):
    return "".join(random.Random(seed).choices(string.ascii_lowercase, k=length))


def windows(text, length):
    return {text[i : i + length] for i in range(len(text) - length + 1)}


def texts(path, **options):
    data = load_text(path, **options)
    return data.tokenizer.decode(data.train), data.tokenizer.decode(data.val)


def save(path, rows, as_chats):
    """One document as a text file, and otherwise JSON Lines."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if as_chats:
        write_rows(
            path.with_name(f"{path.name}.jsonl"), [{"prompt": "?", "completion": r} for r in rows]
        )
    elif len(rows) == 1:
        path.with_name(f"{path.name}.txt").write_text(rows[0])
    else:
        write_rows(path.with_name(f"{path.name}.jsonl"), [{"text": row} for row in rows])


@pytest.mark.parametrize("as_chats", [False, True], ids=["text", "chats"])
def test_no_held_out_document_reaches_a_batch_in_random_layouts(tmp_path, as_chats):
    refused = 0
    for seed in range(40):
        draw, root = random.Random(seed), tmp_path / str(seed)

        def documents(letters, draw=draw):
            lengths = draw.choices([12, 60, 127, 128, 400], k=draw.choice([1, 3]))
            return ["".join(draw.choices(letters, k=length)) for length in lengths]

        secret, wanted = [], []
        for name in draw.sample(HELD_OUT_NAMES, draw.randint(1, 3)):
            save(root / name, rows := documents(string.ascii_uppercase), as_chats)
            secret += rows
        for name in draw.sample(TRAIN_NAMES, draw.randint(1, 3)):
            wanted += (rows := documents(string.ascii_lowercase))
            rows += draw.choices(secret, k=draw.randint(0, 2))
            save(root / name, draw.sample(rows, len(rows)), as_chats)
        save(root / "z", [draw.choice(secret)], as_chats)

        options = TextOptions(data=root, tokenizer=draw.choice(["byte", "char"][: 2 - as_chats]))
        try:
            task = open_language_task(options, context=512 if as_chats else 4)
        except UserError as error:
            assert "my_test" in str(error) and "may mean held-out" in str(error)
            refused += 1
            continue
        rows = task.batches(40 if as_chats else 4000, seed=seed)[0]["targets"]
        seen = [task.tokenizer.decode(row) for row in rows]
        assert not set("".join(seen)) & set(string.ascii_uppercase), seed
        if not as_chats:
            seen = texts(root, tokenizer=options.tokenizer)[0].split("\n\n")
            assert sorted(filter(None, seen)) == sorted(wanted), seed
        assert all(document in " ".join(seen) for document in wanted), seed
    assert refused < 8


def picture(number):
    return np.random.default_rng(number).integers(0, 256, (4, 4, 3), np.uint8)


def test_no_held_out_picture_reaches_a_batch_in_random_layouts(tmp_path):
    for seed in range(25):
        draw, root = random.Random(seed), tmp_path / str(seed)
        train = draw.choice([".", "train", "training_set", "seg_train"])
        held_out = draw.sample(
            ["val", "test", "dev", "holdout", "Eval", "test_set"], draw.randint(1, 3)
        )
        held_out += ["seg_test"] * (train == "seg_train")
        places = {}
        for split, name in enumerate(held_out, 1):
            for i, label in enumerate(
                ["cat", "dog"] if split == 1 or draw.random() < 0.6 else ["."]
            ):
                places[f"{name}/{label}/{i}.png"] = 10 * split + i
        for i, number in enumerate([0, 1, 2, 3, *draw.choices(list(places.values()), k=3)]):
            places[f"{train}/{['cat', 'dog'][i % 2]}/{i}.{draw.choice(['png', 'bmp'])}"] = number
        for place, number in places.items():
            (root / place).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture(number)).save(root / place)

        task = ImageTask(ImageOptions(data=root), image_size=4)
        seen = {image.tobytes() for image in next(iter(task.batches(8, seed=seed)))["images"]}
        assert task.class_names == ("cat", "dog"), seed
        assert seen == {picture(number).tobytes() for number in range(4)}, seed


@pytest.mark.parametrize("repeated", [40, 10], ids=["all", "some"])
def test_copies_of_a_picture_or_a_chat_stay_on_one_side(tmp_path, repeated):
    numbers = np.array([*range(40), *range(40 - repeated, 40)])
    np.savez(tmp_path / "a.npz", x=[picture(n) for n in numbers], y=numbers % 2)
    images = load_images(tmp_path / "a.npz")
    pictures = [
        [image.tobytes() for image in split.read(np.arange(len(split)))]
        for split in (images.train, images.val)
    ]
    save(tmp_path / "a", [f"{n}." for n in numbers], as_chats=True)
    task = open_language_task(TextOptions(data=tmp_path / "a.jsonl", tokenizer="byte"), context=8)
    chats = [
        [split.example(i)[0].tobytes() for i in range(len(split))]
        for split in (task._sets[0].train, task._sets[0].val)
    ]
    for train, val in (pictures, chats):
        assert not {*train} & {*val} and len({*train, *val}) == 40
        assert (len(train), len(val)) == ((72, 4) if repeated == 40 else (47, 3))


def test_held_out_pictures_and_chats_that_are_the_training_data_are_refused(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=[picture(n) for n in range(4)], y=[0, 1, 0, 1])
    with pytest.raises(UserError, match="nothing is left to train on"):
        load_images(path, val_data=path)
    np.savez(tmp_path / "b.npz", x=[picture(1), picture(3)], y=[1, 1])
    with pytest.raises(UserError, match="the class '1' is also held out"):
        load_images(path, val_data=tmp_path / "b.npz")
    for name in "ab":
        save(tmp_path / name, ["x", "y"], as_chats=True)
    options = TextOptions(tmp_path / "a.jsonl", tmp_path / "b.jsonl", tokenizer="byte")
    with pytest.raises(UserError, match="nothing is left to train on"):
        open_language_task(options, context=8)


def test_no_class_and_no_file_of_chats_is_held_out_whole(tmp_path):
    np.savez(tmp_path / "a.npz", x=[picture(n) for n in range(20)], y=[0] * 4 + [1] + [2] * 15)
    assert set(load_images(tmp_path / "a.npz").train.labels) == {0, 1, 2}
    save(tmp_path / "chats/a", [f"a{n}" for n in range(90)], as_chats=True)
    save(tmp_path / "chats/z", [f"z{n}" for n in range(10)], as_chats=True)
    task = open_language_task(TextOptions(data=tmp_path / "chats", tokenizer="byte"), context=8)
    held = task.tokenizer.decode(task.held_out(10)[0]["targets"])
    assert (held.count("a"), held.count("z")) == (9, 1)


def test_each_file_gives_a_tenth_and_a_file_of_rows_gives_whole_ones(tmp_path):
    big, mine, rows = noise(90_000, 0), noise(9_000, 1).upper(), [f"{n:018}" for n in range(100)]
    for name, documents in {"big": [big], "rows": rows, "z_mine": [mine]}.items():
        save(tmp_path / name, documents, as_chats=False)
    train, val = texts(tmp_path)
    assert [sum(map(kind, val)) for kind in (str.islower, str.isdigit, str.isupper)] == [
        9000,
        180,
        900,
    ]
    assert sorted(train + val) == sorted("\n\n".join([big, *rows, mine]))
    assert sum(row in train for row in rows) == 90
    assert train.endswith(mine[-100:]) and big[-100:] + "\n\n" in train


def test_the_default_text_is_trained_on_as_ever_and_scored_where_it_is_new():
    train, val = texts(None)
    earlier = texts(None, version=2)
    assert train == earlier[0] and len(val) > 0.5 * len(earlier[1])
    seen = windows(train, 64)
    assert seen & windows(earlier[1], 64) and not seen & windows(val, 64)


@pytest.mark.parametrize(("period", "times"), [(3000, 2), (3000, 10), (44, 50)])
def test_a_text_that_repeats_itself_throughout_shares_no_passage_either(tmp_path, period, times):
    (tmp_path / "a.txt").write_text(noise(period, 0) * times)
    train, val = texts(tmp_path / "a.txt")
    assert len(train) >= 0.45 * period * times and len(val) >= min(period // 5, 24)
    assert not windows(train, 64) & windows(val, 64)


@pytest.mark.parametrize("large", [False, True], ids=["small", "cached-and-not-copied"])
def test_a_chapter_that_was_copied_out_is_cut_from_the_book(tmp_path, monkeypatch, large):
    monkeypatch.setattr(copies, "_CHUNK", 100)
    monkeypatch.setattr(copies, "_powers", copies._powers.__wrapped__)
    if large:
        monkeypatch.setattr(holding_out, "_QUICK", 0)
        monkeypatch.setattr(spliced, "_SMALL", 0)
    before, chapter, after = noise(1003, 0), noise(500, 1).upper(), noise(700, 2)
    (tmp_path / "book.txt").write_text(before + chapter + after)
    (tmp_path / "val.txt").write_text(f"Title{chapter}")
    for _ in ("cold", "cached"):
        assert texts(tmp_path) == (before + after, f"Title{chapter}")
    ids = load_text(tmp_path).train
    assert isinstance(ids, spliced.Spliced) == large
    batch, whole = (text_batches(x, context=9, batch_size=200, seed=0)[0] for x in (ids, ids[:]))
    np.testing.assert_array_equal(batch["inputs"], whole["inputs"])


@pytest.mark.parametrize("mask_documents", [False, True])
def test_no_corpus_of_a_mix_trains_on_what_another_holds_out(tmp_path, mask_documents):
    secret = noise(300, 0).upper()
    save(tmp_path / "a", [noise(2700, 1) + secret], as_chats=False)
    save(tmp_path / "b", [noise(500, 2), secret, noise(900, 3)], as_chats=False)
    mix = [f"{tmp_path / 'a.txt'}=1", f"{tmp_path / 'b.jsonl'}=1"]
    options = TextOptions(mix=mix, mask_documents=mask_documents)
    for version, leaks in [(2, True), (3, False)]:
        task = open_language_task(options, context=8, version=version)
        seen = task.tokenizer.decode(task.batches(1000, seed=0)[0]["targets"])
        assert any(map(str.isupper, seen)) == leaks


def test_a_jpeg_that_was_saved_again_without_loss_is_a_copy(tmp_path):
    for number, place in enumerate(["train/a/1.png", "train/b/1.png", "val/a/1.jpg"]):
        (tmp_path / place).parent.mkdir(parents=True)
        Image.fromarray(picture(number)).resize((256, 256)).save(tmp_path / place)
    with Image.open(tmp_path / "val/a/1.jpg") as image:
        image.save(tmp_path / "train/a/2.png")
    assert len(load_images(tmp_path, image_size=4).train) == 2


def test_a_test_split_of_another_form_hides_no_copy_of_the_validation_split(tmp_path):
    save(tmp_path / "data/train", ["kept", "SECRET", "also"], as_chats=False)
    for name, row in [("data/dev", "SECRET"), ("given", "other")]:
        save(tmp_path / name, [row], as_chats=False)
    write_rows(tmp_path / "data/test.jsonl", [{"question": "?"}])
    assert texts(tmp_path / "data", val_data=tmp_path / "given.txt") == ("kept\n\nalso", "other")


def test_token_files_lose_their_copies_too(tmp_path):
    ids = np.random.default_rng(0).integers(0, 5000, 2000, np.uint16)
    ids.tofile(tmp_path / "train.bin")
    ids[700:900].tofile(tmp_path / "val.bin")
    np.testing.assert_array_equal(load_text(tmp_path).train, np.delete(ids, np.s_[700:900]))


def test_a_spliced_array_reads_as_the_copy_would():
    spans = np.array([[2, 5], [9, 10], [14, 20]])
    view, copy = spliced.Spliced(np.arange(30), spans), np.r_[2:5, 9, 14:20]
    keys = [3, -1, np.array([[0, 9], [4, 3]]), *(slice(a, b) for a in range(11) for b in range(12))]
    for key in [*keys, slice(None, None, -2)]:
        np.testing.assert_array_equal(view[key], copy[key])
    np.testing.assert_array_equal(view, copy)
