"""One-line dataset summaries for the log."""

import itertools
import statistics
from collections.abc import Sequence

from rgbd_ssl.data.frame import DatasetInfo, Frame, FrameDataset
from rgbd_ssl.geometry.cameras import DEFAULT_FIELD_OF_VIEW_DEG

DEPTH_SAMPLE_COUNT = 4


def describe_depth(info: DatasetInfo, sample: Sequence[Frame]) -> str:
    """The depth's kind and unit, and its median and hole fraction over the frames in `sample`."""
    valid_depths = [frame.depth[frame.depth > 0] for frame in sample]
    medians = [float(values.median()) for values in valid_depths if len(values)]
    hole_fraction = 1 - statistics.mean(
        len(values) / frame.depth.numel() for values, frame in zip(valid_depths, sample, strict=True)
    )
    median = f"median {statistics.median(medians):.2f} m" if medians else "nothing measured"
    description = (
        f"{info.depth_kind} depth, unit {info.depth_unit} ({info.unit_source}), {median}, {hole_fraction:.0%} holes"
    )
    if any(frame.intrinsics is None for frame in sample):
        description += f"; no intrinsics, so a {DEFAULT_FIELD_OF_VIEW_DEG:g}° field of view is assumed"
    return description


def describe_unused_files(info: DatasetInfo) -> str:
    """One line on the dataset's unpaired and unused files, or "" if it has none."""
    sentences = []
    if info.unpaired:
        sentences.append(f"Unpaired files: {len(info.unpaired)}, such as {info.unpaired[0]}.")
    if info.unused_files:
        counts = ", ".join(f"{count} {file_type}" for file_type, count in info.unused_files.items())
        sentences.append(f"Unused files: {counts}.")
    return " ".join(sentences)


def describe_missing_labels(info: DatasetInfo) -> str:
    """Why a dataset has no labels, and a remedy that it does not follow already."""
    if info.label_format:
        return f"{info.source} has no labels among the selected frames. Select a split or subsample that has some."
    remedy = "Label some frames: rgbd-ssl extract writes images for a labelling tool, and says where its export goes."
    if ".zip" in info.unused_files:
        remedy = "If a .zip file holds an export, unpack it there."
    elif info.unused_files or info.unpaired:
        remedy = (
            "If any of these are labels, name each after its frame, and export them as PNG masks, COCO, LabelMe, "
            "YOLO polygons, Label Studio JSON or CVAT XML."
        )
    sentences = [f"{info.source} has no labels.", *info.notes[-2:], describe_unused_files(info), remedy]
    return " ".join(filter(None, sentences))


def describe_frames(frames: FrameDataset, inputs: str) -> str:
    """One line, with the depth unit and its source if depth is among `inputs`."""
    if inputs == "colour":
        return f"{len(frames)} frames of {frames.info.source}, colour only."
    sample = list(itertools.islice(frames.iter_readable(), DEPTH_SAMPLE_COUNT))
    return f"{len(frames)} frames of {frames.info.source}: {describe_depth(frames.info, sample)}."
