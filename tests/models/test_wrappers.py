"""The text model inside a wrapper. transformers is the oracle: a new wrapper is a row of ROWS."""

import json
import re
import shutil

import numpy as np
import pytest
from chat_models import write_tokenizer
from flax import nnx
from safetensors.numpy import load_file, save_file
from zoo import LLAMA, logits_of, random_model, replace, weights_of

import nnx_fp8 as fp8
from nnx_fp8 import UserError, training
from nnx_fp8.models import GPT, export, open_source
from nnx_fp8.models.hf import io
from nnx_fp8.scripts import export as export_script

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore:You passed `quant")

IDS = np.arange(11, 43).reshape(2, 16)
TEXT = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
}
WIDE = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
GEMMA = {"sliding_window": 5, "sliding_window_pattern": 2}
GEMMA["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
QWEN = {
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": {"partial_rotary_factor": 0.5, "mrope_section": [1, 1, 1]},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    **{"linear_key_head_dim": 64, "linear_value_head_dim": 32},
}
QWEN_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2}
QWEN_EXPERTS |= dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 128)
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
QWEN_VISION |= {"patch_size": 4, "out_hidden_size": 32, "num_position_embeddings": 4}
# Each is a config.json, but for TEXT. As in published ones, most fields are left to the defaults.
ROWS = {
    "gemma3": {
        "model_type": "gemma3",
        "text_config": GEMMA,
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
        "eos_token_id": [1, 7],
    },
    "mistral3": {
        "model_type": "mistral3",
        "text_config": {"sliding_window": None, "rope_theta": 1e9},
        "vision_config": VISION | {"head_dim": 8},
        "tie_word_embeddings": False,
    },
    "qwen3_5": {"model_type": "qwen3_5", "text_config": QWEN, "vision_config": QWEN_VISION},
    "qwen3_5_moe": {
        "model_type": "qwen3_5_moe",
        "text_config": QWEN | QWEN_EXPERTS,
        "vision_config": QWEN_VISION,
    },
}
each_row = pytest.mark.parametrize("row", ROWS)
with_transformers = pytest.mark.transformers


def write_theirs(folder, row, published=True, **sizes):
    """Saves a random model, with the sparse config and the published names, or else today's."""
    import torch
    import transformers

    said = ROWS[row] | {"text_config": TEXT | ROWS[row]["text_config"] | sizes}
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(said)))
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    torch.manual_seed(0)
    for name, p in model.named_parameters():
        spread = p.shape[-1] ** -0.5 if p.ndim > 1 else 0.3
        p.data = torch.randn_like(p) * spread + ("norm" in name)
    shard_size = "1GB" if published else "40kB"
    model.save_pretrained(folder, save_original_format=published, max_shard_size=shard_size)
    if published and row == "gemma3":  # Its tower had one more level, which is no longer saved.
        level = "vision_tower.", "vision_tower.vision_model."
        edit(folder, lambda tensors: {name.replace(*level): t for name, t in tensors.items()})
    if published:  # Mistral Small 3 says nothing of tying, though its wrapper assumes it.
        said = {field: value for field, value in said.items() if field != "tie_word_embeddings"}
        (folder / "config.json").write_text(json.dumps(said))
    return model


def load_theirs(folder, **options):
    import transformers

    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype="float32", output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def assert_same_logits(ours, theirs):
    import torch

    with torch.no_grad():
        expected = theirs.eval()(input_ids=torch.tensor(IDS)).logits
    np.testing.assert_allclose(logits_of(ours, IDS), expected, atol=1e-4)


def tower_of(model):
    state = model.state_dict()
    return {n: t.numpy() for n, t in state.items() if not re.search("language_model|lm_head", n)}


def with_adapters(model, **options):
    fp8.add_lora(model, 2, rngs=nnx.Rngs(0), **options)
    for i, (_, param) in enumerate(nnx.to_flat_state(nnx.state(model, nnx.Param))):
        param[...] += np.random.default_rng(i).normal(0, 0.05, param.shape).astype("f4")
    return model


@with_transformers
@each_row
@pytest.mark.parametrize("published", [True, False], ids=["published", "today"])
def test_the_text_model_loads_and_goes_back_into_its_wrapper(tmp_path, row, published):
    import transformers

    theirs = write_theirs(tmp_path / "theirs", row, published)
    ours = GPT.from_pretrained(tmp_path / "theirs", recipe=None)
    assert_same_logits(ours, theirs)

    export(with_adapters(ours), tmp_path / "ours")
    again = load_theirs(tmp_path / "ours")
    assert type(again) is type(theirs)
    assert_same_logits(ours, again)
    np.testing.assert_equal(tower_of(again), tower_of(theirs))

    shutil.rmtree(tmp_path / "theirs")
    export(ours, tmp_path / "text")
    assert_same_logits(ours, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "text"))


@with_transformers
@each_row
@pytest.mark.parametrize("scales", ["block", "channel"])
def test_an_fp8_export_leaves_the_tower_alone(tmp_path, row, scales):
    import transformers
    from transformers.integrations.finegrained_fp8 import FP8Linear
    from transformers.quantizers import AutoHfQuantizer

    theirs = write_theirs(tmp_path / "theirs", row, **WIDE)
    ours, out = GPT.from_pretrained(tmp_path / "theirs", recipe=None), tmp_path / "ours"
    written = export(ours, out, format="fp8", scales=scales)
    assert f"a scale for each {'128x128 ' * (scales == 'block')}{scales}" in str(written)
    plain = {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)}
    again = load_theirs(out, **plain if scales == "channel" else {})
    assert_same_logits(GPT.from_pretrained(out, recipe=None), again)
    np.testing.assert_equal(tower_of(again), tower_of(theirs))

    if scales == "block":  # On a CPU they dequantize, and never consult the list of plain layers.
        settings = json.loads((out / "config.json").read_text())["quantization_config"]
        quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=True)
        quantizer._process_model_before_weight_loading(theirs)
        built = [name for name, layer in theirs.named_modules() if isinstance(layer, FP8Linear)]
        linear = [name for name in written.fp8_layers if ".experts." not in name]  # One module.
        ends = [sorted(name.partition("layers.")[2] for name in x) for x in (built, linear)]
        assert ends[0] == ends[1]


@with_transformers
@each_row
def test_adapters_go_both_ways_and_those_of_the_tower_are_kept(tmp_path, row):
    import peft
    import torch

    write_theirs(base := tmp_path / "base", row)
    settings = peft.LoraConfig(r=3, target_modules="all-linear")
    theirs = peft.get_peft_model(load_theirs(base), settings)
    for p in theirs.parameters():
        p.data += 0.05 * torch.randn_like(p) * p.requires_grad
    theirs.save_pretrained(tmp_path / "theirs")
    ours = GPT.from_pretrained(tmp_path / "theirs", recipe=None)
    assert_same_logits(ours, theirs)
    tower = tower_of(theirs.merge_and_unload())

    with_adapters(ours, include="*.qkv", trainable=["tokens", "transformer.norm"])
    export(ours, tmp_path / "adapter", format="peft")
    export(ours, tmp_path / "merged")
    adapted = peft.PeftModel.from_pretrained(load_theirs(base), tmp_path / "adapter")
    assert_same_logits(GPT.from_pretrained(tmp_path / "adapter", recipe=None), adapted)
    for again in (adapted.merge_and_unload(), load_theirs(tmp_path / "merged")):
        assert_same_logits(ours, again)
        for name, weight in tower_of(again).items():
            np.testing.assert_allclose(weight, tower[name], atol=1e-6)


MISTRAL = replace(LLAMA, vocab_size=260, layers=1, window=16)
PROJECTOR = "multi_modal_projector.linear_1.weight"
PROCESSOR = b'{ "patch_size" :4 }'


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A mistral3 that is written by hand, and its text model's weights."""
    folder, model = tmp_path_factory.mktemp("wrapper"), random_model(MISTRAL)
    export(model, folder)
    tensors = {f"language_model.{n}": t for n, t in load_file(folder / io.WEIGHTS).items()}
    save_file(tensors | {PROJECTOR: np.full((2, 2), 0.1, "f2")}, folder / io.WEIGHTS)
    text = json.loads((folder / "config.json").read_text()) | {"eos_token_id": 258}
    del text["tie_word_embeddings"]
    said = {"model_type": "mistral3", "text_config": text, "vision_config": {"a": 1}}
    (folder / "config.json").write_text(json.dumps(said))
    (write_tokenizer(folder) / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text('{"chat_template": "{{ messages[0].content }}"}')
    (folder / "preprocessor_config.json").write_bytes(PROCESSOR)
    return folder, weights_of(model)


@pytest.fixture
def folder(made, tmp_path):
    return shutil.copytree(made[0], tmp_path / "source")


def edit(folder, tensors=dict, **fields):
    stored = {name: np.array(t) for name, t in io.open_tensors(folder).items()}
    save_file(tensors(stored), folder / io.WEIGHTS)
    (folder / "config.json").write_text(json.dumps(io.read_json(folder / "config.json") | fields))


def test_a_run_gets_its_tower_back_or_says_that_it_cannot(made, folder, tmp_path, capsys):
    source, run = open_source(folder), str(tmp_path / "run")
    model = source.load(None)
    assert "vision tower is unused" in capsys.readouterr().err
    np.testing.assert_equal(weights_of(model), made[1])
    assert set(source.tokenizer.stop_ids) == {257, 258, 259}
    training.save(run, model, metadata={"tokenizer": source.tokenizer.to_dict()})
    folder.rename(moved := tmp_path / "moved")

    export_script.main([run, "--out", str(out := tmp_path / "text")])
    assert "Only the text model is written, as a mistral" in capsys.readouterr().err
    assert io.read_json(out / "config.json")["model_type"] == "mistral"
    assert not (out / "preprocessor_config.json").exists()
    with pytest.raises(UserError, match="is no mistral3 checkpoint"):
        export(model, tmp_path / "never", base=out)

    export_script.main([run, "--out", str(out := tmp_path / "whole"), "--base", str(moved)])
    assert "mistral3 again" in capsys.readouterr().out
    assert (out / io.WEIGHTS).read_bytes()[-999:] == (moved / io.WEIGHTS).read_bytes()[-999:]
    assert io.open_tensors(out).keys() == io.open_tensors(moved).keys()
    assert (out / "preprocessor_config.json").read_bytes() == PROCESSOR
    assert (out / "chat_template.jinja").read_text() == "{{ messages[0].content }}"
    said = io.read_json(out / "config.json")
    assert (said["vision_config"], said["tie_word_embeddings"]) == ({"a": 1}, False)
    assert set(said["eos_token_id"]) == set(said["text_config"]["eos_token_id"]) == {257, 258, 259}
    assert not [field for field in said["text_config"] if field.startswith("_")]


def test_where_the_two_configs_disagree_the_files_say_whether_the_head_is_tied(made, folder):
    assert not open_source(folder).config.tie_head
    edit(folder, lambda tensors: {n: t for n, t in tensors.items() if "lm_head" not in n})
    assert open_source(folder).config.tie_head
    edit(folder, tie_word_embeddings=False)
    with pytest.raises(UserError, match="lacks tensors: lm_head"):
        open_source(folder).check_weights()

    (folder / io.WEIGHTS).unlink()  # An index is enough, so that no shard need be fetched.
    index = {"weight_map": {"language_model.model.norm.weight": "absent.safetensors"}}
    (folder / io.INDEX).write_text(json.dumps(index))
    shutil.copy(made[0] / "config.json", folder)
    assert open_source(folder).config.tie_head


def test_an_fp8_tower_is_put_back_as_its_real_values(folder, tmp_path):
    stored = {PROJECTOR: np.full((2, 2), 3, "float8_e4m3fn")}
    stored[PROJECTOR + "_scale"] = np.array(0.5, "f4")
    edit(folder, lambda tensors: tensors | stored, quantization_config={"quant_method": "fp8"})
    export(GPT.from_pretrained(folder, recipe=None), tmp_path / "out")
    tower = {n: t.tolist() for n, t in io.open_tensors(tmp_path / "out").items() if "multi" in n}
    assert tower == {PROJECTOR: [[1.5, 1.5], [1.5, 1.5]]}
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"text_config": None}, "has no text_config"),
        ({"text_config": {"model_type": "bert"}}, "model_type='bert'"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ({"tensors": lambda t: t | {"score.weight": np.ones(2)}}, "unexpected tensors: score"),
    ],
)
def test_what_is_neither_text_model_nor_tower_is_refused(folder, change, message):
    edit(folder, **change)
    with pytest.raises(UserError, match=message):
        open_source(folder).check_weights()
