"""An image's back-projected points in the room's frame. Monocular depth fills what the sensor did not measure."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rgbd_ssl.geometry.cameras import backproject_depth
from rgbd_ssl.geometry.gravity import estimate_room_rotation
from rgbd_ssl.geometry.normals import compute_normals

POINTS_PER_CELL = 4
"""Along each axis of a feature map cell."""
CELL_CENTRES = slice(POINTS_PER_CELL // 2, None, POINTS_PER_CELL)
MAX_LOG_DEPTH = 8.0


class Surfaces(NamedTuple):
    """Depth in metres and camera-frame normals, both 0 where unmeasured."""

    depth: Tensor  # (B, 1, H, W)
    normals: Tensor  # (B, 3, H, W)


class PointMap(NamedTuple):
    """In the room's frame, whose origin is the camera. Lengths are multiples of the head's length unit."""

    points: Tensor  # (B, 3, H, W)
    normals: Tensor  # (B, 3, H, W)
    is_measured: Tensor  # (B, 1, H, W), 0 or 1
    room_rotations: Tensor  # (B, 3, 3), room to camera
    projections: Tensor  # (B, 3, 3), from the room's frame to homogeneous coordinates in [-1, 1] across the map
    extents: Tensor  # (B, 2), the x and y in those coordinates at which an image's padding starts


def resample_surfaces(depth: Tensor, intrinsics: Tensor, grid: tuple[int, int], stride: int) -> tuple[Surfaces, Tensor]:
    """Surfaces at POINTS_PER_CELL times the feature map's `grid` (h, w), and their intrinsics."""
    padded = F.pad(depth, (0, grid[1] * stride - depth.shape[3], 0, grid[0] * stride - depth.shape[2]))
    depth = F.interpolate(padded, (grid[0] * POINTS_PER_CELL, grid[1] * POINTS_PER_CELL), mode="nearest-exact")
    scale = POINTS_PER_CELL / stride
    intrinsics = torch.cat([scale * intrinsics[:, :2] + (scale - 1) / 2 * intrinsics[:, 2:], intrinsics[:, 2:]], dim=1)
    return Surfaces(depth, compute_normals(depth, intrinsics)), intrinsics


def complete_surfaces(measured: Surfaces, log_depth: Tensor, normals: Tensor) -> Surfaces:
    """Fill the holes of `measured` from monocular (B, 1, h, w) `log_depth` and (B, 3, h, w) `normals`.

    The monocular depth is first scaled to agree with the measured pixels.
    """
    upsampled = F.interpolate(torch.cat([log_depth, normals], dim=1), measured.depth.shape[2:], mode="bilinear")
    log_depth, normals = upsampled.split([1, 3], dim=1)
    is_measured = measured.depth.sign()
    errors = (measured.depth.clamp(min=1e-3).log() - log_depth) * is_measured
    log_scale = errors.sum((2, 3), keepdim=True) / (is_measured.sum((2, 3), keepdim=True) + 1)
    depth = measured.depth + (1 - is_measured) * (log_depth + log_scale).clamp(max=MAX_LOG_DEPTH).exp()
    lacks_normal = 1 - measured.normals.square().sum(1, keepdim=True)
    return Surfaces(depth, measured.normals + lacks_normal * _normalise_channels(normals))


def compute_monocular_loss(measured: Surfaces, log_depth: Tensor, normals: Tensor) -> Tensor:
    """The L1 error of `log_depth` plus the cosine distance of `normals`, at each cell with a measurement."""
    depth = measured.depth[..., CELL_CENTRES, CELL_CENTRES]
    target_normals = F.avg_pool2d(measured.normals, POINTS_PER_CELL)
    depth_errors = (log_depth - depth.clamp(min=1e-3).log()).abs() * depth.sign()
    agreement = (_normalise_channels(normals) * target_normals).sum(1)
    return 2 * depth_errors.mean() + (target_normals.square().sum(1).sqrt() - agreement).mean()


def create_point_map(surfaces: Surfaces, is_measured: Tensor, intrinsics: Tensor, image_sizes: Tensor) -> PointMap:
    """`intrinsics` (B, 3, 3) and `image_sizes` (B, 2), height and width before padding, are in pixels of `surfaces`."""
    height, width = surfaces.depth.shape[2:]
    rows = torch.arange(height, device=intrinsics.device)[:, None]
    columns = torch.arange(width, device=intrinsics.device)
    is_inside = (rows < image_sizes[:, 0, None, None, None]) & (columns < image_sizes[:, 1, None, None, None])
    rotations = estimate_room_rotation((surfaces.normals * is_inside)[..., ::2, ::2].flatten(2).mT)
    to_grid = [
        (2 * intrinsics[:, axis] + (1 - length) * intrinsics[:, 2]) / length
        for axis, length in enumerate((width, height))
    ]
    return PointMap(
        rotate_channels(backproject_depth(surfaces.depth, intrinsics), rotations),
        rotate_channels(surfaces.normals, rotations),
        is_measured,
        rotations,
        torch.stack([*to_grid, intrinsics[:, 2]], dim=1) @ rotations,
        2 * torch.stack([image_sizes[:, 1] / width, image_sizes[:, 0] / height], dim=1) - 1,
    )


def rotate_channels(vectors: Tensor, room_rotations: Tensor) -> Tensor:
    """(B, 3, H, W) vectors from the camera's frame to the room's."""
    return (room_rotations.mT @ vectors.flatten(2)).view_as(vectors)


def list_cell_centres(point_map: Tensor) -> Tensor:
    """(B, C, H, W) to (B, h·w, C): the value at the centre of each feature map cell."""
    return point_map[..., CELL_CENTRES, CELL_CENTRES].flatten(2).mT


def project_points(points: Tensor, projections: Tensor) -> Tensor:
    """(B, N, 3) `points` to (B, N, 2). One behind the camera lands far outside the image, on its own side."""
    homogeneous = points @ projections.mT
    return homogeneous[..., :2] / homogeneous[..., 2:].clamp(min=1e-2)


def _normalise_channels(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(1, keepdim=True) + 1e-6).rsqrt()
