"""Noticing that fine-tuning has collapsed a pretrained encoder's features."""

from collections.abc import Sequence

import torch

from rgbd_ssl.console import logger
from rgbd_ssl.data import Frame
from rgbd_ssl.encoders import Encoder
from rgbd_ssl.evaluation.diagnostics import compute_effective_rank
from rgbd_ssl.evaluation.inference import encode_frames, get_evaluation_size, use_eval_mode
from rgbd_ssl.training.task import Progress
from rgbd_ssl.training.trainer import Evaluate

FRAME_COUNT = 4
CHECK_COUNT = 20
COLLAPSED_RANK_FRACTION = 0.25


class CollapseMonitor:
    """An `Evaluate` that adds "feature_rank" about CHECK_COUNT times in a run, and warns once if it has collapsed.

    Create it before training or loading a checkpoint. A collapsed model may still fit its training frames, so the run
    continues and its scores decide.
    """

    def __init__(
        self, encoder: Encoder, layer: int, frames: Sequence[Frame], inputs: str, evaluate: Evaluate | None
    ) -> None:
        """`layer` is the last one that the head reads. The metrics of `evaluate` are passed on."""
        self.encoder = encoder
        self.layer = layer
        self.frames = [frame.resize_frame(get_evaluation_size(encoder, frame)) for frame in frames[:FRAME_COUNT]]
        self.inputs = inputs
        self.evaluate = evaluate
        self.initial_rank = self._measure_rank()
        self.rank = self.initial_rank
        self.checked_interval = 0

    def __call__(self, progress: Progress) -> dict[str, float]:
        metrics = self.evaluate(progress) if self.evaluate else {}
        if (interval := int(CHECK_COUNT * progress.fraction)) > self.checked_interval:
            self.checked_interval = interval
            was_collapsed = self.describe_collapse()
            self.rank = self._measure_rank()
            metrics["feature_rank"] = self.rank
            if not was_collapsed and (description := self.describe_collapse()):
                logger.warning(f"Step {progress.step}: {description}")
        return metrics

    def _measure_rank(self) -> float:
        with use_eval_mode(self.encoder):
            feature_maps = [
                encode_frames(self.encoder, [frame], self.inputs, levels=[self.layer]).intermediates[0]
                for frame in self.frames
            ]
        tokens = torch.cat([feature_map[0].flatten(1).T for feature_map in feature_maps]).float()
        return compute_effective_rank(torch.nn.functional.layer_norm(tokens, tokens.shape[1:]))

    def describe_collapse(self) -> str:
        """Empty unless the latest measurement shows a collapse."""
        if self.rank >= COLLAPSED_RANK_FRACTION * self.initial_rank:
            return ""
        return (
            f"The encoder's features collapsed: their effective rank fell from {self.initial_rank:.0f} to "
            f"{self.rank:.0f}. Train again with --freeze_encoder true, or with a lower --optimiser.lr."
        )


def create_collapse_monitor(
    encoder: Encoder | None,
    is_pretrained: bool,
    layer: int,
    frames: Sequence[Frame],
    inputs: str,
    evaluate: Evaluate | None,
) -> CollapseMonitor | None:
    """None for an encoder that is frozen, or that has no pretrained features to lose."""
    if encoder and is_pretrained and any(parameter.requires_grad for parameter in encoder.parameters()):
        return CollapseMonitor(encoder, layer, frames, inputs, evaluate)
    return None
