import contextlib

import jax
import numpy as np
import pytest
from PIL import Image

from nnx_fp8 import UserError
from nnx_fp8.data import image_batches, load_images
from nnx_fp8.data.images import blending, distortion
from nnx_fp8.data.images.task import ImageTask
from nnx_fp8.data.options import ImageOptions

IMAGES = np.random.default_rng(0).integers(0, 256, (20, 12, 12, 3), np.uint8)
RECIPE = {"augment": "imagenet", "mixup": 0.8, "cutmix": 1.0, "label_smoothing": 0.1}


@pytest.fixture
def data(tmp_path):
    np.savez(tmp_path / "set.npz", x=IMAGES, y=np.arange(20) % 4)
    return str(tmp_path / "set.npz")


def test_blending_and_smoothing_equal_numpys():
    images, labels = IMAGES[:6].astype(np.float32), np.array([0, 1, 2, 3, 1, 0])
    smooth = np.full((6, 4), 0.1 / 4)
    smooth[range(6), labels] += 0.9
    blend, kinds = jax.jit(lambda batch: blending.on_device(batch, 4, 0.1)), set()
    for position in range(12):
        drawn = blending.draw(ImageOptions(**RECIPE), 12, 0, position, 6)
        top, left, bottom, right = drawn["box"][0]
        kept = 1 - float(drawn["blend"][0])
        expected = kept * images + (1 - kept) * images[::-1]
        if kept == 1:
            expected[:, top:bottom, left:right] = images[::-1, top:bottom, left:right]
            kept = 1 - (bottom - top) * (right - left) / 144
        kinds.add(bottom > top)
        batch = blend({"images": images, "labels": labels, **drawn})
        np.testing.assert_allclose(batch["images"], expected, atol=1e-4)
        targets = kept * smooth + (1 - kept) * smooth[::-1]
        np.testing.assert_allclose(batch["targets"], targets, atol=1e-6)
    assert kinds == {True, False}
    only_smoothed = blending.on_device({"images": images, "labels": labels}, 4, 0.1)
    np.testing.assert_allclose(only_smoothed["targets"], smooth, atol=1e-7)


def test_blends_are_drawn_as_timm_draws_them():
    options = ImageOptions(mixup=0.2, cutmix=1.0)
    draws = [blending.draw(options, 100, 0, position, 1) for position in range(2000)]
    areas = np.array([np.prod(x["box"][0, 2:] - x["box"][0, :2]) / 1e4 for x in draws])
    blends = np.array([x["blend"][0] for x in draws])[areas == 0]
    assert len(blends) == pytest.approx(1000, abs=70)
    assert blends.var() == pytest.approx(1 / (4 * (2 * 0.2 + 1)), abs=0.01)  # Beta(a, a)'s
    # A box of side s about a uniform centre shows s - s^2 / 4 of each axis, and s^2 is uniform.
    assert areas[areas > 0].mean() == pytest.approx(1 / 2 - 1 / 5 + 1 / 48, abs=0.02)


def test_random_crops_lie_inside_and_have_the_usual_areas_and_shapes():
    random = np.random.RandomState(0)
    boxes = np.array([distortion.crop_box(500, 375, random) for _ in range(2000)])
    width, height = (boxes[:, 2:] - boxes[:, :2]).T
    assert boxes.min() == 0 and boxes[:, 2:].max(axis=0).tolist() == [500, 375]
    assert (width * height).min() / (500 * 375) == pytest.approx(0.08, abs=0.002)
    assert [(width / height).min(), (width / height).max()] == pytest.approx([3 / 4, 4 / 3], 0.01)
    assert distortion.crop_box(1000, 3, random) == (498, 0, 502, 3)


@pytest.mark.parametrize(
    ("name", "oracle"),
    [
        ("invert", lambda x: 255 - x),
        ("posterize", lambda x: x // 128 * 128),
        ("solarize", lambda x: np.where(x < 26, x, 255 - x)),
        ("solarize_add", lambda x: np.where(x < 128, x + 99, x)),
        ("brightness", lambda x: (x * 0.19).astype(int)),
    ],
)
def test_operations_have_timms_strength_at_magnitude_9(name, oracle):
    changed = distortion.OPERATIONS[name](Image.fromarray(IMAGES[0]), -0.9, (1, 2, 3))
    np.testing.assert_allclose(np.asarray(changed), oracle(IMAGES[0].astype(int)), atol=0.5)


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_every_operation_takes_grey_and_colour(mode):
    picture = Image.fromarray(np.vstack(IMAGES) // 2).convert(mode)
    for name, operation in distortion.OPERATIONS.items():
        changed = operation(picture, 0.9, (7,) * len(mode))
        assert (changed.mode, changed.size) == (mode, picture.size)
        assert (changed != picture) == ((name, mode) != ("color", "L")), name


def test_a_quarter_of_the_pictures_get_a_box_of_noise(monkeypatch):
    monkeypatch.setattr(distortion, "_OPERATION_CHANCE", 0)
    black = Image.new("L", (40, 40))
    views = np.stack([distortion.distort(black, 40, bits, [0.5], [0.1]) for bits in range(800)])
    shares = (views > 0).mean(axis=(1, 2, 3))
    assert (shares > 0).mean() == pytest.approx(0.25, abs=0.04)
    assert 0.015 < shares[shares > 0].min() < 0.03 and 0.3 < shares.max() < 0.35
    assert [views[views > 0].mean(), views[views > 0].std()] == pytest.approx([127.5, 25.5], 0.02)


def test_random_crops_see_the_whole_picture(tmp_path, monkeypatch):
    monkeypatch.setattr(distortion, "_OPERATION_CHANCE", 0)
    monkeypatch.setattr(distortion, "_ERASE_CHANCE", 0)
    wide = np.zeros((2, 20, 40), np.uint8)
    wide[0, :, :8], wide[1, :, -8:] = 255, 255
    np.savez(tmp_path / "wide.npz", x=wide, y=[0, 1])
    source = load_images(tmp_path / "wide.npz", val_fraction=0, image_size=10).train
    how = {"batch_size": 32, "seed": 0, "mean": [0], "std": [1]}
    assert image_batches(source, **how)[0]["images"].max() == 0
    assert image_batches(source, augment="imagenet", **how)[0]["images"].max() == 1


def test_the_recipe_does_not_depend_on_the_processes(data):
    task = ImageTask(ImageOptions(data, **RECIPE))
    whole = task.pixel_batches(8, seed=1)[5]
    parts = [task.pixel_batches(8, seed=1, shard=(i, 2))[5] for i in range(2)]
    assert whole.keys() == {"images", "labels", "flipped", "blend", "box"}
    np.testing.assert_equal({k: np.concatenate([x[k] for x in parts]) for k in whole}, whole)
    assert not np.array_equal(task.pixel_batches(8, seed=2)[5]["images"], whole["images"])


def test_a_picture_is_distorted_and_blended_anew_in_each_epoch(tmp_path):
    np.savez(tmp_path / "two.npz", x=IMAGES[:2], y=[0, 1])
    options = ImageOptions(str(tmp_path / "two.npz"), val_fraction=0, augment="imagenet", mixup=1)
    batches = ImageTask(options).pixel_batches(2, seed=0)
    epochs = [batches[k] for k in range(8)]
    assert len({view.tobytes() for batch in epochs for view in batch["images"]}) == 2 * 8
    assert len({batch["blend"][0] for batch in epochs}) == 8


@pytest.mark.parametrize("same_run", [True, False], ids=["resumed", "started from"])
def test_the_recipes_draws_go_on_where_an_earlier_launch_left_them(data, same_run):
    task = ImageTask(ImageOptions(data, **RECIPE))
    unbroken, fresh = task.pixel_batches(4, seed=1), task.fresh_reading(4, 1, 4)
    task.reading = fresh.after(fresh.at(3), same_run=same_run)
    later, first = task.pixel_batches(4, seed=1), 3 if same_run else 0
    for k in range(3):
        np.testing.assert_equal(later[first + k], unbroken[3 + k])


@pytest.mark.slow
def test_workers_give_the_same_batches_and_take_the_same_position(data):
    alone, helped = (ImageTask(ImageOptions(data, workers=n, **RECIPE)) for n in (0, 2))
    first, second = (iter(task.batches(4, seed=1)) for task in (alone, helped))
    with contextlib.closing(first), contextlib.closing(second):
        next(first)
        second.set_state(first.get_state())
        for _ in range(5):
            np.testing.assert_equal(next(second), next(first))
        assert second.get_state() == first.get_state()


@pytest.mark.parametrize("bad", [{"label_smoothing": 1}, {"mixup": -1}, {"workers": 10**6}])
def test_bad_settings_are_refused(bad):
    with pytest.raises(UserError, match=next(iter(bad))):
        ImageOptions(**bad)


def test_the_benchmark_reads_every_kind_of_storage():
    from nnx_fp8.scripts.benchmarking.pictures import reading

    rows = list(reading(count=2, size=16, batch_size=4))
    kinds = [row["workload"].partition(", in ")[2] for row in rows]
    assert kinds == ["folders", "a tar shard", "Parquet", "Parquet with Snappy", "folders"]
