"""RoIAlign over a feature pyramid whose strides need not be powers of two."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_area, roi_align

from rgbd_ssl.devices.selection import uses_cpu_kernels

POOL_SIZE = 7
CANONICAL_BOX_SIZE = 224
CANONICAL_LEVEL = 2
"""The pyramid level, from 0, that a box of CANONICAL_BOX_SIZE pixels is pooled from."""


def assign_levels(bounds: Tensor, level_count: int) -> Tensor:
    """(R,) pyramid levels, by equation 1 of FPN (Lin et al., 2017)."""
    levels = CANONICAL_LEVEL + (box_area(bounds).sqrt() / CANONICAL_BOX_SIZE + 1e-8).log2()
    return levels.floor().clamp(0, level_count - 1).long()


def pool_rois(
    feature_maps: Sequence[Tensor], strides: Sequence[float], image_indices: Tensor, bounds: Tensor
) -> Tensor:
    """(R, POOL_SIZE²·C), aligned and adaptively sampled. `image_indices` (R,) is each RoI's index in the batch."""
    levels = assign_levels(bounds, len(feature_maps))
    if uses_cpu_kernels(bounds.device) and not torch.compiler.is_exporting():
        return _pool_with_embedding_bag(feature_maps, bounds.new_tensor(strides)[levels], levels, image_indices, bounds)
    rois = torch.cat([image_indices[:, None], bounds], dim=1)
    indices_per_level = [(levels == level).nonzero()[:, 0] for level in range(len(feature_maps))]
    pooled = [
        roi_align(feature_map, rois[indices], POOL_SIZE, 1 / stride, aligned=True)
        for feature_map, stride, indices in zip(feature_maps, strides, indices_per_level, strict=True)
    ]
    return torch.cat(pooled)[torch.cat(indices_per_level).argsort()].permute(0, 2, 3, 1).flatten(1)


def _pool_with_embedding_bag(
    feature_maps: Sequence[Tensor], roi_strides: Tensor, levels: Tensor, image_indices: Tensor, bounds: Tensor
) -> Tensor:
    """Each bin as a weighted sum of feature vectors. torchvision's CPU kernel is single-threaded and per channel."""
    cells = torch.cat([feature_map.permute(0, 2, 3, 1).flatten(0, 2) for feature_map in feature_maps]).float()
    map_sizes = torch.tensor([feature_map.shape[2:] for feature_map in feature_maps])
    areas = map_sizes.prod(1)
    level_offsets = (areas.cumsum(0) - areas) * len(feature_maps[0])
    map_offsets = level_offsets[levels] + image_indices * areas[levels]
    heights, widths = map_sizes[levels].unbind(1)
    left, top, right, bottom = (bounds / roi_strides[:, None] - 0.5).unbind(1)
    # RoIs with the same sample counts per bin have index tensors of one shape, and form a group.
    sample_counts = (torch.stack([bottom - top, right - left], dim=1) / POOL_SIZE).ceil().clamp(min=1).long()
    group_sample_counts, group_ids = sample_counts.unique(dim=0, return_inverse=True)
    order = group_ids.argsort()
    groups = order.split(group_ids.bincount().tolist())
    # The empty tensors keep `torch.cat` valid without RoIs.
    indices = [torch.zeros(0).long()]
    weights = [torch.zeros(0)]
    bag_sizes = [torch.zeros(0).long()]
    for (y_count, x_count), group in zip(group_sample_counts.tolist(), groups, strict=False):
        rows, row_weights = _compute_taps(top[group], bottom[group], heights[group], y_count)
        columns, column_weights = _compute_taps(left[group], right[group], widths[group], x_count)
        rows = map_offsets[group, None, None] + rows * widths[group, None, None]
        indices.append((rows[:, :, None, :, None] + columns[:, None, :, None, :]).flatten())
        weights.append((row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]).flatten())
        bag_sizes.append(torch.full((len(group) * POOL_SIZE**2,), rows.shape[2] * columns.shape[2]))
    offsets = torch.cat(bag_sizes).cumsum(0) - torch.cat(bag_sizes)
    pooled = F.embedding_bag(torch.cat(indices), cells, offsets, mode="sum", per_sample_weights=torch.cat(weights))
    return pooled.view(len(bounds), POOL_SIZE**2 * cells.shape[1]).index_select(0, order.argsort())


def _compute_taps(start: Tensor, end: Tensor, length: Tensor, sample_count: int) -> tuple[Tensor, Tensor]:
    """Cell indices and bilinear weights along one axis, each (R, POOL_SIZE, sample_count + 1).

    Samples are at most one cell apart, so a bin touches at most sample_count + 1 cells.
    """
    total_count = POOL_SIZE * sample_count
    fractions = (torch.arange(total_count).view(POOL_SIZE, sample_count) + 0.5) / total_count
    max_index = length[:, None, None] - 1
    points = torch.lerp(start[:, None, None], end[:, None, None], fractions).clamp(min=0).minimum(max_index)
    cells = points[..., :1].long() + torch.arange(sample_count + 1)
    weights = (1 - (points[..., None] - cells[:, :, None]).abs()).clamp(min=0).mean(2)
    return cells.minimum(max_index), weights
