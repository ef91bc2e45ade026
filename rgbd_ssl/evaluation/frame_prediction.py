"""The interface of a segmenter's or a detector's prediction for one frame."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from PIL import Image

from rgbd_ssl.data.frame import Frame
from rgbd_ssl.visualisation.images import render_depth
from rgbd_ssl.visualisation.point_clouds import PointCloud


@dataclass
class FramePrediction(ABC):
    frame: Frame
    inputs: str
    """The modalities that the model received: colour, depth or both."""

    @property
    @abstractmethod
    def class_names(self) -> dict[int, str]:
        """Each label's name."""

    @abstractmethod
    def draw_overlay(self, max_short_side: int | None = None) -> Image.Image:
        """The prediction over the colour image, or over the depth if that was the only input."""

    @abstractmethod
    def create_point_cloud(self, max_point_count: int | None = None) -> PointCloud:
        """One labelled point for each pixel with measured depth, on a grid of at most `max_point_count` pixels."""

    def create_background_frame(self, max_short_side: int | None) -> Frame:
        """The downscaled frame, whose `rgb` is the image to draw on."""
        frame = replace(self.frame, labels=None)
        if max_short_side:
            frame = frame.downscale_frame(max_short_side)
        return replace(frame, rgb=render_depth(frame.depth)) if self.inputs == "depth" else frame
