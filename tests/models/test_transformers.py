"""Both directions against transformers itself, on small random models."""

import copy
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
from families import FILES, LONGROPE, ORIGINAL, SIZES, YARN
from flax import nnx
from zoo import GPT2, LLAMA, VIT, logits_of, random_batch, random_model, replace, weights_of

import nnx_fp8 as fp8
from nnx_fp8.data import load_tokenizer
from nnx_fp8.models import GPT, ViT, export, generate, open_source, targets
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

    if name in FILES:
        config = transformers.AutoConfig.for_model(**copy.deepcopy(FILES[name] | changes))
    else:
        kind, fields = FAMILIES[name]
        config = getattr(transformers, f"{kind}Config")(**copy.deepcopy(SIZES | fields | changes))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    torch.manual_seed(0)
    for name, p in model.named_parameters():
        middle = p.data if "norm" in name else 0  # 1, or 0 where the norm adds the 1 itself.
        p.data = torch.randn_like(p) * (p.shape[-1] ** -0.5 if p.ndim > 1 else 0.3) + middle
    return model


def assert_each_packed_document_has_its_own_loss(ours, theirs):
    """The second is beyond the window and the original context, and the others are not."""
    import torch

    documents = [np.random.default_rng(n).integers(50, size=n + 1) for n in (3, 17, 12)]
    with torch.no_grad():
        tensors = (torch.tensor(ids[None]) for ids in documents)
        logits = ((theirs(ids[:, :-1]).logits[0], ids[0, 1:]) for ids in tensors)
        expected = [torch.nn.functional.cross_entropy(*pair).item() for pair in logits]
    batch = {
        "inputs": np.concatenate([ids[:-1] for ids in documents])[None],
        "targets": np.concatenate([ids[1:] for ids in documents])[None],
        "positions": np.r_[:3, :17, :12][None],
    }
    score, numbers = nnx.jit(GPT.score), np.arange(3).repeat([3, 17, 12])[None]
    sums = (score(ours, batch | {"mask": np.float32(numbers == i)}) for i in range(3))
    np.testing.assert_allclose([s["loss"] / s["count"] for s in sums], expected, atol=1e-4)


@pytest.mark.parametrize("name", [*FAMILIES, *FILES])
def test_each_family_loads_generates_and_goes_back(transformers, tmp_path, monkeypatch, name):
    import torch

    if name == "ministral":  # The manual's example of adding a family.
        page, added = (Path(__file__).parents[2] / "docs/architecture.md").read_text("utf-8"), {}
        exec(page.rpartition("```python")[2].partition("```")[0], added)
        monkeypatch.setitem(configs.all_families(), name, added["FAMILY"])

    theirs = their_random_model(transformers, name)
    as_published = name in ("qwen3_moe, partly dense", "mixtral")
    theirs.save_pretrained(tmp_path / "theirs", save_original_format=as_published)
    source, prompt = open_source(tmp_path / "theirs"), [3, 1, 4, 1, 5, 9, 2, 6]
    greedy = theirs.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[0, 8:]
    for scan in {False, source.can_scan}:
        ours = source.load(None, scan_layers=scan)
        assert_same_logits(ours, theirs)
        if name not in FILES or scan != ("moe" in name):  # Each layout once is enough for these.
            assert generate(ours, prompt, 12, temperature=0).tolist() == greedy.tolist()
    if name in FILES:
        assert_each_packed_document_has_its_own_loss(ours, theirs)

    fp8.add_lora(ours, 2, rngs=nnx.Rngs(0))
    nnx.update(ours, jax.tree.map(lambda x: x + 0.02, nnx.state(ours, nnx.LoRAParam)))
    export(ours, tmp_path / "ours")
    again = load(transformers, tmp_path / "ours", ours.config)
    assert type(again) is type(theirs)
    assert_same_logits(ours, again)

    export(ours, tmp_path / "fp8", format="fp8")
    rounded = GPT.from_pretrained(tmp_path / "fp8", recipe=None)
    assert_same_logits(rounded, load(transformers, tmp_path / "fp8", ours.config))


ROPES = {
    "llama": {"rope_type": "longrope", "factor": 3.0, **ORIGINAL}
    | {name: 2 * factors for name, factors in LONGROPE.items()},
    "qwen3": {"rope_type": "yarn", "factor": 4.0},  # The original context is then the longest.
    "qwen2": YARN | {"factor": None},
    "gemma3": YARN,
    "phi3": {"type": "su", "attention_factor": 1.3, **LONGROPE},
}


@pytest.mark.parametrize("name", ROPES)
def test_yarn_and_longrope_in_other_families_and_spellings(transformers, tmp_path, name):
    theirs = their_random_model(transformers, name, rope_scaling=ROPES[name])
    theirs.save_pretrained(tmp_path / "theirs")
    ours = GPT.from_pretrained(tmp_path / "theirs", recipe=None)
    assert_same_logits(ours, theirs)
    export(ours, tmp_path / "ours")
    assert_same_logits(ours, load(transformers, tmp_path / "ours", ours.config))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("mixtral", "q_proj o_proj"),
        ("phi3", "qkv_proj gate_up_proj down_proj"),
        ("olmo2", "k_proj up_proj"),
        ("qwen3_5_moe_text", "q_proj in_proj_qkv in_proj_z out_proj"),
    ],
)
def test_adapters_go_to_peft_and_come_from_it(transformers, tmp_path, name, layers):
    import peft
    import torch

    their_random_model(transformers, name).save_pretrained(base := tmp_path / "base")
    ours = open_source(base).load(None, scan_layers=True)
    parts = targets.adapted_parts(ours, [layers, "shared" * ("moe" in name)])
    whole = ["*.router.*", "*.conv"] * ("moe" in name)
    fp8.add_lora(ours, 2, include=list(parts), trainable=whole, rngs=nnx.Rngs(0))
    for i, (_, param) in enumerate(nnx.to_flat_state(nnx.state(ours, nnx.Param))):
        param[...] += np.random.default_rng(i).normal(0, 0.05, param.shape).astype("f4")
    export(ours, tmp_path / "ours", format="peft")
    plain = load(transformers, base, ours.config)
    assert_same_logits(ours, peft.PeftModel.from_pretrained(plain, tmp_path / "ours"))

    small = ["in_proj_a", "shared_expert_gate"] * ("moe" in name)  # We never adapt these.
    settings = peft.LoraConfig(r=3, target_modules=[*layers.split(), *small])
    theirs = peft.get_peft_model(load(transformers, base, ours.config), settings)
    for p in theirs.parameters():
        p.data += 0.05 * torch.randn_like(p) * p.requires_grad
    theirs.save_pretrained(tmp_path / "theirs")
    assert_same_logits(open_source(tmp_path / "theirs").load(None, scan_layers=True), theirs)


@pytest.mark.parametrize("name", FILES)
def test_what_a_file_leaves_out_has_their_default(transformers, name):
    theirs = transformers.AutoConfig.for_model(name).to_dict()
    bare, whole = (configs.from_hf(file).computation() for file in ({"model_type": name}, theirs))
    assert bare == whole


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("gemma2", "gemma3_text"),
        ("gemma4", "gemma3_text"),
        ("gpt_oss", "mixtral"),
        ("deepseek_v3", "qwen3_moe"),
        ("qwen2_moe", "qwen3_moe"),
        ("qwen3_next", "qwen3_5_moe_text"),
        ("granite", "llama"),
        ("phi", "phi3"),
        ("gptj", "gpt2"),
        ("vit_mae", "vit"),
    ],
)
def test_a_refusal_names_the_nearest_family(transformers, name, nearest):
    theirs = transformers.AutoConfig.for_model(name).to_dict()
    with pytest.raises(fp8.UserError, match=rf"nearest family that loads is {nearest}\..*convert"):
        configs.from_hf(theirs)


@pytest.mark.parametrize("name", ["gpt2", "experts"])
def test_gpt2_and_blocks_of_experts_have_fp8_forms_too(transformers, tmp_path, name):
    sizes = {"width": 128, "hidden": 128, "head_dim": 64, "experts": 2, "qk_norm": True}
    model = random_model(GPT2 if name == "gpt2" else replace(LLAMA, **sizes))
    set_weights(model, export(model, tmp_path, format="fp8").weights)
    assert_same_logits(model, load(transformers, tmp_path, model.config))
