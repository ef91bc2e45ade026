"""Masking patches of colour and depth."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rgbd_ssl.errors import require


def expand_random_values(random_values: Tensor, count: int) -> Tensor:
    """(N,) uniform values to (N, count), by an integer hash, so that a row depends only on its own value."""
    state = (random_values * 2**24).long()[:, None] * 4099 + torch.arange(count, device=random_values.device)
    for _ in range(3):
        state = ((state ^ (state >> 16)) % 2**32 * 0x45D9F3B) % 2**32
    return (state >> 8) / 2**24


def hide_patches(depth: Tensor, is_visible: Tensor) -> tuple[Tensor, Tensor]:
    """(B, 1, H, W) `depth` without its masked patches, and the (B, 2, h, w) mask `is_visible` to encode it with.

    Normals depend on neighbouring patches, so masked depth is zeroed before they are computed.
    """
    depth = depth * F.interpolate(is_visible[:, 1:].float(), depth.shape[2:])
    # In a view with no measured depth, the encoder would fall back on the masked colour.
    has_depth = depth.amax((2, 3), keepdim=True) > 0
    return depth, torch.cat([is_visible[:, :1], is_visible[:, 1:] & has_depth], dim=1)


def count_patches(view_size: int, stride: int) -> int:
    """Along one side of a view."""
    require(view_size % stride == 0, f"views.size must be a multiple of the stride, {stride}, got {view_size}.")
    return view_size // stride
