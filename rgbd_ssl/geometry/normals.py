"""Surface normals from depth with holes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rgbd_ssl.geometry.cameras import compute_pixel_slopes


def compute_normals(depth: Tensor, intrinsics: Tensor) -> Tensor:
    """Unit normals (B, 3, H, W) facing the camera, from (B, 1, H, W) depth and (B, 3, 3) intrinsics.

    Zero at holes and where too few neighbours were measured. On a plane, inverse depth is linear in
    the pixel coordinates, so averaging its differences between measured pixels is exact there, and
    smooths quantisation steps elsewhere.
    """
    x, y, z, scale = compute_scaled_normals(depth, intrinsics)
    return torch.cat([x, y, z], dim=1) * -scale


def compute_scaled_normals(depth: Tensor, intrinsics: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The x, y and z of normals that face away from the camera, and the factor to unit length; (B, 1, H, W) each.

    The factor is 0 where there is no normal.
    """
    padded = F.pad(depth, (2, 2, 2, 2))
    valid = padded.sign().relu()  # Several times faster on a CPU than converting a bool mask.
    inverse_depth = valid / padded.clamp(min=1e-6)
    gradient_x, weight_x = _compute_mean_gradient(inverse_depth, valid, dim=-1)
    gradient_y, weight_y = _compute_mean_gradient(inverse_depth, valid, dim=-2)
    slope_x, slope_y = compute_pixel_slopes(intrinsics, *depth.shape[-2:])
    x = gradient_x * intrinsics[:, 0, 0, None, None, None]
    y = gradient_y * intrinsics[:, 1, 1, None, None, None]
    z = inverse_depth[..., 2:-2, 2:-2].addcmul(x, -slope_x).addcmul(y, -slope_y)
    has_normal = (valid[..., 2:-2, 2:-2] * weight_x * weight_y).sign()
    return x, y, z, has_normal * (x * x).addcmul(y, y).addcmul(z, z).clamp(min=1e-12).rsqrt()


def _compute_mean_gradient(inverse_depth: Tensor, valid: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Weighted mean difference between neighbours along `dim` in each 5×5 window, and the sum of the weights."""
    length = inverse_depth.shape[dim] - 1
    valid_pairs = valid.narrow(dim, 1, length) * valid.narrow(dim, 0, length)
    differences = (inverse_depth.narrow(dim, 1, length) - inverse_depth.narrow(dim, 0, length)) * valid_pairs
    sums = torch.cat([differences, valid_pairs], dim=1)
    # Adding neighbours repeatedly is a binomial filter, and stays in float32 under autocast.
    for axis in (-1, -2):
        for _ in range(3 if axis == dim else 4):
            size = sums.shape[axis] - 1
            sums = sums.narrow(axis, 0, size) + sums.narrow(axis, 1, size)
    total = sums[:, :1]
    weight = sums[:, 1:]
    return total / weight.clamp(min=1), weight
