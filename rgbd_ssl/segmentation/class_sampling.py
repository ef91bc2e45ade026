"""Class-uniform sampling of training crops, so that a short run also sees the rare classes."""

import numpy as np

from rgbd_ssl.data import Frame, FrameDataset
from rgbd_ssl.data.classes import IGNORED, Classes
from rgbd_ssl.data.parallel import read_in_parallel
from rgbd_ssl.errors import UnreadableFileError

MAX_FRAME_COUNT = 2000
MIN_PIXEL_FRACTION = 0.003
"""A frame is sampled for the classes that cover at least this fraction of it. Smaller regions are often label noise."""
FULL_WEIGHT_FRAME_COUNT = 8
"""A class in fewer frames is sampled proportionally less often, because those frames would be memorised."""


class ClassSampler:
    """Samples a class, then a frame that contains it, then one of its pixels."""

    def __init__(self, frames: FrameDataset, classes: Classes) -> None:
        self.frames = frames.subsample_frames(MAX_FRAME_COUNT)
        self.classes = classes
        self.presence = np.zeros((len(self.frames), len(classes.names)), bool)
        for index, frame in enumerate(read_in_parallel(self.frames.read_frame, len(self.frames))):
            if not isinstance(frame, UnreadableFileError):
                labels = classes.encode_labels(frame)
                pixel_counts = (labels.flatten() - IGNORED).bincount(minlength=len(classes.names) + 1)[1:]
                self.presence[index] = pixel_counts.numpy() >= MIN_PIXEL_FRACTION * labels.numel()
        self.class_weights = self.presence.sum(0).clip(max=FULL_WEIGHT_FRAME_COUNT)

    def sample_pixel(self, generator: np.random.Generator) -> tuple[Frame, tuple[int, int]] | None:
        """A frame and a (row, column) in it; None if no class is large enough in any frame."""
        if not self.class_weights.any():
            return None
        class_index = generator.choice(len(self.class_weights), p=self.class_weights / self.class_weights.sum())
        frame = self.frames.read_frame(int(generator.choice(np.flatnonzero(self.presence[:, class_index]))))
        pixel_index = generator.choice(np.flatnonzero(self.classes.encode_labels(frame).numpy() == class_index))
        return frame, divmod(int(pixel_index), frame.size[1])
