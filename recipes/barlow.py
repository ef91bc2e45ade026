"""Barlow Twins (Zbontar et al., 2021, arXiv:2103.03230), as RGB-D Cube R-CNN (Piekenbrinck et al.) applies it.

Two views of a frame, each with its own modality dropout, must give perfectly correlated, non-redundant features.

    accelerate launch -q recipes/barlow.py --data.path DIRECTORY

Shapes: B frames per process, N frames over all processes, C encoder channels, D projector channels.
"""

from dataclasses import dataclass, field

import torch
from lightly.models.modules import BarlowTwinsProjectionHead
from torch import Tensor, nn

from rgbd_ssl.augment import Batch, MultiViewTransform, ViewSettings
from rgbd_ssl.config.checks import check_non_negative, check_positive
from rgbd_ssl.devices.collectives import gather_frames
from rgbd_ssl.encoders import Encoder, create_encoder
from rgbd_ssl.errors import exit_on_user_error
from rgbd_ssl.methods import Method
from rgbd_ssl.methods.losses import compute_barlow_loss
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
from rgbd_ssl.training.task import Metrics

RECIPE_NAME = "barlow"
"""Names the default output directory and appears in the model card. Change it in a copy."""


@dataclass(frozen=True)
class BarlowSettings:
    """The Barlow Twins projector and loss."""

    width: int = 1024
    """D, the width of the projector's three layers."""
    redundancy: float = 0.0051
    """λ, the weight of the redundancy reduction (off-diagonal) term."""
    weight: float = 0.1
    """The weight of the loss, divided by D, when it is added to feature distillation."""

    def __post_init__(self) -> None:
        check_positive(self, "barlow", ("width",))
        check_non_negative(self, "barlow", ("redundancy", "weight"))


@dataclass(frozen=True)
class Settings(PretrainSettings):
    """Pretrain an RGB-D encoder with Barlow Twins."""

    # To change the default augmentation: default_factory=lambda: ViewSettings(size=224, area=(0.08, 1.0))
    views: ViewSettings = field(default_factory=ViewSettings)
    barlow: BarlowSettings = field(default_factory=BarlowSettings)


class BarlowTwins(Method):
    view_count = 2
    min_batch_size = 2  # The cross-correlation is taken over the batch.
    replayable = True

    def __init__(self, encoder: Encoder, settings: BarlowSettings) -> None:
        super().__init__(encoder)
        self.settings = settings
        self.projector = BarlowTwinsProjectionHead(encoder.head_hidden_size, settings.width, settings.width)

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        # Encode both views in one pass. Only feature distillation needs the feature map.
        features = self.encode(batch["views"], pooled_only=self.anchor is None)  # pooled: (2B, C)

        # Gathering before the projector gives its batch norms and the loss the global batch's statistics.
        pooled = gather_frames(features.pooled.unflatten(0, (2, -1)))  # (2, N, C)
        z_a, z_b = self.project_views(pooled)  # Each (N, D).

        # Eq. 2: R = z_aᵀ z_b / N after standardising each channel. Eq. 1: Σᵢ (1 − Rᵢᵢ)² + λ Σᵢ≠ⱼ Rᵢⱼ².
        barlow_loss, correlation = compute_barlow_loss(z_a, z_b, self.settings.redundancy)

        # Not in the paper: add feature distillation if the run has a teacher (--anchor.weight 0 disables it).
        loss, metrics = self.anchored(barlow_loss, self.settings.weight / self.settings.width, features, batch)
        return loss, metrics | {"barlow_loss": barlow_loss, "correlation": correlation}

    def project_views(self, features: Tensor) -> Tensor:
        """(2, N, C) to (2, N, D). The linear layers take both views at once; batch norm is per view."""
        for layer in self.projector.layers:
            is_per_view = isinstance(layer, nn.BatchNorm1d)
            features = torch.stack([layer(view) for view in features]) if is_per_view else layer(features)
        return features


@exit_on_user_error()
def main() -> None:
    settings = parse_settings(Settings)
    trainer = Trainer(settings)  # First, because it starts the process group and seeds the initialisation.
    encoder = create_encoder(**vars(settings.encoder)).to(trainer.device)
    data = open_pretraining_data(settings, encoder)
    method = BarlowTwins(encoder, settings.barlow)

    settings = resolve_settings(settings, data.settings, method, data.frame_count)
    transform = MultiViewTransform(settings.views, method.view_count)
    batches = create_batches(settings, data, transform)
    configure_method(method, settings, data, batches, trainer)  # Modality dropout and feature distillation.

    with trainer.open_run_directory(RECIPE_NAME, settings, data.inputs):
        evaluator = fit_method(trainer, method, batches, data)  # Resumes if there is a checkpoint.
        export_encoder(RECIPE_NAME, method, evaluator)


if __name__ == "__main__":
    main()
