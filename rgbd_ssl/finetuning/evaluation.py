"""Scoring the validation frames during fine-tuning (`eval.every`)."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rgbd_ssl.data import FrameDataset
from rgbd_ssl.errors import require
from rgbd_ssl.evaluation.inference import use_eval_mode
from rgbd_ssl.modules.downstream import DownstreamModel
from rgbd_ssl.training.task import Progress
from rgbd_ssl.training.trainer import Evaluate
from rgbd_ssl.training.validation import PeriodicValidationSettings


def create_periodic_evaluation(
    settings: PeriodicValidationSettings,
    model: DownstreamModel,
    frames: FrameDataset | None,
    compute_scores: Callable[[FrameDataset, str], Mapping[str, Any]],
    metric_names: Sequence[str],
) -> Evaluate | None:
    """The `evaluate` of `Trainer.fit`; None without `eval.every`. `compute_scores` takes `frames` and the inputs."""
    if settings.every is None:
        return None
    require(frames, f"eval.every is {settings.every}, but no frame can be scored. Set eval.split or eval.path.")

    def evaluate_model(progress: Progress) -> dict[str, float]:
        if not frames or not settings.is_due(progress):
            return {}
        with use_eval_mode(model):
            scores = {inputs: compute_scores(frames, inputs) for inputs in model.get_scored_inputs()}
        return {f"eval/{name}, {inputs}": row[name] for inputs, row in scores.items() for name in metric_names}

    return evaluate_model
