"""SegFormer (Xie et al., 2021), and the MiT encoder and head that CMX and TokenFusion share with it."""

from collections.abc import Sequence
from typing import Any

import torch
from timm.models.pvt_v2 import PyramidVisionTransformerV2
from torch import Tensor, nn

from rgbd_ssl.segmentation.config import SegmenterConfig
from rgbd_ssl.segmentation.networks.network import (
    CHANNEL_DROPOUT,
    DROP_PATH,
    ComparisonNetwork,
    NetworkOutput,
    resize_like,
)

WIDTHS = {"b0": (32, 64, 160, 256), "b1": (64, 128, 320, 512), "b2": (64, 128, 320, 512)}
BLOCK_COUNTS = {"b0": (2, 2, 2, 2), "b1": (2, 2, 2, 2), "b2": (3, 4, 6, 3)}
HEAD_COUNTS = (1, 2, 5, 8)
SPATIAL_REDUCTION_RATIOS = (8, 4, 2, 1)


def _init_stem_bias(convolution: nn.Conv2d) -> None:
    """Replace timm's zero bias with evenly spaced values over PyTorch's default range, without using the RNG.

    Dropped modalities, depth holes and masked backgrounds are exactly 0. With zero biases their tokens stay 0, so every
    LayerNorm multiplies their gradient by 1 / sqrt(eps), and the product overflows.
    """
    assert convolution.bias is not None
    bound = convolution.weight.shape[1:].numel() ** -0.5
    with torch.no_grad():
        convolution.bias.copy_(torch.linspace(-bound, bound, convolution.out_channels))


class Mit(nn.Module):
    """The Mix Transformer encoder, which is timm's PVTv2 with an MLP ratio of 4 in every stage."""

    def __init__(self, size: str) -> None:
        super().__init__()
        model = PyramidVisionTransformerV2(
            num_classes=0,
            depths=BLOCK_COUNTS[size],
            embed_dims=WIDTHS[size],
            num_heads=HEAD_COUNTS,
            sr_ratios=SPATIAL_REDUCTION_RATIOS,
            mlp_ratios=(4,) * 4,
            drop_path_rate=DROP_PATH,
        )
        self.stages: Any = model.stages
        self.stages[0].downsample = model.patch_embed
        _init_stem_bias(model.patch_embed.proj)

    def forward(self, image: Tensor) -> list[Tensor]:
        feature_maps = [image]
        for stage in self.stages:
            feature_maps.append(stage(feature_maps[-1]))
        return feature_maps[1:]


class MlpHead(nn.Module):
    """The all-MLP decoder: four feature maps to (B, classes, h, w) logits at the resolution of the first."""

    def __init__(self, in_widths: Sequence[int], width: int, class_count: int, bias: bool = False) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Conv2d(in_width, width, 1) for in_width in in_widths)
        self.classifier = nn.Sequential(
            nn.Conv2d(4 * width, width, 1, bias=bias),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Dropout2d(CHANNEL_DROPOUT),
            nn.Conv2d(width, class_count, 1),
        )

    def forward(self, feature_maps: Sequence[Tensor]) -> Tensor:
        levels = []
        for projection, feature_map in zip(self.projections, feature_maps, strict=True):
            projected = projection(feature_map.contiguous(memory_format=torch.channels_last))
            levels.append(resize_like(projected, feature_maps[0]))
        return self.classifier(torch.cat(levels[::-1], dim=1))


class SegFormer(ComparisonNetwork):
    def __init__(self, config: SegmenterConfig, size: str) -> None:
        super().__init__(config)
        self.mit = Mit(size)
        self.head = MlpHead(WIDTHS[size], 768 if size == "b2" else 256, len(config.class_names))

    def segment_images(self, colour: Tensor, depth: Tensor) -> NetworkOutput:
        return NetworkOutput(self.head(self.mit(colour)))
