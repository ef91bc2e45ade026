"""Cube R-CNN's feature pyramid and heads."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rgbd_ssl.detection.config import DetectorConfig
from rgbd_ssl.detection.cube.box_head import BoxHead, sample_rois, select_detections
from rgbd_ssl.detection.cube.cube_head import CubeHead, compute_cube_losses
from rgbd_ssl.detection.cube.pooling import POOL_SIZE, pool_rois
from rgbd_ssl.detection.cube.proposals import ProposalNetwork
from rgbd_ssl.detection.cube.regions import Targets
from rgbd_ssl.detection.detections import Detections
from rgbd_ssl.encoders import Encoder
from rgbd_ssl.geometry.boxes import Boxes
from rgbd_ssl.modules.pyramid import FeaturePyramid


class CubeNetwork(nn.Module):
    def __init__(self, encoder: Encoder, config: DetectorConfig) -> None:
        super().__init__()
        self.config = config
        class_count = len(config.class_names)
        self.pyramid = FeaturePyramid(encoder, config.width, config.layers or (), config.top_down)
        self.layers = self.pyramid.layers
        self.smoothing = nn.ModuleList(nn.Conv2d(config.width, config.width, 3, padding=1) for _ in range(4))
        self.strides = [*self.pyramid.strides, 2 * self.pyramid.strides[-1]]
        self.proposer = ProposalNetwork(config, self.strides)
        roi_feature_count = config.width * POOL_SIZE**2
        self.box_head = BoxHead(roi_feature_count, config.hidden, class_count)
        self.cube_head = CubeHead(roi_feature_count, config.hidden, class_count, config.distance == "measured")

    def combine_levels(self, intermediates: list[Tensor]) -> list[Tensor]:
        """The encoder's maps at `layers` to five (B, width, h, w) feature maps at `strides`."""
        levels = self.pyramid(intermediates)
        feature_maps = [convolution(level) for convolution, level in zip(self.smoothing, levels, strict=True)]
        return [*feature_maps, feature_maps[-1][..., ::2, ::2]]

    def detect_objects(
        self, feature_maps: list[Tensor], depth: Tensor | None, intrinsics: Tensor, size: tuple[int, int]
    ) -> list[Detections]:
        """Run the RPN and both heads. `intrinsics` (B, 3, 3) and the bounds refer to the resized image of `size`."""
        batch_size = len(intrinsics)
        anchor_boxes = self.proposer.generate_anchors(feature_maps)
        proposals = self.proposer.propose_regions(feature_maps, anchor_boxes, [size] * batch_size)
        logits, deltas = self.box_head(pool_rois(feature_maps, self.strides, *_concatenate_rois(proposals)))
        counts = [image_proposals.shape[0] for image_proposals in proposals]
        selections = [
            select_detections(*image_outputs, size)
            for image_outputs in zip(logits.split(counts), deltas.split(counts), proposals, strict=True)
        ]
        bounds_per_image, probabilities_per_image, classes_per_image = zip(*selections, strict=True)
        image_indices, bounds = _concatenate_rois(bounds_per_image)
        classes = torch.cat(classes_per_image)

        pooled = pool_rois(feature_maps, self.strides, image_indices, bounds)
        cubes = self.cube_head(pooled, image_indices, bounds, classes, intrinsics, depth)
        boxes = Boxes(cubes.rays * cubes.distances, cubes.sizes, cubes.rotations, classes)
        scores = (torch.cat(probabilities_per_image) * (-cubes.uncertainty).exp()).sqrt()
        order = scores.argsort(descending=True)
        indices_per_image = (order[image_indices[order] == image_index] for image_index in range(batch_size))
        return [Detections(boxes[indices], scores[indices], bounds[indices]) for indices in indices_per_image]

    def compute_losses(
        self,
        feature_maps: list[Tensor],
        depth: Tensor | None,
        intrinsics: Tensor,
        sizes: Sequence[tuple[int, int]],
        targets: Sequence[Targets],
    ) -> dict[str, Tensor]:
        """Scalar losses whose sum is the total. `sizes` is each image's (height, width) before padding."""
        anchor_boxes = self.proposer.generate_anchors(feature_maps)
        proposals = self.proposer.propose_regions(feature_maps, anchor_boxes, sizes)
        samples = []
        matched_targets = []
        for image_proposals, image_targets in zip(proposals, targets, strict=True):
            rois = sample_rois(image_proposals, image_targets, self.config.rois)
            samples.append(rois)
            # Every field but `ignored` has a row per object.
            matched_targets.append([tensor[rois.target_indices] for tensor in image_targets[:-1]])
        foreground_images, foreground = _concatenate_rois([rois.foreground for rois in samples])
        background_images, background = _concatenate_rois([rois.background for rois in samples])
        target_bounds, *box_fields = map(torch.cat, zip(*matched_targets, strict=True))
        target_boxes = Boxes(*box_fields)
        classes = target_boxes.classes

        # Both heads use the same pooled foreground features, so RoIAlign runs once.
        image_indices = torch.cat([foreground_images, background_images])
        pooled = pool_rois(feature_maps, self.strides, image_indices, torch.cat([foreground, background]))
        cubes = self.cube_head(pooled[: len(classes)], foreground_images, foreground, classes, intrinsics, depth)
        return (
            self.proposer.compute_losses(feature_maps, anchor_boxes, targets)
            | self.box_head.compute_losses(pooled, foreground, target_bounds, classes)
            | compute_cube_losses(cubes, target_boxes)
        )


def _concatenate_rois(rois_per_image: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Each RoI's index in the batch (R,), and all the RoIs (R, 4)."""
    image_indices = [torch.full(rois.shape[:1], index, device=rois.device) for index, rois in enumerate(rois_per_image)]
    return torch.cat(image_indices), torch.cat(list(rois_per_image))
