"""Semi-supervised segmentation by self-training: a teacher labels whole, clean frames once, and the student learns
from corrupted crops of them.

The student also sees them without colour, so the teacher's labels from both modalities train the depth-only path.
"""

import copy
from dataclasses import replace

from rgbd_ssl.console import logger
from rgbd_ssl.data.identity import merge_digests
from rgbd_ssl.encoders import DropoutMix
from rgbd_ssl.finetuning import unlabelled as unlabelled_frames
from rgbd_ssl.finetuning.unlabelled import (
    TEACHER_DIRECTORY,
    UnlabelledFrames,
    split_length,
)
from rgbd_ssl.methods.teacher_features import TeacherFeatures
from rgbd_ssl.methods.teachers import load_teacher
from rgbd_ssl.plans import select_plan
from rgbd_ssl.segmentation.data import LabelledFrames, get_cached_short_side
from rgbd_ssl.segmentation.fitting import fit_segmenter
from rgbd_ssl.segmentation.linear_fit import LinearTeacher
from rgbd_ssl.segmentation.pseudo_labels import PseudoLabeller, SelfTrainingDataset, write_pseudo_labels
from rgbd_ssl.segmentation.segmenter import Segmenter
from rgbd_ssl.segmentation.settings import SegmentationSettings
from rgbd_ssl.training import Trainer
from rgbd_ssl.training.trainer import Evaluate
from rgbd_ssl.training.validation import Partition

PSEUDO_LABEL_DIRECTORY = "pseudo_labels"


def open_unlabelled_frames(
    settings: SegmentationSettings, data: LabelledFrames, partition: Partition
) -> UnlabelledFrames | None:
    """The training split's frames without labels, and those of `settings.unlabelled`; None if there are none."""
    splits = data.splits
    return unlabelled_frames.open_unlabelled_frames(
        settings.unlabelled,
        splits.data,
        data.all_frames,
        (splits.train, data.train),
        (splits.val, partition.scored),
        get_cached_short_side(settings, splits),
    )


def fit_with_unlabelled_frames(
    trainer: Trainer,
    segmenter: Segmenter,
    data: LabelledFrames,
    unlabelled: UnlabelledFrames | None,
    step_count: int,
    evaluate: Evaluate | None = None,
) -> int:
    """Train or resume for `step_count` steps in all, or for the time budget. Returns the number of steps."""
    settings = trainer.settings
    assert isinstance(settings, SegmentationSettings)
    if unlabelled is None or not settings.unlabelled.fraction:
        return fit_segmenter(trainer, segmenter, data, step_count, evaluate)
    linear_teacher = _create_linear_teacher(trainer, settings, segmenter, data)
    teacher_length, student_length = split_length(settings.train, step_count, settings.unlabelled.teacher_fraction)
    logger.info(f"Training the teacher on {len(data.train)} labelled frames for the first part of the run.")
    teacher = _create_teacher(segmenter)
    teacher_settings = replace(settings, train=teacher_length[0], dropout=_remove_depth_only_views(settings.dropout))
    with trainer.open_stage(TEACHER_DIRECTORY, teacher_settings) as teacher_directory:
        teacher_step_count = fit_segmenter(trainer, teacher, data, teacher_length[1])

    logger.info(f"Labelling {len(unlabelled.frames)} frames with the teacher, then training the student.")
    directory = teacher_directory / PSEUDO_LABEL_DIRECTORY
    indices = range(len(unlabelled.frames))[trainer.work_shard.select_part(len(unlabelled.frames))]
    labeller = PseudoLabeller(teacher.eval(), data.pixel_counts, linear_teacher, trainer.accelerator.autocast)
    write_pseudo_labels(labeller, unlabelled.frames, indices, directory)
    trainer.accelerator.wait_for_everyone()

    segmenter.load_state_dict(segmenter.state_dict() | teacher.state_dict())
    frames = SelfTrainingDataset(data.train, data.classes, unlabelled.frames, directory, settings.unlabelled.fraction)
    student_data = data._replace(train=frames, classes=frames.classes)
    with trainer.use_settings(replace(settings, train=student_length[0], linear_init=False)):
        return teacher_step_count + fit_segmenter(trainer, segmenter, student_data, student_length[1], evaluate)


def _create_linear_teacher(
    trainer: Trainer, settings: SegmentationSettings, segmenter: Segmenter, data: LabelledFrames
) -> LinearTeacher | None:
    name = settings.unlabelled.teacher
    if name is None:
        return None
    logger.info(f"Fitting a linear classifier on {name}, the second teacher (--unlabelled.teacher).")
    teacher = load_teacher(name, select_plan("segmentation", settings)[0].teacher_side)
    segmenter.trained_frames = merge_digests(segmenter.trained_frames, getattr(teacher.model, "trained_frames", None))
    features = TeacherFeatures(
        teacher, trainer.device, settings.data.get_cache_directory(), trainer.accelerator.autocast
    )
    return LinearTeacher(features, data)


def _create_teacher(segmenter: Segmenter) -> Segmenter:
    """A copy without LoRA: the teacher always gets every modality."""
    teacher = copy.deepcopy(segmenter)
    if teacher.config.adapter_rank:
        teacher.config.adapter_rank = 0
        teacher.network.register_module("adapter", None)
    return teacher


def _remove_depth_only_views(dropout: DropoutMix) -> DropoutMix:
    if dropout.get_inputs() != "both":
        return dropout
    return DropoutMix(dropout.colour_only, 0.0, dropout.both + dropout.depth_only)
