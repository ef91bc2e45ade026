"""AP2D and AP3D by Omni3D's protocol."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from rgbd_ssl.data.annotations import EVALUATION_IGNORE_RULES, NO_CATEGORY, Annotations, concatenate_ranges
from rgbd_ssl.data.decoders.omni3d import read_omni3d
from rgbd_ssl.detection.matching import IGNORED, Pairs, compute_average_precision, match_detections
from rgbd_ssl.detection.predictions import Entry, read_predictions
from rgbd_ssl.errors import InputError
from rgbd_ssl.files import PathLike
from rgbd_ssl.geometry.corners import fit_cuboids
from rgbd_ssl.geometry.iou import compute_paired_iou

MAX_DETECTIONS = 100
"""Per image and category."""
PROXIMITY_IOU = 0.3
SPARSELY_ANNOTATED_DATASETS = ("SUNRGBD", "Objectron")

Scores = dict[str, Any]


class Protocol(NamedTuple):
    thresholds: np.ndarray
    reported_percentages: tuple[int, ...]
    """The IoU thresholds whose AP is also reported separately."""
    ranges: dict[str, tuple[float, float]]
    """By metric suffix: limits on the area in pixels (AP2D) or the depth in metres (AP3D)."""

    def is_outside(self, values: np.ndarray) -> np.ndarray:
        """(N, ranges), for N areas or depths."""
        low, high = np.array(list(self.ranges.values())).T
        return (values[:, None] < low) | (values[:, None] > high)


PROTOCOLS = {
    "AP2D": Protocol(
        np.linspace(0.5, 0.95, 10),
        (50, 75, 95),
        {"": (0, 1e10), "_small": (0, 32**2), "_medium": (32**2, 96**2), "_large": (96**2, 1e10)},
    ),
    "AP3D": Protocol(
        np.linspace(0.05, 0.5, 10),
        (15, 25, 50),
        {"": (0, 1e5), "_near": (0, 10), "_medium": (10, 35), "_far": (35, 1e5)},
    ),
}


def evaluate(
    truth: PathLike | Sequence[PathLike] | Annotations,
    predictions: PathLike | Iterable[Entry],
    proximity: bool | None = None,
) -> Scores:
    """Scores in percent, None where undefined, with breakdowns under "per_category" and "per_dataset".

    `truth` is one Omni3D file or several, whose matches are pooled. `predictions` is a file or its parsed list.
    `proximity` ignores detections far from every annotated box; by default only for SUN RGB-D and Objectron.
    """
    if not isinstance(truth, Annotations):
        paths = [Path(truth)] if isinstance(truth, str | os.PathLike) else [Path(path) for path in truth]
        truth = read_omni3d(paths)[0]
    detections = read_predictions(Path(predictions) if isinstance(predictions, str | os.PathLike) else predictions)
    return _Evaluator(truth.select_images(truth.images["id"].argsort()), detections, proximity).compute_scores()


class _Evaluator:
    """Matches detections to `truth`, whose images must be sorted by id: that order breaks ties between scores.

    A group is one (image, category) pair. Matching happens within a group.
    """

    def __init__(self, truth: Annotations, detections: np.ndarray, proximity: bool | None) -> None:
        self.truth = truth
        self.category_ids = np.array(list(truth.categories), np.int64)
        groups, ranks = self._select_detections(detections)
        truth_groups, truth_ignored = self._select_objects()

        starts = truth_groups.searchsorted(groups)
        counts = truth_groups.searchsorted(groups, side="right") - starts
        detection_indices = np.arange(len(groups)).repeat(counts)
        truth_indices = concatenate_ranges(starts, counts)
        ious = self._compute_ious(detection_indices, truth_indices)

        uses_proximity = [
            dataset.name.startswith(SPARSELY_ANNOTATED_DATASETS) if proximity is None else proximity
            for dataset in truth.datasets
        ]
        pair_datasets = self.detection_datasets[detection_indices]
        is_eligible = (ious["AP2D"] > PROXIMITY_IOU) | ~np.array(uses_proximity)[pair_datasets]
        is_distant = (counts > 0) & (np.bincount(detection_indices[is_eligible], minlength=len(groups)) == 0)
        truth_sizes = self.objects["bounds"][:, 2:] - self.objects["bounds"][:, :2]
        range_values = {
            "AP2D": (truth_sizes.prod(1), self.detections["box"][:, 2:].prod(1)),
            "AP3D": (self.objects["centre"][:, 2], self.detections["depth"]),
        }
        self.outcomes: dict[str, np.ndarray] = {}
        self.is_counted: dict[str, np.ndarray] = {}
        for name, protocol in PROTOCOLS.items():
            truth_outside, detection_outside = map(protocol.is_outside, range_values[name])
            self.is_counted[name] = ~(truth_ignored[:, None] | truth_outside)
            pairs = Pairs(detection_indices[is_eligible], truth_indices[is_eligible], ious[name][is_eligible])
            outcomes = match_detections(pairs, ranks, protocol.thresholds, ~self.is_counted[name], detection_outside)
            outcomes[is_distant] = IGNORED
            self.outcomes[name] = outcomes

    def _compute_groups(self, image_indices: np.ndarray, category_ids: np.ndarray) -> np.ndarray:
        return image_indices * len(self.category_ids) + self.category_ids.searchsorted(category_ids)

    def _select_detections(self, detections: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Store the top detections of each group by descending score. Returns their groups and ranks."""
        images = self.truth.images
        unknown_ids = detections["image_id"][~np.isin(detections["image_id"], images["id"])]
        if len(unknown_ids):
            raise InputError(
                f"The predictions contain image_id {unknown_ids[0]}, which the ground truth lacks. "
                "Pass all the ground-truth files."
            )
        image_indices = images["id"].searchsorted(detections["image_id"])
        is_evaluated = np.zeros(len(detections), bool)
        for dataset_index, dataset in enumerate(self.truth.datasets):
            in_dataset = images["dataset"][image_indices] == dataset_index
            is_evaluated |= in_dataset & np.isin(detections["category"], list(dataset.categories))
        groups = self._compute_groups(image_indices, detections["category"])
        order = np.flatnonzero(is_evaluated)[np.lexsort((-detections["score"][is_evaluated], groups[is_evaluated]))]
        ranks = np.arange(len(order)) - groups[order].searchsorted(groups[order])
        is_kept = ranks < MAX_DETECTIONS
        order = order[is_kept]
        self.detections = detections[order]
        self.detection_datasets = images["dataset"][image_indices[order]]
        return groups[order], ranks[is_kept]

    def _select_objects(self) -> tuple[np.ndarray, np.ndarray]:
        """Store the ground-truth objects that have a category, by group. Returns their groups and ignore mask."""
        objects = self.truth.objects
        groups = self._compute_groups(objects["image"], objects["category"])
        order = groups.argsort(kind="stable")
        order = order[objects["category"][order] != NO_CATEGORY]
        self.objects = objects[order]
        return groups[order], self.truth.find_ignored(EVALUATION_IGNORE_RULES)[order]

    def _compute_ious(self, detection_indices: np.ndarray, truth_indices: np.ndarray) -> dict[str, np.ndarray]:
        xywh = self.detections["box"][detection_indices]
        bounds = self.objects["bounds"][truth_indices]
        overlap = np.minimum(xywh[:, :2] + xywh[:, 2:], bounds[:, 2:]) - np.maximum(xywh[:, :2], bounds[:, :2])
        intersection = overlap.clip(0).prod(1)
        union = xywh[:, 2:].prod(1) + (bounds[:, 2:] - bounds[:, :2]).prod(1) - intersection
        unique_indices, rows = np.unique(detection_indices, return_inverse=True)
        detected = fit_cuboids(torch.from_numpy(self.detections["corners"][unique_indices].copy()))
        annotated = fit_cuboids(torch.from_numpy(self.objects["corners"].copy()))
        ious_3d = compute_paired_iou(detected, annotated, torch.from_numpy(rows), torch.from_numpy(truth_indices))
        return {"AP2D": intersection / union.clip(1e-12), "AP3D": ious_3d.numpy()}

    def compute_scores(self) -> Scores:
        names = [dataset.name for dataset in self.truth.datasets]
        per_dataset = {name: self._score_datasets(np.array(names) == name) for name in dict.fromkeys(names)}
        pooled = per_dataset[names[0]] if len(per_dataset) == 1 else self._score_datasets(np.ones(len(names), bool))
        return pooled | {"per_dataset": per_dataset}

    def _score_datasets(self, dataset_mask: np.ndarray) -> Scores:
        order = (-self.detections["score"]).argsort(kind="stable")
        order = order[dataset_mask[self.detection_datasets[order]]]
        detection_categories = self.detections["category"][order]
        image_mask = dataset_mask[self.truth.images["dataset"]]
        truth_categories = np.where(image_mask[self.objects["image"]], self.objects["category"], NO_CATEGORY)
        scores: Scores = {}
        per_category: dict[str, Scores] = {}
        for name, protocol in PROTOCOLS.items():
            table = np.full((len(self.truth.categories), len(protocol.ranges), len(protocol.thresholds)), np.nan)
            for row, (category_id, category_name) in enumerate(self.truth.categories.items()):
                truth_counts = self.is_counted[name][truth_categories == category_id].sum(0)
                if truth_counts.any():
                    outcomes = self.outcomes[name][order[detection_categories == category_id]]
                    table[row] = compute_average_precision(outcomes, truth_counts)
                    per_category.setdefault(category_name, {})[name] = _compute_nanmean(table[row, 0])
            for range_index, suffix in enumerate(protocol.ranges):
                scores[name + suffix] = _compute_nanmean(table[:, range_index])
            for percentage in protocol.reported_percentages:
                threshold_mask = np.isclose(protocol.thresholds, percentage / 100)
                scores[f"{name}@{percentage}"] = _compute_nanmean(table[:, 0, threshold_mask])
        return scores | {"per_category": per_category}


def _compute_nanmean(values: np.ndarray) -> float | None:
    return None if np.isnan(values).all() else float(np.nanmean(values))
