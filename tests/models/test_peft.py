"""Adapters both ways against PEFT itself, and a base model that is taught to chat."""

import json

import numpy as np
import pytest
from chat_models import write_rows, write_tokenizer
from flax import nnx
from safetensors.numpy import save_file
from zoo import GPT2, LLAMA, VIT, logits_of, random_model, replace, weights_of

import nnx_fp8 as fp8
from nnx_fp8 import UserError, models
from nnx_fp8.conversion.lora import adapters_in
from nnx_fp8.data import load_tokenizer
from nnx_fp8.models import GPT, load_run, open_source, targets
from nnx_fp8.models.weights import get_weights, set_weights
from nnx_fp8.scripts import export, train_gpt
from nnx_fp8.scripts.common import tuning

with_peft = pytest.mark.transformers
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

BASES = {"llama": LLAMA, "tied": replace(LLAMA, tie_head=True, bias=True), "gpt2": GPT2}
IDS = np.arange(32).reshape(2, 16)


def write_base(folder, config):
    models.export(random_model(config), folder / "base")
    return folder / "base"


def their_model(base, adapter=None):
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    return peft.PeftModel.from_pretrained(model, adapter) if adapter else model


def assert_same_logits(ours, theirs):
    import torch

    with torch.no_grad():
        expected = theirs.eval()(torch.tensor(IDS)).logits.numpy()
    np.testing.assert_allclose(logits_of(ours, IDS), expected, atol=1e-4)
    return expected


def with_adapters(model, **options):
    fp8.add_lora(model, 2, alpha=3, rngs=nnx.Rngs(0), **options)
    for i, (_, param) in enumerate(nnx.to_flat_state(nnx.state(model, nnx.Param))):
        param[...] += np.random.default_rng(i).normal(0, 0.05, param.shape).astype("f4")
    return model


@with_peft
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"target_modules": ["q_proj", "v_proj", "up_proj"], "use_rslora": True}),
        ("llama", {"rank_pattern": {"k_proj": 1}, "alpha_pattern": {"1.mlp.gate_proj": 9}}),
        ("llama", {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]}),
        ("tied", {"modules_to_save": ["lm_head"], "bias": "all"}),
        ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "lm_head"]}),
    ],
)
def test_their_adapter_loads_here_and_goes_back_beneath_ours(tmp_path, name, settings):
    import peft
    import torch

    base = write_base(tmp_path, BASES[name])
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | settings)
    torch.manual_seed(0)
    theirs = peft.get_peft_model(their_model(base), config)
    for p in theirs.parameters():
        p.data += 0.05 * torch.randn_like(p) * p.requires_grad
    theirs.save_pretrained(tmp_path / "theirs")
    ours = GPT.from_pretrained(tmp_path / "theirs", recipe=None)
    logits = assert_same_logits(ours, theirs)
    assert abs(logits - logits_of(random_model(BASES[name]), IDS)).max() > 0.05

    if name == "llama":
        models.export(with_adapters(ours, include="*.qkv"), tmp_path / "ours", format="peft")
        assert_same_logits(ours, their_model(base, tmp_path / "ours"))


@with_peft
@pytest.mark.parametrize("name", BASES)
def test_our_adapter_loads_there_and_here(tmp_path, name):
    base = write_base(tmp_path, BASES[name])
    ours = open_source(base).load(None, scan_layers=name == "llama")
    with_adapters(ours, trainable=["tokens", "transformer.norm"])
    models.export(ours, tmp_path / "ours", format="peft")
    theirs = their_model(base, tmp_path / "ours")
    assert_same_logits(ours, theirs)
    assert_same_logits(GPT.from_pretrained(tmp_path / "ours", recipe=None), theirs)


def write_adapter(folder, base, ranks, **settings):
    """Writes PEFT's folder for these layers of LLAMA, each 32 by 32, and returns each B @ A."""
    rng, tensors, products = np.random.default_rng(0), {}, {}
    for layer, rank in ranks.items():
        a, b = (rng.normal(0, 0.2, shape).astype("f4") for shape in [(rank, 32), (32, rank)])
        name, products[layer] = f"base_model.model.model.layers.{layer}", b @ a
        tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings |= {"peft_type": "LORA", "base_model_name_or_path": str(base)}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return products


@pytest.mark.parametrize(
    ("settings", "ranks", "scales"),
    [
        ({}, [4, 4], [1.5, 1.5]),
        ({"use_rslora": True}, [4, 4], [3, 3]),
        ({"rank_pattern": {"1.self_attn.o_proj": 2}}, [4, 2], [1.5, 3]),
        ({"alpha_pattern": {r"0\.self_attn\..*": 1, "o_proj": 2}}, [4, 4], [0.25, 0.5]),
        # A pattern must be the end of a name, from a dot on.
        ({"alpha_pattern": {"proj": 1, "self_attn": 2, "model.layers.0": 3}}, [4, 4], [1.5, 1.5]),
    ],
)
def test_an_adapter_is_scaled_as_its_settings_and_patterns_say(tmp_path, settings, ranks, scales):
    base, layers = write_base(tmp_path, LLAMA), [f"{i}.self_attn.o_proj" for i in range(2)]
    ranks = dict(zip(layers, ranks, strict=True))
    products = write_adapter(tmp_path / "theirs", base, ranks, r=4, lora_alpha=6, **settings)
    before, after = (open_source(path).weights() for path in (base, tmp_path / "theirs"))
    for i, (layer, scale) in enumerate(zip(layers, scales, strict=True)):
        name = f"transformer.blocks.{i}.attention.out.kernel"
        np.testing.assert_allclose(after(name) - before(name), scale * products[layer].T, atol=1e-6)


def test_an_adapter_on_top_of_another_is_exported_as_their_sum(tmp_path):
    """The first has a scale of 4 and ours of 1.5. Of the first's two layers, we adapt one."""
    base = write_base(tmp_path, replace(LLAMA, layers=1))
    ranks = {"0.self_attn.o_proj": 3, "0.self_attn.q_proj": 3}
    write_adapter(tmp_path / "first", base, ranks, r=3, lora_alpha=12)
    ours = with_adapters(GPT.from_pretrained(tmp_path / "first", recipe=None), include="*.out")
    models.export(ours, tmp_path / "both", format="peft")
    both = open_source(tmp_path / "both").weights()
    for name, expected in weights_of(ours).items():
        np.testing.assert_allclose(both(name), expected, atol=1e-6, err_msg=name)


def test_what_cannot_be_honoured_is_refused_by_name(tmp_path):
    base, out = write_base(tmp_path, LLAMA), tmp_path / "out"
    with pytest.raises(UserError, match="no adapters"):
        models.export(random_model(LLAMA), out, format="peft")
    with pytest.raises(UserError, match="a ViT's differ"):
        models.export(random_model(VIT), out, format="peft")
    other = with_adapters(random_model(LLAMA, seed=1))
    with pytest.raises(UserError, match="with --base"):
        models.export(other, out, format="peft")
    with pytest.raises(UserError, match="Beneath its adapter"):
        models.export(other, out, format="peft", base=base)

    ours = with_adapters(GPT.from_pretrained(base, recipe="rowwise", compressed=True))
    models.export(ours, out, format="peft")
    settings = json.loads((file := out / "adapter_config.json").read_text())
    assert settings["modules_to_save"] is None
    narrow = write_base(tmp_path / "narrow", replace(LLAMA, hidden=40))
    for change, message in [
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"r": 4}, "the rank 4"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"base_model_name_or_path": str(narrow)}, "no place for: .*mlp"),
    ]:
        file.write_text(json.dumps(settings | change))
        with pytest.raises(UserError, match=message):
            open_source(out)


def test_targets_and_whole_parts_go_by_our_names_and_theirs():
    model, block = random_model(replace(LLAMA, layers=1, tie_head=True)), "transformer.blocks.0."
    assert targets.adapted_parts(model, ["q_proj,v_proj", "up_proj", "mlp.down"]) == {
        block + "attention.qkv": (0, 2),
        block + "mlp.up": (1,),
        block + "mlp.down": (),
    }
    assert targets.whole_params(model, ["lm_head"]) == ["tokens.embedding"]
    for choose in (targets.adapted_parts, targets.whole_params):
        with pytest.raises(UserError, match="query matches no"):
            choose(model, ["query"])


@pytest.mark.parametrize(
    ("ends", "has_twin", "tables"),
    [([259], False, []), ([259], True, ["head"]), ([], False, ["head"])],
)
def test_a_closing_token_that_the_base_never_learned_trains_the_head(
    tmp_path, ends, has_twin, tables
):
    class Chats:
        tokenizer = None

        def batches(self, size, seed):
            return [{"targets": np.array([1, 259]), "mask": np.ones(2)}]

    read = get_weights(model := random_model(replace(LLAMA, vocab_size=260, layers=1)))
    rows = [*range(259), 258 if has_twin else 259]
    set_weights(model, lambda name: read(name)[rows] if "head" in name else read(name))
    models.export(model, tmp_path)
    (write_tokenizer(tmp_path) / "generation_config.json").write_text(f'{{"eos_token_id": {ends}}}')
    source = open_source(tmp_path)
    assert tuning.tables_to_train(source, source.tokenizer, Chats()) == tables


@with_peft
def test_a_base_model_learns_a_template_with_new_tokens_and_stops_in_transformers(tmp_path):
    import transformers

    base, run = tmp_path / "base", tmp_path / "run"
    tokenizer = load_tokenizer(write_tokenizer(tmp_path / "tokenizer", template=""))
    config = replace(LLAMA, vocab_size=260, layers=1, context=32)
    models.export(random_model(config), base, tokenizer=tokenizer)
    (tmp_path / "chat.jinja").write_text(
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    asks = [[{"role": "user", "content": str(i)}] for i in range(40)]
    answer = {"role": "assistant", "content": "Aye"}
    data = write_rows(tmp_path / "chats.jsonl", [{"messages": [*ask, answer]} for ask in asks])
    flags = ["--init-from", base, "--data", data, "--chat-template", tmp_path / "chat.jinja"]
    flags += ["--add-tokens", "<|user|>", "<|assistant|>", "<|end|>", "--lora-rank=2"]
    flags += ["--lora-targets", "q_proj", "v_proj", "up_proj", "--trainable", "transformer.norm"]
    flags += ["--recipe=none", "--steps=40", "--batch-size=2", "--learning-rate=0.03"]
    train_gpt.main(list(map(str, [*flags, "--sample-tokens=0", "--out", run, "--stop-at=20"])))
    train_gpt.main(["--config", str(run / "config.yaml")])
    for format in ("float32", "peft"):
        export.main([str(run), "--out", str(tmp_path / format), "--format", format])

    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "float32")
    prompt = theirs.apply_chat_template(asks[7], add_generation_prompt=True, return_tensors="pt")
    ids = their_model(tmp_path / "float32").generate(**prompt, max_new_tokens=12)[0]
    assert ids.tolist() == [260, *b"7", 262, 261, *b"Aye", 262]

    import peft

    ours = load_run(run)
    assert [adapter.parts for adapter in adapters_in(ours).values()] == [(0, 2), (1,)]
    settings = json.loads((tmp_path / "peft" / "adapter_config.json").read_text())
    names = [name.rpartition(".")[2] for name in settings["target_modules"]]
    assert names == ["up_proj", "q_proj", "v_proj"]
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "peft")
    assert_same_logits(ours, adapted)
    assert_same_logits(GPT.from_pretrained(tmp_path / "peft", recipe=None), adapted)

    flags = ["--init-from", tmp_path / "peft", "--data", data, "--lora-rank=1", "--recipe=none"]
    flags += ["--steps=2", "--batch-size=2", "--sample-tokens=0", "--out", tmp_path / "next"]
    train_gpt.main(list(map(str, flags)))
    export.main([str(tmp_path / "next"), "--out", str(tmp_path / "both"), "--format=peft"])
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "both")
    assert_same_logits(load_run(tmp_path / "next"), adapted)
