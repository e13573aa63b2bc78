import gzip
import io
import os
import shutil
import struct
import zlib

import jax
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from nnx_fp8 import UserError
from nnx_fp8.data import image_batches, image_eval_batches, load_images
from nnx_fp8.data.images import labelled, pixels
from nnx_fp8.data.images.task import ImageTask
from nnx_fp8.data.options import ImageOptions

IMAGES = np.random.default_rng(0).integers(0, 256, (20, 8, 8, 3), np.uint8)
LABELS = np.arange(20) % 2
# Flat areas, which survive JPEG, in a pattern that no rotation or mirror preserves.
PICTURE = np.kron([[0, 80], [160, 240]], np.ones((16, 16))).astype(np.uint8)
PLAIN = {"mean": (0.0,), "std": (1 / 255,)}  # Normalization that changes nothing.


def everything(source):
    return source.read(np.arange(len(source)))


def save_npz(folder, **arrays):
    np.savez(folder / "set.npz", **arrays)
    return folder / "set.npz"


def save_classes(root, names=("cat", "dog"), images=IMAGES):
    for index, image in enumerate(images):
        folder = root / names[index % len(names)]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{index:02}.png")
    return root


def save_idx(path, array):
    content = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
    content += array.astype(np.uint8).tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def test_the_default_is_digits_with_a_tenth_of_each_class_held_out():
    data = load_images()
    assert (len(data.train), len(data.val), data.image_size, data.channels) == (1617, 180, 8, 1)
    assert set(np.bincount(data.val.labels)) <= {17, 18, 19}
    assert everything(data.train).max() == 255


@pytest.mark.skipif(not labelled.DEBIAN_FASHION_MNIST.exists(), reason="needs Debian's package")
def test_fashion_mnist_comes_from_debian():
    data = load_images("fashion-mnist")
    assert (len(data.train), len(data.val), data.class_names[9]) == (60_000, 10_000, "Ankle boot")
    assert np.bincount(data.val.labels).tolist() == [1000] * 10


def test_class_folders_are_read_among_clutter(tmp_path):
    root = save_classes(tmp_path / "mes photos", ("cafe\u0301", "train"))
    (root / "train" / "01.png").rename(root / "train" / "01.PNG")
    for name in [".DS_Store", "train/Thumbs.db", "train/._01.png", "train/notes.txt"]:
        (root / name).write_text("clutter")
    data = load_images(root, val_fraction=0)
    assert data.class_names == ("café", "train")
    assert data.train.labels.tolist() == [0] * 10 + [1] * 10
    np.testing.assert_array_equal(everything(data.train), [*IMAGES[::2], *IMAGES[1::2]])
    np.testing.assert_allclose(data.mean, IMAGES.mean((0, 1, 2)) / 255, atol=1e-4)
    np.testing.assert_allclose(data.std, IMAGES.std((0, 1, 2)) / 255, atol=1e-4)
    assert "notes.txt (no image of a class)" in data.summary()[2]


def test_files_are_decoded_only_when_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr("nnx_fp8.data.images.loading._STATISTICS_SAMPLE", 2)
    decoded, decode = [], pixels.decode
    monkeypatch.setattr(pixels, "decode", lambda *a: decoded.append(a) or decode(*a))
    data = load_images(save_classes(tmp_path))
    assert len(decoded) == 2
    image_batches(data.train, batch_size=3, seed=0, **PLAIN)[1_000_000]
    assert len(decoded) == 5


def test_held_out_classes_are_matched_by_name(tmp_path):
    save_classes(tmp_path / "train")
    save_classes(tmp_path / "val", ["dog"], ~IMAGES)
    data = load_images(tmp_path)
    assert (data.class_names, set(data.val.labels)) == (("cat", "dog"), {1})
    assert set(load_images(tmp_path, class_names=["dog", "cat"]).val.labels) == {0}
    with pytest.raises(UserError, match=r"'fox' is not among.*`val_data`"):
        load_images(tmp_path / "train", val_data=save_classes(tmp_path / "other", ["fox"]))


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("training_set", "test_set"),
        ("training_set/training_set", "test_set/test_set"),
        ("seg_train", "seg_test"),
        ("TrainSet", "Validation"),
        ("train2017", "val2017"),
        (".", "val"),
        (".", "holdout"),
        ("train", "dev"),
        ("train", "train/val"),
        ("train_images", "test_pictures"),
    ],
)
def test_splits_are_not_taken_for_classes(tmp_path, train, val):
    save_classes(tmp_path / train)
    save_classes(tmp_path / val, ["dog"], ~IMAGES)
    data = load_images(tmp_path)
    assert (data.class_names, len(data.train)) == (("cat", "dog"), 20)
    assert data.val.labels.tolist() == [1] * 20


@pytest.mark.parametrize(
    "folders",
    [
        ["train", "test"],
        ["cat/train", "cat/test", "dog/train", "dog/test"],
        ["val/cat", "val/dog", "test/cat"],
        ["cat", "dog", "test"],
        ["cat", "dog/holdout"],
        ["train/cat", "train/dog", "more/cat"],
        ["train/cat/test", "train/dog"],
    ],
)
def test_splits_that_cannot_be_sorted_out_are_refused(tmp_path, folders):
    with pytest.raises(UserError, match=r"splits.*`data` and `val_data`"):
        load_images(save_classes(tmp_path, folders))


@pytest.mark.parametrize(
    "folders",
    [
        ["invalid/a", "valid/a"],
        ["car/red", "freight_train/red"],
        ["control", "test"],
        ["cat", "dog", "test_tube"],
    ],
)
def test_classes_that_only_sound_like_splits_stay_classes(tmp_path, folders):
    data = load_images(save_classes(tmp_path, folders))
    assert data.class_names == tuple(folder.split("/")[0] for folder in folders)


def test_runs_and_held_out_images_inside_the_data_are_no_classes(tmp_path):
    before = load_images(save_classes(tmp_path)).fingerprint
    (tmp_path / "runs").mkdir()
    assert load_images(tmp_path, ignore=[tmp_path / "runs/vit"]).fingerprint == before
    save_classes(tmp_path / "runs/vit", ["plots"])
    assert load_images(tmp_path, ignore=[tmp_path / "runs/vit"]).fingerprint == before
    shutil.rmtree(tmp_path / "runs")
    data = load_images(tmp_path, val_data=save_classes(tmp_path / "later", images=~IMAGES))
    assert (data.class_names, len(data.train), len(data.val)) == (("cat", "dog"), 20, 20)


def test_the_summary_names_sources_and_classes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, split in enumerate(("train", "val", "test")):
        save_classes(tmp_path / "pets" / split, ["cat", "d\x1b[2Jog"], IMAGES ^ number)
    assert load_images("pets").summary() == [
        "20 images to train on and 20 held out, in 2 classes.",
        "  pets/train: 20 to train on",
        "  pets/val: 20 held out",
        "  Left out of the data: pets/test (a held-out split).",
        "  Classes, with their training images: cat (10), d\\x1b[2Jog (10)",
    ]


def test_an_npz_keeps_the_fingerprint_that_runs_have_stored(tmp_path):
    data = load_images(save_npz(tmp_path, x=IMAGES / 255, y=LABELS, extra=[1]))
    assert data.fingerprint.startswith("fb1aea2db4adf15a")
    assert "arrays extra" in data.summary()[2]


def test_class_names_saved_as_bytes_are_decoded(tmp_path):
    path = save_npz(tmp_path, x=IMAGES, y=LABELS, class_names=[b"cat", b"dog"])
    assert load_images(path).class_names == ("cat", "dog")


def test_the_fingerprint_follows_the_content_and_not_the_path(tmp_path):
    before = load_images(save_classes(tmp_path / "a")).fingerprint
    moved = shutil.move(tmp_path / "a", tmp_path / "b")
    assert load_images(moved).fingerprint == before
    assert load_images(moved, image_size=4).fingerprint != before
    Image.fromarray(IMAGES[1]).save(moved / "cat" / "00.png")
    assert load_images(moved).fingerprint != before


def rotated_exif():
    exif = Image.Exif()
    exif[0x0112] = 6  # To be shown turned a quarter clockwise.
    return exif


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("name", "image", "options"),
    [
        ("grey.png", Image.fromarray(PICTURE), {}),
        ("rgba.png", Image.fromarray(PICTURE).convert("RGBA"), {}),
        ("palette.gif", Image.fromarray(PICTURE).convert("RGB").quantize(4), {}),
        ("cmyk.JPG", Image.fromarray(PICTURE).convert("CMYK"), {"quality": 100}),
        ("16-bit.png", Image.fromarray(PICTURE.astype(np.uint16) * 257), {}),
        ("16-bit.pgm", Image.fromarray(PICTURE.astype(np.uint16) * 257), {}),
        ("big-endian.tif", Image.fromarray((PICTURE * np.uint16(257)).astype(">u2")), {}),
        ("float.tiff", Image.fromarray(PICTURE / np.float32(255)), {}),
        ("exif.jpeg", Image.fromarray(np.rot90(PICTURE)), {"exif": rotated_exif(), "quality": 100}),
        ("exif.tif", Image.fromarray(np.rot90(PICTURE)), {"exif": rotated_exif()}),
        ("wide.bmp", Image.fromarray(np.pad(PICTURE, ((0, 0), (9, 9)), constant_values=255)), {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_kind_of_image_gives_the_same_picture(tmp_path, name, image, options, channels):
    image.save(tmp_path / name, **options)
    assert pixels.inspect(tmp_path / name).short_side == 32
    expected = PICTURE[..., None].repeat(channels, -1).astype(int)
    np.testing.assert_allclose(pixels.decode(tmp_path / name, 32, channels), expected, atol=1)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_as_pillow_turns_it(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(PICTURE).save(path := tmp_path / "a.png", exif=exif)
    with Image.open(path) as image:
        expected = ImageOps.exif_transpose(image)
    np.testing.assert_array_equal(pixels.decode(path, 32, 1)[..., 0], expected)


# An orientation of 6, and then a resolution that is text where a number belongs.
MISTYPED_EXIF = struct.pack(
    ">2sHIH HHIHH HHI4s I", b"MM", 42, 8, 2, 0x0112, 3, 1, 6, 0, 0x011B, 2, 4, b"abc", 0
)


@pytest.mark.parametrize(
    ("exif", "turns"), [(MISTYPED_EXIF, 1), (b"not a TIFF header", 0)], ids=["mistyped", "garbage"]
)
def test_a_good_jpeg_with_bad_exif_is_read(tmp_path, exif, turns):
    path = tmp_path / "a.jpg"
    Image.fromarray(np.rot90(PICTURE, turns)).save(path, exif=b"Exif\0\0" + exif, quality=100)
    assert pixels.inspect(path).short_side == 32
    np.testing.assert_allclose(pixels.decode(path, 32, 1)[..., 0], PICTURE.astype(int), atol=1)


def test_a_float_file_just_over_one_is_white_or_refused(tmp_path):
    Image.new("F", (4, 4), 1.000001).save(tmp_path / "a.tif")
    assert (pixels.decode(tmp_path / "a.tif", 4, 1) == 255).all()
    Image.new("F", (4, 4), 1.2).save(tmp_path / "a.tif")
    with pytest.raises(UserError, match=r"a\.tif.*clipped"):
        pixels.inspect(tmp_path / "a.tif")


def test_16_bit_files_that_would_all_be_black_are_refused(tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / name).mkdir()
        Image.fromarray(PICTURE.astype(np.uint16)).save(tmp_path / name / "a.png")
    with pytest.raises(UserError, match="almost black"):
        load_images(tmp_path)


def test_transparency_shows_white(tmp_path):
    Image.new("RGBA", (4, 4), (9, 9, 9, 0)).save(tmp_path / "alpha.png")
    Image.new("P", (4, 4), 0).save(tmp_path / "palette.png", transparency=0)
    assert all((pixels.decode(path, 4, 3) == 255).all() for path in tmp_path.iterdir())


def test_mixed_sizes_become_one(tmp_path):
    Image.fromarray(PICTURE.repeat(20, 0).repeat(20, 1)).save(save_classes(tmp_path) / "dog/z.jpg")
    images = everything(load_images(tmp_path, val_fraction=0).train)
    assert images.shape == (21, 8, 8, 3)
    np.testing.assert_allclose(images[-1, ::7, ::7, 0], [[0, 80], [160, 240]], atol=2)


def encoded(format):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8)
    Image.fromarray(noise).save(buffer := io.BytesIO(), format)
    return buffer.getvalue()


def png_that_claims(side):
    content = encoded("PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "broken"),
        (b"<html>Not found</html>", "broken"),
        (encoded("JPEG")[:-500], "broken"),
        (encoded("PNG")[:-500], "broken"),
        (encoded("BMP")[:-500], "broken"),
        (encoded("GIF")[:-500], "broken"),
        (encoded("EPS"), "unknown format"),
        *[(png_that_claims(side), "limit of 80,000,000") for side in (9000, 10_000, 100_000)],
    ],
    ids=[
        "empty",
        "html",
        "cut-jpeg",
        "cut-png",
        "cut-bmp",
        "cut-gif",
        "postscript",
        "large",
        "larger",
        "huge",
    ],
)
def test_a_broken_image_is_named_before_training(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(pixels, "decode", lambda *_: pytest.fail("found too late"))
    (save_classes(tmp_path) / "dog" / "bad.jpg").write_bytes(content)
    with pytest.raises(UserError, match=rf"bad\.jpg.*{message}"):
        load_images(tmp_path)


def test_heic_and_pictures_with_no_suffix_are_read(tmp_path):
    photo = pillow_heif.from_pillow(Image.fromarray(PICTURE).convert("RGB"))
    photo.save(save_classes(tmp_path) / "dog/z.HEIC", quality=-1)
    Image.fromarray(PICTURE.T).save(tmp_path / "dog/zz", "PNG")
    (tmp_path / "dog/z.mov").write_bytes(b"\0\0\0\x14ftypqt  ")
    (tmp_path / "dog/z.dng").write_bytes(b"II*\0")  # The same photo, as a raw file.
    images = everything(load_images(tmp_path, val_fraction=0, image_size=32, channels=1).train)
    assert len(images) == 22
    assert pixels.inspect(tmp_path / "dog/zz").key == pixels.key_of([PICTURE.T[..., None]])
    np.testing.assert_allclose(images[-2:, ..., 0], np.array([PICTURE, PICTURE.T], int), atol=2)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("dog/a.CR2", b"II*\0", "Convert"),
        ("dog/a.svg", b"<svg/>", "Convert"),
        ("a.png", encoded("PNG"), "no label"),
    ],
    ids=["raw", "svg", "loose"],
)
def test_a_picture_that_would_go_unused_is_refused(tmp_path, name, content, message):
    (save_classes(tmp_path) / name).write_bytes(content)
    with pytest.raises(UserError, match=rf"{name}.*{message}"):
        load_images(tmp_path)


def test_a_wrong_layout_is_explained(tmp_path):
    with pytest.raises(UserError, match="no class folders"):
        load_images(save_classes(tmp_path / "one", ["cat"]) / "cat")
    with pytest.raises(UserError, match="only the class 'cat'"):
        load_images(tmp_path / "one")
    (tmp_path / "one" / "dog").mkdir()
    with pytest.raises(UserError, match="dog holds no images"):
        load_images(tmp_path / "one")


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": IMAGES, "labels": LABELS},
        {"X": IMAGES / 255, "y": LABELS[:, None].astype(float)},
        {"x_train": IMAGES.transpose(0, 3, 1, 2), "y_train": np.eye(2)[LABELS]},
        {"arr_0": IMAGES.astype(np.uint16) * 257, "arr_1": np.array([b"a", b"b"])[LABELS]},
        {"train_images": IMAGES.astype(int), "train_labels": LABELS, "class_names": ["1", "0"]},
        {"x": IMAGES / 255 * 1.000002 - 1e-6, "y": LABELS},
        {"x": IMAGES * 1.000001, "y": LABELS},
        {"x": IMAGES.astype(np.uint16), "y": LABELS},
    ],
    ids=[
        "plain",
        "floats",
        "channels-first-one-hot",
        "16-bit-names",
        "class-names",
        "just-over-1",
        "just-over-255",
        "8-bit-in-16",
    ],
)
def test_npz_as_people_save_it(tmp_path, arrays):
    data = load_images(save_npz(tmp_path, **arrays), val_fraction=0)
    np.testing.assert_array_equal(everything(data.train), IMAGES)
    np.testing.assert_array_equal(data.train.labels, LABELS)


@pytest.mark.parametrize("ahead", [0, 1 << 20])
def test_npz_brings_its_test_split_and_is_resized(tmp_path, monkeypatch, ahead):
    monkeypatch.setattr("nnx_fp8.data.images.loading._RESIZE_AHEAD", ahead)
    flat = np.arange(6, dtype=np.uint8)[:, None].repeat(16, 1)
    path = save_npz(tmp_path, x_train=flat[:4], y_train=LABELS[:4], x_test=flat[4:], y_test=[2, 0])
    data = load_images(path, image_size=6, channels=3)
    assert (data.class_names, data.val.labels.tolist()) == (("0", "1", "2"), [2, 0])
    np.testing.assert_array_equal(everything(data.val), [np.full((6, 6, 3), n) for n in (4, 5)])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pictures": IMAGES}, r"holds \['pictures'\]"),
        ({"x": IMAGES, "y": LABELS[:5]}, "20 images, but labels"),
        ({"x": IMAGES, "y": LABELS - 1}, "one label"),
        ({"x": IMAGES, "y": LABELS / 3}, "one label"),
        ({"x": IMAGES, "y": np.ones((20, 2))}, "one label"),
        ({"x": IMAGES / 128 - 1, "y": LABELS}, "without normalizing"),
        ({"x": IMAGES / 240, "y": LABELS}, "0.0 to 1.06.*clipped"),
        ({"x": IMAGES / 255 / 255, "y": LABELS}, "not from black to white"),
        ({"x": IMAGES.astype(np.uint16) * 4, "y": LABELS}, "0 to 1020"),
        ({"x": IMAGES * np.nan, "y": LABELS}, "nan"),
        ({"x": IMAGES, "y": LABELS, "class_names": ["crane", "crane"]}, "'crane' more than once"),
        ({"x": IMAGES, "y": np.array([b"\xe8", b"\xe9"])[LABELS]}, "not UTF-8"),
        ({"x_test": IMAGES, "y_test": LABELS}, "no other to train on"),
        ({"x": IMAGES[..., :2], "y": LABELS}, "shape"),
    ],
)
def test_a_wrong_npz_is_explained(tmp_path, arrays, message):
    with pytest.raises(UserError, match=rf"set\.npz.*{message}"):
        load_images(save_npz(tmp_path, **arrays))


def test_npz_is_never_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    with pytest.raises(UserError, match="never unpickled"):
        load_images(save_npz(tmp_path, x=IMAGES, y=np.array([Trap()] * 20)))
    assert not (tmp_path / "sprung").exists()


def test_idx_files(tmp_path):
    grey = IMAGES[..., 0]
    save_idx(tmp_path / "train-images-idx3-ubyte", grey[:16])
    save_idx(tmp_path / "train-images-idx3-ubyte.gz", grey[:16])
    save_idx(tmp_path / "train-labels-idx1-ubyte.gz", LABELS[:16])
    save_idx(test := tmp_path / "t10k-images.idx3-ubyte", grey[16:])
    with pytest.raises(UserError, match=r"t10k-labels\.idx1-ubyte should lie beside"):
        load_images(tmp_path)
    save_idx(tmp_path / "t10k-labels.idx1-ubyte", LABELS[16:])
    for data in (
        load_images(tmp_path),
        load_images(tmp_path / "train-images-idx3-ubyte", val_data=test),
    ):
        np.testing.assert_array_equal(everything(data.train)[..., 0], grey[:16])
        np.testing.assert_array_equal(everything(data.val)[..., 0], grey[16:])
    test.write_bytes(test.read_bytes()[:-1])
    with pytest.raises(UserError, match="is damaged"):
        load_images(tmp_path)


@pytest.fixture
def source(tmp_path):
    """Each image's label is its index."""
    return load_images(save_npz(tmp_path, x=IMAGES, y=np.arange(20)), val_fraction=0).train


def test_an_epoch_has_every_image_once_and_normalized(source):
    mean, std = (0.1, 0.5, 0.9), (0.2, 0.3, 0.4)
    batch = image_batches(source, batch_size=20, seed=0, mean=mean, std=std)[3]
    assert sorted(batch["labels"]) == list(range(20)) != batch["labels"].tolist()
    assert (batch["images"].dtype, batch["labels"].dtype) == (np.float32, np.int32)
    expected = (IMAGES[batch["labels"]] / 255 - mean) / std
    np.testing.assert_allclose(batch["images"], expected, atol=1e-5)


@pytest.mark.parametrize(("augment", "count"), [("flip", 2), ("shift", 9), ("shift-flip", 18)])
def test_augmentation_gives_exactly_the_shifts_and_mirrors(source, augment, count):
    def moved(image, down, across, step):
        rows, columns = (np.clip(np.arange(8) + by, 0, 7) for by in (down, across))
        return image[rows][:, columns][:, ::step]

    shifts = (-1, 0, 1) if "shift" in augment else (0,)
    moves = [(y, x, step) for y in shifts for x in shifts for step in (1, -1)]
    known = {(i, moved(IMAGES[i], *move).tobytes()): move for i in range(20) for move in moves}
    batch = image_batches(source, batch_size=300, seed=0, augment=augment, **PLAIN)[0]
    images = batch["images"].round().astype(np.uint8)
    used = {known[i, image.tobytes()] for i, image in zip(batch["labels"], images, strict=True)}
    assert len(used) == count
    np.testing.assert_array_equal(everything(source), IMAGES)


def test_augmentation_depends_only_on_the_seed_and_the_position(source):
    def make(batch_size, **options):
        return image_batches(
            source, batch_size=batch_size, augment="shift-flip", **PLAIN, **options
        )

    unbroken = make(6, seed=1)
    expected = [unbroken[k]["images"] for k in range(8)][7]
    shards = [make(6, seed=1, shard=(i, 2))[7]["images"] for i in range(2)]
    np.testing.assert_array_equal(np.concatenate(shards), expected)
    np.testing.assert_array_equal(make(3, seed=1)[14]["images"], expected[:3])
    assert not np.array_equal(make(6, seed=2)[7]["images"], expected)


def test_augmentation_is_the_same_in_every_release(source):
    batch = image_batches(source, batch_size=6, seed=1, augment="shift-flip", **PLAIN)[7]
    assert zlib.crc32(batch["images"].round().astype(np.uint8)) == 2187481907


@pytest.mark.parametrize("augment", ["none", "shift", "flip", "shift-flip"])
def test_a_task_sends_bytes_and_the_device_makes_the_same_batch_of_them(tmp_path, source, augment):
    mean, std = (0.1, 0.5, 0.9), (0.2, 0.3, 0.4)
    options = ImageOptions(data=tmp_path / "set.npz", val_fraction=0, augment=augment)
    task = ImageTask(options, image_size=8, normalization=(mean, std))
    sent = next(iter(task.batches(60, seed=1)))
    assert sent["images"].dtype == np.uint8
    batch = jax.jit(task.on_device)(sent)
    expected = image_batches(source, batch_size=60, seed=1, mean=mean, std=std, augment=augment)[0]
    assert batch.keys() == expected.keys() == {"images", "labels"}
    np.testing.assert_array_equal(batch["labels"], expected["labels"])
    np.testing.assert_allclose(batch["images"], expected["images"], rtol=3e-7)


def test_evaluation_scores_every_image_once(source):
    shards = [image_eval_batches(source, batch_size=8, shard=(i, 2), **PLAIN) for i in range(2)]
    batches = [shard[k] for k in range(len(shards[0])) for shard in shards]
    assert {batch["images"].shape for batch in batches} == {(4, 8, 8, 3)}
    scored = np.concatenate([batch["images"][batch["mask"] == 1] for batch in batches])
    np.testing.assert_allclose(scored, IMAGES, atol=1e-3)
