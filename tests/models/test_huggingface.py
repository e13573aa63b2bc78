"""Export, and loading what it wrote, whole or spoiled. test_transformers.py has the oracle."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file
from zoo import (
    GEMMA,
    GPT2,
    LLAMA,
    MOE,
    QWEN_MOE,
    VIT,
    logits_of,
    random_batch,
    random_model,
    replace,
    weights_of,
)

from nnx_fp8 import UserError, add_lora
from nnx_fp8.data import load_tokenizer
from nnx_fp8.layers.weights import Compressed
from nnx_fp8.models import GPT, ViT, export, open_source
from nnx_fp8.models.hf import configs
from nnx_fp8.models.io.exporting import check_export
from nnx_fp8.models.io.loading import ImageInfo
from nnx_fp8.models.weights import set_weights

QKV = "transformer.h.1.attn.c_attn.weight"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("gpt2"), random_model(GPT2)
    export(model, folder)
    return folder, weights_of(model)


@pytest.fixture
def folder(exported, tmp_path):
    return shutil.copytree(exported[0], tmp_path / "copy")


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    save_file(edit(load_file(path)), path)


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def load_gpt2(folder):
    model = random_model(GPT2, seed=1)
    open_source(folder).load_into(model)
    return weights_of(model)


@pytest.mark.parametrize(
    ("cls", "config"),
    [
        (GPT, replace(GPT2, hidden=40)),
        (GPT, replace(LLAMA, scan_layers=True, bias=True, rope_stretch=8.0, rope_context=32)),
        (GPT, GEMMA),
        (GPT, QWEN_MOE),
        (ViT, replace(VIT, hidden=24)),
    ],
    ids=["gpt2", "llama", "gemma3", "qwen3_moe", "vit"],
)
def test_an_export_loads_again(tmp_path, cls, config):
    model = random_model(config)
    export(model, tmp_path)
    loaded = cls.from_pretrained(tmp_path, recipe="rowwise")
    assert (loaded.config.computation(), loaded.recipe.name) == (config.computation(), "rowwise")
    np.testing.assert_equal(weights_of(loaded), weights_of(model))


def test_bfloat16_rounds_each_weight_once(exported, tmp_path):
    written = export(random_model(GPT2), tmp_path, format="bfloat16")
    assert written.size == sum(2 * w.size for w in exported[1].values())
    rounded = {name: w.astype("bfloat16").astype("f4") for name, w in exported[1].items()}
    np.testing.assert_equal(load_gpt2(tmp_path), rounded)


def test_sharded_files_without_a_prefix_and_with_buffers_load(exported, folder):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    tensors = {name.removeprefix("transformer."): t for name, t in tensors.items()}
    tensors |= {"h.0.attn.bias": np.ones((1, 1, 4, 4)), "lm_head.weight": tensors["wte.weight"]}
    shards = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({n: t for n, t in tensors.items() if shards[n] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    np.testing.assert_equal(load_gpt2(folder), exported[1])

    (folder / "model-1.safetensors").unlink()
    with pytest.raises(UserError, match=r"model-1\.safetensors"):
        load_gpt2(folder)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: {k: v for k, v in t.items() if k != QKV}, f"lacks tensors: {QKV}"),
        (lambda t: t | {"score.weight": t[QKV]}, "unexpected tensors: score.weight"),
        (lambda t: t | {"lm_head.weight": -t["transformer.wte.weight"]}, "unexpected.*lm_head"),
        (lambda t: t | {QKV: t[QKV].T.copy()}, rf"misshapen tensors: {QKV} \(float32 \[96, 32\]"),
        (lambda t: t | {QKV: t[QKV].astype("i1")}, rf"{QKV} \(int8"),
    ],
)
def test_a_wrong_tensor_is_named(folder, edit, message):
    edit_tensors(folder, edit)
    with pytest.raises(UserError, match=message):
        load_gpt2(folder)


def test_cut_or_pickled_weights_are_refused(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match=r"Cannot read .*model\.safetensors"):
        load_gpt2(folder)
    path.rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="pickles"):
        load_gpt2(folder)


@pytest.mark.parametrize(
    ("config", "field", "value"),
    [
        (GPT2, "model_type", "bert"),
        (GPT2, "scale_attn_by_inverse_layer_idx", True),
        (GPT2, "activation_function", "quick_gelu"),
        (LLAMA, "rope_scaling", {"rope_type": "dynamic", "factor": 2.0}),
        (LLAMA, "rope_parameters", {"rope_type": "default", "partial_rotary_factor": 0.5}),
        (GPT2, "head_dim", 64),
        (GEMMA, "final_logit_softcapping", 30.0),
        (GEMMA, "layer_types", ["chunked_attention"] * 2),
        (LLAMA, "quantization_config", {"quant_method": "gptq"}),
        (VIT, "qkv_bias", False),
        (VIT, "image_size", [8, 16]),
    ],
)
def test_an_unsupported_config_field_is_named(tmp_path, config, field, value):
    (tmp_path / "config.json").write_text(json.dumps(configs.to_hf(config) | {field: value}))
    with pytest.raises(UserError, match=f"has {field}="):
        open_source(tmp_path)


@pytest.mark.parametrize(
    ("config", "fields", "message"),
    [
        (GPT2, {"n_layer": 10**6}, "n_layer=1000000.* limit of 1,000"),
        (GPT2, {"n_layer": 1000}, "28 tensors, which is too few for 1,000 layers"),
        (GPT2, {"n_layer": 2.5}, "n_layer=2.5.* whole number"),
        (GPT2, {"n_embd": 2**24}, "has misshapen tensors"),
        (GPT2, {"vocab_size": 10**9}, "has misshapen tensors"),
        (GPT2, {"n_positions": 10**30}, "limit of 1,000,000,000"),
        (QWEN_MOE, {"num_experts": 10**5}, "too few for . layers of 100,000 experts"),
        (QWEN_MOE, {"decoder_sparse_step": 0}, "field of the wrong kind"),
        (VIT, {"id2label": None, "num_labels": 10**9}, "num_labels=.* limit of 1,000,000"),
        (VIT, {"id2label": ["a"]}, "field of the wrong kind"),
    ],
)
def test_a_config_that_its_tensors_contradict_builds_no_model(
    folder, monkeypatch, config, fields, message
):
    monkeypatch.setattr("nnx_fp8.models.weights.blank_model_of", None)
    (folder / "config.json").write_text(json.dumps(configs.to_hf(config) | fields))
    with pytest.raises(UserError, match=message):
        open_source(folder).load(None)


def test_whole_numbers_may_be_written_with_a_point():
    theirs = configs.to_hf(GEMMA)
    pointed = json.loads(json.dumps(theirs), parse_int=float)
    assert repr(configs.from_hf(pointed).computation()["layers"]) == repr(GEMMA.layers)
    assert configs.from_hf(pointed) == configs.from_hf(theirs)


def test_the_wrong_class_and_an_unknown_name_are_explained(folder, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=r"Use GPT\.from_pretrained"):
        ViT.from_pretrained(folder)

    def not_found(*_, **__):
        raise OSError("401 Error\nRequest ID: 1\n\nThe model is gated.")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", not_found)
    said = r"no folder 'runs/typo'.*401 Error The model is gated\. If you .* give its folder"
    with pytest.raises(UserError, match=said):
        open_source("runs/typo")
    with pytest.raises(UserError, match=r"no folder './typo'\. Name"):
        open_source("./typo")
    (tmp_path / "runs/book/checkpoints").mkdir(parents=True)
    with pytest.raises(UserError, match="runs beside it are: runs/book"):
        open_source("runs/bok")


def test_a_vit_without_a_classifier_serves_only_under_a_new_head(tmp_path):
    stored, model = random_model(VIT), random_model(VIT, seed=1)
    images = ImageInfo(list("abcde"), [0.1, 0.2, 0.3], [0.4, 0.5, 0.6])
    export(stored, tmp_path, images=images)
    edit_tensors(tmp_path, lambda t: {k[4:]: v for k, v in t.items() if k.startswith("vit.")})
    source = open_source(tmp_path)
    assert source.images == images
    with pytest.raises(UserError, match="lacks tensors: classifier"):
        source.load_into(model)
    source.load_into(model, class_names=list("vwxyz"))
    np.testing.assert_equal(weights_of(model)["positions"], weights_of(stored)["positions"])


@pytest.mark.parametrize("spec", ["byte", {"kind": "char", "alphabet": "\n abé😀"}])
def test_our_tokenizers_are_exported_too(tmp_path, spec):
    tokenizer, text = load_tokenizer(spec), "a bé\n\n😀 a"
    export(random_model(GPT2), tmp_path, tokenizer=tokenizer)
    assert open_source(tmp_path).tokenizer.to_dict() == tokenizer.to_dict()
    theirs = load_tokenizer(tmp_path)
    assert theirs.encode(text).tolist() == tokenizer.encode(text).tolist()
    assert theirs.decode(theirs.encode(text)) == text


@pytest.mark.parametrize(
    ("config", "method"),
    [(replace(LLAMA, width=128, head_dim=64, hidden=128), "fp8"), (QWEN_MOE, "compressed-tensors")],
)
def test_an_fp8_export_loads_and_exports_to_the_same_bytes(tmp_path, config, method):
    model = random_model(config)
    written = export(model, tmp_path / "first", format="fp8")
    assert f"quant_method {method}" in str(written)
    name = "transformer.blocks.0.mlp.up.kernel"
    error = written.weights(name) - weights_of(model)[name]
    assert 0.02 < error.std() / weights_of(model)[name].std() < 0.03  # Three mantissa bits.
    for compressed in (False, True):
        loaded = GPT.from_pretrained(tmp_path / "first", recipe=None, compressed=compressed)
        assert bool(nnx.state(loaded, Compressed)) == compressed
        np.testing.assert_array_equal(weights_of(loaded)[name], written.weights(name))
        export(loaded, tmp_path / str(compressed), format="fp8")
        for file in (tmp_path / "first").iterdir():
            assert (tmp_path / str(compressed) / file.name).read_bytes() == file.read_bytes()


def fp8_schemes(strategy, **more):
    weights = {"type": "float", "num_bits": 8, "strategy": strategy, **more}
    groups = {"group_0": {"weights": weights, "targets": ["Linear"]}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["re:.*down"]}


@pytest.mark.parametrize(
    ("settings", "suffix", "block"),
    [
        ({"quant_method": "fp8", "weight_block_size": [32, 20]}, "_scale_inv", (32, 20)),
        ({"quant_method": "fp8", "weight_block_size": None}, "_scale_inv", ()),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "_scale", ()),
        (fp8_schemes("tensor"), "_scale", (99,)),
        (fp8_schemes("channel"), "_scale", (1, 99)),
        ({"quant_method": "fbgemm_fp8"}, "_scale", (1, 99)),
    ],
)
def test_each_fp8_format_loads_to_its_dequantized_weights(tmp_path, settings, suffix, block):
    rng, stored, real = np.random.default_rng(0), tmp_path / "fp8", tmp_path / "real"
    export(random_model(replace(LLAMA, layers=1)), real)
    shutil.copytree(real, stored)
    fp8_tensors, tensors = {}, load_file(real / "model.safetensors")
    for name, weight in tensors.items():
        if "_proj" in name and "down" not in name:
            grid = [-(-side // size) for side, size in zip(weight.shape, block, strict=False)]
            # No value reaches 448 and no scale is a power of two, so a second rounding would show.
            scale = np.asarray(rng.uniform(0.01, 0.02, grid), "bfloat16")
            data = (weight * 70).astype("float8_e4m3fn")
            spread = np.kron(scale.astype("f4"), np.ones((*block, 99, 99)[:2], "f4"))
            tensors[name] = data.astype("f4") * spread[: data.shape[0], : data.shape[1]]
            fp8_tensors |= {name: data, name + suffix: scale}
            for unused in ("input_scale", "output_scale"):
                fp8_tensors[name.replace("weight", unused)] = np.array(3, "f4")
    fp8_tensors["model.layers.0.self_attn.kv_scale"] = np.array(3, "f4")
    save_file(tensors, real / "model.safetensors")
    save_file(tensors | fp8_tensors, stored / "model.safetensors")
    edit_config(stored, quantization_config=settings)

    expected, ids = GPT.from_pretrained(real, recipe=None), random_batch(LLAMA)["inputs"]
    kept = GPT.from_pretrained(stored, recipe=None, compressed=True)
    assert len(nnx.to_flat_state(nnx.state(kept, Compressed))) == 3
    np.testing.assert_allclose(logits_of(kept, ids), logits_of(expected, ids), atol=1e-5)
    for model in (kept, GPT.from_pretrained(stored, recipe=None)):
        np.testing.assert_equal(weights_of(model), weights_of(expected))

    if not block:  # Queries, keys and values each keep their own scale, in an export too.
        written = export(kept, tmp_path / "again", format="fp8")
        name = "transformer.blocks.0.attention.qkv.kernel"
        np.testing.assert_array_equal(written.weights(name), weights_of(expected)[name])

    scale = fp8_tensors.pop(name := "model.layers.0.mlp.up_proj.weight" + suffix)
    save_file(tensors | fp8_tensors | {name: scale.astype("u1")}, stored / "model.safetensors")
    with pytest.raises(UserError, match=r"scales of .*up_proj\.weight \(uint8"):
        GPT.from_pretrained(stored)
    save_file(tensors | fp8_tensors, stored / "model.safetensors")
    with pytest.raises(UserError, match=r"up_proj\.weight .*with no scale"):
        GPT.from_pretrained(stored)


@pytest.mark.parametrize("shard", ["../model.safetensors", "/model.safetensors", "a\\..\\..\\b"])
def test_a_shard_outside_the_folder_is_refused(folder, shard):
    (folder / "model.safetensors").rename(folder.parent / "model.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {QKV: shard}}))
    with pytest.raises(UserError, match="outside its folder"):
        open_source(folder).check_weights()


def test_other_spellings_of_one_model_load(exported, folder):
    edit_tensors(
        folder, lambda t: {k.replace("transformer.wte", "lm_head"): v for k, v in t.items()}
    )
    edit_config(folder, n_head=12, num_attention_heads=4)
    assert open_source(folder).config.heads == 4
    np.testing.assert_equal(load_gpt2(folder), exported[1])


def test_an_export_merges_adapters_and_refuses_other_parameters(tmp_path):
    model, ids = random_model(replace(LLAMA, scan_layers=True)), random_batch(LLAMA)["inputs"]
    add_lora(model, 2, alpha=5, rngs=nnx.Rngs(0))
    nnx.update(model, jax.tree.map(lambda x: x + 0.05, nnx.state(model, nnx.LoRAParam)))
    export(model, tmp_path / "merged")
    merged = GPT.from_pretrained(tmp_path / "merged", recipe=None)
    np.testing.assert_allclose(logits_of(merged, ids), logits_of(model, ids), atol=1e-4)
    assert abs(logits_of(merged, ids) - logits_of(random_model(LLAMA), ids)).max() > 0.1

    layer = nnx.LoRALinear(48, 32, lora_rank=2, use_bias=False, rngs=nnx.Rngs(0))
    merged.transformer.blocks[1].mlp.down = layer
    with pytest.raises(UserError, match=r"no place for: transformer\.blocks\.1\.mlp\.down\.lora"):
        export(merged, tmp_path / "dropped")


@pytest.mark.parametrize(
    ("config", "format", "message"),
    [
        (replace(MOE, expert_weights="raw"), "float32", "no equivalent.*mixtral.*expert_weights"),
        (replace(GPT2, kv_heads=2), "float32", "no equivalent.*kv_heads=2"),
        (replace(GPT2, positions="rotary"), "float32", "no equivalent.*norm=layernorm"),
        (VIT, "fp8", "Only language models"),
        (GPT2, "int8", "float32, bfloat16, fp8"),
    ],
)
def test_what_has_no_hugging_face_form_is_refused(tmp_path, config, format, message):
    with pytest.raises(UserError, match=message):
        check_export(config, tmp_path, format)


def test_an_export_replaces_nothing_and_leaves_nothing_half_done(tmp_path):
    model = random_model(GPT2)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="not an empty folder"):
        export(model, tmp_path)
    with pytest.raises(UserError, match="Cannot write"):
        export(model, tmp_path / "notes.txt" / "model")
    weights = weights_of(model) | {"transformer.norm.bias": np.full(32, np.nan)}
    set_weights(model, weights.get)
    with pytest.raises(UserError, match=r"transformer\.norm\.bias is not finite"):
        export(model, tmp_path / "model")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_an_export_fills_an_empty_folder_and_does_not_replace_it(tmp_path, monkeypatch):
    (folder := tmp_path / "private").mkdir(0o700)
    monkeypatch.chdir(folder)
    before = folder.stat()
    export(random_model(GPT2), ".")
    assert sorted(path.name for path in Path().iterdir()) == ["config.json", "model.safetensors"]
    assert (folder.stat().st_ino, folder.stat().st_mode) == (before.st_ino, before.st_mode)
