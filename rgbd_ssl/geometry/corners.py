"""Fitting a centre and three half-axes to eight corners in any order."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from rgbd_ssl.geometry.boxes import CORNER_SIGNS

MAX_ORDERED_RESIDUAL = 0.05
"""In half-extents. Rounded coordinates stay below it; two swapped corners do not."""
MAX_RESIDUAL = 0.02
"""As a fraction of the diagonal. Points with a larger residual do not form a box."""
CHUNK_SIZE = 8192


class Cuboids(NamedTuple):
    centres: Tensor  # (N, 3)
    axes: Tensor  # (N, 3, 3), a half-axis in each row
    dual_axes: Tensor  # (N, 3, 3): dual_axes @ (point − centre) is in [−1, 1]³ for interior points
    volumes: Tensor  # (N,); 0 where the corners do not form a box
    is_box: Tensor  # (N,)


def fit_cuboids(corners: Tensor) -> Cuboids:
    """`corners` is (N, 8, 3) float64."""
    chunks = [_fit_chunk(chunk) for chunk in corners.split(CHUNK_SIZE)]
    return Cuboids(*(torch.cat(tensors) for tensors in zip(*chunks, strict=True)))


def _fit_chunk(corners: Tensor) -> Cuboids:
    signs = corners.new_tensor(CORNER_SIGNS)
    centres = corners.mean(1)
    offsets = corners - centres[:, None]
    # A least-squares fit that assumes Omni3D's corner order.
    axes = signs.T @ offsets / 8
    residuals = (offsets - signs @ axes) @ _compute_dual_axes(axes)[0].mT
    is_box = residuals.abs().amax((1, 2)) < MAX_ORDERED_RESIDUAL
    if not is_box.all():
        is_unordered = ~is_box
        axes[is_unordered], is_box[is_unordered] = _fit_unordered(offsets[is_unordered], signs)
    dual_axes, determinants = _compute_dual_axes(axes)
    return Cuboids(centres, axes, dual_axes, torch.where(is_box, 8 * determinants.abs(), 0), is_box)


def _compute_dual_axes(axes: Tensor) -> tuple[Tensor, Tensor]:
    """The dual basis (N, 3, 3) and the determinant (N,) of `axes`."""
    normals = torch.linalg.cross(axes.roll(-1, 1), axes.roll(-2, 1))
    determinants = (normals[:, 0] * axes[:, 0]).sum(1)
    return normals / determinants[:, None, None], determinants


def _fit_unordered(offsets: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
    """Half-axes (N, 3, 3) and is_box (N,), from (N, 8, 3) `offsets` to the centre.

    A corner's neighbours are the three points whose edge vectors from it sum to the diagonal.
    """
    triples = torch.tensor(list(itertools.combinations(range(1, 8), 3)), device=offsets.device)
    candidate_axes = (offsets - offsets[:, :1])[:, triples] / 2
    best_indices = (candidate_axes.sum(2) + offsets[:, :1]).square().sum(2).argmin(1)
    axes = candidate_axes[torch.arange(len(offsets), device=offsets.device), best_indices]
    distances = ((signs @ axes)[:, :, None] - offsets[:, None]).norm(dim=3)
    hausdorff_distances = torch.maximum(distances.amin(1), distances.amin(2)).amax(1)
    return axes, hausdorff_distances <= MAX_RESIDUAL * 2 * offsets.norm(dim=2).amax(1)
