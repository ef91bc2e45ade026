"""Batched oriented boxes, compared modulo the 24 rotations that map a cube onto itself."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

# A signed permutation matrix is a rotation if its signs' product equals the permutation's parity.
CUBE_ROTATIONS = [
    [[float(sign * (column == index)) for column in range(3)] for sign, index in zip(signs, order, strict=True)]
    for order in itertools.permutations(range(3))
    for signs in itertools.product((1, -1), repeat=3)
    if signs[0] * signs[1] * signs[2] * (order[1] - order[0]) * (order[2] - order[0]) * (order[2] - order[1]) > 0
]


class Cuboids(NamedTuple):
    """Oriented boxes with any leading dimensions. The fields are those of `Boxes`."""

    centres: Tensor  # (..., 3)
    sizes: Tensor  # (..., 3)
    rotations: Tensor  # (..., 3, 3)

    def gather_boxes(self, indices: Tensor) -> "Cuboids":
        """(B, K) `indices` into (B, N) boxes."""
        rows = torch.arange(indices.shape[0], device=indices.device)[:, None]
        return Cuboids(*(tensor[rows, indices] for tensor in self))

    def detach_boxes(self) -> "Cuboids":
        return Cuboids(*(tensor.detach() for tensor in self))

    def rotate_boxes(self, rotations: Tensor) -> "Cuboids":
        """Apply (B, 3, 3) `rotations` about the origin to (B, N) boxes."""
        return Cuboids(self.centres @ rotations.mT, self.sizes, rotations[:, None] @ self.rotations)

    def permute_axes(self, symmetries: Tensor) -> "Cuboids":
        """The same boxes with their axes relabelled by (..., 3, 3) `symmetries`, which are cube rotations."""
        sizes = (self.sizes[..., None] * symmetries.abs()).sum(-2)
        return Cuboids(self.centres, sizes, self.rotations @ symmetries)

    def compute_local_points(self, points: Tensor) -> Tensor:
        """(..., N, 3) `points` in each box's own frame, scaled so that its faces are at ±1."""
        return (points - self.centres[..., None, :]) @ (2 * self.rotations / self.sizes[..., None, :])


def find_nearest_symmetries(rotations: Tensor, references: Tensor, cube_rotations: Tensor) -> Tensor:
    """(...,) indices of the S in (24, 3, 3) `cube_rotations` for which `rotations @ S` is nearest to `references`."""
    return ((rotations.mT @ references).flatten(-2) @ cube_rotations.flatten(1).T).argmax(-1)


def approximate_iou(first: Cuboids, second: Cuboids) -> Tensor:
    """A differentiable IoU of broadcastable boxes. It is exact if their axes are parallel in any order.

    `first` is replaced by the box that has its second moments along the axes of `second`, and its volume.
    """
    squared_cosines = (first.rotations.mT @ second.rotations).square()
    sizes = (first.sizes.square()[..., None] * squared_cosines).sum(-2).sqrt()
    offsets = ((first.centres - second.centres)[..., None] * second.rotations).sum(-2).abs()
    overlaps = ((sizes + second.sizes) / 2 - offsets).clamp(min=0).minimum(sizes).minimum(second.sizes)
    first_volume = _multiply_components(first.sizes)
    intersection = _multiply_components(overlaps / sizes) * first_volume
    return intersection / (first_volume + _multiply_components(second.sizes) - intersection)


def compute_pairwise_iou(first: Cuboids, second: Cuboids) -> Tensor:
    """`approximate_iou` of (B, N) and (B, M) boxes, as (B, N, M)."""
    return approximate_iou(
        Cuboids(*(tensor[:, :, None] for tensor in first)), Cuboids(*(tensor[:, None] for tensor in second))
    )


def _multiply_components(vectors: Tensor) -> Tensor:
    """The gradient of `Tensor.prod` searches for zeros, which synchronises a GPU."""
    return vectors[..., 0] * vectors[..., 1] * vectors[..., 2]
