"""An export is tokenized as it was trained, and stops where it was taught to."""

import json

import pytest
from chat_models import write_tokenizer
from zoo import GEMMA, GPT2, LLAMA, QWEN_MOE, random_model, replace

from nnx_fp8 import UserError, models
from nnx_fp8.data import load_tokenizer
from nnx_fp8.data.options import TextOptions
from nnx_fp8.models import GPT, export, generation, open_source
from nnx_fp8.models.hf import tokenizing
from nnx_fp8.scripts import sample
from nnx_fp8.scripts.common import tuning

CONFIG = replace(LLAMA, vocab_size=260, layers=1)
TEXT = "Hello.\n\n1. a  12 e\u0301<end> b"


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def base(tmp_path):
    """Its config ends a text with 7, its tokenizer with 257, and its template a turn with 259."""
    export(random_model(CONFIG), folder := tmp_path / "base")
    edit(write_tokenizer(folder) / "config.json", eos_token_id=7)
    edit(folder / "generation_config.json", eos_token_id=7, temperature=0.3, top_k=5, top_p=0.9)
    return folder


def test_an_export_lists_every_end_and_keeps_every_file(base, tmp_path):
    (base / "tokenizer.model").write_bytes(bytes(range(256)))
    stored = json.dumps(open_source(base).tokenizer.to_dict())
    model, out = GPT.from_pretrained(base, recipe=None), tmp_path / "out"
    export(model, out, tokenizer=load_tokenizer(json.loads(stored)))
    for name in ("config.json", "generation_config.json"):
        assert json.loads((out / name).read_text())["eos_token_id"] == [257, 7, 259]
    assert (out / "tokenizer.model").read_bytes() == bytes(range(256))
    assert str(tmp_path) not in (out / "config.json").read_text()


def test_sampling_follows_the_generation_config_unless_told_otherwise(base, monkeypatch, capsys):
    asked = []
    monkeypatch.setattr(models, "stream_text", lambda *_, **how: asked.append(how) or [])
    sample.main([str(base), "--top-k=2"])
    edit(base / "generation_config.json", do_sample=False, top_k=0, repetition_penalty=1.1)
    sample.main([str(base)])
    assert asked == [
        {"temperature": 0.3, "top_k": 2, "top_p": 0.9, "seed": 0},
        {"temperature": 0, "top_k": None, "top_p": 0.9, "seed": 0},
    ]
    assert "repetition_penalty" in capsys.readouterr().err


def test_a_full_context_keeps_the_start_token(base, monkeypatch):
    read, decode = [], generation._decode_prompt
    monkeypatch.setattr(generation, "_decode_prompt", lambda *a: read.append(a[3]) or decode(*a))
    model, tokenizer = random_model(CONFIG), load_tokenizer(base)
    list(models.stream_text(model, tokenizer, "abcdefghijklmnopqrst", 2, stop_id=()))
    assert read[0][0].tolist() == [256, *b"fghijklmnopqrst"]
    assert read[1][0, :7].tolist() == [256, *b"opqrst"]


def test_added_tokens_take_the_next_ids_and_a_template_must_end_in_one(base, tmp_path):
    (file := tmp_path / "t.jinja").write_text("{% for m in messages %}{{m.content}}<e>{% endfor %}")
    options = TextOptions(chat_template=str(file), add_tokens=("<u>", "<end>", "<e>", "<u>"))
    tokenizer = tuning.extended(base, options)
    assert tokenizer.bare_ids("<e>a<u><end>") == [261, 97, 260, 259]
    assert tuning.extended(tokenizer, options).to_dict() == tokenizer.to_dict()
    for spec, changes, message in [
        (base, {"add_tokens": ()}, "'<e>', which has no token"),
        (base, {"add_tokens": ("",)}, "empty token"),
        (base, {"chat_template": "nowhere"}, "nowhere is no file"),
        ("byte", {}, "need a Hugging Face tokenizer"),
    ]:
        with pytest.raises(UserError, match=message):
            tuning.extended(spec, replace(options, **changes))


def their_tokenizer(folder, kind):
    """One that is trained here, and whose config names a class that would read it otherwise."""
    import tokenizers as t

    steps, byte_level = t.pre_tokenizers, t.pre_tokenizers.ByteLevel
    backend = t.Tokenizer(t.models.BPE())
    if kind == "Qwen2Tokenizer":
        words = steps.Split(t.Regex(tokenizing._QWEN_WORDS), "isolated")
        backend.normalizer = t.normalizers.NFC()
        backend.pre_tokenizer = steps.Sequence([words, byte_level(False, use_regex=False)])
    elif kind == "GPT2Tokenizer":
        backend.pre_tokenizer = steps.Sequence([steps.Digits(True), byte_level(False)])
    else:
        backend.pre_tokenizer = steps.Metaspace(prepend_scheme="always")
        marks = [("<s>", 0), ("</s>", 1)]
        backend.post_processor = t.processors.TemplateProcessing("<s> $A </s>", None, marks)
    trainer = t.trainers.BpeTrainer(special_tokens=["<s>", "</s>", "<end>"], show_progress=False)
    backend.train_from_iterator([TEXT, "a\n\n", "x.\n\n"] * 3, trainer)
    backend.enable_truncation(4)
    folder.mkdir()
    backend.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": kind, "eos_token": "</s>", "add_eos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return load_tokenizer(folder).with_tokens(["12"])


FAMILIES = {
    "gpt2": GPT2,
    "llama": LLAMA,
    "mistral": replace(LLAMA, window=4),
    "qwen2": replace(LLAMA, attention_bias="qkv"),
    "qwen3": replace(LLAMA, qk_norm=True),
    "qwen3_moe": QWEN_MOE,
    "gemma3_text": GEMMA,
}


@pytest.mark.transformers
@pytest.mark.parametrize("family", FAMILIES)
def test_their_tokenizer_gives_our_ids(family, tmp_path):
    from transformers import AutoTokenizer

    model = random_model(FAMILIES[family])
    classes = "Qwen2Tokenizer", "GPT2Tokenizer", "LlamaTokenizer"
    own = ["byte", {"kind": "char", "alphabet": "".join(sorted(set(TEXT)))}]
    kinds = [*(their_tokenizer(tmp_path / kind, kind) for kind in classes), *own]
    for index, ours in enumerate(map(load_tokenizer, kinds)):
        export(model, out := tmp_path / str(index), tokenizer=ours)
        assert json.loads((out / "config.json").read_text())["model_type"] == family
        assert AutoTokenizer.from_pretrained(out).encode(TEXT) == ours.encode(TEXT).tolist()
        assert (out / "plain_tokenizer.py").exists() == (family == "qwen2" and index > 0)
