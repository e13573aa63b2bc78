"""What users have of commit 0158272: the files that it wrote, and the names that its manual shows.

stored/make.py made the files. Older runs are in training/, and older data in stored_data.py.
"""

import hashlib
import inspect
import json
import pkgutil
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import stored_data
from toy_training import assert_same_bits, records, saved_arrays
from zoo import logits_of

from nnx_fp8.data import load_text, load_tokenizer
from nnx_fp8.data.chat.loading import load_chats
from nnx_fp8.data.text.corpus import Corpus
from nnx_fp8.models import GPT, load_run, open_source
from nnx_fp8.scripts import cli, train_gpt
from nnx_fp8.training import save

STORED = Path(__file__).with_name("stored")
EXPECTED = json.loads((STORED / "expected.json").read_text())
MANUAL = (STORED / "manual.txt").read_text().splitlines()


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A working directory with the data that the fixtures were made from."""
    stored_data.write(tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def assert_its_logits(model, name):
    logits = logits_of(model, np.arange(8)[None])[0, -1, :8]
    np.testing.assert_allclose(logits, EXPECTED[f"{name} logits"], atol=1e-6)


@pytest.mark.parametrize("name", ["lora_run", "chat_run"])
def test_a_run_opens_with_every_array(name, tmp_path):
    stored = {}
    for folder in (STORED / name / "checkpoints").glob("*-*/"):  # Its step, and any base.
        stored |= {k: x for k, x in saved_arrays(folder).items() if k.startswith("model/")}
    save(tmp_path, load_run(STORED / name))
    assert_same_bits(saved_arrays(tmp_path), stored)
    assert_its_logits(load_run(STORED / name, recipe=None), name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lora_run", "chat_run"])
def test_a_run_resumes_to_the_losses_that_it_would_have_had(name, here, capsys):
    shutil.copytree(STORED / name, name)
    train_gpt.main(["--config", f"{name}/config.yaml"])
    assert "from step 2" in capsys.readouterr().out
    losses = [line["loss"] for line in records(name)]
    np.testing.assert_allclose(losses, EXPECTED[f"{name} losses"], rtol=1e-5)
    # Evaluation now scales each row by itself.
    assert records(name)[-1]["val_loss"] == pytest.approx(EXPECTED[f"{name} val_loss"], rel=1e-3)


def test_an_export_opens_with_its_fp8_kernels_and_its_tokenizer():
    source = open_source(STORED / "export")
    assert len(source.stored_casts()) == 4 and source.tokenizer.to_dict() == {"kind": "byte"}
    assert_its_logits(GPT.from_pretrained(STORED / "export", recipe=None), "export")


def test_prepared_data_is_found_and_not_prepared_again(here, monkeypatch):
    def opened():
        text = load_text("data/two", find_documents=True, version=2)
        chats = load_chats("data/chats", tokenizer="byte", context=64, version=2)
        return text.train, text.val, text.train_starts, chats.train.ids, chats.train.trained

    fresh = opened()
    monkeypatch.delenv("NNX_FP8_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(here))
    two, chats = (str(Path("data", name).resolve()) for name in ("two", "chats"))
    keys = {
        "text": [[[two, None, "text"]], None, "starts"],
        "chat": [[chats], None, "text", load_tokenizer("byte").fingerprint],
    }
    for kind, key in keys.items():
        digest = hashlib.sha256(json.dumps([key]).encode()).hexdigest()
        shutil.copytree(STORED / "cache" / kind, f"nnx-fp8/data-v1/{kind}-{digest[:24]}")
    monkeypatch.setattr(Corpus, "open", lambda *_: pytest.fail("read again"))
    np.testing.assert_equal(opened(), fresh)


def test_no_fixture_holds_an_absolute_path():
    for path in filter(Path.is_file, STORED.glob("*/**/*")):
        assert not re.search(rb"/(home|tmp|Users)/", path.read_bytes()), path


def member(owner, name):
    """In manual.txt, `f.return` stands for the class that `f` returns."""
    if name == "return":
        return inspect.signature(owner).return_annotation
    fields = {
        field for cls in getattr(owner, "__mro__", ()) for field in inspect.get_annotations(cls)
    }
    return getattr(owner, name, None) if name in fields else getattr(owner, name)


@pytest.mark.parametrize(
    "line", [x for x in MANUAL if x.startswith("nnx_fp8.")], ids=lambda x: x.partition("(")[0]
)
def test_a_name_of_the_manual_takes_the_arguments_that_it_took(line):
    path, _, arguments = line.removesuffix(")").partition("(")
    module = re.match(r"nnx_fp8(\.(data|models|sharding|training(\.batches)?))?(?=\.)", path)[0]
    found = pkgutil.resolve_name(module)
    for name in path.removeprefix(f"{module}.").split("."):
        found = member(found, name)
    if arguments:
        positional, _, keywords = (re.findall(r"\w+", part) for part in arguments.partition("*"))
        signature = inspect.signature(found.__init__ if inspect.isclass(found) else found)
        taken = {k: p for k, p in signature.parameters.items() if k != "self"}
        by_place = [name for name, p in taken.items() if p.kind is not p.KEYWORD_ONLY]
        assert by_place[: len(positional)] == positional and set(keywords) <= taken.keys()


@pytest.mark.parametrize(
    "line", [x for x in MANUAL if x.startswith("nnx-fp8 ")], ids=lambda x: x.split()[1]
)
def test_a_command_has_the_flags_that_the_manual_showed(line, capsys, monkeypatch):
    _, command, *flags = line.split()
    monkeypatch.setattr("sys.argv", ["nnx-fp8"])
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help-all"])
    assert set(flags) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))
