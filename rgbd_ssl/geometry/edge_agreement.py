"""How well depth edges meet colour edges, for each candidate scale and shift between the two images.

An edge is a complex number: its strength, at twice its gradient's angle. The correlation of two edge maps is then
positive where edges are parallel, negative where they cross, and near 0 by chance.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rgbd_ssl.geometry.resize import resize_colour, resize_nearest

WORKING_SIDE = 128
"""The longer side of the edge maps. Smaller images are not measured."""
MAX_SHIFT = 24
MARGIN = 3
"""Padding around both images would agree whatever their content."""
SCALES = tuple(1.05**exponent for exponent in range(-12, 13))
"""A RealSense D435's depth camera needs 1.6."""
MIN_MEASURED_FRACTION = 0.3
EDGE_FRACTION_RANGE = (0.005, 0.7)
"""Depth with fewer edge pixels is flat, and with more is noise."""


class EdgeMaps(NamedTuple):
    colour: Tensor
    """(h, w) complex, with a root mean square of 1."""
    depth: Tensor
    """(h, w) complex, with magnitudes up to 1."""


def _blur(images: Tensor, radius: int) -> Tensor:
    """The box mean of (C, h, w) images."""
    for kernel, padding in (((2 * radius + 1, 1), (radius, 0)), ((1, 2 * radius + 1), (0, radius))):
        images = F.avg_pool2d(images, kernel, 1, padding, count_include_pad=False)
    return images


def _square_gradients(images: Tensor) -> Tensor:
    """(h, w) complex: (dx + i dy)² summed over the channels of (C, h, w) images."""
    dy, dx = torch.gradient(images, dim=(1, 2))
    return torch.complex(dx, dy).square().sum(0)


def extract_edges(rgb: Tensor, depth_m: Tensor) -> EdgeMaps | None:
    """From (3, H, W) uint8 and (1, h, w) metres. None if the frame is too small, sparse, flat or noisy to judge."""
    height, width = (round(side * WORKING_SIDE / max(rgb.shape[1:])) for side in rgb.shape[1:])
    if max(rgb.shape[1:]) < WORKING_SIDE or min(height, width) < MAX_SHIFT:
        return None
    depth_m = resize_nearest(depth_m, (2 * height, 2 * width))
    weights = F.avg_pool2d((depth_m > 0).float(), 2)
    if weights.mean() < MIN_MEASURED_FRACTION:
        return None
    sums = F.avg_pool2d(torch.where(depth_m > 0, depth_m.log(), 0), 2)
    # Sensors lose depth along occluding edges, so narrow holes are bridged.
    sums, weights = torch.where(weights > 0, torch.cat([sums, weights]), _blur(torch.cat([sums, weights]), 1))
    depth_edges = _square_gradients((sums / weights)[None]).nan_to_num()
    strengths = ((depth_edges.abs().sqrt() - 0.015) / 0.035).clamp(0, 1)
    strengths = F.pad(strengths[MARGIN:-MARGIN, MARGIN:-MARGIN], [MARGIN] * 4)
    if not EDGE_FRACTION_RANGE[0] < strengths.mean() < EDGE_FRACTION_RANGE[1]:
        return None

    colour_edges = _square_gradients(resize_colour(rgb, (height, width)).float().sqrt())
    colour_edges /= colour_edges.abs() + _blur(colour_edges.abs()[None], 3)[0] + 0.01
    # A texture's dominant direction says nothing about position.
    colour_edges -= torch.complex(*_blur(torch.stack([colour_edges.real, colour_edges.imag]), 4))
    root_mean_square = colour_edges.abs().square().mean().sqrt()
    if root_mean_square < 0.01:
        return None
    return EdgeMaps(colour_edges / root_mean_square, depth_edges.sgn() * strengths)


def score_unmoved(edges: EdgeMaps) -> float:
    """The agreement of the two images as they are; the centre of `score_candidates`."""
    return float((edges.colour * edges.depth.conj()).real.sum() / edges.depth.norm())


def _scale_about_centre(edges: Tensor, scale: float) -> Tensor:
    """(h, w) complex, magnified by `scale`, and padded by `MAX_SHIFT` on each side."""
    rows, columns = (
        (torch.arange(-MAX_SHIFT, side + MAX_SHIFT) * 2 + 1 - side) / (side * scale) for side in edges.shape
    )
    grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1)
    return torch.complex(
        *F.grid_sample(torch.stack([edges.real, edges.imag])[None], grid[None], align_corners=False)[0]
    )


def score_candidates(edges: EdgeMaps) -> np.ndarray:
    """(scale, row shift, column shift): the agreement after scaling depth about the centre and then shifting it.

    The axes are `SCALES` and twice -`MAX_SHIFT` to `MAX_SHIFT`. The unit is roughly the score's deviation by chance.
    """
    depth = torch.stack([_scale_about_centre(edges.depth, scale) for scale in SCALES])
    shape = depth.shape[1:]
    spectra = torch.fft.fft2(depth) * torch.fft.fft2(edges.colour, shape).conj()
    span = 2 * MAX_SHIFT + 1
    correlations = torch.fft.ifft2(spectra).real[:, :span, :span]
    # The depth edges that lie inside the colour image at each shift, from an integral image.
    height, width = edges.colour.shape
    totals = F.pad(depth.real.square() + depth.imag.square(), (1, 0, 1, 0)).cumsum(1).cumsum(2)
    totals = totals[:, height:] - totals[:, :span]
    energies = totals[:, :, width:] - totals[:, :, :span]
    energies = energies.clamp(min=0.25 * float(edges.depth.norm()) ** 2)  # A few edges can match by chance.
    return (correlations / energies.sqrt()).flip(1, 2).numpy()


def compute_displacements(shape: tuple[int, int]) -> np.ndarray:
    """For each of `score_candidates`, the root mean square displacement in the colour image, over its longer side."""
    shifts = np.arange(-MAX_SHIFT, MAX_SHIFT + 1)
    scales = np.array(SCALES)[:, None, None]
    mean_square_radius = (shape[0] ** 2 + shape[1] ** 2) / 12
    squared_shifts = shifts[:, None] ** 2 + shifts**2
    return np.sqrt((1 - 1 / scales) ** 2 * mean_square_radius + squared_shifts / scales**2) / max(shape)
