"""Supervised training of a segmenter on one dataset."""

from rgbd_ssl.segmentation.data import LabelledFrames
from rgbd_ssl.segmentation.linear_fit import initialise_classifier
from rgbd_ssl.segmentation.segmenter import Segmenter
from rgbd_ssl.segmentation.settings import SegmentationSettings
from rgbd_ssl.segmentation.task import SegmentationTask, compute_class_weights
from rgbd_ssl.segmentation.views import SegmentationViews
from rgbd_ssl.training import Trainer
from rgbd_ssl.training.batches import BatchDataset
from rgbd_ssl.training.state import STATE_FILE
from rgbd_ssl.training.trainer import Evaluate

UNLIMITED_SHORT_SIDE = 2**16
"""`open_labelled_frames` has already downscaled the frames, so `BatchDataset` must not."""


def fit_segmenter(
    trainer: Trainer, segmenter: Segmenter, data: LabelledFrames, steps: int, on_log: Evaluate | None = None
) -> int:
    """Train or resume for `steps` steps or the time budget, and return the count. `on_log` adds logged metrics."""
    settings = trainer.settings
    assert isinstance(settings, SegmentationSettings)
    if settings.linear_init and not (trainer.directory / STATE_FILE).exists():
        initialise_classifier(segmenter.to(trainer.device), data, settings.balance)
    short_side = settings.segmenter.side
    views = SegmentationViews(settings.views, settings.effective_dropout, short_side, data.classes, data.train)
    task = SegmentationTask(segmenter, compute_class_weights(data.pixel_counts, settings.balance), settings.adapter)
    batches = BatchDataset(data.train, views, settings.seed, short_side=UNLIMITED_SHORT_SIDE)
    return trainer.fit(task, batches, steps, on_log, settings.eval.every)
