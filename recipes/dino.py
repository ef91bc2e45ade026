"""DINO (Caron et al., 2021, arXiv:2104.14294): self-distillation from an exponential moving average (EMA) teacher.

The teacher sees both modalities and the student a random subset, so the student learns to infer the missing one.

    accelerate launch -q recipes/dino.py --data.path DIRECTORY

Shapes: B frames per process, L local views of each, C encoder channels, K prototypes.
"""

import copy
import math
import warnings
from dataclasses import dataclass, field

import torch
from lightly.models.modules import DINOProjectionHead
from torch import Tensor, nn

from rgbd_ssl.augment import Batch, MultiViewTransform, ViewSettings
from rgbd_ssl.config.checks import check_fractions, check_positive
from rgbd_ssl.devices.collectives import average_over_processes
from rgbd_ssl.encoders import Encoder, create_encoder
from rgbd_ssl.errors import TrainingFailed, exit_on_user_error
from rgbd_ssl.methods import Method
from rgbd_ssl.methods.ema import compute_momentum, update_average
from rgbd_ssl.methods.losses import compute_dino_loss, compute_entropy
from rgbd_ssl.pretraining import (
    PretrainSettings,
    configure_method,
    create_batches,
    export_encoder,
    fit_method,
    open_pretraining_data,
    resolve_settings,
)
from rgbd_ssl.training import Trainer, parse_settings
from rgbd_ssl.training.task import Metrics, Progress

RECIPE_NAME = "dino"
"""Names the default output directory and appears in the model card. Change it in a copy."""


@dataclass(frozen=True)
class DinoSettings:
    """DINO's head, temperatures and EMA teacher."""

    prototypes: int = 4096
    """K, the output dimension of the projection head."""
    hidden_width: int = 1024
    """The width of the projection head's hidden layers."""
    student_temperature: float = 0.1
    """τs, the student's softmax temperature."""
    teacher_temperature: tuple[float, float] = (0.04, 0.04)
    """τt, the teacher's softmax temperature at the start and after its warm-up."""
    temperature_warmup: float = 0.3
    """The teacher temperature's warm-up, as a fraction of the run."""
    momentum: float | None = None
    """The EMA teacher's initial momentum, which rises to 1. By default 1 − 10 / steps, at most 0.996."""
    centre_momentum: float = 0.9
    """m, the momentum of the centre of the teacher's outputs."""
    freeze_prototypes: float = 0.01
    """The fraction of the run for which the head's last layer is frozen."""
    weight: float = 0.02
    """The weight of the loss when it is added to feature distillation."""

    def __post_init__(self) -> None:
        check_positive(self, "dino", ("prototypes", "hidden_width", "student_temperature", "teacher_temperature"))
        check_fractions(self, "dino", ("momentum", "centre_momentum"))


@dataclass(frozen=True)
class Settings(PretrainSettings):
    """Pretrain an RGB-D encoder with DINO."""

    views: ViewSettings = field(default_factory=lambda: ViewSettings(local_count=2))
    dino: DinoSettings = field(default_factory=DinoSettings)


class Dino(Method):
    view_count = 2
    replayable = True
    accumulable = True  # Every micro-batch reads the same centre, and their updates to it are averaged.
    centre: Tensor
    temperature: Tensor

    def __init__(self, encoder: Encoder, settings: DinoSettings) -> None:
        super().__init__(encoder)
        self.settings = settings
        # The head's weight norm is deprecated in torch and cannot be deep-copied.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            self.head = DINOProjectionHead(
                encoder.head_hidden_size, settings.hidden_width, output_dim=settings.prototypes
            )
            self.teacher_head = DINOProjectionHead(
                encoder.head_hidden_size, settings.hidden_width, output_dim=settings.prototypes
            )
        self.teacher_head.load_state_dict(self.head.state_dict())
        self.teacher_head.requires_grad_(False)
        self.teacher = copy.deepcopy(encoder).requires_grad_(False)
        self.register_buffer("centre", torch.zeros(settings.prototypes))
        self.register_buffer("temperature", torch.tensor(settings.teacher_temperature[0]))

    def train(self, mode: bool = True) -> "Dino":
        super().train(mode)
        self.teacher.eval()
        return self

    def frozen_at_first(self) -> tuple[list[nn.Parameter], float]:
        return list(self.head.last_layer.parameters()), self.settings.freeze_prototypes

    def begin_step(self, batch: Batch, progress: Progress) -> None:
        super().begin_step(batch, progress)
        initial_temperature, final_temperature = self.settings.teacher_temperature
        warmup_fraction = min(1.0, progress.fraction / max(self.settings.temperature_warmup, 1e-9))
        self.temperature.fill_(initial_temperature + (final_temperature - initial_temperature) * warmup_fraction)

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        views = batch["views"]
        batch_size = len(views.rgb) // 2

        # The teacher encodes the two global views, without modality dropout.
        with torch.no_grad():
            teacher_pooled = self.teacher(views.rgb, views.depth, views.intrinsics)  # (2B, C)
            teacher_logits = self.teacher_head(teacher_pooled).float()  # (2B, K)
            # Eq. 1, centred and sharpened.
            targets = ((teacher_logits - self.centre) / self.temperature).softmax(-1)
            targets = targets.unflatten(0, (2, batch_size))  # (2, B, K)
            # Eq. 4: the centre is an EMA of the global batch's mean.
            self.centre.lerp_(average_over_processes(teacher_logits.mean(0)), 1 - self.settings.centre_momentum)

        # The student encodes all views, with modality dropout. Only feature distillation needs the feature map.
        features = self.encode(views, pooled_only=self.anchor is None)
        pooled = [features.pooled]  # (2B, C)
        if "local" in batch:
            pooled.append(self.encode(batch["local"], pooled_only=True).pooled)  # (LB, C)
        student_logits = self.head(torch.cat(pooled)).float().unflatten(0, (-1, batch_size))  # (2 + L, B, K)

        # Eq. 3: cross-entropy between each teacher view and every other student view.
        dino_loss = compute_dino_loss(student_logits / self.settings.student_temperature, targets)

        # Not in the paper: add feature distillation if the run has a teacher (--anchor.weight 0 disables it).
        loss, metrics = self.anchored(dino_loss, self.settings.weight, features, batch)

        # Eq. 5: cross-entropy = teacher entropy + KL divergence. The entropies reveal collapse.
        teacher_entropy = compute_entropy(targets).mean()
        batch_entropy = compute_entropy(average_over_processes(targets.mean((0, 1))))
        return loss, metrics | {
            "dino_loss": dino_loss,
            "teacher_entropy": teacher_entropy,
            "batch_entropy": batch_entropy,
            "divergence": dino_loss - teacher_entropy,
        }

    def end_step(self, progress: Progress) -> None:
        """θt ← λ θt + (1 − λ) θs, where the momentum λ rises to 1 on a cosine schedule (Section 3.1)."""
        momentum = compute_momentum(self.settings.momentum, progress)
        update_average((self.teacher, self.teacher_head), (self.encoder, self.head), momentum)

    def review(self, metrics: dict[str, float], progress: Progress) -> None:
        """Detect the two forms of collapse (Section 5.3)."""
        # A newly initialised head is close to uniform, so early steps are not checked.
        if progress.fraction < 0.5 or progress.step < 200:
            return
        temperature = self.settings.teacher_temperature
        if metrics["batch_entropy"] < 0.05:
            raise TrainingFailed(
                f"DINO collapsed onto one prototype: batch_entropy is {metrics['batch_entropy']:.3g}. "
                f"Raise dino.teacher_temperature {temperature} or lower optimiser.lr."
            )
        if metrics["teacher_entropy"] > 0.9995 * math.log(self.settings.prototypes):
            raise TrainingFailed(
                f"DINO collapsed to uniform outputs: teacher_entropy is {metrics['teacher_entropy']:.3g}. "
                f"Lower dino.teacher_temperature {temperature} or optimiser.lr."
            )


@exit_on_user_error()
def main() -> None:
    settings = parse_settings(Settings)
    trainer = Trainer(settings)  # First, because it starts the process group and seeds the initialisation.
    encoder = create_encoder(**vars(settings.encoder)).to(trainer.device)
    data = open_pretraining_data(settings, encoder)
    method = Dino(encoder, settings.dino)

    settings = resolve_settings(settings, data.settings, method, data.frame_count)
    transform = MultiViewTransform(settings.views, method.view_count)
    batches = create_batches(settings, data, transform)
    configure_method(method, settings, data, batches, trainer)  # Modality dropout and feature distillation.

    with trainer.open_run_directory(RECIPE_NAME, settings, data.inputs):
        evaluator = fit_method(trainer, method, batches, data)  # Resumes if there is a checkpoint.
        export_encoder(RECIPE_NAME, method, evaluator)


if __name__ == "__main__":
    main()
