"""The default segmentation head: a lightweight multi-scale decoder on an RGB-D encoder."""

import torch
import torch.nn.functional as F
from timm.layers import LayerNorm2d
from torch import Tensor, nn

from rgbd_ssl.encoders import Encoder
from rgbd_ssl.encoders.backbones import VitBackbone
from rgbd_ssl.encoders.depth_encoding import encode_depth
from rgbd_ssl.geometry.cameras import compute_pixel_slopes
from rgbd_ssl.modules.lora import DepthLora
from rgbd_ssl.modules.pyramid import FeaturePyramid
from rgbd_ssl.segmentation.config import SegmenterConfig
from rgbd_ssl.segmentation.networks.network import Network, NetworkOutput, resize_like

BLACK_THRESHOLD = 3 / 255
"""An image whose mean is at most this is treated as missing colour."""
DETAIL_WIDTH = 24
DETAIL_GAIN = 3
MAX_POSITION_MAGNITUDE = 3
MIN_LOG_STD = 0.005


class PyramidHead(Network):
    """A linear classifier on the last feature map, which converges quickly, plus a near-zero finer residual."""

    def __init__(self, encoder: Encoder, config: SegmenterConfig) -> None:
        super().__init__()
        self.size_divisor = encoder.stride
        self.resizes_detail = config.aligned_detail and encoder.stride % 4 != 0
        width = config.width
        class_count = len(config.class_names)
        layers = config.layers
        if not layers and isinstance(encoder.backbone, VitBackbone):
            levels = encoder.backbone.default_levels
            # The first level is repeated for a ViT that has fewer than three.
            *_, middle, late, last = levels[:1] * 2 + levels
            layers = [last, late, middle, last]
        self.pyramid = FeaturePyramid(encoder, width, layers, top_down=False)
        last_width = encoder.backbone.levels[self.pyramid.layers[-1]]["num_chs"]
        self.linear = nn.Sequential(LayerNorm2d(last_width), nn.Conv2d(last_width, class_count, 1))
        # Patch features blur object boundaries, so two convolutions recover them from the input pixels.
        self.detail = nn.Sequential(
            nn.Conv2d(7, DETAIL_WIDTH, 4, 2, 1), nn.GELU(), nn.Conv2d(DETAIL_WIDTH, width, 4, 2, 1)
        )
        self.placement = nn.Conv2d(2, DETAIL_WIDTH, 4, 2, 1, bias=False).requires_grad_(config.inputs != "colour")
        self.detail.get_parameter("2.weight").data.mul_(DETAIL_GAIN)
        self.correction = nn.Sequential(
            LayerNorm2d(width),
            nn.GELU(),
            nn.Conv2d(width, width, 3, padding=1, groups=width),
            nn.Conv2d(width, width, 1),
            nn.GELU(),
            nn.Conv2d(width, class_count, 1),
        )
        for parameter in (*self.linear[-1].parameters(), *self.correction[-1].parameters()):
            nn.init.normal_(parameter, std=1e-3)
        self.adapter = DepthLora(encoder, config.adapter_rank) if config.adapter_rank else None

    def forward(
        self, encoder: Encoder | None, rgb: Tensor | None, depth: Tensor | None, intrinsics: Tensor, keep: Tensor | None
    ) -> NetworkOutput:
        assert encoder is not None
        # Training passes `keep` and routes its views itself, so it never synchronises with the GPU to read a mask.
        routes_black_images = keep is None
        keep = None if rgb is None or depth is None else find_usable_modalities(rgb, depth, keep)
        if self.adapter and rgb is None:
            encoder = self.adapter(encoder)
        elif self.adapter and keep is not None and torch.compiler.is_exporting():
            encoder = self.adapter(encoder, ~keep[:, 0])
        elif self.adapter and keep is not None and routes_black_images and not keep[:, 0].all():
            assert rgb is not None and depth is not None
            return self._forward_split_batch(encoder, rgb, depth, intrinsics.expand(len(rgb), 3, 3), keep[:, 0])
        feature_maps = encoder.encode(rgb, depth, intrinsics, keep, self.pyramid.layers).intermediates
        finest_level, *coarser_levels = self.pyramid(feature_maps)
        fused = coarser_levels.pop()
        for level in (*reversed(coarser_levels), finest_level):
            fused = level + resize_like(fused, level)
        first_conv, activation, second_conv = self.detail
        detail = first_conv(_concatenate_pixel_inputs(rgb, depth, intrinsics, keep))
        if depth is not None:
            detail = detail + self.placement(encode_position(depth, intrinsics, keep))
        if self.resizes_detail:  # The second stride would drop an odd last row or column, and so stretch the others.
            detail = F.interpolate(detail, [(length + 1) // 2 * 2 for length in detail.shape[2:]], mode="bilinear")
        fused = fused + resize_like(second_conv(activation(detail)), fused)
        logits = self.correction(fused) + resize_like(self.linear(feature_maps[-1]), fused)
        return NetworkOutput(logits, features=feature_maps[-1])

    def _forward_split_batch(
        self, encoder: Encoder, rgb: Tensor, depth: Tensor, intrinsics: Tensor, has_colour: Tensor
    ) -> NetworkOutput:
        """One depth-only pass through the LoRA where `has_colour` (B,) is false, and one pass for the other images."""
        depth_only_logits = self(encoder, None, depth[~has_colour], intrinsics[~has_colour], None).logits
        logits = depth_only_logits.new_empty(len(has_colour), *depth_only_logits.shape[1:])
        logits[~has_colour] = depth_only_logits
        if has_colour.any():
            logits[has_colour] = self(encoder, rgb[has_colour], depth[has_colour], intrinsics[has_colour], None).logits
        return NetworkOutput(logits)


def find_usable_modalities(rgb: Tensor, depth: Tensor, keep: Tensor | None) -> Tensor:
    """(B, 2) bool for colour and depth. Black colour and all-invalid depth are missing; if both are, colour is used."""
    use_depth = depth.amax((1, 2, 3)) > 0
    use_colour = rgb.mean((1, 2, 3)) > BLACK_THRESHOLD
    if keep is not None:
        use_colour = use_colour & keep[:, 0]
        use_depth = use_depth & keep[:, 1]
    return torch.stack([use_colour | ~use_depth, use_depth], dim=1)


def _concatenate_pixel_inputs(
    rgb: Tensor | None, depth: Tensor | None, intrinsics: Tensor, keep: Tensor | None
) -> Tensor:
    """(B, 7, H, W): colour in [-2, 2], surface normals and the valid mask. A missing modality's channels are 0."""
    modalities = [] if rgb is None else [4 * rgb - 2]
    if depth is not None:
        normals = encode_depth(depth, intrinsics, "normals")[:, :3]
        modalities.append(torch.cat([normals, (depth > 0).to(depth.dtype)], dim=1))
    if keep is not None:
        modalities = [channels * keep[:, index, None, None, None] for index, channels in enumerate(modalities)]
    channel_padding = (3 if rgb is None else 0, 4 if depth is None else 0)
    pixels = F.pad(torch.cat(modalities, dim=1), (0, 0, 0, 0, *channel_padding))
    return pixels.contiguous(memory_format=torch.channels_last)


def encode_position(depth: Tensor, intrinsics: Tensor, keep: Tensor | None) -> Tensor:
    """(B, 2, H, W), 0 where invalid: log depth standardised per image, and camera-frame y in metres (down).

    The first channel separates foreground from background, and is invariant to the depth's scale.
    """
    valid_mask = depth > 0 if keep is None else (depth > 0) & keep[:, 1, None, None, None]
    valid_count = valid_mask.sum((2, 3), keepdim=True).clamp(min=1)
    log_depth = depth.clamp(min=1e-3).log() * valid_mask
    centred = (log_depth - log_depth.sum((2, 3), keepdim=True) / valid_count) * valid_mask
    std = (centred.square().sum((2, 3), keepdim=True) / valid_count).sqrt().clamp(min=MIN_LOG_STD)
    camera_y = compute_pixel_slopes(intrinsics, *depth.shape[2:])[1] * depth * valid_mask
    encoding = torch.cat([centred / std, camera_y], dim=1).clamp(-MAX_POSITION_MAGNITUDE, MAX_POSITION_MAGNITUDE)
    return encoding.contiguous(memory_format=torch.channels_last)
