"""Encoder diagnostics before, during and after pretraining, and collapse detection."""

import hashlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rgbd_ssl.data.identity import read_digests
from rgbd_ssl.devices.collectives import ALL_WORK, WorkShard
from rgbd_ssl.encoders import Encoder
from rgbd_ssl.encoders.dropout import INPUTS
from rgbd_ssl.errors import TrainingFailed
from rgbd_ssl.evaluation.diagnostics import compute_drift, compute_effective_rank, compute_retrieval_accuracy
from rgbd_ssl.evaluation.inference import batch_by_size, encode_frames, get_evaluation_size, use_eval_mode
from rgbd_ssl.evaluation.linear_probe import run_linear_probe
from rgbd_ssl.files import read_json, write_json
from rgbd_ssl.formats.versions import check_format_version
from rgbd_ssl.pretraining.data import MAX_DIAGNOSTIC_FRAMES, TRAINING_FRAMES, PretrainingData
from rgbd_ssl.pretraining.settings import PretrainSettings
from rgbd_ssl.pretraining.verdict import PROBE_METRIC, RETRIEVAL_METRIC, decide_verdict
from rgbd_ssl.training import Progress
from rgbd_ssl.training.run_directory import RESULTS_FILE
from rgbd_ssl.training.state import STATE_FILE
from rgbd_ssl.visualisation.features import Maps, draw_feature_maps

FORMAT_VERSION = 1
VISUALISED_FRAME_COUNT = 4
COLLAPSE_CHECK_SECONDS = 60
COLLAPSED_RANK_FRACTION = 0.05


def _flatten_tokens(feature_maps: Sequence[Tensor]) -> Tensor:
    """(C, h, w) feature maps to one (token_count, C) matrix."""
    return torch.cat([feature_map.flatten(1).T for feature_map in feature_maps])


class EncoderEvaluator:
    """Measures the starting encoder on construction, so create it before training or loading a checkpoint."""

    def __init__(
        self,
        encoder: Encoder,
        data: PretrainingData,
        settings: PretrainSettings,
        directory: Path,
        work_shard: WorkShard = ALL_WORK,
    ) -> None:
        """With a `work_shard`, all processes make the same calls, divide the probe, and the first writes."""
        self.work_shard = work_shard
        self.is_main = work_shard.rank == 0
        self.step_count = 0
        """The number of steps trained, once the run has ended."""
        self.encoder = encoder
        self.data = data
        self.settings = settings
        self.directory = directory
        self.results_path = directory / RESULTS_FILE
        frames = data.held_out.subsample_frames(MAX_DIAGNOSTIC_FRAMES // 2).iter_readable()
        self.frames = [frame.resize_frame(get_evaluation_size(encoder, frame, settings.probe.side)) for frame in frames]
        subset_size = min(VISUALISED_FRAME_COUNT, len(self.frames))
        self.subset_indices = np.linspace(0, len(self.frames) - 1, subset_size).astype(int)
        """The frames that are visualised and checked for collapse."""
        self.initial_maps = self._compute_feature_maps()
        self.initial_rank = compute_effective_rank(_flatten_tokens(self._select_subset(self.initial_maps)["both"]))
        self.collapse_checked_at = time.monotonic()
        digest = hashlib.sha256(read_digests(data.held_out).numpy().tobytes()).hexdigest()[:16]
        self.results: dict[str, Any] = {"format_version": FORMAT_VERSION, "frames_digest": digest}
        if self.results_path.exists() and (directory / STATE_FILE).exists():
            saved_results = read_json(self.results_path)
            check_format_version(saved_results.get("format_version"), FORMAT_VERSION, self.results_path)
            if saved_results.get("frames_digest") == digest:
                self.results = saved_results
        self.results = work_shard.gather_parts(self.results)[0]  # A slower process may have read a newer file.
        self.context: dict[str, dict[str, float]] = {}
        """The sample count and chance level of each metric that `_compute_scores` has computed."""
        if "before" not in self.results:  # A resumed run has loaded them.
            self.results["before"] = self._compute_scores(self.initial_maps)
            self._write_results()

    def __call__(self, progress: Progress) -> dict[str, float]:
        """Check for collapse, and return the scores to log if `eval.every` steps have passed."""
        step = progress.step
        if time.monotonic() - self.collapse_checked_at > COLLAPSE_CHECK_SECONDS or step == progress.total:
            self._check_collapse(step)
            self.collapse_checked_at = time.monotonic()
        if self.settings.eval.is_due(progress):
            scores = self._compute_scores(self._compute_feature_maps())
            return {f"eval/{name}": value for name, value in scores.items()}
        return {}

    def finish_evaluation(self, image_path: Path) -> dict[str, Any]:
        """Draw the feature maps to `image_path`. Returns the scores, their context and the verdict."""
        final_maps = self._compute_feature_maps()
        results = self.results
        if "verdict" not in results:  # A finished run that is started again has loaded it.
            results["after"] = self._compute_scores(final_maps)
            is_held_out = self.data.held_out_description != TRAINING_FRAMES
            verdict = decide_verdict(results["before"], results["after"], self.context, is_held_out)
            results |= {"context": self.context, "verdict": verdict._asdict()}
            self._write_results()
        frames = [self.frames[index] for index in self.subset_indices]
        if self.is_main:
            draw_feature_maps(
                image_path, frames, self._select_subset(self.initial_maps), self._select_subset(final_maps)
            )
        return {key: results[key] for key in ("before", "after", "context", "verdict")}

    def _write_results(self) -> None:
        if self.is_main:
            write_json(self.results_path, self.results)

    def _select_subset(self, feature_maps: Maps) -> Maps:
        return {inputs: [feature_maps[inputs][index] for index in self.subset_indices] for inputs in INPUTS}

    def _compute_feature_maps(self) -> dict[str, list[Tensor]]:
        """For colour, depth and both, each frame's final (C, h, w) feature map."""
        feature_maps: dict[str, list[Tensor]] = {inputs: [] for inputs in INPUTS}
        with use_eval_mode(self.encoder):
            batches = list(batch_by_size(self.frames, self.encoder.device))
            for inputs in INPUTS:
                for batch in batches:
                    feature_maps[inputs].extend(encode_frames(self.encoder, batch, inputs).final.cpu())
        return feature_maps

    def _compute_scores(self, feature_maps: Maps) -> dict[str, float]:
        scores = {}
        if self.data.probe_frames:
            probe = run_linear_probe(
                self.encoder, *self.data.probe_frames, self.settings.probe, work_shard=self.work_shard
            )
            scores = {PROBE_METRIC.format(inputs): value for inputs, value in probe.scores.items()}
            self.context |= {name: {"frames": probe.frame_count, "chance": probe.chance} for name in scores}
        for inputs in INPUTS:
            scores[f"effective rank, {inputs}"] = compute_effective_rank(_flatten_tokens(feature_maps[inputs]))
        depth_means = torch.stack([feature_map.mean((1, 2)) for feature_map in feature_maps["depth"]])
        colour_means = torch.stack([feature_map.mean((1, 2)) for feature_map in feature_maps["colour"]])
        scores[RETRIEVAL_METRIC] = compute_retrieval_accuracy(depth_means, colour_means)
        initial_tokens = _flatten_tokens(self.initial_maps["colour"])
        scores["colour drift"] = compute_drift(_flatten_tokens(feature_maps["colour"]), initial_tokens)
        self.context = {name: self.context.get(name, {"frames": len(self.frames)}) for name in scores}
        self.context[RETRIEVAL_METRIC]["chance"] = 100 / len(self.frames)
        return scores

    def _check_collapse(self, step: int) -> None:
        with use_eval_mode(self.encoder):
            feature_maps = [
                encode_frames(self.encoder, [self.frames[index]], "both").final[0].cpu()
                for index in self.subset_indices
            ]
        rank = compute_effective_rank(_flatten_tokens(feature_maps))
        if rank < min(max(2, COLLAPSED_RANK_FRACTION * self.initial_rank), self.initial_rank / 2):
            raise TrainingFailed(
                f"The encoder collapsed: at step {step} its features' effective rank is {rank:.1f}, from "
                f"{self.initial_rank:.1f}. Lower optimiser.lr, raise train.batch_size, or keep anchor.weight at 1."
            )
