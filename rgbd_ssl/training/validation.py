"""The frames that a run is scored on. None of them was trained on, with or without its labels."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from rgbd_ssl.config.fields import NEVER_RESOLVED, RESUMABLE
from rgbd_ssl.console import logger
from rgbd_ssl.data import FrameDataset, open_dataset
from rgbd_ssl.data.identity import DigestIndex, check_disjoint, read_digests
from rgbd_ssl.data.splits import hold_out_frames, hold_out_labelled_frames
from rgbd_ssl.errors import InputError, require
from rgbd_ssl.training.datasets import DataSettings
from rgbd_ssl.training.task import Progress

DEFAULT_HELD_OUT_FRACTION = 0.1
MIN_FRAMES_FOR_HOLD_OUT = 8
MAX_HELD_OUT_FRAMES = 200
INCLUDE_OPTION = "--eval.include_pretrained true"


@dataclass(frozen=True)
class ValidationSettings:
    """The validation frames."""

    split: str | None = None
    """The validation split. Fine-tuning takes val by default, or else test."""
    path: str | None = None
    """The validation dataset, if not data.path."""
    depth_unit: str | float | None = None
    """The depth unit of eval.path. By default the unit that the dataset declares, or else data.depth_unit."""
    cameras: str | None = field(default=None, metadata=NEVER_RESOLVED)
    """The cameras or topics of eval.path, separated by commas. By default every camera."""
    intrinsics: str | None = field(default=None, metadata=NEVER_RESOLVED)
    """The calibration of eval.path, as for data.intrinsics. By default the dataset's own."""
    held_out: float | None = None
    """Without a validation split, the fraction of the frames that is held out of training and scored: by default
    0.1 in fine-tuning and 0.05 in pretraining."""
    include_pretrained: bool = field(default=False, metadata=RESUMABLE)
    """Also score frames that the starting encoder was pretrained on, or that start.model was trained on."""

    def __post_init__(self) -> None:
        require(0 <= (self.held_out or 0) <= 0.5, f"eval.held_out must be in [0, 0.5], got {self.held_out}.")
        require(
            self.path or self.depth_unit is None,
            f"eval.depth_unit is {self.depth_unit}, but eval.path is unset. Use data.depth_unit.",
        )
        require(self.path or not self.cameras, "eval.cameras needs eval.path. Use data.cameras.")
        require(self.path or not self.intrinsics, "eval.intrinsics needs eval.path. Use data.intrinsics.")


@dataclass(frozen=True)
class PeriodicValidationSettings(ValidationSettings):
    """The validation frames, and how often they are scored."""

    every: int | None = field(default=None, metadata=RESUMABLE)
    """The evaluation interval during training, in steps. By default there is no evaluation during training."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.every is None or self.every > 0, f"eval.every must be above 0, got {self.every}.")

    def is_due(self, progress: Progress) -> bool:
        """False for the last step, after which the run is scored anyway."""
        return self.every is not None and progress.step % self.every == 0 and progress.step < progress.total


class Partition(NamedTuple):
    train_indices: np.ndarray
    scored: FrameDataset | None
    description: str
    """A plural noun phrase for `scored`."""


def open_validation_frames(data: DataSettings, validation: ValidationSettings) -> FrameDataset | None:
    """The frames that `validation` names explicitly."""
    if not validation.path:
        require(data.path or not validation.split, f"eval.split {validation.split} needs data.path or eval.path.")
        if not data.path or not validation.split:
            return None
        return open_dataset(data.path, validation.split, data.depth_unit, **data.get_selection())
    selection = data.get_selection() | {"cameras": validation.cameras, "intrinsics": validation.intrinsics}
    if validation.depth_unit is None and data.depth_unit not in (None, "relative"):
        with suppress(InputError):
            frames = open_dataset(validation.path, validation.split, **selection)
            if frames.info.unit_source == "stated":
                return frames
    return open_dataset(validation.path, validation.split, validation.depth_unit or data.depth_unit, **selection)


def resolve_held_out(validation: ValidationSettings, has_validation_frames: bool) -> float:
    if validation.held_out is not None:
        return validation.held_out
    return 0.0 if has_validation_frames else DEFAULT_HELD_OUT_FRACTION


def count_held_out_frames(frame_count: int, fraction: float) -> int:
    if not fraction or frame_count < MIN_FRAMES_FOR_HOLD_OUT:
        return 0
    return min(MAX_HELD_OUT_FRAMES, max(1, round(fraction * frame_count)))


def partition_frames(
    train: FrameDataset,
    digests: Tensor,
    val: FrameDataset | None,
    held_out_count: int,
    pretrained_frames: Tensor | None,
    include_pretrained: bool,
    is_continuation: bool = False,
    labelled_indices: np.ndarray | None = None,
) -> Partition:
    """Score `val`, or else hold about `held_out_count` frames out of `train`, whose digests are `digests`.

    `pretrained_frames` is the `trained_frames` of the starting encoder, or of the starting model if `is_continuation`.
    With `labelled_indices`, `held_out_count` counts those frames, and their neighbours are held out too.
    """
    subject = "The starting model was trained" if is_continuation else "The encoder was pretrained"
    stage = "earlier training" if is_continuation else "pretraining"
    pretrained_index = DigestIndex(pretrained_frames)
    if val is not None:
        scored_digests = read_digests(val)
        check_disjoint(digests, val, scored_digests)
        train_indices = np.arange(len(train))
        description = "validation frames"
    else:
        candidate_indices = None if include_pretrained else np.flatnonzero(~pretrained_index.find_copies(digests))
        if is_continuation and candidate_indices is not None and len(candidate_indices):
            # Splitting the new frames on their own leaves some to train on, even if they are one recording.
            held_out_indices = candidate_indices[hold_out_frames(train[candidate_indices], held_out_count)[1]]
            train_indices = np.setdiff1d(np.arange(len(train)), held_out_indices)
        elif labelled_indices is not None:
            train_indices, held_out_indices = hold_out_labelled_frames(
                train, held_out_count, candidate_indices, labelled_indices
            )
        else:
            train_indices, held_out_indices = hold_out_frames(train, held_out_count, candidate_indices)
        is_duplicate = DigestIndex(digests[train_indices.tolist()]).find_copies(digests[held_out_indices.tolist()])
        held_out_indices = held_out_indices[~is_duplicate]
        if not len(held_out_indices):
            remedy = "Set eval.split or eval.path to score it."
            if held_out_count and candidate_indices is not None and not len(candidate_indices):
                remedy = f"{subject} on all of them; {INCLUDE_OPTION} holds some out regardless."
            logger.info(f"No frame is held out, so the result is not scored. {remedy}")
            return Partition(np.arange(len(train)), None, "no frames")
        logger.info(
            f"Holding {len(held_out_indices)} frames out of training to score the result "
            "(--eval.held_out 0 trains on all)."
        )
        val = train[held_out_indices]
        scored_digests = digests[held_out_indices]
        description = "held-out frames"

    is_pretrained = pretrained_index.find_copies(scored_digests)
    if not is_pretrained.any():
        return Partition(train_indices, val, description)
    if include_pretrained:
        return Partition(train_indices, val, f"{description}, {is_pretrained.sum()} of them also used in {stage}")
    logger.info(
        f"{subject} on {is_pretrained.sum()} of the {len(val)} {description}, so those are not "
        f"scored; {INCLUDE_OPTION} scores them."
    )
    if is_pretrained.all():
        return Partition(train_indices, None, "no frames")
    return Partition(train_indices, val[np.flatnonzero(~is_pretrained)], description)
