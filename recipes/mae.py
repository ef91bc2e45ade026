"""Masked reconstruction of colour and depth, after MAE (He et al., 2022) and MultiMAE (Bachmann et al., 2022).

With summed embeddings a patch has one token for both modalities, so masking one of them leaves the token in the
sequence, as in SimMIM. That also lets Swin and DLA train this way.

    accelerate launch -q recipes/mae.py --data.path DIRECTORY

Shapes: B frames per process, C encoder channels, L = h × w patches of P × P pixels.
"""

from dataclasses import dataclass, field

import torch.nn.functional as F
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from rgbd_ssl.augment import Batch, MultiViewTransform, Views, ViewSettings
from rgbd_ssl.augment.masks import count_patches, expand_random_values, hide_patches
from rgbd_ssl.encoders import Encoder, create_encoder
from rgbd_ssl.encoders.depth_encoding import encode_depth
from rgbd_ssl.errors import exit_on_user_error, require
from rgbd_ssl.methods import Method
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
from rgbd_ssl.training.task import Metrics

RECIPE_NAME = "mae"
"""Names the default output directory and appears in the model card. Change it in a copy."""
ATTENTION_HEAD_WIDTH = 32


@dataclass(frozen=True)
class MaeSettings:
    """The masked autoencoder's mask and decoder."""

    mask: tuple[float, float] = (0.0, 0.75)
    """The range of a view's mask ratio. Colour and depth patches are masked independently."""
    decoder_width: int = 256
    """The decoder's width."""
    decoder_depth: int = 2
    """The decoder's number of transformer blocks."""
    weight: float = 0.1
    """The weight of the loss when it is added to feature distillation."""

    def __post_init__(self) -> None:
        require(0 <= self.mask[0] <= self.mask[1] < 1, f"mae.mask must be [low, high] within [0, 1), got {self.mask}.")
        require(
            self.decoder_width % ATTENTION_HEAD_WIDTH == 0,
            f"mae.decoder_width must be a multiple of {ATTENTION_HEAD_WIDTH}, got {self.decoder_width}.",
        )


@dataclass(frozen=True)
class Settings(PretrainSettings):
    """Pretrain an RGB-D encoder by masked reconstruction."""

    # To change the default augmentation: default_factory=lambda: ViewSettings(size=224, area=(0.08, 1.0))
    views: ViewSettings = field(default_factory=ViewSettings)
    mae: MaeSettings = field(default_factory=MaeSettings)


class MaskedAutoencoder(Method):
    view_count = 1
    length_scale = 2.0
    replayable = True
    accumulable = True

    def __init__(self, encoder: Encoder, settings: MaeSettings) -> None:
        super().__init__(encoder)
        fusion = encoder.config.fusion
        require(fusion == "early", f"Masked reconstruction needs encoder.fusion early, got {fusion}.")
        self.settings = settings
        width = settings.decoder_width
        self.decoder = nn.Sequential(
            nn.Linear(encoder.num_features, width),
            *(Block(width, width // ATTENTION_HEAD_WIDTH) for _ in range(settings.decoder_depth)),
            nn.LayerNorm(width),
            nn.Linear(width, 6 * encoder.stride**2),  # 3 colour and 3 geometry channels per pixel.
        )

    def sample_visibility(self, views: Views) -> Tensor:
        """(B, 2, h, w) bool, true where colour or depth is visible: modality dropout, then random masking."""
        grid_size = count_patches(views.rgb.shape[-1], self.encoder.stride)
        low, high = self.settings.mask
        mask_ratio = low + (high - low) * views.random_values[:, 1, None, None, None]
        noise = expand_random_values(views.random_values[:, 2], 2 * grid_size**2).view(-1, 2, grid_size, grid_size)
        return self.dropout.sample_keep_mask(views.random_values[:, 0])[..., None, None] & (noise >= mask_ratio)

    def split_patches(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) to (B, L, 3P²)."""
        return F.pixel_unshuffle(images, self.encoder.stride).flatten(2).mT

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        views = batch["views"]

        depth, is_visible = hide_patches(views.depth, self.sample_visibility(views))  # (B, 2, h, w)

        # Encode and decode.
        features = self.encoder.encode(views.rgb, depth, views.intrinsics, is_visible)  # final: (B, C, h, w)
        decoded = self.decoder(features.final.flatten(2).mT).float()
        predicted_colour, predicted_geometry = decoded.chunk(2, dim=-1)  # Each (B, L, 3P²).

        # MAE, Section 3, "Reconstruction target": MSE of per-patch normalised pixels, on masked patches only.
        is_masked = ~is_visible.flatten(2)[..., None]  # (B, 2, L, 1)
        pixels = self.split_patches(views.rgb)
        colour_target = F.layer_norm(pixels, pixels.shape[-1:], eps=1e-4)
        colour_loss = compute_masked_mse(predicted_colour, colour_target, is_masked[:, 0])

        # Unlike MultiMAE, the depth target is normals and inverse depth, on measured pixels only.
        valid_mask = self.split_patches((views.depth > 0).expand(-1, 3, -1, -1).float())
        geometry_target = self.split_patches(encode_depth(views.depth, views.intrinsics, "normals")[:, :3])
        depth_loss = compute_masked_mse(predicted_geometry, geometry_target, is_masked[:, 1] * valid_mask)

        # DistributedDataParallel needs a gradient for the layers that only the pooled output uses.
        depth_loss = depth_loss + 0 * features.pooled.float().mean()

        # Not in the papers: add feature distillation if the run has a teacher (--anchor.weight 0 disables it).
        loss, metrics = self.anchored(colour_loss + depth_loss, self.settings.weight, features, batch)
        return loss, metrics | {"colour_loss": colour_loss, "depth_loss": depth_loss}


@exit_on_user_error()
def main() -> None:
    settings = parse_settings(Settings)
    trainer = Trainer(settings)  # First, because it starts the process group and seeds the initialisation.
    encoder = create_encoder(**vars(settings.encoder)).to(trainer.device)
    data = open_pretraining_data(settings, encoder)
    method = MaskedAutoencoder(encoder, settings.mae)

    settings = resolve_settings(settings, data.settings, method, data.frame_count)
    transform = MultiViewTransform(settings.views, method.view_count)
    batches = create_batches(settings, data, transform)
    configure_method(method, settings, data, batches, trainer)  # Modality dropout and feature distillation.

    with trainer.open_run_directory(RECIPE_NAME, settings, data.inputs):
        evaluator = fit_method(trainer, method, batches, data)  # Resumes if there is a checkpoint.
        export_encoder(RECIPE_NAME, method, evaluator)


if __name__ == "__main__":
    main()
