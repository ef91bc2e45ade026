"""IoU and accuracy from a confusion matrix accumulated over a dataset."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rgbd_ssl.devices.collectives import WorkShard

SUMMARY_METRICS = ("mIoU", "mean accuracy", "pixel accuracy")


class ConfusionMatrix:
    """Rows are true classes. A class absent from both truth and prediction does not count in the mean."""

    def __init__(self, class_count: int, ignore_label: int) -> None:
        self.ignore_label = ignore_label
        self.counts = torch.zeros(class_count, class_count, dtype=torch.int64)

    def add_predictions(self, predicted: Tensor, labels: Tensor) -> None:
        """Accumulate class indices of equal shape. The matrix grows to include the largest index."""
        # Rows are shifted by 1, so that row 0 collects the ignored pixels.
        rows = labels.flatten().int().add(1)
        if self.ignore_label != -1:
            rows *= rows != self.ignore_label + 1
        class_count = max(len(self.counts), int(rows.max()), int(predicted.max()) + 1)
        bin_indices = rows.mul_(class_count).add_(predicted.flatten().int())
        histogram = bin_indices.bincount(minlength=(class_count + 1) * class_count)
        counts = histogram[class_count:].view(class_count, class_count).cpu()
        counts[: len(self.counts), : len(self.counts)] += self.counts
        self.counts = counts

    def sum_over_processes(self, work_shard: WorkShard) -> None:
        parts = work_shard.gather_parts(self.counts)
        size = max(map(len, parts))
        self.counts = torch.stack([F.pad(part, (0, size - len(part)) * 2) for part in parts]).sum(0)

    def compute_iou(self) -> Tensor:
        """Per class, in percent; NaN for absent classes."""
        true_positives = self.counts.diag().double()
        return 100 * true_positives / (self.counts.sum(0) + self.counts.sum(1) - true_positives)

    def compute_mean_iou(self) -> float:
        return float(self.compute_iou().nanmean())

    def compute_chance_iou(self) -> float:
        """The expected mIoU in percent of guessing each pixel's class with its true frequency p: p / (2 − p)."""
        frequencies = self.counts.sum(1).double() / self.counts.sum()
        return float(100 * (frequencies / (2 - frequencies))[frequencies > 0].mean())

    def compute_scores(self, class_names: Sequence[str]) -> dict[str, Any]:
        """In percent, None where undefined. A predicted index beyond `class_names` is only a false negative."""
        class_count = len(class_names)
        true_positives = self.counts.diag().double()[:class_count]
        pixel_counts = self.counts.sum(1)[:class_count]
        iou = self.compute_iou()[:class_count]
        accuracy = 100 * true_positives / pixel_counts
        means = (iou.nanmean(), accuracy.nanmean(), 100 * true_positives.sum() / pixel_counts.sum())
        per_class = [
            {
                "name": name,
                "IoU": convert_nan_to_none(iou[index]),
                "accuracy": convert_nan_to_none(accuracy[index]),
                "pixels": int(pixel_counts[index]),
            }
            for index, name in enumerate(class_names)
        ]
        return dict(zip(SUMMARY_METRICS, map(convert_nan_to_none, means), strict=True)) | {"per_class": per_class}


def convert_nan_to_none(value: Tensor) -> float | None:
    return None if value.isnan() else float(value)
