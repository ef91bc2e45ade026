"""Rotation parameterisations for 3D detection."""

import torch
import torch.nn.functional as F
from torch import Tensor


def decode_rotation_6d(values: Tensor) -> Tensor:
    """(..., 6) to (..., 3, 3) by Gram–Schmidt (Zhou et al., 2019); the vectors become rows."""
    first = F.normalize(values[..., :3], dim=-1)
    second = values[..., 3:]
    second = F.normalize(second - (first * second).sum(-1, keepdim=True) * first, dim=-1)
    return torch.stack([first, second, torch.linalg.cross(first, second)], dim=-2)


def compute_ray_rotations(rays: Tensor) -> Tensor:
    """The minimal rotation (..., 3, 3) from the optical axis to each ray (..., 3). Not singular on the axis."""
    x, y, z = F.normalize(rays, dim=-1).unbind(-1)
    xy_term = -x * y / (1 + z)
    entries = [1 - x * x / (1 + z), xy_term, x, xy_term, 1 - y * y / (1 + z), y, -x, -y, z]
    return torch.stack(entries, dim=-1).unflatten(-1, (3, 3))


def decode_gibbs_vectors(vectors: Tensor) -> Tensor:
    """(..., 3) vectors of the axis times tan(angle / 2) to (..., 3, 3) rotations, by the Cayley transform."""
    x, y, z = vectors.unbind(-1)
    zero = torch.zeros_like(x)
    skew = torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], dim=-1).unflatten(-1, (3, 3))
    scale = 2 / (1 + vectors.square().sum(-1))
    return torch.eye(3, device=vectors.device) + scale[..., None, None] * (skew + skew @ skew)
