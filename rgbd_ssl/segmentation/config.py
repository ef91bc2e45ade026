"""A segmenter's architecture settings and its stored config."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args

from rgbd_ssl.errors import require, suggest_choice
from rgbd_ssl.modules.downstream import DownstreamConfig

MIN_SIDE = 16
MAX_SIDE = 4096
MAX_HEAD_WIDTH = 4096
MAX_LORA_RANK = 1024
PYRAMID_MODEL = "pyramid"
TWO_STAGE = "two_stage"
ModelName = Literal[
    "pyramid",
    "segformer_b0", "segformer_b1", "segformer_b2",
    "cmx_b0", "cmx_b1", "cmx_b2",
    "tokenfusion_b0", "tokenfusion_b1", "tokenfusion_b2",
    "dformer_tiny", "dformer_small", "dformer_base", "dformer_large",
    "hidanet",
]  # fmt: skip


@dataclass(frozen=True)
class SegmenterSettings:
    """The segmenter's architecture."""

    model: str = PYRAMID_MODEL
    """The architecture. pyramid is a multi-scale head on --encoder.name. The comparison models are segformer_, cmx_
    or tokenfusion_ with b0, b1 or b2, dformer_ with tiny, small, base or large, and hidanet."""
    side: int = 0
    """Input resolution: the short side in pixels. 0 selects the device's, or the frames' if that is smaller."""
    width: int = 96
    """Channel count of the pyramid head."""
    layers: list[int] = field(default_factory=list)
    """Zero-based indices of the four encoder blocks or stages that feed the pyramid head, finest level first."""
    depth_range: tuple[float, float] = (0.0, 10.0)
    """The depths in metres that the comparison models map to black and to white."""
    gate: bool | None = None
    """In inference, ignore depth where it disagrees with colour. By default for a pyramid model that is trained on
    both inputs and also on colour alone."""

    def __post_init__(self) -> None:
        models = get_args(ModelName)
        require(
            self.model in (*models, TWO_STAGE),
            f"segmenter.model must be one of {', '.join(models)}, got {self.model!r}."
            f"{suggest_choice(self.model, models)}",
        )
        require(
            self.side == 0 or MIN_SIDE <= self.side <= MAX_SIDE,
            f"segmenter.side must be 0 or in [{MIN_SIDE}, {MAX_SIDE}], got {self.side}.",
        )
        require(
            0 < self.width <= MAX_HEAD_WIDTH, f"segmenter.width must be in [1, {MAX_HEAD_WIDTH}], got {self.width}."
        )
        require(len(self.layers) in (0, 4), f"segmenter.layers must be empty or have 4 indices, got {self.layers}.")
        require(
            0 <= self.depth_range[0] < self.depth_range[1],
            f"segmenter.depth_range must be [near, far] with 0 <= near < far, got {list(self.depth_range)}.",
        )


@dataclass
class _ArchitectureConfig:
    """A mutable `SegmenterSettings`. As a base class, it puts these fields first in `SegmenterConfig`'s signature."""

    model: str = SegmenterSettings.model
    side: int = SegmenterSettings.side
    width: int = SegmenterSettings.width
    layers: list[int] = field(default_factory=list)
    depth_range: tuple[float, float] = SegmenterSettings.depth_range
    gate: bool | None = False


@dataclass
class SegmenterConfig(DownstreamConfig, _ArchitectureConfig):
    """What a segmenter's `config.json` stores: the resolved `SegmenterSettings`, and the classes."""

    label_values: list[int] = field(default_factory=list)
    """Each class's pixel value in label files."""
    ignored_value: int | None = None
    """The pixel value that marks unlabelled pixels in label files."""
    class_colours: list[int] = field(default_factory=list)
    """Each class's colour code, if classes.txt defines colours."""
    window: tuple[int, int] = (0, 0)
    """Height and width of the training crops, which sliding-window inference uses."""
    adapter_rank: int = 0
    """Rank of the LoRA for depth-only inputs; 0 for none."""
    stages: list[dict[str, Any]] = field(default_factory=list)
    """The configs of a two-stage pipeline's segmenters."""
    background: int = 0
    """Index of the class that the first stage masks."""
    agreement_range: tuple[float, float] | None = None
    """The scores of `compute_agreement` that pass the gate; see `calibrate_gate`."""
    merged_values: list[int] = field(default_factory=list)
    """Further pixel values of the last class, for a binary segmenter."""
    aligned_detail: bool = True
    """Whether the pyramid head's pixel branch stays aligned at sizes that are no multiple of 4. Models up to format 5
    were trained without that."""
    min_tile_agreement: float | None = None
    """The gate also ignores depth in each tile whose agreement is below this. None for whole frames alone."""

    def __post_init__(self) -> None:
        # Constructing the settings validates the architecture fields.
        SegmenterSettings(**{setting.name: getattr(self, setting.name) for setting in fields(SegmenterSettings)})
        require(
            not self.gate or len(self.agreement_range or ()) == 2,
            f"gate needs an agreement_range of [low, high], got {self.agreement_range}.",
        )
