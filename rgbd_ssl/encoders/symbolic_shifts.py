"""Swin's size-dependent window shift for exported graphs, which cannot branch on a dynamic height or width."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rgbd_ssl.compat import override_attributes

MASKED_LOGIT = -100.0
"""What timm adds to the attention logits between regions."""


def run_with_tensor_shifts(block: Any, feature_map: Tensor) -> Tensor:
    """Run a Swin `block` on (B, h, w, C), shifted by half a window along each axis that exceeds one window."""
    shifts = []
    for length, window, shift in zip(feature_map.shape[1:3], block.window_size, block.shift_size, strict=True):
        exceeds_window = torch.full((), length, dtype=torch.int64, device=feature_map.device) > window
        shifts.append(torch.where(exceeds_window, shift or window // 2, shift))

    def get_attention_mask(padded: Tensor) -> Tensor:
        rows, columns = (
            _get_region_indices(length, window, shift)
            for length, window, shift in zip(padded.shape[1:3], block.window_size, shifts, strict=True)
        )
        regions = (3 * rows[:, None, :, None] + columns[None, :, None, :]).reshape(-1, block.window_area)
        return (regions[:, None] != regions[:, :, None]).to(padded.dtype) * MASKED_LOGIT

    # Everything but the attention works on each position separately, so the roll may surround the whole block.
    overrides = {"shift_size": (0, 0), "get_attn_mask": get_attention_mask}
    output = override_attributes(block, overrides)(_roll_map(feature_map, shifts))
    return _roll_map(output, [-shift for shift in shifts])


def _get_region_indices(padded_length: int, window: int, shift: Tensor) -> Tensor:
    """(window count, window): 0, then 1 in the last window, then 2 in its part that wrapped around."""
    distances = padded_length - torch.arange(padded_length, device=shift.device)
    return ((distances <= window).long() + (distances <= shift).long()).view(-1, window)


def _roll_map(feature_map: Tensor, shifts: Sequence[Tensor]) -> Tensor:
    """Move (B, h, w, C) up and left by `shifts`, cyclically."""
    for axis, shift in zip((1, 2), shifts, strict=True):
        positions = torch.arange(feature_map.shape[axis], device=shift.device)
        length = torch.full_like(shift, feature_map.shape[axis])
        feature_map = feature_map.index_select(axis, (positions + shift + length) % length)
    return feature_map
