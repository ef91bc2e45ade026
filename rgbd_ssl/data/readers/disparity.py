"""Validation of files that are named disparity: some tools store millimetres under that name."""

import numpy as np

from rgbd_ssl.data.decoders.depth import read_samples
from rgbd_ssl.data.decoders.units import DEPTH_UNIT_REMEDY, is_measured
from rgbd_ssl.data.readers.file_dataset import FileDataset
from rgbd_ssl.data.readers.names import is_disparity_name
from rgbd_ssl.errors import require

STEP_FRACTIONS = (1 / 16, 1 / 8)
"""The distance between the pixels of a triple, as fractions of the image's size."""
MIN_MEAN_GAP = 0.004
"""The relative difference between the two means below which a triple is no evidence."""
MIN_VOTE_RATIO = 1.5


def check_disparity_files(frames: FileDataset) -> None:
    """Raise if the depth files are named disparity and may hold it. Call it only if their unit is assumed."""
    indices = [index for index in range(len(frames)) if is_disparity_name(frames.get_pair(index).depth)]
    if not indices:
        return
    samples = list(read_samples(frames.read_stored_depth, indices).values())
    path = frames.root / frames.get_pair(indices[0]).depth
    require(
        samples[0].dtype.kind != "f" and not is_disparity(samples),
        f"{path} seems to hold disparity, not millimetres. Convert it to depth with focal length × baseline / "
        f"disparity. If it does hold distances: {DEPTH_UNIT_REMEDY}.",
    )


def is_disparity(samples: list[np.ndarray]) -> bool:
    """Whether the values fall towards the top of the images, and are linear in the pixel coordinates on planes.

    On a plane, a pixel's disparity is the arithmetic mean of two opposite neighbours', and its depth the harmonic mean.
    """
    votes = np.zeros(2)
    downward_trend = 0.0
    for stored in samples:
        values = np.where(is_measured(stored), stored, np.nan)
        half = len(values) // 2
        downward_trend += np.nansum(np.sign(values[half : 2 * half] - values[:half]))
        for image in (values, values.T):
            for step in (max(1, round(fraction * len(image))) for fraction in STEP_FRACTIONS):
                first = image[: -2 * step]
                last = image[2 * step :]
                means = np.stack([(first + last) / 2, 2 * first * last / (first + last)])
                gap = means[0] - means[1]
                is_close = (np.abs(image[step:-step] - means) < gap / 4) & (gap > MIN_MEAN_GAP * means[0])
                votes += is_close.sum((1, 2))
    return bool(downward_trend > 0 and votes[0] > MIN_VOTE_RATIO * votes[1])
