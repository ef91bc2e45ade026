"""Opening a fine-tuning run's splits and its starting encoder."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rgbd_ssl.console import logger
from rgbd_ssl.data import Frame, FrameDataset
from rgbd_ssl.data.identity import DigestIndex, merge_digests
from rgbd_ssl.data.readers.registry import open_scored_split
from rgbd_ssl.data.split_names import SCORED_SPLITS, classify_split_name
from rgbd_ssl.data.summary import describe_depth, describe_unused_files
from rgbd_ssl.encoders import Encoder, create_encoder
from rgbd_ssl.encoders.provenance import check_depth_provenance, check_depth_unit, record_depth_provenance
from rgbd_ssl.errors import require
from rgbd_ssl.finetuning.settings import FineTuneSettings
from rgbd_ssl.finetuning.unlabelled import UnlabelledFrames
from rgbd_ssl.modules.downstream import DownstreamModel
from rgbd_ssl.training.datasets import DataSettings, open_training_split, record_data_statistics
from rgbd_ssl.training.validation import (
    Partition,
    ValidationSettings,
    count_held_out_frames,
    open_validation_frames,
    partition_frames,
    resolve_held_out,
)


class Splits(NamedTuple):
    data: DataSettings
    """With the path and the split resolved."""
    train: FrameDataset
    val: FrameDataset | None
    sample: list[Frame]
    """A few training frames."""


def open_splits(
    data: DataSettings,
    validation: ValidationSettings | None,
    generate_frames: Callable[[], tuple[FrameDataset, FrameDataset]],
) -> Splits:
    """Without `validation`, no validation frame is opened."""
    require(not data.streaming, "data.streaming is true, but fine-tuning does not stream. Omit it.")
    val = open_validation_frames(data, validation) if validation else None
    if data.path is None:
        require(not data.split, f"data.split {data.split} needs data.path.")
        train, generated_val = generate_frames()
        val = (val or generated_val) if validation else None
    else:
        train, data = open_training_split(data, data.open_split)
        if validation and not val and data.split not in (None, "all"):
            trained_splits = {classify_split_name(name) for name in str(data.split).split("+")}
            split_names = [name for name in SCORED_SPLITS if name not in trained_splits]
            val = open_scored_split(data.path or [], data.depth_unit, split_names, **data.get_selection())
    sample = list(train.subsample_frames(8).iter_readable())
    logger.info(f"{len(train)} frames from {train.info.source}: {describe_depth(train.info, sample)}.")
    if unused_files := describe_unused_files(train.info):
        logger.info(unused_files)
    return Splits(data, train, val, sample)


def create_starting_encoder(
    settings: FineTuneSettings, splits: Splits, start: DownstreamModel | None = None
) -> Encoder:
    """The encoder of `start`, the model to continue from, or else that of `settings.encoder`."""
    torch.manual_seed(settings.seed)
    encoder = start.encoder.train() if start and start.encoder else create_encoder(**vars(settings.encoder))
    if settings.effective_dropout.get_inputs() != "colour":
        check_depth_unit(encoder.config, splits.train.info, "--data.depth_unit")
    encoder.config.results = {}
    record_data_statistics(encoder, splits.train.info, splits.sample)
    return encoder


def freeze_encoder(encoder: Encoder, train_depth_embedding: bool) -> None:
    trainable = set(encoder.depth_embedding.parameters()) if train_depth_embedding else set()
    for parameter in set(encoder.parameters()) - trainable:
        parameter.requires_grad_(False)


def partition_splits(
    validation: ValidationSettings,
    splits: Splits,
    digests: Tensor,
    pretrained_frames: Tensor | None,
    start: DownstreamModel | None,
) -> Partition:
    """Select frames to score that are neither in `pretrained_frames` nor among the training frames of `start`."""
    fraction = resolve_held_out(validation, splits.val is not None)
    held_out_count = count_held_out_frames(len(digests), fraction)
    if start:
        pretrained_frames = merge_digests(pretrained_frames, start.trained_frames)
        # A fraction of all the frames could be every newly labelled one.
        new_frame_count = int((~DigestIndex(pretrained_frames).find_copies(digests)).sum())
        if not validation.include_pretrained:
            held_out_count = min(held_out_count, max(1, round(fraction * new_frame_count)))
    return partition_frames(
        splits.train,
        digests,
        splits.val,
        held_out_count,
        pretrained_frames,
        validation.include_pretrained,
        is_continuation=start is not None,
    )


def record_training_data(
    model: DownstreamModel,
    splits: Splits,
    digests: Tensor,
    start: DownstreamModel | None = None,
    unlabelled: UnlabelledFrames | None = None,
) -> None:
    """Store the depth unit and the training frames in `model`, and check the validation frames' depth against it.

    The training frames include those of `start`, whose depth kind and unit the training data must match.
    """
    if start and model.config.inputs != "colour":
        check_depth_provenance(start.config, splits.train.info, "--data.depth_unit")
    record_depth_provenance(model.config, splits.train.info)
    earlier_frames = [source.trained_frames for source in (model.encoder, start) if source]
    model.trained_frames = merge_digests(*earlier_frames, digests, unlabelled.digests if unlabelled else None)
    if unlabelled and model.config.inputs != "colour":
        check_depth_provenance(model.config, unlabelled.frames.info, "--unlabelled.depth_unit")
    if splits.val and model.config.inputs != "colour":
        check_depth_provenance(model.config, splits.val.info, "--eval.depth_unit")
