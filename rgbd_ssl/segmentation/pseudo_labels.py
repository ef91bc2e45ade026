"""A teacher's pseudo-labels for unlabelled frames, and the dataset that mixes them with labelled frames."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from rgbd_ssl.console import create_progress_bar
from rgbd_ssl.data import Frame, FrameDataset
from rgbd_ssl.data.classes import IGNORED, Classes
from rgbd_ssl.data.parallel import read_in_parallel
from rgbd_ssl.encoders.dropout import select_modalities
from rgbd_ssl.errors import UnreadableFileError
from rgbd_ssl.evaluation.inference import batch_by_size, stack_frames
from rgbd_ssl.files import write_atomically
from rgbd_ssl.finetuning.unlabelled import mix_epochs
from rgbd_ssl.geometry.resize import resize_nearest
from rgbd_ssl.modules.downstream import resize_inputs
from rgbd_ssl.segmentation.linear_fit import LinearTeacher
from rgbd_ssl.segmentation.refinement import refine_probabilities
from rgbd_ssl.segmentation.segmenter import Segmenter

MAX_LABEL_SIDE = 180
PRIOR_EXPONENT = 0.3
"""A teacher fitted on few frames under-predicts rare classes, so its probabilities are divided by the class frequency
to this power (logit adjustment)."""
MIN_FREQUENCY = 1e-3
MIN_CONFIDENCE = 0.5
FINE_TUNED_WEIGHT = 0.3
LINEAR_WEIGHT = 1.0
LABEL_OFFSET = -IGNORED
"""Stored labels are class indices plus this, so that 0 is ignored."""


@dataclass
class PseudoLabeller:
    teacher: Segmenter
    pixel_counts: Tensor
    """(classes,), over the teacher's training labels."""
    linear_teacher: LinearTeacher | None = None
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext

    @torch.no_grad()
    def predict_labels(self, frames: list[Frame]) -> Tensor:
        """(B, h, w) class indices over whole frames of equal size, IGNORED where the teachers are uncertain."""
        teacher = self.teacher
        rgb, depth, intrinsics = stack_frames(frames, teacher.device, teacher.get_field_of_view_deg())
        images = select_modalities(teacher.config.inputs, rgb.float() / 255, depth)
        frame_size = frames[0].size
        scale_factor = min(1.0, MAX_LABEL_SIDE / min(frame_size))
        size = (round(frame_size[0] * scale_factor), round(frame_size[1] * scale_factor))
        with self.autocast():
            logits = F.interpolate(teacher.compute_coarse_logits(*images, intrinsics), size, mode="bilinear")
        if self.linear_teacher:
            # A product of experts: the fine-tuned teacher draws the boundaries, and the larger one knows the classes.
            linear_logits = F.interpolate(self.linear_teacher.compute_logits(frames), size, mode="bilinear")
            logits = FINE_TUNED_WEIGHT * logits + LINEAR_WEIGHT * linear_logits
        probabilities = logits.softmax(1)
        guide_rgb, guide_depth, guide_intrinsics = resize_inputs(*images, intrinsics, frame_size, size)
        if guide_depth is not None and guide_intrinsics is not None:  # Colour edges alone make the labels worse.
            probabilities = refine_probabilities(probabilities, guide_rgb, guide_depth, guide_intrinsics)
        class_weights = (self.pixel_counts / self.pixel_counts.sum() + MIN_FREQUENCY).pow(-PRIOR_EXPONENT)
        confidence, labels = F.normalize(
            probabilities.permute(0, 2, 3, 1) * class_weights.to(teacher.device), p=1, dim=3
        ).max(3)
        return labels.masked_fill(confidence < MIN_CONFIDENCE, IGNORED).cpu()


def get_label_path(directory: Path, index: int) -> Path:
    return directory / f"{index:06d}.png"


def write_pseudo_labels(labeller: PseudoLabeller, frames: FrameDataset, indices: range, directory: Path) -> None:
    """One 16-bit PNG for each of `indices` that has none yet, so that a stopped run resumes."""
    missing_indices = [index for index in indices if not get_label_path(directory, index).is_file()]
    results = read_in_parallel(frames[missing_indices].read_frame, len(missing_indices))
    progress_bar = create_progress_bar(missing_indices, logged=bool(missing_indices), unit="frame")
    readable_frames = (
        replace(frame, id=str(index))
        for index, frame in zip(progress_bar, results, strict=True)
        if not isinstance(frame, UnreadableFileError)
    )
    # On a CPU one by one, so that no frame's labels depend on where an earlier launch stopped.
    for batch in batch_by_size(readable_frames, labeller.teacher.device, cpu_size=1):
        for frame, labels in zip(batch, labeller.predict_labels(batch) + LABEL_OFFSET, strict=True):
            with write_atomically(get_label_path(directory, int(frame.id))) as path:
                Image.fromarray(labels.numpy().astype(np.uint16)).save(path, compress_level=1)


class SelfTrainingDataset(FrameDataset):
    """`labelled` and `unlabelled`, repeated until the latter are about `fraction` of the frames.

    Labels are class indices plus `LABEL_OFFSET`, which `self.classes` decodes.
    """

    def __init__(
        self, labelled: FrameDataset, classes: Classes, unlabelled: FrameDataset, directory: Path, fraction: float
    ) -> None:
        self.info = labelled.info
        self.label_classes = classes
        self.classes = Classes(classes.names, [index + LABEL_OFFSET for index in range(len(classes.names))], 0)
        self.directory = directory
        self.parts = (labelled, unlabelled)
        self.indices = mix_epochs(np.arange(len(labelled)), len(labelled) + np.arange(len(unlabelled)), fraction)

    def __len__(self) -> int:
        return len(self.indices)

    def _locate_frame(self, index: int) -> tuple[FrameDataset, int]:
        labelled, unlabelled = self.parts
        index = int(self.indices[index])
        return (labelled, index) if index < len(labelled) else (unlabelled, index - len(labelled))

    def get_frame_id(self, index: int) -> str:
        frames, frame_index = self._locate_frame(index)
        return frames.get_frame_id(frame_index)

    def get_fingerprint(self, index: int) -> str:
        frames, frame_index = self._locate_frame(index)
        return frames.get_fingerprint(frame_index)

    def read_frame(self, index: int) -> Frame:
        frames, frame_index = self._locate_frame(index)
        frame = frames.read_frame(frame_index)
        if self.indices[index] < len(self.parts[0]):
            return replace(frame, labels=self.label_classes.encode_labels(frame) + LABEL_OFFSET)
        path = get_label_path(self.directory, frame_index)
        try:
            with Image.open(path) as image:
                labels = torch.from_numpy(np.asarray(image).astype(np.int16))
        except OSError as error:
            raise UnreadableFileError(f"Cannot read {path}. Delete it, and run the same command again.") from error
        return replace(frame, labels=resize_nearest(labels, frame.size))
