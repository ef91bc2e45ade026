"""Depth in metres to the input channels of the depth embedding."""

import torch
from torch import Tensor

from rgbd_ssl.encoders.config import DepthEncoding
from rgbd_ssl.geometry.normals import compute_scaled_normals

CHANNELS: dict[DepthEncoding, int] = {"normals": 4, "inverse": 1}
# These normalise indoor inverse depth to the range of the surface normals.
INVERSE_MEAN = 0.45
INVERSE_STD = 0.3


def compute_inverse_depth(depth: Tensor) -> Tensor:
    """1/(1 + 0.5 z) of RGB-D Cube R-CNN, but 0 in holes, which would otherwise encode as the nearest points."""
    return depth.sign().relu() / (1 + 0.5 * depth)


def encode_depth(depth: Tensor, intrinsics: Tensor, encoding: DepthEncoding) -> Tensor:
    """(B, 1, H, W) metres, finite and 0 in holes, to (B, CHANNELS[encoding], H, W).

    The channels of "normals" are the x and -y of the surface normal, normalised inverse depth and a hole mask.
    """
    if encoding == "inverse":
        return compute_inverse_depth(depth)
    valid_mask = depth.sign()
    x, y, _, scale = compute_scaled_normals(depth, intrinsics)
    inverse_depth = compute_inverse_depth(depth).sub(valid_mask, alpha=INVERSE_MEAN) / INVERSE_STD
    return torch.cat([-x * scale, y * scale, inverse_depth, 1 - valid_mask], dim=1)
