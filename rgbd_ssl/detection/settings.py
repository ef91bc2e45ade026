"""The settings of a detection run, and the defaults that depend on the encoder and the data."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from rgbd_ssl.data import Frame
from rgbd_ssl.data.annotations import TRAINING_IGNORE_RULES, Annotations
from rgbd_ssl.detection.config import MAX_QUERIES, MIN_QUERIES, DetectorSettings, Head
from rgbd_ssl.detection.views import DetectionViewSettings
from rgbd_ssl.encoders import DropoutMix, Encoder
from rgbd_ssl.encoders.backbones import VitBackbone
from rgbd_ssl.encoders.loading import resolve_encoder_settings
from rgbd_ssl.errors import require
from rgbd_ssl.finetuning.data import Splits
from rgbd_ssl.finetuning.settings import FineTuneSettings, resolve_encoder_learning_rates
from rgbd_ssl.finetuning.unlabelled import UnlabelledSettings, resolve_fraction
from rgbd_ssl.plans import resolve_batch_size, resolve_run_length, select_plan
from rgbd_ssl.training import OptimiserSettings
from rgbd_ssl.training.validation import PeriodicValidationSettings, resolve_held_out

UNCACHED_SAMPLE_COUNT = 3200
MIN_EPOCHS = 20
SCENE_SIZE = (126, 168)
ENCODER_LR_SCALE = 2.0
POINT_HEAD_LR = 2e-3
MIN_MEASURED_FRACTION = 0.3
MIN_BOX_PIXELS = 42
MAX_SIDE_FACTOR = 2
SIDE_STEP = 28
QUERIES_PER_BOX = 3
DEFAULT_VARIANTS = 8
MIN_VIEW_COUNT = 800
"""A small dataset gets more variants, up to this many views in all."""
MAX_UNLABELLED_FRACTION = 0.5


@dataclass(frozen=True)
class DetectionSettings(FineTuneSettings):
    optimiser: OptimiserSettings = field(default_factory=lambda: OptimiserSettings(layer_decay=None))
    """A pretrained or exported encoder is frozen, with its batch-norm statistics: lr defaults to 0.
    Set lr or freeze_encoder false to fine-tune it, or depth_lr to train only its depth embedding. A randomly
    initialised encoder trains."""
    dropout: DropoutMix = field(default_factory=lambda: DropoutMix(0.1, 0.1, 0.8))
    """Modality dropout."""
    detector: DetectorSettings = field(default_factory=DetectorSettings)
    """The architecture of the head."""
    views: DetectionViewSettings = field(default_factory=DetectionViewSettings)
    """Data augmentation and sampling."""
    unlabelled: UnlabelledSettings = field(default_factory=lambda: UnlabelledSettings(teacher_fraction=0.5))
    eval: PeriodicValidationSettings = field(default_factory=PeriodicValidationSettings)
    """The frames that the detector is scored on."""


def resolve_head(settings: DetectionSettings, sample: Sequence[Frame]) -> Head:
    """The point head needs dense depth in training, even to learn depth from colour."""
    detector = settings.detector
    measured_fraction = statistics.mean(float((frame.depth > 0).float().mean()) for frame in sample)
    has_dense_depth = measured_fraction >= MIN_MEASURED_FRACTION
    if detector.head == "points" or detector.queries:
        require(
            has_dense_depth,
            f"detector.head points needs depth in {MIN_MEASURED_FRACTION:.0%} of the training pixels, got "
            f"{measured_fraction:.0%}. Use detector.head cube.",
        )
        return "points"
    uses_depth = settings.effective_dropout.get_inputs() != "colour"
    return detector.head or (
        "points" if has_dense_depth and uses_depth and not detector.list_cube_options() else "cube"
    )


def resolve_side(settings: DetectionSettings, annotations: Annotations) -> int:
    """The plan's, or more where a quarter of the boxes would otherwise be under MIN_BOX_PIXELS across."""
    if settings.detector.side or not settings.data.path:
        return settings.detector.side or min(SCENE_SIZE)
    side = select_plan("detection", settings)[0].side
    objects = annotations.objects[~annotations.find_ignored(TRAINING_IGNORE_RULES)]
    if not len(objects):
        return side
    short_sides = annotations.images["size"][objects["image"]].min(1)
    fractions = np.sqrt((objects["bounds"][:, 2:] - objects["bounds"][:, :2]).prod(1)) / short_sides
    needed_side = min(MIN_BOX_PIXELS / np.quantile(fractions, 0.25), MAX_SIDE_FACTOR * side, np.median(short_sides))
    return max(side, SIDE_STEP * int(needed_side / SIDE_STEP))


def resolve_settings(
    settings: DetectionSettings,
    splits: Splits,
    encoder: Encoder,
    annotations: Annotations,
    epoch_length: int,
    unlabelled_count: int = 0,
) -> DetectionSettings:
    """The copy that is saved, with every unset value filled. `epoch_length` counts repeated frames."""
    plan, hardware = select_plan("detection", settings)
    detector = replace(
        settings.detector, side=resolve_side(settings, annotations), head=resolve_head(settings, splits.sample)
    )
    if detector.layers is None:
        # The features of a ViT's early blocks are too low-level to learn classification from few boxes.
        block_count = len(encoder.backbone.levels)
        is_vit = isinstance(encoder.backbone, VitBackbone)
        detector = replace(
            detector, layers=[max(0, index) for index in range(block_count - 4, block_count)] if is_vit else []
        )
    has_point_head = detector.head == "points"
    if has_point_head and not detector.queries:
        box_count = np.quantile(np.diff(annotations.starts), 0.95)
        detector = replace(detector, queries=int(np.clip(QUERIES_PER_BOX * box_count, MIN_QUERIES, MAX_QUERIES)))

    # On a few hundred frames, the detection losses destroy pretrained features, so the encoder is frozen by default.
    train, lr_scale = resolve_batch_size(
        settings.train, "detection", hardware, encoder, 2 * detector.side**2, epoch_length
    )
    lr_scale *= 0.0 if settings.is_pretrained() and settings.freeze_encoder is None else ENCODER_LR_SCALE
    if has_point_head and settings.optimiser.head_lr == "auto":
        settings = replace(settings, optimiser=replace(settings.optimiser, head_lr=POINT_HEAD_LR))
    optimiser = resolve_encoder_learning_rates(settings, encoder, lr_scale)
    is_cacheable = has_point_head and not optimiser.lr and not optimiser.depth_lr
    sample_count = UNCACHED_SAMPLE_COUNT
    if settings.data.path:
        if is_cacheable or hardware.kind == "gpu":
            sample_count = max(sample_count, min(plan.sample_count, plan.max_epochs * epoch_length))
        sample_count = max(sample_count, MIN_EPOCHS * epoch_length)
    train = resolve_run_length(train, sample_count)
    variants = settings.views.variants
    if variants is None:
        is_long = train.minutes or train.count_steps(epoch_length) * train.batch_size > DEFAULT_VARIANTS * epoch_length
        variant_count = max(DEFAULT_VARIANTS, MIN_VIEW_COUNT // epoch_length)
        variants = variant_count if is_cacheable and is_long and hardware.kind == "cpu" else 0
    require(
        is_cacheable or not variants,
        f"views.variants is {variants}, which needs detector.head points and a frozen encoder. Leave it out.",
    )
    return replace(
        settings,
        data=splits.data,
        encoder=resolve_encoder_settings(settings.encoder),
        train=train,
        optimiser=optimiser,
        detector=detector,
        views=replace(settings.views, variants=variants),
        unlabelled=resolve_fraction(
            settings.unlabelled, len(annotations.images), unlabelled_count, MAX_UNLABELLED_FRACTION
        ),
        eval=replace(settings.eval, held_out=resolve_held_out(settings.eval, splits.val is not None)),
    )
