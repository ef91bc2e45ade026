"""The settings of a segmentation run, and the defaults that depend on the model."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from rgbd_ssl.config.fields import NEVER_RESOLVED, RESUMABLE, list_settings, replace_values
from rgbd_ssl.data.classes import LabelSettings
from rgbd_ssl.encoders import DropoutMix, Encoder, EncoderSettings
from rgbd_ssl.encoders.loading import resolve_encoder_settings
from rgbd_ssl.errors import require
from rgbd_ssl.finetuning.data import Splits
from rgbd_ssl.finetuning.settings import (
    ContinuationSettings,
    FineTuneSettings,
    resolve_encoder_learning_rates,
)
from rgbd_ssl.finetuning.unlabelled import UnlabelledSettings, resolve_fraction
from rgbd_ssl.geometry.resize import fit_size_to_stride
from rgbd_ssl.methods.anchor import AUTOMATIC
from rgbd_ssl.modules.lora import supports_lora
from rgbd_ssl.plans import resolve_batch_size, resolve_run_length, select_plan, select_teacher
from rgbd_ssl.scenes.sets import BASE_SET
from rgbd_ssl.segmentation.config import PYRAMID_MODEL, TWO_STAGE, SegmenterSettings
from rgbd_ssl.segmentation.inference import InferenceSettings
from rgbd_ssl.segmentation.networks.network import ComparisonNetwork
from rgbd_ssl.segmentation.task import LoraSettings
from rgbd_ssl.segmentation.views import SegmentationViewSettings
from rgbd_ssl.training.optimisers import OptimiserSettings, resolve_head_lr
from rgbd_ssl.training.validation import PeriodicValidationSettings, resolve_held_out

CROP_FRACTION = 8 / 15
GENERATED_SAMPLE_COUNT = 2400
SELF_TRAINING_LENGTH = 0.4
"""The most that unlabelled frames lengthen a run to, as a fraction of the plan's."""
UNLABELLED_EPOCHS = 10
SELF_TRAINING_CLASS_SAMPLING = 0.5
MIN_EPOCHS = 3
ENCODER_LR_SCALE = 2.0
RANDOM_INIT_LR = 1e-3
MIT_LR = 6e-5


@dataclass(frozen=True)
class ScoringSettings(InferenceSettings, PeriodicValidationSettings):
    """The validation frames and test-time augmentation."""

    def __post_init__(self) -> None:
        InferenceSettings.__post_init__(self)
        PeriodicValidationSettings.__post_init__(self)


@dataclass(frozen=True)
class StartSettings(ContinuationSettings):
    """Starting weights other than the encoder."""

    mit: str | None = None
    """Pretrained MiT weights for SegFormer, CMX or TokenFusion: a SegFormer's Hugging Face id or directory."""
    first_stage: str | None = None
    """For a two-stage pipeline, a trained segmenter that masks the background. Both stages are exported together."""
    background: str | None = None
    """The name of the class that the first stage masks. By default the first class."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in (("mit", self.mit), ("first_stage", self.first_stage)):
            require(
                not (self.model and value), f"Set start.model or start.{name}, not both; got {self.model} and {value}."
            )


@dataclass(frozen=True)
class SelfTrainingSettings(UnlabelledSettings):
    """Semi-supervised learning by self-training. It uses the training split's frames that have no labels."""

    teacher: str | None = AUTOMATIC
    """A second teacher: a frozen encoder, as for anchor.teacher, with a linear classifier; null for none. auto is a
    larger DINOv2 if the encoder derives from DINOv2 and takes colour."""


@dataclass(frozen=True)
class SegmentationSettings(FineTuneSettings):
    optimiser: OptimiserSettings = field(default_factory=lambda: OptimiserSettings(layer_decay=None))
    dropout: DropoutMix = field(default_factory=lambda: DropoutMix(0.25, 0.2, 0.55))
    adapter: LoraSettings = field(default_factory=LoraSettings)
    segmenter: SegmenterSettings = field(default_factory=SegmenterSettings)
    start: StartSettings = field(default_factory=StartSettings)
    labels: LabelSettings = field(default_factory=LabelSettings)
    unlabelled: SelfTrainingSettings = field(default_factory=SelfTrainingSettings)
    linear_init: bool | None = None
    """Fit the head's linear classifier on the frozen encoder first. By default for a pretrained encoder."""
    interpolation: float | Literal["auto"] | None = field(default=None, metadata=RESUMABLE)
    """Weight interpolation: the fraction of the encoder's change in fine-tuning that the export keeps. auto estimates
    it by cross-validating a linear probe. By default auto for a pretrained DINOv2 that takes colour, or else 1."""
    background: str | None = field(default=None, metadata=NEVER_RESOLVED)
    """Binary segmentation: this class, against all the others as one. hidanet takes the first class by default."""
    balance: float = 0.15
    """Class balancing: a class's loss weight is its inverse pixel frequency to this power. 0 disables it."""
    scenes: str = BASE_SET
    """The set of generated scenes to train on when there is no data.path."""
    views: SegmentationViewSettings = field(default_factory=SegmentationViewSettings)
    eval: ScoringSettings = field(default_factory=ScoringSettings)

    def __post_init__(self) -> None:
        model = self.segmenter.model
        require(
            model != TWO_STAGE,
            f"segmenter.model {model} cannot be trained directly. "
            "Train the first stage, then the second with --start.first_stage.",
        )
        require(0 <= self.balance <= 1, f"balance must be in [0, 1], got {self.balance}.")
        require(
            not isinstance(self.interpolation, int | float) or 0 <= self.interpolation <= 1,
            f"interpolation must be auto or in [0, 1], got {self.interpolation}.",
        )
        require(
            self.interpolation in (None, 1) or (model == PYRAMID_MODEL and not self.start.first_stage),
            f"interpolation is {self.interpolation}, which needs a single pyramid model. Leave it out.",
        )
        require(
            not model.startswith("segformer") or self.inputs != "depth",
            f"segmenter.model {model} takes colour alone, got inputs {self.inputs}. Use another model for depth.",
        )
        super().__post_init__()
        if model.startswith(("cmx", "tokenfusion", "hidanet")):
            inputs = self.effective_dropout.get_inputs()
            require(
                inputs == "both",
                f"segmenter.model {model} needs both inputs, but inputs and dropout select only {inputs}.",
            )
        has_mit = model.startswith(("segformer", "cmx", "tokenfusion"))
        require(
            has_mit or not self.start.mit,
            f"start.mit is {self.start.mit}, but segmenter.model {model} has no MiT encoder. "
            "Leave it out, or use SegFormer, CMX or TokenFusion.",
        )
        require(
            self.start.first_stage or not self.start.background,
            f"start.background {self.start.background} needs start.first_stage.",
        )
        require(
            not self.segmenter.gate or self.effective_dropout.get_inputs() == "both",
            f"segmenter.gate compares colour with depth, but the inputs are {self.effective_dropout.get_inputs()}.",
        )
        require(
            not self.linear_init or (model == PYRAMID_MODEL and not self.start.model),
            f"linear_init is true, which needs a new pyramid head; got {self.start.model or model}. Leave it out.",
        )
        if model != PYRAMID_MODEL:
            self._reject_encoder_options()

    def _reject_encoder_options(self) -> None:
        """A comparison model has no `Encoder`, so these options would be ignored."""
        values_and_defaults = {
            "encoder.name": (self.encoder.name, EncoderSettings.name),
            "encoder.drop_path": (self.encoder.drop_path, 0),
            "freeze_encoder": (self.freeze_encoder, False),
            "optimiser.depth_lr": (self.optimiser.depth_lr, None),
            "optimiser.layer_decay": (self.optimiser.layer_decay, 1),
        } | {f"encoder.{name}": (value, None) for name, value in self.encoder.get_explicit_options().items()}
        for name, (value, default) in values_and_defaults.items():
            require(
                value in (None, default),
                f"{name} is {value}, but {self.segmenter.model} has its own backbone. Leave it out.",
            )

    @property
    def effective_dropout(self) -> DropoutMix:
        if self.segmenter.model.startswith("segformer"):
            return DropoutMix(colour_only=1.0, depth_only=0.0, both=0.0)
        if self.segmenter.model == "hidanet" and self.inputs == "both":  # Each modality has its own output.
            return DropoutMix(colour_only=0.0, depth_only=0.0, both=1.0)
        return super().effective_dropout


def resolve_short_side(settings: SegmentationSettings, splits: Splits) -> int:
    return settings.segmenter.side or max(
        32, min(select_plan("segmentation", settings)[0].side, *splits.sample[0].size)
    )


def resolve_search_settings[Settings: SegmentationSettings](settings: Settings, splits: Splits) -> Settings:
    """Fill the unset values that no hyperparameter search varies."""
    has_encoder = settings.segmenter.model == PYRAMID_MODEL
    dropout = settings.effective_dropout
    is_single_pyramid = has_encoder and not settings.start.first_stage
    automatic_values = {
        "segmenter.side": resolve_short_side(settings, splits),
        "segmenter.gate": is_single_pyramid and dropout.get_inputs() == "both" and dropout.colour_only > 0,
        "linear_init": is_single_pyramid and settings.is_pretrained() and not settings.start.model,
    }
    current = list_settings(settings)
    settings = replace_values(
        settings,
        {
            name: value
            for name, value in automatic_values.items()
            if current[name].value is None or name == "segmenter.side"
        },
    )
    return replace(
        settings,
        data=splits.data,
        encoder=resolve_encoder_settings(settings.encoder) if has_encoder else settings.encoder,
        optimiser=resolve_head_lr(settings.optimiser) if has_encoder else resolve_head_lr(settings.optimiser, None),
    )


def _resolve_interpolation(settings: SegmentationSettings, encoder: Encoder | None) -> float | Literal["auto"]:
    if settings.interpolation is not None:
        return settings.interpolation
    is_dinov2 = encoder and "dinov2" in (encoder.config.base_model or "")
    is_new = not settings.start.model and not settings.start.first_stage
    # An encoder that learns depth-only input in this run must keep that change.
    dropout = settings.effective_dropout
    has_lora = encoder and supports_lora(encoder) and settings.adapter.rank and dropout.get_inputs() == "both"
    return (
        "auto" if is_dinov2 and is_new and not settings.freeze_encoder and (has_lora or not dropout.depth_only) else 1.0
    )


def resolve_settings[Settings: SegmentationSettings](
    settings: Settings, splits: Splits, encoder: Encoder | None, frame_count: int, unlabelled_count: int = 0
) -> Settings:
    """The copy that is saved, with every unset value filled.

    `encoder` is None for a comparison model, and `frame_count` counts the labelled frames.
    """
    settings = resolve_search_settings(settings, splits)
    plan, hardware = select_plan("segmentation", settings)
    size_divisor = encoder.stride if encoder else ComparisonNetwork.size_divisor
    height, width = (length or round(CROP_FRACTION * settings.segmenter.side) for length in settings.views.size)
    crop_size = fit_size_to_stride((height, width), max(min(height, width), 2 * size_divisor), size_divisor)
    pixel_count = 2 * math.prod(crop_size)  # With the LoRA's pass.
    train, lr_scale = resolve_batch_size(
        settings.train, "segmentation", hardware, encoder, pixel_count, frame_count + unlabelled_count
    )
    if encoder:
        optimiser = resolve_encoder_learning_rates(settings, encoder, ENCODER_LR_SCALE * lr_scale)
    else:
        default_lr = MIT_LR if settings.start.mit or settings.start.model else RANDOM_INIT_LR
        lr = default_lr if settings.optimiser.lr is None else settings.optimiser.lr
        optimiser = replace(settings.optimiser, lr=lr, layer_decay=1.0)
    labelled_count = plan.max_epochs * frame_count
    sample_count: float = min(plan.sample_count, labelled_count) if settings.data.path else GENERATED_SAMPLE_COUNT
    if unlabelled_count:
        self_training_count = labelled_count + UNLABELLED_EPOCHS * unlabelled_count
        sample_count = max(sample_count, min(SELF_TRAINING_LENGTH * plan.sample_count, self_training_count))
    unlabelled = resolve_fraction(settings.unlabelled, frame_count, unlabelled_count)
    if unlabelled.teacher == AUTOMATIC:
        has_colour = settings.effective_dropout.get_inputs() != "depth"
        unlabelled = replace(
            unlabelled, teacher=select_teacher(plan, encoder) if unlabelled.fraction and has_colour else None
        )
    class_sampling = settings.views.class_sampling
    if class_sampling is None:
        class_sampling = SELF_TRAINING_CLASS_SAMPLING if unlabelled.fraction else 0.0
    return replace(
        settings,
        interpolation=_resolve_interpolation(settings, encoder),
        unlabelled=unlabelled,
        train=resolve_run_length(train, max(sample_count, MIN_EPOCHS * frame_count)),
        optimiser=optimiser,
        views=replace(settings.views, size=crop_size, class_sampling=class_sampling),
        eval=replace(settings.eval, held_out=resolve_held_out(settings.eval, splits.val is not None)),
    )
