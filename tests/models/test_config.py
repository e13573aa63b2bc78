import dataclasses
import json
import math

import pytest

from nnx_fp8 import UserError
from nnx_fp8.models import GPT_PRESETS, VIT_PRESETS, GPTConfig, ViTConfig
from nnx_fp8.models.weights import weight_shapes


@pytest.mark.parametrize(
    ("config", "published"),
    [
        (GPT_PRESETS["gpt2"], 124_439_808),
        (GPT_PRESETS["gpt2-xl"], 1_557_611_200),
        (GPT_PRESETS["llama3-8b"], 8_030_261_248),
        (VIT_PRESETS["b16"], 86_567_656),
    ],
)
def test_presets_have_the_published_number_of_parameters(config, published):
    shapes = weight_shapes(dataclasses.replace(config, scan_layers=True))
    assert sum(map(math.prod, shapes.values())) == published


def test_presets_survive_json():
    for config in (*GPT_PRESETS.values(), *VIT_PRESETS.values()):
        assert type(config)(**json.loads(json.dumps(dataclasses.asdict(config)))) == config


@pytest.mark.parametrize(
    ("cls", "fields", "message"),
    [
        (GPTConfig, {"width": 130}, r"width \(130\) must be divisible by heads \(4\)"),
        (GPTConfig, {"kv_heads": 3}, r"heads \(4\) must be divisible by kv_heads \(3\)"),
        (GPTConfig, {"heads": 0}, "heads must be positive"),
        (GPTConfig, {"dropout": 1.0}, "dropout must be"),
        (GPTConfig, {"experts": 1}, "experts_per_token"),
        (GPTConfig, {"experts": -4}, "experts"),
        (GPTConfig, {"dtype": "float16"}, "float32, bfloat16"),
        (GPTConfig, {"positions": "rotary", "width": 12}, "even"),
        (ViTConfig, {"patch_size": 5}, "image_size"),
    ],
)
def test_an_impossible_config_is_refused(cls, fields, message):
    with pytest.raises(UserError, match=message):
        cls(**fields)
