"""Background replacement (Benschop, 2024, Algorithm 1): per class, clutter replaces every pixel behind it."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from scipy import ndimage

from rgbd_ssl.augment.background import replace_behind
from rgbd_ssl.data.classes import IGNORED
from rgbd_ssl.geometry.resize import resize_nearest
from rgbd_ssl.scenes.sets import ObjectDataset
from rgbd_ssl.segmentation.robustness.samples import Condition, Sample, Target

CLUTTER_SWEEP = "behind each class"
CONTROL_LEVEL = "unchanged"
CLUTTER_SEED = 2**31
MIN_COMPONENT_PIXELS = 500
KERNEL_SIZE = 9
"""One pass of a 9×9 structuring element equals two iterations of a 5×5 one."""


def find_solid_components(mask: np.ndarray) -> np.ndarray:
    """The morphological opening and closing of an (H, W) `mask`, without its small 8-connected components."""
    erode = ndimage.minimum_filter
    dilate = ndimage.maximum_filter
    for operation in (erode, dilate, dilate, erode):
        mask = operation(mask, KERNEL_SIZE, mode="nearest")
    components = ndimage.label(mask, np.ones((3, 3)))[0]
    return (np.bincount(components.ravel()) >= MIN_COMPONENT_PIXELS)[components] & mask


def find_class_distances(sample: Sample) -> dict[int, float]:
    """The maximum depth in metres of each class's solid components, by class index."""
    labels = sample.targets[0].labels.numpy()
    depth = resize_nearest(sample.frame.depth[0], labels.shape).numpy()
    distances = {}
    for class_index, bounds in enumerate(ndimage.find_objects(labels + 1)):
        if bounds is None:
            continue
        window = tuple(slice(max(0, extent.start - KERNEL_SIZE), extent.stop + KERNEL_SIZE) for extent in bounds)
        mask = labels[window] == class_index
        if np.count_nonzero(mask) < MIN_COMPONENT_PIXELS / 2:
            continue
        if distance := depth[window][find_solid_components(mask)].max(initial=0):
            distances[class_index] = float(distance)
    return distances


def create_clutter_conditions(class_count: int) -> list[Condition]:
    """The control and the clutter condition. Both score each class one-vs-rest, on the frames that contain it."""
    cached_distances: dict[int, dict[int, float]] = {}

    def iter_targets(sample: Sample) -> Iterator[tuple[float, Target]]:
        if sample.frame_index not in cached_distances:
            cached_distances[sample.frame_index] = find_class_distances(sample)
        labels = sample.targets[0].labels.numpy()
        depth = resize_nearest(sample.frame.depth[0], labels.shape).numpy()
        for class_index, distance in cached_distances[sample.frame_index].items():
            is_negative = (depth > distance) | ((labels != class_index) & (labels != IGNORED))
            binary_labels = torch.from_numpy(np.where(is_negative, np.int16(class_count), labels))
            yield distance, Target(binary_labels, class_index)

    def apply_control(samples: Sequence[Sample]) -> Iterator[Sample]:
        return (sample._replace(targets=[target for _, target in iter_targets(sample)]) for sample in samples)

    def apply_clutter(samples: Sequence[Sample]) -> Iterator[Sample]:
        for sample in samples:
            clutter = ObjectDataset("coloured", 1, sample.size, CLUTTER_SEED).read_frame(sample.frame_index)
            for distance, target in iter_targets(sample):
                frame = replace_behind(sample.frame, clutter, distance, float(sample.frame.depth.max()))
                yield Sample(sample.frame_index, frame, [target])

    return [
        Condition(CLUTTER_SWEEP, level, "both", is_augmented=True, apply=apply, neutral_level="")
        for level, apply in ((CONTROL_LEVEL, apply_control), ("clutter", apply_clutter))
    ]
