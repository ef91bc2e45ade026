"""The settings that every recipe shares, and the defaults that depend on the encoder and the data."""

from dataclasses import dataclass, field, replace

from rgbd_ssl.augment import ViewSettings
from rgbd_ssl.encoders import DropoutMix
from rgbd_ssl.encoders.backbones import VitBackbone
from rgbd_ssl.encoders.loading import resolve_encoder_settings
from rgbd_ssl.errors import require
from rgbd_ssl.evaluation.linear_probe import ProbeSettings
from rgbd_ssl.methods import AnchorSettings, Method
from rgbd_ssl.methods.anchor import AUTOMATIC
from rgbd_ssl.plans import resolve_batch_size, resolve_run_length, select_plan, select_teacher
from rgbd_ssl.training import DataSettings, RunSettings
from rgbd_ssl.training.optimisers import OptimiserSettings, resolve_head_lr
from rgbd_ssl.training.validation import PeriodicValidationSettings

DEMO_VIEW_COUNT = 480
DEMO_SIDE = 112
MIN_CELL_COUNT = 5
LARGER_TEACHER_LR_SCALE = 4
LARGER_TEACHER_LAYER_DECAY = 0.87
"""Matching another model moves the last blocks further, while the first keep about the usual learning rate."""
DEFAULT_DIAGNOSTIC_FRACTION = 0.05


@dataclass(frozen=True)
class EvalSettings(PeriodicValidationSettings):
    """The validation frames of the diagnostics and the linear probe."""


@dataclass(frozen=True)
class PretrainSettings(RunSettings):
    optimiser: OptimiserSettings = field(default_factory=lambda: OptimiserSettings(layer_decay=None))
    views: ViewSettings = field(default_factory=ViewSettings)
    dropout: DropoutMix = field(default_factory=DropoutMix)
    anchor: AnchorSettings = field(default_factory=AnchorSettings)
    eval: EvalSettings = field(default_factory=EvalSettings)
    probe: ProbeSettings = field(default_factory=ProbeSettings)


def resolve_diagnostic_fraction(settings: PretrainSettings) -> float:
    """The fraction of the frames that is held out for the diagnostics when there is no validation split."""
    return DEFAULT_DIAGNOSTIC_FRACTION if settings.eval.held_out is None else settings.eval.held_out


def resolve_settings[Settings: PretrainSettings](
    settings: Settings, data: DataSettings, method: Method, frame_count: int | None
) -> Settings:
    """The copy that is saved, with every unset value filled. `frame_count` is None for a stream."""
    encoder = method.encoder
    plan, hardware = select_plan("pretraining", settings)
    is_vit = isinstance(encoder.backbone, VitBackbone)
    side = plan.side if data.path else DEMO_SIDE
    cell_count = round(side / 14) if is_vit else max(MIN_CELL_COUNT, round(side / encoder.stride))
    size = settings.views.size or cell_count * encoder.stride
    local_size = settings.views.local_size or max(1, round(size * 3 / 7 / encoder.stride)) * encoder.stride
    pixel_count = method.view_count * size**2 + settings.views.local_count * local_size**2
    train, lr_scale = resolve_batch_size(settings.train, "pretraining", hardware, encoder, pixel_count, frame_count)
    require(
        train.batch_size >= method.min_batch_size,
        f"{type(method).__name__} needs train.batch_size ≥ {method.min_batch_size}, got {train.batch_size}.",
    )
    require(
        train.steps or train.minutes or frame_count,
        "data.streaming is true, and a stream has no length. Set train.steps or train.minutes.",
    )
    if frame_count:
        sample_count = max(frame_count, min(method.length_scale * plan.sample_count, plan.max_epochs * frame_count))
        train = resolve_run_length(train, sample_count if data.path else DEMO_VIEW_COUNT // method.view_count)
    anchor = replace(settings.anchor, side=settings.anchor.side or plan.teacher_side)
    optimiser = resolve_head_lr(settings.optimiser)
    if anchor.teacher == AUTOMATIC:
        # An encoder that was pretrained here keeps itself as the teacher, and so what it has learned.
        is_original = data.path and anchor.weight and not encoder.config.results
        anchor = replace(anchor, teacher=select_teacher(plan, encoder) if is_original else None)
    has_larger_teacher = anchor.weight and anchor.teacher and select_teacher(plan, encoder)
    if optimiser.layer_decay is None:
        is_decayed = has_larger_teacher and optimiser.lr is None
        optimiser = replace(optimiser, layer_decay=LARGER_TEACHER_LAYER_DECAY if is_decayed else 1.0)
    if optimiser.lr is None:
        lr_scale *= LARGER_TEACHER_LR_SCALE if has_larger_teacher else 1
        optimiser = replace(optimiser, lr=lr_scale * settings.get_default_lr(encoder))
    return replace(
        settings,
        data=data,
        encoder=resolve_encoder_settings(settings.encoder),
        anchor=anchor,
        train=train,
        optimiser=optimiser,
        views=replace(settings.views, size=size, local_size=local_size),
        eval=replace(settings.eval, held_out=resolve_diagnostic_fraction(settings)),
    )
