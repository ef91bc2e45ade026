"""The settings that every training script shares."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, Literal

from rgbd_ssl.config.checks import check_non_negative, check_positive
from rgbd_ssl.config.fields import NEVER_RESOLVED, RESUMABLE, exclude_fields
from rgbd_ssl.encoders import Encoder, EncoderSettings
from rgbd_ssl.encoders.loading import is_export
from rgbd_ssl.errors import require
from rgbd_ssl.training.datasets import DataSettings
from rgbd_ssl.training.optimisers import OptimiserSettings

RANDOM_INIT_LR = 5e-4
PRETRAINED_LR = 1e-4
DINOV2_LR = 2e-5
"""DINOv2's weights are small, so the same learning rate changes them relatively more."""
RELATIVE_LR = 0.005
"""Times the size of the weights, where batch norm makes that arbitrary: it depends on how they were trained."""
MAX_RELATIVE_LR = 1e-3
INITIAL_STEP_ESTIMATE = 1000


@dataclass(frozen=True)
class TrainSettings:
    """The training loop."""

    steps: int | None = field(default=None, metadata=exclude_fields("epochs", "minutes"))
    """The run's length in optimiser steps."""
    epochs: float | None = field(default=None, metadata=exclude_fields("steps", "minutes"))
    """The run's length in epochs, instead of steps. Without any length, the script chooses one for the device."""
    minutes: float | None = field(default=None, metadata=exclude_fields("steps", "epochs") | NEVER_RESOLVED)
    """A time budget for the training steps, instead of their number. Schedules follow the elapsed time."""
    plan: Literal["cpu", "gpu"] | None = field(default=None, metadata=NEVER_RESOLVED)
    """Whose default sizes, length and teacher to use. By default the training device's; cpu is far shorter."""
    batch_size: int = 0
    """The global batch size: frames per step, over all processes. 0 chooses it for the device and its free memory."""
    accumulation_steps: int | None = field(default=None, metadata=RESUMABLE)
    """Gradient accumulation: split each batch into this many micro-batches, for the same update in less memory. By
    default accelerate's --gradient_accumulation_steps, or 1. The loss must be a sum over frames."""
    gradient_checkpointing: bool = field(default=False, metadata=RESUMABLE)
    """Recompute the encoder's activations in the backward pass: the same update in less memory and more time."""
    shard: bool = field(default=False, metadata=RESUMABLE)
    """FSDP: divide a ViT's weights, gradients and optimiser state among the processes, for ViT-L and larger."""
    precision: Literal["auto", "no", "bf16", "fp16"] = "auto"
    """Mixed precision. auto follows accelerate's --mixed_precision. Without that it is 16 bits on a GPU; on a CPU it
    is bf16 when fine-tuning with bf16 instructions, and otherwise fp32."""
    workers: int | None = field(default=None, metadata=RESUMABLE)
    """DataLoader workers per process. By default none on a CPU, where they would compete with the training step."""
    threads: int | None = field(default=None, metadata=RESUMABLE)
    """CPU threads per process. By default the cores are divided equally between the processes."""
    log_every: int = field(default=10, metadata=RESUMABLE)
    """The logging interval, in steps."""
    tracker: Literal["wandb", "mlflow"] | None = field(default=None, metadata=RESUMABLE)
    """Also send the settings, metrics and scores to Weights & Biases or MLflow. Its environment variables apply."""
    save_minutes: float = field(default=5.0, metadata=RESUMABLE)
    """The checkpoint interval, in minutes."""
    save_every: int | None = field(default=None, metadata=RESUMABLE)
    """An additional checkpoint interval, in steps."""
    compile: bool = field(default=False, metadata=RESUMABLE)
    """Apply torch.compile to the encoder's blocks: a slower start, meant for long runs on a GPU."""
    cuda_graph: bool = field(default=False, metadata=RESUMABLE)
    """On one GPU, capture the training step as a CUDA graph and replay it, if the task supports that."""

    def __post_init__(self) -> None:
        lengths = {name: value for name in ("steps", "epochs", "minutes") if (value := getattr(self, name)) is not None}
        require(
            len(lengths) <= 1, f"Set one of train.steps, train.epochs and train.minutes, not several; got {lengths}."
        )
        names = ("steps", "epochs", "minutes", "threads", "log_every", "save_minutes", "save_every")
        check_positive(self, "train", (*names, "accumulation_steps"))
        check_non_negative(self, "train", ("workers", "batch_size"))

    def count_steps(self, epoch_length: int) -> int:
        """For resolved settings. With a time budget it is a first estimate, which `Trainer.fit` revises."""
        if self.minutes:
            return INITIAL_STEP_ESTIMATE
        return self.steps or math.ceil((self.epochs or 0) * epoch_length / self.batch_size)


@dataclass(frozen=True)
class RunSettings:
    output: str | None = field(default=None, metadata=RESUMABLE)
    """The run's output directory. By default checkpoints/<script>, numbered when another run is there."""
    seed: int = 0
    """The random seed of initialisation, frame order and augmentation."""
    data: DataSettings = field(default_factory=DataSettings)
    encoder: EncoderSettings = field(default_factory=EncoderSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    optimiser: OptimiserSettings = field(default_factory=OptimiserSettings)

    bf16_on_cpu: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require(0 <= self.seed < 2**32, f"seed must be between 0 and 2³² − 1, got {self.seed}.")

    def get_effective_values(self) -> dict[str, Any]:
        """Nested values that are equal for two settings that train the same run."""
        values = asdict(self)
        if self.data.split == "all":
            values["data"]["split"] = None
        return values

    def is_pretrained(self) -> bool:
        return self.encoder.pretrained or is_export(self.encoder.name)

    def get_default_lr(self, encoder: Encoder) -> float:
        if not self.is_pretrained():
            return RANDOM_INIT_LR
        if weight_scale := encoder.backbone.measure_weight_scale():
            return float(f"{min(max(RELATIVE_LR * weight_scale, PRETRAINED_LR), MAX_RELATIVE_LR):.0e}")
        return DINOV2_LR if "dinov2" in encoder.config.name else PRETRAINED_LR
