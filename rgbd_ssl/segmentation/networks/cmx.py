"""CMX (Zhang et al., 2023): two MiTs that rectify each other after every stage."""

import torch
from torch import Tensor, nn

from rgbd_ssl.segmentation.config import SegmenterConfig
from rgbd_ssl.segmentation.networks.network import ComparisonNetwork, NetworkOutput
from rgbd_ssl.segmentation.networks.segformer import HEAD_COUNTS, WIDTHS, Mit, MlpHead

HEAD_WIDTH = 512
GATE_WEIGHT = 0.5


class Rectification(nn.Module):
    """The cross-modal feature rectification module (CM-FRM): each stream adds the other through learned gates."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.by_channel = nn.Sequential(nn.Linear(4 * width, 4 * width), nn.ReLU(), nn.Linear(4 * width, 2 * width))
        self.by_place = nn.Sequential(nn.Conv2d(2 * width, width, 1), nn.ReLU(), nn.Conv2d(width, 2, 1))

    def forward(self, colour: Tensor, depth: Tensor) -> tuple[Tensor, Tensor]:
        """Both inputs and both outputs are (B, C, h, w)."""
        concatenated = torch.cat([colour, depth], dim=1)
        pooled = torch.cat([concatenated.mean((2, 3)), concatenated.amax((2, 3))], dim=1)
        channel_gates = self.by_channel(pooled).sigmoid().unflatten(1, (2, -1))[..., None, None]
        spatial_gates = self.by_place(concatenated).sigmoid()[:, :, None]
        gates = channel_gates + spatial_gates  # (B, 2, C, h, w)
        return colour + GATE_WEIGHT * gates[:, 1] * depth, depth + GATE_WEIGHT * gates[:, 0] * colour


class CrossAttention(nn.Module):
    """One stream's half of the cross-attention, whose cost is linear in the token count."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.split = nn.Linear(width, 2 * width)
        self.keys_and_values = nn.Linear(width, 2 * width, bias=False)
        self.join = nn.Linear(2 * width, width)
        self.norm = nn.LayerNorm(width)

    def compute_context(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The (B, N, 2C) projection of (B, N, C) tokens, and the (B, heads, d, d) context for the other stream."""
        projected = self.split(tokens).relu()
        keys_and_values = self.keys_and_values(projected.chunk(2, dim=2)[1])
        keys, values = keys_and_values.unflatten(2, (2, self.head_count, -1)).unbind(2)
        return projected, (torch.einsum("bnhk,bnhv->bhkv", keys, values) / keys.shape[3] ** 0.5).softmax(2)

    def forward(self, tokens: Tensor, projected: Tensor, context: Tensor) -> Tensor:
        residual, queries = projected.chunk(2, dim=2)
        attended = torch.einsum("bnhk,bhkv->bnhv", queries.unflatten(2, (self.head_count, -1)), context).flatten(2)
        return self.norm(tokens + self.join(torch.cat([residual, attended], dim=2)))


class Fusion(nn.Module):
    """The feature fusion module (FFM): two (B, C, h, w) maps to one."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.first = CrossAttention(width, head_count)
        self.second = CrossAttention(width, head_count)
        self.shortcut = nn.Conv2d(2 * width, width, 1, bias=False)
        self.norm = nn.BatchNorm2d(width)
        self.merge = nn.Sequential(
            nn.Conv2d(2 * width, width, 1),
            nn.Conv2d(width, width, 3, padding=1, groups=width),
            nn.ReLU(),
            nn.Conv2d(width, width, 1),
            nn.BatchNorm2d(width),
        )

    def forward(self, colour: Tensor, depth: Tensor) -> Tensor:
        colour_tokens = colour.flatten(2).mT
        depth_tokens = depth.flatten(2).mT
        colour_projected, colour_context = self.first.compute_context(colour_tokens)
        depth_projected, depth_context = self.second.compute_context(depth_tokens)
        colour_tokens = self.first(colour_tokens, colour_projected, depth_context)
        depth_tokens = self.second(depth_tokens, depth_projected, colour_context)
        concatenated = torch.cat([colour_tokens, depth_tokens], dim=2).mT.unflatten(2, colour.shape[2:])
        return self.norm(self.shortcut(concatenated) + self.merge(concatenated))


class Cmx(ComparisonNetwork):
    def __init__(self, config: SegmenterConfig, size: str) -> None:
        super().__init__(config)
        self.colour_mit = Mit(size)
        self.depth_mit = Mit(size)
        self.rectifications = nn.ModuleList(map(Rectification, WIDTHS[size]))
        self.fusions = nn.ModuleList(map(Fusion, WIDTHS[size], HEAD_COUNTS))
        self.head = MlpHead(WIDTHS[size], HEAD_WIDTH, len(config.class_names), bias=True)

    def segment_images(self, colour: Tensor, depth: Tensor) -> NetworkOutput:
        depth = depth.expand_as(colour)
        fused_maps = []
        stages = zip(self.colour_mit.stages, self.depth_mit.stages, self.rectifications, self.fusions, strict=True)
        for colour_stage, depth_stage, rectification, fusion in stages:
            colour, depth = rectification(colour_stage(colour), depth_stage(depth))
            fused_maps.append(fusion(colour, depth))
        return NetworkOutput(self.head(fused_maps))
