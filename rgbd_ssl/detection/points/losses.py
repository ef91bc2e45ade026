"""Target assignment and losses of both stages. Every shape is static, and no value is read on the host."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rgbd_ssl.detection.points.refinement import Regions
from rgbd_ssl.detection.points.voting import Votes
from rgbd_ssl.geometry.symmetries import Cuboids, approximate_iou, compute_pairwise_iou, find_nearest_symmetries

BOX_MARGIN = 0.03
"""A point this far outside a box, as a fraction of its mean size, is still the object's."""
MAX_NEAREST_CELL_DISTANCE = 1.5
UNMEASURED_WEIGHT = 0.25
TYPICAL_CELL_COUNT = 30
MIN_REGRESSED_IOU = 0.1
QUALITY_IOU_RANGE = (0.05, 0.65)


class RoomTargets(NamedTuple):
    """Padded to G objects per image, in the frame and the units of `PointMap`."""

    boxes: Cuboids  # (B, G)
    classes: Tensor  # (B, G), −1 for padding
    ignored: Tensor  # (B, I, 4), ignore regions as left, top, right, bottom in [-1, 1]


def enlarge_boxes(boxes: Cuboids) -> Cuboids:
    return boxes._replace(sizes=boxes.sizes + 2 * BOX_MARGIN * boxes.sizes.mean(-1, keepdim=True))


def find_ignored_pixels(pixels: Tensor, ignored: Tensor) -> Tensor:
    """(B, N) bool for (B, N, 2) `pixels`."""
    is_within = (pixels[:, :, None] > ignored[:, None, :, :2]) & (pixels[:, :, None] < ignored[:, None, :, 2:])
    return (is_within[..., 0] & is_within[..., 1]).any(2)


@torch.no_grad()
def assign_cells(points: Tensor, is_measured: Tensor, targets: RoomTargets) -> tuple[Tensor, Tensor]:
    """Each cell's (B, N) object index, or −1, and its (B, N, 3) point on that object.

    A measured point belongs to the box that contains it. An unmeasured one belongs to the first box on its ray.
    """
    boxes = enlarge_boxes(targets.boxes)
    is_object = targets.classes[..., None] >= 0
    local_points = boxes.compute_local_points(points[:, None])  # (B, G, N, 3)
    distances = local_points.abs().amax(3)
    # An object between the cells' centres still gets the nearest cell.
    limits = distances.amin(2, keepdim=True).clamp(1, MAX_NEAREST_CELL_DISTANCE)
    # Of two boxes that contain a point, the smaller is the more specific.
    costs = boxes.sizes.log().sum(2, keepdim=True) + distances
    costs = costs.masked_fill((distances > limits) | ~is_object, torch.inf)

    origins = boxes.compute_local_points(torch.zeros_like(points[:, None, :1]))
    inverse_directions = 1 / (local_points - origins + 1e-9)
    entries = (-origins * inverse_directions - inverse_directions.abs()).amax(3)
    exits = (-origins * inverse_directions + inverse_directions.abs()).amin(3)
    entries = entries.masked_fill((entries > exits) | (entries <= 0) | ~is_object, torch.inf)

    costs, indices = torch.where(is_measured[:, None], costs, entries).min(1)
    is_assigned = costs.isfinite()
    return indices.masked_fill(~is_assigned, -1), points * torch.where(is_assigned & ~is_measured, costs, 1)[..., None]


def compute_vote_losses(
    votes: Votes,
    targets: RoomTargets,
    points: Tensor,
    is_measured: Tensor,
    is_background: Tensor,
    cube_rotations: Tensor,
) -> dict[str, Tensor]:
    """`points` (B, N, 3) are the sensor's where `is_measured` (B, N), even if modality dropout hid them.

    A cell without an object is trained as background only where `is_background` (B, N).
    """
    indices, points = assign_cells(points, is_measured, targets)
    is_object = indices >= 0
    indices = indices.clamp(min=0)
    cell_counts = torch.zeros_like(targets.boxes.sizes[..., 0]).scatter_add(1, indices, is_object.float())
    confidences = torch.where(is_measured, 1, UNMEASURED_WEIGHT)
    # Otherwise a bed would outweigh twenty chairs.
    object_weights = is_object * confidences * (TYPICAL_CELL_COUNT / cell_counts.gather(1, indices).clamp(min=3)).sqrt()
    class_weights = object_weights + (is_background & ~is_object)
    classes = targets.classes.gather(1, indices).masked_fill(~is_object, votes.logits.shape[2] - 1)
    class_losses = F.cross_entropy(votes.logits.flatten(0, 1), classes.flatten(), reduction="none")

    identity = torch.eye(3, device=points.device)
    symmetries = cube_rotations[find_nearest_symmetries(targets.boxes.rotations, identity, cube_rotations)]
    boxes = targets.boxes.permute_axes(symmetries).gather_boxes(indices)
    offset_errors = (points + votes.offsets - boxes.centres).abs().sum(2) / boxes.sizes.mean(2)
    size_errors = (votes.log_sizes - boxes.sizes.log()).abs().sum(2)
    weight_sum = object_weights.sum() + TYPICAL_CELL_COUNT
    return {
        "vote_class_loss": 4 * (class_losses * class_weights.flatten()).sum() / class_weights.sum().clamp(min=1),
        "vote_box_loss": ((offset_errors + size_errors / 2) * object_weights).sum() / weight_sum,
    }


def compute_region_losses(
    proposals: Cuboids,
    regions: Regions,
    targets: RoomTargets,
    points: Tensor,
    is_measured: Tensor,
    is_ignored: Tensor,
    cube_rotations: Tensor,
) -> dict[str, Tensor]:
    """`points` (B, K, P, 3) and `is_measured` (B, K, P) are the sensor's. `is_ignored` is (B, K)."""
    is_object = targets.classes[:, None] >= 0
    proposal_ious, indices = (compute_pairwise_iou(proposals, targets.boxes) * is_object).max(2)
    weights = (proposal_ious > MIN_REGRESSED_IOU).float()
    weight_sum = weights.sum() + 1
    boxes = regions.boxes
    matched = targets.boxes.gather_boxes(indices)
    symmetry_indices = find_nearest_symmetries(matched.rotations, boxes.rotations.detach(), cube_rotations)
    matched = matched.permute_axes(cube_rotations[symmetry_indices])

    offsets = ((boxes.centres - matched.centres)[:, :, None] @ matched.rotations)[:, :, 0]
    growth = (boxes.sizes - matched.sizes) / 2
    # Dividing by the target's size alone would favour small boxes.
    scales = (matched.sizes + boxes.sizes.detach()) / 2
    scales = (scales + scales.mean(2, keepdim=True)) / 2
    face_errors = (((offsets + growth).abs() + (offsets - growth).abs()) / scales).sum(2)
    iou_errors = 1 - approximate_iou(boxes._replace(rotations=matched.rotations), matched)
    rotation_errors = ((boxes.rotations - matched.rotations).square().sum((2, 3)) + 1e-4).sqrt()
    orientation_errors = F.cross_entropy(regions.orientation_logits.movedim(2, 1), symmetry_indices, reduction="none")
    is_contained = enlarge_boxes(matched).compute_local_points(points).abs().amax(3) <= 1
    mask_errors = F.binary_cross_entropy_with_logits(
        regions.mask_logits, is_contained.float(), is_measured.float(), reduction="none"
    ).mean(2)

    class_count = regions.logits.shape[2]
    is_class = targets.classes[..., None] == torch.arange(class_count, device=points.device)  # (B, G, classes)
    ious = (compute_pairwise_iou(boxes.detach_boxes(), targets.boxes)[..., None] * is_class[:, None]).amax(2)
    low, high = QUALITY_IOU_RANGE
    qualities = ((ious - low) / (high - low)).clamp(0, 1)
    score_weights = weights.maximum((~is_ignored).float())[..., None]
    score_loss = F.binary_cross_entropy_with_logits(regions.logits, qualities, score_weights, reduction="none")
    errors = {
        "box_loss": face_errors + iou_errors,
        "rotation_loss": 2 * rotation_errors + 0.1 * orientation_errors,
        "mask_loss": 3 * mask_errors,
    }
    losses = {name: (error * weights).sum() / weight_sum for name, error in errors.items()}
    return losses | {"score_loss": 2 * score_loss.sum(2).mean()}
