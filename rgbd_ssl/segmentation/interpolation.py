"""Weight interpolation between the starting and the fine-tuned encoder, as in WiSE-FT.

On few labels, fine-tuning replaces general features with ones that fit those frames. Where the starting features
underfit instead, interpolation would discard what was learned. So the weight is estimated from the training frames.
"""

import copy

import torch
from torch import Tensor

from rgbd_ssl.console import logger
from rgbd_ssl.encoders import Encoder
from rgbd_ssl.segmentation.data import LabelledFrames
from rgbd_ssl.segmentation.linear_fit import INITIAL_FRAME_COUNT, collect_cells, create_frame_encoder, fit_classifier
from rgbd_ssl.segmentation.segmenter import Segmenter
from rgbd_ssl.segmentation.settings import SegmentationSettings
from rgbd_ssl.segmentation.task import compute_class_weights

FOLD_COUNT = 4
MIN_WEIGHT = 0.4


def copy_starting_encoder(settings: SegmentationSettings, segmenter: Segmenter) -> Encoder | None:
    """Call it before training. None if the run keeps the fine-tuned weights."""
    return copy.deepcopy(segmenter.encoder).cpu() if segmenter.encoder and settings.interpolation != 1 else None


def interpolate_encoder(
    settings: SegmentationSettings, segmenter: Segmenter, start: Encoder, data: LabelledFrames, frame_count: int
) -> None:
    """Move the trained encoder towards `start`. `frame_count` includes the frames with pseudo-labels."""
    assert segmenter.encoder
    weight = settings.interpolation
    if not isinstance(weight, int | float):
        encode = create_frame_encoder(segmenter, start.to(segmenter.device))
        features, class_fractions = collect_cells(data, INITIAL_FRAME_COUNT, segmenter.device, encode)
        class_weights = compute_class_weights(data.pixel_counts, settings.balance).to(segmenter.device)
        weight = estimate_weight(features, class_fractions, class_weights, frame_count)
    logger.info(f"The exported encoder keeps {weight:.0%} of the change from fine-tuning (--interpolation).")
    start_state = start.state_dict()
    for name, tensor in segmenter.encoder.state_dict().items():
        if tensor.is_floating_point():
            tensor.lerp_(start_state[name].to(tensor), 1 - weight)


def estimate_weight(
    features: list[Tensor], class_fractions: list[Tensor], class_weights: Tensor, frame_count: int
) -> float:
    """The fraction of a linear probe's cross-validated error that it also has on its training frames.

    The lists hold each frame's (cells, C) and (cells, classes). The rest of the error is overfitting, which is taken
    to fall in proportion to `frame_count`. Folds are consecutive frames, since neighbours in a video are alike.
    """
    if len(features) < FOLD_COUNT:
        return 1.0
    cells = torch.cat(features)
    targets = torch.cat(class_fractions)
    frame_folds = torch.arange(len(features)) * FOLD_COUNT // len(features)
    folds = frame_folds.repeat_interleave(torch.tensor(list(map(len, features)))).to(cells.device)
    training_errors = 0.0
    validation_errors = 0.0
    for fold in range(FOLD_COUNT):
        is_training = folds != fold
        predicted = fit_classifier(cells[is_training], targets[is_training] * class_weights)(cells).argmax(1)
        errors = targets.sum(1) - targets.gather(1, predicted[:, None])[:, 0]
        training_errors += float(errors[is_training].sum()) / (FOLD_COUNT - 1)
        validation_errors += float(errors[~is_training].sum())
    if validation_errors <= training_errors:
        return 1.0
    fitted_frame_count = len(features) * (FOLD_COUNT - 1) / FOLD_COUNT
    overfitting = (validation_errors - training_errors) * fitted_frame_count / frame_count
    return round(max(MIN_WEIGHT, training_errors / (training_errors + overfitting)), 2)
