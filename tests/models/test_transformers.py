"""Both directions against transformers itself, on small random models."""

from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from zoo import GPT2, LLAMA, VIT, logits_of, random_batch, random_model, replace, weights_of

import nnx_fp8 as fp8
from nnx_fp8.data import load_tokenizer
from nnx_fp8.models import GPT, ViT, export, generate, open_source
from nnx_fp8.models.hf import configs
from nnx_fp8.models.io.loading import ImageInfo
from nnx_fp8.models.weights import set_weights

pytestmark = [pytest.mark.transformers, pytest.mark.filterwarnings("ignore:You passed `quant")]

STRETCHED = replace(LLAMA, tie_head=True, bias=True, rope_stretch=4.0, rope_context=100)
CONFIGS = {
    "gpt2": GPT2,
    "gpt2-untied": replace(GPT2, tie_head=False, activation="relu", hidden=40, scan_layers=True),
    "llama": LLAMA,
    "llama3.1": STRETCHED,
    "vit": VIT,
}


@pytest.fixture(scope="module")
def transformers():
    import transformers

    return transformers


def load(transformers, folder, config, dtype="float32"):
    auto = "AutoModelForImageClassification" if config is VIT else "AutoModelForCausalLM"
    options = {"dtype": dtype, "output_loading_info": True}
    # By default they also round the activations. A GPT-2's own config must ask them not to.
    if "compressed-tensors" in (folder / "config.json").read_text() and config.gated:
        options["quantization_config"] = transformers.CompressedTensorsConfig(dequantize=True)
    model, report = getattr(transformers, auto).from_pretrained(folder, **options)
    assert not any(report.values()), report
    return model


def assert_same_logits(ours, theirs):
    import torch

    inputs = next(iter(random_batch(ours.config).values()))
    tensor = torch.tensor(inputs)
    with torch.no_grad():
        expected = theirs(tensor.permute(0, 3, 1, 2) if ours.config is VIT else tensor).logits
    np.testing.assert_allclose(logits_of(ours, inputs), expected, atol=1e-4)


@pytest.mark.parametrize("name", CONFIGS)
def test_they_give_our_logits_and_we_load_what_they_save(transformers, tmp_path, name):
    config = CONFIGS[name]
    model = random_model(config)
    export(model, tmp_path / "ours")
    theirs = load(transformers, tmp_path / "ours", config)
    assert_same_logits(model, theirs)

    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="10kB")
    assert (tmp_path / "theirs" / "model.safetensors.index.json").exists()
    loaded = (ViT if config is VIT else GPT).from_pretrained(tmp_path / "theirs", recipe=None)
    assert loaded.config.computation() == config.computation()
    np.testing.assert_equal(weights_of(loaded), weights_of(model))


@pytest.mark.parametrize("name", ["gpt2", "llama", "vit"])
def test_bfloat16_gives_the_logits_of_our_rounded_weights(transformers, tmp_path, name):
    model = random_model(CONFIGS[name])
    export(model, tmp_path, format="bfloat16")
    rounded = {name: w.astype(ml_dtypes.bfloat16) for name, w in weights_of(model).items()}
    set_weights(model, rounded.get)
    assert_same_logits(model, load(transformers, tmp_path, CONFIGS[name]))


def test_fp8_gives_the_logits_of_our_dequantized_weights(transformers, tmp_path):
    import safetensors.torch
    import torch

    config = replace(LLAMA, width=256, hidden=384)
    model = random_model(config)
    original = weights_of(model)["transformer.blocks.0.attention.out.kernel"].T
    written = export(model, tmp_path, format="fp8")
    set_weights(model, written.weights)
    assert_same_logits(model, load(transformers, tmp_path, config))

    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert len(written.fp8_layers) == 14
    for layer in written.fp8_layers:
        weight, scale = tensors[f"{layer}.weight"], tensors[f"{layer}.weight_scale_inv"]
        assert (weight.dtype, scale.dtype) == (torch.float8_e4m3fn, torch.float32)
        assert (weight.nbytes + scale.nbytes) / (2 * weight.numel()) < 0.501
    amaxes = np.abs(original).reshape(2, 128, 2, 128).max(axis=(1, 3))
    scale = tensors["model.layers.0.self_attn.o_proj.weight_scale_inv"]
    np.testing.assert_allclose(scale, amaxes / 448, rtol=1e-6)


def test_on_a_gpu_they_would_build_fp8_layers_for_just_our_fp8_tensors(transformers, tmp_path):
    """On a CPU they dequantize while loading, which never consults the list of kept layers."""
    from transformers.integrations.finegrained_fp8 import FP8Linear, replace_with_fp8_linear

    written = export(random_model(replace(LLAMA, width=256, hidden=128)), tmp_path, format="fp8")
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    settings = transformers.FineGrainedFP8Config.from_dict(config.quantization_config)
    model = transformers.LlamaForCausalLM(config)
    replace_with_fp8_linear(model, settings.modules_to_not_convert, settings, pre_quantized=True)
    built = [name for name, layer in model.named_modules() if isinstance(layer, FP8Linear)]
    assert sorted(built) == sorted(written.fp8_layers)


@pytest.mark.parametrize("config", [GPT2, LLAMA], ids=["gpt2", "llama"])
@pytest.mark.parametrize("spec", ["byte", {"kind": "char", "alphabet": "\n .abé😀"}])
def test_they_read_our_tokenizers(transformers, tmp_path, config, spec):
    tokenizer, text = load_tokenizer(spec), " a bé .\n\n😀 a"
    export(random_model(config), tmp_path, tokenizer=tokenizer)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert theirs.encode(text) == tokenizer.encode(text).tolist()
    assert theirs.decode(theirs.encode(text)) == text


def test_they_read_our_classes_and_normalization(transformers, tmp_path):
    images = ImageInfo(list("abcde"), [0.1, 0.2, 0.3], [0.4, 0.5, 0.6])
    export(random_model(VIT), tmp_path, images=images)
    assert transformers.AutoConfig.from_pretrained(tmp_path).id2label == dict(enumerate("abcde"))
    # Of a wide picture, training sees the middle. So must they.
    pixels = np.random.default_rng(0).integers(256, size=(8, 20, 3), dtype=np.uint8)
    processor = auto_image_processor(tmp_path)
    theirs = processor(pixels, return_tensors="np").pixel_values[0].transpose(1, 2, 0)
    np.testing.assert_allclose(
        theirs, (pixels[:, 6:14] / 255 - images.mean) / images.std, atol=1e-5
    )
    np.testing.assert_allclose(open_source(tmp_path).prepare_image(pixels), theirs, atol=1e-5)

    processor = transformers.ViTImageProcessorPil(size={"height": 8, "width": 8}, resample=3)
    processor.save_pretrained(tmp_path)
    squeezed = processor(pixels, return_tensors="np").pixel_values[0].transpose(1, 2, 0)
    np.testing.assert_allclose(open_source(tmp_path).prepare_image(pixels), squeezed, atol=1e-5)


def auto_image_processor(folder):
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(folder, backend="pil")


SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
    "eos_token_id": None,
}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "head_dim": 12}
MIXED = ["full_attention", "sliding_attention"]
FAMILIES = {
    "llama": ("Llama", {"head_dim": 12, "attention_bias": True}),
    "mistral": ("Mistral", {"head_dim": 12, "sliding_window": 5}),
    "ministral": ("Ministral", {"head_dim": 12, "sliding_window": 5, "layer_types": MIXED}),
    "qwen2": ("Qwen2", WINDOW | {"max_window_layers": 1}),
    "qwen3": ("Qwen3", {"head_dim": 12, "sliding_window": 5, "tie_word_embeddings": True}),
    "qwen3_moe": ("Qwen3Moe", EXPERTS | WINDOW | {"norm_topk_prob": True}),
    "qwen3_moe, partly dense": ("Qwen3Moe", EXPERTS | {"decoder_sparse_step": 2}),
    "gemma3": (
        "Gemma3Text",
        {
            "head_dim": 12,
            "query_pre_attn_scalar": 20,
            "sliding_window": 5,
            "sliding_window_pattern": 2,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
}


def their_random_model(transformers, name, **changes):
    import torch

    kind, fields = FAMILIES[name]
    config = getattr(transformers, f"{kind}Config")(**SIZES | fields | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    torch.manual_seed(0)
    for name, p in model.named_parameters():
        p.data = torch.randn_like(p) * (p.shape[-1] ** -0.5 if p.ndim > 1 else 0.3) + (
            "norm" in name
        )
    return model


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_loads_generates_and_goes_back(transformers, tmp_path, monkeypatch, name):
    import torch

    if name == "ministral":  # The manual's example of adding a family.
        page, added = (Path(__file__).parents[2] / "docs/architecture.md").read_text("utf-8"), {}
        exec(page.partition("```python")[2].partition("```")[0], added)
        monkeypatch.setitem(configs.all_families(), name, added["FAMILY"])

    theirs = their_random_model(transformers, name)
    theirs.save_pretrained(tmp_path / "theirs", save_original_format="dense" in name)
    source, prompt = open_source(tmp_path / "theirs"), [3, 1, 4, 1, 5, 9, 2, 6]
    greedy = theirs.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[0, 8:]
    for scan in {False, source.can_scan}:
        ours = source.load(None, scan_layers=scan)
        assert_same_logits(ours, theirs)
        assert generate(ours, prompt, 12, temperature=0).tolist() == greedy.tolist()

    fp8.add_lora(ours, 2, rngs=nnx.Rngs(0))
    nnx.update(ours, jax.tree.map(lambda x: x + 0.02, nnx.state(ours, nnx.LoRAParam)))
    export(ours, tmp_path / "ours")
    again = load(transformers, tmp_path / "ours", ours.config)
    assert type(again) is type(theirs)
    assert_same_logits(ours, again)

    export(ours, tmp_path / "fp8", format="fp8")
    rounded = GPT.from_pretrained(tmp_path / "fp8", recipe=None)
    assert_same_logits(rounded, load(transformers, tmp_path / "fp8", ours.config))


@pytest.mark.parametrize("name", ["gpt2", "experts"])
def test_gpt2_and_blocks_of_experts_have_fp8_forms_too(transformers, tmp_path, name):
    sizes = {"width": 128, "hidden": 128, "head_dim": 64, "experts": 2, "qk_norm": True}
    model = random_model(GPT2 if name == "gpt2" else replace(LLAMA, **sizes))
    set_weights(model, export(model, tmp_path, format="fp8").weights)
    assert_same_logits(model, load(transformers, tmp_path, model.config))
