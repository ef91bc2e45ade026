"""The up direction and the dominant wall direction, estimated from surface normals.

Normals are (B, N, 3) unit vectors in the camera frame, and zero where unknown. Shapes are static, and only operators
that ONNX has are used.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

MIN_PITCH_DEG = -20
PITCH_STEP_DEG = 10
PITCH_COUNT = 10
"""Initial estimates look from 20° up to 70° down. A range above 90° could not distinguish a wall from a floor."""
TOLERANCES = (0.25, 0.15, 0.1, 0.1)
"""For each iteration: the standard deviation of the sine of a normal's angle to the vertical or the horizontal."""
HORIZONTAL_SURFACE_WEIGHT = 1.2
LEVEL_PREFERENCE = 0.05
DAMPING = 0.01


def estimate_up_direction(normals: Tensor) -> Tensor:
    """(B, 3): the unit vector to which most normals are parallel or perpendicular (Gupta et al., 2013).

    Without normals it is a level camera's, (0, -1, 0).
    """
    pitches = torch.deg2rad(
        MIN_PITCH_DEG + PITCH_STEP_DEG * torch.arange(PITCH_COUNT, dtype=normals.dtype, device=normals.device)
    )
    candidates = torch.stack([torch.zeros_like(pitches), -pitches.cos(), -pitches.sin()], dim=1)
    is_known = normals.square().sum(2, keepdim=True)
    parallel, perpendicular = _compute_alignment_weights(normals @ candidates.T, TOLERANCES[1])
    support = ((HORIZONTAL_SURFACE_WEIGHT * parallel + perpendicular) * is_known).mean(1)
    up = candidates[(support + LEVEL_PREFERENCE * pitches.cos() * (is_known.mean(1) + 1e-3)).argmax(1)]
    identity = torch.eye(3, dtype=normals.dtype, device=normals.device)
    for tolerance in TOLERANCES:
        parallel, perpendicular = _compute_alignment_weights(normals @ up[..., None], tolerance)
        # The squared errors are (n·u)² for a perpendicular normal, and 1 − (n·u)² for a parallel one.
        cost = (normals * (perpendicular - parallel)).mT @ normals / normals.shape[1]
        cost = cost + identity * ((parallel * is_known).mean(1, keepdim=True) + DAMPING)
        # One step of inverse iteration towards the eigenvector of the smallest eigenvalue, by the adjugate.
        adjugate = torch.linalg.cross(cost.roll(-1, 1), cost.roll(-2, 1))
        up = F.normalize((adjugate @ (adjugate @ up[..., None]))[..., 0], dim=1, eps=1e-30)
    return up


def _compute_alignment_weights(cosines: Tensor, tolerance: float) -> tuple[Tensor, Tensor]:
    """How parallel and how perpendicular, in [0, 1], two directions with these `cosines` are."""
    squares = cosines.square()
    return ((squares - 1) / (2 * tolerance**2)).exp(), (-squares / (2 * tolerance**2)).exp()


def compute_fourfold_moments(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """r⁴ cos 4θ and r⁴ sin 4θ of the 2D vectors (`first`, `second`), which are equal for the four sides of a box."""
    cosine = first.square() - second.square()
    sine = 2 * first * second
    return cosine.square() - sine.square(), 2 * cosine * sine


def estimate_room_rotation(normals: Tensor) -> Tensor:
    """(B, 3, 3), room to camera. The room's y points down, and its z along the walls within 45° of the optical axis."""
    down = -estimate_up_direction(normals)
    forward = F.normalize(torch.stack([torch.zeros_like(down[:, 0]), -down[:, 2], down[:, 1]], dim=1), dim=1)
    right = torch.linalg.cross(down, forward)
    cosine, sine = compute_fourfold_moments(normals @ right[..., None], normals @ forward[..., None])
    yaw = torch.atan2(sine.mean(1), cosine.mean(1) + 1e-8) / 4
    return torch.stack([right * yaw.cos() + forward * yaw.sin(), down, forward * yaw.cos() - right * yaw.sin()], dim=2)
