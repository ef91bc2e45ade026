"""Statistics of the depth map inside each RoI."""

from typing import NamedTuple

import torch
from torch import Tensor

from rgbd_ssl.detection.cube.regions import get_centres_and_sizes

GRID_SIZE = 9
CENTRE_SLICE = slice(2, 7)
"""The centre of a box is the most likely to contain the object."""
FEATURE_COUNT = 2 * GRID_SIZE**2 + 6
MAX_RELATIVE_DEPTH = 2.0
"""In units of the RoI's metric size."""


class Measurement(NamedTuple):
    distance: Tensor  # (R,), the median depth in metres; 1 without valid depth
    has_depth: Tensor  # (R,)
    features: Tensor  # (R, FEATURE_COUNT): depth relative to `distance`, validity, log metric size, angular size, ray


def measure_regions(
    depth: Tensor | None, image_indices: Tensor, bounds: Tensor, angular_sizes: Tensor, slopes: Tensor
) -> Measurement:
    """Sample (B, 1, H, W) `depth` on a grid in each RoI, by nearest neighbour so that holes are preserved.

    angular_sizes: (R, 2), width and height divided by the focal lengths.
    slopes: (R, 2), x/z and y/z of the ray through the RoI's centre.
    """
    samples = bounds.new_zeros(bounds.shape[0], GRID_SIZE, GRID_SIZE)
    if depth is not None:
        fractions = (torch.arange(GRID_SIZE, device=bounds.device) + 0.5) / GRID_SIZE
        _, sizes = get_centres_and_sizes(bounds)
        x, y = (bounds[:, :2, None] + sizes[..., None] * fractions).long().unbind(1)
        rows = y.clamp(0, depth.shape[2] - 1)
        columns = x.clamp(0, depth.shape[3] - 1)
        samples = depth[image_indices[:, None, None], 0, rows[:, :, None], columns[:, None]]
    valid = samples.flatten(1) > 0
    centre_median = _compute_valid_median(samples[:, CENTRE_SLICE, CENTRE_SLICE])
    roi_median = _compute_valid_median(samples)
    has_depth = roi_median > 0
    distance = torch.where(centre_median > 0, centre_median, torch.where(has_depth, roi_median, 1))
    metric_sizes = distance[:, None] * angular_sizes
    relative_depth = (samples.flatten(1) - distance[:, None]) / metric_sizes.prod(1, keepdim=True).sqrt() * valid
    features = [
        relative_depth.clamp(-MAX_RELATIVE_DEPTH, MAX_RELATIVE_DEPTH),
        valid.to(relative_depth.dtype),
        metric_sizes.log() * has_depth[:, None],
        angular_sizes,
        slopes,
    ]
    return Measurement(distance, has_depth, torch.cat(features, dim=1))


def _compute_valid_median(samples: Tensor) -> Tensor:
    """(R,): the median of each RoI's positive samples, or 0 if it has none."""
    descending = samples.flatten(1).sort(dim=1, descending=True).values
    return descending.gather(1, (descending > 0).sum(1, keepdim=True) // 2)[:, 0]
