"""Semantic segmentation: fine-tune an encoder or train a comparison model, then export and score it.

accelerate launch downstream/segmentation.py --data.path LABELLED --encoder.name checkpoints/barlow/encoder
"""

from dataclasses import dataclass

from rgbd_ssl.config.parsing import parse_settings
from rgbd_ssl.errors import exit_on_user_error
from rgbd_ssl.finetuning.data import record_training_data
from rgbd_ssl.finetuning.unlabelled import get_progress_file
from rgbd_ssl.segmentation.data import open_labelled_frames, partition_labelled_frames
from rgbd_ssl.segmentation.run import (
    add_first_stage,
    create_segmenter,
    create_segmenter_encoder,
    describe_inputs,
    describe_model,
    describe_views,
    export_segmenter,
    fit_and_monitor,
    load_starting_segmenter,
)
from rgbd_ssl.segmentation.self_training import open_unlabelled_frames
from rgbd_ssl.segmentation.settings import SegmentationSettings, resolve_settings
from rgbd_ssl.training import Trainer


@dataclass(frozen=True)
class Settings(SegmentationSettings):
    """Fine-tune an RGB-D encoder for semantic segmentation that is robust to corruptions and a missing modality."""


@exit_on_user_error()
def main() -> None:
    settings = parse_settings(Settings)
    trainer = Trainer(settings)
    settings, start = load_starting_segmenter(settings)  # None without --start.model.

    data = open_labelled_frames(settings)
    encoder = create_segmenter_encoder(settings, data.splits, start)  # None for a comparison model.
    data, partition, digests = partition_labelled_frames(settings, encoder, data, start)
    unlabelled = open_unlabelled_frames(settings, data, partition)  # None if every frame has labels.
    settings = resolve_settings(
        settings, data.splits, encoder, len(data.train), len(unlabelled.frames) if unlabelled else 0
    )
    step_count = settings.train.count_steps(len(data.train))

    segmenter = create_segmenter(settings, encoder, data, start)
    record_training_data(segmenter, data.splits, digests, start, unlabelled)
    segmenter = add_first_stage(settings, segmenter)

    inputs = describe_inputs(settings, encoder, data.classes, digests, start, unlabelled)
    with trainer.open_run_directory("segmentation", settings, inputs, get_progress_file(settings.unlabelled)):
        trainer.log_plan(describe_model(settings, encoder), step_count, describe_views(settings))
        step_count, collapse = fit_and_monitor(trainer, segmenter, data, unlabelled, partition, step_count)
        export_segmenter(trainer, segmenter, partition, step_count, collapse)


if __name__ == "__main__":
    main()
