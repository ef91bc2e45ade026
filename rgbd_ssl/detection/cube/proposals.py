"""The region proposal network (RPN), which predicts each anchor box's IoU instead of objectness."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_iou, nms

from rgbd_ssl.detection.config import DetectorConfig
from rgbd_ssl.detection.cube.regions import Targets, decode_boxes, encode_boxes, has_positive_size, sample_by_iou

ASPECT_RATIOS = (0.5, 1.0, 2.0)
POSITIVE_IOU = 0.05
NMS_IOU = 0.7
ANCHOR_BOXES_PER_IMAGE = 256
OUTPUT_SIZE = 5
"""Per anchor box: the IoU logit and four deltas."""


class ProposalNetwork(nn.Module):
    def __init__(self, config: DetectorConfig, strides: Sequence[float]) -> None:
        super().__init__()
        self.config = config
        self.strides = strides
        self.shared = nn.Conv2d(config.width, config.width, 3, padding=1)
        self.output = nn.Linear(config.width, len(ASPECT_RATIOS) * OUTPUT_SIZE)
        for weight, bias in (self.shared.parameters(), self.output.parameters()):
            nn.init.normal_(weight, std=0.01)
            nn.init.zeros_(bias)

    def generate_anchors(self, feature_maps: Sequence[Tensor]) -> list[Tensor]:
        """Anchor boxes (h·w·aspect ratios, 4) in pixels for each pyramid level."""
        sqrt_ratios = torch.tensor(ASPECT_RATIOS, device=feature_maps[0].device).sqrt()
        anchor_boxes = []
        for level, (feature_map, stride) in enumerate(zip(feature_maps, self.strides, strict=True)):
            half_sizes = torch.stack([1 / sqrt_ratios, sqrt_ratios], dim=1) * self.config.anchor * 2**level / 2
            y, x = (torch.arange(length, device=feature_map.device) * float(stride) for length in feature_map.shape[2:])
            centres = torch.cartesian_prod(y, x).flip(1)[:, None]
            anchor_boxes.append(torch.cat([centres - half_sizes, centres + half_sizes], dim=2).flatten(0, 1))
        return anchor_boxes

    @torch.no_grad()
    def propose_regions(
        self, feature_maps: Sequence[Tensor], anchor_boxes: list[Tensor], image_sizes: Sequence[tuple[int, int]]
    ) -> list[Tensor]:
        """Each image's top (P, 4) proposals after per-level NMS."""
        pre_nms_count = self.config.candidates[0 if self.training else 1]
        candidates_per_image: list[list[Tensor]] = [[] for _ in image_sizes]
        for feature_map, level_boxes in zip(feature_maps, anchor_boxes, strict=True):
            hidden = self.shared(feature_map).relu_().permute(0, 2, 3, 1)
            outputs = self.output(hidden).float().view(len(image_sizes), -1, OUTPUT_SIZE)
            logits, top_indices = outputs[..., 0].topk(min(len(level_boxes), pre_nms_count))
            for image_index, image_size in enumerate(image_sizes):
                indices = top_indices[image_index]
                bounds = decode_boxes(level_boxes[indices], outputs[image_index, indices, 1:], image_size)
                candidates = torch.cat([bounds, logits[image_index, :, None]], dim=1)[has_positive_size(bounds)]
                keep = nms(candidates[:, :4], candidates[:, 4], NMS_IOU)
                candidates_per_image[image_index].append(candidates[keep])
        proposals = []
        for candidates in map(torch.cat, candidates_per_image):
            keep = candidates[:, 4].argsort(descending=True)[: self.config.proposals]
            proposals.append(candidates[keep, :4])
        return proposals

    def compute_losses(
        self, feature_maps: Sequence[Tensor], anchor_boxes: list[Tensor], targets: Sequence[Targets]
    ) -> dict[str, Tensor]:
        all_boxes = torch.cat(anchor_boxes)
        samples = [_sample_positives(all_boxes, image_targets.bounds) for image_targets in targets]
        box_indices, ious, target_bounds = map(torch.cat, zip(*samples, strict=True))
        image_indices = torch.cat([torch.full_like(sample[0], index) for index, sample in enumerate(samples)])
        outputs = self.compute_outputs_at(feature_maps, image_indices, box_indices).float()
        weights = ious / (ANCHOR_BOXES_PER_IMAGE * len(targets))
        target_deltas = encode_boxes(all_boxes[box_indices], target_bounds)
        return {
            "iouness_loss": F.binary_cross_entropy_with_logits(outputs[:, 0], ious, weights, reduction="sum"),
            "proposal_loss": ((outputs[:, 1:] - target_deltas).abs().sum(1) * weights).sum(),
        }

    def compute_outputs_at(self, feature_maps: Sequence[Tensor], image_indices: Tensor, box_indices: Tensor) -> Tensor:
        """(N, OUTPUT_SIZE) for N anchor boxes. Only they have a loss, so this avoids a dense backward pass."""
        cells = box_indices // len(ASPECT_RATIOS)
        kernel_offsets = torch.arange(-1, 2, device=box_indices.device)
        patches_per_level = []
        indices_per_level = []
        level_start = 0
        for feature_map in feature_maps:
            _, channels, height, width = feature_map.shape
            indices = ((cells >= level_start) & (cells < level_start + height * width)).nonzero()[:, 0]
            level_cells = cells[indices] - level_start
            y = (level_cells // width)[:, None, None] + kernel_offsets[:, None]
            x = (level_cells % width)[:, None, None] + kernel_offsets
            is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
            flat_indices = ((image_indices[indices, None, None] * height + y) * width + x) * is_inside
            patches = feature_map.permute(0, 2, 3, 1).reshape(-1, channels).index_select(0, flat_indices.flatten())
            patches_per_level.append((patches * is_inside.view(-1, 1)).view(-1, 9 * channels))
            indices_per_level.append(indices)
            level_start += height * width
        patches = torch.cat(patches_per_level)
        hidden = F.linear(patches, self.shared.weight.permute(0, 2, 3, 1).flatten(1), self.shared.bias)
        outputs = self.output(hidden.relu()).unflatten(1, (len(ASPECT_RATIOS), OUTPUT_SIZE))
        return outputs[torch.cat(indices_per_level).argsort(), box_indices % len(ASPECT_RATIOS)]


def _sample_positives(anchor_boxes: Tensor, target_bounds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The indices (N,) of the positive anchor boxes, their IoUs (N,) and their matched bounds (N, 4)."""
    if not len(target_bounds):
        return target_bounds.new_zeros(0, dtype=torch.int64), target_bounds[:, 0], target_bounds
    iou_matrix = box_iou(target_bounds, anchor_boxes)
    ious, target_indices = iou_matrix.max(0)
    sampled_indices = sample_by_iou(ious >= POSITIVE_IOU, ious, ANCHOR_BOXES_PER_IMAGE)
    # Each target's best anchor box is always positive.
    indices = torch.cat([sampled_indices, iou_matrix.argmax(1)]).unique()
    return indices, ious[indices], target_bounds[target_indices[indices]]
