"""The image families against transformers itself, in both directions and at other sizes."""

import numpy as np
import pytest
from flax import nnx
from PIL import Image
from zoo import logits_of

import nnx_fp8 as fp8
from nnx_fp8.models import ViT, export, open_source

pytestmark = pytest.mark.transformers

SIZES = {"image_size": 10, "patch_size": 2, "hidden_size": 16, "num_attention_heads": 2}
SIZES |= {"num_hidden_layers": 2, "num_labels": 5, "layer_norm_eps": 1e-3}
MODELS = {
    "ViTForImageClassification": {"intermediate_size": 24},
    "DeiTForImageClassification": {"intermediate_size": 24},
    "DeiTForImageClassificationWithTeacher": {"intermediate_size": 24},
    "DeiTModel": {"intermediate_size": 24},
    "Dinov2ForImageClassification": {"mlp_ratio": 3, "use_mask_token": False},
    "Dinov2Model": {"use_swiglu_ffn": True},
    "Dinov2WithRegistersForImageClassification": {"num_register_tokens": 3, "use_swiglu_ffn": True},
}
tokens_of = nnx.jit(lambda model, images: model.features(images, all_tokens=True))


def assert_same_output(ours, theirs):
    import torch

    size = ours.config.image_size
    images = np.random.default_rng(0).normal(size=(2, size, size, 3)).astype(np.float32)
    asked = {} if "dino" in theirs.config.model_type else {"interpolate_pos_encoding": True}
    with torch.no_grad():
        output = theirs(torch.tensor(images).permute(0, 3, 1, 2), **asked)
    if ours.config.classes:
        np.testing.assert_allclose(logits_of(ours, images), output.logits, atol=1e-4)
    else:
        np.testing.assert_allclose(tokens_of(ours, images), output.last_hidden_state, atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_each_form_loads_and_goes_back_at_any_size(tmp_path, name):
    import torch
    import transformers

    kind = getattr(transformers, name)
    theirs = kind(kind.config_class(**SIZES, **MODELS[name])).eval()
    torch.manual_seed(0)
    for path, p in theirs.named_parameters():
        spread = p[0].numel() ** -0.5 if p.ndim in (2, 4) else 0.5
        p.data = torch.randn_like(p) * spread + ("norm" in path and "weight" in path)
    theirs.save_pretrained(tmp_path / "theirs")

    for size in (None, 6, 16) if "Registers" in name or "ViT" in name else (None, 6):
        ours = ViT.from_pretrained(tmp_path / "theirs", recipe=None, image_size=size)
        assert_same_output(ours, theirs)
        if size == 6 and name == "Dinov2ForImageClassification":
            fp8.add_lora(ours, 2, rngs=nnx.Rngs(0))
            for _, factor in nnx.to_flat_state(nnx.state(ours, nnx.LoRAParam)):
                factor[...] += 0.05
        export(ours, folder := tmp_path / str(size))
        auto = "AutoModelForImageClassification" if ours.config.classes else "AutoModel"
        options = {"add_pooling_layer": False} if name == "DeiTModel" else {}
        again, report = getattr(transformers, auto).from_pretrained(
            folder, output_loading_info=True, **options
        )
        assert type(again) is kind and not any(report.values()), report
        assert again.config.image_size == (size or 10)
        assert_same_output(ours, again)


@pytest.mark.download
def test_the_real_dinov2_gives_their_features_of_a_photo():
    import torch
    import transformers
    from sklearn.datasets import load_sample_image

    name, photo = "facebook/dinov2-small", load_sample_image("china.jpg")
    processor = transformers.BitImageProcessorPil.from_pretrained(name)
    pixels = processor(Image.fromarray(photo), return_tensors="pt").pixel_values
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(name)(pixels).last_hidden_state
    ours = open_source(name).load(None, scan_layers=True)
    found = tokens_of(ours, pixels.permute(0, 2, 3, 1).numpy())
    np.testing.assert_allclose(found, expected, atol=1e-3)
    print("largest error", np.abs(found - expected.numpy()).max())
