"""Opening, partitioning and sampling the frames of a detection run."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from rgbd_ssl.console import logger
from rgbd_ssl.data import FrameDataset
from rgbd_ssl.data.annotations import TRAINING_IGNORE_RULES, Annotations
from rgbd_ssl.data.identity import read_digests
from rgbd_ssl.detection.detector import Detector
from rgbd_ssl.detection.inference import check_intrinsics, check_metric_depth
from rgbd_ssl.detection.settings import SCENE_SIZE, DetectionSettings, resolve_head, resolve_side
from rgbd_ssl.detection.views import sample_repeated_images
from rgbd_ssl.encoders import Encoder
from rgbd_ssl.errors import require
from rgbd_ssl.finetuning.data import Splits, open_splits, partition_splits
from rgbd_ssl.finetuning.unlabelled import UnlabelledFrames, open_unlabelled_frames
from rgbd_ssl.scenes.dataset import TILTED_FRACTION, SceneFrames
from rgbd_ssl.training.datasets import prepare_training_frames
from rgbd_ssl.training.validation import Partition

SCENE_COUNTS = (1600, 150)
"""Generated training and validation frames, for a run without data.path."""


class DetectionData(NamedTuple):
    splits: Splits
    partition: Partition
    frames: FrameDataset
    """The training frames without the held-out ones, downscaled to at most `short_side`."""
    annotations: Annotations
    digests: Tensor
    """Like `annotations`, in the order of `frames`."""
    epoch_indices: np.ndarray
    """One epoch's indices into `frames`, after repeat-factor sampling."""
    short_side: int
    unlabelled: UnlabelledFrames | None = None


def generate_scenes() -> tuple[FrameDataset, FrameDataset]:
    train, val = (SceneFrames(count, SCENE_SIZE, seed, TILTED_FRACTION) for seed, count in enumerate(SCENE_COUNTS))
    return train, val


def open_detection_splits(settings: DetectionSettings) -> tuple[Splits, FrameDataset]:
    """The splits' annotated frames, and the whole training split. Raises for data without 3D boxes or metric depth."""
    splits = open_splits(settings.data, settings.eval, generate_scenes)
    all_frames = splits.train
    splits = splits._replace(train=splits.train.select_annotated(), val=splits.val and splits.val.select_annotated())
    for frames in filter(None, (splits.train, splits.val)):
        frames.get_annotations()  # Raises before training if it has no boxes.
    uses_depth = settings.effective_dropout.get_inputs() != "colour"
    if uses_depth or resolve_head(settings, splits.sample) == "points":
        check_metric_depth(splits.train)
    if uses_depth and splits.val:
        check_metric_depth(splits.val, "--eval.depth_unit" if settings.eval.path else "--data.depth_unit")
    return splits, all_frames


def prepare_detection_data(
    settings: DetectionSettings,
    splits: Splits,
    all_frames: FrameDataset,
    encoder: Encoder,
    start: Detector | None = None,
) -> DetectionData:
    """Cache the frames, hold out frames that neither `encoder` nor `start` was trained on, and sample an epoch."""
    annotations = splits.train.get_annotations()
    short_side = max(settings.data.short_side, round(resolve_side(settings, annotations) * settings.views.zoom[1]))
    frames = prepare_training_frames(splits.train, settings.data, short_side)
    digests = read_digests(frames)
    partition = partition_splits(settings.eval, splits, digests, encoder.trained_frames, start)
    frames = frames[partition.train_indices]
    digests = digests[partition.train_indices]
    annotations = annotations.select_images(partition.train_indices)
    has_usable_box = not annotations.find_ignored(TRAINING_IGNORE_RULES).all()
    require(has_usable_box, f"{frames.info.source} has no usable box. Check its boxes with rgbd-ssl inspect.")
    views = settings.views
    epoch_indices = sample_repeated_images(annotations, views.repeat_below, settings.seed, views.empty_frames)
    logger.info(_describe_boxes(annotations, len(frames) - len(set(epoch_indices))))
    unlabelled = open_unlabelled_frames(
        settings.unlabelled, splits.data, all_frames, (splits.train, frames), (splits.val, partition.scored), short_side
    )
    if unlabelled:
        check_metric_depth(unlabelled.frames, "--unlabelled.depth_unit")
        check_intrinsics(next(unlabelled.frames.iter_readable()))
    return DetectionData(splits, partition, frames, annotations, digests, epoch_indices, short_side, unlabelled)


def _describe_boxes(annotations: Annotations, excluded_frame_count: int) -> str:
    ignored_count = annotations.find_ignored(TRAINING_IGNORE_RULES).sum()
    description = (
        f"{len(annotations.objects)} boxes, of which {ignored_count} are ignored: too small, occluded or truncated."
    )
    if excluded_frame_count:
        description += f" {excluded_frame_count} frames have no usable box and are excluded."
    return description
