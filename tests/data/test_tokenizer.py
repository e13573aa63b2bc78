import json
from pydoc_data.topics import topics

import numpy as np
import pytest
import tokenizers

from nnx_fp8 import UserError
from nnx_fp8.data import load_text, load_tokenizer
from nnx_fp8.data.text import corpus, huggingface

AWKWARD = (
    "it's   they'll\n\n\n   indented\t\ttabs 1234567890123 e\u0301 <|endoftext|> 你好，世界。🦊 "  # noqa: RUF001
    + "=" * 300
    + " " * 300
    + "x" * 300
    + ".\n"
)
TEXT = "".join(topics["types"][i : i + 900] + AWKWARD for i in range(0, 18_000, 900))


def make_tokenizer(folder, *, eos="</s>"):
    """A tokenizer in Llama 2's style: it opens with <s> and a space, and merges across words."""
    merges = [
        ["t", "h"],
        ["th", "e"],
        ["▁", "the"],
        ["▁", "▁"],
        ["e", "▁"],
        ["s", "▁"],
        [".", "\n"],
    ]
    tokens = ["<unk>", "<s>", "</s>", "▁", *sorted(set(TEXT) - {" "}), *map("".join, merges)]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    parts = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    definition = {
        "version": "1.0",
        "truncation": {
            "direction": "Right",
            "max_length": 8,
            "strategy": "LongestFirst",
            "stride": 0,
        },
        "added_tokens": [
            {"id": i, "content": tokens[i], "special": True, **flags} for i in range(3)
        ],
        "pre_tokenizer": spaces,
        "decoder": spaces,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": parts,
            "pair": [*parts, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "vocab": {token: i for i, token in enumerate(tokens)},
            "merges": merges,
        },
    }
    folder.mkdir()
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": eos}))
    return folder


def library_ids(tokenizer, text, special):
    definition = json.loads(tokenizer.to_dict()["tokenizer_json"]) | {"truncation": None}
    loaded = tokenizers.Tokenizer.from_str(json.dumps(definition))
    encoder = loaded.compile() if hasattr(loaded, "compile") else loaded
    return encoder.encode(text, add_special_tokens=special).ids


def streamed(tmp_path, tokenizer, text):
    (tmp_path / "text.txt").write_text(text, "utf-8")
    return load_text(tmp_path / "text.txt", tokenizer=tokenizer, val_fraction=0).train.tolist()


@pytest.mark.parametrize("chunk", [97, 701, 1 << 18])
def test_streaming_gives_the_ids_of_the_whole_text(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(corpus, "CHUNK", chunk)
    monkeypatch.setattr(huggingface.HuggingFaceTokenizer, "batch_size", 5000)
    tokenizer = load_tokenizer(make_tokenizer(tmp_path / "model"))
    expected = library_ids(tokenizer, TEXT, special=True)
    assert streamed(tmp_path, tokenizer, TEXT) == expected == tokenizer.encode(TEXT).tolist()


@pytest.mark.download
@pytest.mark.parametrize(
    ("name", "eos_id", "vocab_size"),
    [
        ("openai-community/gpt2", 50256, 50257),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 2, 49152),
        ("google-t5/t5-small", 1, 32100),
    ],
)
def test_published_tokenizers_stream_exactly(tmp_path, monkeypatch, name, eos_id, vocab_size):
    monkeypatch.setattr(corpus, "CHUNK", 97)
    tokenizer = load_tokenizer(name)
    assert (tokenizer.eos_id, tokenizer.vocab_size) == (eos_id, vocab_size)
    assert streamed(tmp_path, tokenizer, TEXT) == library_ids(tokenizer, TEXT, special=False)


def test_text_that_cannot_be_cut_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "CHUNK", 1000)
    monkeypatch.setattr(huggingface, "MAX_UNBROKEN", 5000)
    with pytest.raises(UserError, match="5,000 characters with no break"):
        streamed(tmp_path, make_tokenizer(tmp_path / "model"), "a" * 10_000)


@pytest.mark.parametrize("eos", ["</s>", {"content": "</s>"}])
def test_the_end_of_text_token_separates_documents(tmp_path, eos):
    (tmp_path / "a.jsonl").write_text('{"text": "the"}\n{"text": "the the"}\n')
    folder = make_tokenizer(tmp_path / "model", eos=eos)
    data = load_text(tmp_path / "a.jsonl", tokenizer=folder, val_fraction=0)
    the = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]["▁the"]
    assert data.train.tolist() == [1, the, 2, 1, the, the]


def test_ids_are_traced_to_their_file_though_the_tokenizer_reads_ahead(tmp_path):
    (texts := tmp_path / "texts").mkdir()
    (texts / "a.jsonl").write_text('{"text": "the"}\n{"text": "the the"}\n')
    (texts / "b.txt").write_text("the the the")
    data = load_text(texts, tokenizer=make_tokenizer(tmp_path / "model"), val_fraction=0)
    assert [line.split(": ")[1] for line in data.summary()[1:]] == [
        "7 to train on",
        "4 to train on",
    ]


def test_an_emptied_configuration_does_not_drop_the_end_of_text_token(tmp_path):
    (make_tokenizer(tmp_path / "model") / "tokenizer_config.json").write_text("")
    with pytest.raises(UserError, match=r"tokenizer_config\.json.*not JSON"):
        load_tokenizer(tmp_path / "model")


def test_a_damaged_tokenizer_file_is_refused(tmp_path):
    path = make_tokenizer(tmp_path / "model") / "tokenizer.json"
    path.write_bytes(path.read_bytes().replace(b"<unk>", b"<\xffnk>"))
    with pytest.raises(UserError, match="damaged or not UTF-8"):
        load_tokenizer(path)


@pytest.mark.parametrize("kind", ["char", "byte", "ids", "huggingface"])
def test_a_tokenizer_survives_json(tmp_path, kind):
    spec, text, decoded = {
        "char": ({"kind": "char", "alphabet": "🦊ab"}, "ab🦊", "ab🦊"),
        "byte": ("byte", "é🦊", "é🦊"),
        "ids": ({"kind": "ids", "vocab_size": 50}, "7 49", " 7 49"),
        "huggingface": (make_tokenizer(tmp_path / "m") / "tokenizer.json", "the x", "<s> the x"),
    }[kind]
    original = load_tokenizer(spec)
    copy = load_tokenizer(json.loads(json.dumps(original.to_dict())))
    assert (copy.fingerprint, copy.eos_id) == (original.fingerprint, original.eos_id)
    assert original.encode(text).dtype == np.int32
    assert copy.decode(original.encode(text)) == decoded
    with pytest.raises(UserError, match="outside the vocabulary"):
        copy.decode([copy.vocab_size])


def test_unknown_characters_are_named():
    with pytest.raises(UserError, match="does not know 'é', '🦊'"):
        load_tokenizer({"kind": "char", "alphabet": "ab"}).encode("a🦊bé")


def test_an_unusable_tokenizer_is_explained(tmp_path):
    with pytest.raises(UserError, match="newer nnx-fp8"):
        load_tokenizer({"kind": "morse"})
    with pytest.raises(UserError, match=r"`tokenizer`.*not char, byte or a folder"):
        load_tokenizer(tmp_path / "missing")
    with pytest.raises(UserError, match=r"`tokenizer`.*no tokenizer\.json"):
        load_tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(UserError, match=r"`tokenizer`.*not valid"):
        load_tokenizer(tmp_path)
