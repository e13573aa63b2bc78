"""The settings of a training run and of its optimizer.

`train` takes a `TrainConfig`, and `optimizer.make_chain` an `OptimizerConfig`. The training
commands make a flag of each field, with the field's docstring as its help. This module imports no
JAX, so that `--help` is quick.
"""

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
    """How long to train, where to write the run, and how often to log, evaluate and save.

    `train` takes one. Each field is also a flag of the training commands: `eval_every` is
    `--eval-every`. A value out of range raises `UserError` when the config is made.

    Examples:
        >>> from nnx_fp8.training import TrainConfig
        >>> config = TrainConfig(steps=50, out="runs/mine", eval_every=20)
        >>> [step for step in range(1, 51) if config.is_due(step, config.eval_every)]
        [20, 40, 50]
    """

    steps: int = 1000
    """The number of training steps. A larger number continues a finished run, on the longer
    schedule."""
    out: str | None = None
    """The run's folder, for its logs and checkpoints. It may be in a bucket, as s3://bucket/run or
    gs://bucket/run. A run found there is resumed. None: nothing is written."""
    stop_at: int | None = None
    """Save and pause after this step. The schedule stays that of `steps`, so this tries the start
    of a long run. None: go on to the last step."""
    microbatches: int = 1
    """Split each batch into this many parts that run one after another, so that only one part's
    activations are in memory. It must divide the batch size."""
    mesh: str | None = None
    """How many devices lie along each axis, as in data=2,fsdp=4. The axis data splits the batch,
    and fsdp also the parameters and the optimizer's state. expert splits the batch and a model's
    experts, and tensor the heads, the MLPs and the vocabulary. One size may be -1, for all
    remaining devices. None: one device, or data=-1 with several processes. In Python, a model that
    is already on a mesh stays there."""
    log_every: int = 10
    """Steps between the log lines in metrics.jsonl."""
    eval_every: int = 500
    """Steps between evaluations on the held-out data. The last step is always evaluated."""
    saturation_every: int | None = None
    """Steps between measurements of the largest share of a layer's values that FP8 clips, or
    flushes to zero. Each is logged, and costs a further forward and backward pass. None: never."""
    checkpoint_every: int = 500
    """Steps between checkpoints. The last step and the best so far are always saved."""
    keep_checkpoints: int = 3
    """How many of the newest checkpoints to keep, beside the best."""
    max_skipped_steps: int = 20
    """Stop with an error after this many steps in a row whose loss or gradient is not finite. Such
    a step is skipped: the parameters and the optimizer stay as they were."""
    tensorboard: bool = False
    """Also log the metrics for TensorBoard, in the run's folder under tensorboard/. Needs the
    `tensorboard` extra."""
    one_pass: Literal["auto", "always", "never"] = "auto"
    """Whether delayed scaling casts by its recorded amax without waiting for the tensor's own. That
    saves a pass over each tensor, but a step in which one does not fit its record is redone. auto:
    only on a device with FP8 matmuls."""
    skip_spikes: bool = False
    """From step 65 on, skip a step whose loss or gradient norm is over 6 standard deviations above
    the mean of the last 128 steps. Its batch is run again without FP8, and the log says whether FP8
    caused the spike, and in which layers. The loop then waits for each step before it starts the
    next."""
    profile: bool = False
    """Write a trace of this launch's third to fifth steps, for XProf or Perfetto, in the run's
    folder under profile/."""
    best_metric: str | None = None
    """The evaluated metric that chooses the best checkpoint, RUN@best, as min:NAME or max:NAME. A
    name alone is minimized, unless it has "accuracy" in it. None: the lowest loss, or without one
    the highest accuracy."""
    amend: bool = False
    """Let a resume change what it would otherwise refuse: the learning rate and its schedule, the
    batch size, the mix or the recipe. The changes are printed, and stored in the run with their
    step. A flag that is left out goes back to its default, so start from the run's config.yaml. In
    Python, it covers the recipes, the microbatches and all of `train`'s `settings`."""
    shadow_every: int | None = None
    """Steps between comparisons of a step's gradient with the same gradient without FP8. The cosine
    between the two is logged, and a low one gets a warning. The run's results do not change. None:
    never."""
    wandb: str | None = None
    """Also log to this Weights & Biases PROJECT or TEAM/PROJECT. A resume continues the same run
    there. Needs the `wandb` extra. None: nothing is sent."""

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
        """`best_metric` as a direction and a key of the log, such as `("lowest", "val_fid")`.

        It is None if `best_metric` is.
        """
        match = re.fullmatch(_BEST_METRIC, self.best_metric or "")
        if match is None:
            return None
        highest = match[1] == "max" if match[1] else "accuracy" in match[2]
        return "highest" if highest else "lowest", f"val_{match[2]}"

    def require_packages(self) -> None:
        """Raises `UserError` if a chosen logger is not installed, before any work is done."""
        if self.tensorboard:
            require("tensorboardX", "tensorboard")
        if self.wandb:
            require("wandb", "wandb")

    def is_due(self, step: int, every: int | None) -> bool:
        """Returns whether a periodic action, such as an evaluation, follows a step.

        Args:
            step: The step's number, from 1.
            every: The steps between two actions. None means never.

        Returns:
            True after each multiple of `every`, and after the run's last step.
        """
        return every is not None and (step % every == 0 or step == self.steps)


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    """The optimizer, its learning-rate schedule and its gradient clipping."""

    learning_rate: float = 6e-4
    """The peak learning rate, which is reached at the end of the warm-up."""
    warmup_steps: int = 100
    """Steps over which the learning rate rises linearly to its peak. They must be fewer than
    `steps`: a default that is not becomes a tenth of those, and a given number is refused."""
    decay: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """How the learning rate falls from the end of the warm-up to the last step. wsd stays at the
    peak, and falls in a straight line over the last `decay_fraction` of the steps."""
    final_rate_fraction: float = 0.1
    """The learning rate at the last step, as a fraction of the peak. A constant `decay` ignores
    it."""
    beta1: float = 0.9
    """The decay, per step, of Adam's running mean of the gradient."""
    beta2: float = 0.95
    """The decay, per step, of Adam's running mean of the squared gradient."""
    adam_epsilon: float = 1e-8
    """Added to the denominator of Adam's update, to keep it from zero."""
    weight_decay: float = 0.1
    """Decoupled weight decay, as in AdamW. It applies to kernels and embeddings, and not to biases
    or norms."""
    grad_clip: float = 1.0
    """Scale the gradient down wherever its global norm is above this. 0: no clipping."""
    optimizer: Literal["adamw", "adamw8", "muon"] = "adamw"
    """The update rule. adamw8 keeps Adam's moments in 8 bits, and with bfloat16 as `param_dtype`
    takes less than half the memory for weights and state. muon orthogonalizes the updates of the
    blocks' kernels, and leaves the other parameters to AdamW, at the same learning rate."""
    decay_fraction: float = 0.2
    """With `decay` wsd, the share of the steps over which the learning rate falls."""
    layer_decay: float = 1.0
    """Each block's learning rate is this times the next block's, such as 0.65 for fine-tuning. The
    head has the whole rate, and the embeddings the lowest. 1: the same rate for all."""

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
