"""TokenFusion (Wang et al., 2022): one MiT for both modalities, which exchange their low-scoring tokens."""

import copy
import itertools

import torch
from torch import Tensor, nn

from rgbd_ssl.segmentation.config import SegmenterConfig
from rgbd_ssl.segmentation.networks.network import ComparisonNetwork, NetworkOutput
from rgbd_ssl.segmentation.networks.segformer import WIDTHS, Mit, MlpHead

HEAD_WIDTH = 256
SWAP_THRESHOLD = 0.02
SCORE_PENALTY = 1e-6
"""Weight of the L1 penalty on the token scores."""


class PerModality(nn.ModuleList):
    """Applies the first module to the colour half of a (2B, ...) batch, and the second to the depth half."""

    def forward(self, stacked: Tensor) -> Tensor:
        return torch.cat([module(half) for module, half in zip(self, stacked.unflatten(0, (2, -1)), strict=True)])


def _create_scorer(width: int) -> nn.Module:
    layers: list[nn.Module] = [nn.LayerNorm(width)]
    for in_width, out_width in itertools.pairwise((width, width, width // 2, width // 4)):
        layers += [nn.Linear(in_width, out_width), nn.GELU()]
    return nn.Sequential(*layers, nn.Linear(width // 4, 2))


def swap_tokens(updates: Tensor, scores: Tensor) -> Tensor:
    """Scale (2B, N, C) `updates` by (2B, N, 1) `scores`, and replace low-scoring ones with the other modality's."""
    scaled = updates * scores
    return torch.where(scores < SWAP_THRESHOLD, scaled.unflatten(0, (2, -1)).flip(0).flatten(0, 1), scaled)


class TokenFusion(ComparisonNetwork):
    def __init__(self, config: SegmenterConfig, size: str) -> None:
        super().__init__(config)
        self.mit = Mit(size)
        for name, module in list(self.mit.named_modules()):
            if isinstance(module, nn.LayerNorm):
                self.mit.set_submodule(name, PerModality([module, copy.deepcopy(module)]))
        self.scorers = nn.ModuleList(
            PerModality([_create_scorer(width), _create_scorer(width)]) for width in WIDTHS[size]
        )
        self.head = MlpHead(WIDTHS[size], HEAD_WIDTH, len(config.class_names))
        self.ensemble = nn.Parameter(torch.ones(2))

    def segment_images(self, colour: Tensor, depth: Tensor) -> NetworkOutput:
        feature_maps = [torch.cat([colour, depth.expand_as(colour)])]
        score_sums = []
        for stage, scorer in zip(self.mit.stages, self.scorers, strict=True):
            embedded = stage.downsample(feature_maps[-1])
            grid_size = embedded.shape[1:3]
            tokens = embedded.flatten(1, 2)
            for block in stage.blocks:
                scores = scorer(tokens).softmax(2)[..., :1]
                tokens = tokens + block.drop_path1(swap_tokens(block.attn(block.norm1(tokens), grid_size), scores))
                tokens = tokens + block.drop_path2(block.mlp(block.norm2(tokens), grid_size))
                score_sums.append(scores.float().sum())
            feature_maps.append(stage.norm(tokens).mT.unflatten(2, grid_size))
        branch_logits = self.head(feature_maps[1:]).unflatten(0, (2, -1))
        ensemble_logits = (self.ensemble.softmax(0).view(2, 1, 1, 1, 1) * branch_logits.detach()).sum(0)
        return NetworkOutput(ensemble_logits, branch_logits.unbind(), SCORE_PENALTY * torch.stack(score_sums).sum())
