"""Batched inference with a detector: predictions, visualisations and scores."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from rgbd_ssl.data import Frame, FrameDataset
from rgbd_ssl.data.parallel import check_unreadable_count, read_in_parallel, skip_unreadable
from rgbd_ssl.detection.box_prediction import BoxPrediction
from rgbd_ssl.detection.detections import Detections
from rgbd_ssl.detection.detector import Detector
from rgbd_ssl.detection.predictions import read_predictions, write_predictions
from rgbd_ssl.detection.scoring import Scores, evaluate
from rgbd_ssl.devices.collectives import ALL_WORK, WorkShard
from rgbd_ssl.encoders.dropout import select_modalities
from rgbd_ssl.encoders.provenance import check_depth_provenance
from rgbd_ssl.errors import InputError, require
from rgbd_ssl.evaluation.inference import batch_by_size, stack_frames
from rgbd_ssl.evaluation.prediction_directory import (
    BOX_IMAGES_DIRECTORY,
    PREDICTIONS_FILE,
    replace_predictions,
    reserve_frame_path,
)
from rgbd_ssl.evaluation.prediction_media import NO_MEDIA, MediaSettings, MediaWriter
from rgbd_ssl.geometry.boxes import Boxes
from rgbd_ssl.visualisation.boxes import draw_boxes, draw_top_view
from rgbd_ssl.visualisation.images import save_image

VISUALISATION_HEIGHT = 480


def check_metric_depth(frames: FrameDataset, option: str = "--data.depth_unit") -> None:
    """Reject depth that is relative or has an assumed unit. `option` names the setting in the error."""
    info = frames.info
    require(
        info.depth_kind != "relative",
        f"{info.source} has relative depth, and 3D boxes are in metres. Use metric depth.",
    )
    value = info.depth_unit.removeprefix("1/").removesuffix(" m")
    require(
        info.unit_source != "assumed",
        f"{info.source} states no depth unit, and 3D boxes in metres depend on it. Pass {option} {value} if its "
        f"depth is in {info.depth_unit}, or else its stored units per metre.",
    )


def check_intrinsics(frame: Frame) -> None:
    if frame.intrinsics is None:
        raise InputError(f"{frame.id} has no intrinsics, which 3D boxes need. Put them in intrinsics.txt: fx fy cx cy.")


def detect_frames(detector: Detector, frames: FrameDataset, inputs: str) -> Iterator[tuple[Frame, Detections]]:
    """Detections on the CPU for each readable frame."""
    if "colour" not in (inputs, detector.config.inputs):
        check_metric_depth(frames, "--depth-unit")
        check_depth_provenance(detector.config, frames.info)
    readable_frames = skip_unreadable(read_in_parallel(frames.read_frame, len(frames)), frames.info.source)
    for batch in batch_by_size(readable_frames, detector.device):
        for frame in batch:
            check_intrinsics(frame)
        rgb, depth, intrinsics = stack_frames(batch, detector.device)
        results = detector(*select_modalities(inputs, rgb, depth), intrinsics)
        for frame, (boxes, scores, bounds) in zip(batch, results, strict=True):
            cpu_boxes = Boxes(*(tensor.cpu() for tensor in vars(boxes).values()))
            yield frame, Detections(cpu_boxes, scores.cpu(), bounds.cpu())


def encode_predictions(
    frame: Frame, detections: Detections, image_id: int, class_names: Sequence[str], category_ids: Mapping[str, int]
) -> list[dict[str, Any]]:
    """Entries in Omni3D's prediction format, plus the frame id and the category name."""
    boxes, scores, bounds = detections
    projected = boxes.centres @ frame.resolve_intrinsics().T
    columns = {
        "score": scores,
        "bbox": torch.cat([bounds[:, :2], bounds[:, 2:] - bounds[:, :2]], dim=1),
        "depth": boxes.centres[:, 2],
        "bbox3D": boxes.corners(),
        "center_cam": boxes.centres,
        "center_2D": (projected[:, :2] / projected[:, 2:]).nan_to_num(),
        "dimensions": boxes.sizes.flip(1),
        "pose": boxes.rotations,
    }
    rows = zip(*(column.double().round(decimals=6).tolist() for column in columns.values()), strict=True)
    names = [class_names[index] for index in boxes.classes.tolist()]
    return [
        {"image_id": image_id, "frame": frame.id, "category_id": category_ids[name], "category_name": name}
        | dict(zip(columns, row, strict=True))
        for name, row in zip(names, rows, strict=True)
        if name in category_ids
    ]


def draw_detections(prediction: BoxPrediction) -> Image.Image:
    """The projected boxes beside a bird's-eye view."""
    frame = prediction.frame
    boxes = prediction.boxes
    scale_factor = VISUALISATION_HEIGHT / frame.size[0]
    width = max(1, round(frame.size[1] * scale_factor))
    frame = replace(frame, labels=None).resize_frame((VISUALISATION_HEIGHT, width))
    image = Image.new("RGB", (width + VISUALISATION_HEIGHT, VISUALISATION_HEIGHT))
    image.paste(draw_boxes(frame.rgb, frame.resolve_intrinsics(), boxes, prediction.captions))
    image.paste(draw_top_view(frame, boxes, VISUALISATION_HEIGHT), (width, 0))
    return image


def _iter_prediction_entries(
    detector: Detector, frames: FrameDataset, results: Iterable[tuple[Frame, Detections]]
) -> Iterator[dict[str, Any]]:
    """Encode `results`, with the image and category ids of the annotations of `frames` if it has any."""
    config = detector.config
    category_ids = dict(zip(config.class_names, config.category_ids, strict=True))
    image_ids = {frames.get_frame_id(index): index for index in range(len(frames))}
    if frames.has_boxes():
        annotations = frames.get_annotations()
        image_ids = dict(zip(image_ids, annotations.images["id"].tolist(), strict=True))
        first_unused_id = max(annotations.categories, default=0) + 1
        category_ids = {name: first_unused_id + index for index, name in enumerate(config.class_names)}
        category_ids |= {name: category_id for category_id, name in annotations.categories.items()}
    for frame, detections in results:
        yield from encode_predictions(frame, detections, image_ids[frame.id], config.class_names, category_ids)


def score_detections(frames: FrameDataset, frame_ids: Sequence[str], predictions: Path | np.ndarray) -> Scores:
    """Score `predictions` against the boxes of the frames in `frame_ids`, and add "frame_count"."""
    check_unreadable_count(len(frame_ids), len(frames), frames.info.source)
    processed_ids = set(frame_ids)
    indices = np.array([index for index in range(len(frames)) if frames.get_frame_id(index) in processed_ids], np.int64)
    return evaluate(frames.get_annotations().select_images(indices), predictions) | {"frame_count": len(indices)}


def gather_detections(
    detector: Detector, frames: FrameDataset, inputs: str, work_shard: WorkShard, image_count: int = 0
) -> Iterator[tuple[Frame, Detections]]:
    """`detect_frames`, divided among the processes. With several, only the first `image_count` frames keep pixels."""
    if work_shard.process_count == 1:
        yield from detect_frames(detector, frames, inputs)
        return
    results = []
    part = work_shard.select_part(len(frames))
    for index, (frame, detections) in enumerate(detect_frames(detector, frames[part], inputs) if frames[part] else ()):
        if part.start + index >= image_count:
            frame = Frame(frame.id, frame.rgb.to("meta"), frame.depth.to("meta"), intrinsics=frame.intrinsics)
        results.append((frame, detections))
    for part_results in work_shard.gather_parts(results):
        yield from part_results


def evaluate_detector(
    detector: Detector, frames: FrameDataset, inputs: str = "both", work_shard: WorkShard = ALL_WORK
) -> Scores:
    frames.get_annotations()  # Raises before inference if the dataset has no boxes.
    frames = frames.select_annotated()
    frame_ids: list[str] = []

    def record_frame_ids() -> Iterator[tuple[Frame, Detections]]:
        for frame, detections in gather_detections(detector, frames, inputs, work_shard):
            frame_ids.append(frame.id)
            yield frame, detections

    predictions = read_predictions(_iter_prediction_entries(detector, frames, record_frame_ids()))
    return score_detections(frames, frame_ids, predictions)


def predict_boxes(
    detector: Detector,
    frames: FrameDataset,
    directory: Path,
    inputs: str,
    min_score: float,
    image_count: int,
    media: MediaSettings = NO_MEDIA,
    work_shard: WorkShard = ALL_WORK,
) -> list[str]:
    """Write every detection as JSON, and draw those with at least `min_score` for the first `image_count` frames.

    `media` enables videos and point clouds of the same boxes. Returns the ids of the frames that were readable.
    With a `work_shard`, which excludes `media`, the first process writes.
    """
    results = gather_detections(detector, frames, inputs, work_shard, image_count)
    if work_shard.rank:
        return [frame.id for frame, _ in results]
    frame_ids: list[str] = []

    def draw_frames(output_directory: Path, media_writer: MediaWriter) -> Iterator[tuple[Frame, Detections]]:
        for frame, detections in results:
            prediction = BoxPrediction(frame, inputs, detections, detector.config.class_names, min_score)
            if len(frame_ids) < image_count and not frame.rgb.is_meta:
                image_path = reserve_frame_path(output_directory / BOX_IMAGES_DIRECTORY, frame.id, ".jpg")
                save_image(draw_detections(prediction), image_path)
            media_writer.write_prediction(prediction)
            frame_ids.append(frame.id)
            yield frame, detections

    entry_names = (PREDICTIONS_FILE, BOX_IMAGES_DIRECTORY, *media.entry_names)
    with (
        replace_predictions(directory, frames, entry_names) as staging_directory,
        MediaWriter(staging_directory, frames, media) as media_writer,
    ):
        write_predictions(
            staging_directory / PREDICTIONS_FILE,
            _iter_prediction_entries(detector, frames, draw_frames(staging_directory, media_writer)),
        )
    media_writer.log_summary()
    return frame_ids
