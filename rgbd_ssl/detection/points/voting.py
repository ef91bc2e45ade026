"""The first stage: each feature map cell predicts its class and its object's box, and the votes are clustered."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rgbd_ssl.detection.points.context import SpatialAttentionBlock
from rgbd_ssl.detection.points.point_map import POINTS_PER_CELL, PointMap, list_cell_centres
from rgbd_ssl.geometry.symmetries import Cuboids

BLOCK_COUNT = 2
GEOMETRY_WIDTH = 10
MAX_LOG_SIZE = 4.0
BACKGROUND_LOGIT = 3.0
PADDING_LOGIT = -1e4
CLUSTER_RADIUS = 0.3
"""The standard deviation of a cluster of votes, as a fraction of its box's size."""
SUPPRESSION_RADIUS = 0.4
MIN_SIZE_RATIO = 0.5
"""In clustering, no side of a box counts as shorter than this fraction of their mean."""


class Votes(NamedTuple):
    """For N cells, in the frame and the units of `PointMap`."""

    features: Tensor  # (B, N, width)
    logits: Tensor  # (B, N, classes + 1), with the background last
    points: Tensor  # (B, N, 3)
    offsets: Tensor  # (B, N, 3), from the point to its object's centre
    log_sizes: Tensor  # (B, N, 3), along the room's axes


class VotingHead(nn.Module):
    def __init__(self, width: int, class_count: int) -> None:
        super().__init__()
        self.geometry = nn.Sequential(nn.Linear(GEOMETRY_WIDTH, width), nn.ReLU(), nn.Linear(width, width))
        self.blocks = nn.ModuleList(SpatialAttentionBlock(width) for _ in range(BLOCK_COUNT))
        self.norm = nn.LayerNorm(width)
        self.logits = nn.Linear(width, class_count + 1)
        self.boxes = nn.Linear(width, 6)
        nn.init.zeros_(self.logits.bias)
        nn.init.constant_(self.logits.bias[-1:], BACKGROUND_LOGIT)
        nn.init.normal_(self.boxes.weight, std=0.01)

    def forward(self, features: Tensor, point_map: PointMap, is_inside: Tensor) -> Votes:
        """`features` is (B, N, width). The cells outside (B, N) `is_inside` have no effect on the others."""
        padding_logits = PADDING_LOGIT * ~is_inside[..., None]
        mean_weights = padding_logits.softmax(1).mT
        points = list_cell_centres(point_map.points)
        distances = points.square().sum(2, keepdim=True).sqrt()
        heights = -points[..., 1:2]
        # A soft minimum, as the lowest surface is usually the floor or the table.
        lowest_height = (heights * (padding_logits - 8 * heights).softmax(1)).sum(1, keepdim=True)
        surfaces = F.avg_pool2d(torch.cat([point_map.normals, point_map.is_measured], dim=1), POINTS_PER_CELL)
        geometry = [
            surfaces.flatten(2).mT,
            points / distances,
            distances.log() - mean_weights @ distances.log(),
            (heights - lowest_height).clamp(-4, 4),
            distances.log() - 1,
        ]
        features = features + self.geometry(torch.cat(geometry, dim=2))
        for block in self.blocks:
            features = block(features, points - mean_weights @ points, padding_logits)
        features = self.norm(features)
        offsets, log_sizes = self.boxes(features).split(3, dim=2)
        return Votes(features, self.logits(features), points, offsets, log_sizes.clamp(-MAX_LOG_SIZE, MAX_LOG_SIZE))


@torch.no_grad()
def cluster_votes(votes: Votes, is_inside: Tensor, count: int) -> Cuboids:
    """(B, count) boxes along the room's axes, by soft non-maximum suppression of the votes where (B, N) `is_inside`."""
    probabilities = votes.logits.softmax(2)[..., :-1] * is_inside[..., None]
    centres = votes.points + votes.offsets
    sizes = votes.log_sizes.exp()
    radii = sizes.maximum(MIN_SIZE_RATIO * sizes.mean(2, keepdim=True))
    scores = probabilities.amax(2)
    # Close votes for different classes are different objects, such as a chair under a table.
    class_vectors = F.normalize(probabilities.sqrt(), dim=2)
    rows = torch.arange(scores.shape[0], device=scores.device)
    remaining_scores = scores
    weights = []
    for _ in range(count):
        seeds = remaining_scores.argmax(1)
        distances = ((centres - centres[rows, seeds, None]) / radii[rows, seeds, None]).square().sum(2)
        similarities = (class_vectors * class_vectors[rows, seeds, None]).sum(2).square()
        weights.append(remaining_scores * similarities * (-distances / (2 * CLUSTER_RADIUS**2)).exp())
        remaining_scores = remaining_scores * (1 - similarities * (-distances / (2 * SUPPRESSION_RADIUS**2)).exp())
    cluster_weights = F.normalize(torch.stack(weights, dim=1) + 1e-20, p=1, dim=2, eps=1e-30)
    rotations = torch.eye(3, device=scores.device).expand(scores.shape[0], count, 3, 3)
    return Cuboids(cluster_weights @ centres, (cluster_weights @ votes.log_sizes).exp(), rotations)
