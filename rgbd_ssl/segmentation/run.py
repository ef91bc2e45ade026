"""The steps of a semantic segmentation run, from opening the data to exporting the segmenter."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rgbd_ssl.console import logger
from rgbd_ssl.data.classes import Classes
from rgbd_ssl.data.decoders.labels import select_colour_codes
from rgbd_ssl.encoders import Encoder
from rgbd_ssl.errors import require
from rgbd_ssl.evaluation.metrics import SUMMARY_METRICS
from rgbd_ssl.finetuning.collapse import create_collapse_monitor
from rgbd_ssl.finetuning.continuation import (
    adopt_architecture,
    describe_starting_model,
    load_starting_model,
    transfer_weights,
)
from rgbd_ssl.finetuning.data import (
    Splits,
    create_starting_encoder,
    freeze_encoder,
    record_training_data,
)
from rgbd_ssl.finetuning.evaluation import create_periodic_evaluation
from rgbd_ssl.finetuning.results import write_results
from rgbd_ssl.finetuning.unlabelled import UnlabelledFrames, describe_unlabelled_frames, get_progress_file
from rgbd_ssl.modules.lora import supports_lora
from rgbd_ssl.segmentation.config import PYRAMID_MODEL, TWO_STAGE, SegmenterConfig
from rgbd_ssl.segmentation.data import LabelledFrames, open_labelled_frames, partition_labelled_frames
from rgbd_ssl.segmentation.evaluation import Scores, evaluate, format_scores, summarise_scores
from rgbd_ssl.segmentation.gating import calibrate_gate
from rgbd_ssl.segmentation.inference import InferenceSettings
from rgbd_ssl.segmentation.interpolation import copy_starting_encoder, interpolate_encoder
from rgbd_ssl.segmentation.masks import predict_masks
from rgbd_ssl.segmentation.networks.mit_weights import load_segformer_weights
from rgbd_ssl.segmentation.networks.pyramid_head import PyramidHead
from rgbd_ssl.segmentation.segmenter import Segmenter, load_segmenter, two_stage
from rgbd_ssl.segmentation.self_training import fit_with_unlabelled_frames, open_unlabelled_frames
from rgbd_ssl.segmentation.settings import SegmentationSettings, resolve_settings
from rgbd_ssl.training import Trainer
from rgbd_ssl.training.datasets import describe_starting_encoder
from rgbd_ssl.training.inputs_record import InputsRecord
from rgbd_ssl.training.validation import Partition

EXPORT_DIRECTORY = "segmenter"
PREDICTIONS_DIRECTORY = "predictions"
VISUALISED_FRAME_COUNT = 8


def load_starting_segmenter[Settings: SegmentationSettings](settings: Settings) -> tuple[Settings, Segmenter | None]:
    """`settings` with the architecture of `start.model`, and that segmenter; None without it."""
    start = load_starting_model(settings, Segmenter)
    if start is None:
        return settings, None
    require(
        start.config.model != TWO_STAGE,
        f"start.model {settings.start.model} is a two-stage pipeline, which cannot be trained further. "
        "Train its second stage again with --start.first_stage.",
    )
    lora_values = {"adapter.rank": start.config.adapter_rank}
    return adopt_architecture(settings, start, ("segmenter.side", "segmenter.gate"), lora_values), start


def create_segmenter_encoder(
    settings: SegmentationSettings, splits: Splits, start: Segmenter | None = None
) -> Encoder | None:
    """None for a comparison model. Also seeds the initialisation that `create_segmenter` continues."""
    torch.manual_seed(settings.seed)
    return create_starting_encoder(settings, splits, start) if settings.segmenter.model == PYRAMID_MODEL else None


def create_segmenter(
    settings: SegmentationSettings, encoder: Encoder | None, data: LabelledFrames, start: Segmenter | None = None
) -> Segmenter:
    """`settings` must come from `resolve_settings`. A pretrained ViT that trains on depth-only views gets a LoRA."""
    classes = data.classes
    dropout = settings.effective_dropout
    colour_codes = {value: code for code, value in select_colour_codes(data.train.info.class_colours).items()}
    config = SegmenterConfig(
        **vars(replace(settings.segmenter, gate=False)),
        class_names=classes.names,
        inputs=dropout.get_inputs(),
        label_values=classes.values,
        ignored_value=classes.ignored,
        merged_values=list(classes.merged_values),
        class_colours=[colour_codes[value] for value in classes.values] if colour_codes else [],
        window=settings.views.size,
    )
    if settings.segmenter.gate:
        calibrate_gate(config, data.train)
    has_depth_only_views = config.inputs == "both" and dropout.depth_only and not settings.start.first_stage
    if start or (has_depth_only_views and encoder and supports_lora(encoder) and settings.is_pretrained()):
        config.adapter_rank = settings.adapter.rank
    segmenter = Segmenter(encoder, config)
    if settings.start.mit:
        load_segformer_weights(segmenter.network, settings.start.mit)
    if start:
        transfer_weights(start, segmenter)
    if encoder and settings.freeze_encoder:
        freeze_encoder(encoder, train_depth_embedding=bool(settings.optimiser.depth_lr))
    return segmenter


def add_first_stage(settings: SegmentationSettings, segmenter: Segmenter) -> Segmenter:
    """With `start.first_stage`, make `segmenter` the second stage of a pipeline whose first stage is frozen."""
    if not settings.start.first_stage:
        return segmenter
    first_stage = load_segmenter(settings.start.first_stage).requires_grad_(False)
    return two_stage(first_stage, segmenter, settings.start.background or 0)


def fit_and_monitor(
    trainer: Trainer,
    segmenter: Segmenter,
    data: LabelledFrames,
    unlabelled: UnlabelledFrames | None,
    partition: Partition,
    step_count: int,
) -> tuple[int, str]:
    """Train or resume. Returns the number of steps, and a description of any collapse of the encoder's features."""
    settings = trainer.settings
    assert isinstance(settings, SegmentationSettings)
    compute_scores = partial(evaluate, segmenter, settings=settings.eval, work_shard=trainer.work_shard)
    evaluation = create_periodic_evaluation(settings.eval, segmenter, partition.scored, compute_scores, SUMMARY_METRICS)
    monitor = None
    if isinstance(network := segmenter.to(trainer.device).network, PyramidHead):
        monitor = create_collapse_monitor(
            segmenter.encoder,
            settings.is_pretrained(),
            network.pyramid.layers[-1],
            data.splits.sample,
            segmenter.config.inputs,
            evaluation,
        )
    starting_encoder = copy_starting_encoder(settings, segmenter)
    step_count = fit_with_unlabelled_frames(trainer, segmenter, data, unlabelled, step_count, monitor or evaluation)
    if starting_encoder:
        frame_count = len(data.train) + (len(unlabelled.frames) if unlabelled and settings.unlabelled.fraction else 0)
        interpolate_encoder(settings, segmenter, starting_encoder, data, frame_count)
    return step_count, monitor.describe_collapse() if monitor else ""


def describe_model(settings: SegmentationSettings, encoder: Encoder | None) -> str:
    return f"a segmenter on {encoder.config.name}" if encoder else settings.segmenter.model


def describe_views(settings: SegmentationSettings) -> str:
    return f"crops of {'×'.join(map(str, settings.views.size))} pixels at a short side of {settings.segmenter.side}"


def describe_inputs(
    settings: SegmentationSettings,
    encoder: Encoder | None,
    classes: Classes,
    digests: Tensor,
    start: Segmenter | None = None,
    unlabelled: UnlabelledFrames | None = None,
) -> InputsRecord:
    """The frames, classes and initial weights, which must be unchanged for a run to resume."""
    metadata: dict[str, Any] = {
        "classes": classes.names,
        "label values": [*classes.values, *classes.merged_values, classes.ignored],
    }
    if start:
        metadata |= describe_starting_model(start)
    elif encoder:
        metadata |= describe_starting_encoder(settings.encoder, encoder)
    return InputsRecord(digests, metadata | describe_unlabelled_frames(unlabelled))


def export_segmenter(
    trainer: Trainer, segmenter: Segmenter, partition: Partition, step_count: int, collapse: str
) -> None:
    """Score `partition.scored` on all processes. The main one saves `segmenter`, the results and the overlays."""
    settings = trainer.settings
    assert isinstance(settings, SegmentationSettings)
    export_directory = trainer.directory / EXPORT_DIRECTORY
    segmenter.eval()
    if trainer.is_main:  # Saved before scoring too, so that a failure there does not lose the export.
        segmenter.save_pretrained(export_directory)
    scores: dict[str, Scores] = {}
    if frames := partition.scored:
        logger.info(f"Scoring on {len(frames)} {partition.description} of {frames.info.source}.")
        for inputs in segmenter.get_scored_inputs():
            scores[inputs] = evaluate(segmenter, frames, inputs, settings.eval, trainer.work_shard)
    if not trainer.is_main:
        return
    if frames:
        frame_count = scores[segmenter.config.inputs]["frame_count"]
        summary = (
            f"{settings.describe_training(step_count)} "
            f"Scored on {frame_count} {partition.description}, {_describe_inference(settings.eval)}."
        )
        segmenter.config.results = {"summary": summary, "table": summarise_scores(scores)}
        segmenter.save_pretrained(export_directory)
        sample = frames.subsample_frames(VISUALISED_FRAME_COUNT)
        predictions_directory = trainer.directory / PREDICTIONS_DIRECTORY
        predict_masks(segmenter, sample, predictions_directory, segmenter.config.inputs, settings.eval, len(sample))
        logger.info(f"\n{format_scores(scores)}\n\nVisualisations: {predictions_directory}")
    write_results(trainer.directory, partition, scores, collapse)
    logger.info("Load the segmenter with:\n")
    logger.info(f"    import rgbd_ssl; segmenter = rgbd_ssl.load_segmenter({str(export_directory)!r})")


def _describe_inference(settings: InferenceSettings) -> str:
    description = f"at scale {', '.join(map(str, settings.scales))}"
    if settings.flip:
        description += " and mirrored"
    if settings.sliding:
        description += " in sliding windows"
    return description


def train_segmenter(name: str, settings: SegmentationSettings) -> Path:
    """The steps of downstream/segmentation.py in one call. Returns the export's directory."""
    trainer = Trainer(settings)
    settings, start = load_starting_segmenter(settings)
    data = open_labelled_frames(settings)
    encoder = create_segmenter_encoder(settings, data.splits, start)
    data, partition, digests = partition_labelled_frames(settings, encoder, data, start)
    unlabelled = open_unlabelled_frames(settings, data, partition)
    settings = resolve_settings(
        settings, data.splits, encoder, len(data.train), len(unlabelled.frames) if unlabelled else 0
    )
    step_count = settings.train.count_steps(len(data.train))
    segmenter = create_segmenter(settings, encoder, data, start)
    record_training_data(segmenter, data.splits, digests, start, unlabelled)
    segmenter = add_first_stage(settings, segmenter)
    inputs = describe_inputs(settings, encoder, data.classes, digests, start, unlabelled)
    with trainer.open_run_directory(name, settings, inputs, get_progress_file(settings.unlabelled)) as run_directory:
        trainer.log_plan(describe_model(settings, encoder), step_count, describe_views(settings))
        step_count, collapse = fit_and_monitor(trainer, segmenter, data, unlabelled, partition, step_count)
        export_segmenter(trainer, segmenter, partition, step_count, collapse)
    return run_directory / EXPORT_DIRECTORY
