"""HiDANet (Wu et al., 2023, arXiv:2301.07405): binary foreground from colour, from depth, and from their fusion."""

from collections.abc import Sequence
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rgbd_ssl.data.classes import IGNORED
from rgbd_ssl.encoders import Encoder
from rgbd_ssl.errors import require
from rgbd_ssl.segmentation.config import SegmenterConfig
from rgbd_ssl.segmentation.networks.network import ComparisonNetwork, NetworkOutput, resize_like

BACKBONE = "res2net50_26w_4s"
WIDTH = 32
BIN_COUNT = 64
SIDE_WEIGHTS = (0.8, 0.6, 0.4, 0.2)
"""Of the fused decoder's coarser outputs, finest first."""
BOUNDARY_WEIGHT = 5
BOUNDARY_WINDOW = 31


def compute_depth_bands(depth: Tensor) -> Tensor:
    """(B, 3, H, W) masks that split each (B, 1, H, W) image by multi-Otsu: the two thresholds, of BIN_COUNT between
    its extremes, that maximise the variance between the three classes."""
    low = depth.amin((2, 3), keepdim=True)
    bins = (
        ((depth - low) / (depth.amax((2, 3), keepdim=True) - low).clamp(min=1e-6) * BIN_COUNT)
        .long()
        .clamp(max=BIN_COUNT - 1)
    )
    indices = torch.arange(BIN_COUNT, device=depth.device)
    pixels = bins.flatten(1)
    histogram = depth.new_zeros(depth.shape[0], BIN_COUNT, dtype=torch.float32).scatter_add(
        1, pixels, torch.ones_like(pixels).float()
    )
    # Centred, so that float32 resolves small differences between thresholds.
    values = indices - (histogram * indices).sum(1, keepdim=True) / histogram.sum(1, keepdim=True)
    cumulative = torch.stack([histogram, histogram * values]).cumsum(2)
    first = cumulative[..., :, None]
    second = cumulative[..., None, :]
    classes = (first, second - first, cumulative[..., -1:, None] - second)
    variances = sum(sums.square() / counts.clamp(min=1) for counts, sums in classes) * (indices[:, None] < indices)
    best = variances.flatten(1).argmax(1)[:, None, None, None]
    band_indices = (bins > best // BIN_COUNT).long() + (bins > best % BIN_COUNT)
    return (band_indices == indices[:3, None, None]).to(depth.dtype)


def _create_convolution(in_channels: int, out_channels: int, kernel_size: int = 3, dilation: int = 1) -> nn.Sequential:
    padding = dilation * (kernel_size // 2)
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, padding=padding, dilation=dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU())


class GranularityAttention(nn.Module):
    """Efficient channel attention within each depth band, added to its input."""

    def __init__(self) -> None:
        super().__init__()
        self.mixing = nn.Conv1d(3, 3, 3, padding=1, groups=3, bias=False)

    def forward(self, features: Tensor, bands: Tensor) -> Tensor:
        masks = resize_like(bands, features).flatten(2).to(features.dtype)
        means = masks @ features.flatten(2).mT / masks.sum(2, keepdim=True).clamp(min=1)  # (B, 3, C)
        return features * (1 + (self.mixing(means).sigmoid().mT @ masks).view_as(features))


class CrossDualAttention(nn.Module):
    """Each modality's channel and spatial attention weights the other's features."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.reductions = nn.ModuleList(_create_convolution(channel_count, WIDTH, 1) for _ in range(2))
        self.channel = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH // 4), nn.ReLU(), nn.Linear(WIDTH // 4, WIDTH)) for _ in range(2)
        )
        self.spatial = nn.ModuleList(nn.Conv2d(2, 1, 7, padding=3) for _ in range(2))
        self.fusion = _create_convolution(2 * WIDTH, WIDTH)

    def forward(self, colour: Tensor, depth: Tensor) -> Tensor:
        streams = [reduction(features) for reduction, features in zip(self.reductions, (colour, depth), strict=True)]
        attended = []
        for source, target, channel, spatial in zip(
            streams, reversed(streams), self.channel, self.spatial, strict=True
        ):
            channel_weights = (channel(source.mean((2, 3))) + channel(source.amax((2, 3)))).sigmoid()
            pooled = torch.cat([source.mean(1, keepdim=True), source.amax(1, keepdim=True)], dim=1)
            attended.append(target * channel_weights[..., None, None] * spatial(pooled).sigmoid())
        return self.fusion(torch.cat(attended, dim=1))


class Decoder(nn.Module):
    """Top-down: each level joins the upsampled coarser one, and is read at three dilations."""

    def __init__(self, channel_counts: Sequence[int]) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(_create_convolution(count, WIDTH, 1) for count in channel_counts)
        self.contexts = nn.ModuleList(
            nn.ModuleList(_create_convolution(WIDTH, WIDTH, 3, dilation) for dilation in (1, 3, 5))
            for _ in channel_counts
        )

    def forward(self, levels: Sequence[Tensor]) -> list[Tensor]:
        """Finest first."""
        outputs: list[Tensor] = []
        context: Any
        for level, lateral, context in reversed(list(zip(levels, self.laterals, self.contexts, strict=True))):
            features = lateral(level)
            if outputs:
                features = features + resize_like(outputs[0], features)
            outputs.insert(0, sum((branch(features) for branch in context), features))
        return outputs


class HiDANet(ComparisonNetwork):
    """With one modality, the result is that modality's own decoder's."""

    def __init__(self, config: SegmenterConfig) -> None:
        super().__init__(config)
        require(len(config.class_names) == 2, f"hidanet needs two classes, got {len(config.class_names)}.")
        self.streams = nn.ModuleList(
            timm.create_model(BACKBONE, features_only=True, in_chans=count) for count in (3, 1)
        )
        feature_info: Any = self.streams[0].feature_info
        channel_counts = feature_info.channels()
        self.head = nn.Module()
        self.head.attention = nn.ModuleList(
            nn.ModuleList(GranularityAttention() for _ in range(2)) for _ in channel_counts
        )
        self.head.fusion = nn.ModuleList(map(CrossDualAttention, channel_counts))
        self.head.decoders = nn.ModuleList(
            map(Decoder, (channel_counts, channel_counts, [3 * WIDTH] * len(channel_counts)))
        )
        self.head.outputs = nn.ModuleList(nn.Conv2d(WIDTH, 1, 1) for _ in range(3 + len(SIDE_WEIGHTS)))

    def forward(
        self, encoder: Encoder | None, rgb: Tensor | None, depth: Tensor | None, intrinsics: Tensor, keep: Tensor | None
    ) -> NetworkOutput:
        output = super().forward(encoder, rgb, depth, intrinsics, keep)
        if rgb is None or depth is None:
            return NetworkOutput(output.branches[1 if rgb is None else 0])
        return output

    def segment_images(self, colour: Tensor, depth: Tensor) -> NetworkOutput:
        head: Any = self.head
        bands = compute_depth_bands(depth)
        colour_levels, depth_levels = (
            stream(image) for stream, image in zip(self.streams, (colour, depth), strict=True)
        )
        colour_maps = head.decoders[0](colour_levels)
        depth_maps = head.decoders[1](depth_levels)
        fused_levels = []
        for index, (colour_attention, depth_attention) in enumerate(head.attention):
            fused = head.fusion[index](
                colour_attention(colour_levels[index], bands), depth_attention(depth_levels[index], bands)
            )
            fused_levels.append(torch.cat([fused, colour_maps[index], depth_maps[index]], dim=1))
        finest, *coarser = head.decoders[2](fused_levels)
        feature_maps = (finest, colour_maps[0], depth_maps[0], *coarser)
        # The background's logit is 0.
        logits, *branches = (
            F.pad(output(features), (0, 0, 0, 0, 1, 0))
            for output, features in zip(head.outputs, feature_maps, strict=True)
        )
        return NetworkOutput(logits, branches)

    def compute_loss(self, output: NetworkOutput, labels: Tensor) -> Tensor:
        """Cross-entropy and IoU loss with more weight near boundaries, plus the plain IoU loss, on every output."""
        target = (labels[:, None] == 1).float()
        is_labelled = labels[:, None] != IGNORED
        local_mean = F.avg_pool2d(F.pad(target, (BOUNDARY_WINDOW // 2,) * 4), BOUNDARY_WINDOW, 1)
        weights = (1 + BOUNDARY_WEIGHT * (local_mean - target).abs()) * is_labelled
        losses = []
        for logits, output_weight in zip((output.logits, *output.branches), (1, 1, 1, *SIDE_WEIGHTS), strict=True):
            logits = resize_like(logits[:, 1:].float(), target)
            errors = F.binary_cross_entropy_with_logits(logits, target, weights, reduction="none")
            loss = errors.sum((2, 3)) / weights.sum((2, 3)).clamp(min=1)
            probabilities = logits.sigmoid()
            for pixel_weights in (weights, is_labelled):
                intersection = (probabilities * target * pixel_weights).sum((2, 3))
                union = ((probabilities + target) * pixel_weights).sum((2, 3)) - intersection
                loss = loss + 1 - (intersection + 1) / (union + 1)
            losses.append(output_weight * loss.mean())
        return torch.stack(losses).sum()
