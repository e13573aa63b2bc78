"""A stored run gets the data that it began with. The expected values come from the releases."""

import itertools
import zlib

import pytest
import stored_data

from nnx_fp8 import UserError
from nnx_fp8.data import versions
from nnx_fp8.data.chat.task import open_language_task
from nnx_fp8.data.images.task import ImageTask
from nnx_fp8.data.options import ImageOptions, TextOptions

# The folder, the fingerprint that a run stored, and the CRC of its fourth batch's targets.
AT_A75D875 = [
    ("one", "1306 + 146 tokens, df125bef12e36a83", 3475689812),
    ("repeats", "1432 + 160 tokens, 37520ab8a4409278", 583607854),
    ("two", "1416 + 158 tokens, 59ed40c315bbcc49", 583607854),
    ("splits", "5481 + 610 tokens, a2385e9e52c8bbca", 1035663151),
    ("table", "1186 + 132 tokens, 3b89f592c33df602", 137799134),
    ("both", "1132 + 126 tokens, d056964884a66e37", 2380968826),
    ("copies", "18 images to train on and 2 held out, 3e2d5ff9144f1292", 4216872088),
    ("beside", "45 images to train on and 5 held out, 45e00cc885cf67b0", 2628039163),
    ("named", "27 images to train on and 3 held out, 28bd83af953110ee", 3675118253),
]
AT_0158272 = [
    ("one", "1306 + 146 tokens, df125bef12e36a83", 3475689812),
    ("repeats", "1432 + 160 tokens, 37520ab8a4409278", 583607854),
    ("two", "1416 + 158 tokens, 59ed40c315bbcc49", 583607854),
    ("splits", "4611 + 1468 tokens, 3e80466b104266d8", 918089728),
    ("table", "1132 + 126 tokens, d056964884a66e37", 2380968826),
    ("both", "1132 + 126 tokens, d056964884a66e37", 2380968826),
    ("chats", "22 + 2 examples, f8c87bf1fe1d6ae9", 3423914711),
    ("copies", "18 images to train on and 2 held out, 3e2d5ff9144f1292", 4216872088),
    ("beside", "30 images to train on and 20 held out, 4f52436c2a8b9598", 2511533937),
    ("named", "20 images to train on and 10 held out, bfcfda85a439f362", 4005562195),
]


@pytest.fixture(scope="module")
def opener(tmp_path_factory):
    stored_data.write(root := tmp_path_factory.mktemp("stored"))

    def open(name, version):
        if name in stored_data.PICTURES:
            return ImageTask(ImageOptions(data=root / name), image_size=4, version=version)
        options = TextOptions(data=root / name, tokenizer="byte")
        return open_language_task(options, context=16, longest=128, version=version)

    return lambda name: lambda version: open(name, version)


@pytest.mark.parametrize(("name", "fingerprint", "crc"), sorted({*AT_A75D875, *AT_0158272}))
def test_a_released_run_gets_the_batches_that_it_had(opener, name, fingerprint, crc):
    task = versions.reopen(opener(name), {}, fingerprint)
    batch = list(itertools.islice(task.batches(8, seed=0), 4))[3]
    assert task.fingerprint == fingerprint
    assert zlib.crc32(batch.get("targets", batch.get("labels")).tobytes()) == crc
    # Its next checkpoint names the version.
    assert versions.reopen(opener(name), task.metadata["data"], None).fingerprint == fingerprint


def test_a_new_run_on_one_clean_file_has_the_same_data_and_another_says_that_it_differs(opener):
    stored = {name: fingerprint for name, fingerprint, _ in AT_0158272}
    names = ["one", "repeats", "two", "table", "chats", "copies", "beside", "named"]
    same = [name for name in names if opener(name)(versions.CURRENT).fingerprint == stored[name]]
    assert same == ["one", "table", "named"]


def test_data_that_has_changed_keeps_its_own_fingerprint(opener):
    assert versions.reopen(opener("two"), {}, "other").fingerprint == AT_0158272[2][1]
    with pytest.raises(UserError, match="newer nnx-fp8"):
        versions.reopen(opener("two"), {"version": versions.CURRENT + 1}, None)
