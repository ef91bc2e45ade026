"""`apply_crop` for a whole batch on any device."""

import torch
from torch import Tensor

from rgbd_ssl.devices.precision import disable_autocast

CUBIC_COEFFICIENT = -0.5
"""That of Pillow, and of torch's antialiased bicubic resize."""


def crop_batch(rgb: Tensor, depth: Tensor, crops: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Views of (B, 3, H, W) uint8 `rgb` and (B, 1, H, W) `depth`, as (V·B, C, size, size).

    `crops` is (V·B, 5) int64, with the fields of `Crop`. Depth equals that of `apply_crop`, and colour up to rounding.
    """
    top, left, height, width, flip = crops.unflatten(0, (-1, len(rgb)))[..., None].unbind(2)  # Each (V, B, 1).
    positions = torch.arange(size, device=rgb.device)
    flipped_positions = torch.where(flip > 0, size - 1 - positions, positions)
    row_weights = _compute_cubic_weights(top, height, positions.expand_as(flipped_positions), rgb.shape[2])
    column_weights = _compute_cubic_weights(left, width, flipped_positions, rgb.shape[3])
    with disable_autocast(rgb.device):
        # The uint8 kernel also rounds and clamps after each axis.
        resampled = torch.einsum("bchw,vbxw->vbchx", rgb.float(), column_weights).round_().clamp_(0, 255)
        resampled = (row_weights[:, :, None] @ resampled).round_().clamp_(0, 255)
    rows = top + (2 * positions + 1) * height // (2 * size)
    columns = left + (2 * flipped_positions + 1) * width // (2 * size)
    frame_indices = torch.arange(len(rgb), device=rgb.device)[:, None, None]
    depth_views = depth[frame_indices, 0, rows[..., None], columns[..., None, :]]
    return resampled.flatten(0, 1).byte(), depth_views.flatten(0, 1)[:, None]


def _compute_cubic_weights(start: Tensor, length: Tensor, positions: Tensor, frame_length: int) -> Tensor:
    """(V, B, size, frame_length): each source pixel's weight in the output pixels at (V, B, size) `positions`."""
    scale = (length / positions.shape[2])[..., None]
    pixels = torch.arange(frame_length, device=start.device) - start[..., None]
    distances = ((pixels + 0.5 - scale * (positions[..., None] + 0.5)) / scale.clamp(min=1)).abs()
    inner = ((CUBIC_COEFFICIENT + 2) * distances - (CUBIC_COEFFICIENT + 3)) * distances.square() + 1
    outer = CUBIC_COEFFICIENT * (distances - 1) * (distances - 2).square()
    weights = torch.where(distances < 1, inner, outer) * (
        (distances < 2) & (pixels >= 0) & (pixels < length[..., None])
    )
    return weights / weights.sum(3, keepdim=True)
