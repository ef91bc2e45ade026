"""The interface between a model's objective and the training loop."""

from typing import NamedTuple, Self

from torch import Tensor, nn

from rgbd_ssl.augment import Batch
from rgbd_ssl.devices.collectives import average_over_processes
from rgbd_ssl.encoders import Encoder

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)

Metrics = dict[str, Tensor]
"""Scalar tensors by name. Every step must return the same names, in the same order."""


class Progress(NamedTuple):
    step: int
    """The number of completed steps."""
    total: int
    """The number of steps in the run."""

    @property
    def fraction(self) -> float:
        return self.step / self.total


class Task(nn.Module):
    """Computes a loss and named metrics from a batch. Subclasses implement `forward`; every hook is optional.

    At each step, on every process, `Trainer` runs:

    1. `begin_step`, on the cropped batch;
    2. the batched augmentations, `forward`, the backward pass, gradient clipping and the optimiser step; with
       gradient accumulation, `forward` and the backward pass run once per micro-batch;
    3. `end_step`;
    4. `review`, if the step is logged.

    A checkpoint holds the parameters and buffers. Keep any other state that changes during training in a buffer, or
    compute it from `Progress`, so that a resumed run continues exactly.
    """

    replayable = False
    """Whether `train.cuda_graph` may capture `forward` as a CUDA graph. Set it if `forward` has static shapes, never
    reads a tensor's value in Python (`.item()`, `if tensor:`), and reads every scheduled value from a buffer."""

    accumulable = False
    """Whether `train.accumulation_steps` may call `forward` on equal micro-batches, and average the losses, the metrics
    and the changes to buffers. Set it if the loss is a mean over frames, or a sum divided by `compute_normalisers`."""

    sharding_requirement = ""
    """What `train.shard` needs and this task lacks, as in "needs X". FSDP allows only calls of a ViT's own blocks."""

    def train(self, mode: bool = True) -> Self:
        """An encoder's frozen batch norms stay in eval mode, so that they also keep their running statistics."""
        super().train(mode)
        for encoder in (module for module in self.modules() if isinstance(module, Encoder)):
            for module in encoder.modules():
                if isinstance(module, BATCH_NORMS) and module.affine and not module.weight.requires_grad:
                    module.eval()
        return self

    def encoders(self) -> list[Encoder]:
        """The trainable encoders, which use `optimiser.lr` and `layer_decay`. Other parameters use `head_lr`."""
        encoders = (module for module in self.modules() if isinstance(module, Encoder))
        return [encoder for encoder in encoders if any(parameter.requires_grad for parameter in encoder.parameters())]

    def get_backbone_parameters(self) -> list[nn.Parameter]:
        """Parameters outside any `Encoder` that use `optimiser.lr` instead of `head_lr`."""
        return []

    def get_checkpointed_encoders(self) -> list[Encoder]:
        """The encoders that gradients flow through, to which `train.gradient_checkpointing` applies."""
        return self.encoders()

    def compute_normalisers(self, batch: Batch) -> dict[str, Tensor]:
        """Scalar sums over the augmented `batch` that the loss divides by, such as its number of labelled pixels.

        With gradient accumulation, each micro-batch holds the whole batch's sums over the number of micro-batches as
        "normalisers". Call `get_normalisers` in `forward`.
        """
        return {}

    def get_normalisers(self, batch: Batch) -> dict[str, Tensor]:
        """`compute_normalisers` as a mean over all micro-batches and processes, since their gradients are averaged."""
        normalisers = batch["normalisers"] if "normalisers" in batch else self.compute_normalisers(batch)
        return {name: average_over_processes(value) for name, value in normalisers.items()}

    def begin_step(self, batch: Batch, progress: Progress) -> None:
        """Runs before `forward`, outside autocast and any CUDA graph: update scheduled buffers, or add tensors.

        `batch` is on the training device and may be modified in place. Its views are cropped but not yet augmented,
        and only here does it hold "keys", which identifies its frames. `progress.step` starts at 0.
        """

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """The scalar loss of this process's part of the batch, and the metrics to log. Runs under autocast.

        Every trainable parameter must contribute to the loss, as DistributedDataParallel requires. If the loss or a
        gradient is not finite, the update is skipped and the floating-point buffers are restored.
        """
        raise NotImplementedError

    def end_step(self, progress: Progress) -> None:
        """Runs after the optimiser step, even a skipped one, with `begin_step`'s `progress`. Update an EMA here."""

    def frozen_at_first(self) -> tuple[list[nn.Parameter], float]:
        """Parameters whose learning rate is 0 at the start, and the fraction of the run for which it is."""
        return [], 0.0

    def review(self, metrics: dict[str, float], progress: Progress) -> None:
        """Receives the means of the metrics since the last logged step. Raise `TrainingFailed` to stop the run."""
