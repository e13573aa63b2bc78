"""Full-size training jobs, as flags of `train-gpt`, and the dry run's figures for each.

This is the benchmark's `jobs` suite, which compiles each job for a GPU that need not be present.
The `long` suite times a few layers of two of them.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nnx_fp8.models.hf.configs import from_hf
from nnx_fp8.numerics.hardware import use_kernels
from nnx_fp8.scripts.benchmarking.measuring import Row
from nnx_fp8.scripts.common.job import job_of
from nnx_fp8.scripts.common.prediction import Prediction


class RealJob(NamedTuple):
    """A full-size training job: a `preset` of `train-gpt`, and the flags that `changes` sets."""

    preset: str
    changes: Mapping[str, Any]
    published: float | None = None
    """The tokens a second on each H100 that others have timed for this job."""

    def predict(self, target: str = "h100", **changes: Any) -> Prediction:
        """Compiles the job for the GPU `target`, with any further flags, as its dry run does."""
        given = {"target": target, **self.changes, **changes}
        with use_kernels(given.get("kernels", False)):
            return Prediction.of(job_of("gpt", self.preset, given))


# Each job has one row of 8,192 tokens on each of 8 GPUs, under FSDP, unless it says otherwise.
_LONG = {"context": 8192}
_PACKED = {**_LONG, "mask_documents": True}
_BF16 = {"recipe": "none"}
_UNROLLED = {"scan_layers": False, "remat": "none"}  # The fastest, with the most memory.
_LLAMA2 = {"vocab_size": 32000, "kv_heads": 32, "hidden": 11008, "context": 4096}
_MIXTURE = {"mesh": "fsdp=16", "remat": "dots"}  # One row of 4,096 tokens on each of 16.
_ONE_GPU = {"mesh": "data=1", "batch_size": 1}
_COMPACT = {"param_dtype": "bfloat16", "optimizer": "adamw8"}


def _family(model_type: str, changes: Mapping[str, Any] = _LONG, **sizes: int) -> RealJob:
    """Returns the Llama-3-8B job with the architecture of another Hugging Face `model_type`.

    `sizes` are the config's fields that differ from transformers' defaults. `changes` are flags.
    """
    config = from_hf({"model_type": model_type, **sizes})
    training = {"dtype": "bfloat16", "scan_layers": True, "remat": "full"}
    return RealJob("llama3-8b", {**vars(config), **training, **changes})


# Each of these jobs is also compiled in BF16, to give FP8's gain over it.
_FAMILIES = {
    "mixtral-8x7b": _family("mixtral", _LONG | _COMPACT),
    "phi-4": _family(
        "phi3",
        vocab_size=100352,
        hidden_size=5120,
        intermediate_size=17920,
        num_hidden_layers=40,
        num_attention_heads=40,
        num_key_value_heads=10,
    ),
    "smollm3-3b": _family("smollm3"),
    "olmo-2-7b": _family("olmo2", {"context": 4096, "batch_size": 16}, vocab_size=100352),
    "olmo-3-7b": _family("olmo3", vocab_size=100278),
    "qwen3.5-9b": _family("qwen3_5_text"),
    "qwen3.5-35b-a3b": _family("qwen3_5_moe_text", _LONG | _COMPACT),
}

JOBS = {
    "llama, remat dots": RealJob("llama3-8b", {**_LONG, "remat": "dots"}),
    "llama, remat dots, bf16": RealJob("llama3-8b", {**_LONG, **_BF16, "remat": "dots"}),
    "llama, unrolled": RealJob("llama3-8b", {**_LONG, **_UNROLLED}),
    "llama, unrolled, bf16": RealJob("llama3-8b", {**_LONG, **_BF16, **_UNROLLED}),
    "llama": RealJob("llama3-8b", _LONG),
    "llama, bf16": RealJob("llama3-8b", {**_LONG, **_BF16}),
    "llama, muon": RealJob("llama3-8b", {**_LONG, "optimizer": "muon"}),
    "llama, packed 32k": RealJob("llama3-8b", {**_PACKED, "context": 32768}),
    "qwen": RealJob("qwen3-8b", _LONG),
    "qwen, packed": RealJob("qwen3-8b", _PACKED),
    "qwen, packed, bf16": RealJob("qwen3-8b", {**_PACKED, **_BF16}),
    "qwen, lora, packed 16k, one gpu": RealJob(
        "qwen3-8b", {**_PACKED, **_ONE_GPU, "context": 16384, "lora_rank": 16}
    ),
    "mixture, kernels": RealJob("qwen3-30b-a3b", {**_MIXTURE, "kernels": True}),
    "mixture": RealJob("qwen3-30b-a3b", _MIXTURE),
    "mixture, bf16": RealJob("qwen3-30b-a3b", {**_MIXTURE, **_BF16}),
    # NVIDIA's JAX-Toolbox: Llama-2-7B in 721 ms a step.
    "as maxtext": RealJob(
        "llama3-8b",
        {**_LLAMA2, **_BF16, "batch_size": 16, "scan_layers": False, "remat": "dots"},
        published=2 * 4096 / 0.721,
    ),
    # Megatron-Bridge's performance summary.
    "as megatron": RealJob(
        "llama3-8b",
        {**_LONG, "recipe": "current", "batch_size": 128, "microbatches": 16, "remat": "dots"},
        published=14451,
    ),
    **_FAMILIES,
    "qwen3.5-35b-a3b, kernels": _family("qwen3_5_moe_text", _LONG | _COMPACT | {"kernels": True}),
}


def predicted(target: str, names: Sequence[str] = ()) -> Iterator[Row]:
    """Yields a row of the dry run's figures on `target` for each named job, or for all jobs."""
    for name in names or JOBS:
        baseline = JOBS[name].predict(target, **_BF16) if name in _FAMILIES else None
        figures = JOBS[name].predict(target).figures(baseline)
        published = JOBS[name].published if target == "h100" else None
        yield {"workload": name, **figures, "published_tokens_per_second": published}
