"""The steps of a detection run, in the order in which downstream/cube_rcnn.py calls them."""

import hashlib
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from rgbd_ssl.console import format_table, logger
from rgbd_ssl.data import FrameDataset
from rgbd_ssl.data.annotations import TRAINING_IGNORE_RULES, Annotations
from rgbd_ssl.data.concatenation import ConcatenatedDataset
from rgbd_ssl.detection.config import DetectorConfig
from rgbd_ssl.detection.cube.network import CubeNetwork
from rgbd_ssl.detection.data import DetectionData
from rgbd_ssl.detection.detector import Detector
from rgbd_ssl.detection.inference import (
    evaluate_detector,
    predict_boxes,
    score_detections,
)
from rgbd_ssl.detection.points.network import PointNetwork
from rgbd_ssl.detection.report import SUMMARY_METRICS
from rgbd_ssl.detection.self_training import PSEUDO_LABEL_FILE, read_pseudo_boxes, write_pseudo_boxes
from rgbd_ssl.detection.settings import DetectionSettings
from rgbd_ssl.detection.task import DetectionTask
from rgbd_ssl.detection.views import DetectionViews
from rgbd_ssl.encoders import Encoder
from rgbd_ssl.encoders.dropout import select_modalities
from rgbd_ssl.evaluation.inference import stack_frames, use_eval_mode
from rgbd_ssl.evaluation.prediction_directory import PREDICTIONS_FILE
from rgbd_ssl.finetuning.collapse import create_collapse_monitor
from rgbd_ssl.finetuning.continuation import (
    adopt_architecture,
    describe_starting_model,
    load_starting_model,
    transfer_weights,
)
from rgbd_ssl.finetuning.data import freeze_encoder, record_training_data
from rgbd_ssl.finetuning.evaluation import create_periodic_evaluation
from rgbd_ssl.finetuning.results import write_results
from rgbd_ssl.finetuning.unlabelled import (
    TEACHER_DIRECTORY,
    describe_unlabelled_frames,
    mix_epochs,
    split_length,
)
from rgbd_ssl.geometry.boxes import Boxes
from rgbd_ssl.training import Trainer
from rgbd_ssl.training.batches import BatchDataset
from rgbd_ssl.training.datasets import describe_starting_encoder
from rgbd_ssl.training.inputs_record import InputsRecord
from rgbd_ssl.training.validation import Partition

VISUALISED_FRAME_COUNT = 8
PRIOR_FRAME_COUNT = 24
MIN_DRAWN_SCORE = 0.5
OVERRIDABLE_SETTINGS = (
    "detector.side",
    "detector.candidates",
    "detector.proposals",
    "detector.rois",
    "detector.queries",
)
"""They may differ from those of `start.model`, because no weight depends on them."""


def load_starting_detector(settings: DetectionSettings) -> tuple[DetectionSettings, Detector | None]:
    """`settings` with the architecture of `start.model`, and that detector; None without it."""
    start = load_starting_model(settings, Detector)
    if start is None:
        return settings, None
    # In a stored config, None means evenly spaced layers. As a setting, it means the last four.
    layer_values = {"detector.layers": start.config.layers or []}
    return adopt_architecture(settings, start, OVERRIDABLE_SETTINGS, layer_values), start


def create_inputs_record(
    settings: DetectionSettings, encoder: Encoder, data: DetectionData, start: Detector | None = None
) -> InputsRecord:
    """The frames, boxes and initial weights, which must be unchanged when the run resumes."""
    weights = describe_starting_model(start) if start else describe_starting_encoder(settings.encoder, encoder)
    return InputsRecord(
        data.digests[:, :3],
        weights | _describe_annotations(data.annotations) | describe_unlabelled_frames(data.unlabelled),
    )


def _describe_annotations(annotations: Annotations) -> dict[str, Any]:
    digest = hashlib.sha256()
    for column in ("image", "category", "centre", "size", "rotation"):
        digest.update((annotations.objects[column].round(4) + 0).tobytes())  # Adding 0 turns -0.0 into 0.0.
    return {"classes": list(annotations.categories.values()), "3D boxes": digest.hexdigest()[:16]}


def create_detector(
    settings: DetectionSettings, encoder: Encoder, data: DetectionData, start: Detector | None = None
) -> Detector:
    """A detector with the data's classes and size priors, and the weights of `start`. `settings` must be resolved."""
    annotations = data.annotations
    config = DetectorConfig(
        **vars(settings.detector),
        class_names=list(annotations.categories.values()),
        category_ids=list(annotations.categories),
        inputs=settings.effective_dropout.get_inputs(),
    )
    detector = Detector(encoder, config).to(encoder.device)
    if start:
        transfer_weights(start, detector)
    if settings.optimiser.lr == 0:
        freeze_encoder(encoder, train_depth_embedding=bool(settings.optimiser.depth_lr))
    boxes = annotations.get_boxes(np.flatnonzero(~annotations.find_ignored(TRAINING_IGNORE_RULES)))
    if isinstance(detector.network, CubeNetwork):
        size_priors = detector.network.cube_head.size_priors
        for class_index in boxes.classes.unique():
            # A trained class keeps its prior, since its size outputs are relative to it. The initial value is 1.
            if (size_priors[class_index] == 1).all():
                size_priors[class_index] = boxes.sizes[boxes.classes == class_index].mean(0)
    elif not start:
        _fit_point_priors(detector, data.frames, boxes)
    record_training_data(
        detector, data.splits, data.digests[np.unique(data.epoch_indices).tolist()], start, data.unlabelled
    )
    return detector


def _fit_point_priors(detector: Detector, frames: FrameDataset, boxes: Boxes) -> None:
    """The feature statistics, the typical object size and the typical depth of the training data."""
    assert isinstance(detector.network, PointNetwork)
    head = detector.network.head
    cells = []
    virtual_depths = []
    for frame in frames.subsample_frames(PRIOR_FRAME_COUNT).iter_readable():
        frame = frame.resize_frame(detector.config.get_input_size(frame.size))
        rgb, depth, intrinsics = stack_frames([frame], detector.device)
        with use_eval_mode(detector.encoder):
            features = detector.extract_features(*select_modalities(detector.config.inputs, rgb, depth), intrinsics)
        cells.append(features[0].flatten(1).T)
        virtual_depths.append(depth[depth > 0] * head.stride / intrinsics[0, 0, 0])
    head.fit_priors(torch.cat(cells), boxes.sizes, torch.cat(virtual_depths))


def fit_detector(trainer: Trainer, detector: Detector, data: DetectionData, step_count: int) -> tuple[int, str]:
    """Train or resume. Returns the number of steps, and a description of any collapse of the encoder's features.

    With unlabelled frames, the detector is its own teacher: it trains on the labelled ones first.
    """
    settings = trainer.settings
    assert isinstance(settings, DetectionSettings)
    compute_scores = partial(evaluate_detector, detector, work_shard=trainer.work_shard)
    evaluation = create_periodic_evaluation(
        settings.eval, detector, data.partition.scored, compute_scores, SUMMARY_METRICS
    )
    monitor = create_collapse_monitor(
        detector.encoder,
        settings.is_pretrained(),
        detector.network.layers[-1],
        data.splits.sample,
        detector.config.inputs,
        evaluation,
    )
    views = DetectionViews(settings.views, detector.config, data.frames, data.annotations, settings.seed)
    task = DetectionTask(detector, settings.effective_dropout, views.augment_batch)
    frames = data.frames[data.epoch_indices]
    teacher_step_count = 0
    train = settings.train
    if data.unlabelled and settings.unlabelled.fraction:
        teacher_length, (train, step_count) = split_length(train, step_count, settings.unlabelled.teacher_fraction)
        with trainer.open_stage(TEACHER_DIRECTORY, replace(settings, train=teacher_length[0])) as directory:
            teacher_step_count = trainer.fit(
                task, BatchDataset(frames, views, settings.seed, data.short_side), teacher_length[1]
            )
        logger.info(
            f"Drawing boxes on {len(data.unlabelled.frames)} frames with the teacher, then training the student."
        )
        write_pseudo_boxes(detector.eval(), data.unlabelled.frames, directory / PSEUDO_LABEL_FILE, trainer.work_shard)
        indices, annotations = read_pseudo_boxes(directory / PSEUDO_LABEL_FILE, data.annotations)
        frames = ConcatenatedDataset([data.frames, data.unlabelled.frames[indices]], ["labelled", "unlabelled"])
        views = DetectionViews(settings.views, detector.config, frames, annotations, settings.seed)
        unlabelled_indices = np.arange(len(data.frames), len(frames))
        frames = frames[mix_epochs(data.epoch_indices, unlabelled_indices, settings.unlabelled.fraction)]
    batches = BatchDataset(frames, views, settings.seed, data.short_side)
    with trainer.use_settings(replace(settings, train=train)):
        step_count = trainer.fit(task, batches, step_count, monitor or evaluation, settings.eval.every)
    return teacher_step_count + step_count, monitor.describe_collapse() if monitor else ""


def export_and_score(
    trainer: Trainer, detector: Detector, partition: Partition, step_count: int, collapse: str
) -> None:
    """Score on all processes, and write detector/, predictions/ and results.json on the main one."""
    assert isinstance(trainer.settings, DetectionSettings)
    export_directory = trainer.directory / "detector"
    predictions_directory = trainer.directory / "predictions"
    detector.eval()
    if trainer.is_main:  # Saved before scoring, so that a failure there does not lose the export.
        detector.save_pretrained(export_directory)
    scores: dict[str, Any] = {}
    if frames := partition.scored:
        logger.info(f"Scoring on {len(frames)} {partition.description} of {frames.info.source}.")
        for inputs in detector.get_scored_inputs():
            directory = predictions_directory / inputs
            frame_ids = predict_boxes(
                detector,
                frames,
                directory,
                inputs,
                MIN_DRAWN_SCORE,
                VISUALISED_FRAME_COUNT,
                work_shard=trainer.work_shard,
            )
            if trainer.is_main:
                scores[inputs] = score_detections(frames, frame_ids, directory / PREDICTIONS_FILE)
    if not trainer.is_main:
        return
    if scores:
        table = {inputs: {name: row[name] for name in SUMMARY_METRICS} for inputs, row in scores.items()}
        summary = (
            f"{trainer.settings.describe_training(step_count)} Scored on {len(frame_ids)} {partition.description}."
        )
        detector.config.results = {"summary": summary, "table": table}
        detector.save_pretrained(export_directory)
        logger.info(f"\n{format_table(table)}\n\nVisualisations: {predictions_directory}")
    write_results(trainer.directory, partition, scores, collapse)
    logger.info("Load the detector with:\n")
    logger.info(f"    import rgbd_ssl; detector = rgbd_ssl.load_detector({str(export_directory)!r})")
