"""The training schedule of each preset, and the schedules for fine-tuning.

A schedule holds defaults for flags, by field name. `--preset NAME` takes the one of that name from
here, and the architecture of that name from `models/config.py`.
"""

from typing import Any

Schedule = dict[str, Any]

_TINY_GPT: Schedule = {
    "steps": 2000,
    "batch_size": 12,
    "learning_rate": 3e-3,
    "beta2": 0.99,
    "warmup_steps": 100,
    "weight_decay": 0.1,
}


def _large_gpt(learning_rate: float, batch_size: int) -> Schedule:
    """Returns the schedule of a GPU-sized GPT, with a batch small enough to need no microbatches.

    To pretrain, raise --batch-size and --microbatches together.
    """
    return {
        "steps": 100_000,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "warmup_steps": 2000,
        "tokenizer": "gpt2",
        "eval_every": 1000,
        "eval_batches": 200,
        "checkpoint_every": 1000,
    }


GPT_SCHEDULES: dict[str, Schedule] = {
    "tiny": _TINY_GPT,
    "llama-tiny": _TINY_GPT,
    "moe-tiny": _TINY_GPT,
    "shakespeare-char": {
        "steps": 5000,
        "batch_size": 64,
        "learning_rate": 1e-3,
        "beta2": 0.99,
        "eval_every": 250,
    },
    "gpt2": _large_gpt(6e-4, 32),
    "gpt2-medium": _large_gpt(3e-4, 16),
    "gpt2-large": _large_gpt(2.5e-4, 8),
    "gpt2-xl": _large_gpt(2e-4, 4),
    # Four sequences, or one, on each of 8 GPUs. Llama's own tokenizer is gated, so name yours.
    "llama3-1b": _large_gpt(6e-4, 32) | {"mesh": "fsdp=-1"},
    "llama3-8b": _large_gpt(3e-4, 8) | {"mesh": "fsdp=-1"},
    "qwen3-8b": _large_gpt(3e-4, 8) | {"mesh": "fsdp=-1"},
    # One sequence on each of 16 GPUs.
    "qwen3-30b-a3b": _large_gpt(3e-4, 16) | {"mesh": "fsdp=-1"},
}


# DeiT's regularization. A run under way keeps its own values of these: see `steering.keep_recipe`.
DEIT_RECIPE: Schedule = {
    "augment": "imagenet",
    "mixup": 0.8,
    "cutmix": 1.0,
    "label_smoothing": 0.1,
    "drop_path": 0.1,
    "weight_decay": 0.05,
    "ema_decay": 0.99996,
}


def _large_vit(learning_rate: float, batch_size: int) -> Schedule:
    """Returns the schedule of an ImageNet-sized ViT, with DeiT's regularization."""
    return {
        "steps": 100_000,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "beta2": 0.999,
        "warmup_steps": 5000,
        "eval_every": 2500,
        "checkpoint_every": 2500,
        **DEIT_RECIPE,
    }


VIT_SCHEDULES: dict[str, Schedule] = {
    "tiny": {
        "steps": 2800,  # Six epochs of Fashion-MNIST.
        "batch_size": 128,
        "learning_rate": 2e-3,
        "final_rate_fraction": 0.01,
        "beta2": 0.99,
        "weight_decay": 0.05,
    },
    "s16": _large_vit(1e-3, 512),
    "b16": _large_vit(5e-4, 256),
    "l16": _large_vit(3e-4, 128),
}

# The schedules for --init-from without --preset. The rates above would wreck trained weights.
_FINE_TUNING = {"steps": 500, "learning_rate": 1e-4, "warmup_steps": 20, "eval_every": 100}
GPT_FINE_TUNING: Schedule = _FINE_TUNING | {"batch_size": 8, "eval_batches": 50}
VIT_FINE_TUNING: Schedule = _FINE_TUNING | {"batch_size": 32}
# What --lora-rank changes in those. Adapters start from nothing, and need about ten times the rate.
LORA_TUNING: Schedule = {"learning_rate": 1e-3}
