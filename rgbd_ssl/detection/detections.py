"""What a detection head returns."""

from typing import NamedTuple

from torch import Tensor

from rgbd_ssl.geometry.boxes import Boxes


class Detections(NamedTuple):
    """One image's detections, by descending score."""

    boxes: Boxes
    """In metres, in the camera frame. Classes index `config.class_names`."""
    scores: Tensor
    """(N,), in [0, 1]."""
    bounds: Tensor
    """(N, 4): left, top, right and bottom in the input image's pixels."""
