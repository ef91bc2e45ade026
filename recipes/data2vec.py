"""data2vec (Baevski et al., 2022, arXiv:2202.03555), which RGB-D Cube R-CNN (Piekenbrinck et al.) proposes for RGB-D.

A student with masked patches and dropped modalities regresses the averaged top layers of an exponential moving average
(EMA) teacher that sees everything.

    accelerate launch -q recipes/data2vec.py --data.path DIRECTORY

Shapes: B frames per process, C encoder channels, h × w patches.
"""

import copy
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rgbd_ssl.augment import Batch, MultiViewTransform, Views, ViewSettings
from rgbd_ssl.augment.masks import count_patches, expand_random_values, hide_patches
from rgbd_ssl.config.checks import check_fractions, check_non_negative, check_positive
from rgbd_ssl.encoders import Encoder, create_encoder
from rgbd_ssl.errors import TrainingFailed, exit_on_user_error, require
from rgbd_ssl.methods import Method
from rgbd_ssl.methods.ema import compute_momentum, update_average
from rgbd_ssl.methods.losses import compute_masked_mse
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

RECIPE_NAME = "data2vec"
"""Names the default output directory and appears in the model card. Change it in a copy."""
MIN_TARGET_STD = 0.1


@dataclass(frozen=True)
class Data2vecSettings:
    """data2vec's mask and targets."""

    mask: tuple[float, float] = (0.0, 0.6)
    """The range of a view's mask ratio. A masked patch loses both modalities."""
    block: int = 2
    """Patches are masked in squares with this side."""
    layers: int = 6
    """K, the number of the teacher's last blocks that are averaged. A hierarchical backbone uses its last stage."""
    momentum: float | None = None
    """The EMA teacher's initial momentum, which rises to 1. By default it averages over a tenth of the run."""
    weight: float = 0.1
    """The weight of the loss when it is added to feature distillation."""

    def __post_init__(self) -> None:
        low, high = self.mask
        require(0 <= low <= high < 1, f"data2vec.mask must be [low, high] within [0, 1), got {self.mask}.")
        check_positive(self, "data2vec", ("block", "layers"))
        check_fractions(self, "data2vec", ("momentum",))
        check_non_negative(self, "data2vec", ("weight",))


@dataclass(frozen=True)
class Settings(PretrainSettings):
    """Pretrain an RGB-D encoder with data2vec."""

    # To change the default augmentation: default_factory=lambda: ViewSettings(size=224, area=(0.08, 1.0))
    views: ViewSettings = field(default_factory=ViewSettings)
    data2vec: Data2vecSettings = field(default_factory=Data2vecSettings)


class Data2vec(Method):
    view_count = 1
    length_scale = 2.0
    replayable = True
    accumulable = True

    def __init__(self, encoder: Encoder, settings: Data2vecSettings) -> None:
        super().__init__(encoder)
        fusion = encoder.config.fusion
        require(fusion == "early", f"data2vec needs encoder.fusion early, got {fusion}.")
        self.settings = settings
        backbone = encoder.backbone
        self.levels = list(range(len(backbone.levels)))[-settings.layers if backbone.is_isotropic else -1 :]
        self.head = nn.Linear(encoder.num_features, backbone.levels[-1]["num_chs"])
        self.teacher = copy.deepcopy(encoder).requires_grad_(False)

    def train(self, mode: bool = True) -> "Data2vec":
        super().train(mode)
        self.teacher.eval()
        return self

    def sample_visibility(self, views: Views) -> Tensor:
        """(B, 2, h, w) bool, true where colour or depth is visible: modality dropout, then block masking."""
        grid_size = count_patches(views.rgb.shape[-1], self.encoder.stride)
        low, high = self.settings.mask
        mask_ratio = low + (high - low) * views.random_values[:, 1, None, None, None]
        noise = expand_random_values(views.random_values[:, 2], grid_size**2).view(-1, 1, grid_size, grid_size)
        block_indices = torch.arange(grid_size, device=noise.device) // self.settings.block
        is_unmasked = noise[:, :, block_indices[:, None], block_indices] >= mask_ratio
        return self.dropout.sample_keep_mask(views.random_values[:, 0])[..., None, None] & is_unmasked

    @torch.no_grad()
    def compute_targets(self, views: Views) -> Tensor:
        """(B, h·w, C). Section 3.3: each layer is normalised, which prevents collapse, and the layers are averaged."""
        layers = self.teacher.encode(views.rgb, views.depth, views.intrinsics, levels=self.levels).intermediates
        targets = torch.stack([F.instance_norm(layer.float()) for layer in layers]).mean(0).flatten(2).mT
        return F.layer_norm(targets, targets.shape[2:])

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        views = batch["views"]
        targets = self.compute_targets(views)

        depth, is_visible = hide_patches(views.depth, self.sample_visibility(views))  # (B, 2, h, w)
        features = self.encoder.encode(views.rgb, depth, views.intrinsics, is_visible)
        predicted = self.head(features.final.flatten(2).mT).float()  # (B, h·w, C)

        # Section 3.4, with data2vec 2.0's squared error, on the patches that lack at least one modality.
        data2vec_loss = compute_masked_mse(predicted, targets, ~is_visible.all(1).flatten(1)[..., None])

        # DistributedDataParallel needs a gradient for the layers that only the pooled output uses.
        data2vec_loss = data2vec_loss + 0 * features.pooled.float().mean()

        # Not in the paper: add feature distillation if the run has a teacher (--anchor.weight 0 disables it).
        loss, metrics = self.anchored(data2vec_loss, self.settings.weight, features, batch)
        return loss, metrics | {"data2vec_loss": data2vec_loss, "target_std": targets.std(1).mean()}

    def end_step(self, progress: Progress) -> None:
        update_average([self.teacher], [self.encoder], compute_momentum(self.settings.momentum, progress))

    def review(self, metrics: dict[str, float], progress: Progress) -> None:
        if metrics["target_std"] < MIN_TARGET_STD:
            raise TrainingFailed(
                f"data2vec collapsed: at step {progress.step} its targets vary by {metrics['target_std']:.2g} within a "
                "view. Lower optimiser.lr, or raise data2vec.momentum."
            )


@exit_on_user_error()
def main() -> None:
    settings = parse_settings(Settings)
    trainer = Trainer(settings)  # First, because it starts the process group and seeds the initialisation.
    encoder = create_encoder(**vars(settings.encoder)).to(trainer.device)
    data = open_pretraining_data(settings, encoder)
    method = Data2vec(encoder, settings.data2vec)

    settings = resolve_settings(settings, data.settings, method, data.frame_count)
    transform = MultiViewTransform(settings.views, method.view_count)
    batches = create_batches(settings, data, transform)
    configure_method(method, settings, data, batches, trainer)  # Modality dropout and feature distillation.

    with trainer.open_run_directory(RECIPE_NAME, settings, data.inputs):
        evaluator = fit_method(trainer, method, batches, data)  # Resumes if there is a checkpoint.
        export_encoder(RECIPE_NAME, method, evaluator)


if __name__ == "__main__":
    main()
