"""The settings that the fine-tuning tasks have in common."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar

from rgbd_ssl.config.fields import NEVER_RESOLVED
from rgbd_ssl.encoders import DropoutMix, Encoder
from rgbd_ssl.encoders.dropout import Inputs
from rgbd_ssl.errors import require
from rgbd_ssl.training.optimisers import OptimiserSettings, resolve_head_lr
from rgbd_ssl.training.settings import RunSettings

DINOV2_LAYER_DECAY = 0.8
"""For 12 blocks. A deeper backbone's first layer gets the same fraction of the learning rate."""


@dataclass(frozen=True)
class ContinuationSettings:
    """Starting weights other than the encoder."""

    model: str | None = field(default=None, metadata=NEVER_RESOLVED)
    """A trained model of this task to continue from: its export, its run directory or a Hub id. It determines the
    encoder and the architecture. Classes are matched by name, and the data may add or remove some."""

    def __post_init__(self) -> None:
        require(self.model != "", "start.model is empty. Give a trained model's directory, or omit it.")


@dataclass(frozen=True)
class FineTuneSettings(RunSettings):
    inputs: Inputs = "both"
    """The input modalities. colour or depth trains on that modality alone, and overrides modality dropout."""
    dropout: DropoutMix = field(default_factory=DropoutMix)
    freeze_encoder: bool | None = None
    """Keep the encoder's weights and batch norm statistics fixed; optimiser.depth_lr still trains its depth embedding.
    By default only a detector's pretrained encoder is frozen, unless optimiser.lr is set."""
    start: ContinuationSettings = field(default_factory=ContinuationSettings)

    bf16_on_cpu: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        lr = self.optimiser.lr
        require(
            self.freeze_encoder is None or lr is None or self.freeze_encoder == (lr == 0),
            f"freeze_encoder is {str(self.freeze_encoder).lower()}, but the encoder's learning rate, optimiser.lr, is "
            f"{lr}. Leave one out, or pass --optimiser.lr null; optimiser.head_lr is the head's learning rate.",
        )
        require(
            not self.freeze_encoder or self.optimiser.head_lr,
            f"freeze_encoder is true and optimiser.head_lr is {self.optimiser.head_lr}, so the head would not train. "
            "Set optimiser.head_lr above 0.",
        )

    def is_pretrained(self) -> bool:
        return self.start.model is not None or super().is_pretrained()

    def describe_training(self, step_count: int) -> str:
        """A sentence for the model card."""
        origin = ", continuing from an earlier model" if self.start.model else ""
        return f"Trained for {step_count} steps of {self.train.batch_size} frames{origin}."

    @property
    def effective_dropout(self) -> DropoutMix:
        if self.inputs == "both":
            return self.dropout
        return DropoutMix(float(self.inputs == "colour"), float(self.inputs == "depth"), 0.0)

    def get_effective_values(self) -> dict[str, Any]:
        dropout = self.effective_dropout
        return super().get_effective_values() | {"inputs": dropout.get_inputs(), "dropout": asdict(dropout)}


def resolve_encoder_learning_rates(settings: FineTuneSettings, encoder: Encoder, lr_scale: float) -> OptimiserSettings:
    """Fill the unset learning rate, as `lr_scale` times the pretraining one or 0 if frozen, and the layer decay."""
    optimiser = resolve_head_lr(settings.optimiser)
    if optimiser.lr is None:
        optimiser = replace(
            optimiser, lr=0.0 if settings.freeze_encoder else lr_scale * settings.get_default_lr(encoder)
        )
    if optimiser.layer_decay is None:
        # At the full learning rate, DINOv2's first layers lose more than the later ones can learn back.
        is_dinov2 = settings.is_pretrained() and "dinov2" in encoder.config.name
        decay = round(DINOV2_LAYER_DECAY ** (12 / len(encoder.backbone.get_blocks())), 3) if is_dinov2 else 1.0
        optimiser = replace(optimiser, layer_decay=decay)
    return optimiser
