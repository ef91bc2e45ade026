"""Visualisations of the frames on which a model loses the most accuracy."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from rgbd_ssl.geometry.resize import resize_nearest
from rgbd_ssl.segmentation.robustness.candidates import Candidate
from rgbd_ssl.segmentation.robustness.samples import CLEAN, Condition
from rgbd_ssl.segmentation.robustness.sweep import Result, Sweep
from rgbd_ssl.visualisation.images import get_class_colours, render_depth

EXAMPLE_COUNT = 3
EXAMPLE_SHORT_SIDE = 144


class Example(NamedTuple):
    caption: str
    image: Image.Image
    """Left to right: colour, depth, labels, the prediction on the clean frame and that on the corrupted frame."""


class _AccuracyDrop(NamedTuple):
    percentage_points: float
    frame_index: int
    condition: Condition


def find_worst_examples(
    sweep: Sweep, candidate: Candidate, results: dict[str, Result], conditions: Sequence[Condition]
) -> Iterator[Example]:
    """The frames with the largest drops in pixel accuracy, at most one per sweep. `conditions[0]` is the clean one."""
    class_colours = get_class_colours(torch.arange(len(sweep.classes.names)))
    palette = torch.cat([class_colours, torch.zeros(1, 3).byte()])
    for _, frame_index, condition in _find_largest_drops(results, conditions)[:EXAMPLE_COUNT]:
        clean_batch = [sample for sample in sweep.samples if sample.frame_index == frame_index]
        ((_, clean_prediction),) = sweep.predict_batch(candidate, conditions[0], clean_batch)
        ((sample, prediction),) = sweep.predict_batch(candidate, condition, list(condition.apply(clean_batch)))
        frame = sample.frame.downscale_frame(EXAMPLE_SHORT_SIDE)
        panels = [frame.rgb.permute(1, 2, 0), render_depth(frame.depth).permute(1, 2, 0)]
        for class_map in (sample.targets[0].labels, clean_prediction, prediction):
            panels.append(palette[resize_nearest(class_map, frame.size).long()])
        clean_accuracy = results[CLEAN]["frames"][str(frame_index)]
        accuracy = results[condition.name]["frames"][str(frame_index)]
        caption = f"{frame.id}, {condition.name}. Pixel accuracy falls from {clean_accuracy:.0f}% to {accuracy:.0f}%."
        yield Example(caption, Image.fromarray(np.concatenate(panels, axis=1)))


def _find_largest_drops(results: dict[str, Result], conditions: Sequence[Condition]) -> list[_AccuracyDrop]:
    """The largest positive drop of each sweep, in descending order."""
    clean_accuracies = results[CLEAN]["frames"]
    largest_drops: dict[str, _AccuracyDrop] = {}
    for condition in conditions:
        if condition.name not in results or condition.neutral_level == "":
            continue
        for frame_key, accuracy in results[condition.name]["frames"].items():
            drop = clean_accuracies.get(frame_key, 0) - accuracy
            largest = largest_drops.get(condition.sweep)
            if drop > (largest.percentage_points if largest else 0):
                largest_drops[condition.sweep] = _AccuracyDrop(drop, int(frame_key), condition)
    return sorted(largest_drops.values(), key=lambda drop: -drop.percentage_points)
