"""Export, and loading what it wrote, whole or spoiled. test_transformers.py has the oracle."""

import json
import shutil

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from zoo import GPT2, LLAMA, MOE, VIT, random_model, replace, weights_of

from nnx_fp8 import UserError
from nnx_fp8.data import load_tokenizer
from nnx_fp8.models import GPT, ViT, export, hf_config, open_source
from nnx_fp8.models.exporting import check_export
from nnx_fp8.models.loading import ImageInfo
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


def load_gpt2(folder):
    model = random_model(GPT2, seed=1)
    open_source(folder).load_into(model)
    return weights_of(model)


@pytest.mark.parametrize(
    ("cls", "config"),
    [
        (GPT, replace(GPT2, hidden=40)),
        (GPT, replace(LLAMA, scan_layers=True, bias=True, rope_stretch=8.0, rope_context=32)),
        (ViT, replace(VIT, hidden=24)),
    ],
    ids=["gpt2", "llama", "vit"],
)
def test_an_export_loads_again(tmp_path, cls, config):
    model = random_model(config)
    export(model, tmp_path)
    loaded = cls.from_pretrained(tmp_path, recipe="rowwise")
    assert (loaded.config, loaded.recipe.name) == (replace(config, scan_layers=False), "rowwise")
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
        (lambda t: t | {QKV: t[QKV].T.copy()}, rf"misshapen tensors: {QKV} \(F32 \[96, 32\]"),
        (lambda t: t | {QKV: t[QKV].astype("i1")}, rf"{QKV} \(I8"),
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
        (LLAMA, "rope_scaling", {"rope_type": "yarn", "factor": 2.0}),
        (LLAMA, "rope_parameters", {"rope_type": "default", "partial_rotary_factor": 0.5}),
        (LLAMA, "head_dim", 64),
        (LLAMA, "mlp_bias", True),
        (LLAMA, "quantization_config", {"quant_method": "gptq"}),
        (VIT, "qkv_bias", False),
        (VIT, "image_size", [8, 16]),
    ],
)
def test_an_unsupported_config_field_is_named(tmp_path, config, field, value):
    (tmp_path / "config.json").write_text(json.dumps(hf_config.to_hf(config) | {field: value}))
    with pytest.raises(UserError, match=f"has {field}="):
        open_source(tmp_path)


def test_the_wrong_class_and_an_unknown_name_are_explained(folder, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=r"Use GPT\.from_pretrained"):
        ViT.from_pretrained(folder)

    def not_found(*_, **__):
        raise OSError("404 Not Found\nRequest ID: 1")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", not_found)
    with pytest.raises(UserError, match=r"no folder 'runs/typo'.*404 Not Found$"):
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


def test_layers_that_vllm_fuses_share_a_precision(tmp_path):
    model = random_model(replace(LLAMA, layers=1, width=128, hidden=256))  # k and v are 64 wide.
    written = export(model, tmp_path, format="fp8")
    kept = [f"model.layers.0.self_attn.{name}_proj" for name in "qkv"]
    assert written.bf16_layers == kept and len(written.fp8_layers) == 4
    assert "3 stay bf16 (q_proj, k_proj, v_proj)" in str(written)
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert settings["ignored_layers"] == settings["modules_to_not_convert"] == ["lm_head", *kept]
    name = "transformer.blocks.0.mlp.up.kernel"
    error = written.weights(name) - weights_of(model)[name]
    assert 0.02 < error.std() / weights_of(model)[name].std() < 0.03  # Three mantissa bits.


def test_with_no_layer_for_fp8_an_export_says_that_it_is_plain_bf16(tmp_path):
    assert "plain bf16" in str(export(random_model(LLAMA), tmp_path, format="fp8"))
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())


@pytest.mark.parametrize(
    ("config", "format", "message"),
    [
        (MOE, "float32", "no equivalent.*experts=4"),
        (replace(GPT2, kv_heads=2), "float32", "no equivalent.*kv_heads=2"),
        (replace(GPT2, positions="rotary"), "float32", "no equivalent.*norm=layernorm"),
        (GPT2, "fp8", "Only Llama"),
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
