"""Opening and partitioning the labelled frames of a segmentation run."""

from typing import NamedTuple

import torch
from torch import Tensor

from rgbd_ssl.console import logger
from rgbd_ssl.data import FrameDataset
from rgbd_ssl.data.classes import Classes, collect_label_statistics, count_class_pixels, resolve_classes
from rgbd_ssl.data.identity import merge_digests, read_digests
from rgbd_ssl.encoders import Encoder
from rgbd_ssl.finetuning.data import (
    Splits,
    open_splits,
    partition_splits,
)
from rgbd_ssl.scenes.sets import generate_scene_set
from rgbd_ssl.segmentation.segmenter import Segmenter, load_segmenter
from rgbd_ssl.segmentation.settings import SegmentationSettings, resolve_short_side
from rgbd_ssl.training.datasets import prepare_training_frames
from rgbd_ssl.training.validation import Partition


class LabelledFrames(NamedTuple):
    splits: Splits
    """Restricted to the frames that have labels."""
    train: FrameDataset
    """`splits.train`, downscaled or cached for training."""
    classes: Classes
    pixel_counts: Tensor
    """(classes,) pixel counts in `train`."""
    all_frames: FrameDataset
    """The training split, including its frames without labels."""


def open_labelled_frames(settings: SegmentationSettings, validated: bool = True) -> LabelledFrames:
    """Read every label, so that an invalid one is reported before training starts.

    Validation frames are opened only if `validated`.
    """
    validation = settings.eval if validated else None
    splits = open_splits(settings.data, validation, lambda: generate_scene_set(settings.scenes))
    all_frames = splits.train
    # Before caching, so that a long recording with a few labels is not decoded whole.
    splits = splits._replace(
        train=all_frames.select_labelled(), val=splits.val.select_labelled() if splits.val else None
    )
    frames = prepare_training_frames(splits.train, settings.data, get_cached_short_side(settings, splits))
    statistics = [collect_label_statistics(split) for split in (frames, splits.val) if split]
    classes = resolve_classes(frames.info, statistics, settings.labels)
    if settings.background or settings.segmenter.model == "hidanet":
        classes = classes.merge_foreground(settings.background or classes.names[0])
    logger.info(f"{len(classes.names)} classes, ignoring {classes.describe_ignored()}.")
    labelled_indices = statistics[0].labelled_indices
    if len(labelled_indices) < len(all_frames):
        logger.info(f"{len(labelled_indices)} of the {len(all_frames)} training frames have labels.")
    splits = splits._replace(train=splits.train[labelled_indices])
    if splits.val:
        classes.check_names(splits.val.info)
        splits = splits._replace(val=splits.val[statistics[1].labelled_indices])
    pixel_counts = count_class_pixels(classes, statistics[0])
    return LabelledFrames(splits, frames[labelled_indices], classes, pixel_counts, all_frames)


def get_cached_short_side(settings: SegmentationSettings, splits: Splits) -> int:
    """At least the largest short side that scale jitter reaches."""
    return max(settings.data.short_side, round(resolve_short_side(settings, splits) * settings.views.zoom[1]))


def partition_labelled_frames(
    settings: SegmentationSettings, encoder: Encoder | None, data: LabelledFrames, start: Segmenter | None = None
) -> tuple[LabelledFrames, Partition, Tensor]:
    """Select the frames to score, taking into account what `encoder`, `start` and the first stage were trained on.

    Returns `data` without the held-out frames, the partition, and the (N, 2) digests of the training frames.
    """
    first_stage_digests = None
    if settings.start.first_stage:
        # Loading a model must not advance the generator that `create_segmenter_encoder` has seeded.
        with torch.random.fork_rng(devices=[]):
            first_stage_digests = load_segmenter(settings.start.first_stage).trained_frames
    digests = read_digests(data.train)
    pretrained_frames = merge_digests(encoder.trained_frames if encoder else None, first_stage_digests)
    partition = partition_splits(settings.eval, data.splits, digests, pretrained_frames, start)
    if len(partition.train_indices) < len(data.train):
        train = data.train[partition.train_indices]
        pixel_counts = count_class_pixels(data.classes, collect_label_statistics(train))
        data = data._replace(train=train, pixel_counts=pixel_counts)
        digests = digests[partition.train_indices]
    return data, partition, digests
