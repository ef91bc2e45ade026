"""Train a 3D detector on an encoder, export it and score it: our point head, or RGB-D Cube R-CNN (Piekenbrinck et al.).

accelerate launch downstream/cube_rcnn.py --data.path BOXES --encoder.name checkpoints/barlow/encoder
"""

from dataclasses import dataclass

from rgbd_ssl.detection.data import open_detection_splits, prepare_detection_data
from rgbd_ssl.detection.run import (
    create_detector,
    create_inputs_record,
    export_and_score,
    fit_detector,
    load_starting_detector,
)
from rgbd_ssl.detection.settings import DetectionSettings, resolve_settings
from rgbd_ssl.errors import exit_on_user_error
from rgbd_ssl.finetuning.data import create_starting_encoder
from rgbd_ssl.finetuning.unlabelled import get_progress_file
from rgbd_ssl.training import Trainer, parse_settings


@dataclass(frozen=True)
class Settings(DetectionSettings):
    """Train a 9-DoF 3D detector on an RGB-D encoder. A pretrained encoder is frozen unless optimiser.lr is set."""


@exit_on_user_error()
def main() -> None:
    settings: DetectionSettings = parse_settings(Settings)
    trainer = Trainer(settings)
    settings, start = load_starting_detector(settings)  # None without --start.model.
    splits, all_frames = open_detection_splits(settings)
    encoder = create_starting_encoder(settings, splits, start).to(trainer.device)
    data = prepare_detection_data(settings, splits, all_frames, encoder, start)

    epoch_length = len(data.epoch_indices)
    unlabelled_count = len(data.unlabelled.frames) if data.unlabelled else 0
    settings = resolve_settings(settings, splits, encoder, data.annotations, epoch_length, unlabelled_count)
    step_count = settings.train.count_steps(epoch_length)
    inputs_record = create_inputs_record(settings, encoder, data, start)
    detector = create_detector(settings, encoder, data, start)

    with trainer.open_run_directory("cube_rcnn", settings, inputs_record, get_progress_file(settings.unlabelled)):
        details = f"the {settings.detector.head} head at a short side of {settings.detector.side} pixels"
        trainer.log_plan(f"a detector on {encoder.config.name}", step_count, details)
        step_count, collapse = fit_detector(trainer, detector, data, step_count)
        export_and_score(trainer, detector, data.partition, step_count, collapse)


if __name__ == "__main__":
    main()
