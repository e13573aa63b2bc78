"""Both directions against transformers itself, on small random models."""

import ml_dtypes
import numpy as np
import pytest
from zoo import GPT2, LLAMA, VIT, logits_of, random_batch, random_model, replace, weights_of

from nnx_fp8.data import load_tokenizer
from nnx_fp8.models import GPT, ViT, export
from nnx_fp8.models.loading import ImageInfo
from nnx_fp8.models.weights import set_weights

pytestmark = pytest.mark.transformers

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
    model, report = getattr(transformers, auto).from_pretrained(
        folder, dtype=dtype, output_loading_info=True
    )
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
    assert loaded.config == replace(config, hidden=config.hidden_size, scan_layers=False)
    np.testing.assert_equal(weights_of(loaded), weights_of(model))


@pytest.mark.parametrize("name", ["gpt2", "llama", "vit"])
def test_bfloat16_gives_the_logits_of_our_rounded_weights(transformers, tmp_path, name):
    model = random_model(CONFIGS[name])
    export(model, tmp_path, format="bfloat16")
    rounded = {name: w.astype(ml_dtypes.bfloat16) for name, w in weights_of(model).items()}
    set_weights(model, rounded.get)
    assert_same_logits(model, load(transformers, tmp_path, CONFIGS[name]))


@pytest.mark.parametrize(("hidden", "fp8_layers"), [(384, 14), (192, 8)])
def test_fp8_gives_the_logits_of_our_dequantized_weights(
    transformers, tmp_path, hidden, fp8_layers
):
    import safetensors.torch
    import torch

    config = replace(LLAMA, width=256, hidden=hidden)
    model = random_model(config)
    original = weights_of(model)["transformer.blocks.0.attention.out.kernel"].T
    written = export(model, tmp_path, format="fp8")
    set_weights(model, written.weights)
    assert_same_logits(model, load(transformers, tmp_path, config))

    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert len(written.fp8_layers) == fp8_layers
    for layer in written.fp8_layers:
        weight, scale = tensors[f"{layer}.weight"], tensors[f"{layer}.weight_scale_inv"]
        assert (weight.dtype, scale.dtype) == (torch.float8_e4m3fn, torch.float32)
        assert (weight.nbytes + scale.nbytes) / (2 * weight.numel()) < 0.501
    for layer in written.bf16_layers:
        assert tensors[f"{layer}.weight"].dtype == torch.bfloat16
    amaxes = np.abs(original).reshape(2, 128, 2, 128).max(axis=(1, 3))
    scale = tensors["model.layers.0.self_attn.o_proj.weight_scale_inv"]
    np.testing.assert_allclose(scale, amaxes / 448, rtol=1e-6)


def test_on_a_gpu_they_would_build_fp8_layers_for_just_our_fp8_tensors(transformers, tmp_path):
    """On a CPU they dequantize while loading, which never consults the list of kept layers."""
    from transformers.integrations.finegrained_fp8 import FP8Linear, replace_with_fp8_linear

    written = export(random_model(replace(LLAMA, width=256, hidden=192)), tmp_path, format="fp8")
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
    pixels = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    processor = transformers.ViTImageProcessorPil.from_pretrained(tmp_path)
    theirs = processor(pixels, return_tensors="np").pixel_values[0].transpose(1, 2, 0)
    np.testing.assert_allclose(theirs, (pixels / 255 - images.mean) / images.std, atol=1e-5)
