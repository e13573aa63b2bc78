"""Small zoo models with random weights, for tests."""

import dataclasses
import zlib

import numpy as np
from flax import nnx

from nnx_fp8.models import GPT_PRESETS, GPTConfig, ViTConfig
from nnx_fp8.models.variant import Variant
from nnx_fp8.models.weights import blank_model, get_weights, set_weights, weight_shapes

replace = dataclasses.replace

GPT2 = GPTConfig(vocab_size=50, context=16, layers=2, heads=4, width=32)
LLAMA = replace(GPT_PRESETS["llama-tiny"], vocab_size=50, context=16, layers=2, width=32, hidden=48)
MOE = replace(LLAMA, layers=1, experts=4)
QWEN_MOE = replace(LLAMA, experts=3, qk_norm=True, head_dim=12, dense_layers=(1,), dense_hidden=40)
GEMMA = replace(
    LLAMA,
    **dict.fromkeys(("qk_norm", "post_norms", "scale_embeddings", "tie_head"), True),
    norm="rmsnorm_offset",
    head_dim=12,
    score_size=20,
    window=5,
    global_layers=(1,),
    window_rope_base=50.0,
)
VIT = ViTConfig(image_size=8, patch_size=4, channels=3, classes=5, layers=2, heads=2, width=16)
DINOV2 = replace(VIT, variant=Variant(layer_scale=True, mask_token=True, readout="class_and_mean"))
DEIT = replace(VIT, variant=Variant(distillation_token=True, readout="two_heads"))


def random_model(config, recipe=None, seed=0, mesh=None):
    """Every parameter is random and large enough to matter, biases and norms included."""

    def draw(name):
        shape = weight_shapes(config)[name]
        values = np.random.default_rng([seed, zlib.crc32(name.encode())]).normal(size=shape)
        if name.endswith("kernel"):
            return values / np.sqrt(shape[-2])
        return 0.3 * values + name.endswith("scale")

    model = blank_model(config, recipe, mesh)
    set_weights(model, draw)
    return model


def weights_of(model):
    read = get_weights(model)
    return {name: np.asarray(read(name)) for name in weight_shapes(model.config)}


def random_batch(config, size=4, seed=0):
    rng = np.random.default_rng(seed)
    if isinstance(config, ViTConfig):
        shape = (size, config.image_size, config.image_size, config.channels)
        return {
            "images": rng.normal(size=shape).astype(np.float32),
            "labels": rng.integers(config.classes, size=size, dtype=np.int32),
        }
    ids = rng.integers(config.vocab_size, size=(size, config.context + 1), dtype=np.int32)
    return {"inputs": ids[:, :-1], "targets": ids[:, 1:]}


@nnx.jit
def logits_of(model, inputs):
    return model(inputs)
