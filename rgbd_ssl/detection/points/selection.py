"""Scoring the refined boxes, 3D non-maximum suppression, and their 2D bounds."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rgbd_ssl.detection.points.point_map import project_points
from rgbd_ssl.detection.points.refinement import Regions
from rgbd_ssl.geometry.boxes import compute_corners
from rgbd_ssl.geometry.symmetries import Cuboids, compute_pairwise_iou

VOTE_EXPONENT = 0.15
SUPPRESSION_IOU = 0.25
SUPPRESSION_PASS_COUNT = 3


def average_boxes(boxes: Cuboids, qualities: Tensor) -> Cuboids:
    """Box voting: each centre and size becomes a mean over the boxes that overlap it, given (B, K, classes) scores."""
    weights = F.normalize(compute_pairwise_iou(boxes, boxes).square() * (qualities @ qualities.mT + 1e-12), 1, 2, 1e-30)
    # The axes of two boxes may be in another order.
    squared_cosines = (boxes.rotations[:, None].mT @ boxes.rotations[:, :, None]).square()
    log_sizes = (boxes.sizes[:, None, :, :, None].log() * squared_cosines).sum(3)  # (B, K, K, 3)
    return Cuboids(weights @ boxes.centres, (weights[..., None] * log_sizes).sum(2).exp(), boxes.rotations)


def compute_scores(boxes: Cuboids, regions: Regions) -> Tensor:
    """(B, K, classes) in [0, 1]. Overlapping a better box of its class lowers a score, to 0 at SUPPRESSION_IOU."""
    scores = regions.logits.sigmoid().pow(1 - VOTE_EXPONENT) * regions.vote_probabilities.pow(VOTE_EXPONENT)
    overlaps = (compute_pairwise_iou(boxes, boxes) / SUPPRESSION_IOU).clamp(max=1)[..., None]  # (B, K, K, 1)
    order = torch.arange(scores.shape[1], device=scores.device)
    is_earlier = (order[:, None] < order)[..., None]
    is_better = (scores[:, :, None] > scores[:, None]) | (is_earlier & (scores[:, :, None] == scores[:, None]))
    # Repeating the parallel pass lets a suppressed box stop suppressing others, as in the greedy algorithm.
    factors = torch.ones_like(scores)
    for _ in range(SUPPRESSION_PASS_COUNT):
        factors = 1 - (overlaps * is_better * (factors > 0)[:, :, None]).amax(1)
    return scores * factors


def compute_bounds(boxes: Cuboids, intrinsics: Tensor, size: tuple[int, int]) -> Tensor:
    """(B, K, 4): each box's projection, clipped to an image of `size`, with pixel centres at half-integers."""
    corners = compute_corners(*(tensor.flatten(0, 1) for tensor in boxes)).reshape(intrinsics.shape[0], -1, 3)
    pixels = project_points(corners, intrinsics).unflatten(1, (-1, 8)) + 0.5
    return torch.cat([pixels.amin(2), pixels.amax(2)], dim=2).clamp(min=0).minimum(pixels.new_tensor(size[::-1] * 2))
