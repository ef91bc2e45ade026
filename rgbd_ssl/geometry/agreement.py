"""Scores of whether depth shows what colour shows, and in the same position. They have no learned parameter.

Edges are compared as in `edge_agreement`, but in real numbers, in batches, and with operators that ONNX has.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rgbd_ssl.devices.precision import disable_autocast
from rgbd_ssl.geometry.resize import resize_depth

WORKING_SIZE = (120, 160)
MAX_SHIFT = 10
TILE_COUNT = 4
"""Along each axis. The tiles cover the working image without a border of MAX_SHIFT."""
ALIGNED_RADIUS = 1.5
MISALIGNED_RADIUS = 2.8
"""In working pixels: up to about 1% of the width counts as aligned, and from 1.75% as misaligned."""
COLOUR_NOISE = 0.02
"""Weaker colour gradients count for little, so that a dark image gives no evidence either way."""
DEPTH_STEP_RANGE = (0.015, 0.05)
"""The relative depth gradients between which an edge reaches its full strength."""
MIN_EDGE_NORM = 3.0


class Agreement(NamedTuple):
    frames: Tensor
    """(B,)"""
    tiles: Tensor
    """(B, TILE_COUNT, TILE_COUNT): the same score for each tile alone."""


def compute_agreement(rgb: Tensor, depth: Tensor) -> Tensor:
    """(B,) for (B, 3, H, W) colour, uint8 or in [0, 1], and (B, 1, h, w) depth that is 0 or NaN in holes.

    The correlation of their edges as they are, minus its maximum over the shifts of 2% to 6% of the width. It is
    positive for a registered pair, negative for shifted or unrelated depth, and near 0 where either has no edges.
    """
    return compute_tiled_agreement(rgb, depth).frames


def compute_tiled_agreement(rgb: Tensor, depth: Tensor) -> Agreement:
    """The arguments are those of `compute_agreement`."""
    with disable_autocast(depth.device):
        # Gradients lose one pixel on each side.
        colour_edges = F.pad(_extract_colour_edges(rgb), (1,) * 4)
        depth_edges = F.pad(_extract_depth_edges(depth), (1,) * 4)
        depth_tiles = _split_tiles(depth_edges, 0)
        correlations = _correlate_edges(_split_tiles(colour_edges, MAX_SHIFT), depth_tiles)
    energies = depth_tiles.square().sum((1, 2, 3))
    frame_scores = _score_alignment(
        correlations.reshape(-1, TILE_COUNT**2, *correlations.shape[1:]).sum(1),
        energies.reshape(-1, TILE_COUNT**2).sum(1),
    )
    return Agreement(frame_scores, _score_alignment(correlations, energies).reshape(-1, TILE_COUNT, TILE_COUNT))


def expand_tiles(values: Tensor, size: Sequence[int]) -> Tensor:
    """(B, TILE_COUNT, TILE_COUNT) to (B, 1, *size). The outer tiles extend to the image's border."""
    inner_size = [length - 2 * MAX_SHIFT for length in WORKING_SIZE]
    working_image = F.pad(F.interpolate(values[:, None], inner_size), (MAX_SHIFT,) * 4, mode="replicate")
    return F.interpolate(working_image, size)


def _split_tiles(edges: Tensor, margin: int) -> Tensor:
    """(B, 2, h, w) to (B · tiles, 2, tile height, tile width). Each tile includes `margin` pixels on every side."""
    height, width = ((length - 2 * MAX_SHIFT) // TILE_COUNT for length in WORKING_SIZE)
    tiles = [
        edges[..., row * height : (row + 1) * height + 2 * margin, column * width : (column + 1) * width + 2 * margin]
        for row, column in itertools.product(range(TILE_COUNT), repeat=2)
    ]
    return torch.stack(tiles, dim=1).flatten(0, 1)


def _score_alignment(correlations: Tensor, depth_energies: Tensor) -> Tensor:
    """(N,) for (N, shifts, shifts) correlations and the (N,) squared norms of the depth edges."""
    shifts = torch.arange(-MAX_SHIFT, MAX_SHIFT + 1, device=correlations.device)
    squared_radii = shifts[:, None].square() + shifts.square()
    aligned = correlations.masked_fill(squared_radii > ALIGNED_RADIUS**2, -torch.inf).amax((1, 2))
    misaligned = correlations.masked_fill(squared_radii < MISALIGNED_RADIUS**2, -torch.inf).amax((1, 2))
    return (aligned - misaligned) / depth_energies.sqrt().clamp(min=MIN_EDGE_NORM)


def _blur(images: Tensor, radius: int) -> Tensor:
    images = F.avg_pool2d(images, (2 * radius + 1, 1), 1, (radius, 0))
    return F.avg_pool2d(images, (1, 2 * radius + 1), 1, (0, radius))


def _square_gradients(images: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """(dx + i dy)² summed over the channels, as (B, 2, h, w), and the sum of the squared magnitudes.

    A difference counts only between two pixels with non-zero `weights`.
    """
    dx = images[..., 1:-1, 2:] - images[..., 1:-1, :-2]
    dy = images[..., 2:, 1:-1] - images[..., :-2, 1:-1]
    if weights is not None:
        dx = dx * (weights[..., 1:-1, 2:] * weights[..., 1:-1, :-2]).sign()
        dy = dy * (weights[..., 2:, 1:-1] * weights[..., :-2, 1:-1]).sign()
    xx, yy, xy = (product.sum(1, keepdim=True) / 4 for product in (dx * dx, dy * dy, dx * dy))
    return torch.cat([xx - yy, 2 * xy], dim=1), xx + yy


def _extract_colour_edges(rgb: Tensor) -> Tensor:
    max_value = 255 if rgb.dtype == torch.uint8 else 1
    edges, energy = _square_gradients(
        F.interpolate(rgb.float(), WORKING_SIZE, mode="bilinear", antialias=True) / max_value
    )
    edges = edges / (energy + _blur(energy, 3) + COLOUR_NOISE**2)
    # A texture's dominant direction says nothing about position.
    return edges - _blur(edges, 4)


def _extract_depth_edges(depth: Tensor) -> Tensor:
    depth = resize_depth(depth, (2 * WORKING_SIZE[0], 2 * WORKING_SIZE[1])).float().nan_to_num(0, 0, 0).relu()
    sums = F.avg_pool2d(torch.cat([depth.clamp(min=1e-6).log() * depth.sign(), depth.sign()], dim=1), 2)
    # Sensors lose depth along occluding edges, so narrow holes are bridged.
    log_sums, weights = torch.where(sums[:, 1:] > 0, sums, _blur(sums, 1)).chunk(2, dim=1)
    edges, energy = _square_gradients(log_sums / weights.clamp(min=1e-6), weights)
    low, high = DEPTH_STEP_RANGE
    strengths = ((energy.sqrt() - low) / (high - low)).clamp(0, 1)
    return (edges * strengths / energy.clamp(min=low**2))[..., MAX_SHIFT:-MAX_SHIFT, MAX_SHIFT:-MAX_SHIFT]


def _correlate_edges(colour_edges: Tensor, depth_edges: Tensor) -> Tensor:
    """(B, shifts, shifts). `depth_edges` is MAX_SHIFT smaller on each side."""
    height, width = depth_edges.shape[2:]
    shifts = torch.arange(2 * MAX_SHIFT + 1, device=depth_edges.device)[:, None]
    rows = (shifts + torch.arange(height, device=shifts.device)).flatten()
    shifted_colour = (
        colour_edges.transpose(1, 2).index_select(1, rows).reshape(-1, len(shifts), 2 * height, colour_edges.shape[3])
    )
    # Each column of depth against each column of colour. A horizontal shift is a diagonal of that matrix.
    products = depth_edges.transpose(1, 2).flatten(1, 2).mT[:, None] @ shifted_colour
    diagonals = torch.arange(width, device=shifts.device) * (colour_edges.shape[3] + 1) + shifts
    return products.flatten(2)[:, :, diagonals].sum(3)
