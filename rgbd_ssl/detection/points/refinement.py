"""The second stage: a PointNet on the back-projected points around each box corrects and scores it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rgbd_ssl.detection.points.point_map import PointMap, project_points
from rgbd_ssl.detection.points.voting import Votes
from rgbd_ssl.geometry.boxes import CORNER_SIGNS
from rgbd_ssl.geometry.gravity import compute_fourfold_moments
from rgbd_ssl.geometry.rotations import decode_gibbs_vectors
from rgbd_ssl.geometry.symmetries import CUBE_ROTATIONS, Cuboids

GRID_SIZE = 11
POINT_WIDTH = 48
REGION_MARGIN = 0.15
"""On each side of a box, as a fraction of its mean size."""
MAX_LOCAL_COORDINATE = 2.5
EXTENT_SHARPNESS = 12.0
MOMENT_DAMPING = 0.02
MIN_SIZE_RATIO = 0.1
INITIAL_SCORE_LOGIT = -3.0


class Regions(NamedTuple):
    """For K boxes in each image, and the P points that are sampled around each."""

    boxes: Cuboids  # (B, K)
    logits: Tensor  # (B, K, classes), of the box's quality as an object of that class
    vote_probabilities: Tensor  # (B, K, classes), the first stage's, averaged over the box's mask
    orientation_logits: Tensor  # (B, K, 24), of the cube rotation that gives the box its labelled axes
    mask_logits: Tensor  # (B, K, P), of each point belonging to the object
    grid: Tensor  # (B, K, P, 2), where the points were sampled


class RefinementHead(nn.Module):
    corner_signs: Tensor

    def __init__(self, width: int, hidden_width: int, class_count: int) -> None:
        super().__init__()
        self.cell_projection = nn.Linear(width, POINT_WIDTH)
        self.point_embedding = nn.Linear(14, POINT_WIDTH, bias=False)
        self.point_mlp = nn.Sequential(nn.ReLU(), nn.Linear(POINT_WIDTH, POINT_WIDTH), nn.ReLU())
        self.mask = nn.Linear(POINT_WIDTH, 1)
        self.region_mlp = nn.Sequential(nn.Linear(2 * POINT_WIDTH + 18, hidden_width), nn.ReLU())
        self.rotation = nn.Linear(hidden_width, 6)
        self.extent_embedding = nn.Linear(12, hidden_width)
        self.box_mlp = nn.Sequential(nn.Linear(hidden_width, hidden_width), nn.ReLU())
        self.faces = nn.Linear(hidden_width, 12)
        self.logits = nn.Linear(hidden_width, class_count)
        self.orientation = nn.Linear(hidden_width, len(CUBE_ROTATIONS))
        for layer in (self.rotation, self.faces):
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.zeros_(layer.bias)
        nn.init.constant_(self.logits.bias, INITIAL_SCORE_LOGIT)
        self.init_non_persistent_buffers()

    def init_non_persistent_buffers(self) -> None:
        self.register_buffer("corner_signs", torch.tensor(CORNER_SIGNS, dtype=torch.float32), persistent=False)

    def forward(self, boxes: Cuboids, votes: Votes, point_map: PointMap, cell_grid: tuple[int, int]) -> Regions:
        grid, truncation = self._create_grid(boxes, point_map)
        surfaces = torch.cat([point_map.points, point_map.normals, point_map.is_measured], dim=1)
        points, normals, is_measured = sample_nearest(surfaces, grid).split([3, 3, 1], dim=3)
        cell_indices = find_cell_indices(grid, cell_grid)
        probabilities = votes.logits.detach().softmax(2)
        cell_values = torch.cat([(votes.points + votes.offsets).detach(), probabilities], dim=2)
        voted_centres, probabilities = gather_cells(cell_values, cell_indices).split([3, probabilities.shape[2]], 3)

        local_points = boxes.compute_local_points(points).clamp(-MAX_LOCAL_COORDINATE, MAX_LOCAL_COORDINATE)
        local_normals = normals @ boxes.rotations
        vote_offsets = boxes.compute_local_points(voted_centres).abs().clamp(max=MAX_LOCAL_COORDINATE)
        inputs = [local_points, local_points.abs(), local_normals, vote_offsets, is_measured, probabilities[..., -1:]]
        cell_features = gather_cells(self.cell_projection(votes.features), cell_indices)
        point_features = self.point_mlp(cell_features + self.point_embedding(torch.cat(inputs, dim=3)))
        mask_logits = self.mask(point_features)[..., 0] + 4 * (1 - local_points.abs().amax(3))
        mask = mask_logits.detach().sigmoid()
        weights = (mask / (mask.sum(2, keepdim=True) + 1e-3))[:, :, None]

        angles, confidences = _estimate_rotation(local_normals, weights)
        distances = boxes.centres.square().sum(2, keepdim=True).sqrt().clamp(min=1e-3)
        region_inputs = [
            (weights @ point_features)[:, :, 0],
            point_features.mean(2),
            4 * angles,
            confidences,
            2 * boxes.sizes.log(),
            ((boxes.centres / distances)[:, :, None] @ boxes.rotations)[:, :, 0],
            truncation,
            2 * mask.mean(2, keepdim=True),
            is_measured.mean(2),
        ]
        hidden = self.region_mlp(torch.cat(region_inputs, dim=2))
        gates, residuals = self.rotation(hidden).split(3, dim=2)
        rotations = boxes.rotations @ decode_gibbs_vectors((gates.sigmoid() * angles + 0.2 * residuals) / 2)

        rotated_boxes = boxes._replace(rotations=rotations.detach())
        local_points = rotated_boxes.compute_local_points(points).clamp(-MAX_LOCAL_COORDINATE, MAX_LOCAL_COORDINATE)
        extents, moments = _measure_extents(local_points, mask_logits.detach(), weights)
        hidden = self.box_mlp(hidden + self.extent_embedding(2 * torch.cat([extents - 1, moments], dim=2)))
        gates, residuals = self.faces(hidden).split(6, dim=2)
        upper, lower = (1 + gates.sigmoid() * (extents - 1) + residuals).split(3, dim=2)
        shifts = rotated_boxes.rotations @ (boxes.sizes * (upper - lower) / 4)[..., None]
        sizes = boxes.sizes * ((upper + lower) / 2).clamp(min=MIN_SIZE_RATIO)
        return Regions(
            Cuboids(boxes.centres + shifts[..., 0], sizes, rotations),
            self.logits(hidden),
            (weights @ probabilities)[:, :, 0, :-1],
            self.orientation(hidden),
            mask_logits,
            grid,
        )

    def _create_grid(self, boxes: Cuboids, point_map: PointMap) -> tuple[Tensor, Tensor]:
        """(B, K, P, 2) points across each enlarged box's projection, and (B, K, 4) how much of it each border cuts."""
        sizes = boxes.sizes + 2 * REGION_MARGIN * boxes.sizes.mean(2, keepdim=True)
        corners = boxes.centres[:, :, None] + (self.corner_signs * sizes[:, :, None] / 2) @ boxes.rotations.mT
        pixels = project_points(corners.flatten(1, 2), point_map.projections).unflatten(1, (-1, 8))
        bounds = torch.stack([pixels.amin(2), pixels.amax(2)], dim=2)
        clipped = bounds.clamp(min=-1).minimum(point_map.extents[:, None, None])
        truncation = (clipped - bounds).abs() / (bounds[:, :, 1:] - bounds[:, :, :1] + 1e-3)
        steps = (torch.arange(GRID_SIZE, device=bounds.device) + 0.5) / GRID_SIZE
        fractions = torch.cartesian_prod(steps, steps)
        return clipped[:, :, :1] + fractions * (clipped[:, :, 1:] - clipped[:, :, :1]), truncation.flatten(2).clamp(
            max=1
        )


def find_cell_indices(grid: Tensor, size: tuple[int, int]) -> Tensor:
    """(..., 2) x and y in [-1, 1] to (...,) row-major indices into a map of `size` (height, width)."""
    columns = ((grid[..., 0] + 1) * (size[1] / 2)).long().clamp(0, size[1] - 1)
    rows = ((grid[..., 1] + 1) * (size[0] / 2)).long().clamp(0, size[0] - 1)
    return rows * size[1] + columns


def gather_cells(cells: Tensor, indices: Tensor) -> Tensor:
    """(B, N, C) `cells` at (B, K, P) `indices`, as (B, K, P, C)."""
    offsets = torch.arange(cells.shape[0], device=cells.device)[:, None, None] * cells.shape[1]
    return cells.flatten(0, 1).index_select(0, (indices + offsets).flatten()).unflatten(0, indices.shape)


def sample_nearest(image: Tensor, grid: Tensor) -> Tensor:
    """(B, C, H, W) `image` at (B, K, P, 2) `grid`, as (B, K, P, C). Interpolation would invent points at edges."""
    return gather_cells(image.flatten(2).mT, find_cell_indices(grid, (image.shape[2], image.shape[3])))


def _estimate_rotation(local_normals: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The angles about a box's three axes that best align its faces with the normals, and the moments' magnitudes."""
    cosines, sines = compute_fourfold_moments(local_normals.roll(-1, 3), local_normals.roll(-2, 3))
    cosine = (weights @ cosines)[:, :, 0]
    sine = (weights @ sines)[:, :, 0]
    return torch.atan2(sine, cosine + MOMENT_DAMPING) / 4, 2 * (cosine.square() + sine.square()).sqrt()


def _measure_extents(local_points: Tensor, mask_logits: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The masked points' soft maxima along +xyz and −xyz, and their means and deviations; (B, K, 6) each."""
    coordinates = torch.cat([local_points.mT, -local_points.mT], dim=2)
    # The factor makes a point that is probably not the object's count for little, however far out it is.
    logits = EXTENT_SHARPNESS * (coordinates + F.logsigmoid(2 * mask_logits)[:, :, None])
    means = (weights @ local_points)[:, :, 0]
    deviations = ((weights @ local_points.square())[:, :, 0] - means.square()).relu().sqrt()
    return (logits.softmax(3) * coordinates).sum(3), torch.cat([means, deviations], dim=2)
