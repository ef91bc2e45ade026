"""The steps of a pretraining run. A recipe calls them in order; `pretrain` does so in one call."""

from collections.abc import Callable
from pathlib import Path

from rgbd_ssl.augment import MultiViewTransform
from rgbd_ssl.console import format_table, logger
from rgbd_ssl.data import FrameDataset
from rgbd_ssl.data.identity import merge_digests
from rgbd_ssl.devices.selection import get_default_device, should_train_on_cpu
from rgbd_ssl.encoders import Encoder, create_encoder
from rgbd_ssl.errors import require
from rgbd_ssl.methods import Method
from rgbd_ssl.methods.anchor import AnchorLoss
from rgbd_ssl.methods.teachers import describe_teacher
from rgbd_ssl.pretraining.data import PretrainingData, open_pretraining_data
from rgbd_ssl.pretraining.evaluation import EncoderEvaluator
from rgbd_ssl.pretraining.settings import PretrainSettings, resolve_settings
from rgbd_ssl.serialisation.cards import FEATURES_IMAGE_FILE, describe_verdict, tabulate_encoder_results
from rgbd_ssl.training import Trainer
from rgbd_ssl.training.batches import BatchDataset
from rgbd_ssl.training.resident_batches import ResidentBatches, fits_on_device

HEAD_FIT_FRAME_COUNT = 48


def pretrain(name: str, settings: PretrainSettings, create_method: Callable[[Encoder], Method]) -> Path:
    """Train, or resume, the method that `create_method` builds around the encoder. Returns the export's directory."""
    trainer = Trainer(settings)
    encoder = create_encoder(**vars(settings.encoder)).to(trainer.device)
    data = open_pretraining_data(settings, encoder)
    method = create_method(encoder)
    settings = resolve_settings(settings, data.settings, method, data.frame_count)
    batches = create_batches(settings, data, MultiViewTransform(settings.views, method.view_count))
    configure_method(method, settings, data, batches, trainer)
    with trainer.open_run_directory(name, settings, data.inputs) as directory:
        evaluator = fit_method(trainer, method, batches, data)
        export_encoder(name, method, evaluator)
    return directory / "encoder"


def create_batches(settings: PretrainSettings, data: PretrainingData, views: MultiViewTransform) -> BatchDataset:
    """On a GPU, the frames stay in its memory if they fit; otherwise data workers stream them from the cache."""
    # A subclass may crop in its own way.
    is_supported = isinstance(data.train, FrameDataset) and type(views) is MultiViewTransform
    on_device = settings.data.on_device
    require(is_supported or not on_device, "data.on_device is true, which needs the standard views and no stream.")
    if on_device is None and is_supported and not should_train_on_cpu():
        sample = [frame.downscale_frame(settings.data.short_side) for frame in data.sample]
        on_device = fits_on_device(data.frame_count or 0, sample, get_default_device())
    source_class = ResidentBatches if on_device else BatchDataset
    return source_class(data.train, views, settings.seed, settings.data.short_side, data.check_frame)


def configure_method(
    method: Method, settings: PretrainSettings, data: PretrainingData, batches: BatchDataset, trainer: Trainer
) -> None:
    """Give `method` the run's modality dropout and, if there is a teacher, its feature distillation loss."""
    encoder = method.encoder
    method.dropout = settings.dropout
    teacher_frames = None
    if settings.anchor.weight and (settings.is_pretrained() or settings.anchor.teacher):
        sample = data.sample
        if settings.anchor.teacher and isinstance(data.train, FrameDataset):
            sample = list(data.train.subsample_frames(HEAD_FIT_FRAME_COUNT).iter_readable())
        # A stream may be larger than the disk, and generated scenes are not worth caching.
        cache_directory = settings.data.get_cache_directory() if data.frame_count and settings.data.path else None
        autocast = trainer.accelerator.autocast
        method.anchor = AnchorLoss(encoder, settings.anchor, batches.read_frame, sample, autocast, cache_directory)
        teacher_frames = getattr(method.anchor.teacher.model, "trained_frames", None)
    require(
        method.anchor or not method.needs_anchor,
        f"{type(method).__name__} needs anchor.teacher or pretrained weights, and an anchor.weight above 0; "
        f"got encoder.pretrained {settings.encoder.pretrained} and anchor.weight {settings.anchor.weight}.",
    )
    encoder.trained_frames = merge_digests(encoder.trained_frames, teacher_frames, data.digests)


def fit_method(trainer: Trainer, method: Method, batches: BatchDataset, data: PretrainingData) -> EncoderEvaluator:
    """Train or resume. Returns the evaluator that measured the starting encoder."""
    settings = trainer.settings
    assert isinstance(settings, PretrainSettings)
    step_count = settings.train.count_steps(data.frame_count or 0)
    details = f"views of {settings.views.size} pixels"
    if method.anchor:
        details += f", teacher {settings.anchor.teacher or 'the starting encoder'} at {settings.anchor.side} pixels"
    trainer.log_plan(method.encoder.config.name, step_count, details)
    logger.info(f"Measuring the starting encoder on {data.held_out_description}.")
    evaluator = EncoderEvaluator(method.encoder, data, settings, trainer.directory, trainer.work_shard)
    evaluator.step_count = trainer.fit(method, batches, step_count, evaluator, settings.eval.every)
    return evaluator


def export_encoder(name: str, method: Method, evaluator: EncoderEvaluator) -> None:
    """Measure the trained encoder on all processes, and save it with its model card on the main one."""
    settings = evaluator.settings
    directory = evaluator.directory / "encoder"
    summary = f"Pretrained with {name} for {evaluator.step_count} steps of {settings.train.batch_size} frames."
    if method.anchor and settings.anchor.teacher:
        origin = describe_teacher(settings.anchor.teacher, method.anchor.teacher)
        summary += f" Distilled from {origin}, whose licence may also apply."
    summary += f" Measured on {evaluator.data.held_out_description}."
    results = evaluator.finish_evaluation(directory / FEATURES_IMAGE_FILE)
    method.encoder.config.results = {"summary": summary, **results}
    if not evaluator.is_main:
        return
    method.encoder.save_pretrained(directory, with_picture=True)
    logger.info(f"\n{format_table(tabulate_encoder_results(results))}\n\n{describe_verdict(results)}")
    logger.info(f"\nFeature maps: {directory / FEATURES_IMAGE_FILE}\nLoad the encoder with:\n")
    logger.info(f"    import rgbd_ssl; encoder = rgbd_ssl.load_encoder({str(directory)!r})")
