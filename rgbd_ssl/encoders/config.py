"""The settings that create an encoder, and the config that is stored with its weights."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args

from rgbd_ssl.data.frame import DepthKind, UnitSource
from rgbd_ssl.errors import require, suggest_choice
from rgbd_ssl.geometry.cameras import DEFAULT_FIELD_OF_VIEW_DEG

DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
BLOCK_COUNT_OPTIONS = ("depth", "depths", "layers", "stages")
WIDTH_OPTIONS = ("embed_dim", "dims", "channels", "num_heads")
TIMM_OPTIONS = ("img_size", "patch_size", "window_size", "global_pool", *BLOCK_COUNT_OPTIONS, *WIDTH_OPTIONS)
GLOBAL_POOLS = ("token", "avg")
MAX_BLOCK_COUNT = 256
MAX_TIMM_OPTION_VALUE = 8192
MAX_TIMM_OPTION_LENGTH = 8

DepthEncoding = Literal["normals", "inverse"]
Fusion = Literal["early", "late_shared", "late_separate"]
DropoutPlacement = Literal["after_embedding", "before_embedding"]


@dataclass
class Architecture:
    """The fields that an export fixes, with their defaults. `EncoderSettings` documents them."""

    name: str = DEFAULT_BACKBONE
    depth_encoding: DepthEncoding = "normals"
    fusion: Fusion = "early"
    depth_weight: float = 0.1
    dropout_placement: DropoutPlacement = "after_embedding"
    timm_options: dict[str, int | list[int] | str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        literals = {"depth_encoding": DepthEncoding, "fusion": Fusion, "dropout_placement": DropoutPlacement}
        for name, literal in literals.items():
            value = getattr(self, name)
            choices = get_args(literal)
            require(value in choices, f"{name} must be one of {', '.join(choices)}, got {value!r}.")
        for key in self.timm_options:
            require(key in TIMM_OPTIONS, f"timm_options has no {key!r}.{suggest_choice(key, TIMM_OPTIONS)}")
        for key, value in self.timm_options.items():
            _check_timm_option(key, value)
        require(self.depth_weight > 0, f"depth_weight must be above 0, got {self.depth_weight}.")


def _check_timm_option(key: str, value: int | list[int] | str) -> None:
    if key == "global_pool":
        require(value in GLOBAL_POOLS, f"timm_options.{key} must be one of {', '.join(GLOBAL_POOLS)}, got {value!r}.")
        return
    limit = MAX_BLOCK_COUNT if key in BLOCK_COUNT_OPTIONS else MAX_TIMM_OPTION_VALUE
    elements = value if isinstance(value, list | tuple) else [value]
    require(
        len(elements) <= MAX_TIMM_OPTION_LENGTH,
        f"timm_options.{key} must have at most {MAX_TIMM_OPTION_LENGTH} values, got {len(elements)}.",
    )
    require(
        all(isinstance(element, int) and 0 < element <= limit for element in elements),
        f"timm_options.{key} must be between 1 and {limit}, got {value}.",
    )


ARCHITECTURE_OPTIONS = tuple(field.name for field in fields(Architecture) if field.name != "name")


@dataclass(frozen=True)
class EncoderSettings:
    """An architecture field that is None is unset: it takes the export's value, or else the default."""

    name: str = DEFAULT_BACKBONE
    """The backbone: a timm name, or the directory or Hub id of an export or of a timm or transformers model."""
    depth_encoding: DepthEncoding | None = None
    """normals (default): surface normals, inverse depth and a hole mask. inverse: the paper's 1/(1 + 0.5 z)."""
    fusion: Fusion | None = None
    """early (default) sums the embeddings; late_shared and late_separate sum the outputs of two backbone passes."""
    depth_weight: float | None = None
    """The weight of depth in the fusion sum when colour is present; 0.1 by default."""
    dropout_placement: DropoutPlacement | None = None
    """Where modality dropout applies: after_embedding (default), or before_embedding, which zeroes the input."""
    timm_options: dict[str, int | list[int] | str] | None = None
    """Overrides of the backbone's architecture, such as {depth: 6}."""
    pretrained: bool = True
    """Start from timm's pretrained weights. A directory or Hub id always loads its own weights and architecture."""
    drop_path: float = 0.0
    """The stochastic depth probability of the last block; not for DLA."""
    freeze_batch_norm: bool | None = None
    """Batch norms keep their stored statistics in training. By default true for trained weights, except for DLA."""
    shift_last_stage: bool | None = None
    """A Swin shifts its last stage's windows when the input exceeds its img_size. By default true, or the export's."""

    def __post_init__(self) -> None:
        Architecture(self.name, **self.get_explicit_options())  # Validates them.

    def get_explicit_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ARCHITECTURE_OPTIONS if getattr(self, name) is not None}


@dataclass
class EncoderConfig(Architecture):
    """The content of an export's `config.json`."""

    shift_last_stage: bool = True
    antialias_positions: bool = True
    """Whether a ViT's position embedding is resampled with antialiasing: timm does, most of transformers does not."""
    colour_mean: list[float] = field(default_factory=list)
    colour_std: list[float] = field(default_factory=list)
    field_of_view_deg: float = DEFAULT_FIELD_OF_VIEW_DEG
    """Across the longer side; used when the caller passes no intrinsics."""
    depth_kind: DepthKind | None = None
    """The kind of depth that it was trained on; None before any training."""
    depth_unit: str | None = None
    """The unit of its training data's depth files; None when unknown."""
    depth_unit_source: UnitSource | None = None
    base_model: str | None = None
    """The Hub id of the weights that it started from; None for random initialisation."""
    licence: str = "apache-2.0"
    results: dict[str, Any] = field(default_factory=dict)
    """The pretraining recipe and its before/after table, for the model card."""
