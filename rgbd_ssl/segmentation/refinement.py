"""Smoothing class probabilities along 3D surfaces, so that class boundaries follow depth and colour edges."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from rgbd_ssl.geometry.cameras import compute_pixel_slopes
from rgbd_ssl.geometry.normals import compute_normals

DILATIONS = (8, 4, 2, 1)
COLOUR_STD = 0.1
PLANE_DISTANCE_STD = 0.02
"""As a fraction of the depth, so that the result is independent of the scene's scale."""
NORMAL_STD = 0.7


def refine_probabilities(probabilities: Tensor, rgb: Tensor | None, depth: Tensor | None, intrinsics: Tensor) -> Tensor:
    """A joint bilateral filter on (B, C, H, W) `probabilities`, as dilated 3×3 passes. It has no learned parameter.

    rgb: (B, 3, H, W) in [0, 1]. depth: (B, 1, H, W) metres, 0 in holes, where colour alone decides.
    """
    if depth is not None:
        slope_x, slope_y = compute_pixel_slopes(intrinsics, *depth.shape[2:])
        points = torch.cat([slope_x * depth, slope_y * depth, depth], dim=1)
        normals = compute_normals(depth, intrinsics)
    for dilation in DILATIONS:
        distances = probabilities.new_zeros(len(probabilities), 9, *probabilities.shape[2:])
        if rgb is not None:
            distances += _compute_differences(rgb, dilation).square().mean(2) / COLOUR_STD**2
        if depth is not None:
            offsets = (_compute_differences(points, dilation) * normals[:, None]).sum(2) / depth.clamp(min=1e-6)
            normal_distances = _compute_differences(normals, dilation).square().sum(2)
            is_measured = (depth > 0) & (torch.cat(_list_neighbours(depth, dilation), dim=1) > 0)
            distances += is_measured * ((offsets / PLANE_DISTANCE_STD).square() + normal_distances / NORMAL_STD**2)
        weights = distances.neg().softmax(1).split(1, dim=1)
        neighbours = _list_neighbours(probabilities, dilation)
        probabilities = torch.zeros_like(probabilities)
        for weight, neighbour in zip(weights, neighbours, strict=True):
            probabilities.addcmul_(weight, neighbour)
    return probabilities


def _list_neighbours(image: Tensor, dilation: int) -> list[Tensor]:
    """Nine shifted copies of (B, C, H, W) `image`, including the unshifted one."""
    height, width = image.shape[2:]
    padded = F.pad(image, (dilation,) * 4, mode="replicate")
    offsets = itertools.product((0, dilation, 2 * dilation), repeat=2)
    return [padded[..., top : top + height, left : left + width] for top, left in offsets]


def _compute_differences(image: Tensor, dilation: int) -> Tensor:
    """(B, 9, C, H, W): each neighbour minus the centre."""
    return torch.stack(_list_neighbours(image, dilation), dim=1) - image[:, None]
