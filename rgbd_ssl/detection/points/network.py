"""Connects the point head to an encoder of any family, and turns its dense output into detections."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rgbd_ssl.detection.config import DetectorConfig
from rgbd_ssl.detection.detections import Detections
from rgbd_ssl.detection.points.head import PointHead
from rgbd_ssl.detection.points.selection import compute_bounds, compute_scores
from rgbd_ssl.devices.precision import disable_autocast
from rgbd_ssl.encoders import Encoder
from rgbd_ssl.geometry.boxes import Boxes
from rgbd_ssl.modules.pyramid import select_layers

MAX_STRIDE = 16
MIN_SCORE = 0.01
MAX_DETECTIONS = 100


class PointNetwork(nn.Module):
    def __init__(self, encoder: Encoder, config: DetectorConfig) -> None:
        super().__init__()
        self.query_count = config.queries
        self.layers = select_layers(encoder, config.layers or ())
        levels = [encoder.backbone.levels[layer] for layer in self.layers]
        self.strides = [level["reduction"] for level in levels]
        # The coarsest stride that still resolves small objects.
        stride = max((stride for stride in self.strides if stride <= MAX_STRIDE), default=min(self.strides))
        channel_counts = [level["num_chs"] for level in levels]
        # With few boxes, a ViT's last block generalises better alone than beside the earlier ones.
        semantic_count = sum(
            channel_counts[self.strides.index(stride) :] if len(set(self.strides)) > 1 else channel_counts[-1:]
        )
        self.head = PointHead(
            sum(channel_counts), semantic_count, stride, config.width, config.hidden, len(config.class_names)
        )

    def combine_levels(self, intermediates: list[Tensor]) -> Tensor:
        """The encoder's maps at `layers` as one (B, C, h, w) map at the head's stride, each normalised per cell."""
        stride = self.head.stride
        height, width = intermediates[self.strides.index(stride)].shape[2:]
        levels = []
        for level, level_stride in zip(intermediates, self.strides, strict=True):
            if level_stride < stride:
                level = F.avg_pool2d(level, stride // level_stride, ceil_mode=True)
            elif level_stride > stride:
                level = F.interpolate(level, scale_factor=level_stride // stride, mode="bilinear")
            cells = level[..., :height, :width].permute(0, 2, 3, 1).float()
            levels.append(F.layer_norm(cells, cells.shape[3:]))
        return torch.cat(levels, dim=3).permute(0, 3, 1, 2)

    def detect_objects(
        self, features: Any, depth: Tensor | None, intrinsics: Tensor, size: tuple[int, int]
    ) -> list[Detections]:
        """`intrinsics` (B, 3, 3) and the bounds refer to the resized image of `size`."""
        if depth is None:
            depth = intrinsics.new_zeros(len(intrinsics), 1, *size)
        with disable_autocast(intrinsics.device):
            boxes, regions = self.head(features, depth, intrinsics, intrinsics.new_tensor([size]), self.query_count)
            bounds = compute_bounds(boxes, intrinsics, size)
            is_visible = (bounds[..., 2:] > bounds[..., :2]).all(2, keepdim=True)
            scores = (compute_scores(boxes, regions) * is_visible).flatten(1)
        class_count = regions.logits.shape[2]
        scores, indices = scores.topk(min(max(MAX_DETECTIONS, self.query_count), scores.shape[1]))
        results = []
        for index in range(len(intrinsics)):
            is_kept = scores[index] > MIN_SCORE
            rows = indices[index][is_kept] // class_count
            centres, sizes, rotations = (tensor[index][rows] for tensor in boxes)
            image_boxes = Boxes(centres, sizes, rotations, indices[index][is_kept] % class_count)
            results.append(Detections(image_boxes, scores[index][is_kept], bounds[index][rows]))
        return results
