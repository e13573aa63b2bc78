import gzip
import io
import json
import tarfile
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from nnx_fp8 import UserError
from nnx_fp8.data import cache, image_batches, load_images
from nnx_fp8.data.images import parquet

NAMES = ["cat", "dog", "fox"]
PLAIN = {"mean": (0.0,), "std": (1 / 255,)}


def picture(number, side=12):
    pixels = np.random.default_rng(number).integers(256, size=(side, side + 4, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def samples(numbers, side=12):
    return [(f"{n:03}", picture(n, side), n % 3) for n in numbers]


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def as_tar(path, rows):
    members = [(f"{key}.png", content) for key, content, _ in rows]
    members += [(f"{key}.cls", b"%d" % label) for key, _, label in rows]
    write_tar(path.with_suffix(".tar"), sorted(members))
    (path.parent / "classes.txt").write_text("\n".join(NAMES) + "\n")


def as_parquet(path, rows, names=NAMES, columns=("label",), **options):
    images = [{"bytes": content, "path": f"{key}.png"} for key, content, _ in rows]
    table = pa.table({"image": images} | {name: [row[2] for row in rows] for name in columns})
    features = {name: {"names": names, "_type": "ClassLabel"} for name in columns}
    said = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    path = path.with_suffix(".parquet")
    pq.write_table(table.replace_schema_metadata(said), path, **{"row_group_size": 4, **options})
    return path


def as_plain_parquet(path, rows):
    as_parquet(path, rows, compression="none")


EACH_KIND = pytest.mark.parametrize("write", [as_tar, as_parquet, as_plain_parquet])


@EACH_KIND
def test_shards_give_the_batches_that_folders_give(tmp_path, write):
    rows = samples(range(30))
    rows[9] = ("009", rows[6][1], 0)  # Parquet stores a copy once.
    rows[5] = ("005", rows[4][1], 2)
    for key, content, label in rows:
        (folder := tmp_path / "folders" / NAMES[label]).mkdir(parents=True, exist_ok=True)
        (folder / f"{key}.png").write_bytes(content)
    write(tmp_path / "shards/part-0", rows[:17])
    write(tmp_path / "shards/part-1", rows[17:])
    folders = load_images(tmp_path / "folders")
    for path in ("shards", "shards/part-*"):
        shards = load_images(tmp_path / path)
        assert (shards.class_names, shards.fingerprint) == (
            folders.class_names,
            folders.fingerprint,
        )
        for augment in ("none", "imagenet"):
            ours, theirs = (
                image_batches(x.train, batch_size=32, seed=1, augment=augment, **PLAIN)[2]
                for x in (shards, folders)
            )
            np.testing.assert_equal(ours, theirs)


def test_uncompressed_parquet_is_read_in_place(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "rows", None)
    monkeypatch.setattr(parquet, "MAX_GROUP_BYTES", 100)
    assert len(load_images(as_parquet(tmp_path / "a", samples(range(9)), compression="none")).train)
    with pytest.raises(UserError, match=r"b\.parquet has a compressed row group.*row_group_size"):
        load_images(as_parquet(tmp_path / "b", samples(range(9))))


@pytest.mark.parametrize("write", [as_tar, as_parquet])
@pytest.mark.parametrize(
    "names",
    [
        ("data/train-00000-of-00001", "data/validation-00000-of-00001", "data/test-00000-of-00001"),
        ("train/0000", "val/0000", "test/0000"),
        ("pets-train-000", "pets-val-000", "pets-test-000"),
    ],
)
def test_no_copy_of_a_held_out_split_is_trained_on(tmp_path, write, names):
    for name, numbers in zip(names, (range(12), range(10, 14), [0, 20]), strict=True):
        write(tmp_path / name, samples(numbers))
    data = load_images(tmp_path)
    assert (len(data.train), len(data.val)) == (9, 4)
    assert "copies of held-out images: 3" in "".join(data.summary())


def test_an_unlabelled_test_split_is_left_out(tmp_path):
    as_parquet(tmp_path / "train", samples(range(30)))
    as_parquet(tmp_path / "test", [(key, x, -1) for key, x, _ in samples(range(30, 33))])
    data = load_images(tmp_path)
    assert (len(data.train), len(data.val)) == (27, 3) and "without labels" in data.summary()[2]


@pytest.mark.parametrize(
    ("names", "said"),
    [
        (["train-0", "extra-0"], "no split that is known"),
        (["small/train-0", "large/train-0"], "several training sets"),
        (["cats-0", "blood-test-0"], "may mean held-out"),
        (["test-0"], "no other to train on"),
    ],
)
def test_doubtful_splits_are_refused(tmp_path, names, said):
    for name in names:
        as_tar(tmp_path / "pets" / name, samples(range(6)))
    with pytest.raises(UserError, match=said):
        load_images(tmp_path / "pets")


def test_val_data_among_the_shards_is_not_trained_on(tmp_path):
    as_tar(tmp_path / "a", samples(range(6)))
    as_tar(tmp_path / "b", samples(range(6, 9)))
    data = load_images(tmp_path, val_data=tmp_path / "b.tar")
    assert (len(data.train), len(data.val)) == (6, 3)


def test_an_archive_beside_class_folders_is_no_data(tmp_path):
    for key, content, label in samples(range(6)):
        (tmp_path / NAMES[label]).mkdir(exist_ok=True)
        (tmp_path / NAMES[label] / f"{key}.png").write_bytes(content)
    as_tar(tmp_path / "backup", samples(range(20)))
    assert len(load_images(tmp_path, val_fraction=0).train) == 6


def test_classes_are_matched_by_name_and_never_by_a_wrong_number(tmp_path):
    train = as_parquet(tmp_path / "a", samples(range(6)))
    reordered = as_parquet(tmp_path / "b", samples([6]), ["fox", "dog", "cat"])
    assert load_images(train, val_data=reordered).val.labels.tolist() == [2]
    others = as_parquet(tmp_path / "c", samples([6, 7, 8]), ["dog", "fox", "hen"])
    for how in ({"data": train, "val_data": others}, {"data": others, "class_names": NAMES}):
        with pytest.raises(UserError, match="'hen' is not among"):
            load_images(**how)
    unnamed = load_images(others, class_names=["LABEL_0", "LABEL_1", "LABEL_2"], val_fraction=1)
    assert unnamed.val.labels.tolist() == [0, 1, 2]
    with pytest.raises(UserError, match="name other classes"):
        load_images(tmp_path)


def test_one_of_several_columns_of_classes_has_to_be_chosen(tmp_path):
    path = as_parquet(tmp_path / "a", samples(range(6)), columns=("fine", "coarse"))
    with pytest.raises(UserError, match=r"fine, coarse.*`label_field`"):
        load_images(path)
    assert load_images(path, label_field="fine").class_names == tuple(NAMES)
    with pytest.raises(UserError, match="no label named 'kind'"):
        load_images(path, label_field="kind")


@pytest.mark.parametrize(
    ("suffix", "contents", "names"),
    [
        ("cls", [b"\xef\xbb\xbf1\r\n", b" 0.0"], ("0", "1")),
        ("cls", [b"dog\n", "cafe\u0301".encode()], ("café", "dog")),
        ("json", [b'{"label": 1, "width": 3}', b'{"label": "0"}'], ("0", "1")),
        ("output.cls", [b"1", b"0"], ("0", "1")),
    ],
)
def test_labels_as_people_write_them(tmp_path, suffix, contents, names):
    members = [("./a/._0.png", b"clutter"), ("a/0.png", picture(0)), ("a/1.PNG", picture(1))]
    members += [(f"a/{n}.{suffix}", content) for n, content in enumerate(contents)]
    data = load_images(write_tar(tmp_path / "x.tar", members), val_fraction=0, image_size=12)
    assert (data.class_names, data.train.labels.tolist()) == (names, [0, 1])
    middle = np.asarray(Image.open(io.BytesIO(picture(1))))[:, 2:14]
    np.testing.assert_array_equal(data.train.read(np.arange(1))[0], middle)


@pytest.mark.parametrize(
    ("members", "said"),
    [
        ([("b.png", picture(1)[:-30]), ("b.cls", b"1")], r"b\.png in .*x\.tar is a broken image"),
        ([("b.png", picture(1))], r"b\.png in .*x\.tar has no label"),
        ([("b.cls", b"1")], r"b\.cls in .*x\.tar is the label of no picture"),
        ([("b.png", picture(1)), ("b.cls", b"1 2")], "has the label '1 2'"),
        ([("b.png", picture(1)), ("b.cls", b"n/a")], "such as 0, but also 'n/a'"),
        ([("b.png", picture(1)), ("b.cls", b"0.5")], "has the label 0.5"),
        ([("b.png", picture(1)), ("b.cls", "1".encode("utf-16"))], "not UTF-8"),
        ([("b.png", picture(1)), ("b.json", b"{")], r"b\.json in .* is not JSON"),
        ([("a.mask.png", picture(1))], "shares the label"),
        ([("a.png", picture(1))], r"holds a\.png twice"),
    ],
)
def test_a_bad_sample_is_named_with_its_shard(tmp_path, members, said):
    path = write_tar(tmp_path / "x.tar", [("a.png", picture(0)), ("a.cls", b"0"), *members])
    with pytest.raises(UserError, match=said):
        load_images(path)


@pytest.mark.parametrize(
    ("row", "said"),
    [
        (("bad", b"no picture", 1), r"Row 7 \(bad.png\) of .*x\.parquet is a broken image"),
        (("bad", None, 1), "Row 7 .* holds no picture"),
        (("bad", picture(9), None), "Row 7 .* has no label"),
        (("bad", picture(9), 3), "only 3 classes are named"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, said):
    with pytest.raises(UserError, match=said):
        load_images(as_parquet(tmp_path / "x", [*samples(range(6)), row]))


@pytest.mark.parametrize(
    ("name", "change", "said"),
    [
        ("x.tar", lambda x: x[:5120], "damaged"),  # Between two samples.
        ("x.tar", lambda x: x[:4000], "damaged"),
        ("x.tar", lambda x: x[:5120] + b"?" + x[5121:], "damaged"),
        ("x.tar", lambda x: x + x, "no single tar"),
        ("x.tar", gzip.compress, "compressed with gzip"),
        ("x.parquet", lambda x: x[:-20], "damaged"),
    ],
)
def test_a_damaged_shard_is_refused(tmp_path, name, change, said):
    (as_tar if "tar" in name else as_parquet)(path := tmp_path / name, samples(range(6)))
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UserError, match=f"{name}.*{said}"):
        load_images(path)


@pytest.mark.parametrize("write", [as_tar, as_parquet])
def test_pictures_are_kept_neither_in_memory_nor_in_the_cache(tmp_path, monkeypatch, write):
    monkeypatch.setenv("NNX_FP8_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("nnx_fp8.data.images.loading._STATISTICS_SAMPLE", 2)
    for shard in range(10):
        write(tmp_path / f"data/{shard}", samples(range(6 * shard, 6 * shard + 6), side=100))
    size = sum(path.stat().st_size for path in (tmp_path / "data").iterdir())
    load_images(tmp_path / "data/0.*")  # For the imports.
    tracemalloc.start()
    data = load_images(tmp_path / "data")
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(data.train) == 54 and held < size / 10
    assert sum(x.stat().st_size for x in cache.cache_dir().rglob("*") if x.is_file()) < size / 100
