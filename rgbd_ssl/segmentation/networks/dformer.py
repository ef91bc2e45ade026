"""DFormer (Yin et al., 2024): a depth stream of half the width modulates each block of the colour stream."""

import itertools

import torch
import torch.nn.functional as F
from timm.layers import DropPath
from torch import Tensor, nn

from rgbd_ssl.segmentation.config import SegmenterConfig
from rgbd_ssl.segmentation.networks.hamburger import HamburgerDecoder
from rgbd_ssl.segmentation.networks.network import DROP_PATH, ComparisonNetwork, NetworkOutput

WIDTHS_AND_DEPTHS = {
    "tiny": ((32, 64, 128, 256), (3, 3, 5, 2)),
    "small": ((64, 128, 256, 512), (2, 2, 4, 2)),
    "base": ((64, 128, 256, 512), (3, 3, 12, 2)),
    "large": ((96, 192, 288, 576), (3, 3, 12, 2)),
}
HEAD_COUNTS = (1, 2, 4, 8)
MLP_RATIOS = (8, 8, 4, 4)
QUERY_GRID_SIZE = 7
LAYER_SCALE_INIT = 1e-6
NORM_EPSILON = 1e-6
LARGE_DROP_PATH = 0.15


class DepthwiseConv(nn.Conv2d):
    """On channels-last (B, H, W, C) tensors, like every layer inside a block."""

    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__(width, width, kernel_size, padding=kernel_size // 2, groups=width)

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class GlobalAwareness(nn.Module):
    """Global awareness attention (GAA): queries pooled from both streams attend to the main stream."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.queries = nn.Linear(width + width // 2, width // 2)
        self.keys_and_values = nn.Linear(width, width)

    def forward(self, concatenated: Tensor, hidden: Tensor) -> Tensor:
        """(B, H, W, 3C/2) and (B, H, W, C) to (B, H, W, C/2)."""
        pooled = F.adaptive_avg_pool2d(concatenated.permute(0, 3, 1, 2), QUERY_GRID_SIZE).flatten(2).mT
        projections = (self.queries(pooled), *self.keys_and_values(hidden.flatten(1, 2)).chunk(2, dim=2))
        queries, keys, values = (tokens.unflatten(2, (self.head_count, -1)).transpose(1, 2) for tokens in projections)
        attended = F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)
        grid = attended.mT.unflatten(2, (QUERY_GRID_SIZE, QUERY_GRID_SIZE))
        return F.interpolate(grid, hidden.shape[1:3], mode="bilinear").permute(0, 2, 3, 1)


class ResidualUpdate(nn.Module):
    """One stream's two residual branches, with layer scale: a projection of the token mixer's output, then an MLP."""

    def __init__(self, mixer_width: int, width: int, mlp_ratio: int, drop_path: float) -> None:
        super().__init__()
        self.projection = nn.Linear(mixer_width, width)
        self.norm = nn.LayerNorm(width, NORM_EPSILON)
        self.expand = nn.Linear(width, mlp_ratio * width)
        self.position = DepthwiseConv(mlp_ratio * width, 3)
        self.contract = nn.Linear(mlp_ratio * width, width)
        self.drop_path = DropPath(drop_path)
        self.mixer_scale = nn.Parameter(torch.full((width,), LAYER_SCALE_INIT))
        self.forward_scale = nn.Parameter(torch.full((width,), LAYER_SCALE_INIT))

    def forward(self, stream: Tensor, mixed: Tensor) -> Tensor:
        stream = stream + self.drop_path(self.mixer_scale * self.projection(mixed))
        hidden = self.expand(self.norm(stream))
        return stream + self.drop_path(self.forward_scale * self.contract(F.gelu(hidden + self.position(hidden))))


class Block(nn.Module):
    """Updates the (B, H, W, C) main stream, normally colour, and the (B, H, W, C/2) side stream, normally depth."""

    def __init__(self, width: int, stage_index: int, drop_path: float, is_last: bool) -> None:
        super().__init__()
        side_width = width // 2
        self.main_norm = nn.LayerNorm(width, NORM_EPSILON)
        self.side_norm = nn.LayerNorm(side_width, NORM_EPSILON)
        self.from_main = nn.Linear(width, 2 * width + side_width)
        self.base = nn.Sequential(DepthwiseConv(width, 7), nn.Linear(width, width))
        self.local = nn.Sequential(
            nn.Linear(side_width, side_width), DepthwiseConv(side_width, 7), nn.Linear(side_width, side_width)
        )
        self.awareness = GlobalAwareness(width, HEAD_COUNTS[stage_index]) if stage_index else None
        mixer_width = width + side_width * (2 if stage_index else 1)
        self.main = ResidualUpdate(mixer_width, width, MLP_RATIOS[stage_index], drop_path)
        self.side = None if is_last else ResidualUpdate(mixer_width, side_width, MLP_RATIOS[stage_index], drop_path)

    def forward(self, main_stream: Tensor, side_stream: Tensor) -> tuple[Tensor, Tensor]:
        main_normalised = self.main_norm(main_stream)
        side_normalised = self.side_norm(side_stream)
        hidden, base_gate, local_gate = self.from_main(main_normalised).split(main_stream.shape[3], dim=3)
        hidden = F.gelu(hidden)
        global_context = []
        if self.awareness:
            global_context.append(self.awareness(torch.cat([main_normalised, side_normalised], dim=3), hidden))
        mixed = torch.cat(
            [base_gate * self.base(hidden), *global_context, local_gate * self.local(side_normalised)], dim=3
        )
        main_stream = self.main(main_stream, mixed)
        if self.side:
            side_stream = self.side(side_stream, mixed)
        return main_stream, side_stream


def _create_strided_conv(in_channels: int, out_channels: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1)


def _create_downsampling_layers(in_channels: int, widths: list[int]) -> nn.ModuleList:
    """A stem of stride 4, then a layer of stride 2 before each later stage."""
    hidden_width = widths[0] // 2
    stem = nn.Sequential(
        _create_strided_conv(in_channels, hidden_width),
        nn.BatchNorm2d(hidden_width),
        nn.GELU(),
        _create_strided_conv(hidden_width, widths[0]),
        nn.BatchNorm2d(widths[0]),
    )
    layers = nn.ModuleList([stem])
    for in_width, out_width in itertools.pairwise(widths):
        layers.append(nn.Sequential(nn.BatchNorm2d(in_width), _create_strided_conv(in_width, out_width)))
    return layers


class DFormer(ComparisonNetwork):
    """When trained on a single modality, it feeds that modality to both streams, as in Benschop's thesis."""

    def __init__(self, config: SegmenterConfig, size: str) -> None:
        super().__init__(config)
        widths, block_counts = WIDTHS_AND_DEPTHS[size]
        self.inputs = config.inputs
        main_channels = 1 if self.inputs == "depth" else 3
        side_channels = 3 if self.inputs == "colour" else 1
        self.main_reductions = _create_downsampling_layers(main_channels, list(widths))
        self.side_reductions = _create_downsampling_layers(side_channels, [width // 2 for width in widths])
        last_index = sum(block_counts) - 1
        max_drop_path = LARGE_DROP_PATH if size == "large" else DROP_PATH
        self.stages = nn.ModuleList()
        for stage_index, width in enumerate(widths):
            blocks = nn.ModuleList()
            for index in range(sum(block_counts[:stage_index]), sum(block_counts[: stage_index + 1])):
                blocks.append(Block(width, stage_index, max_drop_path * index / last_index, index == last_index))
            self.stages.append(blocks)
        self.head = HamburgerDecoder(sum(widths[1:]), len(config.class_names))

    def segment_images(self, colour: Tensor, depth: Tensor) -> NetworkOutput:
        main_stream = depth if self.inputs == "depth" else colour
        side_stream = colour if self.inputs == "colour" else depth
        feature_maps = []
        stages = zip(self.main_reductions, self.side_reductions, self.stages, strict=True)
        for main_reduction, side_reduction, blocks in stages:
            main_stream = main_reduction(main_stream).permute(0, 2, 3, 1)
            side_stream = side_reduction(side_stream).permute(0, 2, 3, 1)
            for block in blocks.children():
                main_stream, side_stream = block(main_stream, side_stream)
            main_stream = main_stream.permute(0, 3, 1, 2)
            side_stream = side_stream.permute(0, 3, 1, 2)
            feature_maps.append(main_stream)
        return NetworkOutput(self.head(feature_maps[1:]))
