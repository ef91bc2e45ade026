"""Resizing that keeps colour, depth and labels aligned."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

ASPECT_TOLERANCE = 0.02
"""The relative difference up to which two resolutions have the same aspect ratio."""


def resize_colour(rgb: Tensor, size: tuple[int, int], mode: str = "bilinear") -> Tensor:
    """Antialiased resize of (3, H, W) uint8; fastest when the channels are last in memory."""
    if rgb.shape[-2:] == size:
        return rgb
    # Adding the batch axis before the permute keeps the strides that select torch's vectorised uint8 kernel.
    batch = rgb.permute(1, 2, 0).contiguous()[None].permute(0, 3, 1, 2)
    return F.interpolate(batch, size, mode=mode, antialias=True)[0]


def get_nearest_indices(input_length: int, output_length: int) -> np.ndarray:
    """(output_length,): the index of the input pixel under the centre of each output pixel."""
    return np.arange(input_length, 2 * output_length * input_length, 2 * input_length) // (2 * output_length)


def resize_nearest(values: Tensor, size: tuple[int, int]) -> Tensor:
    """Nearest-neighbour resize of (..., H, W) depth or labels on the CPU, which preserves holes and class indices."""
    if values.shape[-2:] == size:
        return values
    rows = get_nearest_indices(values.shape[-2], size[0])
    columns = get_nearest_indices(values.shape[-1], size[1])
    return torch.from_numpy(values.numpy().take(rows, axis=-2).take(columns, axis=-1))


def resize_depth(depth: Tensor, size: tuple[int, int]) -> Tensor:
    """`resize_nearest` for (B, 1, H, W) on any device and in exported graphs."""
    for axis, target_length in zip((2, 3), size, strict=True):
        # Integer arithmetic, because ONNX's nearest resize rounds ties differently.
        centres = (2 * torch.arange(target_length, device=depth.device) + 1) * depth.shape[axis]
        depth = depth.index_select(axis, centres // (2 * target_length))
    return depth


def fit_size_to_stride(size: tuple[int, int], short_side: int, stride: int, max_aspect: float = 4.0) -> tuple[int, int]:
    """Scale `size` to about `short_side` and round it to multiples of `stride`, so that feature maps need no padding.

    Idempotent, although rounding changes the aspect ratio.
    """

    def compute_length(aspect: float) -> int:
        return stride * max(1, round(short_side * min(aspect, max_aspect) / stride))

    if min(size) == compute_length(1) and max(size) % stride == 0 and max(size) <= compute_length(max_aspect):
        return size
    return compute_length(size[0] / min(size)), compute_length(size[1] / min(size))


def compute_fitted_grid(size: Tensor, short_side: int, stride: int, max_aspect: float) -> Tensor:
    """`fit_size_to_stride` divided by `stride`, on a (2,) int64 `size`, so that an exported graph can compute it."""
    lengths = size.double()
    fitted_grid = (short_side * (lengths / lengths.min()).clamp(max=max_aspect) / stride).round().clamp(min=1)
    min_cell_count, max_cell_count = (max(1, round(short_side * aspect / stride)) for aspect in (1, max_aspect))
    grid = lengths / stride
    is_fitted = (grid.min() == min_cell_count) & (grid.max() == grid.max().round()) & (grid.max() <= max_cell_count)
    return torch.where(is_fitted, grid, fitted_grid).long()
