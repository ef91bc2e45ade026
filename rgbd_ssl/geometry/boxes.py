"""Oriented 3D boxes in the camera frame."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Omni3D's corner order.
CORNER_SIGNS = (
    (-1, -1, -1), (1, -1, -1), (1, 1, -1), (-1, 1, -1),
    (-1, -1, 1), (1, -1, 1), (1, 1, 1), (-1, 1, 1),
)  # fmt: skip
EDGES = ((0, 1), (1, 2), (2, 3), (3, 0), (4, 5), (5, 6), (6, 7), (7, 4), (0, 4), (1, 5), (2, 6), (3, 7))
NEAR_PLANE_M = 0.01


@dataclass
class Boxes:
    centres: Tensor
    """(N, 3), metres."""
    sizes: Tensor
    """(N, 3), metres along the x, y and z axes of the object frame."""
    rotations: Tensor
    """(N, 3, 3), object to camera."""
    classes: Tensor
    """(N,), int64."""

    def __len__(self) -> int:
        return len(self.classes)

    def __getitem__(self, indices: Any) -> "Boxes":
        return Boxes(self.centres[indices], self.sizes[indices], self.rotations[indices], self.classes[indices])

    def corners(self) -> Tensor:
        """(N, 8, 3) in Omni3D's order."""
        return compute_corners(self.centres, self.sizes, self.rotations)

    def flip_horizontally(self) -> "Boxes":
        """The boxes in the flipped image. The object's z axis is negated too, so that det(rotation) stays 1."""
        camera_signs, object_signs = self.centres.new_tensor([[-1, 1, 1], [1, 1, -1]])
        rotations = camera_signs[:, None] * self.rotations * object_signs
        return Boxes(self.centres * camera_signs, self.sizes, rotations, self.classes)


def compute_corners(centres: Tensor, sizes: Tensor, rotations: Tensor) -> Tensor:
    """(N, 8, 3) corners in Omni3D's order, from the fields of `Boxes`."""
    offsets = sizes.new_tensor(CORNER_SIGNS) * sizes[:, None] / 2
    return centres[:, None] + offsets @ rotations.mT


def project_edges(corners: Tensor, intrinsics: Tensor) -> Tensor:
    """(N, 12, 2, 2) pixel coordinates of the edges' endpoints, clipped to the near plane; NaN for edges behind it."""
    endpoints = corners[:, torch.tensor(EDGES)]
    z = endpoints[..., 2:]
    opposite = endpoints.flip(2)
    intersections = endpoints.lerp(opposite, (NEAR_PLANE_M - z) / (opposite[..., 2:] - z))
    clipped = torch.where(opposite[..., 2:] >= NEAR_PLANE_M, intersections, torch.nan)
    endpoints = torch.where(z >= NEAR_PLANE_M, endpoints, clipped)
    pixels = endpoints.flatten(1, 2) @ intrinsics.mT
    return (pixels[..., :2] / pixels[..., 2:]).unflatten(1, (len(EDGES), 2))


def project_bounds(corners: Tensor, intrinsics: Tensor) -> Tensor:
    """(N, 4) as left, top, right, bottom in pixels; not finite for a box entirely behind the camera."""
    pixels = project_edges(corners, intrinsics).flatten(1, 2)
    return torch.cat([pixels.nan_to_num(torch.inf).amin(1), pixels.nan_to_num(-torch.inf).amax(1)], dim=1)
