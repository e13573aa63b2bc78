"""What an export says of vLLM and SGLang, and the choice of FP8 scales."""

import json

import pytest
from zoo import GEMMA, GPT2, LLAMA, random_model, replace

from nnx_fp8 import UserError
from nnx_fp8.models import GPT_PRESETS, export
from nnx_fp8.models.hf import configs, servers
from nnx_fp8.models.hf.quantized import PER_BLOCK, PER_CHANNEL
from nnx_fp8.models.hf.tensors import TensorTable
from nnx_fp8.models.io.exporting import check_export

BIG = replace(GPT_PRESETS["llama3-8b"], layers=1)
QWEN = replace(LLAMA, attention_bias="qkv", window=5)
CAVEAT = "That was read from the servers' source code, and not tried."
BOTH = "It loads in vLLM and SGLang, at tensor-parallel size"


@pytest.mark.parametrize(
    ("config", "fp8", "expected"),
    [
        (BIG, PER_BLOCK, f"{BOTH} 1, 2, 4 or 8."),
        # Llama 2's 11,008 are 86 blocks.
        (
            replace(BIG, hidden=11008),
            PER_BLOCK,
            "1 or 2. For 4 or 8 too, export with --scales channel.",
        ),
        (replace(BIG, hidden=11008), PER_CHANNEL, f"{BOTH} 1, 2, 4 or 8."),
        (
            replace(BIG, head_dim=64),
            PER_BLOCK,
            "1, 2 or 4. For 8 too, export with --scales channel.",
        ),
        (replace(BIG, heads=12, kv_heads=6, head_dim=128), None, f"{BOTH} 1 or 2."),
        (replace(GEMMA, activation="gelu_tanh"), None, f"{BOTH} 1, 2 or 4."),
        (replace(GEMMA, activation="silu"), None, "SGLang has no activation but gelu_tanh."),
        (GPT2, None, f"{BOTH} 1, 2 or 4."),
        (GPT2, PER_CHANNEL, "SGLang cannot load a GPT-2 in FP8 (use bfloat16)."),
        (
            replace(LLAMA, bias=True),
            None,
            "biases. It loads in vLLM, at tensor-parallel size 1, 2 or 4.",
        ),
        (
            replace(LLAMA, window=5),
            None,
            "longer texts. It loads in vLLM, at tensor-parallel size 1, 2 or 4.",
        ),
        (replace(LLAMA, window=16), None, f"{BOTH} 1, 2 or 4."),
        (
            replace(QWEN, global_layers=(0,)),
            None,
            "some layers. SGLang would ignore its window, and err on longer texts.",
        ),
    ],
)
def test_an_export_says_where_it_loads(config, fp8, expected):
    theirs = configs.to_hf(config)
    table = TensorTable(configs.all_families()[theirs["model_type"]], config)
    assert servers.describe(table, theirs, fp8).endswith(f"{expected} {CAVEAT}")


def test_scales_for_channels_can_be_chosen(tmp_path):
    model = random_model(replace(LLAMA, width=128, head_dim=64, hidden=128, layers=1))
    written = export(model, tmp_path, format="fp8", scales="channel")
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert settings["config_groups"]["group_0"]["weights"]["strategy"] == "channel"
    assert str(written).endswith(f"{BOTH} 1, 2 or 4. {CAVEAT}")


@pytest.mark.parametrize(
    ("format", "scales", "message"),
    [("fp8", "block", "multiples of 128"), ("fp8", "row", "one of"), ("peft", "channel", "Only")],
)
def test_scales_that_do_not_fit_are_refused(tmp_path, format, scales, message):
    with pytest.raises(UserError, match=message):
        check_export(LLAMA, tmp_path, format, scales=scales)
