"""The later families in all that the zoo does. test_transformers.py has their oracle."""

import json
import shutil

import jax
import numpy as np
import pytest
from families import FILES, LONGROPE, YARN, config_of
from flax import nnx
from oracle import assert_same
from toy_training import assert_same_bits, records, saved_arrays
from zoo import LLAMA, logits_of, random_batch, random_model, replace

from nnx_fp8 import UserError, models, sharding
from nnx_fp8.data import load_tokenizer
from nnx_fp8.models import GPT, GPTConfig, generate, targets
from nnx_fp8.models.blocks import Block
from nnx_fp8.models.card import Card
from nnx_fp8.models.hf import configs, peft
from nnx_fp8.models.rotary import rotation
from nnx_fp8.models.weights import fp8_kernels, get_weights, weight_shapes
from nnx_fp8.scripts import export, train_gpt
from nnx_fp8.training.checkpoint import storage

HYBRID = config_of("qwen3_5_text")
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def abstract(config, recipe=None):
    return nnx.eval_shape(lambda: GPT(config, recipe, rngs=nnx.Rngs(0)))


@pytest.mark.parametrize("name", FILES)
def test_a_config_finds_its_family_without_its_source_and_survives_json(name):
    config = config_of(name)
    theirs = json.loads(json.dumps(configs.to_hf(config)))
    assert (theirs["model_type"], theirs["pad_token_id"]) == (name, None)
    assert configs.from_hf(theirs).computation() == config.computation()
    pointed = configs.from_hf(json.loads(json.dumps(theirs), parse_int=float))
    assert json.dumps(configs.to_hf(pointed)) == json.dumps(theirs)
    assert Card.from_dict(json.loads(json.dumps(Card(config, None, {}).to_dict()))).config == config


def test_an_export_spells_rotary_positions_as_published():
    code = {
        "AutoModelForCausalLM": "microsoft/Phi-3-mini-4k-instruct--modeling_phi3.Phi3ForCausalLM"
    }
    source = FILES["phi3"] | {"auto_map": code}
    theirs = configs.to_hf(configs.from_hf(source), source)
    assert theirs["rope_scaling"] == {"type": "longrope", **LONGROPE}
    assert theirs["original_max_position_embeddings"] == 12 and "auto_map" not in theirs

    rope = configs.to_hf(HYBRID, FILES["qwen3_5_text"])["rope_parameters"]
    assert FILES["qwen3_5_text"]["rope_parameters"].items() <= rope.items()

    longer = replace(LLAMA, rope_scaling="yarn", rope_stretch=4.0, rope_context=16)
    assert configs.to_hf(longer)["rope_scaling"] == {
        "rope_type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 16,
    }


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("phi3", {"auto_map": {"AutoModelForCausalLM": "mine.Phi3ForCausalLM"}}, "auto_map="),
        ("phi3", {"partial_rotary_factor": 1.0}, "each of a head's 4 pairs, but has 3"),
        ("phi3", {"partial_rotary_factor": 0.4}, "a head has 3 to turn"),
        ("phi3", {"rope_scaling": {"type": "linear", "factor": 2}}, "plain or longrope"),
        ("mixtral", {"rope_scaling": YARN | {"partial_rotary_factor": 0.5}}, "whole of a head"),
        ("mixtral", {"rope_scaling": YARN | {"attention_factor": -1}}, "must be positive"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers="),
        ("olmo3", {"rope_parameters": {"sliding_attention": YARN}}, "windowed layers"),
        ("olmo3", {"rope_parameters": YARN}, "each type of layer"),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 4}, "layer_types="),
        ("qwen3_5_text", {"linear_num_value_heads": 3}, "divisible"),
    ],
)
def test_what_a_family_cannot_compute_is_refused(name, changes, message):
    with pytest.raises(UserError, match=rf"{message}.*nearest family.* {name}\..*fp8\.convert"):
        config_of(name, **changes)


def test_scanned_kinds_have_a_stack_for_each_place_in_their_pattern():
    scanned = replace(HYBRID, scan_layers=True)
    assert scanned.stacks == {"2n+0": range(0, 4, 2), "2n+1": range(1, 4, 2)}
    assert replace(scanned, layers=3).period == 3
    assert weight_shapes(scanned) == weight_shapes(HYBRID)
    assert targets.adapted_parts(abstract(scanned), ["q_proj", "in_proj_qkv", "out_proj"]) == {
        "transformer.blocks.2n+1.attention.qkv": (0,),
        "transformer.blocks.2n+0.delta_net.qkv": (0, 1, 2),
        "transformer.blocks.2n+0.delta_net.out": (),
    }


@pytest.mark.parametrize("tensor", ["linear_attn.A_log", "block_sparse_moe.gate.weight"])
def test_what_peft_would_pass_over_is_not_written_for_it(tmp_path, tensor):
    adapters = peft.Adapters("base", {}, {f"model.layers.0.{tensor}": np.ones(2)})
    with pytest.raises(UserError, match=f"no place for a trained .*{tensor}"):
        peft.write(tmp_path, adapters, {})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["phi3", "qwen3_5_text"])
def test_a_fused_tensor_keeps_its_fp8_blocks_in_a_compressed_base(tmp_path, name):
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "head_dim"), 128)
    sizes |= {"linear_key_head_dim": 128, "linear_value_head_dim": 64, "linear_num_value_heads": 4}
    config = config_of(name, **sizes, num_hidden_layers=1, rope_scaling=None)
    written = models.export(random_model(config), tmp_path, format="fp8", scales="block")
    read = get_weights(GPT.from_pretrained(tmp_path, recipe="block", compressed=True))
    assert len(fp8_kernels(config)) == 4
    for kernel in fp8_kernels(config):
        assert read(kernel).data.itemsize == 1
        np.testing.assert_array_equal(np.asarray(read(kernel)), written.weights(kernel))


def test_the_flops_of_mfu_count_the_gates_and_the_shared_expert():
    config = config_of("qwen3_5_moe_text", vocab_size=64)
    kernels = 0
    for name, shape in weight_shapes(config).items():
        if name.endswith((".kernel", "tokens.embedding")):  # The head is tied.
            kernels += np.prod(shape[-2:]) * (config.experts_per_token if len(shape) == 3 else 1)
    attention, recurrence = 2 * 4 * 12 * 32 / 2, 3 * 6 * 8 * 4
    assert config.flops_per_example() == 32 * 6 * (kernels + attention + recurrence)


def test_the_variant_is_no_flag(capsys, tmp_path):
    with pytest.raises(SystemExit):
        train_gpt.main(["--help-all"])
    shown = capsys.readouterr().out
    assert "--rope-scaling" in shown and "--variant" not in shown
    assert not any(name.replace("_", "-") in shown for name in vars(GPTConfig().variant))
    (tmp_path / "flags.yaml").write_text("variant: 1")
    with pytest.raises(SystemExit):
        train_gpt.main(["--config", str(tmp_path / "flags.yaml")])
    assert "unknown key 'variant'" in capsys.readouterr().err


@pytest.mark.slow
def test_a_scan_of_several_kinds_has_the_weights_and_the_dropout_of_unrolled_blocks():
    """On a mesh that cuts the heads. Only the same draws can give the same logits."""
    config, ids = replace(HYBRID, dropout=0.1, init_std=0.2), random_batch(HYBRID)["inputs"]
    mesh, logits = sharding.make_mesh("fsdp=2,tensor=2"), []
    for own, on in ((config, None), (replace(config, scan_layers=True), mesh)):
        model = sharding.create(lambda own=own: GPT(own, None, rngs=nnx.Rngs(0)), mesh=on)
        with sharding.using(on):
            logits.append(logits_of(model, ids))
    assert_same(*logits, db=90)


@pytest.mark.parametrize("plain", [1, 2, 3])
def test_just_the_last_blocks_of_a_scan_of_several_kinds_are_plain(plain, monkeypatch):
    """Each of the two turns is then a loop of its own, so each block is traced once."""
    traced = []

    def note(block, x, *_):
        traced.append((block.kind, block.mixer.out.recipe is None))
        return x, (None, None)

    monkeypatch.setattr(Block, "__call__", note)
    model = abstract(replace(HYBRID, scan_layers=True, plain_blocks=plain), "current")
    nnx.eval_shape(lambda model: model(np.zeros((1, 1), np.int32)), model)
    assert traced == [(kind, i >= 4 - plain) for i, kind in enumerate(HYBRID.mixers)]


# Of a head's 6 pairs, with a base of 300, pair i turns 12 * 300 ** (-i / 6) / 2 pi times in the
# original context. Solved for i, YaRN's 1.5 turns are at 0.254105, and its 0.2 at 2.373655.
@pytest.mark.parametrize(
    ("rope", "slowed", "gain"),
    [
        ({"rope_type": "linear", "factor": 4.0}, [1] * 6, None),
        (YARN, [0, 1 / 3, 2 / 3, 1, 1, 1], 1 + 0.1 * np.log(4)),
        (
            YARN | {"truncate": False, "attention_factor": 1.5},
            np.interp(range(6), [0.254105, 2.373655], [0, 1]),
            1.5,
        ),
        (
            LLAMA3 | {"factor": 4.0, "original_max_position_embeddings": 40},
            [0, (4 - 40 * 300 ** (-1 / 6) / (2 * np.pi)) / 3, 1, 1, 1, 1],
            None,
        ),
    ],
    ids=["linear", "yarn", "yarn, not truncated", "llama3"],
)
def test_stretching_slows_each_rotary_pair_as_its_paper_says(rope, slowed, gain):
    """`slowed` is 0 for a pair that keeps its speed, and 1 for one that is four times slower."""
    config = config_of("mixtral", rope_scaling=rope)
    found = rotation(config, np.arange(3)[None], None, windowed=False, turns=True)
    speeds = 300 ** (-np.arange(6) / 6) * (1 - 0.75 * np.array(slowed))
    np.testing.assert_allclose(found.angles[0], np.outer(range(3), speeds), rtol=1e-5)
    assert found.gain == pytest.approx(gain)


def test_longrope_takes_its_long_factors_only_in_a_document_that_outgrows_the_original_context():
    """The last document has 12 tokens too, and then padding."""
    indices, real = np.r_[:12, :13, :15][None], np.arange(40)[None] < 37
    found = jax.jit(lambda *x: rotation(config_of("phi3"), *x, windowed=False, turns=True))(
        indices, real
    )
    short, long = LONGROPE["short_factor"], LONGROPE["long_factor"]
    speeds = 300 ** (-np.arange(3) / 3) / np.array([short] * 12 + [long] * 13 + [short] * 12)
    np.testing.assert_allclose(found.angles[0, :37], indices.T[:37] * speeds, rtol=1e-5)
    assert found.gain == pytest.approx(np.sqrt(1 + np.log(32 / 12) / np.log(12)))


@pytest.mark.slow
def test_longrope_changes_in_each_row_at_its_own_length():
    model, prompts = random_model(config_of("phi3", num_hidden_layers=1)), [[3] * 2, [*range(10)]]
    for prompt, new in zip(prompts, generate(model, prompts, 6, temperature=0), strict=True):
        ids = [*prompt, *new]
        for length in range(len(prompt), len(ids)):  # The rest of the row is another document.
            row = np.resize(ids[:length], (1, 16)), np.r_[:length, : 16 - length][None]
            assert nnx.jit(GPT.__call__)(model, *row)[0, length - 1].argmax() == ids[length]


# Each family meets a few of the options, and each option a few of the families.
SCAN, PACKED, LORA = "--scan-layers", "--mask-documents", "--lora-rank=2"
RUNS = {
    "mixtral": f"--recipe=current {SCAN} --mesh=expert=2",
    "phi3": f"--recipe=block {SCAN} {LORA} --compress-base {PACKED}",
    "smollm3": f"--recipe=mxfp8 {SCAN} --remat=save-fp8 {PACKED}",
    "olmo2": "--recipe=nvfp4 --remat=dots --optimizer=muon",
    "olmo3": f"--recipe=rowwise {SCAN} --mesh=tensor=2 --optimizer=adamw8 --param-dtype=bfloat16",
    "qwen3_5_text": f"--recipe=delayed {SCAN} --remat=full {PACKED} --mesh=fsdp=2 --dtype=bfloat16",
    "qwen3_5_moe_text": f"--recipe=rowwise {SCAN} {LORA} --compress-base",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_each_family_trains_resumes_and_exports(tmp_path, name):
    base, run, out, text = (tmp_path / part for part in ("base", "run", "out", "text"))
    start = random_model(config_of(name, **{"num_hidden_layers": 1} if name == "olmo2" else {}))
    models.export(start, base, tokenizer=load_tokenizer({"kind": "char", "alphabet": "\n abc"}))
    text.mkdir()
    for i in range(40):
        (text / f"{i}.txt").write_text("abc cab ba\n" * (1 + i % 3))
    flags = f"--init-from {base} --data {text} --out {run} --batch-size=2 --steps=2 --log-every=1"
    flags += " --checkpoint-every=1 --warmup-steps=0 --learning-rate=0.01 --weight-decay=0"
    flags += " --sample-tokens=0 --eval-batches=1 " + RUNS[name]
    train_gpt.main(flags.split())
    whole = saved_arrays(run)
    assert np.isfinite([record["loss"] for record in records(run) if "loss" in record]).sum() == 2

    shutil.rmtree(storage.folder_of(run, 2))
    train_gpt.main(["--config", str(run / "config.yaml")])
    assert_same_bits(saved_arrays(run), whole)

    export.main([str(run), "--out", str(out), "--format", "float32"])
    assert json.loads((out / "config.json").read_text())["model_type"] == name
    trained, again = models.open_source(run).weights(), models.open_source(out).weights()
    for weight in weight_shapes(start.config):
        np.testing.assert_array_equal(again(weight), np.asarray(trained(weight)))
        if LORA not in RUNS[name] and not weight.endswith(".bias"):  # A key's bias cannot learn.
            assert abs(again(weight) - get_weights(start)(weight)).max() > 0.001, weight
