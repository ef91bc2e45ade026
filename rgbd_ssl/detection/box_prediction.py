"""A detector's prediction for one frame, as an overlay and as a point cloud."""

from dataclasses import dataclass

import numpy as np
from PIL import Image
from torch import Tensor

from rgbd_ssl.detection.detections import Detections
from rgbd_ssl.evaluation.frame_prediction import FramePrediction
from rgbd_ssl.geometry.boxes import Boxes
from rgbd_ssl.visualisation.boxes import draw_boxes
from rgbd_ssl.visualisation.images import get_class_colours
from rgbd_ssl.visualisation.point_clouds import NO_LABEL, PointCloud, backproject_frame


@dataclass
class BoxPrediction(FramePrediction):
    detections: Detections
    """Every detection on the CPU, by descending score."""
    names_by_index: list[str]
    min_score: float

    @property
    def class_names(self) -> dict[int, str]:
        return dict(enumerate(self.names_by_index))

    @property
    def boxes(self) -> Boxes:
        """The boxes with at least `min_score`, in metres in the camera frame."""
        return self.detections.boxes[self.detections.scores >= self.min_score]

    @property
    def scores(self) -> Tensor:
        """(N,), one for each of `boxes`."""
        return self.detections.scores[self.detections.scores >= self.min_score]

    @property
    def captions(self) -> list[str]:
        pairs = zip(self.boxes.classes.tolist(), self.scores.tolist(), strict=True)
        return [f"{self.names_by_index[index]} {score:.2f}" for index, score in pairs]

    def draw_overlay(self, max_short_side: int | None = None) -> Image.Image:
        frame = self.create_background_frame(max_short_side)
        return draw_boxes(frame.rgb, frame.resolve_intrinsics(), self.boxes, self.captions)

    def create_point_cloud(self, max_point_count: int | None = None) -> PointCloud:
        """A point takes the class of the box with the highest score that contains it."""
        cloud = backproject_frame(self.frame, self.class_names, max_point_count)
        boxes = self.boxes
        coordinates = np.ascontiguousarray(cloud.points.T)  # (3, N)
        instances = np.full(len(cloud), NO_LABEL, np.int32)
        for index in reversed(range(len(boxes))):
            offsets = boxes.rotations[index].numpy().T @ (coordinates - boxes.centres[index].numpy()[:, None])
            instances[(np.abs(offsets) <= boxes.sizes[index].numpy()[:, None] / 2).all(0)] = index
        is_inside = instances != NO_LABEL
        cloud.labels[is_inside] = boxes.classes.numpy()[instances[is_inside]]
        cloud.colours[is_inside] = get_class_colours(boxes.classes).numpy()[instances[is_inside]]
        cloud.instances = instances
        return cloud
