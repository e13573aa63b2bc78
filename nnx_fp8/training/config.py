"""What can be set about a training run. Imports no JAX, so that `--help` is quick."""

import dataclasses
import math
import os
import re
from typing import Literal

from nnx_fp8 import buckets
from nnx_fp8.errors import UserError, require

_PROJECT = r"([^/\\#?%:]+/)?[^/\\#?%:]{1,128}"
_BEST_METRIC = r"(?:(min|max):)?(?:val_)?([^-+:\s][^:]*)"


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    """How long to train, where, and what to write."""

    steps: int = 1000
    """The number of the last step. A larger number continues a finished run."""
    out: str | None = None
    """The run's folder, or a place in a bucket: s3://... or gs://... A run found there is resumed.
    None writes nothing."""
    stop_at: int | None = None
    """Save and pause after this step, without changing the schedule."""
    microbatches: int = 1
    """Split each batch into this many parts, run one after another, to save memory."""
    mesh: str | None = None
    """Devices along data, fsdp, expert and tensor, as in data=2,fsdp=4. One size may be -1: all
    that are left."""
    log_every: int = 10
    """Steps between the lines of metrics.jsonl."""
    eval_every: int = 500
    """Steps between evaluations. The last step is always evaluated."""
    saturation_every: int | None = None
    """Steps between logs of the shares that FP8 clips and flushes to zero. None: never."""
    checkpoint_every: int = 500
    """Steps between checkpoints. The last step and the best so far are always saved."""
    keep_checkpoints: int = 3
    """How many of the newest checkpoints to keep, beside the best."""
    max_skipped_steps: int = 20
    """Give up after this many steps in a row whose loss or gradient is not finite."""
    tensorboard: bool = False
    """Also log to <out>/tensorboard. Needs the `tensorboard` extra."""
    one_pass: Literal["auto", "always", "never"] = "auto"
    """Let delayed scaling cast without waiting for the amax, and redo a step in which a tensor
    missed its record. auto: on a device with FP8 matmuls."""
    skip_spikes: bool = False
    """Skip a step whose loss or gradient norm is 6 sigma above the last 128 steps' mean. Its batch
    is run again without FP8, and the log says whether FP8 caused it, and in which layers."""
    profile: bool = False
    """Write a trace of three early steps to <out>/profile, for XProf or Perfetto."""
    best_metric: str | None = None
    """The evaluated metric that chooses RUN@best: min:NAME or max:NAME. A name alone is minimized,
    unless it has "accuracy" in it. None: the lowest loss, or without one the highest accuracy."""
    amend: bool = False
    """Let a resume change the rate and its schedule, the batch size, the mix or the recipe. The
    changes are printed, and recorded in the run with their step."""
    shadow_every: int | None = None
    """Steps between comparisons of a step's gradient with the same one without FP8. They are
    logged, and change nothing of the run. None: never."""
    wandb: str | None = None
    """Also log to this Weights & Biases PROJECT or TEAM/PROJECT. Needs the `wandb` extra."""

    def __post_init__(self) -> None:
        for name in (
            "steps",
            "stop_at",
            "microbatches",
            "log_every",
            "eval_every",
            "saturation_every",
            "shadow_every",
            "checkpoint_every",
            "keep_checkpoints",
            "max_skipped_steps",
        ):
            if (value := getattr(self, name)) is not None and value < 1:
                raise UserError(f"{name} must be at least 1, not {value}.")
        if self.one_pass not in ("auto", "always", "never"):
            raise UserError(f"one_pass must be 'auto', 'always' or 'never', not {self.one_pass!r}.")
        if self.best_metric is not None and not re.fullmatch(_BEST_METRIC, str(self.best_metric)):
            raise UserError(
                f"best_metric must be a name such as fid, min:fid or max:psnr, not "
                f"{self.best_metric!r}."
            )
        if self.wandb is not None and not re.fullmatch(_PROJECT, self.wandb):
            raise UserError(
                f"wandb must be PROJECT or TEAM/PROJECT, without any of \\#?%:, not {self.wandb!r}."
            )
        if self.out is not None:
            object.__setattr__(self, "out", os.fspath(self.out))
            if not self.out or ("://" in self.out and not buckets.is_url(self.out)):
                raise UserError(f"out must be a folder, s3://... or gs://..., not {self.out!r}.")
        elif self.tensorboard or self.profile or self.wandb:
            what = "A profile" if self.profile else "TensorBoard" if self.tensorboard else "W&B"
            raise UserError(f"{what} needs a folder to write to: set `out`.")

    @property
    def best(self) -> tuple[str, str] | None:
        """`best_metric` as "lowest" or "highest", and its key in the log."""
        match = re.fullmatch(_BEST_METRIC, self.best_metric or "")
        if match is None:
            return None
        highest = match[1] == "max" if match[1] else "accuracy" in match[2]
        return "highest" if highest else "lowest", f"val_{match[2]}"

    def require_packages(self) -> None:
        """Refuses a missing extra before any work is done."""
        if self.tensorboard:
            require("tensorboardX", "tensorboard")
        if self.wandb:
            require("wandb", "wandb")

    def is_due(self, step: int, every: int | None) -> bool:
        """Whether something done every so many steps is done after `step`, as after the last."""
        return every is not None and (step % every == 0 or step == self.steps)


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    """The optimizer, with warm-up, decay and clipping."""

    learning_rate: float = 6e-4
    """The peak learning rate."""
    warmup_steps: int = 100
    """Steps over which the rate rises to its peak. They must be fewer than --steps: a default that
    is not becomes a tenth of those."""
    decay: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """How the rate then falls until the last step. wsd stays at the peak, and falls in a straight
    line over the last --decay-fraction of the steps."""
    final_rate_fraction: float = 0.1
    """The rate at the last step, as a fraction of the peak."""
    beta1: float = 0.9
    """Decay of Adam's mean."""
    beta2: float = 0.95
    """Decay of Adam's mean square."""
    adam_epsilon: float = 1e-8
    """Added to Adam's denominator."""
    weight_decay: float = 0.1
    """Weight decay, on kernels and embeddings only."""
    grad_clip: float = 1.0
    """The largest global norm of the gradient. 0: no clipping."""
    optimizer: Literal["adamw", "adamw8", "muon"] = "adamw"
    """adamw8 keeps Adam's moments in 8 bits, and suits --param-dtype bfloat16. muon orthogonalizes
    the updates of the blocks' kernels, and leaves the other parameters to AdamW."""
    decay_fraction: float = 0.2
    """With --decay wsd, the share of the steps over which the rate falls."""
    layer_decay: float = 1.0
    """Each block's rate is this times the next one's, such as 0.65 for fine-tuning. The head has
    the whole rate, and the embeddings the lowest. 1: the same rate for all."""

    def __post_init__(self) -> None:
        for name, valid, wanted in (
            ("learning_rate", 0 <= self.learning_rate < math.inf, "finite and at least 0"),
            ("warmup_steps", self.warmup_steps >= 0, "at least 0"),
            ("final_rate_fraction", 0 <= self.final_rate_fraction <= 1, "from 0 to 1"),
            ("decay_fraction", 0 < self.decay_fraction <= 1, "above 0 and at most 1"),
            ("layer_decay", 0 < self.layer_decay <= 1, "above 0 and at most 1"),
            ("beta1", 0 <= self.beta1 < 1, "at least 0 and below 1"),
            ("beta2", 0 <= self.beta2 < 1, "at least 0 and below 1"),
            ("adam_epsilon", self.adam_epsilon > 0, "positive"),
            ("weight_decay", self.weight_decay >= 0, "at least 0"),
            ("grad_clip", self.grad_clip >= 0, "at least 0"),
        ):
            if not valid:
                raise UserError(f"{name} must be {wanted}, not {getattr(self, name)}.")
