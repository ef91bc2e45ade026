"""The point-based head: from an encoder's feature maps and the depth to 3D boxes."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rgbd_ssl.detection.points.losses import (
    RoomTargets,
    compute_region_losses,
    compute_vote_losses,
    find_ignored_pixels,
)
from rgbd_ssl.detection.points.point_map import (
    POINTS_PER_CELL,
    PointMap,
    Surfaces,
    complete_surfaces,
    compute_monocular_loss,
    create_point_map,
    list_cell_centres,
    project_points,
    resample_surfaces,
    rotate_channels,
)
from rgbd_ssl.detection.points.refinement import RefinementHead, Regions, sample_nearest
from rgbd_ssl.detection.points.selection import average_boxes
from rgbd_ssl.detection.points.voting import Votes, VotingHead, cluster_votes
from rgbd_ssl.geometry.cameras import backproject_depth
from rgbd_ssl.geometry.rotations import decode_gibbs_vectors
from rgbd_ssl.geometry.symmetries import CUBE_ROTATIONS, Cuboids, find_nearest_symmetries

REFINEMENT_COUNT = 2
FEATURE_DROPOUT = 0.3
MIN_VARIANCE = 1e-3
MAX_LOG_SCALE_JITTER = 0.12
JITTER_STD = 0.15
"""Of the ground-truth boxes that join the proposals in training: relative size and position, and yaw in radians."""


class PaddedTargets(NamedTuple):
    """A batch's annotations, padded to G objects and I ignore regions per image."""

    centres: Tensor  # (B, G, 3)
    sizes: Tensor  # (B, G, 3)
    rotations: Tensor  # (B, G, 3, 3)
    classes: Tensor  # (B, G), −1 for padding, which comes last
    ignored: Tensor  # (B, I, 4) in pixels, empty for padding


class _Scene(NamedTuple):
    votes: Votes
    point_map: PointMap
    grid: tuple[int, int]
    is_inside: Tensor  # (B, N), false for the cells in an image's padding
    monocular: tuple[Tensor, Tensor]  # log depth (B, 1, h, w) and normals (B, 3, h, w)


class PointHead(nn.Module):
    """Runs in float32, also under autocast, as 16 bits would round its coordinates by centimetres."""

    feature_mean: Tensor
    feature_scale: Tensor
    length_unit: Tensor
    log_depth_prior: Tensor
    cube_rotations: Tensor

    def __init__(
        self, channel_count: int, semantic_count: int, stride: int, width: int, hidden_width: int, class_count: int
    ) -> None:
        """Objects are detected from the last `semantic_count` of the channels, and depth is estimated from all."""
        super().__init__()
        self.stride = stride
        self.projection = nn.Linear(semantic_count, width)
        self.monocular_projection = nn.Linear(channel_count, width)
        self.monocular = nn.Sequential(
            nn.ReLU(), nn.Conv2d(width, width // 2, 3, padding=1), nn.ReLU(), nn.Conv2d(width // 2, 4, 1)
        )
        self.voting = VotingHead(width, class_count)
        self.refinement = RefinementHead(width, hidden_width, class_count)
        self.register_buffer("feature_mean", torch.zeros(channel_count))
        self.register_buffer("feature_scale", torch.ones(channel_count))
        self.register_buffer("length_unit", torch.ones(()))
        self.register_buffer("log_depth_prior", torch.zeros(()))
        self.init_non_persistent_buffers()

    def init_non_persistent_buffers(self) -> None:
        self.register_buffer("cube_rotations", torch.tensor(CUBE_ROTATIONS), persistent=False)

    def fit_priors(self, cells: Tensor, sizes: Tensor, virtual_depths: Tensor) -> None:
        """From sample (N, C) features, the (M, 3) box sizes in metres, and depths over the focal length in cells."""
        self.feature_mean.copy_(cells.mean(0))
        self.feature_scale.copy_((cells.var(0, correction=0) + MIN_VARIANCE).rsqrt())
        self.length_unit.copy_(sizes.mean(1).median())
        self.log_depth_prior.copy_(virtual_depths.median().log().nan_to_num())

    def _analyse_scene(
        self, features: Tensor, measured: Surfaces, intrinsics: Tensor, image_sizes: Tensor, units: Tensor
    ) -> _Scene:
        """`intrinsics` are those of `measured`. `units` is (B,): the metres in each image's length unit."""
        grid = (features.shape[2], features.shape[3])
        scale = self.feature_scale
        cells = torch.addcmul(-self.feature_mean * scale, features.flatten(2).mT, scale)
        if self.training:
            cells = cells * F.dropout(torch.ones_like(cells[:, :1]), FEATURE_DROPOUT)
        log_depth, normals = self.monocular(self.monocular_projection(cells).mT.unflatten(2, grid)).split([1, 3], dim=1)
        # An object of a given size in pixels is further away with a longer focal length.
        log_focal_lengths = (intrinsics[:, 0, 0, None, None, None] / POINTS_PER_CELL).log()
        log_depth = log_depth + self.log_depth_prior + log_focal_lengths
        surfaces = complete_surfaces(measured, log_depth.detach(), normals.detach())
        surfaces = surfaces._replace(depth=surfaces.depth / units[:, None, None, None])
        point_map = create_point_map(
            surfaces, measured.depth.sign(), intrinsics, image_sizes * (POINTS_PER_CELL / self.stride)
        )
        pixels = project_points(list_cell_centres(point_map.points), point_map.projections)
        is_inside = (pixels <= point_map.extents[:, None]).all(2)
        votes = self.voting(self.projection(cells[..., -self.projection.in_features :]), point_map, is_inside)
        return _Scene(votes, point_map, grid, is_inside, (log_depth, normals))

    def forward(
        self, features: Tensor, depth: Tensor, intrinsics: Tensor, image_sizes: Tensor, proposal_count: int
    ) -> tuple[Cuboids, Regions]:
        """(B, proposal_count) boxes in metres in the camera frame, and the regions that hold their scores.

        features: (B, C, h, w). depth: (B, 1, H, W), all 0 if missing. image_sizes: (B, 2), before padding.
        """
        measured, intrinsics = resample_surfaces(depth, intrinsics, (features.shape[2], features.shape[3]), self.stride)
        scene = self._analyse_scene(features, measured, intrinsics, image_sizes, self.length_unit[None])
        boxes = cluster_votes(scene.votes, scene.is_inside, proposal_count)
        for _ in range(REFINEMENT_COUNT):
            regions = self.refinement(boxes, scene.votes, scene.point_map, scene.grid)
            boxes = regions.boxes
        boxes = average_boxes(boxes, regions.logits.sigmoid())
        boxes = boxes.permute_axes(self.cube_rotations[regions.orientation_logits.argmax(2)].mT)
        boxes = Cuboids(boxes.centres * self.length_unit, boxes.sizes * self.length_unit, boxes.rotations)
        return boxes.rotate_boxes(scene.point_map.room_rotations), regions

    def compute_losses(
        self,
        features: Tensor,
        depth: Tensor,
        keeps_depth: Tensor,
        intrinsics: Tensor,
        image_sizes: Tensor,
        targets: PaddedTargets,
        proposal_count: int,
    ) -> dict[str, Tensor]:
        """As `forward`. `depth` supervises every image, but is an input only where (B,) `keeps_depth`."""
        sensor, intrinsics = resample_surfaces(depth, intrinsics, (features.shape[2], features.shape[3]), self.stride)
        measured = Surfaces(*(tensor * keeps_depth[:, None, None, None] for tensor in sensor))
        # Scaling the scene about the camera leaves the image unchanged, so it needs no new features.
        units = self.length_unit * (MAX_LOG_SCALE_JITTER * (2 * torch.rand_like(intrinsics[:, 0, 0]) - 1)).exp()
        scene = self._analyse_scene(features, measured, intrinsics, image_sizes, units)
        point_map = scene.point_map
        room_targets = self._convert_targets(targets, scene, units)
        sensor_points = backproject_depth(sensor.depth / units[:, None, None, None], intrinsics)
        sensor_points = rotate_channels(sensor_points, point_map.room_rotations)
        sensor_map = torch.cat([torch.where(sensor.depth > 0, sensor_points, point_map.points), sensor.depth], dim=1)

        points, cell_depth = list_cell_centres(sensor_map).split(3, dim=2)
        is_ignored = find_ignored_pixels(project_points(points, point_map.projections), room_targets.ignored)
        losses = {"monocular_loss": compute_monocular_loss(sensor, *scene.monocular)} | compute_vote_losses(
            scene.votes,
            room_targets,
            points,
            cell_depth[..., 0] > 0,
            scene.is_inside & ~is_ignored,
            self.cube_rotations,
        )
        jittered_count = math.ceil(proposal_count / 4)
        clusters = cluster_votes(scene.votes, scene.is_inside, proposal_count - jittered_count)
        jittered = _jitter_targets(room_targets, jittered_count, self.cube_rotations)
        proposals = Cuboids(*(torch.cat(tensors, dim=1) for tensors in zip(clusters, jittered, strict=True)))
        for _ in range(REFINEMENT_COUNT):
            regions = self.refinement(proposals, scene.votes, point_map, scene.grid)
            points, region_depth = sample_nearest(sensor_map, regions.grid).split(3, dim=3)
            is_ignored = find_ignored_pixels(regions.grid.mean(2), room_targets.ignored)
            region_losses = compute_region_losses(
                proposals, regions, room_targets, points, region_depth[..., 0] > 0, is_ignored, self.cube_rotations
            )
            for name, loss in region_losses.items():
                losses[name] = losses.get(name, 0) + loss / REFINEMENT_COUNT
            proposals = regions.boxes.detach_boxes()
        return losses

    def _convert_targets(self, targets: PaddedTargets, scene: _Scene, units: Tensor) -> RoomTargets:
        boxes = Cuboids(targets.centres / units[:, None, None], targets.sizes / units[:, None, None], targets.rotations)
        x, y = targets.ignored.unflatten(2, (2, 2)).unbind(3)
        ignored = torch.stack([x / scene.grid[1], y / scene.grid[0]], dim=3).flatten(2) * (2 / self.stride) - 1
        return RoomTargets(boxes.rotate_boxes(scene.point_map.room_rotations.mT), targets.classes, ignored)


def _jitter_targets(targets: RoomTargets, count: int, cube_rotations: Tensor) -> Cuboids:
    """(B, count) noisy copies of each image's objects, so that the second stage learns before the first is accurate."""
    object_counts = (targets.classes >= 0).sum(1, keepdim=True)
    offsets = torch.rand_like(object_counts, dtype=torch.float32) * object_counts
    indices = (offsets.long() + torch.arange(count, device=offsets.device)) % object_counts.clamp(min=1)
    boxes = targets.boxes.gather_boxes(indices)
    identity = torch.eye(3, device=offsets.device)
    boxes = boxes.permute_axes(cube_rotations[find_nearest_symmetries(boxes.rotations, identity, cube_rotations)])
    shifts, growth, turns = (JITTER_STD * torch.randn_like(boxes.sizes) for _ in range(3))
    rotations = decode_gibbs_vectors(turns * identity[1] / 2) @ boxes.rotations
    return Cuboids(boxes.centres + shifts * boxes.sizes, boxes.sizes * (1.5 * growth).exp(), rotations)
