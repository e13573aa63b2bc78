import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from chat_models import write_tokenizer
from flax import nnx
from zoo import GEMMA, GPT2, LLAMA, MOE, logits_of, random_model, replace, weights_of

import nnx_fp8 as fp8
from nnx_fp8 import UserError
from nnx_fp8.conversion.lora import adapters_in
from nnx_fp8.data import load_tokenizer
from nnx_fp8.models import GPT, generate, generation, stream_text
from nnx_fp8.models.weights import set_weights

PROMPT = [3, 1, 4, 1, 5, 9, 2, 6]


@functools.cache
def gpt():
    return random_model(replace(GPT2, tie_head=False))


def next_logits(model, ids):
    """Without a cache. Padding on the right keeps to one compiled shape."""
    padded = np.pad(ids, (0, model.config.context - len(ids)))
    return np.asarray(logits_of(model, padded[None]))[0, len(ids) - 1]


def model_that_predicts(logits):
    model = random_model(gpt().config)
    weights = weights_of(model)
    weights["transformer.norm.scale"] = np.zeros(32)
    weights["transformer.norm.bias"] = np.eye(32)[0]
    weights["head.embedding"] = np.outer(logits, np.eye(32)[0])
    set_weights(model, weights.get)
    return model


@pytest.mark.parametrize(
    "config",
    [replace(GPT2, tie_head=False), replace(LLAMA, scan_layers=True), MOE],
    ids=["gpt2", "llama", "moe"],
)
def test_the_cache_gives_the_uncached_tokens_also_past_the_context(config):
    model, ids, start = random_model(config), list(PROMPT), 0
    for _ in range(24):
        if len(ids) - start > 16:
            start = len(ids) - 8
        ids.append(int(next_logits(model, ids[start:]).argmax()))
    assert len(set(ids[8:])) > 3
    assert generate(model, PROMPT, 24, temperature=0).tolist() == ids[8:]


def with_adapters(model):
    fp8.add_lora(model, rank=2, rngs=nnx.Rngs(0))
    for adapter in adapters_in(model).values():
        adapter.lora_b[...] += 0.1


def compressed(model):
    fp8.compress(model, "rowwise")


def equations_in(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations_in(inner)


def programs_for_a_token(model):
    """What `_cast_weights` gives, and the jaxprs of a token without it and with it."""
    arrays, structure = jax.tree.flatten(model)
    places = np.zeros(1, np.int32)
    inputs = arrays, model.transformer.empty_caches(1, 8), places[None], places, places
    decode = generation._cast_weights.eval_shape(structure, *inputs)
    plain = jax.make_jaxpr(generation._decode, static_argnums=0)(structure, *inputs)
    return decode, plain.jaxpr, jax.make_jaxpr(generation._run)(decode, *inputs).jaxpr


def kernel_casts_in(jaxpr):
    """How many arrays of a kernel's size are rounded. A token's activations are smaller."""
    casts = (e for e in equations_in(jaxpr) if e.primitive.name == "convert_element_type")
    pairs = ((cast.invars[0].aval, cast.outvars[0].aval) for cast in casts)
    return sum(x.size >= 1024**2 and y.dtype.itemsize < x.dtype.itemsize for x, y in pairs)


WIDE = replace(LLAMA, width=1024, hidden=1024, layers=1)  # Only ever traced.


@pytest.mark.filterwarnings("ignore:.*only emulated")
@pytest.mark.parametrize(
    ("options", "recipe", "adapt"),
    [
        ({}, "delayed", None),
        ({"scan_layers": True, "remat": "full", "layers": 2}, "rowwise", None),
        ({"scan_layers": True}, "mxfp8", with_adapters),
        ({"experts": 2}, "current", None),
        ({"scan_layers": True, "dtype": "bfloat16"}, None, None),
    ],
    ids=["unrolled", "scanned-with-remat", "lora", "experts", "bfloat16"],
)
def test_no_token_casts_a_kernel_and_each_is_held_once(options, recipe, adapt):
    def build():
        model = GPT(replace(WIDE, **options), recipe, rngs=nnx.Rngs(0))
        if adapt:
            adapt(model)
        return model

    with fp8.hardware.target("h100"):
        model = nnx.eval_shape(build)
        decode, plain, hoisted = programs_for_a_token(model)
    assert kernel_casts_in(plain) >= 4
    assert kernel_casts_in(hoisted) == 0
    held = sum(array.size for array in jax.tree.leaves(decode))
    assert held < 1.1 * sum(array.size for array in jax.tree.leaves(model))


@pytest.mark.parametrize("recipe", ["rowwise", None])
def test_sampling_keeps_no_second_copy_of_a_compressed_kernel(recipe):
    def build():
        model = GPT(replace(WIDE, dtype="bfloat16", scan_layers=True), rngs=nnx.Rngs(0))
        compressed(model)
        fp8.convert(model, recipe)
        return model

    decode, _, _ = programs_for_a_token(nnx.eval_shape(build))
    assert sum(array.size for array in jax.tree.leaves(decode)) < 1024**2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "recipe", "adapt"),
    [
        (replace(LLAMA, layers=1), "delayed", with_adapters),
        (replace(LLAMA, scan_layers=True, remat="full"), "nvfp4", None),
        (replace(LLAMA, scan_layers=True), "rowwise", compressed),
        (MOE, "current", None),
    ],
    ids=["lora", "scanned", "compressed", "experts"],
)
def test_casting_once_changes_no_token(config, recipe, adapt, monkeypatch):
    model = random_model(replace(config, tie_head=False), recipe)
    if adapt:
        adapt(model)
    once = generate(model, PROMPT, 20).tolist()
    monkeypatch.setattr(generation, "_cast_weights", lambda structure, *_: structure)
    monkeypatch.setattr(generation, "_run", generation._decode_prompt)
    assert generate(model, PROMPT, 20).tolist() == once


def test_of_a_long_prompt_the_model_sees_the_end():
    prompt = list(range(40))
    assert generate(gpt(), prompt, 1, temperature=0) == next_logits(gpt(), prompt[-16:]).argmax()


@pytest.mark.slow
def test_the_start_token_stays_in_front_when_the_context_fills_up(tmp_path, monkeypatch):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path))
    model = random_model(replace(gpt().config, vocab_size=260, layers=1))
    prompt, start = "This is longer than the context.", tokenizer.bos_id
    seen, expected = [start, *prompt.encode()[-15:]], []
    for _ in range(12):
        seen = [start, *seen[-7:]] if len(seen) > 16 else seen
        expected.append(int(next_logits(model, seen).argmax()))
        seen.append(expected[-1])
    ids = tokenizer.encode(prompt)
    assert generate(model, ids, 12, temperature=0, start_id=start).tolist() == expected
    assert generate(model, ids, 12, temperature=0).tolist() != expected
    # Random bytes make no text, so the stream is left as ids.
    monkeypatch.setattr(generation, "_pieces", lambda tokenizer, prompt, new_ids: new_ids)
    assert list(stream_text(model, tokenizer, prompt, 12, temperature=0)) == expected


def test_the_seed_decides_the_text_and_dropout_plays_no_part():
    first, other = (generate(gpt(), PROMPT, 8, seed=seed).tolist() for seed in (1, 2))
    dropping = random_model(replace(gpt().config, dropout=0.5))
    assert generate(dropping, PROMPT, 8, seed=1).tolist() == first != other


def test_draws_follow_the_tempered_distribution_and_never_hit_padding():
    # The padding rows are zero, so they would be far likelier than any real token.
    model = model_that_predicts(np.log([0.8, 0.2] + [1e-20] * 48) - 50)
    counts = np.bincount(generate(model, PROMPT, 600, temperature=2.0))
    np.testing.assert_allclose(counts / 600, [2 / 3, 1 / 3], atol=0.06)


def test_ids_that_the_tokenizer_lacks_are_never_drawn_and_the_stop_id_ends_the_text():
    model = model_that_predicts(np.arange(50) * 30.0)
    assert generate(model, PROMPT, 3, vocab_size=20).tolist() == [19] * 3
    assert generate(model, PROMPT, 3, vocab_size=20, stop_id=19).tolist() == []


@pytest.mark.parametrize(
    ("top_k", "top_p", "kept"),
    [
        (2, None, [1, 3]),
        (99, None, [0, 1, 2, 3]),
        (None, 0.01, [1]),
        (None, 0.75, [1, 2, 3]),
        (None, 1.0, [0, 1, 2, 3]),
        (3, 0.75, [1, 3]),
    ],
)
def test_top_k_and_top_p(top_k, top_p, kept):
    logits = jnp.log(jnp.array([0.1, 0.4, 0.2, 0.3]))
    filtered = np.asarray(generation.filter_logits(logits, top_k, top_p))
    assert np.flatnonzero(filtered > -np.inf).tolist() == kept
    np.testing.assert_array_equal(filtered[kept], np.asarray(logits)[kept])


def test_streamed_text_never_splits_a_character(monkeypatch):
    monkeypatch.setattr(generation, "_stream", lambda *_: ((0, i) for i in "aé😀b".encode()))
    assert list(stream_text(gpt(), load_tokenizer("byte"), "ü", 9)) == ["a", "é", "😀", "b"]


def test_an_empty_prompt_needs_no_line_break_in_the_alphabet():
    tokenizer = load_tokenizer({"kind": "char", "alphabet": "abc"})
    text = "".join(stream_text(gpt(), tokenizer, "", 5))
    assert len(text) == 5 and set(text) <= set("abc")


def test_a_diverged_model_is_reported():
    with pytest.raises(UserError, match="not finite"):
        generate(model_that_predicts(np.full(50, np.nan)), PROMPT, 1, temperature=0)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "at least one id"),
        ([[[1, 2]]], {}, "one sequence"),
        ([1, 50], {}, "holds id 50"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"top_k": 0}, "top_k"),
        ([1], {"top_p": 0}, "top_p"),
    ],
)
def test_bad_arguments_are_refused(prompt, options, message):
    with pytest.raises(UserError, match=message):
        generate(gpt(), prompt, 1, **options)


@pytest.mark.slow
def test_each_prompt_of_a_batch_gets_the_tokens_that_it_gets_alone_from_few_compiles():
    model = random_model(replace(GEMMA, scan_layers=True, tie_head=False), "rowwise")
    prompts = [PROMPT, [7], PROMPT[:3], list(range(20))]
    programs = generation._decode_prompt, generation._cast_weights, generation._run
    before = [program._cache_size() for program in programs]
    alone = [generate(model, prompt, 14, temperature=0).tolist() for prompt in prompts]
    assert [program._cache_size() - 1 for program in programs] == before
    assert [row.tolist() for row in generate(model, prompts, 14, temperature=0)] == alone

    stops = {alone[0][2], alone[1][9]}
    ended = [list(itertools.takewhile(lambda i: i not in stops, row)) for row in alone]
    assert [r.tolist() for r in generate(model, prompts, 14, temperature=0, stop_id=stops)] == ended
    assert len({tuple(row) for row in generate(model, [PROMPT] * 4, 14)}) == 4


def test_a_models_special_tokens_open_and_end_its_text(tmp_path, monkeypatch):
    tokenizer, calls = load_tokenizer(write_tokenizer(tmp_path)), []

    def stream(model, prompts, count, sampling, seed, stop_id, start_id):
        calls.append((prompts[0], set(stop_id)))
        return ((0, i) for i in "é!".encode())

    monkeypatch.setattr(generation, "_stream", stream)
    for prompt in ("", "你好吗", [{"role": "user", "content": "a"}]):
        assert "".join(stream_text(gpt(), tokenizer, prompt, 9)) == "é!"
    assert calls[0] == ([256], {257, 259})
    assert tokenizer.decode(calls[2][0]) == "<s><start>user\n\na<end><start>assistant\n\n"
