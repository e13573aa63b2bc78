"""From the command line: fine-tuning with LoRA on chats, and the compact optimizer."""

import io
import json
import shutil

import numpy as np
import pillow_heif
import pytest
from chat_models import CHAT, TEMPLATES, write_rows, write_tokenizer
from PIL import Image
from toy_training import SMALL_GPT, assert_same_bits, compile_quickly, records, saved_arrays
from zoo import GPT2, LLAMA, VIT, logits_of, random_model, replace, weights_of

import nnx_fp8 as fp8
from nnx_fp8 import models
from nnx_fp8.data import load_tokenizer
from nnx_fp8.models import GPT, load_run, open_source
from nnx_fp8.models.io.loading import ImageInfo
from nnx_fp8.scripts import export, predict, sample, train_gpt, train_vit
from nnx_fp8.training.checkpoint import storage

pytestmark = pytest.mark.slow

# The tokenizer has one more id than this, which no text here uses.
BASE = replace(LLAMA, vocab_size=260, context=8192, layers=1)
SAID = {"bos_token_id": 256, "eos_token_id": [257, 259], "pad_token_id": 7, "note": "mine"}


def tune(folder, *flags):
    own = [
        "--init-from",
        folder / "base",
        "--data",
        folder / "chats.jsonl",
        "--out",
        folder / "run",
    ]
    own += ["--lora-rank=2", "--compress-base", "--recipe=rowwise", "--steps=3", "--log-every=1"]
    own += ["--context=96", "--batch-size=2", "--microbatches=2", "--checkpoint-every=1"]
    own += ["--learning-rate=0.03", "--warmup-steps=0", "--sample-tokens=0"]
    train_gpt.main(list(map(str, [*own, *flags])))


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    compile_quickly()
    folder = tmp_path_factory.mktemp("tuned")
    models.export(random_model(BASE), base := folder / "base")
    write_tokenizer(base)
    (base / "added_tokens.json").write_text('{"<unused>": 260}')
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | SAID))
    write_rows(folder / "chats.jsonl", [{"messages": CHAT[: 2 + i % 2 * 2]} for i in range(10)])
    tune(folder, "--lora-alpha=3")
    return folder


def test_a_lora_run_holds_its_base_once_and_resumes_without_its_source(tuned, tmp_path, capsys):
    folder = shutil.copytree(tuned, tmp_path / "copy")
    shutil.rmtree(storage.folder_of(folder / "run", 3))
    (base,) = (folder / "run").glob("checkpoints/base-*")
    own = saved_arrays(folder / "run")
    assert all("lora_" in name for name in own if name.startswith("model/"))
    frozen = saved_arrays(base)
    assert frozen["model/transformer/blocks/0/mlp/up/kernel/data"].dtype.name == "float8_e4m3fn"

    config = folder / "run" / "config.yaml"
    (tuned / "base").rename(tuned / "away")
    try:
        train_gpt.main(["--config", str(config), "--out", str(folder / "run")])
    finally:
        (tuned / "away").rename(tuned / "base")
    assert "[[Aye<end>]]" in capsys.readouterr().out
    assert_same_bits(saved_arrays(folder / "run"), saved_arrays(tuned / "run"))
    assert list((folder / "run").glob("checkpoints/base-*")) == [base]
    assert records(folder / "run")[-1]["tokens"] == 3 * 2 * 96

    shutil.rmtree(base)
    with pytest.raises(fp8.UserError, match=r"base-\w+, which holds its frozen weights"):
        load_run(folder / "run")


def test_its_export_is_merged_and_says_all_that_the_source_said(tuned, tmp_path):
    export.main([str(tuned / "run"), "--out", str(tmp_path)])
    config = json.loads((tmp_path / "config.json").read_text())
    assert config.items() >= (SAID | {"max_position_embeddings": 8192}).items()
    assert (tmp_path / "chat_template.jinja").read_text() == TEMPLATES["llama3"]
    assert json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"] == [
        257,
        259,
    ]

    ids, merged = np.arange(100)[None], GPT.from_pretrained(tmp_path, recipe=None)
    adapted = logits_of(load_run(tuned / "run", recipe=None), ids)
    np.testing.assert_allclose(logits_of(merged, ids), adapted, atol=1e-4)
    assert abs(adapted - logits_of(random_model(BASE), ids)).max() > 0.5
    np.testing.assert_equal(
        *(weights_of(m)["head.embedding"] for m in (merged, random_model(BASE)))
    )


def test_a_continuation_takes_over_its_adapters_and_their_alpha(tuned, tmp_path, capsys):
    tune(tuned, "--init-from", tuned / "run", "--out", tmp_path, "--learning-rate=0")
    assert "are trained further" in capsys.readouterr().out
    assert set(open_source(tmp_path).card.adapters.values()) == {(2, 3)}
    name = "model/transformer/blocks/0/mlp/up/adapter/lora_b"
    np.testing.assert_array_equal(saved_arrays(tmp_path)[name], saved_arrays(tuned / "run")[name])

    own = ["--init-from", tuned / "run"]
    for flags, remedy in [
        (
            ["--out", tmp_path / "new", "--init-optimizer", "--optimizer=adamw8"],
            "--optimizer adamw,",
        ),
        ([], "names this run itself"),
    ]:
        with pytest.raises(SystemExit):
            tune(tuned, *own, *flags)
        assert remedy in capsys.readouterr().err


def test_a_chat_remembers_its_turns(tuned, monkeypatch, capsys):
    asked = []

    def answer(model, tokenizer, messages, count, **sampling):
        asked.append([message["content"] for message in messages])
        return iter(["o", "k"])

    monkeypatch.setattr(models, "stream_text", answer)
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n\ntwo\n"))
    sample.main([str(tuned / "run"), "--chat", "--system", "s"])
    assert asked == [["s", "one"], ["s", "one", "ok", "two"]]
    assert capsys.readouterr().out == "ok\nok\n"


@pytest.mark.release
def test_bfloat16_parameters_resume_on_a_mesh_and_leave_with_all_their_bits(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 50)

    def run(out, *flags):
        own = ["--data", tmp_path / "a.txt", "--out", tmp_path / out, "--steps=2", "--width=32"]
        own += ["--param-dtype=bfloat16", "--optimizer=adamw8", "--recipe=none"]
        train_gpt.main([*SMALL_GPT, *map(str, [*own, *flags])])
        return tmp_path / out

    whole = run("whole")
    run("parts", "--stop-at=1")
    shutil.copytree(tmp_path / "parts", tmp_path / "sharded")
    assert_same_bits(saved_arrays(run("parts")), saved_arrays(whole))
    name = "transformer.blocks.0.mlp.up.kernel"
    full, rounded = open_source(whole).weights()(name), weights_of(load_run(whole))[name]
    assert (full != rounded).mean() > 0.9 and abs(full / rounded - 1).max() <= 2**-8
    sharded = open_source(run("sharded", "--mesh=fsdp=2,tensor=2")).weights()(name)
    assert np.median(abs(sharded - full)) < 1e-7

    export.main([str(whole), "--out", str(tmp_path / "exported")])
    np.testing.assert_array_equal(open_source(tmp_path / "exported").weights()(name), full)
    still = run("next", "--init-from", whole, "--learning-rate=0")
    np.testing.assert_allclose(open_source(still).weights()(name), full, rtol=2**-14)
    assert "The data goes on after the" in capsys.readouterr().out

    plain = run("plain", "--optimizer=adamw", "--steps=1", "--warmup-steps=0")
    assert (open_source(plain).weights()("transformer.norm.scale") != 1).all()


def test_a_shorter_context_keeps_all_learned_positions(tmp_path):
    models.export(
        random_model(replace(GPT2, vocab_size=256)),
        tmp_path / "base",
        tokenizer=load_tokenizer("byte"),
    )
    flags = ["--init-from", tmp_path / "base", "--context=4", "--steps=1", "--eval-batches=1"]
    train_gpt.main(list(map(str, [*flags, "--sample-tokens=0", "--out", tmp_path / "run"])))
    export.main([str(tmp_path / "run"), "--out", str(tmp_path / "back")])
    assert open_source(tmp_path / "back").config.context == GPT2.context


def test_a_vit_trains_adapters_and_its_new_head_and_predicts(tmp_path, capsys):
    images = ImageInfo(list("abcde"), [0.5] * 3, [0.25] * 3)
    models.export(random_model(VIT), tmp_path / "base", images=images)
    for name in ("red", "blue"):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for i in range(6):
            Image.new("RGB", (12, 8 + i), name).save(tmp_path / "photos" / name / f"{i}.png")
    flags = ["--init-from", tmp_path / "base", "--data", tmp_path / "photos", "--lora-rank=2"]
    flags += ["--compress-base", "--steps=12", "--batch-size=4", "--learning-rate=0.03"]
    train_vit.main(list(map(str, [*flags, "--warmup-steps=0", "--out", tmp_path / "run"])))
    trained = {name.split("/")[1] for name in saved_arrays(tmp_path / "run") if "model/" in name}
    assert trained == {"head", "transformer"}
    capsys.readouterr()
    photos = tmp_path / "photos"
    pillow_heif.from_pillow(Image.new("RGB", (16, 16), "blue")).save(photos / "blue" / "6.heic")
    predict.main([str(tmp_path / "run"), str(photos / "red" / "0.png"), str(photos / "blue")])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(": ")[1].split()[0] for line in lines] == ["red"] + ["blue"] * 7
