"""Pinhole intrinsics, with pixel centres at integer coordinates as in OpenCV."""

import math

import torch
from torch import Tensor

DEFAULT_FIELD_OF_VIEW_DEG = 62.0


def create_centred_intrinsics(height: int, width: int, field_of_view_deg: float = DEFAULT_FIELD_OF_VIEW_DEG) -> Tensor:
    """(3, 3) intrinsics whose field of view spans the image's longer side."""
    if torch.compiler.is_compiling():  # torch.tensor would make symbolic sizes constants.
        lengths = torch.stack([torch.full((), length, dtype=torch.float32) for length in (width, height)])
        focal_lengths = torch.eye(2) * (lengths.max() / 2 / math.tan(math.radians(field_of_view_deg) / 2))
        return torch.cat([torch.cat([focal_lengths, (lengths[:, None] - 1) / 2], dim=1), torch.eye(3)[2:]])
    focal_length = max(height, width) / 2 / math.tan(math.radians(field_of_view_deg) / 2)
    return torch.tensor([[focal_length, 0, (width - 1) / 2], [0, focal_length, (height - 1) / 2], [0, 0, 1]])


def compute_field_of_view_deg(intrinsics: Tensor, height: int, width: int) -> float:
    """The field of view along the image's longer side, for (3, 3) intrinsics."""
    focal_length = intrinsics[0, 0] if width >= height else intrinsics[1, 1]
    return math.degrees(2 * math.atan(max(height, width) / 2 / float(focal_length)))


def crop_intrinsics(
    intrinsics: Tensor, box: tuple[int, int, int, int], size: tuple[int, int], flip: bool = False
) -> Tensor:
    """Intrinsics after cropping to `box` (top, left, height, width), resizing to `size` and flipping horizontally."""
    (fx, _, cx), (_, fy, cy), _ = intrinsics.tolist()
    top, left, height, width = box
    scale_y = size[0] / height
    scale_x = size[1] / width
    cx = (cx - left + 0.5) * scale_x - 0.5
    cy = (cy - top + 0.5) * scale_y - 0.5
    if flip:
        cx = size[1] - 1 - cx
    return torch.tensor([[fx * scale_x, 0, cx], [0, fy * scale_y, cy], [0, 0, 1]])


def compute_pixel_slopes(intrinsics: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    """x/z as (B, 1, 1, W) and y/z as (B, 1, H, 1) of each pixel's ray, for (B, 3, 3) intrinsics."""
    matrix = intrinsics[..., None, None, None]
    columns = torch.arange(width, device=intrinsics.device)
    rows = torch.arange(height, device=intrinsics.device)[:, None]
    return (columns - matrix[:, 0, 2]) / matrix[:, 0, 0], (rows - matrix[:, 1, 2]) / matrix[:, 1, 1]


def backproject_depth(depth: Tensor, intrinsics: Tensor) -> Tensor:
    """(B, 1, H, W) depth to (B, 3, H, W) points in the camera frame; holes map to the origin."""
    slope_x, slope_y = compute_pixel_slopes(intrinsics, *depth.shape[-2:])
    return torch.cat([slope_x * depth, slope_y * depth, depth], dim=1)


def compute_pixel_rays(intrinsics: Tensor, height: int, width: int) -> Tensor:
    """(3, H·W) rays with z = 1, for (3, 3) intrinsics."""
    return backproject_depth(intrinsics.new_ones(1, 1, height, width), intrinsics[None])[0].flatten(1)
