"""Scores every model under every condition, and caches each result as soon as it is computed."""

import hashlib
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rgbd_ssl import __version__
from rgbd_ssl.console import create_progress_bar
from rgbd_ssl.data.classes import IGNORED, Classes
from rgbd_ssl.devices.selection import get_default_device
from rgbd_ssl.errors import InputError
from rgbd_ssl.evaluation.inference import batch_by_size
from rgbd_ssl.evaluation.metrics import ConfusionMatrix
from rgbd_ssl.files import read_json, write_json
from rgbd_ssl.segmentation.robustness.cache_keys import hash_candidate, hash_samples
from rgbd_ssl.segmentation.robustness.candidates import Candidate
from rgbd_ssl.segmentation.robustness.samples import CLEAN, Condition, Sample, Target

PROTOCOL_VERSION = 2
"""Increment it whenever a condition changes, to invalidate cached results."""
Result = dict[str, Any]
"""The keys are "mIoU", "per_class" (IoUs) and "frames" (pixel accuracy by frame index), all in percent."""


class ScoreAccumulator:
    """The confusion matrix and per-frame pixel accuracy of one candidate under one condition."""

    def __init__(self, classes: Classes) -> None:
        self.class_names = classes.names
        # The extra class holds one-vs-rest negatives, and predictions of channels without a class.
        self.matrix = ConfusionMatrix(len(classes.names) + 1, IGNORED)
        self.pixel_counts: dict[int, tuple[int, int]] = {}
        """(correct, labelled) by frame index."""

    def add_prediction(self, frame_index: int, prediction: Tensor, target: Target) -> None:
        """`prediction` holds (H, W) class indices at the resolution of `target.labels`."""
        if target.class_index is not None:
            is_negative = prediction != target.class_index
            prediction = is_negative.short().mul_(len(self.class_names) - target.class_index).add_(target.class_index)
        previous_counts = self.matrix.counts
        self.matrix.add_predictions(prediction, target.labels)
        counts = self.matrix.counts - previous_counts
        correct_count, labelled_count = self.pixel_counts.get(frame_index, (0, 0))
        self.pixel_counts[frame_index] = (correct_count + int(counts.trace()), labelled_count + int(counts.sum()))

    def compute_result(self) -> Result:
        scores = self.matrix.compute_scores(self.class_names)
        accuracies = {
            str(frame_index): round(100 * correct_count / labelled_count, 2)
            for frame_index, (correct_count, labelled_count) in self.pixel_counts.items()
            if labelled_count
        }
        return {"mIoU": scores["mIoU"], "per_class": [row["IoU"] for row in scores["per_class"]], "frames": accuracies}


class Sweep:
    def __init__(
        self,
        samples: Sequence[Sample],
        classes: Classes,
        scene_digests: Mapping[str, str],
        cache_directory: Path,
        bf16: bool,
    ) -> None:
        """`scene_digests` identifies the frames of each scene set that a condition reads."""
        self.samples = samples
        self.classes = classes
        self.scene_digests = scene_digests
        self.cache_directory = cache_directory
        self.bf16 = bf16
        self.cache_key = repr((PROTOCOL_VERSION, __version__, hash_samples(samples), classes, bf16))
        self.forward_seconds = 0.0

    def score_candidates(
        self, candidates: Sequence[Candidate], conditions: Sequence[Condition]
    ) -> list[dict[str, Result]]:
        """Each candidate's results by condition name. `conditions[0]` must be the clean condition."""
        model_digests = list(map(hash_candidate, candidates))
        results: list[dict[str, Result]] = [{} for _ in candidates]
        for condition in create_progress_bar(conditions, unit="condition", logged=True):
            pending_paths: dict[int, Path | None] = {}
            for index, candidate in enumerate(candidates):
                if not condition.is_applicable(candidate.inputs, candidate.trained_on):
                    continue
                cache_path = self._get_cache_path(model_digests[index], condition)
                if {candidate.inputs, condition.modality} == {"colour", "depth"}:
                    # The candidate does not read the corrupted modality.
                    results[index][condition.name] = results[index][CLEAN]
                elif cached_result := _read_cached_result(cache_path):
                    results[index][condition.name] = cached_result
                else:
                    pending_paths[index] = cache_path
            if not pending_paths:
                continue
            new_results = self._score_condition([candidates[index] for index in pending_paths], condition)
            for (index, cache_path), result in zip(pending_paths.items(), new_results, strict=True):
                results[index][condition.name] = result
                if cache_path:
                    write_json(cache_path, result)
        return results

    def predict_batch(
        self, candidate: Candidate, condition: Condition, batch: Sequence[Sample]
    ) -> Iterator[tuple[Sample, Tensor]]:
        """Each sample that has a target, with its (H, W) predicted class indices at the target's resolution."""
        missing_modality = condition.modality if condition.removes_modality else None
        start_time = time.perf_counter()
        with torch.autocast(get_default_device().type, torch.bfloat16) if self.bf16 else nullcontext():
            logits = candidate.compute_logits([sample.frame for sample in batch], missing_modality)
        float(logits[0, 0, 0, 0])  # Synchronises the device, so that the time covers the forward pass.
        self.forward_seconds += time.perf_counter() - start_time
        for sample, sample_logits in zip(batch, logits, strict=True):
            if sample.targets:
                yield sample, candidate.predict_classes(sample_logits, sample.targets[0].labels.shape, self.classes)

    def _score_condition(self, candidates: Sequence[Candidate], condition: Condition) -> list[Result]:
        """Corrupts each batch once for all `candidates`."""
        accumulators = [ScoreAccumulator(self.classes) for _ in candidates]
        for batch in batch_by_size(condition.apply(self.samples), get_default_device()):
            for candidate, accumulator in zip(candidates, accumulators, strict=True):
                for sample, prediction in self.predict_batch(candidate, condition, batch):
                    for target in sample.targets:
                        accumulator.add_prediction(sample.frame_index, prediction, target)
        return [accumulator.compute_result() for accumulator in accumulators]

    def _get_cache_path(self, model_digest: str | None, condition: Condition) -> Path | None:
        if model_digest is None:
            return None
        key = repr((self.cache_key, model_digest, condition.name, self.scene_digests.get(condition.scene_set)))
        return self.cache_directory / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"


def _read_cached_result(path: Path | None) -> Result | None:
    """None if there is no `path`, or if the file is missing or corrupt."""
    if path is not None:
        with suppress(InputError):
            return read_json(path)
    return None
