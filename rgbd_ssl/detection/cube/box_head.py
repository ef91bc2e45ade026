"""The 2D box head: RoI sampling, classification, box regression and non-maximum suppression (NMS)."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import batched_nms, box_area, box_iou, nms

from rgbd_ssl.detection.cube.regions import Targets, decode_boxes, encode_boxes, has_positive_size, sample_by_iou
from rgbd_ssl.devices.cpu_kernels import WideLinear

FOREGROUND_IOU = 0.5
FOREGROUND_FRACTION = 0.25
IGNORED_OVERLAP = 0.5
"""A proposal with this fraction of its area in an ignore region is not sampled as background."""
DELTA_SCALE = (10.0, 10.0, 5.0, 5.0)
MIN_PROBABILITY = 0.01
NMS_IOU = 0.5
MAX_DETECTIONS = 100


class SampledRois(NamedTuple):
    foreground: Tensor  # (F, 4)
    target_indices: Tensor  # (F,), into the image's targets
    background: Tensor  # (B, 4)


def sample_rois(proposals: Tensor, targets: Targets, count: int) -> SampledRois:
    """Sample up to `count` RoIs from one image's (P, 4) `proposals` and its ground-truth boxes."""
    proposals = torch.cat([proposals, targets.bounds])
    # The padding column keeps the maximum defined for an image without boxes.
    ious, target_indices = F.pad(box_iou(proposals, targets.bounds), (0, 1)).max(1)
    top_left = proposals[:, None, :2].maximum(targets.ignored[:, :2])
    bottom_right = proposals[:, None, 2:].minimum(targets.ignored[:, 2:])
    ignored_areas = (bottom_right - top_left).clamp(min=0).prod(2)
    is_ignored = (ignored_areas >= IGNORED_OVERLAP * box_area(proposals)[:, None]).any(1)
    foreground = sample_by_iou(ious >= FOREGROUND_IOU, ious, int(count * FOREGROUND_FRACTION))
    background = sample_by_iou((ious < FOREGROUND_IOU) & ~is_ignored, ious, count - len(foreground))
    return SampledRois(proposals[foreground], target_indices[foreground], proposals[background])


def create_mlp(in_features: int, hidden_features: int) -> nn.Sequential:
    layers = [WideLinear(in_features, hidden_features), WideLinear(hidden_features, hidden_features)]
    for layer in layers:
        nn.init.kaiming_uniform_(layer.weight, a=1)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU())


def create_output_layer(in_features: int, out_features: int, std: float) -> nn.Linear:
    layer = nn.Linear(in_features, out_features)
    nn.init.normal_(layer.weight, std=std)
    nn.init.zeros_(layer.bias)
    return layer


class BoxHead(nn.Module):
    def __init__(self, in_features: int, hidden_features: int, class_count: int) -> None:
        super().__init__()
        self.class_count = class_count
        self.layers = create_mlp(in_features, hidden_features)
        self.logits = create_output_layer(hidden_features, class_count + 1, 0.01)
        self.deltas = create_output_layer(hidden_features, 4 * class_count, 0.001)

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        """Logits (R, K + 1), with the background last, and deltas (R, K, 4), from (R, in_features) RoI features."""
        hidden = self.layers(pooled)
        return self.logits(hidden).float(), self.deltas(hidden).float().unflatten(1, (self.class_count, 4))

    def compute_losses(
        self, pooled: Tensor, foreground: Tensor, target_bounds: Tensor, classes: Tensor
    ) -> dict[str, Tensor]:
        """The first F rows of `pooled` are the (F, 4) `foreground` RoIs; the others are background."""
        logits, deltas = self(pooled)
        labels = F.pad(classes, (0, len(pooled) - len(classes)), value=self.class_count)
        roi_count = max(1, len(pooled))
        class_deltas = deltas[torch.arange(len(classes), device=classes.device), classes]
        target_deltas = encode_boxes(foreground, target_bounds) * target_bounds.new_tensor(DELTA_SCALE)
        return {
            "class_loss": F.cross_entropy(logits, labels, reduction="sum") / roi_count,
            "box_loss": (class_deltas - target_deltas).abs().sum() / roi_count,
        }


def select_detections(
    logits: Tensor, deltas: Tensor, proposals: Tensor, image_size: tuple[int, int]
) -> tuple[Tensor, Tensor, Tensor]:
    """One image's bounds (N, 4), probabilities (N,) and classes (N,) after per-class NMS."""
    probabilities = logits.softmax(1)[:, :-1]
    rows, classes = (probabilities > MIN_PROBABILITY).nonzero(as_tuple=True)
    bounds = decode_boxes(proposals[rows], deltas[rows, classes] / deltas.new_tensor(DELTA_SCALE), image_size)
    is_valid = has_positive_size(bounds)
    bounds = bounds[is_valid]
    probabilities = probabilities[rows, classes][is_valid]
    classes = classes[is_valid]
    if torch.compiler.is_exporting():
        # batched_nms branches on the box count. Offsetting each class's coordinates is equivalent.
        keep = nms(bounds + classes[:, None] * (max(image_size) + 1), probabilities, NMS_IOU)
    else:
        keep = batched_nms(bounds, probabilities, classes, NMS_IOU)
    keep = keep[:MAX_DETECTIONS]
    return bounds[keep], probabilities[keep], classes[keep]
