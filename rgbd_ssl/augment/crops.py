"""Random resized crops, applied consistently to colour, depth and intrinsics."""

import math
from typing import NamedTuple

import numpy as np

from rgbd_ssl.data.frame import Frame
from rgbd_ssl.geometry.resize import get_nearest_indices, resize_colour

MAX_ATTEMPTS = 10


class Crop(NamedTuple):
    top: int
    left: int
    height: int
    width: int
    flip: bool

    def get_window(self, frame_size: tuple[int, int]) -> tuple[float, float, float, float]:
        """(top, bottom, left, right) of the view as fractions of the frame; left > right if it is flipped."""
        frame_height, frame_width = frame_size
        top = self.top / frame_height
        bottom = (self.top + self.height) / frame_height
        left = self.left / frame_width
        right = (self.left + self.width) / frame_width
        return (top, bottom, right, left) if self.flip else (top, bottom, left, right)


def sample_crop(
    generator: np.random.Generator,
    frame_size: tuple[int, int],
    area_range: tuple[float, float],
    max_aspect: float,
    flip_probability: float,
) -> Crop:
    """The distribution of torchvision's RandomResizedCrop, then a random horizontal flip."""
    frame_height, frame_width = frame_size
    for _ in range(MAX_ATTEMPTS):
        area = frame_height * frame_width * generator.uniform(*area_range)
        aspect = max_aspect ** generator.uniform(-1, 1)
        height = round(math.sqrt(area / aspect))
        width = round(math.sqrt(area * aspect))
        if 0 < height <= frame_height and 0 < width <= frame_width:
            break
    else:
        height = min(frame_height, round(frame_width * max_aspect))
        width = min(frame_width, round(frame_height * max_aspect))
    top = int(generator.integers(frame_height - height + 1))
    left = int(generator.integers(frame_width - width + 1))
    return Crop(top, left, height, width, generator.random() < flip_probability)


def apply_crop(frame: Frame, crop: Crop, rgb: np.ndarray, depth: np.ndarray) -> None:
    """Write the view into `rgb` (3, S, S) and `depth` (1, S, S)."""
    size = rgb.shape[-1]
    column_step = -1 if crop.flip else 1
    rows = slice(crop.top, crop.top + crop.height)
    columns = slice(crop.left, crop.left + crop.width)
    rgb[:] = resize_colour(frame.rgb[:, rows, columns], (size, size), "bicubic").numpy()[..., ::column_step]
    depth_rows = frame.depth.numpy()[0, rows, columns][get_nearest_indices(crop.height, size)]
    depth_rows.take(get_nearest_indices(crop.width, size)[::column_step], axis=1, out=depth[0], mode="clip")
