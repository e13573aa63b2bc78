"""Predicts whether vLLM and SGLang load an export correctly, and on how many GPUs.

`export` adds the answer to its report. The rules were read in the two servers' sources, and neither
server was run.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from nnx_fp8.models.hf.quantized import Fp8Format
from nnx_fp8.models.hf.tensors import TensorTable

SERVERS = VLLM, SGLANG = "vLLM", "SGLang"
_SIZES = (1, 2, 4, 8)
_QWENS = ("qwen2", "qwen3", "qwen3_moe")
_LLAMAS = ("llama", "mistral", "phi3", *_QWENS)
# Both servers have a class for these, by config.json's outer `model_type`.
_KNOWN = (
    *_LLAMAS,
    "gpt2",
    "mixtral",
    "gemma3_text",
    "gemma3",
    "mistral3",
    "qwen3_5",
    "qwen3_5_moe",
)


class _Gap(NamedTuple):
    """A model option that transformers computes, but that some servers refuse or get wrong."""

    servers: tuple[str, ...]
    families: tuple[str, ...]
    applies: Callable[[Any, Fp8Format | None], object]
    """Whether a model has the option, given our config and the FP8 format or None."""
    effect: str
    """What goes wrong, as the rest of a sentence that begins with the server's name."""


def _has_window(config: Any, _: object) -> bool:
    """Whether any block has a sliding window that is shorter than the model's context."""
    return any(config.windowed) and config.window < config.longest


_GAPS = (
    _Gap(SERVERS, ("gpt2",), lambda _, fp8: fp8, "cannot load a GPT-2 in FP8 (use bfloat16)"),
    _Gap(SERVERS, ("gpt2",), lambda c, _: not c.tie_head, "would ignore its untied head"),
    _Gap(
        (SGLANG,),
        ("gpt2",),
        lambda c, _: c.activation != "gelu_tanh",
        "would ignore its activation",
    ),
    _Gap(SERVERS, _LLAMAS, lambda c, _: c.activation != "silu", "has no activation but silu"),
    _Gap(
        SERVERS,
        ("gemma3_text",),
        lambda c, _: c.activation != "gelu_tanh",
        "has no activation but gelu_tanh",
    ),
    _Gap((SGLANG,), ("llama",), lambda c, _: c.bias, "would ignore its MLPs' biases"),
    _Gap(
        (SGLANG,),
        (*_LLAMAS, "mixtral"),
        _has_window,
        "would ignore its window, and err on longer texts",
    ),
    _Gap(
        (VLLM,),
        ("qwen2", "qwen3"),
        lambda c, _: len(set(c.windowed)) > 1,
        "refuses a window in only some layers",
    ),
    _Gap(
        (VLLM,),
        ("qwen3", "qwen3_moe"),
        lambda c, _: c.biased_attention == "all",
        "has no bias for attention's output",
    ),
)


def describe(table: TensorTable, theirs: Mapping[str, Any], fp8: Fp8Format | None) -> str:
    """Returns sentences on which servers load an exported language model, and on how many GPUs.

    `theirs` is the export's config.json, and `fp8` its FP8 format, if it has one.
    """
    if theirs["model_type"] not in _KNOWN:
        return f"Whether vLLM and SGLang read a {theirs['model_type']} rightly was not checked."
    family = table.family.model_type
    gaps = [gap for gap in _GAPS if family in gap.families and gap.applies(table.config, fp8)]
    faults = {name: [gap.effect for gap in gaps if name in gap.servers] for name in SERVERS}
    lines = [f"{name} {', and '.join(found)}." for name, found in faults.items() if found]
    if fit := [name for name in SERVERS if not faults[name]]:
        text = theirs.get("text_config", theirs)
        sizes = parallel_sizes(table, text, fp8.block[0] if fp8 and fp8.block else 1)
        where = f"loads in {' and '.join(fit)}, at tensor-parallel size {_either(sizes)}"
        lines.append(f"It {where if sizes else 'has layers that are no whole blocks of scales'}.")
        if more := [size for size in parallel_sizes(table, text, 1) if size not in sizes]:
            also = f"{_either(more)} too" if sizes else f"tensor-parallel size {_either(more)}"
            lines.append(f"For {also}, export with --scales channel.")
    return " ".join([*lines, "That was read from the servers' source code, and not tried."])


def parallel_sizes(table: TensorTable, text: Mapping[str, Any], block: int) -> list[int]:
    """Lists the tensor-parallel sizes, of 1, 2, 4 and 8, at which a server can split every layer.

    Each GPU must get whole heads, and whole scale blocks of `block` features. Keys and values are
    copied where there are more GPUs than their heads. `text` is the text model's config.json.
    """
    config = table.config
    # Servers split the last layer of attention or an MLP by its inputs, and the layer before it by
    # those same features, so these are the widths that must divide.
    ends = [n for n in table.linear_kernels() if n.endswith((".out.kernel", ".down.kernel"))]
    widths = {table.shape(name)[-2] for name in ends}
    heads = [config.heads, text.get("linear_num_key_heads", config.heads)]
    if "linear_num_key_heads" in text:  # The queries and keys of a Gated DeltaNet.
        widths.add(text["linear_num_key_heads"] * text.get("linear_key_head_dim", 128))

    def fits(size: int) -> bool:
        fewer, more = sorted((size, config.num_kv_heads))
        keys = max(1, config.num_kv_heads // size) * config.head_size
        in_heads = not (more % fewer or any(count % size for count in heads))
        return in_heads and not (keys % block or any(w % (size * block) for w in widths))

    return [size for size in _SIZES if fits(size)]


def _either(sizes: list[int]) -> str:
    """Joins numbers for a sentence, as in "1, 2 or 4"."""
    return " or ".join(filter(None, [", ".join(map(str, sizes[:-1])), *map(str, sizes[-1:])]))
