"""The cube head (Brazil et al., 2023, section 4): an RoI to a 3D box, optionally relative to the measured depth."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rgbd_ssl.detection.cube.box_head import create_mlp, create_output_layer
from rgbd_ssl.detection.cube.measurement import FEATURE_COUNT, Measurement, measure_regions
from rgbd_ssl.detection.cube.regions import get_centres_and_sizes
from rgbd_ssl.devices.precision import disable_autocast
from rgbd_ssl.geometry.boxes import Boxes, compute_corners
from rgbd_ssl.geometry.rotations import compute_ray_rotations, decode_rotation_6d

VIRTUAL_FOCAL_LENGTH = 512
INITIAL_UNCERTAINTY = 5.0
MIN_UNCERTAINTY = 0.01
MAX_LOG_SCALE = 5.0
OUTPUT_SIZES = (2, 3, 6, 1)
"""Per class: centre offset, log size, 6D rotation and uncertainty. The distance outputs follow them."""


class Cubes(NamedTuple):
    """Predictions in the camera frame, in metres."""

    rays: Tensor  # (R, 3), through the centre, with z = 1
    distances: Tensor  # (R, 1), the centre's z
    sizes: Tensor  # (R, 3)
    rotations: Tensor  # (R, 3, 3)
    uncertainty: Tensor  # (R,)
    fallback_distances: Tensor | None = None  # (R, 1), predicted without the RoI's depth; NaN for RoIs that have none


class CubeHead(nn.Module):
    size_priors: Tensor

    def __init__(self, in_features: int, hidden_features: int, class_count: int, use_measured_depth: bool) -> None:
        super().__init__()
        self.use_measured_depth = use_measured_depth
        # The virtual depth, and with measured depth also a log correction of it.
        distance_output_count = 2 if use_measured_depth else 1
        self.output_sizes = [*OUTPUT_SIZES, distance_output_count]
        self.layers = create_mlp(in_features, hidden_features)
        if use_measured_depth:
            self.from_sensor = create_mlp(FEATURE_COUNT, hidden_features)[:3]
        self.output = create_output_layer(hidden_features, class_count * sum(self.output_sizes), 0.001)
        uncertainty_bias = self.output.bias.detach().view(class_count, -1)[:, sum(OUTPUT_SIZES) - 1]
        nn.init.constant_(uncertainty_bias, INITIAL_UNCERTAINTY)
        self.register_buffer("size_priors", torch.ones(class_count, 3))

    def forward(
        self,
        pooled: Tensor,
        image_indices: Tensor,
        bounds: Tensor,
        classes: Tensor,
        intrinsics: Tensor,
        depth: Tensor | None,
    ) -> Cubes:
        """The first four arguments have a row per RoI. `intrinsics` is (B, 3, 3), `depth` (B, 1, H, W) in metres."""
        roi_intrinsics = intrinsics[image_indices]
        size_priors = self.size_priors[classes]
        focal_lengths = roi_intrinsics[:, :2, :2].diagonal(dim1=1, dim2=2)
        roi_centres, roi_sizes = get_centres_and_sizes(bounds)
        angular_sizes = roi_sizes.clamp(min=1) / focal_lengths
        slopes = (roi_centres - 0.5 - roi_intrinsics[:, :2, 2]) / focal_lengths
        roi_features = self.layers[0](pooled)
        measurement = measure_regions(depth, image_indices, bounds, angular_sizes, slopes)

        outputs = self._compute_class_outputs(roi_features, measurement, classes)
        offsets, log_scales, rotations_6d, uncertainty, distance_outputs = outputs
        distances = _decode_virtual_depth(distance_outputs, focal_lengths)
        fallback_distances = None
        if self.use_measured_depth:
            # The centre is behind the visible surface by a fraction of the object's size.
            mean_angular_size = angular_sizes.prod(1, keepdim=True).sqrt()
            log_correction = (distance_outputs[:, 1:] * mean_angular_size).clamp(max=MAX_LOG_SCALE)
            corrected_distances = measurement.distance[:, None] * log_correction.exp()
            distances = torch.where(measurement.has_depth[:, None], corrected_distances, distances)
        if self.use_measured_depth and self.training:
            # Without this second pass, only RoIs without valid depth would train the virtual depth.
            empty_measurement = measure_regions(None, image_indices, bounds, angular_sizes, slopes)
            fallback_outputs = self._compute_class_outputs(roi_features, empty_measurement, classes)[-1]
            fallback_distances = _decode_virtual_depth(fallback_outputs, focal_lengths)
            fallback_distances = torch.where(measurement.has_depth[:, None], fallback_distances, torch.nan)
        rays = torch.cat([slopes + offsets * angular_sizes, torch.ones_like(distances)], dim=1)
        with disable_autocast(rays.device):
            # Allocentric to egocentric.
            rotations = compute_ray_rotations(rays.detach()) @ decode_rotation_6d(rotations_6d)
        sizes = size_priors * log_scales.clamp(max=MAX_LOG_SCALE).exp()
        uncertainty = uncertainty[:, 0].clamp(min=MIN_UNCERTAINTY)
        return Cubes(rays, distances, sizes, rotations, uncertainty, fallback_distances)

    def _compute_class_outputs(
        self, roi_features: Tensor, measurement: Measurement, classes: Tensor
    ) -> Sequence[Tensor]:
        """Each RoI's outputs for its class, split by `output_sizes`."""
        hidden = roi_features + self.from_sensor(measurement.features) if self.use_measured_depth else roi_features
        outputs = self.output(self.layers[1:](hidden)).float().unflatten(1, (len(self.size_priors), -1))
        class_outputs = outputs[torch.arange(classes.shape[0], device=classes.device), classes]
        return class_outputs.split(self.output_sizes, dim=1)


def _decode_virtual_depth(distance_outputs: Tensor, focal_lengths: Tensor) -> Tensor:
    """(R, 1) in metres, from the depth that a camera with VIRTUAL_FOCAL_LENGTH would measure."""
    return distance_outputs[:, :1] * focal_lengths[:, 1:] / VIRTUAL_FOCAL_LENGTH


def compute_cube_losses(cubes: Cubes, targets: Boxes) -> dict[str, Tensor]:
    """Corner errors in metres. A disentangled loss takes one variable from `cubes` and the others from `targets`."""
    target_z = targets.centres[:, 2:]
    centres = cubes.rays * cubes.distances
    with disable_autocast(centres.device):
        target_corners = targets.corners()
        errors = {}
        errors["centre_loss"] = (cubes.rays * target_z - targets.centres).abs().mean(1)
        errors["distance_loss"] = (targets.centres / target_z * cubes.distances - targets.centres).abs().mean(1)
        size_corners = compute_corners(targets.centres, cubes.sizes, targets.rotations)
        errors["size_loss"] = (size_corners - target_corners).abs().mean((1, 2))
        rotation_corners = compute_corners(targets.centres, targets.sizes, cubes.rotations)
        errors["rotation_loss"] = _compute_chamfer_distance(rotation_corners, target_corners)
        joint_corners = compute_corners(centres, cubes.sizes, cubes.rotations)
        errors["joint_loss"] = _compute_chamfer_distance(joint_corners, target_corners)
    weight = math.sqrt(2) * (-cubes.uncertainty).exp()
    losses = {name: _compute_finite_mean(error, weight) for name, error in errors.items()}
    if cubes.fallback_distances is not None:
        fallback_errors = (cubes.fallback_distances - target_z)[:, 0].abs()
        losses["fallback_loss"] = _compute_finite_mean(fallback_errors, weight.detach())
    return losses | {"uncertainty": _compute_finite_mean(cubes.uncertainty, 1.0)}


def _compute_chamfer_distance(first: Tensor, second: Tensor) -> Tensor:
    """(R,) symmetric L1 chamfer distance between two (R, 8, 3) sets of corners."""
    distances = (first[:, :, None] - second[:, None]).abs().sum(3)
    return distances.amin(1).mean(1) + distances.amin(2).mean(1)


def _compute_finite_mean(values: Tensor, weight: Tensor | float) -> Tensor:
    is_finite = values.isfinite()
    return (torch.where(is_finite, values, 0) * weight).sum() / is_finite.sum().clamp(min=1)
