"""A feature pyramid network (FPN) on an encoder of any family."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from timm.layers import LayerNorm2d
from torch import Tensor, nn

from rgbd_ssl.encoders.backbones import DlaBackbone
from rgbd_ssl.encoders.encoder import Encoder
from rgbd_ssl.errors import require


def select_layers(encoder: Encoder, layers: Sequence[int]) -> list[int]:
    """`layers`, or by default four evenly spaced ones. Freezes the parameters that come after them."""
    backbone = encoder.backbone
    # A backbone with fewer than four levels repeats its first.
    layers = list(layers or (backbone.default_levels[:1] * 3 + backbone.default_levels)[-4:])
    require(
        all(0 <= layer < len(backbone.levels) for layer in layers),
        f"{encoder.config.name} has the layers 0 to {len(backbone.levels) - 1}, got layers={layers}.",
    )
    for parameter in encoder.find_unused_by(layers):  # DDP needs a gradient for each trainable parameter.
        parameter.requires_grad_(False)
    return layers


class FeaturePyramid(nn.Module):
    """Four feature maps of `width` channels, each with twice the stride of the one before.

    `layers` are the backbone levels to read. A ViT's maps have one stride, so they are resampled as in ViTDet,
    and so are the default levels of a backbone with fewer than four stages.
    """

    def __init__(self, encoder: Encoder, width: int, layers: Sequence[int] = (), top_down: bool = True) -> None:
        super().__init__()
        backbone = encoder.backbone
        self.layers = select_layers(encoder, layers)
        self.top_down = top_down
        channel_counts = [backbone.levels[layer]["num_chs"] for layer in self.layers]
        self.strides: list[float] = [backbone.levels[layer]["reduction"] for layer in self.layers]
        projections: list[nn.Module] = [nn.Conv2d(channel_count, width, 1) for channel_count in channel_counts]
        if not all(2 * fine == coarse for fine, coarse in pairwise(self.strides)):
            require(
                backbone.is_isotropic or not layers,
                f"layers must be four stages in a row, got {self.layers} with strides {self.strides}.",
            )
            level_strides = self.strides
            coarsest_stride = 2 * encoder.stride if backbone.is_isotropic else encoder.stride
            self.strides = [coarsest_stride / divisor for divisor in (8, 4, 2, 1)]
            for index, (source, target) in enumerate(zip(level_strides, self.strides, strict=True)):
                factor = round(max(source / target, target / source))
                if source > target:
                    projections[index] = nn.ConvTranspose2d(channel_counts[index], width, factor, factor)
                elif source < target:
                    projections[index] = nn.Sequential(nn.MaxPool2d(factor, ceil_mode=True), projections[index])
        norm_class = nn.Identity if isinstance(backbone, DlaBackbone) else LayerNorm2d
        self.laterals = nn.ModuleList(
            nn.Sequential(norm_class(channel_count), projection)
            for channel_count, projection in zip(channel_counts, projections, strict=True)
        )

    def forward(self, intermediates: list[Tensor]) -> list[Tensor]:
        """The encoder's (B, C, h, w) maps at `layers` to (B, width, h, w) maps at `strides`, finest first."""
        feature_maps = [
            lateral(intermediate.contiguous(memory_format=torch.channels_last))
            for lateral, intermediate in zip(self.laterals, intermediates, strict=True)
        ]
        if self.top_down:
            for index in (2, 1, 0):
                height, width = feature_maps[index].shape[2:]
                upsampled = F.interpolate(feature_maps[index + 1], scale_factor=2)[..., :height, :width]
                feature_maps[index] = feature_maps[index] + upsampled
        return feature_maps
