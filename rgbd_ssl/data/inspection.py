"""The dataset statistics that `rgbd-ssl inspect` reports."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from rgbd_ssl.data.frame import Frame, FrameDataset
from rgbd_ssl.data.parallel import read_in_parallel
from rgbd_ssl.data.readers.unused_files import count_by_type
from rgbd_ssl.errors import UnreadableFileError
from rgbd_ssl.geometry.cameras import DEFAULT_FIELD_OF_VIEW_DEG

MAX_LISTED_UNPAIRED = 10
MAX_LISTED_CLASSES = 12
BIN_SHIFT = 13
"""Positive float32 bit patterns are monotonic, so their high bits index bins 0.1% wide without a logarithm."""


class FrameStatistics(NamedTuple):
    size: str
    hole_fraction: float
    depth_bins: np.ndarray
    """The histogram bin of each subsampled valid depth."""
    has_intrinsics: bool
    has_labels: bool
    box_count: int


def _compute_frame_statistics(frame: Frame) -> FrameStatistics:
    height, width = frame.size
    depth = frame.depth.numpy()
    subsampled_depth = depth[:, ::2, ::2]
    return FrameStatistics(
        size=f"{width}×{height}",
        hole_fraction=1 - np.count_nonzero(depth) / depth.size,
        depth_bins=subsampled_depth[subsampled_depth > 0].view(np.int32) >> BIN_SHIFT,
        has_intrinsics=frame.intrinsics is not None,
        has_labels=frame.labels is not None,
        box_count=0 if frame.boxes is None else len(frame.boxes),
    )


def inspect_dataset(frames: FrameDataset, sample_count: int | None = None) -> str:
    """A multi-line report on `sample_count` evenly spaced frames, by default on all."""
    sampled_frames = frames.subsample_frames(sample_count or len(frames))
    size_counts: Counter[str] = Counter()
    histogram = np.zeros(2 ** (31 - BIN_SHIFT), dtype=np.int64)
    hole_fractions = []
    errors = []
    intrinsics_count = 0
    labelled_count = 0
    box_count = 0
    for result in read_in_parallel(
        lambda index: _compute_frame_statistics(sampled_frames.read_frame(index)), len(sampled_frames)
    ):
        if isinstance(result, UnreadableFileError):
            errors.append(str(result))
            continue
        size_counts[result.size] += 1
        hole_fractions.append(result.hole_fraction)
        counts = np.bincount(result.depth_bins)
        histogram[: len(counts)] += counts
        intrinsics_count += result.has_intrinsics
        labelled_count += result.has_labels
        box_count += result.box_count

    info = frames.info
    recording_count = len(set(map(frames.get_recording, range(len(frames)))))
    recordings = f"{recording_count} recordings" if recording_count > 1 else f"{recording_count} recording"
    intrinsics = f"{intrinsics_count} frames"
    if missing_count := len(hole_fractions) - intrinsics_count:
        intrinsics += f"; {missing_count} have an assumed field of view of {DEFAULT_FIELD_OF_VIEW_DEG:g}°"
    max_hole_fraction = max(hole_fractions, default=0)
    unpaired_files = [name for name in info.unpaired if not name.startswith("column ")]
    unpaired_counts = ", ".join(f"{count} {file_type}" for file_type, count in count_by_type(unpaired_files).items())
    lines = [
        f"dataset:       {info.source} ({info.layout})",
        f"frames:        {len(frames)} in {recordings}, {len(hole_fractions)} read",
        f"sizes:         {', '.join(f'{size} ({count})' for size, count in size_counts.most_common(6))}",
        f"depth:         {info.depth_kind}, unit {info.depth_unit}, {_describe_range(histogram)}",
        f"unit source:   {info.unit_source}",
        f"holes:         {np.mean(hole_fractions or 0):.1%} of pixels, {max_hole_fraction:.1%} in the worst frame",
        f"intrinsics:    {intrinsics}",
        f"labels:        {_describe_labels(frames, labelled_count)}",
        *([f"classes:       {_describe_classes(info.class_names)}"] if info.class_names else []),
        f"3D boxes:      {box_count}",
        f"unpaired:      {len(unpaired_files)} files" + (f" ({unpaired_counts})" if unpaired_files else ""),
        *(f"  {name}" for name in info.unpaired[:MAX_LISTED_UNPAIRED]),
        f"unused:        {sum(info.unused_files.values())} files",
        *(f"  {count} {file_type}" for file_type, count in info.unused_files.items()),
        f"unreadable:    {len(errors)} frames",
        *(f"  {error}" for error in errors),
        *(f"note:          {note}" for note in info.notes),
    ]
    return "\n".join(lines)


def _describe_labels(frames: FrameDataset, sampled_count: int) -> str:
    """`sampled_count` is the number of decoded frames with labels. A sample may miss the few that have them."""
    count = max(sampled_count, sum(bool(frames.has_labels(index)) for index in range(len(frames))))
    label_format = f" ({frames.info.label_format})" if frames.info.label_format else ""
    return f"{count} frames" + (f"{label_format}, ignoring the value {frames.info.ignore_label}" if count else "")


def _describe_classes(names: list[str]) -> str:
    return f"{len(names)}: {', '.join(names[:MAX_LISTED_CLASSES])}" + (", ..." if names[MAX_LISTED_CLASSES:] else "")


def _describe_range(histogram: np.ndarray) -> str:
    if not histogram.any():
        return "nothing measured"
    bins = np.searchsorted(histogram.cumsum(), np.array([0.01, 0.5, 0.99]) * histogram.sum())
    near, median, far = ((bins << BIN_SHIFT) + 2 ** (BIN_SHIFT - 1)).astype(np.int32).view(np.float32)
    return f"median {median:.2f} m, 98% between {near:.2f} and {far:.2f} m"
