"""Selecting the unlabelled frames of semi-supervised fine-tuning, which never include a scored frame."""

import hashlib
import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rgbd_ssl.config.fields import MULTIPLE, NEVER_RESOLVED
from rgbd_ssl.console import logger
from rgbd_ssl.data import Frame, FrameDataset
from rgbd_ssl.data.concatenation import ConcatenatedDataset
from rgbd_ssl.data.frame import Subset
from rgbd_ssl.data.identity import NO_DIGEST, DigestIndex, merge_digests, read_digests
from rgbd_ssl.errors import require
from rgbd_ssl.training.datasets import DataSettings, open_training_split, prepare_training_frames
from rgbd_ssl.training.settings import TrainSettings
from rgbd_ssl.training.state import STATE_FILE

TEACHER_DIRECTORY = "teacher"
MAX_FRACTION = 0.75


@dataclass(frozen=True)
class UnlabelledSettings:
    """Semi-supervised learning by self-training. It uses the training split's frames that have no labels."""

    path: list[str] | str | None = field(default=None, metadata=MULTIPLE | NEVER_RESOLVED)
    """Further datasets of unlabelled frames. Any labels that they have are ignored."""
    split: str | None = field(default=None, metadata=NEVER_RESOLVED)
    """Their split, or a further split of data.path. By default train, or else every frame outside val and test."""
    depth_unit: str | float | None = field(default=None, metadata=NEVER_RESOLVED)
    """Their depth unit. By default data.depth_unit."""
    fraction: float | None = None
    """The fraction of the student's views that are pseudo-labelled; 0 disables self-training. By default the
    unlabelled frames' fraction of all frames, up to 0.75 for a segmenter and 0.5 for a detector."""
    max_frames: int = 1000
    """At most this many unlabelled frames, evenly spaced, are used."""
    teacher_fraction: float = 0.2
    """The fraction of the steps that train the teacher, on the labelled frames alone."""

    def __post_init__(self) -> None:
        require(0 <= (self.fraction or 0) <= 0.95, f"unlabelled.fraction must be in [0, 0.95], got {self.fraction}.")
        require(self.max_frames > 0, f"unlabelled.max_frames must be above 0, got {self.max_frames}.")
        require(
            0 < self.teacher_fraction < 1,
            f"unlabelled.teacher_fraction must be in (0, 1), got {self.teacher_fraction}.",
        )
        require(
            self.fraction != 0 or not (self.path or self.split),
            f"unlabelled.fraction is 0, so {self.path or self.split} would not be used. Leave one of them out.",
        )
        require(
            self.path or self.depth_unit is None,
            f"unlabelled.depth_unit is {self.depth_unit}, but unlabelled.path is unset. Use data.depth_unit.",
        )


class UnlabelledFrames(NamedTuple):
    frames: FrameDataset
    """Downscaled or cached for training."""
    digests: Tensor
    """(N, 4); see `compute_frame_digest`."""


class _LabelFreeDataset(Subset):
    def __init__(self, frames: FrameDataset) -> None:
        super().__init__(frames, range(len(frames)))
        self.info = replace(frames.info, class_names=[], class_colours={})

    def has_labels(self, index: int) -> bool:
        return False

    def read_frame(self, index: int) -> Frame:
        return replace(super().read_frame(index), labels=None, boxes=None)


def resolve_fraction[Settings: UnlabelledSettings](
    settings: Settings, labelled_count: int, unlabelled_count: int, max_fraction: float = MAX_FRACTION
) -> Settings:
    if not unlabelled_count:
        return replace(settings, fraction=0.0, path=None, split=None, depth_unit=None)
    if settings.fraction is not None:
        return settings
    return replace(settings, fraction=min(max_fraction, unlabelled_count / (labelled_count + unlabelled_count)))


def open_further_frames(settings: UnlabelledSettings, data: DataSettings) -> FrameDataset | None:
    """The frames that `settings.path` and `settings.split` name."""
    if not settings.path and not settings.split:
        return None
    require(settings.path or data.path, f"unlabelled.split {settings.split} needs data.path or unlabelled.path.")
    data = replace(
        data, path=settings.path or data.path, split=settings.split, depth_unit=settings.depth_unit or data.depth_unit
    )
    return open_training_split(data, data.open_split)[0]


def exclude_held_out_neighbours(frames: FrameDataset, train: FrameDataset, held_out: FrameDataset) -> FrameDataset:
    """`frames` without those whose nearest labelled frame of the same recording is in `held_out`.

    Adjacent video frames are near duplicates, so training on them would inflate the held-out scores.
    """
    is_held_out = {train.get_frame_id(index): False for index in range(len(train))}
    is_held_out |= {held_out.get_frame_id(index): True for index in range(len(held_out))}
    indices_by_recording = defaultdict(list)
    for index in range(len(frames)):
        indices_by_recording[frames.get_recording(index)].append(index)
    is_kept = np.ones(len(frames), bool)
    for indices in indices_by_recording.values():
        flags = [is_held_out.get(frames.get_frame_id(index)) for index in indices]
        positions = np.flatnonzero([flag is not None for flag in flags])
        if len(positions):
            # The boundaries between labelled frames lie midway between them.
            nearest = np.searchsorted((positions[1:] + positions[:-1]) / 2, np.arange(len(indices)), side="right")
            is_kept[indices] = ~np.array([flags[position] for position in positions])[nearest]
    return frames[np.flatnonzero(is_kept)]


def prepare_unlabelled_frames(
    sources: list[FrameDataset],
    settings: UnlabelledSettings,
    data: DataSettings,
    short_side: int,
    excluded_digests: Tensor | None,
) -> UnlabelledFrames | None:
    """Up to `settings.max_frames` distinct frames of `sources` that are not in `excluded_digests`, or None."""
    frame_count = sum(map(len, sources))
    parts = [
        prepare_training_frames(
            source.subsample_frames(math.ceil(settings.max_frames * len(source) / frame_count)),
            data,
            short_side,
            cache_name="unlabelled",
        )
        for source in sources
    ]
    digests = torch.cat(list(map(read_digests, parts)))
    frames = ConcatenatedDataset(list(map(_LabelFreeDataset, parts)), list(map(str, range(len(parts)))))
    is_usable = ~DigestIndex(excluded_digests).find_copies(digests) & (digests[:, 0] != NO_DIGEST).numpy()
    first_indices = np.unique(digests[:, :2].numpy(), axis=0, return_index=True)[1]
    indices = np.intersect1d(np.flatnonzero(is_usable), first_indices)[: settings.max_frames]
    return UnlabelledFrames(frames[indices], digests[indices.tolist()]) if len(indices) else None


def open_unlabelled_frames(
    settings: UnlabelledSettings,
    data: DataSettings,
    all_frames: FrameDataset,
    labelled: tuple[FrameDataset, FrameDataset],
    scored: tuple[FrameDataset | None, FrameDataset | None],
    short_side: int,
) -> UnlabelledFrames | None:
    """The frames of the training split `all_frames` that have no labels, and those of `settings`; None without any.

    labelled: all labelled frames of that split, and those that are trained on.
    scored: the validation split, and the frames that this run scores.
    """
    if settings.fraction == 0:
        return None
    all_labelled, train = labelled
    val, scored_frames = scored
    labelled_ids = set(map(all_labelled.get_frame_id, range(len(all_labelled))))
    frames = all_frames
    further_frames = open_further_frames(settings, data)
    if scored_frames and not val:
        frames = exclude_held_out_neighbours(frames, train, scored_frames)
        if further_frames and not settings.path:  # Another split of the same recordings.
            further_frames = exclude_held_out_neighbours(further_frames, train, scored_frames)
    indices = [index for index in range(len(frames)) if frames.get_frame_id(index) not in labelled_ids]
    sources: list[FrameDataset] = [source for source in (frames[indices], further_frames) if source]
    if not sources:
        return None
    # All validation frames, since a later evaluation may score those that this run does not.
    excluded_digests = merge_digests(*map(read_digests, filter(None, (train, val or scored_frames))))
    unlabelled = prepare_unlabelled_frames(sources, settings, data, short_side, excluded_digests)
    used_count = len(unlabelled.frames) if unlabelled else 0
    logger.info(
        f"Self-training on {used_count} of {sum(map(len, sources))} frames without their labels: at most "
        "unlabelled.max_frames, and no copy of a labelled or scored frame (--unlabelled.fraction 0 uses none)."
    )
    return unlabelled


def describe_unlabelled_frames(unlabelled: UnlabelledFrames | None) -> dict[str, str]:
    """`InputsRecord` metadata."""
    if unlabelled is None:
        return {}
    return {"unlabelled frames": hashlib.sha256(unlabelled.digests[:, :3].numpy().tobytes()).hexdigest()[:16]}


def get_progress_file(settings: UnlabelledSettings) -> str:
    """The first checkpoint that a run which trains its own teacher writes, relative to its directory."""
    return f"{TEACHER_DIRECTORY}/{STATE_FILE}" if settings.fraction else STATE_FILE


def split_length(train: TrainSettings, step_count: int, teacher_fraction: float) -> list[tuple[TrainSettings, int]]:
    """The settings and the step count of the teacher's training, and of the student's."""
    teacher_step_count = max(1, round(step_count * teacher_fraction))
    stages = ((teacher_fraction, teacher_step_count), (1 - teacher_fraction, max(1, step_count - teacher_step_count)))
    return [(replace(train, minutes=train.minutes and train.minutes * fraction), count) for fraction, count in stages]


def mix_epochs(labelled_indices: np.ndarray, unlabelled_indices: np.ndarray, fraction: float) -> np.ndarray:
    """Both epochs, repeated until the second is about `fraction` of the result."""
    length = max(len(labelled_indices) / (1 - fraction), len(unlabelled_indices) / fraction)
    labelled_count = max(len(labelled_indices), round(length * (1 - fraction)))
    unlabelled_count = max(len(unlabelled_indices), round(length * fraction))
    return np.concatenate(
        [np.resize(labelled_indices, labelled_count), np.resize(unlabelled_indices, unlabelled_count)]
    )
