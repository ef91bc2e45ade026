"""Semantic segmentation metrics of a segmenter on labelled frames."""

from typing import Any

from rgbd_ssl.console import format_table
from rgbd_ssl.data.classes import IGNORED
from rgbd_ssl.data.frame import FrameDataset
from rgbd_ssl.data.parallel import check_unreadable_count
from rgbd_ssl.devices.collectives import ALL_WORK, WorkShard
from rgbd_ssl.errors import require
from rgbd_ssl.evaluation.metrics import SUMMARY_METRICS, ConfusionMatrix
from rgbd_ssl.segmentation.inference import InferenceSettings, segment_frames
from rgbd_ssl.segmentation.segmenter import Segmenter

Scores = dict[str, Any]


def evaluate(
    segmenter: Segmenter,
    frames: FrameDataset,
    inputs: str = "both",
    settings: InferenceSettings | None = None,
    work_shard: WorkShard = ALL_WORK,
) -> Scores:
    """mIoU, mean and pixel accuracy in percent at label resolution, with each class's scores under "per_class".

    "frame_count" is the number of frames that are readable and have a labelled pixel.
    """
    classes = segmenter.classes
    classes.check_names(frames.info)
    matrix = ConfusionMatrix(len(classes.names), IGNORED)
    read_count = 0
    frame_count = 0
    part = frames[work_shard.select_part(len(frames))] if work_shard.process_count > 1 else frames
    for frame, predicted in segment_frames(segmenter, part, inputs, settings or InferenceSettings()) if part else ():
        labels = classes.encode_labels(frame)
        matrix.add_predictions(predicted, labels)
        read_count += 1
        frame_count += int(labels.max() != IGNORED)
    matrix.sum_over_processes(work_shard)
    read_count, frame_count = map(sum, zip(*work_shard.gather_parts((read_count, frame_count)), strict=True))
    check_unreadable_count(read_count, len(frames), frames.info.source)
    require(matrix.counts.any(), f"{frames.info.source} has no labelled pixel. Put labels in labels/ beside rgb/.")
    return matrix.compute_scores(classes.names) | {"frame_count": frame_count}


def summarise_scores(scores_by_input: dict[str, Scores]) -> dict[str, Scores]:
    """Keep only `SUMMARY_METRICS` of each input's scores."""
    return {inputs: {name: scores[name] for name in SUMMARY_METRICS} for inputs, scores in scores_by_input.items()}


def format_scores(scores_by_input: dict[str, Scores]) -> str:
    """Two terminal tables: IoU per class, and the summary metrics per input."""
    class_rows: dict[str, Scores] = {}
    for inputs, scores in scores_by_input.items():
        for class_scores in scores["per_class"]:
            class_rows.setdefault(class_scores["name"], {})[f"IoU, {inputs}"] = class_scores["IoU"]
    return f"{format_table(class_rows)}\n\n{format_table(summarise_scores(scores_by_input))}"
