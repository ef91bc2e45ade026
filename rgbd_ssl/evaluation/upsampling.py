"""The argmax of bilinearly upsampled logits, interpolating only near class boundaries on the CPU."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rgbd_ssl.devices.selection import uses_cpu_kernels

CHUNK_VALUE_COUNT = 2**22


def upsample_argmax(logits: Tensor, size: Sequence[int]) -> Tensor:
    """(H, W) int16: the argmax of (K, h, w) logits after bilinear resizing to `size`."""
    logits = logits.float()
    class_count, height, width = logits.shape
    if not uses_cpu_kernels(logits.device):
        return F.interpolate(logits[None], tuple(size), mode="bilinear")[0].argmax(0).short()
    cell_logits = logits.permute(1, 2, 0).reshape(height * width, -1).contiguous()
    cell_classes = cell_logits.numpy().argmax(1).astype(np.int16).reshape(height, width)
    if (height, width) == tuple(size):
        return torch.from_numpy(cell_classes)

    # Interpolation is convex: the argmax of all four cells around a pixel is also that pixel's argmax.
    padded = np.pad(cell_classes, ((0, 1), (0, 1)), "edge")
    is_uniform = (
        (cell_classes == padded[1:, :-1]) & (cell_classes == padded[:-1, 1:]) & (cell_classes == padded[1:, 1:])
    )
    rows, row_weights = _compute_linear_taps(height, size[0])
    columns, column_weights = _compute_linear_taps(width, size[1])
    pixel_classes = np.where(is_uniform, cell_classes, -1).take(columns[:, 0], axis=1).take(rows[:, 0], axis=0)
    boundary_pixels = np.flatnonzero(pixel_classes < 0).astype(np.int32)
    chunk_size = max(1, CHUNK_VALUE_COUNT // class_count)
    for start in range(0, len(boundary_pixels), chunk_size):
        pixels = boundary_pixels[start : start + chunk_size]
        y, x = np.divmod(pixels, size[1])
        indices = (rows * width).repeat(2, 1).take(y, axis=0) + np.tile(columns, 2).take(x, axis=0)
        weights = row_weights.repeat(2, 1).take(y, axis=0) * np.tile(column_weights, 2).take(x, axis=0)
        interpolated = F.embedding_bag(
            torch.from_numpy(indices), cell_logits, mode="sum", per_sample_weights=torch.from_numpy(weights)
        )
        pixel_classes.put(pixels, interpolated.numpy().argmax(1))
    return torch.from_numpy(pixel_classes)


@lru_cache(maxsize=32)
def _compute_linear_taps(input_length: int, output_length: int) -> tuple[np.ndarray, np.ndarray]:
    """(output_length, 2) indices of the two input cells around each output pixel, and their weights."""
    coordinates = ((np.arange(output_length) + 0.5) * input_length / output_length - 0.5).clip(0, input_length - 1)
    lower = coordinates.astype(np.int32)
    upper = np.minimum(lower + 1, input_length - 1)
    weights = np.stack([1 - (coordinates - lower), coordinates - lower], axis=1)
    return np.stack([lower, upper], axis=1), weights.astype(np.float32)
